# DoFE on the network and budget of deepall_unet_prostate.
_base_ = ["../baselines/deepall_unet_prostate.py"]

model = dict(decode_head=dict(type="DoFEHead"))
train_cfg = dict(methods=["DoFE"])
