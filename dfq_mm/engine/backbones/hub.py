"""Backbones from the Hugging Face hub, for both hosts."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.model import BaseModule
from mmengine.registry import MODELS
from torch import Tensor
from torch.nn import functional as F

from dfq_mm.data.errors import InputError
from dfq_mm.engine.backbones.pretrained import LEAST_COVERAGE, REMEDY
from dfq_mm.engine.datasets.multi_site import plain


def _pretrained(model_class: Any, name: str, config: Any) -> Any:
    """transformers only warns of weights that it does not find. A few new norms are usual."""
    model, loading = model_class.from_pretrained(name, config=config, output_loading_info=True)
    sizes = {key: parameter.numel() for key, parameter in model.named_parameters()}
    share = 1 - sum(sizes.get(key, 0) for key in loading["missing_keys"]) / sum(sizes.values())
    if share < LEAST_COVERAGE:
        raise InputError(
            f"{name} holds only {share:.0%} of the weights of a {model_class.__name__}, and lacks "
            f"{min(loading['missing_keys'])}. Check model_name. {REMEDY}"
        )
    return model


@MODELS.register_module()
class HuggingFaceBackbone(BaseModule):
    """Any model that ``transformers.AutoBackbone`` serves, such as ``facebook/dinov2-small``.

    A plain vision transformer gets its input resized to a whole number of patches.

    Args:
        model_name: a name on the hub, or a folder.
        out_indices: the stages to return, as transformers counts them.
        pretrained: off builds the architecture alone.
        architecture: the model's own config. ``SiteRunner`` fills it in, so that a checkpoint
            loads without the hub.
    """

    def __init__(
        self,
        model_name: str,
        out_indices: Sequence[int],
        pretrained: bool = True,
        architecture: Mapping[str, Any] | None = None,
        init_cfg: Any = None,
    ) -> None:
        super().__init__(init_cfg)
        from transformers import MODEL_FOR_BACKBONE_MAPPING, AutoConfig

        if architecture is None:
            config = AutoConfig.from_pretrained(model_name, trust_remote_code=False)
        else:
            settings = plain(architecture)
            config = AutoConfig.for_model(settings.pop("model_type"), **settings)
        unneeded = ("id2label", "label2id", "out_features", "out_indices", "auto_map")
        self.architecture = {
            key: value
            for key, value in config.to_dict().items()
            if key not in unneeded and not key.startswith("_")
        }
        config.out_indices = list(out_indices)
        # AutoBackbone.from_pretrained asks the hub about the name, even when it is a folder.
        model_class: Any = MODEL_FOR_BACKBONE_MAPPING[type(config)]
        # transformers 5 keeps the checkpoint's own precision, in which small updates are lost.
        self.hub_model = (
            _pretrained(model_class, model_name, config) if pretrained else model_class(config)
        ).float()
        for name, parameter in self.hub_model.named_parameters():
            # Only masked pretraining uses it, and DDP waits for every gradient.
            parameter.requires_grad_(not name.endswith("mask_token"))
        patch = getattr(config, "patch_size", None)
        self.patch_size = patch if isinstance(patch, int) else 1

    def init_weights(self) -> None:
        """transformers has initialised or loaded the weights; only ``init_cfg`` may change them."""
        if self.init_cfg:
            super().init_weights()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        size = [
            max(round(side / self.patch_size), 1) * self.patch_size for side in images.shape[2:]
        ]
        if size != list(images.shape[2:]):
            images = F.interpolate(images, size, mode="bilinear", align_corners=False)
        return tuple(self.hub_model(images).feature_maps)
