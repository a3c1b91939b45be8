"""What a checkpoint records beside its weights, read as data."""
