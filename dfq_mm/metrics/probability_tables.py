"""Scoring a classifier's table of probabilities, from any tool, against a data set."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from more_itertools import duplicates_everseen, ilen, longest_common_prefix, map_reduce

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.discovery.cases_csv import SPELLINGS
from dfq_mm.data.discovery.matching import Matches
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.names import as_spelt_in, bullets, examples, fold
from dfq_mm.data.storage.tables import read_sheet
from dfq_mm.metrics.classification import scores_of_case
from dfq_mm.metrics.findings import DEFAULT_THRESHOLD
from dfq_mm.metrics.protocols import get_protocol
from dfq_mm.metrics.results import CaseScore
from dfq_mm.metrics.scoring import FolderScores, expected_cases

_COLUMNS = {"input": ("input", "image", "path", "file", *SPELLINGS["image"])}
_EXAMPLE = "It starts like this:\n  input,p_Effusion,p_Mass\n  leeds/001.png,0.91,0.02"


def _probability(cell: str) -> float:
    with suppress(ValueError):
        return float(cell.replace(",", "."))
    return math.nan


def read_probabilities(path: Path) -> tuple[list[str], list[tuple[str, list[float]]]]:
    """The names in the columns ``p_NAME``, and each row's input with its probabilities."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give the --out folder of `dfq-mm predict`.")
    sheet = read_sheet(path, _COLUMNS, ["input"], _EXAMPLE)
    places = {i: h[2:] for i, h in enumerate(sheet.header) if h.lower().startswith(("p_", "p "))}
    if not places:
        raise InputError(f"{path} has no column of probabilities. {_EXAMPLE}")
    if (twice := next(duplicates_everseen(places.values()), None)) is not None:
        raise InputError(f"{path} has two columns called p_{twice}. Remove one.")
    rows, problems = [], []
    for line, cells in sheet.lines.items():
        row = [_probability("".join(cells[i : i + 1])) for i in places]
        rows.append((sheet.named(cells)["input"], row))
        if not all(0 <= probability <= 1 for probability in row):
            problems.append(f"line {line} needs a number from 0 to 1 in each column p_NAME")
    if problems:
        raise InputError(f"{path} cannot be scored:{bullets(problems)}")
    return list(places.values()), rows


def _ending(path: object) -> list[str]:
    """A path's parts, the last first."""
    return [part for part in re.split(r"[\\/]", fold(str(path))) if part][::-1]


def _match(
    inputs: Sequence[str], table: CaseTable, sites: Sequence[str]
) -> tuple[dict[Case, int], list[str]]:
    """Each case's row, whose input ends most like its image's path, and the inputs left over."""

    def likeness(parts: list[str], case: Case) -> tuple[int, bool]:
        return ilen(longest_common_prefix([parts, _ending(case.image)])), case.site in sites

    by_name = map_reduce(table.cases, lambda case: fold(case.image.name))
    claims: dict[Case, list[tuple[int, int]]] = {}
    for row, listed in enumerate(inputs):
        parts = _ending(os.path.abspath(listed) if os.path.exists(listed) else listed) or [""]
        ranked = map_reduce(by_name.get(parts[0], ()), partial(likeness, parts))
        if not ranked:
            continue
        if len(best := ranked[max(ranked)]) > 1:
            raise InputError(
                f"{listed} could be any of {examples(best)}. Give --site, or its path."
            )
        claims.setdefault(best[0], []).append((max(ranked)[0], row))
    rows = {}
    for case, rivals in claims.items():
        (length, rows[case]), *others = sorted(rivals, reverse=True)
        if others and others[0][0] == length:
            raise InputError(f"{case} has two predictions, such as {inputs[rows[case]]}. Keep one.")
    used = set(rows.values())
    return rows, [listed for row, listed in enumerate(inputs) if row not in used]


def _check_classes(names: Sequence[str], cases: Sequence[Case], path: Path) -> list[str]:
    """With one class a case. Returns the warnings."""
    if unlabelled := [case for case in cases if not case.label]:
        raise InputError(f"Cases with no label: {examples(unlabelled)}. Give each a class.")
    true = sorted({str(case.label) for case in cases})
    lacking = [name for name in true if name not in names]
    if len(names) < 2 or lacking == true:
        raise InputError(
            f"{path} has probabilities of {examples(names, 8)}, and the cases' classes are "
            f"{examples(true, 8)}. Give it a column p_NAME for each class."
        )
    warning = f"With no probability, every case of these counts as wrong: {examples(lacking, 8)}."
    return [warning] if lacking else []


def score_probabilities(
    path: Path,
    table: CaseTable,
    *,
    thresholds: Mapping[str, float] | None = None,
    sites: Sequence[str] = (),
    split: str | None = None,
    missing: str = "error",
) -> FolderScores:
    """As ``score_folder``. With ``thresholds``, the probabilities are those of findings."""
    headings, listed = read_probabilities(path)
    names = as_spelt_in(table.class_names, headings)
    sites = [table.find_site(site) for site in ([sites] if isinstance(sites, str) else sites)]
    row_of, strays = _match([name for name, _ in listed], table, sites)
    warnings = [f"Rows that match no case: {examples(strays)}."] if strays else []
    cases = expected_cases(table, sites, split, Matches(dict.fromkeys(row_of, path)), warnings)
    absent = [case for case in cases if case not in row_of]
    if len(absent) == len(cases):
        raise InputError(
            f"{path} has no row for the cases to score. Each input must end as its image's path "
            f"does, such as {table.cases[0].image.name}.{bullets(warnings)}"
        )
    if absent:
        count = f"{len(absent)} of {len(cases)} cases have no prediction: {examples(absent, 10)}."
        if missing != "skip":
            raise InputError(f"{count} Add them, or give --missing skip to leave them out.")
        warnings.append(f"{count} They are left out of the scores.")
    if thresholds is None:
        warnings += _check_classes(names, cases, path)
    else:
        thresholds = {
            name: thresholds[heading]
            for name, heading in zip(names, headings, strict=True)
            if heading in thresholds
        }
        if not {*names} & {*table.class_names}:
            raise InputError(f"{table.root} has none of the findings {examples(names, 8)}.")
        if lacking := [name for name in table.class_names if name not in names]:
            warnings.append(f"With no probability, these are not scored: {examples(lacking, 8)}.")
        if unset := [name for name in names if name not in thresholds]:
            warnings.append(f"The threshold is {DEFAULT_THRESHOLD} for {examples(unset, 8)}.")
    labels, rows = LabelScheme(names, multi_label=thresholds is not None), []
    for case in (case for case in cases if case in row_of):
        scores = scores_of_case(case, labels, listed[row_of[case]][1], thresholds or {})
        rows += [CaseScore(case.site, case.name, *item, case.patient) for item in scores.items()]
    return FolderScores(tuple(rows), get_protocol("strict"), "", tuple(warnings), tuple(absent))
