"""ETTA-SE and RDWT trainers for nnU-Net v2."""
