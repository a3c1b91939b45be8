"""The sizes and the data of a check, and what its rows hand to each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from dfq_mm.data.synthetic import make_sites

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Size:
    """Of one model's data and training, and the Dice or the accuracy that it has to reach."""

    kind: str
    cases_per_site: int
    pixels: int
    steps: int
    least_score: float
    cfg_options: Sequence[str] = ()


@dataclass(frozen=True)
class Sizes:
    """``tuning_steps`` are of adapting and fine-tuning, and ``benchmark`` changes its workload."""

    models: Mapping[str, Size]
    tuning_steps: int
    benchmark: Mapping[str, Any] = field(default_factory=dict)


_VALIDATE_ONCE = ("train_cfg.val_interval=1000000", "default_hooks.checkpoint=None")
_SMALL_BATCH = "train_dataloader.batch_size=6"
_SHALLOW = ("model.backbone.num_layers=[1,1,1,1]", "model.decode_head.channels=32")
FULL = Sizes(
    {
        "auto": Size("ct", 6, 64, 400, 0.8),
        "classifier": Size("histology", 80, 64, 300, 0.8),
        # The paper's settings are made for pretrained weights, and learn slowly without.
        "dfq": Size("fundus", 24, 256, 250, 0.5, _VALIDATE_ONCE),
        "nnunet": Size("ct", 4, 32, 120, 0.7),
    },
    tuning_steps=30,
)
#: For a CPU. So few steps lower the loss, but reach no score worth asking for.
TINY = Sizes(
    {
        "auto": Size("ct", 3, 16, 12, 0, (*_VALIDATE_ONCE, _SMALL_BATCH)),
        "classifier": Size("histology", 16, 32, 12, 0, _VALIDATE_ONCE),
        "dfq": Size("fundus", 4, 32, 12, 0, (*_VALIDATE_ONCE, _SMALL_BATCH, *_SHALLOW)),
        "nnunet": Size("ct", 2, 16, 8, 0),
    },
    tuning_steps=2,
    benchmark=dict(backbone="b0", size=32, batch_size=3, workers=0)
    | dict(warm_up=1, blocks=1, block_steps=1, predicted_images=2),
)


@dataclass(frozen=True)
class Result:
    """What a row measured, and what is wrong with it. A training also leaves its ``model``."""

    measured: str
    faults: Sequence[str] = ()
    model: Path | None = None


@dataclass(frozen=True)
class Setting:
    """Where a check runs and writes, at what size, and whether nnU-Net compiles its network."""

    folder: Path
    device: "torch.device"
    sizes: Sizes
    compiles: bool = False

    def training_sites(self, name: str) -> Path:
        size, root = self.sizes.models[name], self.folder / name / "sites"
        return make_sites(size.kind, root, cases_per_site=size.cases_per_site, size=size.pixels)

    def new_cases(self, name: str) -> Path:
        """Other patients of the same sites."""
        size, root = self.sizes.models[name], self.folder / name / "new_cases"
        if not root.exists():
            count = max(size.cases_per_site // 8, 2)
            make_sites(size.kind, root, cases_per_site=count, size=size.pixels, seed=1)
        return root

    def scored(self, name: str, title: str, score: float) -> Result:
        least = self.sizes.models[name].least_score
        faults = [] if score >= least else [f"{title} is under {100 * least:.0f}"]
        return Result(f"{title} {100 * score:.1f}", faults)

    def learned(self, name: str, losses: Sequence[float], title: str, score: float) -> Result:
        """From the losses in order, of which the first and the last quarter are compared."""
        quarter, scored = max(len(losses) // 4, 1), self.scored(name, title, score)
        first, last = fmean(losses[:quarter]), fmean(losses[-quarter:])
        faults = [] if last < first else ["the loss did not fall"]
        measured = f"loss {first:.3f} to {last:.3f}, {scored.measured}"
        return Result(measured, [*faults, *scored.faults])
