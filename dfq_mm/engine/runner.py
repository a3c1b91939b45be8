"""The runner that the shipped configs name as their ``runner_type``."""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import is_distributed, master_only
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from dfq_mm.data.errors import InputError
from dfq_mm.data.files import atomic_path
from dfq_mm.engine.data_block import share_data
from dfq_mm.engine.pretrained import REMEDY, is_hub_backbone, load_pretrained, take_pretrained
from dfq_mm.engine.tasks import unwrapped

_MUST_NOT_CHANGE = ("source_sites", "preprocessing", "labels", "data")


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


def latest_checkpoint(folder: str | Path) -> Path | None:
    """The furthest periodic checkpoint. ``last_checkpoint`` goes stale when a folder is moved."""
    found = {
        int(match[1]): path
        for path in Path(folder).glob("*.pth")
        if (match := re.fullmatch(r"(?:iter|epoch)_(\d+)\.pth", path.name))
    }
    return found[max(found)] if found else None


@RUNNERS.register_module()
class SiteRunner(Runner):
    """A stock runner that also shares the ``data`` block, checks pretrained weights, writes
    checkpoints atomically, checks what it resumes, and runs distributed on CPUs."""

    _pretrained: dict[str, Any] | None = None

    @classmethod
    def from_cfg(cls, cfg: Any) -> Any:
        cfg = copy.deepcopy(cfg)
        share_data(cfg)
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
        return self._load_from or (None if latest is None else str(latest))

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
        if source and "://" not in source and not os.path.isfile(os.path.expanduser(source)):
            raise InputError(f"there is no checkpoint {source}. Check load_from.")
        if source and self._resume:
            self._resume_same_run(source)
        elif source:
            self.load_checkpoint(source)
        elif self._pretrained:
            weights, prefix = self._pretrained["checkpoint"], self._pretrained.get("prefix")
            load_pretrained(unwrapped(self.model).backbone, str(weights), prefix)

    def _resume_same_run(self, checkpoint: str) -> None:
        groups = self.optim_wrapper.param_groups if self.param_schedulers else []
        fresh = [{key: v for key, v in group.items() if key != "params"} for group in groups]
        schedulers = [(s, copy.deepcopy(s.state_dict())) for s in self.param_schedulers or []]
        self.resume(checkpoint)
        earlier = (self.message_hub.get_info("dataset_meta") or {}).get("dfq_mm")
        now = getattr(self.train_dataloader.dataset, "metainfo", {}).get("dfq_mm")
        for block in (earlier, now) if earlier and now else ():
            block["data"].pop("data_root")
        changed = [key for key in _MUST_NOT_CHANGE if earlier and now and earlier[key] != now[key]]
        if changed:
            raise InputError(
                f"{checkpoint} was trained with {changed[0]} {earlier[changed[0]]}, but this run "
                f"has {now[changed[0]]}. Repeat the first run's options, or use another --work-dir."
            )
        if self.message_hub.get_info("max_iters") != self.max_iters:
            # The saved schedule ends where the first run did, often at a learning rate of 0.
            for group, settings in zip(self.optim_wrapper.param_groups, fresh, strict=False):
                group.update(
                    {key: settings[key] for key in ("lr", "betas", "momentum") if key in settings}
                )
            self.optim_wrapper._global_step = self.iter
            for scheduler, state in schedulers:
                scheduler.load_state_dict(state)
            for step in range(self.iter):
                for scheduler, _ in schedulers:
                    if not scheduler.by_epoch or step < self.epoch:
                        scheduler.step()
            self.logger.info(f"The schedule now runs to iteration {self.max_iters}.")

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        if "://" in out_dir:
            super().save_checkpoint(out_dir, filename, *args, **kwargs)
            return
        with atomic_path(Path(out_dir, filename)) as temporary:
            super().save_checkpoint(out_dir, temporary.name, *args, **kwargs)

    @master_only
    def dump_config(self) -> None:
        with atomic_path(Path(self.work_dir, "config.py")) as temporary:
            self.cfg.dump(str(temporary))
