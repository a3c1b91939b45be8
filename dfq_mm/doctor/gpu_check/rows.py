"""The rows of the table, in order. A fault in one does not stop the others."""

import importlib
import os
import time
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Literal, TextIO
from unittest import mock

from dfq_mm.doctor.examination import cause_of, installed
from dfq_mm.doctor.gpu_check.setting import Result, Setting

_HOSTS = {"auto": "mmseg", "classifier": "mmpretrain", "dfq": "mmseg", "nnunet": "nnunetv2"}


@dataclass(frozen=True)
class Row:
    """``function`` is in this package. It is imported only to run, since a host may be missing."""

    action: str
    function: str
    model: str = ""
    extras: Sequence[str] = ()

    @property
    def name(self) -> str:
        return f"{self.action}-{self.model}".rstrip("-")

    @property
    def packages(self) -> Sequence[str]:
        return (_HOSTS.get(self.model, "mmseg"), *self.extras)

    @property
    def uses_a_model(self) -> bool:
        return bool(self.model) and self.action != "train"

    def is_among(self, words: Collection[str]) -> bool:
        return any(word in words for word in (self.name, self.action, self.model))


_TUNED = ("auto", "classifier", "nnunet")
ROWS = (
    *(Row("train", f"training.{model}", model) for model in ("auto", "classifier", "dfq")),
    Row("train", "nnunet.train", "nnunet"),
    Row("replay", "training.replay"),
    *(Row("predict", "uses.predict", model) for model in _HOSTS),
    *(Row(action, f"uses.{action}", model) for action in ("adapt", "finetune") for model in _TUNED),
    Row("export", "uses.export", "auto", ("onnx", "onnxruntime", "onnxscript")),
    Row("benchmark", "speed.benchmark"),
)
#: What rows can be chosen by.
WORDS = sorted({word for row in ROWS for word in (row.name, row.action, row.model) if word})


@dataclass(frozen=True)
class Outcome:
    row: Row
    verdict: Literal["ok", "FAILED", "skipped"]
    text: str
    seconds: float


def chosen_rows(only: Collection[str], skip: Collection[str]) -> list[Row]:
    """The rows that are asked for, and the training of the models that they use."""
    asked = [row for row in ROWS if (not only or row.is_among(only)) and not row.is_among(skip)]
    used = {f"train-{row.model}" for row in asked if row.uses_a_model}
    return [row for row in ROWS if row in asked or row.name in used]


def _result(row: Row, setting: Setting, trained: dict[str, Result]) -> Result | str:
    """A text says why the row is skipped."""
    if missing := [package for package in row.packages if not installed(package)]:
        return f"{missing[0]} is not installed"
    model = [trained[row.model].model] if row.uses_a_model else []
    if None in model:
        return f"train-{row.model} left no model"
    module, function = row.function.split(".")
    try:
        run = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        return run(setting, row.model, *model)
    except Exception as error:  # A broken device or installation may raise anything.
        traceback.print_exc()
        return Result("", [cause_of(error)])


def run_rows(rows: Sequence[Row], setting: Setting, log: TextIO) -> Iterator[Outcome]:
    """Each outcome as soon as it is known. All that the rows print goes to ``log``."""
    trained: dict[str, Result] = {}
    for row in rows:
        started = time.monotonic()
        cache = mock.patch.dict(os.environ, DFQ_MM_CACHE=str(setting.folder / "cache"))
        with cache, redirect_stdout(log), redirect_stderr(log):
            print(f"\n===== {row.name}")
            print(result := _result(row, setting, trained))
        seconds = time.monotonic() - started
        if isinstance(result, str):
            yield Outcome(row, "skipped", result, seconds)
            continue
        if row.action == "train":
            trained[row.model] = result
        text = "; ".join(filter(None, (*result.faults, result.measured)))
        yield Outcome(row, "FAILED" if result.faults else "ok", text, seconds)
