"""What ``dfq-mm doctor`` finds out about an installation and its device."""
