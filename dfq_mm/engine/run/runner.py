"""Handing a config to mmengine, and the runner that the shipped configs name."""

import copy
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.dist import is_distributed, master_only
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.registry import RUNNERS
from mmengine.runner import CheckpointLoader, Runner, TestLoop

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.engine.backbones.pretrained import (
    REMEDY,
    check_covers_backbone,
    is_hub_backbone,
    load_pretrained,
    take_pretrained,
)
from dfq_mm.engine.checkpoints.files import latest_checkpoint
from dfq_mm.engine.checkpoints.local_paths import remove_local_paths
from dfq_mm.engine.checkpoints.saved_config import SEEN, STARTED_FROM, sites_seen
from dfq_mm.engine.checkpoints.seen_cases import seen_marks
from dfq_mm.engine.compat import set_host_device
from dfq_mm.engine.datasets.data_block import (
    case_metric,
    data_settings,
    share_data,
    site_datasets,
    task_of,
)
from dfq_mm.engine.datasets.multi_label import suit_findings
from dfq_mm.engine.datasets.multi_site import SplitSettings, plain
from dfq_mm.engine.host.tasks import BF16, Task, unwrapped
from dfq_mm.engine.run.earlier_run import continue_run, keep_preprocessing
from dfq_mm.engine.run.ranks import SameBuffersHook, shard_by_case
from dfq_mm.engine.run.resuming import check_same_split, resume
from dfq_mm.engine.run.terminal import show_progress
from dfq_mm.inference.models import slab_size
from dfq_mm.inference.networks import chosen_device

#: In the message hub: how long a resumed run had trained before.
SECONDS = "dfq_mm_earlier_seconds"
_RUNNERS_BUILT = itertools.count()


@contextmanager
def config_mistakes(section: str) -> Iterator[None]:
    """What goes wrong while a registry builds a section is a mistake in that section."""
    try:
        yield
    except InputError:
        raise
    except (TypeError, KeyError, ValueError, AssertionError) as error:
        cause = error.args[0] if isinstance(error, KeyError) and error.args else error
        raise InputError(f"in the config's {section}: {cause}") from error


def build_runner(cfg: Config) -> Any:
    """The config's ``runner_type``, by default ``SiteRunner``."""
    Task.load_host(task_of(cfg))
    cfg.setdefault("runner_type", "SiteRunner")
    show_progress(runner := RUNNERS.build(cfg))
    return runner


def training_precision(runner: Any) -> str:
    """``"fp32"``, ``"bf16"`` or ``"fp16"``: that of a runner's latest steps, in any loop."""
    if hasattr(wrapper := runner.optim_wrapper, "loss_scaler"):
        names = {torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
        return names.get(wrapper.cast_dtype, "fp16")
    return "bf16" if getattr(getattr(runner._train_loop, "step", None), "bf16", False) else "fp32"


def scoring_loop(runner: Any, part: str, **metric_settings: Any) -> Any:
    """The config's test loader and evaluator, with a ``CaseMetric``, on a part of the cases."""
    sections = copy.deepcopy({k: runner.cfg.get(k) for k in ("test_dataloader", "test_evaluator")})
    if not sections["test_dataloader"]:
        raise InputError("the config has no test_dataloader to score with.")
    for _, dataset in site_datasets(sections):
        dataset["part"] = part
    case_metric(sections).update(metric_settings)
    with config_mistakes("test_dataloader or test_evaluator"):
        return shard_by_case(TestLoop(runner, *sections.values()))


def _score_in_slabs(cfg: Config) -> None:
    """A host holds several copies of a batch's logits, so large ones get a smaller batch."""
    for part, dataset in site_datasets(cfg):
        complete = "preprocessing" in dataset and "labels" in dataset
        if part != "train" and complete and task_of(cfg) == "segmentation":
            loader = cfg[f"{part}_dataloader"]
            preprocessing = Preprocessing.from_dict(plain(dataset["preprocessing"]))
            classes = LabelScheme.from_dict(plain(dataset["labels"])).classes
            if loader.get("batch_size", 1) > 1:
                loader["batch_size"] = slab_size(
                    loader["batch_size"], preprocessing.size, len(classes)
                )


@RUNNERS.register_module()
class SiteRunner(Runner):
    """A stock runner that also shares the ``data`` block, checks pretrained weights, writes
    checkpoints atomically, checks what it resumes, bounds the memory of scoring, and runs
    distributed on CPUs."""

    _resume: bool
    _pretrained: dict[str, Any] | None = None
    #: The marks of the images that the weights have seen.
    _seen: Sequence[str] = ()

    build_train_loop = config_mistakes("train_cfg or train_dataloader")(Runner.build_train_loop)
    build_optim_wrapper = config_mistakes("optim_wrapper")(Runner.build_optim_wrapper)
    build_param_scheduler = config_mistakes("param_scheduler")(Runner.build_param_scheduler)

    @classmethod
    def from_cfg(cls, cfg: Config) -> Any:
        cfg = copy.deepcopy(cfg)
        continue_run(cfg)
        suit_findings(cfg)
        share_data(cfg)
        # mmengine up to 0.10.7 shares logs between runners with one name and starting second.
        if number := next(_RUNNERS_BUILT):
            cfg["experiment_name"] = f"{cfg.get('experiment_name') or 'run'}-{number + 1}"
        with config_mistakes("settings"):
            _score_in_slabs(cfg)
            return super().from_cfg(cfg)

    @config_mistakes("val_dataloader or val_evaluator")
    def build_val_loop(self, loop: Any) -> Any:
        if self.distributed and not any(isinstance(hook, SameBuffersHook) for hook in self.hooks):
            self.register_hook(SameBuffersHook())
        return shard_by_case(super().build_val_loop(loop))

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        self._started = time.monotonic()
        # mmengine up to 0.10.7 selects a CUDA device whatever the backend.
        if self.launcher == "pytorch" and not torch.cuda.is_available() and not is_distributed():
            torch.distributed.init_process_group("gloo")
        super().setup_env(env_cfg)
        set_host_device(chosen_device(None))

    def wrap_model(self, model_wrapper_cfg: Any, model: Any) -> Any:
        # mmengine up to 0.10.7 always gives DDP device_ids, which a model on the CPU refuses.
        if self.distributed and not torch.cuda.is_available() and model_wrapper_cfg is None:
            return MMDistributedDataParallel(
                module=revert_sync_batchnorm(model),
                broadcast_buffers=False,
                find_unused_parameters=self.cfg.get("find_unused_parameters", False),
            )
        return super().wrap_model(model_wrapper_cfg, model)

    def _resumes_from(self) -> str | None:
        if not self._resume:
            return None
        latest = latest_checkpoint(self.work_dir)
        # A run that began from load_from and was killed goes on from its own checkpoint.
        return self._load_from if latest is None else str(latest)

    def _prepare_as_trained(self, loader: Any) -> None:
        """Give a loader that is yet to be built the preprocessing of the weights to be loaded."""
        source = os.path.expanduser(self._resumes_from() or self._load_from or "")
        if isinstance(loader, dict) and os.path.isfile(source):
            meta = CheckpointLoader.load_checkpoint(source, "meta", "silent").get("meta", {})
            keep_preprocessing({"test_dataloader": loader}, meta)

    def val(self) -> Any:
        self._prepare_as_trained(self._val_dataloader)
        return super().val()

    def test(self) -> Any:
        self._prepare_as_trained(self._test_dataloader)
        return super().test()

    def build_model(self, model: Any) -> Any:
        if not isinstance(model, dict):
            return super().build_model(model)
        model = copy.deepcopy(model)
        self._pretrained = take_pretrained(model)
        backbone = model.get("backbone", {})
        if is_hub_backbone(backbone) and (self._load_from or self._resumes_from()):
            backbone["pretrained"] = False
        try:
            with config_mistakes("model"):
                built = super().build_model(model)
        except (InputError, ImportError):
            raise
        except Exception as error:  # The hubs' clients share no base class of errors.
            if not (is_hub_backbone(backbone) and backbone.get("pretrained", True)):
                raise
            name = backbone.get("model_name")
            raise InputError(f"cannot get the pretrained {name}: {error}\n{REMEDY}") from None
        if hasattr(getattr(built, "backbone", None), "architecture"):
            self.cfg.model.backbone.architecture = built.backbone.architecture
        return built

    def load_or_resume(self) -> None:
        if self._has_loaded:
            return
        source = self._resumes_from() or self._load_from
        backbone = getattr(unwrapped(self.model), "backbone", None)
        if source and "://" not in source and not os.path.isfile(os.path.expanduser(source)):
            raise InputError(f"there is no checkpoint {source}. Check load_from.")
        if source:
            content = CheckpointLoader.load_checkpoint(source, "cpu")
            # Weights without an optimiser, such as best.pth, are a start and not a run to continue.
            if self._resume and "optimizer" in content:
                resume(self, source)
                self._seen = seen_marks(content.get("meta", {}))
                return
            if backbone is not None:
                check_covers_backbone(backbone, content, source)
            self._resume = False
            meta = self.load_checkpoint(source).get("meta", {})
        elif self._pretrained and backbone is not None:
            weights, prefix = self._pretrained["checkpoint"], self._pretrained.get("prefix")
            meta = load_pretrained(backbone, str(weights), prefix)
        else:
            return
        self.message_hub.update_info(STARTED_FROM, sites_seen(meta))
        self._seen = seen_marks(meta)

    def _mark_training_cases(self) -> None:
        if data := data_settings(self.cfg):
            settings = SplitSettings.among(data)
            split = settings.apply(table := load_cases(settings.data_root))
            used = replace(table, cases=split.train + split.val)
            self._seen = seen_marks({SEEN: self._seen}, used)

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        checkpoint, saving = kwargs.get("checkpoint", {}), fn_name == "before_save_checkpoint"
        if fn_name == "before_train":
            self._mark_training_cases()
        elif fn_name == "after_load_checkpoint" and self._resume:
            check_same_split(self, checkpoint.get("meta", {}))
        elif saving:
            checkpoint["meta"][SEEN] = list(self._seen)
            checkpoint["meta"][STARTED_FROM] = self.message_hub.get_info(STARTED_FROM, [])
            checkpoint["meta"][BF16] = training_precision(self) == "bf16"
            seconds = self.message_hub.get_info(SECONDS, 0) + time.monotonic() - self._started
            checkpoint["message_hub"]["runtime_info"][SECONDS] = seconds
        super().call_hook(fn_name, **kwargs)
        # Weights without an optimiser, such as best.pth, are made to be handed on.
        if saving and "optimizer" not in checkpoint:
            remove_local_paths(checkpoint, self.work_dir)

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        if "://" in out_dir:
            super().save_checkpoint(out_dir, filename, *args, **kwargs)
            return
        with atomic_path(Path(out_dir, filename)) as temporary:
            super().save_checkpoint(out_dir, temporary.name, *args, **kwargs)

    @master_only
    def dump_config(self) -> None:
        # mmengine up to 0.10.7 writes it in the work directory, maybe over the user's own config.
        self.cfg.dump(str(Path(self.log_dir, "config.py")))
