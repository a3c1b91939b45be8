"""Tables with several labels a case."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfq_mm.data.cases import finding_counts
from dfq_mm.data.checks import check_cases
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.splits import split_cases
from tests.chests import make_chests

NAMES = ("Effusion", "Lung Lesion", "Mass")
SPELLINGS = {
    True: ["1", "1.0", "1,0", "yes", "Y", "TRUE"],
    False: ["0", "0.0", "No", "n", "FALSE"],
    None: ["", "-1", "-1.0", "NaN", "#N/A", "uncertain"],
}


def read(folder, **columns):
    count = len(next(iter(columns.values())))
    columns = {"site": ["Leeds"] * count, "image": [f"{n}.png" for n in range(count)], **columns}
    rows = [columns, *zip(*columns.values(), strict=True)]
    (folder / "cases.csv").write_text("".join("\t".join(row) + "\n" for row in rows))
    return load_cases(folder)


def states(table, names=NAMES):
    return [[case.stated_findings.has(name) for name in names] for case in table.cases]


@given(st.lists(st.lists(st.sampled_from([*SPELLINGS]), min_size=3, max_size=3)), st.randoms())
def test_a_column_for_each_finding(tmp_path_factory, rows, random):
    rows = [[True, False, True], *rows]
    columns = {
        name: [random.choice(SPELLINGS[row[k]]) for row in rows] for k, name in enumerate(NAMES)
    }
    ordinary = ("Sex", "is_male", "AP/PA", "PatientAge", "Follow-up #", "is_valid", "No Finding")
    columns |= {name: [random.choice("01") for _ in rows] for name in ordinary}
    table = read(tmp_path_factory.mktemp("table"), **columns)
    assert (table.task, table.class_names, states(table)) == ("classification", NAMES, rows)


@pytest.mark.parametrize("heading", ["label", "Finding Labels"])
@pytest.mark.parametrize(
    "both",
    ["Mass|Effusion", "Mass | Effusion", "Mass;Effusion", "Mass, Effusion", "['Mass', 'Effusion']"],
)
def test_a_column_of_lists(tmp_path, heading, both):
    cells = [both, "Effusion", "Mass", "No Finding", "None", ""]
    table = read(tmp_path, **{heading: cells, "portable": [*"010101"]})
    assert table.class_names == ("Effusion", "Mass")
    expected = [[True, True], [True, False], [False, True], *[[False, False]] * 2, [None, None]]
    assert states(table, table.class_names) == expected


def test_a_patients_sex_or_age_is_no_finding_however_it_is_headed(tmp_path):
    headings = ("PATIENTSEX", "sex01", "M/F", "Geschlecht", "age65", "Age-related degeneration")
    table = read(tmp_path, **dict.fromkeys(headings, ("0", "1")))
    assert table.class_names == ("Age-related degeneration",)


def test_a_label_column_wins_over_columns_of_yes_and_no(tmp_path):
    table = read(tmp_path, label=["benign", "malignant"], biopsy=["0", "1"])
    assert (table.multi_label, table.class_names) == (False, ("benign", "malignant"))


def test_a_reports_text_is_no_list(tmp_path):
    table = read(tmp_path, findings=["Clear lungs.", "A mass, left."], Mass=["0", "1"])
    assert table.class_names == ("Mass",)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"Mass": [*"0101l"], "Edema": [*"00111"]}, "line 6 has 'l' under Mass"),
        ({"label": ["Mass|Edema", "mass"]}, "one finding is spelt 'Mass' .* and 'mass'"),
        ({"age": ["0", "1"], "grade": ["1", "3"]}, "a column of 1 and 0 for each finding"),
    ],
)
def test_mistakes_are_named(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, **columns)


def test_an_absent_finding_that_becomes_unknown_changes_the_fingerprint(tmp_path):
    root = make_chests(tmp_path, cases=3)
    before, text = load_cases(root).fingerprint(), (root / "cases.csv").read_text()
    (root / "cases.csv").write_text(text.replace("1.0,0.0", "1.0,"))
    assert load_cases(root).fingerprint() != before


def test_check_says_what_cannot_be_scored_or_learnt(tmp_path):
    table = load_cases(make_chests(tmp_path, cases=12))
    report = check_cases(table, LabelScheme(("Mass", "Nodule")))
    assert not report.errors
    assert report.sites["C"]["findings"]["Nodule"]["present"] == 0
    assert "At C, these have no AUC: Nodule (no positive case)." in report.warnings
    assert any("not learnt or scored: Effusion" in warning for warning in report.warnings)
    assert "is spelt 'Mass'" in check_cases(table, LabelScheme(("mass", "Nodule"))).errors[0]
    (tmp_path / "cases.csv").write_text((tmp_path / "cases.csv").read_text().replace("0.0", ""))
    assert "write 0 where a finding is absent" in check_cases(load_cases(tmp_path)).errors[0]


def test_a_rare_finding_and_a_rare_negative_are_on_both_sides_of_a_split(tmp_path):
    root = make_chests(tmp_path, cases=20)
    header, *lines = (root / "cases.csv").read_text().splitlines()
    more = [f"{line},{int(n in (3, 27))},{int(n not in (8, 15))}" for n, line in enumerate(lines)]
    (root / "cases.csv").write_text("\n".join([f"{header},Hernia,Opacity", *more]))
    table = load_cases(root)
    for seed in range(5):
        split = split_cases(table, "C", seed=seed)
        for part in (split.train, split.val):
            assert all(map(all, finding_counts(part, table.class_names).values()))
