"""Compute the quotas that a page compares usage with.

A `group_names` parameter holds the groups of one page. An empty sequence selects the whole pool.
"""

from collections.abc import Sequence

import numpy as np

from userprio.commands.pages.tables import UsageTables
from userprio.commands.report.command import (
    OWN_SCOPE,
    QUOTA_METRICS,
    QUOTA_REPORT_FORMATTERS,
    QuotaReportBuilder,
    apply_quota_columns,
    is_row_displayed,
    list_row_scopes,
)
from userprio.commands.report.entitlement import HourlyQuotaUsage, QuotaUsage
from userprio.core.arrays import UNKNOWN, divide_or_default
from userprio.core.metric import Metric
from userprio.core.periods import (
    HOUR,
    Period,
    merge_periods,
)
from userprio.core.report import Report, Row
from userprio.query.assumptions import build_grouping_assumption_notes
from userprio.query.config_history import load_config_history
from userprio.query.context import ReportContext, build_period_facts, build_period_fields
from userprio.query.coverage_notes import build_coverage_notes, build_coverage_warnings

_NO_QUOTAS_NOTE = "No configuration is stored, so there are no quotas to set use against; give one with --config."


def has_known_quotas(context: ReportContext, period: Period) -> bool:
    """Return whether a configuration or a snapshot gives the quotas throughout `period`."""
    config_history = load_config_history(context.negotiator, period, context.override, should_infer_tree=False)
    return all(interval.is_configured or interval.reported_quotas for interval in config_history)


class PageQuotas:
    """The quota metrics and series of every group, computed in one pass over the hours."""

    def __init__(self, context: ReportContext, report_period: Period, boundaries: Sequence[int]) -> None:
        self._report_builder = QuotaReportBuilder(context, report_period)
        self._hourly_reader, self._data_period = (
            self._report_builder.hourly_reader,
            report_period.intersect(context.data_period),
        )
        self.tree = self._hourly_reader.group_index.tree
        self._boundaries = np.array(boundaries)
        self._entitled_slot_seconds, self._lifetime_seconds = np.zeros(
            (2, self._hourly_reader.group_index.row_count, len(boundaries) - 1)
        )
        self._report_builder.aggregate_usage(None, self._accumulate_hours)
        self._quota_usage = self._report_builder.usage_by_interval[report_period]
        self.override_notes = self._report_builder.override_notes

    def _accumulate_hours(self, hourly_usage: HourlyQuotaUsage) -> None:
        """Distribute each hour of `hourly_usage` over the chart intervals that it overlaps."""
        start_times, end_times = (
            hourly_usage.start_times.clip(*self._data_period),
            (hourly_usage.start_times + HOUR).clip(*self._data_period),
        )
        start_index, end_index = (
            self._boundaries.searchsorted(start_times[0], "right") - 1,
            self._boundaries.searchsorted(end_times[-1]),
        )
        overlap_seconds = np.diff(
            self._boundaries[start_index : end_index + 1].clip(start_times[:, None], end_times[:, None])
        )
        overlap_fractions = overlap_seconds / (end_times - start_times)[:, None]
        self._entitled_slot_seconds[:, start_index:end_index] += hourly_usage.entitled_slot_seconds @ overlap_fractions
        self._lifetime_seconds[:, start_index:end_index] += hourly_usage.lifetime_seconds @ overlap_fractions

    def _get_row_indices(self, group_names: Sequence[str]) -> list[int]:
        return [self._hourly_reader.group_index.get_direct_usage_row(group_name) for group_name in group_names] or [0]

    def build_report(
        self, group_names: Sequence[str], depth: int | None, selected_metrics: Sequence[Metric[QuotaUsage]]
    ) -> Report:
        """Return the quota report of `group_names`, down to `depth`."""
        return self._report_builder.build_report(group_names, depth, selected_metrics)

    def compute_metrics(self, group_names: Sequence[str]) -> Row:
        """Return the combined metrics of `report` for the subtrees of `group_names`."""
        row_indices = self._get_row_indices(group_names)
        totals = QuotaUsage._make(column[row_indices].sum(keepdims=True) for column in self._quota_usage)
        # `demand_known_seconds` is elapsed time, which does not sum over groups.
        totals = totals._replace(
            demand_known_seconds=self._quota_usage.demand_known_seconds[row_indices].max(keepdims=True)
        )
        return {metric.key: metric.compute_values(totals)[0] for metric in QUOTA_METRICS}

    def compute_quota_series(self, group_names: Sequence[str]) -> list[float]:
        """Return the combined quota of `group_names` in each interval, in slots."""
        row_indices = self._get_row_indices(group_names)
        quota_slots = divide_or_default(
            self._entitled_slot_seconds[row_indices].sum(axis=0),
            self._lifetime_seconds[row_indices].max(axis=0),
            UNKNOWN,
        )
        return list(quota_slots.tolist())

    def find_missing_periods(self, group_names: Sequence[str]) -> list[Period]:
        """Return the periods in which records of `group_names` may be missing."""
        row_indices = self._get_row_indices(group_names)
        relevant_gaps = [
            gap for gap in self._hourly_reader.missing_coverage if np.isin(row_indices, gap.row_indices).any()
        ]
        return merge_periods(subperiod for gap in relevant_gaps for subperiod in gap.periods)


class NullPageQuotas:
    """The substitute for `PageQuotas` when no configuration is stored."""

    def __init__(self, context: ReportContext, report_period: Period, usage_tables: UsageTables) -> None:
        self._context, self._report_period, self._usage_tables = context, report_period, usage_tables
        self.tree = usage_tables.tree
        self.override_notes: list[str] = []

    def build_report(
        self, group_names: Sequence[str], depth: int | None, selected_metrics: Sequence[Metric[QuotaUsage]]
    ) -> Report:
        """Return the report of `group_names` down to `depth`, with every metric but `used_hours` unknown."""
        context, report_period = self._context, self._report_period
        period_fields, unknown_metrics = (
            build_period_fields(report_period, context.zone),
            dict.fromkeys(metric.key for metric in QUOTA_METRICS),
        )
        rows = []
        for group_name, scope in list_row_scopes(self.tree, group_names, depth):
            if scope == OWN_SCOPE:
                metrics = self._usage_tables.get_direct_metrics(group_name)
            else:
                metrics = self._usage_tables.get_subtree_metrics(group_name)
            known_values = {"used_hours": metrics["slot_hours"], "scope": scope}
            rows.append({"group": group_name} | period_fields | unknown_metrics | known_values)
        report = Report(
            f"Use, {context.format_period_name(report_period)}, in slot hours, each group with its subtree",
            [],
            [row for row in rows if is_row_displayed(row, group_names)],
            build_period_facts(report_period, context.zone),
            [
                *build_coverage_notes(context.coverage, report_period, context.zone),
                *context.build_site_notes(report_period, group_names),
                *build_grouping_assumption_notes(context, report_period.intersect(context.data_period).start),
                _NO_QUOTAS_NOTE,
            ],
            build_coverage_warnings(context.coverage, report_period, context.zone) + context.build_site_warnings(),
            is_tree=True,
            formatters=QUOTA_REPORT_FORMATTERS,
        )
        return apply_quota_columns(report, None, selected_metrics)

    def compute_metrics(self, group_names: Sequence[str]) -> Row:
        """Return no metrics."""
        return {}

    def compute_quota_series(self, group_names: Sequence[str]) -> Sequence[float]:
        """Return an empty series."""
        return ()

    def find_missing_periods(self, group_names: Sequence[str]) -> list[Period]:
        """Return the missing periods of the whole pool."""
        return self._context.coverage.find_pool_missing_periods()
