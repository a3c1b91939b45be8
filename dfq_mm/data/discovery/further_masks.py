"""Masks that add to the name of another, such as ``x_mask_1`` beside ``x_mask``."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from dfq_mm.data.discovery.listing import Entry, Place
from dfq_mm.data.names import examples, fold, natural_key

MASK_WORDS = "segmentation|seg|masks?|labels?|gt"
_AFTER_MASK_WORD = re.compile(
    rf"(?P<case>.+)(?P<word>[-_. ](?:{MASK_WORDS}))(?P<rest>[0-9]+|[-_. ].+)", re.IGNORECASE
)
_NUMBERED = re.compile(r"(?P<case>.+?)(?P<word>)(?P<rest>[-_ ]+\(?[0-9]{1,2}\)?)")
_NUMBER = re.compile(r"[-_. ]*\(?[0-9]+\)?")


@dataclass(frozen=True)
class FurtherMasks:
    """For each image, the masks of further lesions; and those that may be anything else."""

    lesions: dict[Entry, list[Entry]] = field(default_factory=lambda: defaultdict(list))
    doubtful: dict[Entry, list[Entry]] = field(default_factory=lambda: defaultdict(list))

    @property
    def entries(self) -> set[Entry]:
        return {
            mask for masks in (*self.lesions.values(), *self.doubtful.values()) for mask in masks
        }

    def problems(self) -> Iterator[str]:
        for image, masks in self.doubtful.items():
            yield (
                f"{image.path} has further masks, {examples([mask.path for mask in masks], 8)}: "
                f"merge them into one label map or, if each is an organ, put them in a folder "
                f"masks/{image.stem}/"
            )


def further_masks(
    images: list[Entry], pairs: Mapping[Entry, Entry], spare: list[Entry]
) -> FurtherMasks:
    """Find them among the ``spare`` entries, which are in none of the ``pairs`` of image and mask.

    Only a number after the whole name of an image's mask means a further lesion, as in BUSI.
    """
    by_place: dict[Place, Entry] = {image.place(): image for image in images}
    found = FurtherMasks()
    for entry in sorted(spare, key=lambda entry: natural_key(entry.stem)):
        match = entry.role != "image" and _AFTER_MASK_WORD.fullmatch(entry.stem)
        match = match or (entry.role == "mask" and _NUMBERED.fullmatch(entry.stem))
        if not match or not (image := by_place.get(entry.place(match["case"]))):
            continue
        first = pairs.get(image)
        follows = (
            first and match["word"] and fold(first.stem) == fold(match["case"] + match["word"])
        )
        is_lesion = follows and _NUMBER.fullmatch(match["rest"])
        (found.lesions if is_lesion else found.doubtful)[image].append(entry)
    return found
