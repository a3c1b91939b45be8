"""From a scan to what the network takes, and from the network's scores back to the scan."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from typing import Annotated, Any, Literal, get_type_hints

import numpy as np
from PIL import Image
from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError
from scipy import ndimage

from dfq_mm.data import tiles
from dfq_mm.data.errors import InputError
from dfq_mm.data.hounsfield import fit_window
from dfq_mm.data.labels import IGNORE
from dfq_mm.data.scans import Scan
from dfq_mm.data.slicing import Plane, Slicing, slicing_of, thick_axis

MAX_SIDE = 8192

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

_Side = Annotated[int, Field(strict=True, ge=1, le=MAX_SIDE)]
_Positive = Annotated[float, Field(strict=True, gt=0)]
# An integer stays one, so that stored settings keep their digests.
_Length = _Positive | Annotated[int, Field(strict=True, gt=0)]
_Percent = Annotated[float, Field(ge=0, le=100)]
_ONE_FOR_BOTH = BeforeValidator(lambda one: one if isinstance(one, list | tuple) else (one, one))
_ONE_OR_SEVERAL = BeforeValidator(lambda names: [names] if isinstance(names, str) else names or ())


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

    size: Annotated[tuple[_Side, _Side], _ONE_FOR_BOTH]
    channels: int = 3
    slices: _Side = 1
    normalization: Literal["auto", "minmax", "percentile", "window"] = "auto"
    percentiles: tuple[_Percent, _Percent] = (0.5, 99.5)
    window: tuple[float, float] | None = None
    spacing: Annotated[tuple[_Positive, _Positive], _ONE_FOR_BOTH] | None = None
    long_side: _Length | None = None
    zoom: _Length | None = None
    slice_distance: _Length | None = None
    others: tuple[dict[Literal["normalization", "percentiles", "window"], Any], ...] = ()
    channel_names: Annotated[tuple[str, ...], _ONE_OR_SEVERAL] = ()
    slice_planes: Annotated[tuple[Plane, ...], _ONE_OR_SEVERAL] = ()
    keep_small_pieces: bool = False

    def __post_init__(self) -> None:
        for name, validator in _validators().items():
            try:
                object.__setattr__(self, name, validator.validate_python(getattr(self, name)))
            except ValidationError as error:
                raise self._wrong(name, error.errors()[0]["msg"]) from None
        if self.normalization == "auto" and self.window:
            object.__setattr__(self, "normalization", "window")
        if self.normalization == "window" and not self.window:
            raise self._wrong("window", "Give the two values that become 0 and 1")
        for name, ends in dict(percentiles=self.percentiles, window=self.window).items():
            if ends and ends[0] >= ends[1]:
                raise self._wrong(name, "Put the lower number first")
        if self.slices % 2 == 0:
            raise self._wrong("slices", "Make it 1 or 3, or another odd number")
        count = self.slices * (1 + len(self._other_scalings))
        if count == 1 and self.channels not in (1, 3):
            raise self._wrong("channels", "Make it 1 or 3, or give each further channel in others")
        if count > 1 and self.channels != count:
            raise self._wrong("channels", f"Make it {count}: slices times the scan's channels")

    def _wrong(self, name: str, remedy: str) -> InputError:
        return InputError(f"The preprocessing setting {name} is {getattr(self, name)!r}. {remedy}.")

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
        """Plain data, without the unused settings. ``window`` stays, since digests count it."""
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

    def mismatches(self, scan: Scan) -> list[str]:
        """In plain words, how these settings spoil a scan that they were not made for."""
        mismatches = []
        thick = thick_axis(scan.spacing) if scan.is_volume and scan.shape[0] > 1 else None
        slicing = self.slicing(scan)
        if self.slice_planes and thick not in (None, slicing.order[0]):
            mismatches.append(
                f"its slices are {slicing_of(scan).plane}, so the model has to cut across them to "
                f"get {slicing.plane} ones"
            )
        scalings = zip([self, *self._other_scalings], (scan.array, *scan.others), strict=False)
        if any(scaling._blanks(array) for scaling, array in scalings):
            mismatches.append(
                "it is not in Hounsfield units, so it is scaled by its own percentiles and not by "
                "the model's CT window"
            )
        return mismatches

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


@cache
def _validators() -> dict[str, TypeAdapter[Any]]:
    config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
    types = get_type_hints(Preprocessing, include_extras=True)
    return {name: TypeAdapter(kind, config=config) for name, kind in types.items()}


def resize_plane(plane: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Bilinear, with pixel centres aligned, and smoothed against aliasing when it shrinks."""
    image = Image.fromarray(np.ascontiguousarray(plane, dtype=np.float32))
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def nearest(planes: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The last two axes at another size: the value under the centre of each new pixel."""
    rows, columns = _nearest_places(planes.shape[-2:], shape)
    return planes.take(rows.ravel(), axis=-2).take(columns.ravel(), axis=-1)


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
