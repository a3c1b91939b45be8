"""ETTA-SE as an mmengine training loop."""

import inspect
from typing import Any

from mmengine.registry import LOOPS

from dfq_mm.core.contract.combined import as_list
from dfq_mm.core.methods.etta import ETTA
from dfq_mm.engine.loop.loops import SiteTrainLoop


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
        names = inspect.signature(ETTA).parameters.keys() & options.keys()
        etta = {"type": ETTA, **{name: options.pop(name) for name in names}}
        options["methods"] = [*as_list(options.get("methods")), etta]
        super().__init__(runner, dataloader, classifier=classifier, **options)
