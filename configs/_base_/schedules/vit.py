# The new parts learn fast, and the pretrained blocks at a fiftieth of that rate.
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1.5e-3, weight_decay=0.01),
    paramwise_cfg=dict(custom_keys={"backbone.encoder": dict(lr_mult=0.02)}),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, end=400, by_epoch=False),
    dict(type="CosineAnnealingLR", eta_min=0.0, begin=400, by_epoch=False),
]
train_cfg = dict(type="SiteTrainLoop", max_iters=4000, val_interval=250)
