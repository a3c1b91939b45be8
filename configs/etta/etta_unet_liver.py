# ETTA-SE on liver CT, with the paper's settings.
_base_ = [
    "../_base_/models/unet.py",
    "../_base_/datasets/liver.py",
    "../_base_/schedules/etta.py",
    "../_base_/runtime.py",
]

model = dict(decode_head=dict(num_classes=2))
# With three source sites, that is 60 from each meta-train site and 60 meta-test.
train_dataloader = dict(batch_size=180, sampler=dict(type="MixedTaskSampler"))
train_cfg = dict(augmentations=[dict(type="Flip", axes=[-1, -2])])
