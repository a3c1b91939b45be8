# ETTA-SE on liver CT, as the paper prints it. form="authors" is their released code.
_base_ = ["../baselines/deepall_unet_liver.py"]

# With three source sites, that is 60 from each meta-train site and 60 meta-test.
train_dataloader = dict(sampler=dict(type="MixedTaskSampler"))
train_cfg = dict(type="EpisodicTrainLoop", form="printed")
