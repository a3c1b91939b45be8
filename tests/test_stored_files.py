"""Opening a stored file never runs code. Each file here would, at most, make an empty folder."""

import json
import os
import pickle
import sys
from pathlib import Path

import blosc2
import numpy as np
import pytest
import torch

from dfq_mm.cli.main import main
from dfq_mm.data.errors import InputError
from tests.released import fixtures

MARKER = "code-ran"
MODULE = "names_code"
PREPROCESSED = Path("nnUNet_preprocessed/Dataset001_Run")
FOLD = Path(fixtures.NNUNET_FOLD)
STUDY_RUN = Path("finished/study/runs/deepall_mit-b0_fundus-128/Domain4/seed0")
IMAGE = "fundus/Domain4/test/ROIs/image/synthetic_4_003.png"
CODE = f"import os\nos.makedirs({MARKER!r}, exist_ok=True)\n"


class MakesMarker:
    def __reduce__(self):
        return os.mkdir, (MARKER,)


@pytest.fixture(autouse=True)
def _received(tmp_path, monkeypatch):
    """Runs of every kind, and a module whose import leaves the marker."""
    monkeypatch.chdir(fixtures.unpack(tmp_path))
    Path("modules").mkdir()
    Path("modules", f"{MODULE}.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path / "modules")
    yield
    sys.modules.pop(MODULE, None)
    assert not Path(MARKER).exists()


def change(path, key, value):
    """Set a dotted key in a JSON file or a checkpoint."""
    is_json = Path(path).suffix == ".json"
    content = (
        json.loads(Path(path).read_text()) if is_json else torch.load(path, weights_only=False)
    )
    *outer, last = key.split(".")
    section = content
    for part in outer:
        section = section[part]
    section[last] = value
    Path(path).write_text(json.dumps(content)) if is_json else torch.save(content, path)


NETWORK = "configurations.2d.architecture"
PLANS_NAMING_CODE = [
    (f"{NETWORK}.network_class_name", f"{MODULE}.Network"),
    (f"{NETWORK}.arch_kwargs.nonlin", f"{MODULE}.Layer"),
    (f"{NETWORK}.arch_kwargs.nonlin", "torch.nn.modules.module.torch.load"),
    (f"{NETWORK}.arch_kwargs.norm_op", "torch.nn.functional.relu"),
    ("configurations.2d.preprocessor_name", "load_pickle"),
    ("configurations.2d.normalization_schemes", ["ABC"]),
    ("configurations.2d.resampling_fn_data", "deepcopy"),
    ("configurations.2d.resampling_fn_seg", "deepcopy"),
    ("configurations.2d.resampling_fn_probabilities", "deepcopy"),
    ("configurations.2d.data_identifier", "../../elsewhere"),
    ("image_reader_writer", "load_pickle"),
    ("label_manager", "load_pickle"),
    ("dataset_name", ".."),
]


@pytest.mark.parametrize(("key", "value"), PLANS_NAMING_CODE)
def test_plans_may_name_only_nnunets_own_parts(key, value):
    from dfq_mm.inference.models import load_model

    change("finished/nnunet" / FOLD.parent / "plans.json", key, value)
    with pytest.raises(InputError, match=r"plans\.json is refused"):
        load_model("finished/nnunet")


def test_a_report_leaves_out_the_network_of_such_plans_and_says_so():
    plans = "finished/nnunet" / FOLD.parent / "plans.json"
    change(plans, f"{NETWORK}.arch_kwargs.nonlin", "os.mkdir")
    change(plans, f"{NETWORK}.arch_kwargs.nonlin_kwargs", {"path": MARKER})
    assert main(["report", "finished/nnunet", "--data-root=fundus", "--out=report"]) == 0
    page = Path("report/report.html").read_text()
    assert "plans.json is refused" in page
    assert "Best, median and worst cases" in page


@pytest.fixture
def commands(monkeypatch):
    """The commands that ``nnunet run`` starts. It is interrupted at the first."""
    started = []

    def start(command, *_):
        started.append(command[0])
        raise KeyboardInterrupt

    monkeypatch.setattr("nnunet_plugin.runs.run.run_command", start)
    return started


def test_an_unaltered_nnunet_run_continues_beside_a_half_written_checkpoint(commands):
    Path("half/nnunet", FOLD, ".0badc0de.checkpoint_latest.pth").write_bytes(b"PK")
    assert main(fixtures.nnunet_command("half/nnunet")) == 130
    assert commands == ["nnUNetv2_train"]


def test_an_nnunet_run_that_was_killed_while_preprocessing_continues(commands):
    change("half/nnunet/nnunet_run.json", "done", ["prepare"])
    next(Path("half/nnunet").rglob("*.pkl")).write_bytes(b"")
    assert main(fixtures.nnunet_command("half/nnunet")) == 130
    assert commands == ["nnUNetv2_plan_and_preprocess"]


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        (PREPROCESSED / "nnUNetPlans.json", *PLANS_NAMING_CODE[0]),
        (FOLD.parent / "plans.json", *PLANS_NAMING_CODE[1]),
        (PREPROCESSED / "dataset.json", "dfq_mm.methods", [{"type": f"{MODULE}.Method"}]),
        (PREPROCESSED / "dataset.json", "dfq_mm.methods", f"{MODULE}.Method"),
        (PREPROCESSED / "dataset.json", "file_ending", "/../../elsewhere.png"),
        (Path("nnUNet_raw/Dataset001_Run/dataset.json"), "overwrite_image_reader_writer", "ABC"),
        (FOLD / "checkpoint_latest.pth", "extra", MakesMarker()),
        (FOLD / "checkpoint_latest.pth", "trainer_name", "load_pickle"),
    ],
)
def test_nnunet_run_starts_nothing_in_a_folder_that_names_code(file, key, value, commands, capsys):
    change("half/nnunet" / file, key, value)
    assert main(fixtures.nnunet_command("half/nnunet")) == 2
    assert str(file) in capsys.readouterr().err
    assert commands == []


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("suffix", [".pkl", ".b2nd"])
def test_nnunet_run_refuses_a_case_that_holds_more_than_arrays(suffix, linked, commands, capsys):
    cases = "half/nnunet" / PREPROCESSED / "nnUNetPlans_2d"
    file = next(cases.glob(f"*{suffix}"))
    if suffix == ".pkl":
        file.write_bytes(pickle.dumps(MakesMarker()))
    else:
        blosc2.asarray(np.zeros(2), urlpath=str(file), mode="w", meta={"LazyArray": 0})
    if linked:
        cases.symlink_to(cases.rename("elsewhere").resolve())
    assert main(fixtures.nnunet_command("half/nnunet")) == 2
    assert f"{file.name} is refused" in capsys.readouterr().err
    assert commands == []


def test_the_command_line_may_name_a_method_of_ones_own():
    from nnunet_plugin.folders import Folders
    from nnunet_plugin.runs.stored_files import check_run

    methods = [{"type": f"{MODULE}.Method"}, "ETTA"]
    change("half/nnunet" / PREPROCESSED / "dataset.json", "dfq_mm.methods", methods)
    folders = Folders.under(Path("half/nnunet"))
    check_run(folders, methods, cases=False)
    with pytest.raises(InputError, match=MODULE):
        check_run(folders, ["another.Method"], cases=False)


def test_export_copies_plans_without_importing_and_refuses_a_pickled_call():
    model = "finished/nnunet" / FOLD.parent
    change(model / "plans.json", *PLANS_NAMING_CODE[0])
    assert main(["nnunet", "export", str(model), "--out=exported"]) == 0
    change(model / "fold_0/checkpoint_final.pth", "extra", MakesMarker())
    assert main(["nnunet", "export", str(model), "--out=refused"]) == 2


def change_model(checkpoint, old, new):
    """Edit the text of the config that a checkpoint carries."""
    text = torch.load(checkpoint, weights_only=False)["meta"]["cfg"]
    assert text.count(old) == 1
    change(checkpoint, "meta.cfg", text.replace(old, new))


@pytest.mark.parametrize(
    ("task", "part", "settings", "named"),
    [
        ("segmentation", "MixVisionTransformer", f"act_cfg=dict(type='{MODULE}.Layer')", MODULE),
        ("classification", "TIMMBackbone", f"norm_layer='{MODULE}'", MODULE),
        (
            "classification",
            "GlobalAveragePooling",
            f"type='SwinTransformer', arch='tiny', patch_cfg=dict(conv_type='{MODULE}.Layer')",
            MODULE,
        ),
        (
            "classification",
            "GlobalAveragePooling",
            "type='VQAGenerationHead', decoder=None, answer_list_path='answers.pkl'",
            "answers.pkl",
        ),
    ],
)
def test_a_checkpoints_model_is_built_from_registered_parts(task, part, settings, named, capsys):
    kept = "" if settings.startswith("type=") else f"type='{part}', "
    change_model(fixtures.CHECKPOINTS[task], f"type='{part}'", kept + settings)
    assert main(["predict", fixtures.CHECKPOINTS[task], IMAGE, "--out=masks"]) == 2
    assert named in capsys.readouterr().err


def test_registries_import_again_once_a_checkpoint_has_been_refused():
    from mmengine.registry import MODELS

    from dfq_mm.engine.predicting.trained import load_trained

    change_model(fixtures.CHECKPOINTS["segmentation"], "'DFQHead'", "'torch.nn.Identity'")
    with pytest.raises(InputError, match="has not registered"):
        load_trained(fixtures.CHECKPOINTS["segmentation"])
    assert MODELS.get("torch.nn.Identity") is torch.nn.Identity


def test_a_file_of_class_weights_is_not_unpickled():
    Path("weights.pkl").write_bytes(pickle.dumps(MakesMarker()))
    loss = "loss_decode=dict(type='CrossEntropyLoss', class_weight='weights.pkl')"
    checkpoint, scan = "half/etta-prostate/best.pth", "ct/Site4/images/synthetic_4_000.nii.gz"
    change_model(checkpoint, "type='FusionHead'", f"type='FusionHead', {loss}")
    assert main(["predict", checkpoint, scan, "--out=masks"]) == 0


def test_a_hub_backbone_gets_no_kernel_to_download(monkeypatch):
    transformers = pytest.importorskip("transformers")
    given = {}

    def stop(_kind, **settings):
        given.update(settings)
        raise KeyboardInterrupt

    monkeypatch.setattr(transformers.AutoConfig, "for_model", stop)
    kernels = dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "some/kernel")
    architecture = {"model_type": "dinov2", "hidden_size": 8, **kernels}
    backbone = f"model_name='x', out_indices=[1], architecture={architecture}"
    model = f"model = dict(type='HuggingFaceBackbone', {backbone})"
    change(fixtures.CHECKPOINTS["segmentation"], "meta.cfg", model)
    assert main(["predict", fixtures.CHECKPOINTS["segmentation"], IMAGE, "--out=masks"]) == 130
    assert given == {"hidden_size": 8}


def test_scoring_takes_only_the_split_from_a_checkpoint():
    step = {"type": "os.mkdir", "path": MARKER}
    change("half/dfq/best.pth", "meta.dataset_meta.dfq_mm.data.pipeline", [step])
    assert main(["test", "half/dfq/config.py", "half/dfq/best.pth", "--work-dir=scores"]) == 0


def test_resuming_runs_neither_the_folders_config_nor_the_checkpoints():
    config, checkpoint = Path("half/etta-fundus/config.py"), "half/etta-fundus/iter_2.pth"
    config.write_text(config.read_text() + CODE)
    imports = "'dfq_mm.seg',\n])"
    change_model(checkpoint, imports, f"'dfq_mm.seg', '{MODULE}'])\n{CODE}")
    named = f"type='EpisodicTrainLoop', methods=[dict(type='{MODULE}.Method')]"
    change_model(checkpoint, "type='EpisodicTrainLoop'", named)
    # It may go on with the command's own methods, or refuse the difference.
    assert main([*fixtures.train_command("etta-fundus", config.parent), "--resume"]) in (0, 2)


def test_a_received_study_is_continued_and_reported_as_data():
    study = Path("finished/study")
    for config in study.rglob("*.py"):
        config.write_text(CODE)
    (study / "submitit").mkdir()
    job = json.loads((STUDY_RUN / "study_job.json").read_text())["id"]
    for name in (f"{job}_submitted.pkl", f"{job}_0_result.pkl"):
        (study / "submitit" / name).write_bytes(pickle.dumps(MakesMarker()))
    change(STUDY_RUN / "study_run.json", "command", ["mkdir", MARKER])
    change(STUDY_RUN / "best.pth", "extra", MakesMarker())
    assert main(["report", str(study), "--data-root=fundus", "--out=report", "--no-images"]) == 0
    assert "best.pth is refused" in Path("report/report.html").read_text()
    assert main(fixtures.STUDY) == 0


def test_a_runs_record_does_not_choose_where_the_run_is_shelved(monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("submitit.LocalExecutor.submit", stop)
    change(STUDY_RUN / "study_run.json", "settings.seed", 1)
    change(STUDY_RUN / "study_run.json", "digest", str(Path(MARKER).resolve()))
    assert main(fixtures.STUDY) == 130
    assert list(Path("finished/study/superseded").rglob("best.pth"))
