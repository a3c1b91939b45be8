"""The lists that ``dfq-mm predict`` and nnU-Net leave beside their masks."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from more_itertools import map_reduce

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.storage.formats import split_suffix
from dfq_mm.data.storage.records import check_version, load_object


@dataclass(frozen=True)
class Manifest:
    """What the tool that wrote a folder of masks says about them. By default, nothing."""

    #: The cases that each listed file is for; none if its image is not in the table.
    cases: Mapping[Path, list[Case]] = field(default_factory=dict)
    #: Cases whose prediction failed, so that a mask of that name is an older one.
    failed: frozenset[Case] = frozenset()
    #: Subfolders that hold something other than masks.
    extras: tuple[str, ...] = ()
    #: "indices" or "stored", if the tool always writes one of them.
    values: str | None = None
    labels: LabelScheme | None = None


def _of_nnunet(block: Any, files: list[Path], table: CaseTable) -> Manifest:
    by_name = {(case.site, case.name): [case] for case in table.cases}
    names = block.get("case_names", {})
    cases = {
        file: by_name.get((block["sites"][stem], names[stem]), [])
        for file in files
        if (stem := split_suffix(file)[0]) in names
    }
    labels = block.get("origin", {}).get("labels")
    return Manifest(cases, values="indices", labels=labels and LabelScheme.from_dict(labels))


def _of_predict(record: Any, folder: Path, table: CaseTable) -> Manifest:
    by_image = map_reduce(table.cases, lambda case: os.path.realpath(case.image))

    def cases_of(entry: Any) -> list[Case]:
        return by_image.get(os.path.realpath(entry["input"]), [])

    cases = {folder / entry["mask"]: cases_of(entry) for entry in record["outputs"]}
    failed = frozenset(case for entry in record["failed"] for case in cases_of(entry))
    # If no input is in the table, the data has been moved or copied, and only names are left.
    known = cases if any(cases.values()) else {}
    return Manifest(known, failed, ("overlays", "probabilities"), "stored")


def read_manifest(folder: Path, files: list[Path], table: CaseTable) -> Manifest:
    """What ``predictions.json``, or nnU-Net's copy of ``dataset.json``, says about ``files``."""
    path = folder / "predictions.json"
    try:
        # Other tools use these file names too.
        if "dfq_mm" in (record := load_object(path)):
            check_version(record, path)
            return _of_predict(record, folder, table)
        path = folder / "dataset.json"
        if "dfq_mm" in (description := load_object(path)):
            return _of_nnunet(description["dfq_mm"], files, table)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} does not list masks as dfq-mm does ({error!r}). Remove it to pair by name."
        ) from error
    return Manifest()
