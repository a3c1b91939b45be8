# Copy this file within configs/, fill in the classes, and run:
#     dfq-mm train configs/templates/my_config.py --data-root DIR --target-site NAME
_base_ = ["../etta/etta_resnet18_histology.py"]

# The names of the class folders, or the values in the label column.
classes = ["benign", "malignant"]

data = dict(labels=dict(classes=classes), data_root=None, target_site=None, test_fraction=0.0)
data_source = None
model = dict(head=dict(num_classes=len(classes)))
train_dataloader = dict(batch_size=36)
train_cfg = dict(max_iters=2000, val_interval=100, augmentations=["Flip", "BigAug"])
