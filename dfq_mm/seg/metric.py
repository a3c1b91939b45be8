"""Per-case segmentation scores on each case's original grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from mmseg.registry import METRICS

from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.scans import read_mask, read_scan
from dfq_mm.engine.predicting.metric import BaseCaseMetric
from dfq_mm.engine.predicting.segment import segment
from dfq_mm.metrics.protocols import classes_from_logits, get_protocol, score_structures
from dfq_mm.metrics.results import CaseScore
from dfq_mm.seg.regions import region_logits

_ORIGIN = ("site", "case", "patient", "img_path", "mask_path", "num_slices")


@dataclass
class _Slices:
    """The logits that have arrived for one case."""

    origin: Mapping[str, Any]
    regions: bool
    logits: dict[int, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class _Scored:
    rows: list[CaseScore]
    distance_unit: str


def _logits(sample: Mapping[str, Any]) -> tuple[np.ndarray, bool]:
    """A sample's logits, and whether they are sigmoids'."""
    scores = sample["seg_logits"]["data"].float()
    if len(scores) == 1:
        return scores.logit(1e-7).cpu().numpy(), True
    # Only regions.class_scores gives the background a score of exactly 0 everywhere.
    if not scores[0].any():
        return region_logits(scores[None])[0].cpu().numpy(), True
    return scores.cpu().numpy(), False


@METRICS.register_module()
class CaseMetric(BaseCaseMetric):
    """Dice (0..1) and surface distances for each case and structure, without the background.

    With ``MultiSiteSegDataset`` a case is a picture or a whole volume, scored against its mask
    file. With a stock dataset it is an image, scored against the data sample's mask, in pixels.

    Args:
        protocol: ``"strict"``, or ``"paper"`` to compare with published tables.
        largest_component, fill_holes: ``None`` keeps the protocol's rule.
        structures: the classes in each scored structure; by default the dataset's.
        prefix: of the logged names.
    """

    task = "segmentation"

    def __init__(
        self,
        protocol: str = "strict",
        largest_component: bool | None = None,
        fill_holes: bool | None = None,
        structures: Mapping[str, Sequence[int]] | None = None,
        prefix: str | None = None,
    ) -> None:
        super().__init__(prefix)
        self.protocol = get_protocol(
            protocol, largest_component=largest_component, fill_holes=fill_holes
        )
        self.structures = structures
        self.distance_unit: str | None = None
        self._waiting: dict[tuple[str, str], _Slices] = {}

    def _labels(self) -> LabelScheme:
        meta = self.dataset_meta
        settings = meta["dfq_mm"]["labels"] if "dfq_mm" in meta else {"classes": meta["classes"]}
        chosen = {"structures": self.structures} if self.structures else {}
        return LabelScheme.from_dict({**settings, **chosen})

    def _score(
        self, origin: Mapping[str, Any], prediction: np.ndarray, truth: np.ndarray, spacing: Any
    ) -> _Scored:
        scores = score_structures(
            prediction, truth, self._labels().structures, self.protocol, spacing
        )
        rows = [
            CaseScore(origin["site"], origin["case"], name, values, origin.get("patient", ""))
            for name, values in scores.items()
        ]
        return _Scored(rows, self.protocol.distance_unit(spacing))

    def _add(self, arrived: _Slices) -> list[_Scored]:
        """Collect slices, and score their case once it is whole."""
        origin = arrived.origin
        key = origin["site"], origin["case"]
        case = self._waiting.setdefault(key, _Slices(origin, arrived.regions))
        case.logits.update(arrived.logits)
        if len(case.logits) < origin["num_slices"]:
            return []
        del self._waiting[key]
        scan, mask = read_scan(Path(origin["img_path"])), Path(origin["mask_path"])
        truth = self._labels().for_site(origin["site"]).decode(read_mask(mask, scan), mask)
        logits = np.stack([case.logits[place] for place in sorted(case.logits)])
        prediction, _ = segment(logits, scan, self.protocol, regions=case.regions)
        return [self._score(origin, prediction, truth, scan.spacing)]

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        for sample in data_samples:
            logits, regions = _logits(sample)
            if "num_slices" in sample:
                origin = {key: sample[key] for key in _ORIGIN}
                self.results += self._add(_Slices(origin, regions, {sample["slice_index"]: logits}))
            else:
                origin = {"site": sample.get("site", "all"), "case": str(sample["img_path"])}
                prediction = classes_from_logits(logits, self.protocol, regions=regions)
                truth = sample["gt_sem_seg"]["data"][0].cpu().numpy()
                self.results.append(self._score(origin, prediction, truth, None))

    def evaluate(self, size: int) -> dict[str, float]:
        # Ranks share a volume's slices between them.
        self.results += self._waiting.values()
        self._waiting = {}
        return super().evaluate(size)

    def finish(self, results: Sequence[Any]) -> list[CaseScore]:
        scored = [result for result in results if isinstance(result, _Scored)]
        for result in results:
            if isinstance(result, _Slices):
                scored += self._add(result)
        # What still waits is the distributed sampler's padding.
        self._waiting = {}
        self.distance_unit = " and ".join(sorted({case.distance_unit for case in scored})) or None
        return [row for case in scored for row in case.rows]
