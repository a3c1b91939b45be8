"""Dividing cases into training, validation and test parts, always by patient."""

from dfq_mm.data.splits.division import SPLIT_VERSION
from dfq_mm.data.splits.folds import Fold, held_out_parts, patient_folds
from dfq_mm.data.splits.parts import Split, scored_cases, split_cases, spread_over_sites

__all__ = [
    "SPLIT_VERSION",
    "Fold",
    "Split",
    "held_out_parts",
    "patient_folds",
    "scored_cases",
    "split_cases",
    "spread_over_sites",
]
