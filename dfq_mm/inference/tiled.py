"""A 2D network behind our own preprocessing, whichever runtime computes its logits."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
from more_itertools import chunked

from dfq_mm.data import tiles
from dfq_mm.data.discovery.channels import numbered_channels
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import Scan
from dfq_mm.data.slicing import Slicing, slicing_in_words
from dfq_mm.inference.defaults import BATCH_SIZE
from dfq_mm.inference.logits import mean_logits
from dfq_mm.inference.models import Model, slab_size
from dfq_mm.inference.patches import PreparedScan
from dfq_mm.inference.reference import appearance, geometry


class TiledScan(PreparedScan):
    """A scan's resampled planes. Its patches run from 0 to 1."""

    def __init__(self, scan: Scan, preprocessing: Preprocessing) -> None:
        self._preprocessing, self._stride = preprocessing, preprocessing.stride(scan)
        self._planes = planes = preprocessing.planes(scan)
        super().__init__(scan, (len(planes), *planes.shape[2:]), preprocessing.size)

    def patch(self, origin: tiles.Origin) -> np.ndarray:
        return self._preprocessing.item(self._planes, origin[0], origin[1:], self._stride)

    def resampled(self, classes: np.ndarray) -> np.ndarray:
        return self._preprocessing.masks(classes, self.scan)

    def measures(self) -> dict[str, float]:
        sliced = self._preprocessing.slicing(self.scan).scan(self.scan)
        looks = appearance(self._planes, lambda sample: sample / np.iinfo(sample.dtype).max)
        return geometry(sliced.shape, sliced.spacing) | looks

    def altered(self, change: Callable[[np.ndarray], np.ndarray]) -> "TiledScan":
        new, white = copy.copy(self), np.float32(np.iinfo(self._planes.dtype).max)
        planes = np.rint(change(self._planes / white).clip(0, 1) * white)
        new._planes, new.grid = planes.astype(self._planes.dtype), (len(planes), *planes.shape[2:])
        new.features = {}
        return new


class TiledModel(Model):
    """Cuts each slice into tiles, and blends their logits."""

    preprocessing: Preprocessing

    @abstractmethod
    def logits_and_features(
        self, images: np.ndarray, batch_size: int, flips: bool | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """``logits``, and the ``pooled_features`` if they need no further pass."""

    def logits(
        self, images: np.ndarray, batch_size: int = BATCH_SIZE, flips: bool | None = None
    ) -> np.ndarray:
        """``[N, C, H, W]`` in 0..1 to ``[N, K, H, W]``, or to ``[N, K]`` for classification.

        ``flips`` averages over mirror images; ``None`` does as the training config did.
        """
        return self.logits_and_features(images, batch_size, flips)[0]

    @property
    def channel_names(self) -> Sequence[str]:
        settings = self.preprocessing
        return settings.channel_names or numbered_channels(1 + len(settings.others))

    def slicing(self, scan: Scan) -> Slicing:
        return self.preprocessing.slicing(scan)

    def mismatches(self, scan: Scan) -> list[str]:
        return self.preprocessing.mismatches(scan)

    def prepare(self, scan: Scan) -> TiledScan:
        return TiledScan(scan, self.preprocessing)

    def _tile_logits(
        self, prepared: Sequence[TiledScan], batch_size: int, flips: bool | None
    ) -> Iterator[np.ndarray]:
        """Of each tile in turn. Its features stay with its scan."""
        for batch in chunked(((scan, at) for scan in prepared for at in scan.origins), batch_size):
            images = np.stack([scan.patch(origin) for scan, origin in batch])
            logits, pooled = self.logits_and_features(images, batch_size, flips)
            if pooled is not None:
                for (scan, origin), features in zip(batch, pooled, strict=True):
                    scan.features[origin] = features
            yield from logits

    def slices(
        self, prepared: Sequence[TiledScan], batch_size: int, flips: bool | None
    ) -> Iterator[np.ndarray]:
        size, segments = self.preprocessing.size, self.task == "segmentation"
        if segments:
            batch_size = slab_size(batch_size, size, len(self.labels.classes), on_cpu=self.on_cpu)
        logits = self._tile_logits(prepared, batch_size, flips)
        for depth, *plane in (scan.grid for scan in prepared):
            for _ in range(depth):
                of_slice = islice(logits, len(tiles.origins(plane, size)))
                yield (
                    tiles.blend(of_slice, plane, size)
                    if segments
                    else mean_logits(list(of_slice), self.regions)
                )

    def steps_in_words(self) -> list[str]:
        """From a scan to its logits, for someone who runs the exported network."""
        settings = self.preprocessing
        low_and_high = {
            "auto": "0 and 255 in an 8-bit picture, and otherwise the scan's least and greatest "
            "value",
            "minmax": "the scan's least and greatest value",
            "percentile": f"the whole scan's percentiles {settings.percentiles}",
            "window": f"the values {settings.window}",
        }[settings.normalization]
        by_scale = "to `spacing` if the scan has one, else to `long_side`, else by `zoom`."
        steps = [
            "Turn a picture upright, as RGB.",
            slicing_in_words(settings.slice_planes),
            f"Map {low_and_high} to 0 and 1, and clip."
            + " Scale further channels as `others` says." * bool(settings.others),
            "Resize each plane bilinearly, with anti-aliasing, "
            + (by_scale if settings.tiled else "to `size`."),
        ]
        if settings.slices > 1:
            steps.append(
                f"For each of the scan's channels, stack {settings.slices} neighbouring slices, "
                "one slice or `slice_distance` mm apart. An end slice repeats."
            )
        if settings.tiled:
            steps.append(
                "Cut tiles of `size` that overlap by half; a smaller plane is centred and its edge "
                "repeated."
            )
        steps.append("Grey is repeated to fill `channels`.")
        if self.task == "segmentation":
            steps.append(
                "Blend any tiles' logits with Gaussian weights, sigma an eighth of the side. "
                "Resize the logits bilinearly to the scan, and turn them back to its axes."
            )
        return steps
