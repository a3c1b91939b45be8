"""Every shell command of the manual runs, page by page and in order, on small synthetic sites."""

import re
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from dfq_mm.data.synthetic import make_sites
from nnunet_plugin import install
from tests.manual import short_form
from tests.manual.pages import PAGES, commands, page_name
from tests.processes import jobs_here, nnunet_command, stand_in_programs
from tests.runs import ROOT

# These set up or start the tests themselves, or have their short form in test_demo_and_benchmark.
RUN_ELSEWHERE = (
    *("make test", "make check", "make docs", "make gpu-check"),
    *("python3 -m venv", "source .venv/bin/activate", "pip install"),
    *("make demo", "python tools/benchmark.py"),
)
OWN_SITES = ("Leeds", "Lyon", "Oslo", "Porto")
PROSTATE_SITES = ("BIDMC", "HK", "RUNMC", "UCL")
CLUSTER = {
    "sbatch": "touch bin/submitted; echo Submitted batch job 7",
    "squeue": "true",
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
}


def sites(kind, folder, names=(), cases=3):
    root = make_sites(kind, folder, cases_per_site=cases, size=16)
    for number, name in enumerate(names, start=1):
        (root / f"Site{number}").rename(root / name)
    return root


@pytest.fixture(scope="module")
def benchmark_data(tmp_path_factory):
    """Made once, so that all pages also share what is checked and prepared from it."""
    root = tmp_path_factory.mktemp("benchmarks")
    sites("fundus", root / "fundus")
    sites("ct", root / "prostate", PROSTATE_SITES)
    sites("ct", root / "liver", ("BTCV", "CHAOS", "IRCAD", "LiTS"))
    sites("fundus", root / "vessels")
    sites("histology", root / "histology", cases=8)
    return root


def benchmarks():
    Path(".benchmarks").rename("data")


def for_readme():
    benchmarks()
    shutil.copytree(sites("ct", "my_data", OWN_SITES) / "Porto/images", "new_scans")


def for_scoring():
    shutil.copytree(sites("ct", "data", OWN_SITES) / "Porto/masks", "predictions")


def for_a_new_hospital():
    data = sites("ct", "data")
    shutil.copytree(data / "Site4/images", "new_scans")
    short_form.run("dfq-mm train auto --data-root data --target-site Site4 --work-dir run", None)


def correct_masks():
    for truth in Path().glob("data/Site4/masks/*"):
        shutil.copy(truth, "masks")


def for_own_method():
    benchmarks()
    page = (ROOT / "docs" / "own-method.md").read_text(encoding="utf-8")
    Path("my_methods").mkdir()
    Path("my_methods/steady.py").write_text(re.findall(r"```python\n(.*?)```", page, re.S)[0])


# What each page takes its reader to have already.
GIVEN = {
    "README.md": for_readme,
    "docs/auto.md": lambda: sites("ct", "my_data", OWN_SITES),
    "docs/data.md": lambda: sites("ct", "data", OWN_SITES),
    "docs/scoring.md": for_scoring,
    "docs/tutorial.md": lambda: None,
    "docs/predict.md": for_a_new_hospital,
    "docs/nnunet.md": lambda: sites("ct", "my_data", OWN_SITES, cases=2),
    "docs/own-method.md": for_own_method,
}
# And the commands that it takes its reader to have run.
RUN_BEFORE = {
    "README.md": [
        "export nnUNet_raw=raw nnUNet_preprocessed=preprocessed nnUNet_results=results",
        "dfq-mm nnunet prepare my_data --dataset-id 1 --target-site Porto",
        "nnUNetv2_plan_and_preprocess -d 1",
    ]
}


def _leave_empty_file(figure, target, **options):
    if isinstance(target, str | Path):
        Path(target).touch()


@pytest.fixture
def checkout(tmp_path, monkeypatch, benchmark_data):
    """A working folder with the repository's scripts and configs, and a cluster's programs."""
    monkeypatch.chdir(tmp_path)
    for name in ("configs", "tools"):
        Path(name).symlink_to(ROOT / name)
    Path(".benchmarks").symlink_to(benchmark_data)
    stand_in_programs(tmp_path / "bin", monkeypatch, **CLUSTER)
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    monkeypatch.setenv("nnUNet_def_n_proc", "1")
    # The environment's own nnU-Net stays as it is.
    monkeypatch.setattr(install, "nnunet_folder", lambda: tmp_path / "nnunetv2")
    monkeypatch.setenv("nnUNet_extTrainer", str(install.DISCOVERY_FOLDER))
    monkeypatch.setattr("nnunet_plugin.runs.run.run_command", nnunet_command)
    monkeypatch.setattr("dfq_mm.inference.tuning.adaptation.STEPS", 1)
    jobs_here(monkeypatch)
    # Rendering is half the time of a study here. The report's and the check's own tests do it.
    monkeypatch.setattr(Figure, "savefig", _leave_empty_file)


def to_run(page):
    return [line for line in commands(page) if not line.startswith(RUN_ELSEWHERE)]


@pytest.mark.parametrize("page", list(filter(to_run, PAGES)), ids=page_name)
def test_the_commands_run(page, checkout, monkeypatch):
    GIVEN.get(page_name(page), benchmarks)()
    lines = RUN_BEFORE.get(page_name(page), []) + to_run(page)
    for line in lines:
        if line.startswith(("dfq-mm audit", "dfq-mm finetune")):
            correct_masks()
        short_form.run(line, monkeypatch)
    assert Path("bin/submitted").exists() == any("--executor slurm" in line for line in lines)
    if page.name == "tutorial.md":
        assert Path("masks/review.html").is_file()
    if page.name == "own-method.md":
        logs = [log for log in Path().rglob("losses.jsonl") if "loss_steady" in log.read_text()]
        assert {log.parts[0] for log in logs} == {"steady_run", "steady_study", "steady_nnunet"}


@pytest.mark.parametrize(
    "line",
    [
        "dfq-mm check nowhere",
        "python tools/train.py configs/dfq/no_such_config.py",
        "some-other-program --help",
    ],
)
def test_a_wrong_command_would_be_noticed(line, checkout, monkeypatch):
    with pytest.raises(AssertionError, match=line):
        short_form.run(line, monkeypatch)
