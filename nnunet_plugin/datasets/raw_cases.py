"""Writing the cases of a case table as the files of an nnU-Net raw data set."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from dfq_mm.data.cases import Case
from dfq_mm.data.discovery.inputs import Names
from dfq_mm.data.errors import InputError
from dfq_mm.data.hounsfield import share_hounsfield, units_of
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.names import examples, fold
from dfq_mm.data.scans import Scan, read_case, to_sitk
from nnunet_plugin.channels import fitted_channels

_VOLUME_ENDINGS = (".nii.gz", ".nrrd", ".mha")
_PICTURE_ENDINGS = (".png", ".tif")


def identifiers(cases: Sequence[Case], taken: Iterable[str] = ()) -> dict[Case, str]:
    """SITE_case in characters that every file system and shell takes, unique in any letter case."""
    unique, names = Names(taken), {}
    for case in sorted(cases, key=lambda case: (case.site, case.name)):
        letters = unicodedata.normalize("NFKD", f"{case.site}_{case.name}")
        letters = "".join(letter for letter in letters if not unicodedata.combining(letter))
        names[case] = unique.claim(re.sub(r"[^A-Za-z0-9_]+", "-", letters).lstrip("-")[:150])
    return names


def _read(case: Case, labels: LabelScheme) -> tuple[Scan, np.ndarray | None]:
    scan = read_case(case)
    return scan, labels.read(case, scan) if case.mask else None


def _fits_png(scan: Scan) -> bool:
    arrays = (scan.array, *scan.others)
    return all(a.dtype == np.uint8 or (a.dtype == np.uint16 and a.ndim == 2) for a in arrays)


def _channel_names(stated: Sequence[str], is_ct: Sequence[bool], modality: str | None) -> list[str]:
    """nnU-Net normalises each channel by its name."""
    if modality:
        names = modality.split(",") if len(is_ct) > 1 else [modality]
        if len(names) not in (1, len(is_ct)):
            raise InputError(f"--modality needs one name, or {len(is_ct)} joined by commas.")
        return names * (len(is_ct) // len(names))
    usable = [None if name.isdecimal() or fold(name) == "ct" else name for name in stated]
    return ["CT" if ct else name or "intensity" for ct, name in zip_longest(is_ct, usable)]


def describe(
    sources: Sequence[Case],
    unseen: Sequence[Case],
    labels: LabelScheme,
    *,
    regions: bool,
    modality: str | None,
    channel_names: Sequence[str] = (),
) -> dict[str, Any]:
    """nnU-Net's keys of dataset.json. The unseen cases decide only the lossless file format."""
    colour, png, units = False, True, []
    for case in sources:
        scan = read_case(case)
        colour |= scan.array.ndim > len(scan.shape)
        png &= _fits_png(scan)
        units.append([(case.site, units_of(array)) for array in (scan.array, *scan.others)])
    volumes = scan.is_volume
    is_ct = [volumes and share_hounsfield(channel) for channel in zip(*units, strict=True)]
    png = png and not volumes and all(_fits_png(read_case(case)) for case in unseen)
    channels = (
        [modality or channel for channel in "RGB"]
        if colour
        else _channel_names(channel_names, is_ct, modality)
    )
    description = {
        "channel_names": {str(index): name for index, name in enumerate(channels)},
        **(_regions(labels) if regions else _classes(labels)),
        "file_ending": ".nii.gz" if volumes else ".png" if png else ".tif",
        # Sites store volumes in different orientations. This reader turns them all one way, and
        # writes each prediction back on its input's grid.
        "overwrite_image_reader_writer": (
            "SimpleITKIOWithReorient" if volumes else "NaturalImage2DIO"
        ),
    }
    if _can_ignore(labels):
        description["labels"]["ignore"] = len(labels.classes)
    return description


def _can_ignore(labels: LabelScheme) -> bool:
    """The labels decide this, and not the masks, since the unseen site's may be the only such."""
    maps = (labels.label_map, *labels.site_label_maps.values(), labels.segments)
    return any(isinstance(targets, Mapping) and "ignore" in targets.values() for targets in maps)


def _named(values: Mapping[str, Any]) -> dict[str, Any]:
    """nnU-Net gives two label names a meaning of their own."""
    reserved = ("background", "ignore")
    renamed = {f"{name}_" if name in reserved else name: value for name, value in values.items()}
    return {"background": 0, **renamed}


def _classes(labels: LabelScheme) -> dict[str, Any]:
    return {"labels": _named({name: i for i, name in enumerate(labels.classes) if i})}


def _regions(labels: LabelScheme) -> dict[str, Any]:
    """The structures, largest first; each is painted with the one class that no later one holds."""
    ordered = sorted(labels.structures.items(), key=lambda entry: -len(entry[1]))
    exclusive = [
        set(members).difference(*(later for _, later in ordered[index + 1 :]))
        for index, (_, members) in enumerate(ordered)
    ]
    painted = [min(classes) for classes in exclusive if len(classes) == 1]
    if len(ordered[0][1]) < 2 or not len(ordered) == len(painted) == len(labels.classes) - 1:
        raise InputError(
            "--regions needs nested structures, one for each class, such as disc = [1, 2] and "
            f"cup = [2]; these are {dict(labels.structures)}. Leave it out, or give --labels."
        )
    return {
        "labels": _named({name: list(members) for name, members in ordered}),
        "regions_class_order": painted,
    }


@dataclass(frozen=True)
class CaseWriter:
    """Writes cases in the form that a dataset.json describes."""

    folder: Path
    description: Mapping[str, Any]
    labels: LabelScheme
    tilted: list[Case] = field(default_factory=list)

    def notes(self) -> list[str]:
        note = (
            f"nnU-Net cannot hold the gantry tilt of {examples(self.tilted)}. Their slices are "
            "unchanged and stacked squarely, and predictions pair with them voxel for voxel."
        )
        return [note] if self.tilted else []

    def write(self, case: Case, identifier: str, part: str) -> None:
        """``part`` is ``Tr`` or ``Ts``."""
        scan, classes = _read(case, self.labels)
        ending = self.description["file_ending"]
        self._check(scan, ending)
        if scan.grid and scan.grid.tilt:
            self.tilted.append(case)
        for index, array in enumerate(
            fitted_channels(scan, len(self.description["channel_names"]))
        ):
            self._save(array, scan, f"images{part}/{identifier}_{index:04d}{ending}")
        if classes is None:
            return
        ignored = classes == IGNORE
        if ignored.any() and "ignore" not in self.description["labels"]:
            raise InputError(
                f"{case.mask} has ignored pixels, but the data set has no ignore label. Add one to "
                "its dataset.json, or write a new data set."
            )
        stored = np.where(ignored, len(self.labels.classes), classes).astype(np.uint8)
        self._save(stored, scan, f"labels{part}/{identifier}{ending}")

    def _check(self, scan: Scan, ending: str) -> None:
        channels, in_scan = len(self.description["channel_names"]), 1 + len(scan.others)
        if scan.is_volume:
            fits = ending in _VOLUME_ENDINGS and channels == in_scan
        else:
            fits = ending in _PICTURE_ENDINGS and channels in (
                (in_scan,) if scan.others else (1, 3)
            )
            fits = fits and (ending != ".png" or _fits_png(scan))
        if not fits:
            kind = "volume" if scan.is_volume else f"{scan.array.dtype} picture"
            raise InputError(
                f"{scan.path} is a {kind} with {in_scan} channel(s), which does not go into a data "
                f"set of {ending} files with {channels} channel(s). Give such cases a data set of "
                "their own."
            )

    def _save(self, array: np.ndarray, like: Scan, name: str) -> None:
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        if like.is_volume:
            import SimpleITK as sitk

            sitk.WriteImage(to_sitk(array, like), str(path), useCompression=True)
        elif path.suffix == ".tif":
            tifffile.imwrite(path, array, photometric="rgb" if array.ndim == 3 else "minisblack")
        elif array.ndim == 3 and array.dtype != np.uint8:
            raise InputError(
                f"{like.path} is 16-bit grey among colour pictures, and PNG readers would cut it "
                "to 8 bits. Save the pictures alike."
            )
        else:
            Image.fromarray(array).save(path)
