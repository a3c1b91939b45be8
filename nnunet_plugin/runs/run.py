"""``dfq-mm nnunet run``: one leave-one-site-out run, from a case table to its scores."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dfq_mm.core.contract.combined import Methods
from dfq_mm.data.cases import CaseTable
from dfq_mm.data.cores import usable_cores
from dfq_mm.data.errors import InputError, as_input_error
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.splits import SPLIT_VERSION, Split, split_cases
from dfq_mm.data.storage.files import write_json, write_text
from dfq_mm.data.storage.locks import locked_folder
from dfq_mm.data.storage.resuming import check_same_data, check_same_settings
from dfq_mm.inference.checkpoints import load_checkpoint
from dfq_mm.inference.networks import chosen_device, device_facts
from dfq_mm.metrics.protocols import get_protocol
from dfq_mm.metrics.results import CASES, SUMMARY, read_results, withdraw_summary, write_results
from dfq_mm.metrics.run_records import LOSSES, PROGRESS, RunFacts
from dfq_mm.metrics.scoring import FolderScores, score_folder
from nnunet_plugin import BASELINE_TRAINER, STOCK_TRAINER, TRAINERS
from nnunet_plugin.block import Block, with_settings
from nnunet_plugin.datasets.prepare import PrepareOptions, known_labels, prepare
from nnunet_plugin.datasets.raw_cases import identifiers
from nnunet_plugin.folders import Folders, read_json
from nnunet_plugin.install import DISCOVERY_FOLDER, nnunet_folder
from nnunet_plugin.runs.launch import run_command
from nnunet_plugin.runs.run_settings import STATE, read_state, run_settings
from nnunet_plugin.runs.stored_files import check_run
from nnunet_plugin.training.recipe import Recipe

PREDICTIONS = "predictions"
_DATASET = "Dataset001_Run"
_PLANS = "nnUNetPlans"


@dataclass(frozen=True)
class NnUNetRunOptions:
    """The options of ``dfq-mm nnunet run``; ``settings`` holds each ``--set``."""

    trainer: str
    configuration: str
    target_site: str
    work_dir: Path
    seed: int = 0
    max_iters: int | None = None
    settings: Sequence[str] = ()
    planner: str = "ExperimentPlanner"
    labels: LabelScheme | None = None
    regions: bool = False
    modality: str | None = None
    protocol: str = "strict"
    method: str | None = None
    device: str | None = None
    absent: str | None = None
    split_version: int | None = None


def run(
    data: Path, options: NnUNetRunOptions, say: Callable[[str], None] = print
) -> dict[str, Any]:
    """Do what is still to be done in the work directory, and return the run's summary."""
    nnunet_folder()
    job = _Job(data, options, say)
    with locked_folder(job.folder):
        return job.finish()


def _trainer(name: str) -> str:
    if name not in (*TRAINERS, STOCK_TRAINER):
        raise InputError(f"--trainer is {name}. Choose one of: {', '.join(TRAINERS)}.")
    # The stock trainer would not read the block, and so would train for 1,000 epochs.
    return BASELINE_TRAINER if name == STOCK_TRAINER else name


def _workers() -> int:
    return int(os.environ.get("nnUNet_def_n_proc") or min(max(usable_cores() // 2, 1), 8))  # noqa: SIM112


def _loaders() -> str:
    """Training's workers, up to nnU-Net's usual 12. It starts half as many again to validate."""
    return os.environ.get("nnUNet_n_proc_DA") or str(min(max(usable_cores() - 1, 1), 12))  # noqa: SIM112


class _Job:
    def __init__(self, data: Path, options: NnUNetRunOptions, say: Callable[[str], None]) -> None:
        self.data, self.options, self.say = data, options, say
        self.trainer = _trainer(options.trainer)
        self.protocol = get_protocol(options.protocol, absent=options.absent)
        self._warned: set[str] = set()
        if "cascade" in options.configuration:
            raise InputError(
                "a cascade trains on the first stage's predictions from every fold, and this "
                "command trains one. Use `dfq-mm nnunet prepare` and nnU-Net's own commands."
            )
        length = [] if options.max_iters is None else [f"max_iters={options.max_iters}"]
        self.settings = ["save_every=1", *options.settings, *length, f"seed={options.seed}"]
        block = with_settings({}, self.settings)
        self.table: CaseTable = load_cases(data)
        begun = read_state(options.work_dir) if (options.work_dir / STATE).is_file() else {}
        # A run keeps the split that it began with.
        version = begun.get("split_version", options.split_version)
        self.split_version = version or SPLIT_VERSION
        self.split: Split = split_cases(self.table, options.target_site, version=self.split_version)
        with as_input_error(f"{self.trainer} on {data}: "):
            Methods(Block.parse(block, "--set").methods_of(self.trainer)).batches(
                len(self.split.source_sites), 2
            )
        if "methods" in block and self.trainer != "nnUNetTrainerDG":
            raise InputError(f"{self.trainer} has its own methods. Use --trainer nnUNetTrainerDG.")
        self.labels = options.labels or known_labels(self.table, begun)
        self.device = chosen_device(options.device).type
        # Stored with the state, since a run may be scored on another machine than it trained on.
        self.trained_on: dict[str, str | None] = {}
        self.folder = options.work_dir.resolve()
        self.folders = Folders.under(self.folder)
        model = f"{self.trainer}__{_PLANS}__{options.configuration}"
        self.fold = self.folder / "nnUNet_results" / _DATASET / model / "fold_0"
        self.request = {
            "data_fingerprint": self.table.fingerprint(),
            "target_site": self.split.target_site,
            "trainer": self.trainer,
            "configuration": options.configuration,
            "planner": options.planner,
            "settings": block,
            "labels": self.labels.to_dict(),
            "regions": options.regions,
            "modality": options.modality,
        }

    def finish(self) -> dict[str, Any]:
        continued = (self.folder / STATE).is_file()
        methods = with_settings({}, self.settings).get("methods")
        done = self._steps_done()
        steps = {
            "prepare": self._prepare,
            "plan": self._plan,
            "train": self._train,
            "predict": self._predict,
        }
        for name, step in steps.items():
            if name not in done:
                withdraw_summary(self.folder)
                if continued:
                    check_run(self.folders, methods, cases=name == "train")
                self._record(done)
                self.say(f"{name}...")
                step()
                done.append(name)
                self._record(done)
        if (self.folder / SUMMARY).is_file():
            earlier = read_results(self.folder)
            summary = dict(earlier.summary)
            same = (summary["protocol"], summary["method"]) == (self.protocol.name, self._method())
            if same and (earlier.absent == self.protocol.absent or not earlier.absent_matters):
                return summary
        withdraw_summary(self.folder)
        self.say("score...")
        return self._score()

    def _record(self, done: list[str]) -> None:
        state = {**self.request, "done": done, "trained_on": self.trained_on}
        versions = {"format_version": 1, "split_version": self.split_version}
        write_json(self.folder / STATE, {**versions, **state})

    def _steps_done(self) -> list[str]:
        nnunet_folders = [Path(path) for path in self.folders.environment().values()]
        if not (self.folder / STATE).is_file():
            results = [self.folder / name for name in (SUMMARY, CASES, PREDICTIONS)]
            for path in filter(Path.exists, (*nnunet_folders, *results)):
                raise InputError(f"{path} is not from this run. Choose another --work-dir.")
            return []
        state = read_state(self.folder)
        begun = {key: state.get(key) for key in self.request}
        if "train" in state["done"] or any(self.folder.glob("nnUNet_results/*/*/*/*.pth")):
            if begun["data_fingerprint"] != self.request["data_fingerprint"]:
                check_same_data(self.folder, [f"{self.data} has other cases or files"])
            check_same_settings(self.folder, begun, self.request)
        elif begun != self.request:
            # Nothing was trained, so nothing is lost.
            for path in nnunet_folders:
                shutil.rmtree(path, ignore_errors=True)
            return []
        self.trained_on = state["trained_on"]
        return list(state["done"])

    def _nnunet(self, *command: object, **variables: str) -> None:
        environment = {
            **self.folders.environment(),
            "nnUNet_extTrainer": str(DISCOVERY_FOLDER),
            "nnUNet_def_n_proc": str(_workers()),
            **variables,
        }
        log = self.folder / "nnunet.log"
        run_command([str(word) for word in command], environment, log, self._relay_progress)

    def _relay_progress(self) -> None:
        for line in (self.folder / "nnunet.log").read_text(errors="replace").splitlines():
            warning = line.partition(": WARNING: ")[2].strip()
            if warning and warning not in self._warned:
                self._warned.add(warning)
                self.say(f"  warning: {warning}")
        for name in (LOSSES, PROGRESS):
            source, copy = self.fold / name, self.folder / name
            if source.is_file() and not (copy.is_file() and copy.read_text() == source.read_text()):
                write_text(copy, source.read_text())
                if name == PROGRESS:
                    self.say("  step {iteration} of {max_iters}".format(**read_json(copy)))

    def _prepare(self) -> None:
        options = PrepareOptions(
            1,
            self.split.target_site,
            self.settings,
            name="Run",
            folds=1,
            split_version=self.split_version,
            labels=self.labels,
            regions=self.options.regions,
            modality=self.options.modality,
        )
        for note in prepare(self.data, options, self.folders).notes:
            self.say(f"  {note}")

    def _plan(self) -> None:
        configuration = self.options.configuration
        self._nnunet(
            *("nnUNetv2_plan_and_preprocess", "-d", 1, "-c", configuration, "--no_pbar", "--clean"),
            *("-pl", self.options.planner, "-overwrite_plans_name", _PLANS),
            *("-npfp", _workers(), "-np", _workers()),
            # nnunetv2 2.8.1 plans with this many threads, and fails on the 0 that training takes.
            nnUNet_n_proc_DA=str(_workers()),
        )
        plans = read_json(self.folder / "nnUNet_preprocessed" / _DATASET / f"{_PLANS}.json")
        if configuration not in plans["configurations"]:
            raise InputError(
                f"nnU-Net planned no {configuration} for this data. Choose --configuration from: "
                f"{', '.join(name for name in plans['configurations'] if 'cascade' not in name)}."
            )

    def _train(self) -> None:
        self._nnunet(
            *("nnUNetv2_train", 1, self.options.configuration, 0, "--c"),
            *("-tr", self.trainer, "-device", self.device),
            nnUNet_n_proc_DA=_loaders(),
        )
        device = torch.device(self.device)
        recipe = Recipe.of_checkpoint(load_checkpoint(self.fold / "checkpoint_final.pth"))
        self.trained_on = {**device_facts(device), "precision": recipe.precision(device)}

    def _predict(self) -> None:
        # With none, nnU-Net predicts in its own process, which on a CPU is the quickest.
        workers = 0 if self.device == "cpu" else min(_workers(), 3)
        self._nnunet(
            *("nnUNetv2_predict", "-d", 1, "-c", self.options.configuration, "-f", 0),
            *("-i", self.folders.raw / _DATASET / "imagesTs", "-o", self.folder / PREDICTIONS),
            *("-tr", self.trainer, "-device", self.device, "--disable_progress_bar"),
            *("-npp", workers, "-nps", workers),
        )

    def _method(self) -> str:
        return self.options.method or f"{self.trainer}:{self.options.configuration}"

    def _score(self) -> dict[str, Any]:
        split = self.split
        names = identifiers(split.train + split.val + split.test)
        ending = read_json(self.fold.parent / "dataset.json")["file_ending"]

        def scores(folder: Path, cases: Sequence[Any]) -> FolderScores:
            return score_folder(
                folder,
                self.table,
                labels=self.labels,
                protocol=self.protocol,
                cases=cases,
                files={case: folder / f"{names[case]}{ending}" for case in cases},
                values="indices",
            )

        target = scores(self.folder / PREDICTIONS, split.test)
        progress = read_json(self.fold / PROGRESS)
        facts = RunFacts(
            method=self._method(),
            data_root=self.data,
            target_site=split.target_site,
            source_sites=split.source_sites,
            seed=self.options.seed,
            selection="last",
            checkpoint=(self.fold / "checkpoint_final.pth").relative_to(self.folder).as_posix(),
            iteration=progress["iteration"],
        )
        about = {
            "host": "nnunet",
            **facts.describe(self.table, ("torch", "nnunetv2")),
            **self.trained_on,
            "trainer": self.trainer,
            "configuration": self.options.configuration,
            "settings": run_settings(self.folder, self.fold / "checkpoint_final.pth"),
            "distance_unit": target.distance_unit,
            "absent": self.protocol.absent,
            "train_seconds": progress["train_seconds"],
        }
        return write_results(
            self.folder,
            target.rows,
            task="segmentation",
            protocol=target.protocol.name,
            source_rows=scores(self.fold / "validation", split.val).rows,
            run=about,
        )
