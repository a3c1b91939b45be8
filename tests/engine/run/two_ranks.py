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
    def before_val_epoch(self, runner):
        self.validated = []

    def after_val_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.validated += [f"{sample.site}/{sample.case}" for sample in outputs]
        self.buffers = {name: buffer.clone() for name, buffer in runner.model.named_buffers()}

    def after_train(self, runner):
        path = Path(runner.work_dir, f"rank{runner.rank}.pth")
        trained = [
            *runner.model.module.named_parameters(),
            *runner.train_loop.methods.named_parameters(),
        ]
        torch.save({"state_dict": dict(trained)}, path)
        torch.save((self.validated, self.buffers), path.with_suffix(".validation"))


if __name__ == "__main__":
    # What is tested is that checking the blocks leaves DDP in order.
    torch.compile = lambda function, **_: function
    for config in sys.argv[1:]:
        cfg = load_config(config, RunOptions(launcher="pytorch"))
        cfg.custom_hooks = [*cfg.get("custom_hooks", []), dict(type="SavesEachRank")]
        train(cfg)
