"""Measuring a model's source cases, for the reference that its checkpoint carries."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from more_itertools import map_reduce
from scipy import optimize, special

from dfq_mm.data.cases import Case, finding_counts
from dfq_mm.data.scans import Scan, read_case
from dfq_mm.data.splits import spread_over_sites
from dfq_mm.inference import reference as measuring
from dfq_mm.inference.calibration import LEAST_CASES
from dfq_mm.inference.case_scores import case_scores
from dfq_mm.inference.models import Model, ScanStatistics
from dfq_mm.inference.patches import in_batches
from dfq_mm.inference.reference import Reference
from dfq_mm.inference.trained import TrainedModel
from dfq_mm.inference.trials import calibrated_by, held_out_trials
from dfq_mm.metrics.cleaning import among, connected_pieces
from dfq_mm.metrics.findings import choose_threshold
from dfq_mm.metrics.results import CaseScore

_CASES, _CALIBRATION_CASES = 192, 1000


def _temperature(classes: Sequence[str], rows: Sequence[CaseScore]) -> float:
    """The one that makes the true classes likeliest. Few easy cases never sharpen a model."""
    if not rows:
        return 1.0
    probabilities = [[row.scores[f"p_{name}"] for name in classes] for row in rows]
    logits = np.log(np.clip(probabilities, 1e-300, None))
    truth = np.arange(len(rows)), np.array([classes.index(row.structure) for row in rows])

    def cross_entropy(temperature: float) -> float:
        return -special.log_softmax(logits / temperature, axis=1)[truth].mean()

    return float(optimize.minimize_scalar(cross_entropy, bounds=(1, 20), method="bounded").x)


def _thresholds(
    findings: Sequence[str], train: Sequence[Case], rows: Sequence[CaseScore]
) -> dict[str, float]:
    thresholds = {}
    for name, (has, lacks) in finding_counts(train, findings).items():
        scores = [row.scores for row in rows if row.structure == name]
        truth, chances = (np.array([s[key] for s in scores]) for key in ("truth", "probability"))
        thresholds[name] = choose_threshold(truth, chances, (has + 1) / (has + lacks + 2))
    return thresholds


def still_cleaned(model: TrainedModel, cases: Sequence[Case]) -> tuple[str, ...]:
    """Of the structures that a model cleans, those that are one piece in each of these cases."""
    names, structures = model.cleaned, model.labels.structures
    for case in cases:
        if names:
            truth = model.truth(case, read_case(case))
            names = tuple(n for n in names if connected_pieces(among(truth, structures[n]))[1] < 2)
    return names


def widened_reference(first: TrainedModel, tuned: TrainedModel, cases: Sequence[Case]) -> Reference:
    """For a model that was tuned on ``cases`` without its sources, which cannot be measured again.

    The sources' features are taken to have drifted as far as those of any of these cases, which
    the weights moved for, and the distance that counts as unusual grows by that drift.
    """
    reference = first.reference
    furthest, moved = reference.feature_distance, []
    for case in tuned.sample_of(cases, _CASES) if furthest else ():
        patches = tuned.prepare(read_case(case)).typical_patches()
        before, after = (model.pooled_features(patches).mean(axis=0) for model in (first, tuned))
        drift = reference.distance(after - before + reference.feature_mean)
        drifted = math.hypot(reference.feature_distance, drift)
        furthest = max(furthest, drifted, reference.distance(after))
        moved.append(after)
    of_site = reference.distance(np.mean(moved, axis=0)) if moved else 0.0
    return replace(
        reference.widened_by(_described(tuned, cases)),
        feature_distance=furthest,
        site_distance=max(reference.site_distance, of_site),
    )


def _with_statistics(
    model: Model, cases: Sequence[Case]
) -> Iterator[tuple[Case, Scan, ScanStatistics]]:
    """Pictures share a pass of the network."""
    for batch in in_batches((model.prepare(read_case(case)), case) for case in cases):
        each = model.statistics([prepared for prepared, _ in batch])
        yield from ((case, one.scan, found) for (one, case), found in zip(batch, each, strict=True))


def _described(model: TrainedModel, train: Sequence[Case]) -> Reference:
    """The ranges and means of a sample of these cases."""
    kinds, cases, features, sample = set(), [], [], model.sample_of(train, _CASES)
    for case, scan, statistics in _with_statistics(model, sample):
        measures = statistics.measures
        if model.task == "segmentation":
            mask = model.truth(case, scan)
            measures |= measuring.structure_measures(mask, model.labels.structures, scan.spacing)
        kinds.add(measuring.kind_of(scan))
        # An absent structure has no size, but its 0 pieces say that it may be absent.
        sizes = ("volume:", "share:")
        cases.append({n: v for n, v in measures.items() if v or not n.startswith(sizes)})
        features.append(statistics.features)
    sites = map_reduce(range(len(sample)), lambda place: sample[place].site).values()
    reference = Reference(
        sorted(kinds),
        measuring.ranges_of(cases),
        **measuring.feature_summary(by_case := np.array(features)),
        site_ranges=measuring.site_ranges_of([[cases[n] for n in site] for site in sites]),
    )
    measured = [site for site in sites if len(site) > 1 and reference.feature_distance]
    furthest = max((reference.distance_of_site(by_case[site]) for site in measured), default=0.0)
    return replace(reference, site_distance=furthest)


def describe_sources(
    model: TrainedModel,
    train: Sequence[Case],
    val: Sequence[Case] = (),
    val_rows: Sequence[CaseScore] = (),
) -> Reference:
    """Of a sample of the training cases. ``val`` calibrates confidence and a classifier's outputs.

    ``val_rows`` are its scores before any temperature, which spare predicting it again.
    """
    model = replace(model, reference=_described(model, train))
    reference, classes = model.reference, model.labels.classes
    if model.task == "classification":
        rows = val_rows or case_scores(model, spread_over_sites(val, _CALIBRATION_CASES))
        if model.labels.multi_label:
            reference = replace(reference, thresholds=_thresholds(classes, train, rows))
        else:
            reference = replace(reference, temperature=_temperature(classes, rows))
    if len(val) < LEAST_CASES:
        return reference
    trials = held_out_trials(replace(model, reference=reference), val)
    return replace(reference, calibration=calibrated_by(model, trials))
