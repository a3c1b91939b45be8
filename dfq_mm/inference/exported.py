"""An exported ONNX file as a ``Model``, which predicts without torch."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from more_itertools import sliced

from dfq_mm.data.case_facts.seen import of_marked_patients
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.slicing import mirrorable
from dfq_mm.data.storage.cache import content_digest
from dfq_mm.inference.models import Model, host_loader
from dfq_mm.inference.onnx_file import OnnxFile, reading_settings
from dfq_mm.inference.tiled import TiledModel

# ONNX Runtime on a CPU is no faster for a larger pass, and takes more memory.
_CPU_PIXELS = 128 * 128


class ExportedModel(Model):
    """What the file's settings say, whichever preprocessing it needs."""

    def __init__(self, file: OnnxFile) -> None:
        self.file, self.input_shape, settings = file, file.input_shape, file.settings
        self.task, self.labels, self.regions = settings.task, settings.labels, settings.regions
        self.protocol, self.reference = settings.protocol, settings.reference
        self.cleaned = settings.cleaned

    @property
    def on_cpu(self) -> bool:
        return self.file.on_cpu

    @cached_property
    def identity(self) -> str:
        return content_digest(self.file.path)

    def seen_cases(self, table: CaseTable) -> Sequence[Case]:
        return of_marked_patients(table, self.file.settings.seen)

    def _run(self, patches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their logits and their features."""
        pixels = _CPU_PIXELS if self.on_cpu else 64 * _CPU_PIXELS
        batches = sliced(patches, max(pixels // math.prod(self.input_shape[1:]), 1))
        logits, features = zip(*map(self.file.run, batches), strict=True)
        return np.concatenate(logits), np.concatenate(features)

    def pooled_features(self, patches: np.ndarray) -> np.ndarray:
        return self._run(patches)[1]


class ExportedTiledModel(ExportedModel, TiledModel):
    """Behind our own preprocessing."""

    def __init__(self, file: OnnxFile) -> None:
        super().__init__(file)
        self.preprocessing = Preprocessing.from_dict(file.settings.preprocessing)
        if (shape := (self.preprocessing.channels, *self.preprocessing.size)) != self.input_shape:
            raise ValueError(f"patches of {shape} for a network that takes {self.input_shape}")

    def check_flips(self, flips: bool | None) -> None:
        are_included = bool(self.file.settings.flip_axes)
        could_flip = are_included or mirrorable((-1,), self.preprocessing.slice_planes)
        if flips not in (None, are_included) and could_flip:
            option = "--flips" if flips else "--no-flips"
            raise InputError(
                f"{self.file.path} {'always' if are_included else 'never'} averages over mirror "
                f"images, since that is part of its network. Leave out {option} here, or make "
                f"another file with `dfq-mm export {option}`."
            )

    def logits_and_features(
        self, images: np.ndarray, batch_size: int, flips: bool | None
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._run(images)


def load_exported(path: Path, device: str | None = None) -> Model:
    """A host is imported only if the model needs that host's own preprocessing."""
    file = OnnxFile(path.absolute(), device)
    if file.settings.host:
        with host_loader(file.settings.host, path, "load_exported") as load:
            return load(file)
    with reading_settings(file.path):
        return ExportedTiledModel(file)
