"""A table as data, so that the page, CSV, Markdown and LaTeX all show the same numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

from dfq_mm.study.report.comparison import Comparison


@dataclass(frozen=True)
class Cell:
    """A number in display units, with its spread or interval, or only a ``remark``.

    ``left_out`` is how many structures a run, on average, gave no distance for.
    """

    value: float | None = None
    spread: float | None = None
    interval: tuple[float, float] | None = None
    remark: str = ""
    signed: bool = False
    bold: bool = False
    incomplete: bool = False
    left_out: float = 0.0

    def _number(self, value: float) -> str:
        # Adding zero turns a rounded -0.0 into 0.0.
        text = f"{round(value, 2) + 0.0:{'+' if self.signed else ''}.2f}"
        return text.replace("-", "−")

    @property
    def figure(self) -> str:
        return "" if self.value is None else self._number(self.value)

    @property
    def uncertainty(self) -> str:
        if self.interval is not None:
            return f"[{self._number(self.interval[0])}, {self._number(self.interval[1])}]"
        return "" if self.spread is None else f"± {self.spread:.2f}"

    @property
    def aside(self) -> str:
        return f"({self.remark})" if self.remark and self.value is not None else self.remark


@dataclass(frozen=True)
class Row:
    """A ``reference`` is there to measure the methods by, and is not one of them."""

    labels: tuple[str, ...]
    cells: tuple[Cell, ...]
    reference: bool = False


@dataclass(frozen=True)
class Table:
    """``name`` is the stem of its files. The ``summaries`` are the columns after the sites."""

    comparison: Comparison
    name: str
    title: str
    explanation: str
    label_columns: tuple[str, ...]
    summaries: tuple[str, ...]
    rows: Sequence[Row]
    by_site: bool = True

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.comparison.sites, *self.summaries) if self.by_site else self.summaries

    @property
    def heading(self) -> str:
        return f"{self.title}{', synthetic data' if self.comparison.synthetic else ''}"

    @property
    def caption(self) -> str:
        protocol, selection = self.comparison.protocol, self.comparison.selection
        return f"{self.explanation} Protocol: {protocol}. Checkpoint: {selection}."
