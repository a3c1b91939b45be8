"""A finished ``dfq-mm nnunet run``, as the report looks into it."""

from pathlib import Path

import numpy as np

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.scans import Scan, read_mask
from dfq_mm.data.splits import split_cases
from dfq_mm.metrics.results import SUMMARY
from nnunet_plugin.datasets.raw_cases import identifiers
from nnunet_plugin.folders import read_json
from nnunet_plugin.models.plans import read_checked
from nnunet_plugin.runs.run import PREDICTIONS
from nnunet_plugin.runs.run_settings import read_state


class InspectedRun:
    """The run's labels and training cases, and the predictions that it saved."""

    def __init__(self, work_dir: Path, table: CaseTable) -> None:
        state = read_state(work_dir)
        split = split_cases(table, state["target_site"], version=state["split_version"])
        self.labels = LabelScheme.from_dict(state["labels"])
        self.training_cases = split.train
        self._names = identifiers(split.train + split.val + split.test)
        self._predictions = work_dir / PREDICTIONS
        checkpoint = work_dir / read_json(work_dir / SUMMARY)["checkpoint"]
        self._ending = read_checked(checkpoint.parents[1] / "dataset.json")["file_ending"]

    def predict(self, case: Case, scan: Scan) -> np.ndarray:
        """The class indices that were scored for a case of the target site."""
        name = self._names[case] + self._ending
        return read_mask(self._predictions / name, scan).astype(np.uint8)
