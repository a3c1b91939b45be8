"""Choosing the cleaning in one pass, against a pass for each choice."""

import numpy as np
import pytest
import torch
from PIL import Image

from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.seg import CaseMetric

SIDE = 48
LABELS = LabelScheme(("rest", "organ", "tumour"), structures={"organ": [1, 2], "tumour": [2]})


def samples(folder, false_organ, false_tumour, true_speck):
    """Four cases, of which the last is predicted perfectly."""
    for number in range(4):
        truth = np.zeros((SIDE, SIDE), np.uint8)
        truth[2:30, 2:30], truth[4:18, 4:18] = 1, 2
        truth[24:27, 24:27] = 2 if true_speck and number == 3 else 1
        found = truth.copy()
        if number < 3:
            found[40:45, 2:7] = false_organ
            # The organ's piece is stray only once the tumour within it has been removed.
            found[40:45, 40:45], found[41:43, 41:44] = false_tumour, 2 * false_tumour
        image, mask = folder / f"{number}.png", folder / f"{number}_mask.png"
        Image.fromarray(truth * 100).save(image)
        Image.fromarray(truth).save(mask)
        logits = 9 * torch.eye(3)[found.astype(int)].permute(2, 0, 1)
        yield dict(
            seg_logits={"data": logits},
            img_path=image,
            mask_path=mask,
            site="A",
            case=str(number),
            patient=str(number),
            num_slices=1,
            slice_index=0,
            plane_shape=(SIDE, SIDE),
            tile_origin=(0, 0),
        )


def evaluated(predictions, **settings):
    metric, preprocessing = CaseMetric(**settings), Preprocessing(SIDE).to_dict()
    metric.dataset_meta = {"dfq_mm": {"labels": LABELS.to_dict(), "preprocessing": preprocessing}}
    metric.process(None, predictions)
    return metric, metric.evaluate(len(predictions))


@pytest.mark.parametrize(
    ("specks", "chosen"),
    [
        ((0, 0, 0), []),
        ((0, 0, 1), []),
        ((1, 0, 0), ["organ"]),
        ((1, 1, 0), ["organ", "tumour"]),
        ((1, 1, 1), ["organ"]),
    ],
)
def test_one_pass_gives_the_scores_of_the_cleaning_that_it_chose(specks, chosen, tmp_path):
    predictions = list(samples(tmp_path, *specks))
    tried, means = evaluated(predictions, try_strays=["organ", "tumour"])
    stated, expected = evaluated(predictions, remove_strays=chosen)
    assert tried.cleaned == chosen
    assert (tried.rows, means) == (stated.rows, expected)


def test_a_repeated_case_is_not_a_second_case_that_gains(tmp_path):
    gains, *_, perfect = samples(tmp_path, 1, 0, 0)
    tried, _ = evaluated([gains, perfect, gains], try_strays=["organ", "tumour"])
    assert tried.cleaned == []
