"""Where derived files are kept."""

import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    """``$DFQ_MM_CACHE``, or the user's cache folder. Data folders are often read-only or shared."""
    chosen = os.environ.get("DFQ_MM_CACHE")
    return (
        Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("dfq-mm")
    )
