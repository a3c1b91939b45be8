"""Finding a scan among those that a folder already holds, and a free name for a new one."""

import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path

from more_itertools import map_reduce

from dfq_mm.data.names import fold, printable
from dfq_mm.data.storage.shelf import PREVIOUS
from dfq_mm.inference.ledger import Entry, Ledger


class EarlierScans:
    """A ledger's entries as a run found them, indexed, and the names that are in use."""

    def __init__(self, ledger: Ledger) -> None:
        entries = list(ledger.entries.values())
        self._untaken = set(entries)
        self.at_path = map_reduce(entries, lambda entry: os.path.realpath(entry.input))
        self.by_content: dict[tuple[str | None, str], list[Entry]] = defaultdict(list)
        for entry in entries:
            self.by_content[entry.input_digest, fold(entry.wanted_name)].append(entry)
        self.corrections: dict[str | None, list[Entry]] = defaultdict(list)
        # A correction that still lies under a name keeps that name for its own scan.
        self._reserved: dict[str, str | None] = {}
        for correction in ledger.corrections:
            self.corrections[correction.input_digest].append(correction)
            mask = Path(str(correction.mask))
            if mask.parts[0] != PREVIOUS and (ledger.root / mask).exists():
                self._reserved[fold(correction.name)] = correction.input_digest
        self._names = {fold(entry.name) for entry in entries}
        self._listed = {entry.listed_as for entry in entries}
        self.files = {fold(name) for entry in entries for name in entry.files}

    def take(self, entry: Entry) -> bool:
        """Whether no other scan of this run has had the entry. It is this one's from now on."""
        was_free = entry in self._untaken
        self._untaken.discard(entry)
        return was_free

    def release(self, entry: Entry) -> None:
        self._names.discard(fold(entry.name))
        self._listed.discard(entry.listed_as)
        self.files -= set(map(fold, entry.files))

    def new_name(self, wanted: str, digest: str) -> str:
        name = next(
            name
            for name in chain([wanted], (f"{wanted}-{number}" for number in count(2)))
            if fold(name) not in self._names and self._reserved.get(fold(name), digest) == digest
        )
        self._names.add(fold(name))
        return name

    def new_listing(self, path: Path, before: Sequence[str]) -> str:
        """The path as it was given, unless that stood for another scan, in another directory."""
        listed = printable(path).strip()
        if listed in self._listed and listed not in before:
            listed = printable(path.absolute()).strip()
        self._listed.add(listed)
        return listed
