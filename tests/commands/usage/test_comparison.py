"""Comparisons are like for like, in `usage --compare` and on the pages. Every day has 24 slot hours on each core."""

import pytest

from tests.support.ad_builders import DAY, HOUR, make_job_ad, parse_utc_time
from tests.support.histories import AB_CONFIG, make_daily_jobs, make_hourly_jobs
from userprio import api


@pytest.fixture
def ingest_constant_usage(ingest_ads):
    """A function that stores a new schedd with one busy core from `start_text` to `end_text`, in jobs of a day."""

    def ingest_days(start_text, end_text):
        start_time, end_time = parse_utc_time(start_text + "T00:00"), parse_utc_time(end_text + "T00:00")
        start_times = range(start_time, end_time, DAY)
        ads = [make_job_ad(index + 1, start=start, seconds=DAY) for index, start in enumerate(start_times)]
        ingest_ads(*ads, config=AB_CONFIG, pool_size=2, at=start_time)

    return ingest_days


def get_comparisons(compare="previous", **options):
    """Return the slot hours, their earlier value and their change, for group a in each interval."""
    rows = api.usage(group="a", compare=compare, **options).rows
    return [(row["slot_hours"], row["before_slot_hours"], row["change_slot_hours"]) for row in rows]


@pytest.mark.parametrize(
    ("options", "expected_day_counts"),
    [
        ({"period": "2026-04"}, [(10, 10)]),
        ({"period": "2026-03"}, [(31, 28)]),
        ({"period": "2026q2"}, [(10, 10)]),
        ({"since": "2026-04-01"}, [(10, 10)]),
        ({"since": "2026-03-01", "every": "month"}, [(31, 28), (10, 10)]),
        ({"since": "2026-03-01", "until": "2026-04-06", "every": "month"}, [(31, 28), (5, 5)]),
        ({"since": "2026-02-20", "until": "2026-04-01", "every": "month"}, [(9, 9), (31, 28)]),
        ({"period": "2026", "every": "quarter"}, [(90, 92), (10, 10)]),
    ],
)
def test_previous_period_has_the_same_elapsed_part(ingest_constant_usage, options, expected_day_counts):
    ingest_constant_usage("2025-10-01", "2026-04-11")
    expected_rows = [(24 * days, 24 * earlier, 24 * (days - earlier)) for days, earlier in expected_day_counts]

    assert get_comparisons(**options) == expected_rows
    total = api.usage(compare="previous", **options).facts["total"]
    assert total["change_slot_hours"] == sum(change for _, _, change in expected_rows)


@pytest.mark.parametrize(
    ("options", "expected_day_counts"),
    [
        ({"period": "2024-02"}, [(29, 28)]),
        ({"period": "2025-02"}, [(28, 29)]),
        ({"period": "2025-02-28"}, [(1, 1)]),
        ({"period": "2024-02-28"}, [(1, 1)]),
        ({"period": "2024"}, [(366, 365)]),
        ({"period": "2025-03"}, [(10, 10)]),
        ({"period": "2025", "every": "month"}, [(31, 31), (28, 29), (10, 10)]),
        ({"since": "2024-01-01", "every": "year"}, [(366, 365), (69, 69)]),
    ],
)
def test_year_comparison_uses_the_same_dates(ingest_constant_usage, options, expected_day_counts):
    ingest_constant_usage("2023-01-01", "2025-03-11")

    assert get_comparisons("year", **options) == [
        (24 * days, 24 * earlier, 24 * (days - earlier)) for days, earlier in expected_day_counts
    ]


def test_year_comparison_of_leap_day_is_unknown(ingest_constant_usage):
    ingest_constant_usage("2023-01-01", "2024-03-11")

    assert get_comparisons("year", period="2024-02-29") == [(24, None, None)]
    assert get_comparisons("year", since="2024-02-28", until="2024-03-02", every="day") == [
        (24, 24, 0),
        (24, None, None),
        (24, 24, 0),
    ]
    assert set(get_comparisons("year", period="2024-02-29", every="hour")) == {(1, None, None)}


def test_year_comparison_of_fiscal_year_uses_the_fiscal_year_before(ingest_constant_usage, write_file):
    ingest_constant_usage("2023-07-01", "2025-07-01")
    site_path = write_file("site.toml", 'year_starts = "07-01"\n')

    assert get_comparisons("year", period="fy2024", site=site_path) == [(24 * 365, 24 * 366, -24)]


def test_year_comparison_by_hour_ignores_clock_changes(ingest_constant_usage):
    ingest_constant_usage("2025-03-20", "2026-04-10")
    options = {"since": "2026-03-29", "until": "2026-03-31", "every": "hour", "tz": "Europe/Berlin"}

    assert set(get_comparisons("year", **options)) == {(1, 1, 0)}


def test_overlapping_earlier_periods_each_have_their_waits(ingest_ads):
    start_time = parse_utc_time("2026-03-01T00:00")
    ingest_ads(
        *(make_job_ad(day + 1, start=start_time + day * DAY, QDate=start_time + day * (DAY - HOUR)) for day in range(4))
    )
    rows = api.usage(group="a", since="2026-03-02", until="2026-03-04", every="day", compare="previous").rows

    assert [(row["wait_mean_hours"], row["before_wait_mean_hours"]) for row in rows] == [(1, 0), (2, 1)]


@pytest.mark.parametrize("missing_side", ["earlier", "current"])
@pytest.mark.parametrize(("missing_hours", "is_known"), [(12, True), (13, False)])
def test_change_is_unknown_if_a_schedd_is_missing_for_over_five_percent(
    ingest_ads, missing_side, missing_hours, is_known
):
    """Each side has 240 hours. A history covers the time from the end of its tenth job."""
    hour_range = (missing_hours - 10, 480) if missing_side == "earlier" else (-24, 480 - missing_hours)
    ingest_ads(make_daily_jobs(-1, 20), config=AB_CONFIG, pool_size=2)
    ingest_ads(make_hourly_jobs(*hour_range, group="b.u", schedd="ap2"))
    options = {"since": "2026-03-11", "until": "2026-03-21"}

    assert get_comparisons(**options) == [(240, 240, 0 if is_known else None)]
    assert api.statements(**options)["a"].total.figures["change"] == (0 if is_known else None)


def test_gap_makes_only_the_changes_of_adjacent_intervals_unknown(ingest_ads):
    ingest_ads(make_hourly_jobs(-48, 52), config=AB_CONFIG, pool_size=2)
    ingest_ads(make_hourly_jobs(60, 120))
    options = {"since": "2026-03-01", "until": "2026-03-06", "every": "day"}

    assert [change for _, _, change in get_comparisons(**options)] == [0, 0, None, None, 0]
    assert api.usage(compare="previous", **options).facts["total"]["change_slot_hours"] is None


def test_unfinished_month_is_compared_with_the_same_part_in_words(ingest_constant_usage):
    ingest_constant_usage("2026-02-01", "2026-04-02")

    assert "Compared with the same part of March 2026." in api.usage(period="2026-04", compare="previous").notes
    assert "about as much as in the same part of March 2026" in api.statements(period="2026-04")["a"].render_html()
