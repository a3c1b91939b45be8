"""Scores of a classifier, from class indices [N] and probabilities [N, K]. All run from 0 to 1."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from dfq_mm.data.cases import Case
from dfq_mm.data.labels import LabelScheme
from dfq_mm.metrics.findings import DEFAULT_THRESHOLD, finding_row


def class_scores(classes: Sequence[str], truth: str, probabilities: ArrayLike) -> dict[str, float]:
    """What is recorded of one case: whether it is ``correct``, and each class's ``p_<class>``."""
    chances = np.asarray(probabilities, float)
    by_class = {f"p_{name}": p for name, p in zip(classes, chances.tolist(), strict=False)}
    # A network may have more outputs than there are classes.
    is_correct = truth in classes and classes.index(truth) == chances.argmax()
    return {"correct": float(is_correct), **by_class}


def scores_of_case(
    case: Case, labels: LabelScheme, probabilities: ArrayLike, thresholds: Mapping[str, float]
) -> dict[str, Mapping[str, float]]:
    """A case's rows: one for its true class, or one for each finding."""
    if not labels.multi_label:
        return {str(case.label): class_scores(labels.classes, str(case.label), probabilities)}
    cuts = (thresholds.get(name, DEFAULT_THRESHOLD) for name in labels.classes)
    rows = map(finding_row, labels.target(case), np.asarray(probabilities), cuts)
    return dict(zip(labels.classes, rows, strict=True))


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


SCORES: dict[str, Callable[[ArrayLike, ArrayLike], float | None]] = {
    "accuracy": accuracy,
    "balanced_accuracy": balanced_accuracy,
    "auc": auc,
}
