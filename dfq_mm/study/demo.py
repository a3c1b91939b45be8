"""A small study on synthetic sites, which needs no data and no download."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dfq_mm.data.overlays import draw_contours
from dfq_mm.data.scans import read_scan
from dfq_mm.data.storage.files import write_text
from dfq_mm.data.storage.shelf import Shelf
from dfq_mm.inference.predict import predict
from dfq_mm.inference.predictor import Predictor
from dfq_mm.metrics.results import SCORE_TITLES, TASK_SCORES, RunResults
from dfq_mm.study.methods import Variant


@dataclass(frozen=True)
class Demo:
    """DeepAll and one other method, on sites of a kind that ``make_sites`` draws.

    ``story`` says what the reader is about to see.
    """

    methods: tuple[Variant, Variant]
    target_site: str
    max_iters: int
    cfg_options: tuple[str, ...]
    sites: str
    story: str


DEMOS = {
    "fundus": Demo(
        (Variant("auto", "DeepAll", ("train_cfg.augmentations=[Flip]",)), Variant("auto")),
        "Domain4",
        1300,
        (),
        "shifted-fundus",
        "Its camera has a wider field of view, coarser pixels, dimmer colours and more noise.\n"
        "auto follows the plan. DeepAll pools the same sites, with the same network and steps, "
        "and flips as its only augmentation.",
    ),
    "ct": Demo(
        (Variant("deepall_unet_liver", "DeepAll"), Variant("etta_unet_liver", "ETTA-SE")),
        "Site4",
        200,
        (
            "data.preprocessing.size=64",
            "data.labels.site_label_maps={}",
            "data.test_fraction=0",
            "model.backbone.base_channels=8",
            "model.decode_head.in_channels=8",
            "model.decode_head.channels=8",
            "optim_wrapper.optimizer.lr=3e-3",
            "train_dataloader.batch_size=9",
            "train_cfg.val_interval=2500",
        ),
        "ct",
        "Its scanner is the noisiest.\nDeepAll pools the others, and ETTA-SE trains in episodes.",
    ),
    "histology": Demo(
        (
            Variant("deepall_resnet18_histology", "DeepAll"),
            Variant("etta_resnet18_histology", "ETTA-SE"),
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
        "histology",
        "Its stain is the palest.\nDeepAll pools the others, and ETTA-SE trains in episodes.",
    ),
}


def plan_methods(demo: Demo, data: Path, config: Path) -> tuple[list[Variant], Sequence[str]]:
    """The methods with ``auto`` planned once for all into ``config``, and the plan in words."""
    from dfq_mm.engine.auto.planner import AUTO, plan_config

    if any(method.config != AUTO for method in demo.methods):
        return list(demo.methods), ()
    plan = plan_config({"data_root": str(data), "target_site": demo.target_site}, "quick", "none")
    with Shelf(config.parent).replacing(config) as temporary:
        write_text(temporary, plan.text)
    return [Variant(config, method.name, method.options) for method in demo.methods], plan.lines


def outcome(baseline: RunResults, other: RunResults) -> list[str]:
    """The baseline's drop at the unseen site, and how much of it the other method recovers."""
    score = TASK_SCORES[baseline.summary["task"]][0]
    title = SCORE_TITLES[score] if score == "dice" else score
    (source, unseen), (_, rival) = scores = [
        [100 * part["mean"][score] for part in (run.summary["source"], run.summary)]
        for run in (baseline, other)
    ]
    first, second = names = [run.summary["method"] for run in (baseline, other)]
    lines = [
        f"{name}: {title} {before:.2f} on source validation and {after:.2f} at the unseen site, "
        f"a {'drop' if after <= before else 'rise'} of {abs(before - after):.2f} points."
        for name, (before, after) in zip(names, scores, strict=True)
    ]
    drop, gain = source - unseen, rival - unseen
    if not round(gain, 2):
        return [*lines, f"At the unseen site, {second} and {first} score the same."]
    if 0 < gain <= drop:
        return [
            *lines,
            f"{second} recovers {gain:.2f} of the {drop:.2f} points that {first} loses.",
        ]
    side = "below" if gain < 0 else "above"
    return [*lines, f"At the unseen site, {second} is {abs(gain):.2f} points {side} {first}."]


def review_unseen(checkpoint: Path, folder: Path) -> Path | None:
    """Predict the unseen site's scored cases as if they had no labels. Returns the review page."""
    from dfq_mm.engine.predicting.trained import load_trained

    model = load_trained(checkpoint)
    return predict(model, [case.image for case in model.split().test], folder).review


def save_contours(checkpoint: Path, folder: Path, count: int = 6) -> list[Path]:
    """Draw the prediction and the truth on the first cases of a synthetic target site."""
    from dfq_mm.engine.predicting.trained import load_trained

    model = load_trained(checkpoint)
    predictor, labels = Predictor(model, review=False), model.labels
    paths, shelf = [], Shelf(folder)
    for case in model.split().test[:count]:
        scan = read_scan(case.image)
        truth = labels.read(case, scan)
        caption = f"Synthetic, unseen {case.site}"
        picture = draw_contours(scan, labels.structures, predictor(scan).mask, truth, caption)
        paths.append(folder / f"{case.name}.png")
        with shelf.replacing(paths[-1]) as temporary:
            picture.save(temporary)
    return paths
