"""The page's file: a list of the cases, the scripts, and then each case's view on a line.

A browser shows the first case while it still reads the others, and decodes a view only to show it.
The page holds the only copy of the views, so a later batch reads them back from it.
"""

import re
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dfq_mm.data.storage.files import atomic_path
from dfq_mm.inference.page.views import View, shrunk

#: The most characters that all the views take, and that one does.
PAGE_SIZE, VIEW_SIZE = 100_000_000, 3_000_000
# The least confident cases are looked at most closely. So many have a quarter of a full page.
_DETAILED = 20
_VIEW_LINE = re.compile(rb'<script type="application/json" id="view-\d+">(.*)</script>')


def share_of_page(cases: int, place: int) -> int:
    """The characters for the view at a ``place`` in the list, of so many ``cases``."""
    equal, detailed = PAGE_SIZE // max(cases, 1), PAGE_SIZE // 4 // _DETAILED
    if equal >= detailed:
        return min(equal, VIEW_SIZE)
    others = (PAGE_SIZE - _DETAILED * detailed) // (cases - _DETAILED)
    return detailed if place < _DETAILED else others


def read_views(page: Path) -> dict[str, View]:
    """By the case's cell in the table's ``input`` column."""
    views = {}
    with suppress(FileNotFoundError), page.open("rb") as lines:
        for found in filter(None, map(_VIEW_LINE.match, lines)):
            with suppress(ValueError):
                view = View.model_validate_json(found[1])
                views[view.input] = view
    return views


def _within_size(views: Sequence[View]) -> list[View]:
    """Those furthest over their share give way. Each at least halves, to leave room for more."""
    views = list(views)
    shares = [share_of_page(len(views), place) for place in range(len(views))]
    excess = sum(view.size for view in views) - PAGE_SIZE
    for place, view in sorted(enumerate(views), key=lambda pair: shares[pair[0]] - pair[1].size):
        if excess > 0:
            try:
                views[place] = shrunk(view, min(view.size // 2, shares[place]))
            except (OSError, ValueError, zlib.error):  # The earlier page was damaged.
                views[place] = View(input=view.input, name=view.name)
            excess -= view.size - views[place].size
    return views


def write_page(path: Path, review: Mapping[str, Any], views: Sequence[View]) -> None:
    """``review`` is for the scripts, and has one of ``cases`` for each of the ``views``."""
    templates = Environment(
        loader=PackageLoader("dfq_mm.inference.page", ""),
        autoescape=True,
        undefined=StrictUndefined,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    dumped = (view.model_dump() for view in _within_size(views))
    parts = templates.get_template("review.html.j2").generate(review=review, views=dumped)
    with atomic_path(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        file.writelines(parts)
