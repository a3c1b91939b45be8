"""Finding a config, and applying the command line's options to it."""

import difflib
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from mmengine import Config

import dfq_mm
from dfq_mm.core.contract.combined import as_list
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.names import examples, printable
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.storage.files import write_text
from dfq_mm.data.storage.records import digest, folder_name
from dfq_mm.display import warn
from dfq_mm.engine.auto.duration import expected_duration
from dfq_mm.engine.auto.planner import AUTO, Planned, plan_config
from dfq_mm.engine.backbones.pretrained import set_pretrained
from dfq_mm.engine.backbones.sources import full_name
from dfq_mm.engine.checkpoints.files import latest_checkpoint
from dfq_mm.engine.checkpoints.saved_config import LOCAL_PATH
from dfq_mm.engine.datasets.data_block import data_settings, set_data, task_of
from dfq_mm.engine.datasets.multi_label import suit_findings
from dfq_mm.engine.datasets.multi_site import SplitSettings, plain
from dfq_mm.engine.host.tasks import PACKAGES, SCOPES
from dfq_mm.engine.host.type_names import with_names
from dfq_mm.engine.run.earlier_run import checkpoint_in, stored_plan, take_defaults
from dfq_mm.engine.run.overrides import check_options_act, merge_options
from dfq_mm.engine.run.run_folder import default_work_dir
from dfq_mm.engine.run.run_length import SCALED, set_length
from dfq_mm.engine.run.selection import SELECTIONS
from dfq_mm.engine.run.training_settings import PLAN, SECTIONS

#: In a study's config, in place of the data's folder and the target site.
EACH_RUN = "set by each run"
# The settings in which an option changes what a plan has chosen.
_AFTER_PLANNING = (*SECTIONS, "data.preprocessing")
_SHAPING = (*_AFTER_PLANNING, "data.labels")


@dataclass(frozen=True)
class RunOptions:
    """The options of ``dfq-mm train``. ``None`` keeps what the config says."""

    data_root: str | Path | None = None
    target_site: str | None = None
    pretrained: str | Path | None = None
    max_iters: int | None = None
    seed: int | None = None
    work_dir: str | Path | None = None
    resume: bool = False
    amp: bool = False
    cfg_options: Sequence[str] = ()
    selection: str | None = None
    launcher: str = "none"
    budget: str | None = None
    like: str | Path | None = None
    encoder: str | Path | None = None


def shipped_configs() -> dict[str, Path]:
    """The configs that come with the package, by name."""
    package = Path(dfq_mm.__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("[!_]*/*.py"))}


def find_config(config: str | Path) -> Path:
    """A path as it is, or a shipped name such as ``dfq_mit-b3_fundus`` or ``dfq/dfq_....py``."""
    path = Path(config)
    if path.is_file():
        return path
    shipped, name = shipped_configs(), path.name.removesuffix(".py")
    if name in shipped and shipped[name].parent.as_posix().endswith(
        path.parent.as_posix().strip(".")
    ):
        return shipped[name]
    close = difflib.get_close_matches(name, shipped, n=4, cutoff=0.5) or list(shipped)
    raise InputError(f"there is no config {config}. Shipped ones include: {', '.join(close)}")


def _in_names(cfg: Config) -> Config:
    """A config in mmengine's pure-Python style, as the same config in names."""
    task = task_of(cfg)
    # Reading a value imports it, where to_dict would leave its dotted name.
    settings = with_names({key: cfg[key] for key in cfg.to_dict()}, task, SCOPES[task])
    settings["default_scope"] = settings.get("default_scope") or SCOPES[task]
    settings.setdefault("custom_imports", {"imports": [PACKAGES[task]]})
    return Config(settings, filename=cfg.filename, cfg_text=cfg.text)


def _read(path: Path) -> Config:
    try:
        with warnings.catch_warnings():
            # mmengine up to 0.10.7 finds an "mmseg::" base with it, and setuptools 67.5 on warns.
            warnings.filterwarnings("ignore", "pkg_resources is deprecated")
            cfg = Config.fromfile(str(path))
        # mmengine dumps a config in the pure-Python style with the classes' dotted names.
        has_classes = getattr(cfg, "_imported_names", None) or "type='dfq_mm." in cfg.text
        return _in_names(cfg) if has_classes else cfg
    except ModuleNotFoundError as error:
        if error.name != "pkg_resources":
            raise InputError(f"{path} imports {error.name}, which is not installed.") from None
        raise InputError(
            f"the 'mmseg::' base of {path} needs: pip install 'setuptools<81'"
        ) from None
    except Exception as error:  # A config is the user's own Python, and may raise anything.
        cause = error.__context__ if isinstance(error, ImportError) and error.__context__ else error
        raise InputError(
            f"cannot read the config {path}: {type(cause).__name__}: {cause}"
        ) from None


def _stated(options: RunOptions) -> Config:
    """What the options say of the data and of the run's folder, before there is a config."""
    stated, keys = Config({"data": {}}), ("data.", "data=", "method=", "resume=", "work_dir=")
    merge_options(stated, [option for option in options.cfg_options if option.startswith(keys)])
    stated.data.update(_data_options(options))
    return stated


def planned(options: RunOptions) -> Planned:
    """The config that ``auto`` stands for. Options that change the split or labels reach it."""
    data = _stated(options).data
    weights = "none" if str(options.pretrained).lower() == "none" else "file"
    weights = weights if options.pretrained else "hub"
    return plan_config(data, options.budget or "quick", weights, options.encoder)


def _data_options(options: RunOptions) -> dict[str, str]:
    changes = {"data_root": options.data_root, "target_site": options.target_site}
    return {key: str(value) for key, value in changes.items() if value is not None}


def _read_planned(plan: Planned) -> Config:
    with tempfile.TemporaryDirectory() as folder:
        write_text(Path(folder, f"{AUTO}.py"), plan.text)
        return _read(Path(folder, f"{AUTO}.py"))


def _target_site(data: Mapping[str, Any]) -> str | None:
    split = SplitSettings.among(data)
    return split.apply(load_cases(split.data_root)).target_site


def _auto_resumes_from(options: RunOptions) -> Path | None:
    stated = _stated(options)
    if not (options.resume or stated.get("resume")):
        return None
    if folder := options.work_dir or stated.get("work_dir"):
        return latest_checkpoint(folder)
    site = folder_name(_target_site(stated.data))
    return latest_checkpoint(default_work_dir(stated.get("method", AUTO)) / site)


def _plan_record(plan: Planned, options: RunOptions) -> dict[str, str]:
    """What two plans for different sites must share to be one method."""
    stated = sorted(
        option
        for option in options.cfg_options
        if option.startswith(_SHAPING) and not option.startswith("randomness.seed=")
    )
    encoder = {"encoder": Path(plan.encoder).name} if plan.encoder else {}
    return encoder | {
        "rules": dfq_mm.__version__,
        "budget": options.budget or "quick",
        "weights": plan.weights,
        "options": digest([stated, options.max_iters, options.amp, options.selection], 8),
    }


def _keep_encoder(cfg: Config, encoder: str | Path, earlier: Path) -> None:
    """A stored plan suits only its own encoder. A checkpoint may have lost that one's folder."""
    backbone, name = cfg.model.backbone, full_name(encoder)
    stored, label = backbone.get("model_name", "a U-Net"), cfg.get(PLAN, {}).get("encoder")
    if stored == LOCAL_PATH and label == Path(name).name:
        backbone.model_name = name
    elif stored not in (name, os.path.abspath(name)):
        raise InputError(
            f"{earlier} was planned for {label if stored == LOCAL_PATH else stored}, not for "
            f"{name}. Repeat that run's options, or start anew in another --work-dir."
        )


def _auto_config(options: RunOptions) -> tuple[Config, RunOptions, Planned | None]:
    """Its config, the options that are still to be applied, and the plan if that is new."""
    resumed = _auto_resumes_from(options)
    earlier = resumed or (options.like and checkpoint_in(Path(options.like)))
    if not earlier:
        plan = planned(options)
        cfg = _read_planned(plan)
        cfg[PLAN] = _plan_record(plan, options)
        return cfg, options, plan
    cfg = stored_plan(earlier, options.cfg_options)
    print(printable(f"The plan is that of {earlier}."))
    if PLAN in cfg and options.budget not in (None, cfg[PLAN].budget):
        raise InputError(
            f"{earlier} was planned for --budget {cfg[PLAN].budget}. Repeat that run's options, or "
            "start anew in another --work-dir."
        )
    if options.encoder is not None:
        _keep_encoder(cfg, options.encoder, earlier)
    elif cfg.model.backbone.get("model_name") == LOCAL_PATH and not options.pretrained:
        raise InputError(f"{earlier} does not record its encoder's folder. Repeat its --encoder.")
    if not resumed and _target_site({**cfg.data, **_stated(options).data}) != cfg.data.target_site:
        raise InputError(
            f"{earlier} was planned for the target site {cfg.data.target_site}, and so may have "
            "measured this run's. Leave out --like."
        )
    # The stored plan has these as --max-iters scaled them, and a resumed run has its weights.
    done = SCALED if options.max_iters else ()
    remaining = [option for option in options.cfg_options if option.partition("=")[0] not in done]
    pretrained = None if resumed else options.pretrained
    return cfg, replace(options, cfg_options=remaining, pretrained=pretrained), None


def length_in_words(cfg: Config, plan: Planned) -> str:
    """The steps that a planned config will take, with its options applied, and their time."""
    steps, batch = cfg.train_cfg.get("max_iters"), cfg.train_dataloader.batch_size
    length = f"{steps:,} steps of {batch}" if isinstance(steps, int) else f"Batches of {batch}"
    # Several ranks have not yet been given their devices.
    if cfg.launcher != "none":
        return f"{length} in each process."
    inputs = Preprocessing.from_dict(plain(cfg.data.preprocessing))
    shape = (batch, inputs.channels, *inputs.size)
    try:
        time = expected_duration(task_of(cfg), plain(cfg.model), shape, steps, plan.scored_inputs)
    except Exception:  # Options can make any model. If one is a mistake, the run will name it.
        return f"{length}."
    return f"{length} should take about {time}."


def _set_amp(cfg: Config) -> None:
    if not torch.cuda.is_available():
        warn(["--amp needs a GPU, and there is none, so it is left out."])
    elif cfg.optim_wrapper.get("type", "OptimWrapper") == "OptimWrapper":
        cfg.optim_wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic")


def warn_of_other_targets(cfg: Config, path: str | Path, targets: Sequence[str | None]) -> None:
    """A planned config has measured its source sites, so none of them is quite unseen."""
    planned_for = str((data_settings(cfg) or {}).get("target_site")).lower()
    others = [site for site in targets if str(site).lower() not in ("none", planned_for, EACH_RUN)]
    if cfg.get("method") == AUTO and planned_for != EACH_RUN and others:
        warn(
            [
                f"{path} was planned from its own source sites, and so may have measured "
                f"{examples(others)}. Name {AUTO} in its place, which plans for each target anew."
            ]
        )


def load_config(config: str | Path, options: RunOptions | None = None) -> Config:
    """The resolved config of a run. Loading a dump of the result gives the same config.

    ``"auto"`` is planned from the source sites, unless it resumes a run, which keeps its plan.
    """
    options, path = options or RunOptions(), Path(AUTO) if config == AUTO else find_config(config)
    if options.budget and config != AUTO:
        raise InputError(f"--budget is for {AUTO}. Give {path.stem} --max-iters instead.")
    if options.encoder is not None and config != AUTO:
        raise InputError(
            f"--encoder is for {AUTO}, which fits the rest of the run to it. In {path.stem}, set "
            "model.backbone to a PretrainedEncoder instead."
        )
    cfg, options, plan = _auto_config(options) if config == AUTO else (_read(path), options, None)
    if config != AUTO:
        warn_of_other_targets(cfg, path, [options.target_site])
    check_options_act(cfg, options.cfg_options)
    merge_options(cfg, options.cfg_options)
    if hooks := as_list(cfg.get("custom_hooks")):
        cfg.custom_hooks = [{"type": hook} if isinstance(hook, str) else hook for hook in hooks]
    cfg.setdefault("method", path.stem)
    changes = _data_options(options)
    if changes and data_settings(cfg) is None:
        raise InputError(
            f"--data-root and --target-site need a multi-site dataset; {path} has none."
        )
    set_data(cfg, changes)
    suit_findings(cfg)
    if options.pretrained is not None:
        set_pretrained(cfg.get("model", {}), str(options.pretrained))
    if options.max_iters is not None:
        set_length(cfg, options.max_iters)
    if options.seed is not None:
        cfg.merge_from_dict({"randomness.seed": options.seed})
    if options.amp:
        _set_amp(cfg)
    cfg.selection = options.selection or cfg.get("selection", "source")
    if cfg.selection not in SELECTIONS:
        raise InputError(
            f"selection must be one of {', '.join(SELECTIONS)}, not {cfg.selection!r}."
        )
    if options.work_dir is not None:
        cfg.work_dir = str(options.work_dir)
    cfg.resume = options.resume or cfg.get("resume", False)
    cfg.launcher = options.launcher
    resumes = cfg.resume and "work_dir" in cfg and latest_checkpoint(cfg.work_dir)
    if options.like is not None and not resumes:
        take_defaults(cfg, checkpoint_in(Path(options.like)))
    if plan:
        changed = [option for option in options.cfg_options if option.startswith(_AFTER_PLANNING)]
        overrides = [f"Your options come after the plan: {' '.join(changed)}"] if changed else []
        print(*map(printable, (*plan.lines, *overrides, length_in_words(cfg, plan))), sep="\n")
    return cfg
