"""``dfq-mm gpu-check``: all that the product does on a device, tried on synthetic sites."""
