"""Finding which parts of a network lead to an output, and removing the others."""

from collections.abc import Collection, Iterable

from torch import Tensor, nn


def parameters_behind(outputs: Iterable[Tensor]) -> set[Tensor]:
    """The parameters that ``outputs`` were computed from, by autograd's graph."""
    waiting, seen = [output.grad_fn for output in outputs], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def drop_unused(module: nn.Module, used: Collection[Tensor]) -> None:
    """Remove each part that has parameters, of which none is ``used``."""
    for name, child in reversed(list(module.named_children())):
        parameters = list(child.parameters())
        if not parameters or any(parameter in used for parameter in parameters):
            drop_unused(child, used)
        elif isinstance(module, nn.ModuleList) and child is module[-1]:
            del module[-1]
        else:
            setattr(module, name, nn.Identity())
