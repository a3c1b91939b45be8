# DFQ's optimiser. With no `end`, the decay follows the length of the run.
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="Adam", lr=5e-4, betas=(0.9, 0.99)))
param_scheduler = [dict(type="PolyLR", power=0.9, by_epoch=False)]
train_cfg = dict(type="SiteTrainLoop")
