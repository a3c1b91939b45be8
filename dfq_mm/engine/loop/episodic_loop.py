"""ETTA-SE as an mmengine training loop."""

from dataclasses import fields
from typing import Any

from mmengine.registry import LOOPS
from torch import Tensor

from dfq_mm.core import EpisodeSettings, episodic_losses, run_through
from dfq_mm.core.episodes.embeddings import check_classifier
from dfq_mm.data.errors import InputError
from dfq_mm.engine.host.tasks import Task, named_module
from dfq_mm.engine.loop.feeds import Batch
from dfq_mm.engine.loop.loops import SiteTrainLoop
from dfq_mm.engine.loop.samplers import MixedTaskSampler
from dfq_mm.engine.loop.steps import Losses


@LOOPS.register_module()
class EpisodicTrainLoop(SiteTrainLoop):
    """Takes one episode of ``MixedTaskSampler`` in each iteration.

    Args:
        runner, dataloader: the runner passes them.
        classifier: the name of the last Linear or 1×1 convolution, such as
            ``"decode_head.conv_seg"``. Its input is the embedding. Stock heads need none.
        **options: the fields of ``dfq_mm.core.EpisodeSettings``, and ``SiteTrainLoop``'s arguments.
    """

    def __init__(
        self, runner: Any, dataloader: Any, classifier: str | None = None, **options: Any
    ) -> None:
        names = {field.name for field in fields(EpisodeSettings)}
        self.settings = EpisodeSettings(**{key: options.pop(key) for key in names & options.keys()})
        super().__init__(runner, dataloader, **options)
        self.shape = self.batches.sampler.tasks(self.batches.batch_size).shape
        task = Task.of(runner.model)
        self.classifier = named_module(task.model, classifier) if classifier else task.classifier()
        if self.settings.aligns:
            check_classifier(self.classifier)
        if self.settings.second_order and self.fast.compile_blocks:
            raise InputError("compiled blocks have no second derivative: drop fast.compile_blocks.")
        recomputes = any(getattr(module, "with_cp", False) for module in task.model.modules())
        if recomputes or runner.cfg.get("activation_checkpointing"):
            raise InputError(
                "activation checkpointing would recompute the meta-test pass without its fast "
                "weights. Set with_cp=False and remove activation_checkpointing."
            )
        runner.logger.info(
            f"An episode is {self.shape.samples_per_site} samples from each of "
            f"{self.shape.train_sites} meta-train sites, and {self.shape.meta_test_size} meta-test."
        )

    def _check_sampler(self) -> None:
        if not isinstance(self.batches.sampler, MixedTaskSampler):
            raise InputError(
                "EpisodicTrainLoop needs train_dataloader.sampler = dict(type='MixedTaskSampler'), "
                f"not {type(self.batches.sampler).__name__}."
            )

    def objective(self, batch: Batch) -> Losses:
        model = self.task.model
        if (
            batch.samples
            and batch.labels.dim() == 1
            and not self.task.labels_say_all(batch.samples)
        ):
            raise InputError(
                "Mixup and CutMix would blend an episode's sites and classes. "
                "Set model.train_cfg=None."
            )
        inputs, labels, samples = self.augmented(batch)
        logged: Losses = {}

        def task_loss(part: slice) -> Tensor:
            parts = self.task.total_loss(model(inputs[part], samples[part], mode="loss"))
            for name, value in parts.items():
                logged.setdefault(name, value.detach())
            return parts["loss"]

        scaler = getattr(self.runner.optim_wrapper, "loss_scaler", None)
        terms = run_through(
            self.runner.model,
            lambda: episodic_losses(
                model,
                self.classifier,
                task_loss=task_loss,
                forward=lambda part: model(inputs[part], samples[part], mode="tensor"),
                labels=self.task.targets(labels),
                shape=self.shape,
                settings=self.settings,
                sigmoid=self.task.sigmoid,
                loss_scale=None if scaler is None else scaler.scale(inputs.new_ones(())),
            ),
        )
        meta = {f"loss_{name}": value for name, value in terms.items() if name != "task"}
        return {**logged, **meta, "loss": sum(meta.values(), terms["task"])}
