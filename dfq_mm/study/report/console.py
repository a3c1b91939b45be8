"""A report's main tables and findings, for a terminal."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from dfq_mm.study.report.page import Report
from dfq_mm.study.report.tables.table import Cell, Table


def overview(report: Report) -> RenderableType:
    parts: list[RenderableType] = [Text(note, style="yellow") for note in report.notes]
    for section in report.sections:
        parts += map(_rich_table, section.headline)
        parts += map(Text, section.findings)
        parts += (Text(note, style="yellow") for note in (*section.cautions, *section.figure_notes))
    return Group(*parts)


def _rich_table(table: Table) -> RichTable:
    shown = RichTable(
        title=Text(table.heading), caption=Text(table.caption), box=box.SIMPLE, padding=(0, 0, 0, 1)
    )
    for name in table.label_columns:
        shown.add_column(Text(name), overflow="fold")
    for name in table.columns:
        shown.add_column(Text(name), justify="right", overflow="fold")
    for row in table.rows:
        shown.add_row(
            *map(Text, row.labels), *map(_rich_cell, row.cells), style="dim" * row.reference
        )
    return shown


def _rich_cell(cell: Cell) -> Text:
    text = "\n".join(filter(None, [cell.figure, cell.uncertainty, cell.remark]))
    return Text(text, style="red" if cell.incomplete else "bold" if cell.bold else "")
