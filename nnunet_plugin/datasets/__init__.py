"""Writing nnU-Net's raw data sets and folds."""
