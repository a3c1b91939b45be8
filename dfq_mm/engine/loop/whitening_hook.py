"""The whitening loss for any segmentor or classifier."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from torch import Tensor, nn

from dfq_mm.core import WhiteningSettings
from dfq_mm.data.errors import InputError
from dfq_mm.engine.host.tasks import named_module, unwrapped


def _feature_maps(output: Any) -> list[Tensor]:
    """A module's outputs as ``[B, C, *spatial]``. Three axes are tokens, ``[B, N, C]``."""
    if isinstance(output, Tensor):
        if not output.is_floating_point():
            return []
        return [
            output.unsqueeze(-1) if output.dim() < 3 else output.mT if output.dim() == 3 else output
        ]
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return [found for part in output for found in _feature_maps(part)]
    return []


@HOOKS.register_module()
class RDWTLossHook(Hook):
    """Adds ``loss_rdwt`` to the losses that the model returns.

    The term is computed inside the model's own forward pass, so AMP, gradient accumulation and DDP
    treat it as any other. Beside ``DFQHead`` it replaces the head's own term.

    Args:
        weight: λ.
        stages: which of the feature maps, counted from 0; by default all.
        modules: the names of the modules whose outputs are the feature maps, in order.
        kind: ``"rdwt"`` or ``"dwt"``.
        reduction: ``"sum"`` or ``"mean"`` over channel pairs.
    """

    def __init__(
        self,
        weight: float = 1e-4,
        stages: Sequence[int] | None = None,
        modules: str | Sequence[str] = ("backbone",),
        kind: str = "rdwt",
        reduction: str = "sum",
    ) -> None:
        self.settings = WhiteningSettings(weight, stages, kind, reduction)
        self.modules = [modules] if isinstance(modules, str) else list(dict.fromkeys(modules))
        self._outputs: dict[str, Any] = {}
        self._handles: list[Any] = []
        self._replaced: dict[Any, WhiteningSettings] = {}

    def before_train(self, runner: Any) -> None:
        if sum(isinstance(hook, RDWTLossHook) for hook in runner.hooks) > 1:
            raise InputError("custom_hooks has two RDWTLossHooks. Give one hook all the modules.")
        model = unwrapped(runner.model)
        for head in model.modules():
            own = getattr(head, "whitening", None)
            if isinstance(own, WhiteningSettings) and own.active:
                self._replaced[head], head.whitening = own, replace(own, weight=0)
                runner.logger.info(f"RDWTLossHook replaces the term of {type(head).__name__}.")
        if self.settings.active:
            for name in self.modules:
                self._handles.append(self._watch(name, named_module(model, name)))
            self._handles.append(model.register_forward_hook(self._add_loss, with_kwargs=True))

    def after_train(self, runner: Any) -> None:
        while self._handles:
            self._handles.pop().remove()
        for head, own in self._replaced.items():
            head.whitening = own
        self._replaced.clear()

    def _watch(self, name: str, module: nn.Module) -> Any:
        def keep(_module: nn.Module, _inputs: Any, output: Any) -> None:
            maps = _feature_maps(output)
            # A later in-place ReLU or residual sum would change an inner module's output.
            self._outputs[name] = maps if name == "backbone" else [part.clone() for part in maps]

        return module.register_forward_hook(keep)

    def _add_loss(self, _model: nn.Module, args: Any, kwargs: Any, losses: Any) -> Any:
        outputs, self._outputs = self._outputs, {}
        if kwargs.get("mode", args[2] if len(args) > 2 else None) != "loss":
            return None
        silent = [name for name in self.modules if not outputs.get(name)]
        if silent:
            raise InputError(
                f"RDWTLossHook: {', '.join(silent)} gave no features in the forward pass. "
                "Name a module that is called, not a list of modules."
            )
        features = [part for name in self.modules for part in outputs[name]]
        try:
            chosen = self.settings.chosen_stages(len(features))
        except ValueError as error:
            raise InputError(f"RDWTLossHook: {error}") from None
        if all(features[stage][0, 0].numel() == 1 for stage in chosen):
            raise InputError(
                f"RDWTLossHook: {', '.join(self.modules)} gives one vector for each sample, which "
                "has no correlation to reduce. Set modules to layers that give feature maps."
            )
        return {**losses, "loss_rdwt": self.settings.loss(features)}
