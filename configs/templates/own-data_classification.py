# Copy this file anywhere, fill in the classes, and run:
#     dfq-mm train my_config.py --data-root DIR --target-site NAME

# The names of the class folders, or the values in the label column.
classes = ["benign", "malignant"]

data = dict(
    labels=dict(classes=classes),
    preprocessing=dict(size=224),
    data_root=None,
    target_site=None,
    test_fraction=0.0,
)
data_source = None
model = dict(
    type="ImageClassifier",
    data_preprocessor=dict(
        mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True
    ),
    backbone=dict(
        type="TIMMBackbone",
        model_name="resnet18.a1_in1k",
        pretrained=True,
        features_only=True,
        out_indices=[4],
    ),
    neck=dict(type="GlobalAveragePooling"),
    head=dict(type="BottleneckClsHead", in_channels=512, width=512, num_classes=len(classes)),
)
# This is ETTA-SE. "SiteTrainLoop" here and "SiteBalancedSampler" below are plain training.
train_cfg = dict(
    type="EpisodicTrainLoop", max_iters=2000, val_interval=100, augmentations=["Flip", "BigAug"]
)
train_dataloader = dict(
    batch_size=36,
    sampler=dict(type="MixedTaskSampler"),
    dataset=dict(type="MultiSiteClsDataset", part="train"),
)
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="Adam", lr=5e-5))

val_dataloader, test_dataloader = (
    dict(
        batch_size=16,
        sampler=dict(type="DefaultSampler", shuffle=False),
        dataset=dict(type="MultiSiteClsDataset", part=part),
    )
    for part in ("val", "test")
)
val_evaluator, test_evaluator = dict(type="CaseMetric"), dict(type="CaseMetric")
val_cfg, test_cfg = dict(type="ValLoop"), dict(type="TestLoop")
custom_imports = dict(imports=["dfq_mm.cls"])
default_scope, runner_type = "mmpretrain", "SiteRunner"
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50, log_metric_by_epoch=False),
    checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=500, max_keep_ckpts=2),
)
visualizer = dict(
    type="Visualizer",
    vis_backends=[dict(type="LocalVisBackend"), dict(type="TensorboardVisBackend")],
)
env_cfg = dict(cudnn_benchmark=True, dist_cfg=dict(backend="nccl"))
log_processor, randomness = dict(by_epoch=False), dict(seed=0)
