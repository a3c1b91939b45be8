"""What the benchmarks share. Each host's own part is its ``benchmark``."""
