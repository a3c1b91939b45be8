"""Scores of a classifier, from class indices [N] and probabilities [N, K]. All run from 0 to 1."""

import numpy as np
from numpy.typing import ArrayLike


def accuracy(labels: ArrayLike, probabilities: ArrayLike) -> float:
    """The share of cases whose most probable class is the true one."""
    return float(np.mean(np.argmax(probabilities, axis=1) == np.asarray(labels)))


def balanced_accuracy(labels: ArrayLike, probabilities: ArrayLike) -> float:
    """The mean recall of the classes that occur among the labels."""
    labels = np.asarray(labels)
    correct = np.argmax(probabilities, axis=1) == labels
    return float(np.mean([correct[labels == label].mean() for label in np.unique(labels)]))


def auc(labels: ArrayLike, probabilities: ArrayLike) -> float | None:
    """The area under the ROC curve, each class that occurs against the rest, averaged.

    None when all cases are of one class, since no pair of cases can then be ranked.
    """
    # scikit-learn takes a second to import, which segmentation need not pay.
    from sklearn.metrics import roc_auc_score

    labels, probabilities = np.asarray(labels), np.asarray(probabilities)
    present = np.unique(labels)
    if len(present) < 2 or not np.isfinite(probabilities).all():
        return None
    return float(np.mean([roc_auc_score(labels == k, probabilities[:, k]) for k in present]))


SCORES = {"accuracy": accuracy, "balanced_accuracy": balanced_accuracy, "auc": auc}
