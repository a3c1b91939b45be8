"""The corrected masks in a folder of predictions, each with the scan that it was made for."""

from collections.abc import Callable
from pathlib import Path

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.discovery.inputs import Names
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.names import bullets, examples
from dfq_mm.inference.ledger import JOURNAL, RECORD, Entry, Ledger

SITE = "corrected"
_FIND_AGAIN = "Put the scan back, or predict on it into this folder from where it is now."


def new_cases(root: Path, log: Callable[[str], object] = lambda line: None) -> CaseTable:
    """A data set, or of a folder of predictions the masks that have been corrected."""
    if (root / RECORD).is_file():
        ledger = Ledger(root)
        if ledger.corrections or any(entry.mask for entry in ledger.entries.values()):
            return corrected_cases(ledger, log)
    return load_cases(root)


def _doubt(entry: Entry, mask: Path, *, beside: bool) -> str | None:
    """Why a correction cannot be paired with its entry's scan, if it cannot."""
    if beside and entry.shared_with:
        return (
            f"{mask} could be for {entry.shared_with} or for {entry.input}, whose predictions had "
            "one name. Predict on its scan into a new folder, and move it there."
        )
    if not Path(entry.input).exists():
        return f"{mask} is for {entry.input}, which is missing. {_FIND_AGAIN}"
    if entry.input_digest and entry.read_digest() != entry.input_digest:
        return f"{mask} is for another scan than the one now at {entry.input}. {_FIND_AGAIN}"
    return None


def _note_unknown_masks(ledger: Ledger, log: Callable[[str], object]) -> None:
    masks = (entry.mask for entry in ledger.entries.values() if entry.mask)
    if unknown := [mask for mask in masks if not ledger.digests.get(mask)]:
        log(
            f"Without its hidden {JOURNAL}, {ledger.root} does not show whether "
            f"{examples(unknown)} were corrected. Predict into it again with the same model, "
            "which finds and keeps the corrections."
        )


def corrected_cases(ledger: Ledger, log: Callable[[str], object]) -> CaseTable:
    """Each scan's latest correction: beside its mask, over it, or of an earlier prediction.

    Raises:
        InputError: there is none, or one that is in place has lost its scan.
    """
    latest: dict[str, tuple[Entry, Path]] = {}
    for entry in ledger.corrections:
        if (mask := ledger.root / str(entry.mask)).is_file():
            if doubt := _doubt(entry, mask, beside=True):
                log(f"Not used: {doubt}")
            else:
                latest[entry.input_digest or entry.input] = entry, mask
    doubts = []
    for entry in ledger.entries.values():
        beside = ledger.saved_beside(entry)
        if saved := list(filter(None, [*beside, ledger.edited_mask(entry)])):
            correction = max(saved, key=lambda path: path.stat().st_mtime_ns)
            doubts.append(_doubt(entry, correction, beside=correction in beside))
            latest[entry.input_digest or entry.input] = entry, correction
    if problems := list(filter(None, doubts)):
        raise InputError(f"Some corrections cannot be paired with their scans:{bullets(problems)}")
    _note_unknown_masks(ledger, log)
    if not latest:
        raise InputError(
            f"No usable mask in {ledger.root} has changed since it was predicted. Save a corrected "
            "one over it, or beside it as NAME.seg.nrrd."
        )
    names = Names()
    cases = (
        Case(SITE, names.claim(e.name), Path(e.input), mask, channels=tuple(map(Path, e.channels)))
        for e, mask in sorted(latest.values(), key=lambda pair: pair[0].name)
    )
    return CaseTable(ledger.root, "predictions", tuple(cases))
