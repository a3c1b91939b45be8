_base_ = ["./classification.py"]

data = dict(
    data_root="data/histology",
    target_site="NCH",
    test_fraction=0.3,
    preprocessing=dict(size=224),
    labels=dict(classes=["epithelium", "stroma"]),
)
data_source = (
    "The paper's histology sites are VGH and NKI (Beck et al. 2011), IHC (Linder et al. 2012) and "
    "NCH (Kather et al. 2018); docs/reproducing.md says where each is published. The layout is "
    "SITE/{epithelium,stroma}/*.png."
)
