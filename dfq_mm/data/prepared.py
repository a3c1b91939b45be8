"""Cases decoded, normalised and resized once, and memory-mapped from then on.

A case is one ``.npy`` file with a record for each slice. Its name is a digest of the settings and
of the source files' paths, sizes and times, so any run that needs the same thing finds it, and a
change to either leads to a new file. Files appear by renaming, so builders need no lock.
"""

import warnings
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np

from dfq_mm.data.cases import Case
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.names import bullets
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.readers.turned_masks import placement_key
from dfq_mm.data.scans import read_case
from dfq_mm.data.storage.cache import cache_root, file_stamp
from dfq_mm.data.storage.cache_size import (
    LIMIT_VARIABLE,
    cache_limit,
    mark_used,
    size_text,
    trim_cache,
)
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.data.storage.records import digest
from dfq_mm.data.tiles import Origin, cut

#: Raise this whenever the records, or what a reader or the preprocessing gives, change.
FORMAT_VERSION = 4

# Each map holds a file descriptor, and macOS allows a process 256.
_OPEN_MAPS = 32
# Trimming lists the whole cache, so it waits until this share of the limit has been written.
_TRIM_SHARE = 0.05
_IN_USE: "WeakSet[PreparedSet]" = WeakSet()


class PreparedSet:
    """The pictures or slices of some cases, in case order. Make one with ``prepare_cases``.

    A place in it is an item and a tile's origin.

    Attributes:
        case_index: for each item, its place in ``cases``.
        slice_index: for each item, its slice as the preprocessing cuts the volume; 0 for a picture.
        foreground: for each item, whether its mask holds a class other than the background.
        grids: for each case, the shape of its planes.
    """

    def __init__(
        self, cases: Sequence[Case], preprocessing: Preprocessing, labels: LabelScheme | None
    ) -> None:
        self.cases = tuple(cases)
        self.preprocessing = preprocessing
        self.labels = labels
        self._maps: OrderedDict[int, np.ndarray] = OrderedDict()
        self._folder = cache_root() / f"prepared-v{FORMAT_VERSION}"
        settings = {
            site: [preprocessing.to_dict(), labels and labels.for_site(site).to_dict()]
            for site in {case.site for case in self.cases}
        }
        self._keys = [digest([settings[case.site], self._stamps(case)], 32) for case in self.cases]

        self._slices_of_class: dict[int, dict[int, np.ndarray]] = {}
        self.grids: list[tuple[int, ...]] = []

        limit, self._written = cache_limit(), 0
        _IN_USE.add(self)
        flags, problems = [], []
        for index in range(len(self.cases)):
            try:
                records = self._open(index)
                flags.append(np.array(records["foreground"]))
                self.grids.append(records["planes"].shape[2:])
            except _CacheError:
                raise
            except InputError as error:
                problems.append(str(error))
            mark_used(self._path(index))
            last = index == len(self.cases) - 1
            if limit is not None and self._written > (0 if last else _TRIM_SHARE * limit):
                limit = self._trim(limit)
        if problems:
            raise InputError(
                f"Some cases cannot be used; `dfq-mm check` lists all:{bullets(problems)}"
            )

        counts = np.array([len(flag) for flag in flags], np.int64)
        self.foreground = np.concatenate([np.empty(0, bool), *flags])
        self.case_index = np.repeat(np.arange(len(counts)), counts)
        self.slice_index = np.arange(counts.sum()) - (counts.cumsum() - counts)[self.case_index]

    def __len__(self) -> int:
        return len(self.case_index)

    def image(self, item: int, origin: Origin = (0, 0)) -> np.ndarray:
        """float32 ``[C, H, W]`` in 0..1, as ``Preprocessing.images`` gives it."""
        records = self._records(int(self.case_index[item]))
        stride = records["stride"][0] if self.preprocessing.slice_distance else 1.0
        return self.preprocessing.item(records["planes"], self.slice_index[item], origin, stride)

    def mask(self, item: int, origin: Origin = (0, 0)) -> np.ndarray:
        """uint8 ``[H, W]`` of class indices. What lies beyond the plane is ignored."""
        if self.labels is None:
            raise ValueError("These cases were prepared without masks.")
        plane = self._records(int(self.case_index[item]))["mask"][self.slice_index[item]]
        return cut(plane, origin, self.preprocessing.size, IGNORE).copy()

    def patch(
        self, item: int, foreground_share: float, random: np.random.RandomState, kind: int = 0
    ) -> tuple[int, Origin]:
        """A random place in an item, or with that chance one on a structure of the item's case.

        Each of the case's classes is as likely as any other, however small. With ``kind``, a class
        that the case has, the place is always on that.
        """
        case, size = int(self.case_index[item]), np.array(self.preprocessing.size)
        spare = np.subtract(self.grids[case], size)
        centre = random.randint(self.grids[case])
        classes = self.slices_by_class(case) if kind or random.rand() < foreground_share else {}
        if classes:
            kind = kind or random.choice(list(classes))
            place = random.choice(classes[kind])
            item += place - self.slice_index[item]
            pixels = np.argwhere(self._records(case)["mask"][place] == kind)
            centre = pixels[random.randint(len(pixels))] + random.randint(-size, size + 1) // 4
        row, column = np.where(spare < 0, spare // 2, (centre - size // 2).clip(0, spare)).tolist()
        return int(item), (row, column)

    def slices_by_class(self, case: int) -> dict[int, np.ndarray]:
        """The slices of each foreground class that a case has."""
        if self.labels is not None and case not in self._slices_of_class:
            masks = self._records(case)["mask"]
            held = np.array([np.bincount(mask.ravel(), minlength=256) for mask in masks])
            kinds = (np.flatnonzero(held[:, 1:IGNORE].any(axis=0)) + 1).tolist()
            self._slices_of_class[case] = {kind: np.flatnonzero(held[:, kind]) for kind in kinds}
        return self._slices_of_class.get(case, {})

    def __getstate__(self) -> dict[str, Any]:
        # A pickled map would carry its pixels along.
        return {**self.__dict__, "_maps": OrderedDict()}

    def _stamps(self, case: Case) -> list[object]:
        """What changes when the case's files do."""
        masks = [case.mask, *case.further_masks] if case.mask and self.labels is not None else []
        paths = [path.resolve() for path in (*case.images, *masks)]
        try:
            stamps: list[object] = [paths, len(masks), file_stamp([*case.images, *masks])]
        except OSError:
            return [paths]  # Reading the files will explain this.
        return stamps + placement_key(case.mask, case.image) if masks else stamps

    def _records(self, index: int) -> np.ndarray:
        records = self._maps.pop(index, None)
        self._maps[index] = records = self._open(index) if records is None else records
        if len(self._maps) > _OPEN_MAPS:
            self._maps.popitem(last=False)
        return records

    def _path(self, index: int) -> Path:
        key = self._keys[index]
        return self._folder / key[:2] / f"{key}.npy"

    def _trim(self, limit: int) -> int | None:
        """Returns the limit, or None once nothing is left to remove."""
        self._written = 0
        in_use = {used._path(index) for used in list(_IN_USE) for index in range(len(used.cases))}
        if trim_cache(limit, in_use) <= limit:
            return limit
        warnings.warn(
            f"This run's cases alone take more than the cache's limit of {size_text(limit)}, and "
            f"stay in {cache_root()}. Raise {LIMIT_VARIABLE}, or run `dfq-mm cache --clear` later.",
            stacklevel=1,
        )
        return None

    def _open(self, index: int) -> np.ndarray:
        path = self._path(index)
        try:
            return np.asarray(np.load(path, mmap_mode="r"))
        except (OSError, ValueError, EOFError):
            # Not built yet, cut short by a power cut, or cleared away during a run.
            records = self._build(self.cases[index])
        try:
            with atomic_path(path) as temporary:
                np.save(temporary, records)
        except OSError as error:
            raise _CacheError(
                f"The cache in {cache_root()} cannot be written ({error.strerror or error}). "
                "Set DFQ_MM_CACHE to a folder with room, or run `dfq-mm cache --clear`."
            ) from error
        self._written += records.nbytes
        return records

    def _build(self, case: Case) -> np.ndarray:
        scan = read_case(case)
        columns = {"planes": self.preprocessing.planes(scan)}
        columns["foreground"] = np.zeros(len(columns["planes"]), bool)
        if self.preprocessing.slice_distance:
            columns["stride"] = np.full(len(columns["planes"]), self.preprocessing.stride(scan))
        if self.labels is not None:
            masks = columns["mask"] = self.preprocessing.masks(self.labels.read(case, scan), scan)
            columns["foreground"] = ((masks != 0) & (masks != IGNORE)).any(axis=(1, 2))
        layout = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
        records = np.zeros(len(columns["planes"]), np.dtype(layout, align=True))
        for name, column in columns.items():
            records[name] = column
        return records


class _CacheError(InputError):
    """The fault lies with the cache, so there is no point in trying the other cases."""


def prepare_cases(
    cases: Sequence[Case], preprocessing: Preprocessing, labels: LabelScheme | None
) -> PreparedSet:
    """Prepare whichever of ``cases`` are not in the cache yet; without masks if ``labels`` is None.

    Only these cases' files are read. One ``InputError`` names all that cannot be used.
    """
    return PreparedSet(cases, preprocessing, labels)
