"""Selects the earlier period with which a period is compared, and decides whether the two are comparable."""

import enum
from collections.abc import Sequence
from datetime import datetime, time, timedelta
from typing import NamedTuple

import numpy as np

from userprio.core.arrays import Floats, Mask
from userprio.core.interval_units import CALENDAR_UNITS
from userprio.core.periods import DAY, HOUR, Calendar, Period, TimeZone, to_local_datetime

MAX_MISSING_FRACTION = 0.05
"""If records are missing for more than this fraction of either period, the change is unknown."""
_LEAP_DAY, _DAY_AFTER_LEAP_DAY = (2, 29), (3, 1)
_MIN_DAY_SECONDS = DAY - HOUR


class ComparisonKind(enum.StrEnum):
    """The values of `usage --compare`."""

    PREVIOUS = "previous"
    YEAR = "year"


class Comparison(NamedTuple):
    """An interval and the earlier period with which it is compared."""

    current_period: Period
    """The part of the interval up to the end of the data."""
    earlier_period: Period
    """The same elapsed part of `whole_earlier_period`. It is empty for a leap day that the earlier year lacks."""
    whole_earlier_period: Period


class Comparability(NamedTuple):
    """What is known for each of several comparisons."""

    has_earlier_data: Mask
    """Whether the earlier values are known."""
    is_comparable: Mask
    """Whether the changes are known."""


def build_comparison(
    calendar: Calendar, interval: Period, data_end_time: int, kind: ComparisonKind, every: str | None = None
) -> Comparison:
    """Return the comparison of `interval`, which is one interval of `every`, for data that ends at `data_end_time`."""
    if interval.end == data_end_time + 1 and interval.duration_seconds > 1:
        # An omitted end is one second after the data, to include the job that ended last.
        interval = Period(interval.start, data_end_time)
    current_period = Period(interval.start, max(interval.start, min(interval.end, data_end_time)))
    if every in CALENDAR_UNITS and (whole_unit := calendar.expand_period(interval, every)).start == interval.start:
        interval = whole_unit
    if kind is ComparisonKind.YEAR:
        whole_earlier_period = _subtract_year(interval, calendar.zone)
    elif every == "hour":
        whole_earlier_period = Period(interval.start - HOUR, interval.end - HOUR)
    else:
        whole_earlier_period = calendar.compute_previous_period(interval, every)
    start_time, end_time = whole_earlier_period
    if current_period != interval:
        end_time = min(end_time, start_time + current_period.duration_seconds)
    return Comparison(current_period, Period(start_time, end_time), whole_earlier_period)


def _subtract_year(period: Period, zone: TimeZone) -> Period:
    """Return the same local dates and times as `period`, one year earlier."""
    start, end = to_local_datetime(period.start, zone), to_local_datetime(period.end, zone)
    start_time, end_time = _compute_year_earlier_time(start, zone), _compute_year_earlier_time(end, zone)
    ends_with_february = (end.month, end.day) == _DAY_AFTER_LEAP_DAY and end.time() == time.min
    is_month_aligned = start.day == 1 and start.time() == time.min
    if ends_with_february and not is_month_aligned and (end - timedelta(days=1)).day == 28:
        # Days up to 28 February do not include the earlier year's leap day, as whole months do.
        end_time = int((datetime(end.year - 1, 2, 28, tzinfo=zone) + timedelta(days=1)).timestamp())
    if period.duration_seconds < _MIN_DAY_SECONDS and (start.month, start.day) != _LEAP_DAY:
        end_time = start_time + period.duration_seconds  # The clocks may have changed in only one of the years.
    return Period(start_time, end_time)


def _compute_year_earlier_time(local_time: datetime, zone: TimeZone) -> int:
    """Return the timestamp of `local_time` one year earlier. Any time on a leap day gives the start of 1 March."""
    if (local_time.month, local_time.day) == _LEAP_DAY:
        local_time = datetime(local_time.year, *_DAY_AFTER_LEAP_DAY, tzinfo=zone)
    return int(local_time.replace(year=local_time.year - 1, tzinfo=zone).timestamp())


def compute_overlap_seconds(periods: Sequence[Period], disjoint_periods: Sequence[Period]) -> Floats:
    """Return the seconds that each of `periods` shares with the sorted `disjoint_periods`."""
    if not disjoint_periods:
        return np.zeros(len(periods))
    boundaries = np.array(disjoint_periods, float)
    durations = np.diff(boundaries)
    cumulative_seconds = durations.cumsum(axis=0) - durations * [1, 0]
    seconds_before: Floats = np.interp(np.reshape(periods, (-1, 2)), boundaries.ravel(), cumulative_seconds.ravel())
    return seconds_before[:, 1] - seconds_before[:, 0]


def assess_comparability(
    comparisons: Sequence[Comparison], stored_period: Period, missing_seconds: Floats
) -> Comparability:
    """Return the comparability of each of `comparisons` and, as the last element, of their total.

    `missing_seconds` has a row for each comparison, with the missing time of its current and of its earlier period.
    """
    durations = np.reshape(
        [(entry.current_period.duration_seconds, entry.earlier_period.duration_seconds) for entry in comparisons],
        (-1, 2),
    )
    has_earlier_data = compute_overlap_seconds([entry.earlier_period for entry in comparisons], [stored_period]) > 0
    has_earlier_total = has_earlier_data.any() and has_earlier_data[durations[:, 1] > 0].all()
    has_earlier_data = np.append(has_earlier_data, has_earlier_total)
    durations, missing_seconds = (np.vstack([matrix, matrix.sum(axis=0)]) for matrix in (durations, missing_seconds))
    is_covered = (missing_seconds <= MAX_MISSING_FRACTION * durations).all(axis=1)
    return Comparability(has_earlier_data, has_earlier_data & is_covered)
