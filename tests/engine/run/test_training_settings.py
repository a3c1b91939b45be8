"""The digests by which a report knows whether two runs trained alike."""

import pytest
import torch
from safetensors.torch import save_file

from dfq_mm.data.planning.encoders import DINOV2, RESNET18
from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.engine.run.configs import RunOptions, load_config
from dfq_mm.engine.run.training import train
from dfq_mm.engine.run.training_settings import run_settings
from tests.runs import tiny_config

WIDE = ("model.backbone.embed_dims=72", "model.decode_head.in_channels=[72,144,360,576]")


def test_a_heads_reduction_counts_whether_it_was_stated_or_left_to_the_version(
    tiny_sites, tmp_path
):
    def config(*options, **settings):
        return tiny_config(tiny_sites("fundus"), tmp_path, *WIDE, *options, **settings)

    run = train(config("default_hooks.checkpoint=None", iterations=1))
    assert config(like=tmp_path).model.decode_head.rdwt_reduction == "relative"
    checkpoint = read_checkpoint(run.checkpoint)
    checkpoint["state_dict"] = {}
    del checkpoint["message_hub"]["runtime_info"]["dfq_mm_head_reduction"]
    torch.save(checkpoint, run.checkpoint)
    assert config(like=tmp_path).model.decode_head.rdwt_reduction == "sum"
    now, earlier = run.summary["settings"]["shared"], run_settings(run.checkpoint)["shared"]
    assert [name for name in now if now[name] != earlier[name]] == ["model.decode_head"]

    meta = checkpoint["meta"]
    meta["cfg"] = meta["cfg"].replace('"DFQHead"', '"DFQHead", rdwt_reduction="relative"')
    torch.save(checkpoint, run.checkpoint)
    assert run_settings(run.checkpoint)["shared"] == now


@pytest.mark.parametrize(
    ("at_hand", "weights", "encoder"),
    [("timm", "hub", DINOV2), ("resnet18", "hub", RESNET18), ("nothing", "none", RESNET18)],
)
def test_a_plan_records_which_weights_it_got(
    tiny_sites, tmp_path, monkeypatch, at_hand, weights, encoder
):
    def download(repository, *_, **__):
        if at_hand not in repository:
            raise ConnectionError("no route")
        return tmp_path / "model.safetensors"

    save_file({"conv1.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    options = RunOptions(tiny_sites("histology"), cfg_options=["data.preprocessing.size=32"])
    plan = load_config("auto", options).plan
    assert (plan.weights, plan.encoder) == (weights, encoder.name)
