"""Several labels a case, from training to export."""

import copy
import csv
import dataclasses
import json
from collections import Counter

import numpy as np
import pytest
import torch
from sklearn import metrics

import dfq_mm
from dfq_mm.cls import FindingLoss, KnownFindingsLoss
from dfq_mm.data.errors import InputError
from dfq_mm.engine.auto.planner import plan_config
from dfq_mm.engine.run.training import build_runner, train
from tests.chests import FINDINGS, make_chests
from tests.exported import assert_same_results, assert_same_review_without_torch
from tests.runs import tiny_config, without_validation

SMALL = (
    "model.backbone.model_name=test_resnet",
    "model.head.in_channels=96",
    "data.preprocessing.size=32",
    f"data.labels.classes=[{','.join(FINDINGS)}]",
    "model.head.num_classes=3",
    "train_dataloader.batch_size=12",
    "optim_wrapper.optimizer.lr=3e-3",
)
PLAIN = ("train_cfg.type=SiteTrainLoop", "train_dataloader.sampler.type=SiteBalancedSampler")


@pytest.fixture(scope="module")
def chests(tmp_path_factory):
    return make_chests(tmp_path_factory.mktemp("chests"))


def config(chests, folder, *options, name="own-data_findings", iterations=1):
    settings = dict(name=name, target_site="C", iterations=iterations)
    return tiny_config(chests, folder, *SMALL, *options, **settings)


@pytest.fixture(scope="module")
def run(chests, tmp_path_factory):
    options = ("train_cfg.augmentations=[]", "data.val_fraction=0.3")
    return train(config(chests, tmp_path_factory.mktemp("run"), *options, iterations=60))


def read(path, key):
    with path.open() as file:
        return {row[key]: row for row in csv.DictReader(file)}


def test_the_run_predict_and_score_agree_with_scikit_learn(run, chests, tmp_path):
    predicted = dfq_mm.predict(run.checkpoint, chests / "C", out=tmp_path)
    truth, thresholds = read(chests / "cases.csv", "image"), run.summary["thresholds"]
    expected = {}
    for name in ("Effusion", "Mass"):
        cells = [(truth[f"C/{row.input.name}"][name], row) for row in predicted.done]
        known = [(float(cell), row) for cell, row in cells if cell in ("0.0", "1.0")]
        labels, chances = zip(*((t, row.probabilities[name]) for t, row in known), strict=True)
        called = [name in row.findings for _, row in known]
        assert called == [chance >= thresholds[name] for chance in chances]
        expected[name] = {
            "auc": metrics.roc_auc_score(labels, chances),
            "average_precision": metrics.average_precision_score(labels, chances),
            "sensitivity": metrics.recall_score(labels, called),
            "specificity": metrics.recall_score(labels, called, pos_label=0),
            "cases": len(known),
            "positives": sum(labels),
            "unknown": len(cells) - len(known),
        }
    for summary in (run.summary, dfq_mm.score(tmp_path, chests).summary):
        scored = summary["sites"]["C"]["structures"]
        assert all(scored[name] == pytest.approx(expected[name]) for name in expected)
        assert scored["Nodule"]["auc"] is scored["Nodule"]["specificity"] is None
        assert summary["mean"]["auc"] == pytest.approx(
            np.mean([e["auc"] for e in expected.values()])
        )
    assert run.summary["mean"]["auc"] > 0.9
    review = read(tmp_path / "review.csv", "input")
    listed = {str(row.input): "|".join(row.findings) or "No Finding" for row in predicted.done}
    assert {name: row["class"] for name, row in review.items()} == listed


def test_the_target_has_no_say_in_the_plan(chests, tmp_path):
    other = make_chests(tmp_path)
    lines = (other / "cases.csv").read_text().splitlines()
    flipped = [x.replace(",0.0", ",1.0") if x.startswith("C,") else x for x in lines]
    (other / "cases.csv").write_text("\n".join(flipped))
    first, second = (
        plan_config({"data_root": root, "target_site": "C"}, "quick", "none").text.replace(
            str(root), ""
        )
        for root in (chests, other)
    )
    assert first == second
    assert "MultiLabelLinearClsHead" in first


def test_a_tuned_and_an_adapted_model_still_tell_findings_apart(run, chests, tmp_path, monkeypatch):
    header, *lines = (chests / "cases.csv").read_text().splitlines()
    new = [line.replace("C/", f"{chests}/C/") for line in lines if line.startswith("C,")]
    (tmp_path / "new.csv").write_text("\n".join([header, *new]))
    tuned = dfq_mm.finetune(
        run.checkpoint, tmp_path / "new.csv", work_dir=tmp_path / "tuned", max_iters=3, folds=2
    )
    assert tuned.summary["before"]["auc"] == pytest.approx(run.summary["mean"]["auc"])
    assert tuned.summary["after"]["auc"] > 0.9
    monkeypatch.setattr("dfq_mm.inference.tuning.adaptation.STEPS", 3)
    dfq_mm.predict(tuned.checkpoint, chests / "C", out=tmp_path / "out", adapt=True)
    assert dfq_mm.score(tmp_path / "out", chests).summary["mean"]["auc"] > 0.9


def test_an_adapted_model_calls_each_finding_as_often(run, chests, tmp_path, monkeypatch):
    def shifted(model, *_, **__):
        (network,) = networks = copy.deepcopy(model.networks)
        network.head.fc.bias.data -= 8
        return dataclasses.replace(model, networks=networks)

    def calls(**options):
        out = tmp_path / str(len(options))
        done = dfq_mm.predict(run.checkpoint, chests / "C", out=out, **options).done
        return Counter(name for row in done for name in row.findings)

    monkeypatch.setattr("dfq_mm.inference.tuning.adaptation.tuned", shifted)
    monkeypatch.setattr("dfq_mm.inference.tuning.adaptation.LEAST_STEADYING", -1)
    assert calls(adapt=True) == calls() != {}


def test_the_exported_model_has_a_sigmoid_and_a_threshold_for_each(run, chests, tmp_path):
    exported = dfq_mm.export(run.checkpoint, out=tmp_path / "model.onnx")
    about = json.loads(exported.description.read_text())
    assert (about["outputs"], about["activation"]) == ([*FINDINGS], "sigmoid")
    assert about["thresholds"] == run.summary["thresholds"]
    assert_same_results(run.checkpoint, exported.model, sorted((chests / "C").iterdir())[:8])
    assert_same_review_without_torch(run.checkpoint, exported.model, chests / "C", tmp_path)
    assert f"| {100 * run.summary['mean']['auc']:.2f} |" in exported.card.read_text()


@pytest.mark.parametrize(
    "build",
    [
        lambda: FindingLoss([1, 4]),
        lambda: KnownFindingsLoss(dict(type="CrossEntropyLoss", use_sigmoid=True)),
        lambda: KnownFindingsLoss(dict(type="AsymmetricLoss")),
    ],
)
def test_an_unknown_finding_gets_no_gradient(build):
    logits = torch.ones(3, 2, requires_grad=True)
    targets = torch.tensor([[1, torch.nan], [torch.nan, 0], [torch.nan, torch.nan]])
    build()(logits, targets).backward()
    assert logits.grad.sign().tolist() == [[-1, 0], [0, 1], [0, 0]]
    assert build()(logits[2:], targets[2:]) == 0


def test_weights_leave_the_best_probability_at_the_prevalence():
    logit = torch.logit(torch.tensor([[0.1]])).requires_grad_()
    FindingLoss([3.0])(logit.expand(10, 1), torch.eye(10)[:, :1]).backward()
    assert logit.grad.item() == pytest.approx(0, abs=1e-6)


def test_a_stock_head_and_loss_train_through_the_hosts_loader_and_mixup(chests, tmp_path):
    cfg = config(chests, tmp_path, *PLAIN, "train_cfg.fast=False", iterations=2)
    del cfg.model.head.loss, cfg.data.labels.multi_label
    cfg.model.train_cfg = dict(augments=[dict(type="Mixup", alpha=0.2)])
    runner = build_runner(without_validation(cfg))
    runner.train()
    assert 0 < runner.message_hub.get_scalar("train/loss").current() < 3


def test_rdwt_adds_its_term(chests, tmp_path):
    runner = build_runner(
        without_validation(
            config(
                chests, tmp_path, *PLAIN, "train_cfg.methods=[RDWT]", "data.preprocessing.size=64"
            )
        )
    )
    runner.train()
    assert np.isfinite(runner.message_hub.get_scalar("train/loss_rdwt").current())


def test_what_needs_one_class_a_case_is_refused(chests, tmp_path):
    with pytest.raises(InputError, match=r"MASF.*one class a case"):
        train(config(chests, tmp_path / "masf", *PLAIN, "train_cfg.methods=[MASF]"))
    with pytest.raises(InputError, match=r"several labels each.*MultiLabelLinearClsHead"):
        train(config(chests, tmp_path / "softmax", name="own-data_classification"))
