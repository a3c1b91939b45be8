"""What every host's test of outcome shares: the methods, and sites with a small structure."""

from dataclasses import dataclass

import numpy as np
import torch

from dfq_mm.core import Method

#: How far a method may fall behind plain training, in Dice or accuracy from 0 to 1.
MARGIN = 0.1
METHODS = {
    "ETTA": "ETTA",
    "authors": dict(type="ETTA", form="authors"),
    **{name: name for name in ("MLDG", "RDWT", "MixStyle", "DSU", "SWAD")},
}
#: Those that suit a classifier too, those that leave the network as it is, and those with a head.
CLASSIFYING_RIVALS = ("MASF", "JiGen", "Epi-FCR", "MetaReg")
RIVALS = (*CLASSIFYING_RIVALS, "SAML", "FedDG", "RAM-DSIR", "SLAug")
HEADS = {"DoFE": "DoFEHead", "DCAC": "DCACHead"}
PRINTED = dict(type="ETTA", form="printed")
#: A method that composes the batch changes the weights by that alone, so look for a term too.
TERMS = {
    **dict.fromkeys(("ETTA", "authors"), "sample_alignment"),
    "MLDG": "meta_test",
    "MASF": "class_relations",
    "Epi-FCR": "task_extractor",
    "MetaReg": "penalty",
    "SAML": "compactness",
    "FedDG": "contrast",
    # Likewise for a method that comes with another head.
    "DoFE": "site",
    "DCAC": "task_site",
}
SIDE = 24
_CONTRAST_AND_OFFSET = {"A": (0.35, 0.4), "B": (0.45, 0.45), "C": (0.3, 0.5), "D": (0.4, 0.42)}
SITES = tuple(_CONTRAST_AND_OFFSET)


class Idle(Method):
    """Trains as a host that ignored its methods would."""


@dataclass
class Outcome:
    """A run's score at the unseen site, its last weights as one vector, and its log."""

    score: float
    weights: torch.Tensor
    log: str

    def shows_work_of(self, name, plain):
        logged = name not in TERMS or f"loss_{TERMS[name]}" in self.log
        return logged and not torch.equal(self.weights, plain.weights)


def spot(site, rng, sign=1):
    """A noisy picture in 0..1, and its mask: a disc on 5% of the pixels, with a core on 1%."""
    contrast, offset = _CONTRAST_AND_OFFSET[site]
    centre = rng.uniform(5, SIDE - 5, (2, 1, 1))
    distance = np.linalg.norm(np.indices((SIDE, SIDE)) - centre, axis=0)
    mask = (distance < 3).astype(np.uint8) + (distance < 1.5)
    signal = sign * contrast * np.choose(mask, [0, 0.8, 1.2])
    return (offset + signal + rng.normal(0, 0.05, mask.shape)).clip(0, 1), mask
