"""`Calendar`: intervals in a time zone, with a fiscal year."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from userprio.core.errors import CallError
from userprio.core.periods import HOUR, Calendar, FiscalYearStart, Period

BERLIN = ZoneInfo("Europe/Berlin")
CALENDAR = Calendar(BERLIN, FiscalYearStart(month=7, day=1))


def make_period(start, end):
    """Return the period between the ISO times `start` and `end` in Berlin."""
    return Period(*(int(datetime.fromisoformat(text).replace(tzinfo=BERLIN).timestamp()) for text in (start, end)))


def test_split_by_day_across_clock_change_has_23_hour_day():
    days = CALENDAR.split_period(make_period("2026-03-28", "2026-03-31"), "day")
    assert [day.duration_seconds / HOUR for day in days] == [24, 23, 24]


def test_split_by_fiscal_year_uses_fiscal_year_start():
    assert CALENDAR.split_period(make_period("2026-01-01", "2027-01-01"), "fiscal-year") == [
        make_period("2026-01-01", "2026-07-01"),
        make_period("2026-07-01", "2027-01-01"),
    ]


@pytest.mark.parametrize(
    ("start", "end", "expected_name"),
    [
        ("2026-03-01", "2026-04-01", "March 2026"),
        ("2026-07-01", "2027-07-01", "the fiscal year 2026, July 2026 to June 2027"),
        ("2026-03-02", "2026-03-09", None),
        ("2026-03-01", "2026-03-15", None),
    ],
)
def test_period_has_name_only_if_it_is_one_named_unit(start, end, expected_name):
    assert CALENDAR.format_period_name(make_period(start, end)) == expected_name


@pytest.mark.parametrize(
    ("start", "end", "unit", "expected_start"),
    [
        ("2026-03-01", "2026-04-01", None, "2026-02-01"),
        ("2026-03-01", "2026-05-01", None, "2026-01-01"),
        ("2026-03-01", "2026-03-11", None, "2026-02-19"),
        ("2026-03-01", "2026-03-11", "month", "2026-02-01"),
        ("2026-03-01T06:00", "2026-03-01T08:00", None, "2026-03-01T04:00"),
    ],
)
def test_previous_period_has_equal_months_days_or_seconds(start, end, unit, expected_start):
    assert CALENDAR.compute_previous_period(make_period(start, end), unit) == make_period(expected_start, start)


def test_expand_period_by_month_extends_to_month_boundaries():
    assert CALENDAR.expand_period(make_period("2026-03-15", "2026-05-01"), "month") == make_period(
        "2026-03-01", "2026-05-01"
    )


def test_split_by_hour_above_interval_limit_raises_with_count():
    with pytest.raises(CallError, match="--every hour: the period has 200,001 intervals; the maximum is 200,000"):
        CALENDAR.split_period(Period(0, 200_000 * HOUR + 1), "hour")
