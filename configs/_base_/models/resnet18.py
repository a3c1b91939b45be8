model = dict(
    type="EncoderDecoder",
    data_preprocessor=dict(
        type="SegDataPreProcessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        size_divisor=1,
    ),
    backbone=dict(
        type="TIMMBackbone",
        model_name="resnet18.a1_in1k",
        pretrained=True,
        out_indices=[1, 2, 3, 4],
    ),
    decode_head=dict(type="FusionHead", in_channels=[64, 128, 256, 512], channels=128),
    test_cfg=dict(mode="whole"),
)
