"""A trained model as ONNX, with its preprocessing stated beside it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.records import write_record
from dfq_mm.data.storage.shelf import Shelf
from dfq_mm.inference.models import Model, load_model
from dfq_mm.inference.predictor import Predictor
from dfq_mm.inference.results import Exported
from dfq_mm.inference.trained import as_trained
from dfq_mm.metrics.strays import STRAYS_IN_WORDS

_TOLERANCE = 1e-3
_LARGEST_ONNX_FILE = 2 << 30


class _Calibrated(nn.Module):
    """A network's probabilities and logits, at the model's temperature."""

    def __init__(self, network: nn.Module, model: Model) -> None:
        super().__init__()
        self.network, self.regions = network, model.regions
        self.temperature = model.reference.temperature

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(images) / self.temperature
        return logits.sigmoid() if self.regions else logits.softmax(1), logits


def _last_steps(model: Model) -> list[str]:
    """From a scan's logits to its result, in words."""
    if model.task != "segmentation":
        calling = ["A finding is present where its probability reaches its entry in `thresholds`."]
        averaging = ["Average the probabilities of a scan's tiles and slices."]
        return averaging + calling * model.labels.multi_label
    painting = "Paint each region whose probability passes `threshold`, in order"
    choosing = painting if model.regions else "Take the arg max"
    strays = f"Remove the stray pieces of the structures in `remove_strays`. {STRAYS_IN_WORDS}"
    cleaning = f"{choosing}, and clean as `largest_component` and `fill_holes` say."
    return [cleaning, strays] if model.cleaned else [cleaning]


def _remove_annotations(message: Any) -> None:
    """torch gives each node of an ONNX file its stack trace, with this machine's paths."""
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                _remove_annotations(part)


@torch.no_grad()
def _write_onnx(network: nn.Module, input_shape: tuple[int, ...], path: Path) -> None:
    """Write the file, and check that ONNX Runtime gives torch's probabilities."""
    import onnx
    import onnxruntime

    if sum(weights.nbytes for weights in network.parameters()) >= _LARGEST_ONNX_FILE:
        raise InputError("these weights exceed the 2 GB of an ONNX file. Export a single fold.")
    images = torch.rand(3, *input_shape, generator=torch.Generator().manual_seed(0))
    try:
        program: Any = torch.onnx.export(
            network,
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
    onnx.save(graph, path)
    # The check takes another batch size than the export did. One 3D patch needs memory enough.
    images = images if len(input_shape) == 3 else images[:1]
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (probabilities,) = session.run(["probabilities"], {"images": images.numpy()})
    if not (off := np.abs(probabilities - network(images)[0].numpy()).max()) <= _TOLERANCE:
        raise InputError(f"the exported model's probabilities are off by {off:.2g}.")


def export(checkpoint: str | Path | Model, out: str | Path) -> Exported:
    """Write ``out`` and ``out``.json. Neither names a path, and earlier files are moved aside."""
    out = Path(out)
    if out.suffix != ".onnx":
        raise InputError(f"--out {out} must end in .onnx.")
    model, shelf = as_trained(load_model(checkpoint, "cpu"), "export"), Shelf(out.parent)
    network, about = model.exportable()
    with shelf.replacing(out) as temporary:
        _write_onnx(_Calibrated(network, model).cpu().eval(), model.input_shape, temporary)
    record = {
        "task": model.task,
        "input": {"name": "images", "shape": ["N", *model.input_shape], "range": about["range"]},
        "outputs": Predictor(model).outputs,
        "activation": "sigmoid" if model.regions else "softmax",
        "preprocessing": about["preprocessing"],
        "steps": [*about["steps"], *_last_steps(model)],
        "labels": model.labels.to_dict(),
        "flips_included": about["flips_included"],
        "remove_strays": list(model.cleaned),
        **{k: getattr(model.protocol, k) for k in ("threshold", "largest_component", "fill_holes")},
    }
    if model.labels.multi_label:
        record["thresholds"] = Predictor(model).thresholds
    with shelf.replacing(description := out.with_name(f"{out.name}.json")) as temporary:
        write_record(temporary, record)
    return Exported(out, description, shelf.folder)
