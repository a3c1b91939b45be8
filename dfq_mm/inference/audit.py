"""A site's mean score, from the labels of a random sample and the confidence of every case."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import first
from rich.table import Table
from rich.text import Text

from dfq_mm.data.discovery.manifests import RECORD
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import bullets, examples, printable
from dfq_mm.display import Block, Displayed
from dfq_mm.inference.audit_labels import Labels
from dfq_mm.inference.audit_sample import ROUND, in_random_order, sample_size
from dfq_mm.inference.ledger import Entry, Ledger
from dfq_mm.metrics.few_cases import LEVEL, site_mean
from dfq_mm.metrics.results import SCORE_TITLES
from dfq_mm.metrics.statistics import defined_mean


@dataclass(frozen=True)
class AuditedCase:
    """A case of the sample. ``score`` is None where neither mask holds any structure."""

    input: str
    confidence: float
    score: float | None


@dataclass(frozen=True)
class Audit(Displayed):
    """What ``audit`` found. Scores run from 0 to 1.

    Attributes:
        score: ``"dice"`` or ``"accuracy"``.
        mean, interval: the site's, with its 95% interval.
        sample_mean: of the labelled cases alone.
        mean_confidence, cases: of all the cases that the audit speaks for, and their number.
        sample: the labelled cases that were used, in their random order.
        label_next: the inputs whose labels would enlarge the sample.
        notes: which cases or labels were left out.
        failed: the inputs that could not be predicted, for which the mean does not speak.
        calibrated: whether the confidences are expected scores, and not only a ranking.
    """

    score: str
    mean: float
    interval: tuple[float, float]
    sample_mean: float
    mean_confidence: float
    cases: int
    sample: tuple[AuditedCase, ...]
    label_next: tuple[str, ...]
    notes: tuple[str, ...]
    failed: tuple[str, ...]
    calibrated: bool

    def __repr__(self) -> str:
        return f"<Audit: {self._headline()}>"

    @property
    def summary(self) -> dict[str, Any]:
        """The attributes as plain data."""
        return asdict(self)

    def _headline(self) -> str:
        low, high = (f"{100 * end:.1f}" for end in self.interval)
        mean = f"{SCORE_TITLES[self.score]} at this site: {100 * self.mean:.1f}"
        return f"{mean} ({LEVEL:.0%} interval {low} to {high})"

    def blocks(self) -> Iterator[Block]:
        expected = ["Confidence"] * self.calibrated
        table = Table("Audit", "Input", *expected, SCORE_TITLES[self.score])
        table.columns[1].overflow = "fold"
        for place, case in enumerate(self.sample, start=1):
            numbers = [case.confidence] * self.calibrated + [case.score]
            cells = ("n/a" if number is None else f"{100 * number:.1f}" for number in numbers)
            table.add_row(str(place), Text(case.input), *cells)
        yield table
        yield (
            f"{self._headline()}, from {len(self.sample)} labelled cases of {self.cases}. Those "
            f"alone score {100 * self.sample_mean:.1f}."
            + f" The site's mean confidence is {100 * self.mean_confidence:.1f}."
            * self.calibrated
        )
        if self.failed:
            inputs = self.cases + len(self.failed)
            yield (
                f"The mean leaves out {len(self.failed)} of {inputs} inputs, which could not be "
                f"predicted: {examples(self.failed)}. With a score of 0 for each, it would be "
                f"{100 * self.mean * self.cases / inputs:.1f}."
            )
        if self.label_next:
            yield f"To narrow the interval, label all of:{bullets(self.label_next, ROUND)}"


def _labelled_sample(order: Sequence[Entry], labels: Labels) -> Sequence[Entry]:
    """The start of the order, as far as it is labelled in whole rounds.

    Raises:
        InputError: not even one round is labelled, or cases of the drawn sample were passed over.
    """
    lacks = {entry: why for entry in order if (why := labels.lack(entry))}
    count = order.index(first(lacks)) if lacks else len(order)
    count -= count % ROUND if lacks else 0
    drawn = order[: sample_size(order)]
    last = max((place for place, e in enumerate(drawn, start=1) if e not in lacks), default=0)
    if count and not any(entry in lacks for entry in drawn[:last]):
        return order[:count]
    needed = drawn[: max(-(-last // ROUND), 1) * ROUND]
    lines = [f"{n}. {e.listed_as}: {lacks[e]}" for n, e in enumerate(needed, start=1) if e in lacks]
    raise InputError(
        f"The audit needs labels for the first {len(needed)} cases of its random order, since "
        f"cases that were picked or passed over would bias it:{bullets(lines, len(lines))}\n"
        f"{labels.how_to_label}"
    )


def _left_out(ledger: Ledger) -> Iterator[str]:
    entries = ledger.entries.values()
    if seen := [entry.listed_as for entry in entries if entry.seen]:
        yield f"Left out, since the model has learnt from their patients: {examples(seen)}."
    if unranked := [printable(e.input) for e in entries if e.audit_key is None and not e.seen]:
        yield f"Left out until they are predicted again with the review: {examples(unranked)}."


def audit(root: Path, data_root: Path | None = None) -> Audit:
    """Of the folder of predictions ``root``. Nothing is written.

    The labels are in ``data_root``, or else the corrections and decisions in ``root``.
    """
    if not (root / RECORD).is_file():
        raise InputError(f"{root} has no {RECORD}. Give the --out folder of `dfq-mm predict`.")
    ledger = Ledger(root)
    order, notes = in_random_order(ledger), list(_left_out(ledger))
    if not order:
        why = bullets(notes) if notes else " Predict into it again, with the review."
        raise InputError(f"{root} holds no case to audit.{why}")
    labels = Labels(ledger, data_root, notes.append)
    sample = _labelled_sample(order, labels)
    rest = order[len(sample) :]
    if unused := [entry.listed_as for entry in rest if not labels.lack(entry)]:
        notes.append(
            f"Labelled, but not used until the cases before them in the random order are, in whole "
            f"rounds of {ROUND}: {examples(unused)}."
        )
    scores = np.array([labels.scores(entry) for entry in sample])
    if np.isnan(scores).all():
        raise InputError(
            f"None of the {len(sample)} labelled cases has a structure in either mask, so there is "
            f"no Dice yet.{bullets([f'Label {e.listed_as}' for e in rest[:ROUND]], ROUND)}"
        )
    confidences, others = (np.array([e.confidence for e in part], float) for part in (sample, rest))
    estimate = site_mean(scores, [entry.patient for entry in sample], confidences, others)
    by_case = (None if np.isnan(score) else float(score) for score in defined_mean(scores, 1))
    return Audit(
        "dice" if labels.segments else "accuracy",
        estimate.mean,
        (estimate.low, estimate.high),
        float(defined_mean(defined_mean(scores, 0), 0)),
        float(np.concatenate([confidences, others]).mean()),
        len(order),
        tuple(map(AuditedCase, (e.listed_as for e in sample), confidences.tolist(), by_case)),
        tuple(entry.listed_as for entry in rest[:ROUND] if labels.lack(entry)),
        tuple(notes),
        tuple(map(printable, ledger.unpredicted)),
        ledger.calibrated,
    )
