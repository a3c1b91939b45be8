"""Finding which case each predicted mask belongs to, without ever guessing between two."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dfq_mm.data.cases import Case, CaseTable, split_of_word
from dfq_mm.data.discovery.listing import list_files
from dfq_mm.data.discovery.manifests import Manifest, read_manifest
from dfq_mm.data.discovery.pairing import without_image_affix, without_mask_affix
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import bullets, examples, fold, squeeze
from dfq_mm.data.storage.formats import (
    DICOM_SUFFIXES,
    PICTURE_SUFFIXES,
    is_picture,
    scan_stem,
    split_suffix,
)

_PREDICTION_AFFIX = re.compile(
    r"[-_. ](?:pred|prediction|predicted|output)(?:[-_. ](?:mask|seg))?$"
    r"|^(?:pred|prediction)[-_. ]",
    re.IGNORECASE,
)
# Names that many cases' files share, so that only the folder above tells them apart.
_ANONYMOUS = ("", "pred", "prediction", "results", "dicom", "dicomanon", "patientdicom", "inphase")
_SLICES = PICTURE_SUFFIXES + DICOM_SUFFIXES


@dataclass(frozen=True)
class Matches:
    """Each case's prediction, and the files that belong to no case."""

    files: dict[Case, Path] = field(default_factory=dict)
    strays: list[Path] = field(default_factory=list)
    manifest: Manifest = field(default_factory=Manifest)


def _loose(name: str) -> str:
    """Tools replace the characters that they dislike in a file name, each in its own way."""
    return re.sub(r"[\W_]+", "-", fold(name))


_SPELLINGS: tuple[Callable[[str], str], ...] = (str, fold, _loose)


def _names(case: Case) -> set[str]:
    stem = case.image.name if case.image.is_dir() else split_suffix(case.image)[0]
    names = {case.name, stem, without_image_affix(stem) or stem, case.image.name}
    if case.mask:
        names.add(scan_stem(case.mask))
    return names | {f"{case.site}_{name}" for name in names}


class _Index:
    """The cases of a table under every name that a tool might give their predictions."""

    def __init__(self, table: CaseTable, sites: Sequence[str]) -> None:
        self.sites = sites
        self.site_of_folder = {_loose(site): site for site in table.sites}
        self.site_of_folder |= {site: site for site in table.sites}
        # By (folder, spelling, name), where the folder "" stands for any.
        self.by_name: dict[tuple[str, int, str], list[Case]] = defaultdict(list)
        for case in table.cases:
            forms = {(i, spell(n)) for n in _names(case) for i, spell in enumerate(_SPELLINGS)}
            for folder in {"", fold(case.name), fold(case.image.parent.name)}:
                for spelling, name in forms:
                    self.by_name[folder, spelling, name].append(case)

    def _lookup(self, folder: str, name: str) -> Iterator[list[Case]]:
        for spelling, spell in enumerate(_SPELLINGS):
            yield self.by_name.get((fold(folder), spelling, spell(name)), [])

    def _named(self, stem: str, parent: str) -> Iterator[list[Case]]:
        """The cases that go by this name, then those that go by ever looser forms of it."""
        bare = _PREDICTION_AFFIX.sub("", stem, count=1)
        if parent and squeeze(without_mask_affix(without_image_affix(bare))) in _ANONYMOUS:
            yield from self._lookup(parent, bare)
            yield from self._lookup("", parent)
            return
        for name in dict.fromkeys((stem, bare, without_mask_affix(bare))):
            for folder in dict.fromkeys((parent, "")):
                yield from self._lookup(folder, name)

    def _site(self, folders: Sequence[str]) -> str | None:
        names = (name for folder in folders for name in (folder, _loose(folder)))
        return next((self.site_of_folder[n] for n in names if n in self.site_of_folder), None)

    def candidates(self, top: str, folders: Sequence[str], stem: str) -> list[Case]:
        """The cases that the file ``top/folders/stem`` can be for."""
        site = self._site(folders) or (None if self.sites else self._site([top]))
        splits = {split_of_word(f) for f in folders if f not in self.site_of_folder} - {None}
        for named in self._named(stem, folders[-1] if folders else ""):
            cases = [
                case
                for case in named
                if site in (None, case.site) and (not splits or case.split in (None, *splits))
            ]
            if cases:
                cases = [case for case in cases if case.site in self.sites] or cases
                shared = [_shared_folders(folders, case) for case in cases]
                most = max(shared)
                return [case for case, count in zip(cases, shared, strict=True) if count == most]
        return []


def _shared_folders(folders: Sequence[str], case: Case) -> int:
    return len({*map(fold, folders)} & {*map(fold, case.image.parent.parts)})


def match_predictions(folder: Path, table: CaseTable, sites: Sequence[str] = ()) -> Matches:
    """Pair the masks under ``folder`` with cases, by their names and the folders that they are in.

    A list that the predicting tool left comes before names. A name that several sites use is
    taken to mean the one among ``sites``.

    Raises:
        InputError: A file fits several cases, or a case several files.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the folder that holds the predictions.")
    files = list(list_files(folder))
    manifest = read_manifest(folder, files, table)
    index, top = _Index(table, sites), folder.resolve().name
    claims: dict[Case, list[Path]] = defaultdict(list)
    problems = []

    def claim(path: Path, *, volumes_only: bool = False) -> bool:
        cases = manifest.cases.get(path)
        if cases is None:
            cases = index.candidates(top, path.relative_to(folder).parent.parts, scan_stem(path))
        if volumes_only:
            cases = [c for c in cases if not is_picture(c.image)]
        if len(cases) > 1:
            problems.append(f"{path} could be {examples(cases, 4)}")
        elif cases:
            claims[cases[0]].append(path)
        return bool(cases)

    unclaimed: dict[Path, list[Path]] = defaultdict(list)
    for path in files:
        is_extra = (
            path not in manifest.cases and path.relative_to(folder).parts[0] in manifest.extras
        )
        if not is_extra and not claim(path):
            unclaimed[path.parent].append(path)
    strays = []
    for parent, paths in unclaimed.items():
        slices = parent != folder and len(paths) > 1 and split_suffix(paths[0])[1] in _SLICES
        if not (slices and claim(parent, volumes_only=True)):
            strays += paths
    for paths in claims.values():
        # `dfq-mm predict` may have written a DICOM SEG of the same mask beside the one it lists.
        if any(path in manifest.cases for path in paths):
            paths[:] = [p for p in paths if p in manifest.cases or p.suffix not in DICOM_SUFFIXES]
    problems += [f"{case} has {examples(paths)}" for case, paths in claims.items() if paths[1:]]
    if problems:
        raise InputError(
            "Predictions do not pair one to one with cases. Keep one file a case, named "
            f"SITE/CASE or SITE_CASE, or name their site with --site:{bullets(problems)}"
        )
    fresh = {case: paths[0] for case, paths in claims.items() if case not in manifest.failed}
    return Matches(fresh, strays, manifest)
