import pytest
import torch
from safetensors.torch import save_file

import dfq_mm.seg  # noqa: F401
from dfq_mm.data.errors import InputError
from dfq_mm.engine.backbones.pretrained import load_pretrained
from dfq_mm.engine.predicting.trained import load_trained
from dfq_mm.engine.run.training import train
from tests.runs import assert_same_weights, tiny_config, weights

FROZEN = "optim_wrapper.optimizer.lr=0"


def mit(embed_dims=4, depth=1):
    from mmseg.models import MixVisionTransformer

    return MixVisionTransformer(
        embed_dims=embed_dims, num_layers=[depth] * 4, num_heads=[1, 2, 5, 8]
    )


def backbone_of(run, prefix="backbone."):
    found = weights(run.checkpoint).items()
    return {name.removeprefix(prefix): value for name, value in found if name.startswith(prefix)}


def test_a_run_starts_from_weights_in_openmmlabs_format(tiny_sites, tmp_path):
    saved = mit().state_dict()
    torch.save(saved, tmp_path / "mit.pth")
    cfg = tiny_config(
        tiny_sites("fundus"), tmp_path, FROZEN, iterations=1, pretrained=tmp_path / "mit.pth"
    )
    assert_same_weights(backbone_of(train(cfg)), saved)


def test_a_whole_models_checkpoint_gives_its_backbone(tmp_path):
    saved, fresh = mit().state_dict(), mit()
    torch.save({"state_dict": {f"backbone.{k}": v for k, v in saved.items()}}, tmp_path / "a.pth")
    load_pretrained(fresh, str(tmp_path / "a.pth"))
    assert_same_weights(fresh.state_dict(), saved)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: mit(embed_dims=8).state_dict(), "fits only"),
        (lambda: {"block1.0.attn.q.weight": torch.ones(4, 4)}, "mit2mmseg"),
        (lambda: mit(depth=2).state_dict(), "deeper"),
    ],
)
def test_weights_of_another_network_are_refused(other, message, tmp_path):
    torch.save(other(), tmp_path / "other.pth")
    with pytest.raises(InputError, match=message):
        load_pretrained(mit(), str(tmp_path / "other.pth"))


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="--pretrained none"):
        load_pretrained(mit(), str(tmp_path / "absent.pth"))


def test_timm_and_torchvision_files_load_as_they_are_published(tmp_path):
    import timm
    from mmseg.models import TIMMBackbone
    from torchvision.models import alexnet

    from dfq_mm.cls import AlexNetFc7

    published, backbone = (
        timm.create_model("test_resnet"),
        TIMMBackbone("test_resnet", pretrained=False),
    )
    save_file(published.state_dict(), tmp_path / "model.safetensors")
    load_pretrained(backbone, str(tmp_path / "model.safetensors"))
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(
        backbone.eval()(images)[-1], published.eval().forward_features(images)
    )

    published, backbone = alexnet().eval(), AlexNetFc7().eval()
    torch.save(published.state_dict(), tmp_path / "alexnet.pth")
    load_pretrained(backbone, str(tmp_path / "alexnet.pth"))
    torch.testing.assert_close(published.classifier[6](backbone(images)[0]), published(images))


def test_a_hugging_face_backbone_trains_and_then_needs_only_the_checkpoint(tiny_sites, tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    sizes = dict(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=28)
    published = Dinov2Model(Dinov2Config(**sizes))
    published.save_pretrained(tmp_path / "hub")
    cfg = tiny_config(tiny_sites("fundus"), tmp_path / "run", FROZEN, iterations=1)
    cfg.model.backbone = dict(
        type="HuggingFaceBackbone", model_name=str(tmp_path / "hub"), out_indices=[1, 2]
    )
    cfg.model.decode_head.in_channels = [8, 8]
    run = train(cfg)
    assert_same_weights(backbone_of(run, "backbone.hub_model."), published.state_dict())
    (tmp_path / "hub").rename(tmp_path / "gone")
    assert load_trained(run.checkpoint).logits(torch.rand(1, 3, 48, 48).numpy()).shape == (
        1,
        2,
        48,
        48,
    )


def test_a_hub_checkpoint_is_loaded_in_fp32_and_has_to_fit(tmp_path):
    from transformers import ConvNextConfig, ConvNextModel

    from dfq_mm.engine import HuggingFaceBackbone

    config = ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    published = ConvNextModel(config).bfloat16()
    published.save_pretrained(tmp_path)
    # As a backbone it has a norm after each stage, which no checkpoint holds.
    backbone = HuggingFaceBackbone(str(tmp_path), [1, 2])
    assert {parameter.dtype for parameter in backbone.parameters()} == {torch.float32}
    assert_same_weights(
        backbone.hub_model.encoder.state_dict(), published.float().encoder.state_dict()
    )
    save_file({"other.weight": torch.ones(2)}, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="holds only 0% of the weights"):
        HuggingFaceBackbone(str(tmp_path), [1, 2])
