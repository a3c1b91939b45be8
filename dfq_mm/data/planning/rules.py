"""From a fingerprint and a budget to a plan. No rule knows a data set."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dfq_mm.data.consensus import are_stray, nearly_all
from dfq_mm.data.errors import InputError, check_choice
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.names import examples
from dfq_mm.data.planning import anatomy
from dfq_mm.data.planning.fingerprint import Fingerprint
from dfq_mm.data.planning.geometry import Geometry, choose_geometry
from dfq_mm.data.planning.mirroring import mirror_axes

BUDGETS = ("quick", "full")


ENCODER = "resnet18.a1_in1k"
# Twice what a U-Net of width 32 keeps for its backward pass.
_BYTES_PER_PIXEL = 9000
# From this share of 8-bit pictures, they are scaled as such, and the others by their extremes.
_PHOTOGRAPHS = 0.75


@dataclass(frozen=True)
class Effort:
    """What a budget buys.

    Attributes:
        side: of a U-Net's input. The ResNet halves its input at once, and gets a third more.
        width: of the finest stage.
        scan_pixels: the most in a whole resampled scan.
    """

    side: int
    batch: int
    width: int
    steps: int
    scan_pixels: float


def effort(budget: str, gpu_bytes: int = 0) -> Effort:
    """``quick`` is the same on every machine, and ``full`` grows with a GPU's memory."""
    check_choice("The budget", budget, BUDGETS)
    if budget == "quick":
        return Effort(48, 12, 16, 1300, 4e6)
    if not gpu_bytes:
        return Effort(96, 12, 16, 5000, 16e6)
    side = 192 if gpu_bytes > 6 << 30 else 144
    batch = int(np.clip(gpu_bytes / 2 / (_BYTES_PER_PIXEL * side**2), 4, 32))
    return Effort(side, batch, 32, 20_000, 200e6)


@dataclass(frozen=True)
class Plan:
    """A training recipe, in no host's terms.

    Attributes:
        encoder: the name of a timm model, or None for a U-Net's own.
        pretrained: whether its weights are to be downloaded.
        regions: the classes in each sigmoid output, where structures are nested.
        shares: of the pixels, for each foreground class with those within it.
        class_weights: of a classifier's loss, where classes are unequal.
        try_largest_component: whether source validation is to decide on that cleaning.
        encoder_pace: the encoder's share of the learning rate.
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
    encoder_pace: float
    reasons: Mapping[str, str]


def _why_no_unit(found: Fingerprint, channel: int) -> str:
    if nearly_all(case.units[channel] != "hounsfield" for case in found.cases):
        return "no fixed unit, as in MRI"
    sites = {case.case.site: None for case in found.cases if case.units[channel] != "hounsfield"}
    return f"some scans are CT, but some of {examples([*sites])} are not in Hounsfield units"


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
        elif np.mean([case.is_photograph for case in found.cases]) >= _PHOTOGRAPHS:
            scalings.append({"normalization": "auto"})
            words.append("8-bit pictures, from black to white")
        else:
            scalings.append({"normalization": "percentile"})
            words.append(
                f"{_why_no_unit(found, channel)}, so between each scan's robust percentiles"
            )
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
    colour = first.channels == 1 and not nearly_all(not case.colour for case in found.cases)
    steps: list[dict[str, Any]] = [{"type": "Flip", "axes": list(axes)}] if axes else []
    words = "Training warps each input, and changes its intensity, sharpness and noise."
    if colour and anatomy.is_stained(found.cases):
        steps.append({"type": "StainJitter", "prob": 0.8})
        words += " The pictures look like stained tissue, so it also jitters the stains."
    elif first.is_volume and not anatomy.ct_window(found.cases, 0):
        steps.append({"type": "BiasField"})
        words += " It also adds a coil's bias field."
    steps.append({"type": "BigAug", "colour": colour})
    return steps, words


def _slicing(found: Fingerprint) -> tuple[dict[str, Any], str]:
    settings: dict[str, Any] = {"keep_small_pieces": True} if found.task == "segmentation" else {}
    if not found.planes:
        return settings, ""
    first = found.planes[0]
    reason = (
        f" Volumes are cut into {first} slices."
        if len(found.planes) == 1
        else f" Each volume keeps its {' or '.join(found.planes)} slices, and any other is cut "
        f"into {first} ones."
    )
    return settings | {"slice_planes": list(found.planes)}, reason


def _mirror_reason(found: Fingerprint, axes: tuple[int, ...]) -> str:
    if "sagittal" in found.planes:
        return "Nothing is mirrored: a sagittal slice has no left and right."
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
    """The inverse of each class's share. A class of one or two cases is left at 1.

    Training draws equally from each site, so a class that fills a small site is not rare to it.
    """
    if not found.class_counts:
        return None
    classes = found.labels.classes
    by_site = np.array([[site.get(c, 0) for c in classes] for site in found.class_counts.values()])
    counts = by_site.sum(axis=0)
    weighed = np.array([not are_stray(count, counts.max()) for count in counts])
    pooled = counts / counts.sum()
    drawn = (by_site / by_site.sum(axis=1, keepdims=True)).mean(axis=0)
    shares = np.maximum(pooled, drawn)[weighed]
    if min(np.ptp(np.log2(shares)), np.ptp(np.log2(counts[weighed]))) < 1 - 1e-9:
        return None
    weights = np.ones(len(classes))
    weights[weighed] = shares.mean() / shares
    return weights.round(3).tolist()


def _network(found: Fingerprint, budget: Effort, weights: str) -> tuple[bool, Geometry, str]:
    """Whether the encoder is the ResNet, the geometry for that network, and why."""
    fine, wide = (choose_geometry(found, budget.side * n // 3, budget.scan_pixels) for n in (3, 4))
    start = "from scratch" if weights == "none" else "with pretrained weights"
    if found.task == "classification":
        return True, wide, f"A ResNet-18 {start}."
    if weights == "file" or (weights == "hub" and not (fine.thin or fine.framed)):
        why = "which help to find a structure among its surroundings"
        return True, wide, f"A U-Net on a ResNet-18 {start}, {why}."
    why = "thin structures need" if fine.thin else "the outline of a framed structure needs"
    why = f", since {why} every pixel" if fine.thin or fine.framed else ""
    return False, fine, f"A full-resolution U-Net with instance norm, from scratch{why}."


def make_plan(found: Fingerprint, budget: Effort, weights: str = "hub") -> Plan:
    """``weights`` says where those of ``ENCODER`` can be had: "hub", "file" or "none"."""
    segments = found.task == "segmentation"
    if segments and not found.shapes():
        raise InputError("The source sites' masks hold no structure. Check them and the labels.")
    resnet, geometry, network_reason = _network(found, budget, weights)
    scaling, scaling_reason = _intensities(found)
    slicing, slicing_reason = _slicing(found)
    axes = mirror_axes(found)
    augmentations, augmentation_reason = _augmentations(found, axes)
    regions, class_weights = anatomy.nested_regions(found), _class_weights(found)
    one_piece = segments and anatomy.is_one_piece(found)
    side = min(geometry.settings["size"])
    stages = 4 + (side >= 128) if resnet else min(int(math.log2(side)) - 1, 5)
    batch, steps = (
        (budget.batch, budget.steps) if segments else (2 * budget.batch, budget.steps // 4)
    )

    reasons = {
        "geometry": geometry.reason + slicing_reason,
        "intensities": scaling_reason,
        "network": network_reason,
    }
    if segments:
        reasons["loss"] = "Cross-entropy and Dice, on " + (
            "a sigmoid for each region, since structures are nested." if regions else "a softmax."
        )
    else:
        weighted = ", weighted for unequal classes" if class_weights else ""
        reasons["loss"] = f"Cross-entropy{weighted}."
    reasons |= {"augmentation": augmentation_reason, "mirroring": _mirror_reason(found, axes)}
    if one_piece:
        reasons["cleaning"] = (
            "Each source structure is one piece, so small or doubtful stray pieces are removed "
            "where that clearly helps on source validation."
        )
    reasons["schedule"] = f"{steps:,} steps of {batch}, with AdamW in one cycle."
    return Plan(
        task=found.task,
        labels=found.labels,
        preprocessing=geometry.settings | _channels(found, geometry) | scaling | slicing,
        encoder=ENCODER if resnet else None,
        pretrained=resnet and weights == "hub",
        stages=stages,
        width=budget.width,
        regions=regions,
        shares=_shares(found) if segments else [],
        class_weights=class_weights,
        augmentations=augmentations,
        mirror_axes=axes,
        try_largest_component=one_piece,
        batch=batch,
        steps=steps,
        learning_rate=3e-3 if segments else 2e-3,
        encoder_pace=0.3 if segments and resnet else 1.0,
        reasons=reasons,
    )
