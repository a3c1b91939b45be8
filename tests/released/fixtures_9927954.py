"""Tiny runs, predictions and a fine-tuned model, as release 9927954 left them. With this folder
copied into that release's checkout, this writes fixtures_9927954.tar.xz there:

python -m tests.released.fixtures_9927954

The layout is that of fixtures.py. Each data set is one that another rule would split or slice
otherwise, so a run that does not resume as it began ends elsewhere.
"""

import itertools
import shutil
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from PIL import Image

from tests.released import fixtures
from tests.released.fixtures import MIT, SHORT, SMALL_RESNET, run_command

ARCHIVE = Path(__file__).resolve().with_name("fixtures_9927954.tar.xz")
_SITES = "ABC"
_UNET = [
    "model.backbone.base_channels=2",
    "model.decode_head.in_channels=[2]",
    "model.decode_head.channels=2",
    "param_scheduler.0.end=2",
    "param_scheduler.1.begin=2",
]
_LOOP = "train_cfg.type=SiteTrainLoop"

#: The config, the data and the options of each half-finished run.
RUNS = {
    "auto": ("auto", "sagittal", _UNET),
    "auto-slices": ("auto", "slices", _UNET),
    "etta-rdwt": (
        "deepall_mit-b0_prostate-128",
        "sagittal",
        [*MIT, _LOOP, "train_cfg.methods=[ETTA,RDWT]"],
    ),
    "rdwt-hook": ("rdwt_hook.py", "slices", MIT),
    "rdwt-weight": ("rdwt_weight.py", "tiles", SMALL_RESNET),
}
#: Each model, and the scan whose probabilities ``expected/predicted-NAME`` holds.
MODELS = {
    "auto": ("finished/auto/best.pth", "sagittal/C/images/scanC0.nii.gz"),
    "auto-slices": ("finished/auto-slices/best.pth", "slices/C/images/Case20_slice00.png"),
    "finetuned": ("finished/finetuned/best.pth", "slices/C/images/Case20_slice00.png"),
}
#: Of ``finished/auto-slices`` on ``new/images``. ``finetuned`` learnt the first correction.
PREDICTIONS = "finished/predictions"
CORRECTED = ("Case90_slice00.png", "Case91_slice00.png")


def train_command(name, work_dir):
    config, data, options = RUNS[name]
    where = [f"--data-root={data}", "--target-site=C", f"--work-dir={work_dir}"]
    short = [option for option in SHORT if config != "auto" or not option.startswith("data.")]
    return ["train", config, *where, "--pretrained=none", "--cfg-options", *short, *options]


def nnunet_command(work_dir):
    return fixtures.nnunet_command(work_dir, ("sequences", "--target-site=C"))


def unpack(folder):
    """As if made in ``folder``: the records' absolute paths lead there."""
    fixtures.unpack(folder, ARCHIVE)
    for path in Path(folder).rglob("*"):
        if path.suffix in (".json", ".csv", ".py") or path.name == "last_checkpoint":
            path.write_bytes(path.read_bytes().replace(bytes(fixtures.WORKSHOP), bytes(folder)))
    return folder


def _disc(rng, slices=()):
    """An 8-bit image of 16 by 16, in few grey levels so that it packs well, and its mask."""
    radii = np.linalg.norm(np.indices((16, 16)) - rng.uniform(5, 11, (2, 1, 1)), axis=0)
    mask = np.broadcast_to(radii < rng.uniform(3, 5), (*slices, 16, 16))
    return (40 + 100 * mask + 16 * rng.integers(0, 4, mask.shape)).astype(np.uint8), mask


def _save(path, array, spacing=None):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if spacing is None:
        Image.fromarray(array.astype(np.uint8)).save(path)
    else:
        volume = sitk.GetImageFromArray(array.astype(np.int16))
        volume.SetSpacing(spacing)
        sitk.WriteImage(volume, path)


def _write_slices(rng, folder, patients, slices):
    """The names alone say which pictures are of one patient."""
    for patient, number in itertools.product(patients, range(slices)):
        image, mask = _disc(rng)
        name = f"Case{patient:02}_slice{number:02}.png"
        _save(f"{folder}/images/{name}", np.dstack([image, image // 2, image // 4]))
        _save(f"{folder}/masks/{name}", np.where(mask, 128, 255))


def _write_data():
    rng = np.random.default_rng(0)
    _write_slices(rng, "new", (90, 91, 92), 1)
    for index, site in enumerate(_SITES):
        is_source = site != "C"
        _write_slices(rng, f"slices/{site}", range(10 * index, 10 * index + 1 + 4 * is_source), 3)
        for case in range(8 if is_source else 2):
            for part, array in zip(("images", "masks"), _disc(rng, [6]), strict=True):
                path = f"sagittal/{site}/{part}/scan{site}{case}.nii.gz"
                _save(path, np.moveaxis(array, 0, -1), (4, 1, 1))
        for case in range(3 if is_source else 1):
            image, mask = _disc(rng, [2])
            volumes = {"t1": image, "t2": 255 - image, "flair": image // 2, "label": mask}
            for name, array in volumes.items():
                _save(f"sequences/{site}/case{site}{case}/{name}.nii.gz", array, (1, 1, 4))
        for label, count in (("epithelium", 3), ("stroma", 18 if is_source else 3)):
            for case in range(count):
                image, _ = _disc(rng)
                tile = np.dstack([image, image // 2, 255 - image if count == 3 else image])
                _save(f"tiles/{site}/{label}/{site}{label}{case}.png", tile)


def _write_predictions():
    model = MODELS["auto-slices"][0]
    run_command(["predict", model, "new/images", f"--out={PREDICTIONS}"])
    for name in CORRECTED:
        shutil.copy(f"new/masks/{name}", PREDICTIONS)
        if name == CORRECTED[0]:
            where = [f"--data-root={PREDICTIONS}", "--work-dir=finished/finetuned"]
            run_command(["finetune", model, *where, "--max-iters=2"])
    for name, (checkpoint, scan) in MODELS.items():
        out = f"--out=expected/predicted-{name}"
        run_command(["predict", checkpoint, scan, out, "--probabilities", "--no-review"])


def _write():
    from dfq_mm.engine.configs import load_config

    _write_data()
    config = load_config("rdwt_resnet18_histology")
    config.train_cfg.methods[0].weight = 1e-2
    config.dump("rdwt_weight.py")
    fixtures.write_runs(RUNS, train_command)
    for name in ("auto", "auto-slices"):
        run_command(train_command(name, f"finished/{name}"))
    _write_predictions()
    fixtures.write_nnunet_runs(nnunet_command)


if __name__ == "__main__":
    fixtures.write_archive(_write, ARCHIVE)
