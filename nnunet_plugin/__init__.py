"""Domain generalisation trainers for nnU-Net v2. Importing this package imports no torch."""

BASELINE_TRAINER = "nnUNetTrainerDeepAll"
TRAINERS = (
    BASELINE_TRAINER,
    "nnUNetTrainerETTA",
    "nnUNetTrainerRDWT",
    "nnUNetTrainerETTA_RDWT",
    "nnUNetTrainerDG",
)
STOCK_TRAINER = "nnUNetTrainer"
