_base_ = ["./segmentation.py"]

data = dict(
    data_root="data/liver",
    target_site="LiTS",
    test_fraction=0.3,
    preprocessing=dict(size=128, normalization="window", window=(-200, 250)),
    labels=dict(
        classes=["background", "liver"],
        # LiTS labels tumours 2, which counts as liver. BTCV labels 13 organs, the liver as 6.
        label_map="binary",
        site_label_maps=dict(BTCV={6: 1, "other": 0}),
    ),
)
data_source = (
    "The paper's liver sites are BTCV, CHAOS, IRCAD and LiTS; docs/reproducing.md says where each "
    "is published. Unpack each into a folder of its name."
)
