"""``--encoder``, from a folder to a model that needs neither it nor a network."""

import shutil

import pytest
import torch

from dfq_mm.engine.run.configs import RunOptions, load_config
from tests.engine.backbones.tiny_models import publish
from tests.processes import dfq_mm
from tests.runs import weights

SHORT = [
    "--max-iters",
    3,
    "--cfg-options",
    "visualizer.vis_backends=None",
    "train_dataloader.batch_size=4",
]


@pytest.mark.parametrize(
    ("kind", "data", "frozen", "trained"),
    [
        ("timm vit", "ct", "blocks.0.attn.qkv.weight", "blocks.2.attn.qkv.weight"),
        ("hf registers", "histology", "embeddings.cls_token", "layernorm.weight"),
    ],
)
def test_a_vit_trains_resumes_predicts_and_exports_without_its_folder(
    tiny_sites, tmp_path, capsys, kind, data, frozen, trained
):
    published = publish(kind, tmp_path / "model").state_dict()
    run, sites = tmp_path / "run", tiny_sites(data)
    command = ["train", "auto", "--data-root", sites, "--target-site", "Site4", "--work-dir", run]
    assert dfq_mm(*command, "--encoder", tmp_path / "model", *SHORT) == 0
    assert "requires_grad" not in capsys.readouterr().err
    shutil.rmtree(tmp_path / "model")
    saved = weights(run / "best.pth")
    assert torch.equal(saved[f"backbone.encoder.model.{frozen}"], published[frozen])
    assert 0 < (saved[f"backbone.encoder.model.{trained}"] - published[trained]).abs().max() < 3e-4
    assert str(tmp_path).encode() not in (run / "best.pth").read_bytes()

    assert dfq_mm(*command, "--resume", "--encoder", "resnet18", *SHORT) == 2
    assert "not for resnet18" in capsys.readouterr().err
    assert dfq_mm(*command, "--resume", *SHORT[2:], "--max-iters", 4) == 0
    assert dfq_mm("predict", run / "best.pth", sites / "Site4", "--out", tmp_path / "out") == 0
    # The export compares ONNX Runtime's probabilities with torch's.
    assert dfq_mm("export", run / "best.pth", "--out", tmp_path / "model.onnx") == 0


def test_the_plan_takes_its_sizes_from_the_encoder(tiny_sites, tmp_path, capsys):
    def planned(kind, pretrained=None):
        publish(kind, tmp_path / kind)
        options = RunOptions(tiny_sites("fundus"), pretrained=pretrained, encoder=tmp_path / kind)
        return load_config("auto", options)

    vit, scratch, resnet = planned("hf vit"), planned("hf vit", "none"), planned("hf resnet")
    assert vit.data.preprocessing.size == [168, 168]
    assert capsys.readouterr().out.count("should take about") == 3
    assert vit.model.data_preprocessor.mean == [51, 102, 153]
    assert (vit.model.backbone.out_indices, vit.model.backbone.frozen_stages) == ([0, 1, 2], 1)
    assert (scratch.model.backbone.pretrained, scratch.model.backbone.frozen_stages) == (False, 0)
    assert vit.optim_wrapper.paramwise_cfg.custom_keys == {"backbone.encoder": {"lr_mult": 0.02}}
    assert len(resnet.model.decode_head.in_channels) == 4


@pytest.mark.parametrize(
    ("config", "cause"), [("auto", "there is no encoder"), ("dfq_mit-b3_fundus", "is for auto")]
)
def test_a_named_encoder_is_never_replaced(tiny_sites, tmp_path, capsys, config, cause):
    where = ["--data-root", tiny_sites("fundus"), "--work-dir", tmp_path]
    assert dfq_mm("train", config, *where, "--encoder", "resnet17") == 2
    assert cause in capsys.readouterr().err
