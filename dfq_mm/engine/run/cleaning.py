"""Letting source validation decide whether only each structure's largest piece is kept."""

from pathlib import Path
from typing import Any

from mmengine.dist import barrier, is_main_process

from dfq_mm.engine.host.data_block import case_metric
from dfq_mm.engine.predicting.trained import CLEANING, amend_checkpoint
from dfq_mm.engine.run.runner import scoring_loop


def _source_dice(runner: Any, cleaned: bool) -> float:
    case_metric(runner.cfg)[CLEANING] = cleaned
    runner._test_loop = scoring_loop(runner, "val")
    return next(value for name, value in runner.test_loop.run().items() if name.endswith("/dice"))


def decide_cleaning(runner: Any, checkpoint: Path) -> bool:
    """Score the runner's weights both ways, and save the answer in their checkpoint.

    A tie keeps the cleaning: stray pieces are rare at the source sites, and common at new ones.
    """
    without, cleaned = _source_dice(runner, False), _source_dice(runner, True)
    keep = bool(cleaned >= without)
    runner.logger.info(
        f"Source validation Dice is {100 * cleaned:.2f} with the largest piece alone and "
        f"{100 * without:.2f} with all, so {'the largest is' if keep else 'all are'} kept."
    )
    if is_main_process():
        amend_checkpoint(checkpoint, {CLEANING: keep})
    barrier()
    return keep
