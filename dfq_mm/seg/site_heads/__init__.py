"""Heads that recognise the site at test time, each with the method that teaches it the sites."""

from dfq_mm.seg.site_heads.dcac import DCAC, DCACHead
from dfq_mm.seg.site_heads.dofe import DoFE, DoFEHead

__all__ = ["DCAC", "DCACHead", "DoFE", "DoFEHead"]
