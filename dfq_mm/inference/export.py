"""A trained model as an ONNX file that holds all that prediction needs, with a model card."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dfq_mm.data.case_facts.seen import digests_among
from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.records import write_record
from dfq_mm.data.storage.shelf import Shelf
from dfq_mm.inference.logits import output_probabilities
from dfq_mm.inference.model_card import model_card
from dfq_mm.inference.models import Model, load_model
from dfq_mm.inference.onnx_file import INPUT, METADATA_KEY, OUTPUTS, ExportedSettings, OnnxFile
from dfq_mm.inference.predictor import Predictor
from dfq_mm.inference.results import Exported
from dfq_mm.inference.trained import Exportable, TrainedModel, as_trained
from dfq_mm.metrics.strays import STRAYS_IN_WORDS

_TOLERANCE = 1e-3
_LARGEST_ONNX_FILE = 2 << 30


class _Calibrated(nn.Module):
    """A network's probabilities and logits at the model's temperature, and its features."""

    def __init__(self, network: nn.Module, model: Model) -> None:
        super().__init__()
        self.network, self.regions = network, model.regions
        self.temperature = model.reference.temperature

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, features = self.network(images)
        logits = logits / self.temperature
        return logits.sigmoid() if self.regions else logits.softmax(1), logits, features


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
def _write_onnx(
    network: nn.Module,
    input_shape: tuple[int, ...],
    settings: ExportedSettings,
    card: str,
    path: Path,
) -> None:
    """Write the file, and check that it opens, and that ONNX Runtime gives torch's results."""
    import onnx

    if sum(weights.nbytes for weights in network.parameters()) >= _LARGEST_ONNX_FILE:
        raise InputError("these weights exceed the 2 GB of an ONNX file. Export a single fold.")
    images = torch.rand(3, *input_shape, generator=torch.Generator().manual_seed(0))
    try:
        program: Any = torch.onnx.export(
            network,
            (images[:2],),
            input_names=[INPUT],
            output_names=list(OUTPUTS),
            dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}],
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip()[:400]
        raise InputError(f"torch cannot export this network to ONNX: {cause}") from None
    _remove_annotations(graph := program.model_proto)
    graph.doc_string = card
    graph.metadata_props.add(key=METADATA_KEY, value=settings.to_json())
    onnx.save(graph, path)
    # The check takes another batch size than the export did. One 3D patch needs memory enough.
    images = images if len(input_shape) == 3 else images[:1]
    logits, features = OnnxFile(path, "cpu").run(images.numpy())
    logits = logits.swapaxes(0, 1) / settings.reference.temperature
    probabilities = output_probabilities(logits, settings.regions).swapaxes(0, 1)
    expected, _, expected_features = (output.numpy() for output in network(images))
    differences = {
        "probabilities": probabilities - expected,
        "features": (features - expected_features) / max(np.abs(expected_features).max(), 1),
    }
    for name, difference in differences.items():
        if not (off := np.abs(difference).max()) <= _TOLERANCE:
            raise InputError(f"the exported model's {name} are off by {off:.2g}.")


def _description(model: TrainedModel, exportable: Exportable) -> dict[str, Any]:
    """For those who run the file in a program of their own."""
    record = {
        "task": model.task,
        "input": {
            "name": INPUT,
            "shape": ["N", *model.input_shape],
            "range": exportable.value_range,
        },
        "outputs": Predictor(model).outputs,
        "activation": "sigmoid" if model.regions else "softmax",
        "preprocessing": exportable.preprocessing,
        "steps": [*exportable.steps, *_last_steps(model)],
        "labels": model.labels.to_dict(),
        "flips_included": list(exportable.flip_axes),
        "remove_strays": list(model.cleaned),
        **{k: getattr(model.protocol, k) for k in ("threshold", "largest_component", "fill_holes")},
    }
    if model.labels.multi_label:
        record["thresholds"] = Predictor(model).thresholds
    return record


def export(checkpoint: str | Path | Model, out: str | Path, flips: bool | None = None) -> Exported:
    """Write ``out``, ``out``.json and the card ``out``.md. Earlier files are moved aside."""
    out = Path(out)
    if out.suffix != ".onnx":
        raise InputError(f"--out {out} must end in .onnx.")
    model, shelf = as_trained(load_model(checkpoint, "cpu"), "export"), Shelf(out.parent)
    # These name the sites, and only serve to read their masks.
    model = replace(model, labels=replace(model.labels, site_label_maps={}))
    exportable, provenance = model.exportable(flips), model.provenance()
    if flips is not None:
        views = "with" if flips else "without"
        changed = f"It was exported {views} mirror images. Its scores are as its run was set."
        provenance = replace(provenance, limits=(*provenance.limits, changed))
    card = model_card(model, provenance)
    shared = ("task", "labels", "protocol", "regions", "reference", "cleaned")
    settings = ExportedSettings(
        **{name: getattr(model, name) for name in shared},
        host=exportable.host,
        preprocessing=exportable.host_settings or exportable.preprocessing,
        flip_axes=exportable.flip_axes,
        seen=digests_among(exportable.marks),
    )
    network = _Calibrated(exportable.network, model).cpu().eval()
    with shelf.replacing(out) as temporary:
        _write_onnx(network, model.input_shape, settings, card, temporary)
    with shelf.replacing(description := out.with_name(f"{out.name}.json")) as temporary:
        write_record(temporary, _description(model, exportable))
    with shelf.replacing(card_file := out.with_name(f"{out.name}.md")) as temporary:
        temporary.write_text(card, encoding="utf-8")
    return Exported(out, description, shelf.folder, card_file)
