"""What ``predict``, ``finetune`` and ``export`` return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Prediction:
    """The result for one input: files for segmentation, a label for classification."""

    input: Path
    mask: Path | None = None
    probability_map: Path | None = None
    overlay: Path | None = None
    label: str | None = None
    probabilities: Mapping[str, float] = field(default_factory=dict)
    channels: tuple[Path, ...] = ()
    dicom_seg: Path | None = None
    confidence: float = 0.0
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Predictions:
    """What ``predict`` did.

    Attributes:
        done: a result for each input that could be used, in order.
        failed: the message for each that could not.
        skipped: the masks that lay in the searched folders, and were not taken for images.
        table: for classification, the CSV file.
        review: the page, beside which lies its CSV file.
        unchecked: the flags that this model cannot raise.
        shelf: where earlier files were moved to: another model's, or those that were edited.
        notes: what was passed over, and what the readers had to decide.
    """

    done: tuple[Prediction, ...]
    failed: Mapping[Path, str]
    skipped: tuple[Path, ...] = ()
    table: Path | None = None
    review: Path | None = None
    unchecked: Sequence[str] = ()
    shelf: Path | None = None
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class FineTuned:
    """The new model (``best.pth``, or an nnU-Net folder) and what ``summary.json`` holds."""

    checkpoint: Path
    work_dir: Path
    summary: dict[str, Any]


@dataclass(frozen=True)
class Exported:
    """The ONNX file, the JSON file that describes it, and where earlier ones were moved to."""

    model: Path
    description: Path
    shelf: Path | None
