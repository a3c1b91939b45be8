"""What a review page holds, read without a browser."""

import json
from pathlib import Path

from bs4 import BeautifulSoup


def listed_on(page):
    """Each case of the list, joined with its view."""
    parts = BeautifulSoup(Path(page).read_bytes(), "html.parser")(type="application/json")
    review, *views = (json.loads(part.string) for part in parts)
    return [case | view for case, view in zip(review["cases"], views, strict=True)]
