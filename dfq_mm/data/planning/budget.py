"""How much a run may compute, and how many steps that buys."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dfq_mm.data.errors import check_choice

BUDGETS = ("quick", "full")
# GPU memory: twice what a U-Net of width 32 keeps for its backward pass.
_BYTES_PER_PIXEL = 9000
#: Fewer steps do not teach a new decoder, however large the encoder is.
LEAST_STEPS = 300


@dataclass(frozen=True)
class Budget:
    """The largest input, batch and length of a run.

    Attributes:
        side: of the input of a U-Net from scratch.
        convolutional_side: the same, with an encoder that begins by halving its input.
        patches: along the side of a plain ViT's input.
        width: of the decoder's finest stage.
        work: the most multiply-adds in training.
        passes: over the source cases, for one structure, if ``work`` allows them.
        small_set_steps: what a data set gets whose ``passes`` take fewer.
        scan_pixels: the most in a whole resampled scan.
        scan_work: the most multiply-adds in predicting one scan from its mirror images too.
        scoring_work: the same for as many scans as the sources have, which is about what a run
            scores. The target site's own number must not reach the plan.
    """

    side: int
    convolutional_side: int
    patches: int
    batch: int
    width: int
    work: float
    passes: int
    small_set_steps: int
    scan_pixels: float
    scan_work: float
    scoring_work: float

    def steps(self, inputs: float, outputs: int, batch: int, step_work: float) -> tuple[int, bool]:
        """The steps for so many ``inputs`` and structures, and whether the budget cuts them."""
        wanted = max(self.passes * inputs * math.sqrt(outputs) / batch, self.small_set_steps)
        affordable = max(self.work / step_work, LEAST_STEPS)
        return 50 * round(min(wanted, affordable) / 50), affordable < wanted


_QUICK = Budget(
    side=48,
    convolutional_side=96,
    patches=12,
    batch=12,
    width=16,
    # One core with bf16 does about 1e11 multiply-adds a second, so these take it eight minutes.
    work=47e12,
    passes=60,
    small_set_steps=1000,
    scan_pixels=4e6,
    scan_work=5e11,
    scoring_work=30e12,
)
_FULL_ON_CPU = replace(
    _QUICK,
    side=96,
    convolutional_side=128,
    patches=16,
    work=5 * _QUICK.work,
    passes=200,
    small_set_steps=3000,
    scan_pixels=16e6,
    scan_work=5e12,
    scoring_work=5 * _QUICK.scoring_work,
)


def named_budget(name: str, gpu_bytes: int = 0) -> Budget:
    """``quick`` is the same on every machine, and ``full`` grows with a GPU's memory."""
    check_choice("The budget", name, BUDGETS)
    if name == "quick":
        return _QUICK
    if not gpu_bytes:
        return _FULL_ON_CPU
    side, patches = (192, 20) if gpu_bytes > 6 << 30 else (144, 16)
    return replace(
        _FULL_ON_CPU,
        side=side,
        convolutional_side=side * 4 // 3,
        patches=patches,
        batch=int(np.clip(gpu_bytes / 2 / (_BYTES_PER_PIXEL * side**2), 4, 32)),
        width=32,
        work=100 * _QUICK.work,
        scan_pixels=200e6,
        scan_work=2e14,
        scoring_work=100 * _QUICK.scoring_work,
    )
