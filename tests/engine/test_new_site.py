"""A trained model at a site that it has not seen: flags, adaptation, fine-tuning and export."""

import copy
import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import SimpleITK as sitk
import torch
from PIL import Image

from dfq_mm.data.layouts import load_cases
from dfq_mm.data.scans import read_case
from dfq_mm.data.storage.tables import read_own_csv, write_csv
from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.engine.predicting.trained import REFERENCE, load_trained
from dfq_mm.engine.run.configs import RunOptions, load_config
from dfq_mm.engine.run.training import train
from dfq_mm.inference.export import export
from dfq_mm.inference.ledger import Ledger
from dfq_mm.inference.predict import predict
from dfq_mm.inference.predictor import Predictor
from dfq_mm.inference.reference import Reference
from dfq_mm.inference.sources import describe_sources
from dfq_mm.inference.tuning.adaptation import adapted
from dfq_mm.inference.tuning.finetune import finetune
from tests.exported import assert_same_results, assert_same_review_without_torch
from tests.processes import dfq_mm
from tests.runs import QUIET, assert_same_weights, weights

SIDE = 32


def write_site(folder, count, sign=1, noise=0.05):
    """Bright discs; with a negative sign, dark ones, which the sources' model misses."""
    rng = np.random.default_rng(list(folder.name.encode()))
    for number in range(count):
        offsets = np.indices((SIDE, SIDE)) - rng.uniform(8, SIDE - 8, (2, 1, 1))
        mask = np.linalg.norm(offsets, axis=0) < rng.uniform(4, 6)
        image = 0.5 + 0.3 * sign * mask + rng.normal(0, noise, mask.shape)
        for part, array in (("images", image.clip(0, 1)), ("masks", mask)):
            (folder / part).mkdir(parents=True, exist_ok=True)
            path = folder / part / f"patient{folder.name}{number}.png"
            Image.fromarray((255 * array).astype(np.uint8)).save(path)
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sites")
    for site in "AB":
        write_site(root / "data" / site, 20)
    write_site(root / "dark", 4, sign=-1)
    write_site(root / "noisy", 8, sign=0.6, noise=0.2)
    small = ("model.backbone.base_channels=6", "model.decode_head.in_channels=[6]")
    small += ("model.decode_head.channels=6", "optim_wrapper.optimizer.lr=2e-2")
    options = RunOptions(
        root / "data", None, "none", 80, 0, root / "run", cfg_options=QUIET + small
    )
    assert train(load_config("auto", options)).summary["source"]["mean"]["dice"] > 0.85
    return root


def dice_of(model, folder):
    found = []
    for case in load_cases(folder).cases:
        mask = Predictor(model)(scan := read_case(case)).mask
        truth = model.labels.read(case, scan)
        found.append(2 * (mask * truth).sum() / (mask.sum() + truth.sum()))
    return np.array(found)


def assert_names_nothing_local(path, root):
    local = (root.parent.name, "site-packages", sys.prefix, str(Path.cwd()), "patient(A|B|dark)")
    assert not re.findall("|".join(local).encode(), path.read_bytes())[:1], path


def test_the_checkpoint_knows_its_sources_and_names_no_patient(root, capsys):
    reference = read_checkpoint(root / "run/best.pth")["meta"][REFERENCE]
    assert "patient" not in json.dumps(reference)
    usual = predict(root / "run/best.pth", write_site(root / "usual", 10) / "images", root / "u")
    assert sum(bool(row.flags) for row in usual.done) <= 1
    assert not usual.unchecked
    noisy = predict(root / "run/best.pth", root / "noisy/images", root / "n")
    assert all(any("contrast" in flag for flag in row.flags) for row in noisy.done)
    assert max(row.confidence for row in noisy.done) < np.mean([r.confidence for r in usual.done])

    check = ["check", root / "noisy/images", "--no-sheet"]
    assert dfq_mm(*check, "--checkpoint", root / "run/best.pth") == 0
    assert "8 of 8 scans are unlike the training data" in capsys.readouterr().out
    assert dfq_mm(*check) == 0
    assert "can be predicted on, but not trained on" in capsys.readouterr().out


def test_the_expected_dice_follows_the_true_one_to_a_site_where_the_model_fails(root, tmp_path):
    model, verdicts = load_trained(root / "run/best.pth"), []
    for name, sign in (("like", 1), ("dark", -1)):
        site = write_site(tmp_path / name, 12, sign=sign)
        verdicts.append(predict(model, site / "images", site / "out").site)
        assert verdicts[-1].expected == pytest.approx(dice_of(model, site).mean(), abs=0.3)
    like, dark = verdicts
    assert dark.range[0] < dark.expected < dark.range[1] < like.expected
    assert like.differences == () != dark.differences


def test_adapting_learns_the_sites_noise_and_leaves_the_checkpoint_alone(
    root, tmp_path, monkeypatch
):
    monkeypatch.setattr("dfq_mm.inference.tuning.adaptation.LEAST_STEADYING", -1)
    before, model = (root / "run/best.pth").read_bytes(), load_trained(root / "run/best.pth")
    site = write_site(tmp_path / "noisier", 16, noise=0.15)
    scans = list(map(read_case, load_cases(site).cases))
    changed, is_adapted, outcome = adapted(model, lambda count: scans, len(scans))
    assert is_adapted, outcome
    assert changed.identity != model.identity
    assert dice_of(changed, site).mean() > dice_of(model, site).mean() - 0.02
    # It has no labels by which to know that.
    old, new = (np.mean([Predictor(one)(s).confidence for s in scans]) for one in (model, changed))
    assert new == pytest.approx(old, abs=0.02)
    assert_same_weights(model.network.state_dict(), weights(root / "run/best.pth"))
    assert (root / "run/best.pth").read_bytes() == before


@pytest.mark.parametrize(("bias", "why"), [(0, "hardly helps"), (100, "drifted")])
def test_an_adaptation_that_fails_its_checks_is_not_used(root, tmp_path, monkeypatch, bias, why):
    def finding_all(model, *_, **__):
        (network,) = networks = copy.deepcopy(model.networks)
        network.decode_head.conv_seg.bias.data[1] += bias
        return replace(model, networks=networks)

    monkeypatch.setattr("dfq_mm.inference.tuning.adaptation.tuned", finding_all)
    plain, asked = (
        predict(root / "run/best.pth", root / "noisy/images", tmp_path / str(on), adapt=on)
        for on in (False, True)
    )
    assert why in asked.adaptation[0]
    assert [r.mask.read_bytes() for r in plain.done] == [r.mask.read_bytes() for r in asked.done]
    assert json.loads((tmp_path / "True/predictions.json").read_text())["adapt"] is None


@pytest.mark.parametrize("sources", [None, "none"])
def test_finetuning_gains_on_patients_that_it_held_out(root, tmp_path, sources):
    options = dict(sources=sources, steps=100, folds=2)
    summary = finetune(root / "run/best.pth", root / "dark", tmp_path, **options).summary
    assert sorted(sum(summary["folds"], [])) == sorted(summary["cases"])  # noqa: RUF017
    assert summary["after"]["dice"] > summary["before"]["dice"] + 0.1
    low, high = summary["change"]["interval"]
    assert low < summary["after"]["dice"] - summary["before"]["dice"] < high
    assert summary["mixed_with_sources"] == (sources is None)
    for name in ("best.pth", "summary.json"):
        assert_names_nothing_local(tmp_path / name, root)
    tuned = load_trained(tmp_path / "best.pth")
    assert dice_of(tuned, root / "data/A").mean() > 0.7
    assert tuned.reference.calibration not in (
        None,
        load_trained(root / "run/best.pth").reference.calibration,
    )
    assert (
        dfq_mm(
            "finetune", root / "run/best.pth", "--data-root", root / "dark", "--work-dir", tmp_path
        )
        == 2
    )


def test_weights_that_were_kept_have_not_learnt_from_the_new_cases(root, tmp_path, monkeypatch):
    monkeypatch.setattr("dfq_mm.inference.tuning.finetune._RATE", 1.0)
    site = write_site(tmp_path / "like", 4)
    tuned = finetune(root / "run/best.pth", site, tmp_path / "tuned", steps=2, folds=2)
    assert tuned.summary["kept_first_weights"]
    assert len(predict(tuned.checkpoint, site / "images", tmp_path / "out").audit) == 4


def test_a_predictor_loads_quietly_from_the_home_folder(root, monkeypatch, recwarn):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(root))
    assert Predictor.load("~/run").model.path == root / "run/best.pth"
    assert not [str(warning.message) for warning in recwarn if warning.category is UserWarning]


def test_corrected_predictions_go_straight_in(root, tmp_path):
    out, checkpoint = tmp_path / "masks", root / "run/best.pth"
    predict(checkpoint, root / "dark/images", out)
    command = ["finetune", checkpoint, "--data-root", out, "--max-iters", 1, "--work-dir", tmp_path]
    assert dfq_mm(*command) == 2
    shutil.copy(root / "dark/masks/patientdark0.png", out)
    corrected = np.array(Image.open(root / "dark/masks/patientdark1.png"))[None] // 255
    segmentation = sitk.GetImageFromArray(corrected)
    for key, value in dict(ID="Segment_1", Name="Segment_1", LabelValue="1", Layer="0").items():
        segmentation.SetMetaData(f"Segment0_{key}", value)
    sitk.WriteImage(segmentation, out / "patientdark1.seg.nrrd")
    assert dfq_mm(*command) == 0
    masks = [Path(row["mask"]).name for row in read_own_csv(tmp_path / "finetune_cases.csv")]
    assert masks == ["patientdark0.png", "patientdark1.seg.nrrd"]

    # A second round, after another batch went to the folder, scores only what is new.
    predict(checkpoint, root / "noisy/images", out)
    shutil.copy(root / "noisy/masks/patientnoisy0.png", out)
    again = finetune(tmp_path / "best.pth", out, tmp_path / "again", steps=1).summary
    assert (again["cases"], again["scored"]) == ([1, 2, 3], [3])
    assert read_own_csv(tmp_path / "again/finetune_cases.csv")[2]["case"] == "patientnoisy0"


def test_an_accepted_mask_is_trained_on_but_not_scored(root, tmp_path):
    predict(root / "run/best.pth", root / "noisy/images", out := tmp_path / "masks")
    accepted = [["accept", entry.prediction] for entry in Ledger(out).entries.values()][:2]
    write_csv(out / "decisions.csv", ["decision", "prediction"], accepted)
    options = dict(sources="none", steps=1)
    summary = finetune(root / "run/best.pth", out, tmp_path / "accepted", **options).summary
    assert (summary["cases"], summary["before"]) == ([1, 2], None)
    assert not summary["kept_first_weights"]
    Image.open(root / "noisy/masks/patientnoisy2.png").save(
        out / "patientnoisy2.png", compress_level=0
    )
    summary = finetune(root / "run/best.pth", out, tmp_path / "both", **options).summary
    assert (summary["cases"], summary["scored"]) == ([1, 2, 3], [3])


def test_the_slices_of_a_corrected_patient_are_held_out_together(root, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    names = [f"Case{number // 2}_slice{number % 2}.png" for number in range(4)]
    for number, name in enumerate(names):
        shutil.copy(root / f"dark/images/patientdark{number}.png", scans / name)
    predict(root / "run/best.pth", scans, tmp_path / "masks")
    for number, name in enumerate(names):
        shutil.copy(root / f"dark/masks/patientdark{number}.png", tmp_path / "masks" / name)
    options = dict(sources="none", steps=1)
    summary = finetune(
        root / "run/best.pth", tmp_path / "masks", tmp_path / "tuned", **options
    ).summary
    assert sorted(summary["folds"]) == [[1, 2], [3, 4]]


def test_a_checkpoint_holds_no_path_and_finds_its_sources_from_anywhere(
    root, tmp_path, monkeypatch
):
    shutil.copytree(root / "data", tmp_path / "project/data")
    monkeypatch.chdir(tmp_path / "project")
    train(load_config(root / "run/config.py", RunOptions("data", max_iters=1, work_dir="run")))
    shutil.copy("run/best.pth", tmp_path / "copy.pth")
    monkeypatch.chdir(tmp_path)

    def mixes_in_sources(checkpoint, work_dir):
        return finetune(checkpoint, root / "dark", work_dir, steps=1, folds=0).summary[
            "mixed_with_sources"
        ]

    assert mixes_in_sources("copy.pth", "from_a_copy")
    assert_names_nothing_local(tmp_path / "copy.pth", root)
    # On another machine, with the run and its data.
    monkeypatch.setenv("DFQ_MM_CACHE", str(tmp_path / "cache"))
    shutil.move("project", "moved")
    assert mixes_in_sources("moved/run/best.pth", "tuned")
    assert load_trained("tuned/best.pth").data["data_root"] == str(tmp_path / "moved/data")
    assert "data_root" not in load_trained("copy.pth").data


def test_onnx_runtime_gives_the_predictors_probabilities(root, tmp_path):
    (tmp_path / "model.onnx").write_text("another model")
    assert dfq_mm("export", root / "run/best.pth", "--out", tmp_path / "model.onnx") == 0
    about = json.loads((tmp_path / "model.onnx.json").read_text())
    assert about["input"]["shape"] == ["N", 3, SIDE, SIDE]
    picture = np.array(Image.open(root / "noisy/images/patientnoisy0.png"))
    images = np.broadcast_to(picture / np.float32(255), (1, 3, SIDE, SIDE))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (found,) = session.run(["probabilities"], {"images": images})[0]
    expected = Predictor.load(root / "run/best.pth")(picture).probabilities
    np.testing.assert_allclose(found, expected, atol=1e-4)

    models = root / "run/best.pth", tmp_path / "model.onnx"
    scans = [*(root / "noisy/images").iterdir(), root / "data/A/images/patientA0.png"]
    assert any("features" in flag for flag in assert_same_results(*models, scans))
    assert_same_review_without_torch(*models, root / "noisy/images", tmp_path)
    # An audit of the file leaves out what it was trained on, under any name.
    learnt = shutil.copy(scans[-1], tmp_path / "renamed.png")
    assert predict(models[1], [learnt, scans[0]], tmp_path / "audited").audit == (scans[0],)

    card = (tmp_path / "model.onnx.md").read_text()
    dice = json.loads((root / "run/summary.json").read_text())["source"]["mean"]["dice"]
    assert all(words in card for words in (f"{100 * dice:.2f}", ": 40.", "No score at an unseen"))
    for name in ("model.onnx", "model.onnx.json", "model.onnx.md"):
        assert_names_nothing_local(tmp_path / name, root)
    (shelf,) = (tmp_path / "previous").iterdir()
    assert (shelf / "model.onnx").read_text() == "another model"


def test_the_card_takes_no_scores_of_other_weights(root, tmp_path):
    tuned = finetune(root / "run/best.pth", root / "dark", tmp_path, steps=1, folds=0)
    assert load_trained(tuned.checkpoint).provenance().summary["before"] == tuned.summary["before"]
    shutil.copy(root / "run/summary.json", tmp_path)
    shutil.copy(root / "run/best.pth", tmp_path / "another.pth")
    for name in ("best.pth", "another.pth"):
        assert not load_trained(tmp_path / name).provenance().summary


@pytest.fixture(scope="module")
def classifier(tiny_sites, tmp_path_factory):
    run = tmp_path_factory.mktemp("classifier")
    options = RunOptions(tiny_sites("histology"), "Site4", "none", 1, 0, run, cfg_options=QUIET)
    return train(load_config("auto", options)).checkpoint


def test_a_classifier_is_tuned_on_one_sites_class_folders_in_any_spelling(
    classifier, tiny_sites, tmp_path
):
    cases = [case for case in load_cases(tiny_sites("histology")).cases if case.site == "Site4"]
    for case in cases:
        (folder := tmp_path / "sorted" / case.label.upper()).mkdir(parents=True, exist_ok=True)
        shutil.copy(case.image, folder)
    options = dict(sources="none", steps=1, folds=0)
    summary = finetune(classifier, tmp_path / "sorted", tmp_path / "tuned", **options).summary
    scored = json.loads((classifier.parent / "summary.json").read_text())
    assert len(summary["scored"]) == len(cases)
    assert summary["before"]["accuracy"] == pytest.approx(scored["mean"]["accuracy"])


def test_an_overconfident_classifier_is_calibrated(classifier, tmp_path):
    model = replace(load_trained(classifier), reference=Reference())
    with torch.no_grad():
        # Sure of one class, which is right for half the cases.
        model.network.head.fc.weight.zero_()
        model.network.head.fc.bias.copy_(torch.tensor([5.0, 0.0]))
    split = model.split()
    cooled = replace(model, reference=describe_sources(model, split.train[:4], split.train))
    hot, cool = (
        predict(own, split.test[0].image, tmp_path / "out").done[0] for own in (model, cooled)
    )
    assert max(cool.confidence, *cool.probabilities.values()) < 0.65 < 0.99 < hot.confidence
    assert read_own_csv(tmp_path / "out/review.csv")[0]["class"] == cool.label

    assert cooled.reference.temperature > 2
    exported = export(cooled, tmp_path / "model.onnx", flips=False).model
    assert_same_results(cooled, exported, [case.image for case in split.test[:3]], flips=False)
    assert_same_review_without_torch(cooled, exported, split.test[0].image, tmp_path)
