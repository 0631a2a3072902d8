"""`status`: the coverage and age of each schedd and source, as a table and as Prometheus gauges."""

import os
import time

import pytest

from tests.support.ad_builders import ABC_CONFIG, DAY, HOUR, T0, make_job_ad, make_running_ad, make_submitter_ad
from tests.support.histories import get_status_periods, make_daily_jobs, make_global_job_id
from userprio import api
from userprio.core.jobs.accounts import ScheddConfig
from userprio.store.database import open_writer
from userprio.store.ingest_state import SourceStatus, save_ingest_state
from userprio.store.registry import IdRegistry

NOW = int(time.time())
HISTORY_START_TIME = NOW // HOUR * HOUR - 30 * DAY


def save_failed_attempt(source_name, last_success_time, error_message):
    """Store an attempt to read `source_name` that failed just now."""
    with open_writer(None) as connection:
        save_ingest_state(connection, [SourceStatus(source_name, last_success_time, error_message, int(time.time()))])
        connection.commit()


def parse_gauges(result):
    """Return the Prometheus samples in the output of `result`, by series name without the prefix."""
    samples = (line.rpartition(" ") for line in result.out.splitlines() if not line.startswith("#"))
    return {name.removeprefix("userprio_"): float(value) for name, _, value in samples}


@pytest.fixture
def database_with_stale_schedd(write_file):
    """A database in which ap1 is covered up to this hour, and ap2 up to 20 days ago."""
    api.ingest(write_file("1/history", make_daily_jobs(0, 30, origin=HISTORY_START_TIME)))
    api.ingest(write_file("2/history", make_daily_jobs(0, 10, schedd="ap2", origin=HISTORY_START_TIME)))


def test_status_lists_covered_and_missing_periods_of_each_schedd(database_with_stale_schedd):
    assert get_status_periods("schedd", "ap1", HISTORY_START_TIME) == [(10, 720)]
    assert get_status_periods("schedd", "ap2", HISTORY_START_TIME) == [(10, 240)]
    assert get_status_periods("missing", "ap2", HISTORY_START_TIME) == [(0, 10), (240, 720)]


@pytest.mark.parametrize("width", [50, 80, 200])
def test_status_table_wraps_to_terminal_width_and_keeps_every_word(
    database_with_stale_schedd, run_cli, monkeypatch, width
):
    save_failed_attempt("schedd ap3", NOW - DAY, "cannot ask it: " + "no answer " * 30)
    monkeypatch.setenv("COLUMNS", str(width))
    table = run_cli("status").out
    overlong_lines = [line for line in table.splitlines() if len(line) > width]
    assert [line for line in overlong_lines if "/" not in line] == []  # A path is never broken.
    assert table.split() == api.render(api.status(), "table").split()
    assert table == api.render(api.status(), "table", width)


def test_status_table_describes_each_item(ingest_ads, run_cli, monkeypatch):
    ingest_ads(make_job_ad(1, seconds=2 * HOUR + 7, cores=3600), config="GROUP_NAMES = a\n", pool_size=1, at=T0)
    save_failed_attempt("negotiator of cm", T0 + 61, "cannot ask it")
    monkeypatch.setenv("COLUMNS", "200")
    assert {
        "jobs             charged, 1 job, 7,207 slot hours, 2026-03-01 to 2026-03-01 02:00",
        "configuration    1 group, since 2026-03-01",
        "pool size        1 slot",
        "source           negotiator of cm, last read 2026-03-01 00:01, failing: cannot ask it",
        "skipped records  0",
    } <= set(run_cli("status").out.splitlines())


@pytest.mark.parametrize(("run_seconds", "expected_end_time"), [(2 * HOUR + 7, "02:00"), (67, "00:01:08")])
def test_title_includes_seconds_only_for_a_short_period(ingest_ads, run_seconds, expected_end_time):
    ingest_ads(make_job_ad(1, seconds=run_seconds))
    for report in (api.usage(), api.jobs()):
        assert f"2026-03-01 to 2026-03-01 {expected_end_time} (UTC)" in report.title
    assert api.usage(period="2020").warnings[0].endswith(f"2026-03-01 to 2026-03-01 {expected_end_time}")


def test_max_age_warns_about_each_stale_schedd(database_with_stale_schedd, run_cli):
    assert run_cli("status").code == 0
    assert run_cli("status", "--max-age", "21d").code == 0
    result = run_cli("status", "--max-age", "1d")
    assert result.code == 3
    assert result.err.count("\n") == 1
    assert "ap2 is covered only" in result.err
    assert "read its queue too" in result.err
    assert "[[schedd]]" in result.err


def test_max_age_fails_for_old_history_with_new_queue_dump(database_with_stale_schedd, run_cli, write_file):
    queue_path = write_file("queue", make_running_ad(9000, start=NOW - HOUR, **make_global_job_id("ap2", 9000)))
    api.ingest(queue_path)
    assert "not together with its history" in run_cli("status", "--max-age", "1d").err
    api.ingest([write_file("again", queue_path.read_text()), "2/history"])
    assert "as a dump long after its newest record" in run_cli("status", "--max-age", "1d").err


def test_schedd_that_never_responded_is_listed_and_missing_until_retired(write_file, run_cli):
    api.ingest(write_file("history", make_daily_jobs(0, 30, origin=HISTORY_START_TIME)))
    save_failed_attempt("schedd ap3", 0, "cannot ask it")
    assert [row["detail"] for row in api.status().rows if row["name"] == "schedd ap3"] == [
        "failing, and never read: cannot ask it"
    ]
    assert "schedd ap3 has never been read" in run_cli("status", "--max-age", "1d").err
    assert "ap3 is missing" in api.usage().warnings[0]
    api.ingest(site=write_file("site.toml", '[[schedd]]\nname = "ap3"\nuntil = 2020-01-01\n'))
    assert run_cli("status", "--max-age", "1d").code == 0
    assert api.usage().warnings == []


@pytest.mark.parametrize(("failure_seconds", "expected_code"), [(HOUR, 0), (2 * DAY, 3), (100 * DAY, 3)])
def test_failing_source_warns_only_after_max_age(write_file, run_cli, failure_seconds, expected_code):
    api.ingest(write_file("history", make_daily_jobs(0, 30, origin=HISTORY_START_TIME)))
    save_failed_attempt("negotiator of cm", NOW - failure_seconds, "cannot ask it")
    assert run_cli("status", "--max-age", "1d").code == expected_code


def test_flocked_in_schedd_is_missing_only_if_its_query_failed(database_with_stale_schedd, run_cli):
    with open_writer(None) as connection:
        IdRegistry(connection).update_schedd("ap2", config=ScheddConfig(local_pool_names=["cm"]))
        connection.commit()
    assert run_cli("status", "--max-age", "1d").code == 0
    assert get_status_periods("missing", "ap2", HISTORY_START_TIME) == [(0, 10)]
    save_failed_attempt("schedd ap2", HISTORY_START_TIME + 10 * DAY, "cannot ask it")
    assert run_cli("status", "--max-age", "1d").code == 3
    assert get_status_periods("missing", "ap2", HISTORY_START_TIME) == [(0, 10), (240, 720)]


def test_sources_of_changing_host_names_do_not_accumulate(write_file, monkeypatch):
    history_path = write_file("history", make_daily_jobs(0, 1))
    for run_index in range(25):
        monkeypatch.setattr(
            os, "uname", lambda run_index=run_index: os.uname_result(("Linux", f"pod{run_index}", "", "", ""))
        )
        monkeypatch.setattr(time, "time", lambda run_index=run_index: NOW + 2 * run_index * DAY)
        api.ingest(history_path)
    host_names = {source["name"].partition(":")[0] for source in api.status().facts["sources"]}
    assert host_names == {f"pod{run_index}" for run_index in range(4, 25)}
    assert get_status_periods("schedd") == [(10, 24)]


def test_max_age_on_empty_database_warns(run_cli):
    api.ingest(pool_size=1)
    assert "holds no job, queue or snapshot" in run_cli("status", "--max-age", "1d").err


def test_status_gauges_include_data_age_and_schedd_coverage(database_with_stale_schedd, run_cli):
    gauges = parse_gauges(run_cli("status", "--format", "prometheus"))
    assert gauges['schedd_covered_timestamp_seconds{schedd="ap2"}'] == HISTORY_START_TIME + 10 * DAY
    assert gauges["newest_data_timestamp_seconds"] == HISTORY_START_TIME + 30 * DAY
    assert (
        NOW - (HISTORY_START_TIME + 30 * DAY)
        <= gauges["newest_data_age_seconds"]
        <= time.time() + 1 - (HISTORY_START_TIME + 30 * DAY)
    )


@pytest.mark.parametrize(("age_seconds", "expected_requested"), [(60, 7), (2 * HOUR, None)])
def test_quota_gauges_omit_expired_demand(ingest_ads, run_cli, age_seconds, expected_requested):
    ingest_ads(
        make_submitter_ad("a.b.u@x", NOW - age_seconds, idle_slots=7, running_slots=0), config=ABC_CONFIG, pool_size=10
    )
    gauges = parse_gauges(run_cli("quotas", "--format", "prometheus"))
    assert gauges.get('group_requested{group="a.b"}') == expected_requested
    assert ('group_allocated{group="a.b"}' in gauges) == bool(expected_requested)
    assert gauges['group_quota{group="a.b"}'] == 5
    assert age_seconds <= gauges["quotas_age_seconds"] <= time.time() + 1 - (NOW - age_seconds)


def test_quota_gauges_omit_unknown_demand(ingest_ads, run_cli):
    ingest_ads(config=ABC_CONFIG, pool_size=10)
    result = run_cli("quotas", "--format", "prometheus")
    assert not [name for name in parse_gauges(result) if name.startswith(("group_requested", "group_in_use"))]
    assert "nan" not in result.out.lower()
