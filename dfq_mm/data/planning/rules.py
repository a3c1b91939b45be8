"""From a fingerprint and a budget to a plan. No rule knows a data set."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dfq_mm.data.errors import InputError, check_choice
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.planning import anatomy
from dfq_mm.data.planning.fingerprint import Fingerprint
from dfq_mm.data.planning.geometry import Geometry, choose_geometry

BUDGETS = ("quick", "full")


@dataclass(frozen=True)
class Effort:
    """What a budget buys.

    Attributes:
        side: of a segmentor's input; a classifier's is a third longer.
        width: of the U-Net's first stage.
        pixels: that pass through the network in a whole run.
    """

    side: int
    batch: int
    width: int
    pixels: float


def effort(budget: str, gpu_bytes: int = 0) -> Effort:
    """``quick`` is the same on every machine, and ``full`` grows with a GPU's memory."""
    check_choice("The budget", budget, BUDGETS)
    if budget == "quick":
        return Effort(48, 12, 16, 40e6)
    if not gpu_bytes:
        return Effort(96, 12, 16, 600e6)
    side = 256 if gpu_bytes > 10 << 30 else 128
    batch = int(np.clip(gpu_bytes / 2 / (_BYTES_PER_PIXEL * side**2), 4, 24))
    return Effort(side, batch, 32, 20_000 * batch * side**2)


# Twice what a U-Net of width 32 keeps for its backward pass.
_BYTES_PER_PIXEL = 9000


@dataclass(frozen=True)
class Plan:
    """A training recipe, in no host's terms.

    Attributes:
        encoder: the name of a timm model with pretrained weights, or None for a U-Net.
        regions: the classes in each sigmoid output, where structures are nested.
        shares: of the pixels, for each foreground class with those within it.
        class_weights: of a classifier's loss, where classes are unequal.
        try_largest_component: whether source validation is to decide on that cleaning.
        reasons: what was chosen and why, by topic.
    """

    task: str
    labels: LabelScheme
    preprocessing: Mapping[str, Any]
    encoder: str | None
    pretrained: bool
    stages: int
    width: int
    regions: list[list[int]] | None
    shares: list[float]
    class_weights: list[float] | None
    augmentations: list[dict[str, Any]]
    mirror_axes: tuple[int, ...]
    try_largest_component: bool
    batch: int
    steps: int
    learning_rate: float
    reasons: Mapping[str, str]


ENCODER = "resnet18.a1_in1k"


def _intensities(found: Fingerprint) -> tuple[dict[str, Any], str]:
    counts = {case.channels for case in found.cases}
    kinds = {case.is_volume for case in found.cases}
    if len(counts) > 1 or len(kinds) > 1:
        raise InputError(
            "The source cases differ in their channels, or mix pictures with volumes. "
            "`dfq-mm check` lists them."
        )
    scalings: list[dict[str, Any]] = []
    words = []
    for channel in range(counts.pop()):
        if window := anatomy.ct_window(found.cases, channel):
            scalings.append({"normalization": "window", "window": window})
            words.append(f"CT, in one window from {window[0]} to {window[1]} HU")
        elif all(case.is_photograph for case in found.cases):
            scalings.append({"normalization": "auto"})
            words.append("8-bit pictures, from black to white")
        else:
            scalings.append({"normalization": "percentile"})
            words.append("no fixed unit, as in MRI, so between each scan's robust percentiles")
    settings = scalings[0] | ({"others": scalings[1:]} if scalings[1:] else {})
    if scalings[1:] and found.channel_names:
        settings["channel_names"] = list(found.channel_names)
    return settings, f"Intensities: {'; then '.join(words)}."


def _channels(found: Fingerprint, geometry: Geometry) -> dict[str, Any]:
    first = found.cases[0]
    if not first.is_volume or found.task == "classification":
        return {"channels": 3 if first.channels == 1 else first.channels}
    settings: dict[str, Any] = {"slices": 3, "channels": 3 * first.channels}
    if "spacing" in geometry.settings:
        apart = np.median([case.spacing[0] for case in found.cases if case.spacing])
        settings["slice_distance"] = round(float(max(apart, geometry.settings["spacing"])), 2)
    return settings


def _augmentations(found: Fingerprint, axes: tuple[int, ...]) -> tuple[list[dict[str, Any]], str]:
    first = found.cases[0]
    colour = first.channels == 1 and any(case.colour for case in found.cases)
    steps: list[dict[str, Any]] = [{"type": "Flip", "axes": list(axes)}] if axes else []
    words = ["warps", "changes of intensity, sharpness and noise"]
    if colour and anatomy.is_stained(found.cases):
        steps.append({"type": "StainJitter", "prob": 0.8})
        words.append("stain jitter, since the pictures look like stained tissue")
    elif first.is_volume and not anatomy.ct_window(found.cases, 0):
        steps.append({"type": "BiasField"})
        words.append("a coil's bias field")
    steps.append({"type": "BigAug", "colour": colour})
    return steps, f"Training sees {', '.join(words[:-1])} and {words[-1]}."


def _mirror_reason(axes: tuple[int, ...]) -> str:
    if not axes:
        return "Nothing is mirrored: the sources' anatomy or classes have sides."
    ways = " and ".join({-1: "left to right", -2: "top to bottom"}[axis] for axis in axes)
    return f"The sources look alike mirrored {ways}, so training flips and prediction averages."


def _shares(found: Fingerprint) -> list[float]:
    """Patches are drawn towards the structures, so that none is rarer than a hundredth."""
    shapes = found.shapes()
    totals = [
        sum(shape.share for _, shape in shapes.get(kind, ()))
        for kind in range(1, len(found.labels.classes))
    ]
    return np.clip(np.divide(totals, len(found.cases)), 0.01, 0.5).round(3).tolist()


def _class_weights(found: Fingerprint) -> list[float] | None:
    counts = np.array([found.class_counts.get(name, 0) for name in found.labels.classes])
    if not counts.all() or counts.max() < 2 * counts.min():
        return None
    return (counts.mean() / counts).round(3).tolist()


def make_plan(found: Fingerprint, budget: Effort, *, pretrained: bool = True) -> Plan:
    """``pretrained`` says whether the weights of ``ENCODER`` can be had."""
    segments = found.task == "segmentation"
    if segments and not found.shapes():
        raise InputError("The source sites' masks hold no structure. Check them and the labels.")
    geometry = choose_geometry(found, budget.side if segments else budget.side * 4 // 3 // 16 * 16)
    scaling, scaling_reason = _intensities(found)
    axes = anatomy.mirror_axes(found)
    augmentations, augmentation_reason = _augmentations(found, axes)
    regions, weights = anatomy.nested_regions(found), _class_weights(found)
    one_piece = segments and anatomy.is_one_piece(found)
    height, width = geometry.settings["size"]
    batch = budget.batch if segments else 2 * budget.batch
    steps = round(budget.pixels / (batch * budget.side**2) * (1 if segments else 0.6), -1)
    stages = int(math.log2(min(height, width) / 4)) + 1

    reasons = {"geometry": geometry.reason, "intensities": scaling_reason}
    if segments:
        reasons["network"] = f"A U-Net of {stages} stages with instance norm, from scratch."
        reasons["loss"] = "Cross-entropy and Dice, on " + (
            "a sigmoid for each region, since structures are nested." if regions else "a softmax."
        )
    else:
        start = "with ImageNet weights" if pretrained else "from scratch"
        reasons["network"] = f"A ResNet-18 {start}."
        reasons["loss"] = "Cross-entropy" + (", weighted for unequal classes." if weights else ".")
    reasons |= {"augmentation": augmentation_reason, "mirroring": _mirror_reason(axes)}
    if one_piece:
        reasons["cleaning"] = (
            "Each source structure is one piece, so only the largest piece is kept, unless that "
            "lowers source validation."
        )
    reasons["schedule"] = f"{steps:,.0f} steps of {batch}, with AdamW in one cycle."
    return Plan(
        task=found.task,
        labels=found.labels,
        preprocessing=geometry.settings | _channels(found, geometry) | scaling,
        encoder=None if segments else ENCODER,
        pretrained=pretrained and not segments,
        stages=stages,
        width=budget.width,
        regions=regions,
        shares=_shares(found) if segments else [],
        class_weights=weights,
        augmentations=augmentations,
        mirror_axes=axes,
        try_largest_component=one_piece,
        batch=batch,
        steps=int(steps),
        learning_rate=3e-3 if segments else 5e-4,
        reasons=reasons,
    )
