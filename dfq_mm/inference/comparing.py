"""Comparing scans with a model's training data, without predicting on them."""

from collections.abc import Iterable

from dfq_mm.data.cases import Case
from dfq_mm.data.errors import InputError
from dfq_mm.data.scans import read_case
from dfq_mm.inference.flags import scan_flags
from dfq_mm.inference.models import Model


def compare(model: Model, cases: Iterable[Case]) -> dict[Case, list[str]]:
    """Each case's flags, or why the model would refuse it."""
    flags = {}
    for case in cases:
        try:
            scan = read_case(case)
            (statistics,) = model.statistics([model.prepare(scan)])
        except InputError as error:
            flags[case] = [str(error).rstrip(".")]
            continue
        flags[case] = scan_flags(model, scan, statistics)
    return flags
