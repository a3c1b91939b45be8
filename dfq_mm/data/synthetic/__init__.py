"""Generated multi-site data sets, for the demo and for tests. They show no real anatomy."""

from dfq_mm.data.synthetic.sites import is_synthetic, make_sites

__all__ = ["is_synthetic", "make_sites"]
