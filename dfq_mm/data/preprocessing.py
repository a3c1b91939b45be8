"""From a scan to what the network takes, and from the network's scores back to the scan."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

from dfq_mm.data import tiles
from dfq_mm.data.errors import InputError
from dfq_mm.data.hounsfield import fit_window
from dfq_mm.data.labels import IGNORE
from dfq_mm.data.scans import Scan
from dfq_mm.data.slicing import PLANES, Slicing, slicing_of, thick_axis

NORMALIZATIONS = ("auto", "minmax", "percentile", "window")
MAX_SIDE = 8192

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

_SCALING = ("normalization", "percentiles", "window")


@dataclass(frozen=True)
class Preprocessing:
    """The one definition of a network's input. It is saved with the checkpoint.

    With ``spacing``, ``long_side`` or ``zoom``, a plane keeps its aspect ratio and the network sees
    tiles of it. With none of them, each plane is squeezed into one input.

    Attributes:
        size: (height, width) of the network's input; one number for a square.
        channels: of the network's input. With 1 or 3, grey is repeated and RGB made grey as needed.
            Otherwise it is ``slices`` times the scan's channels.
        slices: an odd number of a volume's neighbouring slices, which become channels.
        normalization: how a whole picture or volume is brought to 0..1. ``auto`` divides 8-bit
            pictures by 255 and is otherwise ``minmax``; ``percentile`` and ``window`` clip.
        percentiles: the two that become 0 and 1 under ``percentile``.
        window: the two values, such as Hounsfield units, that become 0 and 1 under ``window``.
            One in Hounsfield units is moved for a CT without its intercept, and gives way to
            ``percentiles`` for a scan in other units that it would blank.
        spacing: the millimetres between rows and between columns, for scans that state theirs.
        long_side: for other scans, the pixels along the longer side.
        zoom: or else the factor by which they are enlarged.
        slice_distance: the millimetres between neighbouring ``slices``; by default the scan's own.
        others: for each further channel of a scan, its ``normalization``, ``percentiles`` and
            ``window``.
        channel_names: of the scan's channels, by which ``predict`` finds their files.
        slice_planes: any of ``axial``, ``coronal`` and ``sagittal``. A volume that was acquired in
            one of them keeps its slices, and any other is cut in the first. With none, all are cut
            axially. Training fills in those of the sources, unless its config states them.
        keep_small_pieces: where shrinking a mask would lose a piece of a class, keep one pixel of
            it. Training turns this on, unless its config states it.
    """

    size: tuple[int, int]
    channels: int = 3
    slices: int = 1
    normalization: str = "auto"
    percentiles: tuple[float, float] = (0.5, 99.5)
    window: tuple[float, float] | None = None
    spacing: tuple[float, float] | None = None
    long_side: int | None = None
    zoom: float | None = None
    slice_distance: float | None = None
    others: tuple[Mapping[str, Any], ...] = ()
    channel_names: tuple[str, ...] = ()
    slice_planes: tuple[str, ...] = ()
    keep_small_pieces: bool = False

    def __post_init__(self) -> None:
        self._check_geometry()
        self._check_channels()
        if self.normalization not in NORMALIZATIONS:
            raise _wrong("normalization", self.normalization, " or ".join(NORMALIZATIONS))
        object.__setattr__(self, "percentiles", _interval("percentiles", self.percentiles))
        if self.percentiles[0] < 0 or self.percentiles[1] > 100:
            raise _wrong("percentiles", self.percentiles, "two numbers from 0 to 100")
        if self.normalization == "window" or self.window is not None:
            object.__setattr__(self, "window", _interval("window", self.window))
        if self.normalization == "auto" and self.window is not None:
            object.__setattr__(self, "normalization", "window")

    def _check_geometry(self) -> None:
        size: Any = (self.size,) * 2 if isinstance(self.size, Integral) else self.size
        if not _is_pair(size, Integral) or not all(1 <= side <= MAX_SIDE for side in size):
            raise _wrong("size", self.size, f"a number, or (height, width), from 1 to {MAX_SIDE}")
        object.__setattr__(self, "size", (int(size[0]), int(size[1])))
        if self.spacing is not None:
            steps: Any = (self.spacing,) * 2 if isinstance(self.spacing, Real) else self.spacing
            if not _is_pair(steps, Real) or not all(map(_is_positive, steps)):
                raise _wrong("spacing", self.spacing, "one or two positive numbers, in mm")
            object.__setattr__(self, "spacing", (float(steps[0]), float(steps[1])))
        for name in ("long_side", "zoom", "slice_distance"):
            if getattr(self, name) is not None and not _is_positive(getattr(self, name)):
                raise _wrong(name, getattr(self, name), "a positive number, or None")
        planes: Any = self.slice_planes or ()
        planes = [planes] if isinstance(planes, str) else planes
        if not isinstance(planes, list | tuple) or not all(plane in PLANES for plane in planes):
            raise _wrong("slice_planes", self.slice_planes, f"any of {', '.join(PLANES)}")
        object.__setattr__(self, "slice_planes", tuple(planes))

    def _check_channels(self) -> None:
        if not isinstance(self.slices, int) or self.slices < 1 or self.slices % 2 == 0:
            raise _wrong("slices", self.slices, "1 or 3, or another odd number")
        if not isinstance(self.others, list | tuple) or not all(
            isinstance(other, Mapping) and other.keys() <= set(_SCALING) for other in self.others
        ):
            raise _wrong("others", self.others, f"a list of dicts with {', '.join(_SCALING)}")
        object.__setattr__(self, "others", tuple(map(dict, self.others)))
        object.__setattr__(self, "channel_names", tuple(map(str, self.channel_names)))
        count = self.slices * (1 + len(self._other_scalings))
        if count == 1 and self.channels not in (1, 3):
            raise _wrong(
                "channels", self.channels, "1 or 3, or give each further channel in others"
            )
        if count > 1 and self.channels != count:
            parts = f"{self.slices} slices" + f" of {1 + len(self.others)} scans" * bool(
                self.others
            )
            raise _wrong("channels", self.channels, f"{count}, since the {parts} are the channels")

    @property
    def _other_scalings(self) -> list["Preprocessing"]:
        return [Preprocessing(self.size, **other) for other in self.others]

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
        """Plain data. Settings that version 0.1.0 lacks are left out unless they are used."""
        settings = json.loads(json.dumps(asdict(self)))
        return {name: value for name, value in settings.items() if value or name == "window"}

    @property
    def tiled(self) -> bool:
        return bool(self.spacing or self.long_side or self.zoom)

    def slicing(self, scan: Scan) -> Slicing:
        """How ``planes`` and ``masks`` cut this scan."""
        return slicing_of(scan, self.slice_planes)

    def grid(self, scan: Scan) -> tuple[int, int]:
        """The shape of a scan's planes, once they are resampled.

        Raises:
            InputError: The scan has other channels than the network takes, or would be too large.
        """
        if len(scan.others) != len(self.others):
            names = f" ({', '.join(self.channel_names)})" * bool(self.channel_names)
            raise InputError(
                f"The model takes {1 + len(self.others)} images a case{names}, and {scan.path} "
                f"comes as {1 + len(scan.others)}. Give it the channels that it was set up for."
            )
        if not self.tiled:
            return self.size
        scan = self.slicing(scan).scan(scan)
        sides = np.multiply(scan.shape[-2:], (scan.spacing or (1.0, 1.0))[-2:])
        if self.spacing and scan.spacing:
            sides = sides / self.spacing
        elif self.long_side:
            sides = sides * self.long_side / sides.max()
        else:
            sides = sides * (self.zoom or 1) / min((scan.spacing or (1.0,))[-2:])
        height, width = (max(round(side), 1) for side in sides)
        if max(height, width) > MAX_SIDE:
            raise InputError(
                f"{scan.path} would be {width} × {height} pixels at the model's resolution, and "
                f"the limit is {MAX_SIDE}. Check the spacing in its header, or crop it."
            )
        return height, width

    def check_channel_order(self, names: Sequence[str], source: object) -> None:
        """Refuse the network's own channels in another order."""
        if tuple(names) != self.channel_names and sorted(names) == sorted(self.channel_names):
            raise InputError(
                f"the model takes the channels {', '.join(self.channel_names)}, and {source} has "
                f"them as {', '.join(names)}. Put the table's columns in the model's order."
            )

    def mismatches(self, scan: Scan) -> list[str]:
        """In plain words, how these settings spoil a scan that they were not made for."""
        found = []
        thick = thick_axis(scan.spacing) if scan.is_volume and scan.shape[0] > 1 else None
        slicing = self.slicing(scan)
        if self.slice_planes and thick not in (None, slicing.order[0]):
            found.append(
                f"its slices are {slicing_of(scan).plane}, so the model has to cut across them to "
                f"get {slicing.plane} ones"
            )
        scalings = zip([self, *self._other_scalings], (scan.array, *scan.others), strict=False)
        if any(scaling._blanks(array) for scaling, array in scalings):
            found.append(
                "it is not in Hounsfield units, so it is scaled by its own percentiles and not by "
                "the model's CT window"
            )
        return found

    def _blanks(self, array: np.ndarray) -> bool:
        return self.normalization == "window" and fit_window(self.window, array) is None

    def stride(self, scan: Scan) -> float:
        """How many of the scan's slices lie between two neighbours."""
        if self.slice_distance and scan.is_volume and scan.spacing:
            return self.slice_distance / scan.spacing[self.slicing(scan).order[0]]
        return 1.0

    def inputs(self, planes: np.ndarray, stride: float) -> Iterator[np.ndarray]:
        """float32 ``[C, H, W]`` in 0..1 for each tile of each slice in turn."""
        for index in range(len(planes)):
            for origin in tiles.origins(planes.shape[2:], self.size):
                yield self.item(planes, index, origin, stride)

    def images(self, scan: Scan) -> np.ndarray:
        """``inputs``, as ``[N, C, H, W]``."""
        inputs = self.inputs(self.planes(scan), self.stride(scan))
        return np.fromiter(inputs, np.dtype((np.float32, (self.channels, *self.size))))

    def masks(self, classes: np.ndarray, scan: Scan) -> np.ndarray:
        """uint8 ``[N, H, W]``: the class under the centre of each pixel of ``planes``."""
        stack = self.slicing(scan).apply(classes) if scan.is_volume else classes[None]
        masks = np.ascontiguousarray(nearest(stack, self.grid(scan)), dtype=np.uint8)
        if self.keep_small_pieces and np.less(masks.shape, stack.shape).any():
            for plane, shrunk in zip(stack, masks, strict=True):
                _restore_lost_pieces(plane, shrunk)
        return masks

    def planes(self, scan: Scan) -> np.ndarray:
        """The resampled scan: uint8 or uint16 ``[N, its channels, H, W]``, one N for each slice."""
        grid, scan = self.grid(scan), self.slicing(scan).scan(scan)
        if not self.others:
            return self._scaled(scan, grid, grey=self.channels != 3)
        scans = [scan, *(replace(scan, array=array) for array in scan.others)]
        parts = [
            scaling._scaled(channel, grid, grey=True)
            for scaling, channel in zip([self, *self._other_scalings], scans, strict=True)
        ]
        return np.hstack([p * np.uint16(257) if p.dtype == np.uint8 else p for p in parts])

    def _scaled(self, scan: Scan, grid: tuple[int, int], *, grey: bool) -> np.ndarray:
        if self.normalization == "auto" and _is_8_bit_picture(scan):
            picture = Image.fromarray(scan.array)
            picture = picture.convert("L") if grey else picture
            resized = np.asarray(picture.resize(grid[::-1], Image.Resampling.BILINEAR))
            return np.atleast_3d(resized).transpose(2, 0, 1)[None]

        low, high = self.intensity_range(scan)
        if scan.is_volume:
            source = scan.array[:, None]
        elif scan.array.ndim == 3 and grey:
            source = (scan.array @ _LUMA)[None, None]
        else:
            source = np.atleast_3d(scan.array).transpose(2, 0, 1)[None]
        planes = np.empty((*source.shape[:2], *grid), np.uint16)
        # A plane at a time, so that no floating-point copy of a whole volume is made.
        for index in np.ndindex(source.shape[:2]):
            scaled = (source[index].astype(np.float64) - low) / ((high - low) or 1.0)
            planes[index] = np.rint(resize_plane(scaled.clip(0, 1), grid) * 65535)
        return planes

    def item(
        self, planes: np.ndarray, index: int, origin: tiles.Origin = (0, 0), stride: float = 1.0
    ) -> np.ndarray:
        """One float32 ``[C, H, W]`` from ``planes``. An end slice is its own missing neighbour."""
        reach = self.slices // 2 if planes.shape[1] == 1 + len(self.others) else 0
        steps = np.rint(np.arange(-reach, reach + 1) * max(stride, 1)).astype(int)
        near = [planes[place] for place in (index + steps).clip(0, len(planes) - 1)]
        chosen = np.stack([tiles.cut(plane, origin, self.size) for plane in near], axis=1)
        image = np.empty((self.channels, *self.size), np.float32)
        largest = np.float32(np.iinfo(planes.dtype).max)
        return np.divide(chosen.reshape(-1, *self.size), largest, out=image)

    def intensity_range(self, scan: Scan) -> tuple[float, float]:
        """The stored values that become 0 and 1."""
        if self.normalization == "window" and (window := fit_window(self.window, scan.array)):
            return window
        if self.normalization == "auto" and _is_8_bit_picture(scan):
            return 0.0, 255.0
        if self.normalization == "auto" and _is_widened_picture(scan):
            return 0.0, 65535.0
        if self.normalization in ("percentile", "window"):
            low, high = np.percentile(scan.array, self.percentiles)
            # In a scan that is nearly all padding the two coincide, and would blank it.
            if low < high:
                return float(low), float(high)
        return float(scan.array.min()), float(scan.array.max())


def resize_plane(plane: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Bilinear, with pixel centres aligned, and smoothed against aliasing when it shrinks."""
    image = Image.fromarray(np.ascontiguousarray(plane, dtype=np.float32))
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def nearest(planes: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The last two axes at another size: the value under the centre of each new pixel."""
    rows, columns = _nearest_places(planes.shape[-2:], shape)
    return planes[..., rows, columns]


def _nearest_places(shape: Sequence[int], new_shape: Sequence[int]) -> tuple[np.ndarray, ...]:
    sides = zip(new_shape, shape, strict=True)
    return np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for new, old in sides))


def _restore_lost_pieces(classes: np.ndarray, shrunk: np.ndarray) -> None:
    """Paint into ``shrunk`` a pixel of each connected piece of a class that ``nearest`` missed."""
    sampled = np.zeros(classes.shape, bool)
    sampled[_nearest_places(classes.shape, shrunk.shape)] = True
    for kind, box in enumerate(ndimage.find_objects(classes, IGNORE - 1), start=1):
        if box is None:
            continue
        pieces, count = ndimage.label(classes[box] == kind, np.ones((3, 3)))
        if not len(lost := np.setdiff1d(np.arange(1, count + 1), pieces[sampled[box]])):
            continue
        corner = [span.start + 0.5 for span in box]
        centres = np.add(ndimage.center_of_mass(pieces > 0, pieces, lost), corner)
        shrunk[tuple((centres * shrunk.shape / classes.shape).astype(int).T)] = kind


def _is_8_bit_picture(scan: Scan) -> bool:
    return not scan.is_volume and scan.array.dtype == np.uint8


def _is_widened_picture(scan: Scan) -> bool:
    """Whether an editor saved an 8-bit picture at 16 bits, which multiplies it by 257."""
    return not scan.is_volume and scan.array.dtype == np.uint16 and not (scan.array % 257).any()


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf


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
