# ETTA-SE on epithelium and stroma, with the paper's settings.
_base_ = [
    "../_base_/models/alexnet.py",
    "../_base_/datasets/histology.py",
    "../_base_/schedules/etta.py",
    "../_base_/runtime.py",
]

model = dict(head=dict(num_classes=2))
# With three source sites, that is 120 from each meta-train site and 120 meta-test.
train_dataloader = dict(batch_size=360, sampler=dict(type="MixedTaskSampler"))
