"""Files on disk: their kinds, atomic writes, tables, and the cache."""
