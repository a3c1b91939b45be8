"""A config that states no normalization gives CT a window, and earlier runs keep theirs."""

import pytest

from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.engine.checkpoints.saved_config import dataset_block
from dfq_mm.engine.run.training import train
from tests.runs import tiny_config


@pytest.fixture
def window(tiny_sites, tmp_path):
    def run(*options, **settings):
        options = ("data.preprocessing.normalization=auto", "data.target_site=Site4", *options)
        settings |= dict(name="dfq_mit-b0_prostate-128", iterations=1)
        finished = train(tiny_config(tiny_sites("ct"), tmp_path, *options, **settings))
        block = dataset_block(read_checkpoint(finished.checkpoint)["meta"])
        return block["preprocessing"]["window"]

    return run


def test_ct_gets_a_window(window):
    assert window() == [-1000, 1000]


def test_a_run_that_began_without_one_resumes_without(window, tmp_path):
    assert window("data.preprocessing.window=None") is None
    (tmp_path / "best.pth").unlink()
    assert window(resume=True) is None
