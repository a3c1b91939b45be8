# MASF on the network and budget of deepall_resnet18_histology.
_base_ = ["../baselines/deepall_resnet18_histology.py"]

train_cfg = dict(methods=["MASF"])
