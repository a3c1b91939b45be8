# ETTA-SE on the network and budget of deepall_unet_vessels.
_base_ = ["../baselines/deepall_unet_vessels.py"]

train_cfg = dict(methods=["ETTA"])
