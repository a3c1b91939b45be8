"""The doctor's checks in order. A fault in one does not stop the others."""

import importlib
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import chain
from typing import TYPE_CHECKING

from dfq_mm import __version__
from dfq_mm.data.errors import InputError, first_line
from dfq_mm.data.gpus import assigned_gpus, listed_gpu
from dfq_mm.metrics.run_records import installed_versions

if TYPE_CHECKING:
    import torch

# The packages of one group install the same modules, each over the other's files.
_ALTERNATIVES = (
    ("mmengine", "onedl-mmengine"),
    ("mmcv", "mmcv-lite", "onedl-mmcv"),
    ("mmsegmentation", "onedl-mmsegmentation"),
    ("mmpretrain", "onedl-mmpretrain"),
    ("onnxruntime", "onnxruntime-gpu"),
)
_PACKAGES = (
    *("torch", "torchvision", "triton", "numpy", *chain(*_ALTERNATIVES)),
    *("timm", "transformers", "nnunetv2", "pydicom", "SimpleITK"),
)
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "DFQ_MM_BF16", "nnUNet_n_proc_DA")
# Each host's package, our adapter for it, and the extra that installs it.
_HOSTS = {
    "mmsegmentation": ("mmseg", "dfq_mm.seg", "mm"),
    "mmpretrain": ("mmpretrain", "dfq_mm.cls", "mm"),
    "nnU-Net": ("nnunetv2", "nnunet_plugin.trainers", "nnunet"),
}


@dataclass(frozen=True)
class Finding:
    """One line of the report."""

    subject: str
    text: str
    failed: bool = False


def cause_of(error: Exception) -> str:
    """All of a message that was written for the user, and the first line of any other."""
    if isinstance(error, InputError):
        return str(error)
    return f"{type(error).__name__}: {first_line(error)}"


def _run_check(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, check())
    except Exception as error:  # A broken installation may raise anything.
        return Finding(subject, cause_of(error), failed=True)


def _overwritten(versions: Mapping[str, str]) -> Iterator[Finding]:
    """Alternatives of different versions, whose files are now a mixture."""
    for group in _ALTERNATIVES:
        present = [name for name in group if name in versions]
        if len({versions[name] for name in present}) > 1:
            text = (
                f"{' and '.join(present)} have overwritten each other's files. "
                f"Run `pip uninstall {' '.join(present)}`, and install one of them again."
            )
            yield Finding("conflict", text, failed=True)


def _versions() -> Iterator[Finding]:
    yield Finding("dfq-mm", __version__)
    yield Finding("Python", f"{platform.python_version()} on {platform.platform()}")
    versions = installed_versions(_PACKAGES)
    yield Finding("packages", ", ".join(f"{name} {version}" for name, version in versions.items()))
    yield from _overwritten(versions)
    settings = [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]
    yield Finding("variables", " ".join(settings) or "none set")


def installed(package: str) -> bool:
    # pip may leave an empty folder behind, which has a spec but no origin.
    return getattr(find_spec(package), "origin", None) is not None


def _host(package: str, adapter: str, extra: str) -> str:
    if not installed(package):
        return f"not installed; the extra `{extra}` adds it"
    importlib.import_module(adapter)
    return "loads with dfq-mm"


def _device() -> str:
    if not installed("torch"):
        return "not tested: without torch, only exported ONNX files can predict"
    import torch

    from dfq_mm.inference.networks import chosen_device, unused_gpu

    if assigned_gpus() is None and (fault := unused_gpu()):
        raise InputError(fault)
    if (device := chosen_device(None)).type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        driver = listed.driver if (listed := listed_gpu()) else "unknown"
        return (
            f"cuda, {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability "
            f"{gpu.major}.{gpu.minor}, driver {driver}, CUDA {torch.version.cuda}, "
            f"cuDNN {torch.backends.cudnn.version()}"
        )
    cpu = f"cpu, {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    return f"{cpu}; Apple's GPU is not used" if torch.backends.mps.is_available() else cpu


def _self_tests(device: "torch.device", can_train: bool) -> Iterator[Finding]:
    from dfq_mm.doctor import precision

    for name in precision.in_use(device):
        yield _run_check(name, partial(precision.check, device, name))
    if not can_train:
        yield Finding("training", "not tested: it needs mmsegmentation")
        return
    from dfq_mm.doctor import trial_runs

    yield _run_check("training", trial_runs.eager)
    yield _run_check("capture", partial(trial_runs.captured, device))


def describe_machine() -> Iterator[Finding]:
    """The versions and the settings, and last the device."""
    yield from _versions()
    yield _run_check("device", _device)


def examine() -> Iterator[Finding]:
    """The findings, each as soon as it is made."""
    for device in describe_machine():
        yield device
    hosts = {name: _run_check(name, partial(_host, *host)) for name, host in _HOSTS.items()}
    yield from hosts.values()
    if installed("torch") and not device.failed:
        from dfq_mm.inference.networks import chosen_device

        can_train = installed("mmseg") and not hosts["mmsegmentation"].failed
        yield from _self_tests(chosen_device(None), can_train)
