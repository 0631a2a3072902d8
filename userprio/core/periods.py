"""Periods of time, their set operations, and calendar intervals in a time zone.

Timestamps are Unix seconds, and a period excludes its end.
"""

import math
from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import NamedTuple

from userprio.core.errors import CallError
from userprio.core.interval_units import CALENDAR_UNITS, INTERVAL_UNITS

HOUR = 3600
DAY = 24 * HOUR
MAX_TIMESTAMP = 7_258_118_400
"""2200-01-01 UTC, the exclusive upper bound of valid timestamps."""
_MAX_INTERVAL_COUNT = 200_000
_DAYS_PER_UNIT = frozendict(day=1, week=7)
_MONTHS_PER_UNIT = frozendict({"month": 1, "quarter": 3, "year": 12, "fiscal-year": 12})
_QUARTER_ORDINALS = ("first", "second", "third", "fourth")

type TimeZone = tzinfo | None
"""None is the local time zone."""


class Period(NamedTuple):
    """The half-open interval of timestamps from `start` to `end`."""

    start: int
    end: int

    @property
    def duration_seconds(self) -> int:
        """The length of the period, or 0 if `end` is before `start`."""
        return max(0, self.end - self.start)

    def intersect(self, other: Period) -> Period:
        """Return the intersection with `other`, whose duration is 0 if the periods are disjoint."""
        return Period(max(self.start, other.start), min(self.end, other.end))

    def subtract(self, excluded_periods: list[Period]) -> list[Period]:
        """Return the non-empty subperiods that none of `excluded_periods` covers, in order."""
        subperiods, start = [], self.start
        for excluded_period in sorted(excluded_periods):
            subperiods.append(Period(start, min(excluded_period.start, self.end)))
            start = max(start, excluded_period.end)
        subperiods.append(Period(start, self.end))
        return [subperiod for subperiod in subperiods if subperiod.duration_seconds]


ALL_TIME = Period(0, MAX_TIMESTAMP)


class FiscalYearStart(NamedTuple):
    """The month and day on which the fiscal year starts."""

    month: int
    day: int


DEFAULT_FISCAL_YEAR_START = FiscalYearStart(1, 1)


class CalendarInterval(NamedTuple):
    """One day, week, month, quarter, year or fiscal year, independent of any time zone."""

    unit: str
    start_date: date

    @classmethod
    def from_date(
        cls, day: date, unit: str, fiscal_year_start: FiscalYearStart = DEFAULT_FISCAL_YEAR_START
    ) -> CalendarInterval:
        """Return the interval of `unit` that contains `day`. Weeks start on Monday."""
        if unit == "fiscal-year":
            start_date = date(day.year, fiscal_year_start.month, fiscal_year_start.day)
            if day < start_date:
                start_date = start_date.replace(year=day.year - 1)
            return cls(unit, start_date)
        if unit in _MONTHS_PER_UNIT:
            month_offset = (day.month - 1) % _MONTHS_PER_UNIT[unit]
            return cls(unit, date(day.year, day.month - month_offset, 1))
        if unit == "week":
            return cls(unit, day - timedelta(day.weekday()))
        return cls(unit, day)

    def shift(self, unit_count: int) -> CalendarInterval:
        """Return the interval that starts `unit_count` units later, or earlier if that is negative."""
        if self.unit in _DAYS_PER_UNIT:
            return CalendarInterval(self.unit, self.start_date + timedelta(unit_count * _DAYS_PER_UNIT[self.unit]))
        return CalendarInterval(self.unit, _add_months(self.start_date, unit_count * _MONTHS_PER_UNIT[self.unit]))


class Calendar(NamedTuple):
    """A time zone and the start of the fiscal year, which together determine where calendar intervals begin."""

    zone: TimeZone = None
    fiscal_year_start: FiscalYearStart = DEFAULT_FISCAL_YEAR_START

    def convert_to_period(self, interval: CalendarInterval) -> Period:
        """Return the period from the midnight that starts `interval` to the one that ends it."""
        return Period(
            compute_midnight_timestamp(interval.start_date, self.zone),
            compute_midnight_timestamp(interval.shift(1).start_date, self.zone),
        )

    def find_unit(self, period: Period) -> str | None:
        """Return the calendar unit of which `period` is exactly one, if any."""
        return next(
            (unit for unit in CALENDAR_UNITS if self._find_enclosing_period(period.start, unit) == period), None
        )

    def format_period_name(self, period: Period) -> str | None:
        """Return the name of `period`, such as "March 2026", or None if it has none. A week has none."""
        start, last_time = to_local_datetime(period.start, self.zone), to_local_datetime(period.end - 1, self.zone)
        name_by_unit = {
            "day": f"{start.day} {start:%B %Y}",
            "month": f"{start:%B %Y}",
            "quarter": f"the {_QUARTER_ORDINALS[(start.month - 1) // 3]} quarter of {start.year}",
            "year": str(start.year),
            "fiscal-year": f"the fiscal year {start.year}, {start:%B %Y} to {last_time:%B %Y}",
        }
        return name_by_unit.get(self.find_unit(period) or "")

    def compute_previous_period(self, period: Period, unit: str | None = None) -> Period:
        """Return the period that ends at the start of `period`, and has as many months, days or else seconds.

        If `period` starts on a boundary of `unit`, return one complete `unit`, even if `period` is shorter.
        """
        unit = unit or self.find_unit(period)
        if unit in CALENDAR_UNITS and self._find_enclosing_period(period.start, unit).start == period.start:
            return self.convert_to_period(self._find_interval(period.start, unit).shift(-1))
        start, end = to_local_datetime(period.start, self.zone), to_local_datetime(period.end, self.zone)
        is_day_aligned = start.time() == end.time() == time.min
        if not is_day_aligned:
            return Period(period.start - period.duration_seconds, period.start)
        is_month_aligned = start.day == end.day <= 28  # Some months lack a later day.
        if is_month_aligned:
            month_count = 12 * (end.year - start.year) + end.month - start.month
            previous_start_date = _add_months(start.date(), -month_count)
        else:
            previous_start_date = start.date() - (end.date() - start.date())
        return Period(compute_midnight_timestamp(previous_start_date, self.zone), period.start)

    def split_period(self, period: Period, unit: str | None) -> list[Period]:
        """Split `period` at each local hour or midnight that starts a `unit`. With no `unit`, do not split it."""
        if unit not in (None, *INTERVAL_UNITS):
            raise CallError(f"--every: invalid unit {unit!r}; choose from {', '.join(INTERVAL_UNITS)}")
        if unit == "hour" and period.duration_seconds > _MAX_INTERVAL_COUNT * HOUR:
            raise CallError(
                f"--every hour: the period has {math.ceil(period.duration_seconds / HOUR):,} intervals; "
                f"the maximum is {_MAX_INTERVAL_COUNT:,}"
            )
        intervals, start = [], period.start
        while start < period.end:
            if unit == "hour":
                local_start = to_local_datetime(start, self.zone)
                end = start + HOUR - 60 * local_start.minute - local_start.second
            elif unit:
                end = self._find_enclosing_period(start, unit).end
            else:
                end = period.end
            intervals.append(Period(start, min(end, period.end)))
            start = end
        return intervals

    def expand_period(self, period: Period, unit: str) -> Period:
        """Extend `period` on both sides to boundaries of `unit`, or of a day if `unit` is shorter."""
        if unit not in CALENDAR_UNITS:
            unit = "day"
        return Period(
            self._find_enclosing_period(period.start, unit).start, self._find_enclosing_period(period.end - 1, unit).end
        )

    def _find_interval(self, timestamp: int, unit: str) -> CalendarInterval:
        local_date = to_local_datetime(timestamp, self.zone).date()
        return CalendarInterval.from_date(local_date, unit, self.fiscal_year_start)

    def _find_enclosing_period(self, timestamp: int, unit: str) -> Period:
        return self.convert_to_period(self._find_interval(timestamp, unit))


def merge_periods(periods: Iterable[Period]) -> list[Period]:
    """Return the union of `periods` as disjoint, non-empty periods in order."""
    merged_periods: list[Period] = []
    for period in sorted(period for period in periods if period.duration_seconds):
        if merged_periods and period.start <= merged_periods[-1].end:
            merged_periods[-1] = Period(merged_periods[-1].start, max(merged_periods[-1].end, period.end))
        else:
            merged_periods.append(period)
    return merged_periods


def intersect_periods(left_periods: list[Period], right_periods: list[Period]) -> list[Period]:
    """Return the time that is in both `left_periods` and `right_periods`, as disjoint periods in order."""
    return ALL_TIME.subtract([*ALL_TIME.subtract(left_periods), *ALL_TIME.subtract(right_periods)])


def to_local_datetime(timestamp: float, zone: TimeZone = None) -> datetime:
    """Return `timestamp` as an aware datetime in `zone`."""
    return datetime.fromtimestamp(timestamp, UTC).astimezone(zone)


def format_time(timestamp: float, zone: TimeZone = None) -> str:
    """Return `timestamp` for display in `zone`, omitting the seconds or the time of day if they are zero."""
    return to_local_datetime(timestamp, zone).strftime("%Y-%m-%d %H:%M:%S").removesuffix(":00").removesuffix(" 00:00")


def format_period(period: Period, zone: TimeZone = None) -> str:
    """Return the start and end of `period` for display in `zone`."""
    return f"{format_time(period.start, zone)} to {format_time(period.end, zone)}"


def get_time_zone_name(timestamp: float, zone: TimeZone) -> str:
    """Return the name of `zone`, or the local zone's abbreviation at `timestamp` if `zone` is None."""
    return str(zone or to_local_datetime(timestamp).tzname())


def compute_midnight_timestamp(day: date, zone: TimeZone) -> int:
    """Return the timestamp at which `day` starts in `zone`."""
    return int(datetime(day.year, day.month, day.day, tzinfo=zone).timestamp())


def _add_months(day: date, month_count: int) -> date:
    year_offset, month_index = divmod(day.month - 1 + month_count, 12)
    return date(day.year + year_offset, month_index + 1, day.day)
