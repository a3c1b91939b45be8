# The recommended recipe, on the network and budget of deepall_mit-b0_prostate-128.
_base_ = ["../dfq/dfq_mit-b0_prostate-128.py"]

model = dict(decode_head=dict(type="FusionHead"))
train_cfg = dict(augmentations=["Flip", dict(type="BigAug", colour=False)])
custom_hooks = [dict(type="FlipAveragingHook")]
