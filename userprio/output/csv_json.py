"""Renders a report as CSV or JSON.

Cells are formatted by column for speed, because a daily report for one year can have millions of them.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

lazy import msgspec

from userprio.core.report import Column, ColumnarRows, Report, Row, extract_column
from userprio.core.text import escape_spreadsheet

JSON_HEADER = '{"rows": [\n'
_ROW_BATCH_SIZE = 2000
_BULK_ENCODED_TYPES = frozenset({int, float, datetime, type(None)})
"""The types whose JSON text has no comma or bracket, so that one encoded list can be split into its cells."""

_encode_json = json.JSONEncoder(default=datetime.isoformat).encode


def iter_json_report(report: Report) -> Iterator[str]:
    """Yield the chunks of `report` as one JSON object, with one row per line."""
    yield JSON_HEADER
    if isinstance(report.rows, ColumnarRows):
        yield from iter_json_rows(report.columns, report.rows.iter_batches(_ROW_BATCH_SIZE))
    else:
        yield ",\n".join(map(_encode_json, report.rows))
    yield render_json_footer(report)


def iter_json_rows(columns: Sequence[Column], batches: Iterable[Sequence[Row]]) -> Iterator[str]:
    """Yield each of `batches` as comma-separated JSON objects with the keys of `columns`."""
    encoded_keys = [_encode_json(column.key).replace("%", "%%") for column in columns]
    row_template = "{" + ", ".join(f"{encoded_key}: %s" for encoded_key in encoded_keys) + "}"
    separator = ""
    for rows in filter(None, batches):
        cell_rows = zip(*(_format_json_cells(extract_column(rows, column)) for column in columns), strict=True)
        yield separator + ",\n".join(map(row_template.__mod__, cell_rows))
        separator = ",\n"


def render_json_footer(report: Report) -> str:
    """Return the JSON text that follows the rows of `report`: its title, facts, notes and warnings."""
    members = {"title": report.title, **report.facts, "notes": list(report.notes), "warnings": list(report.warnings)}
    member_lines = (f"{_encode_json(key)}: {_encode_json(value)}" for key, value in members.items())
    return "\n],\n" + ",\n".join(member_lines) + "}\n"


def iter_csv_report(report: Report) -> Iterator[str]:
    """Return the chunks of the rows of `report` as CSV."""
    if isinstance(report.rows, ColumnarRows):
        return iter_csv_rows(report.columns, report.rows.iter_batches(_ROW_BATCH_SIZE))
    return iter_csv_rows(report.columns, [report.rows])


def iter_csv_rows(columns: Sequence[Column], batches: Iterable[Sequence[Row]]) -> Iterator[str]:
    """Yield a header line with the keys of `columns`, and then the CSV lines of each of `batches`."""
    yield ",".join(_format_csv_cell(column.key) for column in columns) + "\n"
    for rows in filter(None, batches):
        cell_rows = zip(*_format_csv_columns(columns, rows), strict=True)
        yield "\n".join([*map(",".join, cell_rows), ""])


def _format_csv_columns(columns: Sequence[Column], rows: Sequence[Row]) -> list[Iterable[str]]:
    """Return the CSV cells of `rows` by column. Adjacent columns of numbers and times are joined into one."""
    cell_columns: list[Iterable[str]] = []
    value_columns = (extract_column(rows, column) for column in columns)
    for is_bulk_encodable, adjacent_columns in itertools.groupby(value_columns, _is_bulk_encodable):
        if is_bulk_encodable:
            # Without quotes, opening brackets and the letters of `null`, a JSON array of such values is a CSV line.
            json_arrays = _encode_list_items(list(zip(*adjacent_columns, strict=True)))
            cell_columns.append(json_arrays[:-1].translate(None, b'"[nul').decode().split("],"))
        else:
            cell_columns += (_map_unique_objects(_format_csv_cell, values) for values in adjacent_columns)
    return cell_columns


def _format_json_cells(values: list[Any]) -> Iterable[str]:
    if _is_bulk_encodable(values):
        return _encode_list_items(values).decode().split(",")
    return _map_unique_objects(_encode_json, values)


def _is_bulk_encodable(values: list[Any]) -> bool:
    return _BULK_ENCODED_TYPES.issuperset(map(type, values))


def _encode_list_items(values: list[Any]) -> bytes:
    """Return the JSON text of `values`, which must not contain strings, without the enclosing brackets."""
    return msgspec.json.encode(values)[1:-1].replace(b"Z", b"+00:00")  # As `datetime.isoformat` writes UTC.


def _map_unique_objects(format_value: Callable[[Any], str], values: list[Any]) -> Iterable[str]:
    """Apply `format_value` to `values`, once per distinct object. Most cells of a column share a few objects."""
    value_by_id = dict(zip(map(id, values), values, strict=True))
    text_by_id = dict(zip(value_by_id, map(format_value, value_by_id.values()), strict=True))
    return map(text_by_id.__getitem__, map(id, values))


def _format_csv_cell(value: Any) -> str:
    """Return `value` as a CSV field. Text is escaped so that a spreadsheet does not evaluate it."""
    if value is None:
        return ""
    if isinstance(value, datetime):
        return value.isoformat()
    if not isinstance(value, str):
        return json.dumps(value)
    text = escape_spreadsheet(value)
    if "," in text or '"' in text or ";" in text:  # In some locales, spreadsheets split cells at semicolons.
        return '"' + text.replace('"', '""') + '"'
    return text
