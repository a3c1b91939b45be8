"""The source sites' fingerprint, and the general rules that turn it into a plan."""
