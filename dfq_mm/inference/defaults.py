"""Defaults that the signatures of ``dfq_mm``'s functions show, without importing torch."""

BATCH_SIZE = 16
FINETUNE_STEPS, FINETUNE_FOLDS = 150, 3
