# ETTA-SE on the network and budget of deepall_resnet18_histology.
_base_ = ["../baselines/deepall_resnet18_histology.py"]

train_dataloader = dict(sampler=dict(type="MixedTaskSampler"))
train_cfg = dict(type="EpisodicTrainLoop")
