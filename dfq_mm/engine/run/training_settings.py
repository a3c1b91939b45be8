"""The settings that decide how a run trains, in a form in which two runs can be compared."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.logging import print_log
from mmengine.runner import CheckpointLoader

from dfq_mm.core.contract.combined import as_list
from dfq_mm.core.contract.method_settings import as_recorded, settings_by_method
from dfq_mm.core.methods.etta import ETTA
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.storage.records import paired_settings
from dfq_mm.engine.auto.planner import AUTO
from dfq_mm.engine.checkpoints.saved_config import (
    STARTED_FROM,
    WEIGHT_SOURCES,
    keep_head,
    saved_settings,
)
from dfq_mm.engine.datasets.data_block import site_datasets
from dfq_mm.engine.datasets.multi_site import SplitSettings, plain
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
# They say where things are or how fast they run. The seed and the rule for absent structures
# are checked on their own.
_NO_EFFECT = (
    *WEIGHT_SOURCES,
    *("_scope_", "data_root", "backend_args", "collect_device", "output_dir", "absent", "seed"),
    *("num_workers", "persistent_workers", "pin_memory", "prefetch_factor", "timeout"),
    "priority",  # The runner takes it out of a hook's settings before it saves them.
)
_LENGTH = ("max_iters", "max_epochs")
_VALIDATION_TIMES = ("val_begin", "val_interval", "dynamic_intervals")
# Any other hook may only watch, and so may come and go.
_HOOKS_THAT_TRAIN = (
    *("RDWTLossHook", "FlipAveragingHook", "EMAHook", "SyncBuffersHook", "PreciseBNHook"),
    *("SwitchRecipeHook", "SetAdaptiveMarginsHook"),
)
_ADDED_BY_TRAIN = [{"type": name} for name in ("RunRecordHook", "SelectionHook", "UnseenGapHook")]
_EPISODIC, _WHITENING_HOOK = "EpisodicTrainLoop", "RDWTLossHook"


def _without(value: Any, keys: tuple[str, ...]) -> Any:
    """At any depth. A setting of ``None`` is as good as none."""
    if isinstance(value, Mapping):
        kept = (key for key in value if key not in keys and value[key] is not None)
        return {key: _without(value[key], keys) for key in kept}
    return [_without(item, keys) for item in value] if isinstance(value, list | tuple) else value


def write_out_methods(settings: Config | dict[str, Any], checkpoint: Mapping[str, Any]) -> None:
    """State in a config the defaults that its methods had in a checkpoint's run."""
    runtime = checkpoint.get("message_hub", {}).get("runtime_info", {})
    defaults = runtime.get("dfq_mm_methods", {}).get("defaults", {})
    loop = settings.get("train_cfg") or {}
    methods = as_list(loop.get("methods"))
    if loop.get("type") == _EPISODIC:
        names = (inspect.signature(ETTA).parameters.keys() - {"classifier"}) & loop.keys()
        methods.append({"type": "ETTA", **{name: loop.pop(name) for name in names}})
        loop["type"] = "SiteTrainLoop"
    if methods:
        loop["methods"] = [as_recorded(method, defaults) for method in methods]
    defaults = {"RDWT": runtime.get("dfq_mm_whitening_defaults", {})}
    for hook in settings.get("custom_hooks") or []:
        if hook.get("type") == _WHITENING_HOOK:
            hook.update(as_recorded({**hook, "type": "RDWT"}, defaults), type=_WHITENING_HOOK)
    head = settings.get("model", {}).get("decode_head")
    if isinstance(head, dict) and head.get("type") == "DFQHead" and not head.get("rdwt_reduction"):
        head["rdwt_reduction"] = runtime.get("dfq_mm_head_reduction", "sum")


def _training_settings(text: str, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Of a config's text, for a run that goes on from a checkpoint.

    The split, the preprocessing and the labels are left to the checkpoint's ``dfq_mm`` block,
    which has their defaults too.
    """
    settings = saved_settings({"cfg": text})
    model = settings.setdefault("model", {})
    keep_head(model, checkpoint["meta"])
    model.setdefault("data_preprocessor", settings.pop("data_preprocessor", None))
    write_out_methods(settings, checkpoint)
    in_block = {"preprocessing", "labels", *(field.name for field in fields(SplitSettings))}
    for _, dataset in site_datasets(settings):
        shared = settings.get("data", {}) | dataset
        dataset.clear()
        dataset.update({key: value for key, value in shared.items() if key not in in_block})
    found = _without({name: settings.get(name) for name in SECTIONS}, _NO_EFFECT)
    if "metrics" in found.get("val_evaluator", ()):
        found["val_evaluator"] = found["val_evaluator"]["metrics"]
    for name in ("batch_size", "sampler"):
        found.get("val_dataloader", {}).pop(name, None)
    found["custom_hooks"] = {hook.get("type"): hook for hook in found.get("custom_hooks", [])}
    found["param_scheduler"] = as_list(found.get("param_scheduler"))

    loop = found.setdefault("train_cfg", {})
    loop.pop("form", None)
    if isinstance(fast := loop.pop("fast", None), dict) and "bf16" in fast:
        loop["fast.bf16"] = fast["bf16"]
    steps = as_list(loop.get("augmentations"))
    loop["augmentations"] = [step if isinstance(step, dict) else {"type": step} for step in steps]
    methods = settings_by_method(loop.pop("methods", None), {})
    return found | methods


def _fit_to_any_length(settings: dict[str, Any]) -> None:
    """Leave out what ``--max-iters`` scales."""
    scaled = (*COUNTS, "by_epoch", "convert_to_iter_based", "begin_iter")
    for name in ("param_scheduler", "custom_hooks"):
        settings[name] = _without(settings[name], scaled)


def changed_settings(cfg: Config, checkpoint: Mapping[str, Any]) -> list[str]:
    """``KEY: before → now`` for each setting by which a resumed run would train otherwise.

    Its length may change, and when it validates.
    """
    meta = checkpoint["meta"]
    saved = saved_settings(meta)
    if "model" not in saved:
        return []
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
    for name in {*before["custom_hooks"], *now["custom_hooks"]} - hooks:
        state = "lacked" if name in now["custom_hooks"] else "had"
        print_log(f"The run {state} {name} so far. It is taken only to watch.", level=30)
    for side in both:
        side["custom_hooks"] = {k: v for k, v in side["custom_hooks"].items() if k in hooks}
        side["train_cfg"] = _without(side["train_cfg"], _VALIDATION_TIMES)
    before.setdefault("selection", now.get("selection"))
    if (seed := (cfg.get("randomness") or {}).get("seed")) is not None:
        before["seed"], now["seed"] = meta.get("seed", seed), seed
    return [f"{key}: {old} → {new}" for key, old, new in paired_settings(before, now) if old != new]


def _starting_weights(model: Mapping[str, Any]) -> list[Any]:
    """A checkpoint that is handed on names no local file, so all of those count as one."""
    backbone = model.get("backbone", {})
    initializer = backbone.get("init_cfg")
    file = initializer.get("checkpoint") if isinstance(initializer, dict) else None
    sources = filter(None, (model.get("pretrained"), backbone.get("pretrained"), file))
    return [source if source is True or "://" in source else "a file" for source in sources]


def run_settings(path: Path) -> dict[str, dict[str, str]]:
    """The ``settings`` of a run's summary, from the checkpoint that it scored."""
    checkpoint = CheckpointLoader.load_checkpoint(str(path.resolve()), "meta", logger="silent")
    meta = checkpoint["meta"]
    saved, block = saved_settings(meta), meta["dataset_meta"]["dfq_mm"]
    settings = _training_settings(meta["cfg"], checkpoint)
    hooks = settings["custom_hooks"]
    settings["custom_hooks"] = {k: v for k, v in hooks.items() if v not in _ADDED_BY_TRAIN}
    preprocessing = plain(asdict(Preprocessing.from_dict(block["preprocessing"])))
    split = asdict(SplitSettings.of_checkpoint(block["data"]))
    settings |= {
        "pretrained": _starting_weights(saved.get("model", {}))
        + ["tuned"] * bool(meta.get(STARTED_FROM)),
        "preprocessing": preprocessing,
        "labels": plain(LabelScheme.from_dict(block["labels"]).to_dict()),
        "split": _without(split, ("data_root", "target_site", "source_sites")),
        "test_evaluator": _without(as_list(saved.get("test_evaluator")), ("protocol", *_NO_EFFECT)),
        PLAN: saved.get(PLAN),
    }
    if PLAN in saved or saved.get("method") == AUTO:
        shared = {PLAN, "split", "methods", *settings["methods"]}
        by_site = {name: settings.pop(name) for name in settings.keys() - shared}
    else:
        # A site's own sources decide whether there is a validation, and how volumes are sliced.
        names = ("selection", "val_cfg", "val_dataloader", "val_evaluator")
        by_site = {name: settings.pop(name, None) for name in names}
        by_site["slice_planes"] = preprocessing.pop("slice_planes")
    return setting_digests(settings, by_site)
