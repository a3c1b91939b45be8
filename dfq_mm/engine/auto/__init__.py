"""``auto``: a plan of the source sites, as an ordinary config."""
