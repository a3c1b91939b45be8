"""mmpretrain parts. ``custom_imports = dict(imports=["dfq_mm.cls"])`` registers them."""

# The engine's compatibility fixes have to be in place before mmpretrain.models is imported.
import dfq_mm.engine  # noqa: F401
from dfq_mm.cls.dataset import MultiSiteClsDataset
from dfq_mm.cls.losses import FindingLoss, KnownFindingsLoss
from dfq_mm.cls.metric import CaseMetric
from dfq_mm.cls.models import AlexNetFc7, BottleneckClsHead
from dfq_mm.cls.task import ClassificationTask

__all__ = [
    "AlexNetFc7",
    "BottleneckClsHead",
    "CaseMetric",
    "ClassificationTask",
    "FindingLoss",
    "KnownFindingsLoss",
    "MultiSiteClsDataset",
]
