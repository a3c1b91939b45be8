"""Scoring a folder of masks, from any tool, against a data set."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from dfq_mm.data.case_facts.facts import Progress
from dfq_mm.data.case_facts.label_guess import guess_labels
from dfq_mm.data.case_facts.patients import find_patients
from dfq_mm.data.cases import SPLITS, Case, CaseTable
from dfq_mm.data.checks.incomplete_masks import missing_organs
from dfq_mm.data.discovery.matching import Matches, match_predictions
from dfq_mm.data.errors import InputError, check_choice
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.labels.maps import list_values, values_to_decode
from dfq_mm.data.labels.naming import classes_of_values
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.names import bullets, examples, grouped_notes
from dfq_mm.data.readers.mask_values import distinct_values
from dfq_mm.data.scans import read_annotation, read_scan
from dfq_mm.data.splits import scored_cases
from dfq_mm.metrics.protocols import Protocol, get_protocol, score_structures
from dfq_mm.metrics.results import CaseScore
from dfq_mm.metrics.surface import DISTANCES, IN_PREDICTION

VALUES = ("auto", "indices", "stored")
MISSING = ("error", "empty", "skip")
_MOST_BINARY_VALUES = 16
_UNDEFINED_DISTANCES = dict.fromkeys(DISTANCES, np.nan)
_INVERTED_SHARE = 0.6
_INVERTED = (
    "predictions look inverted: they cover the background and leave out the structure. If so, "
    "save them with the background as in the data set's masks"
)

Scores = dict[str, dict[str, float]]


@dataclass(frozen=True)
class FolderScores:
    """A row for each case and structure. ``missing`` are the cases that had no prediction."""

    rows: tuple[CaseScore, ...]
    protocol: Protocol
    distance_unit: str
    warnings: tuple[str, ...] = ()
    missing: tuple[Case, ...] = ()


@dataclass(frozen=True)
class _Reading:
    """One case's scores if its prediction's values are taken in one way."""

    scores: Scores
    empty: bool
    #: Whether it covers most of the truth's background, and little of its foreground.
    inverted: bool


def _decodings(
    stored: np.ndarray, path: Path, labels: LabelScheme, site: str, values: str
) -> dict[str, np.ndarray]:
    """The class indices under each convention that the file fits."""
    present, at_site = distinct_values(stored), labels.for_site(site)
    schemes = {"indices": LabelScheme(labels.classes)} if values != "stored" else {}
    if values != "indices":
        # "Not zero" would also swallow a probability map.
        if at_site.label_map != "binary" or len(present) <= _MOST_BINARY_VALUES:
            schemes["stored"] = at_site
        # `dfq-mm predict` knows no site, and so writes by the general label map.
        general = LabelScheme(labels.classes, labels.label_map)
        written = general.encode(np.arange(len(labels.classes)), picture=stored.ndim == 2)
        if values == "auto" and general.label_map != at_site.label_map and {*present} <= {*written}:
            schemes["general"] = general
    decodings: dict[str, np.ndarray] = {}
    for name, scheme in schemes.items():
        if scheme.label_map is None and "indices" in decodings:
            decodings[name] = decodings["indices"]
            continue
        with suppress(InputError):
            classes = scheme.decode(stored, path)
            decodings[name] = np.where(classes == IGNORE, np.uint8(0), classes)
    if not decodings:
        expected = {
            "indices": f"class indices (0 to {len(labels.classes) - 1})",
            "stored": "the values of the data set's own masks",
        }
        raise InputError(
            f"{path} holds {list_values(present)}. A prediction must hold "
            f"{expected.get(values) or ', or '.join(expected.values())}."
        )
    return decodings


def _is_inverted(classes: np.ndarray, truth: np.ndarray) -> bool:
    if 2 * np.count_nonzero(classes) < classes.size - np.count_nonzero(truth):
        return False
    outside, inside = classes[truth == 0], classes[(truth != 0) & (truth != IGNORE)]
    spills = np.count_nonzero(outside) > _INVERTED_SHARE * outside.size
    return bool(spills and np.count_nonzero(inside) <= (1 - _INVERTED_SHARE) * inside.size)


def _score(
    case: Case, path: Path | None, labels: LabelScheme, protocol: Protocol, values: str
) -> tuple[dict[str, _Reading], str, list[tuple[Path, str]]]:
    """A case's readings, the unit of their distances, and what the readers noted."""
    scan, at_site = read_scan(case.image), labels.for_site(case.site)
    truth, noted = labels.read_noted(case, scan)
    notes = [*scan.notes, *noted]
    if path and case.mask and path.exists() and path.samefile(case.mask):
        raise InputError(f"{path} is the data set's own mask. Give the predictions' folder first.")
    if path is None:
        decodings = dict.fromkeys(("indices", "stored", "general"), np.zeros_like(truth))
    else:
        predicted = read_annotation(path, scan)
        notes += predicted.notes
        if predicted.segments.names and classes_of_values(at_site, predicted.segments, path):
            named = at_site.decode(predicted.values, path, predicted.segments)
            decodings = dict.fromkeys(("indices", "stored", "general"), named)
        else:
            stored = values_to_decode(predicted, at_site.label_map, len(labels.classes))
            decodings = _decodings(stored, path, labels, case.site, values)
    readings: dict[str, _Reading] = {}
    for name, classes in decodings.items():
        same = (r for other, r in readings.items() if np.array_equal(classes, decodings[other]))
        readings[name] = next(same, None) or _Reading(
            score_structures(classes, truth, labels.structures, protocol, scan.spacing),
            not classes.any(),
            _is_inverted(classes, truth),
        )
    return readings, protocol.distance_unit(scan.spacing), notes


def _convention(
    site: str, readings: Mapping[Case, Mapping[str, _Reading]], written_by_us: bool
) -> str:
    """The one way of taking the values that fits all of a site's predictions."""
    of_site = [options for case, options in readings.items() if case.site == site]
    fitting = [name for name in of_site[0] if all(name in options for options in of_site)]
    # Under {6: 1, "other": 0}, masks of 0 and 1 fit the data set's values, but would all be blank.
    fitting = [name for name in fitting if not all(o[name].empty for o in of_site)] or fitting
    if not fitting:
        raise InputError(
            f"Some predictions for {site} hold class indices, and others the values of the data "
            "set's masks. Save them all in one way; --values indices names those that differ."
        )
    if written_by_us:
        return fitting[-1]  # By the general label map if that fits, as `dfq-mm predict` writes.
    if any(options[name] is not options[fitting[0]] for options in of_site for name in fitting):
        raise InputError(
            f"The predictions for {site} can be read as class indices or as the values of the data "
            "set's masks, with different results. Give --values indices or --values stored."
        )
    return fitting[0]


def _never_predicted(readings: Collection[_Reading], labels: LabelScheme) -> list[str]:
    """A model that was trained on merged values lacks some of the classes that are guessed."""
    predicted = {name for r in readings for name, row in r.scores.items() if row[IN_PREDICTION]}
    lacking = [name for name in labels.structures if name not in predicted]
    warning = (
        f"No prediction holds {examples(lacking, 8)}. If the model takes several of the masks' "
        "values as one class, give its labels with --config or --labels."
    )
    return [warning] if predicted and lacking else []


def expected_cases(
    table: CaseTable, sites: Sequence[str], split: str | None, matches: Matches, warnings: list[str]
) -> list[Case]:
    """Those to score. What is left out is added to ``warnings``."""
    if not sites:
        predicted = {case.site for case in matches.files}
        sites = [site for site in table.sites if site in predicted]
        if others := [site for site in table.sites if site not in predicted]:
            warnings.append(f"Sites with no predictions are not scored: {examples(others, 8)}.")
    if split is None:
        cases = [case for site in sites for case in scored_cases(table, site)]
    else:
        grouped = find_patients(replace(table, cases=(*chain(*map(table.of_site, sites)),))).table
        cases = [case for case in grouped.cases if split in ("all", case.split)]
        if sites and not cases:
            raise InputError(
                f"No case of {examples(sites)} is marked {split}. Leave out --split, or give "
                "--split all."
            )
    chosen = set(cases)
    if extra := [case for case in matches.files if case.site in sites and case not in chosen]:
        warnings.append(
            f"Predictions for cases not marked {split or 'test'} are not scored: "
            f"{examples(extra)}. --split all includes them."
        )
    return cases


def score_folder(
    predictions: str | Path,
    data: CaseTable | str | Path,
    *,
    labels: LabelScheme | None = None,
    protocol: Protocol | str = "strict",
    sites: Sequence[str] = (),
    split: str | None = None,
    cases: Sequence[Case] | None = None,
    files: Mapping[Case, Path] | None = None,
    values: str = "auto",
    missing: str = "error",
    progress: Progress = iter,
) -> FolderScores:
    """Score the masks under ``predictions`` on each image's own grid. Nothing is written.

    Args:
        labels: By default those that nnU-Net was given, or what the layout and masks suggest.
        sites: By default, those that have any prediction.
        split: "train", "val", "test" or "all". By default a site's test cases, or all if it has
            none, as at the end of a training run.
        cases: The cases to score, in place of ``sites`` and ``split``.
        files: Each case's prediction, in place of pairing by name.
        values: Whether predictions hold class "indices" or the data set's "stored" values.
            "auto" takes the one that fits, and refuses if both do and the results differ.
        missing: A case with no prediction is an "error", is scored as "empty", or is left out
            with a warning ("skip").

    Raises:
        InputError: With every file that is ambiguous, missing or unreadable.
    """
    check_choice("values", values, VALUES)
    check_choice("missing", missing, MISSING)
    check_choice("split", split, (*SPLITS, "all", None))
    table = data if isinstance(data, CaseTable) else load_cases(data)
    if table.task != "segmentation":
        raise InputError(f"{table.root} has no masks. Score a classifier with `dfq-mm score`.")
    protocol = get_protocol(protocol) if isinstance(protocol, str) else protocol
    named = [sites] if isinstance(sites, str) else sites
    sites = list(dict.fromkeys([c.site for c in cases] if cases else map(table.find_site, named)))
    if files is None:
        matches = match_predictions(Path(predictions), table, sites)
    else:
        matches = Matches({case: Path(path) for case, path in files.items()})
    if values == "auto" and matches.manifest.values == "indices":
        values = "indices"

    warnings = [f"Files that match no case: {examples(matches.strays)}."] if matches.strays else []
    if cases is None:
        cases = expected_cases(table, sites, split, matches, warnings)
    absent = [case for case in cases if case not in matches.files]
    if len(absent) == len(cases):
        example = next(iter(cases or table.cases))
        raise InputError(
            f"{predictions} holds no prediction for the cases to score. Name each after its case "
            f"or its image, such as {example} with a mask's suffix.{bullets(warnings)}"
        )
    if absent:
        count = f"{len(absent)} of {len(cases)} cases have no prediction"
        if missing == "error":
            raise InputError(
                f"{count}: {examples(absent, 10)}. Add them, or give --missing empty to score "
                f"them as empty masks or --missing skip to leave them out.{bullets(warnings)}"
            )
        fate = "are scored as empty" if missing == "empty" else "are left out of the scores"
        warnings.append(f"{count} and {fate}: {examples(absent)}.")

    # The manifest's labels are those of the data that a raw nnU-Net data set was written from.
    known_labels = labels or (None if table.stated_labels else matches.manifest.labels)
    labels = known_labels or guess_labels(table, progress=progress)
    readings, units, problems, notes = {}, {}, [], []
    for case in progress([c for c in cases if missing == "empty" or c in matches.files]):
        try:
            path = matches.files.get(case)
            readings[case], units[case], noted = _score(case, path, labels, protocol, values)
            notes += noted
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError(f"Some cases cannot be scored:{bullets(problems, 50)}")
    unit = "mm" if "mm" in units.values() else "px"
    no_distances = {case: _UNDEFINED_DISTANCES for case in units if units[case] != unit}
    if no_distances:
        warnings.append(
            f"The distances are in mm, and leave out {examples([*no_distances])}, which have no "
            "spacing. Scored without the others, these get distances in pixels."
        )
    ours = matches.manifest.values == "stored"
    conventions = {site: _convention(site, readings, ours) for site in {c.site for c in readings}}
    chosen = {case: options[conventions[case.site]] for case, options in readings.items()}
    notes += [(matches.files[case], _INVERTED) for case in chosen if chosen[case].inverted]
    warnings += grouped_notes(notes) + missing_organs(table.cases, labels, {}, named=chosen)
    rows = tuple(
        CaseScore(
            case.site, case.name, structure, scores | no_distances.get(case, {}), case.patient
        )
        for case, reading in chosen.items()
        for structure, scores in reading.scores.items()
    )
    if not (known_labels or table.stated_labels):
        warnings += _never_predicted(chosen.values(), labels)
    return FolderScores(rows, protocol, unit, tuple(warnings), tuple(absent))
