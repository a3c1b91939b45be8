_base_ = ["./segmentation.py"]

data = dict(
    data_root="data/vessels",
    target_site="STARE",
    # Patches and tiles, since a whole photograph at this size would lose the thin vessels.
    preprocessing=dict(size=64, long_side=384),
    labels=dict(classes=["background", "vessel"], label_map="binary"),
)
data_source = (
    "The retinal vessel sites are CHASE (Fraz et al. 2012), HRF (Budai et al. 2013), LESAV "
    "(Orlando et al. 2018) and STARE (Hoover et al. 2000). The layout is SITE/{images,masks}/."
)
