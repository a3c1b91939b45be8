"""The configs that the benchmark times, and the files that they read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mmseg
from mmengine import Config
from PIL import Image

from dfq_mm.data.labels import FUNDUS
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.scans import read_scan
from dfq_mm.data.synthetic import make_sites
from dfq_mm.engine.run.configs import RunOptions, load_config


@dataclass(frozen=True)
class Workload:
    """The defaults are the paper's size. The median is over ``blocks`` timed blocks of steps."""

    backbone: str = "b3"
    size: int = 256
    batch_size: int = 16
    warm_up: int = 10
    blocks: int = 5
    block_steps: int = 10
    predicted_images: int = 96
    workers: int = 4
    capture: bool = False
    compile_blocks: bool = False

    @property
    def iterations(self) -> int:
        return self.warm_up + self.blocks * self.block_steps


def write_files(workload: Workload, folder: Path) -> None:
    """Synthetic PNG files, as our case table and, with class indices, as a stock dataset."""
    count = max(workload.predicted_images // 4, 4)
    root = make_sites("fundus", folder / "sites", cases_per_site=count, size=workload.size)
    for part in ("images", "masks"):
        (folder / part).mkdir()
    for case in load_cases(root).cases:
        scan = read_scan(case.image)
        Image.fromarray(scan.array).save(folder / "images" / case.image.name)
        Image.fromarray(FUNDUS.read(case, scan)).save(folder / "masks" / case.image.name)


def _only_training(cfg: Any, workload: Workload, folder: Path) -> Any:
    for part in ("val", "test"):
        for section in ("dataloader", "evaluator", "cfg"):
            cfg[f"{part}_{section}"] = None
    cfg.default_hooks.checkpoint = None
    cfg.default_hooks.logger.interval = workload.block_steps
    cfg.update(work_dir=str(folder / "work"), log_level="ERROR")
    return cfg


def stock_config(workload: Workload, folder: Path, *, amp: bool) -> Any:
    """mmsegmentation's SegFormer under its own loop and loader, augmented as DFQ is."""
    name = f"segformer_mit-{workload.backbone}_8xb2-160k_ade20k-512x512.py"
    cfg = Config.fromfile(Path(mmseg.__file__).parent / ".mim" / "configs" / "segformer" / name)
    size = (workload.size, workload.size)
    cfg.model.backbone.init_cfg = None
    cfg.model.decode_head.num_classes = 3
    cfg.model.data_preprocessor.size = size
    enlarge = dict(type="RandomResize", scale=size, ratio_range=(1.0, 1.5))
    pipeline = [
        dict(type="LoadImageFromFile"),
        dict(type="LoadAnnotations"),
        dict(type="RandomApply", transforms=[enlarge], prob=0.5),
        dict(type="RandomCrop", crop_size=size),
        dict(type="PackSegInputs"),
    ]
    cfg.train_dataloader.update(
        batch_size=workload.batch_size,
        num_workers=workload.workers,
        persistent_workers=workload.workers > 0,
    )
    cfg.train_dataloader.dataset = dict(
        type="BaseSegDataset",
        data_root=str(folder),
        data_prefix=dict(img_path="images", seg_map_path="masks"),
        img_suffix=".png",
        metainfo=dict(classes=FUNDUS.classes),
        pipeline=pipeline,
    )
    # One parameter group, as ours has: the stock config's group for each tensor would be slower.
    cfg.optim_wrapper = dict(
        type="AmpOptimWrapper" if amp else "OptimWrapper", optimizer=dict(type="Adam", lr=5e-4)
    )
    cfg.train_cfg.max_iters = workload.iterations
    return _only_training(cfg, workload, folder)


def dfq_config(workload: Workload, folder: Path, *, episodic: bool = False, batch_size: int) -> Any:
    """The shipped DFQ config at the workload's size."""
    name = "dfq_mit-b3_fundus" if workload.backbone == "b3" else "dfq_mit-b0_fundus-128"
    options = RunOptions(folder / "sites", pretrained="none", max_iters=workload.iterations)
    cfg = load_config(name, options)
    cfg.data.preprocessing.size = workload.size
    cfg.test_pipeline[1].scale = (workload.size, workload.size)
    cfg.train_dataloader.batch_size = batch_size
    cfg.train_cfg.fast = dict(capture=workload.capture, compile_blocks=workload.compile_blocks)
    if episodic:
        cfg.train_cfg.type = "EpisodicTrainLoop"
        cfg.train_dataloader.sampler = dict(type="MixedTaskSampler")
    return _only_training(cfg, workload, folder)
