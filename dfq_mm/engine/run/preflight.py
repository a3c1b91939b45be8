"""What is checked before a run starts, so that a mistake costs seconds and loses nothing."""

from pathlib import Path
from typing import Any

from mmengine.logging import print_log

from dfq_mm.data.cases import CaseTable
from dfq_mm.data.checks import check_cases
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.splits import Split
from dfq_mm.engine.host.data_block import data_settings
from dfq_mm.engine.host.datasets import SplitSettings


def task_of(cfg: Any) -> str:
    """``"segmentation"`` or ``"classification"``."""
    return "segmentation" if "decode_head" in cfg.model else "classification"


def read_table(cfg: Any) -> tuple[CaseTable, Split]:
    """The config's case table and split. Missing data is answered with where to get it."""
    settings = SplitSettings.among(data_settings(cfg) or {})
    if not Path(settings.data_root).exists():
        lines = (
            f"there is no data at {settings.data_root}.",
            cfg.get("data_source"),
            "Put it there, or pass --data-root DIR. To try the method without data, run: "
            "dfq-mm demo",
        )
        raise InputError("\n".join(line for line in lines if line))
    table = load_cases(settings.data_root)
    return table, settings.apply(table)


def check_data(cfg: Any, table: CaseTable, split: Split) -> None:
    """Run ``dfq-mm check``'s checks on the run's cases, and match the classes to the head."""
    task = task_of(cfg)
    labels = LabelScheme.from_dict((data_settings(cfg) or {}).get("labels", {}))
    head = cfg.model.get("decode_head" if task == "segmentation" else "head")
    outputs = head.get("num_classes") if isinstance(head, dict) else None
    if outputs not in (None, len(labels.classes)):
        raise InputError(
            f"the head has num_classes={outputs}, but data.labels names {len(labels.classes)} "
            f"classes: {', '.join(labels.classes)}. Make them agree."
        )
    report = check_cases(table, labels, split, task=task)
    report.raise_errors()
    for warning in report.warnings:
        print_log(warning, level=30)
