"""Tiny runs on synthetic sites, as a release left them. Run in that release's checkout (cdb9550),
this writes fixtures.tar.xz:

PYTHONPATH=. python /path/to/tests/released/fixtures.py

``half/NAME`` is a run that was stopped half-way, and ``expected/NAME`` holds the weights and losses
that the same command reached unbroken. ``finished`` has whole runs and a study.
"""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

ARCHIVE = Path(__file__).resolve().with_name("fixtures.tar.xz")
# Runs record their absolute paths, so they are made where the path says nothing of the machine.
WORKSHOP = Path("/tmp/dfq-mm-release")

SHORT = [
    "log_level=ERROR",
    "visualizer.vis_backends=None",
    "data.preprocessing.size=32",
    "train_dataloader.batch_size=6",
    "train_cfg.max_iters=4",
    "train_cfg.val_interval=2",
    "default_hooks.checkpoint.interval=2",
    "default_hooks.logger.interval=1",
    # With its usual epsilon, Adam turns the rounding error of a zero gradient into a full step.
    "optim_wrapper.optimizer.eps=1e-2",
    "optim_wrapper.optimizer.lr=1e-2",
]
MIT = [
    "model.backbone.embed_dims=4",
    "model.backbone.num_heads=[1,1,1,1]",
    "model.backbone.num_layers=[1,1,1,1]",
    "model.backbone.sr_ratios=[2,2,1,1]",
    "model.backbone.mlp_ratio=1",
    "model.decode_head.in_channels=[4,4,4,4]",
    "model.decode_head.channels=8",
]
SMALL_RESNET = [
    "model.backbone.model_name=test_resnet",
    "model.backbone.channels=(4,4,4,4)",
    "model.backbone.stem_width=4",
    "model.head.in_channels=4",
]
_FUNDUS = ["--data-root=fundus", "--target-site=Domain4"]
_CT = ["--data-root=ct", "--target-site=Site4"]

#: The config and the data of each half-finished run.
RUNS = {
    "deepall": ("deepall_mit-b0_fundus-128", _FUNDUS),
    "dfq": ("dfq_mit-b0_fundus-128", _FUNDUS),
    "etta-fundus": ("etta_mit-b0_fundus-128", _FUNDUS),
    "etta-prostate": ("etta_mit-b0_prostate-128", _CT),
    "rdwt-hook": ("rdwt_hook.py", _FUNDUS),
}
STUDY = [
    *("study", "deepall_mit-b0_fundus-128", "etta_mit-b0_fundus-128", "--data-root=fundus"),
    *("--out=finished/study", "--target-sites=Domain4", "--seeds=0", "--pretrained=none"),
    *("--no-model-figures", "--cfg-options", *SHORT, *MIT),
]
CHECKPOINTS = {
    "segmentation": "finished/segmentation.pth",
    "classification": "finished/classification.pth",
}
NNUNET_FOLD = "nnUNet_results/Dataset001_Run/nnUNetTrainerETTA_RDWT__nnUNetPlans__2d/fold_0"


def train_command(name, work_dir):
    config, data = RUNS[name]
    where = [*data, f"--work-dir={work_dir}", "--pretrained=none"]
    return ["train", config, *where, "--cfg-options", *SHORT, *MIT]


def nnunet_command(work_dir, data=("fundus", "--target-site=Domain4")):
    return [
        *("nnunet", "run", *data, "--trainer=nnUNetTrainerETTA_RDWT", "--configuration=2d"),
        *(f"--work-dir={work_dir}", "--device=cpu", "--max-iters=4"),
        *("--set", "iterations_per_epoch=2", "batch_size=6"),
    ]


def nnunet_environment(work_dir):
    folders = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")
    paths = {name: str(Path(work_dir, name).resolve()) for name in folders}
    return {**paths, "nnUNet_n_proc_DA": "0", "nnUNet_def_n_proc": "1"}


def nnunet_trainer(work_dir):
    """The trainer as ``nnUNetv2_train --c`` sets it up, given ``nnunet_environment``."""
    from nnunetv2.run.run_training import maybe_load_checkpoint

    from nnunet_plugin.trainers import nnUNetTrainerETTA_RDWT

    folder = Path(work_dir, "nnUNet_preprocessed", "Dataset001_Run")
    plans = {**json.loads((folder / "nnUNetPlans.json").read_text()), "continue_training": True}
    description = json.loads((folder / "dataset.json").read_text())
    trainer = nnUNetTrainerETTA_RDWT(plans, "2d", 0, description, torch.device("cpu"))
    trainer.logger.plot_progress_png = lambda folder: None  # seconds for each epoch
    maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
    return trainer


def weights_in(checkpoint):
    content = torch.load(checkpoint, "cpu", weights_only=False)
    weights = content.get("state_dict") or content["network_weights"]
    return {name: tensor.numpy() for name, tensor in weights.items()}


def unpack(folder, path=ARCHIVE):
    with tarfile.open(path) as archive:
        archive.extractall(folder, filter="data")
    return folder


def run_command(command, status=0):
    from dfq_mm.cli.main import main

    assert main(command) == status, command


def expect(name, checkpoint):
    folder = Path("expected", name)
    folder.mkdir(parents=True)
    np.savez(folder / "weights.npz", **weights_in(checkpoint))
    shutil.copy(Path(checkpoint).with_name("losses.jsonl"), folder)


def _stopping(owner, method, when):
    """A context in which Ctrl-C comes at the first call of a method for which ``when`` holds."""
    original = getattr(owner, method)

    def interrupted(self, *arguments):
        if when(self):
            raise KeyboardInterrupt
        return original(self, *arguments)

    return mock.patch.object(owner, method, interrupted)


def write_runs(names, train_command):
    from dfq_mm.engine.configs import load_config
    from dfq_mm.engine.loops import SiteTrainLoop

    config = load_config("deepall_mit-b0_fundus-128")
    config.custom_hooks = [dict(type="RDWTLossHook")]
    config.dump("rdwt_hook.py")
    for name in names:
        run_command(train_command(name, f"scratch/{name}"))
        expect(name, f"scratch/{name}/iter_4.pth")
        with _stopping(SiteTrainLoop, "run_iter", lambda loop: loop.iter == 3):
            run_command(train_command(name, f"half/{name}"), 130)


def _write_predictions():
    from dfq_mm.engine.predict import predict

    where = ["--data-root=histology", "--target-site=Site4", "--work-dir=scratch/classification"]
    options = ["--pretrained=none", "--cfg-options", *SHORT, *SMALL_RESNET]
    run_command(["train", "etta_resnet18_histology", *where, *options])
    Path("finished").mkdir()
    shutil.copy("scratch/dfq/best.pth", CHECKPOINTS["segmentation"])
    shutil.copy("scratch/classification/best.pth", CHECKPOINTS["classification"])
    for task, images in (("segmentation", "fundus/Domain4/test"), ("classification", "histology")):
        inputs = sorted(Path(images).glob("**/synthetic_4_003.png"))[:1]
        predict(CHECKPOINTS[task], inputs, f"expected/{task}", probabilities=True)


def write_nnunet_runs(nnunet_command):
    from nnunet_plugin.runs.run import _Job

    stock_plan = _Job._plan

    def plan_narrowly(job):
        stock_plan(job)
        path = job.folder / "nnUNet_preprocessed/Dataset001_Run/nnUNetPlans.json"
        plans = json.loads(path.read_text())
        settings = plans["configurations"]["2d"]["architecture"]["arch_kwargs"]
        settings["features_per_stage"] = [4] * settings["n_stages"]
        path.write_text(json.dumps(plans, indent=4))

    with mock.patch.dict(os.environ, nnunet_environment("half/nnunet")):
        with mock.patch.object(_Job, "_plan", plan_narrowly), _stopping(_Job, "_train", bool):
            run_command(nnunet_command("half/nnunet"), 130)
        shutil.copytree("half/nnunet", "finished/nnunet")
        run_command(nnunet_command("finished/nnunet"))
        expect("nnunet", f"finished/nnunet/{NNUNET_FOLD}/checkpoint_final.pth")
        trainer = nnunet_trainer("half/nnunet")
        with _stopping(type(trainer), "train_step", lambda self: self.current_epoch == 1):
            try:
                trainer.run_training()
            except KeyboardInterrupt:
                return


def _pack(destination):
    """Leaves out logs, which describe the machine, and large files that no test opens."""
    of_study = ("submitit", "*report*", "figures", "tables", "**/iter_*.pth")
    unwanted = [
        *("scratch", "cache", *(f"finished/study/{pattern}" for pattern in of_study)),
        *("**/*.log", "**/*.lock", "**/20??????_??????", "**/training_log*", "**/debug.json"),
        *("**/progress.png", "**/checkpoint_best.pth"),
    ]
    for path in [path for pattern in unwanted for path in Path().glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    for record in Path().glob("**/study_run.json"):
        record.write_text(record.read_text().replace(sys.executable, "python"))
    private = [sys.prefix, f"{Path.home()}/", os.environ["PYTHONPATH"] + "/"]
    with tarfile.open(destination, "w:xz") as archive:
        for path in sorted(path for path in Path().rglob("*") if path.is_file()):
            assert not [word for word in private if word.encode() in path.read_bytes()], path
            entry = tarfile.TarInfo(path.as_posix())
            entry.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(entry, file)


def _write():
    from dfq_mm.data.synthetic import make_sites

    for kind, cases, size in (("fundus", 4, 32), ("ct", 2, 16), ("histology", 6, 16)):
        make_sites(kind, kind, cases_per_site=cases, size=size)
    write_runs(RUNS, train_command)
    _write_predictions()
    run_command(STUDY)
    write_nnunet_runs(nnunet_command)


def write_archive(write, destination):
    WORKSHOP.mkdir()
    os.environ.update(PYTHONPATH=str(Path.cwd()), DFQ_MM_CACHE=str(WORKSHOP / "cache"))
    os.environ["DFQ_MM_BF16"] = "0"  # As in the tests.
    os.chdir(WORKSHOP)
    write()
    _pack(destination)
    shutil.rmtree(WORKSHOP)


if __name__ == "__main__":
    write_archive(_write, ARCHIVE)
