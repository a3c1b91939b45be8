"""The training loop: repeatable batches, a list of methods, and the fast path."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from mmengine.hooks import CheckpointHook, LoggerHook
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop
from mmengine.runner.utils import calc_dynamic_intervals
from torch.utils.data import DataLoader

from dfq_mm.core import Batch
from dfq_mm.core.augment import build_augmentations
from dfq_mm.core.contract.combined import Methods, Spec, as_list
from dfq_mm.core.contract.watchdog import Watchdog
from dfq_mm.core.memory import keeping_freed_memory
from dfq_mm.core.precision import bf16_on_cpu
from dfq_mm.data.errors import InputError, as_input_error
from dfq_mm.engine.datasets.mirroring import augmentations_in, dataset_planes
from dfq_mm.engine.host.tasks import Task
from dfq_mm.engine.loop import steps
from dfq_mm.engine.loop.dry_run import dry_run
from dfq_mm.engine.loop.fast import FastSettings, sped_up
from dfq_mm.engine.loop.feeds import CacheFeed, IndexBatches, LoaderFeed, reseed
from dfq_mm.engine.loop.loss_log import BackgroundHook, LossLog
from dfq_mm.engine.loop.method_state import MethodStateHook, resumed_record
from dfq_mm.engine.loop.net import ModelNet
from dfq_mm.engine.loop.step_check import StepCheck


@LOOPS.register_module()
class SiteTrainLoop(BaseLoop):
    """Trains a segmentor or classifier, so that each step depends on the seed and iteration alone.

    A resumed run therefore seeks to its place and repeats an unbroken one. Hooks get both the
    iteration and the epoch events, so schedules and hooks may count in either.

    Args:
        runner, dataloader: the runner passes them.
        max_iters, max_epochs: the length; ``max_iters`` wins when both are given.
        val_begin, val_interval, dynamic_intervals: as in the stock loops, in the length's unit.
        augmentations: batch augmentations, as ``dfq_mm.core.augment.build_augmentations`` takes.
        fast: ``True``, ``False``, or some fields of ``FastSettings``.
        methods: each a name, or ``dict(type=NAME, **settings)``. With none, training is plain.
        classifier: for methods that need it, the name of the last Linear or 1×1 convolution, such
            as ``"decode_head.conv_seg"``. Stock heads need none.
    """

    dataloader: DataLoader

    def __init__(
        self,
        runner: Any,
        dataloader: Any,
        max_iters: int | None = None,
        max_epochs: int | None = None,
        val_begin: int = 1,
        val_interval: int = 1000,
        dynamic_intervals: list[tuple[int, int]] | None = None,
        augmentations: Sequence[str | Mapping[str, Any]] | None = None,
        fast: bool | Mapping[str, Any] = True,
        methods: Sequence[Spec] | None = None,
        classifier: str | None = None,
    ) -> None:
        length = max_epochs if max_iters is None else max_iters
        if not isinstance(length, int) or length < 1:
            raise InputError(f"train_cfg needs max_iters or max_epochs from 1, not {length}.")
        self.fast = FastSettings.from_config(fast)
        super().__init__(runner, dataloader)
        planes = dataset_planes(self.dataloader.dataset)
        self.augment = build_augmentations(augmentations_in(planes, augmentations))
        self._specs, self._classifier = as_list(methods), classifier
        with as_input_error("in train_cfg: "):
            self.methods = Methods(self._specs)
            self.batches = IndexBatches(self.dataloader, self.methods, runner.seed)
        # Hooks and schedulers read the length of an epoch, and the dataset, from here.
        self.dataloader = DataLoader(self.dataloader.dataset, batch_sampler=self.batches)
        self._epoch_length = len(self.batches)
        self._unit = self._epoch_length if max_iters is None else 1
        self._max_iters = length * self._unit
        self._epoch = self._iter = 0
        self.val_begin, self.val_interval = val_begin, val_interval
        self._milestones, self._intervals = calc_dynamic_intervals(val_interval, dynamic_intervals)
        self.stop_training = False
        self._seed_when_built = runner.seed
        self._state = MethodStateHook()
        self._watchdog = Watchdog(self._max_iters, runner.logger.warning)
        runner.register_hook(self._state)
        runner.register_hook(BackgroundHook(self._watchdog))
        if hasattr(self.dataloader.dataset, "metainfo"):
            runner.visualizer.dataset_meta = self.dataloader.dataset.metainfo

    @property
    def max_iters(self) -> int:
        return self._max_iters

    @property
    def max_epochs(self) -> int:
        return math.ceil(self._max_iters / self._epoch_length)

    @property
    def iter(self) -> int:
        return self._iter

    @property
    def epoch(self) -> int:
        return self._epoch

    def _attach_methods(self) -> None:
        """Only now is it known whether the run resumes, and so which form each method has."""
        runner = self.runner
        with as_input_error("in train_cfg: "):
            record = resumed_record(runner, self._specs)
            self.methods = self._state.methods = Methods(self._specs, record)
            self.net = ModelNet(self, self._classifier)
            self._check_methods()
            reseed(runner.seed)
            self.methods.attach(self.net, runner.optim_wrapper.optimizer)
        if self.methods:
            runner.logger.info(self.methods.describe())

    def _check_methods(self) -> None:
        if self.fast.compile_blocks and any(method.second_order for method in self.methods.each):
            raise InputError("compiled blocks have no second derivative: drop fast.compile_blocks.")
        modules = self.task.model.modules()
        recomputes = any(getattr(module, "with_cp", False) for module in modules)
        wraps = self.runner.cfg.get("activation_checkpointing")
        if (self.methods.owner and recomputes) or (self.methods and wraps):
            raise InputError(
                "activation checkpointing would recompute passes without the methods' hooks and "
                "fast weights. Set with_cp=False and remove activation_checkpointing."
            )
        preprocessor = self.task.model.data_preprocessor
        if self.batches.episode and getattr(preprocessor, "batch_augments", None):
            raise InputError(
                "Mixup and CutMix would blend an episode's sites and classes. "
                "Set model.train_cfg=None."
            )

    def objective(self, batch: Batch) -> steps.Losses:
        """The values to log for a batch; ``"loss"`` is the one to minimise."""
        batch = self.net.augmented(batch, self.augment)
        inputs, labels = batch.inputs, batch.labels
        if self.fast.channels_last:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        samples = batch.samples or self.task.samples(labels)
        scaler = getattr(self.runner.optim_wrapper, "loss_scaler", None)
        self.net.loss_scale = None if scaler is None else scaler.scale(inputs.new_ones(()))
        self.net.logged = {}
        terms = self.methods.terms(Batch(inputs, labels, batch.sites, samples), self.runner.model)
        added = {f"loss_{name}": term for name, term in terms.items() if name != "task"}
        self._added.update(added)
        return {**self.net.logged, **added, "loss": sum(added.values(), terms["task"])}

    def _build_step(self) -> Any:
        runner, fast = self.runner, self.fast
        device = next(runner.model.parameters()).device
        eager_bf16 = bf16_on_cpu(device) if fast.bf16 is None else fast.bf16
        wrapper = runner.optim_wrapper
        eager = self._eager = steps.EagerStep(self.objective, runner.model, wrapper, eager_bf16)
        self._check = StepCheck(self.net, self.methods, wrapper.optimizer)
        self._blocks_unchecked = fast.check and self.blocks.active
        recorder = steps.recorder_for(device) if fast.capture in (None, True) else None
        if recorder is None and not fast.capture:
            return eager
        obstacle = "there is no CUDA device" if recorder is None else steps.capture_obstacle(runner)
        if obstacle:
            steps.report_fallback(obstacle)
            return eager
        return steps.CapturedStep(
            recorder,
            eager,
            bf16=steps.bf16_when_captured(device) if fast.bf16 is None else fast.bf16,
            blocks=self.blocks,
            check=self._check,
            verify=fast.check,
            augmentations=lambda: self.augment,
        )

    def new_feed(self, start: int) -> CacheFeed | LoaderFeed:
        """The batches from iteration ``start`` on."""
        # Resuming restores the first run's seed, but only after the sampler was built.
        if getattr(self.batches.sampler, "seed", None) == self._seed_when_built:
            self.batches.sampler.seed = self.runner.seed
        key = self.runner.seed, self.runner.rank
        if self.fast.cache and CacheFeed.serves(self.batches.loader, self.task):
            return CacheFeed(self.batches, self.task, start, key=key)
        return LoaderFeed(self.batches, self.task, start, *key)

    def run(self) -> Any:
        runner = self.runner
        self.task = Task.of(runner.model)
        scaled = hasattr(runner.optim_wrapper, "loss_scaler")
        if scaled:
            self.fast = replace(self.fast, bf16=False)
        self._log = LossLog(runner.message_hub, scaled, self._watchdog)
        self._added: set[str] = set()
        self._readers = [h for h in runner.hooks if isinstance(h, LoggerHook | CheckpointHook)]
        self.fast = dry_run(self.task, self.batches.loader, self.fast, runner.distributed)
        self._attach_methods()
        self._watchdog.resumed = self._iter > 0
        runner.call_hook("before_train")
        device = next(runner.model.parameters()).device
        with (
            keeping_freed_memory(device, self.fast.keep_memory) as after_step,
            sped_up(self.task, runner.optim_wrapper, self.fast) as self.blocks,
            self.net.undo,
        ):
            self.feed, self.step = self.new_feed(self._iter), self._build_step()
            if self._iter > 0:
                # A checkpoint is written before its iteration's end of epoch and validation.
                self._close_iteration()
            opened = False
            while self._iter < self._max_iters and not self.stop_training:
                if not opened or self._iter % self._epoch_length == 0:
                    runner.call_hook("before_train_epoch")
                    opened = True
                if not runner.model.training or self._iter % self._epoch_length == 0:
                    runner.model.train()
                self.run_iter(next(self.feed))
                after_step()
                self._close_iteration()
        runner.call_hook("after_train")
        return runner.model

    def run_iter(self, data_batch: Any) -> None:
        """One step, between its hooks."""
        runner = self.runner
        by_epoch = runner.log_processor.by_epoch
        place = self._iter % self._epoch_length if by_epoch else self._iter
        runner.call_hook("before_train_iter", batch_idx=place, data_batch=data_batch)
        # A hook may have built another.
        self._eager.optim_wrapper = runner.optim_wrapper
        reseed(runner.seed, runner.rank, self._iter)
        batch = self.feed.tensors(data_batch)
        capturing = isinstance(self.step, steps.CapturedStep)
        if capturing and batch.samples and not self.task.labels_say_all(batch.samples):
            self.step.give_up("the data samples hold more than class indices")
        if self._blocks_unchecked:
            self._blocks_unchecked, bf16 = False, self.step.bf16
            self.blocks.verify(self._check, partial(self._eager.trial, bf16=bf16), batch, bf16)
        losses = self.step(batch)
        if runner.optim_wrapper.should_update():
            self.methods.after_step(self._iter + 1)
        outputs = self._log.outputs(losses, self._added, self._iter, self._losses_due(place))
        runner.call_hook(
            "after_train_iter", batch_idx=place, data_batch=data_batch, outputs=outputs
        )
        self._iter += 1

    def _losses_due(self, place: int) -> bool:
        done = self._iter + 1
        if not self.fast.defer_logging or done % self._epoch_length == 0 or done == self._max_iters:
            return True
        return any(
            hook.interval > 0
            and (place + 1 if isinstance(hook, LoggerHook) else done) % hook.interval == 0
            for hook in self._readers
            if isinstance(hook, LoggerHook) or not hook.by_epoch
        )

    def _close_iteration(self) -> None:
        last = self._iter >= self._max_iters
        ended_epochs = self.max_epochs if last else self._iter // self._epoch_length
        if self._epoch < ended_epochs:
            self.runner.call_hook("after_train_epoch")
        self._epoch = ended_epochs
        count, within = divmod(self._iter, self._unit)
        passed = sum(milestone <= count + 1 for milestone in self._milestones)
        self.val_interval = self._intervals[passed - 1]
        scheduled = within == 0 and count >= self.val_begin and count % self.val_interval == 0
        if self.runner.val_loop is not None and (last or (scheduled and not self.methods.chooser)):
            with self.task.predicting_in(bf16=self.step.bf16):
                self.runner.val_loop.run()
