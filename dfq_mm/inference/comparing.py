"""Comparing scans with a model's training data, without predicting on them."""

from collections.abc import Iterable

from dfq_mm.data.cases import Case
from dfq_mm.data.errors import InputError
from dfq_mm.data.scans import read_case
from dfq_mm.inference.flags import flags
from dfq_mm.inference.models import Model
from dfq_mm.inference.reference import geometry, kind_of


def compare(model: Model, cases: Iterable[Case]) -> dict[Case, list[str]]:
    """Each case's flags, or why the model would refuse it."""
    found = {}
    for case in cases:
        try:
            scan = read_case(case)
            (glance,) = model.glances([model.prepare(scan)])
        except InputError as error:
            found[case] = [str(error).rstrip(".")]
            continue
        measures = geometry(scan.shape, scan.spacing) | glance.measures
        found[case] = flags(model.reference, kind_of(scan), measures, glance.features)
    return found
