# ETTA-SE's optimiser and length.
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="Adam", lr=5e-5))
train_cfg = dict(type="EpisodicTrainLoop", max_iters=10000, val_interval=500)
