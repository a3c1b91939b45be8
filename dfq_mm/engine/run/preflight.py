"""What is checked before a run starts, so that a mistake costs seconds and loses nothing."""

from pathlib import Path

from mmengine.logging import print_log

from dfq_mm.data.cases import CaseTable
from dfq_mm.data.checks import check_cases
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.splits import Split
from dfq_mm.engine.run.settings import RunSettings


def read_table(settings: RunSettings) -> tuple[CaseTable, Split]:
    """The run's case table and split. Missing data is answered with where to get it."""
    root = settings.split.data_root
    if not Path(root).exists():
        lines = (
            f"there is no data at {root}.",
            settings.data_source,
            "Put it there, or pass --data-root DIR. To try the method without data, run: "
            "dfq-mm demo",
        )
        raise InputError("\n".join(line for line in lines if line))
    table = load_cases(root)
    return table, settings.split.apply(table)


def check_data(settings: RunSettings, table: CaseTable, split: Split) -> None:
    """Run ``dfq-mm check``'s checks on the run's cases, and match the classes to the head."""
    labels, outputs = settings.labels, settings.head_classes
    if outputs not in (None, len(labels.classes)):
        raise InputError(
            f"the head has num_classes={outputs}, but data.labels names {len(labels.classes)} "
            f"classes: {', '.join(labels.classes)}. Make them agree."
        )
    report = check_cases(table, labels, split, task=settings.task)
    report.raise_errors()
    for warning in report.warnings:
        print_log(warning, level=30)
