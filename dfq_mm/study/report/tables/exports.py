"""Tables as CSV, Markdown, LaTeX and JSON. Names from the user stay text in each."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from pylatexenc.latexencode import unicode_to_latex

from dfq_mm.data.storage.files import write_text
from dfq_mm.data.storage.records import write_record
from dfq_mm.data.storage.tables import write_csv
from dfq_mm.study.report.tables.table import Cell, Table

_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx,iftex}
% pdfLaTeX stops at a character that its fonts lack, so print the character's code instead.
\newcommand{\spare}[2]{\ifPDFTeX\ifcsname u8:\detokenize{#1}\endcsname\else
  \DeclareUnicodeCharacter{#2}{[U+#2]}\fi\fi}
"""


def write_tables(folder: Path, tables: Sequence[Table]) -> None:
    """Write each table in three formats, and all together in LaTeX and JSON."""
    write_text(folder / "all.tex", latex_document(tables))
    as_json = {}
    for table in tables:
        header, lines = csv_rows(table)
        as_json[table.name] = {"columns": header, "rows": lines}
        write_csv(folder / f"{table.name}.csv", header, lines)
        write_text(folder / f"{table.name}.md", markdown(table))
        write_text(folder / f"{table.name}.tex", latex(table))
    write_record(folder / "all.json", {"tables": as_json})


def csv_rows(table: Table) -> tuple[list[str], list[list[object]]]:
    """One number a cell: spreads, bounds and remarks get columns of their own, where any exist."""
    header = list(table.label_columns)
    lines: list[list[object]] = [list(row.labels) for row in table.rows]
    for index, column in enumerate(table.columns):
        parts = [_parts(row.cells[index]) for row in table.rows]
        for suffix in _parts(Cell()):
            if not suffix or any(part[suffix] is not None for part in parts):
                header.append(column + suffix)
                for line, part in zip(lines, parts, strict=True):
                    line.append(part[suffix])
    context = [table.heading, table.comparison.protocol, table.comparison.selection]
    return [*header, "Table", "Protocol", "Checkpoint"], [[*line, *context] for line in lines]


def _parts(cell: Cell) -> dict[str, object]:
    low, high = cell.interval or (None, None)
    numbers = {"": cell.value, " sd": cell.spread, " low": low, " high": high}
    rounded = {name: None if value is None else round(value, 4) for name, value in numbers.items()}
    return {**rounded, " remark": cell.remark or None}


def markdown(table: Table) -> str:
    def show(cell: Cell) -> str:
        figure = f"**{cell.figure}**" if cell.bold else cell.figure
        return " ".join(filter(None, [figure, cell.uncertainty, _markdown_text(cell.aside)]))

    lines = [
        [_markdown_text(name) for name in (*table.label_columns, *table.columns)],
        ["---"] * len(table.label_columns) + ["---:"] * len(table.columns),
        *([*map(_markdown_text, row.labels), *map(show, row.cells)] for row in table.rows),
    ]
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"**{_markdown_text(table.heading)}.** {_markdown_text(table.caption)}\n\n{body}"


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", _one_line(text))


def latex(table: Table) -> str:
    """A ``table`` environment that needs booktabs and graphicx."""

    def show(cell: Cell) -> str:
        figure = _latex_text(cell.figure)
        figure = rf"\textbf{{{figure}}}" if cell.bold else figure
        small = [_latex_text(text) for text in (cell.uncertainty, cell.aside) if text]
        lines = [*filter(None, [figure]), *(rf"{{\scriptsize {text}}}" for text in small)]
        # Stacked, since six sites with their intervals side by side would shrink past reading.
        stack = r"\\[-2pt]".join(lines)
        return rf"\begin{{tabular}}[t]{{@{{}}c@{{}}}}{stack}\end{{tabular}}" if lines[1:] else stack

    def line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,graphicx}.",
            r"\begin{table}[!htbp]",
            r"\centering",
            rf"\caption{{{_latex_text(f'{table.heading}. {table.caption}')}}}",
            rf"\label{{tab:{table.name}}}",
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * len(table.label_columns)}{'c' * len(table.columns)}}}",
            r"\toprule",
            line([_latex_text(name) for name in (*table.label_columns, *table.columns)]),
            r"\midrule",
            *(line([*map(_latex_text, row.labels), *map(show, row.cells)]) for row in table.rows),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
            "",
        ]
    )


def latex_document(tables: Sequence[Table]) -> str:
    pages = ["\n".join(map(latex, tables[start : start + 4])) for start in range(0, len(tables), 4)]
    body = "\\clearpage\n".join(pages)
    unusual = sorted({sign for sign in body if not sign.isascii()})
    spares = "".join(f"\\spare{{{sign}}}{{{ord(sign):04X}}}\n" for sign in unusual)
    return f"{_PREAMBLE}{spares}\\begin{{document}}\n{body}\\end{{document}}\n"


def _latex_text(text: str) -> str:
    # The commands for other scripts need fonts that a paper may lack, so those stay as text.
    text = re.sub("[!#-~±−Α-Ωα-ω]+", lambda match: unicode_to_latex(match[0]), _one_line(text))
    # Groups keep a line break from taking [ or * for its argument, and -- from being a ligature.
    text = re.sub(r"([-,'])(?=\1)", r"\1{}", re.sub(r"[\[\]*]", r"{\g<0>}", text))
    return text.replace("|", r"\textbar{}").replace("`", r"\textasciigrave{}")


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]+", " ", unicodedata.normalize("NFC", text))
