"""The files that a scored run leaves, whichever host trained it, and the means in them."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import map_reduce
from rich import box
from rich.table import Table
from rich.text import Text

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.names import examples
from dfq_mm.data.storage.files import atomic_path, write_json
from dfq_mm.data.storage.records import check_version, read_record, write_record
from dfq_mm.data.storage.tables import read_own_csv, write_csv
from dfq_mm.metrics import classification, detection, findings, migrations, surface
from dfq_mm.metrics.findings import MULTI_LABEL
from dfq_mm.metrics.protocols import PROTOCOLS, SKIP

FORMAT_VERSION = 2
SUMMARY, CASES, SOURCE_CASES = "summary.json", "cases.csv", "source_cases.csv"
EARLIER_SUMMARY = "summary.earlier.json"
#: The facts of a run that name local paths or cases, and so are kept out of its summary.
LOCAL = "summary.local.json"
_LOCAL_FACTS = ("data_root", "predictions", "warnings", "missing")
TASK_SCORES = {
    "segmentation": surface.SCORES,
    "classification": (*classification.SCORES,),
    MULTI_LABEL: findings.SCORES,
}
SCORE_TITLES = {
    "dice": "Dice",
    "asd": "ASD",
    "assd": "ASSD",
    "hd95": "HD95",
    detection.SENSITIVITY: "Lesion sensitivity",
    detection.FALSE_POSITIVE_RATE: "False positives a scan",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "auc": "AUC",
    "average_precision": "Average precision",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
}
_KEY_COLUMNS = ("site", "case", "structure")


@dataclass(frozen=True)
class CaseScore:
    """One structure of one case. An empty ``patient`` means that the case is its own patient.

    For classification ``structure`` is the true class, and ``scores`` holds ``correct`` (0 or 1)
    and a probability ``p_<class>`` for each class. With several labels a case it is a finding, and
    ``scores`` is a ``dfq_mm.metrics.findings.Row``.
    """

    site: str
    case: str
    structure: str
    scores: Mapping[str, float]
    patient: str = ""

    @property
    def presence(self) -> tuple[float | None, float | None]:
        """Whether the truth and the prediction hold the structure; None if it was not recorded."""
        return self.scores.get(surface.IN_TRUTH), self.scores.get(surface.IN_PREDICTION)


@dataclass(frozen=True)
class RunResults:
    """A run folder as read back: ``rows`` are the scored site's, ``source_rows`` validation's."""

    folder: Path
    summary: Mapping[str, Any]
    rows: tuple[CaseScore, ...]
    source_rows: tuple[CaseScore, ...]

    @property
    def absent(self) -> str:
        """The rule by which a structure in neither mask was scored."""
        return migrations.absent_rule(self.summary)

    @cached_property
    def absent_matters(self) -> bool:
        """Whether the other rule could give other means."""
        return any(
            row.presence == (0, 0) or migrations.may_be_in_neither_mask(row.scores)
            for row in (*self.rows, *self.source_rows)
        )


def withdraw_summary(folder: Path) -> bool:
    """Rename a summary that is about to be replaced, lest a failure leave it looking current."""
    with suppress(FileNotFoundError):
        (folder / SUMMARY).replace(folder / EARLIER_SUMMARY)
        return True
    return False


@contextmanager
def replacing_summary(folder: Path) -> Iterator[None]:
    """Withdraw a summary, and put it back if the work is refused for a mistake."""
    withdrawn = withdraw_summary(folder)
    try:
        yield
    except InputError as error:
        if withdrawn and (folder / EARLIER_SUMMARY).exists():
            (folder / EARLIER_SUMMARY).replace(folder / SUMMARY)
            error.args = (f"{error}\n{folder / SUMMARY} is still the earlier run's.",)
        raise


def scored_task(task: str, labels: LabelScheme) -> str:
    """The key of ``TASK_SCORES`` for a model of this task."""
    return MULTI_LABEL if labels.multi_label else task


def summarize(rows: Iterable[CaseScore], task: str) -> dict[str, Any]:
    """Average over cases, then structures, then sites, so that a large site does not dominate.

    A mean that has nothing to average is None.
    """
    by_task = {"segmentation": _segmentation_site, MULTI_LABEL: _findings_site}
    summarize_site = by_task.get(task, _classification_site)
    sites = {
        site: summarize_site(group)
        for site, group in map_reduce(rows, lambda row: row.site).items()
    }
    mean = _means([site["mean"] for site in sites.values()], task)
    counts = _totals(list(sites.values())) if task == "segmentation" else {}
    return {"mean": mean, **counts, "sites": sites}


def write_results(
    folder: str | Path | None,
    rows: Sequence[CaseScore],
    *,
    task: str,
    protocol: str,
    source_rows: Sequence[CaseScore] = (),
    run: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write the per-case tables, then ``summary.json``, whose presence marks a finished run.

    Returns the summary, with the facts that go to ``LOCAL`` in its place. Without a
    ``folder``, nothing is written. ``run`` names the rule for ``absent`` structures where that is
    not the protocol's own.
    """
    rule = PROTOCOLS[protocol].absent if protocol in PROTOCOLS else SKIP
    summary = {
        "format_version": FORMAT_VERSION,
        "task": task,
        "protocol": protocol,
        **({"absent": rule} if task == "segmentation" else {}),
        **(run or {}),
        **summarize(rows, task),
        "source": summarize(source_rows, task),
    }
    if folder is None:
        return summary
    folder, (public, local) = Path(folder), _split_off_local(summary)
    # An earlier summary must not vouch for tables that it does not describe.
    withdraw_summary(folder)
    # No file is replaced until there has been room for all. They are renamed in reverse order.
    with ExitStack() as files:
        write_json(files.enter_context(atomic_path(folder / SUMMARY)), public)
        write_record(files.enter_context(atomic_path(folder / LOCAL)), local)
        _write_rows(files.enter_context(atomic_path(folder / CASES)), rows)
        if source_rows:
            _write_rows(files.enter_context(atomic_path(folder / SOURCE_CASES)), source_rows)
        else:
            (folder / SOURCE_CASES).unlink(missing_ok=True)
    (folder / EARLIER_SUMMARY).unlink(missing_ok=True)
    return summary


def _split_off_local(summary: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """What may be handed on, and what stays on site."""
    public = {key: value for key, value in summary.items() if key not in _LOCAL_FACTS}
    local = {key: value for key, value in summary.items() if key in _LOCAL_FACTS}
    if os.path.isabs(checkpoint := summary.get("checkpoint") or ""):
        public["checkpoint"], local["checkpoint"] = Path(checkpoint).name, checkpoint
    if missing := local.get("missing"):
        public["missing"] = {"treated_as": missing["treated_as"], "count": len(missing["cases"])}
    return public, local


def read_results(folder: str | Path) -> RunResults:
    """Read what ``write_results`` wrote. A missing, damaged or newer file is an InputError."""
    folder = Path(folder)
    path = folder / SUMMARY
    try:
        summary = json.loads(path.read_text(encoding="utf-8"))
        check_version(summary, path, FORMAT_VERSION)
        if summary["task"] not in TASK_SCORES:
            raise ValueError(f"unknown task {summary['task']!r}")
        if migrations.has_local_file(summary):
            summary |= read_record(folder / LOCAL) | {"format_version": summary["format_version"]}
        has_source = summary["source"]["sites"]
        rows = _read_rows(path := folder / CASES, summary)
        source_rows = _read_rows(path := folder / SOURCE_CASES, summary) if has_source else ()
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is missing or damaged ({type(error).__name__}: {error}). Score the run again."
        ) from error
    return RunResults(folder, summary, rows, source_rows)


def results_table(summary: Mapping[str, Any]) -> Table:
    """The scored sites of a summary, for printing with rich."""
    task, unit = summary["task"], summary.get("distance_unit")
    title = f"{summary['protocol']} protocol"
    if summary.get("selection"):
        title += f", checkpoint: {summary['selection']}"
    if summary.get("synthetic"):
        title += ", synthetic data"
    if task == MULTI_LABEL:
        return _findings_table(summary, title)
    table = Table(title=Text(title))
    table.add_column("Site", overflow="fold")
    if task == "segmentation":
        table.add_column("Structure", overflow="fold")
    table.add_column("Cases", justify="right")
    for name in TASK_SCORES[task]:
        suffix = unit if name in surface.DISTANCES else "%"
        table.add_column(SCORE_TITLES[name] + (f" ({suffix})" if suffix else ""), justify="right")

    def add(labels: Sequence[object], means: Mapping[str, Any], style: str = "") -> None:
        cells = [format_score(name, means[name]) for name in TASK_SCORES[task]]
        table.add_row(*(Text(str(label)) for label in labels), *cells, style=style)

    structures = []
    for name, site in summary["sites"].items():
        if task == "classification":
            add([name, site["cases"]], site["mean"])
            continue
        for structure, means in site["structures"].items():
            add([name, structure, means["cases"]], means)
            structures.append(means)
    if table.row_count > 1:
        table.add_section()
        add(["Mean", "", ""] if task == "segmentation" else ["Mean", ""], summary["mean"], "bold")
    is_skipped = migrations.absent_rule(summary) == SKIP
    fate = "left out of every mean" if is_skipped else "scored as perfect"
    counts = {
        "absent_from_both": f"In neither mask, and {fate}",
        "false_alarms": "False alarms, predicted where the truth has none",
        "distances_left_out": "Left out of the distances, for an empty prediction or truth",
    }
    totals = {text: sum(means.get(key, 0) for means in structures) for key, text in counts.items()}
    table.caption = "\n".join(f"{text}: {n}" for text, n in totals.items() if n) or None
    return table


def _findings_table(summary: Mapping[str, Any], title: str) -> Table:
    table = Table(title=Text(title), box=box.SIMPLE_HEAD, collapse_padding=True, show_edge=False)
    unscored = []
    for name in ("Site", "Finding"):
        table.add_column(name, overflow="fold")
    for name in ("Positive", "AUC (%)", "AP (%)", "Sens. (%)", "Spec. (%)"):
        table.add_column(name, justify="right")

    def add(labels: Sequence[str], means: Mapping[str, Any], style: str = "") -> None:
        cells = (format_score(name, means[name]) for name in findings.SCORES)
        table.add_row(*map(Text, labels), *cells, style=style)

    for site, scores in summary["sites"].items():
        for name, means in scores["structures"].items():
            add([site, name, f"{means['positives']} of {means['cases']}"], means)
            unscored += [f"{name} at {site}"] * (not 0 < means["positives"] < means["cases"])
    add(["Mean", "", ""], summary["mean"], "bold")
    if unscored:
        left_out = f"Left out, with no positive or no negative case: {examples(unscored, 8)}."
        table.caption = Text(left_out)
    return table


def headline(summary: Mapping[str, Any]) -> str:
    """The main score of a summary in a few words, such as "Dice 82.31 on Porto"."""
    name = TASK_SCORES[summary["task"]][0]
    mean = format_score(name, summary["mean"][name])
    return f"{SCORE_TITLES[name]} {mean} on {examples([*summary['sites']])}"


def display_scale(score: str) -> float:
    """Distances and counts are shown as they are, and everything else in per cent."""
    counts = ("false_alarms", detection.FALSE_POSITIVE_RATE)
    return 1.0 if score in (*surface.DISTANCES, *counts) else 100.0


def format_score(score: str, value: float | None) -> str:
    """A stored value as tables print it."""
    return "n/a" if value is None or math.isnan(value) else f"{value * display_scale(score):.2f}"


def _segmentation_site(rows: Sequence[CaseScore]) -> dict[str, Any]:
    structures = {
        name: {
            **_means([row.scores for row in group], "segmentation"),
            "cases": len(group),
            "absent_from_both": sum(row.presence == (0, 0) for row in group),
            "false_alarms": sum(row.presence == (0, 1) for row in group),
            "missed": sum(row.presence == (1, 0) for row in group),
            "distances_left_out": sum(
                math.isnan(row.scores.get("asd", 0)) and row.presence != (0, 0) for row in group
            ),
            **detection.summarize_lesions(name, [row.scores for row in group]),
        }
        for name, group in map_reduce(rows, lambda row: row.structure).items()
    }
    return {
        "cases": len({row.case for row in rows}),
        "mean": _means(list(structures.values()), "segmentation"),
        **_totals(list(structures.values())),
        "structures": structures,
    }


def _totals(entries: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    names = ("absent_from_both", "false_alarms", "missed")
    return {name: sum(entry[name] for entry in entries) for name in names}


def _classification_site(rows: Sequence[CaseScore]) -> dict[str, Any]:
    classes = [key.removeprefix("p_") for key in rows[0].scores if key.startswith("p_")]
    # A true class that the model does not know is one to which it gives no probability.
    classes = list(dict.fromkeys([*classes, *(row.structure for row in rows)]))
    labels = [classes.index(row.structure) for row in rows]
    probabilities = [[row.scores.get(f"p_{name}", 0.0) for name in classes] for row in rows]
    structures = {
        name: {"recall": _mean(row.scores["correct"] for row in group), "cases": len(group)}
        for name, group in map_reduce(rows, lambda row: row.structure).items()
    }
    mean = {name: score(labels, probabilities) for name, score in classification.SCORES.items()}
    return {"cases": len(rows), "mean": mean, "structures": structures}


def _findings_site(rows: Sequence[CaseScore]) -> dict[str, Any]:
    structures = map_reduce(
        rows, lambda row: row.structure, lambda row: row.scores, findings.finding_scores
    )
    mean = _means(list(structures.values()), MULTI_LABEL)
    return {"cases": len({row.case for row in rows}), "mean": mean, "structures": structures}


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None and not math.isnan(value)]
    return float(np.mean(defined)) if defined else None


def _means(entries: Sequence[Mapping[str, Any]], task: str) -> dict[str, float | None]:
    return {name: _mean(entry.get(name) for entry in entries) for name in TASK_SCORES[task]}


def _write_rows(path: Path, rows: Sequence[CaseScore]) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row.scores))
    grouped = any(row.patient not in ("", row.case) for row in rows)
    lines = (
        [row.site, row.case, row.structure, *(float(row.scores.get(n, math.nan)) for n in names)]
        + [row.patient] * grouped
        for row in rows
    )
    write_csv(path, [*_KEY_COLUMNS, *names] + ["patient"] * grouped, lines)


def _read_rows(path: Path, summary: Mapping[str, Any]) -> tuple[CaseScore, ...]:
    rows = []
    for line in read_own_csv(path):
        site, case, structure = (line.pop(column) for column in _KEY_COLUMNS)
        patient = line.pop("patient", migrations.patient_in_summary(summary, site, case))
        scores = {name: float(text or "nan") for name, text in line.items()}
        rows.append(CaseScore(site, case, structure, scores, "" if patient == case else patient))
    return tuple(rows)
