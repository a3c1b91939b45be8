"""The training loop: samplers, feeds, the step, the fast path and the hooks on it."""
