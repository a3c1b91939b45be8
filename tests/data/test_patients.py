"""No patient is on two sides of a split, however the data says who is who."""

from collections import Counter

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from dfq_mm.data.case_facts.facts import read_facts
from dfq_mm.data.case_facts.patients import find_patients
from dfq_mm.data.case_facts.seen import among_marks, marks_of
from dfq_mm.data.checks import check_cases
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.splits import patient_folds, split_cases
from tests.data.scan_files import save_series
from tests.data.site_files import noise, picture_sites, save, square, table_of


def photograph(seed):
    smooth = ndimage.gaussian_filter(noise(seed, (64, 64)).astype(float), 1.5)
    return np.clip((smooth - 128) * 3 + 128, 0, 255).astype(np.uint8)


def sides(table, site="A", seeds=range(3)):
    """The parts of each kind of split that we make, as lists of the site's case names."""
    for seed in seeds:
        split = split_cases(table, None, val_fraction=0.3, seed=seed)
        within = split_cases(table, site, intra_site=True, seed=seed)
        for parts in [
            (split.train, split.val),
            (within.train, within.val, within.test),
            *patient_folds(table.of_site(site), 2, seed),
        ]:
            yield [[case.name for case in part if case.site == site] for part in parts]


def assert_together(table, patient_of):
    for parts in sides(table):
        assert all(parts)
        assert sum(map(len, parts)) == len(table.of_site("A"))
        patients = Counter(patient for part in parts for patient in {*map(patient_of, part)})
        assert set(patients.values()) == {1}


@pytest.mark.parametrize(
    "form",
    [
        "Case{:02}_slice{:02}",
        "patient{:03}_frame{:02}",
        "sub-{:02}_ses-{}_T1w",
        "a{}_y{}_x232",
        "TCGA-{}-DX_tile_{}",
        "P{}z{}",
        "{}_{:03}",
        "slice{1:02}_Case{0:02}",
        "person{}_virus_{}",
        "img{}_jpg.rf.{}f3a",
    ],
)
def test_the_pieces_of_a_patient_stay_together(form):
    patient = {form.format(p, piece): p for p in range(1, 7) for piece in range(5)}
    assert_together(table_of(*(("A", name) for name in patient)), patient.get)


def test_so_do_two_eyes_and_two_spellings_of_an_id():
    eyes = table_of(*(("A", f"Image_{p:02}{side}") for p in range(8) for side in "LR"))
    assert_together(eyes, lambda name: name[:-1])
    spelt = table_of(
        *(
            ("A", f"{s}{p}", f.format(p))
            for p in range(8)
            for s, f in (("a", "p{}"), ("b", "P-0{}"))
        )
    )
    assert_together(spelt, lambda name: name[1:])


@pytest.mark.parametrize(
    "forms",
    [
        ["img_{:03}"],
        ["tile_{:04}"],
        ["slice{}"],
        ["Case{:02}"],
        ["case_2021_{:03}"],
        ["camelyon17_patch_{}"],
        ["benign_{}", "malignant_{}"],
        ["tumour_tile_{}", "normal_tile_{}"],
        ["batch1_img_{}", "batch2_img_{}"],
        ["glioma_{}", "cyst_{}", "polyp_{}", "adenoma_{}", "lipoma_{}"],
    ],
)
def test_a_plain_count_is_a_patient_each(forms):
    names = [form.format(n) for form in forms for n in range(40 // len(forms))]
    split = split_cases(table_of(*((s, name) for s in "AB" for name in names)), "B")
    assert (len(split.train), len(split.val)) == (36, 4)


@pytest.mark.parametrize(("folder", "count"), [("patient{}", 3), ("x{}", 6)])
def test_the_cases_of_a_patients_folder_stay_together(tmp_path, folder, count):
    for number in range(count):
        names = [f"{side}{'klmnop'[number]}" for side in "abc"]
        picture_sites(tmp_path / "A", sites=[folder.format(number)], names=names)
    assert_together(load_cases(tmp_path), lambda name: name[-1])


def dicom_sites(root, **ids):
    for site, patients in ids.items():
        for number, patient in enumerate(patients):
            pixels = noise(f"{site}{number}", (2, 16, 16))
            save_series(root / site / "images" / str(number), pixels, **patient)
            for z in range(2):
                save(root / site / "masks" / str(number) / f"i{z}.png", square())
    return load_cases(root)


@pytest.mark.parametrize("keyword", ["PatientID", "StudyInstanceUID"])
def test_a_patients_dicom_series_stay_together(tmp_path, keyword):
    ids = [{"PatientID": "ANON", keyword: f"1.{4821 + n // 2}"} for n in range(10)]
    table = dicom_sites(tmp_path, A=ids)
    assert_together(table, lambda name: int(name) // 2)
    assert check_cases(table).sites["A"]["patients"] == 5


def test_a_dicom_patient_of_the_target_is_not_trained_on_but_a_constant_id_is(tmp_path):
    def ids(*texts):
        return [{"PatientID": text} for text in texts]

    table = dicom_sites(
        tmp_path, A=ids("77120", "48213", "90551"), B=ids(*["TRIAL7"] * 3), C=ids("31907", "48213")
    )
    split = split_cases(table, "C")
    assert sorted(map(str, split.train + split.val)) == ["A/0", "A/2", "B/0", "B/1", "B/2"]
    assert Counter(case.site for case in split.val) == {"A": 1, "B": 1}


def test_copies_stay_together_and_those_of_the_target_are_left_out(tmp_path):
    for number in range(6):
        picture = photograph(number)
        save(tmp_path / f"A/x/{'abcdef'[number]}.png", picture)
        for letter, quality in zip("vwxyz", range(70, 95, 5), strict=True):
            save(tmp_path / f"A/x/{'abcdef'[number]}{letter}.jpg", picture, quality=quality)
        save(tmp_path / f"B/y/{number}.png", photograph(10 + number))
    assert_together(load_cases(tmp_path), lambda name: name[0])

    smaller = np.asarray(Image.fromarray(photograph(2)).resize((48, 48)))
    save(tmp_path / "B/y/new.jpg", smaller // 2)
    split = split_cases(load_cases(tmp_path), "B")
    assert Counter(case.name[0] for case in split.train + split.val) == dict.fromkeys("abdef", 6)


@pytest.mark.parametrize("turn", list(Image.Transpose))
def test_so_are_copies_that_were_flipped_or_turned(tmp_path, turn):
    for number in range(6):
        picture = Image.fromarray(photograph(number)[:48])
        save(tmp_path / f"A/x/{'abcdef'[number]}.png", np.asarray(picture))
        save(tmp_path / f"A/x/{'abcdef'[number]}q.jpg", np.asarray(picture.transpose(turn)))
        save(tmp_path / f"B/y/{number}.png", photograph(10 + number))
    table = load_cases(tmp_path)
    assert_together(table, lambda name: name[0])

    facts = read_facts(table.root, table.cases, masks=False)
    marks = marks_of({case: facts[case] for case in facts if case.name in ("a", "b")})
    assert sorted(case.name for case in among_marks(facts, marks)) == ["a", "aq", "b", "bq"]

    (tmp_path / "A/x/cq.jpg").rename(tmp_path / "B/y/new.jpg")
    assert [case.name for case in split_cases(load_cases(tmp_path), "B").left_out] == ["c"]


def test_chance_lookalikes_in_one_frame_are_different_patients(tmp_path):
    def field(seed):
        return ndimage.gaussian_filter(noise(seed, (64, 64)) - 127.5, 2)

    y, x = np.mgrid[:64, :64]
    rim = 60 + 100 * (np.hypot(y - 32, x - 32) < 26)
    for number in range(20):
        picture = rim + 0.7 * field(number) + noise(50 + number, (64, 64)) % 24
        save(tmp_path / f"A/x/{number}.png", picture.clip(0, 255).astype(np.uint8))
    again = rim + 0.7 * field(7) + noise(99, (64, 64)) % 24
    save(tmp_path / "A/x/again.png", again.clip(0, 255).astype(np.uint8))
    save(tmp_path / "B/y/1.png", photograph(50))
    cases = find_patients(load_cases(tmp_path)).table.cases
    assert {case.name: case.patient for case in cases if case.name != case.patient} == {
        "again": "7"
    }


def test_images_of_one_layout_are_different_patients(tmp_path):
    y, x = np.mgrid[:48, :48]
    phantom = 40 + 90 * (np.hypot(y - 24, x - 24) < 20) + 90 * (np.hypot(y - 20, x - 16) < 7)
    for site in "AB":
        for number in range(4):
            picture = (phantom + noise(f"{site}{number}", (48, 48)) % 8).astype(np.uint8)
            save(tmp_path / site / "xy"[site == "B"] / f"{number}.png", picture)
    split = split_cases(load_cases(tmp_path), "B")
    assert (len(split.train), len(split.val)) == (3, 1)


def test_a_chain_of_lookalikes_does_not_take_over_a_site(tmp_path):
    outlines = [ndimage.gaussian_filter(noise(n, (64, 64)) - 127.5, 2) for n in range(30)]
    for number in range(16):
        picture = 128 + sum(outlines[number : number + 13]) / 3 + noise(99 + number, (64, 64)) % 4
        save(tmp_path / f"A/x/{number}.png", picture.astype(np.uint8))
    save(tmp_path / "B/y/1.png", photograph(50))
    split = split_cases(load_cases(tmp_path), "B")
    assert max(Counter(case.patient for case in split.train + split.val).values()) == 4
    assert len(split.train) >= 12
    assert split.val


def with_patients(**sites):
    rows = ((s, f"scan{n}", str(p)) for s, ids in sites.items() for n, p in enumerate(ids))
    return table_of(*rows)


def numbered(form, *ranges):
    return [form.format(number) for numbers in ranges for number in numbers]


@pytest.mark.parametrize(
    ("a", "b", "target"),
    [
        (numbered("A{}", range(8)), numbered("B{}", range(8)), ["C0", "C1", "C2", "A2", "A5"]),
        (numbered("A{}", range(8)), numbered("B{}", range(8)), ["a-02", "a-05"]),
        (range(1, 9), range(9, 17), [*range(17, 23), 3, 6]),
        (numbered("1-{:03}", range(8)), ["2-001"], ["3-001", "3-002", "3-003", "1-002", "1-005"]),
        (range(483920, 483928), range(700, 708), [913204, 483922, 483925]),
        (["ann", "bob", "cyd", "dov", "eve", "fay", "gus", "hal"], ["ida"], ["cyd", "fay", "zoe"]),
    ],
)
def test_the_targets_patients_are_left_out_of_the_sources(a, b, target):
    split = split_cases(with_patients(A=a, B=b, C=target), "C")
    used = {case.name for case in split.train + split.val if case.site == "A"}
    assert used == {f"scan{n}" for n in (0, 1, 3, 4, 6, 7)}
    assert len(split.test) == len(target)
    assert any(case.site == "A" for case in split.val)


@pytest.mark.parametrize(
    ("a", "b", "target"),
    [
        (numbered("{:03}", range(1, 9)), numbered("{:03}", range(1, 21)), ["001", "002", "003"]),
        (numbered("P{}", range(8)), range(700, 708), numbered("P{}", range(8))),
        (range(1001, 1009), range(1001, 1005), range(1001, 1013)),
        (range(1, 31), range(131), [1, 2, 5, 6, 8, 10, 14, 16, 18, 19, *range(21, 31)]),
        ([3, 7, 12, 15, 22], [2, 5, 7, 20], [1, 3, 4, 9, 18]),
        (range(1, 21), range(2, 31), range(3, 25)),
    ],
)
def test_hospitals_that_each_count_their_patients_train_whole(a, b, target):
    split = split_cases(with_patients(A=a, B=b, C=target), "C")
    assert len(split.train + split.val) == len(a) + len(b)


@pytest.mark.parametrize(
    ("sources", "target", "shared"),
    [
        (dict(A=range(1, 9)), range(5, 13), "5678"),
        (dict(A=range(1, 4)), range(3, 6), "3"),
        (dict(A=range(1, 9), B=range(9, 17)), range(1, 5), "1234"),
        (dict(A=range(1, 9), B=range(9, 17)), [1, 2, 3, 4, 17, 18, 19, 20], "1234"),
    ],
)
def test_one_count_through_the_sites_links_them_however_many_are_shared(sources, target, shared):
    split = split_cases(with_patients(**sources, C=target), "C")
    assert [case.patient for case in split.left_out] == list(shared)


def test_a_patient_of_two_sources_is_on_one_side():
    table = with_patients(A=[81723, 55120, 90417], B=[55120, 81723, 23377])
    for seed in range(5):
        split = split_cases(table, None, val_fraction=0.6, seed=seed)
        for train, val in [(split.train, split.val), *patient_folds(table.cases, 2, seed)]:
            assert val
            assert not {case.patient for case in train} & {case.patient for case in val}


def test_a_source_that_is_all_the_targets_patients_is_refused():
    with pytest.raises(InputError, match=r"nothing to train on.*A/scan0"):
        split_cases(with_patients(A=[81723, 55120], B=[55120, 81723]), "B")


def test_marks_that_cut_through_a_patient_give_way():
    marks = ["train", "train", "val", "test"]
    rows = [("A", f"Case1_slice{z}", None, mark) for z, mark in enumerate(marks)]
    rows += [("A", f"Case{p}_slice0", None, "train") for p in (2, 3)]
    across = split_cases(table_of(*rows), None)
    first = [sum("Case1" in case.name for case in part) for part in (across.train, across.val)]
    assert sorted(first) == [0, 3]
    within = split_cases(table_of(*rows), "A", intra_site=True)
    assert sorted(case.name for case in within.train + within.val) == [
        "Case2_slice0",
        "Case3_slice0",
    ]


def tiles(**counts):
    labels = [label for label, count in counts.items() for _ in range(count)]
    return [(site, str(n), None, None, label) for site in "AB" for n, label in enumerate(labels)]


def test_each_part_holds_the_rare_class():
    table = table_of(*tiles(rare=8, usual=150))
    for seed in range(3):
        val = split_cases(table, "B", seed=seed).val
        assert Counter(case.label for case in val) == {"rare": 1, "usual": 15}
    for parts in sides(table_of(*tiles(rare=3, usual=40))):
        assert all({"0", "1", "2"} & set(part) for part in parts)


def test_a_class_is_never_wholly_out_of_training():
    table = table_of(*tiles(lone=1, rare=2, usual=6))
    for seed in range(6):
        trains = [split_cases(table, "B", val_fraction=0.9, seed=seed).train]
        trains += [train for train, _ in patient_folds(table.of_site("A"), 2, seed)]
        assert all({case.label for case in train} == {"lone", "rare", "usual"} for train in trains)


def test_a_class_that_each_site_has_once_is_validated_on():
    split = split_cases(table_of(*tiles(rare=1, usual=10)), None)
    assert [sum(c.label == "rare" for c in part) for part in (split.train, split.val)] == [1, 1]


def test_a_rare_structure_is_in_training_and_in_validation(tmp_path):
    picture_sites(tmp_path, sites="A", names=[str(n) for n in range(20)])
    for name in ("4", "11"):
        save(tmp_path / f"A/masks/{name}.png", square(inner=2))
    for seed in range(5):
        split = split_cases(load_cases(tmp_path), None, seed=seed)
        assert (len(split.val), len({"4", "11"} & {case.name for case in split.val})) == (2, 1)


@pytest.mark.parametrize("heading", ["MRN", "pid", "Patient No.", "participant_id", "NHS number"])
def test_a_column_of_hospital_numbers_groups_cases_and_is_not_shown(heading, tmp_path):
    numbers = {f"img{n:02}": str(48213 + 977 * (n % 6)) for n in range(24)}
    numbers |= {"img24": "#N/A", "img25": "#N/A"}
    rows = [f"A,{name}.png,x,{number}" for name, number in numbers.items()]
    (tmp_path / "cases.csv").write_text("\n".join([f"site,image,label,{heading}", *rows]))
    table = load_cases(tmp_path)
    assert_together(table, lambda name: numbers[name] if name < "img24" else name)
    patients = {case.patient for case in find_patients(table).table.cases}
    assert len(patients) == 8
    assert patients <= numbers.keys()


def test_a_hospital_number_joins_a_case_with_a_patient_to_one_without(tmp_path):
    rows = [f"A,img{n}.png,x,{f'P{n}' * (n < 6)},{48213 + 977 * (n % 6)}" for n in range(12)]
    (tmp_path / "cases.csv").write_text("\n".join(["site,image,label,patient,MRN", *rows]))
    assert_together(load_cases(tmp_path), lambda name: int(name[3:]) % 6)


def test_folders_of_patients_are_no_classes(tmp_path):
    for seed, folder in enumerate(["A/patient1", "A/patient2", "B/Case_07"]):
        save(tmp_path / folder / "1.png", photograph(seed))
    with pytest.raises(InputError, match="no image with a mask or in a class folder"):
        load_cases(tmp_path)
