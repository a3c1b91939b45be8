"""Knowing the folders of predictions that earlier versions wrote, whose record has no digests."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dfq_mm.data.discovery.inputs import BESIDE_INPUT, Names
from dfq_mm.data.errors import InputError
from dfq_mm.data.scans import Scan
from dfq_mm.data.storage.cache import content_digest
from dfq_mm.data.storage.formats import split_suffix
from dfq_mm.inference.page.views import JPEG, View, with_picture
from dfq_mm.inference.predictor import Predictor
from dfq_mm.inference.running_table import INPUT, REVIEW_TABLE, read_earlier_rows
from dfq_mm.metrics.protocols import clean_classes


def upgraded_record(
    record: Mapping[str, Any], journal: Sequence[Any], root: Path
) -> Mapping[str, Any]:
    """``predictions.json`` with today's keys, but no digests of scans, which are known by path.

    The masks' digests were pairs in the journal. Version 0.1.0 kept none.
    """
    if "digests" in record:
        return record
    digests = dict(line for line in journal if isinstance(line, list))
    table = read_earlier_rows(root / REVIEW_TABLE, [INPUT, "mask"]) if record else []
    listed_as = {row.cells["mask"]: row.cells[INPUT] for row in table}
    rows: dict[str, dict[str, Any]] = {}
    names = Names()
    for row in (*record.get("earlier_outputs", ()), *record.get("outputs", ())):
        mask = Path(row["mask"])
        stem = split_suffix(mask)[0]
        if BESIDE_INPUT not in Path(row["input"]).name:
            stem = stem.removesuffix(BESIDE_INPUT)
        wanted = (mask.parent / stem).as_posix()
        replaced = rows.pop(row["mask"], None)
        rows[row["mask"]] = {
            **row,
            "name": replaced["name"] if replaced else names.claim(wanted),
            "wanted_name": wanted,
            "listed_as": listed_as.get(row["mask"], ""),
        }
        if replaced and not _same_scan(replaced["input"], row["input"]):
            rows[row["mask"]]["shared_with"] = replaced["input"]
    return {**record, "earlier_outputs": (), "outputs": list(rows.values()), "digests": digests}


def earlier_masks(predictor: Predictor, mask: np.ndarray, scan: Scan) -> Iterator[np.ndarray]:
    """Stored values. A model that removes stray pieces then kept only the largest piece."""
    if predictor.cleaned:
        labels, protocol = predictor.labels, replace(predictor.protocol, largest_component=True)
        cleaned = clean_classes(mask, labels.structures, protocol)
        yield labels.encode(cleaned, picture=not scan.is_volume)


def earlier_views(page: Path) -> dict[str, View]:
    """By input, the pictures on a page that had one of each case, with its outlines drawn in."""
    from bs4 import BeautifulSoup

    views, text = {}, page.read_bytes() if page.is_file() else ""
    for article in BeautifulSoup(text, "html.parser")("article"):
        picture, asides = article.find("img"), article.select("p.aside")
        if picture and asides and str(picture.get("src")).startswith(JPEG):
            listed = asides[-1].get_text().rpartition(" ml · ")[2].strip()
            with suppress(OSError, ValueError):
                view = View(input=listed, name=str(picture.get("alt")))
                views[listed] = with_picture(view, str(picture["src"]))
    return views


def _same_scan(first: str, second: str) -> bool:
    if os.path.realpath(first) == os.path.realpath(second):
        return True
    with suppress(InputError):
        return content_digest(Path(first)) == content_digest(Path(second))
    return False
