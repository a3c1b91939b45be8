# Table III, second row: episodic training alone, which is MLDG.
_base_ = ["./etta_alexnet_histology.py"]

train_dataloader = dict(sampler=dict(held_out_share=1.0))
train_cfg = dict(sample_weight=0.0, prototype_weight=0.0)
