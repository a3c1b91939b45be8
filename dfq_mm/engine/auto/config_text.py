"""A plan as the text of a commented config. Users' names stay text in it."""

import json
import keyword
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dfq_mm.data.planning.rules import Plan
from dfq_mm.engine.datasets.multi_site import SplitSettings

_WIDTH = 70


def _python(value: Any, depth: int = 1) -> str:
    """A literal, over several lines if it is long."""
    if isinstance(value, str):
        # mmengine fills {{ ... }} in a config's text from its base and from the environment.
        return json.dumps(value, ensure_ascii=not value.isprintable()).replace("{", "\\x7b")
    if isinstance(value, Mapping):
        named = all(str(key).isidentifier() and str(key).isascii() for key in value)
        start, end = ("dict(", ")") if named and not _reserved(value) else "{}"
        keys = [f"{key}=" if end == ")" else f"{_python(key)}: " for key in value]
        items = [
            key + _python(item, depth + 1) for key, item in zip(keys, value.values(), strict=True)
        ]
    elif isinstance(value, list | tuple):
        start, end, items = "[", "]", [_python(item, depth + 1) for item in value]
    else:
        return repr(value)
    if sum(map(len, items)) < _WIDTH:
        return start + ", ".join(items) + end
    indent = "\n" + "    " * depth
    return start + "".join(f"{indent}    {item}," for item in items) + indent + end


def _reserved(keys: Mapping[str, Any]) -> bool:
    return any(map(keyword.iskeyword, keys))


def _comment(text: str) -> str:
    plain = "".join(letter if letter.isprintable() and letter != "{" else " " for letter in text)
    return textwrap.fill(plain, 100, initial_indent="# ", subsequent_indent="# ")


def config_text(plan: Plan, split: SplitSettings, sites: Sequence[str], budget: str) -> str:
    """``sites`` are those that were measured."""
    templates = Environment(
        loader=PackageLoader("dfq_mm.engine", "auto"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=StrictUndefined,
    )
    templates.filters |= {"python": _python, "comment": _comment}
    stated = {
        field.name: getattr(split, field.name)
        for field in fields(split)
        if getattr(split, field.name) != field.default or field.name == "target_site"
    }
    template = templates.get_template("config.py.j2")
    return template.render(plan=plan, split=stated, sites=sites, budget=budget)
