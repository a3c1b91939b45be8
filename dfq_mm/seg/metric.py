"""Per-case segmentation scores on each case's original grid."""

import math
import pickle
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from mmengine.logging import print_log
from mmseg.registry import METRICS
from more_itertools import always_iterable

from dfq_mm.data.cases import Case
from dfq_mm.data.errors import check_choice
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import Scan, read_scan
from dfq_mm.engine.predicting.metric import BaseCaseMetric
from dfq_mm.inference.masks import MaskBuilder, MaskRules, Tile
from dfq_mm.metrics.protocols import get_protocol, score_structures
from dfq_mm.metrics.results import CaseScore
from dfq_mm.metrics.strays import clear_gains, without_strays
from dfq_mm.metrics.surface import DISTANCES
from dfq_mm.seg.regions import region_logits


@dataclass(frozen=True)
class _Trial:
    """A case that cleaning changes: its cleaned ``rows``, and its compressed ``MaskBuilder``."""

    rows: list[CaseScore]
    builder: bytes


@dataclass(frozen=True)
class _Scored:
    case: Case
    rows: list[CaseScore]
    distance_unit: str
    trial: _Trial | None = None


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
        try_strays: structures with which to choose ``remove_strays``, in one pass over a multi-site
            dataset. Those that clearly gain are chosen, and the scores have them cleaned.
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
        try_strays: Sequence[str] = (),
    ) -> None:
        super().__init__(prefix)
        largest = None if isinstance(largest_component, str) else largest_component
        self.protocol = get_protocol(
            protocol, largest_component=largest, fill_holes=fill_holes, absent=absent
        )
        self.structures = structures
        self.remove_strays: list[str] = list(always_iterable(remove_strays))
        self.try_strays: list[str] = (
            [] if self.protocol.largest_component else list(always_iterable(try_strays))
        )
        self.distance_unit: str | None = None
        self._unfinished: dict[Case, MaskBuilder] = {}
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

    def _rules(self, cleaned: Sequence[str]) -> MaskRules:
        structures = self._labels().structures
        for name in cleaned:
            check_choice("Each of remove_strays", name, structures)
        return MaskRules(self.protocol, structures, cleaned)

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
        return _Scored(case, rows, self.protocol.distance_unit(spacing))

    def _scan(self, case: Case) -> Scan:
        if self._latest is None or self._latest.path != case.image:
            self._latest = read_scan(case.image)
        return self._latest

    def _builder(self, case: Case) -> MaskBuilder:
        if case not in self._unfinished:
            scan, rules = self._scan(case), self._rules(self.try_strays or self.cleaned)
            slicing = self._preprocessing().slicing(scan)
            self._unfinished[case] = MaskBuilder(rules, scan, slicing)
        return self._unfinished[case]

    def _score_if_whole(self, case: Case) -> list[_Scored]:
        if not self._unfinished[case].is_whole:
            return []
        builder, scan = self._unfinished.pop(case), self._scan(case)
        if not self._warned and (mismatches := self._preprocessing().mismatches(scan)):
            self._warned = True
            print_log(f"Expect a poor score for {case}: {'; '.join(mismatches)}.", "current", 30)
        (raw, cleaned), truth = builder.masks(), self._labels().read(case, scan)
        scored = self._score(case, cleaned, truth, scan.spacing)
        if not self.try_strays or np.array_equal(raw, cleaned):
            return [scored]
        trial = _Trial(scored.rows, zlib.compress(pickle.dumps(builder), 1))
        return [replace(self._score(case, raw, truth, scan.spacing), trial=trial)]

    def _as_chosen(self, scored: _Scored) -> _Scored:
        """A tried case's scores, with just ``remove_strays`` cleaned."""
        if scored.trial is None or not self.remove_strays:
            return scored
        if self.remove_strays == self.try_strays:
            return replace(scored, rows=scored.trial.rows)
        # Structures may overlap, so one's score can depend on which others are cleaned.
        builder, scan = pickle.loads(zlib.decompress(scored.trial.builder)), self._scan(scored.case)
        _, cleaned = builder.masks(only=self.remove_strays)
        truth = self._labels().read(scored.case, scan)
        return self._score(scored.case, cleaned, truth, scan.spacing)

    def _choose_cleaning(self, scored: Sequence[_Scored]) -> list[_Scored]:
        # A distributed sampler's repeats must not count as further cases.
        unique = {each.case: each for each in scored}.values()
        gains = clear_gains(
            (row for each in unique for row in each.rows),
            (row for each in unique for row in (each.trial or each).rows),
        )
        self.remove_strays = [name for name in self.try_strays if name in gains]
        return [self._as_chosen(each) for each in unique]

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        for sample in data_samples:
            logits, regions = _logits(sample)
            site, image = sample.get("site", "all"), Path(str(sample["img_path"]))
            if "num_slices" in sample:
                mask = Path(sample["mask_path"])
                case = Case(site, sample["case"], image, mask, patient=sample["patient"])
                size = tuple(self.dataset_meta["dfq_mm"]["preprocessing"]["size"])
                place = sample["slice_index"], sample["plane_shape"], size, sample["tile_origin"]
                self._builder(case).add_tile(Tile(*place, logits, regions))
                self.results += self._score_if_whole(case)
            else:
                case, rules = Case(site, str(sample["img_path"]), image), self._rules(self.cleaned)
                raw = rules.slice(logits, logits.shape[1:], regions=regions)
                prediction = without_strays(raw.classes, rules.structures, raw.probabilities)
                truth = sample["gt_sem_seg"]["data"][0].cpu().numpy()
                self.results.append(self._score(case, prediction, truth, None))

    def evaluate(self, size: int) -> dict[str, float]:
        # Ranks share a volume's slices, and a slice's tiles, between them.
        self.results += self._unfinished.items()
        self._unfinished = {}
        return super().evaluate(size)

    def finish(self, results: Sequence[Any]) -> list[CaseScore]:
        scored = [result for result in results if isinstance(result, _Scored)]
        for case, part in (result for result in results if not isinstance(result, _Scored)):
            self._builder(case).merge(part)
            scored += self._score_if_whole(case)
        if self.try_strays:
            scored = self._choose_cleaning(scored)
        # What is still unfinished is the distributed sampler's padding.
        self._unfinished, self._latest = {}, None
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
