"""One view of a trained run's predictions and features, whichever host trained it."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError, MissingExtraError
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.preprocessing import nearest
from dfq_mm.data.scans import Scan, read_case
from dfq_mm.inference.models import Model, load_model
from dfq_mm.inference.patches import foreground_size
from dfq_mm.inference.predictor import Predictor
from dfq_mm.study.report.collect import Run


class UnavailableError(InputError):
    """Why a run cannot be looked into, in words that name no path or case, and so suit the page."""


def data_of(run: Run, data_root: Path | None, tables: dict[Path, CaseTable]) -> CaseTable:
    """The data that a run was scored on. ``tables`` keeps those that have been read."""
    root = data_root or Path(run.summary.get("data_root") or "")
    if data_root is None and not (run.summary.get("data_root") and root.exists()):
        raise UnavailableError("its data are not where they were. Name them with --data-root.")
    if root not in tables:
        tables[root] = load_cases(root)
    trained_on = run.summary.get("data_fingerprint")
    if trained_on and trained_on != tables[root].fingerprint():
        raise UnavailableError("the data's folder no longer holds the data that it was scored on.")
    return tables[root]


def reason_of(error: Exception, log: Callable[[str], None]) -> str:
    """For the end of a sentence on the page. Whatever may name a path or a case goes to ``log``."""
    known = isinstance(error, UnavailableError)
    if cause := error.__cause__ if known else error:
        log(str(cause) if isinstance(cause, InputError) else f"{type(cause).__name__}: {cause}")
    return str(error) if known else "its data or its model could not be used. The command says why."


def open_model(run: Run) -> Model:
    """The model that was scored."""
    if not run.summary.get("checkpoint"):
        raise UnavailableError("its summary names no checkpoint.")
    path = run.folder / run.summary["checkpoint"]
    if not path.is_file():
        raise UnavailableError(f"its checkpoint {path.name} is gone.")
    is_fold = run.summary.get("host") == "nnunet"
    with warnings.catch_warnings():
        # mmsegmentation 1.2.2 warns about its own calls whenever it builds a head.
        warnings.filterwarnings("ignore", module="mmseg")
        try:
            return load_model(path.parent if is_fold else path)
        except MissingExtraError as error:
            raise UnavailableError(f"its model needs the extra {error.extras[0]}.") from error
        except InputError as error:
            files = f"checkpoint {path.name}" + " or its plans.json" * is_fold
            raise UnavailableError(f"its {files} is refused or damaged.") from error


def true_classes(case: Case, scan: Scan, labels: LabelScheme) -> np.ndarray:
    if case.mask is None:
        return np.full(scan.shape, IGNORE, dtype=np.uint8)
    return labels.read(case, scan)


class Probe:
    """A run's ``labels``, ``training_cases``, predictions and features."""

    def __init__(self, run: Run, table: CaseTable) -> None:
        self._run, self._table, self._saved = run, table, None
        if run.summary.get("host") == "nnunet":
            # Such a run keeps its predictions, which would take minutes to make again.
            from nnunet_plugin.runs.inspection import InspectedRun

            self._saved = InspectedRun(run.folder, table)
        self.labels: LabelScheme = (self._saved or self._model).labels

    @cached_property
    def _model(self) -> Any:
        return open_model(self._run)

    @property
    def training_cases(self) -> Sequence[Case]:
        return self._saved.training_cases if self._saved else self._model.split(self._table).train

    def predict(self, case: Case, scan: Scan) -> np.ndarray:
        """Class indices on the scan's own grid."""
        if self._saved:
            return self._saved.predict(case, scan)
        return np.asarray(Predictor(self._model, review=False)(scan).mask)

    def features(self, case: Case) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """Of the patch with the most foreground, or for classification of the middle one.

        Returns the encoder's stages ``[C, *spatial]``; the classifier's input ``[D, *spatial]``,
        or ``[D]`` for a whole picture; and the true class of each of its positions.
        """
        prepared, classes = self._model.prepare(scan := read_case(case)), self.labels.classes
        origins = prepared.origins
        if self._model.task == "classification":
            truth = np.array(classes.index(str(case.label)) if case.label in classes else IGNORE)
            if self.labels.multi_label:  # Its cases have no one class, so all count as alike.
                truth = np.array(0)
            stages, embedding = self._model.features(prepared.patch(origins[len(origins) // 2]))
            return stages, embedding, truth
        mask = prepared.resampled(true_classes(case, scan, self.labels))
        origin = max(origins, key=lambda at: foreground_size(prepared.target(mask, at)))
        stages, embedding = self._model.features(prepared.patch(origin))
        return stages, embedding, nearest(prepared.target(mask, origin), embedding.shape[-2:])
