"""A job with invalid attributes is charged for its known runs, and does not affect other jobs."""

import functools
import json
import time

import pytest

from tests.support.ad_builders import (
    DAY,
    FIXTURES,
    HOUR,
    T0,
    make_epoch_ad,
    make_job_ad,
    make_running_ad,
    read_text,
)
from tests.support.usage_queries import get_nonzero_usage_by_key, get_usage_by_key
from userprio import api

ODD_JOBS_DIRECTORY = FIXTURES / "odd-jobs"
NEVER_STARTED_ATTRIBUTES = frozendict(
    JobStartDate=None,
    JobCurrentStartDate=None,
    LastRemoteWallClockTime=None,
    NumShadowStarts=None,
    JobStatus=3,
    CompletionDate=0,
    NumJobStarts=0,
    RemoteWallClockTime=0,
    CumulativeSlotTime=0,
)
TWO_RUN_ATTRIBUTES = frozendict(JobStartDate=T0 - 2 * HOUR, RemoteWallClockTime=2 * HOUR)

DAEMON_ATTRIBUTE_SETS = frozendict(
    startd={"StarterExitStatus": 0, "BadputCausedByDraining": "false"},
    epoch={"EpochAdType": '"SPAWN"', "EpochWriteDate": 5},
    slot={"PartitionableSlot": "true", "SlotWeight": 1, "IsAccountingGroup": "true", "IdleJobs": 1},
    nested={"Aaa": '[ MyType = "Machine" ]', "Args": '"*** EPOCH ClusterId=1"'},
)
REJECTED_EXPRESSIONS = frozendict(
    clock="time()",
    current_time="CurrentTime",
    quoted_current_time="'CurrentTime'",
    formatted_clock="formatTime()",
    random='strcat("p", random(1000000))',
    indirect_random='eval(strcat("ran", "dom(1000)"))',
    exponential=f"[a0 = 1; {'; '.join(f'a{i + 1} = a{i} + a{i}' for i in range(60))}].a60",
    backtracking=f'regexp("(a+)+$", "{"a" * 60}b")',
    many_references="+".join(f"z{i}" for i in range(2000)),
)


@pytest.mark.parametrize(
    ("case_name", "expected_slot_seconds", "expected_doubtful_count"),
    [
        ("routed", 12, 0),
        ("nice", 12, 0),
        ("starter", 13, 0),
        ("epochtype", 13, 0),
        ("negslot", 12, 1),
        ("bigslot", 12, 1),
        ("invented", 0, 1),
        ("costly", 0, 0),
    ],
)
@pytest.mark.parametrize("has_banner", [True, False])
def test_recorded_job_with_unusual_submit_line_is_charged_its_run(
    ingest_ads, case_name, expected_slot_seconds, expected_doubtful_count, has_banner
):
    ad = read_text(ODD_JOBS_DIRECTORY / f"{case_name}.history.gz")
    summary = ingest_ads(ad if has_banner else ad.rpartition("***")[0] + "\n", keep="Group")
    assert summary.doubtful == expected_doubtful_count
    expected_hours = {f"physics.{case_name}@example.org": expected_slot_seconds / HOUR} if expected_slot_seconds else {}
    assert get_nonzero_usage_by_key() == pytest.approx(expected_hours)


@pytest.mark.parametrize(
    ("overrides", "expected_reason", "expected_hours"),
    [
        ({"CumulativeSlotTime": -1}, "negative", 1),
        ({"RemoteWallClockTime": -1}, "negative", 1),
        ({"CumulativeSlotTime": -1, "RoutedToJobId": '"2.0"'}, "negative", 1),
        ({"RemoteWallClockTime": -1, "CumulativeSlotTime": 0, "RoutedToJobId": '"2.0"'}, "negative", 1),
        ({"CumulativeSlotTime": "1E+300"}, "3,000 core-years", 1),
        ({"RemoteWallClockTime": 2e8}, "3 years", 1),
        ({"RemoteWallClockTime": HOUR + 11}, "more wall time", 1),
        ({"RemoteWallClockTime": DAY, "JobStartDate": T0 - DAY, "QDate": T0 - 60}, "more wall time", 1),
        ({"CumulativeSlotTime": HOUR + 11}, "more slot time", 1),
        (TWO_RUN_ATTRIBUTES | {"CumulativeSlotTime": 1002 * HOUR}, "more slot time", 1),
        (NEVER_STARTED_ATTRIBUTES | {"CumulativeSlotTime": 5}, "never started", 0),
        (NEVER_STARTED_ATTRIBUTES | {"CumulativeSlotTime": 5, "RoutedToJobId": '"2.0"'}, "never started", 0),
        ({"GlobalJobId": '"ap#7.0#1700000000"'}, "does not match", 1),
        ({"GlobalJobId": "undefined"}, "does not match", 1),
    ],
)
def test_doubtful_job_is_reported_once_and_charged_its_known_runs(
    run_cli, write_file, overrides, expected_reason, expected_hours
):
    history_path = write_file("history", make_job_ad(1, **overrides), make_job_ad(2, "b.v"))
    result = run_cli("ingest", history_path)
    assert result.code == 3
    assert expected_reason in result.err
    assert run_cli("ingest", history_path, "--rescan").code == 0
    assert get_nonzero_usage_by_key() == ({"a.u@x": expected_hours} if expected_hours else {}) | {"b.v@x": 1}
    assert api.status().facts["doubtful_jobs"] == 1


@pytest.mark.parametrize(
    ("overrides", "expected_hours"),
    [
        ({"RemoteWallClockTime": HOUR + 10, "CumulativeSlotTime": HOUR + 10}, 1 + 10 / HOUR),
        (TWO_RUN_ATTRIBUTES | {"CumulativeSlotTime": 1001 * HOUR}, 1001),
        ({"JobUniverse": 11, "MaxHosts": 4}, 4),
        ({"JobStartDate": None, "JobCurrentStartDate": None, "QDate": T0}, 1),
    ],
)
def test_totals_at_upper_bound_are_charged(ingest_ads, overrides, expected_hours):
    assert not ingest_ads(make_job_ad(1, **overrides)).warnings
    assert get_nonzero_usage_by_key() == {"a.u@x": pytest.approx(expected_hours)}


@pytest.mark.parametrize("order_ads", [list, reversed])
def test_job_with_global_job_id_of_another_job_does_not_replace_it(ingest_ads, order_ads):
    mismatched_ad = make_job_ad(2, "b.v", T0 + DAY, GlobalJobId='"ap#1.0#1700000000"')
    for ad in order_ads([make_job_ad(1, seconds=5 * HOUR), mismatched_ad]):
        ingest_ads(ad)
    assert get_nonzero_usage_by_key() == {"a.u@x": 5, "b.v@x": 1}


@pytest.mark.parametrize("overrides", DAEMON_ATTRIBUTE_SETS.values(), ids=DAEMON_ATTRIBUTE_SETS)
@pytest.mark.parametrize(
    "make_ad", [make_job_ad, make_epoch_ad, make_running_ad, functools.partial(make_job_ad, banner=False)]
)
def test_daemon_attributes_set_by_submitter_do_not_change_record_kind(ingest_ads, make_ad, overrides):
    assert not ingest_ads(make_ad(1, **overrides), make_ad(2)).warnings
    assert get_nonzero_usage_by_key() == {"a.u@x": 2}


def test_nested_ad_in_json_export_does_not_change_detected_content(ingest_ads):
    assignments = (line.split(" = ") for line in make_job_ad(1).splitlines()[:-1])
    attributes = {name: json.loads(literal) for name, literal in assignments}
    ingest_ads(json.dumps([{"Aaa": {"MyType": "Machine"}} | attributes], indent=2))
    assert get_nonzero_usage_by_key() == {"a.u@x": 1}


def test_startd_history_is_rejected_alone_and_skipped_among_job_ads(run_cli, ingest_ads):
    startd_history_path = FIXTURES / "three-jobs/exports/startd_history"
    result = run_cli("ingest", startd_history_path)
    assert result.code == 1
    assert "a startd's history" in result.err

    (warning,) = ingest_ads(read_text(startd_history_path), make_job_ad(1)).warnings
    assert "left out 3 records" in warning
    assert get_nonzero_usage_by_key() == {"a.u@x": 1}


@pytest.mark.parametrize("expression", REJECTED_EXPRESSIONS.values(), ids=REJECTED_EXPRESSIONS)
def test_expensive_or_nondeterministic_expression_is_unknown(ingest_ads, expression):
    overrides = dict.fromkeys(("ProjectName", "AccountingGroup", "CumulativeSlotTime"), expression)
    assert not ingest_ads(make_job_ad(1, **overrides)).warnings
    assert get_nonzero_usage_by_key() == {"alice@x": 1}
    assert get_nonzero_usage_by_key(where="isError(ProjectName) || isUndefined(ProjectName)") == {"alice@x": 1}


def test_long_kept_values_and_names_are_truncated_to_500_characters(ingest_ads):
    ingest_ads(make_job_ad(1, "g" * 10**5, ProjectName=f'"{"x" * 10**6}"'))
    assert get_nonzero_usage_by_key("ProjectName") == {"x" * 500: 1}
    assert get_nonzero_usage_by_key() == {"g" * 500 + "@x": 1}


def test_maximum_resource_values_do_not_overflow_sums(ingest_ads):
    max_resources = {"MemoryProvisioned": 10**9, "GPUsProvisioned": 10**6, "CumulativeRemoteUserCpu": 1e11}
    run_seconds = 9 * 10**7
    large_job_ads = (
        make_job_ad(cluster_id, "b.v", start=T0 - run_seconds, seconds=run_seconds, cores=1000, **max_resources)
        for cluster_id in range(2, 200)
    )
    ingest_ads(*large_job_ads, make_job_ad(1, MemoryProvisioned=1024))
    assert get_usage_by_key() == {"a.u@x": 1, "b.v@x": 198 * 25_000_000}
    assert get_usage_by_key(metric="memory_gb_hours") == {"a.u@x": 1, "b.v@x": pytest.approx(198 * 25e12 / 1024)}


@pytest.mark.parametrize(
    "attribute_name", ["CompletionDate", "ServerTime", "EpochWriteDate", "JobFinishedHookDone", "QDate"]
)
@pytest.mark.parametrize("has_banner", [True, False])
def test_future_date_set_by_submitter_does_not_change_default_table_time(ingest_ads, attribute_name, has_banner):
    overrides = NEVER_STARTED_ATTRIBUTES | {attribute_name: int(time.time()) + 100 * DAY}
    ingest_ads(make_job_ad(1, banner=has_banner), make_job_ad(2, banner=has_banner, **overrides))
    assert api.table().rows == api.table(at=T0 + HOUR).rows
