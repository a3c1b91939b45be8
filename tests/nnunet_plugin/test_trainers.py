import json
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from dfq_mm.benchmark.measuring import peak_tensor_bytes
from dfq_mm.core import Batch, rdwt_loss
from dfq_mm.core.augment import build_augmentations
from dfq_mm.data.errors import InputError
from tests.nnunet_plugin.tiny import DATASET, build, flat, started, write_cases

OFF = {"form": "printed", "sample_weight": 0, "prototype_weight": 0, "meta_test_weight": 0}


def encoder_gradient(trainer, batch):
    trainer.network.zero_grad()
    sum(trainer.terms(batch).values()).backward()
    return flat(p.grad for p in trainer.network.encoder.parameters())


@pytest.mark.parametrize(
    ("name", "block"), [("DeepAll", {}), ("RDWT", {"whitening": {"weight": 0}})]
)
def test_without_added_terms_the_steps_are_the_stock_trainers(folders, name, block):
    write_cases(folders)
    stock, ours = started(""), started(name, block)
    ours.network.load_state_dict(stock.network.state_dict())
    for _ in range(3):
        batch = next(stock.dataloader_train)
        # Large enough for nnU-Net's gradient clipping to act.
        for trainer in (stock, ours):
            trainer.loss.weight_factors = (300, 100, 0)
        assert ours.train_step(batch)["loss"] == stock.train_step(batch)["loss"]
    assert torch.equal(flat(ours.network.parameters()), flat(stock.network.parameters()))


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("term", [*list(OFF)[1:], "whitening"])
def test_each_term_changes_the_encoders_gradient(folders, term, residual):
    write_cases(folders)

    def gradient(episodes, whitening):
        block = {"episodes": {**OFF, **episodes}, "whitening": {"weight": whitening}}
        return encoder_gradient(started("ETTA_RDWT", block, residual=residual), batch)

    batch = next(started("ETTA").dataloader_train)
    without = gradient({}, 0)
    assert torch.equal(gradient({}, 0), without)
    with_term = gradient({}, 0.1) if term == "whitening" else gradient({term: 1}, 0)
    assert (with_term - without).norm() > 1e-2 * without.norm()


def test_whitening_is_the_equation_on_the_encoders_stages(folders):
    write_cases(folders)
    whitening = {"weight": 0.5, "stages": [0, 2], "reduction": "sum"}
    trainer = started("RDWT", {"whitening": whitening}, batch_size=3)
    batch = next(trainer.dataloader_train)
    stages = trainer.network.encoder(batch["data"])
    expected = 0.5 * sum(
        torch.corrcoef(sample.flatten(1)).triu(1).abs().sum() / 3
        for stage in (stages[0], stages[2])
        for sample in stage
    )
    term = trainer.terms(batch)["rdwt"]
    first = next(trainer.network.parameters())
    torch.testing.assert_close(term, expected, rtol=1e-3, atol=0)
    ours, theirs = (torch.autograd.grad(loss, first)[0] for loss in (term, expected))
    assert (ours - theirs).norm() < 1e-2 * theirs.norm()


def test_default_whitening_is_relative_to_the_loss_above_that_of_a_perfect_prediction(folders):
    write_cases(folders)
    trainer = started("RDWT", batch_size=3)
    batch = next(trainer.dataloader_train)
    stages, terms = trainer.network.encoder(batch["data"]), trainer.terms(batch)
    correlation = torch.stack([rdwt_loss(stage, "mean") for stage in stages]).mean()
    torch.testing.assert_close(terms["rdwt"], 0.1 * (terms["task"] + 1) * correlation)


def test_whitening_and_the_default_episode_survive_compilation(folders, monkeypatch):
    write_cases(folders)
    graphs, block = [], {"whitening": {"weight": 1e-3}, "episodes": {"alter": 0}}
    trainer = started("ETTA_RDWT", block, widths=(4, 4, 4))
    batch = next(trainer.dataloader_train)
    expected = encoder_gradient(trainer, batch)
    compile_ = partial(
        torch.compile, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setattr(nnUNetTrainer, "_do_i_compile", lambda _: True)
    trainer = started("ETTA_RDWT", block, widths=(4, 4, 4))
    trainer.validation_step(batch)
    torch.testing.assert_close(encoder_gradient(trainer, batch), expected)
    assert graphs


@pytest.mark.parametrize("residual", [False, True])
def test_every_alias_sees_the_fast_weights_and_gets_its_own_back(folders, residual):
    write_cases(folders)
    trainer = started(
        "ETTA",
        {"episodes": {"form": "printed", "inner_lr": 0.1, "inner_clip": None}},
        residual=residual,
    )
    network, batch = trainer.network, next(trainer.dataloader_train)
    own = dict(network.named_parameters(remove_duplicate=False))
    assert len(own) > 2 * len(list(network.parameters()))
    before = {name: parameter.detach().clone() for name, parameter in own.items()}
    part = slice(0, trainer.tasks.shape.meta_train_size)
    trainer.loss(network(batch["data"][part]), [t[part] for t in batch["target"]]).backward()

    def by_every_name():
        found = (name.rpartition(".") for name in own)
        return [getattr(network.get_submodule(module), leaf) for module, _, leaf in found]

    passes = []
    network.register_forward_pre_hook(lambda *_: passes.append(by_every_name()))
    trainer.terms(batch)

    assert len(passes) == 2
    for (name, parameter), fast, after in zip(own.items(), passes[1], by_every_name(), strict=True):
        step = 0 if parameter.grad is None else 0.1 * parameter.grad
        torch.testing.assert_close(fast, before[name] - step)
        assert after is parameter
        assert torch.equal(after, before[name])


@pytest.mark.parametrize("sample_weight", [0, 1])
def test_the_meta_test_loss_is_nnunets_at_the_fast_weights(folders, sample_weight):
    write_cases(folders)
    episodes = {**OFF, "meta_test_weight": 1, "inner_lr": 0.1, "inner_clip": None}
    trainer = started("ETTA", {"episodes": {**episodes, "sample_weight": sample_weight}})
    batch, cut = next(trainer.dataloader_train), trainer.tasks.shape.meta_train_size
    term = trainer.terms(batch)["meta_test"]

    def loss(part):
        return trainer.loss(
            trainer.network(batch["data"][part]), [t[part] for t in batch["target"]]
        )

    loss(slice(cut)).backward()
    torch.optim.SGD(trainer.network.parameters(), lr=0.1).step()
    torch.testing.assert_close(term, loss(slice(cut, None)))


@pytest.mark.parametrize("regions", [False, True])
def test_ignored_pixels_take_no_part_in_alignment(folders, regions):
    write_cases(folders, ignore=True)
    trainer = started("ETTA", regions=regions, ignore=True)
    batch = next(trainer.dataloader_train)
    assert trainer.terms(batch)["sample_alignment"] > 0.01
    for scale in batch["target"]:
        scale[:, -1] = 1 if regions else 3
    terms = trainer.terms(batch)
    sum(terms.values()).backward()
    assert terms["sample_alignment"] == terms["prototype_alignment"] == 0
    assert flat(p.grad for p in trainer.network.encoder.parameters()).isfinite().all()


@pytest.mark.parametrize(
    ("plan", "episodes"),
    [
        (dict(axes=2, residual=True, ignore=True), {"second_order": True}),
        (dict(axes=2, regions=True, ignore=True), {"adapt": "classifier"}),
        (dict(axes=3, regions=True, residual=True, batch_size=2), {"meta_test_weight": 1}),
        (dict(axes=3, cascade=True, batch_size=2), {"form": "projected"}),
        (dict(axes=2, regions=True, ignore=True), {"form": "projected", "adapt": "all"}),
    ],
)
def test_it_learns_on_each_kind_of_plan(folders, plan, episodes):
    mask, names = write_cases(folders, ignore=plan.get("ignore", False))
    if plan.get("cascade"):
        low = folders.results / DATASET / "nnUNetTrainerETTA_RDWT__plans__low"
        (low / "predicted_next_stage/tiny").mkdir(parents=True)
        for name in names:
            nnUNetDatasetBlosc2.save_seg(mask[0], str(low / "predicted_next_stage/tiny" / name))
    block = {"episodes": {"form": "printed", **episodes}, "whitening": {"weight": 1e-4}}
    block |= {"augmentations": ["BiasField", "AmplitudeMix"]}
    trainer = started("ETTA_RDWT", block, **plan)
    batch = next(trainer.dataloader_train)
    assert batch["data"].shape[1] == (3 if plan.get("cascade") else 1)
    steps = [trainer.train_step(batch) for _ in range(12)]
    assert np.isfinite([list(step.values()) for step in steps]).all()
    # The default form aligns altered images, whose noise hides twelve steps of progress.
    for term in ("loss",) if episodes.get("form") else ("loss", "sample_alignment"):
        assert steps[-1][term] < steps[0][term], [step[term] for step in steps]
    assert steps[0]["rdwt"] > 0


@pytest.mark.parametrize("form", ["projected", "printed", "authors"])
def test_a_gradient_scaler_changes_nothing_and_skips_an_overflow(folders, form):
    write_cases(folders)
    block = {"episodes": {"form": form, "inner_lr": 0.1, "inner_clip": None, "alter": 0}}
    plain, scaled = started("ETTA_RDWT", block), started("ETTA_RDWT", block)
    batch = next(plain.dataloader_train)
    scaled.grad_scaler = torch.GradScaler("cpu", init_scale=1024)
    assert scaled.train_step(batch) == pytest.approx(plain.train_step(batch))
    weights = flat(scaled.network.parameters())
    torch.testing.assert_close(weights, flat(plain.network.parameters()))

    scaled.mixed_precision = lambda: torch.autocast("cpu", torch.float16)
    scaled.grad_scaler = torch.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-32)
    overflowed = scaled.train_step(batch)
    torch.testing.assert_close(flat(scaled.network.parameters()), weights, atol=1e-6, rtol=0)
    recovered = scaled.train_step(batch)
    assert flat(scaled.network.parameters()).isfinite().all()
    assert not torch.equal(flat(scaled.network.parameters()), weights)
    scaled.on_train_epoch_end([overflowed, recovered])
    assert scaled.logger.get_value("loss_sample_alignment", 0) == recovered["sample_alignment"]


def test_a_batch_of_two_meets_all_five_sites_and_shares_the_foreground(folders):
    write_cases(folders)
    loader = started("ETTA", batch_size=2).dataloader_train.data_loader
    pairs, forced = Counter(), Counter()
    for _ in range(2000):
        meta_train, meta_test = loader.get_indices()
        assert "2" not in (meta_train[-1], meta_test[-1])
        pairs[meta_train[0], meta_test[0]] += 1
        forced[loader.get_do_oversample(0), loader.get_do_oversample(1)] += 1
    assert len(pairs) == 25
    # Half of the time the meta-test is not the held-out site, and then it is one of four.
    assert sum(pairs[site, site] for site in "ABCDE") / 2000 == pytest.approx(1 / 8, abs=0.03)
    assert set(forced) == {(True, False), (False, True)}
    assert forced[True, False] / 2000 == pytest.approx(0.5, abs=0.05)


def test_worker_processes_deliver_episodes(folders, monkeypatch):
    write_cases(folders, sites="ABC")
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    trainer = started("ETTA", {"episodes": {"held_out_share": 1}}, batch_size=6)
    try:
        batches = [[key[0] for key in next(trainer.dataloader_train)["keys"]] for _ in range(12)]
    finally:
        trainer.on_train_end()
    assert all(sites[::2] == sites[1::2] and len(set(sites)) == 3 for sites in batches)
    assert len({sites[-1] for sites in batches}) > 1


def test_continuing_repeats_an_unbroken_run_and_its_log(folders):
    write_cases(folders)
    block = {"max_iters": 5, "iterations_per_epoch": 2, "save_every": 1}
    unbroken = build("ETTA_RDWT", block)
    unbroken.run_training()
    log = Path(unbroken.output_folder, "losses.jsonl")
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [line["iteration"] for line in lines] == [2, 4, 5]
    terms = {"loss_segmentation", "loss_sample_alignment", "loss_prototype_alignment", "loss_rdwt"}
    assert set(lines[0]) == {"format_version", "iteration", "loss", *terms}
    assert "loss_rdwt" in Path(unbroken.log_file).read_text()

    stopped = build("ETTA_RDWT", block)
    stopped.on_epoch_start = lambda start=stopped.on_epoch_start: (
        start() if stopped.current_epoch < 1 else 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        stopped.run_training()
    continued = build("ETTA_RDWT", block)
    continued.load_checkpoint(str(log.with_name("checkpoint_latest.pth")))
    continued.run_training()
    assert torch.equal(flat(continued.network.parameters()), flat(unbroken.network.parameters()))
    assert [json.loads(line) for line in log.read_text().splitlines()] == lines


@pytest.mark.parametrize(
    "plan", [dict(axes=3, side=32, batch_size=2), dict(side=64, batch_size=12)]
)
def test_peak_memory_stays_within_the_plan(folders, plan):
    write_cases(folders)

    def peak(name, block=None):
        trainer = started(name, block, widths=(16, 16, 16, 16), **plan)
        batch = next(trainer.dataloader_train)
        trainer.train_step(batch)
        return peak_tensor_bytes(lambda: trainer.train_step(batch), trainer.optimizer)

    stock = peak("")
    assert stock > 20 * 2**20
    assert peak("RDWT") < 1.3 * stock
    assert peak("ETTA_RDWT", {"episodes": {"max_pixels": 1024}}) < 1.3 * stock
    block = {"episodes": {"form": "printed", "meta_test_weight": 1, "max_pixels": 1024}}
    assert peak("ETTA_RDWT", block) < 1.3 * stock


@pytest.mark.parametrize(
    ("name", "block", "fold", "message"),
    [
        ("DG", {"site_pattern": None, "methods": "MLDG"}, 0, "no site for A_0.*--site-pattern"),
        ("RDWT", {"site_pattern": "^([A-D])_"}, 0, "no site for E_0, E_1, E_2"),
        (
            "ETTA",
            {"site_pattern": "(_)", "episodes": {"form": "printed"}},
            0,
            "needs two source sites",
        ),
        ("RDWT", {"num_epoch": 3}, 0, "unknown key num_epoch. Did you mean num_epochs"),
        ("RDWT", {"whitening": {"stages": [4]}}, 0, "there are 4 stages"),
        ("DG", {"methods": ["ETTA", "MLDG"]}, 0, "ETTA and MLDG cannot be combined"),
        ("DG", {"methods": ["Mixstyle"]}, 0, "no method Mixstyle. There are: .*MixStyle"),
        ("RDWT", {}, 1, "fold 1 is not in .*splits_final.json.*Choose 0 to 0"),
        ("DeepAll", {}, -1, "fold -1 is not in"),
        ("DeepAll", {"target_site": "E"}, "all", "E_0.* of the target site E"),
    ],
)
def test_mistakes_stop_before_training(folders, name, block, fold, message):
    write_cases(folders)
    with pytest.raises(InputError, match=message):
        build(name, block, fold=fold).run_training()
    assert not list(folders.results.rglob("*.pth"))


@pytest.mark.parametrize(
    "methods", [["MixStyle", "ETTA"], ["DSU", {"type": "ETTA", "form": "authors"}, "SWAD"]]
)
def test_what_methods_train_for_themselves_is_continued_and_stays_out_of_the_network(
    folders, methods
):
    write_cases(folders)
    block = {"max_iters": 4, "iterations_per_epoch": 2, "save_every": 1, "methods": methods}
    unbroken = build("DG", block)
    unbroken.on_train_end = lambda: None
    unbroken.run_training()
    latest = str(Path(unbroken.output_folder, "checkpoint_latest.pth"))
    stock = started("")
    stock.load_checkpoint(latest)
    assert stock.current_epoch == 1
    with pytest.raises(InputError, match="began with the methods"):
        build("DG", {**block, "methods": ["MixStyle"]}).load_checkpoint(latest)
    continued = build("DG", block)
    continued.load_checkpoint(latest)
    continued.run_training()
    torch.testing.assert_close(
        continued.network.state_dict(), unbroken.network.state_dict(), atol=0, rtol=0
    )


@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("kind", ["GIN", "Intensity", "Noise", "BiasField", "AmplitudeMix"])
def test_augmentations_keep_the_range_and_a_cascades_mask(folders, kind, axes):
    write_cases(folders)
    net = started("DeepAll", axes=axes).net
    data = torch.randn(4, 3, *[8] * axes) * 3 - 1
    batch = Batch(data, None, torch.tensor([0, 1, 0, 1]))
    changed, unchanged = (
        net.augmented(batch, build_augmentations([{"type": kind, "prob": prob}])).inputs
        for prob in (1, 0)
    )
    assert (changed[:, 0] - data[:, 0]).abs().max() > 1e-2
    assert data[:, 0].min() - 1e-4 <= changed[:, 0].min() < -3
    assert torch.equal(changed[:, 1:], data[:, 1:])
    torch.testing.assert_close(unchanged, data, atol=1e-4, rtol=0)


def test_whitening_needs_no_sites_and_a_stale_block_is_pointed_out(folders):
    write_cases(folders)
    (folders.raw / DATASET).mkdir(parents=True)
    (folders.raw / DATASET / "dataset.json").write_text('{"dfq_mm": {"num_epochs": 3}}')
    trainer = started("RDWT", {"site_pattern": None})
    assert trainer.train_step(next(trainer.dataloader_train))["rdwt"] > 0
    assert "differs from the dfq_mm block" in Path(trainer.log_file).read_text()
