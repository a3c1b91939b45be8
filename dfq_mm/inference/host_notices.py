"""Hiding the hosts' warnings about their own internals, on which a user cannot act."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_NOTICES = (
    "`torch.jit|``build_loss``|pkg_resources is|For binary segmentation|IProgress not found|"
    "Multi-processing start method"
)


@contextmanager
def without_host_notices() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _NOTICES)
        yield
