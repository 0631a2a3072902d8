"""A `[[schedd]]` entry in the site file: no data counts as missing outside the schedd's lifetime."""

import pytest

from tests.support.histories import AB_CONFIG, get_report_hours, make_daily_jobs, make_day_range
from userprio import api

LIFETIME_ENTRY = '[[schedd]]\nname = "AP2"\nsince = 2026-03-07\nuntil = 2026-03-11\n'


@pytest.fixture
def two_schedd_database(write_file):
    """A database that covers ap1 for 20 days, and ap2 from the sixth day to the tenth."""
    history_paths = [
        write_file("1/history", make_daily_jobs(0, 20)),
        write_file("2/history", make_daily_jobs(5, 10, "b.u", "ap2")),
    ]
    api.ingest(history_paths, config=write_file("groups.conf", AB_CONFIG), pool_size=2)


def get_unused_and_unknown_hours(**options):
    return get_report_hours("b", "unused", "unknown", **make_day_range(1, 20), **options)


def find_stale_schedds(**options):
    warnings_text = " ".join(api.status(max_age="1d", **options).warnings)
    return [schedd_name for schedd_name in ("ap1", "ap2") if schedd_name in warnings_text]


def test_stored_lifetime_applies_until_entry_is_removed(switch_database, two_schedd_database, write_file):
    assert get_unused_and_unknown_hours() == [0, 14 * 24]
    api.ingest(site=write_file("site.toml", LIFETIME_ENTRY))
    assert get_unused_and_unknown_hours() == [14 * 24, 0]
    assert api.report().warnings == []
    api.ingest(site="site.toml")
    api.ingest(site=write_file("site.toml", "# nothing\n"))
    assert get_unused_and_unknown_hours() == [0, 14 * 24]
    journal = [row["detail"].partition(", by")[0] for row in api.status().rows if row["kind"] == "site file"]
    entry_text = "[[schedd]] name = AP2, since = 2026-03-07, until = 2026-03-11"
    assert journal == [f"added {entry_text}", f"removed {entry_text}"]


def test_site_option_of_report_uses_its_time_zone_and_is_not_stored(two_schedd_database, write_file):
    # In Chicago, 11 March starts 5 hours after the last record of ap2.
    site_path = write_file("site.toml", 'timezone = "America/Chicago"\n', LIFETIME_ENTRY)
    assert get_unused_and_unknown_hours(site=site_path) == [14 * 24 - 5, 5]
    assert get_unused_and_unknown_hours() == [0, 14 * 24]


def test_retired_schedd_is_exempt_from_max_age(two_schedd_database, write_file):
    assert find_stale_schedds() == ["ap1", "ap2"]
    assert find_stale_schedds(site=write_file("site.toml", LIFETIME_ENTRY)) == ["ap1"]


def test_gap_after_retirement_is_not_reported(two_schedd_database, write_file):
    api.ingest(site=write_file("site.toml", LIFETIME_ENTRY))
    assert api.ingest(write_file("3/history", make_daily_jobs(15, 16, "b.u", "ap2"))).warnings == []
    assert api.status().facts["gaps"] == 0


def test_entry_for_unknown_schedd_is_listed_by_status_with_suggestion(two_schedd_database, write_file):
    rows = api.status(site=write_file("site.toml", LIFETIME_ENTRY.replace("AP2", "ap22"))).rows
    [detail] = [row["detail"] for row in rows if row["name"] == "ap22"]
    assert "nothing of it is stored" in detail
    assert "ap2" in detail


@pytest.mark.parametrize(
    ("site_text", "line_number", "expected_message"),
    [
        (LIFETIME_ENTRY + LIFETIME_ENTRY, 6, "duplicate schedd"),
        (LIFETIME_ENTRY.replace("until", "untill"), 4, "no key untill"),
        (LIFETIME_ENTRY.replace("2026-03-11", "2026-03-07"), 4, "later than since"),
        (LIFETIME_ENTRY.replace("2026-03-11", "20260311"), 4, "must be a day"),
        (LIFETIME_ENTRY.replace('name = "AP2"\n', ""), 1, "name must be given"),
        ('[schedd]\nname = "ap2"\n', 1, "two brackets"),
    ],
    ids=["duplicate", "unknown key", "empty lifetime", "invalid date", "missing name", "single brackets"],
)
def test_invalid_entry_is_reported_with_line_number_and_creates_no_database(
    run_cli, write_file, tmp_path, site_text, line_number, expected_message
):
    result = run_cli("ingest", "--site", write_file("site.toml", site_text))
    assert result.code == 1
    assert f"site.toml:{line_number}: " in result.err
    assert expected_message in result.err
    assert not (tmp_path / "test.db").exists()
