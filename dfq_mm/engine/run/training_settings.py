"""The settings that decide how a run trains, in a form in which two runs can be compared."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from mmengine import Config

from dfq_mm.core.contract.combined import as_list
from dfq_mm.core.contract.method_settings import as_recorded, settings_by_method
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.storage.resuming import check_same_settings
from dfq_mm.display import warn
from dfq_mm.engine.auto.planner import AUTO
from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.engine.checkpoints.migrations import upgrade_config
from dfq_mm.engine.checkpoints.saved_config import (
    HEAD_REDUCTION,
    STARTED_FROM,
    WEIGHT_SOURCES,
    WHITENING_DEFAULTS,
    dataset_block,
    saved_settings,
)
from dfq_mm.engine.datasets.data_block import site_datasets
from dfq_mm.engine.datasets.multi_site import SplitSettings, plain
from dfq_mm.engine.loop.episodic_loop import take_etta_settings
from dfq_mm.engine.run.run_length import COUNTS
from dfq_mm.metrics.run_records import setting_digests

#: The config's record of how ``auto`` was asked to plan it.
PLAN = "plan"
#: The parts of a config that training and the choice of a checkpoint read.
SECTIONS = (
    *("model", "data_preprocessor", "optim_wrapper", "param_scheduler", "auto_scale_lr"),
    *("train_cfg", "train_dataloader", "randomness", "sync_bn"),
    *("selection", "val_cfg", "val_dataloader", "val_evaluator", "custom_hooks"),
)
# They say where things are or how fast they run. The seed is checked on its own.
_NO_EFFECT = (
    *WEIGHT_SOURCES,
    *("_scope_", "data_root", "backend_args", "collect_device", "output_dir", "seed"),
    *("num_workers", "persistent_workers", "pin_memory", "prefetch_factor", "timeout"),
    "priority",  # The runner takes it out of a hook's settings before it saves them.
)
# A report tells runs apart by these on its own.
_SCORING_RULES = ("protocol", "absent", *_NO_EFFECT)
_LENGTH = ("max_iters", "max_epochs")
_VALIDATION_TIMES = ("val_begin", "val_interval", "dynamic_intervals")
# Any other hook is assumed only to observe, and so may be added or removed on resuming.
_HOOKS_THAT_TRAIN = (
    *("RDWTLossHook", "FlipAveragingHook", "EMAHook", "SyncBuffersHook", "PreciseBNHook"),
    *("SwitchRecipeHook", "SetAdaptiveMarginsHook"),
)
_ADDED_BY_TRAIN = [{"type": name} for name in ("RunRecordHook", "SelectionHook", "UnseenGapHook")]
_EPISODIC, _WHITENING_HOOK = "EpisodicTrainLoop", "RDWTLossHook"


def _without(value: Any, keys: tuple[str, ...]) -> Any:
    """At any depth. A setting of ``None`` is as good as none."""
    if isinstance(value, Mapping):
        return {k: _without(v, keys) for k, v in value.items() if k not in keys and v is not None}
    return [_without(item, keys) for item in value] if isinstance(value, list | tuple) else value


def write_out_methods(settings: Config | dict[str, Any], checkpoint: Mapping[str, Any]) -> None:
    """State in a config the defaults that its methods had in a checkpoint's run."""
    runtime = checkpoint.get("message_hub", {}).get("runtime_info", {})
    defaults = runtime.get("dfq_mm_methods", {}).get("defaults", {})
    loop = settings.get("train_cfg") or {}
    methods = as_list(loop.get("methods"))
    if loop.get("type") == _EPISODIC:
        methods.append({"type": "ETTA", **take_etta_settings(loop)})
        loop["type"] = "SiteTrainLoop"
    if methods:
        loop["methods"] = [as_recorded(method, defaults) for method in methods]
    defaults = {"RDWT": runtime.get(WHITENING_DEFAULTS, {})}
    for hook in settings.get("custom_hooks") or []:
        if hook.get("type") == _WHITENING_HOOK:
            hook.update(as_recorded({**hook, "type": "RDWT"}, defaults), type=_WHITENING_HOOK)
    head = settings.get("model", {}).get("decode_head")
    if isinstance(head, dict) and head.get("type") == "DFQHead" and HEAD_REDUCTION in runtime:
        head["rdwt_reduction"] = head.get("rdwt_reduction") or runtime[HEAD_REDUCTION]


def _training_settings(text: str, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Of a config's text, for a run that goes on from a checkpoint.

    The split, the preprocessing and the labels are left to the checkpoint's ``dfq_mm`` block,
    which has their defaults too.
    """
    settings = saved_settings({"cfg": text})
    model = settings.setdefault("model", {})
    upgrade_config(settings, checkpoint["meta"])
    model.setdefault("data_preprocessor", settings.pop("data_preprocessor", None))
    write_out_methods(settings, checkpoint)
    in_block = {"preprocessing", "labels", *(field.name for field in fields(SplitSettings))}
    for _, dataset in site_datasets(settings):
        shared = settings.get("data", {}) | dataset
        dataset.clear()
        dataset.update({key: value for key, value in shared.items() if key not in in_block})
    sections = _without({name: settings.get(name) for name in SECTIONS}, _NO_EFFECT)
    if "metrics" in sections.get("val_evaluator", ()):
        sections["val_evaluator"] = sections["val_evaluator"]["metrics"]
    for name in ("batch_size", "sampler"):
        sections.get("val_dataloader", {}).pop(name, None)
    sections["custom_hooks"] = {hook.get("type"): hook for hook in sections.get("custom_hooks", [])}
    sections["param_scheduler"] = as_list(sections.get("param_scheduler"))

    loop = sections.setdefault("train_cfg", {})
    if isinstance(fast := loop.pop("fast", None), dict) and "bf16" in fast:
        loop["fast.bf16"] = fast["bf16"]
    steps = as_list(loop.get("augmentations"))
    loop["augmentations"] = [step if isinstance(step, dict) else {"type": step} for step in steps]
    methods = settings_by_method(loop.pop("methods", None), {})
    return sections | methods


def _fit_to_any_length(settings: dict[str, Any]) -> None:
    """Leave out what ``--max-iters`` scales."""
    scaled = (*COUNTS, "by_epoch", "convert_to_iter_based", "begin_iter")
    for name in ("param_scheduler", "custom_hooks"):
        settings[name] = _without(settings[name], scaled)


def check_same_training(cfg: Config, path: Path) -> None:
    """Refuse to resume from a checkpoint with settings by which the run would train otherwise.

    Its length may change, and when and on how large a sample it validates.
    """
    checkpoint = read_checkpoint(path, "meta")
    meta = checkpoint["meta"]
    if "model" not in saved_settings(meta):
        return
    # Both as text, which spells classes and tuples in one way.
    both = before, now = [_training_settings(t, checkpoint) for t in (meta["cfg"], cfg.pretty_text)]
    lengths = [[side["train_cfg"].pop(name, None) for name in _LENGTH] for side in both]
    if lengths[0] != lengths[1]:
        for side in both:
            _fit_to_any_length(side)
        # A short run has no room for some phases of the schedule.
        fewer, more = sorted((side["param_scheduler"] for side in both), key=len)
        if fewer and all(phase in more for phase in fewer):
            now["param_scheduler"] = before["param_scheduler"]
    hooks = {*_HOOKS_THAT_TRAIN, *(before["custom_hooks"].keys() & now["custom_hooks"].keys())}
    ours = {hook["type"] for hook in _ADDED_BY_TRAIN}
    for name in {*before["custom_hooks"], *now["custom_hooks"]} - hooks - ours:
        state = "lacked" if name in now["custom_hooks"] else "had"
        warn([f"The run {state} {name} so far. It is assumed not to affect training."])
    for side in both:
        side["custom_hooks"] = {k: v for k, v in side["custom_hooks"].items() if k in hooks}
        side["train_cfg"] = _without(side["train_cfg"], _VALIDATION_TIMES)
        side["val_dataloader"] = _without(side.get("val_dataloader"), ("max_cases",))
    before.setdefault("selection", now.get("selection"))
    if (seed := (cfg.get("randomness") or {}).get("seed")) is not None:
        before["seed"], now["seed"] = meta.get("seed", seed), seed
    check_same_settings(path, before, now)


def _starting_weights(model: Mapping[str, Any]) -> list[Any]:
    """A checkpoint that is handed on names no local file, so all of those count as one."""
    backbone = model.get("backbone", {})
    initializer = backbone.get("init_cfg")
    file = initializer.get("checkpoint") if isinstance(initializer, dict) else None
    sources = filter(None, (model.get("pretrained"), backbone.get("pretrained"), file))
    return [source if source is True or "://" in source else "a file" for source in sources]


def run_settings(path: Path) -> dict[str, dict[str, str]]:
    """The ``settings`` of a run's summary, from the checkpoint that it scored."""
    checkpoint = read_checkpoint(path, "meta")
    meta = checkpoint["meta"]
    saved, block = saved_settings(meta), dataset_block(meta)
    settings = _training_settings(meta["cfg"], checkpoint)
    hooks = settings["custom_hooks"]
    settings["custom_hooks"] = {k: v for k, v in hooks.items() if v not in _ADDED_BY_TRAIN}
    preprocessing = plain(asdict(Preprocessing.from_dict(block["preprocessing"])))
    split = asdict(SplitSettings.among(block["data"]))
    settings |= {
        "pretrained": _starting_weights(saved.get("model", {}))
        + ["tuned"] * bool(meta.get(STARTED_FROM)),
        "preprocessing": preprocessing,
        "labels": plain(LabelScheme.from_dict(block["labels"]).to_dict()),
        "split": _without(split, ("data_root", "target_site", "source_sites")),
        "test_evaluator": _without(as_list(saved.get("test_evaluator")), _SCORING_RULES),
        PLAN: saved.get(PLAN),
    }
    if PLAN in saved or saved.get("method") == AUTO:
        shared = {PLAN, "split", "methods", *settings["methods"]}
        by_site = {name: settings.pop(name) for name in settings.keys() - shared}
    else:
        # A site's own sources decide whether there is a validation, and how volumes are read.
        names = ("selection", "val_cfg", "val_dataloader", "val_evaluator")
        by_site = {name: settings.pop(name, None) for name in names}
        by_site |= {name: preprocessing.pop(name) for name in ("slice_planes", "window")}
    return setting_digests(settings, by_site)
