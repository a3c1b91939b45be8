"""The trainers that ``nnUNetv2_train -tr`` takes. None of them changes the planned network."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from dfq_mm.core import MixedTasks
from dfq_mm.core.augment import build_augmentations
from dfq_mm.core.contract.combined import Methods, as_list
from dfq_mm.core.contract.earlier_defaults import upgraded_record
from dfq_mm.core.contract.method import Terms
from dfq_mm.core.memory import keeping_freed_memory
from dfq_mm.data.errors import InputError, as_input_error
from dfq_mm.inference.checkpoints import load_checkpoint
from nnunet_plugin import BASELINE_TRAINER
from nnunet_plugin.training.anatomy import Anatomy, measure_anatomy
from nnunet_plugin.training.base import BlockTrainer
from nnunet_plugin.training.loading import make_episodic
from nnunet_plugin.training.net import TrainerNet
from nnunet_plugin.training.recipe import Recipe, WarmedPolyLR, adamw, start_at_shares

_GRADIENT_CLIP = 12  # nnU-Net's own, which it does not expose
_RECORD = "dfq_mm_methods"
_STOCK_RATE = 1e-2
_BATCHES_FOR_SHARES = 16


class nnUNetTrainerDG(BlockTrainer):
    """nnU-Net's step around the block's ``methods``, by a ``Recipe`` that suits the run."""

    #: Chooses the list of methods. A subclass inherits it, whatever its own name.
    shipped_name = "nnUNetTrainerDG"
    #: What the checkpoint that is being continued says of its methods.
    _saved: dict[str, Any] | None = None
    _recipe: Recipe | None = None
    _anatomy: Anatomy | None = None
    _keep_memory: Callable[[], None] | None = None
    tasks: MixedTasks | None = None

    def _mistakes(self) -> AbstractContextManager:
        return as_input_error(f"{self.block_source}: ")

    def anatomy(self) -> Anatomy:
        # No property, since nnU-Net reads them all for its debug.json.
        if self._anatomy is None:
            folder = self.preprocessed_dataset_folder
            self._anatomy = measure_anatomy(folder, self.label_manager, self.sites)
        return self._anatomy

    @property
    def recipe(self) -> Recipe:
        """That of the checkpoint that is being continued, or else one for this run and data."""
        if self._recipe is None and self.shipped_name != BASELINE_TRAINER:
            axes = len(self.configuration_manager.patch_size)
            self._recipe = Recipe.for_run(self.block, self.schedule, axes, self.anatomy())
        return self._recipe or Recipe()

    def _build_methods(self) -> None:
        with self._mistakes():
            specs = self.block.methods_of(self.shipped_name)
            record = None if self._saved is None else upgraded_record(self._saved, specs)
            self.methods = Methods(specs, record)

    def initialize(self) -> None:
        self._build_methods()
        self.needs_sites = any(method.least_sites > 1 for method in self.methods.each)
        super().initialize()
        second_order = any(method.second_order for method in self.methods.each)
        if second_order and self.is_ddp and self.configuration_manager.batch_dice:
            raise InputError(
                f"{self.block_source}: nnU-Net's batch Dice has no second derivative across GPUs. "
                "Set second_order to false, or train on one GPU."
            )
        self.augment = build_augmentations(as_list(self.block.augmentations))
        self._attach()

    def configure_optimizers(self) -> Any:
        optimizer, scheduler = super().configure_optimizers()
        # A subclass may have chosen an optimiser or a rate of its own.
        is_stock = isinstance(optimizer, torch.optim.SGD) and self.initial_lr == _STOCK_RATE
        if self.recipe.optimizer == "adamw" and is_stock:
            optimizer, scheduler = adamw(self.network, self.schedule)
        return optimizer, scheduler

    def _with_records(self, _optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
        records = {_RECORD: self.methods.record(), **self.recipe.record()}
        return {**self.methods.without_own(state), **records}

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, ...]:
        rotation, dummy_2d, size, axes = (
            super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        )
        axes = self.inference_allowed_mirroring_axes = self.recipe.mirror_axes(axes)
        return self.recipe.rotation(rotation), dummy_2d, size, axes

    def _attach(self) -> None:
        sites = sorted({self.sites[case] for case in self.do_split()[0]} if self.sites else ())
        with self._mistakes():
            self.tasks = self.methods.batches(max(len(sites), 1), self.batch_size)
            self.net = TrainerNet(self, sites)
            self.methods.attach(self.net, self.optimizer)
        self.net.undo.enter_context(
            self.optimizer.register_state_dict_post_hook(self._with_records)
        )

    def _do_i_compile(self) -> bool:
        # A compiled graph has no second derivative, and would not see weights that are swapped.
        return not self.methods.owner and super()._do_i_compile()

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        """nnU-Net's own, and the recipe and the methods as they were saved."""
        checkpoint = load_checkpoint(Path(filename_or_checkpoint))
        earlier, self._recipe = self._recipe, Recipe.of_checkpoint(checkpoint)
        self._saved = checkpoint["optimizer_state"].get(_RECORD, {})
        del checkpoint  # nnU-Net reads the file again.
        if not self.was_initialized:
            self.initialize()
        self.methods.detach()
        if earlier and earlier.optimizer != self.recipe.optimizer:
            self.optimizer, self.lr_scheduler = self.configure_optimizers()
        super().load_checkpoint(filename_or_checkpoint)
        self._build_methods()
        self._attach()
        self.watchdog.resumed = True
        self.net.iteration = self.schedule.done_after(self.current_epoch)

    def get_dataloaders(self) -> tuple[Any, Any]:
        training, validation = super().get_dataloaders()
        if self.tasks:
            make_episodic(training, self.sites, self.tasks)
        return training, validation

    def _begin(self) -> None:
        """Methods may copy the network, so they join it anew once its first weights are settled.

        nnU-Net loads ``-pretrained_weights`` only after ``initialize``.
        """
        heads = getattr(getattr(self.net.module, "decoder", None), "seg_layers", None)
        if self.recipe.starts_at_shares and heads:
            batches = islice(self.net.batches("train"), _BATCHES_FOR_SHARES)
            start_at_shares(heads, (self.net.targets(b.labels) for b in batches), self.net.sigmoid)
        self.methods.detach()
        self._build_methods()
        self._attach()

    def _describe_recipe(self) -> str:
        axes = self.inference_allowed_mirroring_axes
        mirrored = ", ".join(map(str, axes)) if axes else "none"
        return (
            f"{type(self.optimizer).__name__} for {self.schedule.iterations:,} steps in "
            f"{self.recipe.precision(self.device)}. Mirrored axes: {mirrored}."
        )

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._saved is None:
            self._begin()
        self.print_to_log_file(self._describe_recipe())
        if self.methods:
            self.print_to_log_file(self.methods.describe())
        if unused := ", ".join(self.block.unused_by(self.shipped_name)):
            self.print_to_log_file(f"WARNING: {self.shipped_name} does not read {unused}.")

    def run_training(self) -> None:
        with keeping_freed_memory(self.device) as self._keep_memory:
            super().run_training()

    def mixed_precision(self) -> AbstractContextManager:
        if self.recipe.precision(self.device) == "bf16":
            return torch.autocast("cpu", torch.bfloat16)
        return torch.autocast("cuda") if self.device.type == "cuda" else nullcontext()

    def terms(self, loaded: dict) -> Terms:
        """What to minimise for a batch of nnU-Net's loader."""
        batch = self.net.augmented(self.net.batch(loaded), self.augment)
        # get_scale() would wait for the GPU.
        self.net.loss_scale = self.grad_scaler and self.grad_scaler.scale(batch.inputs.new_ones(()))
        with self.mixed_precision():
            return self.methods.terms(batch, self.network)

    def train_step(self, batch: dict) -> dict:
        """Update the weights, and return nnU-Net's ``loss`` and the added terms."""
        if isinstance(self.lr_scheduler, WarmedPolyLR):
            self.lr_scheduler.seek(self.net.iteration)
        self.optimizer.zero_grad(set_to_none=True)
        terms = self.terms(batch)
        values = torch.stack([term.float() for term in terms.values()])

        scaler = self.grad_scaler or torch.GradScaler("cpu", enabled=False)
        scaler.scale(values.sum()).backward()
        scaler.unscale_(self.optimizer)
        trained = [*self.network.parameters(), *self.methods.parameters()]
        torch.nn.utils.clip_grad_norm_(trained, _GRADIENT_CLIP)
        scaler.step(self.optimizer)
        scaler.update()
        with self.mixed_precision():
            self.methods.after_step(self.net.iteration + 1)
        if self._keep_memory:
            self._keep_memory()

        added = dict(zip(terms, values.tolist(), strict=True))
        task = added.pop("task")
        self.watchdog.losses(task - self.net.least_loss, added)
        # `loss` stays the segmentation loss, so that the plot's two curves remain comparable.
        return {"loss": task, **added}


class nnUNetTrainerDeepAll(nnUNetTrainerDG):
    """The baseline: nnU-Net's own step on the pooled source sites, at the block's schedule."""

    shipped_name = BASELINE_TRAINER


class nnUNetTrainerRDWT(nnUNetTrainerDG):
    """``RDWT`` with the block's ``whitening``."""

    shipped_name = "nnUNetTrainerRDWT"


class nnUNetTrainerETTA(nnUNetTrainerDG):
    """``ETTA`` with the block's ``episodes``. Each planned batch is one episode."""

    shipped_name = "nnUNetTrainerETTA"


class nnUNetTrainerETTA_RDWT(nnUNetTrainerETTA):
    """Both."""

    shipped_name = "nnUNetTrainerETTA_RDWT"
