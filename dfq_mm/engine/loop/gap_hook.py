"""Watching the gap between meta-test and unseen losses (ETTA-SE, Figures 5 and 7)."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from dfq_mm.core import MixedTasks
from dfq_mm.core.episodes.embeddings import alignment_losses, watching
from dfq_mm.data.errors import InputError
from dfq_mm.engine.datasets.multi_site import MultiSiteDataset
from dfq_mm.engine.host.tasks import Task
from dfq_mm.engine.loop.samplers import SiteBalancedSampler
from dfq_mm.metrics.run_records import IterationLog

GAP = "gap.jsonl"


@HOOKS.register_module()
class UnseenGapHook(Hook):
    """Logs an episode's losses twice: with its own meta-test, and with target samples in its place.

    This reads the target site during training, so it is off unless ``unseen_gap=True``. It runs in
    evaluation mode and writes only ``gap.jsonl``: neither the weights nor the selection see it.

    Args:
        points: how many times it measures in a run.
        samples_per_site: the size of the episode that it measures on.
    """

    def __init__(self, points: int = 50, samples_per_site: int = 8) -> None:
        self.points, self.samples_per_site = points, samples_per_site

    def before_train(self, runner: Any) -> None:
        self._source = runner.train_dataloader.dataset
        if not isinstance(self._source, MultiSiteDataset) or not self._source.split.test:
            raise InputError("unseen_gap needs a multi-site dataset with a target site.")
        self._target = runner.test_dataloader.dataset
        self._members = SiteBalancedSampler(self._source, seed=0).members
        if len(self._members) < 2:
            raise InputError("unseen_gap needs two or more source sites to compose a meta-test.")
        sampler = getattr(getattr(runner.train_loop, "batches", None), "sampler", None)
        share = getattr(sampler, "held_out_share", 1.0)
        count = self.samples_per_site
        self._tasks = MixedTasks(len(self._members), count, count, share)
        if runner.rank == 0:
            self._log = IterationLog(Path(runner.work_dir, GAP), runner.iter)

    @master_only
    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        done = runner.iter + 1
        if done % max(runner.max_iters // self.points, 1):
            return
        task, cut = Task.of(runner.model), self._tasks.shape.meta_train_size
        source = [(self._source, i) for i in self._tasks.draw(self._members, -1, done)]
        picks = random.Random(done).choices(range(len(self._target)), k=self.samples_per_site)
        unseen = source[:cut] + [(self._target, i) for i in picks]
        task.model.eval()
        losses = {"meta_test": self._losses(task, source), "unseen": self._losses(task, unseen)}
        task.model.train()
        self._log.append(done, losses)

    @torch.no_grad()
    def _losses(self, task: Task, items: list[tuple[Any, int]]) -> dict[str, float]:
        device, shape = next(task.model.parameters()).device, self._tasks.shape
        samples = zip(*(dataset.sample(index) for dataset, index in items), strict=True)
        images, labels = (torch.from_numpy(np.stack(part)).to(device) for part in samples)
        inputs, labels, cut = task.normalize(images), labels.long(), shape.meta_train_size
        terms = task.total_loss(task.model.loss(inputs[cut:], task.samples(labels[cut:])))
        with watching(task.classifier()) as calls:
            task.model(inputs, mode="tensor")
        sample, prototype = alignment_losses(
            calls[-1], task.targets(labels), shape, sigmoid=task.sigmoid
        )
        whitening = sum(value for name, value in terms.items() if name.endswith("loss_rdwt"))
        return {
            "task": float(terms["loss"] - whitening),
            "sample_alignment": float(sample),
            "prototype_alignment": float(prototype),
        }
