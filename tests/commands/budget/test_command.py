"""`budget`: the used and remaining amounts of awards, and their exhaustion dates."""

import csv
import io
from datetime import UTC, datetime
from unittest import mock

import pytest

from tests.support.ad_builders import ABC_CONFIG, DAY, HOUR, T0, make_job_ad, map_column_by_key, parse_utc_time
from tests.support.histories import AB_CONFIG, make_daily_jobs
from userprio import api

YEAR_START_TIME = parse_utc_time("2026-01-01T00:00")
APRIL = "2026-04-01"


def make_award_toml(group="a", **fields):
    """Return the TOML of an [[award]] for `group` with `fields`."""
    return f'[[award]]\ngroup = "{group}"\n' + "".join(f"{key} = {value}\n" for key, value in fields.items())


@pytest.fixture
def site_writer(ingest_ads, write_file):
    """A function that stores `texts` as the site file, in a database with two jobs.

    Group a.b uses 2 cores for 200 days from January 1, and a.c uses 1 core and 3 GPUs throughout March.
    """
    march_job_ad = make_job_ad(2, "a.c.v", parse_utc_time("2026-03-01T00:00"), 31 * DAY, RequestGPUs=3)
    ingest_ads(
        make_job_ad(1, "a.b.u", YEAR_START_TIME, 200 * DAY, cores=2, RequestGPUs=0),
        march_job_ad,
        config=ABC_CONFIG,
        at=YEAR_START_TIME,
    )
    return lambda *texts: api.ingest(site=write_file("site.toml", *texts))


def test_award_counts_the_subtree_and_forecasts_exhaustion_from_the_last_30_days(switch_database, site_writer):
    site_writer(make_award_toml(since="2026-02-01", until="2027-01-01", core_hours=10_000))
    expected_used_hours = 59 * 48 + 31 * 24
    expected_exhaustion_time = parse_utc_time("2026-04-01T00:00") + round((10_000 - expected_used_hours) / 3 * HOUR)
    [row] = api.budget(at=APRIL).rows
    assert row["group"] == "a"
    assert row["unit"] == "core_hours"
    assert row["awarded"] == 10_000
    assert row["used"] == expected_used_hours
    assert row["remaining"] == 10_000 - expected_used_hours
    assert row["runs_out"] == datetime.fromtimestamp(expected_exhaustion_time, UTC)
    assert row["start"] == datetime(2026, 2, 1, tzinfo=UTC)
    assert row["end"] == datetime(2027, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("stored_day_ranges", "report_day"),
    [([(0, 3)], 3), ([(0, 3)], 10), ([(0, 5), (15, 20)], 20), ([(0, 40)], 50)],
    ids=["a short history", "ingest stopped", "a gap", "a long history that ends early"],
)
def test_burn_rate_excludes_time_that_is_not_covered(write_file, stored_day_ranges, report_day):
    history_paths = [
        write_file(f"{start_day}/history", make_daily_jobs(start_day, end_day))
        for start_day, end_day in stored_day_ranges
    ]
    site_path = write_file("site.toml", make_award_toml(slot_hours=2000))
    api.ingest(history_paths, config=write_file("groups.conf", AB_CONFIG), pool_size=2, at=T0, site=site_path)
    expected_remaining_hours = 2000 - sum(24 * (end_day - start_day) for start_day, end_day in stored_day_ranges)
    [row] = api.budget(at=T0 + report_day * DAY).rows
    assert row["remaining"] == expected_remaining_hours
    assert row["runs_out"].timestamp() == T0 + report_day * DAY + expected_remaining_hours * HOUR


def test_minutes_since_the_last_ingest_are_not_reported_missing(site_writer):
    site_writer(make_award_toml(since="2026-02-01", slot_hours=1e6))
    with mock.patch("time.time", return_value=YEAR_START_TIME + 200 * DAY + 300):
        assert api.budget(tz="UTC").notes == ["This period is not over: its figures reach to 2026-07-20."]


def test_award_that_lasts_or_has_no_recent_usage_has_no_exhaustion_date(site_writer):
    site_writer(make_award_toml("a.b", until="2026-06-01", slot_hours=10_000), make_award_toml("a.c", gpu_hours=5000))
    assert map_column_by_key(api.budget(at="2026-05-15").rows, "group", "runs_out") == {"a.b": None, "a.c": None}
    assert map_column_by_key(api.budget(at="2026-05-15").rows, "group", "used") == {"a.b": 134 * 48, "a.c": 31 * 72}


@pytest.mark.parametrize(
    ("award_fields", "zone_name", "expected_day"),
    [
        ({"slot_hours": 480}, "UTC", "2026-01-10T00:00+00:00"),  # Exhausted in the last second of the day.
        ({"slot_hours": 481}, "UTC", "2026-01-11T00:00+00:00"),
        ({"slot_hours": 480}, "Asia/Kolkata", "2026-01-11T00:00+05:30"),
        ({"slot_hours": 480, "since": "2026-02-01"}, "UTC", "2026-02-10T00:00+00:00"),
        ({"slot_hours": 480, "since": "1990-01-01"}, "UTC", "2026-01-10T00:00+00:00"),
        ({"slot_hours": 90 * 48}, "UTC", "2026-03-31T00:00+00:00"),
        ({"cost": 4.8}, "UTC", "2026-03-10T00:00+00:00"),  # No rate is effective before March.
        ({"slot_hours": 0, "since": "2026-02-01"}, "UTC", "2026-02-01T00:00+00:00"),
    ],
)
def test_exhausted_award_has_the_day_of_its_exhaustion(site_writer, award_fields, zone_name, expected_day):
    rate_toml = "[[rate]]\nsince = 2026-03-01\nslot_hour = 0.01\n"
    site_writer(
        rate_toml, make_award_toml("a.b", **award_fields), make_award_toml("a.c", since="2026-03-20", gpu_hours=200)
    )
    for report_time in (APRIL + "T06:00", "2027-01-01"):
        assert api.budget(at=report_time, tz=zone_name).rows[0]["runs_out"] == datetime.fromisoformat(expected_day)
    assert api.budget(at=APRIL).rows[1]["runs_out"] == datetime(2026, 3, 22, tzinfo=UTC)


def test_statement_with_exhausted_award_shows_the_exhaustion_date(site_writer, ingest_ads):
    ingest_ads(pool_size=10)
    site_writer(make_award_toml("a.b", slot_hours=500))
    html = api.render_page(api.page(period="2026", group="a.b"))
    assert "which ran out on 11 January 2026" in html
    assert "used up 11 Jan 2026" in html


def test_only_effective_awards_count_each_from_site_midnight(site_writer):
    site_writer(
        'timezone = "Europe/Berlin"\n',
        make_award_toml("a.b", until="2026-03-29", slot_hours=9000),
        make_award_toml("a.b", since="2026-03-29", slot_hours=7000),
    )

    def get_used_by_awarded_amount(report_time):
        return map_column_by_key(api.budget(at=report_time).rows, "awarded", "used")

    assert get_used_by_awarded_amount("2026-03-28") == {9000: 2 * (86 * 24 - 1)}
    assert get_used_by_awarded_amount("2026-03-29") == {7000: 0}
    assert get_used_by_awarded_amount("2026-03-30") == {7000: 2 * 23}


def test_cost_award_applies_each_days_rate_and_matches_usage(site_writer):
    rates_toml = (
        "[[rate]]\nuntil = 2026-03-10\ncore_hour = 0.00311\n[[rate]]\nsince = 2026-03-10\ncore_hour = 0.00733\n"
    )
    start_dates = [f"2026-03-0{day}" for day in range(1, 10)]
    site_writer(rates_toml, *(make_award_toml(since=start_date, cost=100) for start_date in start_dates))
    for days_at_first_rate, start_date, row in zip(
        range(9, 0, -1), start_dates, api.budget(at=APRIL).rows, strict=True
    ):
        expected_cost = 72 * (days_at_first_rate * 0.00311 + 22 * 0.00733)
        assert row["used"] == pytest.approx(expected_cost)
        assert row["remaining"] == pytest.approx(100 - expected_cost)
        assert api.usage(group="a", since=start_date, until=APRIL).facts["total"]["cost"] == pytest.approx(
            expected_cost
        )


def test_cost_award_with_unpriced_usage_is_unknown_or_has_a_note(site_writer):
    site_writer(make_award_toml(cost=100))
    [row] = api.budget(at=APRIL).rows
    assert row["used"] is None
    assert row["remaining"] is None
    assert row["runs_out"] is None
    site_writer(make_award_toml("a.b", cost=100), "[[rate]]\nsince = 2026-03-31\nslot_hour = 1\n")
    partly_priced_report = api.budget(at=APRIL)
    assert partly_priced_report.rows[0]["used"] == 48
    assert (
        "Some use of a.b does not count against its award, as no [[rate]] was in force." in partly_priced_report.notes
    )


@pytest.mark.parametrize(
    ("award_fields", "expected_code"),
    [
        ({"slot_hours": 830}, 0),
        ({"slot_hours": 820}, 3),
        ({"slot_hours": 820, "warn_at": 0.95}, 0),
        ({"slot_hours": 2000, "warn_at": 0.25}, 3),
        ({"slot_hours": 0}, 3),
    ],
)
def test_budget_above_warn_at_exits_with_3(site_writer, run_cli, award_fields, expected_code):
    site_writer(make_award_toml("a.c", **award_fields))
    result = run_cli("budget", "--at", APRIL)
    assert result.code == expected_code
    assert ("a.c has used 744.00 of its award" in result.err) == bool(expected_code)


def test_budget_in_each_format_shows_the_balances(site_writer, run_cli):
    site_writer(make_award_toml("a.c", since="2026-03-01", slot_hours=500), make_award_toml("<none>", slot_hours=1e6))
    rows = run_cli("budget", "--at", APRIL, "--format", "json").rows
    assert rows[0]["remaining"] == -244
    assert rows[0]["runs_out"][:10] == "2026-03-21"
    assert csv.DictReader(io.StringIO(run_cli("budget", "--format", "csv").out)).fieldnames == list(rows[0])
    assert "used up 2026-03-21" in run_cli("budget", "--at", APRIL).out
    prometheus_text = run_cli("budget", "--at", APRIL, "--format", "prometheus").out
    assert (
        'userprio_award_remaining{group="a.c",unit="slot_hours",since="2026-03-01",until=""} -244.0\n'
        in prometheus_text
    )
    assert 'userprio_award_used{group="<none>",unit="slot_hours",since="",until=""} 5064.0\n' in prometheus_text
    assert api.render(api.budget(at=APRIL), "prometheus") == prometheus_text


def test_group_option_selects_the_awards_of_a_subtree(site_writer):
    site_writer(*(make_award_toml(group, slot_hours=1e6) for group in ("<none>", "a", "a.b", "a.c")))
    assert [row["group"] for row in api.budget(group="a").rows] == ["a", "a.b", "a.c"]
    assert [row["group"] for row in api.budget(group=["a.c", "a.b"]).rows] == ["a.b", "a.c"]


def test_budget_with_invalid_input_explains_the_problem(site_writer, run_cli, write_file):
    assert "write an [[award]]" in run_cli("budget").err
    site_writer(make_award_toml(since="2026-03-01", slot_hours=1e6))
    assert "did you mean a.b" in run_cli("budget", "--group", "a.bb").err
    assert "No award is in force then." in run_cli("budget", "--at", "2026-02").out
    result = run_cli("budget", "--site", write_file("other.toml", make_award_toml("a.bb", cost=1)))
    assert result.code == 3
    assert "other.toml:2: no group a.bb was ever configured or used; did you mean a.b" in result.err


@pytest.mark.parametrize(
    "command", [["usage"], ["jobs"], ["report"], ["report", "--format", "html"], ["budget", "--at", APRIL]]
)
@pytest.mark.parametrize(
    ("old_name", "move_text", "new_name"), [("a", "a to z", "z"), ("A.c", "a to z", "z.c"), ("a.b", "a.b to x", "y")]
)
def test_renamed_group_is_rejected_with_its_move_and_new_name(
    site_writer, ingest_ads, run_cli, command, old_name, move_text, new_name
):
    ingest_ads(config="GROUP_NAMES = x, y, z, z.c\n", pool_size=10, at=APRIL)
    moves = [
        f'[[move]]\nfrom = "{source}"\nto = "{target}"\n' for source, target in (("a", "z"), ("a.b", "x"), ("x", "y"))
    ]
    site_writer(*moves, make_award_toml(slot_hours=1e6))
    result = run_cli(*command, "--group", old_name)
    assert result.code == 2
    assert result.out == ""
    assert (
        result.err
        == f"userprio: there is no group {old_name}, as the site file moves {move_text}; give --group {new_name}\n"
    )
    assert "there is no group" not in run_cli(*command, "--group", new_name).err


def test_burn_rate_after_ingest_stops_uses_the_last_stored_days_then_is_unknown(ingest_ads, write_file, run_cli):
    ingest_ads(
        make_daily_jobs(0, 39),
        make_daily_jobs(39, 40, cores=31),
        site=write_file("site.toml", make_award_toml(slot_hours=1e6)),
    )
    assert [api.budget(at=T0 + day * DAY).rows[0]["per_day"] for day in (40, 69, 71)] == [48, 48, None]
    result = run_cli("budget", "--at", T0 + 71 * DAY)
    assert result.out.split()[-1] == "unknown"
    assert "not known when awards run out" in result.out


@pytest.fixture
def run_budget(ingest_ads, write_file, run_cli):
    """A function that runs `budget` on one award, after a job of `seconds` at a price of 1 per slot hour."""

    def run_with_award(award_fields, seconds):
        ingest_ads(
            make_job_ad(1, seconds=seconds),
            site=write_file("site.toml", "[[rate]]\nslot_hour = 1\n", make_award_toml(**award_fields)),
        )
        return run_cli("budget", "--at", APRIL)

    return run_with_award


@pytest.mark.parametrize(
    ("award_fields", "seconds"),
    [
        ({"slot_hours": 100}, 90 * HOUR),
        ({"slot_hours": 100, "warn_at": 0.5}, 50 * HOUR),
        ({"slot_hours": 100, "warn_at": 1}, 100 * HOUR),
        ({"cost": 100, "warn_at": 0.75}, 75 * HOUR),
        ({"slot_hours": 9}, 8 * HOUR + 360),
        ({"cost": 9}, 8 * HOUR + 360),
    ],
)
def test_budget_exactly_at_warn_at_warns(run_budget, award_fields, seconds):
    result = run_budget(award_fields, seconds)
    assert result.code == 3
    assert "a has used" in result.err


@pytest.mark.parametrize(
    ("award_fields", "seconds"), [({"slot_hours": 100}, 90 * HOUR - 1), ({"cost": 100}, 90 * HOUR - 36)]
)
def test_budget_one_second_or_cent_below_warn_at_does_not_warn(run_budget, award_fields, seconds):
    result = run_budget(award_fields, seconds)
    assert result.code == 0
    assert result.err == ""
