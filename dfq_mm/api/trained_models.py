"""``dfq_mm.predict``, ``finetune`` and ``export``: what is done with a trained model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dfq_mm.api.arguments import api_function
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import bullets, printable
from dfq_mm.display import progress_bar, say, warn
from dfq_mm.inference.defaults import BATCH_SIZE, FINETUNE_FOLDS, FINETUNE_STEPS
from dfq_mm.inference.models import refuse_onnx_files
from dfq_mm.inference.results import Exported, FineTuned, Predictions


class FailedInputsError(InputError):
    """Some inputs could not be used. The others were predicted, and are in ``predictions``."""

    predictions: Predictions


@api_function
def predict(
    model: str | Path,
    inputs: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    others: Sequence[str | Path] = (),
    adapt: bool = False,
    dicom_seg: bool = False,
    seg_nrrd: bool = False,
    review: bool = True,
    probabilities: bool = False,
    overlays: bool = False,
    flips: bool | None = None,
    largest_component: bool | None = None,
    fill_holes: bool | None = None,
    batch_size: int = BATCH_SIZE,
    device: str | None = None,
) -> Predictions:
    """Write masks or classes for new scans, and a page on which to review them.

    Args:
        model: a checkpoint, a run's folder, a folder that nnU-Net trained, or an exported .onnx
        inputs: pictures, volumes, DICOM folders, or folders to search for them
        out: the folder for the results
        others: further models to average with
        adapt: first adapt to these scans, without labels
        dicom_seg: also write a DICOM SEG for each DICOM series
        seg_nrrd: also write each mask for 3D Slicer, with the structures' names and colours
        review: write confidence, flags and the review page (default: yes)
        probabilities: also write probability maps
        overlays: also draw the contours on each scan
        flips: average over each input's mirror images (default: as the model was scored)
        largest_component: keep only each structure's largest part, or all parts (default: as the
            model was scored)
        fill_holes: fill each structure's holes (default: as the model was scored)
        batch_size: the most pictures or slices in one pass
        device: such as cpu or cuda:1 (default: a GPU if there is one)

    Raises:
        FailedInputsError: An input could not be used. It is raised once the others are written.
    """
    options = dict(locals())
    del options["model"]
    from dfq_mm.inference.predict import predict as predict_files

    with progress_bar("Predicting") as progress:
        predictions = predict_files(model, **options, progress=progress)
    warn(predictions.notes)
    if predictions.failed:
        problems = bullets([*map(printable, predictions.failed.values())], len(predictions.failed))
        error = FailedInputsError(f"Some inputs could not be predicted:{problems}")
        error.predictions = predictions
        raise error
    return predictions


@api_function
def finetune(
    model: str | Path,
    data_root: str | Path,
    work_dir: str | Path,
    *,
    sources: str | Path | None = None,
    max_iters: int = FINETUNE_STEPS,
    folds: int = FINETUNE_FOLDS,
    device: str | None = None,
) -> FineTuned:
    """Improve a model on a few labelled cases of a new site, and score it before and after.

    Args:
        model: a checkpoint, a run's folder, or a folder that nnU-Net trained
        data_root: the labelled cases, or a folder of predictions in which some have been corrected
        work_dir: the folder for the results
        sources: the data that the model was trained on, or "none" (default: where it was then, if
            it is still there)
        max_iters: the steps of each training
        folds: the parts in which the cases are held out for the score after; 0 skips that score
        device: such as cpu or cuda:1 (default: a GPU if there is one)
    """
    refuse_onnx_files([model], "fine-tune")
    from dfq_mm.inference.tuning.finetune import finetune as tune

    options: dict[str, Any] = dict(sources=sources, steps=max_iters, folds=folds, device=device)
    return tune(model, data_root, work_dir, log=say, **options)


@api_function
def export(model: str | Path, out: str | Path, *, flips: bool | None = None) -> Exported:
    """Write a model as one ONNX file that `predict` runs without torch, and its model card.

    Args:
        model: a checkpoint, a run's folder, or a folder that nnU-Net trained
        out: the file to write, whose name ends in .onnx
        flips: average over each input's mirror images (default: as the model was scored)
    """
    refuse_onnx_files([model], "export again")
    from dfq_mm.inference.export import export as write_onnx

    return write_onnx(model, out, flips)
