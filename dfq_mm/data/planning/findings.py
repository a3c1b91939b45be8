"""The loss of a classifier with several labels a case."""

import math
from collections.abc import Mapping

_MOST_WEIGHT = 10.0
LOSS_REASON = (
    "A case may have several findings, so each has a sigmoid and a binary cross-entropy. Rare ones "
    "weigh more, unknown ones take no part, and source validation sets each one's threshold."
)


def positive_weights(counts: Mapping[str, tuple[int, int]]) -> list[float]:
    """The weight of each finding's positive cases, from its numbers of positives and negatives.

    It is the root of the odds against the finding: the odds themselves would let a handful of
    cases dominate the loss.
    """
    odds = (absent / max(present, 1) for present, absent in counts.values())
    return [round(min(math.sqrt(max(ratio, 1)), _MOST_WEIGHT), 2) for ratio in odds]
