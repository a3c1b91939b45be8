# A plain ViT has one resolution. The pyramid adds a shallow map, which DFQ's queries take as their
# keys, and gives three blocks about the strides and the widths of MiT's deep stages.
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
        type="PretrainedEncoder",
        model_name="vit_small_patch14_dinov2.lvd142m",
        pretrained=True,
        out_indices=[3, 7, 11],
        frozen_stages=6,
        pyramid=dict(stem_channels=[32, 64], channels=[128, 320, 512], scales=[2, 1, 0.5]),
    ),
    decode_head=dict(
        type="DFQHead",
        in_index=[1, 2, 3, 4],
        in_channels=[64, 128, 320, 512],
        channels=256,
        # The paper's sum would be several times the task's loss here.
        rdwt_reduction="relative",
    ),
    test_cfg=dict(mode="whole"),
)
