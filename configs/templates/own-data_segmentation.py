# Copy this file anywhere, fill in the classes and the label map, and run:
#     dfq-mm train my_config.py --data-root DIR --target-site NAME
# `dfq-mm check DIR` lists your sites and the values in your masks.

# The background comes first.
classes = ["background", "organ"]
# From a value in the mask files to a class: {1: "liver", 2: "liver", "other": 0}, say.
# None reads the values as class indices, and 0/255 as two classes.
label_map = None

data = dict(
    labels=dict(classes=classes, label_map=label_map),
    # For volumes add slices=3. For MRI add normalization="percentile". CT gets the window
    # (-1000, 1000), and for soft tissue window=(-200, 250) has more contrast.
    preprocessing=dict(size=256),
)
model = dict(
    type="EncoderDecoder",
    data_preprocessor=dict(
        type="SegDataPreProcessor",
        mean=[116.0] * 3,
        std=[58.0] * 3,
        bgr_to_rgb=True,
        size_divisor=1,
    ),
    backbone=dict(type="TIMMBackbone", model_name="resnet18.a1_in1k", out_indices=[1, 2, 3, 4]),
    # "DFQHead" in place of "FusionHead" is DFQ.
    decode_head=dict(
        type="FusionHead", in_channels=[64, 128, 256, 512], channels=128, num_classes=len(classes)
    ),
    test_cfg=dict(mode="whole"),
)
# Where left and right do not matter, add "Flip". For volumes use dict(type="BigAug", colour=False).
# Add methods=["ETTA"] here for ETTA-SE.
train_cfg = dict(type="SiteTrainLoop", max_iters=4000, val_interval=250, augmentations=["BigAug"])
train_dataloader = dict(
    batch_size=18,
    sampler=dict(type="SiteBalancedSampler"),
    dataset=dict(type="MultiSiteSegDataset", part="train"),
)
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="Adam", lr=5e-4, betas=(0.9, 0.99)))
param_scheduler = [dict(type="PolyLR", power=0.9, by_epoch=False)]

val_dataloader, test_dataloader = (
    dict(
        batch_size=16,
        sampler=dict(type="DefaultSampler", shuffle=False),
        dataset=dict(type="MultiSiteSegDataset", part=part),
    )
    for part in ("val", "test")
)
val_evaluator, test_evaluator = dict(type="CaseMetric"), dict(type="CaseMetric")
val_cfg, test_cfg = dict(type="ValLoop"), dict(type="TestLoop")
custom_imports = dict(imports=["dfq_mm.seg"])
default_scope, runner_type = "mmseg", "SiteRunner"
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50, log_metric_by_epoch=False),
    checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=500, max_keep_ckpts=2),
)
visualizer = dict(type="Visualizer", vis_backends=[dict(type="TensorboardVisBackend")])
log_processor, randomness = dict(by_epoch=False), dict(seed=0)
