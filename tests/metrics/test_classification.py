import numpy as np
import pytest
from sklearn import metrics

from dfq_mm.metrics.classification import accuracy, auc, balanced_accuracy


def test_scores_equal_scikit_learn_and_counted_pairs():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 80, p=[0.6, 0.3, 0.1])
    probabilities = rng.dirichlet(np.ones(3), 80).round(1)
    predicted = probabilities.argmax(axis=1)
    assert accuracy(labels, probabilities) == metrics.accuracy_score(labels, predicted)
    assert balanced_accuracy(labels, probabilities) == pytest.approx(
        metrics.balanced_accuracy_score(labels, predicted)
    )
    gaps = [probabilities[labels == k, k, None] - probabilities[labels != k, k] for k in range(3)]
    assert auc(labels, probabilities) == pytest.approx(
        np.mean([(np.sign(gap).mean() + 1) / 2 for gap in gaps])
    )


def test_absent_classes():
    probabilities = [[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.2, 0.1, 0.7]]
    assert balanced_accuracy([0, 2, 2], probabilities) == 0.75
    assert auc([0, 2, 2], probabilities) == 1
    assert auc([1, 1, 1], probabilities) is None
