# Several labels a case, as chest radiographs have. Copy this file and its base into one folder,
# fill in the findings, and run:
#     dfq-mm train my_config.py --data-root DIR --target-site NAME
_base_ = ["./own-data_classification.py"]

# The table's columns of findings, or the names in its label column. Any others are left out.
classes = ["Effusion", "Mass"]

data = dict(labels=dict(classes=classes, multi_label=True))
model = dict(
    head=dict(
        _delete_=True,
        type="MultiLabelLinearClsHead",
        in_channels=512,
        num_classes=len(classes),
        # positive_weights=[1, 4] would make each case with a mass count four times.
        loss=dict(type="FindingLoss"),
    )
)
# No flips, since a chest has sides.
train_cfg = dict(augmentations=["BigAug"])
