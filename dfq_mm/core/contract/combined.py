"""A list of methods as one training step, with the state that it trains, saves and resumes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import distributed, nn

from dfq_mm.core.contract.method import Method, Terms, build_method, method_class
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.contract.replicas import Replica
from dfq_mm.core.episodes.fast_weights import run_through
from dfq_mm.core.episodes.tasks import MixedTasks
from dfq_mm.core.ranks import average_over_ranks, is_distributed
from dfq_mm.core.settings import keys_of

FORMAT_VERSION = 1
Spec = str | type | Mapping[str, Any]
"""A method's name or class, or ``dict(type=NAME, **settings)``."""


def as_list(specs: Sequence[Spec] | Spec | None) -> list[Any]:
    """A list, from one method alone too, and from names joined by commas."""
    if isinstance(specs, str):
        return [name.strip() for name in specs.strip("[]").split(",") if name.strip()]
    return list(specs) if isinstance(specs, Sequence) else [] if specs is None else [specs]


def class_and_settings(spec: Spec) -> tuple[type[Method], dict[str, Any]]:
    settings = dict(spec) if isinstance(spec, Mapping) else {"type": spec}
    if "type" not in settings:
        raise ValueError(f"{spec} has no type. Write a method as dict(type='MixStyle')")
    return method_class(settings.pop("type")), settings


def _build(spec: Spec, defaults_by_method: Mapping[str, Mapping[str, Any]]) -> Method:
    """A resumed run's recorded default fills each setting that is left out or ``None``."""
    kind, settings = class_and_settings(spec)
    keys = keys_of(kind)
    for key, default in defaults_by_method.get(kind.__name__, {}).items():
        # A subclass may fix what its parent takes as a setting.
        if settings.get(key) is None and (keys is None or key in keys):
            settings[key] = default
    return build_method(kind, settings)


class Methods(nn.ModuleDict):
    """What a host runs. Every mistake in the list is a ``ValueError`` before the first step.

    Args:
        specs: the methods, in the order in which they act.
        saved: to resume, what ``record`` gave. A stored one goes through ``upgraded_record``.

    Attributes:
        owner, chooser: the name of the method that overrides ``passes``, and of the one that sets
            the final weights, or ``None``.
    """

    def __init__(self, specs: Sequence[Spec], saved: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        if saved and saved["format_version"] > FORMAT_VERSION:
            raise ValueError("the checkpoint was written by a newer dfq-mm. Upgrade to resume it")
        self._saved = saved
        for method in (_build(spec, saved["defaults"] if saved else {}) for spec in specs):
            if type(method).__name__ in self:
                raise ValueError(f"{type(method).__name__} is among the methods twice. Keep one")
            self[type(method).__name__] = method
        if saved and list(saved["defaults"]) != list(self):
            raise ValueError(
                f"the run began with the methods {list(saved['defaults'])}, not {list(self)}. "
                "Repeat the first run's settings, or start a new run"
            )
        self.owner = self._only("decide how the network is run", lambda m: m.owns_passes)
        self.chooser = self._only("set the final weights", lambda m: m.chooses_weights)

    @property
    def each(self) -> list[Method]:
        return list(self.values())  # type: ignore[arg-type]

    def _only(self, job: str, does: Callable[[Method], object]) -> str | None:
        names = [type(method).__name__ for method in self.each if does(method)]
        if len(names) > 1:
            raise ValueError(f"{' and '.join(names)} cannot be combined: both {job}. Keep one")
        return names[0] if names else None

    def batches(self, sites: int, size: int) -> MixedTasks | None:
        """The episodes that a method asks for, if one does."""
        for method in self.each:
            if sites < method.least_sites:
                needed = {2: "two"}.get(method.least_sites, method.least_sites)
                raise ValueError(
                    f"{type(method).__name__} needs {needed} source sites or more, but there is "
                    f"{sites}. Add a site, or train without it"
                )
        name = self._only("compose the batch", lambda m: m.batches(sites, size))
        if name and self.owner not in (None, name):
            raise ValueError(
                f"{name} and {self.owner} cannot be combined: the first needs its episodes whole, "
                "and the second decides how the network is run. Keep one"
            )
        return self[name].batches(sites, size) if name else None  # type: ignore[operator]

    def check_task(self, task: str) -> None:
        """Refuse a method that does not suit ``"segmentation"`` or ``"classification"``."""
        for name, method in zip(self, self.each, strict=True):
            if task not in method.tasks:
                raise ValueError(f"{name} is for {method.tasks[0]}, and this is {task}")

    def attach(self, net: Net, optimizer: Any) -> None:
        """Join the methods to the network and to the optimiser, after both have been resumed."""
        self.check_task(net.task)
        self._net, self._optimizer = net, optimizer
        # The network's own random numbers stay those of a run without methods.
        with torch.random.fork_rng(devices=[]):
            for name, method in zip(self, self.each, strict=True):
                try:
                    method.attach(net)
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from error
        self.to(net.example.device)
        self._trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if self._saved:
            self._resume(self._saved["state"], self._saved["moments"])
        if self._trained and type(optimizer).__name__ == "ZeroRedundancyOptimizer":
            raise ValueError(
                "ZeRO cannot optimise a method's own parameters. Use its optimizer_type"
            )
        self._join_groups()
        if is_distributed():
            for tensor in (*self.parameters(), *self.buffers()):
                distributed.broadcast(tensor.data, 0)
            for parameter in self._trained:
                parameter.register_post_accumulate_grad_hook(_average_gradient)

    def _join_groups(self) -> None:
        """Put the methods' parameters in the optimiser, for its schedule, clipping and scaler.

        A replica goes with its original, and any other parameter into the last group.
        """
        groups = self._optimizer.param_groups
        group_of = {parameter: group for group in groups for parameter in group["params"]}
        for replica in (module for module in self.modules() if isinstance(module, Replica)):
            for original, copy in replica.weights().items():
                group_of[copy] = group_of.get(original, groups[-1])
        for parameter in self._trained:
            group_of.get(parameter, groups[-1])["params"].append(parameter)

    def describe(self) -> str:
        """The methods and the episode, for the log."""
        names = [
            name + "".join(f", {key} {value}" for key, value in method.defaults_in_use.items())
            for name, method in zip(self, self.each, strict=True)
        ]
        text = f"Methods: {'; '.join(names)}."
        if shape := self._net.episode:
            text += (
                f" An episode is {shape.samples_per_site} from each of {shape.train_sites} "
                f"meta-train sites, and {shape.meta_test_size} meta-test."
            )
        return " ".join(filter(None, [text, *(method.describe(self._net) for method in self.each)]))

    def detach(self) -> None:
        """Leave the network and the optimiser as the host made them."""
        self._net.undo.close()
        trained = set(self._trained)
        for group in self._optimizer.param_groups:
            group["params"][:] = [p for p in group["params"] if p not in trained]
        for parameter in trained:
            self._optimizer.state.pop(parameter, None)
        self._trained = []

    def _resume(self, state: Mapping[str, Any], moments: Sequence[Mapping[str, Any]]) -> None:
        if mismatched := state.keys() ^ self.state_dict().keys():
            name = min(mismatched).partition(".")[0]
            raise ValueError(
                f"the run began with {name} in another form, or its checkpoint was saved without "
                "the optimiser. Repeat the first run's settings, or start a new run"
            )
        self.load_state_dict(state)
        for parameter, moment in zip(self._trained, moments, strict=True):
            self._optimizer.state[parameter] = {
                key: value.to(parameter.device) if getattr(value, "ndim", 0) else value
                for key, value in moment.items()
            }

    def record(self) -> dict[str, Any]:
        """What resuming needs beside the host's own checkpoint: tensors and plain data."""
        return {
            "format_version": FORMAT_VERSION,
            "defaults": {type(method).__name__: method.defaults_in_use for method in self.each},
            "state": dict(self.state_dict()),
            "moments": [
                dict(self._optimizer.state.get(parameter, {})) for parameter in self._trained
            ],
        }

    def without_own(self, optimizer_state: Mapping[str, Any]) -> dict[str, Any]:
        """The optimiser's ``state_dict`` as a stock one would have saved it."""
        if not self._trained:
            return dict(optimizer_state)
        trained, groups = set(self._trained), []
        for saved, live in zip(
            optimizer_state["param_groups"], self._optimizer.param_groups, strict=True
        ):
            count = sum(parameter not in trained for parameter in live["params"])
            groups.append({**saved, "params": saved["params"][:count]})
        host_keys = {key for group in groups for key in group["params"]}
        state = {key: value for key, value in optimizer_state["state"].items() if key in host_keys}
        return {**optimizer_state, "state": state, "param_groups": groups}

    def terms(self, batch: Batch, wrapper: nn.Module) -> Terms:
        """One step's terms. ``wrapper`` is the network as the host has wrapped it."""
        net, objective = self._net, _Objective(self._net, self)
        with net.stepping():
            for method in self.each:
                batch = method.prepare(net, batch)
            owner: Any = self[self.owner] if self.owner else None
            return run_through(
                wrapper, lambda: owner.passes(net, batch, objective) if owner else objective(batch)
            )

    def after_step(self, iteration: int) -> None:
        """Call after each update, with the number of iterations done."""
        self._net.iteration = iteration
        for method in self.each:
            method.after_step(self._net)
        for method in self.each if iteration == self._net.iterations else ():
            method.finish(self._net)


def _average_gradient(parameter: torch.Tensor) -> None:
    assert parameter.grad is not None
    average_over_ranks(parameter.grad)


class _Objective:
    def __init__(self, net: Net, methods: Methods) -> None:
        self.net, self.methods = net, methods

    def __call__(self, batch: Batch) -> Terms:
        terms = {"task": self.net.task_loss(batch.inputs, batch.labels, batch.samples)}
        self.net.latest_loss = terms["task"].detach() - self.net.least_loss
        for method in self.methods.each:
            with self.net.keeping_taps():
                added = method.losses(self.net, batch)
            if twice := added.keys() & terms.keys():
                raise ValueError(f"{type(method).__name__} adds a second term called {min(twice)}")
            terms |= added
        return terms

    def parameters(self) -> Iterator[nn.Parameter]:
        yield from self.net.module.parameters()
        yield from self.methods.parameters()
