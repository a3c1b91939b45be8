"""``dfq_mm.score``."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dfq_mm import __version__
from dfq_mm.api.arguments import api_function
from dfq_mm.api.labels import read_labels
from dfq_mm.data.cases import CaseTable
from dfq_mm.data.discovery.manifests import RECORD
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import UnknownLayoutError, load_cases
from dfq_mm.data.storage.cache import content_digest
from dfq_mm.data.storage.files import write_json
from dfq_mm.data.storage.locks import locked_folder
from dfq_mm.data.storage.once import reading_once
from dfq_mm.data.storage.records import load_object
from dfq_mm.data.storage.shelf import Shelf
from dfq_mm.data.synthetic import is_synthetic
from dfq_mm.display import Block, Displayed, warn, with_progress
from dfq_mm.inference.running_table import CLASS_TABLE
from dfq_mm.metrics import results
from dfq_mm.metrics.findings import MULTI_LABEL
from dfq_mm.metrics.probability_tables import read_probabilities, score_probabilities
from dfq_mm.metrics.protocols import get_protocol
from dfq_mm.metrics.result_display import ResultDisplay
from dfq_mm.metrics.scoring import FolderScores, score_folder


@dataclass(frozen=True)
class Scores(Displayed):
    """What ``score`` measured.

    Attributes:
        summary: the means by site and structure, as in ``summary.json``, and the ``warnings``.
        rows: the scores of each case and structure.
        out: the folder in which they were saved, if any.
    """

    summary: dict[str, Any]
    rows: tuple[results.CaseScore, ...]
    out: Path | None

    def __repr__(self) -> str:
        return f"<Scores: {results.headline(self.summary)}>"

    def blocks(self) -> Iterator[Block]:
        yield from ResultDisplay(self.summary).blocks()
        if self.out:
            yield f"Scores by case: {self.out / results.CASES}"


@api_function
@reading_once()
def score(
    predictions: str | Path,
    data: str | Path,
    *,
    labels: Mapping[str, Any] | str | Path | None = None,
    config: str | Path | None = None,
    protocol: Literal["strict", "paper"] = "strict",
    absent: Literal["skip", "perfect"] | None = None,
    site: str | Sequence[str] = (),
    split: Literal["train", "val", "test", "all"] | None = None,
    values: Literal["auto", "indices", "stored"] = "auto",
    missing: Literal["error", "empty", "skip"] = "error",
    largest_component: bool | None = None,
    fill_holes: bool | None = None,
    out: str | Path | None = None,
    method: str | None = None,
) -> Scores:
    """Score masks, or a classifier's probabilities, from any tool against a data set.

    Args:
        predictions: a folder of masks, named after their cases or images, or a predictions.csv
        data: the data set's folder, or its cases.csv
        labels: what the masks' values mean, as for check (default: from the layout and masks)
        config: take the labels from this training config
        protocol: strict scores the masks as they are, and paper as the papers did, which flatters
        absent: a structure in neither mask is left out of the means, or scores Dice 1 and distance
            0 (default: skip, but perfect under the paper protocol)
        site: the site or sites to score (default: every site that has a prediction)
        split: the cases to score (default: a site's test cases, or all if none is marked)
        values: whether predictions hold class indices or the values of the data set's masks
        missing: for a case with no prediction: stop, score an empty mask, or leave it out
        largest_component: keep only each structure's largest part (default: as the protocol says)
        fill_holes: fill each structure's holes (default: as the protocol says)
        out: a folder for cases.csv and summary.json (default: nothing is written)
        method: a name for these predictions in reports (default: their folder's)
    """
    table, scheme = _cases_to_score(Path(data), Path(predictions)), read_labels(labels, config)
    folder = Path(out) if out else None
    rules = get_protocol(
        protocol, largest_component=largest_component, fill_holes=fill_holes, absent=absent
    )
    with ExitStack() as stack:
        if folder:
            stack.enter_context(locked_folder(folder, "--out"))
            _check_out(folder, table.root)
            results.withdraw_summary(folder)
        chosen: dict[str, Any] = {"sites": site, "split": split, "missing": missing}
        if table.task == "classification":
            task, scored = _score_classifier(Path(predictions), table, scheme, chosen)
        else:
            task = "segmentation"
            chosen |= {"labels": scheme, "protocol": rules, "values": values}
            scored = score_folder(predictions, table, progress=with_progress, **chosen)
        sites = list(dict.fromkeys(row.site for row in scored.rows))
        about = {
            "host": "score",
            "method": method or Path(predictions).resolve().name,
            "target_site": sites[0] if len(sites) == 1 else None,
            "predictions": str(Path(predictions).resolve()),
            "data_root": str(Path(data).resolve()),
            "synthetic": is_synthetic(table.root),
            "distance_unit": scored.distance_unit,
            **{key: getattr(rules, key) for key in ("largest_component", "fill_holes", "absent")},
            "missing": {"treated_as": missing, "cases": [str(case) for case in scored.missing]},
            "warnings": [*table.notes, *scored.warnings],
            "versions": {"dfq-mm": __version__},
        }
        if folder:
            _keep_other_scores(folder, about)
        summary = results.write_results(
            folder, scored.rows, task=task, protocol=scored.protocol.name, run=about
        )
        if folder:
            local, digest = folder / results.LOCAL, content_digest(folder / results.CASES)
            write_json(local, load_object(local) | {"cases_digest": digest})
    warn(summary["warnings"])
    return Scores(summary, scored.rows, folder)


def _class_table(predictions: Path) -> Path:
    return predictions / CLASS_TABLE if predictions.is_dir() else predictions


def _cases_to_score(data: Path, predictions: Path) -> CaseTable:
    """A classifier's classes tell one site's ``CLASS/NAME`` from a folder of sites."""
    try:
        return load_cases(data)
    except UnknownLayoutError:
        if not (path := _class_table(predictions)).is_file():
            raise
    return load_cases(data, read_probabilities(path)[0])


def _score_classifier(
    predictions: Path, table: CaseTable, labels: LabelScheme | None, chosen: Mapping[str, Any]
) -> tuple[str, FolderScores]:
    """The task and the scores. ``predict`` records the findings' thresholds beside its table."""
    path = _class_table(predictions)
    thresholds = load_object(path.with_name(RECORD)).get("thresholds")
    if thresholds is None and (table.multi_label or (labels and labels.multi_label)):
        thresholds = {}
    scored = score_probabilities(path, table, thresholds=thresholds, **chosen)
    return "classification" if thresholds is None else MULTI_LABEL, scored


def _check_out(out: Path, data_root: Path) -> None:
    """The scores are called cases.csv, as are a data set's table and a training run's results."""
    if out.resolve() == data_root.resolve():
        raise InputError(f"--out {out} is the data set's own folder. Choose another.")
    taken = any((out / name).exists() for name in (results.CASES, results.SUMMARY))
    summary = load_object(out / results.SUMMARY) or load_object(out / results.EARLIER_SUMMARY)
    if taken and summary.get("host") != "score":
        raise InputError(
            f"--out {out} holds a cases.csv or summary.json that `dfq-mm score` did not write. "
            "Choose another folder."
        )


def _keep_other_scores(out: Path, about: dict[str, Any]) -> None:
    """Move aside a cases.csv that someone has edited, or that scores other predictions."""
    cases, earlier = out / results.CASES, load_object(out / results.LOCAL)
    same = all(earlier.get(key) == about[key] for key in ("predictions", "data_root"))
    if cases.is_file() and not (same and earlier.get("cases_digest") == content_digest(cases)):
        shelf = Shelf(out)
        for name in (results.CASES, results.EARLIER_SUMMARY, results.LOCAL):
            shelf.move(out / name)
        warn([f"The earlier scores are kept in {shelf.folder}."])
