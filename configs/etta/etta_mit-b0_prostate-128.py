# ETTA-SE on the network of deepall_mit-b0_prostate-128. An episode has as many images as its batch
# where the number of source sites divides the batch size, and otherwise a few fewer.
_base_ = ["../dfq/dfq_mit-b0_prostate-128.py"]

# No ReLU before the classifier: with one, sample alignment favours an empty mask.
model = dict(decode_head=dict(type="FusionHead", act_cfg=None))
train_dataloader = dict(sampler=dict(type="MixedTaskSampler"))
train_cfg = dict(type="EpisodicTrainLoop")
