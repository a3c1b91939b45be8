"""A folder that nnU-Net trained, as a model for ``dfq-mm predict``. Its files are read as data."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from scipy import special

from dfq_mm.data.discovery.channels import numbered_channels
from dfq_mm.data.discovery.nnunet_raw import raw_labels
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.scans import Scan
from dfq_mm.data.storage.records import load_object
from dfq_mm.inference.models import Model
from dfq_mm.inference.networks import chosen_device, weights_digest
from dfq_mm.inference.reference import Reference, ranges_of
from dfq_mm.metrics.protocols import get_protocol
from nnunet_plugin.checkpoints import load_checkpoint
from nnunet_plugin.runs.stored_files import read_checked

_PICTURE_SPACING = 999


def build_network(plans: PlansManager, configuration: Any, description: Mapping[str, Any]) -> Any:
    """The network of a configuration, without deep supervision."""
    return get_network_from_plans(
        configuration.network_arch_class_name,
        configuration.network_arch_init_kwargs,
        configuration.network_arch_init_kwargs_req_import,
        len(description["channel_names"]),
        plans.get_label_manager(description).num_segmentation_heads,
        allow_init=False,
        deep_supervision=False,
    )


def _labels(description: Mapping[str, Any]) -> LabelScheme:
    """With regions, the classes are in the order in which they are painted."""
    stored = LabelScheme.from_dict(raw_labels(description))
    order = description.get("regions_class_order")
    origin = description.get("dfq_mm", {}).get("origin", {}).get("labels", {})
    if list(origin.get("classes", ())) == list(stored.classes) and order in (
        None,
        sorted(order or ()),
    ):
        return LabelScheme.from_dict(origin)
    if not order:
        return stored
    values = stored.encode(np.arange(len(stored.classes)), picture=False).tolist()
    old = [0, *(values.index(value) for value in order)]
    structures = {
        n: [old.index(c) for c in own if c in old] for n, own in stored.structures.items()
    }
    classes = tuple(stored.classes[index] for index in old)
    return LabelScheme(classes, {values[c]: new for new, c in enumerate(old)}, structures)  # type: ignore[arg-type]


def _reference(folder: Path, description: Mapping[str, Any], pictures: bool) -> Reference:
    """nnU-Net records each case's spacing, but its size only after cropping."""
    spacings = load_object(folder / "dataset_fingerprint.json").get("spacings", ())
    # The axes are as stored, so they are taken for ours only where the slices come first.
    axial = not pictures and all(step[0] >= max(step[1:]) for step in spacings)
    measures = [{"pixel spacing": max(s[1:]), "slice spacing": s[0]} for s in spacings if axial]
    if pictures:
        kinds = ["a grey picture", "a colour picture"][
            : 1 + (len(description["channel_names"]) > 2)
        ]
    else:
        is_ct = str(description["channel_names"].get("0")).lower() == "ct"
        kinds = ["a CT volume" if is_ct else "a non-CT volume"]
    return Reference(kinds, ranges_of(measures))


class TrainedFolder(Model):
    """The mean of a folder's folds, through nnU-Net's own preprocessing and sliding window."""

    task = "segmentation"

    def __init__(self, folder: Path, checkpoints: Sequence[Path], device: str | None) -> None:
        description = read_checked(folder / "dataset.json")
        plans = PlansManager(read_checked(folder / "plans.json"))
        saved = [load_checkpoint(path) for path in checkpoints]
        configuration = plans.get_configuration(saved[0]["init_args"]["configuration"])
        if configuration.previous_stage_name:
            raise InputError(f"{folder} is a cascade's second stage. Use nnUNetv2_predict.")
        weights = [own["network_weights"] for own in saved]
        on = chosen_device(device)
        self._nnunet = nnUNetPredictor(
            perform_everything_on_device=on.type == "cuda", device=on, allow_tqdm=False
        )
        network = build_network(plans, configuration, description)
        mirrors = saved[0].get("inference_allowed_mirroring_axes")
        self._nnunet.manual_initialization(
            network, plans, configuration, weights, description, "nnUNetTrainer", mirrors
        )
        self._reader = str(plans.plans["image_reader_writer"])
        self._channels = len(description["channel_names"])
        self._pictures = "2D" in self._reader
        self.labels, self.protocol = _labels(description), get_protocol()
        self.regions = self._nnunet.label_manager.has_regions
        self.reference = _reference(folder, description, self._pictures)
        self.identity = weights_digest(*weights)

    @property
    def channel_names(self) -> Sequence[str]:
        return numbered_channels(self._channels)

    def prepare(self, scan: Scan) -> Scan:
        colour = scan.array.ndim > len(scan.shape)
        count = 3 if colour else 1 + len(scan.others)
        if scan.is_volume == self._pictures or count != self._channels:
            kinds = {False: "a picture", True: "a volume"}
            raise InputError(
                f"The model takes {kinds[not self._pictures]} of {self._channels} channels, and "
                f"{scan.path} is {kinds[scan.is_volume]} of {count}."
            )
        return scan

    def _as_read(self, scan: Scan) -> tuple[np.ndarray, Iterable[float]]:
        """``[C, Z, Y, X]`` and its spacing, as the plans' reader would give them."""
        arrays = [scan.array, *scan.others]
        if self._pictures:
            channels = np.moveaxis(scan.array, 2, 0) if scan.array.ndim == 3 else np.stack(arrays)
            return channels[:, None], (_PICTURE_SPACING, 1, 1)
        if "Reorient" in self._reader or scan.grid is None:
            return np.stack(arrays)[..., ::-1, ::-1], scan.spacing or (1, 1, 1)
        return np.stack([scan.grid.to_stored(a) for a in arrays]), scan.grid.voxel_size[::-1]

    def _as_scan(self, maps: np.ndarray, scan: Scan) -> np.ndarray:
        if self._pictures:
            return maps
        if "Reorient" in self._reader or scan.grid is None:
            return maps[..., ::-1, ::-1]
        return np.stack([scan.grid.to_canonical(own) for own in maps])

    def slices(
        self, prepared: Sequence[Scan], batch_size: int, flips: bool | None
    ) -> Iterator[np.ndarray]:
        self._nnunet.use_mirroring = flips is not False
        for scan in prepared:
            array, spacing = self._as_read(scan)
            with contextlib.redirect_stdout(io.StringIO()):
                _, maps = self._nnunet.predict_single_npy_array(
                    array.astype(np.float32),
                    {"spacing": list(map(float, spacing))},
                    save_or_return_probabilities=True,
                )
            for plane in self._as_scan(maps, scan).swapaxes(0, 1):
                chances = plane.astype(np.float32).clip(1e-7, 1 - 1e-7)
                yield special.logit(chances) if self.regions else np.log(chances)


def load_folder(path: str | Path, device: str | None = None) -> TrainedFolder:
    """Of a model's folder, of one of its folds, or of the work directory of ``nnunet run``."""
    path = Path(path)
    places = [path, path.parent] if path.name.startswith("fold_") else [path]
    places += [plans.parent for plans in path.glob("*/Dataset*/*/plans.json")]
    for folder in (place for place in places if (place / "plans.json").is_file()):
        folds = [path] if folder == path.parent else sorted(folder.glob("fold_*"))
        for name in ("checkpoint_final.pth", "checkpoint_best.pth"):
            if found := [fold / name for fold in folds if (fold / name).is_file()]:
                return TrainedFolder(folder, found, device)
    raise InputError(
        f"{path} is a folder, but not one that nnU-Net trained: that has plans.json and "
        "fold_N/checkpoint_final.pth. Nor does it hold a best.pth."
    )
