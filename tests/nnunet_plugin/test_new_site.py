"""Models of the stock trainer at a new site: flags, adaptation, fine-tuning and export."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from PIL import Image

from dfq_mm import score
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.scans import read_case, read_scan
from dfq_mm.inference.export import export
from dfq_mm.inference.models import load_model
from dfq_mm.inference.predict import predict
from dfq_mm.inference.predictor import Predictor
from dfq_mm.inference.tuning import adaptation
from dfq_mm.inference.tuning.finetune import finetune
from nnunet_plugin.models.labels import folder_labels
from nnunet_plugin.models.trained import TrainedFolder
from tests.exported import assert_same_results
from tests.nnunet_plugin import tiny
from tests.nnunet_plugin.test_handing_on import every_byte
from tests.processes import dfq_mm, nnunet_here

BALL = {"labels": {"background": 0, "ball": 1}}
# The inner region is painted with the lower value, and two values share the outer one.
NESTED = {"labels": {"background": 0, "whole": [1, 2, 3], "core": 1}, "regions_class_order": [3, 1]}


def write_case(image_path, mask_path, *, noise=0.1, nested=False):
    """A ball in noise, off centre and beside a blank margin."""
    rng = np.random.default_rng(list(image_path.name.encode()))
    shape = (14, 18) if image_path.suffix == ".png" else (10, 14, 18)
    centre = [rng.uniform(0.4, 0.6) * side for side in shape]
    radius = np.linalg.norm(np.indices(shape).T - centre, axis=-1).T
    mask = np.digitize(-radius, [-4.5, -3.5, -2.5]).choose([0, 3, 2, 1] if nested else [0, 1, 1, 1])
    image = 128 + 50 * ((mask > 0) + 1.0 * nested * (mask == 1) + rng.normal(0, noise, shape))
    image[..., :2] = 0
    for path, array in ((image_path, image.clip(0, 255)), (mask_path, mask)):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            colour = np.dstack([array] * 3) if path == image_path else array
            Image.fromarray(colour.astype(np.uint8)).save(path)
        else:
            volume = sitk.GetImageFromArray(array.astype(np.uint8))
            volume.SetSpacing((1.0, 1.0, 1.5))
            volume.SetDirection((1, 0, 0, 0, -1, 0, 0, 0, 1))
            sitk.WriteImage(volume, path)


def write_site(folder, count, ending=".nii.gz", **looks):
    for number in range(count):
        name = f"patient{folder.name}{number}{ending}"
        write_case(folder / "images" / name, folder / "masks" / name, **looks)
    return folder


def train_stock(folders, axes, labels, steps, folds=(0,), reader="SimpleITKIO"):
    """The folder of a tiny network that ``nnUNetTrainer`` trained on eight cases."""
    pictures = "2D" in reader
    ending, channels = (".png", "RGB") if pictures else (".nii.gz", ["MR"])
    raw, preprocessed = (root / tiny.DATASET for root in (folders.raw, folders.preprocessed))
    description = {"channel_names": dict(enumerate(channels)), **labels}
    description = json.loads(json.dumps(description | {"numTraining": 8, "file_ending": ending}))
    configuration = tiny.configuration(axes, False, 2, 16, (6, 8))
    configuration |= {"spacing": [1.2] * axes, "preprocessor_name": "DefaultPreprocessor"}
    for key in ("normalization_schemes", "use_mask_for_norm"):
        configuration[key] *= len(channels)
    for part in ("data", "seg", "probabilities"):
        configuration[f"resampling_fn_{part}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{part}_kwargs"] = {"is_seg": part == "seg", "order": 1}
    order = [0, 1, 2] if pictures else [1, 2, 0]
    plans = {"dataset_name": tiny.DATASET, "plans_name": "plans", "label_manager": "LabelManager"}
    plans |= {"transpose_forward": order, "transpose_backward": np.argsort(order).tolist()}
    plans |= {"image_reader_writer": reader, "configurations": {"tiny": configuration}}
    plans["foreground_intensity_properties_per_channel"] = {str(n): {} for n in range(3)}

    (preprocessed / "cases").mkdir(parents=True)
    manager = PlansManager(plans)
    for name in (f"patientS{number}" for number in range(8)):
        image, mask = raw / f"imagesTr/{name}_0000{ending}", raw / f"labelsTr/{name}{ending}"
        write_case(image, mask, nested=labels is NESTED)
        files = str(preprocessed / "cases" / name), [str(image)], str(mask)
        settings = manager, manager.get_configuration("tiny"), description
        DefaultPreprocessor(verbose=False).run_case_save(*files, *settings)
    (raw / "dataset.json").write_text(json.dumps(description))
    (preprocessed / "dataset_fingerprint.json").write_text('{"spacings": [[1.5, 1, 1]]}')
    for fold in folds:
        torch.manual_seed(fold), np.random.seed(fold)
        arguments = plans | {"continue_training": False}, "tiny", fold, description
        trainer = nnUNetTrainer(*arguments, torch.device("cpu"))
        trainer.num_epochs, trainer.num_iterations_per_epoch = 1, steps
        trainer.num_val_iterations_per_epoch, trainer.enable_deep_supervision = 1, False
        trainer.logger.plot_progress_png = lambda folder: None  # seconds for each epoch
        trainer.run_training()
    return Path(trainer.output_folder_base)


def test_a_stock_3d_model_is_reviewed_adapted_fine_tuned_and_exported(
    folders, tmp_path, monkeypatch
):
    folder, out = train_stock(folders, 3, BALL, 40), tmp_path / "masks"
    usual, noisy = write_site(tmp_path / "U", 4), write_site(tmp_path / "D", 4, noise=1.2)
    unrecorded = predict(folder, usual / "images", out)
    assert "features" in unrecorded.unchecked
    assert any("dfq-mm nnunet record" in note for note in unrecorded.notes)

    assert dfq_mm("nnunet", "record", folder, "--data-root", usual) == 2
    assert unrecorded.site.expected is None
    # nnU-Net leaves a prediction of each case that the fold never learnt from.
    (held_out := folder / "fold_0/validation").mkdir()
    for name in json.loads(next(folders.preprocessed.glob("*/splits_final.json")).read_text())[0][
        "val"
    ]:
        shutil.copy(folders.raw / tiny.DATASET / f"labelsTr/{name}.nii.gz", held_out)
    assert dfq_mm("nnunet", "record", folder) == 0
    recorded = predict(folder, usual / "images", out)
    assert recorded.site.expected == pytest.approx(
        score(out, usual).summary["mean"]["dice"], abs=0.15
    )
    assert (list(recorded.unchecked), list(recorded.notes)) == ([], [])
    assert sum(bool(row.flags) for row in recorded.done) <= 1
    for row in predict(folder, noisy / "images", out).done:
        assert all(word in " ".join(row.flags) for word in ("contrast", "features")), row.flags

    monkeypatch.setattr(adaptation, "STEPS", 3)
    monkeypatch.setattr(adaptation, "LEAST_STEADYING", -1)
    files, scan = list(every_byte(folder)), next((usual / "images").iterdir())
    plain, adapted = (
        read_scan(predict(folder, scan, tmp_path / str(by), adapt=by).done[0].mask).array
        for by in (False, True)
    )
    assert np.sum(plain != adapted) < 0.2 * plain.sum()
    records = [tmp_path / name / "predictions.json" for name in ("False", "True")]
    assert len({json.loads(path.read_text())["model"] for path in records}) == 2

    for mask in (noisy / "masks").iterdir():
        shutil.copy(mask, out)
    tuned = finetune(folder, out, tmp_path / "tuned", steps=40, folds=2)
    assert tuned.summary["mixed_with_sources"]
    assert tuned.summary["after"]["dice"] > tuned.summary["before"]["dice"] + 0.01
    assert list(every_byte(folder)) == files
    private = [b"patient", str(tmp_path).encode(), b"site-packages"]
    assert [w for w in private for content in every_byte(tuned.checkpoint) if w in content] == []
    with pytest.raises(InputError, match="fine-tuned on all of these"):
        finetune(tuned.work_dir, shutil.copytree(noisy, tmp_path / "renamed"), tmp_path / "again")

    monkeypatch.setenv("nnUNet_results", str(tmp_path / "tuned/nnUNet_results"))
    (inbox := tmp_path / "inbox").mkdir()
    shutil.copy(noisy / "images/patientD0.nii.gz", inbox / "new_0000.nii.gz")
    where = "-i", inbox, "-o", tmp_path / "stock", "-d", 7, "-c", "tiny", "-p", "plans", "-f", 0
    nnunet_here("nnUNetv2_predict", *where, "-device", "cpu", "-npp", 0, "-nps", 0)
    ours = predict(tuned.work_dir, inbox, tmp_path / "ours")
    assert not ours.unchecked
    masks = (read_scan(path).array for path in (ours.done[0].mask, tmp_path / "stock/new.nii.gz"))
    np.testing.assert_array_equal(*masks)

    exported = export(tuned.checkpoint, tmp_path / "model.onnx")
    about, model = json.loads(exported.description.read_text()), load_model(tuned.checkpoint)
    assert about["input"]["shape"] == ["N", 1, 16, 16, 16]
    assert about["preprocessing"]["mirror_axes"] == [0, 1, 2]
    patches = model.prepare(read_scan(scan)).typical_patches()
    (logits,) = onnxruntime.InferenceSession(exported.model).run(["logits"], {"images": patches})
    np.testing.assert_allclose(logits, model.network(torch.tensor(patches)).detach(), atol=1e-3)
    for flips in (None, False):
        assert_same_results(model, exported.model, [scan], flips=flips)
    unmirrored = export(tuned.checkpoint, tmp_path / "unmirrored.onnx", flips=False).model
    with pytest.raises(InputError, match="no axes to mirror"):
        Predictor.load(unmirrored, flips=True)
    for file in (exported.model, exported.card):
        assert [word for word in private if word in file.read_bytes()] == []
    assert f"{100 * tuned.summary['after']['dice']:.2f}" in exported.card.read_text()


@pytest.mark.parametrize("reader", ["SimpleITKIO", "SimpleITKIOWithReorient", "NaturalImage2DIO"])
def test_patches_masks_and_loss_are_those_that_nnunet_trains_on(folders, reader):
    folder = train_stock(folders, 2, NESTED, 1, reader=reader)
    model, raw = load_model(folder), folders.raw / tiny.DATASET
    case, predictor = load_cases(raw).cases[0], model.predictor
    settings = predictor.plans_manager, predictor.configuration_manager, predictor.dataset_json
    data, stored, _ = DefaultPreprocessor(False).run_case([case.image], case.mask, *settings)
    prepared = model.prepare(scan := read_case(case))
    np.testing.assert_allclose(prepared.data, data, atol=1e-5)
    mask = prepared.resampled(model.truth(case, scan))
    # Two stored values that share a class are resampled apart by nnU-Net, and together by us.
    assert np.mean(mask == stored[0].clip(0).choose([0, 2, 1, 1])) > 0.97
    np.testing.assert_array_equal(mask == 2, stored[0] == 1)

    patch, target = prepared.samples(model.truth(case, scan), 1, np.random.RandomState(0))[0]
    patches, targets = torch.tensor(patch[None]), torch.tensor(target[None]).long()
    known = targets[0] != 255
    assert not known.all()
    chances = model.network(patches)[0].sigmoid()[:, known].detach().double().numpy()
    truth = np.stack([targets[0][known] >= 1, targets[0][known] == 2])
    entropy = -np.log(np.where(truth, chances, 1 - chances)).sum(0).mean()
    dice = np.mean(2 * (chances * truth).sum(1) / (chances + truth).sum(1))
    loss = model.loss(model.network, patches, targets).item()
    assert loss == pytest.approx(entropy - dice, abs=1e-3)


def test_a_volume_is_turned_to_the_orientation_of_the_training_data(folders, tmp_path, monkeypatch):
    folder, raw = train_stock(folders, 2, BALL, 1), folders.raw / tiny.DATASET
    usual = raw / "imagesTr/patientS0_0000.nii.gz"
    others = [tmp_path / f"{orientation}.nii.gz" for orientation in ("RPI", "SLA", "PIR")]
    for path in others:
        sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(usual), path.name[:3]), path)

    def is_turned(model):
        predictor = Predictor.load(model, review=False)
        expected, *maps = (predictor(read_scan(path)).probabilities for path in (usual, *others))
        return [np.allclose(of_other, expected, atol=1e-5) for of_other in maps]

    assert all(is_turned(folder))
    # As it is handed on: first with its validation's masks, and then with nothing.
    moved = shutil.move(raw, tmp_path / "moved")
    usual = tmp_path / "moved/imagesTr" / usual.name
    shutil.copytree(moved / "labelsTr", folder / "fold_0/validation")
    assert all(is_turned(folder))
    shutil.rmtree(folder / "fold_0/validation")
    assert not any(is_turned(folder))
    notes = predict(folder, others[0], tmp_path / "masks", review=False).notes
    assert any("orientation" in note for note in notes)

    assert dfq_mm("nnunet", "record", folder, "--data-root", moved) == 0
    assert dfq_mm("nnunet", "export", folder, "--out", tmp_path / "exported") == 0
    monkeypatch.chdir(tmp_path / "exported")
    assert load_model(".").orientations == ["LAS"]
    assert all(is_turned("."))
    site = write_site(tmp_path / "N", 1)
    assert all(is_turned(finetune(".", site, tmp_path / "tuned", steps=1).checkpoint))

    shutil.copytree(folder, folder.with_name("another"))
    with pytest.raises(InputError, match="holds several models"):
        load_model(folders.results.parent)


def test_tuning_without_the_sources_keeps_the_features_flag_and_never_worse_weights(
    folders, tmp_path, monkeypatch
):
    folder = train_stock(folders, 2, BALL, 40, reader="NaturalImage2DIO")
    assert dfq_mm("nnunet", "record", folder) == 0
    site = write_site(tmp_path / "N", 3, ".png", noise=0.2)
    tuned = finetune(folder, site, tmp_path / "tuned", sources="none", steps=30, folds=0)
    assert load_model(tuned.checkpoint).identity != load_model(folder).identity
    for noise, flagged in ((0.1, False), (0.2, False), (3, True)):
        scans = write_site(tmp_path / f"S{noise}", 3, ".png", noise=noise) / "images"
        predictions = predict(tuned.checkpoint, scans, tmp_path / f"masks{noise}")
        assert not predictions.unchecked
        assert ["features" in " ".join(row.flags) for row in predictions.done] == [flagged] * 3

    # Climbing the loss, instead of descending it.
    loss = TrainedFolder.loss
    monkeypatch.setattr(TrainedFolder, "loss", lambda *arguments: -loss(*arguments))
    spoilt = finetune(folder, site, tmp_path / "spoilt", sources="none", steps=30, folds=2)
    assert spoilt.summary["after"]["dice"] < spoilt.summary["before"]["dice"]
    assert load_model(spoilt.checkpoint).identity == load_model(folder).identity
    assert "the weights are unchanged" in " ".join(spoilt.blocks())


def test_each_fold_of_a_2d_model_of_regions_is_fine_tuned_and_exported(folders, tmp_path):
    folder = train_stock(folders, 2, NESTED, 2, folds=(0, 1), reader="NaturalImage2DIO")
    site = write_site(tmp_path / "N", 2, ".png")
    tuned = finetune(folder, site, tmp_path / "tuned", sources="none", steps=2, folds=0)
    before, after = load_model(folder), load_model(tuned.checkpoint)
    for old, new in zip(before.networks, after.networks, strict=True):
        assert 0 < (tiny.flat(old.parameters()) - tiny.flat(new.parameters())).abs().max() < 0.01
    # Two new cases are no range for a model whose sources were never measured.
    assert "brightness" not in after.reference.ranges
    copied = tmp_path / "copied"
    for part, source in (
        ("images", "imagesTr/patientS0_0000"),
        ("masks", "../../N/masks/patientN0"),
    ):
        (copied / part).mkdir(parents=True)
        shutil.copy(folders.raw / tiny.DATASET / f"{source}.png", copied / part / "other.png")
    with pytest.raises(InputError, match="fine-tuned on all of these"):
        finetune(tuned.checkpoint / "fold_1", copied, tmp_path / "again", sources="none")

    picture = np.array(Image.open(site / "images/patientN0.png"))
    colour, grey = (Predictor(after)(array).probabilities for array in (picture, picture[..., 0]))
    np.testing.assert_array_equal(colour, grey)
    exported = export(tuned.checkpoint, tmp_path / "model.onnx")
    assert json.loads(exported.description.read_text())["outputs"] == ["whole", "core"]
    patches = after.prepare(read_scan(site / "images/patientN0.png")).typical_patches()
    (chances,) = onnxruntime.InferenceSession(exported.model).run(None, {"images": patches})[:1]
    mean = sum(network(torch.tensor(patches)) for network in after.networks) / 2
    np.testing.assert_allclose(chances, mean.sigmoid().detach(), atol=1e-4)
    assert_same_results(after, exported.model, [site / "images/patientN0.png"])

    foreign = exported.model.read_bytes().replace(b"DefaultPreprocessor", b"ForeignPreprocessor")
    exported.model.write_bytes(foreign)
    with pytest.raises(InputError, match=r"ForeignPreprocessor.*not one of nnU-Net's own"):
        load_model(exported.model)


@pytest.mark.parametrize("painted", [[3, 1], [2, 4]])
def test_regions_are_written_with_their_painted_values_and_keep_their_codes(painted):
    codes = {"core": {"type": ["C1", "99SITE", "Core"]}}
    origin = {"classes": ["background", "core", "rim", "edge"], "codes": codes}
    origin["structures"] = {"whole": [1, 2, 3], "core": [1]}
    description = NESTED | {
        "regions_class_order": painted,
        "dfq_mm": {"origin": {"labels": origin}},
    }
    labels = folder_labels(description, LabelManager(description["labels"], painted))
    assert labels.user.encode(np.arange(3), picture=False).tolist() == [0, *painted]
    assert labels.raw.decode(np.arange(4), Path()).tolist() == [0, 2, 1, 1]
    assert labels.regions == [[1, 2], [2]]
    assert labels.user.classes[2] == "core"
    assert labels.user.to_dict()["codes"] == codes
