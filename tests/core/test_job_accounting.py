"""The submitter, the amounts and the times that a job ad is charged."""

from collections import Counter

import pytest

from tests.support.ad_builders import (
    BUSY_POOL,
    HOUR,
    T0,
    make_epoch_ad,
    make_job_ad,
    make_running_ad,
    map_column_by_key,
    parse_utc_time,
)
from tests.support.usage_queries import get_usage_by_key, get_usage_totals
from userprio import api

NO_SLOT_ATTRIBUTES = frozendict(CumulativeSlotTime=0, MachineAttrSlotWeight0=None, CpusProvisioned=None)
THREE_RUN_HISTORY_AD = make_job_ad(
    1, start=T0 + 4 * HOUR, JobStartDate=T0, NumShadowStarts=3, RemoteWallClockTime=9000, CumulativeSlotTime=9000
)


def list_hourly_usage(hour_count, metric="slot_hours"):
    """Return `metric` for each of the first `hour_count` hours from T0."""
    return [
        get_usage_totals(since=T0 + hour * HOUR, until=T0 + (hour + 1) * HOUR)[metric] for hour in range(hour_count)
    ]


def assert_usage_totals(**expected_totals):
    totals = get_usage_totals()
    assert {metric: totals[metric] for metric in expected_totals} == expected_totals


def get_slots_in_use():
    return map_column_by_key(api.table().rows, "Name", "WeightedResourcesUsed")["a.u@x"]


def test_busy_pool_usage_equals_condor_history_output():
    expected_slot_seconds = Counter()
    for line in (BUSY_POOL / "exports/condor_history.tsv").read_text().splitlines():
        _, group, owner, universe, slot_seconds = line.split("\t")
        if universe not in ("7", "9", "12"):
            expected_slot_seconds[f"{owner if group == 'undefined' else group}@example.org"] += float(slot_seconds)
    api.ingest(BUSY_POOL / "history/history", config=BUSY_POOL / "config/groups.conf")
    submitter_rows = [row for row in api.table(source="jobs").rows if not row["IsAccountingGroup"]]
    assert map_column_by_key(submitter_rows, "Name", "WeightedAccumulatedUsage") == dict(expected_slot_seconds)


@pytest.mark.parametrize(
    ("overrides", "expected_submitter"),
    [
        ({"AccountingGroup": None}, "alice@x"),
        ({"AccountingGroup": '""'}, "alice@x"),
        ({"AccountingGroup": "undefined", "AcctGroup": '"a"'}, "alice@x"),
        ({"AccountingGroup": '"A.B.Joe@other.org"'}, "A.B.Joe@other.org@x"),
        ({"AccountingGroup": 'strcat(Team, ".", Owner)', "Team": 'toLower("A")'}, "a.alice@x"),
        ({"AccountingGroup": None, "Owner": None}, "alice@x"),
        ({"AccountingGroup": 'eval("Team")', "Team": '"a.e"'}, "a.e@x"),
        ({"NiceUser": "true"}, "nice-user.a.u@x"),
        ({"AccountingGroup": r'"a.b\n\"é\"'}, 'a.b\\n"é\\@x'),
        ({"accountinggroup": '"last.wins"'}, "last.wins@x"),
    ],
)
def test_submitter_name_is_accounting_group_or_else_owner(ingest_ads, overrides, expected_submitter):
    ingest_ads(make_job_ad(1, **overrides))
    assert get_usage_by_key() == {expected_submitter: 1}


def test_accounting_domain_replaces_submitter_domain(ingest_ads):
    ingest_ads(make_job_ad(1), config="UID_DOMAIN = x\nACCOUNTING_DOMAIN = pool\n")
    assert get_usage_by_key() == {"a.u@pool": 1}


@pytest.mark.parametrize(
    ("overrides", "expected_slot_hours", "expected_core_hours"),
    [
        ({}, 4, 4),
        ({"CumulativeSlotTime": None}, 4, 4),
        ({"CumulativeSlotTime": 0}, 4, 4),
        ({"CumulativeSlotTime": "4 * 3600 - 30"}, 14370 / HOUR, 4),
        ({"CumulativeSlotTime": "4oops"}, 4, 4),
        ({"CumulativeSlotTime": 3600.0}, 4, 4),
        ({"CumulativeSlotTime": 3600.0, "MachineAttrSlotWeight0": None}, 4, 4),
        ({"CumulativeSlotTime": 3600.0, "MachineAttrSlotWeight0": 1}, 1, 4),
        ({"CumulativeSlotTime": 0, "MachineAttrSlotWeight0": 0}, 0, 4),
        (NO_SLOT_ATTRIBUTES | {"RequestCpus": "1 + 2"}, 3, 3),
        (NO_SLOT_ATTRIBUTES | {"RequestCpus": "TARGET.Cpus"}, 1, None),
        ({"RemoteWallClockTime": None}, 4, 4),
        ({"JobUniverse": 11, "MaxHosts": 3}, 12, 12),
        ({"JobStatus": 3, "CompletionDate": 0, "LastRemoteWallClockTime": None}, 4, 4),
    ],
)
def test_slot_and_core_hours_with_missing_attributes_use_fallbacks(
    ingest_ads, overrides, expected_slot_hours, expected_core_hours
):
    ingest_ads(make_job_ad(1, cores=4, **overrides))
    totals = get_usage_totals(period="2026-03-01")
    assert totals["jobs"] == 1
    assert totals["slot_hours"] == expected_slot_hours
    assert totals["core_hours"] == expected_core_hours


def test_resource_metrics_use_provisioned_or_else_requested_amounts(ingest_ads):
    cpu_attributes = {"CumulativeRemoteUserCpu": 3000.0, "CumulativeRemoteSysCpu": 600.0}
    ingest_ads(
        make_job_ad(
            1, cores=2, GPUsProvisioned=2, RequestGPUs=1, MemoryProvisioned=2048, RequestMemory=1, **cpu_attributes
        ),
        make_job_ad(2, RequestGPUs=1, RequestMemory="Image / 1024", Image=1048576, CommittedSlotTime=900),
    )
    assert_usage_totals(
        jobs=2, slot_hours=3, core_hours=3, gpu_hours=3, memory_gb_hours=3, wasted_slot_hours=0.75, cpu_efficiency=0.5
    )


def test_invalid_optional_attribute_is_unknown_and_job_is_charged(ingest_ads):
    assert not ingest_ads(make_job_ad(1, RequestGPUs='"two"', RequestMemory="1 +", CommittedSlotTime=-5)).warnings
    assert_usage_totals(jobs=1, slot_hours=1, core_hours=1)
    assert_usage_totals(gpu_hours=None, memory_gb_hours=None, wasted_slot_hours=None, cpu_efficiency=None)


def test_uncharged_jobs_are_reported_separately_by_reason(ingest_ads):
    flocked_ad = make_job_ad(
        22,
        LastRemotePool='"elsewhere"',
        JobStartDate=T0 - 2 * HOUR,
        RemoteWallClockTime=10800,
        CumulativeSlotTime=10800,
    )
    ingest_ads(
        *(make_job_ad(universe, JobUniverse=universe) for universe in (5, 7, 9, 12)),
        make_job_ad(20, RoutedToJobId='"21.0"', CumulativeSlotTime=0),
        make_job_ad(21, RoutedFromJobId='"20.0"'),
        flocked_ad,
    )
    assert get_usage_by_key() == {"a.u@x": 2}
    reasons = ("scheduler universe", "grid universe", "local universe", "routed")
    assert get_usage_by_key("reason", uncharged=True) == dict.fromkeys(reasons, 1) | {"flocked": 3}
    assert api.status().facts["uncharged_jobs"] == 5


def test_run_across_month_boundary_is_split_and_job_counts_at_its_end(ingest_ads):
    ingest_ads(make_job_ad(1, start=parse_utc_time("2026-01-31T22:00"), seconds=4 * HOUR, cores=4))
    rows = api.usage(by="user", every="month").rows
    assert [row["slot_hours"] for row in rows] == [8, 8]
    assert [row["jobs"] for row in rows] == [0, 1]


def test_job_removed_while_idle_counts_at_removal_and_keeps_run_time(ingest_ads):
    ingest_ads(make_job_ad(1, JobStatus=3, CompletionDate=None, EnteredCurrentStatus=T0 + 24 * HOUR))
    rows = api.usage(by="user", every="day").rows
    assert [row["slot_hours"] for row in rows] == [1, 0]
    assert [row["jobs"] for row in rows] == [0, 1]


def test_unattributed_time_is_spread_until_epochs_attribute_it(ingest_ads, switch_database):
    ingest_ads(THREE_RUN_HISTORY_AD)
    assert list_hourly_usage(5) == [0.375, 0.375, 0.375, 0.375, 1]
    ingest_ads(make_epoch_ad(1))
    assert list_hourly_usage(5) == pytest.approx([1, 1 / 6, 1 / 6, 1 / 6, 1])
    ingest_ads(make_epoch_ad(1, "b.v", start=T0 + 2 * HOUR, seconds=1800, run_number=2, previous_wall_seconds=HOUR))
    assert list_hourly_usage(5) == [1, 0, 0.5, 0, 1]
    assert get_usage_by_key() == {"a.u@x": 2, "b.v@x": 0.5}
    assert get_usage_by_key(metric="wasted_slot_hours") == {"a.u@x": 1, "b.v@x": 0.5}


def test_worked_example_in_counting_page_gives_documented_hours(ingest_ads):
    """The input and the results are those of "Worked example" in docs/counting.md."""
    reported_totals = {"RemoteWallClockTime": 12600, "CumulativeSlotTime": 50400, "CommittedSlotTime": 14400}
    history_ad = make_job_ad(1, start=T0 + 4 * HOUR, cores=4, JobStartDate=T0, NumShadowStarts=3, **reported_totals)
    assert not ingest_ads(make_epoch_ad(1, cores=4), history_ad).warnings
    assert list_hourly_usage(5) == [4, 2, 2, 2, 4]
    assert list_hourly_usage(5, "wasted_slot_hours") == [4, 2, 2, 2, 0]
    assert_usage_totals(slot_hours=14, wasted_slot_hours=10)


def test_known_runs_above_reported_total_are_charged(ingest_ads):
    assert not ingest_ads(make_epoch_ad(1, seconds=3 * HOUR), THREE_RUN_HISTORY_AD).warnings
    assert_usage_totals(slot_hours=4)


def test_first_and_last_usage_times_follow_run_reassigned_by_epoch(ingest_ads, switch_database):
    reported_totals = {"RemoteWallClockTime": 7200, "CumulativeSlotTime": 7200}
    ingest_ads(make_job_ad(1, start=T0 + 3 * HOUR, JobStartDate=T0, NumShadowStarts=2, **reported_totals))
    ingest_ads(make_epoch_ad(1, "b.v"))
    submitter_rows = [row for row in api.table().rows if "@" in row["Name"]]
    assert map_column_by_key(submitter_rows, "Name", "BeginUsageTime") == {"a.u@x": T0 + 3 * HOUR, "b.v@x": T0}
    assert map_column_by_key(submitter_rows, "Name", "LastUsageTime") == {"a.u@x": T0 + 4 * HOUR, "b.v@x": T0 + HOUR}


def test_spawn_and_output_records_in_epoch_history_are_ignored(ingest_ads):
    spawn_ad = (
        'ClusterId = 1\nEpochWriteDate = 5\n*** SPAWN ClusterId=1 ProcId=0 RunInstanceId=0 Owner="a" CurrentTime=5\n'
    )
    output_ad = make_epoch_ad(1, seconds=9 * HOUR).replace("EPOCH", "OUTPUT")
    legacy_epoch_ad = make_epoch_ad(2, EpochWriteDate=None, NumShadowStarts=None).replace("*** EPOCH", "***")
    assert not ingest_ads(spawn_ad, make_epoch_ad(1), output_ad, legacy_epoch_ad).warnings
    assert_usage_totals(slot_hours=2, jobs=0, wasted_slot_hours=None)


def test_running_job_is_charged_up_to_its_latest_queue_record(ingest_ads, switch_database):
    ingest_ads(make_running_ad(1, seconds=2 * HOUR, cores=2), make_running_ad(2, seconds=2 * HOUR))
    ingest_ads(make_running_ad(1, cores=2))
    assert_usage_totals(slot_hours=6, jobs=0)
    assert get_slots_in_use() == 3

    ingest_ads(make_running_ad(1, seconds=2 * HOUR + 1800, cores=2))
    assert_usage_totals(slot_hours=7)
    assert get_slots_in_use() == 2

    ingest_ads(make_job_ad(1, seconds=3 * HOUR, cores=2))
    assert_usage_totals(slot_hours=8, jobs=1)
    assert get_slots_in_use() == 0


def test_held_job_is_charged_for_its_ended_run(ingest_ads):
    ingest_ads(
        make_job_ad(1, banner=False, JobStatus=5, CompletionDate=None, CommittedSlotTime=0, ServerTime=T0 + 9 * HOUR)
    )
    assert_usage_totals(slot_hours=1, wasted_slot_hours=1, jobs=0)


def test_global_job_ids_without_time_are_distinguished_by_qdate(ingest_ads):
    submit_times = (T0 - 5, T0 - 9, T0 - 5)
    ingest_ads(*(make_job_ad(1, GlobalJobId='"ap#1.0"', QDate=submit_time) for submit_time in submit_times))
    assert_usage_totals(jobs=2)


@pytest.mark.parametrize(
    "expression",
    ["1" + "+1" * 300_000, "(" * 5000 + "1" + ")" * 5000, "RequestMemory", "A0"],
    ids=["long", "deep", "circular", "exponential"],
)
def test_pathological_expression_is_unknown_and_job_is_charged(ingest_ads, expression):
    exponential_attributes = {f"A{i}": f"strcat(A{i + 1}, A{i + 1})" for i in range(60)} | {"A60": '"x"'}
    ingest_ads(make_job_ad(1, RequestMemory=expression, **exponential_attributes))
    assert_usage_totals(slot_hours=1, memory_gb_hours=None)
