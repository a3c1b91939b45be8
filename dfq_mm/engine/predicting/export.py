"""A trained model as ONNX, with its preprocessing stated beside it."""

import copy
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dfq_mm.data.errors import InputError
from dfq_mm.data.slicing import slicing_in_words
from dfq_mm.data.storage.records import write_record
from dfq_mm.data.storage.shelf import Shelf
from dfq_mm.engine.host.tasks import Task
from dfq_mm.engine.predicting.trained import TrainedModel
from dfq_mm.inference.predictor import Predictor
from dfq_mm.metrics.strays import STRAYS_IN_WORDS

_TOLERANCE = 1e-3


class _Whole(nn.Module):
    """Normalisation, the network, flip averaging and calibration."""

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.network, self.regions = copy.deepcopy(model.model), model.regions
        self.axes, self.temperature = model.flip_axes, model.reference.temperature
        # mmcv calls its instance norm "in", and torch up to 2.14 writes that into Python source.
        for module in list(self.network.modules()):
            if getattr(module, "norm_name", None) == "in":
                module.norm_name, module.instance_norm = "instance_norm", module._modules.pop("in")

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        host = Task.of(self.network)
        with ExitStack() as stack:
            if self.axes:
                stack.enter_context(host.averaging_flips(self.axes))
            logits = host.logits(host.normalize(images)) / self.temperature
        return logits.sigmoid() if self.regions else logits.softmax(1), logits


def _steps(model: TrainedModel) -> list[str]:
    settings = model.preprocessing
    low_and_high = {
        "auto": "0 and 255 in an 8-bit picture, and otherwise the scan's least and greatest value",
        "minmax": "the scan's least and greatest value",
        "percentile": f"the whole scan's percentiles {settings.percentiles}",
        "window": f"the values {settings.window}",
    }[settings.normalization]
    steps = [
        "Turn a picture upright, as RGB.",
        slicing_in_words(settings.slice_planes),
        f"Map {low_and_high} to 0 and 1, and clip."
        + " Scale further channels as `others` says." * bool(settings.others),
        "Resize each plane bilinearly, with anti-aliasing, "
        + (
            "to `spacing` if the scan has one, else to `long_side`, else by `zoom`."
            if settings.tiled
            else "to `size`."
        ),
    ]
    if settings.slices > 1:
        steps.append(
            f"For each of the scan's channels, stack {settings.slices} neighbouring slices, one "
            "slice or `slice_distance` mm apart. An end slice repeats."
        )
    if settings.tiled:
        steps.append(
            "Cut tiles of `size` that overlap by half; a smaller plane is centred and its edge "
            "repeated."
        )
    steps.append("Grey is repeated to fill `channels`.")
    if model.task == "segmentation":
        painting = "paint each region whose probability passes `threshold`, in order"
        choosing = painting if model.regions else "take the arg max"
        steps.append(
            "Blend any tiles' logits with Gaussian weights, sigma an eighth of the side. "
            f"Resize the logits bilinearly to the scan, {choosing}, and clean as "
            "`largest_component` and `fill_holes` say."
        )
        if model.cleaned:
            steps.append(
                f"Remove the stray pieces of the structures in `remove_strays`. {STRAYS_IN_WORDS}"
            )
        steps.append("Turn a volume's mask back to the scan's axes.")
    else:
        steps.append("Average the probabilities of a scan's tiles and slices.")
    return steps


def _remove_annotations(message: Any) -> None:
    """torch gives each node of an ONNX file its stack trace, with this machine's paths."""
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                _remove_annotations(part)


def export(model: TrainedModel, path: Path, shelf: Shelf | None = None) -> Path:
    """Write ``path``, once ONNX Runtime agrees with torch, and return the JSON file beside it.

    Neither names a path. Other files of these names go to the ``shelf``, by default beside them.
    """
    import onnx
    import onnxruntime

    shelf = shelf or Shelf(path.parent)
    settings, whole = model.preprocessing, _Whole(model).cpu().eval()
    images = torch.rand(
        3, settings.channels, *settings.size, generator=torch.Generator().manual_seed(0)
    )
    with shelf.replacing(path) as temporary, torch.no_grad():
        try:
            program: Any = torch.onnx.export(
                whole,
                (images[:2],),
                input_names=["images"],
                output_names=["probabilities", "logits"],
                dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}],
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip()[:400]
            raise InputError(f"torch cannot export this network to ONNX: {cause}") from None
        _remove_annotations(graph := program.model_proto)
        onnx.save(graph, temporary)
        session = onnxruntime.InferenceSession(temporary, providers=["CPUExecutionProvider"])
        found = session.run(["probabilities"], {"images": images.numpy()})[0]
        if not (off := np.abs(found - whole(images)[0].numpy()).max()) <= _TOLERANCE:
            raise InputError(f"the exported model's probabilities are off by {off:.2g}.")
    record = {
        "task": model.task,
        "input": {
            "name": "images",
            "shape": ["N", settings.channels, *settings.size],
            "range": [0, 1],
        },
        "outputs": Predictor(model).outputs,
        "activation": "sigmoid" if model.regions else "softmax",
        "preprocessing": settings.to_dict(),
        "steps": _steps(model),
        "labels": model.labels.to_dict(),
        "flips_included": list(model.flip_axes),
        "remove_strays": list(model.cleaned),
        **{k: getattr(model.protocol, k) for k in ("threshold", "largest_component", "fill_holes")},
    }
    with shelf.replacing(description := path.with_name(f"{path.name}.json")) as temporary:
        write_record(temporary, record)
    return description
