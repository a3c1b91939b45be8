"""The one predictor, what it says of its own results, and the files that it writes.

Nothing here needs a host. Each host's trained models are a ``Model``.
"""
