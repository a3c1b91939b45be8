"""Domain generalisation trainers for nnU-Net v2. Importing this package imports no torch."""

TRAINERS = (
    "nnUNetTrainerDeepAll",
    "nnUNetTrainerETTA",
    "nnUNetTrainerRDWT",
    "nnUNetTrainerETTA_RDWT",
    "nnUNetTrainerDG",
)
STOCK_TRAINER = "nnUNetTrainer"
