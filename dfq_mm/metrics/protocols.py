"""The rules that lead from a network's output to the scores of a case."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import ndimage, special

from dfq_mm.data.errors import check_choice
from dfq_mm.data.labels import IGNORE
from dfq_mm.metrics.surface import DISTANCES, check_shapes, score_case

Structures = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Protocol:
    """How predictions are thresholded, cleaned and measured.

    Attributes:
        threshold: the probability above which a sigmoid output is on.
        largest_component: keep only each structure's largest connected part.
        fill_holes: fill each structure's holes. None does so in pictures and not in volumes.
        drop_empty_slices: in a volume, erase the prediction on the first and last slice and on
            every slice whose truth is empty. This reads the truth, and flatters the scores.
        use_spacing: measure in millimetres where the spacing is known, and not in pixels.
        missed_distance: the distances when just one side is empty. None leaves them out.
    """

    name: str
    threshold: float = 0.5
    largest_component: bool = False
    fill_holes: bool | None = False
    drop_empty_slices: bool = False
    use_spacing: bool = True
    missed_distance: float | None = None

    def distance_unit(self, spacing: Sequence[float] | None) -> str:
        """The unit, "mm" or "px", of the distances of a case with this spacing."""
        return "mm" if self.use_spacing and spacing is not None else "px"


PROTOCOLS = {
    "strict": Protocol("strict"),
    "paper": Protocol(
        "paper",
        threshold=0.75,
        largest_component=True,
        fill_holes=None,
        drop_empty_slices=True,
        use_spacing=False,
        missed_distance=100.0,
    ),
}


def get_protocol(
    name: str = "strict", *, largest_component: bool | None = None, fill_holes: bool | None = None
) -> Protocol:
    """The protocol of that name. An option that is None keeps the protocol's own rule."""
    check_choice("The protocol", name, PROTOCOLS)
    given: dict[str, Any] = {"largest_component": largest_component, "fill_holes": fill_holes}
    return replace(PROTOCOLS[name], **{step: on for step, on in given.items() if on is not None})


def classes_from_logits(
    logits: Iterable[np.ndarray], protocol: Protocol, *, regions: bool
) -> np.ndarray:
    """Turn logits [K, *shape], taken one output at a time, into uint8 class indices [*shape].

    Softmax outputs take the arg max. With ``regions``, output k paints class k + 1, in order,
    wherever its sigmoid exceeds the threshold, so an inner region is listed after its outer one.
    """
    classes = np.zeros((), np.uint8)
    to_beat = special.logit(protocol.threshold) if regions else -np.inf
    for index, output in enumerate(logits, start=int(regions)):
        classes = np.where(output > to_beat, np.uint8(index), classes)
        to_beat = to_beat if regions else np.maximum(to_beat, output)
    return classes


def clean_classes(classes: np.ndarray, structures: Structures, protocol: Protocol) -> np.ndarray:
    """Keep each structure's largest component and fill its holes, as far as the protocol asks.

    Nesting is kept: a stray piece of cup inside the disc becomes rim, not background, and a hole
    that holds an unrelated structure stays as it is.
    """
    fill_holes = classes.ndim == 2 if protocol.fill_holes is None else protocol.fill_holes
    if not (protocol.largest_component or fill_holes):
        return classes
    cleaned = classes.copy()
    groups = sorted(map(frozenset, structures.values()), key=len, reverse=True)
    for group in groups:
        outer = [other for other in groups if other > group]
        mask = _members(cleaned, group)
        if protocol.largest_component:
            largest = _largest_component(mask)
            cleaned[mask & ~largest] = _own_class(outer[-1] - group, groups) if outer else 0
            mask = largest
        if fill_holes:
            surroundings = frozenset({0}).union(*outer) - group
            holes = ndimage.binary_fill_holes(mask) & _members(cleaned, surroundings)
            cleaned[holes] = _own_class(group, groups)
    return cleaned


def score_structures(
    prediction: np.ndarray,
    truth: np.ndarray,
    structures: Structures,
    protocol: Protocol,
    spacing: Sequence[float] | None = None,
) -> dict[str, dict[str, float]]:
    """Score each structure of one case from class indices. A volume's first axis is its slices.

    Pixels where the truth is IGNORE are background on both sides. A NaN distance is left out of
    means, and counted.
    """
    check_shapes(prediction, truth)
    known = truth != IGNORE
    if protocol.drop_empty_slices and truth.ndim == 3:
        kept = ((truth > 0) & known).any(axis=(1, 2))
        kept[[0, -1]] = False
        prediction = prediction * kept[:, None, None]
    prediction = clean_classes(prediction, structures, protocol)

    scored = {}
    for name, members in structures.items():
        scores = score_case(
            _members(prediction, members) & known,
            _members(truth, members),
            spacing if protocol.use_spacing else None,
        )
        if protocol.missed_distance is not None and np.isnan(scores["asd"]):
            scores.update(dict.fromkeys(DISTANCES, protocol.missed_distance))
        scored[name] = scores
    return scored


def _members(classes: np.ndarray, members: Sequence[int] | frozenset[int]) -> np.ndarray:
    mask = np.zeros(classes.shape, dtype=bool)
    for member in members:
        mask |= classes == member
    return mask


def _own_class(group: frozenset[int], groups: Sequence[frozenset[int]]) -> int:
    """A class of the group that, if possible, belongs to no structure nested in it."""
    nested = frozenset().union(*(other for other in groups if other < group))
    return min(group - nested or group)


def _largest_component(mask: np.ndarray) -> np.ndarray:
    # Pixels that share an edge or a corner within a plane are connected.
    parts, count = ndimage.label(mask, ndimage.generate_binary_structure(mask.ndim, 2))
    return mask if count < 2 else parts == np.bincount(parts[mask]).argmax()
