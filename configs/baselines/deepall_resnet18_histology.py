# All source sites pooled, on timm's ImageNet ResNet-18.
_base_ = ["./deepall_alexnet_histology.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="TIMMBackbone",
        model_name="resnet18.a1_in1k",
        pretrained=True,
        features_only=True,
        out_indices=[4],
    ),
    neck=dict(type="GlobalAveragePooling"),
    head=dict(in_channels=512),
)
