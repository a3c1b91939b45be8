"""The contract of a training method, and finding one by its name."""

import pkgutil
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.episodes.tasks import MixedTasks
from dfq_mm.core.settings import check_keys, explain, keys_of

Terms = dict[str, Tensor]
"""Weighted loss terms by name. Their sum is minimised.

A run warns of a term that outweighs ``task``, unless its name starts with ``task_``.
"""


class Objective(Protocol):
    """One pass of the network over a batch, which gives ``task`` and every method's ``losses``."""

    def __call__(self, batch: Batch) -> Terms: ...

    def parameters(self) -> Iterator[nn.Parameter]:
        """Everything that the terms may depend on: the network's and the methods'."""


class Method(nn.Module):
    """A way of training that any host can run. Override what you need; all of it is optional.

    Settings are the arguments of ``__init__``. What a method trains for its own use is its
    parameters, made by the end of ``attach``: the host optimises them, averages their gradients
    across ranks, and saves and resumes its ``state_dict``. They never enter the network.

    ``prepare``, ``passes`` and ``losses`` may be recorded once and replayed, so they must not read
    a tensor's value, and they draw random numbers on the device.

    Attributes:
        least_sites: the source sites that it needs.
        tasks: those that it suits.
        chooses_weights: it sets the final weights, so validation must not pick earlier ones.
    """

    least_sites: int = 1
    tasks: ClassVar[tuple[str, ...]] = ("segmentation", "classification")
    chooses_weights: ClassVar[bool] = False

    def batches(self, sites: int, size: int) -> MixedTasks | None:
        """How to compose each batch from the sites. ``None`` leaves that to the host."""
        return None

    def attach(self, net: Net) -> None:
        """Add hooks and make heads. Raise ``ValueError`` to refuse this network."""

    def prepare(self, net: Net, batch: Batch) -> Batch:
        """Change the batch before any pass."""
        return batch

    def passes(self, net: Net, batch: Batch, objective: Objective) -> Terms:
        """Run the network other than once over the batch. One method in a list may do so."""
        return objective(batch)

    def losses(self, net: Net, batch: Batch) -> Terms:
        """Terms to add to the task loss, just after the network has passed over ``batch``."""
        return {}

    def after_step(self, net: Net) -> None:
        """After each update of the weights. This is plain Python, and is never recorded."""

    def finish(self, net: Net) -> None:
        """After the last update, before the last validation and checkpoint."""

    def describe(self, net: Net) -> str:
        """A sentence for the log, on what ``attach`` has chosen."""
        return ""

    @property
    def owns_passes(self) -> bool:
        """Whether it needs ``passes``. The network is then not compiled as a whole."""
        return type(self).passes is not Method.passes

    @property
    def second_order(self) -> bool:
        """Whether it differentiates through the network's gradient, which compiled code cannot."""
        return False

    @property
    def defaults_in_use(self) -> dict[str, Any]:
        """Settings that a resumed run keeps, whatever their defaults have become."""
        return {}


def _subclasses(kind: type[Method]) -> Iterator[type[Method]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _registered(name: str) -> type[Method]:
    """A shipped method wins over a namesake, and a redefined class over its earlier self."""
    imported = list(_subclasses(Method))
    matches = [kind for kind in imported if kind.__name__ == name] or [
        method_class(entry.value) for entry in entry_points(group="dfq_mm.methods", name=name)
    ]
    matches = [kind for kind in matches if kind.__module__.startswith("dfq_mm.")] or matches
    dotted = sorted({f"{kind.__module__}.{name}" for kind in matches})
    if len(dotted) > 1:
        raise ValueError(f"several methods are called {name}. Write one of {', '.join(dotted)}")
    if not matches:
        names = ", ".join(sorted({kind.__name__ for kind in imported}))
        raise ValueError(
            f"there is no method {name}. There are: {names}. "
            f"Name one of your own with its module, as my_module.{name}"
        )
    return matches[-1]


def method_class(name: str | type) -> type[Method]:
    """A method by its dotted name, or by its class's name alone.

    That is registered once its module is imported, or by a ``dfq_mm.methods`` entry point.
    """
    if isinstance(name, str):
        name = name.replace("-", "")  # As papers write RAM-DSIR and Epi-FCR.
        if name.isidentifier():
            return _registered(name)
    try:
        kind = pkgutil.resolve_name(name) if isinstance(name, str) else name
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"cannot import the method {name}: {error}. Install its module, or add the module's "
            "folder to PYTHONPATH"
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise ValueError(f"{name} is not a subclass of dfq_mm.core.Method")
    return kind


def build_method(kind: type[Method], settings: Mapping[str, Any], prefix: str = "") -> Method:
    """An instance, or a ``ValueError`` that names the setting, after ``prefix`` or the method."""
    prefix = prefix or f"{kind.__name__}."
    if (keys := keys_of(kind)) is not None:
        check_keys(settings, keys, prefix)
    try:
        return kind(**settings)
    except (TypeError, ValueError) as error:
        raise ValueError(explain(error, prefix)) from error
