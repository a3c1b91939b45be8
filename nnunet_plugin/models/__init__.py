"""Folders that nnU-Net trained, by any trainer: opening, describing and handing them on."""
