"""Giving a run's checkpoint the description of its training data that flags need."""

from pathlib import Path

from dfq_mm.data.errors import InputError
from dfq_mm.data.splits import Split
from dfq_mm.display import warn
from dfq_mm.engine.checkpoints.files import amend_checkpoint
from dfq_mm.engine.predicting.trained import REFERENCE, load_trained
from dfq_mm.inference.sources import describe_sources


def describe_training_data(checkpoint: Path, split: Split) -> None:
    try:
        model = load_trained(checkpoint)
    except InputError as error:
        warn([f"`predict` will not take this checkpoint: {error}"])
        return
    reference = describe_sources(model, split.train, split.val)
    amend_checkpoint(checkpoint, {REFERENCE: reference.to_dict()})
