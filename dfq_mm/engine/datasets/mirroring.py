"""A config's left-to-right flips, where slices have no left and right or classes have a side."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from more_itertools import always_iterable

from dfq_mm.core.augment import Flip
from dfq_mm.data.names import examples
from dfq_mm.data.planning.mirroring import names_a_side
from dfq_mm.data.slicing import mirrorable
from dfq_mm.engine.host.type_names import type_name


def dataset_planes(dataset: Any) -> Sequence[str]:
    """The planes in which a dataset cuts volumes; none for a stock dataset."""
    block = getattr(dataset, "metainfo", {}).get("dfq_mm", {})
    return block.get("preprocessing", {}).get("slice_planes", ())


def augmentations_in(planes: Sequence[str], steps: Any) -> list[Any]:
    """A config's ``augmentations``, with each ``Flip`` held to the axes that these planes allow."""

    def fitted(step: Any) -> Any:
        options = step if isinstance(step, Mapping) else {"type": step}
        if options.get("type") != "Flip":
            return step
        return {**options, "axes": mirrorable(options.get("axes", Flip.axes), planes)}

    return [fitted(step) for step in ([steps] if isinstance(steps, str) else steps or ())]


def _left_right_flips(section: Any) -> Iterator[str]:
    """The names of the parts that swap left and right but not the classes, at any depth."""
    if isinstance(section, Mapping):
        name = type_name(section)
        if section.get("prob") == 0:
            return
        if name == "RandomFlip":
            directions = set(always_iterable(section.get("direction", "horizontal")))
            if directions != {"vertical"} and not section.get("swap_seg_labels"):
                yield name
        elif name in ("Flip", "FlipAveragingHook") and -1 in section.get("axes", Flip.axes):
            yield name
        yield from _left_right_flips([part for key, part in section.items() if key != "type"])
    elif isinstance(section, list | tuple):
        for part in section:
            yield from _left_right_flips(part)
    elif section == "Flip":
        yield section


def mirrored_sides(cfg: Mapping[str, Any], classes: Sequence[str]) -> list[str]:
    """Warnings. They are no errors, since shape alone tells a left ventricle from a right one."""
    planes = (cfg.get("data") or {}).get("preprocessing", {}).get("slice_planes") or ()
    if not (sided := list(filter(names_a_side, classes))) or not mirrorable((-1,), planes):
        return []
    sections = [cfg.get(name) for name in ("train_dataloader", "train_cfg", "custom_hooks")]
    return [
        f"{name} mirrors left and right, but {examples(sided)} will not change class in the mirror "
        "image, so the model may confuse the sides. Take it out of the config."
        for name in dict.fromkeys(_left_right_flips(sections))
    ]
