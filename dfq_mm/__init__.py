"""Domain generalisation for medical images: DFQ and ETTA-SE.

``check``, ``train``, ``predict``, ``score``, ``audit``, ``finetune`` and ``export`` are the
commands of those names. Importing this package has no side effects: each name is imported when it
is first used. ``dfq_mm.seg`` and ``dfq_mm.cls`` register the parts with mmsegmentation and
mmpretrain.
"""

import lazy_loader

__version__ = "0.3.0"
# The names are listed in __init__.pyi, where type checkers and editors find them too.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
