"""From a scan to what the network takes, and from the network's scores back to the scan."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np
from PIL import Image

from dfq_mm.data.errors import InputError
from dfq_mm.data.scans import Scan

NORMALIZATIONS = ("auto", "minmax", "percentile", "window")
MAX_SIDE = 8192

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Preprocessing:
    """The one definition of a network's input. It is saved with the checkpoint.

    Attributes:
        size: (height, width) that every picture or slice is resized to; one number for a square.
        channels: 1 or 3. Grey is repeated, and RGB made grey, as needed.
        slices: 1, or 3 for a volume's neighbouring slices as the channels.
        normalization: how a whole picture or volume is brought to 0..1. ``auto`` divides 8-bit
            pictures by 255 and is otherwise ``minmax``; ``percentile`` and ``window`` clip.
        percentiles: the two that become 0 and 1 under ``percentile``.
        window: the two values, such as Hounsfield units, that become 0 and 1 under ``window``.
    """

    size: tuple[int, int]
    channels: int = 3
    slices: int = 1
    normalization: str = "auto"
    percentiles: tuple[float, float] = (0.5, 99.5)
    window: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        size: Any = (self.size,) * 2 if isinstance(self.size, Integral) else self.size
        if not _is_pair(size, Integral) or not all(1 <= side <= MAX_SIDE for side in size):
            raise _wrong("size", self.size, f"a number, or (height, width), from 1 to {MAX_SIDE}")
        object.__setattr__(self, "size", (int(size[0]), int(size[1])))
        for name in ("channels", "slices"):
            if getattr(self, name) not in (1, 3):
                raise _wrong(name, getattr(self, name), "1 or 3")
        if self.slices > self.channels:
            raise _wrong("channels", self.channels, "3, since the 3 slices are the channels")
        if self.normalization not in NORMALIZATIONS:
            raise _wrong("normalization", self.normalization, " or ".join(NORMALIZATIONS))
        object.__setattr__(self, "percentiles", _interval("percentiles", self.percentiles))
        if self.percentiles[0] < 0 or self.percentiles[1] > 100:
            raise _wrong("percentiles", self.percentiles, "two numbers from 0 to 100")
        if self.normalization == "window" or self.window is not None:
            object.__setattr__(self, "window", _interval("window", self.window))
        if self.normalization == "auto" and self.window is not None:
            object.__setattr__(self, "normalization", "window")

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "Preprocessing":
        known = [field.name for field in fields(cls)]
        if unknown := [key for key in settings if key not in known]:
            raise InputError(
                f"Preprocessing has no setting {unknown[0]!r}. Its settings are {', '.join(known)}."
            )
        if "size" not in settings:
            raise InputError("Preprocessing needs a size, for example size=256.")
        return cls(**settings)

    def to_dict(self) -> dict[str, Any]:
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in asdict(self).items()
        }

    def images(self, scan: Scan) -> np.ndarray:
        """float32 ``[N, C, H, W]`` in 0..1: one item for a picture, one a slice for a volume."""
        planes = self.planes(scan)
        images = np.empty((len(planes), self.channels, *self.size), np.float32)
        for index in range(len(planes)):
            images[index] = self.item(planes, index)
        return images

    def masks(self, classes: np.ndarray, scan: Scan) -> np.ndarray:
        """uint8 ``[N, H, W]``: the class under the centre of each pixel of ``images``."""
        stack = classes if scan.is_volume else classes[None]
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for new, old in zip(self.size, stack.shape[1:], strict=True)
        )
        return np.ascontiguousarray(stack[:, rows[:, None], columns], dtype=np.uint8)

    def planes(self, scan: Scan) -> np.ndarray:
        """The compact form of ``images``: uint8 or uint16 ``[N, 1 or 3, H, W]``, no repeats."""
        if self.normalization == "auto" and _is_8_bit_picture(scan):
            picture = Image.fromarray(scan.array)
            picture = picture.convert("L") if self.channels == 1 else picture
            resized = np.asarray(picture.resize(self.size[::-1], Image.Resampling.BILINEAR))
            return np.atleast_3d(resized).transpose(2, 0, 1)[None]

        low, high = self.intensity_range(scan)
        if scan.is_volume:
            source = scan.array[:, None]
        elif scan.array.ndim == 3 and self.channels == 1:
            source = (scan.array @ _LUMA)[None, None]
        else:
            source = np.atleast_3d(scan.array).transpose(2, 0, 1)[None]
        planes = np.empty((*source.shape[:2], *self.size), np.uint16)
        # A plane at a time, so that no floating-point copy of a whole volume is made.
        for index in np.ndindex(source.shape[:2]):
            scaled = (source[index].astype(np.float64) - low) / ((high - low) or 1.0)
            planes[index] = np.rint(resize_plane(scaled.clip(0, 1), self.size) * 65535)
        return planes

    def item(self, planes: np.ndarray, index: int) -> np.ndarray:
        """One float32 ``[C, H, W]`` from ``planes``. An end slice is its own missing neighbour."""
        if self.slices == 3 and planes.shape[1] == 1:
            chosen = planes[[max(index - 1, 0), index, min(index + 1, len(planes) - 1)], 0]
        else:
            chosen = planes[index]
        image = np.empty((self.channels, *self.size), np.float32)
        return np.divide(chosen, np.float32(np.iinfo(planes.dtype).max), out=image)

    def intensity_range(self, scan: Scan) -> tuple[float, float]:
        """The stored values that become 0 and 1."""
        if self.normalization == "window" and self.window is not None:
            return self.window
        if self.normalization == "auto" and _is_8_bit_picture(scan):
            return 0.0, 255.0
        if self.normalization == "auto" and _is_widened_picture(scan):
            return 0.0, 65535.0
        if self.normalization == "percentile":
            low, high = np.percentile(scan.array, self.percentiles)
            # In a scan that is nearly all padding the two coincide, and would blank it.
            if low < high:
                return float(low), float(high)
        return float(scan.array.min()), float(scan.array.max())


def resize_plane(plane: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Bilinear, with pixel centres aligned, and smoothed against aliasing when it shrinks."""
    image = Image.fromarray(np.ascontiguousarray(plane, dtype=np.float32))
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def _is_8_bit_picture(scan: Scan) -> bool:
    return not scan.is_volume and scan.array.dtype == np.uint8


def _is_widened_picture(scan: Scan) -> bool:
    """Whether an editor saved an 8-bit picture at 16 bits, which multiplies it by 257."""
    return not scan.is_volume and scan.array.dtype == np.uint16 and not (scan.array % 257).any()


def _is_pair(value: Any, kind: type) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) == 2
        and all(isinstance(part, kind) for part in value)
    )


def _interval(name: str, value: Any) -> tuple[float, float]:
    if not _is_pair(value, Real) or not -math.inf < value[0] < value[1] < math.inf:
        raise _wrong(name, value, "two numbers, the lower first")
    return float(value[0]), float(value[1])


def _wrong(name: str, value: object, expected: str) -> InputError:
    return InputError(f"The preprocessing setting {name} is {value!r}. Make it {expected}.")
