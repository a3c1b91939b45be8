"""From a checkpoint and new scans to masks, or to a table of classes."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dfq_mm import __version__
from dfq_mm.data.discovery.inputs import FoundScans, find_scans
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import examples, grouped_notes, printable
from dfq_mm.data.scans import Scan, read_scan
from dfq_mm.data.storage.formats import is_dicom
from dfq_mm.data.storage.locks import locked_folder
from dfq_mm.data.storage.records import digest
from dfq_mm.inference.audit_sample import keep_mask
from dfq_mm.inference.defaults import BATCH_SIZE
from dfq_mm.inference.ledger import Entry
from dfq_mm.inference.migrations import earlier_masks
from dfq_mm.inference.models import Model, load_model, refuse_onnx_files
from dfq_mm.inference.outputs import OutputFolder, check_writable, output_folders
from dfq_mm.inference.predictor import Predictor, Result
from dfq_mm.inference.results import Prediction, Predictions
from dfq_mm.inference.review import Review
from dfq_mm.inference.running_table import CLASS_TABLE, INPUT, Row, write_rows

FORMAT_VERSION = 1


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
    batch_size: int = BATCH_SIZE,
    device: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    others: Sequence[str | Path | Model] = (),
    adapt: bool = False,
    dicom_seg: bool = False,
    seg_nrrd: bool = False,
    review: bool = True,
) -> Predictions:
    """Predict on files, DICOM folders and folders of either, and write the results under ``out``.

    An input that cannot be used does not stop the others: look at the result's ``failed``.

    Args:
        checkpoint: whatever ``load_model`` takes.
        probabilities: also write each class's probability map.
        overlays: also draw each mask's contours on its scan.
        flips, largest_component, fill_holes, batch_size: as in ``Predictor``.
        device: such as ``"cpu"`` or ``"cuda:1"``; by default a GPU if there is one.
        progress: called with the number of inputs dealt with, and the number in all.
        others: further models to average with.
        adapt: adapt to these scans first, unless that fails its checks.
        dicom_seg: also write each mask of a DICOM series as a DICOM SEG.
        seg_nrrd: also write each mask as a segmentation of 3D Slicer.
        review: also write ``review.csv`` and ``review.html``.

    Raises:
        InputError: there is no input at all, or the checkpoint or ``out`` cannot be used.
    """
    paths = [inputs] if isinstance(inputs, str | Path) else list(inputs)
    # A mistyped input is named before a model has taken seconds to load.
    if not any(map(os.path.exists, paths)):
        _search(paths, out, ())
    if adapt:
        refuse_onnx_files([checkpoint, *others], "adapt")
    models = [load_model(model, device) for model in (checkpoint, *others)]
    options: dict[str, Any] = {"largest_component": largest_component, "fill_holes": fill_holes}
    options |= {"flips": flips, "batch_size": batch_size, "review": review}
    predictor = Predictor(*models, **options)
    search = _search(paths, out, predictor.model.channel_names)
    of_masks = {"overlays": overlays, "dicom_seg": dicom_seg, "seg_nrrd": seg_nrrd}
    if not predictor.segments and (any(of_masks.values()) or largest_component or fill_holes):
        raise InputError(
            "This checkpoint classifies, so there are no masks to draw or clean. "
            "Leave out --overlays, --dicom-seg, --seg-nrrd, --largest-component and --fill-holes."
        )
    adaptations = []
    if adapt:
        from dfq_mm.inference.tuning.adaptation import adapted  # It needs torch.

        sample = partial(_sample, search)
        adaptations = [adapted(model, sample, len(search.scans)) for model in models]
        predictor = Predictor(*(adaptation.model for adaptation in adaptations), **options)
    identity = _identity(predictor)
    settings = {
        "checkpoint": None if isinstance(checkpoint, Model) else printable(checkpoint),
        "with": [printable(other) for other in others if not isinstance(other, Model)],
        "model": identity,
        "flips": flips,
        "adapt": "consistency" if any(each.is_adapted for each in adaptations) else None,
    }
    check_writable(Path(out))
    with locked_folder(out, "--out"):
        folder = OutputFolder(Path(out), search, identity)
        extras = {"probabilities": probabilities, **of_masks}
        predictions = _predict_each(predictor, search, folder, settings, progress, **extras)
    return replace(predictions, adaptation=tuple(each.outcome for each in adaptations))


def _identity(predictor: Predictor) -> str:
    """A digest of the weights and settings, by which a folder knows its model again."""
    protocol = predictor.protocol
    cleans = replace(
        protocol, largest_component=protocol.largest_component or bool(predictor.cleaned)
    )
    overruled = ["largest"] if protocol.largest_component and predictor.model.cleaned else []
    weights = [model.identity for model in predictor.models]
    curves = [predictor.calibration.curves] if predictor.calibration else []
    return digest([weights, predictor.flips, repr(cleans), *overruled, *curves], 16)


def _predict_each(
    predictor: Predictor,
    search: FoundScans,
    folder: OutputFolder,
    settings: Mapping[str, object],
    progress: Callable[[int, int], None] | None,
    *,
    probabilities: bool,
    overlays: bool,
    dicom_seg: bool,
    seg_nrrd: bool,
) -> Predictions:
    inputs = {entry.input for entry in folder.ledger.entries.values()}
    inputs.update(str(path.absolute()) for path, _ in search.scans)
    review, page_builder = predictor.review, Review(predictor, len(inputs))
    # Written at once, so that the folder is known to be ours even if the process is killed.
    about = _about(predictor, settings)
    folder.ledger.save(about | {"failed": [], "finished": False}, ())
    done: dict[Entry, Prediction] = {}
    failed, reader_notes = dict(search.problems), list[tuple[Path, str]]()
    not_dicom: list[Path] = []

    def report() -> None:
        if progress:
            progress(len(done) + len(failed) - len(search.problems), len(search.scans))

    def readable() -> Iterator[Scan]:
        for path, _ in search.scans:
            report()
            try:
                yield read_scan(path, search.channels.get(path, ()))
            except InputError as error:
                failed[path] = str(error)

    def write(scan: Scan, result: Result | InputError) -> None:
        if isinstance(result, InputError):
            raise result
        reader_notes.extend(scan.notes)
        labels, mask, entry = predictor.labels, result.mask, folder.enter(scan)
        channels = search.channels.get(scan.path, ())
        row = {name: getattr(result, name) for name in ("confidence", "confidences", "flags")}
        if mask is None:
            folder.ledger.note_result(entry, str(result.label))
            by_class = dict(zip(predictor.outputs, result.probabilities.tolist(), strict=True))
            row |= {"label": result.label, "probabilities": by_class, "findings": result.findings}
        else:
            stored = labels.encode(mask, picture=not scan.is_volume)
            folder.ledger.note_result(entry, stored)
            row["mask"] = folder.write_mask(
                entry, scan, stored, earlier_masks(predictor, mask, scan)
            )
            if review:
                keep_mask(folder.ledger, entry, mask)
            if probabilities:
                maps = result.probabilities
                row["probability_map"] = folder.write_probabilities(entry, scan, maps)
            if overlays:
                row["overlay"] = folder.write_overlay(entry, scan, mask, labels.structures)
            if dicom_seg and is_dicom(scan.path):
                row["dicom_seg"] = folder.write_dicom_seg(entry, scan, mask, labels)
            elif dicom_seg:
                not_dicom.append(scan.path)
            if seg_nrrd:
                row["seg_nrrd"] = folder.write_seg_nrrd(entry, scan, mask, labels)
        if review:
            page_builder.add(scan, result, entry)
        done[entry] = Prediction(scan.path, channels=channels, **row)

    def save_record() -> None:
        errors = [{"input": str(path.absolute()), "error": text} for path, text in failed.items()]
        finished = len(done) + len(failed) == len(search.scans) + len(search.problems)
        site = page_builder.site and asdict(page_builder.site)
        folder.ledger.save(about | {"failed": errors, "finished": finished, "site": site}, done)

    with ExitStack() as at_end:
        # Also where a table cannot be replaced, as while a spreadsheet has it open.
        at_end.callback(save_record)
        try:
            for scan, result in predictor.each(readable(), probabilities=probabilities):
                try:
                    write(scan, result)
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
            page = page_builder.write(folder, failed) if review else None
            if not review:
                folder.shelve_outdated_review()
    notes = search.notes() + grouped_notes(reader_notes) + folder.notes()
    if not_dicom:
        notes.append(f"These are not DICOM, so they have a mask but no SEG: {examples(not_dicom)}.")
    return Predictions(
        tuple(done.values()),
        failed,
        tuple(search.masks),
        table,
        page,
        page_builder.unchecked if review else (),
        folder.ledger.shelf.folder,
        [*notes, *predictor.model.notes],
        folder.root,
        tuple(Path(entry.input) for entry in page_builder.drawn),
        page_builder.site,
    )


def _search(paths: Sequence[str | Path], out: str | Path, channels: Sequence[str]) -> FoundScans:
    search = find_scans(paths, output_folders(Path(out)), channels)
    if not search.scans:
        raise InputError("\n".join(search.problems.values()) or "Name at least one scan.")
    return search


def _sample(search: FoundScans, count: int) -> Iterator[Scan]:
    """Evenly spread. One that cannot be read is reported when its turn comes to be predicted."""
    for place in range(count):
        path = search.scans[place * len(search.scans) // count][0]
        with suppress(InputError):
            yield read_scan(path, search.channels.get(path, ()))


def _write_table(
    folder: OutputFolder, classes: Sequence[str], done: Mapping[Entry, Prediction]
) -> Path:
    columns = [f"p_{name}" for name in classes]
    header = [INPUT, "class", *columns]
    new = []
    for entry, row in done.items():
        cells = (entry.listed_as, row.label, *row.probabilities.values())
        new.append(Row(dict(zip(header, cells, strict=True))))
    rows = folder.with_earlier_rows(CLASS_TABLE, header, new)
    with folder.rewriting(CLASS_TABLE) as path:
        write_rows(path, header, rows, columns)
    return folder.root / CLASS_TABLE


def _about(predictor: Predictor, settings: Mapping[str, object]) -> dict[str, Any]:
    """What the record says of the model."""
    model, labels, protocol = predictor.model, predictor.labels, predictor.protocol
    record = {"format_version": FORMAT_VERSION, "dfq_mm": __version__, "task": model.task}
    record |= {**settings, "classes": list(labels.classes), "labels": labels.to_dict()}
    record["calibrated"] = bool(predictor.calibration)
    if model.task == "classification":
        thresholds = {"thresholds": predictor.thresholds} if labels.multi_label else {}
        return record | {"table": CLASS_TABLE} | thresholds
    indices = np.arange(len(labels.classes))
    return record | {
        "mask_values": {
            kind: labels.encode(indices, picture=kind == "picture").tolist()
            for kind in ("picture", "volume")
        },
        "probability_maps": predictor.outputs,
        "threshold": protocol.threshold if model.regions else None,
        "largest_component": protocol.largest_component,
        "remove_strays": list(predictor.cleaned),
        "fill_holes": protocol.fill_holes,
    }
