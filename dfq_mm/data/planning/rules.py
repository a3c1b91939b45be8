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
from dfq_mm.data.planning import anatomy, findings
from dfq_mm.data.planning.encoders import RESNET18, Encoder
from dfq_mm.data.planning.fingerprint import Fingerprint
from dfq_mm.data.planning.geometry import Geometry, choose_geometry
from dfq_mm.data.planning.mirroring import mirror_axes
from dfq_mm.data.planning.rarity import Oversampling, plan_oversampling

BUDGETS = ("quick", "full")
# GPU memory: twice what a U-Net of width 32 keeps for its backward pass.
_BYTES_PER_PIXEL = 9000
# The share of 8-bit pictures from which intensities are divided by 255, and not normalised.
_PHOTOGRAPH_SHARE = 0.75


@dataclass(frozen=True)
class Budget:
    """How much a run may compute.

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


def named_budget(name: str, gpu_bytes: int = 0) -> Budget:
    """``quick`` is the same on every machine, and ``full`` grows with a GPU's memory."""
    check_choice("The budget", name, BUDGETS)
    if name == "quick":
        return Budget(side=48, batch=12, width=16, steps=1300, scan_pixels=4e6)
    if not gpu_bytes:
        return Budget(side=96, batch=12, width=16, steps=5000, scan_pixels=16e6)
    side = 192 if gpu_bytes > 6 << 30 else 144
    batch = int(np.clip(gpu_bytes / 2 / (_BYTES_PER_PIXEL * side**2), 4, 32))
    return Budget(side, batch, width=32, steps=20_000, scan_pixels=200e6)


@dataclass(frozen=True)
class Plan:
    """A training recipe, in no host's terms.

    Attributes:
        encoder: None for a U-Net's own.
        pretrained: whether its published weights are to be loaded.
        stages: those of the encoder that the head gets, counted from 0.
        frozen_stages: how many of its first stages are not trained.
        pyramid: the settings of ``Pyramid``, where the encoder lacks shallow maps.
        regions: the classes in each sigmoid output, where structures are nested.
        shares: of the pixels, for each foreground class with those within it.
        oversampling: of the rare structures, if there are any.
        class_weights: of a classifier's loss, where classes are unequal, or for each finding.
        try_largest_component: whether source validation is to decide on that cleaning.
        encoder_lr_multiplier: the encoder's learning rate, as a share of the others'.
        clip_norm: the largest norm of a step's gradient, if there is one.
        reasons: what was chosen and why, by topic.
    """

    task: str
    labels: LabelScheme
    preprocessing: Mapping[str, Any]
    encoder: Encoder | None
    pretrained: bool
    stages: list[int]
    frozen_stages: int
    pyramid: Mapping[str, Any] | None
    width: int
    regions: list[list[int]] | None
    shares: list[float]
    oversampling: Oversampling | None
    class_weights: list[float] | None
    augmentations: list[dict[str, Any]]
    mirror_axes: tuple[int, ...]
    try_largest_component: bool
    batch: int
    steps: int
    learning_rate: float
    encoder_lr_multiplier: float
    clip_norm: float | None
    reasons: Mapping[str, str]

    @property
    def head_inputs(self) -> list[int]:
        """The widths of the feature maps that a decoder gets."""
        if self.pyramid:
            return [*self.pyramid["stem_channels"], *[self.pyramid["channels"]] * len(self.stages)]
        return [self.encoder.widths[n] for n in self.stages] if self.encoder else [self.width]


def _why_no_unit(sources: Fingerprint, channel: int) -> str:
    if nearly_all(case.units[channel] != "hounsfield" for case in sources.cases):
        return "no fixed unit, as in MRI"
    sites = {case.site: None for case in sources.cases if case.units[channel] != "hounsfield"}
    return f"some scans are CT, but some of {examples([*sites])} are not in Hounsfield units"


def _intensities(sources: Fingerprint) -> tuple[dict[str, Any], str]:
    counts = {case.channels for case in sources.cases}
    kinds = {case.is_volume for case in sources.cases}
    if len(counts) > 1 or len(kinds) > 1:
        raise InputError(
            "The source cases differ in their channels, or mix pictures with volumes. "
            "`dfq-mm check` lists them."
        )
    scalings: list[dict[str, Any]] = []
    words = []
    for channel in range(counts.pop()):
        if window := anatomy.ct_window(sources.cases, channel):
            scalings.append({"normalization": "window", "window": window})
            words.append(f"CT, in one window from {window[0]} to {window[1]} HU")
        elif np.mean([case.is_photograph for case in sources.cases]) >= _PHOTOGRAPH_SHARE:
            scalings.append({"normalization": "auto"})
            words.append("8-bit pictures, from black to white")
        else:
            scalings.append({"normalization": "percentile"})
            words.append(
                f"{_why_no_unit(sources, channel)}, so between each scan's robust percentiles"
            )
    settings = scalings[0] | ({"others": scalings[1:]} if scalings[1:] else {})
    if scalings[1:] and sources.channel_names:
        settings["channel_names"] = list(sources.channel_names)
    return settings, f"Intensities: {'; then '.join(words)}."


def _channels(sources: Fingerprint, geometry: Geometry) -> dict[str, Any]:
    first = sources.cases[0]
    if not first.is_volume or sources.task == "classification":
        return {"channels": 3 if first.channels == 1 else first.channels}
    settings: dict[str, Any] = {"slices": 3, "channels": 3 * first.channels}
    if "spacing" in geometry.settings:
        apart = np.median([case.spacing[0] for case in sources.cases if case.spacing])
        settings["slice_distance"] = round(float(max(apart, geometry.settings["spacing"])), 2)
    return settings


def _augmentations(sources: Fingerprint, axes: tuple[int, ...]) -> tuple[list[dict[str, Any]], str]:
    first = sources.cases[0]
    colour = first.channels == 1 and not nearly_all(not case.colour for case in sources.cases)
    steps: list[dict[str, Any]] = [{"type": "Flip", "axes": list(axes)}] if axes else []
    words = "Training warps each input, and changes its intensity, sharpness and noise."
    if colour and anatomy.is_stained(sources.cases):
        steps.append({"type": "StainJitter", "prob": 0.8})
        words += " The pictures look like stained tissue, so it also jitters the stains."
    elif first.is_volume and not anatomy.ct_window(sources.cases, 0):
        steps.append({"type": "BiasField"})
        words += " It also adds a coil's bias field."
    steps.append({"type": "BigAug", "colour": colour})
    return steps, words


def _slicing(sources: Fingerprint) -> tuple[dict[str, Any], str]:
    settings: dict[str, Any] = {"keep_small_pieces": True} if sources.task == "segmentation" else {}
    if not sources.planes:
        return settings, ""
    first = sources.planes[0]
    reason = (
        f" Volumes are cut into {first} slices."
        if len(sources.planes) == 1
        else f" Each volume keeps its {' or '.join(sources.planes)} slices, and any other is cut "
        f"into {first} ones."
    )
    return settings | {"slice_planes": list(sources.planes)}, reason


def _mirror_reason(sources: Fingerprint, axes: tuple[int, ...]) -> str:
    if "sagittal" in sources.planes:
        return "Nothing is mirrored: a sagittal slice has no left and right."
    if not axes:
        return "Nothing is mirrored: the sources' anatomy or classes have sides."
    ways = " and ".join({-1: "left to right", -2: "top to bottom"}[axis] for axis in axes)
    return f"The sources look alike mirrored {ways}, so training flips and prediction averages."


def _shares(sources: Fingerprint) -> list[float]:
    """Each class's share of the pixels: at least 1%, since training patches seek out structures."""
    shapes = sources.shapes()
    totals = [
        sum(shape.share for _, shape in shapes.get(kind, ()))
        for kind in range(1, len(sources.labels.classes))
    ]
    return np.clip(np.divide(totals, len(sources.cases)), 0.01, 0.5).round(3).tolist()


def _class_weights(sources: Fingerprint) -> list[float] | None:
    """The inverse of each class's share. A class of one or two cases is left at 1.

    Training draws equally from each site, so a class that fills a small site is not rare to it.
    """
    if sources.labels.multi_label:
        return findings.positive_weights(sources.finding_counts)
    if not sources.class_counts:
        return None
    classes = sources.labels.classes
    by_site = np.array(
        [[site.get(c, 0) for c in classes] for site in sources.class_counts.values()]
    )
    counts = by_site.sum(axis=0)
    is_common = np.array([not are_stray(count, counts.max()) for count in counts])
    pooled = counts / counts.sum()
    in_batches = (by_site / by_site.sum(axis=1, keepdims=True)).mean(axis=0)
    shares = np.maximum(pooled, in_batches)[is_common]
    if min(np.ptp(np.log2(shares)), np.ptp(np.log2(counts[is_common]))) < 1 - 1e-9:
        return None
    weights = np.ones(len(classes))
    weights[is_common] = shares.mean() / shares
    return weights.round(3).tolist()


def _geometry_for(encoder: Encoder, sources: Fingerprint, budget: Budget) -> Geometry:
    if encoder.patch:
        side = round(min(budget.side * 3.5, 336) / encoder.patch) * encoder.patch
        return choose_geometry(sources, side, budget.scan_pixels, encoder.patch)
    side = budget.side * encoder.strides[0] * 2 // 3
    return choose_geometry(sources, encoder.fixed_size or side, budget.scan_pixels)


def _stages(encoder: Encoder | None, task: str, side: int) -> list[int]:
    if encoder is None:
        return list(range(min(int(math.log2(side)) - 1, 5)))
    if task == "classification":
        return [encoder.depth - 1]
    if encoder.is_vit:
        return Encoder.thirds(encoder.depth)
    coarsest = max(32 if side >= 128 else 16, encoder.strides[0])
    return [stage for stage, stride in enumerate(encoder.strides) if stride <= coarsest]


def _pyramid(encoder: Encoder, width: int) -> dict[str, Any] | None:
    """A stem gives the maps at strides 2 and 4, where the encoder has none so fine."""
    stem = [width * stride // 2 for stride in (2, 4) if stride < encoder.strides[0]]
    return {"stem_channels": stem, "channels": 6 * width} if stem else None


def _network(
    sources: Fingerprint, budget: Budget, weights: str, named: Encoder | None
) -> tuple[Encoder | None, Geometry, str]:
    """The encoder, the geometry for that network, and why."""
    for_unet = choose_geometry(sources, budget.side, budget.scan_pixels)
    for_encoder = _geometry_for(named or RESNET18, sources, budget)
    start = "from scratch" if weights == "none" else "with pretrained weights"
    if named:
        head = "A classifier" if sources.task == "classification" else "A U-Net"
        return named, for_encoder, f"{head} on {named.name} {start}, as you asked."
    if sources.task == "classification":
        return RESNET18, for_encoder, f"A ResNet-18 {start}."
    if weights == "file" or (weights == "hub" and not (for_unet.thin or for_unet.framed)):
        why = "which help to find a structure among its surroundings"
        return RESNET18, for_encoder, f"A U-Net on a ResNet-18 {start}, {why}."
    why = "thin structures need" if for_unet.thin else "the outline of a framed structure needs"
    why = f", since {why} every pixel" if for_unet.thin or for_unet.framed else ""
    return None, for_unet, f"A full-resolution U-Net with instance norm, from scratch{why}."


def make_plan(
    sources: Fingerprint, budget: Budget, weights: str = "hub", named: Encoder | None = None
) -> Plan:
    """``named`` is the user's choice of encoder.

    ``weights`` says where the encoder's can be had: "hub", "file" or "none".
    """
    is_segmentation = sources.task == "segmentation"
    if is_segmentation and not sources.shapes():
        raise InputError("The source sites' masks hold no structure. Check them and the labels.")
    encoder, geometry, network_reason = _network(sources, budget, weights, named)
    scaling, scaling_reason = _intensities(sources)
    slicing, slicing_reason = _slicing(sources)
    axes = mirror_axes(sources)
    augmentations, augmentation_reason = _augmentations(sources, axes)
    regions, class_weights = anatomy.nested_regions(sources), _class_weights(sources)
    one_piece = is_segmentation and anatomy.is_one_piece(sources)
    batch, steps = (
        (budget.batch, budget.steps) if is_segmentation else (2 * budget.batch, budget.steps // 4)
    )
    frozen, multiplier, clip_norm = 0, 0.3 if is_segmentation and encoder else 1.0, None
    if encoder and not encoder.batch_norm:
        batch, steps, clip_norm = 2 * batch // 3, steps // 4, 1.0
        if weights != "none":
            frozen, multiplier = encoder.depth // 2, 0.02
            parts = "blocks" if encoder.is_vit else "stages"
            network_reason += f" Its first {frozen} {parts} are frozen, and the rest learn slowly."

    reasons = {
        "geometry": geometry.reason + slicing_reason,
        "intensities": scaling_reason,
        "network": network_reason,
    }
    if is_segmentation:
        reasons["loss"] = "Cross-entropy and Dice, on " + (
            "a sigmoid for each region, since structures are nested." if regions else "a softmax."
        )
    elif sources.labels.multi_label:
        reasons["loss"] = findings.LOSS_REASON
    else:
        weighted = ", weighted for unequal classes" if class_weights else ""
        reasons["loss"] = f"Cross-entropy{weighted}."
    reasons |= {"augmentation": augmentation_reason, "mirroring": _mirror_reason(sources, axes)}
    if oversampling := plan_oversampling(sources):
        reasons["sampling"] = oversampling.reason
    if one_piece:
        reasons["cleaning"] = (
            "Each source structure is one piece, so small or doubtful stray pieces are removed "
            "where that clearly helps on source validation."
        )
    reasons["schedule"] = f"{steps:,} steps of {batch}, with AdamW in one cycle."
    return Plan(
        task=sources.task,
        labels=sources.labels,
        preprocessing=geometry.settings | _channels(sources, geometry) | scaling | slicing,
        encoder=encoder,
        pretrained=encoder is not None and weights == "hub",
        stages=_stages(encoder, sources.task, min(geometry.settings["size"])),
        frozen_stages=frozen,
        pyramid=_pyramid(encoder, budget.width) if encoder and is_segmentation else None,
        width=budget.width,
        regions=regions,
        shares=_shares(sources) if is_segmentation else [],
        oversampling=oversampling,
        class_weights=class_weights,
        augmentations=augmentations,
        mirror_axes=axes,
        try_largest_component=one_piece,
        batch=batch,
        steps=steps,
        learning_rate=3e-3 if is_segmentation else 2e-3,
        encoder_lr_multiplier=multiplier,
        clip_norm=clip_norm,
        reasons=reasons,
    )
