"""Planning for this machine: its device, and the pretrained weights that it can get."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from dfq_mm.data.cases import CaseTable
from dfq_mm.data.checks import check_cases
from dfq_mm.data.errors import InputError, first_line
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.names import examples
from dfq_mm.data.planning.budget import named_budget
from dfq_mm.data.planning.encoders import Encoder
from dfq_mm.data.planning.fingerprint import fingerprint, source_table
from dfq_mm.data.planning.network import Network
from dfq_mm.data.planning.rules import make_plan
from dfq_mm.engine.auto.config_text import VALIDATIONS, config_text
from dfq_mm.engine.backbones.encoder import describe_encoder
from dfq_mm.engine.backbones.pretrained import WeightsError
from dfq_mm.engine.backbones.sources import find_source
from dfq_mm.engine.datasets.multi_site import SplitSettings, plain
from dfq_mm.inference.networks import chosen_device

AUTO = "auto"
# The learning curve's share of the network's work in training, and the most cases in its sample.
# Segmentation gets less, since scoring a mask at the scan's own size takes time as well.
_VALIDATION_LIMITS = {"segmentation": (0.05, 24), "classification": (0.1, 400)}


@dataclass(frozen=True)
class Planned:
    """A config's ``text``, and the ``lines`` that say what was chosen and why, but for the length.

    ``scored_inputs`` is about how many the network takes in validation and scoring.
    ``warnings`` are ``check``'s of the sources. ``weights`` is as ``plan_config`` takes it, but
    ``"none"`` if the hub's could not be had. ``encoder`` names the one that the plan took.
    """

    text: str
    lines: tuple[str, ...]
    scored_inputs: int
    warnings: tuple[str, ...] = ()
    weights: str = "hub"
    encoder: str | None = None


@dataclass
class _Downloads:
    """Tries encoders' weights, and keeps by name the cause of each failure."""

    causes: dict[str, str] = field(default_factory=dict)

    def has_weights(self, encoder: Encoder) -> bool:
        try:
            find_source(encoder.name).fetch()
        except InputError as error:
            cause = error.cause if isinstance(error, WeightsError) else first_line(error)
            self.causes[encoder.name] = cause
        return encoder.name not in self.causes

    def warning(self, network: Network) -> str:
        best, cause = next(iter(self.causes.items()))
        taken = network.encoder if network.pretrained else None
        instead = f"takes {taken.name}" if taken else "trains from scratch"
        return (
            f"warning: The pretrained {best} cannot be had ({cause}), so the run {instead}. "
            f"Expect a weaker model. Download timm/{best} from the Hugging Face hub elsewhere, "
            "and pass --encoder FOLDER."
        )


def _without_target(table: CaseTable) -> str:
    unused = [site for site in table.sites if {c.split for c in table.of_site(site)} == {"test"}]
    if not unused:
        return "Every site is trained on, so no unseen score exists."
    return (
        f"warning: Every case of {examples(unused)} is marked test, and is neither trained on nor "
        f"scored, so no unseen score exists. For one, give --target-site {unused[0]}."
    )


def plan_config(
    data: Mapping[str, Any], budget: str, weights: str = "hub", encoder: str | Path | None = None
) -> Planned:
    """Plan from the source sites alone.

    Args:
        data: a config's ``data`` block: the split's settings, and any ``labels``.
        weights: where pretrained ones come from: ``"hub"``, ``"file"`` or ``"none"``.
        encoder: the user's choice. If it cannot be had, that is an error.
    """
    named = None if encoder is None else describe_encoder(encoder, pretrained=weights == "hub")
    device = chosen_device(None)
    gpu = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    resources, settings = named_budget(budget, gpu), SplitSettings.among(data)
    table = load_cases(settings.data_root)
    if table.sites == (settings.target_site,) and not settings.intra_site:
        raise InputError(
            f"{table.sites[0]} is the only site, so none can be unseen. Leave out --target-site, "
            "or name each case's site in a cases.csv."
        )
    split = settings.apply(table)
    sources = source_table(table, split)
    stated = plain(data.get("labels"))
    if table.multi_label and isinstance(stated, dict):
        stated = {"multi_label": True} | stated
    labels = LabelScheme.from_dict(stated) if "labels" in data else None
    report = check_cases(sources, labels, min_max=False)
    report.raise_errors()
    downloads, notes = _Downloads(), []
    plan = make_plan(fingerprint(sources, labels), resources, weights, named, downloads.has_weights)
    if downloads.causes:
        weights = "hub" if plan.network.pretrained else "none"
        notes.append(downloads.warning(plan.network))
    if split.target_site is None:
        notes.append(_without_target(table))
    root = os.path.abspath(os.path.expanduser(settings.data_root))
    settings = replace(settings, target_site=split.target_site, data_root=root)
    heading = f"Planned from {len(sources.cases)} cases of {', '.join(sources.sites)}:"
    reasons = (f"  {reason}" for topic, reason in plan.reasons.items() if topic != "schedule")
    inputs_per_case = plan.scan_inputs << len(plan.averaged_axes)
    share, most_cases = _VALIDATION_LIMITS[plan.task]
    # A step is three times the work of a forward pass.
    affordable = share * 3 * plan.steps * plan.network.batch / VALIDATIONS / inputs_per_case
    sample = min(max(int(affordable), 2), most_cases)
    scored_cases = VALIDATIONS * min(sample, len(split.val)) + 2 * len(split.val) + len(split.test)
    text = config_text(plan, settings, sources.sites, budget, sample)
    lines = (heading, *reasons, *notes)
    taken = plan.network.encoder.name if plan.network.encoder else None
    return Planned(text, lines, inputs_per_case * scored_cases, report.warnings, weights, taken)
