"""The ``dfq_mm`` block of dataset.json: the site of each case, the schedule and the methods."""

import ast
import contextlib
import copy
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from dfq_mm.core import EpisodeSettings, MixedTasks, WhiteningSettings
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import examples
from nnunet_plugin.augmentation import PatchAugmentation

KEY = "dfq_mm"
FORMAT_VERSION = 1

_COUNTS = (
    "num_epochs",
    "iterations_per_epoch",
    "validation_iterations_per_epoch",
    "max_iters",
    "save_every",
    "batch_size",
)


def _check_count(name: str, value: object, least: int = 1) -> None:
    if value is not None and (type(value) is not int or value < least):
        raise ValueError(f"{name} must be a whole number from {least}, not {value!r}")


@dataclass(frozen=True)
class Episodes(EpisodeSettings):
    """The episodic step's settings, and how a batch is divided into an episode."""

    # A 3D patch has millions of positions, and their fp32 embeddings would not fit the plan.
    max_pixels: int | None = 4096
    held_out_share: float | Sequence[float] = (0.0, 1.0)
    samples_per_site: int | None = None
    meta_test_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_pixels", "samples_per_site", "meta_test_size"):
            _check_count(name, getattr(self, name))
        if not isinstance(self.second_order, bool):
            raise ValueError(f"second_order must be true or false, not {self.second_order!r}")
        self.tasks(2, 2)

    def tasks(self, num_sites: int, batch_size: int) -> MixedTasks:
        """Episodes of ``batch_size`` patches, in which each site and the meta-test get about alike.

        Where the batch is too small for every site, each episode draws as many as fit.
        """
        size = max(batch_size, 2)
        room = max(size - (self.meta_test_size or 1), 1)
        sites = max(min(num_sites - 1, room // (self.samples_per_site or 1)), 1)
        share = room // sites if self.meta_test_size else round(size / (sites + 1))
        per_site = self.samples_per_site or max(min(share, room // sites), 1)
        meta_test = self.meta_test_size or max(size - sites * per_site, 1)
        return MixedTasks(num_sites, per_site, meta_test, self.held_out_share, sites)


@dataclass(frozen=True)
class Schedule:
    """How long training runs. With ``max_iters`` the last epoch may be shorter than the others."""

    epochs: int
    iterations_per_epoch: int
    validation_iterations: int
    iterations: int

    def done_after(self, epochs: int) -> int:
        return min(epochs * self.iterations_per_epoch, self.iterations)


@dataclass(frozen=True)
class Block:
    """docs/nnunet.md describes each key. ``None`` leaves nnU-Net's own value."""

    format_version: int = FORMAT_VERSION
    sites: Mapping[str, str] = field(default_factory=dict)
    site_pattern: str | None = None
    target_site: str | None = None
    case_names: Mapping[str, str] = field(default_factory=dict)
    patients: Mapping[str, str] = field(default_factory=dict)
    origin: Mapping[str, Any] = field(default_factory=dict)
    num_epochs: int | None = None
    iterations_per_epoch: int | None = None
    validation_iterations_per_epoch: int | None = None
    max_iters: int | None = None
    save_every: int | None = None
    batch_size: int | None = None
    seed: int | None = None
    episodes: Episodes = field(default_factory=Episodes)
    whitening: WhiteningSettings = field(default_factory=WhiteningSettings)
    augmentations: Any = ()

    def __post_init__(self) -> None:
        for name in _COUNTS:
            _check_count(name, getattr(self, name))
        _check_count("seed", self.seed, 0)
        if self.max_iters and self.num_epochs:
            raise ValueError("max_iters and num_epochs both say how long to train; keep one")
        for name in ("sites", "case_names", "patients"):
            by_case = getattr(self, name)
            if not isinstance(by_case, Mapping) or not all(
                isinstance(value, str | int) for value in by_case.values()
            ):
                raise ValueError(f'{name} must give one name for each case: {{"case_001": "A"}}')
        if self.site_pattern is not None:
            try:
                groups = re.compile(self.site_pattern).groups
            except (re.error, TypeError) as error:
                raise ValueError(f"site_pattern is not a regular expression ({error})") from error
            if not groups:
                raise ValueError("site_pattern needs a group around the site, as in ^([^_]+)_")
        stages = self.whitening.stages
        if not isinstance(stages, Sequence | None) or any(type(s) is not int for s in stages or ()):
            raise ValueError(f"whitening.stages must be a list of stage numbers, not {stages!r}")
        PatchAugmentation(self.augmentations)

    @classmethod
    def parse(cls, block: object, source: str) -> "Block":
        """Check the block's plain data. ``source`` says where it came from, for messages."""
        try:
            version = block.get("format_version") if isinstance(block, Mapping) else None
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise ValueError("it was written by a newer dfq-mm, so upgrade")
            values = _known(block, cls, "")
            for name, kind in (("episodes", Episodes), ("whitening", WhiteningSettings)):
                settings = _known(values.get(name, {}), kind, f"{name}.")
                try:
                    values[name] = kind(**settings)
                except (ValueError, TypeError) as error:
                    raise ValueError(f"in {name} {json.dumps(settings)}, {error}") from error
            return cls(**values)
        except ValueError as error:
            raise InputError(f"{source}: {str(error).rstrip('.')}.") from error

    @property
    def names_sites(self) -> bool:
        return bool(self.sites or self.site_pattern or self.target_site)

    def site_of(self, case: str) -> str | None:
        """From ``sites``, else from the pattern's group ``site``, else from its first group."""
        if case in self.sites:
            return str(self.sites[case])
        match = re.search(self.site_pattern, case) if self.site_pattern else None
        return match["site" if "site" in match.re.groupindex else 1] if match else None

    def sites_of(self, cases: Iterable[str], source: str) -> dict[str, str]:
        """The site of every one of ``cases``."""
        found = {str(case): self.site_of(case) for case in cases}
        if missing := [case for case, site in found.items() if not site]:
            raise InputError(
                f"{source} gives no site for {examples(missing)}. Name every case's site with "
                "`dfq-mm nnunet prepare --dataset-id N` and either `--sites FILE.csv` or "
                "`--site-pattern REGEX`."
            )
        return {case: str(site) for case, site in found.items()}

    def schedule(self, epochs: int, iterations_per_epoch: int, validation: int) -> Schedule:
        """The schedule, given the trainer's own numbers for what the block leaves open."""
        per_epoch = self.iterations_per_epoch or iterations_per_epoch
        if self.max_iters and not self.iterations_per_epoch:
            # The learning rate falls once an epoch, so a short run needs short epochs.
            per_epoch = min(per_epoch, max(self.max_iters // 10, 10), self.max_iters)
        total = self.max_iters or (self.num_epochs or epochs) * per_epoch
        in_proportion = math.ceil(validation * per_epoch / iterations_per_epoch)
        return Schedule(
            math.ceil(total / per_epoch),
            per_epoch,
            self.validation_iterations_per_epoch or min(validation, in_proportion),
            total,
        )


def _known(values: object, kind: type, prefix: str) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise ValueError(f"{prefix[:-1] or KEY} must hold keys and values, not {values!r}")
    names = [entry.name for entry in fields(kind)]
    for key in values:
        if key not in names:
            nested = [f"episodes.{entry.name}" for entry in fields(Episodes) if not prefix]
            close = get_close_matches(str(key), names + nested, 1)
            hint = f"Did you mean {prefix}{close[0]}? " if close else ""
            raise ValueError(f"unknown key {prefix}{key}. {hint}The keys are {', '.join(names)}")
    return dict(values)


def with_settings(block: Mapping[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    """A copy of ``block`` after each ``KEY=VALUE`` or ``GROUP.KEY=VALUE``, checked."""
    changed = copy.deepcopy(dict(block))
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        group, dot, name = key.strip().partition(".")
        if not equals or not group:
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in --set num_epochs=100.")
        if not dot:
            changed[group] = text if group == "site_pattern" else _value(text)
        elif isinstance(changed.setdefault(group, {}), dict):
            changed[group][name] = _value(text)
        else:
            raise InputError(f"--set {assignment}: {group} has no keys. Write {group}=VALUE.")
    Block.parse(changed, f"--set, or the {KEY} block of dataset.json")
    return changed


def _value(text: str) -> Any:
    """JSON or a Python literal, else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return json.loads(json.dumps(parse(text), allow_nan=False))
    return text
