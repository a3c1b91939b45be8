"""``PretrainedEncoder`` against the libraries' own outputs."""

import json
import os
import sys

import pytest
import torch
from huggingface_hub import errors
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.testing import assert_close

from dfq_mm.data.errors import InputError
from dfq_mm.data.planning.encoders import DINOV2, RESNET18
from dfq_mm.engine import PretrainedEncoder
from dfq_mm.engine.backbones.encoder import describe_encoder
from dfq_mm.engine.backbones.kernels import attention, resample
from dfq_mm.engine.backbones.pretrained import load_pretrained
from dfq_mm.engine.backbones.sources import full_name
from tests.engine.backbones.tiny_models import KINDS, publish

SIDES = st.integers(1, 40)


@given(SIDES, SIDES, SIDES, st.integers(2, 40))
def test_resampling_is_torchs_antialiased_bicubic(height, width, new_height, new_width):
    maps, size = torch.randn(2, 3, height, width), (new_height, new_width)
    expected = F.interpolate(maps, size, mode="bicubic", antialias=True)
    assert_close(resample(maps, size), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"scale": 0.1}, {"is_causal": True}])
def test_attention_in_bf16_is_torchs(settings):
    tokens = torch.randn(3, 2, 2, 20, 8).bfloat16()
    expected = F.scaled_dot_product_attention(*tokens.float(), **settings)
    assert_close(attention(*tokens, **settings).float(), expected, atol=0.05, rtol=0)


def published_outputs(kind, model, images):
    """The second stage's map and the pooled vector, as the library computes them."""
    if kind.startswith("timm"):
        last, maps = model.forward_intermediates(images)
        if last.dim() == 4:
            return maps[1], model.forward_head(last, pre_logits=True)
        last = model.fc_norm(last)
        return maps[1], torch.cat([last[:, 0], last[:, model.num_prefix_tokens :].mean(1)], 1)
    output = model(images, output_hidden_states=True)
    if kind in ("hf resnet", "hf swin"):
        second = (
            output.hidden_states[2] if kind == "hf resnet" else output.reshaped_hidden_states[1]
        )
        return second, output.pooler_output.flatten(1)
    last, first_patch = output.last_hidden_state, 5 if kind == "hf registers" else 1
    second = output.hidden_states[2][:, first_patch:].mT.unflatten(2, (4, 4))
    return second, torch.cat([last[:, 0], last[:, first_patch:].mean(1)], 1)


@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_what_the_published_model_gives(kind, tmp_path):
    model = publish(kind, tmp_path)
    images = torch.randn(2, 3, *[64 if "swin" in kind else 56] * 2)
    second, vector = published_outputs(kind, model, images)
    short = PretrainedEncoder(str(tmp_path), [1]).eval()
    whole = PretrainedEncoder(str(tmp_path), pooled=True, pretrained=False).eval()
    load_pretrained(whole, str(tmp_path / "model.safetensors"))
    assert_close(short(images), (second,))
    assert_close(whole(images)[-1], vector)
    assert len(short.state_dict()) < 0.8 * len(whole.state_dict())
    described = describe_encoder(tmp_path)
    assert (described.widths[1], described.pooled_width) == (second.shape[1], vector.shape[1])
    assert described.strides[1] == images.shape[-1] // second.shape[-1]
    assert described.patch == (14 if any(w in kind for w in ("vit", "reg", "fixed")) else None)
    assert described.fixed_size == (56 if "fixed" in kind else None)
    assert described.mean == (51, 102, 153)


@pytest.mark.parametrize("kind", KINDS)
def test_frozen_stages_keep_no_graph_and_the_rest_all_learn(kind, tmp_path):
    publish(kind, tmp_path)
    backbone = PretrainedEncoder(str(tmp_path), [0, 2], frozen_stages=1).train()
    images = torch.randn(2, 3, 50, 75)
    before = backbone.eval()(images)[0]
    with torch.autocast("cpu"):
        backbone.train()(images)
    frozen, trained = backbone(images)
    assert torch.equal(frozen, before)
    assert not frozen.requires_grad
    trained.square().sum().backward()
    assert all((p.grad is not None) == p.requires_grad for p in backbone.parameters())
    fixed = PretrainedEncoder(str(tmp_path), frozen_stages=-1, pooled=True, in_channels=4)
    assert not any(parameter.requires_grad for parameter in fixed.parameters())


@pytest.mark.parametrize("kind", ["timm convnext", "hf vit"])
@pytest.mark.parametrize("channels", [1, 4, 6])
def test_other_channels_start_from_the_response_to_rgb(kind, channels, tmp_path):
    publish(kind, tmp_path)
    images = torch.randn(2, 3 if channels == 6 else 1, 56, 42)
    backbone = PretrainedEncoder(str(tmp_path), [0], in_channels=channels).eval()
    expected = PretrainedEncoder(str(tmp_path), [0]).eval()(images.expand(-1, 3, -1, -1))
    stacked = images.repeat(1, channels // images.shape[1], 1, 1)
    assert_close(backbone(stacked), expected, atol=1e-4, rtol=0)
    # Left frozen, the first layer would show the encoder only the mean of the sequences.
    frozen = PretrainedEncoder(str(tmp_path), [0, 1], frozen_stages=1, in_channels=channels)
    assert frozen(stacked)[0].requires_grad == (channels > 1)


def test_a_vit_at_another_size_is_as_timm_resamples_it_and_gets_a_pyramid(tmp_path):
    model, images = publish("timm vit", tmp_path), torch.randn(2, 3, 42, 84)
    model.set_input_size((42, 84))
    expected = model.forward_intermediates(images, [1, 2, 3], intermediates_only=True)
    assert_close(list(PretrainedEncoder(str(tmp_path)).eval()(images)), expected)
    backbone = PretrainedEncoder(str(tmp_path), pyramid=dict(channels=8, scales=[2, 1, 1]))
    shapes = [(16, 21, 42), (32, 11, 21), (8, 6, 12), (8, 3, 6), (8, 3, 6)]
    assert [tuple(features.shape[1:]) for features in backbone(images)] == shapes
    assert backbone.out_channels == [shape[0] for shape in shapes]


def test_the_rules_know_the_default_encoder_as_it_is():
    assert describe_encoder("hf_hub:timm/resnet18.a1_in1k") == RESNET18
    assert describe_encoder(DINOV2.name) == DINOV2
    assert full_name("timm/resnet18") == "resnet18"


@pytest.mark.parametrize("kind", ["timm resnet", "hf vit"])
def test_weights_of_another_model_get_advice_that_fits(kind, tmp_path):
    publish(kind, tmp_path / "model")
    publish("timm convnext", tmp_path / "other")
    backbone = PretrainedEncoder(str(tmp_path / "model"), pretrained=False)
    with pytest.raises(InputError, match=r"fits only .* name their own model with --encoder"):
        load_pretrained(backbone, str(tmp_path / "other/model.safetensors"))


class Runs:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self.mark),)


def test_a_pickle_gives_its_tensors_and_never_runs(tmp_path):
    model = publish("timm resnet", tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert_close(PretrainedEncoder(str(tmp_path)).encoder.model.conv1.weight, model.conv1.weight)
    torch.save({"conv1.weight": Runs(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError):
        PretrainedEncoder(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "no config.json"),
        ("{", "damaged"),
        ({"model_type": "bert"}, "not an image encoder"),
        ({"model_type": "detr", "backbone": "resnet50"}, "not an image encoder"),
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "never run"),
        ({"architecture": "hf-hub:some/other"}, "has no hf-hub"),
        ({"architecture": "test_resnet"}, "holds no weights"),
    ],
)
def test_a_folder_that_cannot_serve_gets_its_cause(config, cause, tmp_path):
    if config:
        (tmp_path / "config.json").write_text(config if config == "{" else json.dumps(config))
    with pytest.raises(InputError, match=cause):
        describe_encoder(tmp_path, pretrained=True)


@pytest.mark.parametrize(
    ("name", "failure", "cause"),
    [
        ("resnet18.a1_in2k", None, "timm has resnet18.a1_in1k"),
        ("./models/absent", None, "no folder"),
        (__file__, None, "is a file"),
        ("owner/model", errors.GatedRepoError, "gated"),
        ("owner/model", errors.RepositoryNotFoundError, "no such model"),
        ("resnet18.a1_in1k", errors.LocalEntryNotFoundError, "cannot be reached"),
    ],
)
def test_a_name_that_cannot_be_had_gets_its_cause(name, failure, cause, monkeypatch):
    def download(*_, **__):
        raise failure.__new__(failure)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(InputError, match=cause):
        describe_encoder(name, pretrained=True)


def test_offline_the_cache_serves_a_model_that_lacks_the_usual_files(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--owner--model", "0" * 40
    for folder in ("refs", "snapshots", f".no_exist/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    publish("hf resnet", repository / "snapshots" / commit)
    (repository / "snapshots" / commit / "preprocessor_config.json").unlink()
    (repository / ".no_exist" / commit / "preprocessor_config.json").touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert describe_encoder("owner/model", pretrained=True).mean == RESNET18.mean
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        describe_encoder("owner/other")


def test_an_architecture_cannot_name_a_kernel_to_download(tmp_path):
    publish("hf vit", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= dict.fromkeys(("attn_implementation", "_attn_implementation"), "owner/kernel")
    backbone = PretrainedEncoder("gone", pretrained=False, architecture=json.dumps(config))
    assert backbone.encoder.model.config._attn_implementation == "sdpa"


def test_a_model_of_transformers_names_its_extra(tmp_path, monkeypatch):
    publish("hf vit", tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="the extra hf"):
        describe_encoder(tmp_path)
