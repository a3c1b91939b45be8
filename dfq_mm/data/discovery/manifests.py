"""The lists that ``dfq-mm predict`` and nnU-Net leave beside their masks."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import filterfalse, takewhile
from pathlib import Path
from typing import Any

from more_itertools import ilen, map_reduce

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.storage.formats import split_suffix
from dfq_mm.data.storage.records import check_version, load_object
from dfq_mm.data.storage.shelf import PREVIOUS

#: The list that ``dfq-mm predict`` leaves.
RECORD = "predictions.json"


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


def _shared_ending(row: Any, case: Case) -> int:
    """How many names, from the file's own upwards, a row's input and a case's image share."""
    pairs = zip(Path(row["input"]).parts[::-1], case.image.parts[::-1], strict=False)
    return ilen(takewhile(lambda pair: pair[0] == pair[1], pairs))


def _among_namesakes(rows: list[Any], cases: list[Case]) -> dict[str, list[Case]]:
    """Pair masks such as 001 and 001-2, whose scans share a name, by those scans' folders."""
    by_mask: dict[str, list[Case]] = {row["mask"]: [] for row in rows}
    for case in cases:
        most = max(_shared_ending(row, case) for row in rows)
        for row in rows:
            if 0 < most == _shared_ending(row, case) == max(_shared_ending(row, c) for c in cases):
                by_mask[row["mask"]].append(case)
    return by_mask


def _of_predict(record: Any, folder: Path, table: CaseTable) -> Manifest:
    by_image = map_reduce(table.cases, lambda case: os.path.realpath(case.image))

    def cases_of(row: Any) -> list[Case]:
        return by_image.get(os.path.realpath(row["input"]), [])

    earlier, latest = record.get("earlier_outputs", []), record["outputs"]
    rows = list({row["mask"]: row for row in earlier + latest if row.get("mask")}.values())
    # If no input is in the table, the data has been moved or copied, and only names are left.
    listed: dict[str, list[Case]] = {}
    if any(map(cases_of, latest)):
        listed = {row["mask"]: [] for row in latest if row.get("mask")}
    # A scan that has several masks, under different names, is scored by its latest.
    newest = {case: row["mask"] for row in rows for case in cases_of(row)}
    for row in filter(cases_of, rows):
        listed[row["mask"]] = [case for case in cases_of(row) if newest[case] == row["mask"]]
    unplaced = map_reduce(set(table.cases) - newest.keys(), lambda case: case.image.name)
    for group in map_reduce(rows, lambda row: row.get("wanted_name", row["mask"])).values():
        if len(group) > 1 and (moved := list(filterfalse(cases_of, group))):
            names = {Path(row["input"]).name for row in moved}
            listed |= _among_namesakes(moved, [c for n in names for c in unplaced.get(n, ())])
    failed = frozenset(case for row in record["failed"] for case in cases_of(row))
    cases = {folder / mask: owners for mask, owners in listed.items()}
    return Manifest(cases, failed, ("overlays", "probabilities", "slicer", PREVIOUS), "stored")


def read_manifest(folder: Path, files: list[Path], table: CaseTable) -> Manifest:
    """What ``predictions.json``, or nnU-Net's copy of ``dataset.json``, says about ``files``."""
    path = folder / RECORD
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
