"""One module a file format, behind ``dfq_mm.data.scans``."""
