"""Forward hooks that act in training steps alone, and all come off together."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


class Tap:
    """A module's ``input`` and ``output`` in the step's latest pass, or ``None`` before one."""

    input: Any = None
    output: Any = None


class Hooked:
    """A network, with the hooks that methods have added to it.

    Attributes:
        module: the host's own network, without a DDP or compiling wrapper.
        undo: put here whatever else has to be undone when training ends.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.undo = ExitStack()
        self._stepping = False
        self._taps: list[Tap] = []

    def hook(self, module: nn.Module, function: Callable[[Any, Any], Any]) -> None:
        """Call ``function(input, output)`` after ``module`` in training steps, and only there.

        A result other than ``None`` replaces the output.
        """

        def in_steps(_module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
            return function(inputs[0] if inputs else None, output) if self._stepping else None

        # The hook stays in place, because torch.compile does not notice one that comes and goes.
        self.undo.enter_context(module.register_forward_hook(in_steps))

    def watch(self, module: nn.Module, copy: bool = False) -> Tap:
        """Keep what passes through ``module``, for ``Method.losses`` to read.

        Ask for a ``copy`` of an output that an in-place ReLU or residual sum may change later.
        """
        tap = Tap()

        def keep(input_: Any, output: Any) -> None:
            tap.input = input_
            tap.output = tree_map_only(Tensor, Tensor.clone, output) if copy else output

        self.hook(module, keep)
        self._taps.append(tap)
        return tap

    @contextmanager
    def keeping_taps(self) -> Iterator[None]:
        """A context after which the taps hold what they held before, whatever passes it makes."""
        saved = [(tap, tap.input, tap.output) for tap in self._taps]
        yield
        for tap, input_, output in saved:
            tap.input, tap.output = input_, output

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """A context in which the hooks act. Nothing that they kept outlives it."""
        self._stepping = True
        try:
            yield
        finally:
            self._stepping = False
            for tap in self._taps:
                tap.input = tap.output = None
