"""The files in which a run, in any host, records itself."""

import json
from pathlib import Path
from typing import Any

from dfq_mm.data.storage.files import write_text

FORMAT_VERSION = 1
LOSSES, PROGRESS = "losses.jsonl", "progress.json"


class IterationLog:
    """A JSON line for each logged iteration. Opening it drops what a resumed run will redo."""

    def __init__(self, path: Path, iteration: int) -> None:
        self.path = path
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
        whole = [line for line in lines if line.endswith("\n")]
        write_text(path, "".join(x for x in whole if json.loads(x)["iteration"] <= iteration))

    def append(self, iteration: int, values: dict[str, Any]) -> None:
        line = json.dumps({"format_version": FORMAT_VERSION, "iteration": iteration, **values})
        with self.path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
