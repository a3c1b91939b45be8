# Needs the hf extra.
_base_ = ["./robust_resnet18_fundus.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="HuggingFaceBackbone",
        model_name="facebook/dinov2-small",
        out_indices=[3, 6, 9, 12],
    ),
    decode_head=dict(in_channels=[384] * 4),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.05))))
