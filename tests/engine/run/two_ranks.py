"""Run under torchrun: trains each config that it is given, and saves this rank's weights."""

import sys
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from dfq_mm.engine.run.configs import RunOptions, load_config
from dfq_mm.engine.run.training import train


@HOOKS.register_module()
class SavesEachRank(Hook):
    def after_train(self, runner):
        path = Path(runner.work_dir, f"rank{runner.rank}.pth")
        trained = [
            *runner.model.module.named_parameters(),
            *runner.train_loop.methods.named_parameters(),
        ]
        torch.save({"state_dict": dict(trained)}, path)


if __name__ == "__main__":
    for config in sys.argv[1:]:
        cfg = load_config(config, RunOptions(launcher="pytorch"))
        cfg.custom_hooks = [*cfg.get("custom_hooks", []), dict(type="SavesEachRank")]
        train(cfg)
