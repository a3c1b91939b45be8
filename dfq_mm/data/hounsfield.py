"""Telling from a scan's values whether it is CT in Hounsfield units (HU)."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from more_itertools import map_reduce

from dfq_mm.data.consensus import are_few

#: ``hounsfield`` shows air and tissue where CT has them. ``airless`` could be a crop of such a
#: scan, or one that was clipped to a window. ``other`` is anything else: MRI, a subtraction, or CT
#: that was saved without its intercept.
Units = Literal["hounsfield", "airless", "other"]

#: In HU, the body's tissues lie above this, and air and padding below.
AIR = -800

_SAMPLED = 1 << 16
_LEAST_SHARE = 0.01
# With more air than this, a scan is no subtraction, whatever its tissue's values.
_MUCH_AIR = 0.1


def _share(values: np.ndarray, low: float, high: float) -> float:
    return float(np.mean((low <= values) & (values < high)))


def _air_peak(values: np.ndarray) -> float:
    """The share of air and lung, if they stand out as a peak. The tail of noise has none."""
    peak = max(_share(values, low, low + 100) for low in range(-1100, -750, 50))
    beside = max(_share(values, -1500, -1200), _share(values, -600, -300)) / 3
    return _share(values, -1100, -700) if peak > max(2 * beside, _LEAST_SHARE) else 0.0


def _is_centred_on_zero(values: np.ndarray) -> bool:
    """As a difference of two scans is. In CT, fat and soft tissue lie on either side of zero."""
    half = np.median(np.abs(values)) / 2
    return bool(abs(np.median(values)) <= half and np.mean(np.abs(values) <= half) > 0.2)


def units_of(array: np.ndarray) -> Units:
    """What one channel's values say of their unit. ``array`` may have any shape."""
    lowest = float(array.min())
    if lowest > -50:
        return "other"
    values = array.ravel()
    if values.size > _SAMPLED:
        values = values[np.random.default_rng(0).integers(values.size, size=_SAMPLED)]
    values = values.astype(np.float64)
    if _share(values, -200, 300) < _LEAST_SHARE:
        return "other"
    air, tissue = _air_peak(values), values[values > -500]
    if air > _MUCH_AIR:
        return "hounsfield"
    if _is_centred_on_zero(tissue):
        return "other"
    if air:
        return "hounsfield"
    if not -200 < np.median(tissue) < 300 or _share(values, -1500, -1100) > _LEAST_SHARE:
        return "other"
    # A bubble of gas in a crop is too small for a peak, but is as dark as air and no darker.
    return "hounsfield" if -1100 < lowest < -930 else "airless"


def is_hounsfield(array: np.ndarray) -> bool:
    """Whether one channel's values show it to be CT in HU."""
    return units_of(array) == "hounsfield"


def share_hounsfield(cases: Iterable[tuple[str, Units]]) -> bool:
    """Whether one window in HU suits cases, each given as its site and its ``units_of``.

    A window blanks a scan in other units, while scaling each scan by itself suits any. So at
    least half must be in HU, and those in other units must be few, and a minority at every site.
    """
    sites = map_reduce(cases, lambda case: case[0], lambda case: case[1]).values()
    units = [unit for site in sites for unit in site]
    return (
        0 < len(units) <= 2 * units.count("hounsfield")
        and are_few(units.count("other"), len(units))
        and all(2 * site.count("other") < len(site) for site in sites)
    )
