"""The `usage` display table: its columns, and its rows as a flat list, the group tree or dimensions nested in it."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from userprio.commands.usage.rows import (
    BEFORE_KEY_PREFIX,
    CHANGE_KEY_PREFIX,
    MetricColumns,
    ReportLayout,
    UsageRows,
    get_row_comparability,
)
from userprio.core.arrays import Ints, Mask, concat_tables, is_known, keep_where, take_items, take_rows
from userprio.core.groups import NO_GROUP_LABEL, ROOT_GROUP, WHOLE_POOL_LABEL
from userprio.core.periods import Period
from userprio.core.report import INDENT_KEY, Column, ColumnarRows, Row
from userprio.query.aggregation import GROUP_DIMENSION, CellIndex, GroupKey, UsageBreakdown
from userprio.query.context import ReportContext
from userprio.query.filters import UsageFilter
from userprio.query.metrics import SLOT_HOURS_METRIC, UsageMetric
from userprio.query.usage_reader import UsageResult

DIRECT_SLOT_HOURS_KEY = "own_slot_hours"
_FILTERED_TOTAL_LABEL = "All chosen"


_REQUIRED_METRIC_KEYS = ("slot_hours", "accountant_hours", "difference_hours")
_LEADING_METRIC_KEYS = ("jobs", *_REQUIRED_METRIC_KEYS, "cost")
"""The metrics that are displayed even if all their values are 0."""
_OPTIONAL_METRIC_KEYS = (
    *("resets", "share", DIRECT_SLOT_HOURS_KEY, "core_hours", "gpu_hours", "cpu_efficiency", "memory_efficiency"),
    *("wasted_slot_hours", "failed_slot_hours", "memory_gb_hours", "wall_hours"),
)
_HIGH_PRIORITY_KEYS = (CHANGE_KEY_PREFIX + "jobs", CHANGE_KEY_PREFIX + "cost", "jobs", "cost")
"""The optional columns that are dropped last, in the order in which they are dropped."""


class LabelColumn(NamedTuple):
    """A column that identifies the rows."""

    heading: str
    values: list[object]


class DisplayRows(NamedTuple):
    """The rows of the display table, including subtotals."""

    interval_index: Ints
    label_columns: list[LabelColumn]
    indent_levels: Ints
    metric_columns: MetricColumns
    needs_total: bool = True
    """False if one of the rows already is the total of its interval."""


def build_display_rows(
    usage: UsageResult, layout: ReportLayout, usage_rows: UsageRows, usage_filter: UsageFilter
) -> DisplayRows:
    """Arrange `usage_rows` as a tree, as nested rows or as a flat list, depending on `layout`."""
    if layout.is_tree:
        return _build_tree_rows(usage.breakdown, usage_rows, usage_filter)
    if len(layout.dimensions) > 1 and layout.dimensions[0] == GROUP_DIMENSION and layout.row_limit is None:
        return _build_nested_rows(usage, layout, usage_rows, usage_filter)
    return _build_flat_rows(usage.breakdown, usage_rows, usage_filter)


def _build_flat_rows(breakdown: UsageBreakdown, usage_rows: UsageRows, usage_filter: UsageFilter) -> DisplayRows:
    rows = usage_rows.cells
    label_columns = []
    for dimension in breakdown.dimensions:
        key_labels = breakdown.get_dimension_values(dimension)
        if dimension == GROUP_DIMENSION:
            key_labels = _rename_root(_get_root_label(usage_filter), key_labels)
        label_columns.append(LabelColumn(_format_dimension_heading(dimension), take_items(key_labels, rows.key_id)))
    return DisplayRows(
        rows.interval_index, label_columns, np.zeros(len(rows.key_id), np.int64), usage_rows.direct_metrics
    )


def _build_tree_rows(breakdown: UsageBreakdown, usage_rows: UsageRows, usage_filter: UsageFilter) -> DisplayRows:
    """Return a row with the subtree metrics of each group, and a last row with the root's direct usage."""
    rows = usage_rows.cells
    is_root = rows.key_id == breakdown.get_group_key_id(ROOT_GROUP)
    if usage_filter.group_names:  # As a value of `--group`, the root selects only the jobs in no group.
        subtree_indices, no_group_indices = np.flatnonzero(~is_root), np.flatnonzero(is_root)
    else:
        has_usage = breakdown.find_rows_with_usage().find_indices(rows) >= 0
        subtree_indices = np.arange(len(is_root))
        no_group_indices = np.flatnonzero(is_root & has_usage & (~is_root).any())

    key_labels = _rename_root(_get_total_label(usage_filter), breakdown.get_dimension_values(GROUP_DIMENSION))
    subtree_key_ids = rows.key_id[subtree_indices]
    labels = take_items(key_labels, subtree_key_ids) + [NO_GROUP_LABEL] * len(no_group_indices)
    depths = np.concatenate([_get_key_depths(breakdown)[subtree_key_ids], np.ones(len(no_group_indices), np.int64)])
    metric_columns = {
        key: np.concatenate([usage_rows.subtree_metrics[key][subtree_indices], direct_values[no_group_indices]])
        for key, direct_values in usage_rows.direct_metrics.items()
    }
    row_indices = np.concatenate([subtree_indices, no_group_indices])
    metric_columns |= _build_direct_hours_column(usage_rows, row_indices, ~is_root[row_indices])

    needs_total = len(usage_filter.group_names) > 1 or bool((rows.key_id == breakdown.not_kept_key_id).any())
    label_column = LabelColumn(_format_dimension_heading(GROUP_DIMENSION), labels)
    display_rows = DisplayRows(rows.interval_index[row_indices], [label_column], depths, metric_columns, needs_total)
    return _sort_display_rows(display_rows, np.argsort(display_rows.interval_index, kind="stable"))


def _build_direct_hours_column(usage_rows: UsageRows, row_indices: Ints, is_group: Mask) -> MetricColumns:
    """Return a column of direct slot hours if any group has usage both directly and in its subgroups."""
    if SLOT_HOURS_METRIC.key not in usage_rows.direct_metrics:
        return {}
    direct_hours = usage_rows.direct_metrics[SLOT_HOURS_METRIC.key][row_indices]
    subtree_hours = usage_rows.subtree_metrics[SLOT_HOURS_METRIC.key][row_indices]
    if not (is_group & (direct_hours > 0) & (direct_hours < subtree_hours)).any():
        return {}
    return {DIRECT_SLOT_HOURS_KEY: keep_where(direct_hours, is_group)}


def _build_nested_rows(
    usage: UsageResult, layout: ReportLayout, usage_rows: UsageRows, usage_filter: UsageFilter
) -> DisplayRows:
    """Return for each group a row with its subtree's subtotal, then its detail rows, and then its subgroups."""
    breakdown, detail_rows, key_index = usage.breakdown, usage_rows.cells, usage.breakdown.key_index
    group_rows = breakdown.build_group_rows(usage.group_names_by_interval)
    group_rows = take_rows(group_rows, group_rows.key_id != breakdown.not_kept_key_id)
    group_key_ids = np.array([key_index.intern_key(key[:1]) for key in list(key_index.keys)])
    parent_indices = group_rows.find_indices(CellIndex(detail_rows.interval_index, group_key_ids[detail_rows.key_id]))
    is_displayed = _has_descendant_rows(breakdown, group_rows, parent_indices)
    subtotals = _compute_subtotals(usage, layout, group_rows, group_key_ids.tolist())

    # The root sorts after all groups, and detail rows with no parent (index -1) sort after the root.
    group_count = len(group_rows.key_id)
    is_root = group_rows.key_id == breakdown.get_group_key_id(ROOT_GROUP)
    group_ranks = np.where(is_root, group_count, np.arange(group_count))
    row_ranks = np.concatenate([group_ranks[is_displayed], np.append(group_ranks, group_count + 1)[parent_indices]])
    rows = concat_tables([take_rows(group_rows, is_displayed), detail_rows])
    is_detail_key = np.array([len(key) > 1 for key in key_index.keys])
    key_indent_levels = np.maximum(_get_key_depths(breakdown), 1) + is_detail_key
    key_labels = [_format_nested_label(key, usage_filter) for key in key_index.keys]
    heading = " / ".join(map(_format_dimension_heading, layout.dimensions))
    label_column = LabelColumn(heading, take_items(key_labels, rows.key_id))
    metric_columns = {
        key: np.concatenate([subtotals[key][is_displayed], direct_values])
        for key, direct_values in usage_rows.direct_metrics.items()
    }
    display_rows = DisplayRows(rows.interval_index, [label_column], key_indent_levels[rows.key_id], metric_columns)
    return _sort_display_rows(display_rows, np.lexsort((row_ranks, rows.interval_index)))


def _compute_subtotals(
    usage: UsageResult, layout: ReportLayout, group_rows: CellIndex, group_key_ids: list[int]
) -> MetricColumns:
    """Return the subtree metrics of `group_rows`, but direct metrics for the root, whose subtree is the total."""
    breakdown, comparability = usage.breakdown, get_row_comparability(usage, group_rows)
    direct_metrics = layout.compute_metrics(
        partial(breakdown.aggregate_by_key_mapping, group_rows, group_key_ids), comparability
    )
    subtree_metrics = layout.compute_metrics(
        partial(breakdown.aggregate_subtrees, group_rows, is_group_only=True), comparability
    )
    is_root = group_rows.key_id == breakdown.get_group_key_id(ROOT_GROUP)
    return {key: np.where(is_root, direct_metrics[key], subtree_metrics[key]) for key in direct_metrics}


def _has_descendant_rows(breakdown: UsageBreakdown, group_rows: CellIndex, parent_indices: Ints) -> Mask:
    """Return the mask of the `group_rows` with a detail row in their subtree. For the root, only direct rows count."""
    has_rows = np.zeros(len(group_rows.key_id), bool)
    has_rows[parent_indices[parent_indices >= 0]] = True
    group_names = take_items(breakdown.get_dimension_values(GROUP_DIMENSION), group_rows.key_id)
    cells = list(zip(group_rows.interval_index.tolist(), group_names, strict=True))
    row_index_by_cell = {cell: row_index for row_index, cell in enumerate(cells)}
    for row_index in np.flatnonzero(has_rows).tolist():
        interval_index, group_name = cells[row_index]
        for ancestor in breakdown.tree.resolve_group(group_name).ancestors[1:]:
            if (interval_index, ancestor.name) in row_index_by_cell:
                has_rows[row_index_by_cell[interval_index, ancestor.name]] = True
    return has_rows


def _format_nested_label(key: GroupKey, usage_filter: UsageFilter) -> str:
    group_name, *detail_values = (value for _, value in key)
    if detail_values:
        return " / ".join("(undefined)" if value is None else str(value) for value in detail_values)
    return _get_root_label(usage_filter) if group_name == ROOT_GROUP else str(group_name)


def _rename_root(root_label: str, group_names: list[str]) -> list[str]:
    return [root_label if group_name == ROOT_GROUP else group_name for group_name in group_names]


def _get_total_label(usage_filter: UsageFilter) -> str:
    is_filtered = usage_filter.user_names or usage_filter.constraints or usage_filter.is_uncharged
    return _FILTERED_TOTAL_LABEL if is_filtered else WHOLE_POOL_LABEL


def _get_root_label(usage_filter: UsageFilter) -> str:
    """Return the label of the root's direct usage, which at depth 0 includes every group."""
    if usage_filter.max_depth == 0 and not usage_filter.group_names:
        return _get_total_label(usage_filter)
    return NO_GROUP_LABEL


def _get_key_depths(breakdown: UsageBreakdown) -> Ints:
    """Return the depth of each key's group, or the root's depth for a key with no group."""
    return np.array([(group or breakdown.tree.root).depth for group in breakdown.get_key_groups()], np.int64)


def _sort_display_rows(display_rows: DisplayRows, sort_order: Ints) -> DisplayRows:
    """Return `display_rows` in `sort_order`, with indentation reduced so that the lowest level is 0."""
    if not len(sort_order):
        return display_rows
    return DisplayRows(
        display_rows.interval_index[sort_order],
        [column._replace(values=take_items(column.values, sort_order)) for column in display_rows.label_columns],
        display_rows.indent_levels[sort_order] - display_rows.indent_levels.min(),
        {key: column[sort_order] for key, column in display_rows.metric_columns.items()},
        display_rows.needs_total,
    )


def _format_dimension_heading(dimension: str) -> str:
    is_lowercase_word = dimension.islower() and dimension.isalpha()
    return dimension.capitalize() if is_lowercase_word else dimension


class UsageView(NamedTuple):
    """The display table of a usage report."""

    table: ColumnarRows
    total_row: Row | None
    unknown_metrics: list[UsageMetric]
    """The metrics that are unknown for all of the report's usage."""


def build_usage_view(
    context: ReportContext,
    usage: UsageResult,
    layout: ReportLayout,
    usage_rows: UsageRows,
    usage_filter: UsageFilter,
    has_explicit_columns: bool,
) -> UsageView:
    """Return the display table of `usage_rows`. With `has_explicit_columns`, it has every metric of `layout`."""
    display_rows = build_display_rows(usage, layout, usage_rows, usage_filter)
    labels = display_rows.label_columns
    has_multiple_intervals = len(usage.intervals) - len(usage.comparisons) > 1
    if has_multiple_intervals:
        start_labels = [_format_interval_start(context, interval) for interval in usage.intervals]
        labels = [LabelColumn("From", take_items(start_labels, display_rows.interval_index)), *labels]
    label_columns = [Column(f"label {index}", label.heading) for index, label in enumerate(labels)]
    values_by_key: dict[str, object] = {
        column.key: label.values for column, label in zip(label_columns, labels, strict=True)
    }
    values_by_key |= {INDENT_KEY: display_rows.indent_levels.tolist(), **display_rows.metric_columns}

    supported_metrics = [metric for metric in layout.metrics if metric.heading]
    unknown_metrics = [metric for metric in supported_metrics if _is_metric_unknown(metric, usage_rows.total_metrics)]
    if has_explicit_columns:
        metric_columns = [column for metric in supported_metrics for column in layout.build_metric_columns(metric)]
    else:
        known_metrics = [metric for metric in supported_metrics if metric not in unknown_metrics]
        metric_columns = _select_default_columns(known_metrics, layout, display_rows.metric_columns)
    total_row = None
    if display_rows.needs_total or has_multiple_intervals:
        total_row = {label_columns[0].key: "Total"} | usage_rows.build_total_row(metric_columns)
    table = ColumnarRows([*label_columns, *metric_columns, Column(INDENT_KEY)], values_by_key)
    has_usage = len(usage.breakdown.find_rows_with_usage().key_id) > 0
    return UsageView(table, total_row, unknown_metrics if has_usage else [])


def _format_interval_start(context: ReportContext, interval: Period) -> str:
    """Return the name of `interval`, without the months of a fiscal year, or else its start."""
    return context.format_period_name(interval).removeprefix("the ").partition(" to ")[0].partition(", ")[0]


def _is_metric_unknown(metric: UsageMetric, total_metrics: MetricColumns) -> bool:
    """Return whether the total of `metric` is unknown. Rows cannot show this, because a row with no usage has 0."""
    column_keys = (metric.key, BEFORE_KEY_PREFIX + metric.key)
    return not any(is_known(total_metrics[key]).any() for key in column_keys if key in total_metrics)


def _select_default_columns(
    metrics: Sequence[UsageMetric], layout: ReportLayout, values_by_key: MetricColumns
) -> list[Column]:
    """Return the columns of the informative `metrics`, marking those that a narrow terminal may drop."""
    columns_by_key = {metric.key: layout.build_metric_columns(metric) for metric in metrics}
    if DIRECT_SLOT_HOURS_KEY in values_by_key:
        columns_by_key[DIRECT_SLOT_HOURS_KEY] = [
            Column(DIRECT_SLOT_HOURS_KEY, "Own slot h", SLOT_HOURS_METRIC.format_spec)
        ]
    sort_keys = [layout.sort_metric.key] if layout.sort_metric else []
    optional_keys = [
        key for key in _OPTIONAL_METRIC_KEYS if key in columns_by_key and _is_informative_metric(key, values_by_key)
    ]
    columns = []
    for key in dict.fromkeys([*_LEADING_METRIC_KEYS, *sort_keys, *optional_keys]):
        if key in (*_REQUIRED_METRIC_KEYS, *sort_keys):
            columns += columns_by_key.get(key, [])
        else:
            columns += [_mark_column_optional(column, key) for column in columns_by_key.get(key, [])]
    return columns


def _is_informative_metric(metric_key: str, values_by_key: MetricColumns) -> bool:
    """Return whether the column `metric_key` is nonzero, and is not a duplicate of the slot hours."""
    values = values_by_key[metric_key]
    is_duplicate = metric_key in ("core_hours", "wall_hours") and np.array_equal(
        values, values_by_key[SLOT_HOURS_METRIC.key]
    )
    return bool(np.nansum(values)) and not is_duplicate


def _mark_column_optional(column: Column, metric_key: str) -> Column:
    """Return `column` with a drop group.

    The columns of a metric are dropped together, except the changes in jobs and in cost, which are dropped earlier.
    """
    drop_group = column.key if column.key in _HIGH_PRIORITY_KEYS else metric_key
    if drop_group in _HIGH_PRIORITY_KEYS:
        return column._replace(drop_group=drop_group, drop_priority=-1 - _HIGH_PRIORITY_KEYS.index(drop_group))
    return column._replace(drop_group=drop_group)
