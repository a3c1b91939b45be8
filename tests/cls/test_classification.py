import csv
from pathlib import Path

import pytest
from mmengine.registry import MODELS
from sklearn import metrics
from torch import nn

from dfq_mm.cli.main import main
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.engine.predicting.trained import load_trained
from dfq_mm.engine.run.training import build_runner, train
from dfq_mm.inference import sources
from dfq_mm.metrics.results import read_results
from tests.runs import tiny_config, without_validation

SMALL = (
    "model.backbone.model_name=test_resnet",
    "model.head.in_channels=96",
    "model.head.width=16",
    "data.preprocessing.size=48",
    "data.test_fraction=0",
    "train_dataloader.batch_size=12",
    "optim_wrapper.optimizer.lr=2e-3",
)


@MODELS.register_module()
class FlattensWithView(nn.Conv2d):
    """As mmpretrain's AlexNet and VGG do."""

    def __init__(self):
        super().__init__(3, 24, 20, 20)

    def forward(self, images):
        return (super().forward(images).view(len(images), -1),)


def config(tiny_sites, folder, *options, iterations=1):
    settings = dict(name="etta_resnet18_histology", target_site="Site2", iterations=iterations)
    return tiny_config(tiny_sites("histology"), folder, *SMALL, *options, **settings)


@pytest.mark.parametrize("flips", [False, True])
def test_predict_writes_the_table_that_the_run_scored(flips, tiny_sites, tmp_path):
    cfg = config(tiny_sites, tmp_path / "run", iterations=20)
    cfg.custom_hooks = [dict(type="FlipAveragingHook", axes=[-1, -2])] * flips
    run = train(cfg)
    site, out = tiny_sites("histology") / "Site2", tmp_path / "out"
    assert main(["predict", str(run.checkpoint), str(site), "--out", str(out)]) == 0
    with next(out.glob("*.csv")).open() as file:
        predicted = {Path(row["input"]): float(row["p_stroma"]) for row in csv.DictReader(file)}
    paths = {case.name: case.image for case in load_cases(site.parent).of_site("Site2")}
    scored = {paths[row.case]: row.scores["p_stroma"] for row in read_results(run.work_dir).rows}
    assert predicted == pytest.approx(scored, abs=1e-4)
    # The table's six digits could tie two cases that the scores rank.
    truth, stroma = [path.parent.name == "stroma" for path in scored], list(scored.values())
    assert run.summary["sites"]["Site2"]["mean"] == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, [p > 0.5 for p in stroma]),
            "balanced_accuracy": metrics.balanced_accuracy_score(truth, [p > 0.5 for p in stroma]),
            "auc": metrics.roc_auc_score(truth, stroma),
        }
    )


@pytest.mark.parametrize(
    ("options", "terms"),
    [
        (("train_cfg.sample_weight=0", "train_cfg.prototype_weight=0"), {"meta_test"}),
        (("train_cfg.prototype_weight=0", "train_cfg.adapt=classifier"), {"sample_alignment"}),
        (("train_cfg.sample_weight=0", "train_cfg.classifier=head.fc"), {"prototype_alignment"}),
    ],
)
def test_the_rows_of_table_3_log_their_own_terms(options, terms, tiny_sites, tmp_path):
    runner = build_runner(
        without_validation(config(tiny_sites, tmp_path, "train_cfg.form=printed", *options))
    )
    runner.train()
    logged = {
        key.removeprefix("train/loss_") for key in runner.message_hub.log_scalars if "loss_" in key
    }
    assert logged == {"task", *terms}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("data.source_sites=[Site1] train_cfg.form=printed", "two (source sites )?or more"),
        ("train_cfg.classifier=head.classifier", r"head\.fc"),
        ("data.labels.classes=[epithelium,tumour]", "stroma"),
    ],
)
def test_mistakes_are_named(option, message, tiny_sites, tmp_path):
    with pytest.raises(InputError, match=message):
        train(config(tiny_sites, tmp_path, *option.split()))


def test_mixup_is_refused_in_episodes(tiny_sites, tmp_path):
    cfg = config(tiny_sites, tmp_path, "model.data_preprocessor.num_classes=2")
    cfg.model.train_cfg = dict(augments=[dict(type="Mixup", alpha=0.2)])
    with pytest.raises(InputError, match="Mixup"):
        train(cfg)


@pytest.mark.parametrize("name", ["deepall_resnet18_histology", "etta_resnet18_histology"])
def test_the_whitening_hook_is_minimised_not_just_logged(name, tiny_sites, tmp_path):
    def first_layer(weight):
        cfg = tiny_config(
            tiny_sites("histology"), tmp_path, *SMALL, name=name, target_site="Site2", iterations=1
        )
        cfg.custom_hooks = [dict(type="RDWTLossHook", weight=weight)]
        runner = build_runner(without_validation(cfg))
        parameter = next(runner.train().parameters())
        terms = {key: log.current() for key, log in runner.message_hub.log_scalars.items()}
        assert terms["train/loss"] == pytest.approx(
            sum(v for k, v in terms.items() if "loss_" in k)
        )
        return parameter

    assert not first_layer(0).equal(first_layer(1))


def test_a_model_that_cannot_run_channels_last_still_trains(tiny_sites, tmp_path):
    cfg = config(tiny_sites, tmp_path, "data.preprocessing.size=40")
    cfg.model.backbone, cfg.model.neck = dict(type="FlattensWithView"), None
    runner = build_runner(without_validation(cfg))
    runner.train()
    assert not runner.train_loop.fast.channels_last
    assert runner.iter == 1


def test_the_runs_own_scores_give_the_temperature(tiny_sites, tmp_path, monkeypatch):
    cfg = config(tiny_sites, tmp_path, "optim_wrapper.optimizer.lr=0.05", iterations=3)
    with monkeypatch.context() as patch:
        patch.delattr(sources, "case_scores")
        model = load_trained(train(cfg).checkpoint)
    split = model.split()
    again = sources.describe_sources(model, split.train[:2], split.val)
    assert 1.01 < model.reference.temperature == pytest.approx(again.temperature, rel=0.01)
