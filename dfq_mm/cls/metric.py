"""A classifier's scores by site."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmpretrain.registry import METRICS

from dfq_mm.data.labels import IGNORE
from dfq_mm.engine.predicting.metric import BaseCaseMetric
from dfq_mm.metrics.classification import class_scores
from dfq_mm.metrics.findings import MULTI_LABEL, finding_row
from dfq_mm.metrics.results import CaseScore


@METRICS.register_module()
class CaseMetric(BaseCaseMetric):
    """Accuracy, balanced accuracy and AUC (0..1) for each site, and their means over the sites.

    With several labels a case, the scores are means over the findings, and AUC comes first.
    """

    @property
    def task(self) -> str:  # type: ignore[override]
        labels = (self.dataset_meta or {}).get("dfq_mm", {}).get("labels", {})
        return MULTI_LABEL if labels.get("multi_label") else "classification"

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        for sample in data_samples:
            name = sample.get("case") or sample.get("img_path") or sample["sample_idx"]
            case = sample.get("site", "all"), str(name), sample.get("patient", "")
            probabilities = sample["pred_score"].cpu().double().numpy()
            place = sample.get("slice_index"), sample.get("tile_origin")
            if self.task == MULTI_LABEL:
                label: Any = tuple(sample["gt_score"].nan_to_num(IGNORE).tolist())
            else:
                label = int(sample["gt_label"])
            self.results.append((case, label, place, probabilities))

    def finish(self, results: Sequence[Any]) -> list[CaseScore]:
        slices: dict[Any, dict[Any, np.ndarray]] = defaultdict(dict)
        for case, label, place, probabilities in results:
            slices[case, label][place] = probabilities
        rows = []
        for ((site, name, patient), label), by_place in slices.items():
            mean = np.mean(list(by_place.values()), axis=0)
            classes = list(map(str, (self.dataset_meta or {}).get("classes") or range(len(mean))))
            if self.task == MULTI_LABEL:
                by_finding = zip(classes, map(finding_row, label, mean), strict=True)
                rows += [CaseScore(site, name, k, row, patient) for k, row in by_finding]
            else:
                scores = class_scores(classes, classes[label], mean)
                rows.append(CaseScore(site, name, classes[label], scores, patient))
        return rows
