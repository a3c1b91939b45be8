"""What the studies and runs of earlier versions leave unsaid, or say in another way."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dfq_mm.data.storage.records import paired_settings

#: Of a study whose manifest names none.
FIRST_SPLIT_VERSION = 1
#: No run reads a top-level ``test_pipeline``, and one of ``auto`` keeps its plan under new rules.
_RETIRED_SETTINGS = ("test_pipeline", "rules")


def comparable_settings(
    record: Mapping[str, Any], settings: Mapping[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    """Each key, with its value in a run's record and in today's ``settings``."""
    pairs = paired_settings(record["settings"], settings, absent=..., ignored=_RETIRED_SETTINGS)
    if record.get("planned_by") != "dfq-mm 0.1.0":
        return pairs
    # That version had only ETTA-SE's printed form, and no setting to say so.
    return (pair for pair in pairs if pair != ("config.train_cfg.form", ..., "printed"))


def training_settings(folder: Path, summary: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """A summary's ``settings``. Before 0.3.0 only the checkpoint tells them, if it is there."""
    if "settings" in summary or not summary.get("checkpoint"):
        return summary.get("settings")
    if not (checkpoint := folder / summary["checkpoint"]).is_file():
        return None
    # The host may not be installed, and a file that cannot be read must not cost the tables.
    with suppress(Exception):
        if summary.get("host") == "nnunet":
            from nnunet_plugin.runs.run_settings import run_settings as nnunet_settings

            return nnunet_settings(folder, checkpoint)
        from dfq_mm.engine.run.training_settings import run_settings

        return run_settings(checkpoint)
    return None
