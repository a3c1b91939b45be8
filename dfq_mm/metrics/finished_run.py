"""What training, or scoring a checkpoint, returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dfq_mm.display import Block, Displayed
from dfq_mm.metrics.result_display import ResultDisplay
from dfq_mm.metrics.results import SUMMARY, headline


@dataclass(frozen=True)
class FinishedRun(Displayed):
    """What a run has left.

    Attributes:
        work_dir: its folder.
        checkpoint: the selected weights, or ``None`` if the config saves none.
        summary: ``summary.json``, or ``None`` without a multi-site dataset or off rank 0.
        curve: the picture of the learning curve, if the run validated three times or more.
        advice: a sentence, from that curve, on whether more steps would help.
    """

    work_dir: Path
    # With Any for the rare None, a type checker accepts predict(run.checkpoint, ...).
    checkpoint: Path | Any
    summary: dict[str, Any] | Any
    curve: Path | None = None
    advice: str = ""

    def __repr__(self) -> str:
        score = f"{headline(self.summary)}, " if self.summary and self.summary["sites"] else ""
        return f"<FinishedRun: {score}{self.checkpoint}>"

    def blocks(self) -> Iterator[Block]:
        if self.summary and self.summary["sites"]:
            yield from ResultDisplay(self.summary).blocks()
        if self.curve:
            yield from (f"{self.advice}\nLearning curve: {self.curve}", self.curve)
        if self.checkpoint:
            yield f"Checkpoint: {self.checkpoint}"
        if self.summary:
            yield f"Scores: {self.work_dir / SUMMARY}"
