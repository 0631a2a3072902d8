"""A database of format 0002 keeps all its data. fixtures/formats/README.md derives the expected values."""

import gzip

import pytest
import sqlalchemy as sa

from tests.support.ad_builders import HOUR, T0, make_job_ad, map_column_by_key
from tests.support.frozen_databases import (
    FORMATS_DIRECTORY,
    open_raw_connection,
    read_table_rows,
    restore_frozen_database,
)
from userprio import api
from userprio.condor.pool.responses import HistoryCursor, HistoryRange
from userprio.core.classad_values import Expr
from userprio.core.jobs.accounts import ScheddConfig
from userprio.core.jobs.extents import SourceKind
from userprio.core.negotiator.pool import MachineSet, Submitter
from userprio.core.periods import Period
from userprio.store import schema
from userprio.store.bulk import intern_values, load_interned_values, load_metadata
from userprio.store.config_versions import load_deleted_config_keys
from userprio.store.database import open_reader, open_writer
from userprio.store.ingest_state import (
    FileCheckpoint,
    PathSignature,
    SourceStatus,
    StoredCursor,
    load_ingest_state,
    load_source_extents,
)
from userprio.store.negotiators import (
    load_knobs_by_id,
    load_negotiator_aliases,
    load_pool_size_samples,
    resolve_negotiator,
)
from userprio.store.registry import load_kept_attribute_names, load_schedds
from userprio.store.samples import load_machine_sample, load_submitter_sample
from userprio.store.site import JOURNAL_TARGET_JOBS, JOURNAL_TARGET_SITE, load_journal_entries
from userprio.store.snapshots import iter_counter_changes, load_claims, load_snapshot


def make_timestamp(hours):
    return T0 + round(hours * HOUR)


def compute_hours_after_t0(date_time):
    return (date_time.timestamp() - T0) / HOUR


def load_slot_hours(key, **options):
    return map_column_by_key(api.usage(by=key, **options).rows, key, "slot_hours")


def read_view_contents():
    """Return the rows of each view as text, in which an integer differs from an equal float."""
    with open_raw_connection() as connection:
        return {
            view_name: sorted(repr(row._asdict()) for row in connection.exec_driver_sql(f"SELECT * FROM {view_name}"))
            for view_name in ("jobs", "charges", "capacity")
        }


@pytest.fixture(params=["opened", "rebuilt"])
def restored_database(request, switch_database):
    """Restore the frozen database and upgrade it if necessary, with and without a forced rebuild of its caches."""
    restore_frozen_database("0002")
    with open_writer(None, rebuild=request.param == "rebuilt"):
        pass


@pytest.fixture
def connection(restored_database):
    with open_reader(None) as connection:
        yield connection


def test_frozen_file_has_a_value_in_every_column(tmp_path):
    path = tmp_path / "frozen.db"
    path.write_bytes(gzip.decompress((FORMATS_DIRECTORY / "0002.db.gz").read_bytes()))
    tables = read_table_rows(str(path))
    assert len(tables) == 28 + 1  # Includes the Alembic version table.
    for name, rows in tables.items():
        assert rows, f"table {name} is empty"
        assert {None} not in map(set, zip(*rows, strict=True)), f"table {name} has a column that is always NULL"


def test_restored_database_has_rows_in_every_table(restored_database):
    tables_new_in_0003 = {
        "advertised_schedds",
        "daily_keys",
        "daily_totals",
        "reported_conflicts",
        "unweighted_periods",
    }
    assert {name for name, rows in read_table_rows().items() if not rows} == tables_new_in_0003


def test_usage_of_restored_database_matches_input(restored_database):
    assert load_slot_hours("submitter") == {
        "a.b.m@x": 1,
        "a.b.p@x": 9,
        "a.b.u@x": 5,
        "a.b.u@y": 5,
        "a.c.v@x": 7,
        "a.c.w@x": 6,
        "a.g@x": 1,
        "a.u@x": 4,
        "old.o@x": 2,
    }
    assert load_slot_hours("Site") == {"east": 5, "west": 1, None: 33, "(not kept)": 1}
    assert load_slot_hours("ProjectName") == {"p1": 4, None: 36}
    assert api.usage(uncharged=True).facts["total"]["slot_hours"] == 4
    total = api.usage().facts["total"]
    expected = {"gpu_hours": 2, "memory_gb_hours": 4, "wasted_slot_hours": 2, "failed_slot_hours": 1}
    expected |= {"cpu_efficiency": 0.75, "memory_efficiency": 0.25, "wait_mean_hours": 1}
    assert {key: total[key] for key in expected} == expected


def test_site_file_of_restored_database_applies(restored_database):
    assert map_column_by_key(api.usage().rows, "group", "slot_hours") == {"<none>": 0, "a": 5, "a.b": 19, "a.c": 16}
    assert api.usage(period="fy2025").facts["total"]["cost"] == 42
    budget = api.budget(at=make_timestamp(48))
    assert map_column_by_key(budget.rows, "unit", "used") == {
        "cost": 42,
        "slot_hours": 19,
        "core_hours": 16,
        "gpu_hours": 2,
    }
    assert map_column_by_key(budget.rows, "unit", "warn_at")["slot_hours"] == 0.5
    assert budget.facts["currency"] == "EUR"


def test_views_of_restored_database_match_input(restored_database):
    query = """SELECT "group", sum(slot_hours) FROM charges WHERE uncharged = '' GROUP BY "group\""""
    with open_raw_connection() as connection:
        assert dict(connection.exec_driver_sql(query).all()) == {"<none>": 2, "a": 5, "a.b": 20, "a.c": 13}
        assert connection.exec_driver_sql("SELECT DISTINCT slots FROM capacity").all() == [(100,)]


def test_quota_report_of_restored_database_matches_input(restored_database):
    row = api.report(group="a", since=T0, until=make_timestamp(26)).rows[0]
    assert row["entitled_hours"] == 24 * 10 + 2 * 20
    assert row["starved_hours"] == 7 + 2


def test_accountant_data_of_restored_database_matches_input(restored_database, run_cli):
    assert api.usage(source="accountant").facts["total"]["slot_hours"] == 41
    for time_suffix, hours in {
        "01T01:30": 130,
        "01T02:30": 135,
        "01T03:30": 137,
        "02T00:30": 140,
        "02T03:00": 50,
    }.items():
        assert (
            float(run_cli("a.u@x", "-at", f"2026-03-{time_suffix}", "-af", "WeightedAccumulatedUsage").out)
            == hours * HOUR
        )
    assert run_cli("a.u@x", "-source", "jobs", "-af", "PriorityFactor").out == "5.0\n"


def test_status_of_restored_database_matches_input(restored_database):
    status = api.status()
    expected = {"jobs": 18, "uncharged_jobs": 4, "doubtful_jobs": 1, "skipped_records": 1, "snapshots": 9}
    assert {key: status.facts[key] for key in expected} == expected
    gaps = [
        (compute_hours_after_t0(row["start"]), compute_hours_after_t0(row["end"]))
        for row in status.rows
        if row["kind"] == "gap"
    ]
    assert gaps == [(22, 25), (25, 26.75)]


def test_parallel_job_of_restored_database_ends_with_its_first_proc(restored_database, ingest_ads):
    ingest_ads(make_job_ad(12, "a.b.p", make_timestamp(11), 3 * HOUR, banner=False, JobUniverse=11, MaxHosts=1))
    assert load_slot_hours("submitter")["a.b.p@x"] == 3 * (1 + 2 * 4)


def test_schedd_state_of_restored_database_matches_input(connection):
    schedds = {schedd.name: schedd for schedd in load_schedds(connection)}
    assert schedds["ap2"].config == ScheddConfig("y", ["other.example.net"], None)
    assert schedds["guest"].config == ScheddConfig("", ["cm.example.org"], ["cm.example.org"])
    assert [name for name, schedd in schedds.items() if schedd.is_new] == ["new"]
    assert load_metadata(connection, "advertised_schedd_names", None) == ["ap2", "guest", "new"]

    [cursor] = load_ingest_state(connection, StoredCursor, "ap2")
    oldest_received_time = make_timestamp(26.75)
    received_id_constraint = "ClusterId >= 121 && ClusterId <= 121 && ProcId >= 0 && ProcId <= 0"
    pending_range = HistoryRange(
        log_name="history",
        since_expression='GlobalJobId =?= "ap2#111.0#1700000000"',
        last_read_job_id="ap2#112.0#1700000000",
        read_until_time=make_timestamp(25),
        upper_bound_time=oldest_received_time,
        fetched_count=1,
        skip_expression=f" || EnteredCurrentStatus >= {oldest_received_time} && ({received_id_constraint})",
    )
    assert HistoryCursor.from_json(cursor.cursor_json) == HistoryCursor(
        newest_job_ids=["ap2#121.0#1700000000"],
        read_until_time=oldest_received_time,
        newest_epoch_time=make_timestamp(21),
        truncation_limit=3,
        pending_ranges=[pending_range],
        gap_start_by_job_id={"ap2#102.0#1700000000": make_timestamp(22)},
    )


def test_negotiator_state_of_restored_database_matches_input(connection):
    assert load_negotiator_aliases(connection) == [["cm1", "cm2"]]
    assert load_metadata(connection, "concurrent_negotiator_pairs", None) == [
        ["cm1", "cm2", False],
        ["cm2", "gpu", True],
    ]
    assert load_metadata(connection, "negotiator_pools", None) == {"cm1": "cm.example.org", "cm2": "cm.example.org"}
    negotiator = resolve_negotiator(connection, None)
    assert load_machine_sample(negotiator, T0) == [MachineSet(1, 4, 8000, 0, False), MachineSet(2, 48, 96000, 2, True)]
    assert load_claims(negotiator, make_timestamp(2)) == [("a.u@x", "slot1@n3", make_timestamp(1))]
    assert load_snapshot(negotiator, make_timestamp(1)).snapshot.ads[-1]["Note"] == Expr("Priority * 2")
    _, submitters = load_submitter_sample(negotiator, make_timestamp(24))
    assert submitters == [
        Submitter("a.u@x", 500, 1000, floor=1, ceiling=4, in_use=2, requested=9, has_accountant_ad=True)
    ]
    [(_, _, knobs_id)] = load_deleted_config_keys(connection)
    assert load_knobs_by_id(connection, [knobs_id])[knobs_id]["GROUP_QUOTA_a"] == "99"


def test_journal_of_restored_database_matches_input(connection):
    *site_changes, factor_edit, usage_edit = load_journal_entries(connection)
    assert [entry.target for entry in site_changes] == [JOURNAL_TARGET_SITE] * 12
    assert factor_edit == (make_timestamp(12), "admin", JOURNAL_TARGET_JOBS, ("setfactor", "a.u@x", 5))
    assert usage_edit == (make_timestamp(26.5), "admin", "negotiator cm2", ("setaccum", "a.u@x", 50 * HOUR))


def test_ingest_progress_of_restored_database_matches_input(connection):
    assert load_kept_attribute_names(connection) == ["Group", "ProjectName", "Site"]
    fingerprint_by_name = {
        entry.file_name: entry.fingerprint
        for entry in load_ingest_state(connection, PathSignature, "ap:/srv/pool/spool")
    }
    assert set(fingerprint_by_name) == {"epoch_history", "history", "history.20260301T030000", "notes.txt"}
    checkpoints = load_ingest_state(connection, FileCheckpoint)
    assert {checkpoint.fingerprint for checkpoint in checkpoints} == set(fingerprint_by_name.values()) - {None}
    error_by_source = {
        source.source_name: source.error_message
        for source in load_ingest_state(connection, SourceStatus)
        if source.error_message
    }
    assert error_by_source == {"schedd lost": "not in the collector"}
    [token_row] = connection.execute(schema.replicated_tokens.select())
    assert token_row[:3] == ("/srv/pool/ap3.db", "jobs", make_timestamp(1))


def test_source_extents_of_restored_database_have_current_kinds(connection):
    extents = load_source_extents(connection)
    assert {extent.kind for extent in extents} == set(SourceKind) - {SourceKind.QUEUE_DUMP}
    for extent in extents:
        if extent.kind in (SourceKind.EXPORT, SourceKind.ACTIVE_JOBS):
            assert extent.source_name == extent.kind


def test_submitter_field_list_of_restored_database_has_current_names(restored_database):
    query = sa.select(schema.samples.c.names_id).where(schema.samples.c.origin == "submitter_details").distinct()
    with open_writer(None) as connection:
        [names_id] = connection.scalars(query)
        assert intern_values(connection, [Submitter._fields]) == [names_id]
        assert load_interned_values(connection, [names_id]) == {names_id: list(Submitter._fields)}


def test_integral_numbers_of_restored_database_load_as_floats(connection):
    negotiator, period = resolve_negotiator(connection, None), Period(T0, make_timestamp(48))
    assert {type(pool_size) for *_, pool_size in load_pool_size_samples(negotiator, period)} == {float}
    assert {type(usage) for *_, usage, _ in iter_counter_changes(negotiator, period) if usage is not None} == {float}
    assert type(load_journal_entries(connection)[-1].edit.value) is float


def test_views_after_upgrade_return_same_columns_types_and_values(switch_database):
    restore_frozen_database("0002")
    old_contents = read_view_contents()
    with open_writer(None):
        pass
    assert read_view_contents() == old_contents


def test_copy_of_frozen_database_keeps_hours_and_cost(switch_database):
    source = restore_frozen_database("0002")
    switch_database()
    api.ingest(source)
    total = api.usage().facts["total"]
    assert total["slot_hours"] == 40
    assert total["cost"] == 42
