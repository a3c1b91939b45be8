_base_ = ["./fundus.py"]

data = dict(preprocessing=dict(size=128))
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="PreparePicture", scale=(128, 128)),
    dict(type="PackSegInputs"),
]
