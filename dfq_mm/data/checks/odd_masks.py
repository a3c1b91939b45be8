"""Masks whose classes lie otherwise than in the other cases. A plan follows the others."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

import numpy as np
from more_itertools import map_reduce

from dfq_mm.data.case_facts.facts import Facts
from dfq_mm.data.case_facts.positions import Position, stack_positions
from dfq_mm.data.cases import Case
from dfq_mm.data.checks.images import by_site
from dfq_mm.data.consensus import are_few
from dfq_mm.data.labels import IGNORE
from dfq_mm.data.names import examples
from dfq_mm.data.planning.sides import find_sides

# The ratio of their spreads from which one of two concentric classes is the outer one.
_WIDER = 1.3


def class_positions(facts: Facts, class_of: Mapping[int, int]) -> dict[int, Position]:
    """Where each foreground class lies. The widest of its values stands for a class."""
    places = map_reduce(
        facts.positions.items(),
        lambda item: class_of.get(int(item[0]), 0),
        lambda item: Position(*map(tuple, item[1])),
        lambda of_values: max(of_values, key=lambda place: sum(place.spread)),
    )
    return {kind: place for kind, place in places.items() if kind not in (0, IGNORE)}


def _inside_out(
    cases: Sequence[Mapping[int, Position]],
) -> Iterator[tuple[tuple[int, int], list[int]]]:
    """Two concentric classes, with the few cases in which the inner one is the outer."""
    kinds, *stacked = stack_positions(cases)
    centres, spreads = (values[..., -2:].swapaxes(0, 1) for values in stacked)
    for outer, inner in permutations(range(len(kinds)), 2):
        reach = np.minimum(spreads[outer], spreads[inner])
        concentric = (np.abs(centres[outer] - centres[inner]) < reach).all(axis=1)
        usual = concentric & (spreads[outer] > _WIDER * spreads[inner]).all(axis=1)
        odd = concentric & (spreads[inner] > _WIDER * spreads[outer]).all(axis=1)
        both = int(np.isfinite(reach[:, 0]).sum())
        if odd.any() and are_few(both - int(usual.sum()), both):
            yield (kinds[outer], kinds[inner]), np.flatnonzero(odd).tolist()


def odd_masks(positions: Mapping[Case, Mapping[int, Position]], names: Sequence[str]) -> list[str]:
    """Warnings of swapped classes, given each case's ``class_positions`` and the classes' names."""
    by_axes = map_reduce(
        (case for case, places in positions.items() if places),
        lambda case: len(next(iter(positions[case].values())).centre),
    )
    warnings = []
    for cases in by_axes.values():
        places = [positions[case] for case in cases]
        sides = [
            (side.classes, side.odd)
            for side in find_sides(places, [case.site for case in cases])
            # Along the other axes, one class alone moves with the field of view.
            if side.odd and (side.axis == -1 or len(side.classes) == 2)
        ]
        for slips, how in ((sides, "on the other side"), ([*_inside_out(places)], "inside out")):
            odd = [cases[index] for index in sorted({i for _, indices in slips for i in indices})]
            kinds = [names[kind] for kind in sorted({k for group, _ in slips for k in group})]
            if odd:
                warnings.append(
                    f"These masks have {examples(kinds, 4)} {how}, compared with the other cases: "
                    f"{by_site(odd, positions, 10)}. Check whether labels are swapped, or the scan "
                    "is flipped."
                )
    return warnings
