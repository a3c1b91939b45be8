"""What a data set's files hold, read once and remembered, and the labels that this suggests."""
