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
# Rescale intercepts, commonest first. The last undoes one that was applied twice.
_INTERCEPTS = (-1024, -2048, -8192, -32768, 1024)
# In HU: only bone lies above the first, and no CT is viewed in a window narrower than the second.
_SOFT_TISSUE, _NARROWEST_WINDOW = 200, 30
# A window whitens a scan if it clips this share of the scan's brighter half.
_CLIPPED = 0.9
# It flattens a scan whose whole range is under this share of its own.
_FLAT = 0.05


def _sample(array: np.ndarray) -> np.ndarray:
    values = array.ravel()
    if values.size > _SAMPLED:
        values = values[np.random.default_rng(0).integers(values.size, size=_SAMPLED)]
    return values.astype(np.float64)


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
    values = _sample(array)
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


def missing_intercept(array: np.ndarray) -> int:
    """What to add to a CT that was saved without its intercept to get HU; 0 for any other scan.

    With it, most of the body must be fat and soft tissue. An MRI can happen to pass, so ask only
    where CT is expected.
    """
    if units_of(array) != "other":
        return 0
    values = _sample(array)
    for intercept in _INTERCEPTS:
        shifted = values + intercept
        mostly_soft = _share(shifted, -200, 200) > _share(shifted, -700, np.inf) / 2
        # A crop of a lung, raised by 1024, would pass for a crop of soft tissue.
        is_crop = intercept < 0 and shifted.min() > AIR
        units = units_of(shifted)
        if mostly_soft and (units == "hounsfield" or (is_crop and units == "airless")):
            return intercept
    return 0


def fit_window(window: tuple[float, float] | None, array: np.ndarray) -> tuple[float, float] | None:
    """A window in HU, in one channel's own units; None if those are unknown, and it would blank it.

    A window that may have been meant for the channel's units is returned as it is.
    """
    if window is None:
        return None
    low, high = window
    if low > _SOFT_TISSUE or high - low < _NARROWEST_WINDOW or units_of(array) != "other":
        return window
    values = _sample(array)
    white = np.mean(values[values >= values.mean()] > high) > _CLIPPED
    if (low < 0 or white) and (intercept := missing_intercept(array)):
        return low - intercept, high - intercept
    flat = np.ptp(values) < _FLAT * (high - low)
    return None if low < 0 and (white or flat) else window


def share_hounsfield(cases: Iterable[tuple[str, Units]]) -> bool:
    """Whether one window in HU suits cases, each given as its site and its ``units_of``.

    A window is wrong for a scan in other units, while scaling each scan by itself suits any. So at
    least half must be in HU, and those in other units must be few, and a minority at every site.
    """
    sites = map_reduce(cases, lambda case: case[0], lambda case: case[1]).values()
    units = [unit for site in sites for unit in site]
    return (
        0 < len(units) <= 2 * units.count("hounsfield")
        and are_few(units.count("other"), len(units))
        and all(2 * site.count("other") < len(site) for site in sites)
    )
