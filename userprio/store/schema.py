"""The table definitions. docs/database.md describes each table. Times are Unix seconds.

Where a table stores a named tuple, its columns have the names of the tuple's fields.
"""

import functools
from collections.abc import Mapping
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Date,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Numeric,
    Table,
    Text,
)

SCHEMA_REVISION = "0003"
"""The newest revision in migrations/. It is repeated here so that opening a database does not import Alembic."""
VERSION_TABLE_NAME = "userprio_version"
CACHE_VERSION = 4
"""The version of the rules and the encoding by which the caches are derived. Increasing it rebuilds them."""

_RECORD_INDEXES = frozendict(
    records_by_time=("duration_class", "end_time", "account_id"), doubtful_records=("doubt_reason",)
)
"""The columns of each index on `records`. An index omits the rows in which its first column is NULL."""

type _ColumnTypes = Mapping[str, Any]

Int64 = BigInteger().with_variant(Integer, "sqlite")
Number: Double[float] = Double().with_variant(Numeric(asdecimal=False), "sqlite")
"""A double. SQLite stores an integral value in fewer bytes and returns it as `int`, so cast where a float matters."""

metadata = MetaData()


def _define_table(
    name: str, *, key: _ColumnTypes, required: _ColumnTypes = frozendict(), optional: _ColumnTypes = frozendict()
) -> Table:
    """Return a table that SQLite stores in primary key order, so that the key needs no separate index."""
    return Table(
        name,
        metadata,
        *(Column(column, sql_type, primary_key=True, autoincrement=False) for column, sql_type in key.items()),
        *(Column(column, sql_type, nullable=False) for column, sql_type in required.items()),
        *(Column(column, sql_type) for column, sql_type in optional.items()),
        # WITHOUT ROWID is inefficient for rows of many kilobytes.
        sqlite_with_rowid=LargeBinary in (*required.values(), *optional.values()),
    )


def _define_columns(sql_type: Any, column_names: str) -> dict[str, Any]:
    """Return a column of `sql_type` for each of the space-separated `column_names`."""
    return dict.fromkeys(column_names.split(), sql_type)


# Shared
metadata_entries = _define_table("metadata_entries", key={"name": Text}, required={"value": Text})
interned_values = _define_table("interned_values", key={"id": Int64}, required={"value_json": Text})
interned_digests = _define_table("interned_digests", key={"digest": Text}, required={"value_id": Int64})

# Jobs
schedds = _define_table(
    "schedds",
    key={"id": Int64},
    required={
        **_define_columns(Text, "name config"),
        "is_new": Boolean,
        **_define_columns(Int64, "typical_duration_seconds max_duration_seconds"),
    },
    optional=_define_columns(Int64, "queue_read_time history_read_time"),
)
accounts = _define_table(
    "accounts",
    key={"id": Int64},
    required={
        **_define_columns(Text, "submitter owner schedd"),
        "has_accounting_group": Boolean,
        **_define_columns(Text, "exemption_reason remote_pool acct_group acct_group_user uncharged_reason"),
    },
    optional={"accounting_domain": Text},
)
records = _define_table(
    "records",
    key=_define_columns(Int64, "schedd_id cluster_id proc_id global_id_time record_index"),
    required=_define_columns(Int64, "kind account_id attribute_set_id record_time"),
    optional={
        **_define_columns(Int64, "submit_time first_start_time current_start_time shadow_start_time"),
        **_define_columns(Number, "last_wall_seconds wall_seconds slot_seconds committed_slot_seconds cpu_seconds"),
        "node_count": Int64,
        **_define_columns(Number, "slot_weight core_count requested_core_count gpu_count"),
        **_define_columns(Number, "memory_mb requested_memory_mb peak_memory_mb"),
        **_define_columns(Int64, "job_status exit_code run_count flag"),
        # The remaining columns are a cache.
        **_define_columns(Int64, "duration_class end_time duration_seconds doubt_reason"),
        **_define_columns(Number, "charged_slot_seconds charged_wall_seconds"),
    },
)
aggregates = _define_table(
    "aggregates", key={"bucket_seconds": Int64, "start_time": Int64}, required={"block": LargeBinary}
)

# Caches for the views
memberships = _define_table("memberships", key={"account_id": Int64}, required={"submitter": Text, "group_name": Text})
unweighted_periods = _define_table("unweighted_periods", key={"start_time": Int64}, required={"end_time": Int64})
daily_keys = _define_table("daily_keys", key={"id": Int64}, required={"group_name": Text, "submitter": Text})
daily_totals = _define_table(
    "daily_totals",
    key={"day": Date, "key_id": Int64},
    required={"job_count": Int64, "slot_ms": Number},
    optional=_define_columns(Number, "core_ms gpu_ms cost"),
)

# Negotiators. `negotiator_name` is empty if the source names no negotiator.
negotiators = _define_table("negotiators", key={"name": Text})
configurations = _define_table(
    "configurations",
    key={"negotiator_name": Text, "start_time": Int64},
    required={"knobs_id": Int64},
    optional={"grouping_knobs_id": Int64},
)
configuration_versions = _define_table(
    "configuration_versions",
    key={"negotiator_name": Text, "start_time": Int64, "knobs_id": Int64},
    required={"version": Int64},
)
pool_sizes = _define_table(
    "pool_sizes",
    key={"time": Int64, "negotiator_name": Text, "origin": Text},
    required={"pool_size": Number},
    optional={"unavailable_size": Number},
)
machine_samples = _define_table(
    "machine_samples", key={"time": Int64, "negotiator_name": Text}, required={"machines_json": Text}
)
samples = _define_table(
    "samples",
    key={"time": Int64, "negotiator_name": Text, "origin": Text},
    required={"names_id": Int64, "encoded_values": LargeBinary},
    optional={"quotas_id": Int64},
)
demand_blocks = _define_table(
    "demand_blocks",
    key={"day_start": Int64, "negotiator_name": Text},
    optional={"names_id": Int64, "block": LargeBinary},
)
snapshot_baselines = _define_table("snapshot_baselines", key={"id": Int64}, required={"encoded_ads": LargeBinary})
snapshots = _define_table(
    "snapshots",
    key={"time": Int64, "negotiator_name": Text},
    required={
        "update_time": Int64,
        "snapshot_format": Int64,
        "is_transient": Boolean,
        "baseline_id": Int64,
        "encoded_delta": LargeBinary,
    },
)
partial_snapshot_ads = _define_table(
    "partial_snapshot_ads", key={"time": Int64, "negotiator_name": Text, "ad_key": Text}, required={"ad_json": Text}
)
usage_counters = _define_table(
    "usage_counters",
    key={"time": Int64, "negotiator_name": Text, "submitter_key": Text},
    required={"is_edited": Boolean},
    optional={"accumulated_usage": Number, "begin_usage_time": Int64},
)
journal = _define_table(
    "journal",
    key={"id": Int64},
    required={"time": Int64, "user_name": Text, "target": Text, "action": Text},
    optional={"submitter": Text, "value": Number},
)

# Ingest state
file_checkpoints = _define_table(
    "file_checkpoints",
    key={"fingerprint": Text, "byte_offset": Int64, "tail_digest": Text},
    required={"line_count": Int64},
)
path_signatures = _define_table(
    "path_signatures",
    key={"directory": Text, "file_name": Text},
    required={"signature": Text},
    optional={"fingerprint": Text},
)
history_cursors = _define_table("history_cursors", key={"schedd_name": Text}, required={"cursor_json": Text})
source_extents = _define_table(
    "source_extents",
    key={"source_name": Text, "schedd_name": Text},
    required={
        "kind": Text,
        "record_count": Int64,
        "leading_end_times": Text,
        **_define_columns(Int64, "end_time first_job_start_time earliest_start_time"),
        "has_first_cluster": Boolean,
        "interval_histogram": Text,
    },
    optional={
        **_define_columns(Int64, "median_interval_seconds rotation_time max_interval_seconds"),
        "rotation_utc_offsets": Text,
    },
)
advertised_schedds = _define_table(
    "advertised_schedds",
    key={"schedd_name": Text, "submitter": Text},
    required={"advertised_time": Int64, "collector_hosts": Text},
    optional={"is_flocked_in": Boolean},
)
skipped_records = _define_table(
    "skipped_records",
    key={"digest": Text},
    required={"ingest_time": Int64, "location": Text, "reason": Text, "attributes_json": Text},
)
reported_conflicts = _define_table("reported_conflicts", key={"digest": Text})
source_statuses = _define_table(
    "source_statuses",
    key={"source_name": Text},
    required={"last_success_time": Int64},
    optional={"error_message": Text, "last_attempt_time": Int64},
)

# Replication
change_tokens = _define_table("change_tokens", key={"category": Text, "hour_start": Int64}, required={"token": Int64})
replicated_tokens = _define_table(
    "replicated_tokens",
    key={"database_location": Text, "category": Text, "hour_start": Int64},
    required={"token": Int64},
)


@functools.cache
def build_schema_with_indexes(dialect_name: str) -> MetaData:
    """Return a copy of `metadata` with the partial indexes for `dialect_name`.

    The indexes are not part of `metadata`, because an index option imports its dialect, which slows start-up.
    """
    indexed_metadata = MetaData()
    for table in metadata.tables.values():
        table.to_metadata(indexed_metadata)
    for index_name, column_names in _RECORD_INDEXES.items():
        columns = [indexed_metadata.tables[records.name].c[name] for name in column_names]
        dialect_options: dict[str, Any] = {f"{dialect_name}_where": columns[0].is_not(None)}
        Index(index_name, *columns, **dialect_options)
    return indexed_metadata
