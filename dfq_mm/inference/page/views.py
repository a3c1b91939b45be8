"""A scan with its mask and uncertainty, compressed to fit its share of the page."""

import base64
import io
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from PIL import Image
from pydantic import BaseModel
from scipy import ndimage, optimize

from dfq_mm.data.overlays import eight_bit
from dfq_mm.data.preprocessing import resize_plane
from dfq_mm.data.scans import Scan
from dfq_mm.data.slicing import slicing_of

JPEG = "data:image/jpeg;base64,"
# Some browsers refuse a canvas of twice as many pixels.
_MOST_VOXELS, _FEWEST_VOXELS = 8_000_000, 64
# A first guess at the characters that a voxel takes. A view that is too large is made again.
_CHARACTERS_A_VOXEL = 0.15
_QUALITY = 80
# A JPEG's sides are limited. A reduced volume's slices may be this much thicker than its pixels.
_LONGEST_SIDE, _THICKER = 16_000, 2


class View(BaseModel):
    """What the page shows of a case. A picture is a volume of one slice.

    Attributes:
        input: its cell in the table.
        prediction: the id of the result that is shown.
        probabilities: a classifier's.
        axis: of a volume's canonical axes, the one that comes first here. None for a picture.
        shape, scan_shape, extent: voxels as shown, voxels in the scan, and lengths.
        image: the address of a JPEG with each channel's slices in turn, ``columns`` to a row.
        mask, uncertainty: a byte a voxel, deflated and in base 64, or empty.
    """

    input: str
    name: str
    prediction: str | None = None
    probabilities: Mapping[str, float] = {}
    axis: int | None = None
    shape: tuple[int, int, int] = (1, 1, 1)
    scan_shape: tuple[int, int, int] = (1, 1, 1)
    extent: tuple[float, float, float] = (1, 1, 1)
    channels: int = 1
    columns: int = 1
    image: str = ""
    mask: str = ""
    uncertainty: str = ""

    @property
    def size(self) -> int:
        return len(self.image) + len(self.mask) + len(self.uncertainty)


@dataclass(frozen=True, eq=False)
class _Layers:
    """Volumes over one extent, on any grids. The channel of a colour picture has RGB last."""

    channels: Sequence[np.ndarray]
    mask: np.ndarray | None
    uncertainty: np.ndarray | None

    def on_grid(self, shape: Sequence[int]) -> "_Layers":
        return _Layers(
            [_resized(channel, shape) for channel in self.channels],
            None if self.mask is None else _resized_mask(self.mask, shape),
            None if self.uncertainty is None else _nearest(self.uncertainty, shape),
        )


def with_scan(
    view: View, scan: Scan, mask: np.ndarray | None, uncertainty: np.ndarray | None, size: int
) -> View:
    """In about ``size`` characters at most."""
    axis = slicing_of(scan).order[0]

    def stacked(array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, axis, 0) if scan.is_volume else array[None]

    channels = [stacked(channel) for channel in (scan.array, *scan.others)]
    layers = _Layers(channels, *(a if a is None else stacked(a) for a in (mask, uncertainty)))
    extent = np.multiply(scan.shape, scan.spacing or 1).tolist()
    first = extent.pop(axis) if scan.is_volume else 1
    grid = {"scan_shape": channels[0].shape[:3], "extent": (first, *extent)}
    view = view.model_copy(update=grid | {"axis": axis if scan.is_volume else None})
    voxels = min(size / _CHARACTERS_A_VOXEL, _MOST_VOXELS) / len(channels)
    layers = layers.on_grid(_grid(view.scan_shape, view.extent, voxels))
    shown = [eight_bit(channel, scan, layers.mask) for channel in layers.channels]
    return _fitted(view, replace(layers, channels=shown), size)


def with_picture(view: View, address: str) -> View:
    """A finished JPEG."""
    shape = (1, *_opened(address).size[::-1])
    grid = dict.fromkeys(("shape", "scan_shape", "extent"), shape)
    return view.model_copy(update=grid | {"image": address})


def shrunk(view: View, size: int) -> View:
    """On a coarser grid, on which it takes about ``size`` characters at most."""
    mosaic, (depth, height, width) = np.asarray(_opened(view.image)), view.shape
    rows = mosaic.reshape(-1, height, view.columns, width, *mosaic.shape[2:]).swapaxes(1, 2)
    slices = rows.reshape(-1, *rows.shape[2:])[: depth * view.channels]
    maps = (_inflated(text, view.shape) for text in (view.mask, view.uncertainty))
    return _fitted(view, _Layers(np.split(slices, view.channels), *maps), size)


def _fitted(view: View, layers: _Layers, size: int) -> View:
    view = view if view.image else _encoded(view, layers)
    while view.size > size and (voxels := math.prod(view.shape)) > _FEWEST_VOXELS:
        shape = _grid(view.shape, view.extent, 0.85 * voxels * size / view.size)
        view = _encoded(view, layers.on_grid(shape))
    return view


def _grid(shape: Sequence[int], extent: Sequence[float], voxels: float) -> tuple[int, ...]:
    """With at most so many ``voxels``. The finest axes give way first, so thick slices stay."""
    voxels, shape = max(voxels, _FEWEST_VOXELS), [min(side, _LONGEST_SIDE) for side in shape]
    if math.prod(shape) <= voxels:
        return tuple(shape)
    lengths = np.divide(extent, (_THICKER, 1, 1))

    def sides(density: float) -> np.ndarray:
        return np.clip(density * lengths / lengths.max(), 1, shape)

    densest = 2 * max(shape) * lengths.max() / lengths.min()
    density = optimize.brentq(lambda density: sides(density).prod() - voxels, 0, densest)
    return tuple(sides(density).astype(int).tolist())


def _centres(old: int, new: int) -> np.ndarray:
    return (2 * np.arange(new) + 1) * old // (2 * new)


def _nearest(volume: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    for axis, new in enumerate(shape):
        if new != volume.shape[axis]:
            volume = volume[(slice(None),) * axis + (_centres(volume.shape[axis], new),)]
    return volume


def _resized(channel: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Whole slices are kept or left out, and each is smoothed as it shrinks."""
    if channel.shape[:3] == tuple(shape):
        return channel
    if channel.ndim == 4:
        return np.stack([_resized(colour, shape) for colour in np.moveaxis(channel, 3, 0)], 3)
    planes = [resize_plane(channel[at], shape[1:]) for at in _centres(len(channel), shape[0])]
    return np.rint(planes).astype(np.uint8) if channel.dtype == np.uint8 else np.array(planes)


def _resized_mask(mask: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """By nearest neighbour, but a piece that would fall between the voxels still shows."""
    if mask.shape == tuple(shape):
        return mask
    sampled = _nearest(mask, shape).copy()
    # Each new voxel is pooled to the rarest class within it, so a lesion wins over its organ.
    counts = np.bincount(sampled.ravel(), minlength=256)
    kinds = np.array([0, *1 + np.argsort(-counts[1:])])
    rarity = np.argsort(kinds).astype(np.uint8)
    pooled = np.stack([np.take(rarity, plane) for plane in mask])
    for new in shape:
        edges = (2 * np.arange(new + 1) * len(pooled) + new) // (2 * new)
        pooled = np.stack([pooled[start:end].max(axis=0) for start, end in pairwise(edges)], -1)
    for rank, box in enumerate(ndimage.find_objects(pooled), start=1):
        if box:
            pieces, count = ndimage.label(pooled[box] == rank, np.ones((3, 3, 3)))
            lost = np.arange(count + 1) > 0
            lost[pieces[sampled[box] == kinds[rank]]] = False
            sampled[box][lost[pieces]] = kinds[rank]
    return sampled


def _encoded(view: View, layers: _Layers) -> View:
    slices = np.concatenate(layers.channels)
    count, height, width, *colours = slices.shape
    columns = min(math.ceil(math.sqrt(count * height / width)), count)
    slices = np.concatenate([slices, np.zeros_like(slices[: -count % columns])])
    rows = slices.reshape(-1, columns, height, width, *colours).swapaxes(1, 2)
    mosaic = Image.fromarray(rows.reshape(-1, columns * width, *colours))
    mosaic.save(jpeg := io.BytesIO(), "JPEG", quality=_QUALITY, optimize=True)
    return view.model_copy(
        update={
            "shape": layers.channels[0].shape[:3],
            "channels": len(layers.channels),
            "columns": columns,
            "image": JPEG + base64.b64encode(jpeg.getvalue()).decode(),
            "mask": _deflated(layers.mask),
            "uncertainty": _deflated(layers.uncertainty),
        }
    )


def _opened(address: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(address.removeprefix(JPEG))), formats=["JPEG"])


def _deflated(volume: np.ndarray | None) -> str:
    return "" if volume is None else base64.b64encode(zlib.compress(volume.tobytes(), 4)).decode()


def _inflated(text: str, shape: Sequence[int]) -> np.ndarray | None:
    voxels = text and zlib.decompressobj().decompress(base64.b64decode(text), math.prod(shape))
    return np.frombuffer(voxels, np.uint8).reshape(shape) if voxels else None
