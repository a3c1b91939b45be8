"""What tests/released has no fixture for, made by editing today's checkpoints."""

import copy
import shutil

import numpy as np
import pytest
import torch

from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.scans import read_case
from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.engine.checkpoints.migrations import upgrade
from dfq_mm.engine.checkpoints.saved_config import saved_settings
from dfq_mm.engine.run.configs import load_config
from dfq_mm.engine.run.training import train
from dfq_mm.inference.predictor import Predictor
from tests.runs import tiny_config

MOVED = {
    "FlipAveragingHook": "dfq_mm.engine.gone.flip_hook.FlipAveragingHook",
    "DFQHead": "dfq_mm.seg.gone.DFQHead",
    "MixStyle": "dfq_mm.core.gone.MixStyle",
}


@pytest.fixture(scope="module")
def config(tiny_sites):
    def make(folder, *options, **settings):
        cfg = tiny_config(tiny_sites("fundus"), folder, *options, iterations=1, **settings)
        cfg.custom_hooks = [dict(type="FlipAveragingHook", axes=[-2])]
        cfg.train_cfg.methods = [dict(type="MixStyle")]
        return cfg

    return make


@pytest.fixture(scope="module")
def finished(config, tmp_path_factory):
    return train(config(tmp_path_factory.mktemp("run"))).work_dir


@pytest.fixture
def edited(finished, tmp_path):
    """A copy of the run, with some text of its checkpoints' config replaced."""

    def edit(replacements):
        folder = shutil.copytree(finished, tmp_path / "run")
        for path in folder.glob("*.pth"):
            checkpoint = read_checkpoint(path)
            text = checkpoint["meta"]["cfg"].replace('"', "'")
            for old, new in replacements.items():
                assert f"'{old}'" in text
                text = text.replace(f"'{old}'", new)
            checkpoint["meta"]["cfg"] = text
            torch.save(checkpoint, path)
        return folder

    return edit


def test_a_class_that_has_moved_predicts_and_resumes(edited, finished, config, tiny_sites):
    folder = edited({name: repr(dotted) for name, dotted in MOVED.items()})
    image = read_case(load_cases(tiny_sites("fundus")).cases[0])
    now, then = (Predictor.load(run / "best.pth")(image) for run in (folder, finished))
    np.testing.assert_array_equal(now.probabilities, then.probabilities)
    assert train(config(folder, resume=True)).summary["iteration"] == 1
    assert not list(folder.glob("previous-*"))


def test_so_does_a_dumped_config_load(tmp_path):
    backbone = "dict(type='dfq_mm.engine.host.hub_backbone.HuggingFaceBackbone')"
    (tmp_path / "dumped.py").write_text(f"model = dict(backbone={backbone}, decode_head=None)")
    assert load_config(tmp_path / "dumped.py").model.backbone.type == "HuggingFaceBackbone"


def test_only_a_run_that_began_with_the_plain_loops_form_may_state_it(edited, config):
    folder = edited({"SiteTrainLoop": "'SiteTrainLoop', form='printed'"})
    assert train(config(folder, "train_cfg.form=printed", resume=True)).summary["iteration"] == 1
    assert "form=" not in (folder / "config.py").read_text()
    with pytest.raises(InputError, match="form"):
        train(config(folder, "train_cfg.form=printed"))


@pytest.mark.parametrize(("chosen", "cleaned"), [(True, ["disc", "cup"]), (False, [])])
def test_a_checkpoint_of_the_first_version_is_upgraded_once(finished, chosen, cleaned):
    checkpoint = read_checkpoint(finished / "best.pth", "meta")
    meta, block = checkpoint["meta"], checkpoint["meta"]["dataset_meta"]["dfq_mm"]
    del block["written_by"], block["data"]["split_version"]
    meta["largest_component"] = chosen
    upgrade(checkpoint)
    saved = saved_settings(meta)
    assert (meta["remove_strays"], block["data"]["split_version"]) == (cleaned, 1)
    assert saved["model"]["decode_head"]["sort_stages"] is False
    assert saved["val_evaluator"]["absent"] == "perfect"
    once = copy.deepcopy(meta)
    upgrade(checkpoint)
    assert meta == once
