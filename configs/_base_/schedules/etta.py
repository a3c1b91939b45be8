# ETTA-SE's optimiser. The loop's defaults are the paper's: see dfq_mm.core.EpisodeSettings.
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="Adam", lr=5e-5))
train_cfg = dict(type="EpisodicTrainLoop", max_iters=10000, val_interval=500)
