"""Builds the quota report, which compares each group's quota with its usage over a period, and its notes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Unpack

import numpy as np

from userprio.commands.report.entitlement import HourlyQuotaUsage, QuotaUsage
from userprio.commands.report.hourly import HourlyQuotaReader
from userprio.condor.config.loader import read_config_override
from userprio.core.arguments import PoolSizeOverride, normalize_names, parse_absolute_pool_size, split_name_list
from userprio.core.errors import CallError, NoDataError
from userprio.core.groups import ROOT_GROUP, WHOLE_POOL_LABEL, GroupTree, format_group_label
from userprio.core.metric import Metric, select_columns_by_key
from userprio.core.negotiator.allocation import compute_min_pool_size
from userprio.core.negotiator.overrides import ConfigOverride, format_knob_changes, format_quota_changes
from userprio.core.periods import HOUR, Period, get_time_zone_name
from userprio.core.report import Column, Formatter, Report, Row, TextLayout
from userprio.core.text import format_list, format_number
from userprio.output.prometheus import MetricSpec, render_metrics, render_unlabeled_metrics
from userprio.query.assumptions import build_assumption_notes
from userprio.query.config_history import load_config_interval_at
from userprio.query.context import (
    KnobAssignments,
    ReportContext,
    ReportOptions,
    StringListArgument,
    build_empty_period_facts,
    build_period_facts,
    build_period_fields,
    load_pool_size_at,
    open_report_context,
    resolve_open_bounds,
    validate_options,
)
from userprio.query.coverage_notes import (
    build_coverage_notes,
    build_coverage_warnings,
    build_flocking_notes,
    format_no_data_message,
)
from userprio.query.filters import list_displayed_groups, resolve_selected_groups
from userprio.store.negotiators import NegotiatorScope

QUOTA_METRICS: tuple[Metric[QuotaUsage], ...] = (
    Metric("covered_hours", "Covered h", ",.2f", lambda usage: usage.covered_seconds / HOUR),
    Metric("entitled_hours", "Entitled", ",.2f", lambda usage: usage.entitled_slot_seconds / HOUR),
    Metric("used_hours", "Used", ",.2f", lambda usage: usage.used_slot_seconds / HOUR),
    Metric("share_of_quota", "Of quota", ".0%", lambda usage: usage.share_of_quota),
    Metric("borrowed_hours", "Borrowed", ",.2f", lambda usage: usage.borrowed_slot_seconds / HOUR),
    Metric("unused_hours", "Unused", ",.2f", lambda usage: usage.unused_slot_seconds / HOUR),
    Metric("starved_hours", "Starved", ",.2f", lambda usage: usage.starved_slot_seconds_or_nan / HOUR),
    Metric("unknown_hours", "Unknown", ",.2f", lambda usage: usage.unknown_slot_seconds / HOUR),
    Metric("demand_known_hours", "Demand\nknown h", ",.2f", lambda usage: usage.demand_known_seconds / HOUR),
)
SUBTREE_SCOPE, OWN_SCOPE = "subtree", "own"
"""The values of `scope`: whether a row includes the group's subgroups."""
_OPTIONAL_COLUMN_KEYS = (
    *("starved_hours", "unknown_hours", "unused_hours", "borrowed_hours"),
    *("covered_hours", "demand_known_hours"),
)
"""A table that is too wide drops these columns starting from the last key. All-zero or blank columns go first."""
_POOL_SIZE_TOLERANCE = 0.01
"""The fraction by which usage may exceed the pool size without a warning, because the size is only sampled."""
_FULL_COVERAGE_THRESHOLD = 0.99
_MAX_LISTED_GROUPS = 10
_FIXED_USAGE_NOTE = "Usage is held fixed; `userprio replay` shows how waits would change."

_PERIOD_GAUGES = (
    MetricSpec("start", "report_start_timestamp_seconds", "The start of the period."),
    MetricSpec("end", "report_end_timestamp_seconds", "The end of the period."),
)
_GROUP_GAUGES = (
    MetricSpec(
        "covered_hours", "report_covered_seconds", "The part of the period for which the group's jobs are stored.", HOUR
    ),
    MetricSpec("entitled_hours", "report_entitled_slot_seconds", "Quota of the group's subtree over the period.", HOUR),
    MetricSpec("used_hours", "report_used_slot_seconds", "Use of the group's subtree over the period.", HOUR),
    MetricSpec("share_of_quota", "report_quota_used_ratio", "Use as a share of quota, in the covered time.", 1),
    MetricSpec("borrowed_hours", "report_borrowed_slot_seconds", "Use above the quota.", HOUR),
    MetricSpec("unused_hours", "report_unused_slot_seconds", "Quota that was not used.", HOUR),
    MetricSpec(
        "starved_hours", "report_starved_slot_seconds", "Quota that was not used though jobs waited for it.", HOUR
    ),
    MetricSpec(
        "unknown_hours", "report_unknown_slot_seconds", "Quota that seems unused in time that is not covered.", HOUR
    ),
    MetricSpec(
        "demand_known_hours", "report_demand_known_seconds", "The part of the period for which demand is known.", HOUR
    ),
)


class QuotaReportOptions(ReportOptions, total=False):
    """The keyword arguments of `report` and of its pages."""

    set: KnobAssignments
    pool_size: float | None
    columns: StringListArgument


def render_quota_report_gauges(report: Report, _layout: TextLayout) -> str:
    """Return `report`, which must have a single interval, as Prometheus gauges."""
    if len({row["start"] for row in report.rows}) > 1:
        raise CallError("--format prometheus has one value per group and metric; omit --every")
    labeled_rows = [(_build_gauge_labels(row), row) for row in report.rows]
    return render_unlabeled_metrics(_PERIOD_GAUGES, report.facts) + render_metrics(_GROUP_GAUGES, labeled_rows)


def _build_gauge_labels(row: Row) -> dict[str, str]:
    """Return the labels of `row`. Only the usage in no group has `scope`, to tell it from the whole pool."""
    return {"group": row["group"]} | ({"scope": OWN_SCOPE} if row["scope"] == OWN_SCOPE else {})


QUOTA_REPORT_FORMATTERS: Mapping[str, Formatter] = frozendict(prometheus=render_quota_report_gauges)


def build_quota_report(**options: Unpack[QuotaReportOptions]) -> Report:
    """Return each group's entitled and used slot hours, under the quotas that were in effect in each hour.

    The metrics cover a group's whole subtree, except in the row of `<none>` whose `scope` is `own`, which has the usage
    in no group. `columns` selects metrics. `config`, `set` and `pool_size` override the stored values.
    """
    calendar_interval, group_names = options.get("every"), normalize_names(options.get("group") or ())
    selected_metrics = select_quota_metrics(options)
    with open_quota_report_context(options) as context:
        requested_period = context.resolve_period(options)
        try:
            report_period = resolve_report_period(context, requested_period)
        except NoDataError as error:
            columns = build_quota_report_columns(calendar_interval, selected_metrics)
            facts = build_empty_period_facts(requested_period, context.zone)
            return Report("Quota report", columns, [], facts, warnings=[str(error)], formatters=QUOTA_REPORT_FORMATTERS)
        builder = QuotaReportBuilder(context, report_period)
        # Reject an unknown group before the aggregation, which is slow.
        resolve_selected_groups(builder.hourly_reader.group_index.tree, group_names)
        builder.aggregate_usage(calendar_interval)
        return builder.build_report(group_names, options.get("depth"), selected_metrics)


def select_quota_metrics(options: QuotaReportOptions) -> list[Metric[QuotaUsage]]:
    """Return the metrics that the option `columns` names, or none if it is omitted."""
    metric_by_key = {metric.key: metric for metric in QUOTA_METRICS}
    return select_columns_by_key("--columns", split_name_list(options.get("columns") or ()), metric_by_key)


def open_quota_report_context(options: QuotaReportOptions) -> AbstractContextManager[ReportContext]:
    """Validate `options`, and open a context whose override is that of `config`, `set` and `pool_size`."""
    validate_options(options, QuotaReportOptions)
    override = read_config_override(options.get("config", ()), options.get("set", ()), options.get("name"))
    if pool_size := parse_absolute_pool_size(options.get("pool_size")):
        override = override._replace(pool_size=PoolSizeOverride(pool_size))
    return open_report_context(options, override)


def resolve_report_period(context: ReportContext, requested_period: Period) -> Period:
    """Return `requested_period` with each open bound replaced by that of `context.data_period`.

    Raise `NoDataError` if the two periods do not overlap.
    """
    data_period = context.data_period
    report_period = resolve_open_bounds(requested_period, data_period)
    if not report_period.intersect(data_period).duration_seconds:
        raise NoDataError(format_no_data_message(data_period, context.zone))
    return report_period


def build_quota_report_columns(
    calendar_interval: str | None, selected_metrics: Sequence[Metric[QuotaUsage]], rows: Sequence[Row] = ()
) -> list[Column]:
    """Return the columns for `rows`. A table displays the start time only if `calendar_interval` is set.

    A table never drops one of `selected_metrics`. If there are none, it has all metrics that fit.
    """
    group_column = Column("group", "Group", root_label=WHOLE_POOL_LABEL)
    start_column = Column("start", "From") if calendar_interval else Column("start")
    metric_columns = [metric.column for metric in selected_metrics] or [
        _build_metric_column(metric, rows) for metric in QUOTA_METRICS
    ]
    return [group_column, start_column, Column("end"), *metric_columns, Column("scope")]


def apply_quota_columns(
    report: Report, calendar_interval: str | None, selected_metrics: Sequence[Metric[QuotaUsage]]
) -> Report:
    """Return `report`, whose rows have every metric, with its columns and its display table.

    As in `usage`, the table has `selected_metrics` in their order, and CSV and JSON have them in the default order.
    """
    display_rows = [
        row | {"group": format_group_label(row["group"])} if row["scope"] == OWN_SCOPE else row for row in report.rows
    ]
    display_columns = build_quota_report_columns(calendar_interval, selected_metrics, report.rows)
    ordered_metrics = sorted(selected_metrics, key=QUOTA_METRICS.index)
    columns = build_quota_report_columns(calendar_interval, ordered_metrics, report.rows)
    rows = report.rows
    if selected_metrics:
        rows = [{column.key: row[column.key] for column in columns} for row in rows]
    display_report = report._replace(columns=display_columns, rows=display_rows)
    return report._replace(columns=columns, rows=rows, display_report=display_report)


def list_row_scopes(tree: GroupTree, group_names: Sequence[str], depth: int | None) -> list[tuple[str, str]]:
    """Return the group and the scope of each possible row. The usage in no group is last, unless it is selected."""
    groups = list_displayed_groups(tree, group_names, depth)
    if group_names:  # As an argument of --group, the root means the submitters without a group, not the whole pool.
        return [(group.name, SUBTREE_SCOPE if group.parent else OWN_SCOPE) for group in groups]
    row_scopes = [(group.name, SUBTREE_SCOPE) for group in groups]
    return [*row_scopes, (ROOT_GROUP, OWN_SCOPE)] if len(groups) > 1 else row_scopes


def is_row_displayed(row: Row, group_names: Sequence[str]) -> bool:
    """Return False for the row of the usage in no group if it has no usage, and `group_names` does not select it."""
    return row["scope"] == SUBTREE_SCOPE or bool(group_names or row["used_hours"])


def _build_metric_column(metric: Metric[QuotaUsage], rows: Sequence[Row]) -> Column:
    """Return the column of `metric`, with a drop priority if it is optional."""
    if metric.key not in _OPTIONAL_COLUMN_KEYS:
        return metric.column
    drop_priority = _OPTIONAL_COLUMN_KEYS.index(metric.key)
    if not any(row[metric.key] for row in rows):
        drop_priority += len(_OPTIONAL_COLUMN_KEYS)
    return metric.column._replace(drop_group=metric.key, drop_priority=drop_priority)


class QuotaReportBuilder:
    """Builds quota reports for `report_period`. Call `aggregate_usage` once, then `build_report` for any groups."""

    def __init__(self, context: ReportContext, report_period: Period) -> None:
        self._context, self._report_period = context, report_period
        data_period = report_period.intersect(context.data_period)
        self.hourly_reader = HourlyQuotaReader(context, data_period)
        context.override.validate_assignments([interval.config for interval in self.hourly_reader.config_history])
        self.override_notes = _build_override_notes(context.negotiator, data_period, context.override)
        self._assumption_notes = build_assumption_notes(
            context.negotiator, data_period.start, context.zone, context.override
        )
        self._calendar_interval: str | None = None
        self.usage_by_interval: dict[Period, QuotaUsage] = {}

    def aggregate_usage(
        self, calendar_interval: str | None, on_hourly_usage: Callable[[HourlyQuotaUsage], None] | None = None
    ) -> None:
        """Compute the totals of each `calendar_interval`, and call `on_hourly_usage` with each chunk of hours."""
        self._calendar_interval = calendar_interval
        self.usage_by_interval = {
            interval: self.hourly_reader.compute_totals(interval, on_hourly_usage)
            for interval in self._context.calendar.split_period(self._report_period, calendar_interval)
        }

    def build_report(
        self, group_names: Sequence[str], depth: int | None, selected_metrics: Sequence[Metric[QuotaUsage]] = ()
    ) -> Report:
        """Return the report for the subtrees of `group_names` (all groups if empty), down to `depth`."""
        context, report_period, group_index = self._context, self._report_period, self.hourly_reader.group_index
        row_index_by_scope = {
            (group_name, scope): group_index.ungrouped_row if scope == OWN_SCOPE else group_index.get_row(group_name)
            for group_name, scope in list_row_scopes(group_index.tree, group_names, depth)
        }
        rows = [
            row
            for interval, usage in self.usage_by_interval.items()
            for row in _build_group_rows(row_index_by_scope, build_period_fields(interval, context.zone), usage)
            if is_row_displayed(row, group_names)
        ]
        period_name = context.format_period_name(report_period)
        zone_name = get_time_zone_name(report_period.start, context.zone)
        report = Report(
            f"Quota against use, {period_name} ({zone_name}), in slot hours, each group with its subtree",
            [],
            rows,
            build_period_facts(report_period, context.zone),
            self._build_notes(group_names),
            self._warnings,
            is_tree=True,
            formatters=QUOTA_REPORT_FORMATTERS,
        )
        return apply_quota_columns(report, self._calendar_interval, selected_metrics)

    def _build_notes(self, group_names: Sequence[str]) -> list[str]:
        context, reader = self._context, self.hourly_reader
        group_index = reader.group_index
        selected_row_indices = [
            group_index.get_direct_usage_row(group.name)
            for group in resolve_selected_groups(group_index.tree, group_names)
        ] or [group_index.get_row(ROOT_GROUP)]
        notes = build_coverage_notes(context.coverage, self._report_period, context.zone)
        notes += build_flocking_notes(reader.flocked_slot_seconds[selected_row_indices].sum() / HOUR)
        notes += _build_starvation_notes(self._total_usage, selected_row_indices)
        notes += _build_missing_jobs_notes(reader, self._total_usage, group_names)
        notes += [*context.build_site_notes(self._report_period, group_names), *self.override_notes]
        notes += self._assumption_notes
        if reader.effective_quotas.is_pool_size_unknown:
            notes.append("The pool's size is not known, so quotas are not capped at it; give it with --pool-size.")
        return notes

    @functools.cached_property
    def _total_usage(self) -> QuotaUsage:
        return QuotaUsage(*np.sum(list(self.usage_by_interval.values()), axis=0))

    @functools.cached_property
    def _warnings(self) -> list[str]:
        context, root_row_index = self._context, self.hourly_reader.group_index.get_row(ROOT_GROUP)
        warnings = build_coverage_warnings(context.coverage, self._report_period, context.zone)
        warnings += context.build_site_warnings()
        excess_slot_seconds = self._total_usage.borrowed_slot_seconds[root_row_index]
        if excess_slot_seconds > _POOL_SIZE_TOLERANCE * self._total_usage.entitled_slot_seconds[root_row_index]:
            warnings.append(
                f"jobs used {format_number(excess_slot_seconds / HOUR)} slot hours more than the pool had, so its size "
                "is wrong or they ran elsewhere; store the right size with `userprio ingest --pool-size N --at TIME`"
            )
        return warnings


def _build_group_rows(
    row_index_by_scope: Mapping[tuple[str, str], int], period_fields: Row, usage: QuotaUsage
) -> list[Row]:
    """Return a report row for each key of `row_index_by_scope` whose group existed in the interval of `usage`."""
    values_by_key = {metric.key: metric.compute_values(usage) for metric in QUOTA_METRICS}
    return [
        {"group": group_name}
        | period_fields
        | {key: values[row_index] for key, values in values_by_key.items()}
        | {"scope": scope}
        for (group_name, scope), row_index in row_index_by_scope.items()
        if usage.lifetime_seconds[row_index]
    ]


def _build_override_notes(negotiator: NegotiatorScope, period: Period, override: ConfigOverride) -> list[str]:
    """Return the notes that say what `override` changes, compared with what was stored for the end of `period`."""
    if not override.has_changes:
        return []
    config_interval = load_config_interval_at(negotiator, period.end - 1, should_infer_tree=False)
    stored_config, new_config = config_interval.config, override.apply(config_interval.config)
    stored_pool_size = load_pool_size_at(negotiator, period.end - 1)
    overridden_pool_size = override.apply_to_pool_size(stored_pool_size)
    changes = []
    if override.has_config_changes:
        changes.append(format_knob_changes(stored_config, new_config, override.assignments))
    if override.pool_size and overridden_pool_size:
        changes.append(f"a pool of {format_number(overridden_pool_size)} slots")
    notes = [f"What if: these are not the quotas that were in force, but those of {' and '.join(changes)}."]
    old_pool_size = stored_pool_size or overridden_pool_size or compute_min_pool_size(stored_config)
    new_pool_size = overridden_pool_size or compute_min_pool_size(new_config)
    if (config_interval.is_configured or override.overridden_file_config) and new_pool_size is not None:
        notes.append(format_quota_changes(stored_config, old_pool_size or 0.0, new_config, new_pool_size))
    return [*notes, _FIXED_USAGE_NOTE]


def _build_starvation_notes(total_usage: QuotaUsage, row_indices: list[int]) -> list[str]:
    """Return a note if the demand of the groups at `row_indices` is known for only part of the period."""
    demand_known_hours = total_usage.demand_known_seconds[row_indices].max() / HOUR
    lifetime_hours = total_usage.lifetime_seconds[row_indices].max() / HOUR
    if not 0 < demand_known_hours < _FULL_COVERAGE_THRESHOLD * lifetime_hours:
        return []
    known_fraction = max(demand_known_hours / lifetime_hours, 0.01)
    return [f"Starved is of the {known_fraction:.0%} of this time in which demand is known."]


def _build_missing_jobs_notes(
    reader: HourlyQuotaReader, total_usage: QuotaUsage, group_names: Sequence[str]
) -> list[str]:
    """Return a note that lists the topmost groups with slots in use in a demand sample, but no stored usage.

    Coverage cannot detect a schedd that no collector ad names, but the negotiator's samples include its jobs.
    """
    group_index = reader.group_index
    has_missing_jobs = (
        reader.has_sampled_usage & (total_usage.used_slot_seconds == 0) & (total_usage.unused_slot_seconds > 0)
    )
    affected_groups = [
        group
        for group in list_displayed_groups(group_index.tree, group_names, None)
        if group.parent and has_missing_jobs[group_index.get_row(group.name)]
    ]
    affected_group_set = set(affected_groups)
    topmost_names = [group.name for group in affected_groups if group.parent not in affected_group_set]
    if not topmost_names:
        return []
    return [
        f"The negotiator saw {format_list(topmost_names, max_items=_MAX_LISTED_GROUPS)} hold slots, "
        "but no job of theirs is stored. If they submit from another access point, ingest its history too."
    ]
