"""A summary as the commands print it: its scores, its lesions, and what was never found."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from dfq_mm.data.names import examples
from dfq_mm.display import Block, Displayed
from dfq_mm.metrics import detection
from dfq_mm.metrics.lesions import FOUND, LESIONS
from dfq_mm.metrics.results import SCORE_TITLES, format_score, results_table


@dataclass(frozen=True)
class ResultDisplay(Displayed):
    """Of the scored sites of a ``summary.json``."""

    summary: Mapping[str, Any]

    def blocks(self) -> Iterator[Block]:
        yield results_table(self.summary)
        if self.summary["task"] != "segmentation":
            return
        sites = {name: site["structures"] for name, site in self.summary["sites"].items()}
        if (table := _lesion_table(sites)).row_count:
            yield table
        for site, structures in sites.items():
            lost = [
                f"{name} (in {detection.cases_with(means)} of {means['cases']} cases)"
                for name, means in structures.items()
                if detection.was_never_found(means)
            ]
            if lost:
                yield f"warning: Never found at {site}: {examples(lost, 8)}."


def _lesion_table(sites: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> Table:
    """A structure that is like a lesion at any site is given for all."""
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, show_edge=False)
    for heading in ("Site", "Structure"):
        table.add_column(heading, overflow="fold")
    for heading in (
        "Lesions found",
        "Sensitivity (%)",
        SCORE_TITLES[detection.FALSE_POSITIVE_RATE],
    ):
        table.add_column(heading, justify="right")
    entries = [(site, *entry) for site, structures in sites.items() for entry in structures.items()]
    shown = {name for _, name, means in entries if detection.is_lesion_like(means)}
    for site, name, means in entries:
        if name in shown:
            scores = (format_score(score, means[score]) for score in detection.DETECTION_SCORES)
            table.add_row(Text(site), Text(name), f"{means[FOUND]} of {means[LESIONS]}", *scores)
    return table
