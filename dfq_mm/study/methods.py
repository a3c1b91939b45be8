"""The rows of a study's tables, and the command and settings that each stands for."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from dfq_mm.data.cases import CaseTable
from dfq_mm.data.errors import InputError, as_input_error
from dfq_mm.data.processes import python_command
from dfq_mm.data.splits import SPLIT_VERSION
from dfq_mm.data.storage.cache import content_digest
from dfq_mm.data.storage.literals import config_source
from dfq_mm.study.records import safe_name, settings_digest

if TYPE_CHECKING:
    from mmengine import Config

    from dfq_mm.engine.run.settings import RunSettings

PROGRAM = python_command("dfq_mm")
_AUTO, _NNUNET = "auto", "nnunet:"
# Keys that are options of `dfq-mm nnunet run` itself. The others go to its --set.
_NNUNET_FLAGS = ("planner", "labels", "modality", "protocol", "regions", "absent")
# Stands in for the batch size of an `auto` run, which its job has yet to plan.
_USUAL_BATCH = 12
_WEIGHTS_KEYS = ("checkpoint", "checkpoint_path", "load_from", "pretrained")


@dataclass(frozen=True)
class Variant:
    """One row of a study's tables, as ``--variant`` gives it. ``Method`` is the same class.

    ``config`` is a config's path or shipped name, ``auto``, or ``nnunet:TRAINER:CONFIGURATION``.
    ``label`` names it in the report. ``options`` are KEY=VALUE overrides for this row alone.
    """

    config: str | Path
    label: str | None = None
    options: Sequence[str] = ()

    @property
    def is_nnunet(self) -> bool:
        return str(self.config).startswith(_NNUNET)

    @property
    def name(self) -> str:
        if self.label is not None:
            return self.label
        if self.is_nnunet:
            return str(self.config).removeprefix(_NNUNET).replace(":", "_")
        return Path(self.config).name.removesuffix(".py")


@dataclass(frozen=True)
class StudyOptions:
    """The options of ``dfq-mm study`` that decide which runs there are, and how each trains."""

    data_root: Path
    out: Path
    seeds: Sequence[int] = (0,)
    target_sites: Sequence[str] | None = None
    max_iters: int | None = None
    pretrained: str | Path | None = None
    cfg_options: Sequence[str] = ()
    nnunet_options: Sequence[str] = ()
    selection: str | None = None
    amp: bool = False
    baseline: str | None = None
    budget: str | None = None
    encoder: str | Path | None = None


@dataclass(frozen=True)
class Recipe:
    """A resolved method. ``command`` lacks the site, seed and folder, and needs ``files``.

    ``like`` says which earlier runs an added run may take its defaults from, through ``--like``.
    """

    label: str
    command: tuple[str, ...]
    settings: Mapping[str, Any]
    files: Mapping[Path, str] = field(default_factory=dict)
    to_resume: tuple[str, ...] = ()
    like: Literal["none", "same site", "any site"] = "none"

    def split_arguments(self, version: int) -> tuple[str, ...]:
        """What selects an earlier version of the split, unless the config or options name one."""
        if version == SPLIT_VERSION or "split_version" in str(self.settings):
            return ()
        if "trainer" in self.settings:
            return (f"--split-version={version}",)
        return ("--cfg-options", f"data.split_version={version}")


def resolve_methods(
    named: Sequence[str | Path | Variant],
    options: StudyOptions,
    table: CaseTable,
    sites: Sequence[str],
) -> list[Recipe]:
    methods = [item if isinstance(item, Variant) else Variant(item) for item in named]
    _check(methods, options)
    return [
        _nnunet_recipe(method, options, table.task)
        if method.is_nnunet
        else _auto_recipe(method, options, table)
        if method.config == _AUTO
        else _config_recipe(method, options, table, sites)
        for method in methods
    ]


def _check(methods: Sequence[Variant], options: StudyOptions) -> None:
    if not methods:
        raise InputError("A study needs a method. Name a CONFIG, or give --variant LABEL CONFIG.")
    for name, count in Counter(method.name for method in methods).items():
        if count > 1 or not name.strip():
            raise InputError(
                f"Each method needs a name of its own, and {name!r} is not one. "
                "Name methods with --variant LABEL CONFIG."
            )
    if options.max_iters is not None and options.max_iters < 1:
        raise InputError(f"--max-iters is {options.max_iters}. Give 1 or more.")
    of_methods = (option for method in methods for option in method.options)
    for option in (*options.cfg_options, *options.nnunet_options, *of_methods):
        if not re.match(r"[^=\s-][^=]*=", option):
            raise InputError(
                f"The option {option!r} is not KEY=VALUE. If it is a CONFIG, put it before the "
                "first --option."
            )
    if options.budget and all(method.config != _AUTO for method in methods):
        raise InputError("--budget is for auto, which is no method here. Use --max-iters.")
    if options.encoder is not None and all(method.config != _AUTO for method in methods):
        raise InputError("--encoder is for auto, which is no method here. Leave it out.")
    kinds = {method.is_nnunet for method in methods}
    if options.nnunet_options and True not in kinds:
        raise InputError("--nnunet-options apply to no method here. Use --cfg-options.")
    if options.cfg_options and False not in kinds:
        raise InputError("--cfg-options apply to no method here. Use --nnunet-options.")
    if False not in kinds and (options.pretrained not in (None, "none") or options.selection):
        raise InputError("nnU-Net takes neither --pretrained nor --selection. Leave them out.")


def _nnunet_recipe(method: Variant, options: StudyOptions, task: str) -> Recipe:
    from nnunet_plugin import STOCK_TRAINER, TRAINERS
    from nnunet_plugin.install import nnunet_folder

    data_root = options.data_root
    trainer, _, configuration = str(method.config).removeprefix(_NNUNET).partition(":")
    if trainer not in (*TRAINERS, STOCK_TRAINER) or not configuration:
        raise InputError(
            f"{method.config} is not nnunet:TRAINER:CONFIGURATION, as in nnunet:{TRAINERS[1]}:2d. "
            f"The trainers are {', '.join(TRAINERS)}."
        )
    if task != "segmentation":
        raise InputError(f"nnU-Net segments, and {data_root} has no masks. Drop {method.config}.")
    nnunet_folder()  # Fails now, and not in every job, if nnU-Net is not installed.
    overrides = dict(option.split("=", 1) for option in (*options.nnunet_options, *method.options))
    command = [*PROGRAM, "nnunet", "run", str(data_root), f"--method={method.name}"]
    command += [f"--trainer={trainer}", f"--configuration={configuration}"]
    if options.max_iters is not None:
        command.append(f"--max-iters={options.max_iters}")
    command += _nnunet_arguments(overrides)
    settings = dict(
        trainer=trainer, configuration=configuration, max_iters=options.max_iters, set=overrides
    )
    return Recipe(method.name, tuple(command), settings)


def _nnunet_arguments(overrides: Mapping[str, str]) -> list[str]:
    flags = {key: value for key, value in overrides.items() if key in _NNUNET_FLAGS}
    regions = flags.pop("regions", "false").lower()
    if regions not in ("true", "false"):
        raise InputError(f"regions={regions} is neither true nor false.")
    arguments = [f"--{key}={value}" for key, value in flags.items()]
    arguments += ["--regions"] if regions == "true" else []
    settings = [f"{key}={value}" for key, value in overrides.items() if key not in _NNUNET_FLAGS]
    if not settings:
        return arguments
    from nnunet_plugin.block import with_settings

    with_settings({}, settings)  # Refuses an unknown key now, and not in every job.
    return [*arguments, "--set", *settings]


def _auto_recipe(method: Variant, options: StudyOptions, table: CaseTable) -> Recipe:
    """Each job plans for itself, from its own source sites."""
    flags = {
        "budget": options.budget or "quick",
        "max-iters": options.max_iters,
        "pretrained": _weights(options.pretrained),
        "selection": options.selection,
    }
    if options.encoder is not None:
        from dfq_mm.engine.backbones.encoder import describe_encoder

        # Fails now, and not in every job, and leaves the weights in the cache for them.
        flags["encoder"] = describe_encoder(options.encoder, not options.pretrained).name
    overrides = [*options.cfg_options, *method.options]
    if overrides:
        _check_auto_overrides(method, overrides, table)
    command = [*PROGRAM, "train", _AUTO, f"--data-root={options.data_root}", "--resume"]
    command += [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    command += ["--amp"] if options.amp else []
    command += ["--cfg-options", *overrides] if overrides else []
    stated = {**flags, "pretrained": flags["pretrained"] and str(flags["pretrained"])}
    settings = {_AUTO: _portable(stated), "set": overrides}
    return Recipe(method.name, tuple(command), {**settings, "amp": options.amp}, like="same site")


def _check_auto_overrides(method: Variant, overrides: Sequence[str], table: CaseTable) -> None:
    """As far as can be told before there is a plan."""
    from mmengine import Config

    from dfq_mm.engine.run.overrides import check_options_act, merge_options

    cfg = Config({"train_cfg": {"type": "SiteTrainLoop"}})
    check_options_act(cfg, overrides)
    merge_options(cfg, [option for option in overrides if re.match(r"train_cfg\.\w+=", option)])
    _check_loop(method, cfg, table.task, len(table.sites) - 1)


def _check_loop(method: Variant, cfg: "Config", task: str, sources: int) -> None:
    from dfq_mm.engine.loop.loop_settings import check_loop

    batch_size = (cfg.get("train_dataloader") or {}).get("batch_size", _USUAL_BATCH)
    with as_input_error(f"in the method {method.name}: "):
        check_loop(cfg.get("train_cfg") or {}, task, sources, batch_size)


def _config_recipe(
    method: Variant, options: StudyOptions, table: CaseTable, sites: Sequence[str]
) -> Recipe:
    from dfq_mm.engine.run.configs import EACH_RUN, RunOptions, load_config, warn_of_other_targets
    from dfq_mm.engine.run.settings import RunSettings

    # Each job sets the data, site and seed, so what the config says of them must not count.
    cfg = load_config(
        method.config,
        RunOptions(
            data_root=EACH_RUN,
            target_site=EACH_RUN,
            seed=0,
            pretrained=_weights(options.pretrained),
            max_iters=options.max_iters,
            cfg_options=(*options.cfg_options, *method.options),
            selection=options.selection,
        ),
    )
    if cfg.method == _AUTO:
        warn_of_other_targets(load_config(method.config), method.config, sites)
    cfg.method = method.name
    cfg.pop("work_dir", None)
    cfg.resume = False
    run = RunSettings.read(cfg)
    _check_data_fit(method, run, sites, options.data_root)
    _check_loop(method, cfg, run.task, len(table.sites) - 1)
    # Jobs read a copy, so that editing a config does not reach runs that are still queued.
    text = config_source(cfg.to_dict())
    copy = options.out / "configs" / settings_digest(text) / f"{safe_name(method.name)}.py"
    command = [*PROGRAM, "train", str(copy), f"--data-root={options.data_root}"]
    # Only the job knows whether it has a GPU for --amp: a login node has none.
    command += ["--amp"] if options.amp else []
    # Together with load_from, --resume would continue that checkpoint's run and not this one.
    to_resume = ("--resume", "--cfg-options", "load_from=None") if cfg.get("load_from") else ()
    command += [] if to_resume else ["--resume"]
    settings = {"config": _portable(cfg.to_dict()), "amp": options.amp}
    return Recipe(method.name, tuple(command), settings, {copy: text}, to_resume, "any site")


def _weights(pretrained: str | Path | None) -> str | Path | None:
    if pretrained is None or str(pretrained).lower() == "none" or "://" in str(pretrained):
        return pretrained
    if not Path(pretrained).is_file():
        raise InputError(f"--pretrained {pretrained} is not a file. Give a file, a URL or none.")
    return Path(pretrained).absolute()


def _check_data_fit(
    method: Variant, settings: "RunSettings", sites: Sequence[str], data_root: Path
) -> None:
    """Refuse a method that could train for no site. A fault of only some runs stops just those."""
    errors = []
    for site in sites:
        trial = settings.with_split(data_root=str(data_root), target_site=site)
        try:
            return trial.check_data(*trial.read_table())
        except InputError as error:
            errors.append(error)
    raise InputError(f"{method.name} cannot train on {data_root}: {errors[0]}")


def _portable(value: Any, key: str = "") -> Any:
    """A config as JSON data, in which a weights file stands for its content, not its path."""
    if isinstance(value, Mapping):
        return {str(name): _portable(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_portable(item, key) for item in value]
    if isinstance(value, str) and key in _WEIGHTS_KEYS and os.path.isfile(value):
        return f"file with digest {content_digest(Path(value))}"
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return repr(value)
