"""The page that goes with an exported model. It names no patient, case, site or path."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2

from dfq_mm import __version__
from dfq_mm.inference.flags import ranges_in_words, unchecked
from dfq_mm.inference.models import Model
from dfq_mm.inference.predictor import Predictor
from dfq_mm.metrics.results import SCORE_TITLES, TASK_SCORES, format_score, scored_task
from dfq_mm.metrics.surface import DISTANCES


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What a host knows of how a model came about.

    Attributes:
        network: its architecture, in a few words.
        cases, sites: the numbers that it was trained and validated on; 0 where unknown.
        further_sites: how many others its weights have learnt from, as by fine-tuning.
        summary: the ``summary.json`` of the run or the fine-tuning that left these weights.
        limits: sentences that hold for this model only.
    """

    network: str
    cases: int = 0
    sites: int = 0
    further_sites: int = 0
    summary: Mapping[str, Any] = field(default_factory=dict)
    limits: Sequence[str] = ()


def is_of_fine_tuning(summary: Mapping[str, Any]) -> bool:
    return "before" in summary


def _as_text(value: object) -> str:
    """So that Markdown takes nothing in a user's names for markup."""
    return re.sub(
        r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(value).split())
    )


def _target_was_unseen(summary: Mapping[str, Any]) -> bool:
    was_seen = summary.get("target_was_seen") or summary.get("intra_site")
    return bool(summary.get("sites")) and not was_seen and summary.get("selection") != "oracle"


def _score_rows(
    summary: Mapping[str, Any], names: Sequence[str]
) -> Iterator[tuple[str, str, int, Mapping[str, Any]]]:
    """Each row's data, structure, number of cases, and means."""
    if is_of_fine_tuning(summary):
        for key, title in (("before", "before fine-tuning"), ("after", "after it, held out")):
            if summary.get(key):
                yield f"The new cases, {title}", "mean", len(summary["scored"]), summary[key]
        return
    title = "Unseen site" if _target_was_unseen(summary) else "Test cases of a seen site"
    for site in summary.get("sites", {}).values():
        parts = {n: means for n, means in site["structures"].items() if names[0] in means}
        yield from ((title, name, means["cases"], means) for name, means in parts.items())
        if len(parts) != 1:
            yield title, "mean", site["cases"], site["mean"]
    if sources := summary.get("source", {}).get("sites"):
        cases = sum(site["cases"] for site in sources.values())
        yield "Validation at the source sites", "mean", cases, summary["source"]["mean"]


def model_card(model: Model, provenance: Provenance) -> str:
    """As Markdown."""
    summary, predictor = provenance.summary, Predictor(model)
    every_name = TASK_SCORES[scored_task(model.task, model.labels)]
    scores = list(_score_rows(summary, every_name))
    units = {n: summary.get("distance_unit") if n in DISTANCES else "%" for n in every_name}
    names = [name for name in every_name if units[name]]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
    )
    return environment.get_template("model_card.md.j2").render(
        vars(provenance),
        version=__version__,
        model=model,
        thresholds=predictor.thresholds,
        ranges=ranges_in_words(model.reference),
        unchecked=unchecked(model.reference, model.task),
        titles=[f"{SCORE_TITLES[name]} ({units[name]})" for name in names],
        rows=[[*row, *(format_score(n, means.get(n)) for n in names)] for *row, means in scores],
        is_fine_tuned=is_of_fine_tuning(summary),
        has_unseen_score=_target_was_unseen(summary),
    )
