"""From a checkpoint and new scans to masks, or to a table of classes."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dfq_mm import __version__
from dfq_mm.data.errors import InputError, check_choice
from dfq_mm.data.finding.inputs import FoundScans, find_scans
from dfq_mm.data.names import grouped_notes, printable
from dfq_mm.data.scans import Scan, read_scan
from dfq_mm.data.storage.files import write_json
from dfq_mm.data.storage.locks import locked_folder
from dfq_mm.data.storage.records import digest
from dfq_mm.data.storage.tables import write_csv
from dfq_mm.inference.models import Model, load_model
from dfq_mm.inference.outputs import OutputFolder, check_writable, own_folders
from dfq_mm.inference.predictor import Predictor, Result
from dfq_mm.inference.review import Review

FORMAT_VERSION = 1
ADAPTATIONS = ("consistency", "statistics")
_ADAPTED_TO = 256


@dataclass(frozen=True)
class Prediction:
    """The result for one input: files for segmentation, a label for classification."""

    input: Path
    mask: Path | None = None
    probability_map: Path | None = None
    overlay: Path | None = None
    label: str | None = None
    probabilities: Mapping[str, float] = field(default_factory=dict)
    channels: tuple[Path, ...] = ()
    dicom_seg: Path | None = None
    confidence: float = 0.0
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Predictions:
    """What ``predict`` did.

    Attributes:
        done: a result for each input that could be used, in order.
        failed: the message for each that could not.
        skipped: the masks that lay in the searched folders, and were not taken for images.
        table: for classification, the CSV file.
        review: the page, beside which lies its CSV file.
        unchecked: the flags that this model cannot raise.
        shelf: where another model's predictions, or corrected masks, were moved to.
        notes: what was passed over, and what the readers had to decide.
    """

    done: tuple[Prediction, ...]
    failed: Mapping[Path, str]
    skipped: tuple[Path, ...] = ()
    table: Path | None = None
    review: Path | None = None
    unchecked: Sequence[str] = ()
    shelf: Path | None = None
    notes: Sequence[str] = ()


def predict(
    checkpoint: str | Path | Model,
    inputs: str | Path | Iterable[str | Path],
    out: str | Path,
    *,
    probabilities: bool = False,
    overlays: bool = False,
    flips: bool | None = None,
    largest_component: bool | None = None,
    fill_holes: bool | None = None,
    batch_size: int = 16,
    device: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    others: Sequence[str | Path | Model] = (),
    adapt: str | None = None,
    dicom_seg: bool = False,
    review: bool = True,
) -> Predictions:
    """Predict on files, DICOM folders and folders of either, and write the results under ``out``.

    An input that cannot be used does not stop the others: look at the result's ``failed``.

    Args:
        checkpoint: a file that training wrote, a folder that nnU-Net trained, or a loaded model.
        probabilities: also write each class's probability map.
        overlays: also draw each mask's contours on its scan.
        flips, largest_component, fill_holes, batch_size: as in ``Predictor``.
        device: such as ``"cpu"`` or ``"cuda:1"``; by default a GPU if there is one.
        progress: called with the number of inputs dealt with, and the number in all.
        others: further models to average with.
        adapt: ``"consistency"`` or ``"statistics"``, to adapt to these scans first.
        dicom_seg: also write each mask of a DICOM series as a DICOM SEG.
        review: also write ``review.csv`` and ``review.html``.

    Raises:
        InputError: there is no input at all, or the checkpoint or ``out`` cannot be used.
    """
    paths = [inputs] if isinstance(inputs, str | Path) else list(inputs)
    is_path = isinstance(checkpoint, str | Path)
    # A mistyped input is named before a model has taken seconds to load.
    if not any(map(os.path.exists, paths)):
        _found(paths, out, ())
    models = [m if isinstance(m, Model) else load_model(m, device) for m in (checkpoint, *others)]
    options: dict[str, Any] = {"largest_component": largest_component, "fill_holes": fill_holes}
    options |= {"flips": flips, "batch_size": batch_size, "review": review}
    predictor = Predictor(*models, **options)
    found = _found(paths, out, predictor.model.channel_names)
    if not predictor.segments and (overlays or largest_component or fill_holes or dicom_seg):
        raise InputError(
            "This checkpoint classifies, so there are no masks to draw or clean. "
            "Leave out --overlays, --dicom-seg, --largest-component and --fill-holes."
        )
    if adapt:
        check_choice("The adaptation", adapt, ADAPTATIONS)
        count = min(len(found.scans), _ADAPTED_TO)
        models = [model.adapted(_sample(found, count), count, adapt) for model in models]
        predictor = Predictor(*models, **options)
    identity = digest([[m.identity for m in models], flips, repr(predictor.protocol)], 16)
    settings = {
        "checkpoint": printable(checkpoint) if is_path else None,
        "with": [printable(other) for other in others if not isinstance(other, Model)],
        "model": identity,
        "flips": flips,
        "adapt": adapt,
    }
    check_writable(Path(out))
    with locked_folder(out, "--out"):
        folder = OutputFolder(Path(out), found, identity)
        extras = _Extras(probabilities, overlays, dicom_seg)
        return _predict_each(predictor, found, folder, extras, settings, progress)


class _Extras(NamedTuple):
    probabilities: bool
    overlays: bool
    dicom_seg: bool


def _predict_each(
    predictor: Predictor,
    found: FoundScans,
    folder: OutputFolder,
    extras: _Extras,
    settings: Mapping[str, object],
    progress: Callable[[int, int], None] | None,
) -> Predictions:
    probabilities, overlays, dicom_seg = extras
    review, reviewed = predictor.review, Review(predictor)
    # Written at once, so that the folder is known to be ours even if the process is killed.
    _write_record(folder, predictor, Predictions((), {}), {**settings, "finished": False})
    done: list[Prediction] = []
    failed, noted = dict(found.problems), list[tuple[Path, str]]()

    def report() -> None:
        if progress:
            progress(len(done) + len(failed) - len(found.problems), len(found.scans))

    def readable() -> Iterator[Scan]:
        for path, _ in found.scans:
            report()
            try:
                yield read_scan(path, found.channels.get(path, ()))
            except InputError as error:
                failed[path] = str(error)

    def written(scan: Scan, result: Result | InputError) -> Prediction:
        if isinstance(result, InputError):
            raise result
        noted.extend(scan.notes)
        labels, mask = predictor.labels, result.mask
        if mask is None:
            chances = dict(zip(predictor.outputs, result.probabilities.tolist(), strict=True))
            row = Prediction(scan.path, label=result.label, probabilities=chances)
        else:
            row = Prediction(
                scan.path,
                folder.write_mask(scan, labels.encode(mask, picture=not scan.is_volume)),
                folder.write_probabilities(scan, result.probabilities) if probabilities else None,
                folder.write_overlay(scan, mask, labels.structures) if overlays else None,
                dicom_seg=folder.write_dicom_seg(scan, mask, labels.classes) if dicom_seg else None,
            )
        if review:
            reviewed.add(
                scan, result, folder.name_of(scan), folder.relative(row.mask) or str(row.label)
            )
        channels = found.channels.get(scan.path, ())
        return replace(row, channels=channels, confidence=result.confidence, flags=result.flags)

    try:
        for scan, result in predictor.each(readable(), probabilities=probabilities):
            try:
                done.append(written(scan, result))
            except InputError as error:
                failed[scan.path] = str(error)
            except OSError as error:
                failed[scan.path] = f"The result for {scan.path} cannot be written: {error}."
            del result  # Its maps would otherwise stay while the next ones are made.
            report()
        report()
    finally:
        # After an interruption too, since a classifier's results exist nowhere else.
        table = None if predictor.segments else _write_table(folder, predictor.outputs, done)
        page = folder.new("review", ".html") if review else None
        if page:
            reviewed.write(folder.new("review", ".csv"), page, failed)
        notes = found.notes() + grouped_notes(noted)
        about = page, reviewed.unchecked if review else (), folder.journal.shelf, notes
        outcome = Predictions(tuple(done), failed, tuple(found.masks), table, *about)
        finished = len(done) + len(failed) == len(found.scans) + len(found.problems)
        _write_record(folder, predictor, outcome, {**settings, "finished": finished})
    return outcome


def _found(paths: Sequence[str | Path], out: str | Path, channels: Sequence[str]) -> FoundScans:
    found = find_scans(paths, own_folders(Path(out)), channels)
    if not found.scans:
        raise InputError("\n".join(found.problems.values()) or "Name at least one scan.")
    return found


def _sample(found: FoundScans, count: int) -> Iterator[Scan]:
    """Evenly spread. One that cannot be read is reported when its turn comes to be predicted."""
    for place in range(count):
        path = found.scans[place * len(found.scans) // count][0]
        with suppress(InputError):
            yield read_scan(path, found.channels.get(path, ()))


def _write_table(folder: OutputFolder, classes: Sequence[str], done: Sequence[Prediction]) -> Path:
    path = folder.new("predictions", ".csv")
    write_csv(
        path,
        ["input", "class", *(f"p_{name}" for name in classes)],
        (
            [printable(row.input), row.label, *(round(p, 6) for p in row.probabilities.values())]
            for row in done
        ),
    )
    return path


def _write_record(
    folder: OutputFolder, predictor: Predictor, result: Predictions, settings: Mapping[str, object]
) -> None:
    model, labels, protocol = predictor.model, predictor.labels, predictor.protocol
    record = {"format_version": FORMAT_VERSION, "dfq_mm": __version__, "task": model.task}
    record |= {**settings, "classes": list(labels.classes)}
    if model.task == "classification":
        record["table"] = folder.relative(result.table)
    else:
        indices = np.arange(len(labels.classes))
        record |= {
            "mask_values": {
                kind: labels.encode(indices, picture=kind == "picture").tolist()
                for kind in ("picture", "volume")
            },
            "probability_maps": predictor.outputs,
            "threshold": protocol.threshold if model.regions else None,
            "largest_component": protocol.largest_component,
            "fill_holes": protocol.fill_holes,
            "earlier_outputs": folder.earlier_rows,
            "outputs": [
                {
                    "input": printable(row.input.absolute()),
                    "channels": [printable(path.absolute()) for path in row.channels],
                    "dicom_seg": folder.relative(row.dicom_seg),
                    "mask": folder.relative(row.mask),
                    "probability_map": folder.relative(row.probability_map),
                    "overlay": folder.relative(row.overlay),
                }
                for row in result.done
            ],
        }
    record["failed"] = [
        {"input": printable(path.absolute()), "error": printable(message)}
        for path, message in result.failed.items()
    ]
    write_json(folder.record, record)
