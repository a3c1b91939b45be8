"""What a run needs of its config, read once, and checked against the data before it starts."""

from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from mmengine import Config

from dfq_mm.data.cases import CaseTable
from dfq_mm.data.checks import check_cases
from dfq_mm.data.discovery.channels import check_channel_order
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.splits import Split
from dfq_mm.display import warn
from dfq_mm.engine.datasets.data_block import case_metrics, data_settings, task_of
from dfq_mm.engine.datasets.multi_label import USE_A_MULTI_LABEL_HEAD
from dfq_mm.engine.datasets.multi_site import SplitSettings, default_window
from dfq_mm.engine.predicting.trained import LARGEST, VALIDATED

# Over one output, mmsegmentation 1.2's DiceLoss learns the background; these others take a softmax.
_NEED_TWO_OUTPUTS = ("DiceLoss", "TverskyLoss", "OhemCrossEntropy", "HuasdorffDisstanceLoss")


@dataclass(frozen=True)
class RunSettings:
    """Of a run on a multi-site dataset.

    Attributes:
        config: the name of the config's file.
        head_classes: the head's ``num_classes``, if it has one.
        data_source: where to get the data, in words.
        undecided_cleaning: the structures that lose stray pieces if that helps on validation.
    """

    task: str
    method: str
    config: str
    split: SplitSettings
    labels: LabelScheme
    head_classes: int | None
    data_source: str | None
    preprocessing: Preprocessing
    undecided_cleaning: tuple[str, ...]

    @classmethod
    def read(cls, cfg: Config) -> "RunSettings":
        """From the result of ``load_config``."""
        data, task = data_settings(cfg) or {}, task_of(cfg)
        head = cfg.model.get("decode_head" if task == "segmentation" else "head")
        labels = LabelScheme.from_dict(data.get("labels", {}))
        metric = next(iter(case_metrics(cfg, "test")), {})
        structures = metric.get("structures") or labels.structures
        return cls(
            task,
            cfg.method,
            Path(cfg.filename or cfg.method).stem,
            SplitSettings.among(data),
            labels,
            head.get("num_classes") if isinstance(head, dict) else None,
            cfg.get("data_source"),
            Preprocessing.from_dict(data.get("preprocessing", {})),
            tuple(structures) if metric.get(LARGEST) == VALIDATED else (),
        )

    def with_split(self, **changes: Any) -> "RunSettings":
        return replace(self, split=replace(self.split, **changes))

    def read_table(self) -> tuple[CaseTable, Split]:
        """The run's case table and split. Missing data is answered with where to get it."""
        root = self.split.data_root
        if not Path(root).exists():
            lines = (
                f"there is no data at {root}.",
                self.data_source,
                "Put it there, or pass --data-root DIR. To try the method without data, run: "
                "dfq-mm demo",
            )
            raise InputError("\n".join(line for line in lines if line))
        table = load_cases(root)
        return table, self.split.apply(table)

    def check_data(self, table: CaseTable, split: Split) -> None:
        """Run ``dfq-mm check``'s checks on the run's cases, and match the classes to the head."""
        labels, outputs = self.labels, self.head_classes
        if self.task == "classification" and table.multi_label and not labels.multi_label:
            raise InputError(
                f"the cases of {table.root} have several labels each, and the config's head picks "
                f"one class. {USE_A_MULTI_LABEL_HEAD}"
            )
        if outputs not in (None, len(labels.classes)):
            raise InputError(
                f"the head has num_classes={outputs}, but data.labels names {len(labels.classes)} "
                f"classes: {', '.join(labels.classes)}. Make them agree."
            )
        check_channel_order(self.preprocessing.channel_names, table.channel_names, table.root)
        scaling, masks = self.preprocessing.normalization, self.task == "segmentation"
        gets_window = scaling == "auto" and default_window(table, split.train, masks=masks)
        min_max = scaling in ("auto", "minmax") and not gets_window
        report = check_cases(table, labels, split, task=self.task, min_max=min_max)
        report.raise_errors()
        warn(report.warnings)


def check_heads(model: Any) -> None:
    """Refuse a built segmentor's head that would fail in its first step, or learn wrong masks."""
    for name, head in model.named_modules():
        if not (hasattr(head, "loss_decode") and hasattr(head, "out_channels")):
            continue
        name, regions = name.removeprefix("module."), getattr(head, "regions", None) or []
        for inner, outer in combinations(regions, 2):
            if set(inner) < set(outer):
                raise InputError(
                    f"{name} lists the region {inner} before {outer}, which would be painted over "
                    "it. Put the outer structure first, in regions and in data.labels."
                )
        if head.out_channels != 1:
            continue
        if head.num_classes > 2:
            raise InputError(
                f"{name} has out_channels=1, which cannot tell {head.num_classes} classes apart. "
                "Leave out_channels out."
            )
        for loss in filter(_needs_two_outputs, head.modules()):
            raise InputError(
                f"{name} has one output channel, which needs a sigmoid of the foreground, and this "
                f"{type(loss).__name__} takes none. Use dict(type='CrossEntropyLoss', "
                "use_sigmoid=True) or dict(type='CrossEntropyDiceLoss'), or set num_classes=2 and "
                "leave out_channels out."
            )


def _needs_two_outputs(loss: Any) -> bool:
    kind = type(loss).__name__
    if kind == "CrossEntropyLoss":
        return not loss.use_sigmoid
    if kind == "LovaszLoss":
        return "softmax" in loss.cls_criterion.__name__
    return kind in _NEED_TWO_OUTPUTS and type(loss).__module__.startswith("mmseg.")
