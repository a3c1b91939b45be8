from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfq_mm.data.errors import InputError
from dfq_mm.data.splits import patient_folds, scored_cases, split_cases
from tests.data.site_files import table_of

TABLE = table_of(*((site, f"c{i}", f"p{i // 2}") for site in "ABC" for i in range(40)))


def names(cases):
    return [case.name for case in cases]


def patients(cases):
    return {(case.site, case.patient) for case in cases}


@given(st.lists(st.integers(0, 6), min_size=1, max_size=20), st.floats(0, 0.99), st.integers(0, 9))
def test_no_patient_crosses_and_no_case_is_lost(owners, fraction, seed):
    table = table_of(*((s, str(i), str(p)) for s in "ABC" for i, p in enumerate(owners)))
    split = split_cases(table, "B", val_fraction=fraction, seed=seed)
    assert not patients(split.train) & patients(split.val)
    assert Counter(split.train + split.val + split.test) == Counter(table.cases)
    assert {case.site for case in split.train} == {"A", "C"}
    assert {case.site for case in split.test} == {"B"}
    assert bool(split.val) == (fraction > 0 and len(set(owners)) > 1)


def test_a_sites_division_depends_on_its_own_rows_and_the_seed():
    def val_of_a(table, target, seed=0):
        return [case for case in split_cases(table, target, seed=seed).val if case.site == "A"]

    backwards = replace(TABLE, cases=TABLE.cases[::-1])
    assert len(val_of_a(TABLE, "B")) == 4
    assert val_of_a(TABLE, "B") == val_of_a(backwards, "C") == val_of_a(TABLE, None)
    assert val_of_a(TABLE, "B") != val_of_a(TABLE, "B", seed=1)


def test_marks_are_obeyed_and_unmarked_rows_follow_their_patient():
    rows = [("1", "p", "train"), ("2", "q", "val"), ("3", "r", "test"), ("4", "q"), ("5", "s")]
    split = split_cases(table_of(*((site, *row) for site in "AB" for row in rows)), "B")
    assert [names(part) for part in (split.train, split.val, split.test)] == [
        ["1", "5"],
        ["2", "4"],
        ["3"],
    ]


def test_a_sites_test_share_is_the_same_in_every_kind_of_run():
    held_out = split_cases(TABLE, "A", test_fraction=0.3).test
    within = split_cases(TABLE, "A", intra_site=True)
    as_source = split_cases(TABLE, "B", test_fraction=0.3)
    assert len(held_out) == 12
    assert held_out == within.test == scored_cases(TABLE, "A", test_fraction=0.3)
    assert within.source_sites == ("A",)
    for split in (within, as_source):
        assert not patients(held_out) & patients(split.train + split.val)


def test_sites_that_are_not_named_are_left_out():
    split = split_cases(TABLE, "a", source_sites=["c"])
    assert {case.site for case in split.train + split.val} == {"C"}
    assert split_cases(TABLE, None).test == ()


def test_validation_keeps_the_balance_of_the_classes():
    table = table_of(*(("A", str(i), None, None, "rare" if i < 10 else "usual") for i in range(50)))
    for seed in range(5):
        val = split_cases(table, None, val_fraction=0.2, seed=seed).val
        assert Counter(case.label for case in val) == {"rare": 2, "usual": 8}


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        (TABLE, dict(source_sites=["A", "B"]), "both the target"),
        (TABLE, dict(val_fraction=10), "val_fraction"),
        (table_of(("A", "1")), {}, "nothing to train on"),
        (table_of(("A", "1")), dict(intra_site=True), "one patient"),
        (table_of(("A", "1"), ("B", "1", None, "val")), {}, "B has no training cases"),
    ],
)
def test_an_impossible_split_says_why(table, options, cause):
    with pytest.raises(InputError, match=cause):
        split_cases(table, "A", **options)


def test_folds_validate_each_patient_once_and_train_on_every_site():
    cases = TABLE.cases + table_of(("Lone", "1")).cases
    folds = patient_folds(cases, 5)
    assert Counter(case for _, val in folds for case in val) == Counter(TABLE.cases)
    for train, val in folds:
        assert not patients(train) & patients(val)
        assert {case.site for case in train} == {"A", "B", "C", "Lone"}
        assert Counter(case.site for case in val) == dict.fromkeys("ABC", 8)
    with pytest.raises(InputError, match="fewer folds"):
        patient_folds(TABLE.cases[:6], 5)
