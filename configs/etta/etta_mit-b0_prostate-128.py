# ETTA-SE on the network and budget of deepall_mit-b0_prostate-128.
_base_ = ["../dfq/dfq_mit-b0_prostate-128.py"]

model = dict(decode_head=dict(type="FusionHead"))
train_dataloader = dict(sampler=dict(type="MixedTaskSampler"))
train_cfg = dict(type="EpisodicTrainLoop")
