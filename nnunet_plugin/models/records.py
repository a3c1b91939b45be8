"""A fold's record of its training data, which flags and fine-tuning need. It names no case."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dfq_mm.data.storage.records import load_object, read_record, write_record
from dfq_mm.inference.reference import Reference, ranges_of

RECORD, FINGERPRINT = "dfq_mm_reference.json", "dataset_fingerprint.json"


@dataclass(frozen=True)
class TrainingRecord:
    """``weights`` is the digest of the network whose features the ``reference`` describes, and
    the ``marks`` tell the images that it has learnt from. Its volumes had the ``orientations``."""

    reference: Reference
    weights: str = ""
    marks: Sequence[str] = ()
    orientations: Sequence[str] = ()

    @classmethod
    def read(cls, fold: Path, weights: str) -> "TrainingRecord | None":
        """Without the features and the calibration if those are of other ``weights``."""
        if not (stored := read_record(fold / RECORD)):
            return None
        reference = Reference.from_dict(stored.get("reference", {}), fold / RECORD)
        if stored.get("weights") != weights:
            reference = replace(reference, feature_mean=(), feature_distance=0.0, calibration=None)
        marks, orientations = stored.get("marks", ()), stored.get("orientations", ())
        return cls(reference, stored.get("weights", ""), marks, orientations)

    def write(self, folds: Iterable[Path]) -> None:
        for fold in folds:
            write_record(fold / RECORD, vars(self) | {"reference": self.reference.to_dict()})


def planned_reference(folder: Path, description: Mapping[str, Any], pictures: bool) -> Reference:
    """What nnU-Net itself records: each case's spacing, but its size only after cropping."""
    spacings = load_object(folder / FINGERPRINT).get("spacings", ())
    # The axes are as stored, so they are taken for ours only where the slices come first.
    axial = not pictures and all(step[0] >= max(step[1:]) for step in spacings)
    measures = [{"pixel spacing": max(s[1:]), "slice spacing": s[0]} for s in spacings if axial]
    channels = description["channel_names"]
    if pictures:
        kinds = ["a grey picture"] + ["a colour picture"] * (len(channels) > 2)
    else:
        kinds = ["a CT volume" if str(channels.get("0")).lower() == "ct" else "a non-CT volume"]
    return Reference(kinds, ranges_of(measures))
