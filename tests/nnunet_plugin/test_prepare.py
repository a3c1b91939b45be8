import itertools
import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json
from PIL import Image

from dfq_mm.cli.main import main
from dfq_mm.data.cases import Case
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.scans import read_case, read_scan, write_mask
from dfq_mm.data.synthetic import make_sites
from dfq_mm.metrics.scoring import score_folder
from nnunet_plugin.datasets.existing import read_sites
from nnunet_plugin.datasets.raw_cases import identifiers
from tests.data.scan_files import noise, save_series, save_volume


def prepare(*arguments, number=1):
    return main(["nnunet", "prepare", *map(str, arguments), "--dataset-id", str(number)])


def read(path):
    return json.loads(path.read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def as_nnunet_reads(dataset, name):
    reader = determine_reader_writer_from_dataset_json(read(dataset / "dataset.json"))()
    return reader.read_images([str(dataset / name)])[0]


@pytest.fixture(scope="module")
def ct(tmp_path_factory):
    return make_sites("ct", tmp_path_factory.mktemp("data") / "ct", cases_per_site=4, size=16)


@pytest.fixture
def own(folders):
    """A user's data set with two channels, three sites, and splits that planning has copied."""
    dataset = folders.raw / "Dataset001_Own"
    names = [f"{site}_{number}" for site in "ABC" for number in range(4)]
    for name in names:
        for file in (f"imagesTr/{name}_0000", f"imagesTr/{name}_0001", f"labelsTr/{name}"):
            (dataset / file).parent.mkdir(parents=True, exist_ok=True)
            (dataset / f"{file}.nii.gz").write_text(file)
    description = {
        "channel_names": {"0": "T1", "1": "T2"},
        "labels": {"background": 0, "organ": 1},
        "numTraining": 12,
        "file_ending": ".nii.gz",
        "licence": "theirs",
    }
    planned = folders.preprocessed / dataset.name
    planned.mkdir(parents=True)
    for folder in (dataset, planned):
        (folder / "dataset.json").write_text(json.dumps(description))
    (planned / "splits_final.json").write_text(json.dumps([{"train": names[4:], "val": names[:4]}]))
    return dataset, planned


def test_the_target_is_unseen_and_folds_keep_patients_together(folders, ct, tmp_path):
    rows = ["site,case,patient,image,mask"]
    for image in sorted(ct.glob("*/images/*")):
        number, mask = int(image.name[14]), image.parents[1] / "masks" / image.name
        rows.append(f"{image.parents[1].name},scan {number},p{number // 2},{image},{mask}")
    (tmp_path / "table").mkdir()
    (tmp_path / "table/cases.csv").write_text("\n".join(rows))
    assert prepare(tmp_path / "table", "--target-site", "site2", "--set", "num_epochs=3") == 0

    dataset = folders.raw / "Dataset001_table"
    description = read(dataset / "dataset.json")
    block = description["dfq_mm"]
    assert description["channel_names"] == {"0": "CT"}
    assert (block["target_site"], block["num_epochs"]) == ("Site2", 3)
    assert block["case_names"]["Site2_scan-0"] == "scan 0"
    for part, sites in (("Tr", {"Site1", "Site3", "Site4"}), ("Ts", {"Site2"})):
        for kind in ("images", "labels"):
            files = list((dataset / f"{kind}{part}").iterdir())
            assert {file.name[:5] for file in files} == sites
            assert len(files) == 4 * len(sites)
    folds = read(dataset / "splits_final.json")
    assert len(folds) == 5
    assert len({name for fold in folds for name in fold["val"]}) == description["numTraining"] == 12
    for fold in folds:
        train, val = ({(n[:5], int(n[-1]) // 2) for n in fold[part]} for part in ("train", "val"))
        assert not train & val
        assert {site for site, _ in train} == {"Site1", "Site3", "Site4"}


def test_a_volume_stored_another_way_reaches_nnunet_alike(folders, ct, tmp_path):
    turned = shutil.copytree(ct, tmp_path / "turned")
    for path in turned.rglob("*.nii.gz"):
        sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(path), "SAR"), path)
    assert prepare(ct) == prepare(turned, number=2) == 0
    first, second = sorted(folders.raw.iterdir())
    for name in ("imagesTr/Site1_synthetic_1_000_0000", "labelsTr/Site1_synthetic_1_000"):
        one, other = (as_nnunet_reads(dataset, f"{name}.nii.gz") for dataset in (first, second))
        assert np.ptp(one) > 0
        np.testing.assert_array_equal(one, other)


def test_fundus_pictures_become_indices_or_regions(folders, tmp_path):
    data = make_sites("fundus", tmp_path / "eyes", cases_per_site=4, size=32)
    assert prepare(data, "--target-site", "Domain1", "--regions") == 0
    dataset = folders.raw / "Dataset001_eyes"
    description = read(dataset / "dataset.json")
    assert description["labels"] == {"background": 0, "disc": [1, 2], "cup": [2]}
    assert description["regions_class_order"] == [1, 2]
    assert description["numTraining"] == 9, "the sources' test rows are unused"
    name, original = "synthetic_1_003", data / "Domain1/test/ROIs"
    stored = np.array(Image.open(original / f"mask/{name}.png"))
    (identifier,) = (path.stem for path in (dataset / "labelsTs").iterdir())
    mask = as_nnunet_reads(dataset, f"labelsTs/{identifier}.png")[0, 0]
    np.testing.assert_array_equal(mask, (stored <= 200) * 1 + (stored <= 50))
    image = as_nnunet_reads(dataset, f"imagesTs/{identifier}_0000.png")[:, 0].transpose(1, 2, 0)
    np.testing.assert_array_equal(image, Image.open(original / f"image/{name}.png"))


@pytest.mark.parametrize(("dtype", "ending"), [("uint16", ".png"), ("float32", ".tif")])
def test_deep_pictures_and_ignored_pixels_survive(folders, tmp_path, dtype, ending):
    rng = np.random.default_rng(0)
    for site in "AB":
        for number in range(2):
            image = rng.uniform(0, 60000, (20, 24)).astype(dtype)
            mask = rng.choice(np.array([0, 7, 9], np.uint8), image.shape)
            for kind, array in (("images", image), ("masks", mask)):
                (tmp_path / "deep" / site / kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(array).save(tmp_path / "deep" / site / kind / f"{number}.tif")
    labels = {"classes": ["air", "cell"], "label_map": {"0": 0, "7": 1, "9": "ignore"}}
    assert prepare(tmp_path / "deep", "--labels", json.dumps(labels)) == 0
    dataset = folders.raw / "Dataset001_deep"
    assert read(dataset / "dataset.json")["labels"] == {"background": 0, "cell": 1, "ignore": 2}
    found = as_nnunet_reads(dataset, f"imagesTr/B_1_0000{ending}")[0, 0]
    np.testing.assert_array_equal(found, image)
    found = as_nnunet_reads(dataset, f"labelsTr/B_1{ending}")[0, 0]
    np.testing.assert_array_equal(found, (mask == 7) + 2 * (mask == 9))


def test_identifiers_are_plain_and_unique(tmp_path):
    pairs = [("Liège", "a/b"), ("Liège", "a b"), ("Liège", "A.B"), ("北京", "1"), ("上海", "1")]
    names = identifiers([Case(site, name, tmp_path) for site, name in pairs])
    assert sorted(names.values()) == ["Liege_A-B", "Liege_a-b-2", "Liege_a-b-3", "_1", "_1-2"]


def test_preparing_again_changes_settings_but_never_the_data(folders, ct, capsys):
    assert prepare(ct, "--target-site", "Site1", "--set", "num_epochs=3") == 0
    assert prepare(ct, "--target-site", "Site1", "--set", "seed=4", "--folds", 2) == 0
    dataset = folders.raw / "Dataset001_ct"
    block = read(dataset / "dataset.json")["dfq_mm"]
    assert (block["num_epochs"], block["seed"]) == (3, 4)
    assert len(read(dataset / "splits_final.json")) == 5
    before = contents(folders.raw)
    assert prepare(ct, "--target-site", "Site2") == 2
    assert "Choose another --dataset-id" in capsys.readouterr().err
    assert contents(folders.raw) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target-site", "Leeds"], "Choose one of: Site1"),
        (["--set", "epochs=3"], "unknown key epochs"),
        (["--regions"], "needs nested structures"),
        (["--folds", "99"], "fewer folds"),
    ],
)
def test_a_refusal_leaves_nothing(folders, ct, capsys, arguments, message):
    assert prepare(ct, *arguments) == 2
    assert message in capsys.readouterr().err
    assert not contents(folders.raw)


def test_the_variable_must_be_set(ct, monkeypatch, capsys):
    monkeypatch.delenv("nnUNet_raw", raising=False)
    assert prepare(ct) == 2
    assert "nnUNet_raw is not set" in capsys.readouterr().err


def test_sites_for_an_existing_data_set_leave_its_splits_until_asked(own, capsys):
    dataset, planned = own
    theirs = (planned / "splits_final.json").read_bytes()
    assert prepare("--site-pattern", "^([AB])_") == 2
    assert "no site for C_0" in capsys.readouterr().err
    assert prepare("--site-pattern", "^(.)_") == 0
    assert "fold 0 trains on no case of A" in capsys.readouterr().out
    assert (planned / "splits_final.json").read_bytes() == theirs
    assert not (dataset / "splits_final.json").exists()
    for folder in own:
        description = read(folder / "dataset.json")
        assert (description["licence"], description["dfq_mm"]["site_pattern"]) == (
            "theirs",
            "^(.)_",
        )

    assert prepare("--overwrite-splits", "--folds", 2) == 0
    assert (planned / "splits_final.1.bak").read_bytes() == theirs
    assert read(planned / "splits_final.json") == read(dataset / "splits_final.json")
    assert {name[0] for name in read(planned / "splits_final.json")[0]["train"]} == set("ABC")


@pytest.mark.parametrize("has_trained", [False, True])
def test_no_kept_fold_trains_on_a_patient_that_it_validates_on(own, folders, tmp_path, has_trained):
    dataset, planned = own
    rows = [f"{s}_{n},{s},{s}{n // 2}" for s in "ABC" for n in range(4)]
    (tmp_path / "sites.csv").write_text("\n".join(["case,site,patient", *rows]))
    theirs = [{"train": ["A_1", "A_2", "B_0", "C_0"], "val": ["A_0"]}]
    (planned / "splits_final.json").write_text(json.dumps(theirs))
    if has_trained:
        fold = folders.results / dataset.name / "model/fold_0"
        fold.mkdir(parents=True)
        (fold / "checkpoint_latest.pth").touch()
    assert prepare("--sites", tmp_path / "sites.csv") == (2 if has_trained else 0)
    mended = [{"train": ["A_2", "B_0", "C_0"], "val": ["A_0"]}]
    assert read(planned / "splits_final.json") == (theirs if has_trained else mended)
    assert has_trained or read(planned / "splits_final.1.bak") == theirs


def test_sites_and_patients_from_a_spreadsheet(own, tmp_path):
    rows = [f"{s}_{n};Liège {s};00{n // 2}" for s in "ABC" for n in range(4)]
    text = "\r\n".join(["Our sites;;", " Case ;SITE;Patient", "", *rows])
    (tmp_path / "sites.csv").write_bytes(text.encode("utf-8-sig"))
    assert prepare("--sites", tmp_path / "sites.csv", "--overwrite-splits") == 0
    block = read(own[0] / "dataset.json")["dfq_mm"]
    assert (block["sites"]["B_3"], block["patients"]["B_3"]) == ("Liège B", "001")
    for fold in read(own[0] / "splits_final.json"):
        assert ("B_2" in fold["val"]) == ("B_3" in fold["val"])


def test_an_existing_data_set_is_copied_without_the_target(own, folders, capsys):
    before = contents(own[0])
    assert prepare("--site-pattern", "^(.)_", "--target-site", "b") == 2
    assert "planning would see them" in capsys.readouterr().err
    assert prepare(own[0], "--site-pattern", "^(.)_", "--target-site", "b", number=2) == 0
    assert contents(own[0]) == before
    copy = folders.raw / "Dataset002_Own"
    assert read(copy / "dataset.json")["numTraining"] == 8
    assert {path.name[0] for path in copy.glob("*Tr/*")} == {"A", "C"}
    assert (copy / "imagesTs/B_2_0001.nii.gz").read_text() == "imagesTr/B_2_0001"
    assert (copy / "labelsTs/B_2.nii.gz").read_text() == "labelsTr/B_2"
    assert "B_" not in (copy / "splits_final.json").read_text()


def test_adding_a_site_keeps_what_is_there(folders, ct, tmp_path, capsys):
    fewer = shutil.copytree(ct, tmp_path / "fewer", ignore=shutil.ignore_patterns("Site4"))
    assert prepare(fewer, "--target-site", "Site1") == 0
    dataset = folders.raw / "Dataset001_fewer"
    before = contents(dataset)
    del before[dataset / "dataset.json"]
    assert prepare(ct, "--add") == 0
    assert "No fold of it has Site4_" in capsys.readouterr().out
    assert before.items() <= contents(dataset).items()
    assert read(dataset / "dataset.json")["numTraining"] == 12
    assert {path.name[:5] for path in dataset.glob("*Tr/*")} == {"Site2", "Site3", "Site4"}
    assert prepare(ct, "--add", "--overwrite-splits") == 0
    assert len(list(dataset.glob("imagesTr/*"))) == 12
    assert "Site4_" in (dataset / "splits_final.json").read_text()


def test_cases_that_do_not_fit_are_not_added(own, ct, capsys):
    before = contents(own[0])
    assert prepare(ct, "--add", "--site-pattern", "^(.)_") == 2
    assert "with 2 channel(s)" in capsys.readouterr().err
    assert contents(own[0]) == before


def test_each_channel_gets_a_file_and_the_result_reads_as_a_data_set(folders, tmp_path):
    for seed, case in enumerate(f"{site}/{number}" for site in "AB" for number in range(2)):
        image = noise((4, 6, 5), seed=seed)
        ct = np.where(image % 2, 40, -1000) + image % 9
        for name, array in (("ct", ct), ("pet", image * 2), ("label", image % 2)):
            save_volume(tmp_path / "data" / case / f"{name}.nii.gz", array)
    assert prepare(tmp_path / "data", "--target-site", "B") == 0
    dataset = folders.raw / "Dataset001_data"
    assert read(dataset / "dataset.json")["channel_names"] == {"0": "CT", "1": "pet"}
    table = load_cases(dataset)
    assert [str(case) for case in table.cases] == ["A/0", "A/1", "B/0", "B/1"]
    assert table.cases[-1].channels == (dataset / "imagesTs/B_1_0001.nii.gz",)
    np.testing.assert_array_equal(read_case(table.cases[-1]).others, [image * 2])


def test_the_labels_of_a_tilted_series_score_against_it(folders, tmp_path, capsys):
    data, mask = tmp_path / "data", (noise((6, 20, 24)) % 2).astype(np.uint8)
    for seed, name in enumerate("12"):
        save_volume(data / f"A/images/{name}.nii", noise(mask.shape, seed=seed))
        save_volume(data / f"A/masks/{name}.nii", mask)
    tilted = dict(ImageOrientationPatient=[1, 0, 0, 0, 0.96, -0.28], step=(0, 0, 5))
    series = save_series(data / "B/images/3", noise(mask.shape, seed=3), **tilted)
    write_mask(data / "B/masks/3.nii", mask, read_scan(series))
    assert prepare(data, "--target-site", "B") == 0
    assert "gantry tilt of B/3" in capsys.readouterr().out
    labels = folders.raw / "Dataset001_data/labelsTs"
    assert sitk.ReadImage(labels / "B_3.nii.gz").GetSpacing() == pytest.approx((0.5, 0.75, 4.8))
    assert [row.scores["dice"] for row in score_folder(labels, data).rows] == [1]


def test_pixels_ignored_only_at_the_target_site_are_left_out_of_its_score(folders, tmp_path):
    truth = np.zeros((6, 20, 24), np.uint8)
    truth[1:4, 4:10, 5:13] = 1
    partly = truth.copy()
    partly[3:] = 255
    for seed, (site, case) in enumerate(itertools.product(("Leeds", "Porto"), "12")):
        image = np.random.default_rng(seed).integers(0, 900, truth.shape, np.int16)
        save_volume(tmp_path / f"data/{site}/images/{seed}{case}.nii.gz", image)
        mask = partly if site == "Porto" else truth
        save_volume(tmp_path / f"data/{site}/masks/{seed}{case}.nii.gz", mask)
    labels = json.dumps({"classes": ["background", "liver"], "label_map": {1: 1, 255: "ignore"}})
    (tmp_path / "labels.json").write_text(labels)
    options = "--target-site", "Porto", "--labels", tmp_path / "labels.json"
    assert prepare(tmp_path / "data", *options) == 0
    dataset = folders.raw / "Dataset001_data"
    assert main(["check", str(dataset)]) == 0
    for path in (dataset / "labelsTs").iterdir():
        save_volume(tmp_path / "predicted" / path.name, truth)
    shutil.copy(dataset / "dataset.json", tmp_path / "predicted")
    assert [
        row.scores["dice"] for row in score_folder(tmp_path / "predicted", load_cases(dataset)).rows
    ] == [1, 1]


@pytest.mark.parametrize("start", ["a case table", "a raw data set"])
def test_each_fold_can_leave_out_one_source_site(folders, ct, request, start, capsys):
    if start == "a case table":
        assert prepare(ct, "--target-site", "Site2", "--folds", "sites") == 0
        folder, sites = folders.raw / "Dataset001_ct", ["Site1", "Site3", "Site4"]
    else:
        folder, sites = request.getfixturevalue("own")[1], ["A", "B", "C"]
        assert prepare("--folds", "sites") == 2
        assert prepare("--site-pattern", "^(.)_", "--folds", "sites") == 0
    assert "nnUNetv2_find_best_configuration -f 0 1 2" in capsys.readouterr().out
    for site, fold in zip(sites, read(folder / "splits_final.json"), strict=True):
        train, val = ([name.partition("_")[0] for name in fold[part]] for part in ("train", "val"))
        assert val == [site] * 4
        assert train == [other for other in sites if other != site for _ in range(4)]


@pytest.mark.parametrize(
    ("steps", "gains", "said"),
    [
        ([1, 1.1, 0.9, 1, 5, 5, 4, 5], [1] * 8, "slice spacing, the cases fall into 2 groups"),
        ([3] * 8, [1, 1.2, 0.9, 6, 1.1, 7, 8, 6.5], "intensity, the cases fall into 2 groups"),
        ([1, 1.2, 1.4, 1.7, 2, 2.4, 2.9, 3.4], [1] * 8, None),
        ([3] * 7 + [9], [1] * 6 + [9, 9], None),
    ],
)
def test_clear_groups_among_cases_with_no_site_are_pointed_out(folders, capsys, steps, gains, said):
    dataset, rng = folders.raw / "Dataset001_Plain", np.random.default_rng(0)
    for number, (step, gain) in enumerate(zip(steps, gains, strict=True)):
        image = (gain * rng.uniform(0, 100, (6, 16, 16))).astype(np.float32)
        save_volume(dataset / f"imagesTr/c{number}_0000.nii.gz", image, spacing=(0.5, 0.5, step))
    description = {"channel_names": {"0": "T2"}, "labels": {"background": 0, "organ": 1}}
    (dataset / "dataset.json").write_text(json.dumps({**description, "file_ending": ".nii.gz"}))
    assert prepare() == 0
    notes = [line for line in capsys.readouterr().out.splitlines() if "fall into" in line]
    assert [said in note for note in notes] == [True] * bool(said)


@pytest.mark.parametrize(("offset", "name"), [(0, "CT"), (1024, "intensity")])
def test_the_channel_is_ct_only_if_every_site_is_in_hounsfield_units(
    folders, ct, tmp_path, offset, name
):
    data = shutil.copytree(ct, tmp_path / "data")
    for path in data.glob("Site3/images/*"):
        sitk.WriteImage(sitk.ReadImage(path) + offset, path)
    assert prepare(data) == 0
    assert read(folders.raw / "Dataset001_data/dataset.json")["channel_names"] == {"0": name}


def test_a_table_of_sites_may_name_the_cases_files(tmp_path):
    cells = ["a_0001", "b.nii.gz", "c_0000.nii.gz", r"imagesTr\d.1_0000.png", "e_0001.nii.gz"]
    (tmp_path / "sites.csv").write_text("\n".join(["case,site", *(f"{c},A" for c in cells)]))
    cases = {"a", "a_0001", "b", "c", "d.1", "e_0001"}
    assert read_sites(tmp_path / "sites.csv", cases)[0].keys() == cases - {"a"}
