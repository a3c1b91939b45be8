_base_ = ["./segmentation.py"]

data = dict(
    data_root="data/prostate",
    target_site="HK",
    preprocessing=dict(size=256, slices=3, normalization="minmax"),
    # Two sites label the gland's zones 1 and 2, and the others the whole gland 1.
    labels=dict(classes=["background", "prostate"], label_map={0: 0, 1: 1, 2: 1}),
)
data_source = (
    "The prostate benchmark (Liu et al. 2020) is published at https://liuquande.github.io/SAML/. "
    "Its layout is SITE/Case00.nii.gz with SITE/Case00_segmentation.nii.gz."
)
