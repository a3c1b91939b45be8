"""A trained model, from its checkpoint alone."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import ConfigDict, DefaultScope
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS
from mmengine.runner import CheckpointLoader
from torch import Tensor

from dfq_mm.core.episodes.embeddings import watching
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.splits import Split
from dfq_mm.engine.host.data_block import site_datasets
from dfq_mm.engine.host.datasets import FORMAT_VERSION, SplitSettings, own_steps
from dfq_mm.engine.host.saved_config import for_inference, saved_settings
from dfq_mm.engine.host.tasks import SCOPES, Task
from dfq_mm.metrics.protocols import get_protocol


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Open a checkpoint without running anything in it."""
    if not Path(path).is_file():
        raise InputError(
            f"there is no checkpoint file {path}. A run leaves best.pth in its folder."
        )
    checkpoint = CheckpointLoader.load_checkpoint(str(Path(path).resolve()), "cpu", logger="silent")
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise InputError(f"{path} is not an mmengine checkpoint: it has no state_dict.")
    return checkpoint


def load_all_weights(model: Any, weights: Mapping[str, Tensor], source: str | Path) -> None:
    """Load every tensor or refuse; mmengine only warns, and then scores a half-random model."""
    own = model.state_dict()
    wrong = [name for name in own if name not in weights or weights[name].shape != own[name].shape]
    wrong += [name for name in weights if name not in own]
    if wrong:
        raise InputError(
            f"{source} does not fit the config's model: {len(wrong)} tensors differ, such as "
            f"{wrong[0]}. Use the config.py in the checkpoint's folder."
        )
    model.load_state_dict(weights)


class TrainedModel:
    """A network with the preprocessing, labels and protocol that it was trained with.

    Attributes:
        task: ``"segmentation"`` or ``"classification"``.
        regions: whether ``logits`` are overlapping sigmoids rather than a softmax's.
        data: the settings of its split.
    """

    def __init__(self, model: Any, block: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        self.model = model.eval()
        self.task: str = block["task"]
        self.preprocessing = Preprocessing.from_dict(block["preprocessing"])
        self.labels = LabelScheme.from_dict(block["labels"])
        self.data = dict(block["data"])
        self._host = Task.of(model)
        self.regions = self._host.sigmoid
        # Several stock classifiers flatten their features with view, which needs the usual layout.
        self._layout = (
            torch.channels_last if self.task == "segmentation" else torch.contiguous_format
        )
        evaluator = settings.get("test_evaluator") or []
        metrics = evaluator if isinstance(evaluator, list) else [evaluator]
        metric: Any = next((m for m in metrics if "CaseMetric" in m.get("type", "")), {})
        self.protocol = get_protocol(
            metric.get("protocol", "strict"),
            largest_component=metric.get("largest_component"),
            fill_holes=metric.get("fill_holes"),
        )
        hooks = [h for h in settings.get("custom_hooks") or [] if h["type"] == "FlipAveragingHook"]
        self._flip_axes = tuple(hooks[0].get("axes", (-1,))) if hooks else ()

    def _inputs(self, images: np.ndarray) -> Tensor:
        tensor = torch.tensor(
            images, dtype=torch.float32, device=next(self.model.parameters()).device
        )
        return self._host.normalize(tensor).contiguous(memory_format=self._layout)

    @torch.inference_mode()
    def logits(
        self, images: np.ndarray, batch_size: int = 16, flips: bool | None = None
    ) -> np.ndarray:
        """``[N, C, H, W]`` in 0..1 to ``[N, K, H, W]``, or to ``[N, K]`` for classification.

        ``flips`` averages over mirror images; ``None`` does as the training config did.
        """
        axes = self._flip_axes if flips is None else (self._flip_axes or (-1,)) if flips else ()
        with ExitStack() as stack:
            stack.enter_context(self._host.fast_modules(fused_attention=True))
            if axes:
                stack.enter_context(self._host.averaging_flips(axes))
            parts = [
                self._host.logits(self._inputs(images[start : start + batch_size])).cpu().numpy()
                for start in range(0, len(images), batch_size)
            ]
        return np.concatenate(parts)

    @torch.inference_mode()
    def features(self, images: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """The backbone's feature maps, and the classifier's input."""
        stages: list[Tensor] = []
        handle = self.model.backbone.register_forward_hook(lambda _m, _i, out: stages.extend(out))
        with handle, watching(self._host.classifier()) as calls:
            self.model(self._inputs(images), mode="tensor")
        maps = [stage.cpu().numpy() for stage in stages if stage.dim() == 4]
        return maps, calls[-1].embeddings.cpu().numpy()

    def split(self, data_root: str | Path | None = None) -> Split:
        """The split that it was trained with, of the data where it was or at ``data_root``."""
        settings = SplitSettings.among(self.data)
        if data_root is not None:
            settings = replace(settings, data_root=str(data_root))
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
    if block["format_version"] > FORMAT_VERSION:
        raise InputError(f"{checkpoint} was written by a newer dfq-mm. Upgrade to use it.")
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
        config = for_inference(settings["model"], MODELS.children[scope])
    except InputError as error:
        raise InputError(f"{checkpoint} is refused: {error}") from None
    with DefaultScope.overwrite_default_scope(scope):
        model = revert_sync_batchnorm(MODELS.children[scope].build(ConfigDict(config)))
    load_all_weights(model, content["state_dict"], checkpoint)
    try:
        model.to(torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")))
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use the device {device}: {str(error).splitlines()[0]}") from None
    return TrainedModel(model, block, settings)
