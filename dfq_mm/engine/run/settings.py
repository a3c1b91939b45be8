"""What a run needs to know of its config, read once. Code below this edge takes no config."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmengine import Config

from dfq_mm.data.labels import LabelScheme
from dfq_mm.engine.host.data_block import data_settings, task_of
from dfq_mm.engine.host.datasets import SplitSettings


@dataclass(frozen=True)
class RunSettings:
    """Of a run on a multi-site dataset.

    Attributes:
        config: the name of the config's file.
        head_classes: the head's ``num_classes``, if it has one.
        data_source: where to get the data, in words.
    """

    task: str
    method: str
    config: str
    split: SplitSettings
    labels: LabelScheme
    head_classes: int | None
    data_source: str | None

    @classmethod
    def read(cls, cfg: Config) -> "RunSettings":
        """From the result of ``load_config``."""
        data, task = data_settings(cfg) or {}, task_of(cfg)
        head = cfg.model.get("decode_head" if task == "segmentation" else "head")
        return cls(
            task,
            cfg.method,
            Path(cfg.filename or cfg.method).stem,
            SplitSettings.among(data),
            LabelScheme.from_dict(data.get("labels", {})),
            head.get("num_classes") if isinstance(head, dict) else None,
            cfg.get("data_source"),
        )

    def with_split(self, **changes: Any) -> "RunSettings":
        return replace(self, split=replace(self.split, **changes))
