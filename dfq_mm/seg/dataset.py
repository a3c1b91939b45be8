"""The case table as an mmsegmentation dataset."""

from typing import Any, ClassVar

import numpy as np
from matplotlib import colormaps
from mmseg.registry import DATASETS

from dfq_mm.data.tiles import Origin
from dfq_mm.engine.datasets.multi_site import MultiSiteDataset


@DATASETS.register_module()
class MultiSiteSegDataset(MultiSiteDataset):
    """Pictures, or the slices of volumes, with their masks. See ``MultiSiteDataset``."""

    task = "segmentation"
    packer: ClassVar = {"type": "PackSegInputs"}

    def _describe(self) -> dict[str, Any]:
        colours = colormaps["tab10"](np.arange(len(self.labels.classes) - 1) % 10, bytes=True)
        return {**super()._describe(), "palette": [[0, 0, 0], *colours[:, :3].tolist()]}

    def _label(self, item: int, origin: Origin) -> np.ndarray:
        return self.prepared.mask(item, origin)

    def annotations(self, label: np.ndarray) -> dict[str, Any]:
        return {"gt_seg_map": label, "seg_fields": ["gt_seg_map"]}
