"""Finding this package's parts in a config, and the ``data`` block that its datasets share."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmengine import Config

from dfq_mm.data.errors import InputError
from dfq_mm.engine.datasets.multi_site import SplitSettings, plain
from dfq_mm.engine.host.type_names import type_name

PARTS = ("train", "val", "test")


def task_of(cfg: Config) -> str:
    """``"segmentation"`` or ``"classification"``."""
    if "model" not in cfg:
        raise InputError(f"the config {cfg.filename} sets no model. Name one that does.")
    return "segmentation" if "decode_head" in cfg.model else "classification"


def _metrics(cfg: Config | dict[str, Any], part: str) -> list[Any]:
    evaluator = cfg.get(f"{part}_evaluator") or []
    if isinstance(evaluator, Mapping):
        evaluator = evaluator.get("metrics", evaluator)
    return list(evaluator) if isinstance(evaluator, list | tuple) else [evaluator]


def case_metrics(cfg: Config | dict[str, Any], part: str) -> list[dict[str, Any]]:
    """The configs of the ``CaseMetric``s in the evaluator of ``"val"`` or ``"test"``."""
    return [metric for metric in _metrics(cfg, part) if "CaseMetric" in str(metric.get("type"))]


def case_metric(cfg: Config | dict[str, Any]) -> dict[str, Any]:
    """The test evaluator's ``CaseMetric``. One that has none gains it."""
    if not case_metrics(cfg, "test"):
        cfg["test_evaluator"] = [*_metrics(cfg, "test"), {"type": "CaseMetric"}]
    return case_metrics(cfg, "test")[0]


def site_datasets(cfg: Config | dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The configs of the multi-site datasets, by the name of their dataloader's part."""
    for part in PARTS:
        dataset = (cfg.get(f"{part}_dataloader") or {}).get("dataset", {})
        while "dataset" in dataset:
            dataset = dataset["dataset"]
        if "MultiSite" in str(dataset.get("type")):
            yield part, dataset


def data_settings(cfg: Config) -> dict[str, Any] | None:
    """The settings of the first multi-site dataset, or ``None`` for a config without one."""
    for _, dataset in site_datasets(cfg):
        return plain({**cfg.get("data", {}), **dataset})
    return None


def set_data(cfg: Config, changes: Mapping[str, Any]) -> None:
    """Change settings for all the datasets, wherever the config keeps them."""
    for key, value in changes.items():
        if "data" in cfg:
            cfg.data[key] = value
        for _, dataset in site_datasets(cfg):
            if key in dataset or "data" not in cfg:
                dataset[key] = value


def fill_test_pipeline(cfg: Config) -> None:
    """Give ``inference_model`` the preprocessing of this run, unless a user set its pipeline."""
    data, steps = data_settings(cfg), ["LoadImageFromFile", "PreparePicture", "PackSegInputs"]
    stated = [type_name(step) for step in cfg.get("test_pipeline", ())]
    if data and task_of(cfg) == "segmentation" and stated in ([], steps):
        cfg.test_pipeline = [{"type": name} for name in steps]
        cfg.test_pipeline[1]["preprocessing"] = data.get("preprocessing")


def share_data(cfg: Config) -> None:
    """Give each multi-site dataset what ``data`` says and it does not, and check their split."""
    splits = {}
    for part, dataset in site_datasets(cfg):
        for key, value in cfg.get("data", {}).items():
            dataset.setdefault(key, value)
        splits[part] = SplitSettings.among(dataset)
    if len(set(map(repr, splits.values()))) > 1:
        described = "\n".join(f"  {part}: {split}" for part, split in splits.items())
        raise InputError(
            "the datasets split the cases differently, so a scored case could be trained on. "
            f"Set these once, under data:\n{described}"
        )
