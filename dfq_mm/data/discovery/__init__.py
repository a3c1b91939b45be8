"""Telling from names and tables which files are cases, inputs or predictions."""
