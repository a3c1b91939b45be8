"""``dfq-mm plan`` and ``train auto``, from a folder to predictions."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import save_file

from dfq_mm.data.layouts import load_cases
from dfq_mm.data.scans import read_case, read_mask, scan_from_array, write_mask, write_volume
from dfq_mm.engine.backbones import sources
from dfq_mm.engine.run.configs import RunOptions, load_config, planned
from dfq_mm.engine.run.training import train
from dfq_mm.inference.predictor import Predictor
from dfq_mm.metrics.results import read_results
from tests.processes import dfq_mm
from tests.runs import QUIET, assert_same_weights, weights

SCRATCH = ["--pretrained", "none"]
QUICKLY = ["--cfg-options", *QUIET, "train_dataloader.batch_size=4"]


@pytest.fixture(scope="module")
def two_channels(tmp_path_factory):
    """Only the second channel shows the lesion. Each site has its own spacing and field of view."""
    root, rng = tmp_path_factory.mktemp("channels"), np.random.default_rng(0)
    for site, (step, shape) in dict(A=(1, (40, 56)), B=(0.8, (60, 60)), C=(1.5, (20, 50))).items():
        for case in range(3):
            places = (np.indices(shape) + 0.5) * step
            centre = rng.uniform(8, np.multiply(shape, step) - 8)[:, None, None]
            mask = np.stack([np.linalg.norm(places - centre, axis=0) < 6] * 3)
            like, folder = scan_from_array(mask * 1, (4, step, step)), root / site / f"case{case}"
            folder.mkdir(parents=True)
            for name, signal in (("t2", 0), ("adc", 5 * mask)):
                image = rng.normal(10, 1, mask.shape) + signal
                write_volume(folder / f"{name}.nii.gz", image.astype(np.float32), like)
            write_mask(folder / "label.nii.gz", mask * 1, like)
    return root


@pytest.fixture(scope="module")
def run(two_channels, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    where = ["--data-root", two_channels, "--target-site", "C", "--work-dir", folder]
    assert dfq_mm("train", "auto", *where, "--max-iters", 60, *SCRATCH, *QUICKLY) == 0
    return folder


def test_it_learns_and_predict_gives_the_scored_masks(run, two_channels, tmp_path):
    scored = {row.case: row.scores["dice"] for row in read_results(run).rows}
    assert np.mean(list(scored.values())) > 0.8
    assert dfq_mm("predict", run / "best.pth", two_channels / "C", "--out", tmp_path) == 0
    for case in load_cases(two_channels).of_site("C"):
        scan = read_case(case)
        found, truth = read_mask(tmp_path / f"{case.name}.nii.gz", scan), read_mask(case.mask, scan)
        dice = 2 * (found * truth).sum() / (found.sum() + truth.sum())
        assert dice == pytest.approx(scored[case.name], abs=0.005)


def test_the_cleaning_that_validation_chose_stays_with_the_checkpoint(run):
    chosen = read_results(run).summary["remove_strays"]
    assert list(Predictor.load(run / "best.pth").cleaned) == chosen
    assert dfq_mm("test", run / "config.py", run / "best.pth") == 0
    again = read_results(run / "test_C_strict").summary
    assert (again["remove_strays"], again["mean"]) == (
        chosen,
        read_results(run).summary["mean"],
    )


def test_a_scan_without_its_second_channel_is_refused_by_name(run, two_channels, tmp_path, capsys):
    shutil.copy(two_channels / "C/case0/t2.nii.gz", tmp_path / "alone.nii.gz")
    assert dfq_mm("predict", run / "best.pth", tmp_path / "alone.nii.gz", "--out", tmp_path / "out")
    assert "takes 2 images a case" in "".join(capsys.readouterr())


def test_nothing_of_the_target_site_reaches_the_plan(tiny_sites, tmp_path):
    data = shutil.copytree(tiny_sites("ct"), tmp_path / "data")

    def text(target):
        return planned(RunOptions(data, target, pretrained="none")).text

    before = text("Site4")
    assert before.partition("labels=")[2] != text("Site1").partition("labels=")[2]
    for path in data.glob("Site4/*/*"):
        path.write_text("no scan")
    assert text("Site4") == before


def test_the_planned_config_trains_as_auto_does_with_either_feed(tiny_sites, tmp_path, capsys):
    data, config = tiny_sites("ct"), tmp_path / "planned.py"
    assert dfq_mm("plan", data, "--target-site", "Site4", "--out", config, *SCRATCH) == 0
    assert "should take about" in capsys.readouterr().out
    assert "# Intensities: CT" in config.read_text()
    short = ["--max-iters", 2, *QUICKLY, "data.preprocessing.size=32"]
    auto = ["auto", "--data-root", data, "--target-site", "Site4", *SCRATCH]
    assert dfq_mm("train", *auto, "--work-dir", tmp_path / "auto", *short) == 0
    loader = [*short, "train_cfg.fast.cache=False"]
    assert dfq_mm("train", config, "--work-dir", tmp_path / "own", *loader) == 0
    assert_same_weights(*(weights(tmp_path / name / "best.pth") for name in ("auto", "own")), 1e-2)
    first = [
        json.loads((tmp_path / name / "losses.jsonl").read_text().splitlines()[0])["loss"]
        for name in ("auto", "own")
    ]
    assert first[0] == pytest.approx(first[1], rel=1e-4)
    config.write_text("# Edited.")
    assert dfq_mm("plan", data, "--out", config, *SCRATCH) == 2
    assert config.read_text() == "# Edited."


@pytest.mark.parametrize("option", ["data.preprocessing.size=64", "data.val_fracton=0.2"])
def test_plan_refuses_an_option_that_it_would_drop(tiny_sites, tmp_path, capsys, option):
    out = ["--out", tmp_path / "planned.py"]
    assert dfq_mm("plan", tiny_sites("ct"), *out, *SCRATCH, "--cfg-options", option) == 2
    assert option in capsys.readouterr().err


def test_one_finding_is_planned_and_a_site_of_test_cases_is_named(tiny_sites, tmp_path, capsys):
    rows = [
        f"{c.site},{c.image},{int(c.label == 'stroma')},1,{'test' * (c.site == 'Site4')}"
        for c in load_cases(tiny_sites("histology")).cases
    ]
    (tmp_path / "cases.csv").write_text("\n".join(["site,image,Mass,Effusion,split", *rows]))
    options = RunOptions(tmp_path, pretrained="none", cfg_options=["data.labels.classes=[Mass]"])
    labels = load_config("auto", options).data.labels
    assert (list(labels["classes"]), labels["multi_label"]) == (["Mass"], True)
    printed = capsys.readouterr().out
    assert "give --target-site Site4" in printed
    assert "after the plan" not in printed


@pytest.mark.parametrize(("part", "target", "sites"), [("", "none", 4), ("Site2", None, 1)])
def test_every_site_or_a_single_one_trains_with_no_unseen_score(
    tiny_sites, tmp_path, capsys, part, target, sites
):
    options = RunOptions(
        tiny_sites("ct") / part, target, "none", 1, work_dir=tmp_path, cfg_options=QUIET
    )
    summary = train(load_config("auto", options)).summary
    assert "no unseen score exists" in capsys.readouterr().out
    assert (len(summary["source_sites"]), summary["sites"]) == (sites, {})


def test_missing_weights_get_a_line_and_odd_names_stay_text(
    tiny_sites, tmp_path, monkeypatch, capsys
):
    odd = "a\"'{{$HOME:x}}\n#"
    data = shutil.copytree(tiny_sites("histology"), tmp_path / "data")
    for folder in data.glob("*/stroma"):
        folder.rename(folder.with_name(odd))
    (data / "Site1").rename(data / odd)

    def offline(*_, **__):
        raise LocalEntryNotFoundError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    cfg = load_config("auto", RunOptions(data))
    assert "the hub cannot be reached (no route)" in capsys.readouterr().out
    assert cfg.model.backbone.pretrained is False
    assert cfg.data.labels.classes == list(load_cases(data).class_names)


def test_a_pretrained_stem_is_adapted_to_the_channels(run, two_channels, tmp_path):
    source = timm.create_model("resnet18").state_dict()
    torch.save(source, tmp_path / "weights.pth")
    options = (*QUIET, "optim_wrapper.optimizer.lr=0", "train_dataloader.batch_size=2")
    given = RunOptions(two_channels, None, tmp_path / "weights.pth", 1, None, tmp_path / "run")
    finished = train(load_config("auto", RunOptions(**{**vars(given), "cfg_options": options})))
    stem = weights(finished.checkpoint)["backbone.encoder.model.conv1.weight"]
    assert stem.shape[1] == 6
    torch.testing.assert_close(stem.sum(1), source["conv1.weight"].sum(1))


@pytest.mark.parametrize("cause", ["no route. Try later", "it is damaged"])
def test_a_cached_resnet_stands_in_for_dinov2(cause, tiny_sites, tmp_path, monkeypatch, capsys):
    save_file({"weight": torch.zeros(9)}, whole := tmp_path / "model.safetensors")
    (cut := tmp_path / "cut.safetensors").write_bytes(whole.read_bytes()[:-1])

    def cache(repository, *_, **__):
        if "resnet18" not in repository and "route" in cause:
            raise LocalEntryNotFoundError(cause)
        return whole if "resnet18" in repository else cut

    monkeypatch.setattr(sources, "read_weights", lambda _: pytest.fail("it read the tensors"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", cache)
    backbone = load_config("auto", RunOptions(tiny_sites("ct"))).model.backbone
    assert (backbone.model_name, backbone.pretrained) == ("resnet18.a1_in1k", True)
    printed = capsys.readouterr().out
    assert f"({cause}" in printed
    assert "so the run takes resnet18.a1_in1k" in printed
