"""Scoring a runner's model on one part of the case table, and writing the run's results."""

import copy
import importlib.metadata
from pathlib import Path
from typing import Any

from mmengine.dist import barrier, is_main_process
from mmengine.runner import TestLoop

import dfq_mm
from dfq_mm.data.cases import CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.splits import Split
from dfq_mm.data.synthetic import is_synthetic
from dfq_mm.engine.host.data_block import data_settings, site_datasets
from dfq_mm.engine.host.tasks import unwrapped
from dfq_mm.engine.predicting.metric import BaseCaseMetric
from dfq_mm.engine.predicting.trained import load_all_weights, read_checkpoint
from dfq_mm.engine.run.preflight import task_of
from dfq_mm.engine.run.runner import config_mistakes
from dfq_mm.metrics.results import write_results

_PACKAGES = ("torch", "numpy", "mmengine", "mmcv", "mmcv-lite", "mmsegmentation", "mmpretrain")


def load_weights(runner: Any, path: Path) -> dict[str, Any]:
    """Give the model, and any weight average, exactly these weights. Returns the file's meta."""
    barrier()
    checkpoint = read_checkpoint(path)
    load_all_weights(unwrapped(runner.model), checkpoint["state_dict"], path)
    for hook in runner.hooks:
        if hasattr(hook, "ema_model"):
            hook.ema_model.module.load_state_dict(checkpoint["state_dict"])
    return checkpoint.get("meta", {})


def score_part(runner: Any, part: str) -> BaseCaseMetric:
    """Run the config's test loader and evaluator on a part, and return their ``CaseMetric``."""
    cfg = runner.cfg
    if not cfg.get("test_dataloader"):
        raise InputError("the config has no test_dataloader to score with.")
    loaders = {"test_dataloader": copy.deepcopy(cfg.test_dataloader)}
    for _, dataset in site_datasets(loaders):
        dataset["part"] = part
    evaluator = copy.deepcopy(cfg.test_evaluator)
    metrics = evaluator if isinstance(evaluator, list) else [evaluator]
    if not any("CaseMetric" in str(metric.get("type")) for metric in metrics):
        metrics.append({"type": "CaseMetric"})
    with config_mistakes("test_dataloader or test_evaluator"):
        # Hooks look the loader up through the runner's own loop.
        loop = runner._test_loop = TestLoop(runner, loaders["test_dataloader"], metrics)
    runner.logger.info("Scoring " + ("source validation." if part == "val" else "the target site."))
    # The logger would repeat the previous part's sites beside this part's.
    for key in [key for key in runner.message_hub.log_scalars if key.startswith("test/")]:
        del runner.message_hub.log_scalars[key]
    loop.run()
    return next(m for m in loop.evaluator.metrics if isinstance(m, BaseCaseMetric))


def _versions() -> dict[str, str]:
    versions = {"dfq-mm": dfq_mm.__version__}
    for name in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=name):
            versions[name] = distribution.version
    return versions


def write_run(
    runner: Any,
    table: CaseTable,
    split: Split,
    target: Any,
    source: Any,
    run: dict[str, Any],
) -> dict[str, Any] | None:
    """Write the result files on rank 0, from the metrics that ``score_part`` returned."""
    if not is_main_process():
        return None
    cfg, metric = runner.cfg, target or source
    protocol = getattr(metric, "protocol", None)
    return write_results(
        runner.work_dir,
        target.rows if target else [],
        task=task_of(cfg),
        protocol=protocol.name if protocol else "strict",
        source_rows=source.rows if source else (),
        run={
            "method": cfg.method,
            "config": Path(cfg.filename or cfg.method).stem,
            "target_site": split.target_site,
            "intra_site": bool((data_settings(cfg) or {}).get("intra_site")),
            **run,
            "data_root": str(Path((data_settings(cfg) or {})["data_root"]).resolve()),
            "data_fingerprint": table.fingerprint(),
            "synthetic": is_synthetic(table.root),
            "distance_unit": getattr(metric, "distance_unit", None),
            "largest_component": protocol.largest_component if protocol else None,
            "fill_holes": protocol.fill_holes if protocol else None,
            "versions": _versions(),
        },
    )
