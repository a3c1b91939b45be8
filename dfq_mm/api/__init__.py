"""The functions that ``dfq_mm`` exports. Each imports torch or a host only when it needs them.

A function's signature and docstring are also its command's options and help.
"""
