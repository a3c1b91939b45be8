"""Episodes: who is in one, the inner step, and embedding alignment."""
