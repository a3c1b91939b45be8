"""Predicting and scoring labelled cases, with no host's runner."""

from collections.abc import Mapping, Sequence

from dfq_mm.data.cases import Case
from dfq_mm.inference.predictor import Predictor
from dfq_mm.inference.trained import TrainedModel
from dfq_mm.metrics.classification import scores_of_case
from dfq_mm.metrics.protocols import score_structures
from dfq_mm.metrics.results import CaseScore


def case_scores(model: TrainedModel, cases: Sequence[Case]) -> list[CaseScore]:
    """The rows that a run's ``cases.csv`` would have."""
    rows, predictor = [], Predictor(model, review=False)
    for case, scan, result in predictor.of_cases(cases):
        scores: Mapping[str, Mapping[str, float]]
        if result.mask is None:
            scores = scores_of_case(case, model.labels, result.probabilities, predictor.thresholds)
        else:
            truth, structures = model.truth(case, scan), model.labels.structures
            scores = score_structures(result.mask, truth, structures, model.protocol, scan.spacing)
        rows += [CaseScore(case.site, case.name, *item, case.patient) for item in scores.items()]
    return rows
