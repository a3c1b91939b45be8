"""The coded concepts that say what a segment is, from its name and DICOM's own lists."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from dfq_mm.data.names import fold

# Each category's context group of types (PS3.16, CID 7150). A later group wins a shared name.
_GROUPS = {
    "CID7193": "PhysicalObject",
    "CID7191": "Tissue",
    "CID7192": "AnatomicalStructure",
    "CID7194": "MorphologicallyAbnormalStructure",
}
# Names that the groups have, but that a label may well use for something else: a ventricle of the
# brain, the head of the pancreas, the wall of the bladder.
_AMBIGUOUS = {
    *("back", "background", "baffle", "calyx", "cast", "floor", "head", "hiatus", "laser", "media"),
    *("mold", "neck", "normal", "phantom", "sphere", "stripe", "ventricle", "wall"),
}
_SYNONYMS = {
    "bone": "bonetissue",
    "fat": "adiposetissue",
    "haemorrhage": "hemorrhage",
    "largebowel": "largeintestine",
    "metastasis": "neoplasmsecondary",
    "muscle": "muscletissue",
    "oedema": "edema",
    "oesophagus": "esophagus",
    "prostategland": "prostate",
    "smallbowel": "smallintestine",
    "thyroidgland": "thyroid",
    "tumor": "neoplasm",
    "tumour": "neoplasm",
    "urinarybladder": "bladder",
}
_SIDES = {"left": "Left", "l": "Left", "right": "Right", "r": "Right"}


@dataclass(frozen=True)
class Coding:
    """A segment's category and type, its side, and the organ in which a lesion lies."""

    category: Code
    type: Code
    side: Code | None = None
    organ: Code | None = None


@cache
def _concepts() -> dict[str, tuple[str, str]]:
    """Each type's context group and keyword, by the keyword in lower case."""
    return {
        keyword.lower(): (group, keyword)
        for group in _GROUPS
        for keyword in getattr(codes, group).dir()
        if keyword.lower() not in _AMBIGUOUS
    }


def _look_up(words: list[str]) -> Coding | None:
    name = "".join(words)
    for form in (name, name.removesuffix("s")):
        if concept := _concepts().get(_SYNONYMS.get(form, form)):
            group, keyword = concept
            category = getattr(codes.CID7150, _GROUPS[group])
            return Coding(category, getattr(getattr(codes, group), keyword))
    return None


def coding_of_name(name: str) -> Coding:
    """The codes of ``liver``, ``Kidney_L`` or ``liver tumour``; Tissue unless every word fits."""
    words = re.findall(r"[^\W_]+", fold(name))
    if coding := _look_up(words):
        return coding
    side = None
    for end in (0, -1):
        if len(words) > 1 and side is None and words[end] in _SIDES:
            side = getattr(codes.CID244, _SIDES[words.pop(end)])
    if coding := _look_up(words):
        return Coding(coding.category, coding.type, side)
    organ, lesion = _look_up(words[:-1]), _look_up(words[-1:])
    kinds = codes.CID7150.AnatomicalStructure, codes.CID7150.MorphologicallyAbnormalStructure
    if organ and lesion and (organ.category, lesion.category) == kinds:
        return Coding(lesion.category, lesion.type, side, organ.type)
    return Coding(codes.SCT.Tissue, codes.SCT.Tissue)


def coding_of_labels(stated: Mapping[str, Sequence[str]]) -> Coding:
    """From a class's ``codes``. A type alone takes the category that lists it, or Tissue."""
    type_code = Code(*stated["type"])
    if "category" in stated:
        return Coding(Code(*stated["category"]), type_code)
    listed = [name for group, name in _GROUPS.items() if type_code in getattr(codes, group)]
    return Coding(getattr(codes.CID7150, ["Tissue", *listed][-1]), type_code)
