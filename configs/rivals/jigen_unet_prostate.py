# JiGen on the network and budget of deepall_unet_prostate.
_base_ = ["../baselines/deepall_unet_prostate.py"]

train_cfg = dict(methods=["JiGen"])
