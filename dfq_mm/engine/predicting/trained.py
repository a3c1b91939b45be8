"""A trained model, from its checkpoint alone."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.model import revert_sync_batchnorm
from more_itertools import always_iterable
from torch import Tensor

from dfq_mm.core.contract.stages import feature_maps
from dfq_mm.core.episodes.embeddings import watching
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import Scan
from dfq_mm.data.slicing import mirrorable
from dfq_mm.data.splits import Split
from dfq_mm.data.storage.records import check_version
from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.engine.checkpoints.local_paths import training_data
from dfq_mm.engine.checkpoints.saved_config import build_saved_model, saved_settings
from dfq_mm.engine.datasets.data_block import case_metric, site_datasets
from dfq_mm.engine.datasets.mirroring import augmentations_in
from dfq_mm.engine.datasets.multi_site import FORMAT_VERSION, SplitSettings, own_steps
from dfq_mm.engine.host.tasks import BF16, SCOPES, Task
from dfq_mm.engine.predicting.adaptation import adapted
from dfq_mm.inference.models import TiledModel
from dfq_mm.inference.networks import chosen_device, weights_digest
from dfq_mm.inference.reference import Reference
from dfq_mm.metrics.protocols import Protocol, get_protocol

#: ``CaseMetric``'s settings. As ``VALIDATED``, the first leaves the second to source validation,
#: whose choice is the checkpoint's entry of that name.
LARGEST, STRAYS, VALIDATED = "largest_component", "remove_strays", "validated"
REFERENCE = "dfq_mm_reference"
# A larger pass outgrows a CPU's caches, and is slower for each image.
_CPU_PIXELS = 4 * 256 * 256


def load_all_weights(model: Any, weights: Mapping[str, Tensor], source: str | Path) -> None:
    """Load every tensor or refuse; mmengine only warns, and then scores a half-random model."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    wrong = [name for name in shapes if name not in weights or weights[name].shape != shapes[name]]
    wrong += [name for name in weights if name not in shapes]
    if wrong:
        raise InputError(
            f"{source} does not fit the config's model: {len(wrong)} tensors differ, such as "
            f"{wrong[0]}. Use the config.py in the checkpoint's folder."
        )
    model.load_state_dict(weights)


@dataclass(frozen=True, eq=False)
class TrainedModel(TiledModel):
    """A network with the preprocessing, labels and protocol that it was trained with.

    Attributes:
        task: ``"segmentation"`` or ``"classification"``.
        data: the settings of its split.
        flip_axes: those that its run averaged over.
        augmentations: those of its training loop.
        bf16: whether it was trained in bf16.
    """

    model: Any
    task: str
    preprocessing: Preprocessing
    labels: LabelScheme
    data: Mapping[str, Any]
    protocol: Protocol
    flip_axes: tuple[int, ...]
    augmentations: Sequence[Any] = ()
    reference: Reference = field(default_factory=Reference)
    bf16: bool = False
    cleaned: tuple[str, ...] = ()

    @property
    def _host(self) -> Task:
        return Task.of(self.model)

    @property
    def regions(self) -> bool:  # type: ignore[override]
        return self._host.sigmoid

    @property
    def identity(self) -> str:  # type: ignore[override]
        return weights_digest(self.model.state_dict())

    def _inputs(self, images: np.ndarray) -> Tensor:
        device = next(self.model.parameters()).device
        inputs = self._host.normalize(torch.tensor(images, dtype=torch.float32, device=device))
        # mmpretrain 1.2's AlexNet and VGG flatten with view, which needs the usual layout.
        layout = torch.channels_last if self.task == "segmentation" else torch.contiguous_format
        return inputs.contiguous(memory_format=layout)

    @torch.inference_mode()
    def logits(
        self, images: np.ndarray, batch_size: int = 16, flips: bool | None = None
    ) -> np.ndarray:
        """``[N, C, H, W]`` in 0..1 to ``[N, K, H, W]``, or to ``[N, K]`` for classification.

        ``flips`` averages over mirror images; ``None`` does as the training config did.
        """
        host = self._host
        if next(self.model.parameters()).is_cpu:
            batch_size = min(batch_size, max(_CPU_PIXELS // math.prod(images.shape[2:]), 1))
        axes = self.flip_axes if flips is None else (self.flip_axes or (-1,)) if flips else ()
        axes = mirrorable(axes, self.preprocessing.slice_planes)
        flipping = host.averaging_flips(axes) if axes else nullcontext()
        with host.fast_modules(fused_attention=True), host.predicting_in(bf16=self.bf16), flipping:
            parts = [
                host.logits(self._inputs(images[start : start + batch_size])).contiguous().cpu()
                for start in range(0, len(images), batch_size)
            ]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).numpy()

    @torch.inference_mode()
    def features(self, images: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """The backbone's feature maps, and the classifier's input."""
        stages: list[Tensor] = []
        handle = self.model.backbone.register_forward_hook(lambda _m, _i, out: stages.extend(out))
        with handle, watching(self._host.classifier()) as calls:
            self.model(self._inputs(images), mode="tensor")
        maps = [stage.cpu().numpy() for stage in stages if stage.dim() == 4]
        return maps, calls[-1].embeddings.cpu().numpy()

    @torch.inference_mode()
    def pooled_features(self, images: np.ndarray) -> np.ndarray:
        with self._host.fast_modules(fused_attention=True):
            maps = feature_maps(self.model.backbone(self._inputs(images)))
        return torch.cat([stage.flatten(2).mean(2) for stage in maps], 1).cpu().numpy()

    def adapted(self, scans: Iterable[Scan], count: int, by: str) -> "TrainedModel":
        return adapted(self, scans, count, by)

    def split(self, data_root: str | Path | None = None) -> Split:
        """The split that it was trained with, of the data where it was or at ``data_root``."""
        settings = SplitSettings.among(
            {**self.data, "data_root": data_root or self.data.get("data_root")}
        )
        return settings.apply(load_cases(settings.data_root))


def load_trained(checkpoint: str | Path, device: str | None = None) -> TrainedModel:
    """Load a checkpoint that was trained on a multi-site dataset. Nothing is downloaded.

    Args:
        checkpoint: the file.
        device: such as ``"cpu"`` or ``"cuda:1"``; by default a GPU if there is one.
    """
    content = read_checkpoint(checkpoint)
    meta = content.get("meta", {})
    block, settings = meta.get("dataset_meta", {}).get("dfq_mm"), saved_settings(meta)
    if block is None or "model" not in settings:
        raise InputError(
            f"{checkpoint} does not say how to prepare scans: it was not trained on "
            "MultiSiteSegDataset or MultiSiteClsDataset. Use its host's own inference."
        )
    check_version(block, checkpoint, FORMAT_VERSION)
    for part, dataset in site_datasets(settings):
        if part == "test" and len(own_steps(dataset.get("pipeline") or [])) > 1:
            raise InputError(
                f"{checkpoint} was tested through host transforms, which predict does not apply. "
                "Train with data.preprocessing alone in the test pipeline, or use the host's "
                "own inference."
            )
    scope = SCOPES[block["task"]]
    Task.load_host(block["task"])
    try:
        model = revert_sync_batchnorm(build_saved_model(settings["model"], scope))
    except InputError as error:
        raise InputError(f"{checkpoint} is refused: {error}") from None
    load_all_weights(model, content["state_dict"], checkpoint)
    model.to(chosen_device(device))
    metric, labels = case_metric(settings), LabelScheme.from_dict(block["labels"])
    cleaning = {key: metric.get(key) for key in (LARGEST, "fill_holes")}
    cleaned = list(always_iterable(metric.get(STRAYS)))
    if cleaning[LARGEST] == VALIDATED:
        cleaning[LARGEST], cleaned = None, meta.get(STRAYS, [])
    preprocessing = Preprocessing.from_dict(block["preprocessing"])
    planes = preprocessing.slice_planes
    hooks = [h for h in settings.get("custom_hooks") or [] if h["type"] == "FlipAveragingHook"]
    return TrainedModel(
        model.eval(),
        block["task"],
        preprocessing,
        labels,
        training_data(checkpoint, meta),
        get_protocol(metric.get("protocol", "strict"), **cleaning),
        mirrorable(hooks[0].get("axes", (-1,)), planes) if hooks else (),
        augmentations_in(planes, (settings.get("train_cfg") or {}).get("augmentations")),
        Reference.from_dict(meta.get(REFERENCE, {}), checkpoint),
        bool(meta.get(BF16)),
        tuple(name for name in labels.structures if name in cleaned),
    )
