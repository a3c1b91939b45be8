"""The ``type`` of a config's part, which may be a registered name, a dotted name or a class."""

import sys
from collections.abc import Mapping
from typing import Any

import mmengine.registry
from mmengine.config.lazy import LazyObject
from mmengine.registry import Registry

from dfq_mm.engine.host.tasks import Task

_HOSTS = ("dfq_mm", "mmengine", "mmcv", "mmseg", "mmpretrain", "torch")

#: The backbones that download their own weights while they are built.
HUB_BACKBONES = ("TIMMBackbone", "HuggingFaceBackbone", "PretrainedEncoder")


def type_name(part: Any) -> str:
    """The last word of a part's type, however that is given."""
    kind = part.get("type") if isinstance(part, Mapping) else None
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def imported(dotted: str) -> Any:
    """What a dotted name stands for, if its module has been imported. This imports nothing."""
    module, _, name = dotted.rpartition(".")
    return vars(sys.modules[module]).get(name) if module in sys.modules else None


def _registered_name(kind: Any, scope: str) -> str | None:
    roots = [root for root in vars(mmengine.registry).values() if isinstance(root, Registry)]
    for root in roots:
        scoped = root.children.get(scope, root)
        for registry in (scoped, root, *root.children.values()):
            names = [name for name, entry in registry.module_dict.items() if entry is kind]
            if names:
                name = kind.__name__ if kind.__name__ in names else names[0]
                reached = scoped.module_dict.get(name, root.module_dict.get(name)) is kind
                return name if reached else f"{registry.scope}.{name}"
    return None


def with_names(settings: Mapping[str, Any], task: str, scope: str) -> dict[str, Any]:
    """A config as plain data, in which each of the hosts' classes has its registered name.

    Any other type has its dotted name. mmengine's pure-Python style gives the classes
    themselves, and its checkpoints give dotted names.
    """

    def named(value: Any, key: str = "") -> Any:
        if isinstance(value, Mapping):
            return {name: named(item, name) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(named, value))
        is_named = callable(value) and hasattr(value, "__name__")
        if key not in ("type", "runner_type"):
            # A config gives this as the class when it is read, and as its name when it is saved.
            return LazyObject(value.__module__, value.__name__) if is_named else value
        text = f"{value.__module__}.{value.__name__}" if is_named else value
        if str(text).count(".") < 2 or text.partition(".")[0] not in _HOSTS:
            return text
        Task.load_host(task)
        # Ours go by their class's name, which outlasts a move to another module.
        unregistered = text.rpartition(".")[2] if text.startswith("dfq_mm.") else text
        return _registered_name(imported(text), scope) or unregistered

    return named(settings)
