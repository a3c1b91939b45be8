"""Moving files out of the way, where a command would otherwise replace someone's work."""

import filecmp
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import atomic_path

PREVIOUS = "previous"


class Shelf:
    """A dated folder under ``root/previous``, which is made when the first file is moved to it.

    Attributes:
        folder: None until then.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder: Path | None = None

    def move(self, path: Path) -> Path | None:
        """A file's new path. One that is missing, or that lies outside ``root``, is left alone."""
        root, parent = self.root.resolve(), path.parent.resolve()
        if not (path.is_file() and parent.is_relative_to(root)):
            return None
        if self.folder is None:
            previous = self.root / PREVIOUS
            if previous.is_symlink() or previous.is_file():
                raise InputError(f"{previous} is no folder to keep {path.name} in. Rename it.")
            previous.mkdir(exist_ok=True)
            made = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=previous)
            self.folder = previous / Path(made).name
            self.folder.chmod(self.root.stat().st_mode)
        moved = self.folder / parent.relative_to(root) / path.name
        moved.parent.mkdir(parents=True, exist_ok=True)
        return path.rename(moved)

    @contextmanager
    def replacing(self, path: Path) -> Iterator[Path]:
        """``atomic_path``, which keeps the earlier file unless the new one has the same bytes."""
        with atomic_path(path) as temporary:
            yield temporary
            if path.is_file() and not filecmp.cmp(path, temporary, shallow=False):
                self.move(path)
