"""One picture of a data set: for each site, some cases with their contours, and its intensities."""

import textwrap
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product, zip_longest
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from more_itertools import interleave_longest, map_reduce
from PIL import Image

from dfq_mm.data.case_facts.class_holders import cases_by_class
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.overlays import COLOURS, draw_contours
from dfq_mm.data.scans import Scan, read_scan
from dfq_mm.data.storage.files import atomic_path

MAX_SITES = 40
_TILES = 6
_SAMPLED_PICTURES = 24
# Each class of the masks is on this many of a site's tiles, as far as there is room.
_TILES_A_CLASS = 2
_SAMPLED_PIXELS = 10_000
_ROW_INCHES = 2.15


@dataclass(frozen=True)
class _Row:
    tiles: list[tuple[str, Image.Image]] = field(default_factory=list)
    pixels: list[np.ndarray] = field(default_factory=list)  # each [samples, channels]


def _spread(cases: Sequence[Case]) -> list[Case]:
    """Cases from all over a site, with its classes taking turns."""
    shuffled = [cases[index] for index in np.random.default_rng(0).permutation(len(cases))]
    by_label = map_reduce(shuffled, lambda case: case.label or "")
    return [*interleave_longest(*(by_label[name] for name in sorted(by_label)))]


def _with_rare_classes(cases: Sequence[Case], holders: Iterable[Sequence[Case]]) -> list[Case]:
    """The cases in an order whose first few have each class, however few cases have it."""
    first: list[Case] = []
    at_site = sorted((set(cases).intersection(of_class) for of_class in holders), key=len)
    for wanted, of_class in product(range(1, _TILES_A_CLASS + 1), at_site):
        if len(of_class.intersection(first)) < wanted:
            first += [case for case in cases if case in of_class and case not in first][:1]
    return list(dict.fromkeys([*first, *cases]))


def _tile(case: Case, scan: Scan, labels: LabelScheme | None) -> tuple[str, Image.Image]:
    title = case.name if len(case.name) <= 24 else f"{case.name[:11]}…{case.name[-12:]}"
    truth = None
    if labels and case.mask:
        try:
            truth = labels.read(case, scan)
        except InputError:
            title += "\n(mask refused)"
    elif case.findings and case.findings.present:
        title += "\n" + textwrap.fill(", ".join(case.findings.present), 30, max_lines=2)
    elif case.label:
        title += f"\n{case.label}"
    structures = labels.structures if labels else {}
    return title, draw_contours(scan, structures, truth=truth, side=200, legend=False)


def _sample_site(cases: Sequence[Case], labels: LabelScheme | None) -> _Row:
    row = _Row()
    for case in cases[:_SAMPLED_PICTURES]:
        try:
            scan = read_scan(case.image)
        except InputError:
            continue  # The check names it.
        pixels = scan.array.reshape(int(np.prod(scan.shape)), -1)
        row.pixels.append(
            pixels[np.random.default_rng(0).integers(0, len(pixels), _SAMPLED_PIXELS)]
        )
        if len(row.tiles) < _TILES:
            row.tiles.append(_tile(case, scan, labels))
        if scan.is_volume and len(row.tiles) == _TILES:
            break
    return row


def _bins(rows: Sequence[_Row]) -> np.ndarray:
    """The same bins for every site, since their differences are the point."""
    samples = [pixels for row in rows for pixels in row.pixels]
    if all(pixels.dtype == np.uint8 for pixels in samples):
        return np.arange(0, 257, 4)
    ends = [np.percentile(pixels.astype(float), (0.1, 99.9)) for pixels in samples]
    low, high = np.min(ends), np.max(ends)
    if all(pixels.dtype.kind in "iu" for pixels in samples):
        step = max(1, np.ceil((high - low) / 96))
        return np.arange(np.floor(low), high + 2 * step, step)
    return np.linspace(low, high if high > low else low + 1, 97)


def _draw_histogram(axes: Axes, row: _Row, bins: np.ndarray) -> None:
    for channels, colours in ((1, ["0.3"]), (3, ["tab:red", "tab:green", "tab:blue"])):
        samples = [pixels for pixels in row.pixels if pixels.shape[1] == channels]
        for channel, colour in enumerate(colours if samples else []):
            counts = sum(np.histogram(pixels[:, channel], bins)[0] for pixels in samples)
            axes.stairs(counts, bins, color=colour, fill=True, alpha=0.45)
    axes.set_title(f"intensities in {len(row.pixels)} of its cases", fontsize=8)
    axes.set(xlim=(bins[0], bins[-1]), yticks=[])
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right", "left"]].set_visible(False)


def write_contact_sheet(path: Path, table: CaseTable, labels: LabelScheme | None) -> None:
    """Draw a row for each of the first ``MAX_SITES`` sites. Unreadable files are passed over."""
    holders = cases_by_class(table, labels) if labels and table.task == "segmentation" else {}
    rows = {
        site: _sample_site(
            _with_rare_classes(_spread(table.of_site(site)), holders.values()), labels
        )
        for site in table.sites[:MAX_SITES]
    }
    bins = _bins(list(rows.values()))
    figure = Figure(figsize=(2 * _TILES + 4, _ROW_INCHES * len(rows) + 0.4), layout="constrained")
    grid = figure.subplots(len(rows), _TILES + 1, squeeze=False, width_ratios=[1] * _TILES + [1.9])
    for (site, row), line in zip(rows.items(), grid, strict=True):
        for axes, tile in zip_longest(line[:-1], row.tiles):
            axes.set(xticks=[], yticks=[], frame_on=False)
            if tile:
                axes.imshow(tile[1])
                axes.set_title(tile[0], fontsize=8, parse_math=False)
        line[0].set_ylabel(site, fontsize=11, fontweight="bold", parse_math=False)
        _draw_histogram(line[-1], row, bins)
    if labels and table.task == "segmentation":
        names = list(labels.structures)
        lines = [Line2D([], [], color=COLOURS[i % len(COLOURS)], lw=3) for i in range(len(names))]
        legend = figure.legend(lines, names, loc="outside lower center", ncols=8, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    with atomic_path(path) as temporary, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(temporary, dpi=100)
