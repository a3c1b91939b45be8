"""A plan as the text of a commented config. Users' names stay text in it."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import fields

from jinja2 import Environment, PackageLoader, StrictUndefined

from dfq_mm.data.planning.rules import Plan
from dfq_mm.data.storage.literals import write_literal
from dfq_mm.engine.datasets.multi_site import SplitSettings, plain

#: How many times a planned run validates.
VALIDATIONS = 5


def _comment(text: str) -> str:
    safe = "".join(letter if letter.isprintable() and letter != "{" else " " for letter in text)
    return textwrap.fill(safe, 100, initial_indent="# ", subsequent_indent="# ")


def config_text(
    plan: Plan, split: SplitSettings, sites: Sequence[str], budget: str, validation_cases: int
) -> str:
    """``sites`` are those that were measured, and ``validation_cases`` is the most to sample."""
    templates = Environment(
        loader=PackageLoader("dfq_mm.engine", "auto"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=StrictUndefined,
    )
    templates.filters["python"] = lambda value, depth=1: write_literal(plain(value), depth)
    templates.filters["comment"] = _comment
    stated = {
        field.name: getattr(split, field.name)
        for field in fields(split)
        if getattr(split, field.name) != field.default or field.name == "target_site"
    }
    template = templates.get_template("config.py.j2")
    validation = {"interval": math.ceil(plan.steps / VALIDATIONS), "cases": validation_cases}
    return template.render(plan=plan, split=stated, sites=sites, budget=budget, val=validation)
