"""Fitting in with OpenMMLab: its models, datasets and checkpoints, and fixes for its faults."""
