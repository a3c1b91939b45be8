_norm = dict(type="BN")
model = dict(
    type="EncoderDecoder",
    data_preprocessor=dict(
        type="SegDataPreProcessor", mean=[0.0] * 3, std=[255.0] * 3, bgr_to_rgb=True, size_divisor=1
    ),
    backbone=dict(
        type="UNet", base_channels=64, norm_cfg=_norm, upsample_cfg=dict(type="InterpConv")
    ),
    # A linear embedding before the classifier, as ETTA-SE's liver network has.
    decode_head=dict(
        type="FCNHead",
        in_channels=64,
        channels=64,
        num_convs=1,
        kernel_size=1,
        act_cfg=None,
        concat_input=False,
        dropout_ratio=0.0,
        loss_decode=dict(type="CrossEntropyDiceLoss"),
    ),
    test_cfg=dict(mode="whole"),
)
del _norm
