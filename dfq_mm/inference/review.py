"""``review.csv`` and ``review.html``: the cases, least confident first."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from dfq_mm.data.names import printable
from dfq_mm.data.overlays import COLOURS, draw_contours
from dfq_mm.data.scans import Scan
from dfq_mm.data.storage.files import write_text
from dfq_mm.data.storage.tables import write_csv
from dfq_mm.inference.flags import unchecked
from dfq_mm.inference.predictor import Predictor, Result

WORTH_LABELLING = 3
_SIDE, _SLICES = 176, 3


@dataclass(frozen=True, eq=False)
class _Case:
    input: str
    name: str
    output: str
    confidence: float
    flags: tuple[str, ...]
    volumes: Mapping[str, float]
    features: np.ndarray | None = field(repr=False)
    picture: str = field(repr=False)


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

    def add(self, scan: Scan, result: Result, name: str, output: str) -> None:
        structures = self.predictor.labels.structures if self.predictor.segments else {}
        side = _SIDE if scan.is_volume else int(np.clip(max(scan.shape), 96, 1.5 * _SIDE))
        drawn = draw_contours(
            scan, structures, result.mask, side=side, slices=_SLICES, legend=False
        )
        drawn.save(encoded := io.BytesIO(), "JPEG", quality=75)
        picture = base64.b64encode(encoded.getvalue()).decode()
        known = result.confidence, result.flags, result.volumes, result.features
        self._cases.append(_Case(printable(scan.path), printable(name), output, *known, picture))

    def _to_label(self, cases: Sequence[_Case]) -> list[_Case]:
        # A scan of another kind teaches the model nothing.
        usable = [c for c in cases if not any(flag.startswith("it is ") for flag in c.flags)]
        reference, features = self.predictor.model.reference, None
        if usable and usable[0].features is not None:
            features = np.array([case.features for case in usable])
            features = reference.standardised(features) if reference.feature_mean else features
        return [usable[n] for n in worth_labelling([c.confidence for c in usable], features)]

    def write(self, table: Path, page: Path, failed: Mapping[Path, str]) -> None:
        cases = sorted(self._cases, key=lambda case: case.confidence)
        to_label, segments = self._to_label(cases), self.predictor.segments
        measured = list(dict.fromkeys(name for case in cases for name in case.volumes))
        header = ["input", "confidence", "flags", "mask" if segments else "class", "label_first"]
        rows = (
            [
                *(case.input, round(case.confidence, 6), "; ".join(case.flags), case.output),
                to_label.index(case) + 1 if case in to_label else "",
                *(round(case.volumes[n], 3) if n in case.volumes else "" for n in measured),
            ]
            for case in cases
        )
        write_csv(table, header + [f"{name}_ml" for name in measured], rows)
        templates = Environment(
            loader=PackageLoader("dfq_mm", "inference"), autoescape=True, undefined=StrictUndefined
        )
        names = self.predictor.labels.structures if segments else ()
        text = templates.get_template("review.html.j2").render(
            cases=cases,
            to_label=to_label,
            segments=segments,
            unchecked=self.unchecked,
            failed=map(printable, failed.values()),
            colours={name: COLOURS[n % len(COLOURS)] for n, name in enumerate(names)},
        )
        write_text(page, text)
