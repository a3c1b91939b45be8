"""A first-order inner step on a method's objective."""

from collections.abc import Callable
from typing import TypeVar

import torch

from dfq_mm.core.contract.method import Objective, Terms
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.episodes.fast_weights import call_with
from dfq_mm.core.episodes.step import EpisodeSettings, adapt

Result = TypeVar("Result")


def after_inner_step(
    net: Net,
    objective: Objective,
    batch: Batch,
    settings: EpisodeSettings,
    then: Callable[[], Result],
) -> tuple[Terms, Result]:
    """The terms of ``batch``, and what ``then`` gives at the weights one step down their sum.

    The step uses up the first pass's graph, so ``then`` may read its taps only detached.
    """
    terms = objective(batch)
    total = torch.stack(list(terms.values())).sum()
    total, fast = adapt(
        total, objective.parameters(), net.module, net.classifier, settings, net.loss_scale
    )
    # The added terms' gradients are within the task's, and their values are listed apart.
    added = {name: term.detach() for name, term in terms.items() if name != "task"}
    return {"task": total - sum(added.values()), **added}, call_with(net.module, fast, then)
