# All source sites pooled, with the settings of ETTA-SE's histology experiments.
_base_ = [
    "../_base_/models/alexnet.py",
    "../_base_/datasets/histology.py",
    "../_base_/schedules/etta.py",
    "../_base_/runtime.py",
]

model = dict(head=dict(num_classes=2))
train_dataloader = dict(batch_size=360)
train_cfg = dict(type="SiteTrainLoop")
