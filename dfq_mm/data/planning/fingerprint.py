"""What the source sites' scans and masks are like. No other site is opened."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from more_itertools import map_reduce

from dfq_mm.data.case_facts.class_holders import cases_by_class
from dfq_mm.data.case_facts.label_guess import guess_labels
from dfq_mm.data.case_facts.planes import source_planes
from dfq_mm.data.cases import Case, CaseTable, finding_counts
from dfq_mm.data.consensus import are_stray
from dfq_mm.data.hounsfield import AIR, Units, units_of
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.planning.shapes import Shape, measure_shapes
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import Scan, read_case
from dfq_mm.data.slicing import slicing_of
from dfq_mm.data.splits import Split, spread_over_sites

_MOST_CASES = 144
# Beyond those, each class is measured in this many cases, if so many have it.
_LEAST_CASES_A_CLASS = 8
THUMBNAIL = 12


@dataclass(frozen=True, eq=False)
class MeasuredCase:
    """One case. A volume is measured as it is cut for the network.

    Attributes:
        plane: in which it is cut.
        shape: of a slice.
        spacing: ``Scan``'s.
        colour: the mean red, green and blue, from 0 to 1, of a colour picture.
        units: of each channel.
        hounsfield: for each channel that may be CT, the 0.5 and 99.5 percentiles of its
            structures, or of its body where there is no mask.
        thumbnail: the mean slice, tiny and standardised.
    """

    case: Case
    is_volume: bool
    plane: str
    shape: tuple[int, ...]
    slices: int
    spacing: tuple[float, ...] | None
    is_photograph: bool
    colour: tuple[float, ...] | None
    units: tuple[Units, ...]
    hounsfield: Mapping[int, tuple[float, float]]
    thumbnail: np.ndarray
    shapes: Mapping[int, Shape]

    @property
    def channels(self) -> int:
        return len(self.units)

    @property
    def site(self) -> str:
        return self.case.site

    @property
    def label(self) -> str | None:
        return self.case.label


@dataclass(frozen=True)
class Fingerprint:
    """``class_counts`` is each site's cases of each class, in a classification set."""

    task: str
    labels: LabelScheme
    sites: tuple[str, ...]
    channel_names: tuple[str, ...]
    planes: tuple[str, ...]
    class_counts: Mapping[str, Mapping[str, int]]
    cases: tuple[MeasuredCase, ...]
    #: Of all the source cases, measured or not.
    case_count: int
    #: All the source cases that have a class or findings, measured or not.
    labelled: tuple[Case, ...] = ()

    @property
    def finding_counts(self) -> dict[str, tuple[int, int]]:
        """With several labels a case: each finding's positive and negative source cases."""
        return finding_counts(self.labelled, self.labels.classes)

    def shapes(self) -> dict[int, list[tuple[MeasuredCase, Shape]]]:
        """Each class, with the cases that have it."""
        holders = defaultdict(list)
        for case in self.cases:
            for kind, shape in case.shapes.items():
                holders[kind].append((case, shape))
        return dict(holders)

    def established_shapes(self) -> dict[int, list[tuple[MeasuredCase, Shape]]]:
        """``shapes`` without the classes of one or two cases, which may be stray values."""
        shapes = self.shapes()
        most = max(map(len, shapes.values()), default=0)
        return {kind: cases for kind, cases in shapes.items() if not are_stray(len(cases), most)}


def _hounsfield(array: np.ndarray, structures: np.ndarray | None) -> tuple[float, float]:
    has_structures = structures is not None and structures.any()
    low, high = np.percentile(array[structures if has_structures else array > AIR], (0.5, 99.5))
    return float(low), float(high)


def _measure(
    case: Case, scan: Scan, labels: LabelScheme | None, planes: Sequence[str]
) -> MeasuredCase:
    slicing = slicing_of(scan, planes)
    classes = None if labels is None else slicing.apply(labels.read(case, scan))
    scan = slicing.scan(scan)
    structures = None if classes is None else (classes > 0) & (classes != IGNORE)
    small = Preprocessing((THUMBNAIL, THUMBNAIL)).planes(replace(scan, others=()))
    colours = small.mean(axis=0) / np.iinfo(small.dtype).max
    thumbnail = colours.mean(axis=0)
    is_colour = len(colours) == 3 and not np.allclose(colours[0], colours[1:], atol=0.01)
    units = tuple(map(units_of, (scan.array, *scan.others)))
    steps = (scan.spacing or (1.0, 1.0))[-2:]
    return MeasuredCase(
        case,
        scan.is_volume,
        slicing.plane,
        scan.shape[-2:],
        len(small),
        scan.spacing,
        is_photograph=not scan.is_volume and scan.array.dtype == np.uint8,
        colour=tuple(colours.mean(axis=(1, 2)).tolist()) if is_colour else None,
        units=units,
        hounsfield={
            channel: _hounsfield(array, structures)
            for channel, array in enumerate((scan.array, *scan.others))
            if units[channel] != "other"
        },
        thumbnail=(thumbnail - thumbnail.mean()) / (thumbnail.std() + 1e-6),
        shapes={}
        if classes is None
        else measure_shapes(classes.reshape(-1, *scan.shape[-2:]), steps),
    )


def _sample(sources: CaseTable, labels: LabelScheme | None) -> list[Case]:
    """The cases to measure: a sample of each site, and those of a class that it would miss."""
    chosen = spread_over_sites(sources.cases, _MOST_CASES)
    if labels is None or len(chosen) == len(sources.cases):
        return chosen
    for cases in cases_by_class(sources, labels).values():
        measured = set(chosen)
        others = [case for case in cases if case not in measured]
        lacking = _LEAST_CASES_A_CLASS - (len(cases) - len(others))
        if others and lacking > 0:
            chosen += spread_over_sites(others, lacking)
    return chosen


def source_table(table: CaseTable, split: Split) -> CaseTable:
    """The cases that a plan may see."""
    return replace(table, cases=(*split.train, *split.val))


def fingerprint(sources: CaseTable, labels: LabelScheme | None = None) -> Fingerprint:
    """Measure a ``source_table``. Without ``labels``, they are guessed as ``check`` does."""
    labels = labels.suiting(sources) if labels else guess_labels(sources)
    masks = labels if sources.task == "segmentation" else None
    labelled = [case for case in sources.cases if case.label and not masks]
    planes = source_planes(sources.root, sources.cases, masks=masks is not None)
    chosen = _sample(sources, masks)
    return Fingerprint(
        sources.task,
        labels,
        sources.sites,
        sources.channel_names,
        planes,
        dict(map_reduce(labelled, lambda case: case.site, lambda case: case.label or "", Counter)),
        tuple(_measure(case, read_case(case), masks, planes) for case in chosen),
        case_count=len(sources.cases),
        labelled=tuple(labelled),
    )
