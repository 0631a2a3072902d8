"""`jobs`: job rows, run rows and the detail view of one job."""

import csv
import io
import json
import tracemalloc
from collections import Counter
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.ad_builders import (
    ABC_CONFIG,
    DAY,
    HOUR,
    T0,
    make_epoch_ad,
    make_job_ad,
    make_running_ad,
    map_column_by_key,
)
from tests.support.histories import make_global_job_id
from tests.support.simulation import simulate_pool
from userprio import api
from userprio.cli.main import main
from userprio.commands.jobs import command as command_module

APRIL_START_TIME = T0 + 31 * DAY
# Job 7 runs for 2 hours in a.b, is moved to a.c, and runs there across the end of March.
FIRST_RUN_ATTRIBUTES = {"JobStartDate": APRIL_START_TIME - 10 * HOUR, "QDate": APRIL_START_TIME - 13 * HOUR}
TOTAL_ATTRIBUTES = {
    "CumulativeSlotTime": 12.0 * HOUR,
    "RemoteWallClockTime": 6.0 * HOUR,
    "NumJobStarts": 2,
    "ExitCode": 0,
}
TWO_RUN_JOB_ADS = (
    make_epoch_ad(7, "a.b.ann", APRIL_START_TIME - 10 * HOUR, 2 * HOUR, cores=2, **FIRST_RUN_ATTRIBUTES),
    make_job_ad(
        7,
        "a.c.ann",
        APRIL_START_TIME - HOUR,
        4 * HOUR,
        cores=2,
        NumShadowStarts=2,
        **FIRST_RUN_ATTRIBUTES,
        **TOTAL_ATTRIBUTES,
    ),
)


def to_utc(timestamp):
    return datetime.fromtimestamp(timestamp, UTC)


def list_job_ids(*job_ids, **options):
    """Return the `cluster.proc` of each row of `api.jobs`."""
    return [row["job"].split("#")[1] for row in api.jobs(*job_ids, **options).rows]


def test_job_row_for_a_period_has_job_attributes_and_hours_in_the_period(ingest_ads, switch_database):
    ingest_ads(*TWO_RUN_JOB_ADS, config=ABC_CONFIG)
    [row] = api.jobs(period="2026-04").rows
    expected = {"job": "ap#7.0#1700000000", "submitter": "a.c.ann@x", "group": "a.c", "status": "completed"}
    expected |= {
        "submitted": to_utc(APRIL_START_TIME - 13 * HOUR),
        "started": to_utc(APRIL_START_TIME - 10 * HOUR),
        "ended": to_utc(APRIL_START_TIME + 3 * HOUR),
    }
    expected |= {"exit_code": 0, "runs": 2, "cores": 2, "wait_hours": 3, "slot_hours": 6, "doubt": None, "cost": None}
    assert {key: row[key] for key in expected} == expected
    assert map_column_by_key(api.jobs(period="2026-03", runs=True).rows, "group", "slot_hours") == {"a.b": 4, "a.c": 2}
    assert map_column_by_key(api.jobs(group="a.b").rows, "submitter", "slot_hours") == {"a.b.ann@x": 4}


def test_job_status_follows_record_kind_and_exit_code(ingest_ads):
    ingest_ads(
        make_job_ad(1, ExitCode=0),
        make_job_ad(2, ExitCode=3),
        make_job_ad(3, ExitBySignal="true", ExitSignal=9),
        make_job_ad(4, JobStatus=3, CompletionDate=0),
        make_epoch_ad(5),
    )
    ingest_ads(make_running_ad(6))
    outcome_by_cluster = {row["job"][3]: (row["status"], row["exit_code"], row["signal"]) for row in api.jobs().rows}
    assert outcome_by_cluster == {
        "1": ("completed", 0, None),
        "2": ("failed", 3, None),
        "3": ("failed", None, 9),
        "4": ("removed", None, None),
        "5": ("queued", None, None),
        "6": ("running", None, None),
    }


def test_job_that_never_ran_is_listed_in_the_period_of_its_removal(ingest_ads):
    never_started_attributes = {
        "JobStartDate": None,
        "JobCurrentStartDate": None,
        "NumJobStarts": 0,
        "JobStatus": 3,
        "QDate": T0,
    }
    ingest_ads(make_job_ad(1), make_job_ad(2, start=APRIL_START_TIME + HOUR, seconds=0, **never_started_attributes))
    assert list_job_ids(period="2026-03") == ["1.0"]
    assert list_job_ids(period="2026-04") == ["2.0"]
    [row] = api.jobs("2").rows
    assert row["slot_hours"] == 0
    assert row["wait_hours"] is None
    assert list_job_ids(period="2026-04", runs=True) == []


def test_job_details_list_runs_accounts_and_hours_per_interval(ingest_ads, run_cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    ingest_ads(*TWO_RUN_JOB_ADS, make_job_ad(8), config=ABC_CONFIG)
    expected_output = """\
Job ap#7.0#1700000000
  It was submitted at 2026-03-31 11:00:00, and waited 3 hours.
  It ran from 2026-03-31 14:00:00 to 2026-03-31 16:00:00 on 2 cores: 4 slot hours, paid by a.b.ann@x in a.b.
  It ran from 2026-03-31 23:00:00 to 2026-04-01 03:00:00 on 2 cores: 8 slot hours, paid by a.c.ann@x in a.c.
  It completed at 2026-04-01 03:00:00.
  It is charged 12 slot hours:
    6 in March 2026
    6 in April 2026
"""
    result = run_cli("jobs", "7.0")
    assert result.code == 0
    assert result.out == expected_output
    assert result.err == ""
    document = json.loads(run_cli("jobs", 7, "--every", "day", "--tz", "Europe/Berlin", "--format", "json").out)
    assert map_column_by_key(document["periods"], "period", "slot_hours") == {"31 March 2026": 4, "1 April 2026": 8}
    assert map_column_by_key(document["runs"], "submitter", "slot_hours") == {"a.b.ann@x": 4, "a.c.ann@x": 8}


@pytest.mark.parametrize(
    ("wait_seconds", "expected_text"),
    [(1, "1 second"), (67, "67 seconds"), (600, "10 minutes"), (5400, "90 minutes"), (9000, "2.5 hours")],
)
def test_job_details_format_the_wait_in_a_suitable_unit(ingest_ads, run_cli, wait_seconds, expected_text):
    ingest_ads(make_job_ad(1, QDate=T0 - wait_seconds))
    assert f", and waited {expected_text}.\n" in run_cli("jobs", "1.0").out


def test_partial_job_ids_match_a_cluster_a_job_or_a_schedd(ingest_ads, switch_database):
    cluster_ads = [make_job_ad(5, GlobalJobId=f'"ap#5.{proc_id}#1700000000"', ProcId=proc_id) for proc_id in (0, 1, 10)]
    ingest_ads(*cluster_ads, make_job_ad(5, **make_global_job_id("other", 5)), make_job_ad(6))
    assert sorted(list_job_ids(5)) == ["5.0", "5.0", "5.1", "5.10"]
    assert list_job_ids("5.10") == ["5.10"]
    assert list_job_ids("AP#5.0#1700000000") == ["5.0"]
    assert list_job_ids("other#5") == ["5.0"]
    assert sorted(list_job_ids(["5.1", "ap#5", 6, "6.0"])) == ["5.0", "5.1", "5.10", "6.0"]
    with pytest.raises(api.CallError, match="expected a string"):
        api.jobs(5.10)


def test_doubtful_jobs_are_listed_with_their_reason(ingest_ads, run_cli):
    ingest_ads(make_job_ad(1), make_job_ad(2, CumulativeSlotTime=1e9))
    [row] = api.jobs(doubtful=True).rows
    assert row["job"] == "ap#2.0#1700000000"
    assert row["slot_hours"] == 1
    assert row["doubt"] in run_cli("jobs", "--doubtful").out
    assert list_job_ids(["1", "2"], doubtful=True) == ["2.0"]
    assert list_job_ids(doubtful=True, runs=True) == ["2.0"]
    assert "There are no such jobs." in run_cli("jobs", "--doubtful", "--until", T0 + 1, "--where", "false").out


def test_sort_top_and_columns_options_select_rows_and_columns(ingest_ads, run_cli):
    ingest_ads(
        make_job_ad(1, cores=2, QDate=T0 - HOUR), make_job_ad(2, cores=3), make_job_ad(3, cores=1, QDate=T0 - 2 * HOUR)
    )
    assert list_job_ids(top=2) == ["2.0", "1.0"]
    assert list_job_ids(sort="wait_hours") == ["3.0", "1.0", "2.0"]
    assert api.jobs(top=1).facts["total"]["slot_hours"] == 6
    csv_text = run_cli("jobs", "--columns", "cores,status", "--top", 1, "--format", "csv").out
    assert csv_text == "job,cores,status\nap#2.0#1700000000,3.0,completed\n"


@pytest.mark.parametrize(
    ("arguments", "expected_code", "expected_message"),
    [
        ("9", 2, "unknown job 9; nearest ids: 7.0"),
        ("9", 2, "a job that has not yet started is not stored"),
        ("7.1", 2, "nearest ids: 7.0"),
        ("ap#7.0#5", 2, "unknown job ap#7.0#5"),
        ("apx#7.0", 2, "did you mean ap?"),
        ("ann", 2, "invalid job id 'ann'"),
        ("--user anne", 2, "did you mean ann?"),
        ("--group a.bb", 2, "did you mean a.b"),
        ("--columns slot_hour", 2, "did you mean slot_hours"),
        ("--sort waits", 2, "there is no column waits"),
        ("--every day", 2, "use `userprio usage`"),
        ("--top 0", 2, "--top must be at least 1, got 0"),
        ("--period 2020", 3, "the database holds 2026-03-31"),
        ("--since 2030", 3, "the database holds 2026-03-31"),
        ("7 --until 2020", 3, "the database holds 2026-03-31"),
        ("7 --uncharged", 3, "omit --uncharged"),
    ],
)
def test_jobs_with_invalid_arguments_prints_error_and_exit_code(
    ingest_ads, run_cli, arguments, expected_code, expected_message
):
    ingest_ads(*TWO_RUN_JOB_ADS, config=ABC_CONFIG)
    result = run_cli("jobs", *arguments.split())
    assert result.code == expected_code
    assert expected_message in result.err
    assert expected_code == 3 or not result.out


@pytest.mark.parametrize("run_flags", [[], ["--runs"]])
def test_rows_in_small_batches_give_the_same_output_in_every_format(ingest_ads, run_cli, monkeypatch, run_flags):
    ingest_ads(
        *TWO_RUN_JOB_ADS, *(make_job_ad(100 + hour, start=T0 + hour * HOUR) for hour in range(20)), config=ABC_CONFIG
    )
    output_by_format = {
        output_format: run_cli("jobs", *run_flags, "--format", output_format).out for output_format in ("json", "csv")
    }
    monkeypatch.setattr(command_module, "JOB_ROW_BATCH_SIZE", 3)
    assert {
        output_format: run_cli("jobs", *run_flags, "--format", output_format).out for output_format in output_by_format
    } == output_by_format
    rows = json.loads(output_by_format["json"])["rows"]
    assert [list(row) for row in csv.DictReader(io.StringIO(output_by_format["csv"]))] == [list(row) for row in rows]

    lines = run_cli("jobs", *run_flags).out.split("\n\n")[1].splitlines()
    assert len(lines) == len(rows) + 4
    assert len({line.index(".00") for line in [*lines[2:-2], lines[-1]]}) == 1
    assert lines[-1].split()[:3] == [str(len(rows)), "runs" if run_flags else "jobs", "32.00"]
    assert run_cli("jobs", *run_flags, "--format", "markdown").out.count("\n|") == len(rows) + 3


def test_peak_memory_with_ten_times_the_rows_stays_constant(ingest_ads, monkeypatch):
    monkeypatch.setattr(command_module, "JOB_ROW_BATCH_SIZE", 100)
    ingest_ads(*(make_job_ad(minute + 1, start=T0 + 60 * minute, seconds=59) for minute in range(4000)))

    def measure_peak_bytes(row_count):
        tracemalloc.start()
        main(["jobs", "--until", str(T0 + 60 * row_count), "--output", "jobs.json"])
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(1)  # Excludes the lazy imports from the measurements.
    assert measure_peak_bytes(4000) < 1.5 * measure_peak_bytes(400)


SITE_TOML = """
[[rate]]
until = 2026-01-03
core_hour = 0.0137
[[rate]]
since = 2026-01-04
slot_hour = 0.031
gpu_hour = 0.6
bill_waste = false
[[move]]
from = "physics.cms"
to = "biology"
user = "user03"
since = 2026-01-02
until = 2026-01-05
"""
FILTER_STRATEGIES = {
    "group": st.lists(st.sampled_from(["physics", "physics.cms", "biology", "<none>"]), max_size=2),
    "user": st.lists(st.sampled_from(["user03", "user07@example.org", "user09"]), max_size=2),
    "where": st.sampled_from(['ProjectName == "survey"', 'Owner != "user03"']),
    "scale": st.sampled_from(["2.5", 'ProjectName == "survey" ? 3 : 1']),
    "tz": st.sampled_from(["Asia/Kathmandu", "America/St_Johns", "Pacific/Auckland"]),
}


def test_rows_for_any_period_zone_and_filter_sum_to_usage_total(ingest_ads, write_file):
    pool = simulate_pool(2, days=5, jobs_per_day=50, median_run_hours=3, evicted_share=0.25, edited_share=0.6)
    schedd_with_epochs, schedd_with_history, schedd_with_queue = pool.schedds
    ingest_ads(
        pool.get_history(schedd_with_epochs).get_text(),
        pool.get_history(schedd_with_history).get_text(),
        pool.get_epoch_history(schedd_with_epochs).get_text(),
        config=pool.config,
    )
    ingest_ads(
        pool.format_queue(schedd_with_queue, pool.schedds[schedd_with_queue].get_next_up_time(pool.start + 3 * DAY)),
        site=write_file("site.toml", SITE_TOML),
    )
    arbitrary_periods = st.builds(
        lambda start_time, duration_seconds: {"since": start_time, "until": start_time + duration_seconds},
        st.integers(pool.start + DAY // 2, pool.start + 5 * DAY),
        st.integers(1, 4 * DAY),
    )
    day_periods = st.builds(lambda day: {"period": f"2026-01-0{day}"}, st.integers(2, 5))
    example_count_by_has_usage = Counter()

    @settings(max_examples=60)
    @given(arbitrary_periods | day_periods | st.just({}), st.fixed_dictionaries({}, optional=FILTER_STRATEGIES))
    def assert_rows_sum_to_usage(period_options, filters):
        usage = api.usage(by="submitter", **period_options, **filters)
        total = usage.facts["total"]
        job_report, run_report = (
            api.jobs(runs=has_row_per_run, **period_options, **filters) for has_row_per_run in (False, True)
        )
        for report in (job_report, run_report):
            assert sum(row["slot_hours"] for row in report.rows) == pytest.approx(total["slot_hours"], abs=1e-7)
            assert sum(row["cost"] or 0 for row in report.rows) == pytest.approx(total["cost"] or 0)
            assert report.facts["total"]["cost"] == pytest.approx(total["cost"])
        hours_by_submitter = Counter()
        for row in run_report.rows:
            hours_by_submitter[row["submitter"]] += row["slot_hours"]
        expected_hours = {row["submitter"]: row["slot_hours"] for row in usage.rows if row["slot_hours"]}
        assert hours_by_submitter == pytest.approx(expected_hours, abs=1e-7)
        example_count_by_has_usage[bool(expected_hours)] += 1

    assert_rows_sum_to_usage()
    assert example_count_by_has_usage[True] > 30


def test_jobs_with_equal_end_times_are_ordered_independently_of_ingest_order(ingest_ads, switch_database):
    for ingest_order in (["ap1", "ap2"], ["ap2", "ap1"]):
        switch_database()
        for schedd in ingest_order:
            ingest_ads(make_job_ad(1, **make_global_job_id(schedd, 1)))
        assert [row["job"].partition("#")[0] for row in api.jobs().rows] == ["ap1", "ap2"]
