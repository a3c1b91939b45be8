"""A finished ``dfq-mm nnunet run``, as the report looks into it."""

from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from dfq_mm.core.episodes.embeddings import watching
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.scans import Scan, read_mask
from dfq_mm.data.splits import split_cases
from dfq_mm.metrics.results import SUMMARY
from nnunet_plugin.checkpoints import load_checkpoint
from nnunet_plugin.datasets.raw_cases import CaseWriter, identifiers
from nnunet_plugin.folders import read_json
from nnunet_plugin.runs.run import PREDICTIONS
from nnunet_plugin.runs.run_settings import STATE
from nnunet_plugin.runs.stored_files import read_checked
from nnunet_plugin.runs.trained import build_network


class InspectedRun:
    """The run's saved predictions, and its network's features on the CPU."""

    def __init__(self, work_dir: Path, table: CaseTable) -> None:
        state = read_json(work_dir / STATE)
        split = split_cases(table, state["target_site"], version=state.get("split_version", 1))
        self.labels = LabelScheme.from_dict(state["labels"])
        self.training_cases, self.source_cases = split.train, split.val
        self._names = identifiers(split.train + split.val + split.test)
        self._predictions = work_dir / PREDICTIONS
        self._checkpoint = work_dir / read_json(work_dir / SUMMARY)["checkpoint"]
        self._description = read_checked(self._checkpoint.parents[1] / "dataset.json")
        self._configuration_name = state["configuration"]

    def predict(self, case: Case, scan: Scan) -> np.ndarray:
        """The class indices that were scored for a case of the target site."""
        name = self._names[case] + self._description["file_ending"]
        return read_mask(self._predictions / name, scan).astype(np.uint8)

    @cached_property
    def _plans(self) -> PlansManager:
        return PlansManager(read_checked(self._checkpoint.parents[1] / "plans.json"))

    @cached_property
    def _configuration(self) -> Any:
        return self._plans.get_configuration(self._configuration_name)

    @cached_property
    def _network(self) -> Any:
        network = build_network(self._plans, self._configuration, self._description)
        network.load_state_dict(load_checkpoint(self._checkpoint)["network_weights"])
        return network.eval()

    def features(self, case: Case) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """The encoder's stages, the embedding and the truth of one patch on the foreground."""
        image, truth = self._patch(case)
        network = self._network
        with torch.no_grad(), watching(network.decoder.seg_layers[-1]) as calls:
            stages = network.encoder(torch.from_numpy(image).float()[None])
            network.decoder(stages)
        return [stage[0].numpy() for stage in stages], calls[-1].embeddings[0].numpy(), truth

    def _patch(self, case: Case) -> tuple[np.ndarray, np.ndarray]:
        with TemporaryDirectory() as folder:
            CaseWriter(Path(folder), self._description, self.labels).write(case, "case", "Ts")
            image_file, mask_file = sorted(map(str, Path(folder).glob("*/case*")))
            image, truth, _ = self._configuration.preprocessor_class(verbose=False).run_case(
                [image_file], mask_file, self._plans, self._configuration, self._description
            )
        classes = len(self.labels.classes)
        foreground = np.argwhere((truth[0] > 0) & (truth[0] < classes))
        centre = np.median(foreground, 0) if len(foreground) else np.divide(truth.shape[1:], 2)
        size = self._configuration.patch_size
        box = []
        for middle, length, extent in zip(centre, [1, *size][-3:], truth.shape[1:], strict=True):
            start = int(np.clip(middle - length // 2, 0, max(extent - length, 0)))
            box.append([start, start + length])
        # nnU-Net marks with -1 the background where the image is zero.
        known = np.where(truth < classes, truth.clip(0).astype(np.int16), IGNORE)
        return (
            crop_and_pad_nd(image, box, 0).reshape(-1, *size),
            crop_and_pad_nd(known, box, IGNORE).reshape(size).astype(np.uint8),
        )


def load_run(work_dir: Path, table: CaseTable) -> InspectedRun:
    """Open the run in ``work_dir``, which was trained on ``table``."""
    return InspectedRun(work_dir, table)
