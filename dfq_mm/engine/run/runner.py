"""The runner that the shipped configs name as their ``runner_type``."""

import copy
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import is_distributed, master_only
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.registry import RUNNERS
from mmengine.runner import CheckpointLoader, Runner

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.engine.host.data_block import share_data
from dfq_mm.engine.host.pretrained import (
    REMEDY,
    check_covers_backbone,
    is_hub_backbone,
    load_pretrained,
    take_pretrained,
)
from dfq_mm.engine.host.saved_config import STARTED_FROM, sites_seen
from dfq_mm.engine.host.tasks import unwrapped
from dfq_mm.engine.run.resuming import latest_checkpoint, resume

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


@RUNNERS.register_module()
class SiteRunner(Runner):
    """A stock runner that also shares the ``data`` block, checks pretrained weights, writes
    checkpoints atomically, checks what it resumes, and runs distributed on CPUs."""

    _resume: bool
    _pretrained: dict[str, Any] | None = None

    @classmethod
    def from_cfg(cls, cfg: Any) -> Any:
        cfg = copy.deepcopy(cfg)
        share_data(cfg)
        # mmengine shares logs and visualisers between runners with one name and starting second.
        if number := next(_RUNNERS_BUILT):
            cfg["experiment_name"] = f"{cfg.get('experiment_name') or 'run'}-{number + 1}"
        with config_mistakes("settings"):
            return super().from_cfg(cfg)

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        # mmengine 0.10 selects a CUDA device whatever the backend.
        if self.launcher == "pytorch" and not torch.cuda.is_available() and not is_distributed():
            torch.distributed.init_process_group("gloo")
        super().setup_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: Any, model: Any) -> Any:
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

    def build_train_loop(self, loop: Any) -> Any:
        with config_mistakes("train_cfg or train_dataloader"):
            return super().build_train_loop(loop)

    def build_val_loop(self, loop: Any) -> Any:
        with config_mistakes("val_dataloader or val_evaluator"):
            return super().build_val_loop(loop)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        with config_mistakes("optim_wrapper"):
            return super().build_optim_wrapper(optim_wrapper)

    def build_param_scheduler(self, scheduler: Any) -> Any:
        with config_mistakes("param_scheduler"):
            return super().build_param_scheduler(scheduler)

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

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        if fn_name == "before_save_checkpoint":
            kwargs["checkpoint"]["meta"][STARTED_FROM] = self.message_hub.get_info(STARTED_FROM, [])
        super().call_hook(fn_name, **kwargs)

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        if "://" in out_dir:
            super().save_checkpoint(out_dir, filename, *args, **kwargs)
            return
        with atomic_path(Path(out_dir, filename)) as temporary:
            super().save_checkpoint(out_dir, temporary.name, *args, **kwargs)

    @master_only
    def dump_config(self) -> None:
        # The stock place is the work directory, where it may replace the user's own config.
        self.cfg.dump(str(Path(self.log_dir, "config.py")))
