"""The case table, layouts, readers, splits, the prepared cache and synthetic sites."""
