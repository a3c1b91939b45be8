# DeepAll with low-frequency amplitudes mixed between the source sites (FedDG, RAM-DSIR).
_base_ = ["../dfq/dfq_mit-b0_fundus-128.py"]

model = dict(decode_head=dict(type="FusionHead"))
train_cfg = dict(augmentations=[dict(type="EnlargeAndCrop"), dict(type="AmplitudeMix")])
