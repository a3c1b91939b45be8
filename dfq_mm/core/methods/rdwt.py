"""DFQ's whitening loss (Bi et al., AAAI 2024) on any network."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, StrictInt
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dfq_mm.core.contract.hooks import Hooked
from dfq_mm.core.contract.method import Method, Terms
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.contract.stages import feature_maps, finest_first, named_module
from dfq_mm.core.settings import checked
from dfq_mm.core.whitening import WhiteningSettings

# No later layer changes these modules' outputs in place, so they need no copy.
_ENCODERS = ("backbone", "encoder")


class RDWT(Method):
    """Adds the whitening term of Eq. 14. Beside ``DFQHead`` it replaces the head's own.

    Args:
        weight: λ, by default the paper's 1e-4. The term is proportional to it.
        stages: which of the feature maps, counted from 0; by default all.
        modules: the names of the modules that give the feature maps; by default the encoder.
        kind: ``"rdwt"``, or ``"dwt"`` for Eq. 4.
        reduction: see ``WhiteningSettings``. By default ``"relative"``, which at the default weight
            is at most a tenth of the task loss on any network. The paper's is ``"sum"``.
    """

    @checked
    def __init__(
        self,
        weight: NonNegativeFloat | None = None,
        stages: Sequence[StrictInt] | StrictInt | None = None,
        modules: str | Sequence[str] | None = None,
        kind: Literal["rdwt", "dwt"] = "rdwt",
        reduction: Literal["relative", "scaled", "sum", "mean"] | None = None,
    ) -> None:
        super().__init__()
        self.settings = WhiteningSettings(
            WhiteningSettings.weight if weight is None else weight,
            [stages] if isinstance(stages, int) else stages,
            kind,
            reduction or "relative",
        )
        self.names = [modules] if isinstance(modules, str) else list(dict.fromkeys(modules or ()))

    @property
    def defaults_in_use(self) -> dict[str, Any]:
        return {"reduction": self.settings.reduction}

    def attach(self, net: Net) -> None:
        self.watch(
            net, self.names or [n for n, m in net.module.named_modules() if m is net.encoder]
        )
        with net.stepping():
            net.rehearse()
            self.features()

    def watch(self, net: Hooked, names: Sequence[str]) -> None:
        """Take the place of any head's own term, and watch the modules of those names."""
        for head in net.module.modules():
            if isinstance(settings := getattr(head, "whitening", None), WhiteningSettings):
                net.undo.callback(setattr, head, "whitening", settings)
                vars(head)["whitening"] = replace(settings, weight=0)
        self.taps = {
            name: net.watch(named_module(net.module, name), copy=name not in _ENCODERS)
            for name in names
        }

    def features(self) -> list[Tensor]:
        """The feature maps of the network's latest pass."""
        maps = {name: feature_maps(tap.output) for name, tap in self.taps.items()}
        if silent := [name for name in maps if not maps[name]]:
            raise ValueError(
                f"{', '.join(silent)} gave no features in the forward pass. "
                "Name a module that is called, not a list of modules"
            )
        features = [stage for stages in maps.values() for stage in finest_first(stages)]
        chosen = self.settings.chosen_stages(len(features))
        if self.settings.active and all(features[i][0, 0].numel() == 1 for i in chosen):
            raise ValueError(
                f"{', '.join(maps)} gives one vector for each sample, which has no correlation to "
                "reduce. Set modules to layers that give feature maps"
            )
        return features

    def losses(self, net: Net, batch: Batch) -> Terms:
        if not self.settings.active:
            return {}
        features, loss = self.features(), partial(self.settings.loss, task_loss=net.latest_loss)
        if not net.fills_memory:
            return {self.settings.kind: loss(features)}
        # The loss keeps fp32 copies of the largest feature maps. Recomputing them in the backward
        # pass, half a batch at a time, keeps within the memory that the batch was sized for.
        halves = [
            checkpoint(loss, half, use_reentrant=False) * len(half[0])
            for half in zip(*(stage.chunk(2) for stage in features), strict=True)
        ]
        return {self.settings.kind: torch.stack(halves).sum() / len(features[0])}
