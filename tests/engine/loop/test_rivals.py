"""The rivals' steps in mmsegmentation."""

import pytest
import torch

from dfq_mm.engine.loop.sync_probe import SyncProbe
from dfq_mm.engine.run.training import build_runner
from tests.outcomes import HEADS, RIVALS
from tests.runs import tiny_config, without_validation


@pytest.mark.parametrize("name", [*RIVALS, *HEADS])
def test_a_step_in_bf16_waits_for_no_value_and_reaches_every_weight(tiny_sites, tmp_path, name):
    options = (
        f"train_cfg.methods=[{name}]",
        f"model.decode_head.type={HEADS.get(name, 'FusionHead')}",
        "train_cfg.fast.bf16=True",
    )
    cfg = tiny_config(tiny_sites("fundus"), tmp_path, *options, iterations=1)
    runner, probe = build_runner(without_validation(cfg)), SyncProbe(torch.device("cpu"))
    loop, gradients = runner.train_loop, []
    stock = loop.objective

    def objective(batch):
        with probe:
            losses = stock(batch)
        trained = [
            p for p in (*runner.model.parameters(), *loop.methods.parameters()) if p.requires_grad
        ]
        for weights in trained:
            weights.register_hook(gradients.append)
        objective.count = len(trained)
        return losses

    loop.objective = objective
    runner.train()
    assert probe.obstacle is None
    assert len(gradients) == objective.count
    assert all(gradient.isfinite().all() for gradient in gradients)
