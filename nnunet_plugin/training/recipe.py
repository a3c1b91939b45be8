"""Where our trainers depart from nnU-Net's own training, whatever their methods."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from torch import Tensor, nn

from dfq_mm.core.precision import bf16_on_cpu
from dfq_mm.core.ranks import average_over_ranks
from nnunet_plugin.block import Block, Schedule
from nnunet_plugin.training.anatomy import Anatomy

#: Runs of more steps than this keep nnU-Net's SGD.
LONGEST_SHORT_RUN = 10_000
_RECORD = "dfq_mm_recipe"
_ADAMW_RATE = 5e-3
_WARM_UP = 0.05
# A half turn mirrors two axes at once.
_SMALL_TURN = math.radians(20)
# A class that a few batches happen to lack must still be within the network's reach.
_LEAST_SHARE = 1e-3


@dataclass(frozen=True)
class Recipe:
    """Chosen when a run begins, and saved with it. The defaults are stock nnU-Net.

    Attributes:
        unmirrored: the patch's axes that neither training nor prediction mirrors.
        starts_at_shares: whether the classifier starts by predicting each class at its share.
        bf16: whether a CPU that has bf16 trains in it.
    """

    optimizer: Literal["sgd", "adamw"] = "sgd"
    unmirrored: Sequence[int] = ()
    starts_at_shares: bool = False
    bf16: bool = False

    @classmethod
    def for_run(cls, block: Block, schedule: Schedule, axes: int, anatomy: Anatomy) -> "Recipe":
        """For patches of ``axes`` axes. A short run does not learn upside-down images either."""
        short = schedule.iterations <= LONGEST_SHORT_RUN
        unmirrored = anatomy.sided | anatomy.asymmetric if short else anatomy.sided
        mirrored = [axis for axis in range(axes) if axis - axes not in unmirrored]
        if block.mirror_axes is not None:
            mirrored = list(block.mirror_axes)
        adamw = block.optimizer == "adamw" or (block.optimizer == "auto" and short)
        return cls(
            "adamw" if adamw else "sgd",
            [axis for axis in range(axes) if axis not in mirrored],
            starts_at_shares=True,
            bf16=True,
        )

    @classmethod
    def of_checkpoint(cls, checkpoint: Mapping[str, Any]) -> "Recipe":
        """A run that recorded none was trained as stock nnU-Net trains."""
        return cls(**checkpoint["optimizer_state"].get(_RECORD, {}))

    def record(self) -> dict[str, Any]:
        """What to add to the optimiser's saved state."""
        return {_RECORD: asdict(self)}

    def precision(self, device: torch.device) -> str:
        if device.type == "cuda":
            return "fp16"
        return "bf16" if self.bf16 and bf16_on_cpu(device) else "fp32"

    def rotation(self, stock: tuple[float, float]) -> tuple[float, float]:
        """The range of the random rotations, in radians."""
        limit = min(stock[1], _SMALL_TURN)
        return (-limit, limit) if self.unmirrored else stock

    def mirror_axes(self, stock: Sequence[int] | None) -> tuple[int, ...] | None:
        """nnU-Net's predictor takes ``None`` for no axis, and fails on an empty tuple."""
        return tuple(axis for axis in stock or () if axis not in self.unmirrored) or None


class WarmedPolyLR(PolyLRScheduler):
    """nnU-Net's decay after a linear warm-up, and in every step, as a short run has few epochs."""

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Schedule) -> None:
        self.schedule = schedule
        super().__init__(optimizer, _ADAMW_RATE, schedule.iterations)

    def step(self, current_step: int | None = None) -> None:
        """nnU-Net calls this with the epoch's number."""
        self.seek(self.schedule.done_after(current_step or 0))

    def seek(self, iteration: int) -> None:
        warmed = min((iteration + 1) / (_WARM_UP * self.max_steps + 1), 1)
        self.initial_lr = _ADAMW_RATE * warmed
        super().step(min(iteration, self.max_steps))


def adamw(network: nn.Module, schedule: Schedule) -> tuple[torch.optim.AdamW, WarmedPolyLR]:
    """The optimiser of a short run, and its schedule."""
    # On a CPU, foreach is only a loop, which passes over each weight many times.
    kernel: Any = {"fused" if next(network.parameters()).is_cpu else "foreach": True}
    optimizer = torch.optim.AdamW(network.parameters(), _ADAMW_RATE, (0.9, 0.99), **kernel)
    return optimizer, WarmedPolyLR(optimizer, schedule)


@torch.no_grad()
def start_at_shares(heads: Iterable[nn.Module], targets: Iterable[Tensor], sigmoid: bool) -> None:
    """Set the biases of ``heads`` to the log odds of each class in a few batches' ``targets``.

    Otherwise the first steps are spent on silencing the small classes, which then stay silent.
    """
    biases = [head.bias for head in heads if isinstance(head.bias, Tensor)]
    classes = torch.arange(len(biases[0]), device=biases[0].device)
    pixels = labelled = torch.zeros_like(biases[0])
    for target in targets:
        if sigmoid:
            flat = target.transpose(0, 1).flatten(1)
            pixels, labelled = pixels + (flat == 1).sum(1), labelled + (flat >= 0).sum(1)
        else:
            counts = target.flatten().long().bincount(minlength=len(classes))[classes]
            pixels, labelled = pixels + counts, labelled + counts.sum()
    shares = average_over_ranks(pixels / labelled.clamp(min=1)).clamp(
        _LEAST_SHARE, 1 - _LEAST_SHARE
    )
    odds = shares.logit() if sigmoid else shares.log() - shares.log().mean()
    for bias in biases:
        bias.copy_(odds)
