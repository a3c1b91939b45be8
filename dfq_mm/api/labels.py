"""The ways in which a user says what the values of masks mean."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme


def read_labels(
    labels: Mapping[str, Any] | str | Path | None, config: str | Path | None = None
) -> LabelScheme | None:
    """The scheme that settings, JSON text, a JSON file or a training config gives, if any does."""
    if config:
        if labels is not None:
            raise InputError("--labels and --config both give the labels. Leave one out.")
        if config == "auto":
            raise InputError("auto guesses the labels, as this command does. Leave out --config.")
        from dfq_mm.engine.datasets.data_block import data_settings
        from dfq_mm.engine.run.configs import load_config

        data = data_settings(load_config(config)) or {}
        if "labels" not in data:
            raise InputError(f"--config {config} sets no data.labels. Use --labels instead.")
        return LabelScheme.from_dict(data["labels"])
    if not isinstance(labels, str | Path):
        return None if labels is None else LabelScheme.from_dict(labels)
    try:
        inline = str(labels).lstrip().startswith("{")
        settings = json.loads(str(labels) if inline else Path(labels).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"--labels is neither JSON nor a JSON file ({error}). For example: --labels "
            '\'{"classes": ["background", "liver"], "label_map": "binary"}\''
        ) from error
    return LabelScheme.from_dict(settings)
