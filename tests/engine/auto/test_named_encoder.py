"""``--encoder``, from a folder to a model that needs neither it nor a network."""

import shutil

import pytest
import torch

from dfq_mm.data.layouts import load_cases
from dfq_mm.engine.predicting.trained import load_trained
from dfq_mm.engine.run.configs import RunOptions, load_config
from dfq_mm.inference.tuning.loop import tuned
from tests.engine.backbones.tiny_models import publish
from tests.processes import dfq_mm
from tests.runs import weights

SMALL = ["--cfg-options", "visualizer.vis_backends=None", "train_dataloader.batch_size=4"]
SMALL += ["custom_hooks=[]", "train_cfg.methods=MixStyle"]
ENCODER = "backbone.encoder.model."


def test_a_vit_needs_its_folder_only_to_start(tiny_sites, tmp_path, capsys):
    published = publish("timm vit", tmp_path / "model").state_dict()
    run, sites = tmp_path / "run", tiny_sites("ct")
    command = ["train", "auto", "--data-root", sites, "--target-site", "Site4", "--work-dir", run]
    assert dfq_mm(*command, "--encoder", tmp_path / "model", "--max-iters", 2, *SMALL) == 0
    assert "requires_grad" not in capsys.readouterr().err
    shutil.rmtree(tmp_path / "model")
    saved = weights(run / "best.pth")
    first, last = (f"blocks.{block}.attn.qkv.weight" for block in (0, 2))
    assert torch.equal(saved[ENCODER + first], published[first])
    assert not torch.equal(saved[ENCODER + last], published[last])
    assert str(tmp_path).encode() not in (run / "best.pth").read_bytes()

    assert dfq_mm(*command, "--resume", "--encoder", "resnet18", *SMALL) == 2
    assert "not for resnet18" in capsys.readouterr().err
    assert dfq_mm(*command, "--resume", "--max-iters", 3, *SMALL) == 0
    # The export compares ONNX Runtime's probabilities with torch's.
    assert dfq_mm("export", run / "best.pth", "--out", tmp_path / "model.onnx") == 0

    model = load_trained(run / "best.pth")
    draw = model.draw_from(load_cases(sites).of_site("Site4"))
    before, after = (m.network.state_dict() for m in (model, tuned(model, [draw], 1, 1e-2)))
    # Adam's first step is as long as its rate.
    steps = [ENCODER + first, ENCODER + last, "decode_head.conv_seg.weight"]
    moved = [float((after[name] - before[name]).abs().max()) for name in steps]
    assert moved == pytest.approx([0, 5e-4, 1e-2], rel=0.02)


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
