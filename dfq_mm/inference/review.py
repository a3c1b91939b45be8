"""``review.csv`` and ``review.html``: the cases, least confident first."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from dfq_mm.data.names import printable
from dfq_mm.data.overlays import COLOURS, draw_contours
from dfq_mm.data.scans import Scan
from dfq_mm.data.storage.files import write_text
from dfq_mm.inference.flags import unchecked
from dfq_mm.inference.ledger import Entry
from dfq_mm.inference.outputs import OutputFolder
from dfq_mm.inference.predictor import Predictor, Result
from dfq_mm.inference.running_table import INPUT, REVIEW_PAGE, REVIEW_TABLE, Row, write_rows

WORTH_LABELLING = 3
_SIDE, _SLICES = 176, 3
_JPEG = "data:image/jpeg;base64,"


@dataclass(frozen=True, eq=False)
class _Case:
    """``input`` is its cell in the table, and ``picture`` the address of a JPEG within the page."""

    input: str
    name: str
    output: str
    confidence: float
    flags: Sequence[str]
    volumes: Mapping[str, float]
    picture: str = field(repr=False)
    features: np.ndarray | None = field(default=None, repr=False)


def worth_labelling(
    confidences: Sequence[float], features: np.ndarray | None, count: int = WORTH_LABELLING
) -> list[int]:
    """The least confident case, then of the less confident half those least like the chosen."""
    order = np.argsort(confidences, kind="stable")[: max(len(confidences) // 2, count)].tolist()
    if features is None:
        return order[:count]
    chosen = order[:1]
    while len(chosen) < min(count, len(order)):
        others = [case for case in order if case not in chosen]
        apart = np.linalg.norm(features[others, None] - features[chosen], axis=2).min(axis=1)
        chosen.append(others[int(apart.argmax())])
    return chosen


class Review:
    """Keeps a small picture and a few numbers of each result, and none of its arrays."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self.unchecked = unchecked(predictor.model.reference, predictor.model.task)
        self._cases: list[_Case] = []

    def add(self, scan: Scan, result: Result, entry: Entry) -> None:
        structures = self.predictor.labels.structures if self.predictor.segments else {}
        side = _SIDE if scan.is_volume else int(np.clip(max(scan.shape), 96, 1.5 * _SIDE))
        drawn = draw_contours(
            scan, structures, result.mask, side=side, slices=_SLICES, legend=False
        )
        drawn.save(encoded := io.BytesIO(), "JPEG", quality=75)
        picture = _JPEG + base64.b64encode(encoded.getvalue()).decode()
        names = entry.listed_as, printable(entry.name), printable(entry.mask or result.label)
        known = result.confidence, result.flags, result.volumes
        self._cases.append(_Case(*names, *known, picture, result.features))

    def _to_label(self, cases: Sequence[_Case]) -> list[_Case]:
        # A scan of another kind teaches the model nothing.
        usable = [c for c in cases if not any(flag.startswith("it is ") for flag in c.flags)]
        reference, features = self.predictor.model.reference, None
        if usable and usable[0].features is not None:
            features = np.array([case.features for case in usable])
            features = reference.standardised(features) if reference.feature_mean else features
        return [usable[n] for n in worth_labelling([c.confidence for c in usable], features)]

    def write(self, folder: OutputFolder, failed: Mapping[Path, str]) -> Path:
        """Add this batch to the folder's review, and return the page."""
        segments, labels = self.predictor.segments, self.predictor.labels
        structures, output = (list(labels.structures), "mask") if segments else ([], "class")
        to_label = self._to_label(sorted(self._cases, key=lambda case: case.confidence))
        header = [INPUT, "confidence", "flags", output, "label_first"]
        volumes = [f"{name}_ml" for name in structures]
        new = {
            Row(
                {INPUT: case.input, "confidence": round(case.confidence, 6), output: case.output}
                | {"flags": "; ".join(case.flags)}
                | {"label_first": to_label.index(case) + 1 if case in to_label else ""}
                | {f"{name}_ml": round(ml, 3) for name, ml in case.volumes.items()}
            ): case
            for case in self._cases
        }
        rows = folder.with_earlier_rows(REVIEW_TABLE, header + volumes, list(new))
        rows.sort(key=lambda row: math.inf if (n := row.number("confidence")) is None else n)
        shown = _shown_on(folder.root / REVIEW_PAGE) if len(rows) > len(new) else {}
        cases = [new.get(row) or _earlier_case(row, output, structures, shown) for row in rows]
        header += [n for n in volumes if any(row.cells.get(n, "") != "" for row in rows)]
        with folder.rewriting(REVIEW_TABLE) as path:
            write_rows(path, header, rows, ["confidence", *volumes])

        templates = Environment(
            loader=PackageLoader("dfq_mm", "inference"), autoescape=True, undefined=StrictUndefined
        )
        text = templates.get_template("review.html.j2").render(
            cases=[case for case in cases if case],
            to_label=to_label,
            segments=segments,
            multi_label=labels.multi_label,
            unchecked=self.unchecked,
            failed=map(printable, failed.values()),
            colours={name: COLOURS[n % len(COLOURS)] for n, name in enumerate(structures)},
        )
        with folder.rewriting(REVIEW_PAGE) as path:
            write_text(path, text)
        return folder.root / REVIEW_PAGE


def _shown_on(page: Path) -> dict[str, tuple[str, str]]:
    """Each input's name and picture on an earlier page, which is their only copy."""
    from bs4 import BeautifulSoup

    shown = {}
    for article in BeautifulSoup(page.read_bytes() if page.is_file() else "", "html.parser")(
        "article"
    ):
        picture, asides = article.find("img"), article.select("p.aside")
        if picture and asides and str(picture.get("src")).startswith(_JPEG):
            listed = asides[-1].get_text().rpartition(" ml · ")[2].strip()
            shown[listed] = str(picture.get("alt")), str(picture["src"])
    return shown


def _earlier_case(
    row: Row, output: str, structures: Sequence[str], shown: Mapping[str, tuple[str, str]]
) -> _Case | None:
    """None for a row that the user added."""
    cells, confidence = row.cells, row.number("confidence")
    if confidence is None or not 0 <= confidence <= 1:
        return None
    name, picture = shown.get(cells[INPUT], (cells[INPUT], ""))
    flags = cells["flags"].split("; ") if cells["flags"] else ()
    volumes = {structure: row.number(f"{structure}_ml") or 0 for structure in structures}
    return _Case(cells[INPUT], name, cells[output], confidence, flags, volumes, picture)
