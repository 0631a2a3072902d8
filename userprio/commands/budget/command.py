"""Builds the `budget` report, and formats its rows for tables, warnings and Prometheus."""

import itertools
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Unpack

from userprio.commands.budget.balances import METRIC_BY_AWARD_UNIT, AwardBalances, AwardUsage, get_effective_awards
from userprio.core.arguments import normalize_names
from userprio.core.errors import Error
from userprio.core.groups import format_group_label
from userprio.core.periods import Period, get_time_zone_name, to_local_datetime
from userprio.core.report import Column, Formatter, Report, Row, TextLayout
from userprio.core.site import Award
from userprio.core.text import format_decimal, format_list
from userprio.core.time_parsing import TimeArgument, parse_calendar_time
from userprio.output.prometheus import LabelValues, MetricSpec, build_labels, render_metrics
from userprio.query.assumptions import build_grouping_assumption_notes
from userprio.query.context import (
    ContextOptions,
    ReportContext,
    StringListArgument,
    open_report_context,
    validate_options,
)
from userprio.query.coverage_notes import build_coverage_notes, build_coverage_warnings, format_time_to_minute
from userprio.query.filters import list_displayed_groups
from userprio.query.metrics import COST_METRIC

_SHARE_TOLERANCE = 1e-12
"""8.1 / 9 is just below 0.9 in binary floating point."""

_BUDGET_COLUMNS = [
    Column("group", "Group"),
    Column("start", "From", drop_group="start", drop_priority=3),
    Column("end", "Until", drop_group="end", drop_priority=1),
    Column("unit", "Unit"),
    Column("awarded", "Awarded", ",.2f"),
    Column("used", "Used", ",.2f"),
    Column("remaining", "Remaining", ",.2f", drop_group="remaining"),
    Column("share", "Share", ".0%", drop_group="share", drop_priority=2),
    Column("runs_out", "Runs out"),
    Column("warn_at"),
    Column("per_day"),
]
_AWARD_GAUGES = (
    MetricSpec("awarded", "award_size", "What an award gives, in its unit."),
    MetricSpec("used", "award_used", "What has been used of an award."),
    MetricSpec("remaining", "award_remaining", "What is left of an award."),
    MetricSpec("share", "award_used_ratio", "The share of an award that has been used."),
    MetricSpec("warn_at", "award_warning_ratio", "The share at which an award draws a warning."),
    MetricSpec(
        "runs_out", "award_runs_out_timestamp_seconds", "When an award was or will be used up, if before its end."
    ),
)
_AWARD_LABEL_NAMES = ("group", "unit", "since", "until")
"""A group may have two awards in one unit, so the dates are labels too."""


def format_award_group(award_row: Row) -> str:
    """Return the group of `award_row` for display."""
    return format_group_label(award_row["group"], is_subtree=True)


def is_cost_award(award_row: Row) -> bool:
    """Return whether `award_row` is an award of money rather than of hours."""
    return bool(award_row["unit"] == COST_METRIC.key)


def format_award_unit(award_row: Row, currency: str) -> str:
    """Return the unit of `award_row` for display, such as "GPU hours" or `currency`."""
    if is_cost_award(award_row):
        return currency or "cost"
    return str(award_row["unit"]).replace("_", " ").replace("gpu", "GPU")


def is_award_exhausted(award_row: Row) -> bool:
    """Return whether the remaining amount of `award_row` is known and not positive."""
    return award_row["remaining"] is not None and award_row["remaining"] <= 0


def format_exhaustion_date(award_row: Row, date_format: str) -> str | None:
    """Return the past or forecast exhaustion date of `award_row` in `date_format`.

    Return "unknown" if there is no burn rate, and None if the award lasts until its end.
    """
    if not award_row["runs_out"]:
        return "unknown" if award_row["per_day"] is None else None
    date_text = format(award_row["runs_out"], date_format)
    return f"used up {date_text}" if is_award_exhausted(award_row) else date_text


def render_budget_gauges(report: Report, _layout: TextLayout) -> str:
    """Return the rows of `report` as Prometheus gauges. Of several awards with equal labels, the first is used."""
    row_by_labels: dict[LabelValues, Row] = {}
    for row in report.rows:
        start_label, end_label = _format_date_label(row["start"]), _format_date_label(row["end"])
        row_by_labels.setdefault((row["group"], row["unit"], start_label, end_label), row)
    labeled_rows = [
        (build_labels(_AWARD_LABEL_NAMES, label_values), row) for label_values, row in row_by_labels.items()
    ]
    return render_metrics(_AWARD_GAUGES, labeled_rows)


def _format_date_label(local_time: datetime | None) -> str:
    return f"{local_time:%Y-%m-%d}" if local_time else ""


_FORMATTERS: Mapping[str, Formatter] = frozendict(prometheus=render_budget_gauges)


def build_budget_report(
    *, at: TimeArgument | None = None, group: StringListArgument = None, **options: Unpack[ContextOptions]
) -> Report:
    """Return a row for each award effective at `at` (default: now), and a warning for each that reached `warn_at`.

    `per_day` is the average usage in the covered part of the last 30 days. `runs_out` is when the award will be
    exhausted at that rate, or None if it lasts until its end or `per_day` is unknown. For an exhausted award,
    `runs_out` is the start of the day on which it was exhausted.
    """
    validate_options(options, ContextOptions)
    with open_report_context(options) as context:
        if not context.site.awards:
            raise Error("no awards are defined; write an [[award]] in the site file, and pass the file with --site")
        now = int(time.time())
        timestamp = now if at is None else parse_calendar_time(at, now, context.calendar)
        return _build_report(context, timestamp, normalize_names(group or ()))


def _build_report(context: ReportContext, timestamp: int, group_names: Sequence[str]) -> Report:
    """Return the report at `timestamp`, limited to the subtrees of `group_names` if there are any."""
    zone, currency = context.zone, context.site.currency
    awards = get_effective_awards(context, timestamp)
    balances = AwardBalances(context, awards, timestamp)
    report_period = Period(min(map(balances.get_start_time, awards), default=timestamp), timestamp)
    boundaries = sorted({*balances.get_boundaries(), timestamp})
    usage = balances.load_usage(report_period, list(itertools.starmap(Period, itertools.pairwise(boundaries))))
    if group_names:
        subtree_names = {group.name.lower() for group in list_displayed_groups(usage.tree, group_names, None)}
        awards = [award for award in awards if award.group.lower() in subtree_names]

    rows = balances.build_rows(awards, usage)
    warnings = [_format_threshold_warning(row, currency) for row in rows if _has_reached_warning_threshold(row)]
    warnings += build_coverage_warnings(context.coverage, report_period, zone) + context.build_site_warnings()
    if awards:
        notes = build_coverage_notes(context.coverage, report_period, zone)
        notes += context.build_site_notes(report_period, group_names)
        undercount_notes = [_format_undercount_note(award, usage, balances.get_start_time(award)) for award in awards]
        notes += dict.fromkeys(filter(None, undercount_notes))
        notes += build_grouping_assumption_notes(context, max(report_period.start, context.data_period.start))
        notes += _build_burn_rate_notes(awards, balances)
    elif group_names:
        groups_text = ", ".join(map(format_group_label, group_names))
        notes = [f"No award of {groups_text} or a subgroup is in force then. That of a parent may cover it."]
    else:
        notes = ["No award is in force then."]
    title = f"Awards at {format_time_to_minute(timestamp, zone)} ({get_time_zone_name(timestamp, zone)})"
    facts = {"at": to_local_datetime(timestamp, zone), "currency": currency or None}
    display_rows = [_build_display_row(row, currency) for row in rows]
    display_report = Report(title, _BUDGET_COLUMNS, display_rows, facts, notes, warnings)
    return Report(
        title, _BUDGET_COLUMNS, rows, facts, notes, warnings, display_report=display_report, formatters=_FORMATTERS
    )


def _build_burn_rate_notes(awards: Sequence[Award], balances: AwardBalances) -> list[str]:
    """Return a note if any of `awards` has no burn rate."""
    group_names = list(dict.fromkeys(award.group for award in awards if not balances.has_burn_rate(award)))
    if not group_names:
        return []
    if not balances.has_recent_data:
        return ["Nothing is stored of the last 30 days, so it is not known when awards run out."]
    names_text = format_list([format_group_label(group_name, is_subtree=True) for group_name in group_names])
    return [f"A schedd of {names_text} is missing for the last 30 days, so it is not known when its awards run out."]


def _format_undercount_note(award: Award, usage: AwardUsage, start_time: int) -> str | None:
    """Return why the used amount of `award` since `start_time` may be too low, or None."""
    if not usage.has_group(award):
        return f"{award.group} was no group in this time, so nothing counts against its award."
    if not usage.is_partly_unknown(award, start_time):
        return None
    if award.unit == COST_METRIC.key:
        reason = "no [[rate]] was in force"
    else:
        reason = f"jobs do not state their {METRIC_BY_AWARD_UNIT[award.unit].display_name}"
    group_label = format_group_label(award.group, is_subtree=True)
    return f"Some use of {group_label} does not count against its award, as {reason}."


def _has_reached_warning_threshold(award_row: Row) -> bool:
    if award_row["share"] is None:  # Any usage exceeds an award of 0.
        return bool(award_row["used"])
    return bool(award_row["used"] and award_row["share"] >= award_row["warn_at"] - _SHARE_TOLERANCE)


def _build_display_row(award_row: Row, currency: str) -> Row:
    return award_row | {
        "group": format_award_group(award_row),
        "unit": format_award_unit(award_row, currency),
        "runs_out": format_exhaustion_date(award_row, "%Y-%m-%d"),
    }


def _format_threshold_warning(award_row: Row, currency: str) -> str:
    group_label = format_award_group(award_row)
    unit = currency if is_cost_award(award_row) else format_award_unit(award_row, currency)
    used_text, awarded_text = format_decimal(award_row["used"]), format_decimal(award_row["awarded"])
    return f"{group_label} has used {used_text} of its award of {awarded_text} {unit}".rstrip()
