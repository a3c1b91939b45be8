"""The settings that methods train with, as plain data. No method is built or imported."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from dfq_mm.core.contract.combined import Spec, as_list
from dfq_mm.core.contract.earlier_defaults import EARLIER_DEFAULTS
from dfq_mm.core.contract.method import Method, method_class


def _shipped(name: str) -> type[Method] | None:
    """Our method of that name. A dotted name may come from a stored file, so is never imported."""
    if name.replace("-", "").isidentifier():
        with suppress(ValueError):
            kind = method_class(name)
            return kind if kind.__module__.startswith("dfq_mm.") else None
    return None


def as_recorded(spec: Spec, defaults: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """One of our methods with the defaults of an earlier run written out.

    ``defaults`` is that entry of the run's ``Methods.record``. Stated settings stay, except where
    they only repeat the signature.
    """
    stated = dict(spec) if isinstance(spec, Mapping) else {"type": spec}
    if (kind := _shipped(str(stated.get("type")))) is None:
        return stated
    arguments = inspect.signature(kind).parameters
    earlier = {**EARLIER_DEFAULTS.get(kind.__name__, {}), **defaults.get(kind.__name__, {})}
    changed = {
        key: value
        for key, value in stated.items()
        if key not in arguments
        or value != arguments[key].default
        or (key in earlier and value is not None)
    }
    return {
        **{key: earlier[key] for key in earlier if key in arguments},
        **changed,
        "type": kind.__name__,
    }


def settings_by_method(
    specs: Sequence[Spec] | Spec | None, defaults: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """``methods`` lists the names in their order, and each name has its settings."""
    written = [as_recorded(spec, defaults) for spec in as_list(specs)]
    names = [str(settings.pop("type", None)) for settings in written]
    return {"methods": names, **dict(zip(names, written, strict=True))}
