"""Other programs, without their start-up: a new Python spends longer importing than working."""

import contextlib
import multiprocessing
import os
import sys
from importlib.metadata import distribution
from multiprocessing.pool import ThreadPool
from unittest import mock

import pytest


def stand_in_programs(folder, monkeypatch, **scripts):
    """Put shell scripts of these names first on PATH."""
    folder.mkdir(exist_ok=True)
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    return folder


def dfq_mm(*words):
    """Run one of our commands in this process, and return its status."""
    from dfq_mm.cli.main import main

    return main(list(map(str, words)))


def run_here(words, function):
    """Call a program's entry point with these words as ``sys.argv``, and return its status."""
    with mock.patch.object(sys, "argv", list(map(str, words))):
        try:
            function()
        except SystemExit as end:
            return end.code or 0
    return 0


def nnunet_here(program, *arguments):
    """Run one of nnU-Net's commands in this process, with its workers forked and not spawned."""
    from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import (
        DatasetFingerprintExtractor as Extractor,
    )

    def with_fewer_draws(extractor, *args, stock=Extractor.__init__, **kwargs):
        stock(extractor, *args, **kwargs)
        extractor.num_foreground_voxels_for_intensitystats = 100_000

    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multiprocessing, "get_context", lambda method=None: context)
        # It starts a dozen processes to list a folder.
        patch.setattr("nnunetv2.utilities.utils.Pool", lambda processes: ThreadPool(1))
        # It draws 100 million voxels from any data set, however small.
        patch.setattr(Extractor, "__init__", with_fewer_draws)
        # OpenMP's threads would not survive a fork.
        patch.setattr("torch.set_num_threads", lambda count: None)
        entry = distribution("nnunetv2").entry_points[program].load()
        assert run_here([program, *arguments], entry) == 0, program


def nnunet_command(command, environment, log, on_poll=lambda: None):
    """Takes the place of the process that `dfq-mm nnunet run` starts for each stage."""
    with (
        log.open("a") as out,
        contextlib.redirect_stdout(out),
        mock.patch.dict(os.environ, environment),
    ):
        nnunet_here(*command)
    on_poll()


def jobs_here(monkeypatch):
    """Make a study run its jobs in this process. Each command follows ``python -m dfq_mm``."""
    from dfq_mm.cli.main import main
    from dfq_mm.study.executors import Dispatcher

    monkeypatch.setattr(Dispatcher, "_start_here", lambda _, job, *__: main(job.command[3:]))
