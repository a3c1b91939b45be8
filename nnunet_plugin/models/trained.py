"""A folder that nnU-Net trained, as a ``TrainedModel``. Its files are read as data."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from torch import Tensor, nn

from dfq_mm.core.augment import Flip, Intensity, Noise, Sharpness, Stack, Warp
from dfq_mm.core.augment.base import Augmented
from dfq_mm.core.precision import bf16_on_cpu
from dfq_mm.data.case_facts.facts import read_facts
from dfq_mm.data.case_facts.patients import find_patients
from dfq_mm.data.case_facts.seen import marks_of, of_marked_patients
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.discovery.nnunet_raw import raw_description, read_raw_dataset
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.splits import Split
from dfq_mm.data.storage.records import load_object, read_record, write_record
from dfq_mm.inference.model_card import Provenance, is_of_fine_tuning
from dfq_mm.inference.networks import logits_and_features, weights_digest
from dfq_mm.inference.sources import describe_sources
from dfq_mm.inference.trained import Exportable, Sources, TrainedModel
from dfq_mm.metrics.results import SUMMARY
from nnunet_plugin.models.export import stock_folder, write_model
from nnunet_plugin.models.exported import exported_plans
from nnunet_plugin.models.labels import FolderLabels
from nnunet_plugin.models.orientations import REORIENTED, usual_orientations
from nnunet_plugin.models.records import RECORD, TrainingRecord
from nnunet_plugin.models.scans import STEPS_IN_WORDS
from nnunet_plugin.models.sliding import SlidingWindowModel

# In a fine-tuning's work directory, outside the model's folder: where its sources are.
_SOURCES_NOTE = ".sources.json"
# About as strong as nnU-Net's own, which work on one patch at a time and on the CPU.
_AUGMENTATIONS = (Warp(), Intensity(gamma=1.5, contrast=1.25, colour=1), Sharpness(), Noise())
_EXPORTED_PLANS = (
    *("image_reader_writer", "transpose_forward", "foreground_intensity_properties_per_channel"),
    *("normalization_schemes", "use_mask_for_norm", "spacing", "patch_size"),
)


class _MeanOfFolds(nn.ModuleList):
    def forward(self, patches: Tensor) -> tuple[Tensor, Tensor | None]:
        first, *others = self
        logits, features = logits_and_features(first, cast(nn.Module, first.encoder), patches)
        return torch.stack([logits, *(network(patches) for network in others)]).mean(0), features


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TrainedFolder(SlidingWindowModel, TrainedModel):
    """The mean of a folder's folds, through nnU-Net's own preprocessing and sliding window.

    Attributes:
        checkpoints: by fold's folder, its checkpoint without the weights.
        marks: of the images that it has learnt from, if it has a record of them.
    """

    predictor: Any
    checkpoints: Mapping[Path, Mapping[str, Any]]
    folder_labels: FolderLabels
    marks: Sequence[str] = ()
    orientations: Sequence[str] = ()

    def fold_weights(self) -> list[Mapping[str, Tensor]]:
        return [network.state_dict() for network in self.networks]

    def encoder_and_classifier(self) -> tuple[nn.Module, nn.Module]:
        return self.network.encoder, self.network.decoder.seg_layers[-1]

    def labels_for(self, case: Case) -> LabelScheme:
        is_raw = case.mask and case.mask.parent.name in ("labelsTr", "labelsTs")
        return self.folder_labels.raw if is_raw else self.labels

    def augment(self, patches: Tensor, masks: Tensor | None) -> Augmented:
        spatial = tuple(range(2, patches.dim()))
        mirrored = [axis - len(spatial) for axis in self.predictor.allowed_mirroring_axes or ()]
        bounds = patches.amin(spatial, keepdim=True), patches.amax(spatial, keepdim=True)
        return Stack((Flip(axes=mirrored), *_AUGMENTATIONS)).within(*bounds, patches, masks, None)

    def training_logits(self, network: Any, patches: Tensor) -> Tensor:
        # nnU-Net plans its batches for half precision. bf16 needs no loss scaling.
        on_gpu = patches.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        halved = on_gpu or bf16_on_cpu(patches.device)
        with torch.autocast(patches.device.type, torch.bfloat16) if halved else nullcontext():
            return network(patches).float()

    def loss(self, network: Any, patches: Tensor, targets: Tensor) -> Tensor:
        logits = self.training_logits(network, patches)
        batch_dice = self.predictor.configuration_manager.batch_dice
        dice = {"batch_dice": batch_dice, "do_bg": self.regions, "smooth": 1e-5, "ddp": False}
        if not self.regions:
            kind = {"ignore_label": IGNORE, "dice_class": MemoryEfficientSoftDiceLoss}
            return DC_and_CE_loss(dice, {}, **kind)(logits, targets[:, None])
        members = map(targets.new_tensor, (*self.folder_labels.regions, [IGNORE]))
        regions = torch.stack([torch.isin(targets, classes) for classes in members], 1)
        return DC_and_BCE_loss({}, dice, use_ignore_label=True)(logits, regions)

    def exportable(self, flips: bool | None) -> Exportable:
        """Mirroring is left to the caller: eight views of five folds would be forty networks."""
        predictor = self.predictor
        plans = predictor.plans_manager.plans | predictor.configuration_manager.configuration
        mirror_axes = () if flips is False else predictor.allowed_mirroring_axes or ()
        views = {"mirror_axes": list(mirror_axes), "orientations": list(self.orientations)}
        return Exportable(
            network=_MeanOfFolds(copy.deepcopy(self.networks)),
            value_range=None,
            preprocessing={key: plans.get(key) for key in _EXPORTED_PLANS} | views,
            steps=STEPS_IN_WORDS,
            marks=self._all_marks,
            host="nnunet",
            host_settings=exported_plans(predictor) | views,
        )

    def provenance(self) -> Provenance:
        summary = load_object(self._work_dir / SUMMARY)
        scored = (self._work_dir / summary.get("checkpoint", "")).parent
        if not (is_of_fine_tuning(summary) or [scored] == list(self.checkpoints)):
            summary = {}
        folds = f", as the mean of {len(self.networks)} folds" * (len(self.networks) > 1)
        return Provenance(
            network=f"nnU-Net's {len(self.input_shape) - 1}D {type(self.network).__name__}{folds}",
            cases=self.predictor.dataset_json.get("numTraining", 0),
            sites=len(summary.get("source_sites", ())),
            summary=summary,
            limits=self.orientation_notes,
        )

    @property
    def _work_dir(self) -> Path:
        """Where its nnUNet_results lies."""
        return Path(os.path.abspath(self.path / "../../.."))

    def source_roots(self) -> list[str]:
        """The raw data set beside its nnUNet_results, a fine-tuning's, or that of nnUNet_raw."""
        name, work_dir = self.predictor.plans_manager.dataset_name, self._work_dir
        roots = [work_dir / "nnUNet_raw" / name, read_record(work_dir / _SOURCES_NOTE).get("root")]
        roots += [Path(raw, name)] if (raw := os.environ.get("nnUNet_raw")) else []  # noqa: SIM112
        return [str(root) for root in roots if root and os.path.isdir(root)]

    def source_split(self, root: str) -> Split:
        """A lone fold's validation cases are those that it left a prediction of."""
        trained, raw = self.predictor.dataset_json, raw_description(Path(root))
        if raw is None:
            raise InputError(f"{root} is no raw nnU-Net data set, with dataset.json and imagesTr.")
        table = read_raw_dataset(Path(root), raw)
        cases = [case for case in table.cases if case.split == "train"]
        raw["numTraining"] = len(cases)
        for key in ("labels", "channel_names", "numTraining"):
            if trained.get(key, raw[key]) != raw[key]:
                raise InputError(f"{root} has the {key} {raw[key]}, and the model {trained[key]}.")
        first, *others = self.checkpoints
        held_out = () if others or first.name == "fold_all" else first.glob("validation/*")
        names = {path.name for path in held_out}
        val = tuple(case for case in cases if case.mask and case.mask.name in names)
        return Split(tuple(case for case in cases if case not in val), val, (), table.sites, None)

    @cached_property
    def _all_marks(self) -> set[str]:
        """Of the images that it has learnt from: as recorded, and as its training data shows."""
        sources = self.sources or (None if self.marks else self.find_sources())
        return {*self.marks, *(_marks_of(sources) if sources else ())}

    def seen_cases(self, table: CaseTable) -> Sequence[Case]:
        return of_marked_patients(table, self._all_marks)

    def save(self, work_dir: Path, tuned_on: CaseTable) -> Path:
        """As ``work_dir``/nnUNet_results/DATASET/nnUNetTrainer__PLANS__CONFIGURATION."""
        plans, first = self.predictor.plans_manager, next(iter(self.checkpoints.values()))
        out = work_dir / "nnUNet_results" / stock_folder(plans.plans, first)
        weights = [copy.deepcopy(network).cpu().state_dict() for network in self.networks]
        checkpoints = (
            (Path(folder.name, "checkpoint_final.pth"), {**rest, "network_weights": state})
            for (folder, rest), state in zip(self.checkpoints.items(), weights, strict=True)
        )
        marks = sorted(self._all_marks | marks_of(find_patients(tuned_on).facts))
        record = TrainingRecord(
            self.reference, weights_digest(weights[0]), marks, self.orientations
        )
        write_model(self.path, out, checkpoints, record)
        for root in [self.sources.root] if self.sources else self.source_roots()[:1]:
            write_record(work_dir / _SOURCES_NOTE, {"root": os.path.abspath(root)})
        return out

    def oriented_like(self, files: Iterable[Path]) -> "TrainedFolder":
        """With the ``orientations`` in which the plans' reader gives these files of its cases."""
        if "Reorient" in self.predictor.plans_manager.plans["image_reader_writer"]:
            return replace(self, orientations=[REORIENTED])
        return replace(self, orientations=usual_orientations(() if self.takes_pictures else files))

    def record_training_data(self, root: str | Path | None = None) -> Path:
        """Measure the raw data set at ``root``, or where it was, for the first fold's record."""
        first, checkpoint = next(iter(self.checkpoints.items()))
        # On its own, the first fold has cases that it never learnt from, to calibrate on.
        fold = replace(self, networks=self.networks[:1], checkpoints={first: checkpoint})
        if (sources := fold.find_sources(root or next(iter(self.source_roots()), None))) is None:
            raise InputError(
                f"the raw data set {self.predictor.plans_manager.dataset_name} was not found. Name "
                f"it, as in `dfq-mm nnunet record {self.path} --data-root DIR`."
            )
        cases = sources.split.train + sources.split.val
        model = fold.oriented_like(case.image for case in self.sample_of(cases))
        reference = describe_sources(model, cases, sources.split.val)
        if not sources.split.val:
            reference = replace(reference, calibration=model.reference.calibration)
        weights, marks = self.network.state_dict(), sorted({*self.marks, *_marks_of(sources)})
        TrainingRecord(reference, weights_digest(weights), marks, model.orientations).write([first])
        return first / RECORD


def _marks_of(sources: Sources) -> set[str]:
    cases = sources.split.train + sources.split.val
    return marks_of(read_facts(Path(sources.root), cases, masks=False))
