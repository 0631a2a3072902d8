"""Render the priority table byte for byte as condor_userprio does, in its current layout or that of HTCondor 7.6."""

import math
import struct
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from userprio.commands.priorities.layout import (
    ColumnKey,
    PriorityRow,
    PriorityTable,
    PriorityTableOptions,
    get_last_usage_time,
    get_real_priority,
    get_resources_in_use,
)
from userprio.core.accountant.snapshot import Snapshot, get_ad_name, get_number, is_group_ad
from userprio.core.classad_values import Ad, to_number
from userprio.core.groups import ROOT_GROUP
from userprio.core.periods import HOUR, MAX_TIMESTAMP
from userprio.core.text import escape_terminal

_SURPLUS_POLICY_LABELS = frozendict(no="no", byquota="ByQuota", regroup="Regroup")
_SURPLUS_POLICY_WIDTH = 7
_LAST_SORT_KEY_THRESHOLD = 3.40282001e38
_MAX_NAME_BYTES = 127
_MAX_NAME_WIDTH = 99
_MAX_FLOAT32 = 3.4e38
_CLASSIC_NAME_WIDTH = 30
_UNKNOWN_DATE_PLACEHOLDER = "    ???    "

type _CellValue = float | str | None
type _CellGetter = Callable[[PriorityRow], _CellValue]


class _PriorityColumn(NamedTuple):
    """The format of a column in the current layout."""

    top_header: str
    bottom_header: str
    width: int
    decimals: int
    get_cell: _CellGetter


class _ClassicColumn(NamedTuple):
    """The format of a column in the `-classic` layout."""

    width: int
    top_header: str
    bottom_header: str
    separator_width: int


type _ClassicColumns = Mapping[ColumnKey, _ClassicColumn]

_CLASSIC_COLUMNS: _ClassicColumns = frozendict(
    {
        ColumnKey.EFFECTIVE_PRIORITY: _ClassicColumn(14, "Effective", "Priority ", 9),
        ColumnKey.REAL_PRIORITY: _ClassicColumn(8, "  Real  ", "Priority", 8),
        ColumnKey.PRIORITY_FACTOR: _ClassicColumn(12, "  Priority  ", "   Factor   ", 12),
        ColumnKey.IN_USE: _ClassicColumn(4, "Res ", "Used", 4),
        ColumnKey.USAGE_HOURS: _ClassicColumn(12, "Total Usage", "(wghted-hrs)", 11),
        ColumnKey.BEGIN_USAGE_TIME: _ClassicColumn(14, "      Usage     ", "   Start Time   ", 16),
        ColumnKey.LAST_USAGE_TIME: _ClassicColumn(14, "      Last      ", "   Usage Time   ", 16),
    }
)
_CLASSIC_COLUMNS_BY_FLAG: Mapping[str, _ClassicColumns] = frozendict(
    {
        "all": _CLASSIC_COLUMNS,
        "usage": {
            ColumnKey.USAGE_HOURS: _CLASSIC_COLUMNS[ColumnKey.USAGE_HOURS],
            ColumnKey.BEGIN_USAGE_TIME: _ClassicColumn(14, "     Usage    ", "  Start Time  ", 16),
            ColumnKey.LAST_USAGE_TIME: _ClassicColumn(14, "     Last     ", "  Usage Time  ", 16),
        },
        "": {ColumnKey.EFFECTIVE_PRIORITY: _CLASSIC_COLUMNS[ColumnKey.EFFECTIVE_PRIORITY]},
    }
)


def format_condor_short_date(timestamp: float) -> str:
    """Return `timestamp` in local time, as " 3/1  14:30"."""
    local_time = time.localtime(min(max(timestamp, 0), MAX_TIMESTAMP))
    return f"{local_time.tm_mon:2}/{local_time.tm_mday:<2} {local_time.tm_hour:02}:{local_time.tm_min:02}"


def format_condor_duration(seconds: float) -> str:
    """Return `seconds` as days+hours:minutes, such as "  2+03:04"."""
    minutes = int(min(seconds, MAX_TIMESTAMP)) // 60
    return f"{minutes // 1440:3}+{minutes // 60 % 24:02}:{minutes % 60:02}"


def _format_condor_date(timestamp: float) -> str:
    """Return `timestamp` in local time, as " 3/01/2026 14:30", or "" if it is 0 or out of range."""
    if not 0 < timestamp < MAX_TIMESTAMP:
        return ""
    return time.strftime("%_m/%d/%Y %H:%M", time.localtime(timestamp))


def _format_elapsed_time(now: int, timestamp: float) -> str:
    """Return the duration from `timestamp` to `now`, or "" if `timestamp` is not positive."""
    if not timestamp > 0:
        return ""
    if timestamp >= now:
        return "<now>"
    return format_condor_duration(now - timestamp)


def _convert_to_byte_characters(name: str) -> str:
    """Return `name` with one Latin-1 character per UTF-8 byte, because HTCondor measures widths in bytes."""
    return escape_terminal(name).encode("utf-8", "backslashreplace").decode("latin-1")


def _encode_table(update_time: int, lines: list[str]) -> bytes:
    """Return the title and `lines` as bytes. The encoding reverses `_convert_to_byte_characters`."""
    return "\n".join([f"Last Priority Update: {format_condor_short_date(update_time)}", *lines, ""]).encode("latin-1")


def render_priority_table(table: PriorityTable) -> bytes:
    """Return `table` in condor_userprio's current layout. The result is empty if there are no ads."""
    if not table.all_rows:
        return b""
    rendered_columns, totals = [_format_name_column(table)], _compute_totals(table)
    for key, column in _build_columns(table.update_time).items():
        if key not in table.columns:
            continue
        *cells, total_cell = _format_cells(column, [*map(column.get_cell, table.visible_rows), totals.get(key)])
        headers = [f"{header:^{column.width}}" for header in (column.top_header, column.bottom_header)]
        separator = "-" * column.width
        rendered_columns.append([*headers, separator, *cells, separator, total_cell])
    return _encode_table(table.update_time, [" ".join(cells) for cells in zip(*rendered_columns, strict=True)])


def _build_columns(now: int) -> dict[ColumnKey, _PriorityColumn]:
    """Return the format of every column, in display order."""

    def format_time_since_last_usage(row: PriorityRow) -> str:
        return _format_elapsed_time(now, get_number(row.ad, "LastUsageTime"))

    get_factor = _build_number_getter("PriorityFactor", exclusive_minimum=0)
    get_usage_hours = _build_number_getter("WeightedAccumulatedUsage", divisor=HOUR)
    get_floor = _build_number_getter("Floor", exclusive_minimum=0)
    get_ceiling = _build_number_getter("Ceiling", exclusive_minimum=-1)
    return {
        ColumnKey.GROUP_ID: _PriorityColumn("Group", "Id", 5, 0, lambda row: row.group_id or None),
        ColumnKey.GROUP_ORDER: _PriorityColumn("Group", "Order", 9, 2, lambda row: row.group_order),
        ColumnKey.SORT_KEY: _PriorityColumn("Group", "Sort Key", 9, 2, _get_sort_key_cell),
        ColumnKey.EFFECTIVE_QUOTA: _PriorityColumn("Effective", "Quota", 9, 2, _build_group_getter("EffectiveQuota")),
        ColumnKey.CONFIG_QUOTA: _PriorityColumn("Config", "Quota", 9, 2, _build_group_getter("ConfigQuota")),
        ColumnKey.SURPLUS_POLICY: _PriorityColumn("Use", "Surplus", _SURPLUS_POLICY_WIDTH, 0, _get_surplus_policy_cell),
        ColumnKey.SUBTREE_QUOTA: _PriorityColumn("Subtree", "Quota", 9, 2, _build_group_getter("SubtreeQuota")),
        ColumnKey.EFFECTIVE_PRIORITY: _PriorityColumn("Effective", "Priority", 12, 2, _get_priority_cell),
        ColumnKey.REAL_PRIORITY: _PriorityColumn("Real", "Priority", 8, 2, lambda row: get_real_priority(row.ad)),
        ColumnKey.PRIORITY_FACTOR: _PriorityColumn("Priority", "Factor", 9, 2, get_factor),
        ColumnKey.IN_USE: _PriorityColumn("Wghted", "In Use", 6, 0, lambda row: get_resources_in_use(row.ad)),
        ColumnKey.USAGE_HOURS: _PriorityColumn("Total Usage", "(wghted-hrs)", 12, 2, get_usage_hours),
        ColumnKey.BEGIN_USAGE_TIME: _PriorityColumn("Usage", "Start Time", 16, 0, _build_date_getter("BeginUsageTime")),
        ColumnKey.LAST_USAGE_TIME: _PriorityColumn("Last", "Usage Time", 16, 0, _build_date_getter("LastUsageTime")),
        ColumnKey.TIME_SINCE_LAST_USAGE: _PriorityColumn(
            "Time Since", "Last Usage", 10, 0, format_time_since_last_usage
        ),
        ColumnKey.REQUESTED: _PriorityColumn("Weighted", "Requested", 10, 0, _build_group_getter("Requested")),
        ColumnKey.FLOOR: _PriorityColumn("Submitter", "Floor", 9, 2, get_floor),
        ColumnKey.CEILING: _PriorityColumn("Submitter", "Ceiling", 9, 2, get_ceiling),
    }


def _build_number_getter(attribute: str, exclusive_minimum: float = -math.inf, divisor: float = 1) -> _CellGetter:
    """Return a getter for `attribute` / `divisor`. The cell is blank unless `attribute` exceeds `exclusive_minimum`."""

    def get_cell(row: PriorityRow) -> float | None:
        value = to_number(row.ad.get(attribute))
        if value is not None and value > exclusive_minimum:
            return value / divisor
        return None

    return get_cell


def _build_group_getter(attribute: str) -> _CellGetter:
    """Return a getter for the numeric `attribute` of a group. The cell is blank in a user's row."""
    return lambda row: to_number(row.ad.get(attribute)) if row.is_group else None


def _build_date_getter(attribute: str) -> _CellGetter:
    return lambda row: _format_condor_date(get_number(row.ad, attribute))


def _get_priority_cell(row: PriorityRow) -> float | None:
    return None if row.is_group else to_number(row.ad.get("Priority"))


def _get_sort_key_cell(row: PriorityRow) -> _CellValue:
    sort_key = to_number(row.ad.get("GroupSortKey")) if row.is_group else None
    if sort_key is not None and sort_key >= _LAST_SORT_KEY_THRESHOLD:
        return "<last>"
    return sort_key


def _get_surplus_policy_cell(row: PriorityRow) -> str | None:
    if not row.is_group or "SurplusPolicy" not in row.ad:
        return None
    if row.name == ROOT_GROUP:
        return "yes".ljust(_SURPLUS_POLICY_WIDTH)
    return _SURPLUS_POLICY_LABELS.get(str(row.ad["SurplusPolicy"]).lower(), "no").ljust(_SURPLUS_POLICY_WIDTH)


def _format_cells(column: _PriorityColumn, values: list[_CellValue]) -> list[str]:
    """Return `values` right-aligned to the width of `column`. A number that is too wide uses exponent notation."""
    width, format_spec = column.width, f"{column.width}.{column.decimals}f"

    def format_cell(value: _CellValue) -> str:
        if value is None or isinstance(value, str):
            return (value or "").rjust(width)[:width]
        text = format(value, format_spec)
        if len(text) <= width:
            return text
        return format(value, f"{width}.{max(1, width - 6)}g")[:width]

    return list(map(format_cell, values))


def _format_name_column(table: PriorityTable) -> list[str]:
    """Return the cells of the first column, from its headers to its footer."""
    label_by_row = {row: _format_row_label(row, table.is_hierarchical) for row in table.all_rows if row.is_active}
    width = _compute_name_width(table, label_by_row)
    separator = "-" * width
    footer = f"Number of users: {sum(not row.is_group for row in label_by_row)}"
    cells = [
        *_get_name_headers(table),
        separator,
        *(label_by_row[row] for row in table.visible_rows),
        separator,
        footer,
    ]
    return [cell[:width].ljust(width) for cell in cells]


def _format_row_label(row: PriorityRow, is_hierarchical: bool) -> str:
    """Return the name of `row`. In a hierarchical table, a user's name is indented and has no group prefix."""
    name = _convert_to_byte_characters(row.name)[:_MAX_NAME_BYTES]
    if row.is_group or not is_hierarchical:
        return name
    if row.group_id:
        group_name = _convert_to_byte_characters(str(row.ad.get("AccountingGroup", "")))
        name = name[len(group_name) + 1 :]
    return f"  {name}"


def _compute_name_width(table: PriorityTable, label_by_row: dict[PriorityRow, str]) -> int:
    def compute_label_width(row: PriorityRow) -> int:
        if table.is_hierarchical and row.group_id and not row.is_group:
            return len(label_by_row[row]) + 1  # HTCondor counts the dot after the group name, but does not print it.
        return len(label_by_row[row])

    max_label_width = min(max(map(compute_label_width, label_by_row), default=0), _MAX_NAME_WIDTH)
    width = max(max_label_width, len(f"Number of users: {len(table.all_rows)}"))
    if table.is_hierarchical:
        width += 2
    return width


def _get_name_headers(table: PriorityTable) -> tuple[str, str]:
    if table.is_hierarchical and table.has_user_rows:
        return "Group", "  User Name"
    if table.is_hierarchical:
        return "Group", "Name"
    if table.has_user_rows:
        return "", "User Name"
    return "", "Group Name"


def _compute_totals(table: PriorityTable) -> dict[ColumnKey, float | str]:
    """Return the footer's value in each column that has one."""
    user_ads = [row.ad for row in table.visible_rows if not row.is_group]
    usage_seconds = 0.0
    for ad in user_ads:  # sum() uses compensated summation, so it could round differently from HTCondor.
        usage_seconds += get_number(ad, "WeightedAccumulatedUsage")
    return {
        ColumnKey.SURPLUS_POLICY: _SURPLUS_POLICY_LABELS.get(table.surplus_policy, "").ljust(_SURPLUS_POLICY_WIDTH),
        ColumnKey.IN_USE: sum(get_resources_in_use(ad) or 0 for ad in user_ads),
        ColumnKey.USAGE_HOURS: usage_seconds / HOUR,
        ColumnKey.LAST_USAGE_TIME: _format_condor_date(table.cutoff_time),
        ColumnKey.TIME_SINCE_LAST_USAGE: _format_elapsed_time(table.update_time, table.cutoff_time),
    }


def render_classic_table(snapshot: Snapshot, options: PriorityTableOptions, default_factor: float) -> bytes:
    """Return `snapshot` in the layout of HTCondor 7.6 (2011). A group without a factor gets `default_factor`."""
    column_flag = next((flag for flag in reversed(options.column_flags) if flag in _CLASSIC_COLUMNS_BY_FLAG), "")
    columns = _CLASSIC_COLUMNS_BY_FLAG[column_flag]
    sort_attribute = "WeightedAccumulatedUsage" if column_flag == "usage" else "Priority"
    active_ads = _select_active_ads(snapshot, options, sort_attribute)

    def format_line(name: str, cells: dict[ColumnKey, str]) -> str:
        padded_cells = [cells.get(key, "").rjust(column.width) for key, column in columns.items()]
        return " ".join([name[:_CLASSIC_NAME_WIDTH].ljust(_CLASSIC_NAME_WIDTH), *padded_cells])

    def format_ad_line(ad: Ad) -> str:
        cells = _format_classic_cells(ad, snapshot.is_rolled_up, default_factor)
        return format_line(_convert_to_byte_characters(get_ad_name(ad)), cells)

    user_ads = [ad for ad in active_ads if not is_group_ad(ad)]
    if column_flag:
        footer = format_line(f"Number of users: {len(user_ads)}", _format_classic_totals(user_ads, options.cutoff_time))
    else:
        footer = f"Number of users shown: {len(user_ads):<28}"
    separator = format_line(
        "-" * _CLASSIC_NAME_WIDTH, {key: "-" * column.separator_width for key, column in columns.items()}
    )
    headers = [
        format_line("", {key: column.top_header for key, column in columns.items()}),
        format_line("User Name", {key: column.bottom_header for key, column in columns.items()}),
    ]
    return _encode_table(snapshot.timestamp, [*headers, separator, *map(format_ad_line, active_ads), separator, footer])


def _select_active_ads(snapshot: Snapshot, options: PriorityTableOptions, sort_attribute: str) -> list[Ad]:
    """Return the visible ads, sorted by `sort_attribute`. With `-grouporder`, groups are first, in snapshot order."""

    def get_sort_key(ad: Ad) -> tuple[int, float]:
        if options.has_group_order and is_group_ad(ad):
            return 0, 0.0
        return 1, _round_to_float32(get_number(ad, sort_attribute))

    return sorted((ad for ad in snapshot.ads if get_last_usage_time(ad) >= options.row_cutoff), key=get_sort_key)


def _format_classic_cells(ad: Ad, is_rolled_up: bool, default_factor: float) -> dict[ColumnKey, str]:
    priority = _round_to_float32(get_number(ad, "Priority"))
    factor = _round_to_float32(get_number(ad, "PriorityFactor"))
    if is_group_ad(ad):
        factor = 0.0 if is_rolled_up else factor or default_factor
    real_priority = _round_to_float32(priority / factor) if factor > 0 else 0
    return {
        ColumnKey.EFFECTIVE_PRIORITY: f"{priority:.2f}",
        ColumnKey.REAL_PRIORITY: f"{real_priority:.2f}",
        ColumnKey.PRIORITY_FACTOR: f"{factor:.2f}",
        ColumnKey.IN_USE: f"{get_resources_in_use(ad) or 0:.0f}",
        ColumnKey.USAGE_HOURS: f"{_round_to_float32(get_number(ad, 'WeightedAccumulatedUsage')) / HOUR:.2f}",
        ColumnKey.BEGIN_USAGE_TIME: _format_classic_date(get_number(ad, "BeginUsageTime")),
        ColumnKey.LAST_USAGE_TIME: _format_classic_date(get_last_usage_time(ad)),
    }


def _format_classic_totals(user_ads: list[Ad], cutoff_time: int) -> dict[ColumnKey, str]:
    earliest_begin_time = usage_seconds = 0.0
    for ad in user_ads:
        begin_time = get_number(ad, "BeginUsageTime")
        if earliest_begin_time == 0 or begin_time < earliest_begin_time:
            earliest_begin_time = begin_time
        usage_seconds = _round_to_float32(usage_seconds + _round_to_float32(get_number(ad, "WeightedAccumulatedUsage")))
    return {
        ColumnKey.IN_USE: f"{sum(get_resources_in_use(ad) or 0 for ad in user_ads):.0f}",
        ColumnKey.USAGE_HOURS: f"{usage_seconds / HOUR:.2f}",
        ColumnKey.BEGIN_USAGE_TIME: _format_classic_date(earliest_begin_time),
        ColumnKey.LAST_USAGE_TIME: _format_classic_date(cutoff_time),
    }


def _format_classic_date(timestamp: float) -> str:
    """Return `timestamp` as a date, or a placeholder if it is negative. 0 is formatted as the Unix epoch."""
    return _UNKNOWN_DATE_PLACEHOLDER if timestamp < 0 else _format_condor_date(max(timestamp, 1))


def _round_to_float32(value: float) -> float:
    """Return `value` in single precision, which HTCondor 7.6 used for priorities and usage."""
    return float(struct.unpack("f", struct.pack("f", min(max(value, -_MAX_FLOAT32), _MAX_FLOAT32)))[0])
