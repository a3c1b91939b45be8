import json

import numpy as np
import pytest
import SimpleITK as sitk

from dfq_mm.data.case_facts.label_guess import guess_labels
from dfq_mm.data.checks import check_cases
from dfq_mm.data.discovery.inputs import find_scans
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.scans import read_case, read_mask, read_scan, scan_from_array, write_mask
from tests.data.scan_files import itk_volume, noise, save_picture, save_series, save_volume
from tests.data.site_files import touch

T2, ADC = noise((4, 6, 5)), noise((4, 6, 5), seed=1)
MASK = (T2 % 2).astype(np.uint8)


def files(table):
    return {str(case): [path.name for path in (*case.images, case.mask)] for case in table.cases}


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize("join", [sitk.JoinSeries, sitk.Compose])
def test_a_4d_file_gives_its_channels_and_takes_a_3d_mask(tmp_path, suffix, join):
    volumes = [sitk.DICOMOrient(itk_volume(array), "RAS") for array in (T2, ADC, T2 + 1)]
    sitk.WriteImage(join(volumes), tmp_path / f"a{suffix}")
    scan = read_scan(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal([scan.array, *scan.others], [T2, ADC, T2 + 1])
    assert scan.spacing == pytest.approx((3, 0.75, 0.5))
    write_mask(tmp_path / f"b{suffix}", MASK, scan)
    assert sitk.ReadImage(tmp_path / f"b{suffix}").GetDimension() == 3
    np.testing.assert_array_equal(read_mask(tmp_path / f"b{suffix}", scan), MASK)

    sitk.WriteImage(join(volumes * 3), tmp_path / f"film{suffix}")
    with pytest.raises(InputError, match=r"film.* 9 values a voxel.* time series"):
        read_scan(tmp_path / f"film{suffix}")


def test_a_channel_on_another_grid_is_resampled_as_itk_does(tmp_path):
    first = save_volume(tmp_path / "t2.nii", noise((8, 20, 20)), "ASL")
    geometry = dict(spacing=(1.1, 1.3, 4), origin=(-19, 12, 143), degrees=(0, 0, 10))
    second = save_volume(tmp_path / "adc.nrrd", noise((4, 8, 7)) + 5, "RAI", **geometry)
    lowest = float(noise((4, 8, 7)).min() + 5)
    onto, moving = itk_volume(noise((8, 20, 20))), sitk.ReadImage(second, sitk.sitkFloat32)
    expected = sitk.GetArrayFromImage(sitk.Resample(moving, onto, defaultPixelValue=lowest))
    np.testing.assert_allclose(read_scan(first, [second]).others[0], expected, atol=0.05)

    far = save_volume(tmp_path / "far.nii", ADC, origin=(300, 0, 0))
    with pytest.raises(InputError, match=r"far\.nii .* does not overlap .*t2\.nii"):
        read_scan(first, [far])


def test_pictures_as_channels_must_be_grey_and_of_one_size(tmp_path):
    grey = T2[0].astype(np.uint8)
    first = save_picture(tmp_path / "a.png", np.dstack([grey] * 3))
    scan = read_scan(first, [save_picture(tmp_path / "b.png", grey // 2)])
    np.testing.assert_array_equal([scan.array, *scan.others], [grey, grey // 2])
    for array, cause in ((grey[1:], "does not overlap"), (noise((6, 5, 3), np.uint8), "several")):
        with pytest.raises(InputError, match=cause):
            read_scan(first, [save_picture(tmp_path / "c.png", array)])


def test_an_array_has_its_channels_last():
    scan = scan_from_array(np.stack([T2, ADC], axis=-1), (3, 1, 1))
    np.testing.assert_array_equal([scan.array, *scan.others], [T2, ADC])


@pytest.mark.parametrize(
    ("images", "mask", "names"),
    [
        (["07/t2.nii.gz", "07/adc.nii.gz"], "07/label.nii.gz", ("t2", "adc")),
        (["07/t2.png", "07/adc.png"], "07/label.png", ("t2", "adc")),
        (["07/07_flair.nii", "07/07_t1.nii"], "07/07_seg.nii", ("flair", "t1")),
        (["images/07__CT.mha", "images/07__PT.mha"], "masks/07.mha", ("ct", "pt")),
        (["images/07/ct.mha", "images/07/pet.mha"], "masks/07.mha", ("ct", "pet")),
        (["images/07_0000.png", "images/07_0001.png"], "masks/07.png", ("0000", "0001")),
        (["07/t2.nii.gz"], "07/label.nii.gz", ()),
    ],
)
def test_channels_are_found_by_name(tmp_path, images, mask, names):
    for site in "AB":
        touch(tmp_path / site, *images, mask)
    table = load_cases(tmp_path)
    expected = [name.split("/")[-1] for name in (*images, mask)]
    assert files(table) == {"A/07": expected, "B/07": expected}
    assert (table.task, table.channel_names, table.notes) == ("segmentation", names, ())


def test_numbered_cases_are_not_channels(tmp_path):
    touch(tmp_path / "A", "images/c_0000.png", "images/c_0001.png", "masks/c_0000.png")
    assert [case.channels for case in load_cases(tmp_path).cases] == [(), ()]


def test_cases_must_have_the_same_channels(tmp_path):
    touch(tmp_path / "named/A", "1/t2.nii", "1/adc.nii", "1/seg.nii", "2/t2.nii", "2/seg.nii")
    with pytest.raises(InputError, match=r"differ in their channels: t2 \+ adc in A/1.* A/2"):
        load_cases(tmp_path / "named")

    site = tmp_path / "joined/A"
    for name in "12":
        save_volume(site / f"images/{name}.nii", ADC)
        save_volume(site / f"masks/{name}.nii", MASK)
    sitk.WriteImage(sitk.JoinSeries([itk_volume(T2), itk_volume(ADC)]), site / "images/1.nii")
    report = check_cases(load_cases(site.parent))
    assert report.sites["A"]["channels"] == [1, 2]
    assert "differ in their channels: 2 in A/1; 1 in A/2" in report.errors[0]


def test_an_organ_among_the_channels_is_pointed_out(tmp_path):
    for name, array in (("ct", T2), ("liver", MASK), ("seg", MASK)):
        save_volume(tmp_path / f"A/1/{name}.nii", array)
    (warning,) = check_cases(load_cases(tmp_path)).warnings
    assert warning.endswith(f"as a mask does: {tmp_path / 'A/1/liver.nii'}.")


def test_series_as_channels(tmp_path):
    for name, array in (("T2", T2), ("ADC", ADC)):
        save_series(tmp_path / "A/1" / name, array)
    save_volume(tmp_path / "A/1/label.nii", MASK)
    scan = read_case(*load_cases(tmp_path).cases)
    np.testing.assert_array_equal([scan.array, *scan.others], [T2, ADC])


def test_a_mask_on_a_further_channels_grid_is_explained(tmp_path):
    save_volume(tmp_path / "A/1/ct.nii", T2)
    for name, array in (("pet", ADC), ("seg", MASK)):
        save_volume(tmp_path / f"A/1/{name}.nii", array, spacing=(1, 1, 4))
    assert "pet.nii: make that the first" in check_cases(load_cases(tmp_path)).errors[0]


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("image_t2,image_adc", ("t2", "adc")),
        ("T2 image,ADC image", ("t2", "adc")),
        ("image,image_2", ("1", "2")),
        ("channel0,channel1", ("0", "1")),
        ("image,image_original", ()),
    ],
)
def test_channels_as_columns(tmp_path, header, names):
    for name, array in (("a", T2), ("b", ADC), ("m", MASK)):
        save_volume(tmp_path / f"{name}.nii", array)
    (tmp_path / "cases.csv").write_text(f"site,{header},mask,image_3\nA,a.nii,b.nii,m.nii,good")
    table = load_cases(tmp_path)
    assert table.channel_names == names
    np.testing.assert_array_equal(read_case(table.cases[0]).others, [ADC] if names else [])
    before = table.fingerprint()
    save_volume(tmp_path / "b.nii", ADC + 1)
    assert (table.fingerprint() != before) == bool(names)


def test_an_empty_channel_cell_is_refused(tmp_path):
    (tmp_path / "cases.csv").write_text(
        "site,image_t2,image_adc,label\nA,a.nii,b.nii,x\nA,c.nii,,y"
    )
    with pytest.raises(InputError, match="line 3 has no image adc"):
        load_cases(tmp_path)


@pytest.fixture
def raw(tmp_path):
    def make(**changes):
        for part, name in (("Tr", "A_1"), ("Tr", "B_1"), ("Ts", "B_2")):
            touch(tmp_path, *(f"images{part}/{name}_000{index}.nii.gz" for index in (0, 1)))
            touch(tmp_path, f"labels{part}/{name}.nii.gz")
        touch(tmp_path, "imagesTs/B_3_0000.nii.gz", "imagesTs/B_3_0001.nii.gz")
        description = {
            "channel_names": {"0": "T2", "1": "ADC"},
            "labels": {"background": 0, "gland": [1, 2], "lesion": 2, "ignore": 3},
            "regions_class_order": [1, 2],
            "file_ending": ".nii.gz",
        }
        (tmp_path / "dataset.json").write_text(json.dumps(description | changes))
        return tmp_path

    return make


def test_an_nnunet_raw_data_set(raw):
    block = {"site_pattern": "^([^_]+)_", "patients": {"B_1": "p"}, "methods": ["os.abort"]}
    table = load_cases(raw(dfq_mm=block))
    assert [(str(case), case.patient, case.split) for case in table.cases] == [
        ("A/A_1", "A_1", "train"),
        ("B/B_1", "p", "train"),
        ("B/B_2", "B_2", "test"),
    ]
    assert files(table)["A/A_1"] == ["A_1_0000.nii.gz", "A_1_0001.nii.gz", "A_1.nii.gz"]
    assert table.channel_names == ("T2", "ADC")
    assert "B_3_0000" in table.notes[0]
    assert guess_labels(table).to_dict() == {
        "classes": ["background", "gland_only", "lesion"],
        "label_map": {"0": 0, "1": 1, "2": 2, "3": "ignore"},
        "structures": {"gland": [1, 2], "lesion": [2]},
    }


def test_a_raw_data_set_without_sites_says_how_to_name_them(raw):
    table = load_cases(raw())
    assert len(table.sites) == 1
    assert "one site" in table.notes[0]
    assert "site_pattern" in table.notes[0]


def test_a_damaged_description_is_not_passed_over_in_silence(raw):
    path = raw() / "dataset.json"
    path.write_text(path.read_text()[:-1])
    assert "dataset.json is not used" in load_cases(path.parent).notes[-1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dfq_mm": {"sites": {"A_1": "A"}}}, "no site for B_1"),
        ({"dfq_mm": {"site_pattern": "("}}, "dataset.json is not as"),
        ({"labels": ["background"]}, "dataset.json is not as"),
        ({"channel_names": {"0": "CT"}}, "not one file for each"),
        ({"file_ending": ".mha"}, "correct file_ending"),
    ],
)
def test_a_faulty_raw_data_set_is_refused(raw, changes, cause):
    with pytest.raises(InputError, match=cause):
        load_cases(raw(**changes))


def test_scans_to_predict_on_are_grouped_for_a_model_with_channels(tmp_path):
    touch(tmp_path, "1/ADC.nii", "1/t2.nii", "1/label.nii", "2_t2.nii", "2_adc.nii", "3/t2.nii")
    touch(tmp_path, "c_0000.nii", "c_0001.nii", "whole.nii")
    found = find_scans([tmp_path], channel_names=("t2", "adc"))
    grouped = {
        stem: [file.name for file in (path, *found.channels.get(path, ()))]
        for path, stem in found.scans
    }
    assert grouped == {
        "1": ["t2.nii", "ADC.nii"],
        "2": ["2_t2.nii", "2_adc.nii"],
        "c": ["c_0000.nii", "c_0001.nii"],
        "whole": ["whole.nii"],
    }
    assert found.masks == [tmp_path / "1/label.nii"]
    assert "channels t2, adc" in found.problems[tmp_path / "3/t2.nii"]
    plain = find_scans([tmp_path])
    assert (len(plain.scans), plain.channels) == (9, {})


def test_a_raw_data_sets_images_are_grouped_for_any_model(raw):
    assert [stem for _, stem in find_scans([raw() / "imagesTs"]).scans] == ["B_2", "B_3"]
