"""Per-case segmentation scores on each case's original grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from mmseg.registry import METRICS

from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.scans import Scan, read_mask, read_scan
from dfq_mm.engine.predicting.metric import BaseCaseMetric
from dfq_mm.engine.predicting.predictor import slice_classes
from dfq_mm.metrics.protocols import classes_from_logits, get_protocol, score_structures
from dfq_mm.metrics.results import CaseScore
from dfq_mm.seg.regions import region_logits

_ORIGIN = ("site", "case", "patient", "img_path", "mask_path", "num_slices")


@dataclass
class _Slices:
    """The classes, on the scan's own grid, of the slices that have arrived for one case."""

    origin: Mapping[str, Any]
    shape: tuple[int, ...]
    classes: dict[int, np.ndarray] = field(default_factory=dict)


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
        self._latest: Scan | None = None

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

    def _scan(self, origin: Mapping[str, Any]) -> Scan:
        if self._latest is None or self._latest.path != Path(origin["img_path"]):
            self._latest = read_scan(origin["img_path"])
        return self._latest

    def _score_if_whole(self, key: tuple[str, str]) -> list[_Scored]:
        case = self._waiting[key]
        if len(case.classes) < case.origin["num_slices"]:
            return []
        del self._waiting[key]
        scan, mask = self._scan(case.origin), Path(case.origin["mask_path"])
        truth = self._labels().for_site(case.origin["site"]).decode(read_mask(mask, scan), mask)
        prediction = np.stack([case.classes.pop(place) for place in sorted(case.classes)])
        return [self._score(case.origin, prediction.reshape(case.shape), truth, scan.spacing)]

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        for sample in data_samples:
            logits, regions = _logits(sample)
            if "num_slices" in sample:
                key = sample["site"], sample["case"]
                if key not in self._waiting:
                    origin = {name: sample[name] for name in _ORIGIN}
                    self._waiting[key] = _Slices(origin, self._scan(origin).shape)
                case = self._waiting[key]
                classes = slice_classes(logits, case.shape[-2:], self.protocol, regions=regions)
                case.classes[sample["slice_index"]] = classes
                self.results += self._score_if_whole(key)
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
                key = result.origin["site"], result.origin["case"]
                self._waiting.setdefault(key, result).classes.update(result.classes)
                scored += self._score_if_whole(key)
        # What still waits is the distributed sampler's padding.
        self._waiting, self._latest = {}, None
        self.distance_unit = " and ".join(sorted({case.distance_unit for case in scored})) or None
        return [row for case in scored for row in case.rows]
