"""Recognising the failures that a user can put right, whichever library met them."""

from collections.abc import Iterator
from contextlib import contextmanager

from dfq_mm.data.errors import InputError, MissingExtraError
from dfq_mm.data.processes import safe_path_for_children
from dfq_mm.data.storage.space import lack_of_room, logs_quiet_when_full
from dfq_mm.inference.host_notices import without_host_notices

_EXTRA_OF_PACKAGE = {
    **dict.fromkeys(("mmengine", "mmcv", "mmseg", "mmpretrain", "ftfy", "regex", "timm"), "mm"),
    "nnunetv2": "nnunet",
    **dict.fromkeys(("onnx", "onnxruntime", "onnxscript"), "onnx"),
    "transformers": "hf",
}


@contextmanager
def plain_errors(host: str | None = None) -> Iterator[None]:
    """Run a command so that an unusable path, a missing extra or a full disk is an InputError.

    Each host's extra brings torch. ``host`` is the one that the command is for, if that is known.
    """
    try:
        with without_host_notices(), logs_quiet_when_full(), safe_path_for_children():
            yield
    except InputError:
        raise
    except (PermissionError, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"{error}. Choose another path.") from error
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package == "torch":
            extras = [host] if host else ["mm", "nnunet"]
        elif package in _EXTRA_OF_PACKAGE:
            extras = [_EXTRA_OF_PACKAGE[package]]
        else:
            raise
        raise MissingExtraError(f"this command needs {error.name}", *extras) from error
    except Exception as error:
        if (full := lack_of_room(error)) is None:
            raise
        file = f" for {full.filename}" if full.filename else ""
        raise InputError(
            f"there is no room on the disk{file} ({full.strerror}). "
            "What was saved before is intact. Free some space and repeat the command, for `train` "
            "with --resume. `dfq-mm cache --clear` frees what the cache takes."
        ) from error
