"""A report's charts and pictures."""
