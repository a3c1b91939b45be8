"""The data sets, models and predictions on which commands are timed. Each is made once."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dfq_mm.benchmark.commands.children import THIS_CHECKOUT, run_python
from dfq_mm.benchmark.scoring import EXTENT_MM, ORGANS, SHAPE, phantom
from dfq_mm.data.storage.records import digest
from dfq_mm.data.synthetic import images, make_sites
from dfq_mm.data.synthetic.sites import SITES, save_volume

#: The unseen sites of the pictures and of the other data sets.
LAST_DOMAIN, LAST_SITE = f"Domain{SITES}", f"Site{SITES}"


def command(*arguments: object) -> list[object]:
    """Python's arguments for a ``dfq-mm`` command."""
    return ["-m", "dfq_mm", *arguments]


def training(config: str, sites: Path, target: str, steps: int, out: object) -> list[object]:
    """From scratch, so that nothing is downloaded."""
    data = ("--data-root", sites, "--target-site", target, "--work-dir", out)
    return command("train", config, *data, "--max-iters", steps, "--pretrained", "none")


@dataclass(frozen=True)
class Sizes:
    """``pictures`` and ``tiles`` are for each site, and ``steps`` train the models that predict."""

    pictures: int = 125
    tiles: int = 60
    pixels: int = 128
    volume: tuple[int, int, int] = SHAPE
    steps: int = 40


QUICK = Sizes(pictures=10, tiles=6, pixels=32, volume=(10, 128, 128), steps=2)


@dataclass(frozen=True)
class Inputs:
    """Under ``folder``. The checkout ``trainer`` trains the models, which both have to open."""

    folder: Path
    sizes: Sizes
    trainer: Path

    def _made(self, name: str, make: Callable[[Path], object]) -> Path:
        path = self.folder / digest(repr(self.sizes), 8) / name
        if not (finished := path.with_suffix(".finished")).exists():
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir(parents=True)
            make(path)
            finished.touch()
        return path

    def _output(self, name: str, arguments: list[object], checkout: Path = THIS_CHECKOUT) -> Path:
        """The folder in which a command has run."""
        name = f"{name}-{digest(str(self.trainer), 8)}"
        return self._made(name, lambda path: run_python(arguments, checkout, path))

    def _trained(self, sites: Path, target: str, config: str = "auto", *options: str) -> Path:
        arguments = [*training(config, sites, target, self.sizes.steps, "run"), *options]
        return self._output(f"{sites.name}-run", arguments, self.trainer) / "run"

    def _sites(self, kind: str, count: int, size: int) -> Path:
        return self._made(
            f"{kind}-{count}", lambda path: make_sites(kind, path, cases_per_site=count, size=size)
        )

    def pictures(self, scale: int) -> Path:
        return self._sites("fundus", self.sizes.pictures * scale, self.sizes.pixels)

    def picture_run(self, scale: int) -> Path:
        return self._trained(self.pictures(scale), LAST_DOMAIN)

    def picture_masks(self, scale: int) -> Path:
        """As predicted for the last site."""
        scans = sorted((self.pictures(scale) / LAST_DOMAIN).glob("*/ROIs/image"))
        arguments = command("predict", self.picture_run(1), *scans, "--out", "masks")
        return self._output(f"masks-{scale}", arguments) / "masks"

    def labelled_pictures(self, count: int) -> Path:
        """Other patients of the last site."""

        def make(path: Path) -> None:
            size = self.sizes.pixels
            every_site = make_sites("fundus", path / "all", cases_per_site=count, size=size, seed=1)
            for kind in ("image", "mask"):
                for part in (every_site / LAST_DOMAIN).glob(f"*/ROIs/{kind}"):
                    shutil.copytree(part, path / "site" / f"{kind}s", dirs_exist_ok=True)

        return self._made(f"labelled-{count}", make) / "site"

    def tiles(self) -> Path:
        return self._sites("histology", self.sizes.tiles, self.sizes.pixels // 2)

    def livers(self) -> Path:
        return self._sites("ct", 4, self.sizes.pixels // 2)

    def liver_scan(self) -> Path:
        return min((self.livers() / LAST_SITE / "images").iterdir())

    def liver_checkpoint(self) -> Path:
        return self._trained(self.livers(), LAST_SITE) / "best.pth"

    def liver_onnx(self) -> Path:
        arguments = command("export", self.liver_checkpoint(), "--out", "model.onnx")
        return self._output("onnx", arguments) / "model.onnx"

    def liver_nnunet(self) -> Path:
        """One fold in 3D, as stock nnU-Net opens it."""
        options = ["--trainer", "nnUNetTrainerDeepAll", "--configuration", "3d_fullres"]
        options += ("--target-site", LAST_SITE, "--work-dir", "run")
        arguments = command("nnunet", "run", self.livers(), *options)
        folder = self._output("nnunet", [*arguments, "--max-iters", self.sizes.steps])
        model = next(folder.glob("run/nnUNet_results/*/*/plans.json")).parent
        return self._output("stock", command("nnunet", "export", model, "--out", "model")) / "model"

    def wide_livers(self) -> Path:
        """Two scans, named for nnU-Net, each of four abdomens so that they take several patches."""

        def make(path: Path) -> None:
            for site in range(2):
                image, _, spacing = images.ct(
                    site, self.sizes.pixels // 2, np.random.default_rng(1)
                )
                save_volume(path / f"scan{site}_0000.nii.gz", np.tile(image, (1, 2, 2)), spacing)

        return self._made("wide-livers", make)

    def body_scan(self) -> Path:
        """A CT with 104 organs."""
        return self._made("body", lambda path: _save_body(path, 0, self.sizes.volume)) / "images"

    def body_checkpoint(self) -> Path:
        """MiT-B0 with a class for each of those organs."""

        def make(path: Path) -> None:
            for seed in range(2 * SITES):
                shape = (24, self.sizes.pixels, self.sizes.pixels)
                _save_body(path / f"Site{seed % SITES + 1}", seed + 1, shape)

        classes = ["background", *(f"organ{n}" for n in range(1, ORGANS + 1))]
        options = [f"data.labels.classes=[{','.join(classes)}]", "data.labels.label_map=None"]
        options += (f"model.decode_head.num_classes={len(classes)}", "train_cfg.val_interval=1000")
        config = ("deepall_mit-b0_prostate-128", "--cfg-options", *options)
        return self._trained(self._made("bodies", make), LAST_SITE, *config) / "best.pth"


def _save_body(folder: Path, seed: int, shape: tuple[int, ...]) -> None:
    organs, spacing = phantom(shape)[1], tuple(EXTENT_MM / shape)
    hounsfield = np.arange(256, dtype=np.int16) * 37 % (ORGANS + 1) * 8 - 100
    noise = np.random.default_rng(seed).integers(-4, 4, shape, np.int16)
    save_volume(folder / "images" / f"body{seed}.nii.gz", hounsfield[organs] + noise, spacing)
    save_volume(folder / "masks" / f"body{seed}.nii.gz", organs, spacing)
