"""Finding modules and feature maps in a network that we did not write."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

# A stem divides each of two axes by 4. A module that shrinks its input more holds several stages.
_LARGEST_SHRINKAGE = 16


def named_module(network: nn.Module, name: str) -> nn.Module:
    """A submodule by its dotted name; a wrong name is answered with the nearby ones."""
    try:
        return network.get_submodule(name)
    except AttributeError:
        names = [other for other, _ in network.named_modules() if other]
        parent = name
        while parent and parent not in names:
            parent = parent.rpartition(".")[0]
        nearby = [other for other in names if other.rpartition(".")[0] == parent]
        raise ValueError(
            f"the model has no module {name!r}. It has: {', '.join(nearby or [parent])}"
        ) from None


def channels_first(features: Tensor) -> Tensor:
    """A view as ``[B, C, *spatial]``. Three axes are tokens ``[B, N, C]``; this undoes itself."""
    return features.mT if features.dim() == 3 else features


def feature_maps(output: Any) -> list[Tensor]:
    """All the floating-point tensors in a module's output, as ``[B, C, *spatial]``."""
    if isinstance(output, Tensor):
        shaped = output.unsqueeze(-1) if output.dim() < 3 else channels_first(output)
        return [shaped] if output.is_floating_point() else []
    if isinstance(output, Mapping):
        output = list(output.values())
    parts = output if isinstance(output, list | tuple) else ()
    return [features for part in parts for features in feature_maps(part)]


def finest_first(maps: Iterable[Tensor]) -> list[Tensor]:
    """Feature maps by resolution. A U-Net's backbone gives them deepest first."""
    return sorted(maps, key=lambda features: -features.shape[2:].numel())


def deepest(output: Any) -> Tensor:
    """The coarsest feature map in an encoder's output."""
    return finest_first(feature_maps(output))[-1]


def _positions(value: Any) -> int:
    is_map = isinstance(value, Tensor) and value.dim() > 2
    return channels_first(value)[0, 0].numel() if is_map else 0


@dataclass
class _Call:
    module: nn.Module
    positions_in: int
    positions_out: int = 0
    inner: list["_Call"] = field(default_factory=list)

    def trunk(self) -> Iterator["_Call"]:
        """The outermost calls within this one that each give one feature map."""
        for call in self.inner:
            whole = call.positions_in <= call.positions_out * _LARGEST_SHRINKAGE or not call.inner
            yield from [call] if call.positions_out > 1 and whole else call.trunk()


def find_stages(encoder: nn.Module, run: Callable[[], object]) -> list[nn.Module]:
    """The module that ends each resolution on the encoder's way down, when ``run`` calls it."""
    open_calls = [_Call(encoder, 0)]

    def enter(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        open_calls.append(_Call(module, _positions(inputs[0]) if inputs else 0))

    def leave(_module: nn.Module, _inputs: Any, output: Any) -> None:
        call = open_calls.pop()
        call.positions_out = _positions(output)
        open_calls[-1].inner.append(call)

    with ExitStack() as hooks:
        for module in list(encoder.modules())[1:]:
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        run()
    stages: dict[int, nn.Module] = {}
    for call in open_calls[0].trunk():
        # A backbone that holds a decoder comes up again.
        if call.positions_out <= min(stages, default=call.positions_out):
            stages[call.positions_out] = call.module
    return list(stages.values())
