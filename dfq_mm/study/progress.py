"""Where each run of a study stands, and that as a table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from dfq_mm.data.storage.records import load_object, read_record
from dfq_mm.metrics.results import SUMMARY, TASK_SCORES, format_score
from dfq_mm.metrics.run_records import PROGRESS
from dfq_mm.study.records import FAILURE, RunKey

_STYLES = {"running": "cyan", "failed": "red", "queued": "dim", "finished": "green"}


@dataclass(frozen=True)
class RunStatus:
    """``state`` is queued, running, finished or failed.

    ``detail`` is a running run's progress, a finished run's score, or the cause of a failure.
    """

    key: RunKey
    folder: Path
    state: str
    detail: str = ""


def run_status(key: RunKey, folder: Path, state: str) -> RunStatus:
    detail = ""
    if state == "failed":
        detail = read_record(folder / FAILURE).get("reason", "")
    elif state == "finished":
        summary = load_object(folder / SUMMARY)
        score = TASK_SCORES[summary["task"]][0]
        detail = f"{score} {format_score(score, summary['sites'][key.site]['mean'][score])}"
    elif state == "running" and (progress := read_record(folder / PROGRESS)):
        detail = f"{progress.get('iteration')}/{progress.get('max_iters')}"
        if seconds := progress.get("eta_seconds"):
            minutes = max(1, round(seconds / 60))
            detail += f", {minutes // 60}:{minutes % 60:02d} h left"
    return RunStatus(key, folder, state, detail)


def progress_table(statuses: Sequence[RunStatus], most_rows: int) -> Table:
    """A row a run. Where they do not all fit, running and failed runs go first."""
    counts = Counter(status.state for status in statuses)
    caption = ", ".join(f"{counts[state]} {state}" for state in _STYLES if counts[state])
    table = Table("Method", "Unseen site", "Seed", "State", "", caption=caption, box=box.SIMPLE)
    if len(statuses) > most_rows:
        statuses = sorted(statuses, key=lambda status: list(_STYLES).index(status.state))
    for status in statuses[:most_rows]:
        key, detail = status.key, status.detail.rpartition("\n")[2][:40]
        cells = (key.method, key.site, str(key.seed), status.state, detail)
        table.add_row(
            *(Text(cell, no_wrap=True, overflow="ellipsis") for cell in cells),
            style=_STYLES[status.state],
        )
    return table
