"""A small study on synthetic sites, which needs no data and no download."""

from dataclasses import dataclass
from pathlib import Path

from dfq_mm.data.overlays import draw_contours
from dfq_mm.data.scans import read_scan
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.inference.predictor import Predictor
from dfq_mm.study.methods import Method


@dataclass(frozen=True)
class Demo:
    """A paper's method beside DeepAll, shrunk to seconds on a CPU."""

    methods: tuple[Method, Method]
    target_site: str
    max_iters: int
    cfg_options: tuple[str, ...]


DEMOS = {
    "fundus": Demo(
        (Method("deepall_mit-b0_fundus-128", "DeepAll"), Method("dfq_mit-b0_fundus-128", "DFQ")),
        "Domain4",
        300,
        ("data.preprocessing.size=64", "train_dataloader.batch_size=9"),
    ),
    "ct": Demo(
        (Method("deepall_unet_liver", "DeepAll"), Method("etta_unet_liver", "ETTA-SE")),
        "Site4",
        200,
        (
            "data.preprocessing.size=64",
            "data.test_fraction=0",
            "model.backbone.base_channels=8",
            "model.decode_head.in_channels=8",
            "model.decode_head.channels=8",
            "optim_wrapper.optimizer.lr=3e-3",
            "train_dataloader.batch_size=9",
            "train_cfg.val_interval=2500",
        ),
    ),
    "histology": Demo(
        (
            Method("deepall_resnet18_histology", "DeepAll"),
            Method("etta_resnet18_histology", "ETTA-SE"),
        ),
        "Site4",
        80,
        (
            "data.preprocessing.size=48",
            "data.test_fraction=0",
            "optim_wrapper.optimizer.lr=3e-4",
            "train_dataloader.batch_size=18",
            "train_cfg.val_interval=2500",
        ),
    ),
}


def save_contours(checkpoint: Path, folder: Path, count: int = 6) -> list[Path]:
    """Draw the prediction and the truth on the first cases of a synthetic target site."""
    from dfq_mm.engine.predicting.trained import load_trained

    model = load_trained(checkpoint)
    predictor, labels = Predictor(model, review=False), model.labels
    paths = []
    for case in model.split().test[:count]:
        scan = read_scan(case.image)
        truth = labels.read(case, scan)
        caption = f"Synthetic, unseen {case.site}"
        picture = draw_contours(scan, labels.structures, predictor(scan).mask, truth, caption)
        paths.append(folder / f"{case.name}.png")
        with atomic_path(paths[-1]) as temporary:
            picture.save(temporary)
    return paths
