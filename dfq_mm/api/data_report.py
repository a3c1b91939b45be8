"""What ``check`` returns, and its table of sites."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from dfq_mm.data.cases import CaseTable
from dfq_mm.data.checks import CheckReport
from dfq_mm.data.labels.maps import list_values
from dfq_mm.display import Block, Displayed


@dataclass(frozen=True, kw_only=True)
class DataReport(CheckReport, Displayed):
    """What ``check`` found: ``sites``, ``labels``, ``errors`` and ``warnings``.

    Attributes:
        table: the cases.
        sheet: the contact sheet, if one was drawn.
        errors_shown: the most errors that are displayed.
    """

    table: CaseTable
    sheet: Path | None
    errors_shown: int = 50

    def __repr__(self) -> str:
        problems = f"{len(self.errors)} errors, {len(self.warnings)} warnings"
        return f"<DataReport: {len(self.table.cases)} cases, {len(self.sites)} sites, {problems}>"

    def to_dict(self) -> dict[str, Any]:
        names = ("layout", "task", "multi_label", "channel_names")
        return super().to_dict() | {name: getattr(self.table, name) for name in names}

    def blocks(self) -> Iterator[Block]:
        table, most = self.table, self.errors_shown
        yield f"{table.root} (layout: {table.layout}; cases: {len(table.cases):,})"
        if self.sites:
            yield _sites_table(self.sites, table.task)
        if table.multi_label and self.sites:
            yield _findings_table(self.sites, table.class_names)
        if table.channel_names:
            yield f"Channels: {', '.join(table.channel_names)}"
        if self.labels and table.task == "segmentation":
            yield f"Labels: {json.dumps(self.labels.to_dict(), ensure_ascii=False)}"
        if self.sheet:
            yield from (f"Contact sheet: {self.sheet}", self.sheet)
        yield from (f"warning: {warning}" for warning in self.warnings)
        yield from (f"error: {error}" for error in self.errors[:most])
        rest = f" The first {most} are shown; --all shows all." if len(self.errors) > most else ""
        yield f"Errors: {len(self.errors)}. Warnings: {len(self.warnings)}.{rest}"


def _range(low: float, high: float, *, joint: str = "–") -> str:
    texts = (str(end) if isinstance(end, int) else f"{end:.4g}" for end in (low, high))
    return joint.join(dict.fromkeys(texts))


def _extent(span: Mapping[str, Sequence[float]] | None) -> str:
    if span is None:
        return "unknown"
    axes = zip(span["min"][::-1], span["max"][::-1], strict=True)
    return " × ".join(_range(round(low, 2), round(high, 2)) for low, high in axes)


def _counts(counts: Mapping[str, int]) -> list[str]:
    return [f"{count} {name}" for name, count in counts.items()]


def _findings_table(sites: Mapping[str, Mapping[str, Any]], names: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in ("Present / absent / unknown", *sites):
        table.add_column(Text(title), overflow="fold")
    for name in names:
        counts = (site["findings"][name].values() for site in sites.values())
        table.add_row(Text(name), *(" / ".join(map(str, of_site)) for of_site in counts))
    return table


def _sites_table(sites: Mapping[str, Mapping[str, Any]], task: str) -> Table:
    has_spacing, has_masks = any(site["spacing"] for site in sites.values()), task == "segmentation"
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    titles = ["Site", "Cases", "Size", *["Spacing (mm)"] * has_spacing, "Intensity"]
    # Findings have a table of their own.
    has_classes = not (has_masks or any("findings" in site for site in sites.values()))
    for title in (*titles, *["Mask values"] * has_masks, *["Classes"] * has_classes):
        table.add_column(title, overflow="fold")
    for name, site in sites.items():
        patients = {"patients": site["patients"]} if site["patients"] < site["cases"] else {}
        intensity = _range(*site["intensity"], joint=" to ") if site["intensity"] else "unknown"
        cells = [
            [name],
            [str(site["cases"]), *_counts(patients | site["splits"])],
            [_extent(site["shape"])],
            *[[_extent(site["spacing"])]] * has_spacing,
            [
                intensity,
                *site["pixel_types"],
                *(f"{n} channels" for n in site["channels"] if n > 1),
            ],
            *[[list_values(site["label_values"])]] * has_masks,
            *[_counts(site["classes"])] * has_classes,
        ]
        table.add_row(*map("\n".join, cells))
    return table
