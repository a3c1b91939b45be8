"""Finding which parts of a network lead to an output, and removing the others."""

from collections.abc import Callable, Collection, Iterable

from torch import Tensor, nn


def parameters_behind(outputs: Iterable[Tensor]) -> set[Tensor]:
    """The parameters that ``outputs`` were computed from, by autograd's graph."""
    waiting, seen = [output.grad_fn for output in outputs], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _drop(module: nn.Module, used: Collection[Tensor]) -> None:
    for name, child in reversed(list(module.named_children())):
        parameters = list(child.parameters())
        is_used = any(parameter in used for parameter in parameters)
        if is_used or not parameters or isinstance(child, nn.ModuleList):
            _drop(child, used)
        elif isinstance(module, nn.ModuleList) and child is module[-1]:
            del module[-1]
        else:
            setattr(module, name, nn.Identity())


def drop_unused(network: nn.Module, used: Collection[Tensor], run: Callable[[], object]) -> None:
    """Remove each part with parameters of which none is ``used``, unless ``run`` then fails."""
    children = {module: dict(module._modules) for module in network.modules()}
    _drop(network, used)
    try:
        run()
    except Exception:  # A network with parallel branches, such as HRNet, may need them all.
        for module, earlier in children.items():
            module._modules = earlier
