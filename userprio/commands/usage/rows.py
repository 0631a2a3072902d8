"""The rows and columns of the `usage` report, as CSV, JSON and the Python API return them."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from userprio.core.arrays import UNKNOWN, Floats, coalesce, keep_where, take_items, take_rows
from userprio.core.groups import GroupNode
from userprio.core.metric import convert_column_to_list
from userprio.core.periods import TimeZone, to_local_datetime
from userprio.core.report import Column, ColumnarRows, Row
from userprio.query.aggregation import GROUP_DIMENSION, CellIndex, UsageBreakdown
from userprio.query.comparison import Comparability, ComparisonKind
from userprio.query.metrics import SLOT_HOURS_METRIC, MetricInputs, UsageMetric
from userprio.query.usage_reader import UsageResult

BEFORE_KEY_PREFIX = "before_"
CHANGE_KEY_PREFIX = "change_"
_SUBTREE_KEY_PREFIX = "subtree_"
_METRIC_COLUMN_ORDER = (
    *("jobs", "slot_hours", "core_hours", "gpu_hours", "memory_gb_hours", "wasted_slot_hours", "cpu_efficiency"),
    *("subtree_jobs", "subtree_slot_hours", "subtree_core_hours", "subtree_gpu_hours", "subtree_memory_gb_hours"),
    *("subtree_wasted_slot_hours", "subtree_cpu_efficiency"),
    *("wall_hours", "failed_slot_hours", "memory_efficiency"),
    *("wait_mean_hours", "wait_median_hours", "wait_p90_hours", "share", "cost"),
    *("subtree_wall_hours", "subtree_failed_slot_hours", "subtree_memory_efficiency"),
    *(
        "subtree_wait_mean_hours",
        "subtree_wait_median_hours",
        "subtree_wait_p90_hours",
        "subtree_share",
        "subtree_cost",
    ),
    *("accountant_hours", "difference_hours", "resets"),
    *("subtree_accountant_hours", "subtree_difference_hours", "subtree_resets"),
)
"""The order of the metric columns in CSV and JSON. Append the two keys of a new metric; scripts rely on positions."""

type MetricColumns = dict[str, Floats]
"""Metric values by column key."""


class AggregateFunction(Protocol):
    """Returns the metric inputs of a set of rows, for their own intervals or for the previous ones."""

    def __call__(self, *, is_previous: bool) -> MetricInputs: ...


class ReportLayout(NamedTuple):
    """The options that determine the report's columns and row order."""

    dimensions: Sequence[str]
    metrics: Sequence[UsageMetric]
    sort_metric: UsageMetric | None
    row_limit: int | None
    comparison_kind: ComparisonKind | None

    @property
    def has_comparison(self) -> bool:
        """Whether each metric is compared with an earlier period."""
        return self.comparison_kind is not None

    @property
    def is_tree(self) -> bool:
        """Whether the rows are the group tree, in depth-first order."""
        return list(self.dimensions) == [GROUP_DIMENSION] and self.row_limit is None

    def compute_metrics(self, aggregate: AggregateFunction, comparability: Comparability) -> MetricColumns:
        """Return each metric and, with a comparison, its previous value and change where they are known."""
        current_inputs = aggregate(is_previous=False)
        columns = {metric.key: metric.compute(current_inputs) for metric in self.metrics}
        if not self.has_comparison:
            return columns
        previous_inputs = aggregate(is_previous=True)
        for metric in self.metrics:
            previous_values = keep_where(metric.compute(previous_inputs), comparability.has_earlier_data)
            columns[BEFORE_KEY_PREFIX + metric.key] = previous_values
            columns[CHANGE_KEY_PREFIX + metric.key] = keep_where(
                columns[metric.key] - previous_values, comparability.is_comparable
            )
        return columns

    def build_metric_columns(self, metric: UsageMetric, prefix: str = "") -> list[Column]:
        """Return the column of `metric`, followed by its comparison columns. Each key starts with `prefix`."""
        value_column = Column(prefix + metric.key, metric.heading, metric.format_spec)
        if not self.has_comparison:
            return [value_column]
        signed_format = ("+" if metric.column.is_integer else "+z") + metric.format_spec.lstrip("+z")
        return [
            value_column,
            Column(prefix + BEFORE_KEY_PREFIX + metric.key, metric.heading and "before", metric.format_spec),
            Column(prefix + CHANGE_KEY_PREFIX + metric.key, metric.heading and "change", signed_format),
        ]

    def build_columns(self) -> list[Column]:
        """Return the columns of CSV and JSON."""
        has_groups = GROUP_DIMENSION in self.dimensions
        prefixes = ("", _SUBTREE_KEY_PREFIX) if has_groups else ("",)
        columns_by_key = {
            prefix + metric.key: self.build_metric_columns(metric, prefix)
            for prefix, metric in itertools.product(prefixes, self.metrics)
        }
        columns = [*(Column(dimension, dimension) for dimension in self.dimensions), Column("start"), Column("end")]
        for key in sorted(columns_by_key, key=_METRIC_COLUMN_ORDER.index):
            columns += columns_by_key[key]
        if has_groups:
            columns += [Column("parent"), Column("depth", format_spec="d")]
        return columns


class UsageRows(NamedTuple):
    """The report's rows in output order, with their metrics."""

    cells: CellIndex
    direct_metrics: MetricColumns
    """The metrics of each row, excluding subgroups."""
    subtree_metrics: MetricColumns
    total_metrics: MetricColumns

    def build_total_row(self, columns: Sequence[Column]) -> Row:
        """Return the total of each of `columns` that has one."""
        return {
            column.key: convert_column_to_list(self.total_metrics[column.key], column.is_integer)[0]
            for column in columns
            if column.key in self.total_metrics
        }


def build_usage_rows(usage: UsageResult, layout: ReportLayout) -> UsageRows:
    """Select and sort the rows of `usage`, and compute the metrics of `layout` for them."""
    breakdown = usage.breakdown
    rows = _select_rows(usage, layout)
    comparability = get_row_comparability(usage, rows)
    total_comparability = take_rows(usage.comparability, np.array([-1]))
    with ThreadPoolExecutor(1) as executor:  # The total sorts every wait again, during which numpy releases the GIL.
        total_future = executor.submit(layout.compute_metrics, breakdown.aggregate_total, total_comparability)
        direct_metrics = layout.compute_metrics(partial(breakdown.aggregate_rows, rows), comparability)
        subtree_metrics = _compute_subtree_metrics(breakdown, layout, rows, comparability)
    return UsageRows(rows, direct_metrics, subtree_metrics, total_future.result())


def get_row_comparability(usage: UsageResult, rows: CellIndex) -> Comparability:
    """Return the comparability of the interval of each of `rows`."""
    if not usage.comparisons:
        return usage.comparability
    return take_rows(usage.comparability, rows.interval_index - len(usage.comparisons))


def build_usage_table(usage: UsageResult, layout: ReportLayout, usage_rows: UsageRows, zone: TimeZone) -> ColumnarRows:
    """Return `usage_rows` with all the columns of `layout`, and with times in `zone`."""
    breakdown, rows = usage.breakdown, usage_rows.cells
    values_by_key: dict[str, Any] = usage_rows.direct_metrics | {
        _SUBTREE_KEY_PREFIX + key: column for key, column in usage_rows.subtree_metrics.items()
    }
    for dimension in layout.dimensions:
        values_by_key[dimension] = take_items(breakdown.get_dimension_values(dimension), rows.key_id)
    start_times = [to_local_datetime(interval.start, zone) for interval in usage.intervals]
    end_times = [to_local_datetime(interval.end, zone) for interval in usage.intervals]
    values_by_key["start"] = take_items(start_times, rows.interval_index)
    values_by_key["end"] = take_items(end_times, rows.interval_index)
    if GROUP_DIMENSION in layout.dimensions:
        parent_names, depths = zip(*map(_get_parent_and_depth, breakdown.get_key_groups()), strict=True)
        values_by_key["parent"] = take_items(parent_names, rows.key_id)
        values_by_key["depth"] = np.array(depths, float)[rows.key_id]
    return ColumnarRows(layout.build_columns(), values_by_key)


def _select_rows(usage: UsageResult, layout: ReportLayout) -> CellIndex:
    breakdown = usage.breakdown
    if not layout.is_tree:
        sort_metric = layout.sort_metric or SLOT_HOURS_METRIC
        return breakdown.sort_rows_descending(breakdown.find_rows_with_usage(), sort_metric, layout.row_limit)
    rows = breakdown.build_group_rows(usage.group_names_by_interval)
    return _sort_siblings(layout.sort_metric, rows, breakdown) if layout.sort_metric else rows


def _compute_subtree_metrics(
    breakdown: UsageBreakdown, layout: ReportLayout, rows: CellIndex, comparability: Comparability
) -> MetricColumns:
    """Return the metrics of `rows` including subgroups. They are unknown for the "(other)" row."""
    if GROUP_DIMENSION not in layout.dimensions:
        return {}
    columns = layout.compute_metrics(partial(breakdown.aggregate_subtrees, rows), comparability)
    if layout.row_limit is None:
        return columns
    return {key: keep_where(column, rows.key_id != breakdown.other_key_id) for key, column in columns.items()}


def _sort_siblings(metric: UsageMetric, rows: CellIndex, breakdown: UsageBreakdown) -> CellIndex:
    """Return the tree `rows` with each group's children in descending order of their subtree's `metric`."""
    negated_values = (-coalesce(metric.compute(breakdown.aggregate_subtrees(rows)), -np.inf)).tolist()
    interval_indices, groups = rows.interval_index.tolist(), take_items(breakdown.get_key_groups(), rows.key_id)
    row_index_by_cell = {cell: row_index for row_index, cell in enumerate(zip(interval_indices, groups, strict=True))}

    def get_sort_key(row_index: int) -> tuple[Any, ...]:
        interval_index, group = interval_indices[row_index], groups[row_index]
        if group is None:  # The "(not kept)" row is last in its interval.
            return interval_index, True, []
        path_cells = [(interval_index, ancestor) for ancestor in group.path]
        path_indices = [row_index_by_cell[cell] for cell in path_cells if cell in row_index_by_cell]
        return interval_index, False, [(negated_values[index], index) for index in path_indices]

    return take_rows(rows, np.array(sorted(range(len(groups)), key=get_sort_key), np.int64))


def _get_parent_and_depth(group: GroupNode | None) -> tuple[str | None, float]:
    if group is None:
        return None, UNKNOWN
    if group.parent is None:
        return None, group.depth
    return group.parent.name, group.depth
