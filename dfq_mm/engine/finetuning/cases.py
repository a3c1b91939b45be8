"""The cases of a fine-tuning: the new ones and the sources."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dfq_mm.data.cases import CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.splits import Split
from dfq_mm.engine.checkpoints.local_paths import data_roots
from dfq_mm.engine.datasets.multi_site import SplitSettings
from dfq_mm.engine.finetuning.corrections import corrected_cases
from dfq_mm.engine.run.resuming import check_same_files, describe_data
from dfq_mm.inference.ledger import RECORD, Ledger


def new_cases(root: Path, log: Callable[[str], object] = lambda line: None) -> CaseTable:
    """A data set, or of a folder of predictions the masks that have been corrected."""
    if (root / RECORD).is_file():
        ledger = Ledger(root)
        if ledger.corrections or any(entry.mask for entry in ledger.entries.values()):
            return corrected_cases(ledger, log)
    return load_cases(root)


def source_split(
    checkpoint: Path,
    meta: Mapping[str, Any],
    sources: str | Path | None,
    log: Callable[[str], object],
) -> tuple[str, Split] | tuple[None, None]:
    """The place and the split of a checkpoint's training data, if it is at hand and unchanged."""
    if str(sources) == "none":
        return None, None
    block = meta["dataset_meta"]["dfq_mm"]
    data = block["data"] | {"source_sites": block["source_sites"]}
    roots = [str(sources)] if sources else data_roots(checkpoint, meta)
    for root in roots:
        try:
            table = load_cases(root)
            # The target site need not be there. If it is, its patients stay out of the sources.
            target = data["target_site"] if data["target_site"] in table.sites else None
            settings = SplitSettings.among(data | {"data_root": root, "target_site": target})
            split = replace(settings.apply(table), test=())
            check_same_files(meta, describe_data(table, split), root)
        except InputError as error:
            if sources:
                raise InputError(f"--sources {root} is not what the model trained on.") from error
        else:
            return root, split
    problem = f"at {roots[0]} has changed" if roots else "was not found"
    log(f"The source data {problem}. --sources can name it.")
    return None, None
