"""What a report's figures share: markers, and their form on the page."""

import base64
import io
import textwrap
from dataclasses import dataclass

from matplotlib.figure import Figure
from PIL import Image

from dfq_mm.study.records import safe_name
from dfq_mm.study.report.collect import Run

_MARKERS = "o^sDvPX<>*"


@dataclass(frozen=True)
class Panel:
    """One image of the page. Panels are small and separate, so that a phone can stack them.

    Charts also have a ``pdf`` for a paper, saved under ``name``. Patients' images have none.
    """

    caption: str
    source: str
    name: str = ""
    pdf: bytes | None = None


def marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def wrapped(text: str, width: int = 24) -> str:
    return textwrap.fill(text, width)


def chart_panel(figure: Figure, name: str, caption: str, *, synthetic: bool) -> Panel:
    if synthetic:
        figure.suptitle("synthetic data", x=0.99, ha="right", fontsize=7, color="#777777")
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=200)
    # Laying out is half the time of drawing, and need not be done twice.
    figure.set_layout_engine("none")
    figure.savefig(pdf, format="pdf", dpi=300, metadata={"CreationDate": None})
    return Panel(caption, _data_address("png", png), name, pdf.getvalue())


def run_caption(run: Run, detail: str = "") -> str:
    return f"{run.method}, {run.site}{': ' if detail else ''}{detail}"


def run_panel(figure: Figure, run: Run, kind: str, detail: str = "") -> Panel:
    """The panel of a chart that shows one run."""
    name = f"{kind}_{safe_name(run.method)}_{safe_name(run.site)}"
    synthetic = bool(run.summary.get("synthetic"))
    return chart_panel(figure, name, run_caption(run, detail), synthetic=synthetic)


def picture_panel(picture: Image.Image, caption: str) -> Panel:
    jpeg = io.BytesIO()
    picture.convert("RGB").save(jpeg, format="jpeg", quality=90, subsampling=0)
    return Panel(caption, _data_address("jpeg", jpeg))


def _data_address(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
