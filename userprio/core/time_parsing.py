"""Parsing of the times, periods, durations and time zones that users type."""

import re
from datetime import date, datetime, timedelta, tzinfo
lazy import zoneinfo

from userprio.core.errors import CallError
from userprio.core.interval_units import CALENDAR_UNITS
from userprio.core.periods import (
    DAY,
    DEFAULT_FISCAL_YEAR_START,
    HOUR,
    MAX_TIMESTAMP,
    Calendar,
    CalendarInterval,
    FiscalYearStart,
    Period,
    TimeZone,
    format_time,
    to_local_datetime,
)

_WEEKDAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_RELATIVE_DAY_ALIASES = frozendict(today="this-day", yesterday="last-day")
_DIGIT_COUNT_BY_UNIT = frozendict(year=4, month=6, day=8)
_DATE_FORMATS_BY_UNIT = frozendict(
    year=("%Y",),
    month=("%Y-%m", "%Y%m", "%B %Y", "%b %Y"),
    day=("%Y-%m-%d", "%Y%m%d", "%d %B %Y", "%d %b %Y", "%d-%b-%Y", "%B %d %Y", "%b %d %Y"),
)
_SECONDS_PER_UNIT = frozendict(seconds=1, secs=1, minutes=60, mins=60, hours=HOUR, days=DAY, weeks=7 * DAY)
_MIN_BARE_TIMESTAMP = 10**8
"""A lower number with no `@` is a date, as it is more likely a mistyped one than a time in 1970 to 1973."""
# The patterns stay uncompiled, because most runs parse no time and would pay for them at start-up.
_YEAR_PATTERN = r"(?P<year>19[7-9]\d|2[01]\d\d)"
_YEAR_LAST_DATE_PATTERN = r"\d{1,2}[-/.]\d{1,2}[-/.]\d{2,4}( .*)?"
_DURATION_PATTERN = r"(?P<number>\d{1,10}(?:\.\d+)?)[ -]?(?P<unit>[a-z]*)"
_RELATIVE_TIME_PATTERN = r"(?i)\d+(\.\d+)? ?(s|m|h|d|w|(second|minute|hour|day|week)s?)"
_DAY_AND_TIME_PATTERN = r"(?i)(?P<day>.*?[a-z\d]),? (?:at )?(?P<hour>\d\d?):(?P<minute_and_second>\d\d(?::\d\d)?)"

type TimeArgument = str | int | float | date
"""A point in time: text as on the command line, Unix seconds, a date or a datetime. 20260301 is a date."""


def parse_time_zone(zone: str | TimeZone, *, option_name: str = "--tz") -> TimeZone:
    """Return the time zone that `zone` names, in any letter case. None and "local" give None, the local zone."""
    if isinstance(zone, tzinfo):
        return zone
    if not isinstance(zone, str | None):
        raise CallError(f"{option_name}: invalid time zone {zone!r}; expected a name such as Europe/Berlin or UTC")
    if zone is None or zone.lower() == "local":
        return None
    try:
        return zoneinfo.ZoneInfo(zone)
    except KeyError, ValueError, OSError:
        for zone_name in zoneinfo.available_timezones():
            if zone_name.lower() == zone.lower():
                return zoneinfo.ZoneInfo(zone_name)
    raise CallError(f"{option_name}: unknown time zone {zone!r}; expected a name such as Europe/Berlin or UTC")


def parse_duration(text: str, *, option_name: str) -> int:
    """Return the seconds in `text`, such as "90", "15m" or "2 hours". A unit may be abbreviated."""
    if match := re.fullmatch(_DURATION_PATTERN, text.strip().lower()):
        for unit, unit_seconds in _SECONDS_PER_UNIT.items():
            if unit.startswith(match["unit"]):
                return round(float(match["number"]) * unit_seconds)
    raise CallError(f"{option_name}: invalid duration {text!r}; expected a value such as 90s, 15m, 2h or 1d")


def parse_calendar_time(value: TimeArgument, now: float, calendar: Calendar, *, option_name: str = "--at") -> int:
    """Return `value` in Unix seconds. A date, a month or a year means its start in `calendar`."""
    if isinstance(value, datetime):
        timestamp = value.replace(tzinfo=value.tzinfo or calendar.zone).timestamp()
    elif isinstance(value, float) and 0 <= value < _MIN_BARE_TIMESTAMP:
        if not value.is_integer():  # As text, 2026.10 would be January.
            raise _build_short_number_error(str(value), option_name)
        timestamp = _parse_time_text(str(int(value)), now, calendar, option_name)
    elif isinstance(value, int | float) and not 0 <= value < _MIN_BARE_TIMESTAMP:
        timestamp = value
    else:
        timestamp = _parse_time_text(str(value).strip(), now, calendar, option_name)
    if not 0 <= timestamp < MAX_TIMESTAMP:
        raise CallError(
            f"{option_name}: time {str(value)!r} is not between 1970 and 2200; "
            "expected a value such as 2026-03-01T14:30"
        )
    return int(timestamp)


def parse_period(
    since: TimeArgument | None,
    until: TimeArgument | None,
    period_name: str | int | date | None,
    now: float,
    calendar: Calendar,
) -> Period:
    """Return the period of the options `--since`, `--until` and `--period`. An open side is that of `ALL_TIME`."""
    if period_name is not None:
        if since is not None or until is not None:
            raise CallError(
                "--period cannot be combined with --since or --until; give either --period, as in --period 2026-03, "
                "or --since and --until"
            )
        named_period = _parse_named_period(str(period_name).strip(), now, calendar, "--period")
        if named_period is None:
            raise CallError(
                f"--period: invalid period {str(period_name)!r}; "
                "expected a value such as 2026-03, 2026q1, 2026 or last-month"
            )
        return named_period
    start = 0 if since is None else parse_calendar_time(since, now, calendar, option_name="--since")
    end = MAX_TIMESTAMP if until is None else parse_calendar_time(until, now, calendar, option_name="--until")
    if start >= end:
        raise CallError(
            f"--since {format_time(start, calendar.zone)} is not before --until {format_time(end, calendar.zone)}; "
            "the end is excluded, so March is --since 2026-03 --until 2026-04"
        )
    return Period(start, end)


def _parse_time_text(text: str, now: float, calendar: Calendar, option_name: str) -> float:
    """Return the timestamp of `text`: a period's name, Unix seconds, a duration before `now`, or a date and time."""
    if named_period := _parse_named_period(text, now, calendar, option_name):
        return named_period.start
    if re.fullmatch(r"@?\d{1,20}(\.\d+)?", text):
        if not text.startswith("@") and float(text) < _MIN_BARE_TIMESTAMP:
            raise _build_short_number_error(text, option_name)
        return float(text.lstrip("@"))
    if text.lower() == "now":
        return now
    if text.lower().endswith("ago"):
        return now - parse_duration(text[: -len("ago")].rstrip(" -"), option_name=option_name)
    if re.fullmatch(_RELATIVE_TIME_PATTERN, text):
        return now - parse_duration(text, option_name=option_name)
    today = to_local_datetime(now, calendar.zone).date()
    return _parse_iso_datetime(_normalize_date_prefix(text, today, option_name), calendar.zone, option_name)


def _build_short_number_error(text: str, option_name: str) -> CallError:
    return CallError(
        f"{option_name}: invalid date {text!r}; expected a value such as 2026-03-01, or @{text} for Unix seconds"
    )


def _normalize_date_prefix(text: str, today: date, option_name: str) -> str:
    """Return `text` in ISO format if it is a day and a time such as "last tuesday 18:00", or else unchanged."""
    match = re.fullmatch(_DAY_AND_TIME_PATTERN, text)
    if match is None:
        return text
    interval = _parse_calendar_interval(match["day"], today, DEFAULT_FISCAL_YEAR_START, option_name)
    if interval is None or interval.unit != "day":
        return text
    return f"{interval.start_date}T{int(match['hour']):02}:{match['minute_and_second']}"


def _parse_iso_datetime(text: str, zone: TimeZone, option_name: str) -> float:
    """Return the timestamp of the ISO date and time `text`, which is in `zone` unless it has a UTC offset."""
    try:
        parsed_datetime = datetime.fromisoformat(text.upper().replace("/", "-").replace(" UTC", "Z"))
        if parsed_datetime.tzinfo:
            return parsed_datetime.timestamp()
        timestamps = {parsed_datetime.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1)}
    except ValueError, OverflowError:
        raise CallError(
            f"{option_name}: invalid time {text!r}; "
            "expected a value such as 2026-03-01, 2026-03-01T14:30, yesterday or 1772375400"
        ) from None
    if len(timestamps) > 1:
        raise CallError(
            f"{option_name}: time {text!r} is ambiguous, as the UTC offset changes then; "
            f"add an offset, as in {text}+01:00"
        )
    return timestamps.pop()


def _parse_named_period(text: str, now: float, calendar: Calendar, option_name: str) -> Period | None:
    """Return the period in `calendar` of the interval that `text` names, or None if it names none."""
    today = to_local_datetime(now, calendar.zone).date()
    interval = _parse_calendar_interval(text, today, calendar.fiscal_year_start, option_name)
    return None if interval is None else calendar.convert_to_period(interval)


def _parse_calendar_interval(
    text: str, today: date, fiscal_year_start: FiscalYearStart, option_name: str
) -> CalendarInterval | None:
    """Return the interval that `text` names, such as "last-month", "fy2026", "2026q1" or "2026-03", or None."""
    normalized_text = re.sub(r"[ _]+", "-", text.lower())
    normalized_text = _RELATIVE_DAY_ALIASES.get(normalized_text, normalized_text)
    if interval := _parse_relative_interval(normalized_text, today, fiscal_year_start):
        return interval
    if match := re.fullmatch(f"fy-?{_YEAR_PATTERN}", normalized_text):
        return CalendarInterval("fiscal-year", date(int(match["year"]), *fiscal_year_start))
    if match := re.fullmatch(f"{_YEAR_PATTERN}-?q(?P<quarter>[1-4])", normalized_text):
        return CalendarInterval.from_date(date(int(match["year"]), 3 * int(match["quarter"]), 1), "quarter")
    if re.fullmatch(_YEAR_LAST_DATE_PATTERN, text):
        raise CallError(f"{option_name}: date {text!r} is ambiguous; put the year first, as in 2026-03-01")
    return _parse_absolute_interval(text)


def _parse_relative_interval(text: str, today: date, fiscal_year_start: FiscalYearStart) -> CalendarInterval | None:
    """Return the interval of "this-UNIT", "last-UNIT" or the latest such weekday before `today`, or None."""
    qualifier, _, unit = text.partition("-")
    if qualifier in ("this", "last") and unit in CALENDAR_UNITS:
        current_interval = CalendarInterval.from_date(today, unit, fiscal_year_start)
        return current_interval if qualifier == "this" else current_interval.shift(-1)
    weekday_name = text.removeprefix("last-")
    if weekday_name in _WEEKDAY_NAMES:
        elapsed_days = (today.weekday() - _WEEKDAY_NAMES.index(weekday_name)) % 7 or 7
        return CalendarInterval("day", today - timedelta(elapsed_days))
    return None


def _parse_absolute_interval(text: str) -> CalendarInterval | None:
    """Return the year, month or day that `text` gives in one of `_DATE_FORMATS_BY_UNIT`, or None."""
    normalized_text = re.sub("[/.]", "-", text).replace(",", "")
    for unit, date_formats in _DATE_FORMATS_BY_UNIT.items():
        if text.isdigit() and len(text) != _DIGIT_COUNT_BY_UNIT[unit]:
            continue
        for date_format in date_formats:
            try:
                start_date = datetime.strptime(normalized_text, date_format).date()
            except ValueError:
                continue
            if 1970 <= start_date.year < 2200:
                return CalendarInterval(unit, start_date)
    return None
