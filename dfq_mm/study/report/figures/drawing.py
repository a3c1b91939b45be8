"""What all figures share: a style, colours, and their form on the page."""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from dfq_mm.study.records import safe_name
from dfq_mm.study.report.collect import Run

# Okabe and Ito's colours, which stay apart under colour blindness, and then three more.
_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#6b4c9a", "#8c564b", "#555555"),
)
_MARKERS = "o^sDvPX<>*"
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e6e6e6",
    "axes.axisbelow": True,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    # A name with two dollar signs in it is not a formula.
    "text.parse_math": False,
    # Publishers refuse the default, Type 3 fonts.
    "pdf.fonttype": 42,
}


@dataclass(frozen=True)
class Panel:
    """One image of the page. Panels are small and separate, so that a phone can stack them.

    Charts also have a ``pdf`` for a paper, saved under ``name``. Patients' images have none.
    """

    caption: str
    source: str
    name: str = ""
    pdf: bytes | None = None


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def wrapped(text: str, width: int = 24) -> str:
    return textwrap.fill(text, width)


@contextmanager
def chart_style() -> Iterator[None]:
    """Our style, whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def new_chart(width: float = 3.8, height: float = 2.8) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots()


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
