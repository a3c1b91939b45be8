"""Adapting a model to a new site's scans, without labels. The checkpoint is never changed."""

import copy
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch.optim.swa_utils import update_bn

from dfq_mm.data import tiles
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE
from dfq_mm.data.scans import Scan
from dfq_mm.engine.host.tasks import Task
from dfq_mm.engine.predicting.tuning import Trained, tuned
from dfq_mm.inference.predictor import Predictor, Result

STEPS, _RATE = 60, 1e-4
_INPUT_BYTES = 512 << 20

Sample = tuple[np.ndarray, np.ndarray]


def _samples(
    model: Trained, scan: Scan, result: Result, count: int, random: np.random.RandomState
) -> list[Sample]:
    """Up to ``count`` of a scan's tiles, with what the model made of the whole scan."""
    settings, (planes, stride) = model.preprocessing, model.prepare(scan)
    origins = tiles.origins(planes.shape[2:], settings.size)
    places = [(index, origin) for index in range(len(planes)) for origin in origins]
    places = [places[place] for place in random.permutation(len(places))]
    if result.mask is None:
        chosen = places[:count]
        labels = [np.array(model.labels.classes.index(str(result.label)))] * len(chosen)
    else:
        masks = settings.masks(result.mask, scan)
        # Half are on a structure where there are so many, or a small one would be unlearned.
        found = [at for at in places if tiles.cut(masks[at[0]], at[1], settings.size).any()]
        chosen = list(dict.fromkeys(found[: (count + 1) // 2] + places))[:count]
        labels = [tiles.cut(masks[index], at, settings.size, IGNORE).copy() for index, at in chosen]
    return [
        (settings.item(planes, *place, stride), y) for place, y in zip(chosen, labels, strict=True)
    ]


def _by_statistics(model: Trained, samples: list[Sample]) -> Trained:
    network = copy.deepcopy(model.model)
    if not any(isinstance(m, torch.nn.modules.batchnorm._BatchNorm) for m in network.modules()):
        raise InputError("This model has no BatchNorm to take statistics. Adapt by consistency.")
    host, device = Task.of(network), next(network.parameters()).device
    order = np.array_split(
        np.random.RandomState(0).permutation(len(samples)), len(samples) // 32 or 1
    )
    batches = (torch.from_numpy(np.stack([samples[n][0] for n in batch])) for batch in order)
    update_bn((host.normalize(batch.to(device)) for batch in batches), network)
    return replace(model, model=network)


def adapted(model: Trained, scans: Iterable[Scan], count: int, by: str) -> Trained:
    """A copy of ``model`` for the site that ``count`` ``scans`` come from.

    By ``"consistency"``, it learns to repeat on warped and altered views what it predicts for
    the more confident half of the scans themselves. By ``"statistics"``, BatchNorm takes theirs.
    """
    each = _INPUT_BYTES // (4 * model.preprocessing.channels * np.prod(model.preprocessing.size))
    share, random = max(min(int(each), 1024) // count, 1), np.random.RandomState(0)
    by_class: dict[str | None, list[tuple[float, list[Sample]]]] = {}
    for scan, result in Predictor(model).each(scans):
        if not isinstance(result, InputError):
            samples = _samples(model, scan, result, share, random)
            by_class.setdefault(result.label, []).append((result.confidence, samples))
    if not by_class:
        raise InputError("None of the scans suits this model, so it cannot adapt to them.")
    if by == "statistics":
        return _by_statistics(
            model, [s for cases in by_class.values() for _, of in cases for s in of]
        )
    # Each predicted class keeps its own half, or the commonest would take over.
    pools = []
    for cases in by_class.values():
        surest = sorted(cases, key=lambda case: -case[0])[: (len(cases) + 1) // 2]
        pools.append([sample for _, samples in surest for sample in samples])

    def draw(random: np.random.RandomState) -> Sample:
        pool = pools[random.randint(len(pools))]
        return pool[random.randint(len(pool))]

    return tuned(model, [draw], STEPS, _RATE)
