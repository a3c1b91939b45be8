# Each of the three datasets takes its settings from the config's `data` block.
custom_imports = dict(imports=["dfq_mm.cls"])
default_scope = "mmpretrain"

train_dataloader = dict(
    batch_size=16,
    sampler=dict(type="SiteBalancedSampler"),
    dataset=dict(type="MultiSiteClsDataset", part="train"),
)
_in_order = dict(batch_size=16, sampler=dict(type="DefaultSampler", shuffle=False))
val_dataloader = dict(dataset=dict(type="MultiSiteClsDataset", part="val"), **_in_order)
test_dataloader = dict(dataset=dict(type="MultiSiteClsDataset", part="test"), **_in_order)
val_evaluator = dict(type="CaseMetric")
test_evaluator = dict(type="CaseMetric")
del _in_order
