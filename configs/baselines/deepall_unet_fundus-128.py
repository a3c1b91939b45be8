# All source sites pooled, with as many images a step as ETTA-SE's episode has.
_base_ = ["../etta/etta_unet_fundus-128.py"]

train_dataloader = dict(sampler=dict(type="SiteBalancedSampler"))
train_cfg = dict(
    _delete_=True,
    type="SiteTrainLoop",
    max_iters=1000,
    val_interval=100,
    augmentations=["EnlargeAndCrop", "BigAug"],
)
