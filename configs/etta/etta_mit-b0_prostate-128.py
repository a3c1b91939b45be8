# ETTA-SE on the backbone and budget of deepall_mit-b0_prostate-128.
_base_ = ["../dfq/dfq_mit-b0_prostate-128.py"]

# The linear embedding is for sample alignment: see docs/methods.md.
model = dict(decode_head=dict(type="FusionHead", embedding_channels=32))
train_dataloader = dict(sampler=dict(type="MixedTaskSampler"))
train_cfg = dict(type="EpisodicTrainLoop")
