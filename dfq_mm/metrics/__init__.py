"""Per-case scores, scoring protocols, result files and statistics."""

from dfq_mm.metrics.protocols import Protocol, get_protocol
from dfq_mm.metrics.surface import score_case

__all__ = ["Protocol", "get_protocol", "score_case"]
