"""The review page, used by mouse and keyboard in Chromium or Chrome. Skipped without one."""

import base64
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.overlays import COLOURS
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.storage.tables import read_own_csv
from dfq_mm.inference.calibration import Calibration
from dfq_mm.inference.decisions import Decision, read_decisions
from dfq_mm.inference.ledger import Ledger
from dfq_mm.inference.predict import predict
from dfq_mm.inference.reference import Reference
from dfq_mm.inference.tuning.corrections import new_cases
from tests.data.scan_files import save_picture, save_volume
from tests.inference.stand_in import Brightness, spot
from tests.inference.test_decisions import Shifted

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")
ODD = "<img src=x>=é"


@pytest.fixture(scope="module")
def browser():
    if not (path := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip("needs Chromium or Chrome on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    faults, page = [], browser.new_page(offline=True)
    page.on("pageerror", faults.append)
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    yield page
    page.close()
    assert not faults


def visit(page):
    page.goto("about:blank")
    page.goto(Path("out/review.html").resolve().as_uri())
    expect(page.locator("figure.main")).to_be_visible()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def save(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save decisions.csv").click()
    download.value.save_as(Path("out", download.value.suggested_filename))
    return {entry.name: said for entry, said in read_decisions(Ledger(Path("out"))).items()}


def pixels(page):
    address = page.locator("figure.main canvas").evaluate("canvas => canvas.toDataURL()")
    return np.array(Image.open(io.BytesIO(base64.b64decode(address.split(",")[1]))), int)


def box(shown, within):
    """The top, bottom, left and right of what is ``shown``, as shares of the extent ``within``."""
    (low, high), (start, end) = (
        np.percentile(np.argwhere(a), (0, 100), 0) for a in (shown, within)
    )
    return ((np.array([low, high]) - start) / (end - start)).T.ravel()


def outlined(image):
    return (np.abs(image[..., :3] - ImageColor.getrgb(COLOURS[0])) < 40).all(axis=2)


def three_pictures(model):
    for name, array in (("clear", spot()), (ODD, spot() // 255 * 140), ("dark", 0 * spot())):
        save_picture(Path(f"in/{name}.png"), array)
    predict(model, "in", "out")


@pytest.mark.parametrize("spacing", [(1, 1, 2), (3, 1, 1)], ids=["axial", "sagittal"])
def test_each_plane_shows_the_scan_its_outline_and_its_uncertainty_in_place(page, spacing):
    volume = np.zeros((20, 40, 40), np.int16)
    volume[12:18, 8:16, 24:36] = 100  # Towards the head, the front and the patient's left.
    volume[12:18, 24:32, 4:12] = 49
    save_volume(Path("in/v.nii.gz"), volume, spacing=spacing)
    predict(Brightness(preprocessing=Preprocessing((40, 40))), "in", "out")
    visit(page)
    caption = page.locator("figure.main figcaption")
    expect(caption).to_contain_text("Axial" if spacing[0] == 1 else "Sagittal")
    head, front, left = (0.1, 0.4), (0.2, 0.4), (0.6, 0.9)
    for key, expected in (("3", head + front), ("2", head + left), ("1", front + left)):
        press(page, key)
        image = pixels(page)
        # The letters at the sides are thin, and the slice is not.
        drawn = image[..., 3] == 255
        drawn &= (drawn.mean(axis=0) > 0.1) & (drawn.mean(axis=1, keepdims=True) > 0.1)
        assert box(outlined(image), drawn) == pytest.approx(expected, abs=0.02)
        bright = (image[..., :3] > 200).all(axis=2) & drawn
        assert np.median(np.argwhere(bright), 0) == pytest.approx(
            np.argwhere(outlined(image)).mean(0), abs=12
        )
    page.get_by_label("Outlines").uncheck()
    assert not outlined(pixels(page)).any()
    press(page, "u")
    tinted = pixels(page)[..., 0] - pixels(page)[..., 1] > 100
    assert box(tinted, drawn) == pytest.approx((0.6, 0.8, 0.1, 0.3), abs=0.03)

    press(page, "o", "PageUp")
    expect(caption).to_have_text("Axial 20/20")
    assert not outlined(pixels(page)).any()
    press(page, "ArrowDown")
    page.locator("figure.main canvas").hover()
    page.mouse.wheel(0, 100)
    expect(caption).to_have_text("Axial 18/20")
    width = np.ptp(np.argwhere(outlined(pixels(page)))[:, 1])
    page.get_by_label("Zoom in").click()
    assert np.ptp(np.argwhere(outlined(pixels(page)))[:, 1]) == pytest.approx(1.25 * width, abs=3)


def test_only_a_calibrated_confidence_has_a_number_and_a_colour(page):
    three_pictures(model := Brightness())
    visit(page)
    expect(badges := page.locator("#cases .confidence")).to_have_text(["#1", "#2", "#3"])
    expect(page.locator("#site")).to_contain_text("only ranks")
    model.reference = Reference(calibration=Calibration({"bright": (0, 1)}))
    three_pictures(model)
    visit(page)
    expect(badges.first).to_have_text("0.00")
    expect(page.locator("#site")).to_contain_text("Expected mean Dice")
    colours = badges.evaluate_all("a => a.map(b => b.style.background)")
    redness = [red - green for red, green, _ in map(ImageColor.getrgb, colours)]
    assert redness[0] > 100 > 0 > redness[2]


def test_decisions_survive_a_reload_and_a_second_batch_but_not_a_new_mask(page):
    three_pictures(Brightness())
    visit(page)
    expect(page.locator("#cases .name")).to_have_text(["dark", ODD, "clear"])
    note = '=1+1, "a r";\nthen é'
    press(page, "r", "n")
    page.keyboard.type(note)
    press(page, "Escape", "ArrowRight", "a", "x")
    page.get_by_title("in/clear.png").click()
    page.get_by_role("button", name="Accept").click()
    page.reload()
    expect(page.locator("#cases .verdict")).to_have_text(["✗", "", "✓"])
    expect(page.locator("#unsaved")).to_contain_text("3")
    assert save(page) == {
        "dark": Decision("reject", note=note),
        ODD: Decision("undecided"),
        "clear": Decision("accept"),
    }
    assert [case.mask.name for case in new_cases(Path("out")).cases] == ["clear.png"]

    page.evaluate("localStorage.clear()")
    predict(Brightness(), save_picture(Path("later/e.png"), spot(4)), "out")
    visit(page)
    expect(page.get_by_label("Note", exact=True)).to_have_value(note)
    page.get_by_label("Which cases").select_option("Accepted")
    expect(page.locator("#name")).to_have_text("clear")
    expect(page.locator("figure.main")).to_be_visible()
    assert outlined(pixels(page)).any()
    press(page, "a")
    predict(Shifted(), "in/clear.png", "out")
    visit(page)
    expect(page.locator("#tally")).to_contain_text("Accepted: 0. Rejected: 1.")


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_classifiers_label_is_corrected_on_the_page_or_in_a_spreadsheet(page, multi_label):
    labels = LabelScheme(("mass", "fluid"), multi_label=multi_label)
    three_pictures(Brightness("classification", labels=labels, regions=multi_label))
    visit(page)
    page.get_by_title("in/clear.png").click()
    page.get_by_label("fluid").check()
    page.get_by_placeholder("Name, flag").fill("dark")
    page.get_by_role("button", name="Accept").click()
    saved = save(page)
    assert saved["clear"] == Decision("reject", "fluid")
    assert saved["dark"] == Decision("accept", "No Finding" if multi_label else "mass")
    assert len(new_cases(Path("out")).cases) == 2

    edited = Path("out/decisions.csv").read_text("utf-8-sig").replace('"accept"', "No")
    Path("out/decisions.csv").write_text(edited.replace(",", ";"), "cp1252")
    page.locator("#table").set_input_files("out/decisions.csv")
    expect(page.locator("#tally")).to_contain_text("Accepted: 0. Rejected: 2.")
    assert save(page) == saved | {"dark": Decision("reject")}


def test_the_audits_sample_is_marked_and_can_be_shown_alone_in_its_order(page):
    for number in range(9):
        save_picture(Path(f"in/scan{number}.png"), spot() // 255 * (140 + 10 * number))
    predict(Brightness(), "in", "out")
    visit(page)
    rows = read_own_csv("out/review.csv")
    places = {Path(row["input"]).stem: int(row["audit"]) for row in rows if row["audit"]}
    assert 1 < len(places) < len(rows)
    expect(page.locator("#cases li.audit .name")).to_have_text(list(places))
    page.get_by_label("Which cases").select_option("Audit sample")
    expect(page.locator("#cases .name")).to_have_text(sorted(places, key=places.get))
