"""A report's tables: as data, built from a comparison, and as files."""
