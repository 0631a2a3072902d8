"""A database of format 0001 keeps its usage in an upgrade. fixtures/formats/README.md derives the expected values."""

import time

import pytest

from tests.support.ad_builders import DAY, HOUR, T0, make_job_ad, map_column_by_key
from tests.support.frozen_databases import execute_sql, open_raw_connection, read_fixture_input, restore_frozen_database
from userprio import api

pytestmark = pytest.mark.usefixtures("switch_database")

FINISHED_JOB_HOURS = frozendict({"a.plain": 24, "a.first": 1, "a.second": 2, "a.parallel": 6})
ACTIVE_JOB_HOURS = frozendict({"a.running": 6, "a.reconnected": 5, "a.idle": 1, "a.nodes": 2, "a.epoch": 5})
ACTIVE_JOB_FINAL_HOURS = frozendict({"a.running": 10, "a.reconnected": 8, "a.idle": 1, "a.nodes": 4, "a.epoch": 5})


def load_hours_by_submitter(**options):
    slot_hours = map_column_by_key(api.usage(by="submitter", **options).rows, "submitter", "slot_hours")
    return {submitter.removesuffix("@x"): hours for submitter, hours in slot_hours.items()}


def load_status_periods(kind):
    """Return the start and end, in hours after `T0`, of each status row of `kind`."""
    rows = [row for row in api.status().rows if row["kind"] == kind]
    return [tuple((row[key].timestamp() - T0) / HOUR for key in ("start", "end")) for row in rows]


def restore_and_upgrade(*statements):
    """Restore the database 0001-runs, modify it with the SQL `statements`, and upgrade it."""
    restore_frozen_database("0001-runs")
    execute_sql(*statements)
    assert api.ingest(rebuild=True).warnings == []


def count_records_with_new_attributes():
    query = "SELECT count(*) FROM records WHERE exit_code = 0 AND peak_memory_mb = 2 AND submit_time IS NOT NULL"
    with open_raw_connection() as connection:
        return connection.exec_driver_sql(query).scalar()


def test_upgrade_with_every_record_kind_preserves_reports(run_cli):
    restore_frozen_database("0001")
    assert "run `userprio ingest --rebuild`" in run_cli("usage").err
    assert run_cli("ingest", "--rebuild") == (0, "", "")

    usage_rows = api.usage(by=["submitter", "Site"]).rows
    assert {(row["submitter"], row["Site"]): (row["jobs"], row["slot_hours"]) for row in usage_rows} == {
        ("a.b.u@x", "east"): (2, 5),
        ("a.c.v@x", "west"): (0, 1),
        ("a.c.w@x", None): (0, 6),
        ("a.u@x", None): (2, 1),
    }
    assert api.usage(uncharged=True).facts["total"]["slot_hours"] == 1
    assert api.usage(source="accountant").facts["total"]["slot_hours"] == 37
    group_row = api.report(group="a").rows[0]
    expected_hours = {"covered_hours": 5, "entitled_hours": 140, "used_hours": 13, "starved_hours": 7}
    assert {key: group_row[key] for key in expected_hours} == expected_hours
    assert run_cli("a.u@x", "-source", "jobs", "-af", "PriorityFactor").out == "5.0\n"
    assert run_cli("a.u@x", "-at", "2026-03-01T01:30", "-af", "WeightedAccumulatedUsage").out == "468000.0\n"
    status_facts = api.status().facts
    expected_counts = {"jobs": 5, "uncharged_jobs": 1, "snapshots": 4, "skipped_records": 1, "gaps": 1}
    assert {key: status_facts[key] for key in expected_counts} == expected_counts


def test_upgrade_with_every_job_kind_preserves_hours():
    restore_and_upgrade()

    assert load_hours_by_submitter() == FINISHED_JOB_HOURS | ACTIVE_JOB_HOURS
    assert load_hours_by_submitter(uncharged=True) == {"a.flocked": 1, "a.routed": 1, "a.away": 2}
    status_facts = api.status().facts
    assert status_facts["jobs"] == 28
    assert status_facts["doubtful_jobs"] == 0
    assert load_status_periods("schedd") == [(10, 36)]
    assert load_status_periods("gap") == [(12, 25)]


@pytest.mark.parametrize("is_queue_read_again", [False, True])
def test_active_jobs_finishing_after_upgrade_are_counted_once(write_file, is_queue_read_again):
    restore_and_upgrade()
    if is_queue_read_again:
        queue_time = T0 + 36 * HOUR
        queue_text = read_fixture_input("queue").replace(f"Time = {queue_time}", f"Time = {queue_time + 9}")
        api.ingest(write_file("queue", queue_text))

    summary = api.ingest(write_file("history", read_fixture_input("history"), read_fixture_input("later")))

    assert summary.jobs == 6
    assert summary.warnings == []
    assert load_hours_by_submitter() == FINISHED_JOB_HOURS | ACTIVE_JOB_FINAL_HOURS
    assert load_hours_by_submitter(uncharged=True) == {"a.flocked": 1, "a.routed": 1, "a.away": 3}
    assert load_status_periods("schedd") == [(10, 38)]
    assert load_status_periods("gap") == [(12, 25)]


def test_rescan_after_upgrade_adds_new_attributes_without_duplicates(write_file):
    restore_and_upgrade()
    history_paths = [write_file(f"{name}/history", read_fixture_input(name)) for name in ("first", "history")]
    assert api.ingest(history_paths).updated == 0
    assert count_records_with_new_attributes() == 0

    active_job_paths = [write_file(name, read_fixture_input(name)) for name in ("epochs", "queue")]
    summary = api.ingest([*history_paths, *active_job_paths], rescan=True)

    assert summary.jobs == 0
    assert summary.warnings == []
    assert count_records_with_new_attributes() == 28
    assert load_hours_by_submitter() == FINISHED_JOB_HOURS | ACTIVE_JOB_HOURS | {"a.reconnected": 6}
    assert load_status_periods("gap") == [(12, 25)]


@pytest.mark.parametrize("input_names", [["lost"], ["first", "lost"]], ids=["next file", "last read file"])
def test_upgraded_gap_with_missing_file_ingested_is_closed(write_file, input_names):
    restore_and_upgrade()

    summary = api.ingest(write_file("found/history", *map(read_fixture_input, input_names)))

    assert summary.warnings == []
    assert load_status_periods("gap") == []
    assert load_hours_by_submitter()["a.plain"] == 36


def test_upgraded_gap_when_partly_filled_stays_open_for_remainder(write_file):
    restore_and_upgrade()
    job_ads = [make_job_ad(101 + hour, start=T0 + hour * HOUR) for hour in range(12, 15)]

    api.ingest(write_file("found/history", *job_ads))

    assert load_status_periods("gap") == [(15, 25)]


def test_history_file_lost_during_upgrade_opens_gap(write_file):
    restore_and_upgrade()

    summary = api.ingest(write_file("history", make_job_ad(900, start=T0 + 3 * DAY)))

    assert "a gap" in summary.warnings[0]
    assert load_status_periods("gap") == [(12, 25), (36, 73)]


def test_upgrade_with_future_date_does_not_extend_coverage():
    future_time = int(time.time()) + 300 * DAY
    restore_and_upgrade(
        f"UPDATE records SET time = {future_time} WHERE job LIKE '201.%%'",
        f"UPDATE files SET newest = {future_time} WHERE newest = {T0 + 36 * HOUR}",
        f"UPDATE schedds SET newest = {future_time}, queue_read = {future_time}",
    )

    assert api.status().facts["end"].timestamp() == T0 + 36 * HOUR
    assert load_status_periods("gap") == [(12, 25)]


def test_upgrade_with_short_first_file_opens_no_gap():
    restore_and_upgrade("DELETE FROM gaps", f"UPDATE files SET newest = {T0 + HOUR} WHERE newest = {T0 + 12 * HOUR}")

    assert load_status_periods("gap") == []


def test_upgrade_with_late_cluster_1_does_not_mark_schedd_new():
    restore_and_upgrade("UPDATE records SET job = '1.0#1700000001' WHERE job LIKE '201.%%'")

    first_missing_start, _ = load_status_periods("missing")[0]
    assert first_missing_start == 0
    assert load_status_periods("schedd") == [(10, 36)]
