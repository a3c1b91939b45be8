"""What the predictor needs of a model, and opening one through its host's entry point."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.scans import Scan
from dfq_mm.data.slicing import Slicing
from dfq_mm.inference.patches import PreparedScan
from dfq_mm.inference.reference import Reference
from dfq_mm.metrics.protocols import Protocol

#: The entry points of the loaders. Each has the name of the extra that installs its host.
LOADERS = "dfq_mm.models"
#: The checkpoint that stands for a run's folder.
BEST = "best.pth"
#: The most that one pass's logits may take, and the scans that wait for their batch to fill.
SLAB_BYTES = 256 << 20


def slab_size(batch_size: int, input_size: Sequence[int], classes: int) -> int:
    """How many slices a segmentor takes at once: ``batch_size``, or fewer if they are large."""
    height, width = input_size
    return max(min(batch_size, SLAB_BYTES // (4 * classes * height * width)), 1)


@dataclass(frozen=True)
class ScanStatistics:
    """What flags compare with training: ``measures`` of a scan, and the network's ``features``."""

    measures: dict[str, float]
    features: np.ndarray | None


class Model(ABC):
    """A network with its preprocessing, which can predict. Nothing here needs torch.

    Attributes:
        task: ``"segmentation"`` or ``"classification"``.
        regions: whether the logits are overlapping sigmoids' rather than a softmax's.
        reference: what its training data was like, as far as that is known.
        cleaned: the structures whose stray pieces are removed.
        notes: what is unknown of its training data, and what its user can do about that.
    """

    task: str
    labels: LabelScheme
    protocol: Protocol
    regions: bool
    reference: Reference = Reference()
    cleaned: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def identity(self) -> str:
        """The same for the same weights."""
        return ""

    @property
    @abstractmethod
    def channel_names(self) -> Sequence[str]:
        """Of a scan's channels; numbers where they have no names."""

    @abstractmethod
    def prepare(self, scan: Scan) -> PreparedScan:
        """The host's own preprocessing. An ``InputError`` refuses the scan."""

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

    def seen_cases(self, table: CaseTable) -> Sequence[Case]:
        """Those that it is known to have learnt from, and all others of their patients."""
        return ()

    def pooled_features(self, patches: np.ndarray) -> np.ndarray | None:
        """``[N, D]``: the mean of each channel of the encoder's feature maps."""
        return None

    def statistics(self, prepared: Sequence[PreparedScan]) -> list[ScanStatistics]:
        """Of each scan. The features are means over a few of its patches."""
        patches = [scan.typical_patches() for scan in prepared]
        features = self.pooled_features(np.concatenate(patches)) if patches else None
        ends = np.cumsum([len(of_scan) for of_scan in patches])
        return [
            ScanStatistics(
                scan.measures(),
                None if features is None else features[end - len(of_scan) : end].mean(axis=0),
            )
            for scan, of_scan, end in zip(prepared, patches, ends, strict=True)
        ]


def load_model(path: str | Path | Model, device: str | None = None) -> Model:
    """A checkpoint of ``dfq-mm train``, its run's folder, or a folder that nnU-Net trained.

    Only that model's host is imported. A model that is loaded already is returned as it is.
    """
    if isinstance(path, Model):
        return path
    path = Path(path, BEST) if Path(path, BEST).is_file() else Path(path)
    extra = "nnunet" if path.is_dir() else "mm"
    # nnunetv2 2.8.1 switches matplotlib to Agg as it is imported, which hides a notebook's plots.
    with mock.patch("matplotlib.use"):
        try:
            load = metadata.entry_points(group=LOADERS)[extra].load()
        except (KeyError, ModuleNotFoundError) as error:
            missing = getattr(error, "name", None) or "a loader that this installation lacks"
            remedy = f"In the dfq-mm checkout, run: pip install '.[{extra}]'"
            taken_as = f", which holds no {BEST}, as an nnU-Net folder" if path.is_dir() else ""
            raise InputError(f"opening {path}{taken_as} needs {missing}. {remedy}") from error
        return load(path, device)
