# All source sites pooled, with as many images a step as ETTA-SE's episode has.
_base_ = ["../etta/etta_unet_liver.py"]

train_dataloader = dict(sampler=dict(type="SiteBalancedSampler"))
train_cfg = dict(type="SiteTrainLoop")
