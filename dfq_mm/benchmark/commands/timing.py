"""Running one row with each contender, and comparing what they took and what they predicted."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from dfq_mm.benchmark.commands.children import THIS_CHECKOUT, ProgramFailed, run_python
from dfq_mm.benchmark.commands.inputs import Inputs
from dfq_mm.benchmark.commands.rows import OUT, PEERS, ROWS
from dfq_mm.data.scans import read_scan

OURS, BESIDE, PEER = "ours", "beside", "peer"


def _agreement(first: Path, second: Path) -> dict[str, float]:
    """Of two folders' volumes: the voxels that differ, and the Dice over all foreground classes."""
    differing = common = total = 0
    for pair in zip(*(sorted(at.glob("*.nii.gz")) for at in (first, second)), strict=True):
        one, other = (read_scan(path).array for path in pair)
        differing += int(np.count_nonzero(one != other))
        common += int(np.count_nonzero((one == other) & (one > 0)))
        total += int(np.count_nonzero(one) + np.count_nonzero(other))
    return {"differing_voxels": differing, "dice": 2 * common / total} if total else {}


def time_row(name: str, inputs: Inputs, beside: Path | None) -> dict[str, dict[str, Any]]:
    """By contender, its ``Usage`` or its ``error``. The others also get our ``speedup``."""
    contenders = {OURS: (ROWS[name], THIS_CHECKOUT)}
    contenders |= {BESIDE: (ROWS[name], beside)} if beside else {}
    contenders |= {PEER: (PEERS[name], THIS_CHECKOUT)} if name in PEERS else {}
    results: dict[str, dict[str, Any]] = {}
    shutil.rmtree(folder := inputs.folder / "timed" / name, ignore_errors=True)
    for contender, (row, checkout) in contenders.items():
        try:
            results[contender] = result = asdict(
                run_python(row(inputs), checkout, folder / contender)
            )
        except ProgramFailed as error:
            results[contender] = {"error": str(error)}
            if contender == OURS:
                break
        else:
            if contender != OURS:
                result["speedup"] = result["cpu_seconds"] / results[OURS]["cpu_seconds"]
                result |= _agreement(folder / OURS / OUT, folder / contender / OUT)
    return results
