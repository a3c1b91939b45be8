_base_ = ["./segmentation.py"]

data = dict(
    data_root="data/fundus",
    target_site="Domain4",
    preprocessing=dict(size=256),
    labels=dict(
        classes=["background", "rim", "cup"],
        label_map="fundus",
        structures=dict(disc=[1, 2], cup=[2]),
    ),
)
data_source = (
    "The fundus benchmark (Wang et al. 2020) is published at https://github.com/emma-sjwang/Dofe. "
    "Its layout is Domain1..Domain4/{train,test}/ROIs/{image,mask}/."
)
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="PreparePicture", scale=(256, 256)),
    dict(type="PackSegInputs"),
]
