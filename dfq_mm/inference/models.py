"""What the predictor needs of a model, and opening one through its host's entry point."""

import os
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError, MissingExtraError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.scans import Scan
from dfq_mm.data.slicing import Slicing
from dfq_mm.inference.host_notices import without_host_notices
from dfq_mm.inference.patches import PreparedScan
from dfq_mm.inference.reference import Reference
from dfq_mm.metrics.protocols import Protocol

#: The entry points of the loaders. Each has the name of the extra that installs its host.
LOADERS = "dfq_mm.models"
# Named and not imported, like the hosts' loaders, since it builds on this module.
_ONNX_LOADER = "dfq_mm.inference.exported:load_exported"
#: The checkpoint that stands for a run's folder.
BEST = "best.pth"
#: The most that one pass's logits may take, and the scans that wait for their batch to fill.
SLAB_BYTES = 256 << 20
# A larger block comes from the system anew for each pass, which can take longer than the network.
_CPU_SLAB_BYTES = 30 << 20


def slab_size(
    batch_size: int, input_size: Sequence[int], classes: int, *, on_cpu: bool = False
) -> int:
    """How many slices a segmentor takes at once: ``batch_size``, or fewer if they are large."""
    height, width = input_size
    most = min(SLAB_BYTES, _CPU_SLAB_BYTES) if on_cpu else SLAB_BYTES
    return max(min(batch_size, most // (4 * classes * height * width)), 1)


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
    def on_cpu(self) -> bool:
        return True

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

    def check_flips(self, flips: bool | None) -> None:  # noqa: B027
        """Refuse a setting for mirror images that ``slices`` cannot follow."""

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
        """Of each scan. The features are means over a few of its patches.

        Those that predicting has left with the scan need no pass of their own.
        """
        typical = [(scan, scan.typical_origins) for scan in prepared]
        unseen = [(s, at) for s, origins in typical for at in origins if at not in s.features]
        pooled = self.pooled_features(np.stack([s.patch(at) for s, at in unseen])) if unseen else ()
        if pooled is None:
            return [ScanStatistics(scan.measures(), None) for scan in prepared]
        for (scan, origin), features in zip(unseen, pooled, strict=True):
            scan.features[origin] = features
        return [
            ScanStatistics(scan.measures(), np.mean([scan.features[at] for at in origins], axis=0))
            for scan, origins in typical
        ]


def _is_onnx_file(path: str | Path | Model) -> bool:
    return (
        not isinstance(path, Model)
        and Path(path).suffix.lower() == ".onnx"
        and not Path(path).is_dir()
    )


def refuse_onnx_files(paths: Iterable[str | Path | Model], purpose: str) -> None:
    """To be called before torch is imported, which those who only predict do not have."""
    for path in filter(_is_onnx_file, paths):
        raise InputError(
            f"{path} is an exported model, which only predicts. To {purpose}, give the checkpoint "
            "or the nnU-Net folder that it was exported from, and have its extra installed."
        )


def load_model(path: str | Path | Model, device: str | None = None) -> Model:
    """A checkpoint, its run's folder, a folder that nnU-Net trained, or an exported ONNX file.

    Only that model's host is imported. A model that is loaded already is returned as it is.
    """
    if isinstance(path, Model):
        return path
    path = Path(os.path.expanduser(path))
    path = path / BEST if (path / BEST).is_file() else path
    if _is_onnx_file(path):
        return pkgutil.resolve_name(_ONNX_LOADER)(path, device)
    taken_as = f", which holds no {BEST}, as an nnU-Net folder" if path.is_dir() else ""
    with host_loader("nnunet" if path.is_dir() else "mm", f"{path}{taken_as}") as load:
        return load(path, device)


@contextmanager
def host_loader(extra: str, source: object, name: str = "") -> Iterator[Callable[..., Model]]:
    """A context with a host's entry point, or with the function ``name`` of the same module."""
    from unittest import mock  # It is slow to import, and most ONNX files need no host.

    # nnunetv2 2.8.1 switches matplotlib to Agg as it is imported, which hides a notebook's plots.
    with mock.patch("matplotlib.use"), without_host_notices():
        with needing_extra(extra, source):
            point = metadata.entry_points(group=LOADERS)[extra]
            load = pkgutil.resolve_name(f"{point.module}:{name or point.attr}")
        yield load


@contextmanager
def needing_extra(extra: str, source: object) -> Iterator[None]:
    """A context in which a missing package or entry point is the user's to install."""
    try:
        yield
    except (KeyError, ModuleNotFoundError) as error:
        missing = getattr(error, "name", None) or "a loader that this installation lacks"
        raise MissingExtraError(f"opening {source} needs {missing}", extra) from error
