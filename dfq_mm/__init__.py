"""Domain generalisation for medical images: DFQ and ETTA-SE.

Importing this package has no side effects. ``dfq_mm.seg`` and ``dfq_mm.cls`` register the parts
with mmsegmentation and mmpretrain.
"""

__version__ = "0.1.0"
