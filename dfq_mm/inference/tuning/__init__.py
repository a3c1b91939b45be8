"""Training a model further at a new site: without labels, or on a few labelled cases."""
