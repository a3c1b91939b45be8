"""``review.csv`` and ``review.html``: the cases, least confident first."""

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dfq_mm.data.cases import FINDING_JOINT, NO_FINDING
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import printable
from dfq_mm.data.overlays import COLOURS
from dfq_mm.data.scans import Scan
from dfq_mm.inference.audit_sample import draw_sample
from dfq_mm.inference.decisions import DECISIONS, VERDICT_OF_WORD, Decision, read_decisions
from dfq_mm.inference.flags import is_of_another_kind, unchecked
from dfq_mm.inference.ledger import Entry
from dfq_mm.inference.migrations import earlier_views
from dfq_mm.inference.outputs import OutputFolder
from dfq_mm.inference.page.document import read_views, share_of_page, write_page
from dfq_mm.inference.page.views import View, with_scan
from dfq_mm.inference.predictor import Predictor, Result
from dfq_mm.inference.running_table import INPUT, REVIEW_PAGE, REVIEW_TABLE, Row, write_rows
from dfq_mm.inference.site_verdict import Assessed, SiteVerdict, site_verdict

WORTH_LABELLING = 3


@dataclass(frozen=True, eq=False)
class _Case(Assessed):
    """``input`` is its cell in the table."""

    input: str
    output: str


def worth_labelling(
    confidences: Sequence[float], features: np.ndarray | None, count: int = WORTH_LABELLING
) -> list[int]:
    """The least confident case, then of the less confident half those least like the chosen."""
    order = np.argsort(confidences, kind="stable")[: max(len(confidences) // 2, count)].tolist()
    if features is None:
        return order[:count]
    chosen = order[:1]
    while len(chosen) < min(count, len(order)):
        others = [case for case in order if case not in chosen]
        apart = np.linalg.norm(features[others, None] - features[chosen], axis=2).min(axis=1)
        chosen.append(others[int(apart.argmax())])
    return chosen


class Review:
    """Keeps a compressed view and a few numbers of each result, and none of its arrays.

    ``cases`` is how many the folder will hold, which share the size of its page.
    """

    def __init__(self, predictor: Predictor, cases: int) -> None:
        self.predictor, self._count = predictor, cases
        self.unchecked = unchecked(predictor.model.reference, predictor.model.task)
        self._structures = predictor.labels.structures if predictor.segments else {}
        # A lone structure's confidence is the case's.
        has_several = predictor.calibration and len(self._structures) > 1
        self._with_own_confidence = list(self._structures) if has_several else []
        self._output = "mask" if predictor.segments else "class"
        self._cases: list[_Case] = []
        self._confidences: list[float] = []
        self._views: dict[str, View] = {}
        #: Once the review is written: the folder's cases for an audit, with their places.
        self.drawn: dict[Entry, int] = {}
        #: And what this batch says of the site, if any scan was predicted.
        self.site: SiteVerdict | None = None

    def add(self, scan: Scan, result: Result, entry: Entry) -> None:
        view = View(input=entry.listed_as, name=printable(entry.name), prediction=entry.prediction)
        if result.mask is None:
            rounded = result.probabilities.round(3).tolist()
            view.probabilities = dict(zip(self.predictor.outputs, rounded, strict=True))
        # Its place in the list so far. If it moves down, the page takes its larger share back.
        place = bisect.bisect(self._confidences, result.confidence)
        self._confidences.insert(place, result.confidence)
        size = share_of_page(self._count, place)
        view = with_scan(view, scan, result.mask, result.uncertainty, size)
        self._views[view.input], entry.confidence = view, result.confidence
        output = printable(entry.mask or result.label)
        self._cases.append(_Case(**vars(Assessed.of(result)), input=view.input, output=output))

    def _to_label(self, cases: Sequence[_Case]) -> list[_Case]:
        # A scan of another kind teaches the model nothing.
        usable = [c for c in cases if not is_of_another_kind(c.flags)]
        reference, features = self.predictor.model.reference, None
        if usable and usable[0].features is not None:
            features = np.array([case.features for case in usable])
            features = reference.standardised(features) if reference.feature_mean else features
        return [usable[n] for n in worth_labelling([c.confidence for c in usable], features)]

    def write(self, folder: OutputFolder, failed: Mapping[Path, str]) -> Path:
        """Add this batch to the folder's review, and return the page."""
        self.drawn = draw_sample(folder.ledger, self.predictor.models)
        self.site = site_verdict(self.predictor, self._cases) if self._cases else None
        self._write_page(folder, self._write_table(folder), failed)
        return folder.root / REVIEW_PAGE

    def _write_table(self, folder: OutputFolder) -> list[Row]:
        output, places = self._output, {entry.listed_as: n for entry, n in self.drawn.items()}
        has_others = len(folder.ledger.entries) - len(places) >= WORTH_LABELLING
        candidates = [case for case in self._cases if not (has_others and case.input in places)]
        to_label = self._to_label(sorted(candidates, key=lambda case: case.confidence))
        header = [INPUT, "confidence", "flags", output, "label_first", "audit"]
        header += [] if self.predictor.calibration else ["rank"]
        numbers = [f"{name}_confidence" for name in self._with_own_confidence]
        numbers += [f"{name}_ml" for name in self._structures]
        new = [
            Row(
                {INPUT: case.input, "confidence": round(case.confidence, 6), output: case.output}
                | {"flags": "; ".join(case.flags)}
                | {"label_first": to_label.index(case) + 1 if case in to_label else ""}
                | {f"{name}_ml": round(ml, 3) for name, ml in case.volumes.items()}
                | {f"{name}_confidence": round(own, 6) for name, own in case.confidences.items()}
            )
            for case in self._cases
        ]
        rows = folder.with_earlier_rows(REVIEW_TABLE, header + numbers, new)
        rows.sort(key=lambda row: math.inf if (n := row.number("confidence")) is None else n)
        for rank, row in enumerate(rows, start=1):
            row.cells["audit"] = places.get(row.cells[INPUT], "")
            row.cells["rank"] = "" if row.number("confidence") is None else rank
        header += [n for n in numbers if any(row.cells.get(n, "") != "" for row in rows)]
        with folder.rewriting(REVIEW_TABLE) as path:
            write_rows(path, header, rows, ["confidence", *numbers])
        return rows

    def _write_page(
        self, folder: OutputFolder, rows: Sequence[Row], failed: Mapping[Path, str]
    ) -> None:
        page, known = folder.root / REVIEW_PAGE, self._views
        if len(rows) > len(known):
            known = (read_views(page) or earlier_views(page)) | known
        cautions = [f"Not predicted: {printable(message)}" for message in failed.values()]
        if self.unchecked:
            checks = ", ".join(self.unchecked)
            cautions += [f"This model records too little of its training data to check {checks}."]
        try:
            decisions = read_decisions(folder.ledger)
        except (InputError, OSError) as error:
            decisions, cautions = {}, [printable(error), *cautions]
        entries = {entry.listed_as: entry for entry in folder.ledger.entries.values()}
        cases, views = [], []
        for row in rows:
            confidence, listed = row.number("confidence"), row.cells[INPUT]
            if confidence is None or not 0 <= confidence <= 1:
                continue  # The user added it.
            entry, view = entries.get(listed, Entry("", "", "")), known.get(listed)
            # A run with --no-review may have changed the result since.
            if view is None or view.prediction not in (None, entry.prediction):
                view = View(input=listed, name=printable(entry.name) or listed)
            views.append(view)
            cases.append(self._listed(row, view, entry, decisions.get(entry)))
        with folder.rewriting(REVIEW_PAGE) as path:
            write_page(path, self._about() | {"cautions": cautions, "cases": cases}, views)

    def _listed(
        self, row: Row, view: View, entry: Entry, decision: Decision | None
    ) -> dict[str, Any]:
        """A case as the page's scripts take it."""
        decided = decision and asdict(decision) | ({"label": ""} if decision.accepted else {})
        return {
            **view.model_dump(include={"input", "name", "prediction"}),
            **{name: row.number(name) for name in ("confidence", "label_first", "audit")},
            "output": entry.label or row.cells[self._output],
            "flags": list(filter(None, row.cells["flags"].split("; "))),
            "volumes": {n: ml for n in self._structures if (ml := row.number(f"{n}_ml"))},
            "confidences": {n: row.number(f"{n}_confidence") for n in self._with_own_confidence},
            "decided": decided,
        }

    def _about(self) -> dict[str, Any]:
        """What the page's scripts know of the model, and of the table of decisions."""
        predictor = self.predictor
        return {
            "structures": [
                {"name": name, "members": list(members), "colour": COLOURS[n % len(COLOURS)]}
                for n, (name, members) in enumerate(self._structures.items())
            ],
            "classes": [] if predictor.segments else predictor.outputs,
            "multi_label": predictor.labels.multi_label,
            "calibrated": bool(predictor.calibration),
            "site": self.site and {"scans": self.site.scans, "said": [*self.site.sentences()]},
            "channels": list(predictor.model.channel_names),
            "table": DECISIONS,
            "verdict_of_word": VERDICT_OF_WORD,
            "joint": FINDING_JOINT,
            "no_finding": NO_FINDING,
        }
