"""Pretrained encoders: their weights, and backbones from the Hugging Face hub."""
