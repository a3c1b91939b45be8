"""The cases of a fine-tuning: the new ones, the sources, and the folds."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from more_itertools import distribute

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.splits import Split
from dfq_mm.data.storage.formats import split_suffix
from dfq_mm.data.storage.records import read_record
from dfq_mm.engine.host.datasets import SplitSettings
from dfq_mm.engine.run.resuming import check_same_files, describe_data
from dfq_mm.inference.journal import Journal
from dfq_mm.inference.outputs import RECORD, rows_of


def _correction(mask: Path, journal: Journal) -> Path | None:
    """3D Slicer saves over a mask, or beside it under its own suffix."""
    stems = (mask.name, split_suffix(mask)[0])
    endings = (".seg.nrrd", "-label.nrrd", "-label.nii.gz", ".seg.nii.gz")
    beside = (mask.with_name(stem + ending) for ending in endings for stem in stems)
    return next(filter(Path.is_file, beside), mask if journal.is_edited(mask) else None)


def new_cases(root: Path) -> CaseTable:
    """A data set, or of a folder of predictions the masks that have been corrected."""
    outputs = rows_of(read_record(root / RECORD)) if root.is_dir() else None
    if not outputs:
        return load_cases(root)
    journal, site, cases = Journal(root), "corrected", []
    for row in outputs:
        if mask := _correction(root / row["mask"], journal):
            channels = tuple(map(Path, row.get("channels", ())))
            cases.append(Case(site, row["mask"], Path(row["input"]), mask, channels=channels))
    if not cases:
        raise InputError(
            f"No mask in {root} has changed since it was predicted. Save a corrected one over it, "
            "or beside it as NAME.seg.nrrd."
        )
    return CaseTable(root, "predictions", tuple(cases))


def source_split(
    meta: Mapping[str, Any], sources: str | Path | None, log: Callable[[str], object]
) -> Split | None:
    """The split of a checkpoint's training, if its data is at hand and has not changed."""
    if str(sources) == "none":
        return None
    block = meta["dataset_meta"]["dfq_mm"]
    root = sources or block["data"]["data_root"]
    stated = {"data_root": root, "source_sites": block["source_sites"]}
    stated |= {} if block["data"].get("intra_site") else {"target_site": None}
    try:
        split = SplitSettings.among(block["data"] | stated).apply(table := load_cases(root))
        check_same_files(meta, describe_data(table, split), str(root))
    except InputError as error:
        if sources is not None:
            raise InputError(f"--sources {root} is not what the model trained on.") from error
        log(f"The source data is no longer at {root}, or has changed. --sources can name it.")
        return None
    return split


def folds_by_patient(cases: Sequence[Case], count: int) -> list[list[Case]]:
    """Up to ``count`` parts to hold out in turn; none if there is only one patient."""
    patients = list(dict.fromkeys((c.site, c.patient) for c in sorted(cases, key=_by_class)))
    parts = map(set, distribute(min(count, len(patients)) or 1, patients))
    folds = [[case for case in cases if (case.site, case.patient) in part] for part in parts]
    return folds if len(folds) > 1 else []


def _by_class(case: Case) -> str:
    return case.label or ""
