"""A model whose torch networks are at hand, so that it can also be adapted, tuned and exported.

A host supplies a loader, which returns its subclass of ``TrainedModel``, and that class's ``save``.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dfq_mm.core.augment.base import Augmented
from dfq_mm.core.episodes.embeddings import watching
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.scans import Scan, read_case
from dfq_mm.data.splits import Split, spread_over_sites
from dfq_mm.inference.model_card import Provenance
from dfq_mm.inference.models import Model
from dfq_mm.inference.networks import channel_means, weights_digest
from dfq_mm.inference.patches import Sample, foreground_size
from dfq_mm.inference.reference import Reference
from dfq_mm.metrics.protocols import Protocol

#: Gives a random sample to train on.
Draw = Callable[[np.random.RandomState], Sample]

# The most that the patches of a set of scans may take, and their largest number.
_POOL_BYTES, _POOL_PATCHES = 512 << 20, 1024


class Sources(NamedTuple):
    """The data that a model was trained on: where it is now, and how it was split."""

    root: str
    split: Split


@dataclass(frozen=True, kw_only=True)
class Exportable:
    """A model's network and its preprocessing, as plain data that names no case or path.

    Attributes:
        network: from patches to their logits and pooled features. Its weights are copies.
        value_range: of the patches, if they have one.
        preprocessing, steps: the settings and the words for those who prepare patches themselves.
        marks: of the images that it has learnt from.
        flip_axes: those that ``network`` averages over.
        host, host_settings: if the host's own preprocessing is needed, its extra, and what its
            loader will find as the file's ``preprocessing``.
    """

    network: nn.Module
    value_range: Sequence[float] | None
    preprocessing: Mapping[str, Any]
    steps: Sequence[str]
    marks: Collection[str]
    flip_axes: tuple[int, ...] = ()
    host: str | None = None
    host_settings: Mapping[str, Any] | None = None


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TrainedModel(Model):
    """For 2D and 3D alike. A changed model is a copy, made with ``dataclasses.replace``.

    Attributes:
        path: the file or folder that it was loaded from.
        networks: one, or an ensemble's members. The first gives the features.
        input_shape: of one patch, ``[C, *patch_size]``.
        tuning_batch: the number of patches in a step of further training.
        most_cases: the most cases that it is worth preprocessing for any one purpose.
        sources: its training data, where fine-tuning mixes that in.
    """

    path: Path
    networks: Sequence[nn.Module]
    task: str
    labels: LabelScheme
    protocol: Protocol
    regions: bool
    input_shape: tuple[int, ...]
    reference: Reference
    cleaned: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    tuning_batch: int = 12
    most_cases: int = 600
    sources: Sources | None = None

    @abstractmethod
    def encoder_and_classifier(self) -> tuple[nn.Module, nn.Module]:
        """Of the first network: what gives its feature maps, and its last layer."""

    @abstractmethod
    def augment(self, patches: Tensor, masks: Tensor | None) -> Augmented:
        """A batch, changed at random in ways that leave its masks true."""

    @abstractmethod
    def training_logits(self, network: Any, patches: Tensor) -> Tensor:
        """Of one of the networks, in fp32 and with their gradient."""

    @abstractmethod
    def loss(self, network: Any, patches: Tensor, targets: Tensor) -> Tensor:
        """The host's loss for one of the networks. ``targets`` are class indices or ``IGNORE``."""

    @abstractmethod
    def exportable(self, flips: bool | None) -> Exportable:
        """What ``export`` writes. ``flips`` is as in ``Predictor``."""

    @abstractmethod
    def provenance(self) -> Provenance:
        """What its model card says of its making."""

    @abstractmethod
    def source_roots(self) -> list[str]:
        """The existing places where its training data may be, the likeliest first."""

    @abstractmethod
    def source_split(self, root: str) -> Split:
        """The cases that it was trained on. An ``InputError`` says that ``root`` holds others."""

    @abstractmethod
    def seen_cases(self, table: CaseTable) -> Sequence[Case]:
        """Those that it was trained or fine-tuned on, and all others of their patients."""

    @abstractmethod
    def save(self, work_dir: Path, tuned_on: CaseTable) -> Path:
        """Write it in the host's own format, with no case's name or path, and say where."""

    @property
    def network(self) -> Any:
        """The first of ``networks``."""
        return self.networks[0]

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def identity(self) -> str:
        return weights_digest(*(network.state_dict() for network in self.networks))

    def uncalibrated(self) -> "TrainedModel":
        """A copy whose confidences are raw."""
        return replace(self, reference=replace(self.reference, calibration=None))

    def delicate_parameters(self, network: Any) -> list[nn.Parameter]:
        """Those that tuning moves only slowly, such as a pretrained ViT's."""
        return []

    def inputs(self, patches: np.ndarray) -> Tensor:
        """Patches as the networks take them."""
        return torch.tensor(patches, dtype=torch.float32, device=self.device)

    @torch.inference_mode()
    def pooled_features(self, patches: np.ndarray) -> np.ndarray:
        encoder, _ = self.encoder_and_classifier()
        batches = np.array_split(patches, math.ceil(len(patches) / self.tuning_batch))
        means = [channel_means(encoder(self.inputs(batch))) for batch in batches]
        return torch.cat(means).cpu().numpy()

    @torch.inference_mode()
    def features(self, patch: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """One patch's feature maps, each ``[C, *spatial]``, and the classifier's input."""
        (encoder, classifier), stages = self.encoder_and_classifier(), list[Tensor]()
        handle = encoder.register_forward_hook(lambda _module, _inputs, maps: stages.extend(maps))
        with handle, watching(classifier) as calls:
            self.network(self.inputs(patch[None]))
        maps = [stage[0].cpu().numpy() for stage in stages if stage.dim() > 3]
        return maps, calls[-1].embeddings[0].cpu().numpy()

    def labels_for(self, case: Case) -> LabelScheme:
        """The scheme by which a case's mask is read into this model's classes."""
        return self.labels

    def truth(self, case: Case, scan: Scan) -> np.ndarray:
        """A case's mask, or its ``LabelScheme.target``."""
        if self.task == "segmentation":
            return self.labels_for(case).read(case, scan)
        return self.labels.target(case)

    def sample_of(self, cases: Sequence[Case], most: int | None = None) -> list[Case]:
        """Within ``most`` and ``most_cases``, equally many cases of each site."""
        return spread_over_sites(cases, min(most or self.most_cases, self.most_cases))

    def patches_per_scan(self, scans: int) -> int:
        """How many patches of each of so many scans can be held in memory."""
        return max(min(_POOL_BYTES // (4 * math.prod(self.input_shape)), _POOL_PATCHES) // scans, 1)

    def draw_from(self, cases: Sequence[Case]) -> Draw:
        """Random patches of labelled cases, at least half of them on a structure."""
        count, random = self.patches_per_scan(len(cases)), np.random.RandomState(0)
        pool = [
            sample
            for case, scan in zip(cases, map(read_case, cases), strict=True)
            for sample in self.prepare(scan).samples(self.truth(case, scan), count, random)
        ]
        return draw_among([pool, [s for s in pool if foreground_size(s.target)] or pool])

    def find_sources(self, root: str | Path | None = None) -> Sources | None:
        """Its training data at ``root``, or else wherever that lies unchanged."""
        if root:
            return Sources(str(root), self.source_split(str(root)))
        for place in self.source_roots():
            with suppress(InputError):
                return Sources(place, self.source_split(place))
        return None


def draw_among(pools: Sequence[Sequence[Sample]]) -> Draw:
    """Each pool is as likely as any other, however small."""

    def draw(random: np.random.RandomState) -> Sample:
        pool = pools[random.randint(len(pools))]
        return pool[random.randint(len(pool))]

    return draw


def as_trained(model: Model, purpose: str) -> TrainedModel:
    """The model itself. One that can only predict is refused."""
    if not isinstance(model, TrainedModel):
        raise InputError(f"This model only predicts. To {purpose}, give the one it was made from.")
    return model
