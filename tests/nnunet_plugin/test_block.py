import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfq_mm.core import MixedTasks
from dfq_mm.data.errors import InputError
from nnunet_plugin.block import Block, Schedule, with_settings


@pytest.mark.parametrize(
    ("batch", "sites", "expected"),
    [
        (1, 5, (1, 1, 1)),
        (2, 5, (1, 1, 1)),
        (4, 5, (3, 1, 1)),
        (12, 5, (4, 2, 4)),
        (12, 3, (2, 4, 4)),
        (39, 3, (2, 13, 13)),
    ],
)
def test_the_documented_episodes(batch, sites, expected):
    shape = MixedTasks.filling(sites, batch).shape
    assert (shape.train_sites, shape.samples_per_site, shape.meta_test_size) == expected


@given(st.integers(2, 200), st.integers(2, 40), st.integers(1, 5))
def test_an_episode_never_outgrows_the_planned_batch(batch, sites, chosen):
    assert MixedTasks.filling(sites, batch).shape.size == batch
    if chosen < batch:
        assert MixedTasks.filling(sites, batch, samples_per_site=chosen).shape.size == batch
        shape = MixedTasks.filling(sites, batch, meta_test_size=chosen).shape
        assert shape.meta_test_size == chosen
        assert shape.size <= batch


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ({}, Schedule(1000, 250, 50, 250_000)),
        ({"num_epochs": 3, "iterations_per_epoch": 10}, Schedule(3, 10, 2, 30)),
        ({"max_iters": 4}, Schedule(1, 4, 1, 4)),
        ({"max_iters": 1009}, Schedule(11, 100, 20, 1009)),
        ({"max_iters": 10_000, "validation_iterations_per_epoch": 7}, Schedule(40, 250, 7, 10_000)),
    ],
)
def test_schedule(block, expected):
    assert Block.parse(block, "here").schedule(1000, 250, 50) == expected


def test_a_listed_site_comes_before_the_pattern():
    block = Block.parse({"sites": {"x_B_1": 3}, "site_pattern": "^(x)_(?P<site>[A-Z])"}, "here")
    assert block.sites_of(["x_B_1", "x_B_2"], "here") == {"x_B_1": "3", "x_B_2": "B"}


def test_settings_are_read_as_people_type_them():
    typed = [
        "RDWT.weight=1e-5",
        "RDWT.stages=(0,1)",
        "ETTA.second_order=True",
        "ETTA.inner_clip=null",
        "ETTA.adapt=classifier",
        "augmentations=GIN,Noise",
        "site_pattern=(1)",
    ]
    original = {"method_settings": {"RDWT": {"reduction": "mean"}}}
    assert with_settings(original, typed) == {
        "method_settings": {
            "RDWT": {"reduction": "mean", "weight": 1e-5, "stages": [0, 1]},
            "ETTA": {"second_order": True, "inner_clip": None, "adapt": "classifier"},
        },
        "augmentations": "GIN,Noise",
        "site_pattern": "(1)",
    }
    assert original == {"method_settings": {"RDWT": {"reduction": "mean"}}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("num_epochs", "write KEY=VALUE"),
        ("num_epochs=0", "num_epochs is 0, but should be greater than or equal to 1"),
        ("num_epochs=2.5", "num_epochs is 2.5, but should be a valid integer"),
        ("num_epochs=2 max_iters=9", "keep one"),
        ("num_epochs=2 num_epochs.x=1", "num_epochs has no keys"),
        ("inner_lr=0.1", "Did you mean ETTA.inner_lr"),
        ("ETTA.inner_rl=0.1", "unknown key ETTA.inner_rl. Did you mean ETTA.inner_lr"),
        ("episodes=3", "ETTA must name a method and its settings"),
        ("Eta.alter=1", "there is no method Eta"),
        ('method_settings={"this.s":{}}', "this.s must name a method"),
        (
            "ETTA.second_order=no",
            "ETTA.second_order is 'no', but should be a valid boolean",
        ),
        ("ETTA.held_out_share=2", "held_out_share must be"),
        ("RDWT.weight=much", "RDWT.weight is 'much', but should be a valid number"),
        ("RDWT.weight=NaN", "RDWT.weight is 'NaN'"),
        ("RDWT.stages=all", "RDWT.stages is 'all'"),
        ("site_pattern=([", "not a regular expression"),
        ("site_pattern=abc", "needs a group"),
        ("sites=[1]", r"sites is \[1\], but should be a valid dictionary"),
        ("augmentations=BigAug", "BigAug moves pixels"),
        ("augmentations=Gin", "is no augmentation"),
        ("methods=[dict(type=", "write names, as in"),
        ("methods=print(1)", "write names, as in"),
        ("ETTA.form=paper", "'projected', 'printed' or 'authors'"),
        ("format_version=2", "newer dfq-mm"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        with_settings({}, settings.split())


def test_a_new_length_replaces_the_stored_one_in_either_unit():
    assert with_settings({"max_iters": 60}, ["num_epochs=200"]) == {"num_epochs": 200}
    assert with_settings({"num_epochs": 200}, ["max_iters=60"]) == {"max_iters": 60}
    assert with_settings({"num_epochs": 200}, ["seed=1"]) == {"num_epochs": 200, "seed": 1}


@pytest.mark.parametrize(
    "text",
    [
        '[dict(type="MixStyle"), dict(type="my.Own", on=True)]',
        "[dict(type=MixStyle),dict(type=my.Own,on=True)]",
        '[{"type": "MixStyle"}, {"type": "my.Own", "on": true}]',
    ],
)
def test_methods_are_read_as_a_config_or_json_has_them_and_nothing_is_imported(text):
    expected = [{"type": "MixStyle"}, {"type": "my.Own", "on": True}]
    assert with_settings({}, [f"methods={text}"]) == {"methods": expected}


@pytest.mark.parametrize(
    ("text", "names"),
    [("MixStyle,ETTA", ["MixStyle", "ETTA"]), ("[DSU]", ["DSU"]), ("a.B", ["a.B"]), ("[]", [])],
)
def test_methods_may_be_bare_names(text, names):
    block = Block.parse(with_settings({}, [f"methods={text}"]), "here")
    assert block.methods_of("nnUNetTrainerDG") == [{"type": name} for name in names]


def test_any_listed_method_takes_settings_by_its_name():
    typed = ["methods=MixStyle,ETTA", "MixStyle.prob=0.3", "RDWT.weight=1"]
    block = Block.parse(with_settings({}, typed), "here")
    expected = [{"type": "MixStyle", "prob": 0.3}, {"type": "ETTA"}]
    assert block.methods_of("nnUNetTrainerDG") == expected
    assert block.unused_by("nnUNetTrainerDG") == ["the settings of RDWT"]


def test_a_block_of_0_2_0_gives_each_trainer_the_list_that_it_gave_then():
    stored = {"episodes": {"alter": 1}, "whitening": {"stages": [0]}, "methods": "ETTA,DSU"}
    block = Block.parse(stored, "here")
    assert block.methods_of("nnUNetTrainerETTA_RDWT") == [
        {"type": "ETTA", "alter": 1},
        {"type": "RDWT", "stages": [0]},
    ]
    assert block.methods_of("nnUNetTrainerDG") == [{"type": "ETTA"}, {"type": "DSU"}]
    assert with_settings({}, ["episodes.alter=1"]) == with_settings({}, ["ETTA.alter=1"])
