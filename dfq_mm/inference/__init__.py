"""All that comes after training: predicting, the review, adaptation, fine-tuning and export.

Nothing here needs a host. Each host's trained models are a ``TrainedModel``.
"""
