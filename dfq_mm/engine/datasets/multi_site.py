"""What the multi-site datasets of both tasks share."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar

import numpy as np
from mmengine.dataset import BaseDataset

from dfq_mm import __version__
from dfq_mm.data.case_facts.facts import read_facts
from dfq_mm.data.case_facts.planes import source_planes
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.hounsfield import share_hounsfield
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.oversampling import repeated_items
from dfq_mm.data.prepared import prepare_cases
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.splits import SPLIT_VERSION, Split, scored_cases, split_cases, spread_over_sites
from dfq_mm.data.storage.formats import is_picture
from dfq_mm.data.tiles import Origin, origins
from dfq_mm.engine.host.type_names import type_name

FORMAT_VERSION = 1
_FILE_LOADERS = ("LoadImageFromFile", "LoadAnnotations")


def plain(value: Any) -> Any:
    """A config value as built-in dicts and lists, which a safely loaded checkpoint can hold."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def without_file_loaders(pipeline: Sequence[Any]) -> list[Any]:
    """A pipeline without the steps that load files, which the prepared cache has replaced."""
    return [step for step in pipeline if type_name(step) not in _FILE_LOADERS]


def as_loaded(image: np.ndarray) -> np.ndarray:
    """RGB ``[C, H, W]`` in 0..1 as the hosts' loaders give it: BGR ``[H, W, C]`` in 0..255."""
    return np.ascontiguousarray(image[::-1].transpose(1, 2, 0)) * 255


def default_window(
    table: CaseTable, sources: Sequence[Case], *, masks: bool
) -> tuple[int, int] | None:
    """From air to bone, if the sources are CT, whose extremes move with padding and metal."""
    facts = read_facts(table.root, [c for c in sources if not is_picture(c.image)], masks=masks)
    units = [(case.site, scan.units[0]) for case, scan in facts.items() if len(scan.shape) == 3]
    return (-1000, 1000) if share_hounsfield(units) else None


@dataclass(frozen=True)
class SplitSettings:
    """Which cases train, validate and test; see ``dfq_mm.data.splits.split_cases``.

    ``test_only`` takes the target's test cases and nothing else, so the table needs no other site.
    """

    data_root: str
    target_site: str | None = None
    source_sites: Sequence[str] | None = None
    val_fraction: float = 0.1
    test_fraction: float = 0.0
    intra_site: bool = False
    split_seed: int = 0
    test_only: bool = False
    split_version: int = SPLIT_VERSION

    @classmethod
    def among(cls, settings: Mapping[str, Any]) -> "SplitSettings":
        """Pick these settings out of a dataset's config."""
        if settings.get("data_root") is None:
            raise InputError("no data set is named. Pass --data-root DIR, or set data.data_root.")
        known = {field.name for field in fields(cls)}
        chosen = {key: plain(value) for key, value in settings.items() if key in known}
        return cls(**{**chosen, "data_root": str(chosen["data_root"])})

    def apply(self, table: CaseTable) -> Split:
        target = None if self.target_site is None else str(self.target_site)
        if str(target).lower() == "none" and target not in table.sites:
            target = None
        if self.test_only and target is not None and not self.intra_site:
            site = table.find_site(target)
            cases = scored_cases(
                table,
                site,
                test_fraction=self.test_fraction,
                seed=self.split_seed,
                version=self.split_version,
            )
            return Split((), (), tuple(cases), (), site)
        # A config parser reads a site called 3 as a number, and a list of one as its item.
        sources = self.source_sites
        if isinstance(sources, str | int):
            sources = [sources]
        return split_cases(
            table,
            target,
            source_sites=None if sources is None else [str(site) for site in sources],
            val_fraction=self.val_fraction,
            test_fraction=self.test_fraction,
            intra_site=self.intra_site,
            seed=self.split_seed,
            version=self.split_version,
        )


class MultiSiteDataset(BaseDataset):
    """One part of a case table, read from the prepared cache. An item is a picture or a slice.

    Where the preprocessing tiles, a training item is a random patch, and any other item a tile.
    Images enter the pipeline as the hosts' loaders give them: BGR, from 0 to 255.

    Args:
        part: ``"train"`` or ``"val"`` of the source sites, or ``"test"`` of the target site.
        preprocessing: the fields of ``dfq_mm.data.preprocessing.Preprocessing``.
        labels: the fields of ``dfq_mm.data.labels.LabelScheme``.
        pipeline: host transforms. The files are already loaded, so steps that load are skipped.
        empty_slices: off trains only on items whose mask has some foreground.
        foreground_share: of the patches, those that are moved on to a structure.
        max_cases: takes a fixed sample of the part, spread over its sites, to watch a run by.
            ``dfq-mm train`` takes all the cases if it selects a checkpoint on them.
        test_mode, lazy_init: as in ``BaseDataset``.
        rare_classes: the names of a mask's classes whose items are repeated in training, until at
            each site about ``rare_share`` of the inputs show one. Their patches lie on the class.
        **split: the fields of ``SplitSettings``, the same for all three parts.
    """

    task: ClassVar[str]
    packer: ClassVar[Mapping[str, Any]]

    def __init__(
        self,
        part: str,
        preprocessing: Mapping[str, Any],
        labels: Mapping[str, Any],
        pipeline: Sequence[Any] | None = None,
        empty_slices: bool = True,
        test_mode: bool = False,
        lazy_init: bool = False,
        foreground_share: float = 0.5,
        max_cases: int | None = None,
        rare_classes: Sequence[str] | str = (),
        rare_share: float = 0.33,
        **split: Any,
    ) -> None:
        if part not in ("train", "val", "test"):
            raise InputError(f"part must be 'train', 'val' or 'test', not {part!r}.")
        unknown = split.keys() - {field.name for field in fields(SplitSettings)}
        if unknown:
            raise InputError(
                f"{type(self).__name__} has no setting {', '.join(sorted(unknown))}. Check the "
                "spelling; to replace a stock dataset, add _delete_=True."
            )
        if not 0 <= foreground_share <= 1:
            raise InputError(f"foreground_share must be from 0 to 1, not {foreground_share}.")
        if max_cases is not None and (max_cases < 1 or part != "val"):
            raise InputError(f"max_cases takes 1 or more, for part='val' only; not {max_cases}.")
        self.part, self.empty_slices, self.foreground_share = part, empty_slices, foreground_share
        self.settings = SplitSettings.among(split)
        self.labels = LabelScheme.from_dict(plain(labels))
        self._rare_kinds, self.rare_share = self._rare(rare_classes, rare_share), rare_share
        table = load_cases(self.settings.data_root)
        self.split = self.settings.apply(table)
        self.cases: tuple[Case, ...] = getattr(self.split, part)
        if max_cases and len(self.cases) > max_cases:
            # Each site gives at least two, which from many sites would be too many.
            sample = spread_over_sites(self.cases, max_cases)
            self.cases = tuple(sample[:: math.ceil(len(sample) / max_cases)])
        self.preprocessing = self._completed(plain(preprocessing), table)
        self.draws_patches = part == "train" and self.preprocessing.tiled
        steps = without_file_loaders(pipeline or [dict(self.packer)])
        self.only_packs = len(steps) == 1
        super().__init__(
            metainfo=self._describe(),
            pipeline=steps,
            test_mode=test_mode,
            lazy_init=lazy_init,
            serialize_data=False,
        )

    def _rare(self, names: Sequence[str] | str | None, share: float) -> list[int]:
        """The indices of the classes that this part samples for."""
        wanted = [str(name) for name in ([names] if isinstance(names, str | int) else names or ())]
        known = self.labels.classes[1:]
        if wanted and self.task != "segmentation":
            raise InputError("rare_classes is for masks. Weight a classifier's loss instead.")
        if unknown := [name for name in wanted if name not in known]:
            raise InputError(f"rare_classes has {unknown[0]!r}. Choose from {', '.join(known)}.")
        if not 0 < share < 1:
            raise InputError(f"rare_share must be between 0 and 1, not {share}.")
        return sorted({known.index(name) + 1 for name in wanted if self.part == "train"})

    def _completed(self, stated: dict[str, Any], table: CaseTable) -> Preprocessing:
        """The stated preprocessing, and where it is silent, what suits the source cases."""
        segments, sources = self.task == "segmentation", (*self.split.train, *self.split.val)
        if "window" not in stated and stated.get("normalization", "auto") == "auto":
            stated["window"] = default_window(table, sources, masks=segments)
        if "slice_planes" not in stated:
            stated["slice_planes"] = source_planes(table.root, sources, masks=segments)
        return Preprocessing.from_dict({"keep_small_pieces": segments} | stated)

    def _describe(self) -> dict[str, Any]:
        """mmengine saves this in every checkpoint, which is how ``predict`` needs no config."""
        block = {
            "format_version": FORMAT_VERSION,
            "written_by": __version__,
            "task": self.task,
            "preprocessing": plain(self.preprocessing.to_dict()),
            "labels": plain(self.labels.to_dict()),
            "data": {**asdict(self.settings), "target_site": self.split.target_site},
            "source_sites": list(self.split.source_sites),
        }
        return {"classes": list(self.labels.classes), "dfq_mm": block}

    def load_data_list(self) -> list[dict[str, Any]]:
        masks = self.labels if self.task == "segmentation" else None
        self.prepared = prepare_cases(self.cases, self.preprocessing, masks)
        items = np.arange(len(self.prepared))
        if not self.empty_slices and self.part == "train" and masks is not None:
            items = items[self.prepared.foreground]
        tiles = [origins(grid, self.preprocessing.size) for grid in self.prepared.grids]
        if self.draws_patches:
            # An item then stands for its whole plane, and without random numbers gives the middle.
            tiles = [[plane[len(plane) // 2]] for plane in tiles]
        cases, case_of = self.cases, self.prepared.case_index.tolist()
        counts = np.bincount(case_of).tolist()
        moved = self.foreground_share if self.draws_patches else 0
        repeats = repeated_items(self.prepared, items, self._rare_kinds, self.rare_share, moved)
        # With each place goes the class that it is repeated for, or 0.
        self._places = [
            (item, origin, kind)
            for item, kind in [*((item, 0) for item in items.tolist()), *repeats]
            for origin in tiles[case_of[item]]
        ]
        return [
            {
                "site": cases[number].site,
                "case": cases[number].name,
                "patient": cases[number].patient,
                "img_path": str(cases[number].image),
                "mask_path": str(cases[number].mask),
                "slice_index": int(self.prepared.slice_index[item]),
                "num_slices": counts[number],
                "tile_origin": origin,
                "plane_shape": self.prepared.grids[number],
            }
            for item, origin, _ in self._places
            for number in [case_of[item]]
        ]

    @property
    def item_sites(self) -> list[str]:
        """The site of each item."""
        self.full_init()
        return [item["site"] for item in self.data_list]

    def sample(self, index: int, random: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """An item as float32 ``[C, H, W]``, RGB in 0..1, and its class index or mask of them.

        With ``random``, a ``RandomState``, a patch is drawn. Without, it is the same each time.
        """
        item, origin, kind = self._places[index]
        if self.draws_patches and random is not None:
            item, origin = self.prepared.patch(item, self.foreground_share, random, kind)
        return self.prepared.image(item, origin), self._label(item, origin)

    def _label(self, item: int, origin: Origin) -> np.ndarray:
        raise NotImplementedError

    def annotations(self, label: np.ndarray) -> dict[str, Any]:
        """A label, under the keys that the host's transforms expect."""
        raise NotImplementedError

    def prepare_data(self, idx: int) -> Any:
        origin = self.data_list[idx]
        image, label = self.sample(idx, np.random)
        image = as_loaded(image)
        shape = image.shape[:2]
        results = {"img": image, "img_shape": shape, "ori_shape": shape, "sample_idx": idx}
        packed = self.pipeline({**origin, **results, **self.annotations(label)})
        if packed is not None and "data_samples" in packed:
            samples = packed["data_samples"]
            for sample in samples if isinstance(samples, list) else [samples]:
                sample.set_metainfo(copy.copy(origin))
        return packed
