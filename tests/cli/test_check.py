import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

from dfq_mm.cli.main import main
from dfq_mm.data.overlays import COLOURS
from tests.data.site_files import picture_sites, save, square


def test_text_stays_text_and_the_sheet_stays_out_of_the_data(tmp_path, monkeypatch, capsys):
    picture_sites(tmp_path, sites=("[red]A", r"$\x$"))
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.chdir(tmp_path)
    assert main(["check", "."]) == 0
    printed = capsys.readouterr().out
    assert "[red]A" in printed
    assert sorted(tmp_path.rglob("*")) == before
    sheet = Path(printed.split("Contact sheet: ")[1].splitlines()[0])
    pixels = np.asarray(Image.open(sheet).convert("RGB"), int)
    contour = (np.abs(pixels - ImageColor.getrgb(COLOURS[0])) < 30).all(axis=2)
    assert contour[: len(contour) // 2].sum() > 200


def test_errors_give_status_2_in_both_forms(tmp_path, capsys):
    data = picture_sites(tmp_path / "data")
    (data / "A/images/1.png").write_bytes(b"not a picture")
    save(data / "B/masks/1.png", square(9))
    command = ["check", str(data), "--labels", '{"classes": ["background", "organ"]}']
    assert main([*command, "--json"]) == 2
    report = json.loads(capsys.readouterr().out)
    assert {name: site["cases"] for name, site in report["sites"].items()} == {"A": 2, "B": 2}
    assert len(report["errors"]) == 2
    assert main([*command, "--sheet", str(tmp_path / "sheet.pdf")]) == 2
    printed = capsys.readouterr().out
    assert all(error in printed for error in report["errors"])
    assert (tmp_path / "sheet.pdf").read_bytes().startswith(b"%PDF")


def test_an_unknown_layout_is_json_too(tmp_path, capsys):
    assert main(["check", str(tmp_path), "--json"]) == 2
    report = json.loads(capsys.readouterr().out)
    assert report["sites"] == {}
    assert "SITE/CLASS" in report["errors"][0]


@pytest.mark.parametrize(
    "option", [("--sheet", "A/masks/1.png"), ("--sheet", "sheet"), ("--labels", "{classes}")]
)
def test_a_wrong_option_is_named(tmp_path, monkeypatch, capsys, option):
    monkeypatch.chdir(picture_sites(tmp_path))
    assert main(["check", ".", *option]) == 2
    assert option[0] in capsys.readouterr().err


def test_labels_can_come_from_a_config(tmp_path, capsys):
    pytest.importorskip("mmengine")
    picture_sites(tmp_path, square(1, 2))
    assert main(["check", str(tmp_path), "--json", "--config", "dfq_mit-b3_fundus"]) == 2
    assert "would read as cup" in json.loads(capsys.readouterr().out)["errors"][0]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8(tmp_path, capsys):
    picture_sites(
        tmp_path, square(0), sites=[os.fsdecode(b"K\xf6ln")], names=[os.fsdecode(b"\xe9")]
    )
    assert main(["check", str(tmp_path)]) == 0
    assert r"no foreground: K\xf6ln/\xe9" in capsys.readouterr().out
