"""Run folders with invented scores, for testing reports without training."""

import json

import numpy as np

from dfq_mm.data.storage.records import write_record
from dfq_mm.metrics.results import CaseScore, write_results
from dfq_mm.study.records import FAILURE, Manifest, RunKey

ODD_SITE = "<b>A&B_1%</b>"


def rows_of(site, dice, structures=("disc", "cup")):
    return [
        CaseScore(site, f"case{index}", name, dict(dice=value, asd=far, assd=far, hd95=2 * far))
        for index, value in enumerate(dice)
        for name in structures
        for far in [10 * (1 - value) if value else np.nan]
    ]


def write_run(folder, method, site, seed, dice, protocol="strict", **facts):
    run = dict(method=method, target_site=site, seed=seed, selection="source validation")
    run |= dict(distance_unit="px", data_fingerprint="f00d") | facts
    source = rows_of("elsewhere", [0.95, 0.93])
    write_results(
        folder,
        rows_of(site, dice),
        task="segmentation",
        protocol=protocol,
        source_rows=source,
        run=run,
    )
    return folder


def write_study(folder, dice):
    """``dice`` maps (method, site, seed) to the cases' scores, "failed" or "unfinished"."""
    keys = [RunKey(*key) for key in dice]
    Manifest(keys, "segmentation", "nowhere", "f00d").write(folder)
    for key, scores in zip(keys, dice.values(), strict=True):
        if isinstance(scores, str):
            if scores == "failed":
                write_record(folder / key.folder / FAILURE, {"reason": "<i>out of memory</i>"})
        else:
            write_run(folder / key.folder, key.method, key.site, key.seed, scores)
    return folder


def write_log(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
