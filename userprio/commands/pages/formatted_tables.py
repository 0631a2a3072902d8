"""Format the tables of a web page as text. All numbers in a column have the same format."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from userprio.commands.budget.command import (
    format_award_group,
    format_award_unit,
    format_exhaustion_date,
    is_cost_award,
)
from userprio.commands.pages.model import ColorIndex, Page, PageTableRow
from userprio.commands.pages.summary import (
    sort_awards_by_relevance,
)
from userprio.core.groups import WHOLE_POOL_LABEL
from userprio.core.report import INDENT_KEY, Column, Row
from userprio.core.text import format_decimal

AUTO_PRECISION = "auto"
"""The `format_spec` of a column whose number of decimals depends on its largest value."""
_UNKNOWN_PLACEHOLDER = "–"
_DATE_FORMAT = "%-d %b %Y"
_MAX_EXPANDED_GROUPS = 30

_SLOT_HOURS_COLUMN = Column("slot_hours", "Slot hours", AUTO_PRECISION)
PAGE_QUOTA_COLUMNS = (
    _SLOT_HOURS_COLUMN,
    Column("entitled_hours", "Entitled", AUTO_PRECISION),
    Column("share_of_quota", "Of quota", ",.0%"),
    Column("borrowed_hours", "Borrowed", AUTO_PRECISION),
    Column("unused_hours", "Unused", AUTO_PRECISION),
    Column("unknown_hours", "Unknown", AUTO_PRECISION),
    Column("starved_hours", "Starved", AUTO_PRECISION),
)
PAGE_USAGE_COLUMNS = (
    _SLOT_HOURS_COLUMN,
    Column("cost", "Cost", ",.2f"),
    Column("share", "Share", ".1%"),
    Column("change", "Change", "+z,.0%"),
    Column("jobs", "Jobs", ",d"),
    Column("gpu_hours", "GPU hours", AUTO_PRECISION),
    Column("wasted_slot_hours", "Wasted", AUTO_PRECISION),
    Column("cpu_efficiency", "CPU eff.", ".0%"),
    Column("memory_efficiency", "Memory eff.", ".0%"),
    Column("wait_median_hours", "Median wait h", AUTO_PRECISION),
    Column("wait_p90_hours", "90% wait h", AUTO_PRECISION),
)
_AWARD_COLUMNS = (
    Column("awarded", "Awarded", AUTO_PRECISION),
    Column("used", "Used", AUTO_PRECISION),
    Column("remaining", "Remaining", AUTO_PRECISION),
    Column("share", "Share used", ",.0%"),
    *(Column("unit", "Unit"), Column("start", "From"), Column("end", "Until"), Column("runs_out", "Runs out")),
)
_KEYS_HIDDEN_IF_ZERO = ("unknown_hours", "gpu_hours", "wasted_slot_hours")


class FormattedRow(NamedTuple):
    """A table row whose cells are text."""

    name: str
    cells: list[str]
    indent_level: int = 0
    color_index: ColorIndex = None
    quota_ratio: float | None = None
    """Usage divided by quota, which gives the length of the row's bar."""
    is_total: bool = False
    subtree_index: int | None = None
    """The index of the collapsible section that has the row's subgroups."""


class FormattedTable(NamedTuple):
    """A table whose cells are text."""

    name_heading: str
    value_headings: list[str]
    rows: list[FormattedRow]
    has_bars: bool = False


class CollapsedTables(NamedTuple):
    """The group tables, split into a visible part and collapsible subtrees."""

    top_level_tables: dict[str, FormattedTable]
    """The group tables. Long ones stop at the level of the peer groups."""
    subtree_tables: dict[str, list[FormattedTable]]
    """The tables of each peer group's subtree, by group name."""


def select_informative_columns(columns: Sequence[Column], rows: Sequence[Row]) -> list[Column]:
    """Return the `columns` that have a value to show in `rows`, with `AUTO_PRECISION` resolved."""
    return [_resolve_precision(column, rows) for column in columns if _is_informative_column(column, rows)]


def _get_known_values(column: Column, rows: Sequence[Row]) -> list[Any]:
    return [row[column.key] for row in rows if row.get(column.key) is not None]


def _is_informative_column(column: Column, rows: Sequence[Row]) -> bool:
    if column.key in _KEYS_HIDDEN_IF_ZERO:
        return any(_get_known_values(column, rows))
    return bool(_get_known_values(column, rows))


def _resolve_precision(column: Column, rows: Sequence[Row]) -> Column:
    if column.format_spec != AUTO_PRECISION:
        return column
    max_magnitude = max(map(abs, _get_known_values(column, rows)))
    if max_magnitude < 100:
        return column._replace(format_spec="z,.2f")
    if max_magnitude < 1000:
        return column._replace(format_spec="z,.1f")
    return column._replace(format_spec="z,.0f")


def format_page_cell(value: Any, column: Column) -> str:
    """Format `value` by the format of `column`, with a typographic minus sign, or as a dash if it is None."""
    if value is None:
        return _UNKNOWN_PLACEHOLDER
    if not column.format_spec:
        return str(value)
    return format_decimal(value, column.format_spec).replace("-", "−")


def _format_row_cells(row: Row, columns: Sequence[Column]) -> list[str]:
    return [format_page_cell(row.get(column.key), column) for column in columns]


def _build_formatted_table(
    name_heading: str, columns: Sequence[Column], page_rows: Sequence[PageTableRow], page: Page
) -> FormattedTable:
    """Format `page_rows` and append the total row of `page`.

    A column in which only the total has a value is omitted, unless `page_rows` is empty.
    """
    page_rows = [*page_rows, page.total._replace(name=page.total.name or WHOLE_POOL_LABEL, color_index=None)]
    metric_rows = [_add_share(page_row.figures, page.total.figures["slot_hours"]) for page_row in page_rows]
    displayed_columns = [
        _resolve_precision(column, metric_rows)
        for column in columns
        if _is_informative_column(column, metric_rows[:-1] or metric_rows)
    ]
    formatted_rows = [
        FormattedRow(
            page_row.name,
            _format_row_cells(metrics, displayed_columns),
            page_row.indent_level,
            page_row.color_index,
            _get_quota_bar_ratio(metrics),
        )
        for page_row, metrics in zip(page_rows, metric_rows, strict=True)
    ]
    formatted_rows[-1] = formatted_rows[-1]._replace(is_total=True)
    return FormattedTable(
        name_heading,
        [_format_column_heading(column, page) for column in displayed_columns],
        formatted_rows,
    )


def _add_share(metrics: Row, total_slot_hours: float) -> Row:
    share = metrics["slot_hours"] / total_slot_hours if total_slot_hours else None
    return metrics | {"share": share}


def _format_column_heading(column: Column, page: Page) -> str:
    if column.key == "cost":
        return f"{column.heading} {page.heading.currency}"
    return str(column.heading).replace("\n", " ")


def _get_quota_bar_ratio(row: Row) -> float | None:
    if row.get("entitled_hours") == 0 and row["slot_hours"]:
        return float("inf")
    return row.get("share_of_quota")


def build_group_tables(page: Page) -> dict[str, FormattedTable]:
    """Return the group tables of `page` under the keys "usage" and "quota". A table without data is omitted."""
    tables = {}
    if page.group_rows:
        tables["usage"] = _build_formatted_table("Group", PAGE_USAGE_COLUMNS, page.group_rows, page)
    if any(page_row.figures.get("entitled_hours") is not None for page_row in (page.total, *page.group_rows)):
        columns = page.quota_columns or PAGE_QUOTA_COLUMNS
        tables["quota"] = _build_formatted_table("Group", columns, page.group_rows, page)._replace(has_bars=True)
    return tables


def collapse_group_tables(page: Page, tables: dict[str, FormattedTable]) -> CollapsedTables:
    """Move the subtrees of the peer groups out of `tables` if `page` has more than `_MAX_EXPANDED_GROUPS` groups."""
    if len(page.group_rows) <= _MAX_EXPANDED_GROUPS:
        return CollapsedTables(tables, {})
    peer_names = {page_row.name for page_row in page.peer_rows}
    peer_level = next((page_row.indent_level for page_row in page.group_rows if page_row.name in peer_names), 1)
    top_level_indices = [
        row_index for row_index, page_row in enumerate(page.group_rows) if page_row.indent_level <= peer_level
    ]
    subtree_ranges = [
        (start_index, end_index)
        for start_index, end_index in itertools.pairwise([*top_level_indices, len(page.group_rows)])
        if end_index > start_index + 1
    ]
    subtree_index_by_row = {start_index: subtree_index for subtree_index, (start_index, _) in enumerate(subtree_ranges)}

    def select_top_level_rows(table: FormattedTable) -> FormattedTable:
        rows = [
            table.rows[start_index]._replace(subtree_index=subtree_index_by_row.get(start_index))
            for start_index in top_level_indices
        ]
        return table._replace(rows=[*rows, table.rows[-1]])

    subtree_tables = {
        page.group_rows[start_index].name: [
            table._replace(rows=table.rows[start_index:end_index]) for table in tables.values()
        ]
        for start_index, end_index in subtree_ranges
    }
    return CollapsedTables({name: select_top_level_rows(table) for name, table in tables.items()}, subtree_tables)


def build_user_table(page: Page) -> FormattedTable | None:
    """Return the user table of `page`, or None if it has no users."""
    if not page.user_rows:
        return None
    return _build_formatted_table("User", PAGE_USAGE_COLUMNS, page.user_rows, page)


def build_project_table(page: Page) -> FormattedTable | None:
    """Return the project table of `page`, or None if no job has a project."""
    if not any(page_row.name for page_row in page.project_rows):
        return None
    return _build_formatted_table(
        "Project",
        PAGE_USAGE_COLUMNS,
        [page_row._replace(name=page_row.name or "(no project)") for page_row in page.project_rows],
        page,
    )


def build_award_table(page: Page) -> FormattedTable | None:
    """Return the award table of `page`, or None if it has no awards."""
    if not page.burn_downs:
        return None
    rows = [
        _format_award_row(burn_down.budget_row, page.heading.currency) for burn_down in sort_awards_by_relevance(page)
    ]
    columns: Sequence[Column] = _AWARD_COLUMNS
    if any(is_cost_award(burn_down.budget_row) for burn_down in page.burn_downs):
        columns = list(map(_apply_currency_precision, _AWARD_COLUMNS))
    displayed_columns = select_informative_columns(columns, rows)
    formatted_rows = [FormattedRow(format_award_group(row), _format_row_cells(row, displayed_columns)) for row in rows]
    return FormattedTable("Group", [str(column.heading) for column in displayed_columns], formatted_rows)


def _apply_currency_precision(column: Column) -> Column:
    return column._replace(format_spec="z,.2f") if column.format_spec == AUTO_PRECISION else column


def _format_award_row(budget_row: Row, currency: str) -> Row:
    date_texts = {key: format(budget_row[key], _DATE_FORMAT) for key in ("start", "end") if budget_row[key]}
    exhaustion_text = format_exhaustion_date(budget_row, _DATE_FORMAT)
    if not exhaustion_text and budget_row["remaining"] is not None:
        exhaustion_text = "lasts"
    return budget_row | date_texts | {"runs_out": exhaustion_text, "unit": format_award_unit(budget_row, currency)}


def build_usage_page_table(page: Page) -> FormattedTable | None:
    """Return the display table of `usage` with its own formats, or None if `page` is a page of `report`."""
    if not page.usage_table:
        return None
    name_column, *value_columns = [column for column in page.usage_table.columns if column.heading]

    def format_cell(row: Row, column: Column) -> str:
        return format_page_cell(row[column.key], column) if column.key in row else ""

    def format_row(row: Row) -> FormattedRow:
        return FormattedRow(
            format_cell(row, name_column),
            [format_cell(row, column) for column in value_columns],
            1 + row.get(INDENT_KEY, 0),
        )

    rows = list(map(format_row, page.usage_table.rows))
    if page.usage_table.total:
        rows.append(format_row(page.usage_table.total)._replace(is_total=True))
    return FormattedTable(str(name_column.heading), [str(column.heading) for column in value_columns], rows)
