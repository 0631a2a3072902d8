"""Stored accountant snapshots: round trips, precedence of formats, usage counters, downsampling and delta encoding."""

import os
import random

import pytest
import sqlalchemy as sa

from tests.support.ad_builders import (
    BUSY_POOL,
    DAY,
    HOUR,
    T0,
    format_long_ad,
    make_accountant_dump,
    make_job_ad,
    map_column_by_key,
    read_text,
)
from tests.tools.benchmarks import inputs
from userprio import api
from userprio.core.accountant.snapshot import Snapshot
from userprio.store import schema
from userprio.store.database import open_writer
from userprio.store.negotiators import register_negotiator
from userprio.store.snapshots import load_snapshot, load_snapshot_times, save_live_snapshot

FINAL_SNAPSHOT_DIRECTORY = BUSY_POOL / "snapshots/1798895247-final"
FINAL_NUMBERED_AD_PATH = FINAL_SNAPSHOT_DIRECTORY / "userprio-negotiator.ad.gz"

# Each submitter's usage hours and BeginUsageTime on four consecutive days.
DAILY_COUNTERS = (
    {"a.u@x": (100, 1), "a.deleted@x": (9, 1)},
    {"a.u@x": (130, 1), "a.deleted@x": (10, 1)},
    {"a.u@x": (5, T0 + DAY + 9), "a.new@x": (2, T0 + DAY)},
    {"a.u@x": (5, T0 + DAY + 9), "a.new@x": (2, T0 + DAY), "a.deleted@x": (3, T0 + 2 * DAY)},
)


def load_usage_hours(**options):
    """Return each submitter's accumulated usage in hours, from the priority table for `options`."""
    rows = api.table(**options).rows
    return {row["Name"]: row["WeightedAccumulatedUsage"] / HOUR for row in rows if "@" in row["Name"]}


def make_collector_ad(submitter, usage_hours, timestamp, begin_usage_time=T0 - DAY, **overrides):
    """Return the Accounting ad of `submitter` that a negotiator publishes to the collector at `timestamp`."""
    attributes = {
        "Name": f'"{submitter}"',
        "MyType": '"Accounting"',
        "Priority": 500.0,
        "LastUpdate": timestamp,
        "UpdateSequenceNumber": 1,
        "WeightedAccumulatedUsage": float(usage_hours * HOUR),
        "BeginUsageTime": begin_usage_time,
    }
    return format_long_ad(attributes | overrides) + "\n"


def test_snapshots_ingested_in_random_order_are_printed_verbatim(run_cli, write_file, switch_database):
    ad_texts = read_text(BUSY_POOL / "userprio-every-30s.ads.gz").split("\n\n")
    ad_texts += [read_text(path) for path in BUSY_POOL.glob("snapshots/*/userprio-negotiator.ad.gz")]
    ads_by_timestamp = {int(ad.partition("LastUpdate = ")[2].split()[0]): ad for ad in ad_texts if ad.strip()}
    for timestamp in random.Random(1).sample(sorted(ads_by_timestamp), len(ads_by_timestamp)):
        api.ingest(write_file(f"{timestamp}.ad", ads_by_timestamp[timestamp]))
    assert len(ads_by_timestamp) > 15
    for timestamp, ad in ads_by_timestamp.items():
        assert run_cli("-at", timestamp, "-l").out.strip() == ad.strip()


def test_table_from_stored_accountant_log_matches_numbered_ad(run_cli):
    api.ingest(FINAL_SNAPSHOT_DIRECTORY / "Accountantnew.log.gz")
    for flags in (["-priority"], ["-usage", "-flat"]):
        expected_output = run_cli("-inputfile", FINAL_NUMBERED_AD_PATH, "-allusers", *flags).out
        assert sorted(run_cli("-allusers", *flags).out.splitlines()) == sorted(expected_output.splitlines())


@pytest.mark.parametrize("is_reversed", [False, True])
def test_numbered_ad_takes_precedence_over_other_formats_with_same_timestamp(run_cli, is_reversed):
    file_names = ["userprio-negotiator.ad", "Accountantnew.log", "userprio-collector.ads", "userprio-grouprollup.ad"]
    for file_name in reversed(file_names) if is_reversed else file_names:
        api.ingest(FINAL_SNAPSHOT_DIRECTORY / f"{file_name}.gz")
    assert run_cli("-l").out.strip() == read_text(FINAL_NUMBERED_AD_PATH).strip()


def test_partial_snapshot_after_complete_snapshot_updates_submitters_and_deletes_none(ingest_ads, switch_database):
    ingest_ads(make_collector_ad("a.u@x", 7, T0 + HOUR), make_collector_ad("a.v@x", 1, T0 - HOUR))
    ingest_ads(make_accountant_dump(T0, {"a.u@x": (5, 1), "a.v@x": (2, 1)}))
    assert load_usage_hours(at=T0) == {"a.u@x": 5, "a.v@x": 2}
    assert load_usage_hours() == {"a.u@x": 7, "a.v@x": 2}


def test_group_usage_after_newer_rollup_dump_matches_numbered_ad():
    peak_ad_path = BUSY_POOL / "snapshots/1798894989-peak/userprio-negotiator.ad.gz"
    api.ingest([peak_ad_path, FINAL_SNAPSHOT_DIRECTORY / "userprio-grouprollup.ad.gz"])
    stored_usage = map_column_by_key(api.table().rows, "Name", "WeightedAccumulatedUsage")
    expected_rows = api.table(inputfile=FINAL_NUMBERED_AD_PATH).rows
    expected_usage = map_column_by_key(expected_rows, "Name", "WeightedAccumulatedUsage")
    for group in ("bio", "physics", "physics.cms.prod"):
        assert stored_usage[group] == expected_usage[group], group


def test_dump_without_negotiator_name_is_assigned_to_neither_of_two_negotiators(ingest_ads):
    ingest_ads(make_collector_ad("a.u@x", 7, T0, NegotiatorName='"n1"'))
    ingest_ads(make_accountant_dump(T0 - HOUR, {"a.v@x": (2, 1)}))
    assert load_usage_hours() == {"a.u@x": 7, "a.v@x": 2}

    ingest_ads(make_collector_ad("a.w@x", 3, T0, NegotiatorName='"n2"'))
    assert load_usage_hours(source="accountant", name="n1") == {"a.u@x": 7}
    assert load_usage_hours(source="accountant", name="n2") == {"a.w@x": 3}
    assert load_usage_hours(source="accountant", name="unnamed") == {"a.v@x": 2}


def test_config_replacement_with_name_affects_only_that_negotiator(ingest_ads):
    negotiator_names = ("n1", "n2")

    def load_quotas():
        return [api.quotas(name=negotiator_name).rows[1]["quota"] for negotiator_name in negotiator_names]

    ingest_ads(config="GROUP_NAMES = a\nGROUP_QUOTA_a = 1\n", at=T0)
    for negotiator_name in negotiator_names:
        ingest_ads(make_accountant_dump(T0, {}), name=negotiator_name)
    ingest_ads(config="GROUP_NAMES = a\nGROUP_QUOTA_a = 2\n", name="n1", replace=True)
    assert load_quotas() == [2, 1]

    ingest_ads(config="GROUP_NAMES = a\nGROUP_QUOTA_a = 3\n", replace=True)
    assert load_quotas() == [3, 3]


def test_modular_dump_timestamp_comes_from_at_option_or_file_mtime(write_file):
    dump_path = write_file("modular", read_text(FINAL_SNAPSHOT_DIRECTORY / "userprio-modular.ads.gz"))
    os.utime(dump_path, (T0, T0))
    api.ingest(dump_path)
    api.ingest(dump_path, at=T0 + DAY)
    assert api.table(at=T0 + HOUR).snapshot.timestamp == T0
    assert api.table(at=T0 + 2 * DAY).snapshot.timestamp == T0 + DAY


def test_table_with_day_old_snapshot_falls_back_to_jobs(ingest_ads, run_cli):
    ingest_ads(make_accountant_dump(T0, {"a.u@x": (50, 1)}))
    assert load_usage_hours(at=T0 + 9 * DAY) == {"a.u@x": 50}

    ingest_ads(make_job_ad(1), make_job_ad(2, start=T0 + 3 * DAY))
    assert load_usage_hours(at=T0 + DAY - 1) == {"a.u@x": 50}
    assert load_usage_hours(at=T0 + DAY) == {"a.u@x": 1}
    assert load_usage_hours() == {"a.u@x": 2}
    assert load_usage_hours(source="accountant") == {"a.u@x": 50}
    assert load_usage_hours(at=T0 + HOUR, source="jobs") == {"a.u@x": 1}
    assert run_cli("-at", T0 + HOUR).err == ""
    assert "passed over" in run_cli("-at", T0 + 2 * DAY).err
    assert "the first is of 2026-03-01" in run_cli("-source", "accountant", "-at", T0 - 1).err


@pytest.mark.parametrize("day_order", [(0, 1, 2, 3), (3, 2, 1, 0), (3, 0, 2, 1)])
def test_accountant_usage_across_resets_and_deletions_sums_counter_deltas(ingest_ads, day_order, switch_database):
    for day in day_order:
        ingest_ads(make_accountant_dump(T0 + day * DAY, DAILY_COUNTERS[day]))

    report = api.usage(source="accountant", by="submitter")
    assert map_column_by_key(report.rows, "submitter", "slot_hours") == {"a.u@x": 35, "a.deleted@x": 4, "a.new@x": 2}
    assert report.warnings == []

    daily_rows = api.usage(source="accountant", group="a", every="day").rows
    assert [row["slot_hours"] for row in daily_rows] == [31, 7, 3]
    assert [row["jobs"] for row in daily_rows] == [None, None, None]

    [period_row] = api.usage(source="accountant", group="a", since=T0 + DAY + 5, until=T0 + 2 * DAY + 5).rows
    assert period_row["start"].timestamp() == T0 + DAY
    assert period_row["end"].timestamp() == T0 + 2 * DAY
    assert period_row["slot_hours"] == 7


def test_counter_decrease_without_reset_adds_no_usage_and_warns(ingest_ads, run_cli):
    dump_texts = [
        make_accountant_dump(T0 + hour * HOUR, {"a.u@x": (usage_hours, 1)})
        for hour, usage_hours in enumerate([100, 40, 43])
    ]
    ingest_ads("\n".join(dump_texts))
    result = run_cli("usage", "--source", "accountant", "--by", "user", "--format", "json")
    assert result.code == 3
    assert result.rows[0]["slot_hours"] == 3
    assert "a.u@x fell by 60.00 hours" in result.err


def test_accountant_usage_of_submitter_first_listed_by_collector_excludes_earlier_usage(ingest_ads):
    ingest_ads(make_collector_ad("a.u@x", 100, T0))
    ingest_ads(
        make_collector_ad("a.u@x", 101, T0 + HOUR),
        make_collector_ad("a.old@x", 900, T0 + HOUR),
        make_collector_ad("a.new@x", 2, T0 + HOUR, begin_usage_time=T0 + 9),
    )
    rows = api.usage(source="accountant", by="submitter").rows
    assert map_column_by_key(rows, "submitter", "slot_hours") == {"a.u@x": 1, "a.new@x": 2}


def test_live_snapshots_downsampled_to_hourly_preserve_usage_across_reset(switch_database):
    with open_writer(None) as connection:
        negotiator = register_negotiator(connection, "cm")
        for poll_index in range(30):
            timestamp = T0 + poll_index * 300
            usage_hours, begin_usage_time = (poll_index, 1) if poll_index < 17 else (poll_index - 16, T0 + 17 * 300)
            ad = {
                "Name": "u@x",
                "WeightedAccumulatedUsage": float(usage_hours * HOUR),
                "BeginUsageTime": begin_usage_time,
            }
            save_live_snapshot(negotiator, Snapshot(timestamp, [ad]), timestamp)
        assert load_snapshot_times(negotiator) == [T0, T0 + HOUR, T0 + 2 * HOUR, T0 + 29 * 300]
        connection.commit()
    assert api.usage(source="accountant").facts["total"]["slot_hours"] == 29


def test_snapshots_with_few_changed_ads_are_stored_as_small_deltas():
    ads = inputs.generate_accountant_records(5000)
    rng = random.Random(1)
    with open_writer(None) as connection:
        negotiator = register_negotiator(connection, "cm")
        for timestamp in range(T0, T0 + 6 * HOUR, HOUR):
            for index in range(30, 230):
                ads[index] = ads[index] | {"Priority": rng.random(), "WeightedAccumulatedUsage": rng.random() * 1e9}
            save_live_snapshot(negotiator, Snapshot(timestamp, ads), timestamp)
        baseline_count = connection.scalar(sa.select(sa.func.count()).select_from(schema.snapshot_baselines))
        max_delta_bytes = connection.scalar(sa.select(sa.func.max(sa.func.length(schema.snapshots.c.encoded_delta))))
        assert baseline_count == 1
        assert max_delta_bytes < 200 * 30  # 30 bytes for each changed ad.
        assert load_snapshot(negotiator, T0 + DAY).snapshot.ads == ads
