"""The random order in which a folder's cases are labelled for an audit, and its unedited masks.

The order depends on the scans' pixels alone. So it is the same for every model and every run, and
a further batch falls into it at random places.
"""

import hashlib
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from zipfile import BadZipFile

import numpy as np
from more_itertools import map_reduce

from dfq_mm.data.case_facts.patients import find_patients
from dfq_mm.data.cases import CaseTable
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.inference.ledger import ORIGINALS, PREDICTION_ID, Entry, Ledger
from dfq_mm.inference.models import Model

#: An audit takes cases in rounds of this many, so that nobody can stop just before a hard one.
ROUND = 5
_MASKS, _CLASSES = 10, 30


def in_random_order(ledger: Ledger) -> list[Entry]:
    """The cases that an audit speaks for."""
    keys = {e: e.audit_key for e in ledger.entries.values() if e.audit_key is not None}
    return sorted(keys, key=keys.__getitem__)


def sample_size(order: Sequence[Entry]) -> int:
    """Whole rounds that leave a few cases to learn from, unless there are only a few in all."""
    most = _MASKS if any(entry.mask for entry in order) else _CLASSES
    return min(len(order), most, max((len(order) - 3) // ROUND, 1) * ROUND)


def give_keys(entries: Sequence[Entry]) -> None:
    """Each key is uniform from 0 to 1, and one patient's lie evenly apart.

    So every case is about as likely to be among the first, and a patient comes a second time only
    if their share of the cases calls for it.
    """
    for cases in map_reduce(entries, lambda entry: entry.patient).values():
        cases.sort(key=lambda entry: (entry.input_digest or "", entry.name))
        digest = hashlib.sha256(ascii([entry.input_digest for entry in cases]).encode()).digest()
        start = (int.from_bytes(digest[:6], "big") + 1) / 2**48
        for place, entry in enumerate(cases):
            entry.audit_key = (place + start) / len(cases)


def draw_sample(ledger: Ledger, models: Sequence[Model]) -> dict[Entry, int]:
    """The cases to label, each with its place in the order. One that was drawn before stays.

    Patients that a model has learnt from would flatter it, and are left out.
    """
    entries = {e.as_case(): e for e in ledger.entries.values() if e.confidence is not None}
    if not entries:
        return {}
    table = CaseTable(ledger.root, "predictions", tuple(entries))
    for case in find_patients(table).table.cases:
        entries[case].patient = case.patient
    for model in models:
        for case in model.seen_cases(table):
            entries[case].seen, entries[case].audit_key = True, None
    give_keys([e for e in entries.values() if e.audit_key is None and not e.seen])
    order = in_random_order(ledger)
    for entry in order[: sample_size(order)]:
        entry.drawn = True
    _drop_replaced_masks(ledger)
    return {entry: place for place, entry in enumerate(order, start=1) if entry.drawn}


def keep_mask(ledger: Ledger, entry: Entry, classes: np.ndarray) -> None:
    """Save a hidden copy, since a reviewer may correct the mask in place."""
    with atomic_path(ledger.root / ORIGINALS / f"{entry.prediction}.npz") as temporary:
        np.savez_compressed(temporary, classes=classes)


def _drop_replaced_masks(ledger: Ledger) -> None:
    current, folder = {e.prediction for e in ledger.entries.values()}, ledger.root / ORIGINALS
    for path in folder.glob("*.npz"):
        if re.fullmatch(PREDICTION_ID, path.stem) and path.stem not in current:
            path.unlink()


def kept_mask(ledger: Ledger, entry: Entry) -> np.ndarray | None:
    """The class indices as they were predicted, unless the copy is lost or damaged."""
    path = ledger.root / ORIGINALS / f"{entry.prediction}.npz"
    damage = (OSError, ValueError, KeyError, EOFError, BadZipFile, zlib.error)
    with suppress(*damage), path.open("rb") as file:
        return np.load(file)["classes"]
    return None
