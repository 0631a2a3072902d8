"""Reports with several batches of rows render correctly, whether they are stored by column or by row."""

import csv
import io
import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import tabulate

from userprio import api
from userprio.core.report import Column, ColumnarRows, Report

ROW_COUNT = 2600
SPECIAL_CHARACTER_NAME = 'null, "é" %s'
COLUMNS = [
    Column("name %s", "Name"),
    Column("time", "Time"),
    Column("jobs", "Jobs", ",d"),
    Column("hours", "Slot\nhours", ",.2f"),
    Column("share", "Share", ".1%"),
]


def make_column_values(name_prefix):
    """Return the values of each of `COLUMNS`, including None, extreme numbers and several time zones."""
    start_time = datetime(2026, 3, 1, tzinfo=UTC)
    zones = [UTC, ZoneInfo("Asia/Kolkata"), ZoneInfo("America/Chicago")]
    times = [(start_time + timedelta(hours=index)).astimezone(zones[index % 3]) for index in range(ROW_COUNT - 1)]
    return {
        "name %s": [f"{name_prefix} {index}" for index in range(ROW_COUNT)],
        "time": [*times, None],
        "jobs": [None, *range(0, 1000 * (ROW_COUNT - 1), 1000)],
        "hours": [1e-7, 1e17, None, *(index / 7 for index in range(ROW_COUNT - 3))],
        "share": [index % 11 / 10 for index in range(ROW_COUNT)],
    }


def make_expected_rows(name_prefix):
    """Return the rows that parsing the JSON or CSV output must give."""
    values_by_key = make_column_values(name_prefix)
    values_by_key["time"] = [time and time.isoformat() for time in values_by_key["time"]]
    return [dict(zip(values_by_key, row, strict=True)) for row in zip(*values_by_key.values(), strict=True)]


def format_expected_cell(column, value):
    """Return the text that a table must show for `value` in `column`."""
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M}".removesuffix(" 00:00")
    return "" if value is None else format(value, column.format_spec)


@pytest.fixture(params=["by column", "by row"])
def report_factory(request):
    """A function that builds the report for `name_prefix`, in each of the two row representations."""

    def make_report(name_prefix):
        values_by_key = make_column_values(name_prefix)
        array_by_key = {key: np.array(values_by_key[key], float) for key in ("jobs", "hours", "share")}
        rows = ColumnarRows(COLUMNS, values_by_key | array_by_key)
        return Report("Title", COLUMNS, rows if request.param == "by column" else list(rows))

    return make_report


def test_json_of_large_report_round_trips(report_factory):
    rows = json.loads(api.render(report_factory(SPECIAL_CHARACTER_NAME), "json"))["rows"]
    assert rows == make_expected_rows(SPECIAL_CHARACTER_NAME)
    assert type(rows[1]["jobs"]) is int


def test_csv_of_large_report_round_trips(report_factory):
    column_types = [str, str, int, float, float]
    header, *records = csv.reader(io.StringIO(api.render(report_factory(SPECIAL_CHARACTER_NAME), "csv")))
    rows = [
        [column_type(cell) if cell else None for column_type, cell in zip(column_types, record, strict=True)]
        for record in records
    ]
    assert [dict(zip(header, row, strict=True)) for row in rows] == make_expected_rows(SPECIAL_CHARACTER_NAME)


@pytest.mark.parametrize("name_prefix", ["plain", "é"])
def test_table_of_large_report_matches_tabulate(report_factory, name_prefix):
    values_by_key = make_column_values(name_prefix)
    cell_columns = [[format_expected_cell(column, value) for value in values_by_key[column.key]] for column in COLUMNS]
    expected_table = tabulate.tabulate(
        zip(*cell_columns, strict=True),
        [column.heading for column in COLUMNS],
        disable_numparse=True,
        colalign=["left", "left", "right", "right", "right"],
    )
    table_lines = api.render(report_factory(name_prefix), "table").splitlines()[2:]
    assert table_lines == list(map(str.rstrip, expected_table.splitlines()))
