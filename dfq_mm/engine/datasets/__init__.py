"""The multi-site datasets of both tasks, and the ``data`` block that describes them."""
