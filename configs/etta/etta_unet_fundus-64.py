# ETTA-SE on the network and budget of deepall_unet_fundus-64.
_base_ = ["../baselines/deepall_unet_fundus-64.py"]

train_cfg = dict(methods=["ETTA"])
