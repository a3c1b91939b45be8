"""From a checkpoint and new scans to masks, or to a table of classes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from dfq_mm import __version__
from dfq_mm.data.errors import InputError
from dfq_mm.data.finding.inputs import find_scans
from dfq_mm.data.scans import Scan, read_scan
from dfq_mm.data.storage.csv_text import write_csv
from dfq_mm.data.storage.files import write_json
from dfq_mm.engine.predicting.outputs import OutputFolder, own_folders, printable
from dfq_mm.engine.predicting.segment import output_names, segment
from dfq_mm.metrics.protocols import Protocol, clean_classes

if TYPE_CHECKING:
    from dfq_mm.engine.predicting.trained import TrainedModel

FORMAT_VERSION = 1

# Pictures wait in memory for their batch to fill, unless they are as large as this together.
_WAITING_BYTES = 256 << 20


@dataclass(frozen=True)
class Prediction:
    """The result for one input: files for segmentation, a label for classification."""

    input: Path
    mask: Path | None = None
    probability_map: Path | None = None
    overlay: Path | None = None
    label: str | None = None
    probabilities: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Predictions:
    """What ``predict`` did.

    Attributes:
        done: a result for each input that could be used, in order.
        failed: the message for each that could not.
        skipped: the masks that lay in the searched folders, and were not taken for images.
        table: for classification, the CSV file.
    """

    done: tuple[Prediction, ...]
    failed: Mapping[Path, str]
    skipped: tuple[Path, ...] = ()
    table: Path | None = None


def predict(
    checkpoint: "str | Path | TrainedModel",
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
) -> Predictions:
    """Predict on files, DICOM folders and folders of either, and write the results under ``out``.

    An input that cannot be used does not stop the others: look at the result's ``failed``.

    Args:
        checkpoint: a file that training wrote, or a model from ``load_trained``.
        probabilities: also write each class's probability map.
        overlays: also draw each mask's contours on its scan.
        flips: average over the input's mirror images; None for the model's setting.
        largest_component: keep only each structure's largest part; None for the model's setting.
        fill_holes: fill each structure's holes; None for the model's setting.
        batch_size: pictures or slices in one pass of the network.
        device: such as ``"cpu"`` or ``"cuda:1"``; by default a GPU if there is one.
        progress: called with the number of inputs dealt with, and the number in all.

    Raises:
        InputError: there is no input at all, or the checkpoint or ``out`` cannot be used.
    """
    if batch_size < 1:
        raise InputError(f"The batch size is {batch_size}. Make it 1 or more.")
    paths = [inputs] if isinstance(inputs, str | Path) else list(inputs)
    found = find_scans(paths, skip=own_folders(Path(out)))
    if not found.scans:
        raise InputError("\n".join(found.problems.values()) or "Name at least one scan.")
    model = _model(checkpoint, device)
    classifies = model.task == "classification"
    if classifies and (overlays or largest_component or fill_holes):
        raise InputError(
            "This checkpoint classifies, so there are no masks to draw or clean. "
            "Leave out --overlays, --largest-component and --fill-holes."
        )
    protocol = _protocol(model, largest_component=largest_component, fill_holes=fill_holes)
    folder = OutputFolder(Path(out), found)
    source = printable(checkpoint) if isinstance(checkpoint, str | Path) else None
    settings = {"checkpoint": source, "flips": flips, "finished": False}
    # Written at once, so that the folder is known to be ours even if the process is killed.
    _write_record(folder, model, protocol, Predictions((), {}), settings)
    done: list[Prediction] = []
    failed = dict(found.problems)

    def report() -> None:
        if progress:
            progress(len(done) + len(failed) - len(found.problems), len(found.scans))

    def readable() -> Iterator[Scan]:
        for path, _ in found.scans:
            report()
            try:
                yield read_scan(path)
            except InputError as error:
                failed[path] = str(error)

    try:
        for scan, logits in _batched_logits(model, readable(), batch_size, flips):
            try:
                if not np.isfinite(logits).all():
                    raise InputError(
                        f"The network's output for {scan.path} is not finite. "
                        "Its training diverged: use an earlier checkpoint."
                    )
                done.append(
                    _classify(model, scan, logits)
                    if classifies
                    else _write_masks(
                        model, scan, logits, protocol, folder, probabilities, overlays
                    )
                )
            except InputError as error:
                failed[scan.path] = str(error)
            except OSError as error:
                failed[scan.path] = f"The result for {scan.path} cannot be written: {error}."
            report()
        report()
    finally:
        # After an interruption too, since a classifier's results exist nowhere else.
        table = _write_table(folder, model, done) if classifies else None
        result = Predictions(tuple(done), failed, tuple(found.masks), table)
        finished = len(done) + len(failed) == len(found.scans) + len(found.problems)
        _write_record(folder, model, protocol, result, {**settings, "finished": finished})
    return result


def _model(checkpoint: "str | Path | TrainedModel", device: str | None) -> "TrainedModel":
    if not isinstance(checkpoint, str | Path):
        return checkpoint
    # Importing torch takes seconds, which a mistyped input should not have to wait for.
    from dfq_mm.engine.predicting.trained import load_trained

    return load_trained(checkpoint, device)


def _protocol(model: "TrainedModel", **options: bool | None) -> Protocol:
    chosen: dict = {name: value for name, value in options.items() if value is not None}
    return replace(model.protocol, **chosen)


def _groups(scans: Iterable[Scan], batch_size: int) -> Iterator[list[Scan]]:
    """Runs of scans that together fill a batch."""
    group: list[Scan] = []
    for scan in scans:
        group.append(scan)
        items = sum(member.shape[0] if member.is_volume else 1 for member in group)
        if items >= batch_size or sum(member.array.nbytes for member in group) > _WAITING_BYTES:
            yield group
            group = []
    if group:
        yield group


def _batched_logits(
    model: "TrainedModel", scans: Iterable[Scan], batch_size: int, flips: bool | None
) -> Iterator[tuple[Scan, np.ndarray]]:
    """Each scan with its logits, ``[N, K, h, w]`` or ``[N, K]``. Batches run across scans."""
    for group in _groups(scans, batch_size):
        stacks = [model.preprocessing.planes(scan) for scan in group]
        items = (
            model.preprocessing.item(stack, index)
            for stack in stacks
            for index in range(len(stack))
        )
        batches = []
        while batch := list(islice(items, batch_size)):
            batches.append(model.logits(np.stack(batch), batch_size=batch_size, flips=flips))
        ends = np.cumsum([len(stack) for stack in stacks])
        yield from zip(group, np.split(np.concatenate(batches), ends[:-1]), strict=True)


def _classify(model: "TrainedModel", scan: Scan, logits: np.ndarray) -> Prediction:
    """A volume gets the mean of its slices' probabilities."""
    chances = special.softmax(logits.astype(np.float64), axis=1).mean(axis=0)
    by_class = dict(zip(model.labels.classes, chances.tolist(), strict=True))
    return Prediction(
        scan.path, label=max(by_class, key=by_class.__getitem__), probabilities=by_class
    )


def _write_masks(
    model: "TrainedModel",
    scan: Scan,
    logits: np.ndarray,
    protocol: Protocol,
    folder: OutputFolder,
    probabilities: bool,
    overlay: bool,
) -> Prediction:
    structures = model.labels.structures
    classes, maps = segment(logits, scan, protocol, regions=model.regions, keep_maps=probabilities)
    classes = clean_classes(classes, structures, protocol)
    return Prediction(
        scan.path,
        folder.write_mask(scan, model.labels.encode(classes, picture=not scan.is_volume)),
        None if maps is None else folder.write_probabilities(scan, maps),
        folder.write_overlay(scan, classes, structures) if overlay else None,
    )


def _write_table(folder: OutputFolder, model: "TrainedModel", done: Sequence[Prediction]) -> Path:
    path = folder.claim("predictions", ".csv")
    write_csv(
        path,
        ["input", "class", *(f"p_{name}" for name in model.labels.classes)],
        (
            [printable(row.input), row.label, *(round(p, 6) for p in row.probabilities.values())]
            for row in done
        ),
    )
    return path


def _write_record(
    folder: OutputFolder,
    model: "TrainedModel",
    protocol: Protocol,
    result: Predictions,
    settings: Mapping[str, object],
) -> None:
    labels = model.labels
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
            "probability_maps": output_names(labels, regions=model.regions),
            "threshold": protocol.threshold if model.regions else None,
            "largest_component": protocol.largest_component,
            "fill_holes": protocol.fill_holes,
            "outputs": [
                {
                    "input": printable(row.input.absolute()),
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
