"""Compute the usage metrics in a page's tables of groups, users and projects.

A `group_names` parameter holds the groups of one page. An empty sequence selects the whole pool.
"""

from collections.abc import Callable, Sequence

from userprio.commands.pages.aggregation import UsageAggregator
from userprio.commands.pages.model import ComparisonPeriod, PageTableRow
from userprio.core.periods import (
    Period,
)
from userprio.core.report import Row
from userprio.core.text import format_count
from userprio.query.aggregation import GROUP_DIMENSION
from userprio.query.comparison import ComparisonKind
from userprio.query.context import ReportContext
from userprio.query.filters import UsageFilter
from userprio.query.metrics import USAGE_METRICS, WAIT_METRICS, build_partial_metric_notes
from userprio.query.usage_reader import UsageReader

_TABLE_DIMENSIONS = (GROUP_DIMENSION, "user", "ProjectName")
USER_DIMENSION_INDEX, PROJECT_DIMENSION_INDEX = 1, 2
"""Indices into `_TABLE_DIMENSIONS`."""
_EMPTY_METRICS: Row = dict.fromkeys(metric.key for metric in USAGE_METRICS) | {"jobs": 0, "slot_hours": 0.0}
_REMAINDER_LABEL = "\0"
"""The label of the values that share the last row. No name equals it."""


class UsageTables:
    """The metrics of groups, users and projects, with waits and the change from the previous period."""

    def __init__(
        self, context: ReportContext, requested_period: Period, report_period: Period, group_names: Sequence[str]
    ) -> None:
        reader = UsageReader(context, UsageFilter(_TABLE_DIMENSIONS, group_names=group_names))
        # The last job ends exactly at the end of an open `report_period`. Count it as `usage` does.
        current_period = requested_period.intersect(reader.stored_period)
        self._current_usage = UsageAggregator(reader.load_intervals(report_period, [current_period]))
        # Each table with waits sorts them again, so only the group table has them.
        wait_reader = UsageReader(
            context, UsageFilter([GROUP_DIMENSION], group_names=group_names), is_slot_time_only=True
        )
        self._wait_usage = UsageAggregator(
            wait_reader.load_intervals(report_period, [current_period], should_load_waits=True)
        )
        self.tree = self._current_usage.usage_result.breakdown.tree

        [comparison] = reader.build_comparisons([report_period], ComparisonKind.PREVIOUS)
        self._previous_usage, self.comparison_period = None, None
        if reader.assess_comparisons([comparison]).is_comparable.all():
            _, earlier_period, whole_earlier_period = comparison
            earlier_reader = UsageReader(context, UsageFilter(_TABLE_DIMENSIONS), is_slot_time_only=True)
            self._previous_usage = UsageAggregator(earlier_reader.load_intervals(earlier_period, [earlier_period]))
            self.comparison_period = ComparisonPeriod(
                context.format_period_name(whole_earlier_period),
                context.calendar.find_unit(whole_earlier_period),
                is_partial=earlier_period != whole_earlier_period,
            )

    def compute_total_metrics(self, group_names: Sequence[str]) -> Row:
        """Return the combined metrics of the subtrees of `group_names`."""
        return self._collect_metrics(lambda aggregator: aggregator.compute_total_metrics(group_names))

    def get_subtree_metrics(self, group_name: str) -> Row:
        """Return the metrics of `group_name` including its subgroups."""
        return self._collect_metrics(lambda aggregator: aggregator.get_subtree_metrics(group_name))

    def has_direct_usage(self, group_name: str) -> bool:
        """Return whether `group_name` has usage outside its subgroups."""
        return _has_usage(self._current_usage.get_direct_metrics(group_name) or _EMPTY_METRICS)

    def get_direct_metrics(self, group_name: str) -> Row:
        """Return the metrics of `group_name` excluding its subgroups."""
        return self._collect_metrics(lambda aggregator: aggregator.get_direct_metrics(group_name))

    def _collect_metrics(self, select_metrics: Callable[[UsageAggregator], Row | None]) -> Row:
        """Apply `select_metrics` to the current usage, the waits and the previous usage, and merge the results."""
        wait_metrics = select_metrics(self._wait_usage) or _EMPTY_METRICS
        current_metrics = (select_metrics(self._current_usage) or _EMPTY_METRICS) | {
            metric.key: wait_metrics[metric.key] for metric in WAIT_METRICS
        }
        previous_metrics = select_metrics(self._previous_usage) if self._previous_usage else None
        return _add_relative_change(current_metrics, previous_metrics)

    def build_ranked_rows(
        self, group_names: Sequence[str], dimension_index: int, noun: str, max_rows: int | None
    ) -> list[PageTableRow]:
        """Return a row for each value of dimension `dimension_index` in `group_names`, by descending slot hours.

        If several values remain after `max_rows`, they share one row, whose name is their count with `noun`.
        """
        labels = self._current_usage.select_key_labels(group_names, dimension_index)
        metrics_by_name = {
            name: metrics
            for name, metrics in self._current_usage.compute_metrics_by_label(labels).items()
            if _has_usage(metrics)
        }
        previous_metrics_by_name = (
            self._previous_usage.compute_metrics_by_label(
                self._previous_usage.select_key_labels(group_names, dimension_index)
            )
            if self._previous_usage
            else {}
        )
        ranked_names = sorted(metrics_by_name, key=lambda name: (-metrics_by_name[name]["slot_hours"], name))
        remaining_names: set[str] = set()
        if max_rows and len(ranked_names) > max_rows + 1:
            ranked_names, remaining_names = ranked_names[:max_rows], set(ranked_names[max_rows:])
        rows = [
            PageTableRow(name, _add_relative_change(metrics_by_name[name], previous_metrics_by_name.get(name)))
            for name in ranked_names
        ]
        if remaining_names:
            remainder_labels: dict[str | None, str] = dict.fromkeys(remaining_names, _REMAINDER_LABEL)
            remainder_metrics = self._current_usage.compute_metrics_by_label(
                [remainder_labels.get(label) for label in labels]
            )[_REMAINDER_LABEL]
            remainder_name = format_count(len(remaining_names), f"other {noun}")
            rows.append(PageTableRow(f"({remainder_name})", _add_relative_change(remainder_metrics, None)))
        return rows

    def build_partial_metric_notes(self, group_names: Sequence[str]) -> list[str]:
        """Return a note for each metric that is known for only part of the usage of `group_names`."""
        labels, metric_inputs = self._current_usage.usage_result.breakdown.group_by(
            self._current_usage.select_key_labels(group_names)
        )
        if not labels:
            return []
        return build_partial_metric_notes(USAGE_METRICS, metric_inputs)


def _has_usage(metrics: Row) -> bool:
    return bool(metrics["jobs"] or metrics["slot_hours"] or metrics["wall_hours"] or metrics["cost"])


def _add_relative_change(current_metrics: Row, previous_metrics: Row | None) -> Row:
    if not (previous_metrics and previous_metrics["slot_hours"]):
        return current_metrics | {"change": None}
    return current_metrics | {"change": current_metrics["slot_hours"] / previous_metrics["slot_hours"] - 1}
