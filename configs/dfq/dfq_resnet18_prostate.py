# DFQ on the encoder and budget of deepall_unet_prostate.
_base_ = ["../baselines/deepall_unet_prostate.py"]

model = dict(
    decode_head=dict(
        _delete_=True,
        type="DFQHead",
        in_channels=[64, 64, 128],
        channels=32,
        num_classes=2,
        shares=[0.03],
        mlp_ratio=2,
        pool_ratios=[4, 8],
    )
)
