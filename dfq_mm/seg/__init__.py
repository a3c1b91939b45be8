"""mmsegmentation parts. ``custom_imports = dict(imports=["dfq_mm.seg"])`` registers them."""

# The engine's compatibility fixes have to be in place before mmseg.models is imported.
import dfq_mm.engine  # noqa: F401
from dfq_mm.seg.dataset import MultiSiteSegDataset
from dfq_mm.seg.dfq_head import DFQHead
from dfq_mm.seg.fusion_head import FusionHead
from dfq_mm.seg.losses import CrossEntropyDiceLoss
from dfq_mm.seg.metric import CaseMetric
from dfq_mm.seg.site_heads import DCACHead, DoFEHead
from dfq_mm.seg.task import SegmentationTask
from dfq_mm.seg.transforms import PreparePicture
from dfq_mm.seg.unet_head import UNetHead

__all__ = [
    "CaseMetric",
    "CrossEntropyDiceLoss",
    "DCACHead",
    "DFQHead",
    "DoFEHead",
    "FusionHead",
    "MultiSiteSegDataset",
    "PreparePicture",
    "SegmentationTask",
    "UNetHead",
]
