# The inputs are scaled to -1..1, as in DFQ's released code. The weights were trained on ImageNet's
# mean and std.
# The other sizes of MiT change embed_dims, num_layers, the weights and the head's in_channels.
model = dict(
    type="EncoderDecoder",
    data_preprocessor=dict(
        type="SegDataPreProcessor",
        mean=[127.5] * 3,
        std=[127.5] * 3,
        bgr_to_rgb=True,
        size_divisor=1,
    ),
    backbone=dict(
        type="MixVisionTransformer",
        embed_dims=32,
        num_layers=[2, 2, 2, 2],
        num_heads=[1, 2, 5, 8],
        drop_path_rate=0.1,
        init_cfg=dict(
            type="Pretrained",
            checkpoint="https://download.openmmlab.com/mmsegmentation/v0.5/pretrain/segformer/"
            "mit_b0_20220624-7e0fe6dd.pth",
        ),
    ),
    decode_head=dict(type="DFQHead", in_channels=[32, 64, 160, 256], channels=128),
    test_cfg=dict(mode="whole"),
)
