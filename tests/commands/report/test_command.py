"""The `report` command: entitled, used, borrowed, unused and starved hours under changing quotas."""

from datetime import datetime

import pytest

from tests.support.ad_builders import (
    ABC_CONFIG,
    DAY,
    HOUR,
    T0,
    format_long_ad,
    make_accountant_dump,
    make_job_ad,
    make_submitter_ad,
    map_column_by_key,
)
from userprio import api

MARCH_JOB_AD = make_job_ad(1, "a.b.u", T0, 31 * DAY)
SINGLE_GROUP_CONFIG = "GROUP_NAMES = a\nGROUP_QUOTA_a = {}\n"


def get_group_row(report, group_name):
    return next(row for row in report.rows if row["group"] == group_name)


def get_quota_hours(report, group_name):
    """Return the covered, entitled, used, borrowed and unused hours of `group_name` in `report`."""
    row = get_group_row(report, group_name)
    return [row[f"{prefix}_hours"] for prefix in ("covered", "entitled", "used", "borrowed", "unused")]


def test_entitlement_with_quota_raised_mid_month_is_prorated(ingest_ads, switch_database):
    ingest_ads(MARCH_JOB_AD, config=SINGLE_GROUP_CONFIG.format(10), pool_size=100, at="2026-02-01")
    ingest_ads(config=SINGLE_GROUP_CONFIG.format(20), at="2026-03-16T12:30")
    entitled_hours = 10 * 372.5 + 20 * 371.5
    assert get_quota_hours(api.report(period="2026-03"), "a") == [744, entitled_hours, 744, 0, entitled_hours - 744]
    assert get_quota_hours(api.report(period="2026-03", set=["GROUP_QUOTA_a=0.5"]), "a") == [744, 372, 744, 372, 0]


@pytest.mark.parametrize("output_format", ["table", "json", "html"])
def test_past_month_output_after_new_config_is_unchanged(ingest_ads, run_cli, output_format):
    ingest_ads(MARCH_JOB_AD, config=ABC_CONFIG, pool_size=10)
    commands = [("report", "--format", output_format), ("usage",)]
    original_results = [run_cli(*command, "--period", "2026-03") for command in commands]
    ingest_ads(config="GROUP_NAMES = z\nGROUP_QUOTA_z = 1\n", pool_size=99, at=int(datetime.now().timestamp()) + HOUR)
    assert [run_cli(*command, "--period", "2026-03") for command in commands] == original_results


def test_entitlement_after_config_replace_uses_corrected_quota(ingest_ads):
    ingest_ads(MARCH_JOB_AD, config=SINGLE_GROUP_CONFIG.format(1000), pool_size=100, at=T0)
    assert "--replace" in ingest_ads(config=SINGLE_GROUP_CONFIG.format(2)).notes[0]
    assert get_quota_hours(api.report(), "a")[1] == 100 * 744
    ingest_ads(config=SINGLE_GROUP_CONFIG.format(2), replace=True)
    assert get_quota_hours(api.report(), "a")[1] == 2 * 744


def test_config_replace_without_group_names_is_rejected(ingest_ads):
    ingest_ads(MARCH_JOB_AD, config=ABC_CONFIG)
    with pytest.raises(api.Error, match="no GROUP_NAMES"):
        ingest_ads(config="GROUP_QUOTA_a = 3\n", replace=True)
    assert get_quota_hours(api.report(), "a")[1] == 10 * 744


def test_removed_group_has_row_for_its_lifetime(ingest_ads):
    ingest_ads(MARCH_JOB_AD, config=ABC_CONFIG, pool_size=10, at=T0)
    ingest_ads(config=SINGLE_GROUP_CONFIG.format(10), at=T0 + 10 * DAY)
    assert get_quota_hours(api.report(), "a.b")[:3] == [240, 1200, 240]
    assert map_column_by_key(api.usage().rows, "group", "slot_hours") == {"<none>": 0, "a": 504, "a.b": 240, "a.c": 0}
    assert [row["group"] for row in api.report(since=T0 + 10 * DAY).rows] == ["<none>", "a"]


def test_borrowed_and_unused_hours_are_computed_hourly_over_covered_time(ingest_ads):
    ingest_ads(
        make_job_ad(1, cores=6),
        make_job_ad(2, start=T0 + HOUR, seconds=1800, cores=6),
        make_job_ad(3, None, T0 + 2 * HOUR),
        config=SINGLE_GROUP_CONFIG.format(4),
        pool_size=9,
    )
    assert get_quota_hours(api.report(period="2026"), "a") == [3, 12, 9, 2, 5]
    assert get_quota_hours(api.report(since=T0 + 1800, until=T0 + 5400), "a") == [1, 4, 6, 2, 0]
    assert get_group_row(api.report(), "a")["starved_hours"] is None


def test_pool_size_is_explicit_or_hourly_median_or_last_known(ingest_ads):
    ingest_ads(make_job_ad(1, seconds=5 * HOUR), config="GROUP_NAMES = a\nGROUP_QUOTA_DYNAMIC_a = 0.5\n")
    for minute, pool_size in ((61, 10), (62, 90), (63, 20), (64, 0), (65, 0), (181, 7)):
        ingest_ads(
            format_long_ad(
                {
                    "Name": '"s"',
                    "MyType": '"Machine"',
                    "Cpus": pool_size,
                    "SlotWeight": "Cpus",
                    "LastHeardFrom": T0 + 60 * minute,
                }
            )
        )
    ingest_ads(pool_size=40, at=T0 + 190 * 60)
    assert get_quota_hours(api.report(), "a")[1] == (20 + 20 + 20 + 40 + 40) / 2


def test_starved_hours_are_unserved_demand_within_quota(ingest_ads, switch_database):
    ingest_ads(make_job_ad(1, seconds=9 * HOUR), config=ABC_CONFIG, pool_size=100)
    for minute, idle_slots, running_slots in ((30, 50, 1), (60, 1, 2), (300, 0, 9)):
        ingest_ads(make_submitter_ad("a.b.u@x", T0 + 60 * minute, idle_slots, running_slots))
    assert map_column_by_key(api.report().rows, "group", "starved_hours") == {
        "<none>": 25 + 1,
        "a": 4.5 + 1,
        "a.b": 2 + 1,
        "a.c": 0,
    }


def test_quotas_without_config_come_from_snapshots(ingest_ads):
    ingest_ads(make_job_ad(1, seconds=4 * HOUR))
    with pytest.raises(api.Error, match="--config"):
        api.report()
    ingest_ads(
        make_accountant_dump(T0 + HOUR, {}, quota=10.0), "\n", make_accountant_dump(T0 + 3 * HOUR, {}, quota=30.0)
    )
    assert get_quota_hours(api.report(), "a")[:3] == [4, 60, 4]
