"""The whitening loss as a hook, for any loop and any model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from dfq_mm.core.contract.hooks import Hooked
from dfq_mm.core.contract.method import build_method
from dfq_mm.core.methods.rdwt import RDWT
from dfq_mm.data.errors import InputError, as_input_error
from dfq_mm.engine.checkpoints.saved_config import WHITENING_DEFAULTS
from dfq_mm.engine.host.tasks import overriding, unwrapped


@HOOKS.register_module()
class RDWTLossHook(Hook):
    """Adds the ``RDWT`` method's term, as ``loss_rdwt``, to the losses that the model returns.

    The term is computed inside the model's own forward pass, so AMP, gradient accumulation and DDP
    treat it as any other. The arguments are that method's.
    """

    def __init__(
        self,
        weight: float | None = None,
        stages: Sequence[int] | None = None,
        modules: str | Sequence[str] = ("backbone",),
        kind: str = "rdwt",
        reduction: str | None = None,
    ) -> None:
        stated = dict(weight=weight, stages=stages, modules=modules, kind=kind, reduction=reduction)
        self._stated = {name: value for name, value in stated.items() if value is not None}
        self.method: Any = build_method(RDWT, self._stated)

    def before_train(self, runner: Any) -> None:
        hooks = sum(isinstance(hook, RDWTLossHook) for hook in runner.hooks)
        if hooks + ("RDWT" in getattr(runner.train_loop, "methods", ())) > 1:
            raise InputError(
                "the config has two RDWTLossHooks, or one beside the RDWT method. "
                "Give one of them all the modules."
            )
        if runner.iter > 0:
            defaults = runner.message_hub.get_info(WHITENING_DEFAULTS, {})
            self.method = build_method(RDWT, {**defaults, **self._stated})
        runner.message_hub.update_info(WHITENING_DEFAULTS, self.method.defaults_in_use)
        model = self._model = unwrapped(runner.model)
        self._net = Hooked(model)
        with as_input_error("RDWTLossHook: "):
            self.method.watch(self._net, self.method.names)
        if self.method.settings.active:
            forward = partial(self._forward, model.forward)
            self._net.undo.enter_context(overriding(model, "forward", forward))

    def after_train(self, runner: Any) -> None:
        self._net.undo.close()

    def _forward(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("mode", args[2] if len(args) > 2 else None) != "loss":
            return stock(*args, **kwargs)
        with self._net.stepping():
            losses = stock(*args, **kwargs)
            task_loss, _ = self._model.parse_losses(losses)
            with as_input_error("RDWTLossHook: "):
                features = self.method.features()
            return {**losses, "loss_rdwt": self.method.settings.loss(features, task_loss)}
