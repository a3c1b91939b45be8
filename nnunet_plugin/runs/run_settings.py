"""The settings that a run of ``dfq-mm nnunet run`` trained with, so that runs can be compared."""

from pathlib import Path
from typing import Any

from dfq_mm.core.contract.method_settings import settings_by_method
from dfq_mm.inference.checkpoints import load_checkpoint
from dfq_mm.metrics.run_records import setting_digests
from nnunet_plugin.folders import read_json
from nnunet_plugin.migrations import recorded_defaults, upgraded_run_state
from nnunet_plugin.training.recipe import Recipe

STATE = "nnunet_run.json"
_REQUEST = ("trainer", "configuration", "planner", "labels", "regions", "modality")


def read_state(folder: Path) -> dict[str, Any]:
    """What the run in ``folder`` was asked to do, and the steps that it has done."""
    return upgraded_run_state(read_json(folder / STATE))


def run_settings(folder: Path, checkpoint: Path) -> dict[str, dict[str, str]]:
    """The ``settings`` of its summary: its options, its recipe and its methods' defaults."""
    state = read_state(folder)
    saved = load_checkpoint(checkpoint)
    record, recipe = saved["optimizer_state"].get("dfq_mm_methods", {}), Recipe.of_checkpoint(saved)
    defaults = recorded_defaults(record, state["trainer"])
    return setting_digests(
        {
            **{name: state.get(name) for name in _REQUEST},
            "set": {key: value for key, value in state["settings"].items() if key != "seed"},
            # The mirrored axes follow from the source sites, and so differ within a study.
            "recipe": {"optimizer": recipe.optimizer, "starts_at_shares": recipe.starts_at_shares},
            **settings_by_method(sorted(defaults), defaults),
        },
        {},
    )
