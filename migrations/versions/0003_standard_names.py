"""Rename tables, columns and stored keys to standard terms, and declare number columns NUMERIC on SQLite.

The caches are left empty. With no cache version stored, they are rebuilt in the same transaction.

This file imports nothing from userprio, so that it keeps its meaning when the application changes.
"""

import hashlib
import itertools
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

import sqlalchemy as sa
from alembic import context, op, util
from sqlalchemy import Connection

revision = "0003"
down_revision = "0002"

# Each mapping below is from the old name to the new name.
_TABLE_RENAMES = frozendict(
    state="metadata_entries",
    texts="interned_values",
    text_digests="interned_digests",
    sums="aggregates",
    replaced="configuration_versions",
    machines="machine_samples",
    demand_days="demand_blocks",
    baselines="snapshot_baselines",
    partials="partial_snapshot_ads",
    counters="usage_counters",
    files="file_checkpoints",
    paths="path_signatures",
    cursors="history_cursors",
    reaches="source_extents",
    rejects="skipped_records",
    sources="source_statuses",
    stamps="change_tokens",
    copied="replicated_tokens",
)

# The outer keys are the new table names.
_COLUMN_RENAMES = frozendict(
    interned_values={"text": "value_json"},
    interned_digests={"id": "value_id"},
    schedds={
        "habits": "config",
        "usual_length": "typical_duration_seconds",
        "longest_length": "max_duration_seconds",
        "queue_read": "queue_read_time",
        "read_through": "history_read_time",
    },
    accounts={
        "grouped": "has_accounting_group",
        "exempt": "exemption_reason",
        "pool": "remote_pool",
        "acct_user": "acct_group_user",
        "uncharged": "uncharged_reason",
        "domain": "accounting_domain",
    },
    memberships={"account": "account_id"},
    records={
        "schedd": "schedd_id",
        "cluster": "cluster_id",
        "proc": "proc_id",
        "stamp": "global_id_time",
        "part": "record_index",
        "account": "account_id",
        "kept": "attribute_set_id",
        "time": "record_time",
        "submitted": "submit_time",
        "first_start": "first_start_time",
        "start": "current_start_time",
        "shadow_start": "shadow_start_time",
        "last_wall": "last_wall_seconds",
        "wall": "wall_seconds",
        "slot": "slot_seconds",
        "committed": "committed_slot_seconds",
        "cpu": "cpu_seconds",
        "nodes": "node_count",
        "weight": "slot_weight",
        "cores": "core_count",
        "requested_cores": "requested_core_count",
        "gpus": "gpu_count",
        "memory": "memory_mb",
        "requested_memory": "requested_memory_mb",
        "peak_memory": "peak_memory_mb",
        "status": "job_status",
        "runs": "run_count",
        "mark": "flag",
        "scale": "duration_class",
        "until": "end_time",
        "length": "duration_seconds",
        "doubt": "doubt_reason",
        "charged": "charged_slot_seconds",
    },
    aggregates={"width": "bucket_seconds", "start": "start_time"},
    configurations={
        "negotiator": "negotiator_name",
        "since": "start_time",
        "knobs": "knobs_id",
        "grouping": "grouping_knobs_id",
    },
    configuration_versions={
        "negotiator": "negotiator_name",
        "since": "start_time",
        "knobs": "knobs_id",
        "turns": "version",
    },
    pool_sizes={"negotiator": "negotiator_name", "size": "pool_size"},
    machine_samples={"negotiator": "negotiator_name", "sizes": "machines_json"},
    samples={"negotiator": "negotiator_name", "names": "names_id", "figures": "encoded_values", "quotas": "quotas_id"},
    demand_blocks={"day": "day_start", "negotiator": "negotiator_name", "names": "names_id"},
    snapshot_baselines={"records": "encoded_ads"},
    snapshots={
        "negotiator": "negotiator_name",
        "updated": "update_time",
        "shape": "snapshot_format",
        "transient": "is_transient",
        "baseline": "baseline_id",
        "changes": "encoded_delta",
    },
    partial_snapshot_ads={"negotiator": "negotiator_name", "name": "ad_key", "record": "ad_json"},
    usage_counters={
        "negotiator": "negotiator_name",
        "name": "submitter_key",
        "edited": "is_edited",
        "used": "accumulated_usage",
        "since": "begin_usage_time",
    },
    journal={"who": "user_name"},
    file_checkpoints={"position": "byte_offset", "seam": "tail_digest", "lines": "line_count"},
    path_signatures={"folder": "directory", "name": "file_name"},
    history_cursors={"schedd": "schedd_name", "marker": "cursor_json"},
    source_extents={
        "source": "source_name",
        "schedd": "schedd_name",
        "records": "record_count",
        "first_ends": "leading_end_times",
        "ends": "end_time",
        "first_start": "first_job_start_time",
        "earliest_start": "earliest_start_time",
        "holds_first_job": "has_first_cluster",
        "steps": "interval_histogram",
        "step": "median_interval_seconds",
        "rotated": "rotation_time",
    },
    skipped_records={"time": "ingest_time", "place": "location", "attributes": "attributes_json"},
    source_statuses={
        "place": "source_name",
        "read_at": "last_success_time",
        "error": "error_message",
        "tried_at": "last_attempt_time",
    },
    change_tokens={"subject": "category", "hour": "hour_start", "stamp": "token"},
    replicated_tokens={"place": "database_location", "subject": "category", "hour": "hour_start", "stamp": "token"},
)

_METADATA_KEY_RENAMES = frozendict(
    {
        "kept": "kept_attribute_names",
        "listed": "advertised_schedd_names",
        "memberships of": "membership_inputs",
        "negotiators_pools": "negotiator_pools",
        "negotiators_seen": "concurrent_negotiator_pairs",
        "parallel clusters": "pending_parallel_clusters",
    }
)
_SOURCE_KIND_RENAMES = frozendict(answer="schedd_query", loose="export", unfinished="active_jobs")
_SAMPLE_ORIGIN_RENAMES = frozendict(members="submitter_details")
_SCHEDD_CONFIG_KEY_RENAMES = frozendict(domain="accounting_domain", guest_in="local_pool_names")
_CURSOR_KEY_RENAMES = frozendict(
    newest_ids="newest_job_ids",
    read_to="read_until_time",
    newest_epoch="newest_epoch_time",
    cut_at_cap="truncation_limit",
    backlog="pending_ranges",
    before_gaps="gap_start_by_job_id",
)
# It lists every field, in the stored order.
_SUBMITTER_FIELD_RENAMES = frozendict(
    name="name",
    priority="effective_priority",
    factor="priority_factor",
    floor="floor",
    ceiling="ceiling",
    held="in_use",
    wanted="requested",
    is_recorded="has_accountant_ad",
)

_TABLES_WITH_NUMBER_COLUMNS = ("records", "pool_sizes", "usage_counters", "journal")


def upgrade() -> None:
    connection = op.get_bind()
    on_progress = context.config.attributes.get("on_progress", lambda *_: None)
    record_count = connection.scalar(sa.text("SELECT count(*) FROM records"))
    on_progress("upgrading", 0, record_count)

    _redact_stored_locations(connection)
    _delete_caches()
    _rename_tables_and_columns()
    _rename_stored_values(connection)
    _append_checksums(connection, "samples", "encoded_values", ("time", "negotiator_name", "origin"))
    _append_checksums(connection, "snapshots", "encoded_delta", ("time", "negotiator_name"))
    _append_checksums(connection, "snapshot_baselines", "encoded_ads", ("id",))
    _extend_coverage_tables(connection)
    if connection.dialect.name == "sqlite":
        for table_name in _TABLES_WITH_NUMBER_COLUMNS:
            _declare_number_columns_numeric(connection, table_name)
    else:
        for table_name in {*_TABLE_RENAMES.values(), *_COLUMN_RENAMES}:
            _rename_postgresql_constraints(connection, table_name)
    _add_conflicts_and_unavailable_size()
    _add_view_caches()

    on_progress("upgrading", record_count, record_count)


def _add_conflicts_and_unavailable_size() -> None:
    op.create_table("reported_conflicts", sa.Column("digest", sa.Text, primary_key=True), sqlite_with_rowid=False)
    op.add_column("pool_sizes", sa.Column("unavailable_size", sa.Double().with_variant(sa.Numeric(), "sqlite")))


def _redact_stored_locations(connection: Connection) -> None:
    """Remove the passwords that the redaction of format 0002 missed."""
    util.load_python_file(Path(__file__).parent.parent, "stored_locations.py").redact_stored_locations(connection)


def _append_checksums(connection: Connection, table_name: str, block_name: str, key_names: tuple[str, ...]) -> None:
    """Append its CRC-32 to each block in the column `block_name`, in batches by the first of `key_names`."""
    table = sa.table(table_name, *map(sa.column, (*key_names, block_name)))
    first_key = table.c[key_names[0]]
    key_clause = " AND ".join(f"{name} = :{name}" for name in key_names)
    statement = sa.text(f"UPDATE {table_name} SET {block_name} = :{block_name} WHERE {key_clause}")
    first_key_values = connection.scalars(sa.select(first_key).distinct().order_by(first_key)).all()
    for batch in itertools.batched(first_key_values, 200, strict=False):
        rows = connection.execute(sa.select(table).where(first_key.between(batch[0], batch[-1]))).mappings().all()
        new_rows = [
            {**row, block_name: row[block_name] + zlib.crc32(row[block_name]).to_bytes(4, "little")} for row in rows
        ]
        connection.execute(statement, new_rows)


def _delete_caches() -> None:
    """Delete the column blocks, whose compression changes from deflate to zstd, and the metadata of the caches."""
    op.execute("DELETE FROM sums")
    op.execute("DELETE FROM demand_days")
    op.execute("DELETE FROM state WHERE name IN ('rules', 'summed') OR name LIKE 'lengths %'")


def _add_view_caches() -> None:
    """Add the empty tables and the column from which the views read daily totals and unweighted slot time."""
    int64 = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    number: sa.Double[float] = sa.Double().with_variant(sa.Numeric(asdecimal=False), "sqlite")
    op.add_column("records", sa.Column("charged_wall_seconds", number))
    op.create_table(
        "unweighted_periods",
        sa.Column("start_time", int64, primary_key=True, autoincrement=False),
        sa.Column("end_time", int64, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "daily_keys",
        sa.Column("id", int64, primary_key=True, autoincrement=False),
        sa.Column("group_name", sa.Text, nullable=False),
        sa.Column("submitter", sa.Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "daily_totals",
        sa.Column("day", sa.Date, primary_key=True),
        sa.Column("key_id", int64, primary_key=True, autoincrement=False),
        sa.Column("job_count", int64, nullable=False),
        sa.Column("slot_ms", number, nullable=False),
        *(sa.Column(name, number) for name in ("core_ms", "gpu_ms", "cost")),
        sqlite_with_rowid=False,
    )


def _rename_tables_and_columns() -> None:
    for old_name, new_name in _TABLE_RENAMES.items():
        op.rename_table(old_name, new_name)
    for table_name, column_renames in _COLUMN_RENAMES.items():
        for old_name, new_name in column_renames.items():
            op.execute(f'ALTER TABLE {table_name} RENAME COLUMN "{old_name}" TO {new_name}')


def _rename_stored_values(connection: Connection) -> None:
    """Rename the metadata keys, the enumerated values and the keys of stored JSON."""
    _replace_values(connection, "metadata_entries", "name", _METADATA_KEY_RENAMES)
    _replace_values(connection, "samples", "origin", _SAMPLE_ORIGIN_RENAMES)
    _replace_values(connection, "source_extents", "kind", _SOURCE_KIND_RENAMES)
    # All exports share one extent, whose source name is its kind. So do all active jobs.
    _replace_values(connection, "source_extents", "source_name", _SOURCE_KIND_RENAMES)
    op.execute(
        "UPDATE source_extents SET source_name = replace(source_name, 'answers from ', 'schedd_query from ') "
        "WHERE kind = 'schedd_query'"
    )
    _rename_json_keys(connection, "schedds", "config", _SCHEDD_CONFIG_KEY_RENAMES)
    _rename_json_keys(connection, "history_cursors", "cursor_json", _CURSOR_KEY_RENAMES)
    _replace_interned_value(connection, list(_SUBMITTER_FIELD_RENAMES), list(_SUBMITTER_FIELD_RENAMES.values()))


def _extend_coverage_tables(connection: Connection) -> None:
    """Add the advertised schedds, and each extent's longest interval and UTC offsets. No offset means unknown."""
    int64 = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.add_column("source_extents", sa.Column("max_interval_seconds", int64))
    op.add_column("source_extents", sa.Column("rotation_utc_offsets", sa.Text))
    op.execute("UPDATE source_extents SET max_interval_seconds = 0, rotation_utc_offsets = ''")
    query = sa.text("SELECT source_name, schedd_name, interval_histogram FROM source_extents")
    statement = sa.text(
        "UPDATE source_extents SET max_interval_seconds = :seconds WHERE source_name = :source AND schedd_name = :name"
    )
    for source_name, schedd_name, histogram_json in connection.execute(query).all():
        max_seconds = max(dict(json.loads(histogram_json)), default=0)
        connection.execute(statement, {"seconds": max_seconds, "source": source_name, "name": schedd_name})
    op.create_table(
        "advertised_schedds",
        sa.Column("schedd_name", sa.Text, primary_key=True),
        sa.Column("submitter", sa.Text, primary_key=True),
        sa.Column("advertised_time", int64, nullable=False),
        sa.Column("collector_hosts", sa.Text, nullable=False),
        sa.Column("is_flocked_in", sa.Boolean),
        sqlite_with_rowid=False,
    )


def _replace_values(connection: Connection, table_name: str, column_name: str, replacements: Mapping[str, str]) -> None:
    """Replace each value of a text column that is a key of `replacements`."""
    statement = sa.text(f"UPDATE {table_name} SET {column_name} = :new_value WHERE {column_name} = :old_value")
    for old_value, new_value in replacements.items():
        connection.execute(statement, {"old_value": old_value, "new_value": new_value})


def _rename_json_keys(
    connection: Connection, table_name: str, column_name: str, key_renames: Mapping[str, str]
) -> None:
    """Rename the top-level keys of the JSON objects in a text column."""
    replacements = {
        old_json: json.dumps({key_renames.get(key, key): value for key, value in json.loads(old_json).items()})
        for old_json in connection.scalars(sa.text(f"SELECT DISTINCT {column_name} FROM {table_name}"))
    }
    _replace_values(connection, table_name, column_name, replacements)


def _replace_interned_value(connection: Connection, old_value: object, new_value: object) -> None:
    """Replace an interned value and its digest, if it is stored. Its id does not change."""
    old_json, new_json = (json.dumps(value, separators=(",", ":")) for value in (old_value, new_value))
    _replace_values(connection, "interned_values", "value_json", {old_json: new_json})
    _replace_values(connection, "interned_digests", "digest", {_compute_digest(old_json): _compute_digest(new_json)})


def _compute_digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def _declare_number_columns_numeric(connection: Connection, table_name: str) -> None:
    """Recreate a SQLite table with NUMERIC in place of DOUBLE, so that an integral value takes fewer than 8 bytes."""
    query = sa.text("SELECT sql FROM sqlite_master WHERE tbl_name = :name AND sql IS NOT NULL ORDER BY type <> 'table'")
    table_sql, *index_statements = connection.scalars(query, {"name": table_name})
    # Without this pragma, SQLite would redirect the site's own views to the table that is about to be dropped.
    op.execute("PRAGMA legacy_alter_table = ON")
    op.rename_table(table_name, f"old_{table_name}")
    op.execute("PRAGMA legacy_alter_table = OFF")
    connection.exec_driver_sql(re.sub(r"\bDOUBLE\b", "NUMERIC", table_sql))
    op.execute(f"INSERT INTO {table_name} SELECT * FROM old_{table_name}")
    op.drop_table(f"old_{table_name}")
    for statement in index_statements:
        connection.exec_driver_sql(statement)


def _rename_postgresql_constraints(connection: Connection, table_name: str) -> None:
    """Give the primary key and the NOT NULL constraints (named since PostgreSQL 18) the names of a new table's."""
    query = sa.text("""
        SELECT conname, CASE contype WHEN 'p' THEN 'pkey' ELSE attname || '_not_null' END
        FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = conkey[1]
        WHERE conrelid = CAST(:name AS regclass) AND contype IN ('p', 'n')
    """)
    for old_name, suffix in connection.execute(query, {"name": table_name}).all():
        if old_name != (new_name := f"{table_name}_{suffix}"):
            op.execute(f'ALTER TABLE {table_name} RENAME CONSTRAINT "{old_name}" TO "{new_name}"')
