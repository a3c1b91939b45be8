"""The ``dfq_mm`` block of dataset.json: the site of each case, the schedule and the methods."""

import ast
import contextlib
import copy
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from dfq_mm.core.augment import build_augmentations
from dfq_mm.core.contract.combined import as_list
from dfq_mm.core.contract.method import build_method, method_class
from dfq_mm.core.settings import Count, check_keys, explain, keys_of
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import examples
from dfq_mm.data.storage.literals import read_literal
from dfq_mm.data.storage.records import check_version
from nnunet_plugin import BASELINE_TRAINER
from nnunet_plugin.migrations import upgraded_block

KEY = "dfq_mm"
FORMAT_VERSION = 1
# Any other trainer runs the block's list.
_METHODS_OF_TRAINER = {
    BASELINE_TRAINER: [],
    "nnUNetTrainerETTA": ["ETTA"],
    "nnUNetTrainerRDWT": ["RDWT"],
    "nnUNetTrainerETTA_RDWT": ["ETTA", "RDWT"],
}
# A new length replaces the stored one, in whichever unit that is.
_LENGTHS = ("max_iters", "num_epochs")
_NameByCase = dict[str, str | StrictInt]


@dataclass(frozen=True)
class Schedule:
    """How long training runs. With ``max_iters`` the last epoch may be shorter than the others."""

    epochs: int
    iterations_per_epoch: int
    validation_iterations: int
    iterations: int

    def done_after(self, epochs: int) -> int:
        return min(epochs * self.iterations_per_epoch, self.iterations)


class Block(BaseModel):
    """docs/nnunet.md describes each key. ``None`` leaves nnU-Net's own value.

    A block travels with results, so reading one imports nothing that its ``methods`` name.
    """

    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    sites: _NameByCase = {}
    site_pattern: str | None = None
    target_site: str | int | float | None = None
    case_names: _NameByCase = {}
    patients: _NameByCase = {}
    origin: dict[str, Any] = {}
    num_epochs: Count | None = None
    iterations_per_epoch: Count | None = None
    validation_iterations_per_epoch: Count | None = None
    max_iters: Count | None = None
    save_every: Count | None = None
    batch_size: Count | None = None
    seed: Annotated[StrictInt, Field(ge=0)] | None = None
    optimizer: Literal["auto", "sgd", "adamw"] = "auto"
    mirror_axes: list[Literal[0, 1, 2]] | None = None
    methods: list[str | dict[str, Any]] | dict[str, Any] | str | None = None
    method_settings: dict[str, Any] = {}
    augmentations: list[str | dict[str, Any]] | str | None = []

    @model_validator(mode="after")
    def _check(self) -> "Block":
        if self.max_iters and self.num_epochs:
            raise ValueError("max_iters and num_epochs both say how long to train; keep one")
        if self.site_pattern is not None:
            try:
                groups = re.compile(self.site_pattern).groups
            except re.error as error:
                raise ValueError(f"site_pattern is not a regular expression ({error})") from error
            if not groups:
                raise ValueError("site_pattern needs a group around the site, as in ^([^_]+)_")
        for name, settings in self.method_settings.items():
            # Looking up a dotted name would import its module.
            if "." in name or ":" in name or not isinstance(settings, Mapping):
                raise ValueError(f"{name} must name a method and its settings, as in ETTA.alter=1")
            build_method(method_class(name), settings)
        steps = build_augmentations(as_list(self.augmentations)).steps
        if moving := [type(step).__name__ for step in steps if step.moves_pixels]:
            raise ValueError(
                f"augmentations: {moving[0]} moves pixels, which nnU-Net's own rotation, scaling "
                "and mirroring already do. Take it out; the rest of BigAug is Intensity, Sharpness "
                "and Noise"
            )
        return self

    @classmethod
    def parse(cls, block: object, source: str) -> "Block":
        """Check the block's plain data. ``source`` says where it came from, for messages."""
        if not isinstance(block, Mapping):
            raise InputError(f"{source}: {KEY} must hold keys and values, not {block!r}.")
        check_version(block, source, FORMAT_VERSION)
        block = upgraded_block(block)
        try:
            nested = [f"ETTA.{key}" for key in keys_of(method_class("ETTA")) or ()]
            check_keys(block, list(cls.model_fields), also_near=nested)
            return cls.model_validate(block)
        except ValueError as error:
            raise InputError(f"{source}: {explain(error)}.") from error

    def _listed_for(self, trainer: str) -> list[Any]:
        listed = ["ETTA"] if self.methods is None else as_list(self.methods)
        return _METHODS_OF_TRAINER.get(trainer, listed)

    def methods_of(self, trainer: str) -> list[Any]:
        """The list that a trainer runs, in which a bare name takes its ``method_settings``."""
        return [
            {"type": spec, **self.method_settings.get(spec, {})} if isinstance(spec, str) else spec
            for spec in self._listed_for(trainer)
        ]

    def unused_by(self, trainer: str) -> list[str]:
        """The keys about methods and the recipe that are set, and that a trainer passes over."""
        listed = self._listed_for(trainer)
        unused = ["methods"] if self.methods and trainer in _METHODS_OF_TRAINER else []
        unused += [f"the settings of {name}" for name in self.method_settings if name not in listed]
        of_recipe = self.model_fields_set & {"optimizer", "mirror_axes"}
        return unused + sorted(of_recipe if trainer == BASELINE_TRAINER else ())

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
        sites = {str(case): self.site_of(case) for case in cases}
        if missing := [case for case, site in sites.items() if not site]:
            raise InputError(
                f"{source} gives no site for {examples(missing)}. Name every case's site with "
                "`dfq-mm nnunet prepare --dataset-id N` and either `--sites FILE.csv` or "
                "`--site-pattern REGEX`."
            )
        return {case: str(site) for case, site in sites.items()}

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


def with_settings(block: Mapping[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    """A copy of ``block`` after each ``KEY=VALUE`` or ``METHOD.KEY=VALUE``, checked."""
    changed, assignments = copy.deepcopy(upgraded_block(block)), list(assignments)
    if any(assignment.partition("=")[0].strip() in _LENGTHS for assignment in assignments):
        changed = {key: value for key, value in changed.items() if key not in _LENGTHS}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        group, dot, name = key.strip().partition(".")
        if not equals or not group:
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in --set num_epochs=100.")
        if group == "methods" and not dot:
            changed[group] = _methods(text)
        elif not dot:
            changed[group] = text if group == "site_pattern" else _value(text)
        elif group[0].isupper():
            changed.setdefault("method_settings", {}).setdefault(group, {})[name] = _value(text)
        elif isinstance(changed.setdefault(group, {}), dict):
            changed[group][name] = _value(text)
        else:
            raise InputError(f"--set {assignment}: {group} has no keys. Write {group}=VALUE.")
    Block.parse(changed, f"--set, or the {KEY} block of dataset.json")
    return upgraded_block(changed)


def _methods(text: str) -> list[Any]:
    """A list as a config or as JSON has it, or names joined by commas."""
    try:
        # A bare name is text whose quotes a shell has removed.
        data = read_literal(ast.parse(text.strip(), mode="eval").body, _value)
        return json.loads(json.dumps(as_list(data)))
    except (SyntaxError, ValueError, TypeError):
        raise InputError(
            f"--set methods={text}: write names, as in methods=MixStyle,ETTA, or a list, as in "
            """'methods=[dict(type="MixStyle", prob=0.3), "ETTA"]'."""
        ) from None


def _value(text: str) -> Any:
    """JSON or a Python literal, else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return json.loads(json.dumps(parse(text), allow_nan=False))
    return text
