"""The rivals' steps in mmsegmentation."""

import pytest
import torch

from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.engine.loop.sync_probe import SyncProbe
from dfq_mm.engine.run.runner import SECONDS
from dfq_mm.engine.run.training import build_runner, train
from tests.outcomes import HEADS, RIVALS
from tests.runs import assert_same_weights, tiny_config, without_validation
from tests.runs import weights as saved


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


def test_feddgs_sites_keep_each_parameters_rate_and_resume_with_their_time(tiny_sites, tmp_path):
    def run(folder, **settings):
        options = ("train_cfg.methods=[FedDG]", "default_hooks.checkpoint.interval=2")
        cfg = tiny_config(
            tiny_sites("fundus"), tmp_path / folder, *options, iterations=3, **settings
        )
        cfg.optim_wrapper.paramwise_cfg = dict(custom_keys=dict(backbone=dict(lr_mult=0)))
        return train(cfg)

    whole = run("run")
    early, late = saved(whole.work_dir / "iter_2.pth"), saved(whole.checkpoint)
    moved = {name.split(".")[0] for name in late if not torch.allclose(late[name], early[name])}
    assert moved == {"decode_head"}
    checkpoint = read_checkpoint(whole.work_dir / "iter_2.pth")
    checkpoint["message_hub"]["runtime_info"][SECONDS] += 1000
    (tmp_path / "again").mkdir()
    torch.save(checkpoint, tmp_path / "again/iter_2.pth")
    again = run("again", resume=True)
    assert_same_weights(saved(again.checkpoint), late)
    assert again.summary["train_seconds"] > 1000
