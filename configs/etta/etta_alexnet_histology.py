# ETTA-SE on epithelium and stroma, as the paper prints it. form="authors" is their released code.
_base_ = ["../baselines/deepall_alexnet_histology.py"]

# With three source sites, that is 120 from each meta-train site and 120 meta-test.
train_dataloader = dict(sampler=dict(type="MixedTaskSampler"))
train_cfg = dict(type="EpisodicTrainLoop", form="printed")
