"""The example notebook runs in a real kernel, offline, and shows each result as HTML."""

import nbclient
import nbformat

from tests.runs import ROOT

SHORT = "cases_per_site, steps = 3, 3"
OFFLINE = """
import sys
def refuse_downloads(event, arguments):
    assert event != "urllib.Request", arguments
sys.addaudithook(refuse_downloads)
"""
PLOT = "import matplotlib.pyplot as plt; plt.plot([0, 1]);"


def test_the_quickstart(tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "examples" / "quickstart.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    assert cells[0].metadata.tags == ["parameters"]
    cells[0].source += f"\n{SHORT}{OFFLINE}"
    notebook.cells.append(plot := nbformat.v4.new_code_cell(PLOT))
    for variable in ("TMPDIR", "IPYTHONDIR"):
        monkeypatch.setenv(variable, str(tmp_path))

    nbclient.execute(notebook, cwd=tmp_path, timeout=600)

    pages = [cell.outputs[-1].data["text/html"] for cell in cells[1:]]
    expected = ("Site3</td>", "Site4</td>", "Predicted 3 of 3", "Dice (%)")
    expected += ("Dice at this site", "Dice before", ".onnx")
    for page, text in zip(pages, expected, strict=True):
        assert text in page
    assert "data:image/png" in pages[0]
    assert "data:image/png" in pages[1]
    assert "image/png" in plot.outputs[-1].data
    printed = "".join(output.get("text", "") for cell in cells for output in cell.outputs)
    assert "Warning" not in printed
    assert "\x1b" not in printed
    assert "Step 3/3" in printed
    assert "Predicting 3/3" in printed
    (folder,) = tmp_path.glob("dfq-mm-*")
    assert (folder / "model.onnx").stat().st_size > 10**6
