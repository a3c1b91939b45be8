"""Fine-tuning a checkpoint on a few labelled cases of a new site."""
