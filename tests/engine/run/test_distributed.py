import pytest
import torch

from dfq_mm.engine.run.configs import RunOptions
from dfq_mm.engine.run.testing import score_checkpoint
from dfq_mm.engine.run.training import train
from tests.runs import ROOT, assert_same_weights, python, tiny_config, weights

# Without randomness or BatchNorm in the step, only the episodes can make a difference.
EXACT = (
    "model.backbone.drop_path_rate=0",
    "model.decode_head.dropout_ratio=0",
    "model.decode_head.norm_cfg=None",
    "train_cfg.augmentations=None",
    "train_cfg.inner_lr=0.1",
    "train_cfg.alter=0",
    "train_cfg.adapt=all",
    "param_scheduler=None",
    "optim_wrapper.optimizer.eps=1e-3",
    "optim_wrapper.optimizer.lr=1e-2",
)


def episodic(data, folder, order, *options, iterations):
    options = (*EXACT, f"train_cfg.second_order={order == 'second'}", *options)
    return tiny_config(data, folder, *options, name="etta_mit-b0_fundus-128", iterations=iterations)


@pytest.fixture(scope="module")
def ranks(tiny_sites, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    configs = {
        order: episodic(tiny_sites("fundus"), folder / order, order, iterations=3)
        for order in ("first", "second")
    }
    configs["list"] = tiny_config(
        tiny_sites("fundus"),
        folder / "list",
        "train_cfg.methods=[MixStyle,ETTA,SWAD]",
        name="deepall_mit-b0_fundus-128",
    )
    configs["plain"] = tiny_config(
        tiny_sites("ct"),
        folder / "plain",
        "optim_wrapper.accumulative_counts=2",
        name="dfq_mit-b0_prostate-128",
        target_site="Site1",
    )
    for name in ("first", "list", "plain"):
        configs[name].train_cfg.fast = dict(compile_blocks=True)
    configs["plain"].custom_hooks = [dict(type="RDWTLossHook")]
    for name, cfg in configs.items():
        cfg.dump(str(folder / f"{name}.py"))
    launch = ("-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv_backend=c10d")
    loopback = ("--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1")
    script = ROOT / "tests" / "engine" / "run" / "two_ranks.py"
    python(*launch, *loopback, script, *(folder / f"{name}.py" for name in configs), timeout=600)
    return folder


@pytest.mark.parametrize("name", ["plain", "first", "second", "list"])
def test_two_ranks_end_with_equal_weights(ranks, name):
    assert_same_weights(weights(ranks / name / "rank0.pth"), weights(ranks / name / "rank1.pth"))


@pytest.mark.parametrize("order", ["first", "second"])
def test_two_ranks_match_one_process_on_the_same_episodes(ranks, order, tiny_sites, tmp_path):
    twice = "optim_wrapper.accumulative_counts=2"
    alone = train(episodic(tiny_sites("fundus"), tmp_path, order, twice, iterations=6))
    both = weights(ranks / order / "rank1.pth")
    network = {name: tensor for name, tensor in both.items() if not name.startswith("ETTA.")}
    assert len(network) == len(both) - 2
    assert_same_weights(network, weights(alone.checkpoint), 2e-5)


def test_ranks_validate_whole_cases_with_the_same_statistics(ranks):
    (first, ours), (second, theirs) = (
        torch.load(ranks / "plain" / f"rank{rank}.validation") for rank in (0, 1)
    )
    assert min(len(first), len(second)) > 3
    assert set(first).isdisjoint(second)
    assert any(name.endswith("running_mean") for name in ours)
    assert_same_weights(ours, theirs)


def test_two_ranks_score_as_one_does(ranks, tmp_path):
    from dfq_mm.metrics.results import read_results

    folder = ranks / "plain"
    alone = score_checkpoint(ranks / "plain.py", folder / "best.pth", RunOptions(work_dir=tmp_path))
    assert alone.summary["sites"]["Site1"]["cases"] == 3
    # Other batches round differently, which can tip a voxel.
    expected = pytest.approx(alone.summary["mean"], rel=2e-3, abs=1e-4)
    assert read_results(folder).summary["mean"] == expected
