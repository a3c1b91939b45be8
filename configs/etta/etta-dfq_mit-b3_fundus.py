# Both papers together: DFQ's network and losses, trained in ETTA-SE's episodes.
_base_ = ["../dfq/dfq_mit-b3_fundus.py"]

train_dataloader = dict(sampler=dict(type="MixedTaskSampler"))
train_cfg = dict(type="EpisodicTrainLoop")
