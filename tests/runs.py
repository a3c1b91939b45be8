"""Shipped configs, shrunk until a run takes a second or two."""

import subprocess
import sys
from pathlib import Path

import mmengine.config.config
import torch

from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.engine.run.configs import RunOptions, load_config

# mmengine lays the config out with yapf for each log and checkpoint: most of a tiny run's time.
mmengine.config.config.FormatCode = lambda text, **_: (text + "\n", False)

ROOT = Path(__file__).parents[1]
QUIET = ("log_level=ERROR", "visualizer.vis_backends=None")
TINY_MIT = (
    "model.backbone.embed_dims=4",
    "model.backbone.num_layers=[1,1,1,1]",
    "model.decode_head.in_channels=[4,8,20,32]",
    "model.decode_head.channels=8",
    "data.preprocessing.size=48",
    "train_dataloader.batch_size=6",
)


def tiny_config(data, work_dir, *options, name="dfq_mit-b0_fundus-128", iterations=4, **settings):
    """Validation and a checkpoint come at the end alone, unless ``options`` say otherwise."""
    shrink = TINY_MIT if "mit-b0" in name else ()
    length = (f"train_cfg.max_iters={iterations}", "train_cfg.val_interval=1000")
    settings.setdefault("pretrained", "none")
    return load_config(
        name,
        RunOptions(
            data, work_dir=work_dir, cfg_options=(*QUIET, *shrink, *length, *options), **settings
        ),
    )


def without_validation(cfg):
    cfg.val_dataloader = cfg.val_evaluator = cfg.val_cfg = None
    cfg.default_hooks.checkpoint = None
    return cfg


def weights(path):
    return read_checkpoint(path)["state_dict"]


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(dict(first), dict(second), atol=tolerance, rtol=0)


def python(*arguments, **options):
    """Run Python, and show its output if it fails."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done
