"""Making the trainers visible to nnU-Net, without importing it."""

from importlib.util import find_spec
from pathlib import Path

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import write_text

DISCOVERY_FOLDER = Path(__file__).resolve().parent / "discovery"
_MODULE = DISCOVERY_FOLDER / "dfq_mm_trainers.py"


def nnunet_folder() -> Path:
    """Where nnunetv2 is installed."""
    spec = find_spec("nnunetv2")
    # pip leaves an empty namespace package behind when it removes nnunetv2 from around our file.
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'nnunetv2'", name="nnunetv2")
    return Path(spec.origin).parent


def _installed_path() -> Path:
    return nnunet_folder() / "training" / "nnUNetTrainer" / _MODULE.name


def install() -> Path:
    """Put one forwarding module among nnU-Net's own trainers, and return its path."""
    path = _installed_path()
    text = _MODULE.read_text(encoding="utf-8")
    try:
        if not path.is_file() or path.read_text(encoding="utf-8") != text:
            write_text(path, text)
    except OSError as error:
        raise InputError(
            f"cannot write to {path.parent}: {error.strerror}. In a read-only environment, set "
            f"the variable nnUNet_extTrainer to {DISCOVERY_FOLDER} instead."
        ) from error
    return path


def uninstall() -> Path | None:
    """Remove what ``install`` wrote. Returns its path, or None when it was not there."""
    path = _installed_path()
    if not path.exists():
        return None
    try:
        path.unlink()
        for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
            compiled.unlink()
    except OSError as error:
        raise InputError(
            f"cannot remove {path}: {error.strerror}. Run this as the environment's owner."
        ) from error
    return path
