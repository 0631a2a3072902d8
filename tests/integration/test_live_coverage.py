"""Coverage when two real schedds of one pool are ingested into one PostgreSQL database."""

import contextlib
import time

import pytest

from tests.support.ad_builders import ABC_CONFIG, HOUR, map_column_by_key
from tests.support.real_pool import start_pool, wait_until
from userprio import api

FIRST_SCHEDD, SECOND_SCHEDD = "ap1@cm.example.org", "ap2@cm.example.org"
# The collector is on the same host but has another master, so the family security session is not valid for it.
SECOND_SCHEDD_CONFIG = (
    f"DAEMON_LIST = MASTER SCHEDD\nSCHEDD_NAME = {SECOND_SCHEDD}\nMASTER_NAME = ap2\nSEC_USE_FAMILY_SESSION = false\n"
)


@pytest.fixture(scope="module")
def running_access_points():
    with (
        start_pool(f"{ABC_CONFIG}SCHEDD_NAME = {FIRST_SCHEDD}\n", needs_tools=False) as first_access_point,
        start_pool(SECOND_SCHEDD_CONFIG, first_access_point.port, needs_tools=False) as second_access_point,
    ):
        wait_until(
            lambda: (
                first_access_point.run_tool("condor_status", "-schedd", "-af", "Name").split()
                == [FIRST_SCHEDD, SECOND_SCHEDD]
            )
        )
        run_jobs(first_access_point, "a.b", 2)
        run_jobs(second_access_point, "a.c", 2)
        yield first_access_point, second_access_point


@pytest.fixture
def access_points(running_access_points, create_postgresql_database, monkeypatch):
    monkeypatch.setenv("USERPRIO_DB", create_postgresql_database())
    monkeypatch.setenv("CONDOR_CONFIG", str(running_access_points[0].client_config_path))
    return running_access_points


def count_history_jobs(*access_points):
    history_paths = [access_point.spool_directory / "history" for access_point in access_points]
    return sum(path.read_text().count("\n*** ") for path in history_paths if path.exists())


def run_jobs(access_point, group, job_count):
    """Submit `job_count` jobs of one second to `group`, and wait until they are in the history."""
    expected_count = count_history_jobs(access_point) + job_count
    access_point.submit_jobs("alice", "arguments = 1", f"accounting_group = {group}", f"queue {job_count}")
    wait_until(lambda: count_history_jobs(access_point) == expected_count)


@contextlib.contextmanager
def limit_history_queries(access_point, max_records):
    """Set the schedd's HISTORY_HELPER_MAX_HISTORY to `max_records` for the duration of the block."""

    def set_limit(limit):
        access_point.append_config(f"HISTORY_HELPER_MAX_HISTORY = {limit}")
        access_point.run_tool("condor_reconfig", "-schedd")
        wait_until(
            lambda: access_point.run_tool("condor_config_val", "-schedd", "HISTORY_HELPER_MAX_HISTORY") == f"{limit}\n"
        )

    set_limit(max_records)
    try:
        yield
    finally:
        set_limit(50000)


def run_local_ingest(access_point, unread_schedd_names=()):
    """Run `userprio ingest` as a cron job on `access_point` would, and assert the schedds that it warns about."""
    with pytest.MonkeyPatch.context() as environment_patch:
        environment_patch.setenv("CONDOR_CONFIG", str(access_point.daemon_config_path))
        assert [warning.partition(":")[0] for warning in api.ingest().warnings] == list(unread_schedd_names)


def load_coverage_end_time(schedd_name):
    return int(map_column_by_key(api.status().facts["schedds"], "name", "end")[schedd_name].timestamp())


def load_job_count():
    return api.status().facts["jobs"]


def load_status_rows(kind):
    return [row for row in api.status().rows if row["kind"] == kind]


def test_cron_line_on_one_access_point_names_unread_schedd_until_it_is_read(access_points, run_cli, monkeypatch):
    def run_cron_line(access_point):
        monkeypatch.setenv("CONDOR_CONFIG", str(access_point.daemon_config_path))
        return run_cli("ingest", "--db", "pool.db")

    first_access_point, second_access_point = access_points
    wait_until(
        lambda: SECOND_SCHEDD in first_access_point.run_tool("condor_status", "-submitters", "-af", "ScheddName")
    )
    first_result = run_cron_line(first_access_point)
    assert first_result.code == 3
    assert first_result.err.count(SECOND_SCHEDD) == 1

    start_time = int(time.time())
    wait_until(lambda: time.time() > start_time + 3)
    assert run_cron_line(first_access_point) == (0, "", "")
    assert SECOND_SCHEDD in run_cli("status", "--db", "pool.db").err
    assert run_cli("status", "--db", "pool.db", "--nagios").out.startswith(f"USERPRIO WARNING - {SECOND_SCHEDD}")
    report_options = {"db": "pool.db", "since": start_time, "until": start_time + 2}
    row_by_group = {row["group"]: row for row in api.report(**report_options).rows}
    assert row_by_group["a.b"]["unused_hours"] * HOUR == pytest.approx(5 * 2)
    assert row_by_group["a.c"]["unused_hours"] == 0
    assert row_by_group["a.c"]["unknown_hours"] * HOUR == pytest.approx(5 * 2)

    assert run_cron_line(second_access_point) == (0, "", "")
    assert run_cli("status", "--db", "pool.db", "--nagios").code == 0
    assert api.report(group="a.c", **report_options).rows[0]["unused_hours"] * HOUR == pytest.approx(5 * 2)


def test_status_and_report_with_one_stale_schedd_name_that_schedd(access_points, run_cli):
    first_access_point, second_access_point = access_points
    run_local_ingest(first_access_point, [SECOND_SCHEDD])
    run_local_ingest(second_access_point)
    assert run_cli("status", "--max-age", "10m").code == 0

    stale_end_time = load_coverage_end_time(SECOND_SCHEDD)
    run_jobs(second_access_point, "a.c", 2)
    wait_until(lambda: time.time() > stale_end_time + 30)
    run_local_ingest(first_access_point)
    midpoint_time = (stale_end_time + load_coverage_end_time(FIRST_SCHEDD)) // 2
    result = run_cli("status", "--max-age", int(time.time()) - midpoint_time)
    assert result.code == 3
    assert SECOND_SCHEDD in result.err
    assert FIRST_SCHEDD not in result.err

    period_options = {"since": stale_end_time, "until": stale_end_time + 30}
    report = api.report(**period_options)
    assert f"{SECOND_SCHEDD} is missing" in report.notes[0]
    row_by_group = {row["group"]: row for row in report.rows}
    assert row_by_group["a.b"]["unused_hours"] * HOUR == pytest.approx(5 * 30)
    assert row_by_group["a.b"]["unknown_hours"] * HOUR == pytest.approx(0)
    assert row_by_group["a.c"]["unused_hours"] * HOUR == pytest.approx(0)
    assert row_by_group["a.c"]["unknown_hours"] * HOUR == pytest.approx(5 * 30)

    run_local_ingest(second_access_point)
    assert run_cli("status", "--max-age", int(time.time()) - midpoint_time).code == 0
    assert api.report(**period_options).notes == []
    assert load_job_count() == count_history_jobs(*access_points)


def test_truncated_history_response_leaves_gap_until_limit_is_raised(access_points):
    first_access_point, second_access_point = access_points
    assert api.ingest(pool=first_access_point.host).warnings == []
    initial_job_count = load_job_count()
    with limit_history_queries(second_access_point, 3):
        run_jobs(second_access_point, "a.c", 8)
        assert "HISTORY_HELPER_MAX_HISTORY" in " ".join(api.ingest(pool=first_access_point.host).warnings)
        run_jobs(second_access_point, "a.c", 1)
        api.ingest(pool=first_access_point.host)
        assert load_job_count() == initial_job_count + 3 + 1
        assert [row["name"] for row in load_status_rows("gap")] == [SECOND_SCHEDD]
        assert SECOND_SCHEDD in api.report().warnings[0]
    assert api.ingest(pool=first_access_point.host).warnings == []
    assert load_job_count() == initial_job_count + 8 + 1
    assert load_status_rows("gap") == []


def test_truncated_first_history_response_marks_earlier_period_as_missing(access_points):
    def load_schedds_missing_before(timestamp):
        return [row["name"] for row in load_status_rows("missing") if row["start"] < timestamp]

    first_access_point, second_access_point = access_points
    run_jobs(second_access_point, "a.c", 2)
    with limit_history_queries(second_access_point, 2):
        assert "HISTORY_HELPER_MAX_HISTORY" in " ".join(api.ingest(pool=first_access_point.host).warnings)
        coverage_start_time = next(row["start"] for row in load_status_rows("schedd") if row["name"] == SECOND_SCHEDD)
        assert load_schedds_missing_before(coverage_start_time) == [SECOND_SCHEDD]
        assert load_job_count() == count_history_jobs(first_access_point) + 2
    api.ingest(pool=first_access_point.host)
    assert load_schedds_missing_before(coverage_start_time) == []
    assert load_job_count() == count_history_jobs(*access_points)
