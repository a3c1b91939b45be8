"""The cases of a fine-tuning: the new ones, the sources, and the folds."""

from collections.abc import Callable, Sequence
from pathlib import Path

from more_itertools import distribute

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.splits import Split
from dfq_mm.data.storage.formats import split_suffix
from dfq_mm.data.storage.records import read_record
from dfq_mm.engine.predicting.trained import TrainedModel
from dfq_mm.inference.journal import Journal
from dfq_mm.inference.outputs import RECORD


def _correction(mask: Path, journal: Journal) -> Path | None:
    """3D Slicer saves over a mask, or beside it under its own suffix."""
    stems = (mask.name, split_suffix(mask)[0])
    endings = (".seg.nrrd", "-label.nrrd", "-label.nii.gz", ".seg.nii.gz")
    beside = (mask.with_name(stem + ending) for ending in endings for stem in stems)
    return next(filter(Path.is_file, beside), mask if journal.is_edited(mask) else None)


def new_cases(root: Path) -> CaseTable:
    """A data set, or of a folder of predictions the masks that have been corrected."""
    outputs = read_record(root / RECORD).get("outputs") if root.is_dir() else None
    if not outputs:
        return load_cases(root)
    journal, site, cases = Journal(root), root.resolve().name, []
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
    model: TrainedModel, sources: str | Path | None, log: Callable[[str], object]
) -> Split | None:
    """The split that the model was trained with, if its data is at hand."""
    if sources is not None:
        return None if str(sources) == "none" else model.split(sources)
    try:
        return model.split()
    except InputError:
        log(f"The source data is no longer at {model.data['data_root']}; --sources can name it.")
        return None


def folds_by_patient(cases: Sequence[Case], count: int) -> list[list[Case]]:
    """Up to ``count`` parts to hold out in turn; none if there is only one patient."""
    patients = list(dict.fromkeys((c.site, c.patient) for c in sorted(cases, key=_by_class)))
    parts = map(set, distribute(min(count, len(patients)) or 1, patients))
    folds = [[case for case in cases if (case.site, case.patient) in part] for part in parts]
    return folds if len(folds) > 1 else []


def _by_class(case: Case) -> str:
    return case.label or ""
