"""Stored mask values to classes, and back."""

from dfq_mm.data.labels.maps import IGNORE
from dfq_mm.data.labels.scheme import FUNDUS, LabelScheme

__all__ = ["FUNDUS", "IGNORE", "LabelScheme"]
