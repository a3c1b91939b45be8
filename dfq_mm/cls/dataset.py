"""The case table as an mmpretrain dataset."""

from typing import Any, ClassVar

import numpy as np
from mmpretrain.registry import DATASETS

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE
from dfq_mm.data.tiles import Origin
from dfq_mm.engine.datasets.multi_label import USE_A_MULTI_LABEL_HEAD
from dfq_mm.engine.datasets.multi_site import MultiSiteDataset


@DATASETS.register_module()
class MultiSiteClsDataset(MultiSiteDataset):
    """Pictures with their classes. See ``MultiSiteDataset``.

    Each slice of a volume takes the volume's class; ``CaseMetric`` averages their probabilities.
    Under ``multi_label`` labels, a sample has a ``gt_score`` for each finding, NaN if unknown.
    """

    task = "classification"
    packer: ClassVar = {"type": "PackInputs"}

    def load_data_list(self) -> list[dict[str, Any]]:
        classes, cases = self.labels.classes, self.cases
        for case in () if self.labels.multi_label else cases:
            if case.findings:
                raise InputError(f"these cases have several labels each. {USE_A_MULTI_LABEL_HEAD}")
            if case.label not in classes:
                raise InputError(
                    f"{case.image} has the class {case.label!r}, but data.labels.classes is "
                    f"{list(classes)}. Add it there, or correct the file's class."
                )
        items = super().load_data_list()
        self._classes = np.array([self.labels.target(case) for case in cases], dtype=np.int64)
        self._classes = self._classes[self.prepared.case_index]
        return items

    def _label(self, item: int, origin: Origin) -> np.ndarray:
        return np.asarray(self._classes[item])

    def annotations(self, label: np.ndarray) -> dict[str, Any]:
        if self.labels.multi_label:
            return {"gt_score": np.where(label == IGNORE, np.nan, label)}
        return {"gt_label": int(label)}

    def get_cat_ids(self, idx: int) -> list[int]:
        """For mmengine's ``ClassBalancedDataset``."""
        label = self._classes[self._places[idx][0]]
        return np.flatnonzero(label == 1).tolist() if self.labels.multi_label else [int(label)]
