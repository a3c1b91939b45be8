"""Pairing DICOM series with the SEG or structure set that refers to them, whatever its name."""

from collections import defaultdict
from pathlib import Path

from dfq_mm.data.discovery.listing import Entry
from dfq_mm.data.names import printable
from dfq_mm.data.storage.formats import is_dicom_file, is_dicom_folder, slice_files

# Searching a series' folder opens every slice, so give up after this many without an annotation.
_TRIED = 3


def linked_masks(images: list[Entry], masks: list[Entry]) -> dict[Entry, list[Path]]:
    """For each series among ``images`` that has any, the files or folders that annotate it.

    They are among ``masks``, among the other ``images`` of its site, or among its own slices.
    """
    # Only a folder's stem is its whole name.
    folders = {i for i in images if i.stem == printable(i.path.name) and is_dicom_folder(i.path)}
    if not folders:
        return {}
    from dfq_mm.data.readers.dicom.annotations import (
        is_annotation,
        modality_and_series,
        referenced_series,
    )

    series: dict[Entry, str] = {}
    drawn_on = defaultdict(list)
    for entry in (*images, *masks):
        files = slice_files(entry.path) if entry.path.is_dir() else [entry.path]
        files = [*filter(is_dicom_file, files)]
        if first := next((file for file in files if not is_annotation(file)), None):
            if entry in folders:
                series[entry] = str(modality_and_series(first)[1])
        elif files:
            for uid in referenced_series(files[0]):
                drawn_on[uid].append(entry)

    links: dict[Entry, list[Path]] = {}
    for tried, (image, uid) in enumerate(series.items()):
        # Without site folders, a series or its annotation lies directly in the root.
        linked = [
            mask.path
            for mask in drawn_on[uid]
            if mask.folders[:1] == image.folders[:1] or not (mask.folders and image.folders)
        ]
        if not linked and (links or tried < _TRIED):
            linked = [*filter(is_annotation, slice_files(image.path))]
        if linked:
            links[image] = linked
    return links
