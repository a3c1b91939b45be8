# A run of under a minute on a CPU, which is scored at its end.
_base_ = ["./adam_poly.py"]

optim_wrapper = dict(optimizer=dict(lr=2e-3))
train_cfg = dict(max_iters=200, val_interval=1000)
