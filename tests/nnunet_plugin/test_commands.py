"""nnU-Net's real commands, on the CPU. Each process costs seconds, so each test tells a story."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch

from dfq_mm.data.layouts import load_cases
from dfq_mm.data.scans import read_scan
from dfq_mm.data.storage.tables import read_own_csv
from dfq_mm.data.synthetic import make_sites
from dfq_mm.metrics.results import read_results
from dfq_mm.study.report.collect import collect_runs
from dfq_mm.study.report.probes import Probe
from nnunet_plugin.install import DISCOVERY_FOLDER
from nnunet_plugin.runs import run
from tests.processes import dfq_mm, nnunet_command, nnunet_here

TRAINER = "nnUNetTrainerETTA_RDWT"
# Importing the plugin fails in this process, as it would where the plugin is not installed.
WITHOUT_PLUGIN = (
    "import sys; sys.modules['nnunet_plugin'] = sys.modules['dfq_mm'] = None;"
    "from nnunetv2.inference.predict_from_raw_data import predict_entry_point as main; main()"
)


def call(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def nnunet(name, *arguments):
    return call(shutil.which(f"nnUNetv2_{name}", path=Path(sys.executable).parent), *arguments)


def read(path):
    return json.loads(path.read_text())


def test_prepare_plan_train_predict_score_and_export(folders, tmp_path, monkeypatch, capsys):
    data = make_sites("ct", tmp_path / "ct", cases_per_site=2, size=16)
    monkeypatch.setenv("nnUNet_extTrainer", str(DISCOVERY_FOLDER))
    settings = ("--set", "num_epochs=1", "iterations_per_epoch=12", "seed=0", "--folds", 1)
    assert (
        dfq_mm("nnunet", "prepare", data, "--dataset-id", 3, "--target-site", "Site4", *settings)
        == 0
    )
    with monkeypatch.context() as patch:
        patch.setenv("nnUNet_n_proc_DA", "1")
        nnunet_here(
            "nnUNetv2_plan_and_preprocess", "-d", 3, "-c", "3d_fullres", "-npfp", 1, "-np", 1
        )
    fingerprint = read(folders.preprocessed / "Dataset003_ct/dataset_fingerprint.json")
    assert len(fingerprint["spacings"]) == 6

    log = nnunet("train", 3, "3d_fullres", 0, "-tr", TRAINER, "-device", "cpu")
    assert all(
        f"loss_{term}" in log for term in ("rdwt", "sample_alignment", "prototype_alignment")
    )
    model = folders.results / f"Dataset003_ct/{TRAINER}__nnUNetPlans__3d_fullres"
    assert (model / "fold_0/progress.png").is_file()
    assert read(model / "dataset.json")["dfq_mm"]["target_site"] == "Site4"

    ours, stock = tmp_path / "ours", tmp_path / "stock"
    predict = [
        *("-i", folders.raw / "Dataset003_ct/imagesTs", "-d", 3, "-c", "3d_fullres", "-f", 0),
        *("-device", "cpu", "-npp", 0, "-nps", 0, "--save_probabilities"),
    ]
    nnunet_here("nnUNetv2_predict", *predict, "-tr", TRAINER, "-o", ours)
    capsys.readouterr()
    assert dfq_mm("score", ours, data, "--json") == 0
    scored = json.loads(capsys.readouterr().out)

    reviewed = tmp_path / "reviewed"
    assert (
        dfq_mm("predict", model, data / "Site4/images", "--out", reviewed, "--probabilities") == 0
    )
    assert "does not record enough" not in capsys.readouterr().out
    for row in read_own_csv(reviewed / "review.csv"):
        name = row["mask"].removesuffix(".nii.gz")
        masks = (
            sitk.ReadImage(path) for path in (reviewed / row["mask"], *ours.glob(f"*{name}.nii.gz"))
        )
        np.testing.assert_array_equal(*map(sitk.GetArrayFromImage, masks))
        # nnU-Net's own maps lie as its reader turned them, which is to the right and the front.
        maps = nibabel.as_closest_canonical(nibabel.load(reviewed / "probabilities" / row["mask"]))
        stock_maps = np.load(*ours.glob(f"*{name}.npz"))["probabilities"]
        np.testing.assert_allclose(maps.get_fdata().T, stock_maps, atol=1e-3)

    exported = model.with_name("nnUNetTrainer__nnUNetPlans__3d_fullres")
    assert dfq_mm("nnunet", "export", model, "--out", exported) == 0
    assert dfq_mm("nnunet", "export", model, "--out", exported) == 2
    assert (exported / "fold_0/dfq_mm_reference.json").is_file()
    assert torch.load(exported / "fold_0/checkpoint_final.pth")["trainer_name"] == "nnUNetTrainer"
    monkeypatch.delenv("nnUNet_extTrainer")
    call(sys.executable, "-c", WITHOUT_PLUGIN, *predict, "-o", stock)

    dice = []
    for truth in (folders.raw / "Dataset003_ct/labelsTs").iterdir():
        paths = (truth, ours / truth.name, stock / truth.name)
        wanted, first, second = (sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in paths)
        np.testing.assert_array_equal(first, second)
        # Two blank masks would be equal too.
        name = truth.name.replace(".nii.gz", ".npz")
        first_maps, second_maps = (np.load(out / name)["probabilities"] for out in (ours, stock))
        assert np.ptp(first_maps[1]) > 0.05
        np.testing.assert_allclose(first_maps, second_maps, atol=1e-3)
        dice.append(2 * (first & wanted).sum() / (first.sum() + wanted.sum()))
    assert list(scored["sites"]) == ["Site4"]
    assert scored["mean"]["dice"] == pytest.approx(np.mean(dice))


@pytest.mark.parametrize(
    ("cores", "stated", "workers"), [(4, "", "3"), (64, "", "12"), (4, "0", "0")]
)
def test_training_starts_workers_for_the_jobs_own_cores(
    tiny_sites, tmp_path, monkeypatch, cores, stated, workers
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setenv("nnUNet_n_proc_DA", stated)
    started = {}
    monkeypatch.setattr(run, "run_command", lambda _, variables, *__: started.update(variables))
    monkeypatch.setattr(run, "load_checkpoint", lambda _: {"optimizer_state": {}})
    options = run.NnUNetRunOptions(TRAINER, "2d", "Domain2", tmp_path, device="cpu")
    run._Job(tiny_sites("fundus"), options, print)._train()
    assert started["nnUNet_n_proc_DA"] == workers


def test_a_killed_run_continues_in_2d_and_is_scored(folders, tmp_path, capsys):
    data = make_sites("fundus", tmp_path / "eyes", cases_per_site=3, size=16)
    work = tmp_path / "work"
    command = [
        *("nnunet", "run", data, "--trainer", "nnUNetTrainerDG", "--configuration", "2d"),
        *("--set", 'methods=[dict(type="MixStyle"), dict(type="ETTA")]'),
        *("--target-site", "Domain2", "--work-dir", work, "--device", "cpu", "--regions"),
        *("--set", "iterations_per_epoch=10", "--max-iters", 25),
    ]
    # Planning in this process spares three new ones.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "run_command", nnunet_command)
        patch.setattr(run._Job, "_train", lambda job: sys.exit("planned"))
        with pytest.raises(SystemExit, match="planned"):
            dfq_mm(*command)
    capsys.readouterr()
    killed = subprocess.Popen([sys.executable, "-m", "dfq_mm", *map(str, command)])
    try:
        while not list(work.glob("nnUNet_results/*/*/*/checkpoint_latest.pth")):
            assert killed.poll() is None
            time.sleep(0.05)
    finally:
        killed.kill()
        killed.wait()
    assert not (work / "summary.json").exists()

    assert dfq_mm(*command) == 0
    assert "plan..." not in capsys.readouterr().out
    log = (work / "nnunet.log").read_text()
    assert log.count("Epoch 0") == log.count("Training done") == 1
    lines = [json.loads(line) for line in (work / "losses.jsonl").read_text().splitlines()]
    assert [line["iteration"] for line in lines] == [10, 20, 25]
    assert read(work / "progress.json")["iteration"] == 25
    results = read_results(work)
    assert [(row.site, row.structure) for row in results.rows] == [
        ("Domain2", "disc"),
        ("Domain2", "cup"),
    ]
    assert {row.site for row in results.source_rows} == {"Domain1", "Domain3", "Domain4"}
    assert results.summary["synthetic"]
    assert results.rows[0].scores["dice"] > 0.5

    assert dfq_mm(*command) == 0
    assert dfq_mm(*command, "--seed", 1) == 2
    assert "choose another --work-dir" in capsys.readouterr().err
    assert (work / "nnunet.log").read_text() == log

    (work / "predictions").rename(work / "moved")
    assert dfq_mm(*command, "--protocol", "paper") == 2
    assert not (work / "summary.json").exists()
    (work / "moved").rename(work / "predictions")
    assert dfq_mm(*command, "--absent", "perfect") == 0
    assert read_results(work).absent == "perfect"
    assert [read(work / "summary.json")[key] for key in ("device", "precision")] == ["cpu", "fp32"]

    changed = shutil.copytree(data, tmp_path / "changed")
    shutil.copy(*sorted(changed.glob("Domain1/train/*/mask/*.png"))[:2])
    assert dfq_mm(*[changed if word == data else word for word in command]) == 2
    assert "have changed since the run" in capsys.readouterr().err

    table = load_cases(data)
    inspected = Probe(*collect_runs(work).runs, table)
    case = next(case for case in table.of_site("Domain2") if case.split == "test")
    stages, embedding, truth = inspected.features(case)
    prediction = inspected.predict(case, read_scan(case.image)) > 0
    assert stages[0].shape == embedding.shape == (32, *truth.shape)
    overlap = 2 * (prediction & (truth > 0)).sum() / (prediction.sum() + (truth > 0).sum())
    assert overlap == pytest.approx(results.rows[0].scores["dice"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "epochs=1"], "unknown key epochs"),
        (["--max-iters", "0"], "max_iters is 0"),
        (["--set", "methods=DSU"], "Use --trainer nnUNetTrainerDG"),
        (["--trainer", "nnUNetTrainerDG", "--set", "methods=ETTA,MLDG"], "cannot be combined"),
        (["--configuration", "3d_cascade_fullres"], "nnU-Net's own commands"),
        ([], "cases.csv is not from this run"),
    ],
)
def test_run_refuses_before_it_writes(tmp_path, capsys, arguments, message):
    data = make_sites("fundus", tmp_path / "eyes", cases_per_site=2, size=16)
    (tmp_path / "cases.csv").write_text("theirs")
    usual = ("--trainer", "nnUNetTrainer", "--configuration", "2d", "--target-site", "Domain1")
    assert dfq_mm("nnunet", "run", data, *usual, "--work-dir", tmp_path, *arguments) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "cases.csv").read_text() == "theirs"
    assert not (tmp_path / "nnUNet_raw").exists()


class _Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("problem", ["runs code", "truncated", "another trainer", "no model"])
def test_export_refuses_what_it_cannot_vouch_for(tmp_path, capsys, problem):
    checkpoint = tmp_path / "model/fold_0/checkpoint_final.pth"
    checkpoint.parent.mkdir(parents=True)
    for name in ("dataset.json", "plans.json")[: 1 if problem == "no model" else 2]:
        (tmp_path / "model" / name).write_text("{}")
    extra = _Touches(tmp_path / "touched") if problem == "runs code" else None
    torch.save({"trainer_name": "nnUNetTrainerBN", "logging": extra}, checkpoint)
    if problem == "truncated":
        checkpoint.write_bytes(checkpoint.read_bytes()[:200])
    assert dfq_mm("nnunet", "export", tmp_path / "model", "--out", tmp_path / "out") == 2
    expected = {"another trainer": "nnUNetTrainerBN", "no model": "not a trained model"}
    expected |= {"runs code": "could run code", "truncated": "is damaged"}
    assert expected[problem] in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
