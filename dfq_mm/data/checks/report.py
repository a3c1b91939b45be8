"""Describing a data set by site, and finding all its problems in one pass."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from more_itertools import map_reduce

from dfq_mm.data.case_facts.facts import Facts, Progress, read_facts
from dfq_mm.data.case_facts.label_guess import guess_classes, guess_labels
from dfq_mm.data.case_facts.patients import find_patients
from dfq_mm.data.cases import SPLITS, Case, CaseTable
from dfq_mm.data.checks.findings import check_findings, describe_findings
from dfq_mm.data.checks.images import ct_extremes, reading_notes, whole_photographs
from dfq_mm.data.checks.incomplete_masks import missing_organs
from dfq_mm.data.checks.leaks import find_leaks
from dfq_mm.data.checks.odd_masks import class_positions, odd_masks
from dfq_mm.data.checks.odd_scans import odd_scans
from dfq_mm.data.checks.segments import numbered_segments, renumbered_palettes, renumbered_segments
from dfq_mm.data.consensus import are_stray
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.labels.maps import list_values
from dfq_mm.data.names import bullets, examples, fold, spelling
from dfq_mm.data.splits import Split

FORMAT_VERSION = 1


@dataclass(frozen=True)
class CheckReport:
    """What a check found. ``sites`` is plain data; ``labels`` is the scheme that was applied."""

    sites: Mapping[str, Mapping[str, Any]]
    errors: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    labels: LabelScheme | None = None

    def raise_errors(self) -> None:
        """Raise one ``InputError`` that names the errors, if there are any."""
        if self.errors:
            count, most = len(self.errors), 50
            rest = "\n`dfq-mm check --all` lists them all." if count > most else ""
            raise InputError(
                f"The data has {count} problem{'s' * (count > 1)}:"
                f"{bullets(self.errors, most)}{rest}"
            )

    def to_dict(self) -> dict[str, Any]:
        """The form that ``dfq-mm check --json`` prints."""
        return {
            "format_version": FORMAT_VERSION,
            "sites": dict(self.sites),
            "labels": self.labels.to_dict() if self.labels else None,
            "errors": list(self.errors),
            "warnings": list(self.warnings),
        }


@dataclass
class _Findings:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: The names of the classes in each case whose mask or label could be read.
    classes: dict[Case, set[str]] = field(default_factory=dict)


def _check_masks(facts: Mapping[Case, Facts], labels: LabelScheme, findings: _Findings) -> None:
    schemes = {site: labels.for_site(site) for site in {case.site for case in facts}}
    inverted, merged, positions, in_a_corner = [], [], {}, 0
    for case, case_facts in facts.items():
        if case.mask is None or not case_facts.values:
            continue
        scheme = schemes[case.site]
        try:
            class_of = case_facts.classes_of_values(scheme, case.mask, case_facts.segments)
        except InputError as error:
            findings.errors.append(str(error))
            continue
        findings.classes[case] = {labels.classes[i] for i in {*class_of.values()} - {0, IGNORE}}
        positions[case] = class_positions(case_facts, class_of)
        corners = [class_of.get(value, 0) not in (0, IGNORE) for value in case_facts.corners]
        in_a_corner += any(corners)
        if all(corners):
            inverted.append(case.mask)
        if scheme.label_map == "binary" and sum(map(bool, class_of.values())) > 2:
            merged.append(f"{case.mask} ({list_values(case_facts.values)})")
    # Where other structures reach the corners, a few may well fill their scan.
    if len(inverted) > len(findings.classes) / 10 or 0 < len(inverted) == in_a_corner:
        findings.warnings.append(
            f"Masks with foreground in every corner: {examples(inverted)}. If their background "
            "is not 0, say so in label_map, such as {255: 0, 0: 1}."
        )
    if merged:
        findings.warnings.append(
            f'label_map="binary" merges several labels in {examples(merged)}. To keep one label '
            'of a site, give it its own map in site_label_maps, such as {6: 1, "other": 0}.'
        )
    findings.warnings.extend(odd_masks(positions, labels.classes))
    if empty := [case for case, names in findings.classes.items() if not names]:
        findings.warnings.append(f"Masks with no foreground: {examples(empty)}.")


def _check_mask_files(facts: Mapping[Case, Facts], findings: _Findings) -> None:
    users = defaultdict(list)
    for case in facts:
        if case.mask is None:
            findings.errors.append(
                f"{case.image} has no mask. Add one, or take the image out of the data set."
            )
        elif case.mask in case.images:
            findings.errors.append(f"{case.mask} is given as its own mask. Correct its row.")
        else:
            users[case.mask].append(case)
    shared = [
        f"{mask} ({examples(cases)})"
        for mask, cases in users.items()
        if len({(case.site, case.patient) for case in cases}) > 1
    ]
    if shared:
        findings.warnings.append(f"One mask serves different patients: {examples(shared)}.")


def _check_class_names(
    facts: Mapping[Case, Facts], labels: LabelScheme | None, findings: _Findings
) -> None:
    by_label = map_reduce(facts, lambda case: case.label or "")
    findings.classes.update({case: {case.label} for case in facts if case.label})
    if unlabelled := by_label.pop("", None):
        findings.errors.append(f"Cases with no label: {examples(unlabelled)}. Give each a class.")
    spellings: dict[str, str] = {}
    for label, cases in by_label.items():
        if labels and label not in labels.classes:
            findings.errors.append(
                f"The class {label!r} of {examples(cases)} is not one of "
                f"{', '.join(labels.classes)}. Rename it, or add it to the config's classes."
            )
        elif (other := spellings.setdefault(spelling(label), label)) != label:
            findings.errors.append(f"One class is spelt {other!r} and {label!r}. Use one spelling.")


def _check_findings(
    table: CaseTable,
    cases: Sequence[Case],
    labels: LabelScheme | None,
    split: Split | None,
    findings: _Findings,
) -> None:
    for case in (case for case in cases if case.label):
        findings.classes[case] = set(case.stated_findings.present or [str(case.label)])
    if labels:
        errors, warnings = check_findings(table, cases, labels, split)
        findings.errors += errors
        findings.warnings += warnings


def _check_coverage(names: tuple[str, ...], split: Split | None, findings: _Findings) -> None:
    """Warn of each class that a site, or the whole training part, lacks."""
    sites = dict.fromkeys(case.site for case in findings.classes)
    train = [case for case in split.train if case in findings.classes] if split else []
    if train and not any(findings.classes[case] for case in train):
        findings.errors.append("No training mask has any foreground. Check label_map.")
    most = max(
        Counter(name for held in findings.classes.values() for name in held).values(), default=0
    )
    for name in names:
        holders = [case for case, held in findings.classes.items() if name in held]
        having = {case.site for case in holders}
        if lacking := [site for site in sites if site not in having]:
            where = f" It is in {examples(holders)}." if having else ""
            findings.warnings.append(
                f"The class {name} is absent from {examples(lacking, 8)}.{where}"
            )
        elif holders and are_stray(len(holders), most):
            findings.warnings.append(
                f"The class {name} is only in {examples(holders)}. Check that it is no slip."
            )
        if having and train and not any(name in findings.classes[case] for case in train):
            findings.warnings.append(
                f"No training case has the class {name}, so it cannot be learnt."
            )


def _span(rows: list[list[Any]]) -> dict[str, list[Any]] | None:
    """The least and greatest on each axis, among the rows with the most axes."""
    axes = max(map(len, rows), default=0)
    columns = list(zip(*(row for row in rows if len(row) == axes), strict=True))
    return {"min": [*map(min, columns)], "max": [*map(max, columns)]} if rows else None


def _describe_site(facts: Mapping[Case, Facts], findings: _Findings) -> dict[str, Any]:
    read = [case_facts for case_facts in facts.values() if case_facts.shape]
    splits = Counter(case.split for case in facts)
    classes = Counter(name for case in facts for name in findings.classes.get(case, ()))
    ends = [end for case_facts in read for end in case_facts.intensity]
    return {
        "cases": len(facts),
        "patients": len({case.patient for case in facts}),
        "splits": {part: splits[part] for part in SPLITS if splits[part]},
        "shape": _span([case_facts.shape for case_facts in read]),
        "spacing": _span([case_facts.spacing for case_facts in read if case_facts.spacing]),
        "channels": sorted({case_facts.channels for case_facts in read}),
        "pixel_types": sorted({case_facts.pixel_type for case_facts in read}),
        "intensity": [min(ends), max(ends)] if ends else None,
        "label_values": sorted({value for case_facts in read for value in case_facts.values}),
        "classes": dict(sorted(classes.items())),
    }


def _check_settings(
    table: CaseTable, facts: Mapping[Case, Facts], labels: LabelScheme | None, findings: _Findings
) -> None:
    kinds = {len(case_facts.shape): case for case, case_facts in facts.items() if case_facts.shape}
    if len(kinds) > 1:
        findings.warnings.append(f"Pictures ({kinds[2]}) and volumes ({kinds[3]}) are mixed.")
    counts = map_reduce((case for case in facts if facts[case].shape), lambda c: facts[c].channels)
    if len(counts) > 1:
        listed = "; ".join(f"{count} in {examples(cases)}" for count, cases in counts.items())
        findings.errors.append(
            f"Cases differ in their channels: {listed}. Give each the same ones."
        )
    for alike in map_reduce(table.sites, spelling).values():
        if len(alike) > 1:
            findings.warnings.append(
                f"The sites {' and '.join(map(repr, alike))} differ only in spelling. If they are "
                "one site, neither is unseen: merge them."
            )
    known = {fold(site) for site in table.sites}
    if stray := [s for s in (labels.site_label_maps if labels else ()) if fold(s) not in known]:
        findings.warnings.append(
            f"site_label_maps names {examples(stray)}, but the sites are {', '.join(table.sites)}."
        )


def check_scans(table: CaseTable, progress: Progress = iter) -> CheckReport:
    """``check_cases`` for one site that has neither masks nor classes."""
    facts = read_facts(table.root, table.cases, masks=False, progress=progress)
    findings = _Findings([error for case_facts in facts.values() for error in case_facts.errors])
    sites = {table.sites[0]: _describe_site(facts, findings)}
    return CheckReport(
        sites, tuple(findings.errors), (*table.notes, *reading_notes(facts), *odd_scans(facts))
    )


def check_cases(
    table: CaseTable,
    labels: LabelScheme | None = None,
    split: Split | None = None,
    *,
    task: str | None = None,
    progress: Progress = iter,
    min_max: bool = True,
) -> CheckReport:
    """Read every case, or those of ``split``, one at a time, and report what is wrong.

    What each file holds is remembered until it changes, so a second check opens no image.

    Args:
        labels: By default, what the layout or the masks' values suggest.
        task: "segmentation" or "classification"; by default, the table's.
        min_max: Whether volumes may be scaled by their extremes, which padding and metal move.
    """
    segmenting = (task or table.task) == "segmentation"
    if segmenting and table.task == "classification":
        problem = f"{table.root} has classes ({examples(table.class_names)}) and no masks."
        return CheckReport(
            {}, (f"{problem} Add masks, or train a classifier with `dfq-mm train auto`.",)
        )
    if not segmenting and not (table.class_names or table.multi_label):
        problem = f"{table.root} has masks and no class labels."
        return CheckReport({}, (f"{problem} Add a label column, or use a segmentation config.",))

    cases = (*split.train, *split.val, *split.test) if split else table.cases
    facts = read_facts(table.root, cases, masks=segmenting, progress=progress)
    findings = _Findings(
        [error for case_facts in facts.values() for error in case_facts.errors], [*table.notes]
    )
    labels = labels and labels.suiting(table)
    multi_label = not segmenting and (table.multi_label or bool(labels and labels.multi_label))
    if labels is None:
        try:
            labels = guess_labels(table, facts) if segmenting else guess_classes(table)
        except InputError as error:
            findings.errors.append(str(error))
    _check_settings(table, facts, labels, findings)
    findings.warnings += reading_notes(facts) + odd_scans(facts)
    findings.warnings += ct_extremes(facts) if min_max else []
    if segmenting:
        _check_mask_files(facts, findings)
        if labels:
            _check_masks(facts, labels, findings)
            findings.errors += renumbered_palettes(facts, labels) + renumbered_segments(
                facts, labels
            )
            findings.warnings += missing_organs(cases, labels, facts)
            findings.warnings += numbered_segments(facts, labels) + whole_photographs(facts, labels)
    elif multi_label:
        _check_findings(table, cases, labels, split, findings)
    else:
        _check_class_names(facts, labels, findings)
    if labels and not multi_label:
        _check_coverage(labels.classes[1:] if segmenting else labels.classes, split, findings)
    checked = {*cases, *(split.left_out if split else ())}
    table = replace(table, cases=tuple(case for case in table.cases if case in checked))
    patients = find_patients(table)
    leaks, doubts = find_leaks(table.cases, patients, split)

    grouped = ((case, facts[case]) for case in patients.table.cases if case in facts)
    by_site = map_reduce(grouped, lambda item: item[0].site, reducefunc=dict)
    sites = {
        site: _describe_site(by_site[site], findings) for site in table.sites if site in by_site
    }
    for site in sites if table.multi_label else ():
        sites[site]["findings"] = describe_findings([*by_site[site]], table.class_names)
    errors = tuple(dict.fromkeys(findings.errors + leaks))
    return CheckReport(sites, errors, tuple(findings.warnings + doubts), labels)
