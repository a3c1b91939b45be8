"""Settings and changes that stock nnU-Net would train on without a word."""

import json
from pathlib import Path

import pytest
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage import locks
from nnunet_plugin.training.labels import check_region_order
from tests.nnunet_plugin.tiny import CLASSES, DATASET, build, write_cases


def regions(members, order):
    return LabelManager({"background": 0, **{str(m): m for m in members}}, order)


@pytest.mark.parametrize(
    ("members", "right", "wrong"),
    [
        ([[1, 2], 2], [1, 2], [2, 1]),
        ([[1, 2, 3], [2, 3], [2]], [1, 3, 2], [1, 2, 3]),
        ([[1, 2], [1], [2]], [1, 1, 2], [1, 2, 1]),
    ],
)
def test_regions_must_be_painted_with_their_own_values(members, right, wrong):
    check_region_order(regions(members, right), Path("dataset.json"))
    with pytest.raises(InputError, match="masks would be wrong"):
        check_region_order(regions(members, wrong), Path("dataset.json"))


def test_the_cup_before_the_disc_is_refused(folders):
    write_cases(folders)
    trainer = build("DeepAll", regions=True)
    trainer.label_manager = regions([[2], [1, 2]], [2, 1])
    with pytest.raises(InputError, match="outer region first"):
        trainer.initialize()


@pytest.mark.parametrize("now", [True, False])
def test_an_ignore_label_added_or_removed_after_preprocessing_is_refused(folders, now):
    write_cases(folders, ignore=not now)
    with pytest.raises(InputError, match=r"ignore label.*plan_and_preprocess again"):
        build("DeepAll", ignore=now).initialize()


def test_an_edit_to_the_raw_labels_alone_is_noticed(folders, capsys):
    def start(labels):
        trainer = build("DeepAll")
        raw = folders.raw / DATASET / "dataset.json"
        raw.parent.mkdir(parents=True, exist_ok=True)
        raw.write_text(json.dumps({**trainer.dataset_json, "labels": labels}))
        trainer.initialize()
        return capsys.readouterr().out

    write_cases(folders)
    assert "WARNING" not in start(CLASSES)
    assert "has other labels" in start({**CLASSES, "rind": 3})
    with pytest.raises(InputError, match="ignore label would have no effect"):
        start({**CLASSES, "ignore": 3})


def test_a_fold_has_one_trainer_and_continues_on_its_own_cases_alone(folders, monkeypatch):
    monkeypatch.setattr(locks, "_WAIT_SECONDS", 0)
    write_cases(folders)
    trainer = build("DeepAll")
    with locks.locked_folder(trainer.output_folder), pytest.raises(InputError, match="another run"):
        trainer.run_training()
    trainer.on_train_start()
    path = folders.preprocessed / DATASET / "splits_final.json"
    (fold,) = json.loads(path.read_text())
    path.write_text(json.dumps([{**fold, "train": fold["train"][1:]}]))
    trainer.current_epoch = 1
    with pytest.raises(InputError, match=r"data have changed .* has other cases"):
        trainer.on_train_start()
