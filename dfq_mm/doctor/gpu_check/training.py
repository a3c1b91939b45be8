"""Training under mmengine, as ``dfq_mm.train`` does it."""

from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from dfq_mm.api.training import train
from dfq_mm.doctor import trial_runs
from dfq_mm.doctor.gpu_check.setting import Result, Setting
from dfq_mm.engine.loop import steps
from dfq_mm.engine.loop.loops import SiteTrainLoop
from dfq_mm.seg.benchmark.timing import StopwatchHook

_REPLAYS = 12
# bf16 in place of fp32 changes these losses by 0.2%, and replaying one batch over and over by 3%.
_REPLAY_TOLERANCE = 0.01


def _losses(runner: Any) -> list[float]:
    return runner.message_hub.get_scalar("train/loss").data[0].tolist()


def _trained(
    setting: Setting, name: str, config: str, sites: Path, *options: str
) -> tuple[Result, Any]:
    """The result, and the finished runner."""
    size, runners, stock_run = setting.sizes.models[name], [], SiteTrainLoop.run
    hook = StopwatchHook(trial_runs.UNTIMED, max(size.steps // 20, 1))

    def timed_run(loop: SiteTrainLoop) -> Any:
        runners.append(loop.runner)
        loop.runner.register_hook(hook)
        return stock_run(loop)

    with mock.patch.object(SiteTrainLoop, "run", timed_run):
        run = train(
            sites,
            config=config,
            target_site=max(path.name for path in sites.iterdir() if path.is_dir()),
            work_dir=setting.folder / name / "run",
            pretrained="none",
            max_iters=size.steps,
            cfg_options=(*size.cfg_options, *options),
        )
    runner = runners[-1]
    segments = run.summary["task"] == "segmentation"
    key, title = ("dice", "Dice") if segments else ("balanced_accuracy", "balanced accuracy")
    score = run.summary["source"]["mean"][key]
    learned = setting.learned(name, _losses(runner), f"validation {title}", score)
    faults, obstacle = list(learned.faults), trial_runs.why_not_captured(runner)
    if obstacle and steps.recorder_for(setting.device):
        faults.append(f"not captured, because {obstacle}")
    if run.summary["device"] != setting.device.type:
        faults.append(f"it ran on {run.summary['device']}")
    pace = trial_runs.pace(runner, hook.stopwatch.milliseconds())
    measured = f"{size.steps} steps, {pace}, {'eager' if obstacle else 'captured'}"
    return Result(f"{measured}; {learned.measured}", faults, run.checkpoint), runner


def auto(setting: Setting, name: str) -> Result:
    return _trained(setting, name, "auto", setting.training_sites(name))[0]


def classifier(setting: Setting, name: str) -> Result:
    """``auto`` on classes of three to one, for which it weights the loss."""
    sites = setting.training_sites(name)
    for folder in sites.glob("*/stroma"):
        for number, path in enumerate(sorted(folder.iterdir())):
            if number % 3:
                path.unlink()
    result, runner = _trained(setting, name, "auto", sites)
    if any(getattr(part, "class_weight", None) is not None for part in runner.model.modules()):
        return result
    return Result(result.measured, [*result.faults, "the classes have no weights"], result.model)


def dfq(setting: Setting, name: str) -> Result:
    pixels = f"data.preprocessing.size={setting.sizes.models[name].pixels}"
    return _trained(setting, name, "dfq_mit-b3_fundus", setting.training_sites(name), pixels)[0]


def replay(setting: Setting, _name: str) -> Result | str:
    """Two whole runs from one seed, where a run's own check compares two steps."""
    if steps.recorder_for(setting.device) is None:
        return "capture needs CUDA"
    options = ("train_cfg.fast.bf16=False", "train_cfg.fast.defer_logging=False")
    eager, captured = (trial_runs.train(on, _REPLAYS, options)[0] for on in (False, True))
    if obstacle := trial_runs.why_not_captured(captured):
        return Result("", [f"not captured, because {obstacle}"])
    pairs = zip(_losses(eager), _losses(captured), strict=True)
    error = np.max([abs(found / expected - 1) for expected, found in pairs])
    measured = f"over {_REPLAYS} replays in fp32, the loss is within {error:.1e} of an eager run's"
    is_close = error <= _REPLAY_TOLERANCE
    return Result(measured, [] if is_close else [f"{_REPLAY_TOLERANCE:.0e} is allowed"])
