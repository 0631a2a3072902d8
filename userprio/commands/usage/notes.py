"""The title of the usage report, and its notes on metrics, comparison and scaling."""

from collections.abc import Sequence

from userprio.commands.usage.rows import ReportLayout
from userprio.core.periods import Period, format_period, get_time_zone_name
from userprio.query.comparison import MAX_MISSING_FRACTION, ComparisonKind
from userprio.query.context import ReportContext
from userprio.query.filters import UsageFilter
from userprio.query.metrics import (
    COST_METRIC,
    INCOMPLETE_RECORDS_NOTE,
    WAIT_METRICS,
    UsageMetric,
    build_partial_metric_notes,
)
from userprio.query.usage_reader import UsageResult, UsageSource

_OUTCOME_METRIC_KEYS = frozenset({"failed_slot_hours", "memory_efficiency", *(metric.key for metric in WAIT_METRICS)})
"""The metrics that are unknown for jobs stored by an older version."""
_SOURCE_LABELS = frozendict(
    {
        UsageSource.JOBS: "the jobs",
        UsageSource.ACCOUNTANT: "the accountant",
        UsageSource.BOTH: "the jobs and the accountant",
    }
)


def format_usage_title(
    context: ReportContext, period: Period, usage_filter: UsageFilter, source: UsageSource, has_cost: bool
) -> str:
    """Return the title, which names `source`, `period`, the time zone and the units."""
    subject = "Uncharged usage" if usage_filter.is_uncharged else "Usage"
    period_text = f"{context.format_period_name(period)} ({get_time_zone_name(period.start, context.zone)})"
    units = f"hours and {context.site.currency}" if has_cost and context.site.currency else "hours"
    return f"{subject} from {_SOURCE_LABELS[source]}, {period_text}, in {units}"


def build_usage_notes(
    context: ReportContext, usage: UsageResult, layout: ReportLayout, usage_filter: UsageFilter
) -> list[str]:
    """Return the notes on partly known metrics, the comparison, `--scale` and an empty result."""
    total_inputs = usage.breakdown.aggregate_total()
    notes = build_partial_metric_notes(layout.metrics, total_inputs)
    has_outcome_metric = any(metric.key in _OUTCOME_METRIC_KEYS for metric in layout.metrics)
    if has_outcome_metric and total_inputs.totals.outcome_unknown_ms[0]:
        notes.append(INCOMPLETE_RECORDS_NOTE)
    if layout.comparison_kind and usage.comparisons:
        notes.append(_format_comparison_note(context, usage, layout.comparison_kind))
    if usage_filter.scale_expression:
        notes.append(f"Hours are multiplied by {usage_filter.scale_expression}.")
    if not len(usage.breakdown.find_rows_with_usage().key_id):
        stored_period_text = format_period(usage.stored_period, context.zone)
        notes.append(f"Nothing matches in this period; the database holds {stored_period_text}.")
    return notes


def build_unknown_metric_notes(
    unknown_metrics: Sequence[UsageMetric], has_explicit_columns: bool, has_rates: bool
) -> list[str]:
    """Return notes on why `unknown_metrics` are omitted or, with `has_explicit_columns`, blank."""
    column_status = "blank" if has_explicit_columns else "left out"
    notes = []
    if display_names := dict.fromkeys(
        metric.display_name for metric in unknown_metrics if metric.display_name and metric.key != COST_METRIC.key
    ):
        notes.append(
            f"{column_status.capitalize()}, as these jobs do not state what it takes: {', '.join(display_names)}."
        )
    if (has_explicit_columns or has_rates) and any(metric.key == COST_METRIC.key for metric in unknown_metrics):
        notes.append(f"Cost is {column_status}, as the site file has no [[rate]] for this time.")
    return notes


def _format_comparison_note(context: ReportContext, usage: UsageResult, kind: ComparisonKind) -> str:
    """Return what `usage` is compared with, and why an earlier value or a change is unknown."""
    has_earlier_data, is_comparable = usage.comparability
    last_comparison = usage.comparisons[-1]
    is_partial = last_comparison.earlier_period != last_comparison.whole_earlier_period
    missing_text = f"records are missing for over {MAX_MISSING_FRACTION:.0%} of either period"
    if len(usage.comparisons) == 1:
        if not last_comparison.whole_earlier_period.duration_seconds:
            return "The year before has no such date to compare with."
        period_name = context.format_period_name(last_comparison.whole_earlier_period)
        if is_partial:
            period_name = f"the same part of {period_name}"
        if not has_earlier_data[0]:
            return f"Nothing is stored of {period_name} to compare with."
        return f"Compared with {period_name}." + (
            "" if is_comparable[0] else f" No change is given, as {missing_text}."
        )
    note = "Each step is compared with " + ("the one before" if kind is ComparisonKind.PREVIOUS else "a year before")
    note += ", the last with the same part of it." if is_partial else "."
    first_earlier_period = usage.comparisons[0].earlier_period
    if first_earlier_period.duration_seconds and not has_earlier_data[0]:
        note += f" Nothing is stored of {context.format_period_name(first_earlier_period)}."
    if (has_earlier_data & ~is_comparable).any():
        note += f" No change is given where {missing_text}."
    return note
