"""The shipped configs, for ``read_base()`` in mmengine's pure-Python style.

They stand apart from ``dfq_mm`` because mmengine up to 0.10.7 looks in site-packages for a package
that has its distribution's name, and an editable install is not there.
"""
