"""What every host's test of outcome shares: the methods, and sites with a small structure."""

import numpy as np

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
SIDE = 24
_CONTRAST_AND_OFFSET = {"A": (0.35, 0.4), "B": (0.45, 0.45), "C": (0.3, 0.5), "D": (0.4, 0.42)}
SITES = tuple(_CONTRAST_AND_OFFSET)


def spot(site, rng, sign=1):
    """A noisy picture in 0..1, and its mask: a disc on 5% of the pixels, with a core on 1%."""
    contrast, offset = _CONTRAST_AND_OFFSET[site]
    centre = rng.uniform(5, SIDE - 5, (2, 1, 1))
    distance = np.linalg.norm(np.indices((SIDE, SIDE)) - centre, axis=0)
    mask = (distance < 3).astype(np.uint8) + (distance < 1.5)
    signal = sign * contrast * np.choose(mask, [0, 0.8, 1.2])
    return (offset + signal + rng.normal(0, 0.05, mask.shape)).clip(0, 1), mask
