"""What the source sites' scans and masks are like. No other site is opened."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from more_itertools import map_reduce

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.planning.shapes import Shape, measure_shapes
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import AIR, Scan, read_case
from dfq_mm.data.splits import Split, spread_over_sites
from dfq_mm.data.survey.label_guess import guess_labels

_CASES = 144
_THUMBNAIL = 12


@dataclass(frozen=True, eq=False)
class Measured:
    """One case.

    Attributes:
        shape: of a plane.
        spacing: ``Scan``'s.
        colour: the mean red, green and blue, from 0 to 1, of a colour picture.
        hounsfield: for each channel that reaches down to air, the 0.5 and 99.5 percentiles of its
            structures, or of its body where there is no mask.
        thumbnail: the mean slice, tiny and standardised.
    """

    case: Case
    is_volume: bool
    shape: tuple[int, ...]
    slices: int
    spacing: tuple[float, ...] | None
    is_photograph: bool
    colour: tuple[float, ...] | None
    channels: int
    hounsfield: Mapping[int, tuple[float, float]]
    thumbnail: np.ndarray
    shapes: Mapping[int, Shape]


@dataclass(frozen=True)
class Fingerprint:
    """``class_counts`` is the training cases of each class, in a classification set."""

    task: str
    labels: LabelScheme
    sites: tuple[str, ...]
    channel_names: tuple[str, ...]
    class_counts: Mapping[str, int]
    cases: tuple[Measured, ...]

    def shapes(self) -> dict[int, list[tuple[Measured, Shape]]]:
        """Each class, with the cases that have it."""
        found = ((kind, (case, own)) for case in self.cases for kind, own in case.shapes.items())
        return dict(map_reduce(found, lambda pair: pair[0], lambda pair: pair[1]))


def _hounsfield(array: np.ndarray, structures: np.ndarray | None) -> tuple[float, float]:
    has_structures = structures is not None and structures.any()
    low, high = np.percentile(array[structures if has_structures else array > AIR], (0.5, 99.5))
    return float(low), float(high)


def _measure(case: Case, scan: Scan, labels: LabelScheme | None) -> Measured:
    classes = None if labels is None else labels.read(case, scan)
    structures = None if classes is None else (classes > 0) & (classes != IGNORE)
    small = Preprocessing((_THUMBNAIL, _THUMBNAIL)).planes(replace(scan, others=()))
    colours = small.mean(axis=0) / np.iinfo(small.dtype).max
    thumbnail = colours.mean(axis=0)
    is_colour = len(colours) == 3 and not np.allclose(colours[0], colours[1:], atol=0.01)
    steps = (scan.spacing or (1.0, 1.0))[-2:]
    return Measured(
        case,
        scan.is_volume,
        scan.shape[-2:],
        len(small),
        scan.spacing,
        is_photograph=not scan.is_volume and scan.array.dtype == np.uint8,
        colour=tuple(colours.mean(axis=(1, 2)).tolist()) if is_colour else None,
        channels=1 + len(scan.others),
        hounsfield={
            channel: _hounsfield(array, structures)
            for channel, array in enumerate((scan.array, *scan.others))
            if array.min() < AIR < array.max()
        },
        thumbnail=(thumbnail - thumbnail.mean()) / (thumbnail.std() + 1e-6),
        shapes={}
        if classes is None
        else measure_shapes(classes.reshape(-1, *scan.shape[-2:]), steps),
    )


def source_table(table: CaseTable, split: Split) -> CaseTable:
    """The cases that a plan may see."""
    return replace(table, cases=(*split.train, *split.val))


def fingerprint(sources: CaseTable, labels: LabelScheme | None = None) -> Fingerprint:
    """Measure a ``source_table``. Without ``labels``, they are guessed as ``check`` does."""
    labels = labels or guess_labels(sources)
    masks = labels if sources.task == "segmentation" else None
    chosen = spread_over_sites(sources.cases, _CASES)
    return Fingerprint(
        sources.task,
        labels,
        sources.sites,
        sources.channel_names,
        Counter(case.label for case in sources.cases if case.label and not masks),
        tuple(_measure(case, read_case(case), masks) for case in chosen),
    )
