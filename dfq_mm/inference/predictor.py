"""The one predictor: a scan in, a mask on that scan's grid or a class out.

Logits never outlive their slab: each slice becomes a byte a pixel as soon as it leaves the network.
Validation and testing let the host's loop run the network, so that its hooks and other metrics
work, and take the same way from there: ``slab_size``, ``MaskBuilder`` and the protocol's cleaning.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from dfq_mm.data.cases import Case, findings_text
from dfq_mm.data.errors import InputError
from dfq_mm.data.preprocessing import resize_plane
from dfq_mm.data.scans import Scan, read_case, scan_from_array
from dfq_mm.data.slicing import Slicing
from dfq_mm.inference import models
from dfq_mm.inference.calibration import WHOLE_CASE, mean_calibration
from dfq_mm.inference.confidence import ExpectedDice, sampled_probabilities
from dfq_mm.inference.defaults import BATCH_SIZE
from dfq_mm.inference.flags import cleaning_flags, scan_flags
from dfq_mm.inference.logits import mean_logits, output_probabilities
from dfq_mm.inference.masks import MaskBuilder, MaskRules
from dfq_mm.inference.models import Model, load_model
from dfq_mm.inference.patches import PreparedScan
from dfq_mm.inference.reference import structure_measures
from dfq_mm.inference.uncertainty import uncertainty_of
from dfq_mm.metrics.findings import confidences
from dfq_mm.metrics.protocols import clean_classes


@dataclass(frozen=True, eq=False)
class Result:
    """What a predictor makes of one scan. Without ``review``, only the first two are filled.

    Attributes:
        mask: for segmentation, uint8 indices into ``labels.classes``, of the scan's shape.
        label: for classification, the likeliest class's name, or the findings joined by ``|``.
        confidence: from 0 to 1, its expected Dice or the chance that it is right. Without the
            predictor's ``calibration`` it only ranks results.
        flags: how the scan or its mask is unlike the training data.
        volumes: of each structure in millilitres, for a volume with a spacing.
        features: the network's summary of the scan.
        findings: with several labels a case, those whose probabilities reach their thresholds.
        uncertainty: for segmentation, uint8 from sure to undecided, over the scan on any grid.
        confidences: of each structure that was found or that every training case has.
        measures: of the scan, as flags compare them with training.
    """

    mask: np.ndarray | None
    label: str | None
    _probabilities: Callable[[], np.ndarray] = field(repr=False)
    confidence: float = 0.0
    flags: tuple[str, ...] = ()
    volumes: Mapping[str, float] = field(default_factory=dict)
    features: np.ndarray | None = field(default=None, repr=False)
    findings: tuple[str, ...] = ()
    uncertainty: np.ndarray | None = field(default=None, repr=False)
    confidences: Mapping[str, float] = field(default_factory=dict)
    measures: Mapping[str, float] = field(default_factory=dict, repr=False)

    @property
    def by_part(self) -> Mapping[str, float]:
        """``confidences``, or else that of the ``WHOLE_CASE``."""
        return self.confidences or {WHOLE_CASE: self.confidence}

    @cached_property
    def probabilities(self) -> np.ndarray:
        """``[K]``, or float32 ``[K, *mask.shape]`` before cleaning, in the order of ``outputs``.

        Maps are large, so unless they were asked for at the start, this predicts a second time.
        """
        return self._probabilities()


class Predictor:
    """Predicts with a model, as its run was scored unless an option says otherwise.

    Args:
        model: from ``load_model``.
        others: further models, whose probabilities are averaged with its own. The first decides
            the cleaning and the flags.
        flips: average over the input's mirror images.
        largest_component: keep only each structure's largest part, or all its parts. By default
            the model's ``cleaned`` structures lose their stray pieces.
        fill_holes: fill each structure's holes.
        batch_size: the most pictures, slices or tiles in one pass of the network.
        review: also work out each result's confidence, flags and volumes.
    """

    def __init__(
        self,
        model: Model,
        *others: Model,
        flips: bool | None = None,
        largest_component: bool | None = None,
        fill_holes: bool | None = None,
        batch_size: int = BATCH_SIZE,
        review: bool = True,
    ) -> None:
        if batch_size < 1:
            raise InputError(f"The batch size is {batch_size}. Make it 1 or more.")
        for other in others:
            _check_same_outputs(model, other)
        for each in (model, *others):
            each.check_flips(flips)
        self.model, self.models, self.labels = model, (model, *others), model.labels
        self.flips, self.batch_size, self.review = flips, batch_size, review
        self.segments = model.task == "segmentation"
        asked: dict[str, Any] = {"largest_component": largest_component, "fill_holes": fill_holes}
        self.protocol = replace(model.protocol, **{k: v for k, v in asked.items() if v is not None})
        overruled = largest_component is not None or self.protocol.largest_component
        self.cleaned = () if overruled else model.cleaned
        #: None if confidence only ranks the results.
        self.calibration = mean_calibration([each.reference.calibration for each in self.models])

    @classmethod
    def load(
        cls, checkpoint: str | Path, *others: str | Path, device: str | None = None, **options: Any
    ) -> "Predictor":
        """Of checkpoints, nnU-Net folders or exported ONNX files. It uses a GPU if it can."""
        return cls(*(load_model(path, device) for path in (checkpoint, *others)), **options)

    @property
    def outputs(self) -> list[str]:
        """What each probability is of: a class, a finding, or region k, for class k + 1."""
        if not (self.segments and self.model.regions):
            return list(self.labels.classes)
        named = {min(members): name for name, members in self.labels.structures.items()}
        return [named.get(index, name) for index, name in enumerate(self.labels.classes) if index]

    @cached_property
    def thresholds(self) -> dict[str, float]:
        """By finding, the probability from which it is called present: the models' mean."""
        names = self.labels.classes if self.labels.multi_label else ()
        each = [model.reference.thresholds_of(names) for model in self.models]
        return {name: float(np.mean([of_model[name] for of_model in each])) for name in names}

    def __call__(
        self,
        image: np.ndarray | Scan,
        spacing: Sequence[float] | None = None,
        *,
        probabilities: bool = False,
    ) -> Result:
        """Predict on a scan from ``read_scan``, or on an array as ``scan_from_array`` takes it."""
        scan = image if isinstance(image, Scan) else scan_from_array(image, spacing)
        ((_, result),) = self.each([scan], probabilities=probabilities)
        if isinstance(result, InputError):
            raise result
        return result

    def each(
        self, scans: Iterable[Scan], *, probabilities: bool = False
    ) -> Iterator[tuple[Scan, Result | InputError]]:
        """Each scan with its result, or with why it has none. Small scans share a batch."""
        for group in self._groups(scans):
            prepared = [self._prepared(scan) for scan in group]
            usable = [inputs for inputs in prepared if not isinstance(inputs, InputError)]
            results = self.of_prepared(usable, probabilities=probabilities)
            for scan, inputs in zip(group, prepared, strict=True):
                if isinstance(inputs, InputError):
                    yield scan, inputs
                else:
                    yield scan, self._reviewed(inputs[0], next(results))

    def of_prepared(
        self, prepared: Sequence[Sequence[PreparedScan]], *, probabilities: bool = False
    ) -> Iterator[Result | None]:
        """Of scans as each of the models has prepared them, without comparing them with training.

        None stands for a result that is not finite.
        """
        streams = [
            model.slices([inputs[place] for inputs in prepared], self.batch_size, self.flips)
            for place, model in enumerate(self.models)
        ]
        for scan in (inputs[0].scan for inputs in prepared):
            logits = [
                islice(stream, _slice_count(model, scan))
                for model, stream in zip(self.models, streams, strict=True)
            ]
            yield self._mask(scan, logits, probabilities) if self.segments else self._label(logits)

    def of_cases(self, cases: Sequence[Case]) -> Iterator[tuple[Case, Scan, Result]]:
        """As ``each``, for a data set's cases, of which none may fail."""
        for case, (scan, result) in zip(cases, self.each(map(read_case, cases)), strict=True):
            if isinstance(result, InputError):
                raise result
            yield case, scan, result

    def _prepared(self, scan: Scan) -> list[PreparedScan] | InputError:
        try:
            return [model.prepare(scan) for model in self.models]
        except InputError as error:
            return error

    def _groups(self, scans: Iterable[Scan]) -> Iterator[list[Scan]]:
        """Runs of scans that together fill a batch."""
        group: list[Scan] = []
        for scan in scans:
            group.append(scan)
            waiting = sum(member.array.nbytes for member in group)
            slices = sum(_slice_count(self.model, member) for member in group)
            if slices >= self.batch_size or waiting > models.SLAB_BYTES:
                yield group
                group = []
        if group:
            yield group

    def _label(self, by_model: Sequence[Iterable[np.ndarray]]) -> Result | None:
        logits = [np.array(list(slices), np.float64) for slices in by_model]
        if not all(np.isfinite(rows).all() for rows in logits):
            return None
        if self.labels.multi_label:
            means = [output_probabilities(rows, True).mean(axis=0) for rows in logits]
            return self.findings_from(np.mean(means, axis=0))
        temperatures = np.array([model.reference.temperature for model in self.models])
        means = [output_probabilities(rows.T, False).mean(axis=1) for rows in logits]
        calibrated = np.log(np.stack(means, axis=1).clip(1e-300)) / temperatures
        probabilities = output_probabilities(calibrated, False).mean(axis=1)
        label = self.labels.classes[probabilities.argmax()]
        result = Result(None, label, lambda: probabilities)
        return self._with_confidence(result, {WHOLE_CASE: float(probabilities.max())})

    def findings_from(self, probabilities: np.ndarray) -> Result:
        """Those called. A case is as confident as the finding that is nearest its threshold."""
        thresholds = list(self.thresholds.values())
        present = tuple(compress(self.thresholds, probabilities >= thresholds))
        least = float(confidences(probabilities, thresholds).min())
        result = Result(None, findings_text(present), lambda: probabilities, findings=present)
        return self._with_confidence(result, {WHOLE_CASE: least})

    def _with_confidence(self, result: Result, raw: Mapping[str, float]) -> Result:
        each = self.calibration(raw) if self.calibration else raw
        by_structure = {} if WHOLE_CASE in each else each
        return replace(result, confidence=fmean(each.values()), confidences=by_structure)

    def _mask(
        self, scan: Scan, by_model: Sequence[Iterable[np.ndarray]], keep_maps: bool
    ) -> Result | None:
        slicing, structures = self.model.slicing(scan), self.labels.structures
        builder = MaskBuilder(MaskRules(self.protocol, structures, self.cleaned), scan, slicing)
        shape, regions = builder.slice_shape, self.model.regions
        maps = np.empty((len(self.outputs) if keep_maps else 0, *scan.shape), np.float32)
        expected = ExpectedDice(structures, self.model.reference)
        unsure = []
        aligned = (
            _recut(logits, scan, model.slicing(scan), slicing)
            for model, logits in zip(self.models, by_model, strict=True)
        )
        for index, views in enumerate(zip(*aligned, strict=True)):
            if not all(np.isfinite(logits).all() for logits in views):
                continue  # The next scan's slices follow in the same stream.
            resized = views if len(views) == 1 else [_resized(view, shape) for view in views]
            logits = mean_logits(resized, regions)
            classes = builder.add_slice(index, logits, regions=regions)
            if keep_maps:
                planes = output_probabilities(_resized(logits, shape), regions)
                for volume, plane in zip(maps, planes, strict=True):
                    slicing.apply(volume)[index if scan.is_volume else ...] = plane
            if self.review:
                # The mean of logits is as sharp as one model's, for which the calibration holds.
                sharp = logits if len(views) == 1 else np.mean(resized, axis=0)
                expected.add(sampled := sampled_probabilities(sharp, regions), classes)
                unsure.append(uncertainty_of(sampled, in_volume=scan.is_volume))
        if not builder.is_whole:
            return None
        uncleaned, mask = builder.masks()
        mask = clean_classes(mask, structures, self.protocol)

        def all_maps() -> np.ndarray:
            return maps if keep_maps else self(scan, probabilities=True).probabilities

        if not self.review:
            return Result(mask, None, all_maps)
        removed = tuple(cleaning_flags(uncleaned, mask, structures))
        uncertainty = slicing.undo(np.stack(unsure)) if scan.is_volume else unsure[0]
        result = Result(mask, None, all_maps, flags=removed, uncertainty=uncertainty)
        return self._with_confidence(result, expected.of(slicing.apply(mask)))

    def _reviewed(self, prepared: PreparedScan, result: Result | None) -> Result | InputError:
        scan = prepared.scan
        if result is None:
            return InputError(
                f"The network's output for {scan.path} is not finite. "
                "Its training diverged: use an earlier checkpoint."
            )
        if not self.review:
            return result
        (statistics,) = self.model.statistics([prepared])
        mask, names = result.mask, self.labels.structures
        measures = {} if mask is None else structure_measures(mask, names, scan.spacing)
        flags = (*scan_flags(self.model, scan, statistics, measures), *result.flags)
        volumes = {n: measures[f"volume:{n}"] for n in names if f"volume:{n}" in measures}
        return replace(result, flags=flags, volumes=volumes, **vars(statistics))


def _resized(logits: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return np.stack([resize_plane(output, shape) for output in logits])


def _slice_count(model: Model, scan: Scan) -> int:
    return model.slicing(scan).scan(scan).shape[0] if scan.is_volume else 1


def _recut(
    slices: Iterable[np.ndarray], scan: Scan, cut_as: Slicing, wanted: Slicing
) -> Iterable[np.ndarray]:
    """A model's logits in another model's slices. That takes the whole volume's at once."""
    if (cut_as.order, cut_as.reverse) == (wanted.order, wanted.reverse):
        return slices
    plane = cut_as.scan(scan).shape[1:]
    volumes = np.stack([_resized(logits, plane) for logits in slices], axis=1)
    turned = [wanted.apply(cut_as.undo(volume)) for volume in volumes]
    return map(np.stack, zip(*turned, strict=True))


def _check_same_outputs(first: Model, other: Model) -> None:
    def outputs(model: Model) -> str:
        kind = "findings" if model.labels.multi_label else "regions" if model.regions else "classes"
        structures = {name: list(members) for name, members in model.labels.structures.items()}
        return f"{model.task} of the {kind} {list(model.labels.classes)}, scored as {structures}"

    orders = [list(model.channel_names) for model in (first, other)]
    if orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]):
        raise InputError(f"These models take their channels in different orders: {orders}.")
    if outputs(first) != outputs(other):
        raise InputError(
            f"These models' labels differ, so they cannot be averaged: one is for {outputs(first)}"
            f", and another for {outputs(other)}. Leave one out."
        )
