"""What a model's training data was like, as a few numbers, and the same measures of a new scan.

A reference holds ranges and means over cases: no image, and no name of a case or a patient.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from more_itertools import map_reduce
from pydantic import TypeAdapter, ValidationError
from scipy import ndimage

from dfq_mm.data.errors import InputError
from dfq_mm.data.hounsfield import is_hounsfield
from dfq_mm.data.scans import Scan
from dfq_mm.data.storage.records import check_version
from dfq_mm.inference.calibration import Calibration
from dfq_mm.metrics.findings import DEFAULT_THRESHOLD

FORMAT_VERSION = 2
# A part of a structure counts as a piece from this share of it.
_PIECE = 0.05
# The measures whose mean over a site is compared.
_OF_APPEARANCE = ("brightness", "contrast", "balance:")


@dataclass(frozen=True)
class Reference:
    """Whatever is unknown is empty.

    Attributes:
        kinds: of scan, as ``kind_of`` names them.
        ranges: the least and the greatest of each measure over the source cases.
        feature_mean, feature_deviation: of each feature, over the source cases.
        feature_distance: the furthest that a source case lies from the others.
        site_ranges: of each measure of appearance, the least and the greatest mean of a source
            site, and the deviation of cases within a site.
        site_distance: the furthest that a source site's mean features lie from the whole mean.
        calibration: of confidence.
        temperature: by which a classifier's logits are divided.
        thresholds: by finding, the probability from which it is called present.
    """

    kinds: Sequence[str] = ()
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    feature_mean: Sequence[float] = ()
    feature_deviation: Sequence[float] = ()
    feature_distance: float = 0.0
    temperature: float = 1.0
    thresholds: Mapping[str, float] = field(default_factory=dict)
    site_ranges: Mapping[str, tuple[float, float, float]] = field(default_factory=dict)
    site_distance: float = 0.0
    calibration: Calibration | None = None

    @classmethod
    def from_dict(cls, record: Mapping[str, Any], source: object) -> "Reference":
        check_version(record, source, FORMAT_VERSION)
        try:
            return TypeAdapter(cls).validate_python(record)
        except ValidationError as error:
            place = ".".join(map(str, (first := error.errors()[0])["loc"]))
            raise InputError(
                f"{source} has a damaged record of its training data. In {place}: {first['msg']}."
            ) from None

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def thresholds_of(self, findings: Sequence[str]) -> dict[str, float]:
        """In the order of ``findings``."""
        return {name: self.thresholds.get(name, DEFAULT_THRESHOLD) for name in findings}

    def widened_by(self, new: "Reference") -> "Reference":
        """With the kinds and ranges of further cases.

        A sort of measure that this one lacks stays unknown: a few cases are too narrow a range.
        """
        known = self.ranges.keys() | (new.ranges if "brightness" in self.ranges else ())
        ends = [
            {name: span[end] for name, span in reference.ranges.items() if name in known}
            for reference in (self, new)
            for end in (0, 1)
        ]
        kinds = sorted({*self.kinds, *new.kinds}) if self.kinds else []
        site_ranges = {
            name: (min(low, other[0]), max(high, other[1]), deviation)
            for name, (low, high, deviation) in self.site_ranges.items()
            for other in [new.site_ranges.get(name, (low, high))]
        }
        return replace(self, kinds=kinds, ranges=ranges_of(ends), site_ranges=site_ranges)

    def always_has(self, structure: str) -> bool:
        return self.ranges.get(f"pieces:{structure}", [0])[0] > 0

    @property
    def may_be_empty(self) -> bool:
        """Whether each structure is known to be absent from some training case."""
        least = [ends[0] for name, ends in self.ranges.items() if name.startswith("pieces:")]
        return bool(least) and not any(least)

    def standardised(self, features: np.ndarray) -> np.ndarray:
        return (features - self.feature_mean) / self.feature_deviation

    def distance(self, features: np.ndarray) -> float:
        """The root mean square of the features' z-scores."""
        return float(np.sqrt(np.mean(self.standardised(features) ** 2)))

    def distance_of_site(self, features: np.ndarray, chance: float = 1.0) -> float:
        """The ``distance`` of the mean of ``[cases, D]``, without what ``chance`` times its
        variance would add."""
        variance = self.standardised(features).var(axis=0, ddof=1).mean() / len(features)
        return math.sqrt(max(self.distance(features.mean(axis=0)) ** 2 - chance * variance, 0))


def ranges_of(cases: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    items = (item for case in cases for item in case.items())
    values = map_reduce(items, lambda item: item[0], lambda item: item[1])
    return {name: [float(min(of_cases)), float(max(of_cases))] for name, of_cases in values.items()}


def site_ranges_of(
    sites: Sequence[Sequence[Mapping[str, float]]],
) -> dict[str, tuple[float, float, float]]:
    """``Reference.site_ranges``, from the measures of each site's cases."""
    ranges = {}
    for name in ranges_of([case for cases in sites for case in cases]):
        if name.startswith(_OF_APPEARANCE):
            values = filter(None, ([case[name] for case in s if name in case] for s in sites))
            means, variances = np.transpose([(np.mean(own), np.var(own)) for own in values])
            ranges[name] = float(means.min()), float(means.max()), math.sqrt(variances.mean())
    return ranges


def feature_summary(features: np.ndarray) -> dict[str, Any]:
    """``Reference``'s fields from ``[cases, D]``. A mean of under four could give a case away."""
    if len(features) < 4:
        return {}

    def spread(rows: np.ndarray) -> np.ndarray:
        # A feature that the sources hardly move must not decide alone.
        deviation = rows.std(axis=0)
        return deviation + 0.5 * deviation.mean() + 1e-6

    distances = []
    for index, case in enumerate(features):
        others = np.delete(features, index, axis=0)
        distances.append(np.sqrt(np.mean(((case - others.mean(axis=0)) / spread(others)) ** 2)))
    return {
        "feature_mean": features.mean(axis=0).tolist(),
        "feature_deviation": spread(features).tolist(),
        "feature_distance": float(max(distances)),
    }


def kind_of(scan: Scan) -> str:
    if scan.is_volume:
        return "a CT volume" if is_hounsfield(scan.array) else "a non-CT volume"
    colour = scan.array.ndim == 3 and np.ptp(scan.array[::8, ::8], axis=2).any()
    return "a colour picture" if colour else "a grey picture"


def geometry(shape: Sequence[int], spacing: Sequence[float] | None) -> dict[str, float]:
    """The measures of a grid."""
    sides = np.multiply(shape[-2:], (spacing or (1, 1))[-2:])
    measures = {"aspect ratio": float(sides.max() / sides.min())}
    if not spacing:
        return measures | {"longer side": float(sides.max())}
    measures |= {"pixel spacing": max(spacing[-2:]), "field of view": float(sides.max())}
    if len(shape) == 3:
        measures |= {"slice spacing": spacing[0], "length": shape[0] * spacing[0]}
    return measures


def appearance(planes: np.ndarray, scaled: Callable[[np.ndarray], np.ndarray]) -> dict[str, float]:
    """The measures of ``[N, C, H, W]``, of which ``scaled`` brings a sample to 0..1."""
    step = max(planes.shape[2] // 32, 1)
    sample = scaled(planes[:: max(len(planes) // 16, 1), :, ::step, ::step])
    means = sample.mean(axis=(0, 2, 3))
    measures = {"brightness": means.mean(), "contrast": sample.std(axis=(0, 2, 3)).mean()}
    if len(means) > 1:
        measures |= {f"balance:channel {n}": mean - means.mean() for n, mean in enumerate(means, 1)}
    return {name: float(value) for name, value in measures.items()}


def structure_measures(
    mask: np.ndarray, structures: Mapping[str, Sequence[int]], spacing: Sequence[float] | None
) -> dict[str, float]:
    """Each structure's ``volume`` in millilitres or else its ``share``, and its ``pieces``."""
    boxes = ndimage.find_objects(mask, 255)
    in_ml = mask.ndim == 3 and spacing is not None
    unit = float(np.prod(spacing or ())) / 1000 if in_ml else 1 / mask.size
    measures: dict[str, float] = {}
    for name, members in structures.items():
        spans = zip(*filter(None, (boxes[member - 1] for member in members)), strict=True)
        box = tuple(slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in spans)
        sizes: np.ndarray = np.zeros(0, int)
        if box:
            inside = np.isin(mask[box], members)
            sizes = np.bincount(ndimage.label(inside, np.ones([3] * mask.ndim))[0][inside])
        measures[f"{'volume' if in_ml else 'share'}:{name}"] = float(sizes.sum() * unit)
        measures[f"pieces:{name}"] = max(int((sizes > _PIECE * sizes.sum()).sum()), int(bool(box)))
    return measures
