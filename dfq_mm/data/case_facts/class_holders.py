"""Which cases have each class, from the facts that are kept of their masks."""

from collections import defaultdict
from contextlib import suppress

from dfq_mm.data.case_facts.facts import read_facts
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE, LabelScheme


def cases_by_class(table: CaseTable, labels: LabelScheme) -> dict[int, list[Case]]:
    """For each foreground class that occurs. A mask that `check` refuses has none."""
    holders, schemes = defaultdict(list), {site: labels.for_site(site) for site in table.sites}
    for case, facts in read_facts(table.root, table.cases).items():
        if case.mask and facts.values:
            with suppress(InputError):
                classes = facts.classes_of_values(schemes[case.site], case.mask, facts.segments)
                for kind in sorted({*classes.values()} - {0, IGNORE}):
                    holders[kind].append(case)
    return dict(holders)
