_base_ = ["./robust_resnet18_fundus.py"]

model = dict(
    backbone=dict(model_name="resnet50.a1_in1k"),
    decode_head=dict(in_channels=[256, 512, 1024, 2048]),
)
