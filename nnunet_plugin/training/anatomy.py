"""What the preprocessed cases say of the anatomy: its sides, and whether it is made of organs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from torch.nn import functional as F

from dfq_mm.data.case_facts.positions import Position
from dfq_mm.data.cases import Case
from dfq_mm.data.planning.fingerprint import THUMBNAIL
from dfq_mm.data.planning.mirroring import looks_symmetric, names_a_side
from dfq_mm.data.planning.organs import are_organs
from dfq_mm.data.planning.sides import sided_axes
from dfq_mm.data.splits import spread_over_sites

_MOST_CASES = 48
_AXES = (-3, -2, -1)


@dataclass(frozen=True)
class Anatomy:
    """Axes are counted from the end, so that they are a 2D patch's as well as a 3D one's.

    Attributes:
        sided: the axes along which a mirrored mask would be a wrong one.
        asymmetric: those along which a mirrored image would be an unusual one.
        organs: whether the cases are volumes, and their classes organs rather than lesions.
    """

    sided: frozenset[int]
    asymmetric: frozenset[int]
    organs: bool


@dataclass(frozen=True)
class _Measured:
    is_volume: bool
    thumbnail: np.ndarray
    positions: dict[int, Position]
    voxels: dict[int, int]


def _measure(dataset: Any, name: str, classes: Sequence[Any]) -> _Measured:
    image, mask, _, properties = dataset.load_case(name)
    first = torch.as_tensor(np.asarray(image[0:1], np.float32))
    # Preprocessing sampled voxels of each class or region. Their first index is a channel.
    sampled = [properties["class_locations"].get(key, ()) for key in classes]
    present = [number for number, voxels in enumerate(sampled) if len(voxels)]
    counts = np.bincount(np.asarray(mask[0]).clip(0).ravel())
    return _Measured(
        first.shape[1] > 1,
        F.adaptive_avg_pool3d(first, THUMBNAIL)[0].numpy(),
        {n: Position.of_voxels(sampled[n][:, 1:], first.shape[1:]) for n in present},
        {n: int(counts[np.isin(range(len(counts)), classes[n])].sum()) for n in present},
    )


def _mean_slice(thumbnail: np.ndarray, axis: int) -> np.ndarray:
    """Standardised, of the slices that contain ``axis``, which becomes the last."""
    plane = np.moveaxis(thumbnail, axis, -1).mean(axis=0)
    return (plane - plane.mean()) / (plane.std() + 1e-6)


def measure_anatomy(folder: str, labels: Any, sites: Mapping[str, str]) -> Anatomy:
    """``labels`` is nnU-Net's ``LabelManager``.

    All folds look at the same cases, since an ensemble is mirrored as its first fold says.
    """
    dataset = infer_dataset_class(folder)(folder)
    cases = [Case(sites.get(name, ""), name, Path(folder)) for name in sorted(dataset.identifiers)]
    cases = spread_over_sites(cases, _MOST_CASES)
    classes = labels.foreground_regions if labels.has_regions else labels.foreground_labels
    measured = [_measure(dataset, case.name, classes) for case in cases]
    of_cases = [case.site for case in cases]
    # nnU-Net does not know which axis runs from left to right.
    named = any(map(names_a_side, labels.label_dict))
    return Anatomy(
        frozenset(_AXES if named else sided_axes([m.positions for m in measured], of_cases)),
        frozenset(
            axis
            for axis in _AXES
            if not looks_symmetric([_mean_slice(m.thumbnail, axis) for m in measured], of_cases, -1)
        ),
        measured[0].is_volume and are_organs([m.voxels for m in measured], of_cases),
    )
