"""The ONNX file that ``export`` writes: its settings, read as data, and its graph in ONNX Runtime.

The graph takes ``images`` and gives ``probabilities``, ``logits`` and ``features``. The settings
are JSON, in the file's metadata.
"""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import TypeAdapter, ValidationError

from dfq_mm.data.cores import usable_cores
from dfq_mm.data.errors import InputError, first_line
from dfq_mm.data.gpus import assigned_gpus, listed_gpu
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.storage.records import check_version
from dfq_mm.display import warn
from dfq_mm.inference.models import needing_extra
from dfq_mm.inference.reference import Reference
from dfq_mm.metrics.protocols import Protocol

FORMAT_VERSION = 1
METADATA_KEY = "dfq_mm"
INPUT, OUTPUTS = "images", ("probabilities", "logits", "features")
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# The errors that it would log are raised too.
_LOG_FATAL_ONLY = 4


@dataclass(frozen=True, kw_only=True)
class ExportedSettings:
    """All that prediction needs beside the graph. ``Model`` explains most of it.

    Attributes:
        host: the extra whose own ``preprocessing`` the model needs, or None for ours.
        flip_axes: those that the graph averages over.
        seen: a digest of each image that it has learnt from, so that an audit leaves those out.
    """

    task: Literal["segmentation", "classification"]
    labels: LabelScheme
    protocol: Protocol
    regions: bool
    reference: Reference
    cleaned: tuple[str, ...]
    host: str | None
    preprocessing: Mapping[str, Any]
    flip_axes: tuple[int, ...]
    seen: tuple[str, ...] = ()

    def to_json(self) -> str:
        parts = {"labels": self.labels.to_dict(), "reference": self.reference.to_dict()}
        parts["protocol"] = asdict(self.protocol)
        return json.dumps({"format_version": FORMAT_VERSION, **vars(self), **parts})

    @classmethod
    def from_json(cls, text: str, source: Path) -> "ExportedSettings":
        record = json.loads(text)
        check_version(record, source, FORMAT_VERSION)
        labels = LabelScheme.from_dict(record["labels"])
        reference = Reference.from_dict(record["reference"], source)
        return TypeAdapter(cls).validate_python(record | {"labels": labels, "reference": reference})


class OnnxFile:
    """An open file whose graph and settings fit each other."""

    def __init__(self, path: Path, device: str | None = None) -> None:
        self.path, self._session = path, _open_session(path, device)
        self.on_cpu = self._session.get_providers()[0] == _CPU
        text = self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        if text is None:
            raise InputError(
                f"{path} does not say how to prepare scans or what its outputs mean. An earlier "
                "dfq-mm or another tool wrote it, or a tool dropped its metadata. Run "
                "`dfq-mm export` on its checkpoint, and use the file that that writes."
            )
        with reading_settings(path):
            self.settings = ExportedSettings.from_json(text, path)
            (images,) = self._session.get_inputs()
            self.input_shape = tuple(images.shape[1:])
            self._check_outputs()

    def _check_outputs(self) -> None:
        shapes = {output.name: output.shape for output in self._session.get_outputs()}
        settings, reference = self.settings, self.settings.reference
        # A segmentor's sigmoids have none for the background.
        count = len(settings.labels.classes) - (
            settings.regions and settings.task == "segmentation"
        )
        if shapes["logits"][1] != count:
            raise ValueError(f"{count} labels for {shapes['logits'][1]} outputs")
        lengths = {len(reference.feature_mean), len(reference.feature_deviation)}
        if reference.feature_distance and lengths != {shapes["features"][1]}:
            raise ValueError("the reference is of other features")
        if not reference.temperature > 0:
            raise ValueError(f"a temperature of {reference.temperature}")

    def run(self, patches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The network's own logits, before the temperature, and its pooled features."""
        inputs = {INPUT: np.ascontiguousarray(patches, np.float32)}
        logits, features = self._session.run(OUTPUTS[1:], inputs)
        logits *= self.settings.reference.temperature
        return logits, features


@contextmanager
def reading_settings(path: Path) -> Iterator[None]:
    """A context in which a missing or wrong value means that the file's settings are damaged."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        if isinstance(error, InputError) and str(path) in str(error):
            raise
        cause = f"no {error}" if isinstance(error, KeyError) else first_line(error).rstrip(".")
        if isinstance(error, ValidationError):
            cause = "{loc[0]}: {msg}".format_map(error.errors()[0])
        message = f"The settings in {path} are damaged ({cause}). Copy or export it again."
        raise InputError(message) from None


def _providers(device: str | None, available: Collection[str]) -> list[Any]:
    """By default a GPU, if this is ONNX Runtime's build for CUDA and the GPUs are not hidden."""
    gpu = re.fullmatch(r"cuda(?::(\d+))?", device or "cuda")
    if device != "cpu" and not gpu:
        raise InputError(f"cannot use the device {device}: an ONNX file runs on cpu or cuda.")
    if not gpu or assigned_gpus() == [] or _CUDA not in available:
        return [_CPU]
    return [(_CUDA, {"device_id": int(gpu[1] or 0)}), _CPU]


def _report_cpu(device: str | None, available: Collection[str]) -> None:
    """The file runs on the CPU: refuse if a GPU was named, and warn if the driver lists one."""
    if _CUDA in available:
        remedy = "It needs the CUDA and cuDNN that it was built for, and a driver that runs them:"
    else:
        remedy = "It needs its build for CUDA:\n  pip uninstall -y onnxruntime"
    remedy += '\n  pip install "onnxruntime-gpu[cuda,cudnn]"\nTo choose the CPU, pass --device cpu.'
    if device:
        raise InputError(f"cannot use the device {device}: ONNX Runtime finds no GPU. {remedy}")
    if gpu := listed_gpu():
        warn([f"ONNX Runtime uses the CPU, and not the {gpu}. {remedy}"])


def _open_session(path: Path, device: str | None) -> Any:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    with needing_extra("onnx", path):
        import onnxruntime

    onnxruntime.disable_telemetry_events()
    available = onnxruntime.get_available_providers()
    providers = _providers(device, available)
    if providers != [_CPU] and hasattr(onnxruntime, "preload_dlls"):
        # From 1.21 on, this finds the CUDA and cuDNN that pip has installed.
        onnxruntime.preload_dlls()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_FATAL_ONLY
    # By itself it takes every core of the machine, and its idle threads spin.
    threads = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else usable_cores()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)
    except Exception as error:  # Its errors have no narrower base class.
        raise InputError(
            f"ONNX Runtime {onnxruntime.__version__} cannot open {path}: {first_line(error)}"
        ) from None
    if device != "cpu" and _CUDA not in session.get_providers():
        _report_cpu(device, available)
    return session
