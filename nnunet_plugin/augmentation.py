"""``dfq_mm.core``'s appearance augmentations, on patches that nnU-Net has already augmented."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dfq_mm.core.augment import build_augmentations


class PatchAugmentation:
    """Built from a list of names or of ``{"type": NAME, ...}``, or from names joined by commas."""

    def __init__(self, steps: Any) -> None:
        if isinstance(steps, str):
            steps = [name.strip() for name in steps.split(",") if name.strip()]
        if not isinstance(steps, Sequence | None):
            raise ValueError(f'augmentations must be a list, such as ["GIN"], not {steps!r}')
        self.stack = build_augmentations(steps)
        if moving := [type(step).__name__ for step in self.stack.steps if step.moves_pixels]:
            raise ValueError(
                f"augmentations: {moving[0]} moves pixels, which nnU-Net's own rotation, scaling "
                "and mirroring already do. Take it out; the rest of BigAug is Intensity, Sharpness "
                "and Noise"
            )

    def __call__(self, data: Tensor, channels: int, sites: Sequence[str | None]) -> Tensor:
        """Change the first ``channels`` channels of a batch."""
        if not self.stack:
            return data
        # nnU-Net's patches are standardised, and the augmentations work in 0..1.
        images = data[:, :channels]
        axes = tuple(range(2, data.dim()))
        low = images.amin(axes, keepdim=True)
        span = (images.amax(axes, keepdim=True) - low).clamp(min=1e-6)
        numbers = torch.tensor([sites.index(site) for site in sites], device=data.device)
        changed, _ = self.stack((images - low) / span, None, numbers)
        return torch.cat([changed * span + low, data[:, channels:]], 1)
