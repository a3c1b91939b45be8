"""What the trainers share: the ``dfq_mm`` block, its guards and the log."""

import os
import random
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from batchgenerators.utilities.file_and_folder_operations import load_pickle
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import distributed

from dfq_mm.core.contract.watchdog import Watchdog
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import examples
from dfq_mm.data.storage.files import atomic_path, remove_half_written
from dfq_mm.data.storage.locks import locked_folder
from dfq_mm.data.storage.records import digest, load_object, read_record, write_record
from dfq_mm.data.storage.resuming import check_same_data
from dfq_mm.metrics.run_records import write_losses, write_progress
from nnunet_plugin.block import KEY, Block
from nnunet_plugin.folders import read_json
from nnunet_plugin.models.loading import load_folder
from nnunet_plugin.training.labels import check_preprocessed, check_raw, check_region_order

CUDA = torch.device("cuda")
_STOCK_FOLDS = 5
_DATA_RECORD = "dfq_mm_data.json"


class BlockTrainer(nnUNetTrainer):
    """nnU-Net's training, for as long as the ``dfq_mm`` block says and never on the target site."""

    needs_sites = False

    # nnU-Net looks these arguments up by name, so the signature has to be exactly its own.
    def __init__(
        self,
        plans: dict,
        configuration: str,
        fold: int,
        dataset_json: dict,
        device: torch.device = CUDA,
    ) -> None:
        folder = Path(os.environ.get("nnUNet_preprocessed", ""), plans["dataset_name"])  # noqa: SIM112
        self.block_source = f"the {KEY} block of {folder / 'dataset.json'}"
        self.block = Block.parse(dataset_json.get(KEY, {}), self.block_source)
        super().__init__(plans, configuration, fold, dataset_json, device)
        self._set_schedule()
        self.save_every: int = self.block.save_every or self.save_every
        if self.block.batch_size:
            self.configuration_manager.configuration["batch_size"] = self.block.batch_size
        self.sites: dict[str, str] = {}
        # `nnUNetv2_train -device cpu` takes every core of the machine, even inside a smaller job.
        if self.device.type == "cpu" and os.environ.get("OMP_NUM_THREADS", "").isdigit():
            torch.set_num_threads(max(int(os.environ["OMP_NUM_THREADS"]), 1))

    def _set_schedule(self) -> None:
        self.schedule = self.block.schedule(
            self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch
        )
        self.num_epochs: int = self.schedule.epochs
        self.num_iterations_per_epoch: int = self.schedule.iterations_per_epoch
        self.num_val_iterations_per_epoch: int = self.schedule.validation_iterations
        self.watchdog = Watchdog(
            self.schedule.iterations, lambda message: self.print_to_log_file(f"WARNING: {message}")
        )

    def initialize(self) -> None:
        # nnU-Net's way to shorten a run is a subclass that sets these after ``__init__``.
        planned = self.schedule.epochs, self.schedule.iterations_per_epoch
        if (self.num_epochs, self.num_iterations_per_epoch) != planned:
            self._set_schedule()
        self._check_data()
        self._seed(0)
        super().initialize()

    def configure_optimizers(self) -> Any:
        # Without deep supervision the coarser heads get no gradient, and under nnunetv2 2.8.1 DDP
        # waits for it. This is the only call between building the network and wrapping it.
        if self.is_ddp and not self.enable_deep_supervision:
            heads = getattr(getattr(self.network, "decoder", None), "seg_layers", [])
            for head in heads[:-1]:
                head.requires_grad_(False)
        return super().configure_optimizers()

    def run_training(self) -> None:
        first = self.local_rank == 0
        with (
            locked_folder(self.output_folder, "fold or nnUNet_results") if first else nullcontext()
        ):
            if first:
                remove_half_written(Path(self.output_folder), "*.pth")
            super().run_training()

    def _seed(self, stage: int) -> None:
        if self.block.seed is not None:
            sequence = np.random.SeedSequence([self.block.seed, self.local_rank, stage])
            seed = int(sequence.generate_state(1)[0])
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)

    def _check_data(self) -> None:
        folder = self.preprocessed_dataset_folder
        if not Path(folder).is_dir():
            raise InputError(
                f"{folder} is missing. Run nnUNetv2_plan_and_preprocess with "
                f"-c {self.configuration_name} first."
            )
        cases = sorted(infer_dataset_class(folder).get_identifiers(folder))
        if self.needs_sites or self.block.names_sites:
            self.sites = self.block.sites_of(cases, self.block_source)
        target = self.block.target_site
        if seen := [case for case, site in self.sites.items() if site == str(target)]:
            raise InputError(
                f"{folder} holds {examples(seen)} of the target site {target}, so the plans have "
                "seen it. Write a data set without it: `dfq-mm nnunet prepare RAW_DATASET_FOLDER "
                f"--dataset-id NEW_NUMBER --target-site {target}`."
            )
        if self.fold != "all":
            self._check_fold(set(cases))
        raw = Path(os.environ.get("nnUNet_raw", ""), self.plans_manager.dataset_name)  # noqa: SIM112
        self._check_labels(raw / "dataset.json", [Path(folder, f"{c}.pkl") for c in cases[:1]])
        if (raw / "dataset.json").is_file() and (
            read_json(raw / "dataset.json").get(KEY) != self.dataset_json.get(KEY)
        ):
            self.print_to_log_file(
                f"WARNING: {raw / 'dataset.json'} differs from {self.block_source}, which is the "
                "one in use. `dfq-mm nnunet prepare --dataset-id N` copies it over."
            )

    def _check_labels(self, raw: Path, properties: list[Path]) -> None:
        in_use = Path(self.preprocessed_dataset_folder_base, "dataset.json")
        check_region_order(self.label_manager, raw if raw.is_file() else in_use)
        warnings = [check_raw(read_json(raw), self.dataset_json, raw)] if raw.is_file() else []
        for path in properties:
            sampled = load_pickle(str(path))["class_locations"]
            warnings.append(check_preprocessed(self.label_manager, sampled, in_use))
        for warning in filter(None, warnings):
            self.print_to_log_file(f"WARNING: {warning}")

    def _check_same_data(self) -> None:
        """Refuse to continue on other data than the fold began with, and record a new fold's."""
        path = Path(self.output_folder, _DATA_RECORD)
        measured = Path(self.preprocessed_dataset_folder_base, "dataset_fingerprint.json")
        parts = {
            "cases": [sorted(names) for names in self.do_split()],
            "labels": self.dataset_json["labels"],
            "images": load_object(measured),
        }
        now = {name: digest(part, 16, sort_keys=True) for name, part in parts.items()}
        earlier = read_record(path) if self.current_epoch else {}
        changed = [name for name in now if earlier.get(name, now[name]) != now[name]]
        base = self.preprocessed_dataset_folder_base
        check_same_data(self.output_folder, [f"{base} has other {name}" for name in changed])
        if self.local_rank == 0:
            write_record(path, now)

    def _check_fold(self, cases: set[str]) -> None:
        path = Path(self.preprocessed_dataset_folder_base, "splits_final.json")
        splits = read_json(path) if path.is_file() else None
        count = _STOCK_FOLDS if splits is None else len(splits)
        remedy = "`dfq-mm nnunet prepare --dataset-id N --overwrite-splits --folds F` writes folds"
        if not 0 <= self.fold < count:
            raise InputError(
                f"fold {self.fold} is not in {path}, and nnU-Net would answer with a random split. "
                f"Choose 0 to {count - 1}, or all; {remedy}."
            )
        listed = [*splits[self.fold]["train"], *splits[self.fold]["val"]] if splits else []
        if absent := [case for case in listed if case not in cases]:
            raise InputError(
                f"fold {self.fold} of {path} lists {examples(absent)}, which "
                f"{self.preprocessed_dataset_folder} lacks. Preprocess again; or {remedy}."
            )

    def on_train_start(self) -> None:
        if not self.was_initialized:
            self.initialize()
        self._check_same_data()
        super().on_train_start()
        self._write_progress()

    def on_train_epoch_start(self) -> None:
        # Seeding by the epoch makes a continued run draw what an unbroken one would.
        self._seed(self.current_epoch + 1)
        done_after = self.schedule.done_after
        self.num_iterations_per_epoch = done_after(self.current_epoch + 1) - done_after(
            self.current_epoch
        )
        super().on_train_epoch_start()

    def _added_terms(self) -> list[str]:
        return [key for key in self.logger.get_checkpoint() if key.startswith("loss_")]

    def on_train_epoch_end(self, train_outputs: list[dict]) -> None:
        super().on_train_epoch_end(train_outputs)
        if self.is_ddp and len(train_outputs[0]) > 1:
            by_rank: list[Any] = [None] * distributed.get_world_size()
            distributed.all_gather_object(by_rank, train_outputs)
            train_outputs = [output for outputs in by_rank for output in outputs]
        for name in (name for name in train_outputs[0] if name != "loss"):
            self.logger.get_checkpoint().setdefault(f"loss_{name}", [0.0] * self.current_epoch)
        for name in (key.removeprefix("loss_") for key in self._added_terms()):
            values = np.array([output.get(name, 0.0) for output in train_outputs])
            # A step that overflowed fp16 was skipped by the scaler, and says nothing of the loss.
            finite = values[np.isfinite(values)]
            mean = float(finite.mean()) if len(finite) else float("nan")
            self.logger.log(f"loss_{name}", mean, self.current_epoch)
            if name in train_outputs[0]:
                self.print_to_log_file(f"loss_{name}", round(mean, 4))

    def on_validation_epoch_end(self, val_outputs: list[dict]) -> None:
        super().on_validation_epoch_end(val_outputs)
        has_foreground = any(
            np.any(output["tp_hard"] + output["fp_hard"]) for output in val_outputs
        )
        self.watchdog.validated(
            self.schedule.done_after(self.current_epoch + 1), not has_foreground
        )

    def on_epoch_end(self) -> None:
        super().on_epoch_end()
        self._write_progress()

    def _write_progress(self) -> None:
        """Both files come from the log that checkpoints carry, so ``--c`` repeats no line."""
        if self.local_rank != 0:
            return
        log = self.logger.get_checkpoint()
        losses = {}
        for epoch, segmentation in enumerate(log["train_losses"]):
            terms = {"loss_segmentation": float(segmentation)}
            for name in self._added_terms():
                if any(log[name]):
                    terms[name] = log[name][epoch]
            losses[self.schedule.done_after(epoch + 1)] = {"loss": sum(terms.values()), **terms}
        write_losses(self.output_folder, losses)

        seconds = float(
            sum(np.subtract(log["epoch_end_timestamps"], log["epoch_start_timestamps"]))
        )
        done, total = self.schedule.done_after(self.current_epoch), self.schedule.iterations
        eta = seconds / done * (total - done) if done else None
        write_progress(self.output_folder, done, total, eta, train_seconds=seconds)

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        """nnU-Net's own, and then the record for flags. No other rank waits for it any more."""
        super().perform_actual_validation(save_probabilities)
        if self.local_rank == 0:
            try:
                load_folder(self.output_folder, str(self.device)).record_training_data()
            except InputError as error:
                self.print_to_log_file(f"WARNING: `dfq-mm predict` will lack some flags: {error}")

    def save_checkpoint(self, filename: str) -> None:
        if self.local_rank != 0 or self.disable_checkpointing:
            super().save_checkpoint(filename)
            return
        # Killed while it writes in place, nnU-Net leaves a checkpoint that `--c` cannot read.
        with atomic_path(filename) as temporary:
            super().save_checkpoint(str(temporary))
