"""Batched augmentations for 2D and 3D, with fixed shapes and no host synchronisation."""

from dfq_mm.core.augment.appearance import (
    GIN,
    AmplitudeMix,
    BiasField,
    Intensity,
    LabelContrast,
    Noise,
    Sharpness,
    StainJitter,
)
from dfq_mm.core.augment.base import Augmentation
from dfq_mm.core.augment.geometric import EnlargeAndCrop, Flip, Warp
from dfq_mm.core.augment.stacks import BigAug, Stack, build_augmentations

__all__ = [
    "GIN",
    "AmplitudeMix",
    "Augmentation",
    "BiasField",
    "BigAug",
    "EnlargeAndCrop",
    "Flip",
    "Intensity",
    "LabelContrast",
    "Noise",
    "Sharpness",
    "Stack",
    "StainJitter",
    "Warp",
    "build_augmentations",
]
