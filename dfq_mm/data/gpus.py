"""The NVIDIA GPUs that this process was given and that the driver lists, without torch."""

import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

_QUERY_SECONDS = 60


@dataclass(frozen=True)
class Gpu:
    """As the driver lists it. Old drivers do not give the compute capability."""

    name: str
    driver: str
    capability: float | None = None

    def __str__(self) -> str:
        return f"{self.name} with driver {self.driver}"

    @property
    def newest_cuda(self) -> int:
        """The newest major version of CUDA that the driver runs."""
        series = int(self.driver.partition(".")[0])
        return 13 if series >= 580 else 12 if series >= 525 else 11

    @property
    def torch_build(self) -> str:
        """The one at download.pytorch.org that runs with this driver and has the GPU's kernels."""
        if self.newest_cuda == 11:
            return "cu118"
        # CUDA 13 dropped the V100 and all before it. CUDA 12.6 came before Blackwell.
        if self.newest_cuda == 13 and (self.capability or 0) >= 7.5:
            return "cu130"
        return "cu128" if (self.capability or 0) >= 10 else "cu126"


def assigned_gpus() -> list[str] | None:
    """The GPUs that a scheduler or the user has given this process, if either has said."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return None
    names = (name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    # A GPU is a number or a UUID. Anything else, such as -1, ends the list.
    return list(takewhile(lambda name: name.isdigit() or name.startswith(("GPU-", "MIG-")), names))


def listed_gpu() -> Gpu | None:
    """The first GPU that the driver lists, unless this process is to use none."""
    if assigned_gpus() == [] or not (program := shutil.which("nvidia-smi")):
        return None
    # A driver refuses the whole query if it does not know one field.
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        command = [program, f"--query-gpu={fields}", "--format=csv,noheader"]
        with suppress(OSError, subprocess.SubprocessError, ValueError):
            listing = subprocess.check_output(
                command, stderr=subprocess.DEVNULL, text=True, timeout=_QUERY_SECONDS
            )
            name, driver, *capability = listing.partition("\n")[0].split(", ")
            if driver.partition(".")[0].isdecimal():
                return Gpu(name, driver, *map(float, capability))
    return None
