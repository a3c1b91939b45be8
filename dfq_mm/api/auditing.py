"""``dfq_mm.audit``."""

from pathlib import Path

from dfq_mm.api.arguments import api_function
from dfq_mm.display import warn
from dfq_mm.inference.audit import Audit
from dfq_mm.inference.audit import audit as audit_folder


@api_function
def audit(predictions: str | Path, *, data_root: str | Path | None = None) -> Audit:
    """Estimate a model's mean score at a site, from labels of the cases that predict drew.

    Args:
        predictions: the folder that predict wrote, whose review.csv numbers the cases under audit
        data_root: a data set that holds those cases with their labels (default: the masks that
            were corrected in the folder, or a classifier's accepted and rejected results)
    """
    result = audit_folder(Path(predictions), Path(data_root) if data_root else None)
    warn(result.notes)
    return result
