"""What ``predict``, ``finetune`` and ``export`` return."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dfq_mm.data.names import examples
from dfq_mm.display import Block, Displayed
from dfq_mm.metrics.few_cases import LEVEL
from dfq_mm.metrics.results import SCORE_TITLES, SUMMARY, TASK_SCORES

if TYPE_CHECKING:
    from dfq_mm.inference.site_verdict import SiteVerdict


@dataclass(frozen=True)
class Prediction:
    """The result for one input: files for segmentation, a label for classification."""

    input: Path
    mask: Path | None = None
    probability_map: Path | None = None
    overlay: Path | None = None
    label: str | None = None
    probabilities: Mapping[str, float] = field(default_factory=dict)
    channels: tuple[Path, ...] = ()
    dicom_seg: Path | None = None
    confidence: float = 0.0
    flags: tuple[str, ...] = ()
    #: With several labels a case, those that ``label`` joins.
    findings: tuple[str, ...] = ()
    seg_nrrd: Path | None = None
    #: Of each structure that was found or that every training case has.
    confidences: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Predictions(Displayed):
    """What ``predict`` did.

    Attributes:
        done: a result for each input that could be used, in order.
        failed: the message for each that could not.
        skipped: the masks that lay in the searched folders, and were not taken for images.
        table: for classification, the CSV file.
        review: the page, beside which lies its CSV file.
        unchecked: the flags that this model cannot raise.
        shelf: where earlier files were moved to: another model's, or those that were edited.
        notes: what was passed over, and what the readers had to decide.
        out: the folder of the results.
        audit: the folder's scans that are drawn for an audit, in the order in which to label them.
        site: the mean score to expect of these scans, and how they differ from training.
        adaptation: for each model that was to adapt, whether it did, and why.
    """

    done: tuple[Prediction, ...]
    failed: Mapping[Path, str]
    skipped: tuple[Path, ...] = ()
    table: Path | None = None
    review: Path | None = None
    unchecked: Sequence[str] = ()
    shelf: Path | None = None
    notes: Sequence[str] = ()
    out: Path | None = None
    audit: tuple[Path, ...] = ()
    site: "SiteVerdict | None" = None
    adaptation: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<Predictions: {len(self.done)} done, {len(self.failed)} failed, in {self.out}>"

    def blocks(self) -> Iterator[Block]:
        if self.skipped:
            yield f"Passed over as masks: {examples(self.skipped, 1)}."
        yield from self.adaptation
        done = len(self.done)
        yield f"Predicted {done} of {done + len(self.failed)} inputs: {self.table or self.out}"
        if self.shelf:
            yield f"Earlier files that would have been mixed in or lost: {self.shelf}"
        if self.unchecked:
            yield f"This model does not record enough to check {', '.join(self.unchecked)}."
        if self.review:
            flagged = sum(bool(row.flags) for row in self.done)
            yield f"Flagged {flagged} of {done} as unlike the training data: {self.review}"
        if self.audit:
            yield (
                "To measure the model here, label the cases that review.csv numbers under audit, "
                f"and run `dfq-mm audit` on {self.out}"
            )
        if self.site:
            yield from self.site.sentences()


@dataclass(frozen=True)
class FineTuned(Displayed):
    """The new model (``best.pth``, or an nnU-Net folder) and what ``summary.json`` holds."""

    checkpoint: Path
    work_dir: Path
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return f"<FineTuned: {self.checkpoint}>"

    def blocks(self) -> Iterator[Block]:
        name = TASK_SCORES[self.summary["task"]][0]
        before, after = ((self.summary[key] or {}).get(name) for key in ("before", "after"))
        texts = ["not measured" if x is None else f"{100 * x:.1f}" for x in (before, after)]
        yield f"{SCORE_TITLES[name]} before: {texts[0]}. After: {texts[1]}."
        yield self._change()
        if self.summary["kept_first_weights"]:
            yield "The score after is lower, so the weights are unchanged. Label more cases."
        yield f"Checkpoint: {self.checkpoint}\nScores: {self.work_dir / SUMMARY}"

    def _change(self) -> str:
        if not (change := self.summary["change"]):
            skipped = len(self.summary["cases"]) > 1 and not self.summary["folds"]
            cause = "no patient was held out" if skipped else "too few cases to tell"
            return f"The change was not measured: {cause}."
        text = f"Change: {100 * change['mean']:+.1f}"
        if change["interval"]:
            low, high = change["interval"]
            text += f" ({LEVEL:.0%} interval {100 * low:+.1f} to {100 * high:+.1f})"
        patients = f"{change['patients']} patient{'s' * (change['patients'] > 1)}"
        return f"{text} on {patients}: {change['verdict']}."


@dataclass(frozen=True)
class Exported(Displayed):
    """The ONNX file, the JSON file that describes it, where earlier ones went, and the card."""

    model: Path
    description: Path
    shelf: Path | None
    card: Path

    def blocks(self) -> Iterator[Block]:
        if self.shelf:
            yield f"Earlier files of these names: {self.shelf}"
        yield f"Model: {self.model}\nModel card: {self.card}"
        yield f"How to prepare its input in another program: {self.description}"
