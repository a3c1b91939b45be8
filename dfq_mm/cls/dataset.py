"""The case table as an mmpretrain dataset."""

from typing import Any, ClassVar

import numpy as np
from mmpretrain.registry import DATASETS

from dfq_mm.data.errors import InputError
from dfq_mm.data.tiles import Origin
from dfq_mm.engine.datasets.multi_site import MultiSiteDataset


@DATASETS.register_module()
class MultiSiteClsDataset(MultiSiteDataset):
    """Pictures with their classes. See ``MultiSiteDataset``.

    Each slice of a volume takes the volume's class; ``CaseMetric`` averages their probabilities.
    """

    task = "classification"
    packer: ClassVar = {"type": "PackInputs"}

    def load_data_list(self) -> list[dict[str, Any]]:
        classes, cases = self.labels.classes, self.cases
        for case in cases:
            if case.label not in classes:
                raise InputError(
                    f"{case.image} has the class {case.label!r}, but data.labels.classes is "
                    f"{list(classes)}. Add it there, or correct the file's class."
                )
        items = super().load_data_list()
        self._classes = np.array([classes.index(str(case.label)) for case in cases], dtype=np.int64)
        self._classes = self._classes[self.prepared.case_index]
        return items

    def _label(self, item: int, origin: Origin) -> np.ndarray:
        return np.asarray(self._classes[item])

    def annotations(self, label: np.ndarray) -> dict[str, Any]:
        return {"gt_label": int(label)}

    def get_cat_ids(self, idx: int) -> list[int]:
        """For mmengine's ``ClassBalancedDataset``."""
        return [int(self._classes[self._places[idx][0]])]
