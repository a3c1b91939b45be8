# A small U-Net, whose encoder is an ImageNet ResNet-18 without its last two stages.
_base_ = ["./resnet18.py"]

model = dict(
    backbone=dict(out_indices=[0, 1, 2]),
    decode_head=dict(type="UNetHead", in_channels=[64, 64, 128], channels=16, dropout_ratio=0.0),
)
