"""A mistyped or ambiguous argument is either rejected or parsed as intended."""

from datetime import date
from zoneinfo import ZoneInfo

import pytest

from tests.support.ad_builders import ABC_CONFIG, DAY, T0, make_job_ad, map_column_by_key, parse_utc_time
from userprio import api
from userprio.core.periods import Calendar, to_local_datetime
from userprio.core.time_parsing import parse_calendar_time


@pytest.fixture(autouse=True)
def four_job_database(ingest_ads):
    """The default database, with jobs of 1, 2, 4 and 8 slot hours. The last ran on the day before `T0`."""
    job_ads = [
        make_job_ad(1, "a.b.u"),
        make_job_ad(2, "a.c.u", cores=2),
        make_job_ad(3, None, cores=4),
        make_job_ad(4, "a.u", T0 - DAY, cores=8),
    ]
    ingest_ads(*job_ads, config=ABC_CONFIG, pool_size=20)


@pytest.mark.parametrize(
    ("command_line", "expected_suggestion"),
    [("injest", "ingest"), ("Usage", "usage"), ("jbos 12", "jobs"), ("job 12", "jobs"), ("use --since 7d", "usage")],
)
def test_misspelled_command_is_rejected_with_suggestion(run_cli, command_line, expected_suggestion):
    result = run_cli(*command_line.split())
    assert result.code == 2
    assert result.out == ""
    assert f"did you mean {expected_suggestion}?" in result.err


@pytest.mark.parametrize("command_line", ["bob", "bob --allusers", "-most injest"])
def test_submitter_name_is_not_treated_as_misspelled_command(ingest_ads, run_cli, command_line):
    ingest_ads(make_job_ad(99, "bob"))
    assert run_cli(*command_line.split(), "-source", "jobs").code == 0


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("-duration 60", "-duration 60 requires -setceiling"),
        ("-source jobs -setfactor u@x 10 extra", "-setfactor: unexpected argument 'extra'"),
        ("-source jobs -setfactor u@x 10 -at yesterday", "-setfactor cannot be combined with -at"),
        ("-setfactor u@x 10 -inputfile userprio.ad", "-setfactor cannot be combined with -inputfile"),
    ],
)
def test_invalid_edit_flag_combination_error_names_flags(run_cli, command_line, expected_message):
    result = run_cli(*command_line.split())
    assert result.code == 1
    assert expected_message in result.err


@pytest.mark.parametrize("command", ["usage", "jobs", "report"])
@pytest.mark.parametrize("since", ["20260230", "202613", "2026031", "2026-02-30", "202603011430"])
def test_invalid_numeric_date_is_not_parsed_as_unix_time(run_cli, command, since):
    result = run_cli(command, "--since", since)
    assert result.code == 2
    assert result.err.startswith("userprio: --since: ")
    assert repr(since) in result.err


@pytest.mark.parametrize("since", ["202603", "20260301", 202603, 20260301, T0, f"@{T0}", date(2026, 3, 1)])
def test_valid_numeric_date_sets_period_start(since):
    assert api.usage(since=since).facts["total"]["slot_hours"] == 7


@pytest.mark.parametrize(
    ("time_text", "expected_local_time"),
    [
        ("last tuesday 18:00", "2026-03-24T18:00"),
        ("Monday at 9:05", "2026-03-30T09:05"),
        ("yesterday 18:00", "2026-03-30T18:00"),
        ("7d", "2026-03-24T13:00"),
        ("36 hours", "2026-03-30T02:00"),
        ("this-week", "2026-03-30T00:00"),
        ("last-quarter", "2025-10-01T00:00"),
    ],
)
def test_relative_time_is_parsed_in_time_zone(time_text, expected_local_time):
    zone = ZoneInfo("Europe/Berlin")
    timestamp = parse_calendar_time(time_text, parse_utc_time("2026-03-31T12:00"), Calendar(zone))
    assert to_local_datetime(timestamp, zone).isoformat(timespec="minutes").startswith(expected_local_time)


@pytest.mark.parametrize("command", ["usage", "jobs", "report"])
def test_repeated_group_option_selects_each_group(run_cli, command):
    result = run_cli(command, "--group", "a.b", "--group", "a.c", "--format", "json")
    assert [row["group"] for row in result.rows] == ["a.b", "a.c"]


def test_overlapping_groups_count_usage_once():
    assert api.usage(group=["a.b", "a", "A"]).facts["total"]["slot_hours"] == 11


def test_group_none_selects_jobs_without_group():
    assert map_column_by_key(api.usage(group="<none>").rows, "group", "subtree_slot_hours") == {"<none>": 4}
    assert map_column_by_key(api.jobs(group="<none>").rows, "group", "slot_hours") == {"<none>": 4}
    assert map_column_by_key(api.report(group="<none>").rows, "group", "used_hours") == {"<none>": 4}


@pytest.mark.parametrize("command", ["usage", "jobs", "report", "budget", "quotas", "status"])
@pytest.mark.parametrize("file_name", ["x.pdf", "x.XLSX"])
def test_unsupported_output_extension_is_rejected(run_cli, tmp_path, command, file_name):
    result = run_cli(command, "-o", file_name)
    assert result.code == 2
    assert f"--output {file_name}: cannot write" in result.err
    assert not (tmp_path / file_name).exists()


@pytest.mark.parametrize("command", ["usage", "jobs"])
@pytest.mark.parametrize(
    ("by_key", "expected_option"), [("group", "--group"), ("user", "--user"), ("schedd", "--by schedd")]
)
def test_by_key_in_where_error_suggests_option(run_cli, command, by_key, expected_option):
    result = run_cli(command, "--where", f'{by_key} == "a"')
    assert result.code == 2
    assert expected_option in result.err


@pytest.mark.parametrize("build_report", [api.usage, api.jobs, api.report])
def test_api_accepts_integer_year_and_zoneinfo(build_report):
    assert build_report(period=2026, tz=ZoneInfo("Asia/Tokyo")) == build_report(period="2026", tz="Asia/Tokyo")


@pytest.mark.parametrize(
    "options", [{"tz": 1}, {"period": 3}, {"top": "3"}, {"depth": 1.5}, {"every": "decade"}, {"group": 1.5}]
)
def test_api_invalid_argument_raises_call_error(options):
    with pytest.raises(api.CallError):
        api.usage(**options)


def test_render_prometheus_for_supporting_command_returns_metrics():
    assert "userprio_jobs 4\n" in api.render(api.status(), "prometheus")
    assert 'userprio_group_quota{group="a.b"} 5.0\n' in api.render(api.quotas(), "prometheus")


def test_render_prometheus_for_jobs_raises_call_error():
    with pytest.raises(api.CallError, match="unsupported format 'prometheus'"):
        api.render(api.jobs(), "prometheus")
