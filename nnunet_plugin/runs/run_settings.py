"""The settings that a run of ``dfq-mm nnunet run`` trained with, so that runs can be compared."""

from pathlib import Path

from dfq_mm.core.contract.method_settings import settings_by_method
from dfq_mm.metrics.run_records import setting_digests
from nnunet_plugin.checkpoints import load_checkpoint
from nnunet_plugin.folders import read_json
from nnunet_plugin.training.recipe import Recipe

_REQUEST = ("trainer", "configuration", "planner", "labels", "regions", "modality")


def run_settings(folder: Path, checkpoint: Path) -> dict[str, dict[str, str]]:
    """The ``settings`` of its summary: its options, its recipe and its methods' defaults."""
    state = read_json(folder / "nnunet_run.json")
    saved = load_checkpoint(checkpoint)
    record, recipe = saved["optimizer_state"].get("dfq_mm_methods", {}), Recipe.of_checkpoint(saved)
    # Version 0.1.0 recorded nothing, and its trainers were named for their methods.
    named = [name for name in ("RDWT", "ETTA") if name in state["trainer"]]
    defaults = record.get("defaults", {name: {} for name in named})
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
