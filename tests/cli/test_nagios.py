"""The states and exit codes of `status --nagios`."""

import time

import pytest

from tests.support.ad_builders import make_job_ad
from tests.support.histories import make_daily_jobs, make_hourly_jobs


@pytest.fixture
def database_with_gap(ingest_ads):
    """The default database, with old jobs and one coverage gap."""
    ingest_ads(make_daily_jobs(0, 1))
    ingest_ads(make_daily_jobs(3, 4))


def test_nagios_with_recent_data_reports_ok(ingest_ads, run_cli):
    ingest_ads(make_hourly_jobs(-3, 0, origin=int(time.time()), schedd="ap2"))
    performance_data = "jobs=3 gaps=0 doubtful_jobs=0 skipped_records=0"
    result = run_cli("status", "--nagios", "--max-age", "1h")
    assert result.code == 0
    assert result.out == f"USERPRIO OK - 3 jobs of 1 schedd, and no gap | {performance_data}\n"
    assert result.err == ""


def test_nagios_with_gap_reports_warning(database_with_gap, run_cli):
    result = run_cli("status", "--nagios", "--max-age", "5000w")
    assert result.code == 1
    assert result.out.startswith("USERPRIO WARNING - ")
    assert "gaps=1" in result.out


def test_nagios_with_data_older_than_max_age_reports_critical(database_with_gap, run_cli):
    result = run_cli("status", "--nagios", "--max-age", "1h")
    assert result.code == 2
    assert result.out.startswith("USERPRIO CRITICAL - ")
    assert "newest data" in result.out


@pytest.mark.parametrize(
    "invalid_arguments", [["--db", "no|such.db"], ["--max-age", "soon"], ["--typo"], ["--format", "json"]]
)
def test_nagios_on_any_error_reports_unknown(ingest_ads, run_cli, invalid_arguments):
    ingest_ads(make_job_ad(1))
    result = run_cli("status", "--nagios", *invalid_arguments)
    assert result.code == 3
    assert result.out.startswith("USERPRIO UNKNOWN - ")
    assert "|" not in result.out
    assert result.err == ""


@pytest.mark.parametrize(("age_hours", "expected_code"), [(23, 0), (25, 2)])
def test_nagios_without_max_age_allows_one_day(ingest_ads, run_cli, age_hours, expected_code):
    ingest_ads(make_hourly_jobs(-age_hours - 3, -age_hours, origin=int(time.time())))
    assert run_cli("status", "--nagios").code == expected_code


@pytest.mark.parametrize(
    "arguments", [["status", "--nagios=1"], ["status", "-nagios"], ["--nagios", "status"], ["stauts", "--nagios"]]
)
def test_nagios_with_malformed_command_line_reports_unknown(run_cli, arguments):
    result = run_cli(*arguments)
    assert result.code == 3
    assert result.out.startswith("USERPRIO UNKNOWN - ")


def test_nagios_on_unexpected_exception_reports_unknown(run_cli, monkeypatch):
    monkeypatch.setattr("userprio.cli.commands.build_status_report", lambda **_: 1 / 0)
    assert run_cli("status", "--nagios") == (3, "USERPRIO UNKNOWN - ZeroDivisionError: division by zero\n", "")
