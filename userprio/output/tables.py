"""Renders a report or a stream as a terminal table or a Markdown table.

tabulate needs all rows at once, and takes about 50 microseconds for each. So the cells of a stream and of a long
terminal table are padded here. A stream's first batch determines its column widths.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

lazy import tabulate

from userprio.core.groups import ROOT_GROUP, get_group_depth
from userprio.core.report import (
    INDENT_KEY,
    Column,
    Report,
    Row,
    Stream,
    TextLayout,
    extract_column,
    select_heading_notes,
)
from userprio.core.text import escape_markdown, escape_terminal, format_decimal, format_decimals, wrap_text
from userprio.output.csv_json import JSON_HEADER, iter_csv_rows, iter_json_rows, render_json_footer

COLUMN_SEPARATOR_WIDTH = 2
"""The number of spaces that tabulate puts between two columns."""
_HEADING_PADDING = 2
"""tabulate makes a column at least this many characters wider than its heading."""
_MAX_TABULATE_ROW_COUNT = 500
_TERMINAL_INDENT = "  "
_MARKDOWN_INDENT = "&nbsp;&nbsp;"

type EscapeFunction = Callable[[str], str]
type _CellsByColumn = dict[Column, list[str]]


_PLACEHOLDER_TOTAL_ROW = frozendict(id="9,999,999 jobs", slot_hours=99_999_999, cost=9_999_999)
"""Reserves the column widths for the total row, which is known only after the last batch."""


def _format_cell(column: Column, value: Any) -> str:
    """Return the display text of `value` in `column`."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%d %H:%M").removesuffix(" 00:00")
    if isinstance(value, bool):
        return str(value).lower()
    return format_decimal(value, column.format_spec)


def format_column(column: Column, rows: Sequence[Row], escape: EscapeFunction) -> list[str]:
    """Return the display text of `column` in each of `rows`, with `escape` applied to columns of text."""
    values = extract_column(rows, column)
    if column.format_spec and {int, float}.issuperset(map(type, values)):
        return format_decimals(values, column.format_spec)
    if column.root_label:
        values = [column.root_label if value == ROOT_GROUP else value for value in values]
    texts = [_format_cell(column, value) for value in values]
    if column.format_spec:
        return texts
    return list(map(escape, texts))


def _format_cells(report: Report, escape: EscapeFunction, indent: str) -> _CellsByColumn:
    """Return the display text of the rows and the total row of `report`, for each column that has a heading."""
    cells_by_column = {
        column: format_column(column, report.rows, escape) for column in report.columns if column.heading is not None
    }
    if cells_by_column:
        label_column, indent_levels = _compute_indent_levels(report, list(cells_by_column))
        cells_by_column[label_column] = [
            indent * level + cell for level, cell in zip(indent_levels, cells_by_column[label_column], strict=True)
        ]
    if report.total:
        for column, cells in cells_by_column.items():
            cells += format_column(column, [report.total], escape)
    return cells_by_column


def _compute_indent_levels(report: Report, columns: list[Column]) -> tuple[Column, list[int]]:
    """Return the column to indent, and the indent level of each row.

    That is the first of `columns` in a group tree, and otherwise the last one before the numeric columns.
    """
    if report.is_tree:
        depths = list(map(get_group_depth, extract_column(report.rows, Column("group"))))
        min_depth = min(depths, default=0)
        return columns[0], [depth - min_depth for depth in depths]
    first_numeric_index = next((index for index, column in enumerate(columns) if column.format_spec), 1)
    return columns[first_numeric_index - 1], [level or 0 for level in extract_column(report.rows, Column(INDENT_KEY))]


def _render_with_tabulate(cells_by_column: _CellsByColumn, headings: list[str], table_format: str) -> list[str]:
    """Return the lines of a table in tabulate's `table_format`. Numeric columns are right-aligned."""
    rows = list(zip(*cells_by_column.values(), strict=True))
    alignments = ["right" if column.format_spec else "left" for column in cells_by_column]
    table_text = tabulate.tabulate(
        rows, headings, table_format, disable_numparse=True, colalign=alignments, preserve_whitespace=True
    )
    return [line.rstrip() for line in table_text.split("\n")]


def _compute_column_width(column: Column, cells: list[str]) -> int:
    heading_width = max(map(len, (column.heading or "").split("\n"))) + _HEADING_PADDING
    return max([heading_width, *map(len, cells)])


def _select_columns_for_width(cells_by_column: _CellsByColumn, max_table_width: int | None) -> dict[Column, int]:
    """Return the width of each column, dropping optional columns until the table fits `max_table_width`."""
    column_widths = {column: _compute_column_width(column, cells) for column, cells in cells_by_column.items()}
    if max_table_width is None:
        return column_widths
    optional_columns = sorted(
        (column for column in cells_by_column if column.drop_group), key=lambda column: column.drop_priority
    )
    while optional_columns and _compute_table_width(column_widths) > max_table_width:
        drop_group = optional_columns.pop().drop_group
        column_widths = {column: width for column, width in column_widths.items() if column.drop_group != drop_group}
    return column_widths


def _compute_table_width(column_widths: dict[Column, int]) -> int:
    return sum(column_widths.values()) + COLUMN_SEPARATOR_WIDTH * (len(column_widths) - 1)


def compute_column_widths(report: Report, max_table_width: int | None = None) -> dict[Column, int]:
    """Return the width of each column that a terminal table of `report` shows within `max_table_width`."""
    return _select_columns_for_width(_format_cells(report, escape_terminal, _TERMINAL_INDENT), max_table_width)


def render_terminal_table(report: Report, layout: TextLayout) -> str:
    """Return the heading and the table of `report`, without the optional columns that exceed `layout.width`.

    The heading is wrapped on a terminal, and that of a `display_report` always.
    """
    # The display report of a group tree only relabels its rows, so it is rendered as the report itself would be.
    has_custom_table = report.display_report is not None and not report.display_report.is_tree
    wrap_width = layout.width if has_custom_table else layout.wrap_width
    report = report.display_report or report
    heading_texts = [report.title, *select_heading_notes(report.notes)]
    table_lines = []
    if report.rows:
        cells_by_column = _format_cells(report, escape_terminal, _TERMINAL_INDENT)
        column_widths = _select_columns_for_width(cells_by_column, layout.width)
        visible_cells = {column: cells_by_column[column] for column in column_widths}
        table_lines = ["", *_render_table_lines(visible_cells, has_total_row=bool(report.total))]
        if not has_custom_table:
            omitted_columns = [column for column in cells_by_column if column not in column_widths]
            heading_texts += _build_omitted_column_notes(omitted_columns, report.rows)
    heading_lines = [line for text in heading_texts for line in wrap_text(escape_terminal(text), wrap_width)]
    return "\n".join([*heading_lines, *table_lines, ""])


def _build_omitted_column_notes(omitted_columns: list[Column], rows: Sequence[Row]) -> list[str]:
    """Return a note that lists the `omitted_columns` with a nonzero value in `rows`, or an empty list."""
    headings = ", ".join(_flatten_heading(column) for column in omitted_columns if any(extract_column(rows, column)))
    return [f"A wider terminal or --format csv also shows: {headings}."] if headings else []


def _flatten_heading(column: Column) -> str:
    return (column.heading or "").replace("\n", " ")


def _render_table_lines(cells_by_column: _CellsByColumn, *, has_total_row: bool) -> list[str]:
    """Return the lines of a terminal table. If `has_total_row`, a separator line precedes the last row."""
    headings = ["\n".join(map(escape_terminal, (column.heading or "").split("\n"))) for column in cells_by_column]
    if max(map(len, cells_by_column.values())) <= _MAX_TABULATE_ROW_COUNT:
        lines = _render_with_tabulate(cells_by_column, headings, "simple")
    else:
        column_widths = {column: _compute_column_width(column, cells) for column, cells in cells_by_column.items()}
        full_width_row = {column: ["x" * column_width] for column, column_width in column_widths.items()}
        heading_lines = _render_with_tabulate(full_width_row, headings, "simple")[:-1]
        lines = heading_lines + _join_table_cells(_iter_padded_cells(column_widths, cells_by_column))
    if has_total_row:
        separator_line = next(line for line in lines if line.startswith("--"))
        lines.insert(-1, separator_line)
    return lines


def render_markdown(report: Report) -> str:
    """Return the title, notes, warnings and table of `report` as Markdown."""
    report = report.display_report or report
    paragraphs = [f"**{escape_markdown(report.title)}**", *_format_markdown_messages(report)]
    if report.rows:
        cells_by_column = _format_cells(report, escape_markdown, _MARKDOWN_INDENT)
        headings = [escape_markdown(_flatten_heading(column)) for column in cells_by_column]
        paragraphs.append("\n".join(_render_with_tabulate(cells_by_column, headings, "pipe")))
    return "\n\n".join(paragraphs) + "\n"


def _format_markdown_messages(report: Report) -> list[str]:
    return list(map(escape_markdown, [*select_heading_notes(report.notes), *report.warnings]))


def iter_stream_text(stream: Stream, output_format: str, width: int | None = None) -> Iterator[str]:
    """Return the chunks of `stream` in `output_format`. A table is made to fit `width` columns, if that is given."""
    if output_format == "csv":
        return iter_csv_rows(stream.columns, stream.parts)
    if output_format == "json":
        return _iter_json_text(stream)
    if output_format == "markdown":
        return _iter_markdown_text(stream)
    if stream.detail_lines:
        return _iter_detail_text(stream, width)
    return _iter_table_text(stream, width)


def _iter_json_text(stream: Stream) -> Iterator[str]:
    yield JSON_HEADER
    yield from iter_json_rows(stream.columns, stream.parts)
    yield render_json_footer(stream.conclusion())


def _iter_detail_text(stream: Stream, width: int | None) -> Iterator[str]:
    for _ in stream.parts:  # `conclusion` is valid only after all rows have been read.
        pass
    yield _render_wrapped_lines(stream.detail_lines, width)
    yield _render_notes(stream.conclusion().notes, width)


def _iter_table_text(stream: Stream, width: int | None) -> Iterator[str]:
    """Yield a terminal table. The notes follow the rows, because they are known only after the last batch."""
    batches = iter(stream.parts)
    first_batch, second_batch = next(batches, []), next(batches, [])
    total_row = dict(_PLACEHOLDER_TOTAL_ROW) if second_batch else stream.conclusion().total
    sample_report = Report(stream.title, stream.display_columns, first_batch, total=total_row)
    column_widths = compute_column_widths(sample_report, width)

    yield _render_wrapped_lines([stream.title], width)
    if first_batch:
        heading_row = {column.key: column.heading for column in column_widths}
        separator_row = {column.key: "-" * column_width for column, column_width in column_widths.items()}
        yield "\n" + _render_table_rows(column_widths, [heading_row, separator_row])
        for batch in itertools.chain([first_batch, second_batch], batches):
            yield _render_table_rows(column_widths, batch)
        yield _render_table_rows(column_widths, [separator_row, stream.conclusion().total or {}])
    yield _render_notes(stream.conclusion().notes, width)


def _iter_markdown_text(stream: Stream) -> Iterator[str]:
    batches = iter(stream.parts)
    first_report = Report(stream.title, stream.display_columns, next(batches, []))
    column_widths = compute_column_widths(first_report)
    yield render_markdown(first_report)
    for batch in batches:
        yield _render_markdown_rows(column_widths, batch)
    final_report = stream.conclusion()
    if first_report.rows and final_report.total:
        yield _render_markdown_rows(column_widths, [final_report.total])
    yield "".join(f"\n{message}\n" for message in _format_markdown_messages(final_report))


def _render_table_rows(column_widths: Mapping[Column, int], rows: Sequence[Row]) -> str:
    cells_by_column = {column: format_column(column, rows, escape_terminal) for column in column_widths}
    return "\n".join([*_join_table_cells(_iter_padded_cells(column_widths, cells_by_column)), ""])


def _join_table_cells(padded_rows: Iterable[Sequence[str]]) -> list[str]:
    separator = " " * COLUMN_SEPARATOR_WIDTH
    return [separator.join(cells).rstrip() for cells in padded_rows]


def _render_markdown_rows(column_widths: Mapping[Column, int], rows: Sequence[Row]) -> str:
    cells_by_column = {column: format_column(column, rows, escape_markdown) for column in column_widths}
    return "".join(f"| {' | '.join(cells)} |\n" for cells in _iter_padded_cells(column_widths, cells_by_column))


def _iter_padded_cells(
    column_widths: Mapping[Column, int], cells_by_column: _CellsByColumn
) -> Iterator[tuple[str, ...]]:
    """Yield the cells of each row, padded to `column_widths`. Numbers are right-aligned."""
    padded_columns = []
    for column, column_width in column_widths.items():
        pad_text = str.rjust if column.format_spec else str.ljust
        padded_columns.append(map(pad_text, cells_by_column[column], itertools.repeat(column_width)))
    return zip(*padded_columns, strict=True)


def _render_notes(notes: Sequence[str], width: int | None) -> str:
    heading_notes = select_heading_notes(notes)
    return "\n" + _render_wrapped_lines(heading_notes, width) if heading_notes else ""


def _render_wrapped_lines(texts: Iterable[str], width: int | None) -> str:
    return "".join(f"{line}\n" for text in texts for line in wrap_text(escape_terminal(text), width))
