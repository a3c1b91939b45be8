"""A whole run in one folder, and what reads one."""
