"""What the predictor needs of a trained model, and opening one from either host."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import chunked
from scipy import special

from dfq_mm.data.discovery.channels import numbered_channels
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import Scan
from dfq_mm.data.slicing import Slicing
from dfq_mm.data.tiles import blend, origins
from dfq_mm.inference.reference import Reference, appearance
from dfq_mm.metrics.protocols import Protocol

#: The most that one pass's logits may take, and the scans that wait for their batch to fill.
SLAB_BYTES = 256 << 20
_GLANCED_SLICES = 6


def slab_size(batch_size: int, preprocessing: Preprocessing, classes: int) -> int:
    """How many slices a segmentor takes at once: ``batch_size``, or fewer if they are large."""
    height, width = preprocessing.size
    return max(min(batch_size, SLAB_BYTES // (4 * classes * height * width)), 1)


@dataclass(frozen=True)
class Glance:
    """How a scan looks to a model: ``measures`` of its input, and the network's ``features``."""

    measures: dict[str, float] = field(default_factory=dict)
    features: np.ndarray | None = None


class Model(ABC):
    """A trained network with its preprocessing.

    Attributes:
        task: ``"segmentation"`` or ``"classification"``.
        regions: whether the logits are overlapping sigmoids' rather than a softmax's.
        reference: what its training data was like, as far as that is known.
        cleaned: the structures whose stray pieces are removed.
        identity: the same for the same weights.
    """

    task: str
    labels: LabelScheme
    protocol: Protocol
    regions: bool
    reference: Reference = Reference()
    cleaned: tuple[str, ...] = ()
    identity: str = ""

    @property
    @abstractmethod
    def channel_names(self) -> Sequence[str]:
        """Of a scan's channels; numbers where they have no names."""

    @abstractmethod
    def prepare(self, scan: Scan) -> Any:
        """The scan as the other methods take it. An ``InputError`` refuses it."""

    @abstractmethod
    def slices(
        self, prepared: Sequence[Any], batch_size: int, flips: bool | None
    ) -> Iterator[np.ndarray]:
        """The logits of each picture or slice in turn: ``[K]``, or ``[K, h, w]`` of any size."""

    def slicing(self, scan: Scan) -> Slicing:
        """How ``slices`` cuts this scan."""
        return Slicing()

    def mismatches(self, scan: Scan) -> list[str]:
        """In plain words, how the model's preprocessing spoils this scan."""
        return []

    def glances(self, prepared: Sequence[Any]) -> list[Glance]:
        return [Glance() for _ in prepared]

    def adapted(self, scans: Iterable[Scan], count: int, by: str) -> "Model":
        """A copy for the site that ``count`` ``scans`` come from, without labels."""
        raise InputError("Only a checkpoint of `dfq-mm train` can adapt. Leave out --adapt.")


class TiledModel(Model):
    """A 2D network behind our own preprocessing."""

    preprocessing: Preprocessing

    @abstractmethod
    def logits(self, images: np.ndarray, batch_size: int, flips: bool | None) -> np.ndarray:
        """``[N, C, H, W]`` in 0..1 to ``[N, K, H, W]``, or to ``[N, K]`` for classification."""

    def pooled_features(self, images: np.ndarray) -> np.ndarray | None:
        """``[N, D]``: the mean of each channel of the backbone's feature maps."""
        return None

    @property
    def channel_names(self) -> Sequence[str]:
        settings = self.preprocessing
        return settings.channel_names or numbered_channels(1 + len(settings.others))

    def slicing(self, scan: Scan) -> Slicing:
        return self.preprocessing.slicing(scan)

    def mismatches(self, scan: Scan) -> list[str]:
        return self.preprocessing.mismatches(scan)

    def prepare(self, scan: Scan) -> tuple[np.ndarray, float]:
        return self.preprocessing.planes(scan), self.preprocessing.stride(scan)

    def slices(
        self, prepared: Sequence[Any], batch_size: int, flips: bool | None
    ) -> Iterator[np.ndarray]:
        settings, segments = self.preprocessing, self.task == "segmentation"
        if segments:
            batch_size = slab_size(batch_size, settings, len(self.labels.classes))
        batches = chunked(
            (item for scan in prepared for item in settings.inputs(*scan)), batch_size
        )
        logits = (row for b in batches for row in self.logits(np.stack(b), batch_size, flips))
        for planes, _ in prepared:
            grid = planes.shape[2:]
            for _ in planes:
                tiles = islice(logits, len(origins(grid, settings.size)))
                yield (
                    blend(tiles, grid, settings.size)
                    if segments
                    else mean_logits(list(tiles), False)
                )

    def glances(self, prepared: Sequence[Any]) -> list[Glance]:
        """From the middle tile of a few slices, or from a few tiles of a picture."""
        settings, seen = self.preprocessing, []
        for planes, stride in prepared:
            tiles = origins(planes.shape[2:], settings.size)
            if len(planes) > 1:
                tiles = [tuple(np.subtract(planes.shape[2:], settings.size) // 2)]
            places = [(index, origin) for index in range(len(planes)) for origin in tiles]
            count = min(len(places), _GLANCED_SLICES)
            chosen = (places[(2 * n + 1) * len(places) // (2 * count)] for n in range(count))
            seen.append(np.stack([settings.item(planes, *place, stride) for place in chosen]))
        features = self.pooled_features(np.concatenate(seen)) if seen else None
        ends = np.cumsum([len(images) for images in seen])
        return [
            Glance(
                appearance(planes),
                None if features is None else features[end - len(images) : end].mean(axis=0),
            )
            for (planes, _), images, end in zip(prepared, seen, ends, strict=True)
        ]


def probabilities(logits: np.ndarray, regions: bool) -> np.ndarray:
    """Of logits ``[K, ...]``."""
    return special.expit(logits) if regions else special.softmax(logits, axis=0)


def class_probabilities(logits: np.ndarray, regions: bool) -> np.ndarray:
    """Of logits ``[K, ...]``, for each class and first the background."""
    chances = probabilities(logits, regions)
    if not regions:
        return chances
    # A class is its region without the later ones, which are painted over it.
    later = np.maximum.accumulate(chances[::-1])[::-1]
    return -np.diff(later, axis=0, prepend=1, append=0)


def mean_logits(each: Sequence[np.ndarray], regions: bool) -> np.ndarray:
    """The logits of the mean probability."""
    if len(each) == 1:
        return each[0]
    mean = sum(probabilities(logits, regions) for logits in each) / len(each)
    mean = np.clip(mean, 1e-7, 1 - 1e-7)
    return special.logit(mean) if regions else np.log(mean)


def load_model(path: str | Path, device: str | None = None) -> Model:
    """A checkpoint of ``dfq-mm train``, its run's folder, or a folder that nnU-Net trained."""
    if Path(path, "best.pth").is_file():
        path = Path(path, "best.pth")
    # By name, so that each kind needs only its own host installed.
    if Path(path).is_dir():
        return importlib.import_module("nnunet_plugin.runs.trained").load_folder(path, device)
    return importlib.import_module("dfq_mm.engine.predicting.trained").load_trained(path, device)
