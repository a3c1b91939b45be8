"""ETTA-SE as an mmengine training loop."""

import inspect
from collections.abc import Mapping
from typing import Any

from mmengine.registry import LOOPS

from dfq_mm.core.contract.combined import as_list
from dfq_mm.core.methods.etta import ETTA
from dfq_mm.engine.loop.loops import SiteTrainLoop


def take_etta_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Remove ``ETTA``'s arguments from ``EpisodicTrainLoop``'s, and return them."""
    return {name: options.pop(name) for name in inspect.signature(ETTA).parameters.keys() & options}


def with_etta(options: Mapping[str, Any]) -> dict[str, Any]:
    """``EpisodicTrainLoop``'s arguments as ``SiteTrainLoop`` takes them."""
    others = dict(options)
    etta = {"type": ETTA, **take_etta_settings(others)}
    return others | {"methods": [*as_list(others.get("methods")), etta]}


@LOOPS.register_module()
class EpisodicTrainLoop(SiteTrainLoop):
    """``SiteTrainLoop`` with ``ETTA`` among its methods.

    Args:
        runner, dataloader: the runner passes them.
        **options: the ``ETTA`` method's settings, and ``SiteTrainLoop``'s arguments.
    """

    def __init__(
        self, runner: Any, dataloader: Any, classifier: str | None = None, **options: Any
    ) -> None:
        super().__init__(runner, dataloader, classifier=classifier, **with_etta(options))
