"""Timing whole commands on synthetic inputs, beside another checkout and nnU-Net."""
