"""ETTA-SE's synthesised sites in mmsegmentation and mmpretrain."""

import pytest
import torch

from dfq_mm.core.methods.etta import ETTA
from dfq_mm.engine.run.training import train
from tests.runs import tiny_config


def altered_inputs(cfg, monkeypatch):
    """Each step's images in 0..1, before and after the alteration, and the run's log."""
    seen, prepare = [], ETTA.prepare

    def recorded(method, net, batch):
        altered = prepare(method, net, batch)
        seen.append(torch.stack([net.host.denormalize(b.inputs) for b in (batch, altered)]))
        return altered

    monkeypatch.setattr(ETTA, "prepare", recorded)
    cfg.train_cfg.augmentations, cfg.log_level = None, "INFO"
    (log,) = train(cfg).work_dir.glob("*/*.log")
    return *torch.cat(seen, 1), log.read_text()


@pytest.mark.parametrize("slices", [1, 3])
def test_slices_and_grey_are_not_altered_as_colours(tiny_sites, tmp_path, monkeypatch, slices):
    options = f"data.preprocessing.slices={slices}", "data.source_sites=[Site1]"
    cfg = tiny_config(
        tiny_sites("ct"), tmp_path, *options, name="etta_mit-b0_prostate-128", target_site="Site4"
    )
    before, after, log = altered_inputs(cfg, monkeypatch)
    assert (after - before).abs().mean() > 0.02
    tint = (after - before).mean((2, 3))
    assert (tint - tint.mean(1, keepdim=True)).abs().max() < 0.01
    assert "synthesised from the one source site, by the grey alteration" in log


def test_a_classifier_of_one_site_gets_other_colours(tiny_sites, tmp_path, monkeypatch):
    options = "data.source_sites=[Site1]", "data.preprocessing.size=32"
    options += ("train_dataloader.batch_size=6",)
    data = tiny_sites("histology")
    cfg = tiny_config(data, tmp_path, *options, name="etta_resnet18_histology", target_site="Site4")
    before, after, log = altered_inputs(cfg, monkeypatch)
    tint = (after - before).mean((2, 3))
    assert (tint - tint.mean(1, keepdim=True)).abs().max() > 0.03
    assert "synthesised from the one source site, by the colour alteration" in log
