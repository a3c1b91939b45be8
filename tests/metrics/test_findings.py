import numpy as np
import pytest
from sklearn import metrics

from dfq_mm.metrics.findings import auc_by_case, choose_threshold, finding_row, finding_scores
from dfq_mm.metrics.statistics import PairedSite, paired_difference


def sample(seed, count=200, strength=1.0):
    random = np.random.default_rng(seed)
    truth = np.random.default_rng(0).choice([0, 1, 255], count, p=[0.6, 0.3, 0.1])
    return truth, (1 / (1 + np.exp(random.normal(size=count) - strength * (truth == 1)))).round(2)


@pytest.mark.parametrize("targets", [[0, 0, 255], [1, 1, 255], [255] * 3])
def test_a_finding_with_one_side_has_no_score(targets):
    scores = finding_scores([finding_row(target, 0.1) for target in targets])
    assert [scores[name] for name in ("auc", "sensitivity", "specificity")] == [None] * 3


@pytest.mark.parametrize("seed", range(3))
def test_no_threshold_beats_the_chosen_one(seed):
    truth, chances = sample(seed)
    known = truth != 255

    def balanced(threshold):
        return metrics.balanced_accuracy_score(truth[known], chances[known] >= threshold)

    chosen = choose_threshold(truth, chances, 0.3)
    assert balanced(chosen) == pytest.approx(max(map(balanced, np.unique(chances))))
    assert choose_threshold(np.array([1, 0, 0, 0, 255]), chances[:5], 0.3) == 0.3


def test_a_difference_of_aucs_has_delongs_interval():
    (truth, first), (_, second) = sample(1, strength=1.5), sample(2)
    values = [auc_by_case(truth, chances)[None] for chances in (first, second)]
    difference = paired_difference([PairedSite(*values, list(map(str, range(len(truth)))))])
    known = truth != 255
    aucs = [metrics.roc_auc_score(truth[known], chances[known]) for chances in (first, second)]
    assert difference.estimate == pytest.approx(aucs[0] - aucs[1])
    wins = [np.sign(c[truth == 1, None] - c[truth == 0]) / 2 for c in (first, second)]
    gain = wins[0] - wins[1]
    variance = sum(gain.mean(axis).var(ddof=1) / gain.shape[1 - axis] for axis in (0, 1))
    assert np.ptp(difference.over_patients) / 2 == pytest.approx(1.97 * variance**0.5, rel=0.06)
