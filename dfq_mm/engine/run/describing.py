"""Giving a run's checkpoint the description of its training data that flags need."""

from pathlib import Path

from mmengine.dist import master_only
from mmengine.logging import print_log

from dfq_mm.data.errors import InputError
from dfq_mm.data.splits import Split
from dfq_mm.engine.predicting.trained import REFERENCE, amend_checkpoint, load_trained
from dfq_mm.inference.sources import describe_sources


@master_only
def describe_training_data(checkpoint: Path, split: Split) -> None:
    try:
        reference = describe_sources(load_trained(checkpoint), split.train, split.val)
    except InputError as error:
        print_log(f"The checkpoint gets no description of its training data: {error}", "current")
    else:
        amend_checkpoint(checkpoint, {REFERENCE: reference.to_dict()})
