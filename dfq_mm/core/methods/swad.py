"""SWAD, or dense weight averaging (Cha et al., NeurIPS 2021)."""

import itertools
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.optim.swa_utils import update_bn

from dfq_mm.core.contract.method import Method
from dfq_mm.core.contract.net import Net
from dfq_mm.core.settings import checked


@dataclass
class Valley:
    """Adds up the stretches of training that lie in the validation loss's valley.

    It opens at the first loss that is the lowest of the ``opening`` that start with it, and closes
    when ``closing`` in a row exceed ``tolerance`` times the mean of those.

    Attributes:
        waiting: stretches whose place is undecided, as their summed weights, steps and loss.
        total, steps: the same for all stretches known to be inside.
    """

    opening: int
    closing: int
    tolerance: float
    threshold: float | None = None
    waiting: list[tuple[Tensor, int, float]] = field(default_factory=list)
    total: Tensor | float = 0.0
    steps: int = 0

    @property
    def closed(self) -> bool:
        return self.threshold is not None and len(self.waiting) >= self.closing

    def add(self, total: Tensor, steps: int, loss: float) -> None:
        """Take a stretch's summed weights, and the validation loss at its end."""
        self.waiting.append((total, steps, loss))
        if self.threshold is None:
            self.waiting = self.waiting[-self.opening :]
            losses = [stretch[2] for stretch in self.waiting]
            if len(losses) < self.opening or losses[0] > min(losses):
                return
            self.threshold = self.tolerance * sum(losses) / len(losses)
        while any(stretch[2] <= self.threshold for stretch in self.waiting):
            total, steps, _ = self.waiting.pop(0)
            self.total, self.steps = self.total + total, self.steps + steps

    def average(self) -> Tensor:
        """The mean weights; if the loss fell to the end, those of the last stretch."""
        total, steps = (self.total, self.steps) if self.steps else self.waiting[-1][:2]
        return torch.as_tensor(total) / steps


class SWAD(Method):
    """Ends with the mean of every step's weights within the valley of source validation loss.

    Training runs on after the valley closes, where the authors stop it.

    Args:
        every: steps between validations; by default a twentieth of the run, and at most 100.
        opening, closing, tolerance: see ``Valley``.
        norm_batches: over which BatchNorm's statistics are recomputed; at most a tenth of the run.
    """

    chooses_weights = True

    @checked
    def __init__(
        self,
        every: PositiveInt | None = None,
        opening: PositiveInt = 3,
        closing: PositiveInt = 6,
        tolerance: Annotated[float, Field(ge=1)] = 1.3,
        norm_batches: PositiveInt = 500,
    ) -> None:
        super().__init__()
        self.every, self.norm_batches = every, norm_batches
        self.valley = Valley(opening, closing, tolerance)
        self.steps = 0

    def attach(self, net: Net) -> None:
        if not net.validates:
            raise ValueError("it needs validation cases of the source sites. Set val_fraction")
        self.total: Tensor
        self.register_buffer("total", torch.zeros_like(_as_vector(net)))

    @torch.no_grad()
    def after_step(self, net: Net) -> None:
        if self.valley.closed:
            return
        self.total += _as_vector(net)
        self.steps += 1
        every = self.every or min(max(net.iterations // 20, 1), 100)
        if self.steps == every or net.iteration == net.iterations:
            total = self.total.to("cpu", copy=True)
            self.valley.add(total, self.steps, net.validation_loss())
            self.total.zero_()
            self.steps = 0

    @torch.no_grad()
    def finish(self, net: Net) -> None:
        trained = _trained(net)
        means = self.valley.average().split([parameter.numel() for parameter in trained])
        for parameter, mean in zip(trained, means, strict=True):
            parameter.copy_(mean.view(parameter.shape))
        count = min(self.norm_batches, max(net.iterations // 10, 5))
        # update_bn resets frozen layers too, which no batch then fills again.
        frozen = [m for m in net.module.train().modules() if not m.training]
        saved = [(buffer, buffer.clone()) for m in frozen for buffer in m.buffers(recurse=False)]
        update_bn((b.inputs for b in itertools.islice(net.batches("train"), count)), net.module)
        for buffer, value in saved:
            buffer.copy_(value)

    def get_extra_state(self) -> dict[str, Any]:
        return {"steps": self.steps, "valley": asdict(self.valley)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.steps, self.valley = state["steps"], Valley(**state["valley"])
        # A host may have loaded its whole checkpoint to the device.
        self.valley.total = torch.as_tensor(self.valley.total).cpu()
        self.valley.waiting = [(total.cpu(), n, loss) for total, n, loss in self.valley.waiting]


def _as_vector(net: Net) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in _trained(net)])


def _trained(net: Net) -> list[Tensor]:
    return [parameter for parameter in net.module.parameters() if parameter.requires_grad]
