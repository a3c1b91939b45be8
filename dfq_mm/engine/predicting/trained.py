"""A checkpoint of mmsegmentation or mmpretrain, as a ``TrainedModel``."""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.model import revert_sync_batchnorm
from more_itertools import always_iterable, sliced
from torch import Tensor, nn

from dfq_mm.core.augment import build_augmentations
from dfq_mm.core.augment.base import Augmented
from dfq_mm.core.precision import bf16_on_cpu
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError, as_input_error
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.prepared import prepare_cases
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.slicing import mirrorable
from dfq_mm.data.splits import Split
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.data.storage.records import check_version, load_object
from dfq_mm.engine.backbones.encoder import PretrainedEncoder
from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.engine.checkpoints.local_paths import data_roots, remove_local_paths, training_data
from dfq_mm.engine.checkpoints.saved_config import (
    DATA_RECORD,
    SEEN,
    STARTED_FROM,
    build_saved_model,
    dataset_block,
    saved_settings,
    sites_seen,
)
from dfq_mm.engine.checkpoints.seen_cases import describe_data, seen_cases, seen_marks
from dfq_mm.engine.datasets.data_block import case_metric, site_datasets
from dfq_mm.engine.datasets.mirroring import augmentations_in
from dfq_mm.engine.datasets.multi_site import FORMAT_VERSION, SplitSettings, without_file_loaders
from dfq_mm.engine.host.tasks import BF16, SCOPES, Task
from dfq_mm.inference.model_card import Provenance, is_of_fine_tuning
from dfq_mm.inference.models import BEST
from dfq_mm.inference.networks import (
    channel_means,
    chosen_device,
    load_all_weights,
    logits_and_features,
)
from dfq_mm.inference.patches import Sample
from dfq_mm.inference.reference import Reference
from dfq_mm.inference.tiled import TiledModel
from dfq_mm.inference.trained import Draw, Exportable, TrainedModel
from dfq_mm.metrics.protocols import get_protocol
from dfq_mm.metrics.results import SUMMARY

#: ``CaseMetric``'s settings. As ``VALIDATED``, the first leaves the second to source validation,
#: whose choice is the checkpoint's entry of that name.
LARGEST, STRAYS, VALIDATED = "largest_component", "remove_strays", "validated"
REFERENCE = "dfq_mm_reference"
#: For weights that do not fit a config's model.
USE_ITS_CONFIG = "Use the config.py in the checkpoint's folder."
# A larger pass outgrows a CPU's caches, and is slower for each image.
_CPU_PIXELS = 4 * 256 * 256


class _FromPatches(nn.Module):
    """A copy of a network behind its normalisation, with logits averaged over flips on ``axes``."""

    def __init__(self, network: Any, axes: Sequence[int]) -> None:
        super().__init__()
        self.network, self.axes = copy.deepcopy(network), axes
        # mmcv calls its instance norm "in", and torch up to 2.14 writes that into Python source.
        for module in list(self.network.modules()):
            if getattr(module, "norm_name", None) == "in":
                module.norm_name, module.instance_norm = "instance_norm", module._modules.pop("in")

    def forward(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        task = Task.of(self.network)
        with task.exporting(), task.averaging_flips(self.axes) if self.axes else nullcontext():
            encoder, inputs = self.network.backbone, task.normalize(patches)
            logits, features = logits_and_features(task.logits, encoder, inputs)
            return logits, channel_means(encoder(inputs)) if features is None else features


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TrainedCheckpoint(TiledModel, TrainedModel):
    """A network with the preprocessing, labels and protocol that it was trained with.

    Attributes:
        meta: what the checkpoint holds beside the weights.
        flip_axes: those that its run averaged over.
        augmentations: those of its training loop.
        layout: in which its network takes images.
    """

    preprocessing: Preprocessing
    meta: Mapping[str, Any]
    flip_axes: tuple[int, ...]
    augmentations: Sequence[Any]
    layout: torch.memory_format

    def inputs(self, patches: np.ndarray) -> Tensor:
        inputs = Task.of(self.network).normalize(super().inputs(patches))
        return inputs.contiguous(memory_format=self.layout)

    def _mirrored_axes(self, flips: bool | None) -> tuple[int, ...]:
        axes = self.flip_axes if flips is None else (self.flip_axes or (-1,)) if flips else ()
        return mirrorable(axes, self.preprocessing.slice_planes)

    @torch.inference_mode()
    def logits_and_features(
        self, images: np.ndarray, batch_size: int, flips: bool | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        task, bf16 = Task.of(self.network), bool(self.meta.get(BF16))
        if self.device.type == "cpu":
            batch_size = min(batch_size, max(_CPU_PIXELS // math.prod(images.shape[2:]), 1))
        axes, encoder = self._mirrored_axes(flips), self.network.backbone
        flipping = task.averaging_flips(axes) if axes else nullcontext()
        with task.fast_modules(fused_attention=True), task.predicting_in(bf16=bf16), flipping:
            logits, features = [], []
            for batch in sliced(images, batch_size):
                scores, means = logits_and_features(task.logits, encoder, self.inputs(batch))
                logits.append(scores.contiguous().cpu())
                features += [] if means is None else [means.cpu().numpy()]
        whole = logits[0] if len(logits) == 1 else torch.cat(logits)
        return whole.numpy(), np.concatenate(features) if features else None

    def encoder_and_classifier(self) -> tuple[nn.Module, nn.Module]:
        return self.network.backbone, Task.of(self.network).classifier()

    def delicate_parameters(self, network: Any) -> list[nn.Parameter]:
        backbone = network.backbone
        is_delicate = isinstance(backbone, PretrainedEncoder) and not backbone.has_batch_norm
        return list(backbone.encoder.parameters()) if is_delicate else []

    def pooled_features(self, patches: np.ndarray) -> np.ndarray:
        with Task.of(self.network).fast_modules(fused_attention=True), self._training_precision():
            return super().pooled_features(patches)

    def draw_from(self, cases: Sequence[Case]) -> Draw:
        """From the cache of prepared cases, where training has left the sources."""
        segments = self.task == "segmentation"
        preprocessing = replace(self.preprocessing, keep_small_pieces=segments)
        prepared = prepare_cases(cases, preprocessing, self.labels if segments else None)

        def draw(random: np.random.RandomState) -> Sample:
            place = prepared.patch(random.randint(len(prepared)), 0.5, random)
            case = cases[prepared.case_index[place[0]]]
            target = prepared.mask(*place) if segments else self.labels.target(case)
            return Sample(prepared.image(*place), np.asarray(target))

        return draw

    def augment(self, patches: Tensor, masks: Tensor | None) -> Augmented:
        with as_input_error("in the checkpoint's config: "):
            stack = build_augmentations(self.augmentations or ["BigAug"])
        return stack(patches, masks)

    def _training_precision(self) -> torch.autocast:
        return torch.autocast("cpu", enabled=bool(self.meta.get(BF16)) and bf16_on_cpu(self.device))

    def training_logits(self, network: Any, patches: Tensor) -> Tensor:
        task = Task.of(network)
        with self._training_precision():
            return task.logits(task.normalize(patches)).float()

    def loss(self, network: Any, patches: Tensor, targets: Tensor) -> Tensor:
        task = Task.of(network)
        with self._training_precision():
            losses = network.loss(task.normalize(patches), task.samples(targets))
        return task.total_loss(losses)["loss"]

    def exportable(self, flips: bool | None) -> Exportable:
        return Exportable(
            network=_FromPatches(self.network, axes := self._mirrored_axes(flips)),
            value_range=(0, 1),
            preprocessing=self.preprocessing.to_dict(),
            steps=self.steps_in_words(),
            marks=seen_marks(self.meta),
            flip_axes=axes,
        )

    def provenance(self) -> Provenance:
        sites = dataset_block(self.meta).get("source_sites", [])
        records = (self.meta.get(DATA_RECORD, {}).get(site, {}) for site in sites)
        backbone = self.network.backbone
        # Not the name in its config, which may be that of a local folder.
        encoder = backbone.encoder.model if isinstance(backbone, PretrainedEncoder) else backbone
        described = getattr(getattr(backbone, "encoder", None), "architecture", {})
        name = described.get("architecture", type(encoder).__name__)
        return Provenance(
            network=f"an {type(self.network).__name__} with the encoder {name}",
            cases=sum(record.get("cases", 0) for record in records),
            sites=len(sites),
            further_sites=len({*sites_seen(self.meta)} - {*sites}),
            summary=self._summary(sites),
        )

    def _summary(self, sites: Sequence[str]) -> Mapping[str, Any]:
        """The one beside the checkpoint, unless that is of other weights."""
        summary = load_object(self.path.with_name(SUMMARY))
        # Fine-tuning keeps the iteration and the seed, and counts the sources as earlier sites.
        if {*sites} <= {*self.meta.get(STARTED_FROM, ())}:
            return summary if is_of_fine_tuning(summary) and self.path.name == BEST else {}
        facts = {"checkpoint": self.path.name, "iteration": self.meta.get("iter")}
        facts |= {"seed": self.meta.get("seed"), "source_sites": list(sites)}
        return summary if all(summary.get(key) == facts[key] for key in facts) else {}

    @property
    def data(self) -> dict[str, Any]:
        """The settings of its split. They have a ``data_root`` if the data can be found."""
        return training_data(self.path, self.meta)

    def split(self, table: CaseTable | None = None) -> Split:
        """The split that it was trained with, of ``table`` or of the data where it was."""
        settings = SplitSettings.among(self.data | ({"data_root": table.root} if table else {}))
        return settings.apply(table or load_cases(settings.data_root))

    def source_roots(self) -> list[str]:
        return data_roots(self.path, self.meta)

    def source_split(self, root: str) -> Split:
        block, table = dataset_block(self.meta), load_cases(root)
        data = block["data"] | {"source_sites": block["source_sites"], "data_root": root}
        # The target site need not be there. If it is, its patients stay out of the sources.
        if data["target_site"] not in table.sites:
            data["target_site"] = None
        split = replace(SplitSettings.among(data).apply(table), test=())
        for site, now in describe_data(table, split).items():
            if self.meta.get(DATA_RECORD, {}).get(site, now) != now:
                raise InputError(f"the cases of {site} differ.")
        return split

    def seen_cases(self, table: CaseTable) -> Sequence[Case]:
        return seen_cases(self.meta, table)

    def save(self, work_dir: Path, tuned_on: CaseTable) -> Path:
        meta = copy.deepcopy(dict(self.meta))
        # The new checkpoint goes on from where the sources are now.
        for root in [self.sources.root] if self.sources else self.source_roots()[:1]:
            dataset_block(meta)["data"]["data_root"] = root
        mixed_in = CaseTable.of(self.sample_of(self.sources.split.train) if self.sources else ())
        meta[SEEN] = seen_marks(meta, tuned_on, mixed_in)
        meta[STARTED_FROM] = list(dict.fromkeys([*sites_seen(meta), *tuned_on.sites]))
        meta[STRAYS], meta[REFERENCE] = list(self.cleaned), self.reference.to_dict()
        weights = {name: tensor.cpu() for name, tensor in self.network.state_dict().items()}
        remove_local_paths(content := {"meta": meta, "state_dict": weights}, work_dir)
        with atomic_path(work_dir / BEST) as temporary:
            torch.save(content, temporary)
        return work_dir / BEST


@torch.no_grad()
def _layout_for(network: Any, input_shape: Sequence[int]) -> torch.memory_format:
    """Channels last, which is faster, unless a classifier flattens with view, as VGG does."""
    if (task := Task.of(network)).name == "classification":
        blank = next(network.parameters()).new_zeros(1, *input_shape)
        try:
            task.logits(blank.to(memory_format=torch.channels_last))
        except RuntimeError:
            return torch.contiguous_format
    return torch.channels_last


def load_trained(checkpoint: str | Path, device: str | None = None) -> TrainedCheckpoint:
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
        if part == "test" and len(without_file_loaders(dataset.get("pipeline") or [])) > 1:
            raise InputError(
                f"{checkpoint} was tested through host transforms, which predict does not apply. "
                "Train with data.preprocessing alone in the test pipeline, or use the host's "
                "own inference."
            )
    scope = SCOPES[block["task"]]
    Task.load_host(block["task"])
    try:
        network = revert_sync_batchnorm(build_saved_model(settings["model"], scope))
    except InputError as error:
        raise InputError(f"{checkpoint} is refused: {error}") from None
    load_all_weights(network, content["state_dict"], checkpoint, USE_ITS_CONFIG)
    metric, labels = case_metric(settings), LabelScheme.from_dict(block["labels"])
    cleaning = {key: metric.get(key) for key in (LARGEST, "fill_holes")}
    cleaned = list(always_iterable(metric.get(STRAYS)))
    if cleaning[LARGEST] == VALIDATED:
        cleaning[LARGEST], cleaned = None, meta.get(STRAYS, [])
    preprocessing = Preprocessing.from_dict(block["preprocessing"])
    planes = preprocessing.slice_planes
    hooks = [h for h in settings.get("custom_hooks") or [] if h["type"] == "FlipAveragingHook"]
    network = network.to(chosen_device(device)).eval()
    input_shape = (preprocessing.channels, *preprocessing.size)
    return TrainedCheckpoint(
        path=Path(checkpoint).absolute(),
        networks=[network],
        task=block["task"],
        labels=labels,
        protocol=get_protocol(metric.get("protocol", "strict"), **cleaning),
        regions=Task.of(network).sigmoid,
        input_shape=input_shape,
        layout=_layout_for(network, input_shape),
        reference=Reference.from_dict(meta.get(REFERENCE, {}), checkpoint),
        cleaned=tuple(name for name in labels.structures if name in cleaned),
        preprocessing=preprocessing,
        meta=meta,
        flip_axes=mirrorable(hooks[0].get("axes", (-1,)), planes) if hooks else (),
        augmentations=augmentations_in(
            planes, (settings.get("train_cfg") or {}).get("augmentations")
        ),
    )
