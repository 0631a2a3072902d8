"""Known runs set the lower bound on a job's totals, and determine the time and the account of its usage."""

import pytest

from tests.support.ad_builders import (
    DAY,
    FIXTURES,
    HOUR,
    T0,
    make_epoch_ad,
    make_job_ad,
    make_running_ad,
    map_column_by_key,
    parse_utc_time,
)
from tests.support.usage_queries import get_nonzero_usage_by_key, get_usage_totals
from userprio import api
from userprio.core.jobs.accounts import Account, ScheddConfig
from userprio.store import aggregates as aggregates_module

ODD_JOBS_DIRECTORY = FIXTURES / "odd-jobs"
TOTALS_AFTER_RESTART = frozendict(RemoteWallClockTime=0.0, CumulativeSlotTime=0, LastRemoteWallClockTime=None)
REMOVED_WHILE_HELD = frozendict(JobStatus=3, CompletionDate=0, LastJobStatus=5, TotalJobReconnectAttempts=1)


def sum_usage(metric="slot_hours", **options):
    """Return the sum of `metric` over all submitters."""
    return sum(get_nonzero_usage_by_key(metric=metric, **options).values())


def make_two_run_job_ad(cluster_id=1, group="a.u", cores=1, **overrides):
    """Return the history ad of a job that ran in the first hour from T0 on one core, and in the third on `cores`."""
    reported_totals = {"RemoteWallClockTime": 2 * HOUR, "CumulativeSlotTime": HOUR + HOUR * cores}
    return make_job_ad(
        cluster_id, group, T0 + 2 * HOUR, cores=cores, JobStartDate=T0, NumShadowStarts=2, **reported_totals | overrides
    )


@pytest.mark.parametrize(
    ("file_names", "expected_slot_seconds"),
    [
        (["restart-finished.ads"], 99),
        (["restart-running.ads"], 695),
        (["reconnect.epochs"], 82),
        (["reconnect.epochs", "reconnect.history"], 82),
    ],
)
def test_recorded_ads_after_schedd_restart_are_charged_full_run(file_names, expected_slot_seconds):
    assert not api.ingest([ODD_JOBS_DIRECTORY / f"{file_name}.gz" for file_name in file_names]).warnings
    assert sum_usage() * HOUR == pytest.approx(expected_slot_seconds, abs=1)


def test_reconnect_moves_no_usage_into_previous_month(ingest_ads):
    start_time = parse_utc_time("2026-04-01T00:00")
    ingest_ads(make_job_ad(1, start=start_time, seconds=10 * DAY, NumShadowStarts=2, LastRemoteWallClockTime=DAY))
    assert sum_usage(period="2026-03") == 0
    assert sum_usage(period="2026-04") == 240


@pytest.mark.parametrize(
    ("overrides", "expected_slot_hours"),
    [
        (TOTALS_AFTER_RESTART, 8),
        (TOTALS_AFTER_RESTART | {"JobStatus": 3, "CompletionDate": 0, "LastJobStatus": 2}, 8),
        (TOTALS_AFTER_RESTART | REMOVED_WHILE_HELD | {"LastVacateTime": T0 + HOUR}, 4),
        (TOTALS_AFTER_RESTART | {"JobUniverse": 11, "MaxHosts": 3}, 24),
        ({"RemoteWallClockTime": 7190, "CumulativeSlotTime": 4 * 7190}, 4 * 7190 / HOUR),
        ({"RemoteWallClockTime": 7189, "CumulativeSlotTime": 4 * 7189}, 8),
    ],
    ids=["completed", "removed", "held", "parallel", "within tolerance", "beyond tolerance"],
)
def test_totals_below_known_run_beyond_tolerance_are_replaced_by_run(ingest_ads, overrides, expected_slot_hours):
    assert not ingest_ads(make_job_ad(1, seconds=2 * HOUR, cores=4, **overrides)).warnings
    assert sum_usage() == pytest.approx(expected_slot_hours)


@pytest.mark.parametrize("order_ads", [list, reversed])
def test_run_seen_in_queue_keeps_its_month_after_history_record(ingest_ads, order_ads):
    first_start_time, wall_seconds = parse_utc_time("2026-01-25T00:00"), 179 * HOUR
    reported_totals = {"RemoteWallClockTime": wall_seconds, "CumulativeSlotTime": 8 * wall_seconds}
    queue_ad = make_running_ad(1, start=first_start_time, seconds=7 * DAY, cores=8)
    history_ad = make_job_ad(1, seconds=10 * HOUR, cores=8, JobStartDate=first_start_time, **reported_totals)
    for ad in order_ads([queue_ad, history_ad]):
        ingest_ads(ad)
    assert sum_usage(period="2026-01") == 1344
    assert sum_usage() == 179 * 8


@pytest.mark.parametrize("order_ads", [list, reversed])
def test_epoch_of_reconnected_shadow_does_not_extend_ended_run(ingest_ads, order_ads):
    reconnect_epoch_ad = make_epoch_ad(1, seconds=2 * HOUR, run_number=2, ShadowBday=T0 + 7000)
    for ad in order_ads([make_epoch_ad(1, ShadowBday=T0), reconnect_epoch_ad]):
        ingest_ads(ad)
    assert sum_usage() == 1


@pytest.mark.parametrize("make_ad", [make_epoch_ad, make_running_ad])
def test_last_wall_clock_time_in_active_ad_belongs_to_previous_run(ingest_ads, make_ad):
    previous_totals = dict.fromkeys(("RemoteWallClockTime", "CumulativeSlotTime", "LastRemoteWallClockTime"), 5 * HOUR)
    ingest_ads(make_ad(1, start=T0 + DAY, JobStartDate=T0, **previous_totals))
    assert sum_usage(period="2026-03-01") == 5
    assert sum_usage(period="2026-03-02") == 1


@pytest.mark.parametrize("completion_time", [5, T0 - 1, T0 + HOUR + 11, 4_000_000_000])
def test_completion_date_outside_last_run_is_ignored(ingest_ads, completion_time):
    assert not ingest_ads(make_job_ad(1, CompletionDate=completion_time)).warnings
    assert get_usage_totals(since=T0, until=T0 + HOUR + 1)["jobs"] == 1
    assert sum_usage(since=T0, until=T0 + HOUR) == 1


def test_run_of_latest_epoch_is_not_wasted(ingest_ads):
    second_epoch_ad = make_epoch_ad(
        1, start=T0 + 2 * HOUR, seconds=3 * HOUR, run_number=2, previous_wall_seconds=HOUR, JobStartDate=T0
    )
    ingest_ads(make_epoch_ad(1), second_epoch_ad)
    assert sum_usage() == 4
    assert sum_usage("wasted_slot_hours") == 1


def test_last_run_with_epoch_is_charged_to_epoch_account(ingest_ads):
    removed_job_ad = make_job_ad(1, "b.v", JobStatus=3, CompletionDate=0, EnteredCurrentStatus=T0 + DAY)
    ingest_ads(
        make_epoch_ad(1, "a.u"), removed_job_ad, make_epoch_ad(2, "a.u", cores=2), make_job_ad(2, "b.v", cores=2)
    )
    assert get_nonzero_usage_by_key() == {"a.u@x": 3}


def test_earlier_run_has_kept_attributes_of_its_epoch_or_else_of_job(ingest_ads):
    ingest_ads(make_epoch_ad(1, ProjectName='"first"'), make_two_run_job_ad(1, ProjectName='"second"'))
    ingest_ads(make_epoch_ad(2), make_two_run_job_ad(2, ProjectName='"late"'))
    assert get_nonzero_usage_by_key("ProjectName") == {"first": 1, "second": 1, "late": 2}


def test_unknown_run_with_other_slot_size_derives_cores_from_slot_time_and_gpus_from_wall_time(ingest_ads):
    ingest_ads(
        # CpusProvisioned is left over from the first run.
        make_two_run_job_ad(1, "a.big", 16, CpusProvisioned=2, MachineAttrCpus0=16, CumulativeSlotTime=18 * HOUR),
        make_two_run_job_ad(2, "a.gpu", GPUsProvisioned=1, CumulativeSlotTime=9 * HOUR),
    )
    assert get_nonzero_usage_by_key(metric="core_hours")["a.big@x"] == 2 + 16
    assert get_nonzero_usage_by_key(metric="gpu_hours") == {"a.gpu@x": 2}


def test_higher_weight_earlier_run_with_time_lost_in_restart_is_not_doubtful(ingest_ads):
    """The first run is 1800 s at weight 8. The totals include only 900 s of the second run's hour."""
    history_ad = make_two_run_job_ad(RemoteWallClockTime=1800 + 900, CumulativeSlotTime=8 * 1800 + 900)
    assert not ingest_ads(history_ad).warnings
    assert sum_usage() == 4.25
    assert sum_usage(since=T0 + 2 * HOUR) == 1


def test_higher_weight_earlier_run_equal_to_lost_time_is_not_doubtful(ingest_ads):
    previous_totals = {"RemoteWallClockTime": 1800, "CumulativeSlotTime": 8 * 1800}
    start_time = T0 + 2 * HOUR
    epoch_ad = make_epoch_ad(1, start=start_time, JobStartDate=T0, ShadowBday=start_time + 1800, **previous_totals)
    assert not ingest_ads(epoch_ad).warnings
    assert sum_usage() * HOUR == 8 * 1800 + 1800


def test_core_hours_with_slot_weight_above_cores_are_duration_times_cores(ingest_ads):
    ingest_ads(make_two_run_job_ad(1, cores=8, CpusProvisioned=2, CumulativeSlotTime=20 * HOUR))
    assert sum_usage() == 20
    assert sum_usage("core_hours") == 4


def test_routed_original_is_charged_only_its_own_slot_time(ingest_ads):
    ingest_ads(
        make_job_ad(1, "a.copied", seconds=5 * HOUR, CumulativeSlotTime=0, RoutedToJobId='"9.0"'),
        make_job_ad(2, "a.both", seconds=5 * HOUR, CumulativeSlotTime=HOUR, RoutedToJobId='"9.0"'),
    )
    assert get_nonzero_usage_by_key() == {"a.both@x": 1}


def test_unattributed_time_of_flocked_job_is_uncharged_and_shown_in_heading(run_cli, ingest_ads):
    ingest_ads(
        make_two_run_job_ad(1, "a.away", LastRemotePool='"cm.other.org"'),
        make_epoch_ad(2, "a.half"),
        make_two_run_job_ad(2, "a.half", LastRemotePool='"cm.other.org"'),
    )
    assert get_nonzero_usage_by_key() == {"a.half@x": 1}
    assert get_nonzero_usage_by_key("reason", uncharged=True) == {"flocked": 3}
    assert "flocked" in run_cli("usage").out


@pytest.mark.parametrize(
    ("schedd_config", "remote_pool", "expected_reason"),
    [
        (ScheddConfig(), "cm.other.org", "flocked"),
        (ScheddConfig(flock_to=["cm.other.org"]), "CM.other.org:9618", "flocked"),
        (ScheddConfig(flock_to=["cm.other.org"]), "invented.org", ""),
        (ScheddConfig(flock_to=[]), "cm.other.org", ""),
        (ScheddConfig(local_pool_names=["cm.ours.org"]), "cm.ours.org", ""),
        (ScheddConfig(local_pool_names=["cm.ours.org"]), "", "guest"),
        (ScheddConfig(local_pool_names=["cm.ours.org"]), "cm.third.org", "guest"),
    ],
)
def test_uncharged_reason_follows_schedd_flocking_config(schedd_config, remote_pool, expected_reason):
    assert schedd_config.get_uncharged_reason(Account("a.u@x", remote_pool=remote_pool)) == expected_reason


@pytest.mark.parametrize(
    ("version", "expected_submitter"), [("8.8.17", "nice-user.a.u@x"), ("8.9.9", "a.u@x"), ("10.0.1", "a.u@x")]
)
def test_nice_user_adds_prefix_only_before_version_8_9_9(ingest_ads, version, expected_submitter):
    ingest_ads(make_job_ad(1, NiceUser="true", CondorVersion=f'"$CondorVersion: {version} Jan 3 2021 $"'))
    assert get_nonzero_usage_by_key() == {expected_submitter: 1}


def test_user_or_owner_with_dot_is_not_a_group(ingest_ads):
    ingest_ads(
        make_job_ad(1, "wave.search.ada.king", AcctGroup='"wave.search"', AcctGroupUser='"ada.king"'),
        make_job_ad(2, None, seconds=2 * HOUR, Owner='"bo.king"', User='"bo.king@x"'),
    )
    assert get_nonzero_usage_by_key("user") == {"ada.king@x": 1, "bo.king@x": 2}
    assert get_nonzero_usage_by_key("group") == {"wave.search": 1, "<none>": 2}


def test_attribute_above_cardinality_limit_gives_same_reports(ingest_ads, switch_database, monkeypatch):
    def ingest_and_collect_reports():
        ads = [make_job_ad(i, start=T0 + i * 5000, seconds=60 * (i + 1), ProjectName=f'"p{i % 20}"') for i in range(30)]
        ingest_ads(*ads[0::2])
        ingest_ads(*ads[1::2])
        ingest_ads(make_epoch_ad(40, ProjectName='"p19"'))
        ingest_ads(make_two_run_job_ad(40, ProjectName='"p18"'))
        option_sets = [
            {},
            {"every": "day"},
            {"since": T0 + 5030, "until": T0 + DAY + 7},
            {"where": 'ProjectName > "p17"'},
        ]
        return [api.usage(by=key, **options).rows for options in option_sets for key in ("ProjectName", "submitter")]

    expected_reports = ingest_and_collect_reports()
    expected_project_rows = expected_reports[0]
    assert map_column_by_key(expected_project_rows, "ProjectName", "slot_hours")["p19"] == pytest.approx(1 + 20 / 60)

    switch_database()
    monkeypatch.setattr(aggregates_module, "MAX_ATTRIBUTE_CARDINALITY", 5)
    assert ingest_and_collect_reports() == expected_reports
    api.ingest(rebuild=True)
    assert api.usage(by="ProjectName").rows == expected_project_rows
