"""Lesions found and false positives, against a flood fill."""

import itertools

import numpy as np
import pytest

from dfq_mm.data.labels import IGNORE
from dfq_mm.metrics.detection import never_found
from dfq_mm.metrics.learning_curve import advice_on_length
from dfq_mm.metrics.protocols import get_protocol, score_structures
from dfq_mm.metrics.result_display import ResultDisplay
from dfq_mm.metrics.results import CaseScore, read_results, write_results

STRICT = get_protocol()


def pieces(mask):
    steps = itertools.product((-1, 0, 1), repeat=mask.ndim)
    steps = [step for step in steps if np.count_nonzero(step) <= 2]
    left, found = set(map(tuple, np.argwhere(mask).tolist())), []
    while left:
        piece = [left.pop()]
        for point in piece:
            near = {tuple(a + b for a, b in zip(point, step, strict=True)) for step in steps} & left
            left -= near
            piece += near
        found.append(piece)
    return found


@pytest.mark.parametrize("shape", [(40,), (17, 23), (1, 9, 9), (9, 8, 1), (6, 9, 11)])
@pytest.mark.parametrize("density", [0.05, 0.2, 0.7])
def test_counts_equal_a_flood_fill(shape, density):
    rng = np.random.default_rng(len(shape))
    chances = [1 - density, *[density / 3] * 3]
    prediction, truth = rng.choice(4, (2, *shape), p=chances).astype(np.uint8)
    truth[rng.random(shape) < 0.03] = IGNORE
    structures = {"all": (1, 2, 3), "one": (1,), "two": (3, 2), "none": (4,)}
    spacing = rng.uniform(0.5, 6, len(shape))
    for name, scores in score_structures(prediction, truth, structures, STRICT, spacing).items():
        true = np.isin(truth, structures[name])
        predicted = np.isin(prediction, structures[name]) & (truth != IGNORE)
        lesions = pieces(true)
        assert scores["lesions"] == len(lesions)
        assert scores["lesions_found"] == sum(any(predicted[p] for p in one) for one in lesions)
        false = [piece for piece in pieces(predicted) if not any(true[p] for p in piece)]
        assert scores["false_positives"] == len(false)
        largest = max(map(len, lesions)) / true.sum() if lesions else np.nan
        assert scores["largest_lesion_share"] == pytest.approx(largest, nan_ok=True)


def summary_of(cases, folder=None, name="spot"):
    """Each case is the columns of its predicted and of its true spots, beside an organ."""
    rows = []
    for number, columns in enumerate(cases):
        masks = np.zeros((2, 4, 20), np.uint8)
        masks[:, 0] = 1
        for mask, places in zip(masks, columns, strict=True):
            mask[3, list(places)] = 2
        scores = score_structures(*masks, {"organ": (1,), name: (2,)}, STRICT)
        rows += [CaseScore("A", str(number), *entry) for entry in scores.items()]
    return write_results(folder, rows, task="segmentation", protocol="strict")


def test_sensitivity_pools_lesions_and_healthy_cases_count_for_false_positives(tmp_path, capsys):
    cases = [([0], [0, 2, 4]), ([0, 1, 2, 9], [0, 2]), ([5, 7], []), ([], [])]
    summary_of(cases, tmp_path)
    stored = read_results(tmp_path)
    spot = stored.summary["sites"]["A"]["structures"]["spot"]
    assert (spot["lesion_sensitivity"], spot["false_positives_per_scan"]) == (3 / 5, 3 / 4)
    assert [row.scores["lesions_found"] for row in stored.rows[1::2]] == [1, 2, 0, 0]
    ResultDisplay(stored.summary).show()
    lesions = capsys.readouterr().out.partition("Lesions")[2]
    assert all(text in lesions for text in ("3 of 5", "60.00", "0.75"))
    assert "organ" not in lesions
    assert "Never found" not in lesions


TREE = range(10)


@pytest.mark.parametrize(
    ("cases", "name", "shown"),
    [
        ([([0], [0])] * 4, "spot", False),
        ([([0], [0])] * 4, "Tumour", True),
        ([([0, 5], [0, 5])] * 4, "kidneys", False),
        ([([0, 5], [0, 5]), ([0], [0])] * 2, "spot", True),
        ([([0], [0]), ([], [])] * 2, "spot", True),
        ([([0], [0])] * 3 + [([5], [0])], "spot", True),
        ([([], [0])] * 4, "spot", False),
        ([(TREE, [*TREE, 12, 14]), (TREE, [*TREE, 12])] * 2, "vessels", False),
    ],
)
def test_lesions_are_shown_where_they_mean_something(cases, name, shown, capsys):
    ResultDisplay(summary_of(cases, name=name)).show()
    assert ("Sensitivity" in capsys.readouterr().out) == shown


def test_a_flat_curve_is_no_reason_to_stop_while_a_structure_is_never_found():
    curve = np.arange(1, 6) * 200, np.full(5, 74.0)
    missing, finding = (never_found(summary_of([(spots, [0]), ([], [])])) for spots in ([], [0]))
    assert "never found spot: check the labels" in advice_on_length("dice", curve, 2, missing)
    assert "unlikely to help" in advice_on_length("dice", curve, 2, finding)


def test_a_structure_that_was_never_found_is_named_also_without_counts(capsys):
    summary = summary_of([([9], [0]), ([], [0]), ([], [])])
    ResultDisplay(summary).show()
    assert "Never found at A: spot (in 2 of 3 cases)." in capsys.readouterr().out
    for means in summary["sites"]["A"]["structures"].values():
        for key in [key for key in means if "lesion" in key or "positives" in key]:
            del means[key]
    ResultDisplay(summary).show()
    printed = capsys.readouterr().out
    assert "Never found at A: spot" in printed
    assert "Sensitivity" not in printed
