"""The case table: the one description of a data set that every command and host reads."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from dfq_mm.data.errors import InputError
from dfq_mm.data.names import fold, natural_key, spelling, squeeze
from dfq_mm.data.storage.cache import FileMemo, content_digest

SPLITS = ("train", "val", "test")
#: How a case's findings are written in one cell.
FINDING_JOINT, NO_FINDING = "|", "No Finding"
_NO_FINDING_WORDS = ("nofinding", "nofindings", "none", "normal", "healthy", "negative")

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training", "trainsets"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing", "testsets"), "test"),
}
# The prostate benchmark's sites, in the order in which the papers number them.
_PROSTATE_SITES = (
    ("isbi", "runmc"),
    ("isbi15", "bmc"),
    ("i2cvb", "hcrudb"),
    ("ucl",),
    ("bidmc",),
    ("hk",),
)


def split_of_word(word: str) -> str | None:
    """The split that a folder name or a cell such as "Training" stands for, if any."""
    return _SPLIT_OF_WORD.get(squeeze(word))


def _prostate_number(site: str) -> int | None:
    name = squeeze(site)
    return next((i for i, names in enumerate(_PROSTATE_SITES, 1) if name in names), None)


def means_no_finding(label: str) -> bool:
    """Whether a label beside findings says that there are none."""
    return squeeze(label) in _NO_FINDING_WORDS


def findings_text(present: Iterable[str]) -> str:
    """Findings as one cell."""
    return FINDING_JOINT.join(present) or NO_FINDING


@dataclass(frozen=True)
class Findings:
    """What is known of a case that may have several labels. A finding in neither list is unknown.

    ``absent`` is None for a complete list, where every finding that is not present is absent.
    """

    present: tuple[str, ...]
    absent: tuple[str, ...] | None

    @property
    def is_unknown(self) -> bool:
        """Whether nothing at all is known."""
        return self.absent == () and not self.present

    def has(self, name: str) -> bool | None:
        """None if it is unknown."""
        if name in self.present:
            return True
        return False if self.absent is None or name in self.absent else None


@dataclass(frozen=True)
class Case:
    """One picture or volume with its mask or class.

    ``image`` is a file or a DICOM folder; ``mask`` is a file or a folder of slices. ``name`` and
    ``patient`` mean something within their site only. ``channels`` are the files of further
    channels, after ``image``. ``patient`` takes no part in comparisons, since a split replaces it
    in the cases that it finds to be of one person.
    """

    site: str
    name: str
    image: Path
    mask: Path | None = None
    label: str | None = None
    patient: str = field(default="", compare=False)
    split: str | None = None
    channels: tuple[Path, ...] = ()
    #: Each adds a lesion to ``mask``, as in the BUSI set.
    further_masks: tuple[Path, ...] = ()
    #: A patient cell such as #N/A. Runs of 0.2.0 took it for an id, in their fingerprint and split.
    placeholder: str = field(default="", compare=False, repr=False)
    #: Where a case may have several labels. ``label`` is then only a caption.
    findings: Findings | None = None
    #: Such as a hospital number. It groups cases as DICOM's ids do, and is never written out.
    person_id: str = field(default="", compare=False, repr=False)

    def __post_init__(self) -> None:
        if not self.patient:
            object.__setattr__(self, "patient", self.name)

    @property
    def images(self) -> tuple[Path, ...]:
        """The file of each channel."""
        return (self.image, *self.channels)

    @property
    def stated_findings(self) -> Findings:
        """``findings``, or for a table in which no case happens to have two, its one label."""
        if self.findings or not self.label:
            return self.findings or Findings((), ())
        return Findings(() if means_no_finding(self.label) else (self.label,), None)

    def __str__(self) -> str:
        return f"{self.site}/{self.name}"


def finding_counts(cases: Iterable[Case], names: Sequence[str]) -> dict[str, tuple[int, int]]:
    """For each finding, the numbers of cases in which it is present and absent."""
    alike = Counter(case.stated_findings for case in cases)

    def count(name: str, state: bool) -> int:
        return sum(number for findings, number in alike.items() if findings.has(name) is state)

    return {name: (count(name, True), count(name, False)) for name in names}


@dataclass(frozen=True)
class CaseTable:
    """A data set. ``notes`` say which files and folders its layout left out, and why."""

    root: Path
    layout: str
    cases: tuple[Case, ...]
    notes: tuple[str, ...] = ()
    #: A name for each of a case's ``images``; empty for one unnamed file, even a 4D one.
    channel_names: tuple[str, ...] = ()
    #: What the data set says of its own masks, as the settings of a label scheme.
    stated_labels: Mapping[str, Any] | None = field(default=None, hash=False)
    #: Whether a column states the patients, in which case they are not inferred from file names.
    states_patients: bool = False

    @classmethod
    def of(cls, cases: Iterable[Case]) -> "CaseTable":
        """A table of these cases, with the folder that holds their images as its root."""
        cases = tuple(cases)
        folders = {os.path.abspath(case.image.parent) for case in cases}
        one_drive = len({Path(folder).anchor for folder in folders}) == 1
        return cls(Path(os.path.commonpath(folders) if one_drive else ""), "cases", cases)

    @cached_property
    def sites(self) -> tuple[str, ...]:
        """In natural order; the prostate benchmark's in the papers' order."""
        names = sorted({case.site for case in self.cases}, key=natural_key)
        if all(_prostate_number(name) for name in names):
            names.sort(key=lambda name: _prostate_number(name) or 0)
        return tuple(names)

    @cached_property
    def multi_label(self) -> bool:
        """Whether its cases have findings, of which each may have several."""
        return any(case.findings for case in self.cases)

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        """The labels or the findings of a classification set, in natural order."""
        if self.multi_label:
            stated = {case.stated_findings for case in self.cases}
            names = {name for each in stated for name in (*each.present, *(each.absent or ()))}
        else:
            names = {case.label for case in self.cases if case.label}
        return tuple(sorted(names, key=natural_key))

    @cached_property
    def task(self) -> str:
        """``classification`` if cases have labels and none has a mask, else ``segmentation``."""
        masks = any(case.mask for case in self.cases)
        labelled = self.class_names or self.multi_label
        return "classification" if labelled and not masks else "segmentation"

    def of_site(self, site: str) -> tuple[Case, ...]:
        """The cases of one site."""
        site = self.find_site(site)
        return tuple(case for case in self.cases if case.site == site)

    def find_site(self, name: str) -> str:
        """The site that ``name`` means: itself, in another case, or a prostate site's alias."""
        name = str(name)  # --cfg-options turns a site called 3 into a number
        if name in self.sites:
            return name
        matches = [site for site in self.sites if fold(site) == fold(name)]
        matches = matches or [site for site in self.sites if spelling(site) == spelling(name)]
        if not matches:
            numbered = re.fullmatch(r"domain([1-6])", squeeze(name))
            number = int(numbered[1]) if numbered else _prostate_number(name)
            matches = [site for site in self.sites if number and _prostate_number(site) == number]
        if len(matches) != 1:
            raise InputError(
                f"{self.root} has no site {name!r}. Choose one of: {', '.join(self.sites)}."
            )
        return matches[0]

    def fingerprint(self) -> str:
        """A digest of the rows and the files' contents, unchanged by moving or touching them."""
        digest = hashlib.sha256()
        with FileMemo("digests", self.root) as memo:
            for case in sorted(self.cases, key=lambda case: (case.site, case.name)):
                contents = [
                    memo.get([path], partial(content_digest, path)) if path else None
                    for path in (case.image, case.mask, *case.channels, *case.further_masks)
                ]
                patient = case.placeholder or case.patient
                row: list[Any] = [case.site, case.name, case.label, patient, case.split, *contents]
                row += [case.findings.present, case.findings.absent] if case.findings else []
                digest.update(json.dumps(row).encode())
        return digest.hexdigest()[:16]
