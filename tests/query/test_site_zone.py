"""The site's time zone and fiscal year apply to every command, whatever zone the reader has."""

import copy
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path
from zoneinfo import TZPATH

import pytest

from tests.support.ad_builders import parse_utc_time
from tests.support.frozen_databases import restore_frozen_database
from tests.support.histories import AB_CONFIG, make_daily_jobs
from userprio import api

RATE_CHANGE = "[[rate]]\nuntil = 2026-03-02\ncore_hour = 1\n[[rate]]\nsince = 2026-03-02\ncore_hour = 2\n"
AWARD = '[[award]]\ngroup = "a"\nsince = 2026-03-02\ncore_hours = 100\n'
BERLIN_KEY = 'timezone = "Europe/Berlin"\n'
# One core runs for the 48 hours from 2026-03-01 00:00 UTC. The price doubles at local midnight on 2 March.
UTC_COST, BERLIN_COST, TOKYO_COST = 24 + 2 * 24, 23 + 2 * 25, 15 + 2 * 33


@pytest.fixture
def ingest_two_days(ingest_ads, write_file):
    """A function that ingests 48 core hours of group a with the site file `site_text`."""
    return lambda site_text=RATE_CHANGE, **options: ingest_ads(
        make_daily_jobs(0, 2), config=AB_CONFIG, pool_size=2, site=write_file("site.toml", site_text), **options
    )


def get_cost(**options):
    return api.usage(**options).facts["total"]["cost"]


def get_day_start(day, **options):
    return api.usage(period=day, **options).facts["start"]


@pytest.mark.parametrize("reader_options", [{}, {"tz": "America/Denver"}, {"tz": "local"}])
@pytest.mark.parametrize(
    ("site_key", "ingest_options", "expected_cost"),
    [("", {}, UTC_COST), ("", {"tz": "Asia/Tokyo"}, TOKYO_COST), (BERLIN_KEY, {"tz": "Asia/Tokyo"}, BERLIN_COST)],
)
def test_cost_in_any_reader_zone_uses_site_zone(
    ingest_two_days, set_time_zone, site_key, ingest_options, reader_options, expected_cost
):
    ingest_two_days(site_key + RATE_CHANGE, **ingest_options)
    set_time_zone("Australia/Sydney")
    assert get_cost(**reader_options) == expected_cost


@pytest.mark.parametrize(
    ("tz_variable", "winter_offset_hours", "summer_offset_hours"),
    [
        ("Europe/Berlin", 1, 2),
        (":Europe/Berlin", 1, 2),
        ("CET-1CEST,M3.5.0,M10.5.0/3", 1, 2),
        ("XST5XDT", -5, -4),
        ("<+0530>-5:30", 5.5, 5.5),
        ("UTC+3", -3, -3),
        ("", 0, 0),
        ("No/Such_Zone", 0, 0),
    ],
)
def test_default_zone_from_tz_variable_keeps_its_rules(
    ingest_two_days, set_time_zone, tz_variable, winter_offset_hours, summer_offset_hours
):
    set_time_zone(tz_variable)
    ingest_two_days()
    set_time_zone("Asia/Tokyo")
    assert get_day_start("2026-03-01").utcoffset() == timedelta(hours=winter_offset_hours)
    assert get_day_start("2026-07-01").utcoffset() == timedelta(hours=summer_offset_hours)


def test_default_zone_from_unnamed_file_survives_its_deletion(ingest_two_days, set_time_zone, tmp_path):
    zone_file = Path(TZPATH[0], "Europe/Berlin").copy(tmp_path / "zone")
    set_time_zone(f":{zone_file}")
    ingest_two_days()
    set_time_zone("Asia/Tokyo")
    zone_file.unlink()
    assert get_cost() == BERLIN_COST
    assert copy.deepcopy(get_day_start("2026-07-01")).utcoffset() == timedelta(hours=2)


def test_default_zone_from_fixed_offset_object_keeps_its_sign(ingest_two_days):
    ingest_two_days(tz=timezone(timedelta(hours=9)))
    assert get_cost() == TOKYO_COST


def test_default_zone_after_later_ingest_in_other_zone_is_unchanged(ingest_two_days, set_time_zone):
    ingest_two_days()
    set_time_zone("Europe/Berlin")
    ingest_two_days(tz="Asia/Tokyo", rebuild=True)
    assert get_cost() == UTC_COST


def test_site_zone_after_key_is_removed_is_default_zone(ingest_two_days):
    ingest_two_days(tz="Asia/Tokyo")
    ingest_two_days(BERLIN_KEY + RATE_CHANGE)
    assert get_cost() == BERLIN_COST
    ingest_two_days()
    assert get_cost() == TOKYO_COST


@pytest.mark.parametrize(("site_key", "expected_cost"), [("", TOKYO_COST), (BERLIN_KEY, BERLIN_COST)])
def test_site_option_of_report_uses_its_key_or_default_zone(ingest_two_days, write_file, site_key, expected_cost):
    ingest_two_days("# Nothing yet.\n", tz="Asia/Tokyo")
    assert get_cost(site=write_file("draft.toml", site_key, RATE_CHANGE), tz="UTC") == expected_cost


def test_award_dates_in_other_report_zone_use_site_zone(ingest_two_days):
    ingest_two_days(AWARD, tz="Asia/Tokyo")
    assert api.budget(at="2026-03-04", tz="UTC").rows[0]["used"] == 33


def test_move_dates_in_other_report_zone_use_site_zone(ingest_two_days):
    ingest_two_days('[[move]]\nfrom = "a"\nto = "b"\nsince = 2026-03-02\n', tz="Asia/Tokyo")
    assert api.usage(group="b", tz="UTC").facts["total"]["slot_hours"] == 33


def test_copy_into_new_database_carries_default_zone(ingest_two_days, switch_database):
    source_location = switch_database()
    ingest_two_days(tz="Asia/Tokyo")
    switch_database()
    api.ingest(source_location)
    assert get_cost() == TOKYO_COST


def test_copy_of_site_file_into_other_zone_warns_once(ingest_two_days, ingest_ads):
    ingest_two_days(tz="Asia/Tokyo", db="source.db")
    ingest_ads(make_daily_jobs(0, 2))
    [warning] = api.ingest("source.db").warnings
    assert "were in Asia/Tokyo, and this database reads them in UTC" in warning
    assert api.ingest("source.db").warnings == []


def test_upgrade_stores_zone_of_its_ingest():
    restore_frozen_database("0002")
    api.ingest(rebuild=True, tz="Asia/Tokyo")
    assert api.usage().facts["zone"] == "Asia/Tokyo"


def test_reports_without_tz_option_use_site_zone(ingest_two_days):
    ingest_two_days(BERLIN_KEY + AWARD)
    times = [
        *(build_report(period="2026-03").facts["start"] for build_report in (api.usage, api.jobs, api.report)),
        api.budget(at="2026-03-02").facts["at"],
        api.quotas(at="2026-03-02").facts["time"],
        api.status().facts["start"],
    ]
    assert [local_time.utcoffset() for local_time in times] == [timedelta(hours=1)] * 6


def test_at_option_of_each_command_uses_fiscal_year_and_site_zone(ingest_two_days):
    ingest_two_days(BERLIN_KEY + 'year_starts = "03-02"\n' + AWARD)
    expected_time = datetime(2026, 3, 1, 23, tzinfo=UTC)
    assert api.quotas(at="fy2026").facts["time"] == expected_time
    assert api.budget(at="fy2026").facts["at"] == expected_time
    assert api.table(at="fy2026").reference_time == expected_time.timestamp()


@pytest.mark.parametrize("is_site_in_same_run", [False, True])
def test_ingest_at_option_uses_fiscal_year_and_site_zone(ingest_two_days, ingest_ads, write_file, is_site_in_same_run):
    site_text = BERLIN_KEY + 'year_starts = "03-02"\n'
    ingest_two_days("# Nothing yet.\n" if is_site_in_same_run else site_text, at="2025")
    site_path = write_file("site.toml", site_text) if is_site_in_same_run else None
    ingest_ads(config="GROUP_NAMES = b\nGROUP_QUOTA_b = 1\n", at="fy2026", site=site_path)
    assert api.usage(group="a").facts["total"]["slot_hours"] == 23


@pytest.mark.parametrize("value", ['"Mars/Olympus"', '"local"', '"localtime"', '""', "1", '"../../etc/passwd"'])
def test_timezone_key_with_invalid_value_is_rejected_with_its_line(write_file, value):
    with pytest.raises(api.Error, match=r"site\.toml:2: timezone must be"):
        api.ingest(site=write_file("site.toml", f'name = "x"\ntimezone = {value}\n'))


@pytest.mark.parametrize("text", ["", "\n", "\ufeff"])
def test_ingest_with_empty_site_file_keeps_stored_one(ingest_two_days, write_file, text):
    ingest_two_days()
    with pytest.raises(api.Error, match="the site file is empty"):
        api.ingest(site=write_file("empty.toml", text))
    assert get_cost() == UTC_COST


def test_ingest_with_only_comment_in_site_file_clears_stored_one(ingest_two_days, write_file):
    ingest_two_days()
    api.ingest(site=write_file("comment.toml", "# No rates.\n"))
    assert get_cost() is None


def test_report_with_empty_site_file_has_no_rates(ingest_two_days, write_file):
    ingest_two_days()
    assert get_cost(site=write_file("empty.toml")) is None


@pytest.mark.parametrize("value", ["0", "7", "0401", "11.03", "010326", "000000401", "99999999", 0, 401, 11.03, True])
def test_since_with_short_bare_number_is_rejected(ingest_two_days, value):
    ingest_two_days()
    with pytest.raises(api.CallError, match="--since: invalid"):
        api.usage(since=value)


@pytest.mark.parametrize("value", ["20260302", 20260302, 20260302.0, date(2026, 3, 2), "1772409600", 1772409600.0])
def test_since_with_numeric_date_or_timestamp_is_accepted(ingest_two_days, value):
    ingest_two_days()
    assert api.usage(since=value).facts["start"].timestamp() == parse_utc_time("2026-03-02T00:00")


def test_since_with_at_sign_is_unix_seconds(ingest_two_days):
    ingest_two_days()
    assert api.usage(since="@401").facts["start"].timestamp() == 401
