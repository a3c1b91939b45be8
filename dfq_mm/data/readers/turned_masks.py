"""Masks of pictures that an EXIF orientation turns or mirrors.

Some tools show such a picture upright, and others show its stored pixels. Their masks do not say
which. The size tells after a quarter turn, and the other masks of a folder then follow those.
"""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from dfq_mm.data.readers import pictures
from dfq_mm.data.readers.images import Scan
from dfq_mm.data.readers.segments import Annotation
from dfq_mm.data.storage import formats

_TURNED = (
    "were turned with their image (EXIF orientation {}), since the sizes of other masks in their "
    "folder show that they were drawn on the stored pixels"
)
_IN_DOUBT = (
    "were taken as upright, though their image is turned or mirrored (EXIF orientation {}). If "
    "they were drawn on its stored pixels, give them the same EXIF orientation"
)


def on_upright_picture(mask: Annotation, path: Path, like: Scan) -> Annotation:
    """A ``mask`` with no orientation of its own, as it lies on the upright picture."""
    turned = mask.moved(lambda values: pictures.turn_upright(values, like.orientation))
    if like.orientation == 1 or turned.values.shape != like.shape:
        return mask
    if mask.values.shape != like.shape:
        return turned
    on_stored = (
        _neighbours_on_stored(path, like.path) if (turned.values != mask.values).any() else {False}
    )
    if on_stored == {False}:
        return mask
    chosen, note = (turned, _TURNED) if on_stored == {True} else (mask, _IN_DOUBT)
    return replace(chosen, notes=(*mask.notes, (path, note.format(like.orientation))))


def placement_key(mask: Path | None, image: Path) -> list[bool]:
    """For a cache's key: what the neighbours of a turned photograph say of how its mask lies."""
    # A missing or damaged file is reported when it is read.
    with suppress(Exception):
        if mask and formats.is_jpeg(image) and pictures.read_header(image)[1] != 1:
            return sorted(_neighbours_on_stored(mask, image))
    return []


def _neighbours_on_stored(mask: Path, image: Path) -> frozenset[bool]:
    """For the masks that are named like this one, whether they lie on the stored pixels."""
    named = next((path for path in (mask, mask.parent) if image.stem in path.name), None)
    if named is None:
        return frozenset()
    before, _, after = str(mask.relative_to(named.parent)).partition(image.stem)
    times = tuple(folder.stat().st_mtime_ns for folder in (image.parent, named.parent))
    return _compare_sizes(image.parent, named.parent, before, after, times)


@lru_cache(maxsize=64)
def _compare_sizes(
    images: Path, masks: Path, before: str, after: str, _times: tuple[int, ...]
) -> frozenset[bool]:
    """``_times`` are those of both folders, so that a new file ends the cached answer."""
    on_stored = set()
    for image in filter(formats.is_picture, formats.children(images)[1]):
        # A missing or damaged file is reported with its own case.
        with suppress(Exception):
            stored, orientation = pictures.read_header(image)
            if orientation > 4 and stored[0] != stored[1]:
                size, tagged = pictures.read_header(masks / f"{before}{image.stem}{after}")
                if tagged == 1 and size in (stored, stored[::-1]):
                    on_stored.add(size == stored)
    return frozenset(on_stored)
