"""A run's distances, where only some of its cases have a spacing."""

import numpy as np
import pytest
import torch
from PIL import Image

from dfq_mm.data.scans import scan_from_array, write_volume
from dfq_mm.seg import CaseMetric


def test_distances_in_pixels_are_not_averaged_with_millimetres(tmp_path):
    truth = np.zeros((20, 24), np.uint8)
    truth[4:10, 5:13] = 1
    Image.fromarray(truth).save(tmp_path / "a.png")
    write_volume(tmp_path / "b.nii", truth[None], scan_from_array(truth[None], (1, 0.25, 0.25)))
    moved = torch.tensor(np.roll(truth, 2, axis=1)) - 0.5
    metric, labels = CaseMetric(), {"classes": ["background", "organ"]}
    metric.dataset_meta = {"dfq_mm": {"labels": labels, "preprocessing": {"size": (20, 24)}}}
    for path in tmp_path.iterdir():
        sample = dict(case=path.stem, patient="", img_path=path, mask_path=path, num_slices=1)
        sample |= dict(slice_index=0, plane_shape=(20, 24), tile_origin=(0, 0))
        metric.process(None, [sample | {"seg_logits": {"data": torch.stack([-moved, moved])}}])
    means = metric.evaluate(2)
    assert (means["case/dice"], means["case/hd95"]) == pytest.approx((0.75, 0.5))
    assert metric.distance_unit == "mm"
