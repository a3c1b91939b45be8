"""From a fingerprint and a budget to a plan. No rule knows a data set."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dfq_mm.data.consensus import are_stray, nearly_all
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.names import examples
from dfq_mm.data.planning import anatomy, findings
from dfq_mm.data.planning.budget import Budget
from dfq_mm.data.planning.encoders import Encoder
from dfq_mm.data.planning.fingerprint import Fingerprint
from dfq_mm.data.planning.geometry import Geometry
from dfq_mm.data.planning.mirroring import mirror_axes
from dfq_mm.data.planning.network import Network, choose_network, default_encoder, network_reason
from dfq_mm.data.planning.organs import are_organs
from dfq_mm.data.planning.rarity import Oversampling, plan_oversampling
from dfq_mm.data.tiles import origins

# The share of 8-bit pictures from which intensities are divided by 255, and not normalised.
_PHOTOGRAPH_SHARE = 0.75
# The share of an organ's inputs that get another contrast. More costs accuracy in the same one.
_CONTRAST_SHARE = 0.4
# Augmenting a pixel of each channel beyond three takes as long as this many multiply-adds.
_CHANNEL_WORK = 20_000


@dataclass(frozen=True)
class Plan:
    """A training recipe, in no host's terms.

    Attributes:
        regions: the classes in each sigmoid output, where structures are nested.
        shares: of the pixels, for each foreground class with those within it.
        oversampling: of the rare structures, if there are any.
        class_weights: of a classifier's loss, where classes are unequal, or for each finding.
        try_largest_component: whether source validation is to decide on that cleaning.
        averaged_axes: those of the axes that training mirrors, over which prediction averages.
        scan_inputs: how many inputs a typical scan is cut into.
        reasons: what was chosen and why, by topic.
    """

    task: str
    labels: LabelScheme
    preprocessing: Mapping[str, Any]
    network: Network
    regions: list[list[int]] | None
    shares: list[float]
    oversampling: Oversampling | None
    class_weights: list[float] | None
    augmentations: list[dict[str, Any]]
    methods: list[str]
    mirror_axes: tuple[int, ...]
    averaged_axes: tuple[int, ...]
    try_largest_component: bool
    scan_inputs: int
    steps: int
    reasons: Mapping[str, str]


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


def _shows_organs(sources: Fingerprint) -> bool:
    voxels = [
        {
            kind: max(round(shape.share * case.slices * math.prod(case.shape)), 1)
            for kind, shape in case.shapes.items()
        }
        for case in sources.cases
    ]
    return are_organs(voxels, [case.site for case in sources.cases])


def _augmentations(
    sources: Fingerprint, axes: tuple[int, ...], pretrained: bool
) -> tuple[list[dict[str, Any]], str]:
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
    if pretrained and first.is_volume and _shows_organs(sources):
        steps.append({"type": "GIN", "prob": _CONTRAST_SHARE, "mix_channels": False})
        words += " Organs keep their shape in any sequence, so some inputs get a random contrast."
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


def _mirror_reason(sources: Fingerprint, axes: tuple[int, ...], averages: bool) -> str:
    if "sagittal" in sources.planes:
        return "Nothing is mirrored: a sagittal slice has no left and right."
    if not axes:
        return "Nothing is mirrored: the sources' anatomy or classes have sides."
    ways = " and ".join({-1: "left to right", -2: "top to bottom"}[axis] for axis in axes)
    prediction = " and prediction averages" if averages else ""
    return f"The sources look alike mirrored {ways}, so training flips{prediction}."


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


def _averaged_axes(
    axes: tuple[int, ...], scan_work: float, cases: int, budget: Budget
) -> tuple[int, ...]:
    """Each axis doubles the time of a prediction."""
    affordable = min(budget.scan_work, budget.scoring_work / cases)
    return axes[: max(int(math.log2(affordable / scan_work)), 0)]


def _schedule(
    sources: Fingerprint, budget: Budget, network: Network, geometry: Geometry, channels: int
) -> tuple[int, str]:
    pixels = math.prod(geometry.settings["size"])
    inputs = sources.case_count * geometry.slices * max(math.prod(geometry.grid) / pixels, 1)
    outputs = max(len(sources.labels.classes) - 1, 1)
    further = max(channels - 3, 0)
    step_work = pixels * (network.step_work + network.batch * further * _CHANNEL_WORK)
    steps, is_cut = budget.steps(inputs, outputs, network.batch, step_work)
    why = "as many as the budget allows" if is_cut else "which suit this amount of data"
    return steps, f"{steps:,} steps of {network.batch}, {why}, with AdamW in one cycle."


def make_plan(
    sources: Fingerprint,
    budget: Budget,
    weights: str = "hub",
    encoder: Encoder | None = None,
    has_weights: Callable[[Encoder], bool] = lambda encoder: True,
) -> Plan:
    """Plan around the user's ``encoder``, or else around the best default one that ``has_weights``.

    ``weights`` says where the encoder's can be had: "hub", "file" or "none". A file is for the
    ResNet-18, unless another encoder is named.
    """
    is_segmentation = sources.task == "segmentation"
    if is_segmentation and not sources.shapes():
        raise InputError("The source sites' masks hold no structure. Check them and the labels.")
    if not (named := encoder is not None):
        encoder, weights = default_encoder(sources, weights, has_weights)
    network, geometry = choose_network(sources, budget, encoder, weights)
    scaling, scaling_reason = _intensities(sources)
    slicing, slicing_reason = _slicing(sources)
    axes = mirror_axes(sources)
    # Random contrasts and episodes slow a network that has everything to learn.
    pretrained = weights != "none"
    augmentations, augmentation_reason = _augmentations(sources, axes, pretrained)
    regions, class_weights = anatomy.nested_regions(sources), _class_weights(sources)
    one_piece = is_segmentation and anatomy.is_one_piece(sources)
    size = geometry.settings["size"]
    scan_inputs = geometry.slices * len(origins(geometry.grid, size))
    scan_work = scan_inputs * math.prod(size) * network.forward_work
    averaged = _averaged_axes(axes, scan_work, sources.case_count, budget)

    reasons = {
        "geometry": geometry.reason + slicing_reason,
        "intensities": scaling_reason,
        "network": network_reason(network, sources, weights, named),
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
    reasons["augmentation"] = augmentation_reason
    reasons["mirroring"] = _mirror_reason(sources, axes, bool(averaged))
    if oversampling := plan_oversampling(sources):
        reasons["sampling"] = oversampling.reason
    methods = ["ETTA"] if is_segmentation and pretrained else []
    if methods:
        reasons["method"] = "ETTA-SE trains in episodes, whose meta-test is a synthesised site."
    if one_piece:
        reasons["cleaning"] = (
            "Each source structure is one piece, so small or doubtful stray pieces are removed "
            "where that clearly helps on source validation."
        )
    inputs = _channels(sources, geometry)
    steps, reasons["schedule"] = _schedule(sources, budget, network, geometry, inputs["channels"])
    return Plan(
        task=sources.task,
        labels=sources.labels,
        preprocessing=geometry.settings | inputs | scaling | slicing,
        network=network,
        regions=regions,
        shares=_shares(sources) if is_segmentation else [],
        oversampling=oversampling,
        class_weights=class_weights,
        augmentations=augmentations,
        methods=methods,
        mirror_axes=axes,
        try_largest_component=one_piece,
        averaged_axes=averaged,
        scan_inputs=scan_inputs,
        steps=steps,
        reasons=reasons,
    )
