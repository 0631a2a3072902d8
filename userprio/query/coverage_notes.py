"""The notes and warnings of a report whose period the database covers only partly."""

import time

from userprio.core.jobs.coverage import PoolCoverage, ScheddCoverage
from userprio.core.periods import HOUR, Period, TimeZone, format_period, format_time, intersect_periods
from userprio.core.report import DetailNote
from userprio.core.text import format_duration, format_list, format_number

SCHEDD_LIFETIME_HINT = "if it began or was retired then, give the day under [[schedd]] in the site file"

_SECONDS_PER_MINUTE = 60
_MIN_REPORTED_GAP_SECONDS = 60
_SHORT_PERIOD_SECONDS = HOUR
_MAX_LISTED_ITEMS = 10
_MAX_INGEST_LAG_SECONDS = HOUR
_MAX_NEGLIGIBLE_FRACTION = 0.001
_MAX_HEADING_SCHEDDS = 3


def format_time_to_minute(timestamp: int, zone: TimeZone) -> str:
    """Return `timestamp` as local time in `zone`, truncated to the minute."""
    return format_time(timestamp - timestamp % _SECONDS_PER_MINUTE, zone)


def format_period_bounds(period: Period, zone: TimeZone) -> str:
    """Return the start and end of `period` in `zone`, with seconds only if it is shorter than an hour."""
    if period.duration_seconds < _SHORT_PERIOD_SECONDS:
        return format_period(period, zone)
    return f"{format_time_to_minute(period.start, zone)} to {format_time_to_minute(period.end, zone)}"


def format_gap_message(schedd: ScheddCoverage, gaps: list[Period], zone: TimeZone) -> str:
    """Return the message that the history of `schedd` has `gaps`."""
    return f"there is a gap in the history of {schedd.schedd_name} {_format_period_list(gaps, zone)}"


def format_unread_schedd_message(schedd: ScheddCoverage) -> str:
    """Return the message that the collector lists `schedd`, which was never read."""
    return (
        f"{schedd.schedd_name}: the collector lists this schedd, but its jobs have never been read; "
        "ingest its history, add --pool, or set `ignore = true` under [[schedd]] in the site file"
    )


def format_no_data_message(stored_period: Period, zone: TimeZone) -> str:
    """Return the message for a report period that is outside `stored_period`."""
    return f"there is no data in this period; the database holds {format_period_bounds(stored_period, zone)}"


def filter_significant_periods(missing_periods: list[Period], report_period: Period) -> list[Period]:
    """Clip `missing_periods` to `report_period`, and drop those short enough to be jitter between cron runs."""
    min_seconds = min(_MIN_REPORTED_GAP_SECONDS, report_period.duration_seconds / 100)
    clipped_periods = intersect_periods(missing_periods, [report_period])
    return [period for period in clipped_periods if period.duration_seconds >= min_seconds]


def find_missing_periods(schedd: ScheddCoverage, period: Period) -> list[Period]:
    """Return the significant subperiods of `period` for which `schedd` has no history."""
    return filter_significant_periods(schedd.missing_periods, period)


def clip_to_elapsed(coverage: PoolCoverage, period: Period) -> Period:
    """Return `period` without its future part, which starts at the end of `coverage` if the last ingest is recent."""
    current_time, coverage_end_time = int(time.time()), coverage.covered_period.end
    has_ended = period.end <= max(current_time - _MIN_REPORTED_GAP_SECONDS, coverage_end_time)
    if has_ended or period.start >= coverage_end_time:
        return period
    if current_time - coverage_end_time < _MAX_INGEST_LAG_SECONDS:
        return Period(period.start, coverage_end_time)
    return Period(period.start, min(current_time, period.end))


def build_ongoing_period_notes(coverage: PoolCoverage, period: Period, zone: TimeZone) -> list[str]:
    """Return a note if `period` has not ended. An omitted end is that of the data, so such a period has ended."""
    remaining_seconds = period.end - clip_to_elapsed(coverage, period).end
    if not remaining_seconds or period.end <= coverage.latest_data_time + 1:
        return []
    coverage_end_text = format_time_to_minute(coverage.covered_period.end, zone)
    note = f"This period is not over: its figures reach to {coverage_end_text}."
    return [DetailNote(note) if _is_negligible(remaining_seconds, period) else note]


def build_coverage_notes(coverage: PoolCoverage, period: Period, zone: TimeZone) -> list[str]:
    """Return notes if `period` is only partly covered, or if its usage can still increase."""
    partial_coverage_notes = _build_partial_coverage_notes(coverage, clip_to_elapsed(coverage, period), zone)
    increase_notes = build_ongoing_period_notes(coverage, period, zone) or _build_unread_queue_notes(coverage, period)
    return partial_coverage_notes + increase_notes


def build_coverage_warnings(coverage: PoolCoverage, period: Period, zone: TimeZone) -> list[str]:
    """Return a warning for each schedd whose history is stale or has a gap that affects `period`."""
    warnings = []
    for schedd in coverage.schedds:
        # A job that ended in a gap also ran before it.
        lookback_seconds = schedd.job_durations.typical_seconds
        gaps = [
            gap
            for gap in schedd.gaps
            if Period(gap.start - lookback_seconds, gap.end).intersect(period).duration_seconds
        ]
        if gaps:
            gap_message = format_gap_message(schedd, gaps, zone)
            warnings.append(f"{gap_message}: jobs that ended then are missing; {SCHEDD_LIFETIME_HINT}")
        elif schedd.is_unread:
            if find_missing_periods(schedd, period):
                warnings.append(format_unread_schedd_message(schedd))
        elif coverage.is_schedd_stale(schedd, period):
            periods_text = _format_period_list(find_missing_periods(schedd, period), zone)
            warnings.append(
                f"{schedd.schedd_name} is missing {periods_text}, while other schedds are not; "
                f"ingest its history or, {SCHEDD_LIFETIME_HINT}"
            )
    return warnings


def build_flocking_notes(flocked_slot_hours: float) -> list[str]:
    """Return a note if `flocked_slot_hours`, the usage that ran in other pools, is not 0."""
    if not flocked_slot_hours:
        return []
    hours_text = format_number(flocked_slot_hours)
    return [f"{hours_text} slot hours flocked to other pools, and are not charged here (see usage --uncharged)."]


def _build_partial_coverage_notes(coverage: PoolCoverage, period: Period, zone: TimeZone) -> list[str]:
    """Return at most one heading note on the schedds that are missing in `period`, followed by the details."""
    periods_by_schedd = {
        schedd.schedd_name: missing_periods
        for schedd in coverage.schedds
        if (missing_periods := find_missing_periods(schedd, period))
    }
    if not periods_by_schedd:
        return []
    notes: list[str] = [
        DetailNote(f"{schedd_name} is missing {_format_period_list(missing_periods, zone)}.")
        for schedd_name, missing_periods in periods_by_schedd.items()
    ]
    if heading_periods_by_schedd := {
        schedd.schedd_name: periods_by_schedd[schedd.schedd_name]
        for schedd in coverage.schedds
        if _is_missing_time_significant(schedd, period)
    }:
        summary = _summarize_missing_periods(heading_periods_by_schedd, zone)
        notes = [f"This period is partly covered: {summary}", *(note for note in notes if note != summary)]
    remedy = "If a schedd began or was retired then, give the day under [[schedd]] in the site file."
    return [*notes, DetailNote(remedy)]


def _is_negligible(duration_seconds: float, period: Period) -> bool:
    return duration_seconds < _MAX_NEGLIGIBLE_FRACTION * period.duration_seconds


def _sum_seconds(periods: list[Period]) -> int:
    return sum(period.duration_seconds for period in periods)


def _is_missing_time_significant(schedd: ScheddCoverage, period: Period) -> bool:
    """Return whether the time in `period` for which `schedd` is missing belongs in the heading.

    An hour can distort a row of `--every` in any period, so it counts unless a warning reports it as a gap.
    """
    missing_periods = find_missing_periods(schedd, period)
    if missing_periods and not _is_negligible(_sum_seconds(missing_periods), period):
        return True
    return any(
        missing_period.duration_seconds >= HOUR and not intersect_periods(schedd.gaps, [missing_period])
        for missing_period in missing_periods
    )


def _summarize_missing_periods(periods_by_schedd: dict[str, list[Period]], zone: TimeZone) -> str:
    """Return a sentence with the missing period if there is only one, or else with each schedd's missing time."""
    schedd_names = sorted(periods_by_schedd, key=lambda schedd_name: -_sum_seconds(periods_by_schedd[schedd_name]))
    distinct_periods = {period for periods in periods_by_schedd.values() for period in periods}
    if len(distinct_periods) == 1:
        verb = "is" if len(schedd_names) == 1 else "are"
        names_text = format_list(schedd_names, max_items=_MAX_HEADING_SCHEDDS)
        return f"{names_text} {verb} missing {_format_period_list(list(distinct_periods), zone)}."
    durations = [format_duration(_sum_seconds(periods_by_schedd[schedd_name])) for schedd_name in schedd_names]
    clauses = [f"{name} for {duration}" for name, duration in zip(schedd_names, durations, strict=True)]
    clauses[0] = f"{schedd_names[0]} is missing for {durations[0]}"
    return f"{format_list(clauses, max_items=_MAX_HEADING_SCHEDDS)}; see `userprio status`."


def _build_unread_queue_notes(coverage: PoolCoverage, period: Period) -> list[str]:
    schedds = [schedd for schedd in coverage.schedds if schedd.can_usage_increase(period)]
    if not schedds:
        return []
    names_text = format_list([schedd.schedd_name for schedd in schedds], max_items=_MAX_LISTED_ITEMS)
    note = f"Figures may still grow: the queue of {names_text} has not been read as late as the end of this period."
    is_significant = any(_is_unread_queue_significant(schedd, period) for schedd in schedds)
    return [note if is_significant else DetailNote(note)]


def _is_unread_queue_significant(schedd: ScheddCoverage, period: Period) -> bool:
    """Return whether the running jobs of `schedd` can add to `period` noticeably, and no other heading note says so."""
    final_periods = intersect_periods(find_missing_periods(schedd, period), [Period(period.end - 1, period.end)])
    if final_periods and _is_missing_time_significant(schedd, period):
        return False
    return not _is_negligible(schedd.job_durations.max_seconds, period)


def _format_period_list(periods: list[Period], zone: TimeZone) -> str:
    """Return `periods` as a list with seconds, which identify the history files on either side of a gap."""
    period_texts = [f"from {format_period(period, zone)}" for period in periods]
    text = format_list(period_texts, max_items=_MAX_LISTED_ITEMS, separator=", and ")
    return f"{text} times (see `userprio status`)" if len(periods) > _MAX_LISTED_ITEMS else text
