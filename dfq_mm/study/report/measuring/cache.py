"""The data and the measurements that a report's parts share, and what had to be left out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.storage.records import digest, load_object, write_record
from dfq_mm.study.report.collect import Run
from dfq_mm.study.report.probes import data_of, reason_of

CACHE = ".report_cache"


@dataclass
class ReportCache:
    """Without ``may_open``, no data or checkpoint is read, and only what ``folder`` has is used."""

    folder: Path | None
    data_root: Path | None
    may_open: bool
    log: Callable[[str], None]
    _tables: dict[Path, CaseTable] = field(default_factory=dict)
    _left_out: dict[tuple[str, str], list[Run]] = field(default_factory=dict)

    def table(self, run: Run) -> CaseTable:
        return data_of(run, self.data_root, self._tables)

    def cases(self, run: Run, names: Sequence[str]) -> list[Case]:
        """The cases of these names at the run's site."""
        known = {case.name: case for case in self.table(run).of_site(run.site)}
        return [known[name] for name in names]

    def load(self, kind: str, run: Run) -> dict[str, Any]:
        """What was stored for this run; nothing if that is missing, damaged or another format."""
        record = load_object(self.folder / _file_name(kind, run)) if self.folder else {}
        values = record.get("values")
        if record.get("format_version") != 1 or not isinstance(values, dict):
            return {}
        # Version 0.2.0 stored them by name.
        cases = {key: case for case, number in _numbers(run).items() for key in (case, number)}
        return {cases[key]: value for key, value in values.items() if key in cases}

    def store(self, kind: str, run: Run, values: Mapping[str, Any]) -> None:
        """``values`` are by case. The cache lies beside the report, and so names none."""
        if self.folder and values:
            numbers = _numbers(run)
            values = {numbers[case]: value for case, value in values.items()}
            with suppress(OSError):  # The report can do without, and only takes longer next time.
                write_record(self.folder / _file_name(kind, run), {"values": values})

    @contextmanager
    def noting_failure(self, what: str, run: Run) -> Iterator[None]:
        try:
            yield
        # Any registered model can turn up here, and one that fails must not cost the tables.
        except Exception as error:
            self._left_out.setdefault((what, reason_of(error, self.log)), []).append(run)

    def take_notes(self) -> list[str]:
        """A line for each thing left out since the last call, however many runs share it."""
        left_out, self._left_out = self._left_out, {}
        return [
            f"No {what} for {first.method}, {first.site}"
            + ("" if first.seed is None else f", seed {first.seed}")
            + (f", and {len(more)} more like it" if more else "")
            + f": {reason}"
            for (what, reason), (first, *more) in left_out.items()
        ]


def _numbers(run: Run) -> dict[str, str]:
    """A key for each scored case. A digest of its name would give a hospital number away."""
    names = sorted({row.case for row in run.rows})
    return {name: f"/{number}" for number, name in enumerate(names)}


def _file_name(kind: str, run: Run) -> str:
    """Named by the summary, so that it stays with a moved run and not with one trained anew."""
    return f"{kind}_{digest([run.site, run.summary], 20, sort_keys=True)}.json"
