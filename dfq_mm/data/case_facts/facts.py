"""Reading each case once, and keeping the few facts that the checks need."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dfq_mm.data.case_facts.lookalikes import ImageHashes, hash_image
from dfq_mm.data.case_facts.positions import value_positions
from dfq_mm.data.cases import Case
from dfq_mm.data.errors import InputError
from dfq_mm.data.hounsfield import Units, units_of
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.names import printable
from dfq_mm.data.readers.damage import reading
from dfq_mm.data.readers.mask_values import distinct_values
from dfq_mm.data.readers.masks import read_without_image
from dfq_mm.data.readers.segments import Annotation, Segments
from dfq_mm.data.readers.turned_masks import placement_key
from dfq_mm.data.scans import Scan, read_annotation, read_case, read_scan
from dfq_mm.data.storage.cache import FileMemo
from dfq_mm.data.storage.formats import is_dicom_file, slice_files
from dfq_mm.data.storage.once import kept

#: Wraps a loop over cases, for example in a progress bar.
Progress = Callable[[Sequence[Case]], Iterable[Case]]

_FACTS_VERSION = 10
_MOST_VALUES = 512
_SAMPLED = 1 << 16
_MASK_AS_CHANNEL = "are given as channels, but are constant or hold two values, as a mask does"


@dataclass(frozen=True, slots=True)
class Facts:
    """What one case's files hold. ``shape`` is empty if the image could not be read."""

    errors: list[str] = field(default_factory=list)
    shape: list[int] = field(default_factory=list)
    spacing: list[float] | None = None
    pixel_type: str = ""
    channels: int = 1  # colour counts as one
    intensity: list[float] = field(default_factory=list)  # least and greatest
    hashes: ImageHashes = field(default_factory=ImageHashes)
    dicom_ids: dict[str, str] = field(default_factory=dict)  # of the patient and the study
    values: list[int] = field(default_factory=list)  # stored in the mask
    corners: list[int] = field(default_factory=list)  # the mask's values there
    drawn_share: float = 0  # of a picture's mask that is unlike its corner
    segment_names: dict[str, list[str]] = field(default_factory=dict)  # by value
    segments_stored: bool = False
    palette: dict[str, int] = field(default_factory=dict)  # the colour of each palette index
    units: list[Units] = field(default_factory=list)  # of each channel
    unit_affine: bool = False  # whether its affine is the unit matrix, as when saved from an array
    turned_in_place: bool = False  # whether EXIF turns or mirrors it, and leaves its shape
    positions: dict[str, list[list[float]]] = field(default_factory=dict)  # by value in the mask
    notes: list[list[str]] = field(default_factory=list)  # each a file, and what is said of it

    @property
    def is_ct(self) -> bool:
        return len(self.shape) == 3 and self.units[0] == "hounsfield"

    @property
    def segments(self) -> Segments:
        names = {int(value): tuple(aliases) for value, aliases in self.segment_names.items()}
        return Segments(names, self.segments_stored)

    def classes_of_values(
        self, scheme: LabelScheme, mask: Path, segments: Segments | None = None
    ) -> dict[int, int]:
        """The class of each value in the mask. It is refused just as the whole mask would be."""
        # Some label maps look at the corners, to tell which value is the background.
        stand_in = np.array([max(self.corners), *self.values, max(self.corners)])
        classes = scheme.decode(stand_in, mask, segments)[1:-1].tolist()
        return dict(zip(self.values, classes, strict=True))


def _sample(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1)[:: array.size // _SAMPLED | 1]


def _notes(case: Case, scan: Scan, mask: Annotation | None) -> list[list[str]]:
    notes = [note for note in scan.notes if note[0] != case.mask] + [*(mask.notes if mask else ())]
    for path, channel in zip(case.images, (scan.array, *scan.others), strict=False):
        if case.channels and np.isin(channel, (channel.min(), channel.max())).all():
            notes.append((path, _MASK_AS_CHANNEL))
    return [[printable(path), said] for path, said in notes]


def _dicom_ids(path: Path) -> dict[str, str]:
    files = [*filter(is_dicom_file, slice_files(path) if path.is_dir() else [path])]
    if not files:
        return {}
    import pydicom

    keywords = ["PatientID", "StudyInstanceUID"]
    with reading(path):
        header = pydicom.dcmread(
            files[len(files) // 2], stop_before_pixels=True, force=True, specific_tags=keywords
        )
        return {keyword: str(header.get(keyword) or "").strip() for keyword in keywords}


def _image_facts(scan: Scan) -> dict[str, Any]:
    array = scan.array
    colour = array.ndim > len(scan.shape)
    channels = [array[..., index] for index in range(3)] if colour else [array]
    ranges = [(channel.min().item(), channel.max().item()) for channel in channels]
    facts = {
        "shape": list(scan.shape),
        "spacing": scan.spacing and [float(step) for step in scan.spacing],
        "pixel_type": f"{'RGB ' * colour}{array.dtype}",
        "units": [units_of(channel) for channel in (array, *scan.others)],
        "unit_affine": bool(scan.grid and np.allclose(np.abs(scan.grid.affine), np.eye(4))),
        "turned_in_place": scan.orientation in range(2, 5 if np.ptp(scan.shape) else 9),
        "dicom_ids": _dicom_ids(scan.path),
        "channels": 1 + len(scan.others),
        "intensity": [min(low for low, _ in ranges), max(high for _, high in ranges)],
    }
    if all(low == high for low, high in ranges):
        error = f"{scan.path} is constant: every pixel is the same. Export it again, or remove it."
        return facts | {"errors": [error]}
    return facts | {"hashes": asdict(hash_image(scan))}


def _mask_facts(mask: Annotation) -> dict[str, Any]:
    stored = mask.values
    values = distinct_values(stored)
    if len(values) > _MOST_VALUES and not mask.segments.names:
        values = values[: _MOST_VALUES - 1] + values[-1:]
    corners = stored[np.ix_(*([0, -1] for _ in stored.shape))]
    # A quarter of the range is beyond a JPEG's ringing.
    unlike = np.abs(_sample(stored) - float(stored.flat[0])) > (values[-1] - values[0]) / 4
    return {
        "values": values,
        "corners": distinct_values(corners),
        "drawn_share": round(float(unlike.mean()), 5),
        "segment_names": {str(value): [*names] for value, names in mask.segments.names.items()},
        "segments_stored": mask.segments.stored,
        "palette": {str(value): colour for value, colour in mask.palette.items()},
    }


class _UnreadableError(Exception):
    """Carries facts past the memo: a failure may pass, as with a share that was not mounted."""


def _channel_hint(case: Case, mask: Path) -> str:
    """A mask may have been drawn on a further channel, which then has to be the first."""
    for channel in case.channels:
        with suppress(InputError):
            read_annotation(mask, read_scan(channel))
            return f" It fits {channel}: make that the first channel, in a cases.csv."
    return ""


def _facts_of_case(case: Case, mask: Path | None) -> dict[str, Any]:
    try:
        scan = read_case(case)
        facts = _image_facts(scan)
    except InputError as error:
        errors = [str(error)]
        if mask and not mask.exists():
            errors.append(f"{mask} does not exist. Check the path.")
        raise _UnreadableError({"errors": errors}) from error
    if mask is None:
        return facts | {"notes": _notes(case, scan, None)}
    try:
        drawn = read_annotation(mask, scan, case.further_masks)
        facts |= _mask_facts(drawn) | {"positions": value_positions(drawn.values)}
        return facts | {"notes": _notes(case, scan, drawn)}
    except InputError as error:
        errors = [*facts.get("errors", ()), f"{error}{_channel_hint(case, mask)}"]
        raise _UnreadableError(facts | {"errors": errors}) from error


def _memo_key(case: Case, masks: bool) -> tuple[list[Path], list[object]]:
    """The files and the settings under which a case's facts are remembered."""
    drawn = [case.mask, *case.further_masks] if masks and case.mask else []
    return [*case.images, *drawn], [_FACTS_VERSION, masks]


def _remembered_facts(memo: FileMemo, case: Case, masks: bool) -> Facts:
    mask = case.mask if masks else None
    paths, settings = _memo_key(case, masks)
    try:
        read = partial(_facts_of_case, case, mask)
        facts = memo.get(paths, read, settings)
        if mask and facts["turned_in_place"]:
            facts = memo.get(paths, read, [settings, placement_key(mask, case.image)])
    except _UnreadableError as unreadable:
        facts = unreadable.args[0]
    return Facts(**facts | {"hashes": ImageHashes(**facts.get("hashes", {}))})


def read_facts(
    root: Path, cases: Sequence[Case], *, masks: bool = True, progress: Progress = iter
) -> dict[Case, Facts]:
    """The facts of each case. Files that are unchanged since the last call are not opened."""
    known = kept("facts with masks" if masks else "facts")
    if unread := [case for case in cases if case not in known]:
        with FileMemo("surveys", root) as memo:
            known |= {case: _remembered_facts(memo, case, masks) for case in progress(unread)}
    return {case: known[case] for case in cases}


def _facts_of_mask(mask: Path) -> dict[str, Any] | None:
    with suppress(InputError):
        if drawn := read_without_image(mask):
            return _mask_facts(drawn) | {"shape": list(drawn.values.squeeze().shape)}
    return None


def read_mask_facts(root: Path, cases: Sequence[Case], progress: Progress) -> dict[Case, Facts]:
    """At least the facts of each mask's values. An image is opened only where its mask needs it."""
    found = dict(kept("facts with masks"))
    with FileMemo("surveys", root) as memo:
        for case in progress([case for case in cases if case not in found]):
            alone, mask = None, None if case.further_masks else case.mask
            if mask and not memo.has_read(*_memo_key(case, masks=True)):
                alone = memo.get([mask], partial(_facts_of_mask, mask), [_FACTS_VERSION, "alone"])
            found[case] = Facts(**alone) if alone else _remembered_facts(memo, case, True)
    return {case: found[case] for case in cases}
