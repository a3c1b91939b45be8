"""Training and prediction speed, beside stock mmsegmentation, in one run."""
