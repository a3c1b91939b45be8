"""A site is called unseen only if the weights have seen none of its patients."""

import json
import shutil

import pytest
import torch
from PIL import Image

from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.engine.predicting.trained import load_trained
from dfq_mm.engine.run.configs import RunOptions
from dfq_mm.engine.run.testing import score_checkpoint
from dfq_mm.engine.run.training import train
from dfq_mm.inference.tuning.finetune import finetune
from dfq_mm.metrics.results import read_results
from tests.runs import QUIET, tiny_config

SHARED = "MRN-48213"


@pytest.fixture(scope="module")
def root(tiny_sites, tmp_path_factory):
    """Each patient has two pictures. One is at Domain1, and at the target Domain4."""
    root = tmp_path_factory.mktemp("seen")
    shutil.copytree(tiny_sites("fundus"), root / "data")
    rows = ["site,image,mask,patient"]
    for site in sorted((root / "data").glob("Domain*")):
        for number, image in enumerate(sorted(site.glob("*/ROIs/image/*"))):
            patient = f"MRN-{site.name[-1]}7{number // 2}19"
            patient = SHARED if number < 2 and site.name in ("Domain1", "Domain4") else patient
            rows.append(f"{site.name},{image},{image.parents[1] / 'mask' / image.name},{patient}")
    (root / "data/cases.csv").write_text("\n".join(rows))
    train(tiny_config(root / "data", root / "run", iterations=1, target_site="Domain4"))
    return root


def copy_of(root, site, folder, suffix=".png", count=8):
    for number, image in enumerate(sorted(root.glob(f"data/{site}/*/ROIs/image/*"))[:count]):
        for part in ("images", "masks"):
            (folder / "Oslo" / part).mkdir(parents=True, exist_ok=True)
        Image.open(image).save(folder / f"Oslo/images/{number}{suffix}", quality=98, subsampling=0)
        shutil.copy(image.parents[1] / "mask" / image.name, folder / f"Oslo/masks/{number}.png")
    return folder


def was_seen(root, checkpoint, data, site, out):
    options = RunOptions(data, site, work_dir=out, cfg_options=QUIET)
    return score_checkpoint(root / "run/config.py", checkpoint, options).summary["target_was_seen"]


def test_the_targets_patient_is_not_trained_on(root, tmp_path):
    results = read_results(root / "run")
    assert results.summary["target_was_seen"] is False
    assert len({row.patient for row in results.rows}) == 4
    left_out = copy_of(root, "Domain1", tmp_path / "data", count=2)
    assert not was_seen(root, root / "run/best.pth", left_out, "Oslo", tmp_path / "out")
    split = load_trained(root / "run/best.pth").split()
    assert len(split.train + split.val) == 22


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".jpg"])
def test_a_source_is_known_under_another_name_and_format(root, tmp_path, suffix):
    data = copy_of(root, "Domain2", tmp_path / "data", suffix)
    assert was_seen(root, root / "run/best.pth", data, "Oslo", tmp_path / "out")


def test_so_it_is_by_a_checkpoint_with_no_record_while_its_data_is_there(root, tmp_path):
    content = read_checkpoint(root / "run/best.pth")
    content["meta"].pop("dfq_mm_seen", None)
    content["meta"]["dataset_meta"]["dfq_mm"]["data"]["data_root"] = str(root / "data")
    torch.save(content, tmp_path / "best.pth")
    data = copy_of(root, "Domain2", tmp_path / "data", ".bmp")
    assert was_seen(root, tmp_path / "best.pth", data, "Oslo", tmp_path / "out")


def test_a_site_is_seen_after_fine_tuning_on_it_and_by_weights_that_start_there(root, tmp_path):
    new = copy_of(root, "Domain4", tmp_path / "new", ".bmp", count=3)
    finetune(root / "run/best.pth", new, tmp_path / "tuned", sources="none", steps=1, folds=0)
    tuned = tmp_path / "tuned/best.pth"
    assert was_seen(root, tuned, root / "data", "Domain4", tmp_path / "out")
    cfg = tiny_config(
        root / "data", tmp_path / "next", f"load_from={tuned}", iterations=1, target_site="Domain4"
    )
    assert train(cfg).summary["target_was_seen"]


def test_what_is_handed_on_names_no_patient_case_or_path(root, tmp_path):
    was_seen(root, root / "run/best.pth", None, None, tmp_path)
    meta = json.dumps(read_checkpoint(root / "run/best.pth")["meta"], default=str)
    for text in [meta, *((f / "summary.json").read_text() for f in (root / "run", tmp_path))]:
        assert [word for word in ("MRN-", "synthetic_", str(root)) if word in text] == []
    assert read_results(tmp_path).summary["data_root"] == str(root / "data")
