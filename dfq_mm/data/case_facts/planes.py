"""The planes in which a run's source volumes were acquired."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from dfq_mm.data.case_facts.facts import read_facts
from dfq_mm.data.cases import Case
from dfq_mm.data.slicing import PLANES, acquired_axis
from dfq_mm.data.storage.formats import is_picture

# A network learns a plane from this many cases that also make up this share of its training.
_LEAST_CASES, _LEAST_SHARE = 3, 0.1
# In a tiny data set, this share of the cases is enough.
_AMPLE_SHARE = 0.25


def source_planes(root: Path, cases: Sequence[Case], *, masks: bool = True) -> tuple[str, ...]:
    """``Preprocessing.slice_planes`` for these source cases, the commonest first.

    Sites weigh the same, as in training. Nearly isotropic volumes follow the others, and are cut
    axially if they are the commonest. Pictures and lone slices have no plane. ``masks`` is as in
    ``check``, whose facts are then reused.
    """
    candidates = [case for case in cases if not is_picture(case.image)]
    acquired = {
        case: acquired_axis(facts.shape, facts.spacing)
        for case, facts in read_facts(root, candidates, masks=masks).items()
        if len(facts.shape) == 3 and facts.shape[0] > 1
    }
    if not acquired:
        return ()
    counts, site_sizes = Counter(acquired.values()), Counter(case.site for case in acquired)
    shares: dict[int | None, float] = defaultdict(float)
    for case, axis in acquired.items():
        shares[axis] += 1 / site_sizes[case.site] / len(site_sizes)
    common = [
        axis
        for axis in sorted((0, 1, 2, None), key=lambda axis: -round(shares[axis], 6))
        if (counts[axis] >= _LEAST_CASES and shares[axis] >= _LEAST_SHARE)
        or counts[axis] >= _AMPLE_SHARE * len(acquired)
    ]
    axes = [common[0] or 0, *(axis for axis in common[1:] if axis is not None)]
    return tuple(dict.fromkeys(PLANES[axis] for axis in axes))
