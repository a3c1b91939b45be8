"""Per-case segmentation scores on each case's original grid."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from mmengine.logging import print_log
from mmseg.registry import METRICS

from dfq_mm.data.cases import Case
from dfq_mm.data.errors import check_choice
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import Scan, read_scan
from dfq_mm.data.tiles import Origin, blend, origins
from dfq_mm.engine.predicting.metric import BaseCaseMetric
from dfq_mm.inference.masks import MaskRules, SliceMask
from dfq_mm.metrics.protocols import get_protocol, score_structures
from dfq_mm.metrics.results import CaseScore
from dfq_mm.metrics.strays import without_strays
from dfq_mm.metrics.surface import DISTANCES
from dfq_mm.seg.regions import region_logits

# A case with its number of slices, and the classes of those that have arrived, on its own grid.
_Waiting = dict[tuple[Case, int], dict[int, SliceMask]]


@dataclass(frozen=True)
class _Slice:
    """One of the ``length`` slices of a case, and the grid and kind of its tiles' logits."""

    case: Case
    length: int
    index: int
    grid: tuple[int, ...]
    regions: bool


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
        largest_component, fill_holes: ``None`` keeps the protocol's rule. With
            ``largest_component="validated"``, ``dfq-mm train`` fills in ``remove_strays`` with the
            structures that clearly gain on source validation.
        structures: the classes in each scored structure; by default the dataset's.
        prefix: of the logged names.
        absent: for a structure in neither mask, ``"skip"`` or ``"perfect"``; ``None`` keeps the
            protocol's rule.
        remove_strays: the structures whose small or doubtful separate pieces are removed.
    """

    task = "segmentation"

    def __init__(
        self,
        protocol: str = "strict",
        largest_component: bool | Literal["validated"] | None = None,
        fill_holes: bool | None = None,
        structures: Mapping[str, Sequence[int]] | None = None,
        prefix: str | None = None,
        absent: str | None = None,
        remove_strays: Sequence[str] = (),
    ) -> None:
        super().__init__(prefix)
        largest = None if isinstance(largest_component, str) else largest_component
        self.protocol = get_protocol(
            protocol, largest_component=largest, fill_holes=fill_holes, absent=absent
        )
        self.structures = structures
        self.remove_strays = [remove_strays] if isinstance(remove_strays, str) else remove_strays
        self.distance_unit: str | None = None
        self._waiting: _Waiting = {}
        self._tiles: dict[_Slice, dict[Origin, np.ndarray]] = {}
        self._latest: Scan | None = None
        self._warned = False

    def _labels(self) -> LabelScheme:
        meta = self.dataset_meta
        settings = meta["dfq_mm"]["labels"] if "dfq_mm" in meta else {"classes": meta["classes"]}
        chosen = {"structures": self.structures} if self.structures else {}
        return LabelScheme.from_dict({**settings, **chosen})

    @property
    def cleaned(self) -> list[str]:
        """The structures that lose their stray pieces: none if only the largest is kept anyway."""
        return [] if self.protocol.largest_component else list(self.remove_strays)

    def _rules(self) -> MaskRules:
        structures = self._labels().structures
        for name in self.cleaned:
            check_choice("Each of remove_strays", name, structures)
        return MaskRules(self.protocol, structures, self.cleaned)

    def _preprocessing(self) -> Preprocessing:
        return Preprocessing.from_dict(self.dataset_meta["dfq_mm"]["preprocessing"])

    def _score(
        self, case: Case, prediction: np.ndarray, truth: np.ndarray, spacing: Any
    ) -> _Scored:
        scores = score_structures(
            prediction, truth, self._labels().structures, self.protocol, spacing
        )
        rows = [
            CaseScore(case.site, case.name, name, values, case.patient)
            for name, values in scores.items()
        ]
        return _Scored(rows, self.protocol.distance_unit(spacing))

    def _scan(self, case: Case) -> Scan:
        if self._latest is None or self._latest.path != case.image:
            self._latest = read_scan(case.image)
        return self._latest

    def _add(self, case: Case, length: int, arrived: dict[int, SliceMask]) -> list[_Scored]:
        """Collect slices, and score their case once it is whole."""
        slices = self._waiting.setdefault((case, length), {})
        slices.update(arrived)
        if len(slices) < length:
            return []
        del self._waiting[case, length]
        scan, preprocessing = self._scan(case), self._preprocessing()
        if not self._warned and (mismatches := preprocessing.mismatches(scan)):
            self._warned = True
            print_log(f"Expect a poor score for {case}: {'; '.join(mismatches)}.", "current", 30)
        ordered = [slices[place] for place in range(length)]
        _, prediction = self._rules().stack(ordered, scan, preprocessing.slicing(scan))
        return [self._score(case, prediction, self._labels().read(case, scan), scan.spacing)]

    def _add_tiles(self, plane: _Slice, arrived: dict[Origin, np.ndarray]) -> list[_Scored]:
        """Collect a slice's tiles, and pass it on once it is whole."""
        tiles = self._tiles.setdefault(plane, {})
        tiles.update(arrived)
        size = self.dataset_meta["dfq_mm"]["preprocessing"]["size"]
        places = origins(plane.grid, size)
        if len(tiles) < len(places):
            return []
        del self._tiles[plane]
        # Host transforms may have resized an untiled plane.
        untiled = plane.grid == tuple(size)
        logits = tiles[0, 0] if untiled else blend((tiles[at] for at in places), plane.grid, size)
        # A shuffled loader must not read the scan again for each slice.
        if earlier := self._waiting.get((plane.case, plane.length), {}).values():
            shape = next(iter(earlier)).classes.shape
        else:
            scan = self._scan(plane.case)
            shape = self._preprocessing().slicing(scan).scan(scan).shape[-2:]
        mask = self._rules().slice(logits, shape, regions=plane.regions)
        return self._add(plane.case, plane.length, {plane.index: mask})

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        for sample in data_samples:
            logits, regions = _logits(sample)
            site, image = sample.get("site", "all"), Path(str(sample["img_path"]))
            if "num_slices" in sample:
                mask = Path(sample["mask_path"])
                case = Case(site, sample["case"], image, mask, patient=sample["patient"])
                length, index = sample["num_slices"], sample["slice_index"]
                plane = _Slice(case, length, index, sample["plane_shape"], regions)
                self.results += self._add_tiles(plane, {sample["tile_origin"]: logits})
            else:
                case = Case(site, str(sample["img_path"]), image)
                rules = self._rules()
                found = rules.slice(logits, logits.shape[1:], regions=regions)
                prediction = without_strays(found.classes, rules.structures, found.probabilities)
                truth = sample["gt_sem_seg"]["data"][0].cpu().numpy()
                self.results.append(self._score(case, prediction, truth, None))

    def evaluate(self, size: int) -> dict[str, float]:
        # Ranks share a volume's slices, and a slice's tiles, between them.
        self.results += [(*key, slices) for key, slices in self._waiting.items()]
        self.results += self._tiles.items()
        self._waiting, self._tiles = {}, {}
        return super().evaluate(size)

    def finish(self, results: Sequence[Any]) -> list[CaseScore]:
        scored: list[_Scored] = []
        for result in results:
            if isinstance(result, _Scored):
                scored.append(result)
            else:
                scored += (self._add_tiles if isinstance(result[0], _Slice) else self._add)(*result)
        # What still waits is the distributed sampler's padding.
        self._waiting, self._tiles, self._latest = {}, {}, None
        # Pixels cannot be averaged with millimetres, so beside those they are left out.
        units = {case.distance_unit for case in scored}
        self.distance_unit = "mm" if "mm" in units else next(iter(units), None)
        undefined = dict.fromkeys(DISTANCES, math.nan)
        return [
            row
            if case.distance_unit == self.distance_unit
            else replace(row, scores={**row.scores, **undefined})
            for case in scored
            for row in case.rows
        ]
