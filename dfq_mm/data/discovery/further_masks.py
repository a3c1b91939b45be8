"""Masks that add to the name of another, such as ``x_mask_1`` beside ``x_mask``."""

import re
from collections.abc import Mapping

from dfq_mm.data.discovery.listing import Entry
from dfq_mm.data.names import fold, natural_key

MASK_WORDS = "segmentation|seg|masks?|labels?|gt"
_AFTER_MASK_WORD = re.compile(
    rf"(?P<case>.+)(?P<word>[-_. ](?:{MASK_WORDS}))(?P<rest>[0-9]+|[-_. ].+)", re.IGNORECASE
)
_NUMBERED = re.compile(r"(?P<case>.+?)(?P<word>)(?P<rest>[-_ ]+\(?[0-9]{1,2}\)?)")
_NUMBER = re.compile(r"[-_. ]*\(?[0-9]+\)?")


def further_masks(
    images: list[Entry], pairs: Mapping[Entry, Entry], spare: list[Entry]
) -> tuple[dict[Entry, list[Entry]], dict[Entry, list[Entry]]]:
    """By image, the masks of further lesions, and the further masks that may be anything else.

    They are among the ``spare`` entries, which are in none of the ``pairs`` of image and mask.
    Only a number after the whole name of an image's mask means a further lesion, as in BUSI.
    """
    by_place = {image.place(): image for image in images}
    lesions: dict[Entry, list[Entry]] = {}
    doubtful: dict[Entry, list[Entry]] = {}
    for entry in sorted(spare, key=lambda entry: natural_key(entry.stem)):
        match = entry.role != "image" and _AFTER_MASK_WORD.fullmatch(entry.stem)
        match = match or (entry.role == "mask" and _NUMBERED.fullmatch(entry.stem))
        if match and (image := by_place.get(entry.place(match["case"]))):
            first = fold(pairs[image].stem) if image in pairs else None
            follows = match["word"] and first == fold(match["case"] + match["word"])
            is_lesion = follows and _NUMBER.fullmatch(match["rest"])
            (lesions if is_lesion else doubtful).setdefault(image, []).append(entry)
    return lesions, doubtful
