"""An optimiser of a method's own, for a loss that must not share the task's moments."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dfq_mm.core.precision import without_autocast
from dfq_mm.core.ranks import average_over_ranks


class SecondAdam(nn.Module):
    """Adam at a constant rate, beside the host's optimiser. As a method's attribute it is resumed.

    Args:
        parameters: any, the network's included.
        rate: the learning rate.
        clip: each tensor's gradient is clipped to this norm.
    """

    def __init__(self, parameters: Iterable[Tensor], rate: float, clip: float) -> None:
        super().__init__()
        self.clip = clip
        self._trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._gradients = [torch.zeros_like(parameter) for parameter in self._trained]
        self._adam = torch.optim.Adam(self._trained, rate)
        # A tensor, since a captured step has to count its passes without running any Python.
        self._passes = self._trained[0].new_zeros(())

    def minimise(self, loss: Tensor, scale: Tensor | None) -> None:
        """In ``passes``: note the gradient of ``loss``, which the host must then get detached."""
        factor = 1.0 if scale is None else scale
        with without_autocast(loss):
            gradients = torch.autograd.grad(
                loss * factor, self._trained, retain_graph=True, allow_unused=True
            )
        for total, gradient in zip(self._gradients, gradients, strict=True):
            if gradient is not None:
                total += gradient / factor
        self._passes += 1

    def step(self) -> None:
        """In ``after_step``: update by the mean of what was noted, unless it overflowed."""
        norms = []
        for gradient in self._gradients:
            norms.append(average_over_ranks(gradient.div_(self._passes)).norm())
            gradient *= self.clip / norms[-1].clamp(min=self.clip)
        if torch.stack(norms).isfinite().all():
            host_gradients = [parameter.grad for parameter in self._trained]
            self._set_gradients(self._gradients)
            self._adam.step()
            self._set_gradients(host_gradients)
        torch._foreach_zero_([*self._gradients, self._passes])

    def _set_gradients(self, gradients: Iterable[Tensor | None]) -> None:
        for parameter, gradient in zip(self._trained, gradients, strict=True):
            parameter.grad = gradient

    def get_extra_state(self) -> dict[str, Any]:
        return self._adam.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state)
