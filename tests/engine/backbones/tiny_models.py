"""Small random models, saved as timm and transformers publish theirs."""

import json

import timm
import torch
import transformers
from safetensors.torch import save_file

_VIT = dict(embed_dim=16, depth=4, num_heads=2, img_size=56, patch_size=14)
_HF_VIT = dict(
    hidden_size=16, num_hidden_layers=4, num_attention_heads=2, image_size=56, patch_size=14
)
_SWIN = dict(embed_dim=8, depths=[2, 2, 1], num_heads=[1, 2, 2], window_size=4)
TIMM = {
    "timm resnet": ("resnet18", dict(layers=[1, 1, 1, 1], channels=[8, 8, 16, 16])),
    "timm convnext": ("convnext_tiny", dict(depths=[1, 1, 1, 1], dims=[8, 8, 16, 16])),
    "timm swin": ("swin_tiny_patch4_window7_224", dict(_SWIN, img_size=64)),
    "timm vit": ("vit_small_patch14_reg4_dinov2", _VIT | dict(init_values=1.0)),
    "timm fixed size": ("beit_base_patch16_224", _VIT),
}
TRANSFORMERS = {
    "hf resnet": ("resnet", dict(embedding_size=8, hidden_sizes=[8, 16, 16], depths=[1, 1, 1])),
    "hf swin": ("swin", _SWIN),
    "hf vit": ("vit", _HF_VIT | dict(intermediate_size=32)),
    "hf registers": ("dinov2_with_registers", _HF_VIT),
}
KINDS = [*TIMM, *TRANSFORMERS]
MEAN, STD = [0.2, 0.4, 0.6], [0.5, 0.25, 0.2]


def publish(kind, folder):
    """Save a model with its classifier in ``folder``, and return it."""
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    if kind in TIMM:
        name, settings = TIMM[kind]
        model = timm.create_model(name, **settings)
        config = dict(
            architecture=name, model_args=settings, pretrained_cfg=dict(mean=MEAN, std=STD)
        )
        (folder / "config.json").write_text(json.dumps(config))
        save_file(model.state_dict(), folder / "model.safetensors")
        return model.eval()
    name, settings = TRANSFORMERS[kind]
    config = transformers.AutoConfig.for_model(name, **settings)
    model = transformers.AutoModelForImageClassification.from_config(config)
    model.save_pretrained(folder)
    statistics = dict(image_mean=MEAN, image_std=STD)
    (folder / "preprocessor_config.json").write_text(json.dumps(statistics))
    return model.base_model.eval()
