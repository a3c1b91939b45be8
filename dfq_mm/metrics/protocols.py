"""The rules that lead from a network's output to the scores of a case."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from dfq_mm.data.errors import check_choice
from dfq_mm.data.labels import IGNORE
from dfq_mm.metrics.cleaning import clean
from dfq_mm.metrics.surface import (
    DISTANCES,
    IN_PREDICTION,
    IN_TRUTH,
    SCORES,
    check_shapes,
    score_groups,
)

Structures = Mapping[str, Sequence[int]]
#: What a structure that is in neither mask gets: no score, or Dice 1 and distances 0.
ABSENT = SKIP, PERFECT = "skip", "perfect"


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
        absent: for a structure in neither mask, ``"skip"`` leaves it out of every mean, and
            ``"perfect"`` gives it Dice 1 and distances 0, which flatters the means.
    """

    name: str
    threshold: float = 0.5
    largest_component: bool = False
    fill_holes: bool | None = False
    drop_empty_slices: bool = False
    use_spacing: bool = True
    missed_distance: float | None = None
    absent: str = SKIP

    def __post_init__(self) -> None:
        check_choice("absent", self.absent, ABSENT)

    @property
    def threshold_logit(self) -> float:
        return special.logit(self.threshold)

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
        absent=PERFECT,
    ),
}


def get_protocol(
    name: str = "strict",
    *,
    largest_component: bool | None = None,
    fill_holes: bool | None = None,
    absent: str | None = None,
) -> Protocol:
    """The protocol of that name. An option that is None keeps the protocol's own rule."""
    check_choice("The protocol", name, PROTOCOLS)
    options: dict[str, Any] = dict(
        largest_component=largest_component, fill_holes=fill_holes, absent=absent
    )
    return replace(PROTOCOLS[name], **{step: on for step, on in options.items() if on is not None})


def classes_from_logits(
    logits: Iterable[np.ndarray], protocol: Protocol, *, regions: bool
) -> np.ndarray:
    """Turn logits [K, *shape], taken one output at a time, into uint8 class indices [*shape].

    Softmax outputs take the arg max. With ``regions``, output k paints class k + 1, in order,
    wherever its sigmoid exceeds the threshold, so an inner region is listed after its outer one.
    """
    classes = np.zeros((), np.uint8)
    to_beat = protocol.threshold_logit if regions else -np.inf
    for index, output in enumerate(logits, start=int(regions)):
        # Indices only rise, so this equals np.where, which is several times slower.
        classes = np.maximum(classes, (output > to_beat) * np.uint8(index))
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
    return clean(classes, structures.values(), largest=protocol.largest_component, fill=fill_holes)


def score_structures(
    prediction: np.ndarray,
    truth: np.ndarray,
    structures: Structures,
    protocol: Protocol,
    spacing: Sequence[float] | None = None,
) -> dict[str, dict[str, float]]:
    """Score each structure of one case from class indices. A volume's first axis is its slices.

    Pixels where the truth is IGNORE are background on both sides. A NaN is left out of means.
    Beside the scores, ``in_truth`` and ``in_prediction`` say which masks hold the structure,
    and the counts of ``dfq_mm.metrics.lesions`` how many of its lesions were found.
    """
    check_shapes(prediction, truth)
    if protocol.drop_empty_slices and truth.ndim == 3:
        is_scored = ((truth > 0) & (truth != IGNORE)).any(axis=(1, 2))
        is_scored[[0, -1]] = False
        prediction = prediction * is_scored[:, None, None]
    prediction = clean_classes(prediction, structures, protocol)

    scale = spacing if protocol.use_spacing else None
    scored = score_groups(prediction, truth, structures.values(), scale)
    for scores in scored:
        if protocol.missed_distance is not None and scores[IN_TRUTH] != scores[IN_PREDICTION]:
            scores.update(dict.fromkeys(DISTANCES, protocol.missed_distance))
        if protocol.absent == SKIP and not (scores[IN_TRUTH] or scores[IN_PREDICTION]):
            scores.update(dict.fromkeys(SCORES, float("nan")))
    return dict(zip(structures, scored, strict=True))
