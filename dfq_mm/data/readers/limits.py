"""The largest images that are read. Readers check the header, before they decode anything."""

import math
from collections.abc import Sequence
from pathlib import Path

from dfq_mm.data.errors import InputError

MAX_PIXELS = 150_000_000
MAX_VOXELS = 1024**3
MAX_CHANNELS = 8


def picture_too_large(path: Path) -> InputError:
    return InputError(
        f"{path} is too large: a picture may have {MAX_PIXELS:,} pixels. "
        "Cut it into tiles, or reduce it."
    )


def check_volume_size(path: Path, size: Sequence[int]) -> None:
    """Refuse a volume with no voxels, or with more than ``MAX_VOXELS``."""
    if math.prod(size) > MAX_VOXELS:
        raise InputError(
            f"{path} is too large: it is {format_size(size)}, and a volume may have "
            f"{MAX_VOXELS:,} voxels. Crop or resample it."
        )
    if min(size) < 1:
        raise InputError(f"{path} holds no voxels. Export it again.")


def check_channels(path: Path, size: Sequence[int], channels: int) -> None:
    """Refuse what is a time series by its length, or too large with all its channels."""
    if channels > MAX_CHANNELS:
        raise InputError(
            f"{path} has {channels} values a voxel, and a scan may have {MAX_CHANNELS} channels. "
            "If it is a time series, save the time points to use."
        )
    check_volume_size(path, (*size, channels) if channels != 1 else size)


def format_size(size: Sequence[int]) -> str:
    return " × ".join(str(length) for length in size)
