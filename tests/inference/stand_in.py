"""A stand-in for a trained model, whose right answer is known."""

from dataclasses import dataclass, field

import numpy as np

from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.inference.tiled import TiledModel
from dfq_mm.metrics.protocols import Protocol, get_protocol


@dataclass
class Brightness(TiledModel):
    """Calls a pixel foreground if its first channel is bright, unless it is in the top row."""

    task: str = "segmentation"
    preprocessing: Preprocessing = field(default_factory=lambda: Preprocessing((6, 8), slices=3))
    labels: LabelScheme = field(default_factory=lambda: LabelScheme(("dark", "bright")))
    regions: bool = False
    protocol: Protocol = field(default_factory=get_protocol)
    calls: list = field(default_factory=list)

    def logits_and_features(self, images, batch_size, flips):
        return self.logits(images, batch_size, flips), None

    def logits(self, images, batch_size, flips):
        self.calls.append((len(images), flips))
        score = 10 * (images[:, 0] - 0.5)
        if self.task == "classification":
            score = score.mean(axis=(1, 2))
        else:
            score[:, 0] = -5
        return np.stack([score + 2, score - 2] if self.regions else [0 * score, score], axis=1)


def spot(column=2):
    array = np.zeros((6, 8), np.uint8)
    array[2:5, column : column + 2] = 255
    return array
