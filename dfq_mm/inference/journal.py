"""Which files in a folder of predictions are ours, and whether someone has corrected them."""

import json
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.cache import content_digest

PREVIOUS = "previous"


class Journal:
    """A line is added before each file is written, so that a killed run forgets none.

    Attributes:
        digests: of each file as it was written, or None if that is not known.
        shelf: the folder that earlier files were moved to, if any were.
    """

    def __init__(self, root: Path) -> None:
        self.root, self._path = root, root / ".written.jsonl"
        for link in filter(Path.is_symlink, (self._path, root / PREVIOUS)):
            raise InputError(f"{link} is a link, which could lead files elsewhere. Remove it.")
        self.digests: dict[str, str | None] = {}
        self.shelf: Path | None = None
        with suppress(FileNotFoundError):
            for line in self._path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):
                    self.digests.update([json.loads(line)])

    def note(self, path: Path, *, written: bool) -> None:
        name = path.relative_to(self.root).as_posix()
        self.digests[name] = content_digest(path) if written else None
        with self._path.open("a") as file:
            file.write("\n" + json.dumps([name, self.digests[name]]))

    def is_edited(self, path: Path) -> bool:
        known = self.digests.get(path.relative_to(self.root).as_posix())
        return known is not None and path.is_file() and content_digest(path) != known

    def shelve(self, paths: Iterable[Path]) -> None:
        """Move files to a new folder under ``previous``. A received list cannot lead outside."""
        for path in paths:
            if path.is_file() and path.parent.resolve().is_relative_to(self.root.resolve()):
                if self.shelf is None:
                    (self.root / PREVIOUS).mkdir(exist_ok=True)
                    prefix = time.strftime("%Y%m%d-%H%M%S-")
                    self.shelf = Path(tempfile.mkdtemp(prefix=prefix, dir=self.root / PREVIOUS))
                    self.shelf.chmod(self.root.stat().st_mode)
                inside = path.parent.resolve().relative_to(self.root.resolve())
                (self.shelf / inside).mkdir(parents=True, exist_ok=True)
                path.rename(self.shelf / inside / path.name)

    def clear(self) -> None:
        self.digests = {}
        self._path.unlink(missing_ok=True)
