"""What earlier versions stored otherwise. Every checkpoint is upgraded as it is opened.

Two upgrades need live classes, and so happen when those are built: ``upgraded_record`` completes
the methods' defaults, and ``with_names`` finds a class that has moved.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from dfq_mm.core.contract.earlier_defaults import EARLIER_DEFAULTS
from dfq_mm.data.case_facts.facts import read_facts
from dfq_mm.data.case_facts.seen import marks_of
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.storage.cache import content_digest
from dfq_mm.data.storage.literals import config_source
from dfq_mm.engine.checkpoints.saved_config import (
    DATA_RECORD,
    HEAD_REDUCTION,
    SEEN,
    WHITENING_DEFAULTS,
    dataset_block,
    saved_settings,
    sites_seen,
)
from dfq_mm.engine.datasets.data_block import case_metrics
from dfq_mm.engine.datasets.multi_site import SplitSettings
from dfq_mm.metrics.protocols import PERFECT


def upgrade(checkpoint: dict[str, Any]) -> None:
    """State in a checkpoint what its version left unsaid. Doing so again changes nothing."""
    meta = checkpoint["meta"]
    block, config = dataset_block(meta), str(meta.get("cfg"))
    if block and "written_by" not in block:
        block["written_by"] = "0.1.0"
        _state_stage_order(meta)
        _state_absent_rule(meta)
    elif not block and "CaseMetric" in config and not {DATA_RECORD, SEEN} & meta.keys():
        # With a stock dataset, 0.1.0 shows only in that it recorded nothing of its data.
        _state_absent_rule(meta)

    # Up to 0.2.0 there was one way to split, and one choice of cleaning for all structures.
    block.get("data", {}).setdefault("split_version", 1)
    if block and "largest_component" in meta:
        structures = list(LabelScheme.from_dict(block["labels"]).structures)
        for metric in case_metrics(saved_settings(meta), "test"):
            structures += metric.get("structures") or ()
        meta.setdefault("remove_strays", structures if meta.pop("largest_component") else [])

    # Whitening was summed until a run recorded its reduction.
    runtime = checkpoint.get("message_hub", {}).get("runtime_info", {})
    if "RDWTLossHook" in config:
        runtime.setdefault(WHITENING_DEFAULTS, dict(EARLIER_DEFAULTS["RDWT"]))
    if "DFQHead" in config and "rdwt_reduction" not in config:
        runtime.setdefault(HEAD_REDUCTION, "sum")


def _state_stage_order(meta: dict[str, Any]) -> None:
    """The heads of 0.1.0 took the stages in the backbone's order."""
    model = saved_settings(meta).get("model", {})
    head = model.get("decode_head")
    if isinstance(head, dict) and head.get("type") in ("DFQHead", "FusionHead"):
        head["sort_stages"] = False
        meta["cfg"] += "\n" + config_source({"model": model})


def _state_absent_rule(meta: dict[str, Any]) -> None:
    """0.1.0 scored a structure that is in neither mask as perfect."""
    settings = saved_settings(meta)
    for metric in case_metrics(settings, "val"):
        if "decode_head" in settings.get("model", ()) and "absent" not in metric:
            metric["absent"] = PERFECT
            meta["cfg"] += "\n" + config_source({"val_evaluator": settings["val_evaluator"]})


def upgrade_config(cfg: Any, meta: Mapping[str, Any]) -> None:
    """Make a config, as an earlier version's run was given it, mean what it meant to that run.

    Beside what ``upgrade`` states, ``etta_mit-b0_prostate-128`` had an embedding in 0.1.0, and up
    to 0.2.0 ``SiteTrainLoop`` took a ``form`` and ignored it.
    """
    saved = saved_settings(meta)
    head, saved_head = (config.get("model", {}).get("decode_head") for config in (cfg, saved))
    if isinstance(head, dict) and isinstance(saved_head, dict):
        for name in {"embedding_channels", "sort_stages"} & saved_head.keys():
            head.setdefault(name, saved_head[name])
    # The best score so far can only be compared with scores by the same rule.
    for metric, earlier in zip(case_metrics(cfg, "val"), case_metrics(saved, "val"), strict=False):
        if earlier.get("absent") and not metric.get("absent"):
            metric["absent"] = earlier["absent"]
    loop = cfg.get("train_cfg") or {}
    if loop.get("type") == "SiteTrainLoop" and "form" in (saved.get("train_cfg") or {}):
        loop.pop("form", None)


def _is_source(meta: Mapping[str, Any], source: str, table: CaseTable, site: str) -> bool:
    """Whether a site's rows and files are those that the checkpoint's run had as ``source``."""
    record, cases = meta[DATA_RECORD].get(source, {}), table.of_site(site)
    renamed = replace(table, cases=tuple(replace(case, site=source) for case in cases))
    return len(cases) == record.get("cases") and renamed.fingerprint() == record.get("digest")


def unrecorded_marks(meta: Mapping[str, Any]) -> set[str]:
    """For a checkpoint with no marks: those of its training data, if that is where it was."""
    with suppress(InputError, OSError):
        settings = SplitSettings.among(dataset_block(meta).get("data", {}))
        split = settings.apply(table := load_cases(settings.data_root))
        sites = set(split.source_sites) & set(sites_seen(meta))
        if DATA_RECORD in meta:
            sites = {site for site in sites if _is_source(meta, site, table, site)}
        cases = tuple(case for case in split.train + split.val if case.site in sites)
        return marks_of(read_facts(table.root, cases, masks=table.task == "segmentation"))
    return set()


def unmarked_seen_cases(meta: Mapping[str, Any], table: CaseTable) -> Iterator[Case]:
    """The cases that a checkpoint of 0.2.0 has seen, by the digests that it has in place of marks.

    They are those of a source site under any name, and the files that it was fine-tuned on.
    """
    if DATA_RECORD in meta and SEEN not in meta:
        for source, site in product(sites_seen(meta), table.sites):
            if _is_source(meta, source, table, site):
                yield from table.of_site(site)
    if tuned_on := set(meta.get("dfq_mm_tuned_on", ())):
        yield from (case for case in table.cases if content_digest(case.image) in tuned_on)
