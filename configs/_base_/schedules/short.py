# A run of minutes on a CPU.
_base_ = ["./adam_poly.py"]

train_cfg = dict(max_iters=600, val_interval=100)
