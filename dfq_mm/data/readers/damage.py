"""Turning a decoder's failure into a message that names the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dfq_mm.data.errors import InputError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Raise ``InputError`` if ``path`` is missing, or if the block fails to read it."""
    try:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        yield
    except (InputError, ImportError):
        raise
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: permission denied. Check its owner.") from error
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory. Crop or resample it.") from error
    # Decoders answer a damaged file with almost any exception, and share no base class.
    except Exception as error:
        cause = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise InputError(
            f"{path} cannot be read: it is truncated, damaged or not what its name says "
            f"({cause}). Copy or export it again."
        ) from error
