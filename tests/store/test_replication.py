"""Replication: `ingest` with a database as its source, for copies, merges and incremental backups."""

import contextlib
import itertools
import os
import random
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from tests.core.test_invariants import START_TIME, add_float_tolerance, collect_reports, format_ads, make_random_ads
from tests.support.ad_builders import (
    ABC_CONFIG,
    DAY,
    HOUR,
    T0,
    make_accountant_dump,
    make_job_ad,
    make_running_ad,
    make_submitter_ad,
)
from tests.support.frozen_databases import open_raw_connection, read_table_rows, restore_frozen_database
from tests.support.histories import (
    AB_CONFIG,
    get_report_hours,
    get_status_periods,
    make_daily_jobs,
    make_day_range,
    make_hourly_jobs,
)
from userprio import api
from userprio.commands.ingest.session import IngestSession
from userprio.condor.accountant_ads import parse_accountant_source
from userprio.condor.formats.detection import ContentType
from userprio.condor.pool.client import build_text_source
from userprio.core.jobs.accounts import ScheddConfig
from userprio.core.jobs.extents import SourceExtent, SourceKind
from userprio.store import schema
from userprio.store.database import open_writer
from userprio.store.negotiators import register_negotiator
from userprio.store.registry import IdRegistry
from userprio.store.snapshots import save_live_snapshot

MERGE_SEED_COUNT = int(os.environ.get("USERPRIO_TEST_MERGES", 2))

# Tables whose rows are equal in a source and in its first copy.
VERBATIM_TABLE_NAMES = (
    "metadata_entries",
    "schedds",
    "accounts",
    "negotiators",
    "pool_sizes",
    "machine_samples",
    "snapshots",
    "snapshot_baselines",
    "partial_snapshot_ads",
    "usage_counters",
    "journal",
    "file_checkpoints",
    "path_signatures",
    "history_cursors",
    "source_extents",
    "advertised_schedds",
    "reported_conflicts",
    "skipped_records",
)

# Copies the database argv[1] in small batches, and sends itself SIGKILL just before commit number argv[2].
KILLED_COPY_SCRIPT = """
import itertools, os, signal, sys
from userprio import api
from userprio.commands.ingest import session

commit_numbers = itertools.count(1)
original_commit = session.IngestSession.commit

def commit_or_kill_process(self):
    if next(commit_numbers) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    original_commit(self)

session.IngestSession.commit = commit_or_kill_process
session._COMMIT_BATCH_SIZE = 100
api.ingest(sys.argv[1])
"""


def get_default_database():
    """Return the location of the database that commands use without `db`."""
    return os.environ["USERPRIO_DB"]


def load_status_rows(**options):
    """Return the rows of `status`, except the source rows, which differ between a database and its copy."""
    return [row for row in api.status(**options).rows if row["kind"] != "source"]


def collect_accountant_reports():
    """Return the rows of the reports that depend on accountant snapshots and submitter ads."""
    timestamps = [START_TIME + day * DAY + 5 for day in (1, 4, 8)]
    priority_tables = [api.table(source="accountant", at=timestamp).rows for timestamp in timestamps]
    usage_rows = api.usage(source="accountant", by="submitter", every="day").rows
    return [usage_rows, api.report(every="day").rows, *priority_tables]


def iter_random_negotiator_ads(rng):
    """Yield accountant dumps and submitter ads. Usage counters increase, are reset, and are missing in some dumps."""
    usage_hours = dict.fromkeys(("a.u@x", "a.b.v@x", "a.c.w@x"), 0)
    begin_usage_times = dict.fromkeys(usage_hours, T0)
    for timestamp in range(START_TIME, START_TIME + 9 * DAY, 11 * HOUR):
        for submitter in usage_hours:
            usage_hours[submitter] += rng.choice([0, 0, 1, 5])
            if rng.random() < 0.15:
                usage_hours[submitter] = 0
                begin_usage_times[submitter] = timestamp
        counters = {
            submitter: (hours, begin_usage_times[submitter])
            for submitter, hours in usage_hours.items()
            if rng.random() < 0.85
        }
        yield make_accountant_dump(timestamp, counters)
        yield make_submitter_ad("a.u@x", timestamp, rng.randrange(20), rng.randrange(5))


@pytest.mark.parametrize("seed", range(MERGE_SEED_COUNT))
def test_merge_in_any_order_gives_same_reports_as_single_database(write_file, switch_database, seed):
    rng = random.Random(seed)
    job_ads, _ = make_random_ads(seed, unfinished_job_count=8)
    rng.shuffle(job_ads)
    boundaries = [0, *sorted(rng.sample(range(1, len(job_ads)), 7)), len(job_ads)]
    file_texts = [
        format_ads(rng.choice(["history", "long", "json"]), job_ads[start_index:end_index])
        for start_index, end_index in itertools.pairwise(boundaries)
    ]
    file_texts += iter_random_negotiator_ads(rng)
    paths = [write_file(f"part{index}", text) for index, text in enumerate(file_texts)]
    config_options = {"config": write_file("groups.conf", ABC_CONFIG), "pool_size": 10, "at": START_TIME}
    api.ingest(paths, **config_options)
    expected_reports = [*collect_reports(), *collect_accountant_reports()]
    expected_status_rows = load_status_rows()

    databases = [switch_database(), "one.db", "other.db"]
    databases_by_path = {path: rng.sample(databases, rng.choice([1, 1, 2])) for path in paths}
    for database in databases:
        api.ingest([path for path in paths if database in databases_by_path[path]], db=database, keep="Group")
    api.ingest(db=rng.choice(databases), **config_options)
    for _ in range(3):
        source_database, target_database = rng.sample(databases, 2)
        api.ingest(source_database, db=target_database)
    switch_database()
    for database in rng.sample(databases * 2, 6):
        api.ingest(database)

    assert [*collect_reports(), *collect_accountant_reports()] == add_float_tolerance(expected_reports)
    assert load_status_rows() == expected_status_rows


def test_copy_to_postgresql_and_back_preserves_status_and_usage(create_postgresql_database, write_file):
    site_path = write_file("site.toml", "[[rate]]\nslot_hour = 2.0\n")
    paths = [
        write_file("history", make_daily_jobs(0, 2, RequestDisk=7), "damaged\n*** \n"),
        write_file("dump", make_accountant_dump(T0, {"a.u@x": (1, T0)})),
    ]
    api.ingest(paths, config=write_file("groups.conf", AB_CONFIG), pool_size=2, keep="RequestDisk", site=site_path)
    postgresql_url = create_postgresql_database()

    assert api.ingest(get_default_database(), db=postgresql_url).jobs == 48
    assert api.ingest(postgresql_url, db="round_trip.db").jobs == 48
    for database in (postgresql_url, "round_trip.db"):
        assert load_status_rows(db=database) == load_status_rows()
        [row] = api.usage(db=database, by="RequestDisk").rows
        assert row["RequestDisk"] == 7
        assert row["slot_hours"] == 48
        assert row["cost"] == 96


def test_copy_of_fully_populated_database_includes_every_table_and_metadata_entry(write_file, switch_database):
    file_texts = [
        make_hourly_jobs(0, 3) + "damaged\n*** \n",
        make_accountant_dump(T0, {"a.u@x": (1, T0)}),
        'MyType = "Scheduler"\nName = "ap1"\n\n',
        'MyType = "Machine"\nName = "slot1@w"\nMachine = "w"\nCpus = 4\nMemory = 100\nSlotWeight = 4\n\n',
        f'MyType = "Accounting"\nName = "a.u@x"\nPriority = 5.0\nPriorityFactor = 1.0\nLastUpdate = {T0 + 9}\n\n',
    ]
    paths = [write_file(f"part{index}", text) for index, text in enumerate(file_texts)]
    site_path = write_file("site.toml", 'name = "Here"\n')
    api.ingest(paths, config=write_file("wrong.conf", ABC_CONFIG), site=site_path, keep="Cmd", name="cm")
    api.ingest(config=write_file("groups.conf", f"{AB_CONFIG}\nNEGOTIATOR_USE_SLOT_WEIGHTS = false\n"), replace=True)
    live_pool_metadata = {
        "advertised_schedd_names": '["ap1"]',
        "concurrent_negotiator_pairs": '[["cm", "old", true]]',
        "negotiator_pools": '{"cm": "h"}',
        "claims": "[7, []]",
    }
    with open_raw_connection() as connection:
        connection.execute(
            schema.history_cursors.insert().values(schedd_name="ap1", cursor_json='{"read_until_time": 5}')
        )
        connection.execute(schema.reported_conflicts.insert().values(digest="0a"))
        for name, value in live_pool_metadata.items():
            connection.execute(schema.metadata_entries.insert().values(name=name, value=value))
    source_database = get_default_database()

    switch_database()
    api.ingest(source_database)

    source_tables = read_table_rows(source_database)
    target_tables = read_table_rows()
    assert [table_name for table_name, rows in source_tables.items() if not rows] == ["replicated_tokens"]
    assert [table_name for table_name, rows in target_tables.items() if not rows] == []
    for table_name in VERBATIM_TABLE_NAMES:
        assert target_tables[table_name] == source_tables[table_name], table_name


def test_merge_of_disjoint_periods_reports_gap_until_it_is_filled(ingest_ads, run_cli):
    ingest_ads(make_daily_jobs(0, 2), db="early.db", config=AB_CONFIG, pool_size=2)
    ingest_ads(make_daily_jobs(5, 7), db="late.db")
    result = run_cli("ingest", "late.db", "early.db")
    assert result.code == 3
    assert result.err.count("a gap") == 1
    assert get_status_periods() == [(48, 5 * 24 + 10)]
    assert get_report_hours("a", "covered", "unknown", **make_day_range(3, 4)) == [0, 24]

    ingest_ads(make_daily_jobs(2, 5), db="between.db")
    assert run_cli("ingest", "between.db").code == 0
    assert get_status_periods() == []


def test_merge_of_schedd_query_extents_joins_only_overlapping_extents():
    for database, start_hour, end_hour in [("a.db", 0, 10), ("b.db", 8, 20), ("c.db", 30, 40)]:
        start_time, end_time = T0 + start_hour * HOUR, T0 + end_hour * HOUR
        with open_writer(database) as connection:
            session = IngestSession(connection, end_time, None, "", is_dry_run=False)
            session.record_queue_read("ap1", end_time + HOUR, has_history=True)
            session.coverage_tracker.save_query_extent(
                SourceExtent(
                    "ap1", "", SourceKind.SCHEDD_QUERY, 10, (start_time,) * 10, end_time, start_time, start_time
                )
            )
            session.commit()
    for index, source_databases in enumerate([("a.db", "b.db", "c.db"), ("c.db", "b.db", "a.db", "b.db")]):
        target_database = f"{index}.db"
        api.ingest(source_databases, db=target_database)
        assert get_status_periods("schedd", db=target_database) == [(0, 41)]
        assert get_status_periods("gap", db=target_database) == [(20, 30)]


@pytest.mark.parametrize("source_databases", [("old.db", "new.db"), ("new.db", "old.db")])
def test_merge_of_schedd_configs_uses_newest_domain_and_all_flocking_pools(ingest_ads, source_databases):
    for database, schedd_config, queue_read_time in [
        ("old.db", ScheddConfig("old", ["p"]), T0),
        ("new.db", ScheddConfig("new", ["q"]), T0 + 1),
    ]:
        with open_writer(database) as connection:
            IdRegistry(connection).update_schedd("ap", config=schedd_config, queue_read_time=queue_read_time)
            connection.commit()
    ingest_ads(
        make_job_ad(1),
        make_job_ad(2, LastRemotePool='"p"'),
        make_job_ad(3, LastRemotePool='"q"'),
        make_job_ad(4, LastRemotePool='"unknown"'),
    )
    api.ingest(source_databases)
    assert [(row["submitter"], row["jobs"]) for row in api.usage(by="submitter").rows] == [("a.u@new", 2)]


def test_merge_of_submitter_ceiling_limits_previously_stored_demand(ingest_ads):
    ingest_ads(make_daily_jobs(0, 1), config="GROUP_NAMES = a\nGROUP_QUOTA_a = 10\n", pool_size=10)
    ingest_ads(make_submitter_ad("a.u@x", T0 + 12 * HOUR, idle_slots=20, running_slots=1))
    period_options = {"since": T0 + 12 * HOUR, "until": T0 + 13 * HOUR}
    assert get_report_hours("a", "starved", **period_options) == [9]

    ingest_ads(make_accountant_dump(T0 - DAY, {"a.u@x": (1, T0)}, Ceiling3=4), db="ceiling.db")
    api.ingest("ceiling.db")
    assert get_report_hours("a", "starved", **period_options) == [3]


def test_backup_when_repeated_reads_only_changed_hours(ingest_ads, switch_database):
    source_database = get_default_database()
    ingest_ads(make_daily_jobs(0, 20))
    ingest_ads(make_running_ad(1, start=T0))
    switch_database()

    def assert_backup_counts(*, new_job_count, read_record_count, **options):
        progress_counts = []
        summary = api.ingest(
            source_database,
            on_progress=lambda _label, completed_count, _total_count: progress_counts.append(completed_count),
            **options,
        )
        assert summary.jobs == new_job_count
        assert max(progress_counts, default=0) == read_record_count

    assert_backup_counts(new_job_count=480, read_record_count=481)
    assert_backup_counts(new_job_count=0, read_record_count=0)
    ingest_ads(make_hourly_jobs(480, 483), make_job_ad(1, start=T0, seconds=30 * DAY), db=source_database)
    assert_backup_counts(new_job_count=4, read_record_count=4)
    assert api.usage().facts["total"]["slot_hours"] == 483 + 30 * 24
    assert_backup_counts(new_job_count=0, read_record_count=484, rescan=True)


def test_copy_of_recreated_source_at_same_path_reads_all_records(ingest_ads):
    for cluster_id in (1, 2):
        for path in Path().glob("source.db*"):
            path.unlink()
        ingest_ads(make_job_ad(cluster_id), db="source.db")
        assert api.ingest("source.db").jobs == 1


def test_replaced_config_is_restored_by_new_ingest_but_not_by_merge(ingest_ads):
    def load_group_counts(database):
        return [row["count"] for row in load_status_rows(db=database) if row["kind"] == "configuration"]

    source_database = get_default_database()
    ingest_ads(config=ABC_CONFIG, at=T0)
    for target_database in ("old.db", "backup.db"):
        api.ingest(source_database, db=target_database)
    ingest_ads(config=AB_CONFIG, replace=True)
    api.ingest([source_database, "old.db"], db="backup.db")
    api.ingest("old.db")
    assert load_group_counts("backup.db") == [2]
    assert load_group_counts(source_database) == [2]

    ingest_ads(config=ABC_CONFIG, at=T0)
    api.ingest(source_database, db="backup.db")
    assert load_group_counts("backup.db") == [3, 2]


@pytest.mark.parametrize("source_databases", [("old.db", "new.db"), ("new.db", "old.db")])
def test_merge_of_site_files_uses_most_recently_stored_file(ingest_ads, write_file, source_databases):
    ingest_ads(make_job_ad(1), db="old.db", site=write_file("site.toml", "[[rate]]\nslot_hour = 9.0\n"))
    api.ingest("old.db", db="new.db")
    ingest_ads(db="new.db", site=write_file("site.toml", "[[rate]]\nslot_hour = 2.0\n"))
    api.ingest(source_databases)
    assert api.usage().facts["total"]["cost"] == 2
    assert load_status_rows() == load_status_rows(db="new.db")


def test_backup_of_live_snapshots_is_downsampled_like_its_source():
    for poll_index in range(8):
        timestamp = T0 + poll_index * 1200
        dump_text = make_accountant_dump(timestamp, {"a.u@x": (poll_index, T0)})
        [snapshot] = parse_accountant_source(build_text_source("cm", dump_text, ContentType.ACCOUNTANT), timestamp)
        with open_writer(None) as connection:
            save_live_snapshot(register_negotiator(connection, "cm"), snapshot, timestamp)
            connection.commit()
        api.ingest(get_default_database(), db="backup.db")
    for table_name in ("snapshots", "usage_counters", "snapshot_baselines"):
        assert read_table_rows("backup.db")[table_name] == read_table_rows()[table_name]
    assert api.usage(db="backup.db", source="accountant").facts["total"]["slot_hours"] == 7


@pytest.mark.parametrize("fixture_name", ["0001", "0001-runs"])
def test_copy_of_older_format_succeeds_without_modifying_source(switch_database, fixture_name, tmp_path):
    source_database = restore_frozen_database(fixture_name)
    original_tables = read_table_rows()
    api.ingest(source_database, db="copy.db")
    assert read_table_rows() == original_tables
    assert list(tmp_path.glob("*backup*")) == []

    api.ingest(rebuild=True)
    assert load_status_rows(db="copy.db") == load_status_rows()
    assert api.usage(db="copy.db", by="submitter").rows == api.usage(by="submitter").rows


def test_jobs_written_during_copy_are_included_in_next_copy(ingest_ads, switch_database):
    source_database = get_default_database()
    pending_texts = [make_daily_jobs(10, 12)]

    def ingest_pending_jobs(*_progress):
        if pending_texts:
            ingest_ads(pending_texts.pop(), db=source_database)

    ingest_ads(make_daily_jobs(0, 10))
    switch_database()
    api.ingest(source_database, on_progress=ingest_pending_jobs)
    assert api.status().facts["jobs"] == 240
    assert api.status().facts["schedds"][0]["end"].timestamp() == T0 + 10 * DAY
    assert api.ingest(source_database).jobs == 48


@pytest.mark.parametrize("commit_number", [2, 6])
def test_copy_when_killed_records_no_coverage_and_completes_on_retry(ingest_ads, switch_database, commit_number):
    source_database = get_default_database()
    ingest_ads(make_daily_jobs(0, 20), config=AB_CONFIG, pool_size=2, at=T0)
    ingest_ads(make_accountant_dump(T0 + DAY, {"a.u@x": (1, T0)}))
    expected_status_rows = load_status_rows()
    expected_report_rows = api.report(every="day").rows
    switch_database()

    result = subprocess.run([sys.executable, "-c", KILLED_COPY_SCRIPT, source_database, str(commit_number)])
    assert result.returncode == -signal.SIGKILL
    status_facts = api.status().facts
    assert status_facts["jobs"] > 0
    assert status_facts["schedds"] == []

    assert api.ingest(source_database).jobs == 480 - status_facts["jobs"]
    assert load_status_rows() == expected_status_rows
    assert api.report(every="day").rows == expected_report_rows


def test_copy_with_dry_run_counts_jobs_and_stores_nothing(ingest_ads):
    ingest_ads(make_hourly_jobs(0, 5), db="source.db")
    ingest_ads(make_job_ad(1))
    original_tables = read_table_rows()
    assert api.ingest("source.db", dry_run=True).jobs == 5
    assert read_table_rows() == original_tables


def test_copy_with_invalid_sources_reports_them_and_copies_valid_source(
    ingest_ads, run_cli, create_postgresql_database
):
    ingest_ads(make_job_ad(1), db="valid.db")
    with contextlib.closing(sqlite3.connect("foreign.db")) as connection:
        connection.execute("CREATE TABLE t (a)")
    missing_database_url = create_postgresql_database().replace("postgres@", "postgres:secret@") + "_absent"

    result = run_cli("ingest", "foreign.db", missing_database_url, "valid.db")

    assert result.code == 1
    assert api.status().facts["jobs"] == 1
    assert "foreign.db is not a userprio database" in result.err
    assert "_absent" in result.err
    assert "secret" not in result.err + run_cli("status").out


def test_copy_into_source_database_is_rejected(ingest_ads, run_cli):
    ingest_ads(make_job_ad(1))
    database = get_default_database()
    result = run_cli("ingest", database)
    assert result.code == 2
    assert result.out == ""
    assert result.err == f"userprio: {database} cannot be copied into itself; name the copy with --db\n"
