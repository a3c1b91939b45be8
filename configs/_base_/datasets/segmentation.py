# Each of the three datasets takes its settings from the config's `data` block.
custom_imports = dict(imports=["dfq_mm.seg"])
default_scope = "mmseg"

train_dataloader = dict(
    batch_size=16,
    sampler=dict(type="SiteBalancedSampler"),
    dataset=dict(type="MultiSiteSegDataset", part="train"),
)
_in_order = dict(batch_size=16, sampler=dict(type="DefaultSampler", shuffle=False))
val_dataloader = dict(dataset=dict(type="MultiSiteSegDataset", part="val"), **_in_order)
test_dataloader = dict(dataset=dict(type="MultiSiteSegDataset", part="test"), **_in_order)
val_evaluator = dict(type="CaseMetric")
test_evaluator = dict(type="CaseMetric")
del _in_order
# For mmseg.apis.inference_model. The config.py in a run's folder has the settings filled in.
test_pipeline = [
    dict(type=name) for name in ("LoadImageFromFile", "PreparePicture", "PackSegInputs")
]
