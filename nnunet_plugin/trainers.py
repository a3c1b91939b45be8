"""The trainers that ``nnUNetv2_train -tr`` takes. None of them changes the planned network."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dfq_mm.core import run_through
from dfq_mm.data.errors import InputError
from nnunet_plugin.base import BlockTrainer
from nnunet_plugin.loading import make_episodic
from nnunet_plugin.objective import EncoderWhitening, EpisodicObjective, Scales, supervised_terms

_GRADIENT_CLIP = 12  # nnU-Net's own, which it does not expose
_EPISODE_TERMS = ("sample_alignment", "prototype_alignment", "meta_test")
_WHITENING_TERMS = ("rdwt", "dwt")


class nnUNetTrainerDeepAll(BlockTrainer):
    """The baseline: nnU-Net's own step on the pooled source sites, at the block's schedule."""


class _AddedTermsTrainer(BlockTrainer):
    """nnU-Net's step, around an objective that has further terms."""

    whitening: EncoderWhitening | None = None

    def bare_network(self) -> Any:
        """The network without its DDP and torch.compile wrappers."""
        network = self.network.module if self.is_ddp else self.network
        return getattr(network, "_orig_mod", network)

    def initialize(self) -> None:
        super().initialize()
        network = self.bare_network()
        if not (hasattr(network, "encoder") and hasattr(network.decoder, "seg_layers")):
            raise InputError(
                f"{type(self).__name__} needs a U-Net's encoder and decoder, which "
                f"{type(network).__name__} lacks. Plan with nnU-Net's default or ResEnc planners."
            )
        if "rdwt" in self.added_terms and self.block.whitening.active:
            try:
                self.block.whitening.chosen_stages(len(network.encoder.stages))
            except ValueError as error:
                raise InputError(f"{self.block_source}: whitening.{error}.") from error
            self.whitening = EncoderWhitening(network.encoder, self.block.whitening)

    def objective(self, data: Tensor, target: Scales) -> tuple[Tensor, dict[str, Tensor]]:
        """What to minimise, and the terms that add up to it."""
        terms = supervised_terms(self.network, self.loss, self.whitening, data, target)
        return torch.stack(list(terms.values())).sum(), terms

    def mixed_precision(self) -> AbstractContextManager:
        return torch.autocast("cuda") if self.device.type == "cuda" else nullcontext()

    def optimize(self, batch: dict) -> dict:
        target = batch["target"]
        if isinstance(target, list):
            target = [scale.to(self.device, non_blocking=True) for scale in target]
        else:
            target = target.to(self.device, non_blocking=True)
        self.optimizer.zero_grad(set_to_none=True)
        with self.mixed_precision():
            total, terms = self.objective(batch["data"], target)

        scaler = self.grad_scaler or torch.GradScaler("cpu", enabled=False)
        scaler.scale(total).backward()
        scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), _GRADIENT_CLIP)
        scaler.step(self.optimizer)
        scaler.update()

        # `loss` stays the segmentation loss, so that the plot's two curves remain comparable.
        names = {"segmentation": "loss", "whitening": self.block.whitening.kind}
        values = torch.stack([term.detach().float() for term in terms.values()]).tolist()
        return {names.get(name, name): value for name, value in zip(terms, values, strict=True)}


class nnUNetTrainerRDWT(_AddedTermsTrainer):
    """Adds DFQ's whitening loss on the encoder's stages."""

    added_terms = _WHITENING_TERMS


class nnUNetTrainerETTA(_AddedTermsTrainer):
    """Episodic training with mixed task sampling. Each planned batch is one episode."""

    added_terms: tuple[str, ...] = _EPISODE_TERMS
    needs_sites = True

    def _do_i_compile(self) -> bool:
        # A compiled graph has no second derivative, and would not see weights that are swapped.
        return False

    def initialize(self) -> None:
        super().initialize()
        settings = self.block.episodes
        if settings.second_order and self.is_ddp and self.configuration_manager.batch_dice:
            raise InputError(
                f"{self.block_source}: nnU-Net's batch Dice has no second derivative across GPUs. "
                "Set episodes.second_order to false, or train on one GPU."
            )
        sites = sorted({self.sites[case] for case in self.do_split()[0]})
        if len(sites) < 2:
            raise InputError(
                f"episodic training needs two source sites, but fold {self.fold} trains on "
                f"{', '.join(sites)} alone. Add a site, or use nnUNetTrainerRDWT."
            )
        self.tasks = settings.tasks(len(sites), self.batch_size)
        shape = self.tasks.shape
        self.print_to_log_file(
            f"Episodes: {shape.samples_per_site} patch(es) from each of {shape.train_sites} of the "
            f"sites {', '.join(sites)}, and a meta-test of {shape.meta_test_size}."
        )

    def get_dataloaders(self) -> tuple[Any, Any]:
        training, validation = super().get_dataloaders()
        make_episodic(training, self.sites, self.tasks)
        return training, validation

    def objective(self, data: Tensor, target: Scales) -> tuple[Tensor, dict[str, Tensor]]:
        episode = EpisodicObjective(
            self.bare_network(),
            self.loss,
            self.whitening,
            self.tasks.shape,
            self.block.episodes,
            self.label_manager.has_regions,
            self.label_manager.ignore_label,
        )
        # get_scale() would wait for the GPU.
        scale = self.grad_scaler.scale(data.new_ones(())) if self.grad_scaler else None
        return run_through(self.network, lambda: episode(data, target, scale))


class nnUNetTrainerETTA_RDWT(nnUNetTrainerETTA):
    """Episodic training whose meta-train loss includes the whitening term."""

    added_terms = _EPISODE_TERMS + _WHITENING_TERMS
