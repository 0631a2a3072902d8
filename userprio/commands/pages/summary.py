"""Format the summary sentences, headline metrics and glossary of a web page."""

from datetime import datetime
from typing import NamedTuple

from userprio.commands.budget.command import is_award_exhausted
from userprio.commands.pages.model import AwardBurnDown, ComparisonPeriod, Page, PageTableRow
from userprio.core.groups import ROOT_GROUP
from userprio.core.periods import DAY, HOUR
from userprio.core.report import Row
from userprio.core.text import format_count, format_decimal, format_number

_MIN_DISPLAYED_SHARE = 0.005
_QUOTA_TOLERANCE = 0.02
"""The fraction by which usage must differ from a quota to be listed as over or under it."""
_GLOSSARY = frozendict(
    {
        "jobs": ("Jobs", "are those that ended in the period."),
        "wasted_slot_hours": ("Wasted", "slot hours went to runs whose work was not kept."),
        "cpu_efficiency": ("CPU efficiency", "is the share that jobs used of the processor time that they held."),
        "memory_efficiency": ("Memory efficiency", "is the share that jobs needed of the memory that they held."),
        "wait_median_hours": (
            "A wait",
            "runs from a job's submission to its first start. Half were no longer than the median, "
            "and nine in ten no longer than the 90% wait.",
        ),
        "entitled_hours": ("Entitled", "is the quota, summed over time."),
        "borrowed_hours": ("Borrowed and unused", "are use above and below the quota, hour by hour."),
        "unknown_hours": ("Unknown", "is quota that seems unused at times of which records are missing."),
    }
)


class HeadlineMetric(NamedTuple):
    """A formatted value at the top of the page, with its label."""

    value: str
    label: str


def format_rounded_number(value: float) -> str:
    """Format `value`, without decimals if its magnitude is 100 or more."""
    return f"{value:,.0f}" if abs(value) >= 100 else format_number(value)


def format_long_date(local_time: datetime) -> str:
    """Format `local_time` as in "1 March 2026"."""
    return f"{local_time.day} {local_time:%B %Y}"


def format_page_percent(fraction: float) -> str:
    """Format `fraction` as an integer percentage, or as "under 1%" if it is positive and rounds to 0%."""
    return "under 1%" if 0 < fraction < _MIN_DISPLAYED_SHARE else f"{fraction:,.0%}"


def format_approximate_duration(hours: float) -> str:
    """Format `hours` as an integer, in the largest unit of which it has at least two."""
    for unit, unit_seconds in (("day", DAY), ("hour", HOUR), ("minute", 60)):
        if hours * HOUR >= 2 * unit_seconds:
            return format_count(round(hours * HOUR / unit_seconds), unit)
    return format_count(round(hours * HOUR), "second")


def _format_total_cost(page: Page) -> str:
    return f"{format_decimal(page.total.figures['cost'])} {page.heading.currency}".rstrip()


def build_summary_sentences(page: Page) -> list[str]:
    """Return the sentences on the usage, the largest consumer and the budget of `page`."""
    return [
        sentence
        for sentence in (_format_usage_sentence(page), _format_users_sentence(page), _format_budget_sentence(page))
        if sentence
    ]


def _format_usage_sentence(page: Page) -> str:
    metrics, clauses = page.total.figures, []
    if metrics.get("share_of_quota") is not None:
        clauses.append(_format_quota_clause(page))
    if page.comparison_period and metrics.get("change") is not None:
        clauses.append(_format_comparison_clause(metrics["change"], page.comparison_period))
    usage_clause = f"{_format_subject(page)} used {format_rounded_number(metrics['slot_hours'])} slot hours"
    if not clauses:
        return f"{usage_clause}."
    return f"{usage_clause}: {', and '.join(clauses)}."


def _format_subject(page: Page) -> str:
    if page.total.name:
        return page.total.name
    return "The jobs counted here" if page.usage_table else "Jobs in the pool"


def _format_quota_clause(page: Page) -> str:
    limit_name = "the quota" if page.total.name else "its capacity"
    text = f"{format_page_percent(page.total.figures['share_of_quota'])} of {limit_name}"
    if page.series.missing_periods:
        text += " in the time on record"
    return text


def _format_comparison_clause(change: float, comparison_period: ComparisonPeriod) -> str:
    return f"{_format_relative_change(change)} {_format_comparison_period(comparison_period)}"


def _format_relative_change(change: float) -> str:
    if change >= _MIN_DISPLAYED_SHARE:
        return f"{format_page_percent(change)} more than"
    if change <= -_MIN_DISPLAYED_SHARE:
        return f"{format_page_percent(-change)} less than"
    return "about as much as"


def _format_comparison_period(comparison_period: ComparisonPeriod) -> str:
    name = "the period before" if comparison_period.calendar_unit in (None, "week") else comparison_period.name
    if comparison_period.is_partial:
        return f"in the same part of {name}"
    return f"on {name}" if comparison_period.calendar_unit == "day" else f"in {name}"


def _join_clauses(clauses: list[str]) -> str:
    if not clauses:
        return ""
    text = ", and ".join(clauses)
    return f"{text[0].upper()}{text[1:]}."


def _format_users_sentence(page: Page) -> str:
    metrics, clauses = page.total.figures, []
    named_layers = [layer for layer in page.series.layers if layer.color_index is not None]
    if named_layers and len(page.series.layers) > 1:
        fraction = sum(named_layers[0].slot_hours) / metrics["slot_hours"]
        clauses.append(f"{format_page_percent(fraction)} of the hours went to {named_layers[0].name}")
    if metrics.get("wait_median_hours") is not None:
        clauses.append(f"half of the jobs started within {format_approximate_duration(metrics['wait_median_hours'])}")
    return _join_clauses(clauses)


def _format_budget_sentence(page: Page) -> str:
    clauses = []
    if page.total.figures.get("cost") is not None:
        clauses.append(f"the cost is {_format_total_cost(page)}")
    budget_rows = [burn_down.budget_row for burn_down in page.burn_downs]
    page_group_rows = [
        row for row in budget_rows if row["group"].lower() == page.total.name.lower() and row["share"] is not None
    ]
    insufficient_award_rows = [row for row in budget_rows if row["runs_out"]]
    if page_group_rows:
        clauses.append(_format_award_clause(max(page_group_rows, key=lambda row: row["share"])))
    elif insufficient_award_rows:
        clauses.append(f"{format_count(len(insufficient_award_rows), 'award')} will not last at this pace")
    return _join_clauses(clauses)


def _format_award_clause(budget_row: Row) -> str:
    usage_clause = f"{format_page_percent(budget_row['share'])} has been used of the award"
    if is_award_exhausted(budget_row):
        return f"{usage_clause}, which ran out on {format_long_date(budget_row['runs_out'])}"
    if budget_row["runs_out"]:
        return f"{usage_clause}, which at this pace runs out on {format_long_date(budget_row['runs_out'])}"
    return usage_clause


def format_coverage_caveat(page: Page) -> str:
    """Return the caveat on missing records, or "" if the period of `page` is fully covered."""
    if not page.series.missing_periods:
        return ""
    missing_fraction = (
        sum(subperiod.duration_seconds for subperiod in page.series.missing_periods)
        / page.heading.period.duration_seconds
    )
    percent_text = format_page_percent(missing_fraction)
    return f"Records are missing or incomplete for {percent_text} of this period, so true use may be higher."


def build_headline_metrics(page: Page) -> list[HeadlineMetric]:
    """Return the headline metrics that are known for `page`."""
    metrics = page.total.figures
    headlines = [HeadlineMetric(format_rounded_number(metrics["slot_hours"]), "slot hours")]
    if metrics.get("jobs"):
        headlines.append(HeadlineMetric(f"{metrics['jobs']:,}", "jobs"))
    if metrics.get("gpu_hours"):
        headlines.append(HeadlineMetric(format_rounded_number(metrics["gpu_hours"]), "GPU hours"))
    if metrics.get("cpu_efficiency") is not None:
        headlines.append(HeadlineMetric(f"{metrics['cpu_efficiency']:.0%}", "CPU efficiency"))
    if metrics.get("wait_median_hours") is not None:
        headlines.append(HeadlineMetric(format_approximate_duration(metrics["wait_median_hours"]), "median wait"))
    if metrics.get("cost") is not None:
        headlines.append(
            HeadlineMetric(format_decimal(metrics["cost"]), f"cost in {page.heading.currency}".removesuffix(" in "))
        )
    return headlines


def build_glossary(page: Page) -> list[tuple[str, str]]:
    """Return each term that `page` uses, with the rest of the sentence that defines it."""
    metrics = page.total.figures
    entries = [entry for key, entry in _GLOSSARY.items() if metrics.get(key) is not None]
    if page.comparison_period:
        part_text = "the same part of " if page.comparison_period.is_partial else ""
        entries.append(("Change", f"is that of the slot hours, against {part_text}{page.comparison_period.name}."))
    if metrics.get("starved_hours") is not None:
        known_hours_text = format_rounded_number(metrics["demand_known_hours"])
        entries.append(
            (
                "Starved",
                f"is demand within the quota that went unserved, in the {known_hours_text} hours it is known for.",
            )
        )
    return entries


def find_quota_deviations(page: Page) -> dict[str, list[PageTableRow]]:
    """Return the peer rows over and under quota, by heading, with the largest deviation first.

    Time with missing records counts as neither over nor under quota.
    """
    rows_with_quota = [
        _add_excess_hours(row) for row in page.peer_rows if row.figures.get("entitled_hours") is not None
    ]
    if not rows_with_quota:
        return {}
    deviating_rows = [
        row
        for row in rows_with_quota
        if abs(row.figures["excess_hours"]) > _QUOTA_TOLERANCE * row.figures["entitled_hours"]
    ]
    deviating_rows.sort(key=lambda row: -abs(row.figures["excess_hours"]))
    return {
        "Over quota": [row for row in deviating_rows if row.figures["excess_hours"] > 0],
        "Under quota": [row for row in deviating_rows if row.figures["excess_hours"] < 0],
    }


def _add_excess_hours(row: PageTableRow) -> PageTableRow:
    excess_hours = row.figures["borrowed_hours"] - row.figures["unused_hours"]
    return row._replace(figures=row.figures | {"excess_hours": excess_hours})


def sort_awards_by_relevance(page: Page) -> list[AwardBurnDown]:
    """Return the burn-downs of `page`: those of its own group first, then by descending fraction used."""
    page_group_name = (page.total.name or ROOT_GROUP).lower()
    return sorted(
        page.burn_downs,
        key=lambda burn_down: (
            burn_down.budget_row["group"].lower() != page_group_name,
            -(burn_down.budget_row["share"] or 0),
        ),
    )
