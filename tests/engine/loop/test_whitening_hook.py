import pytest
import torch
from mmengine.hooks import Hook

from dfq_mm.core import dwt_loss, rdwt_loss
from dfq_mm.data.errors import InputError
from dfq_mm.engine.run.training import build_runner
from tests.runs import assert_same_weights, tiny_config, without_validation


class Logged(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.outputs = {name: float(value) for name, value in outputs.items()}


@pytest.fixture
def run(tiny_sites, tmp_path):
    def start(*options, hooks=(), watch=(), **settings):
        cfg = without_validation(tiny_config(tiny_sites("fundus"), tmp_path, *options, **settings))
        cfg.custom_hooks = [dict(type="RDWTLossHook", **hook) for hook in hooks]
        runner, logged, seen = build_runner(cfg), Logged(), {}
        runner.register_hook(logged)
        for name in watch:
            runner.model.get_submodule(name).register_forward_hook(
                lambda _m, _i, output, name=name: seen.update({name: output})
            )
        return runner.train().state_dict(), logged.outputs, seen

    return start


@pytest.mark.parametrize(
    "options",
    [
        (),
        ("optim_wrapper.accumulative_counts=2",),
        ("train_cfg.type=EpisodicTrainLoop", "train_dataloader.sampler.type=MixedTaskSampler"),
    ],
)
def test_beside_dfq_head_the_loss_counts_once(run, options):
    alone, own_log, _ = run(*options)
    beside, log, _ = run(*options, hooks=[dict(reduction="sum")])
    assert "decode.loss_rdwt" not in log
    assert log["loss_rdwt"] == pytest.approx(own_log["decode.loss_rdwt"], rel=1e-4)
    assert log["loss"] == pytest.approx(own_log["loss"], rel=1e-4)
    assert_same_weights(alone, beside, 1e-3)


def test_weight_stages_and_kind_reach_the_loss_and_the_backbone(run):
    name = "deepall_mit-b0_fundus-128"
    hook = dict(weight=0.5, stages=[0, 2], kind="dwt", reduction="sum")
    weights, log, seen = run(name=name, hooks=[hook], watch=["backbone"], iterations=2)
    expected = 0.5 * (dwt_loss(seen["backbone"][0]) + dwt_loss(seen["backbone"][2]))
    assert log["loss_rdwt"] == pytest.approx(expected.item())
    assert log["loss"] == pytest.approx(log["decode.loss_ce_dice"] + log["loss_rdwt"])
    key = "backbone.layers.0.0.projection.weight"
    assert not torch.equal(weights[key], run(name=name, iterations=2)[0][key])


@pytest.mark.parametrize(
    ("options", "hooks"),
    [
        ((), [{}]),
        ((), [dict(weight=1e-4)]),
        (("train_cfg.methods=[RDWT]",), []),
        (("model.decode_head.rdwt_reduction=relative",), []),
    ],
)
def test_the_relative_term_is_a_tenth_of_the_task_loss_times_the_mean_correlation(
    run, options, hooks
):
    _, log, seen = run(*options, hooks=hooks, watch=["backbone"], iterations=1)
    correlation = sum(rdwt_loss(stage, "mean").item() for stage in seen["backbone"]) / 4
    term = log.get("loss_rdwt") or log["decode.loss_rdwt"]
    assert term == pytest.approx(0.1 * log["decode.loss_ce_dice"] * correlation, rel=1e-4)


def test_a_named_modules_tokens_are_whitened_by_channel_in_fp32_under_autocast(run):
    block = "backbone.layers.1.1.0"
    _, log, seen = run(
        "train_cfg.fast.bf16=True",
        hooks=[dict(modules=[block], reduction="sum")],
        watch=[block, "decode_head.conv_seg"],
        iterations=1,
    )
    assert seen["decode_head.conv_seg"].dtype == torch.bfloat16
    assert seen[block].shape == (6, 36, 8)
    assert log["loss_rdwt"] == pytest.approx(
        1e-4 * rdwt_loss(seen[block].double().mT).item(), rel=1e-5
    )


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ([{}, {}], "two RDWTLossHooks"),
        ([dict(modules="backbone.stage1")], r"backbone\.layers"),
        ([dict(modules="backbone.layers")], "gave no features"),
        ([dict(stages=[7])], "4 stages"),
    ],
)
def test_mistakes_are_named(run, hooks, message):
    with pytest.raises(InputError, match=message):
        run(hooks=hooks, iterations=1)
