"""Merging a source database's metadata, journal, ingest state, negotiator data and snapshots into a target.

Jobs are not merged here: they are ingested as record batches, like those of any other source.

Both are copied in their stored form. A snapshot is decoded only where the two databases' snapshots interleave, because
its counter changes must then be computed against its new predecessor.
"""

import itertools
import json
from collections import Counter
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection, Table

from userprio.core.periods import DAY, HOUR, Period
from userprio.store import schema
from userprio.store.bulk import allocate_row_id, delete_rows, insert_rows, load_metadata, save_metadata, upsert_rows
from userprio.store.config_versions import load_deleted_config_keys
from userprio.store.ingest_state import (
    ADVERTISED_SCHEDDS_KEY,
    SCHEDD_SOURCE_PREFIX,
    FileCheckpoint,
    PathSignature,
    delete_ingest_state,
    load_ingest_state,
    save_ingest_state,
)
from userprio.store.negotiators import NegotiatorScope, SampleOrigin, load_knobs_by_id, merge_negotiator_observations
from userprio.store.registry import add_kept_attribute_names, load_kept_attribute_names
from userprio.store.replication.change_tokens import TokenCategory, mark_changed
from userprio.store.replication.source import (
    ConnectionPair,
    RowDict,
    build_period_clause,
    get_primary_key,
    load_row_dicts,
    merge_table_rows,
    save_row_dicts,
)
from userprio.store.samples import downsample_submitter_samples
from userprio.store.site import add_journal_entries, copy_default_zone, load_journal_entries
from userprio.store.snapshots import (
    CLAIMS_KEY,
    delete_counter_changes,
    delete_snapshot,
    invalidate_demand_blocks,
    load_complete_snapshot,
    load_encoded_baseline,
    move_counter_changes,
    save_counter_changes,
)


def merge_snapshots(connections: ConnectionPair, period: Period) -> list[RowDict]:
    """Merge the snapshots and counter changes in `period`, and return the rows of the snapshots that were new."""
    new_rows = _select_snapshots_to_copy(connections, period)
    source_baseline_ids = sorted({row["baseline_id"] for row in new_rows})
    target_baseline_ids = {source_id: _copy_baseline(connections, source_id) for source_id in source_baseline_ids}
    translated_rows = (row | {"baseline_id": target_baseline_ids[row["baseline_id"]]} for row in new_rows)
    save_row_dicts(connections.target, schema.snapshots, translated_rows)
    counter_rows = merge_table_rows(
        connections,
        schema.usage_counters,
        build_period_clause(schema.usage_counters.c.time, period),
        resolve_conflict=_merge_counter_rows,
    )
    mark_changed(connections.target, TokenCategory.NEGOTIATORS, (row["time"] for row in (*new_rows, *counter_rows)))
    for negotiator_name in sorted({row["negotiator_name"] for row in new_rows}):
        new_times = {row["time"] for row in new_rows if row["negotiator_name"] == negotiator_name}
        _repair_counters(connections, negotiator_name, period, new_times)
    return new_rows


def _merge_counter_rows(target_row: RowDict, source_row: RowDict) -> RowDict:
    return source_row | {"is_edited": target_row["is_edited"] or source_row["is_edited"]}


def _select_snapshots_to_copy(connections: ConnectionPair, period: Period) -> list[RowDict]:
    """Return the source's snapshots in `period` that the target lacks, after deleting those that they supersede."""
    table = schema.snapshots
    period_clause = build_period_clause(table.c.time, period)
    target_keys = {get_primary_key(table, row) for row in load_row_dicts(connections.target, table, period_clause)}
    return [
        row
        for row in load_row_dicts(connections.source, table, period_clause)
        if get_primary_key(table, row) not in target_keys
        or _delete_if_superseded(connections, row["negotiator_name"], row["time"])
    ]


def _delete_if_superseded(connections: ConnectionPair, negotiator_name: str, timestamp: int) -> bool:
    """Delete the target's snapshot and return True, unless it equals the source's or has a higher format."""
    target_scope = NegotiatorScope(connections.target, negotiator_name)
    stored_snapshot = load_complete_snapshot(target_scope, timestamp)
    target_snapshot = stored_snapshot.snapshot
    source_snapshot = load_complete_snapshot(NegotiatorScope(connections.source, negotiator_name), timestamp).snapshot
    if target_snapshot.snapshot_format > source_snapshot.snapshot_format or target_snapshot.ads == source_snapshot.ads:
        return False
    delete_snapshot(target_scope, stored_snapshot)
    delete_counter_changes(target_scope, timestamp)
    return True


def _copy_baseline(connections: ConnectionPair, source_id: int) -> int:
    """Return the target's id for the baseline `source_id`, inserting it if the target has no equal one."""
    table = schema.snapshot_baselines
    encoded_ads = load_encoded_baseline(connections.source, source_id)
    query = sa.select(table.c.id).where(
        sa.func.length(table.c.encoded_ads) == len(encoded_ads), table.c.encoded_ads == encoded_ads
    )
    target_id = connections.target.scalar(query.limit(1))
    if target_id is None:
        target_id = allocate_row_id(connections.target, table)
        insert_rows(connections.target, table, [(target_id, encoded_ads)])
    return int(target_id)


def _repair_counters(connections: ConnectionPair, negotiator_name: str, period: Period, new_times: set[int]) -> None:
    """Recompute the counter changes wherever a snapshot in `new_times` has another neighbor than in the source."""
    target_scope = NegotiatorScope(connections.target, negotiator_name)
    source_times = _load_times_with_neighbors(connections.source, negotiator_name, period)
    target_times = _load_times_with_neighbors(connections.target, negotiator_name, period)
    source_pairs = set(itertools.pairwise(source_times))
    for earlier_time, later_time in itertools.pairwise(target_times):
        if (earlier_time, later_time) in source_pairs or not new_times & {earlier_time, later_time}:
            continue
        predecessor = load_complete_snapshot(target_scope, earlier_time)
        successor = load_complete_snapshot(target_scope, later_time)
        save_counter_changes(target_scope, later_time, predecessor.snapshot, successor.snapshot)
        # The source has replaced this transient snapshot since the last copy, or would have if it had stored it.
        if predecessor.is_transient and earlier_time not in source_times and later_time in new_times:
            move_counter_changes(target_scope, earlier_time, later_time, successor.snapshot)
            delete_snapshot(target_scope, predecessor)


def _load_times_with_neighbors(connection: Connection, negotiator_name: str, period: Period) -> list[int]:
    """Return the sorted times of the snapshots of `negotiator_name` in `period`, and the nearest on either side."""
    time_column = schema.snapshots.c.time
    base_query = sa.select(time_column).where(schema.snapshots.c.negotiator_name == negotiator_name)
    queries = (
        base_query.where(time_column < period.start).order_by(time_column.desc()).limit(1),
        base_query.where(build_period_clause(time_column, period)).order_by(time_column),
        base_query.where(time_column >= period.end).order_by(time_column).limit(1),
    )
    return [timestamp for query in queries for timestamp in connection.scalars(query)]


class MergeCounts(NamedTuple):
    """The number of new items of each kind that a merge stored."""

    snapshot_count: int
    sample_count: int
    configuration_count: int


# Metadata and journal


def merge_metadata_and_journal(connections: ConnectionPair) -> None:
    """Merge the kept attribute names and the journal, and keep the later list of claims."""
    add_kept_attribute_names(connections.target, load_kept_attribute_names(connections.source))
    _merge_journal(connections)
    copy_default_zone(connections.source, connections.target)
    _merge_timestamped_metadata(connections, CLAIMS_KEY)


def _merge_journal(connections: ConnectionPair) -> None:
    """Add the entries that the target lacks. They are counted, because an edit can occur twice in one second."""
    unmatched_counts, missing_entries = Counter(load_journal_entries(connections.target)), []
    for entry in load_journal_entries(connections.source):
        unmatched_counts[entry] -= 1
        if unmatched_counts[entry] < 0:
            missing_entries.append(entry)
    add_journal_entries(connections.target, missing_entries)


def _merge_timestamped_metadata(connections: ConnectionPair, key: str) -> None:
    """Store the later of the two values under `key`, each of which is a list that begins with a timestamp."""
    values = [value for connection in connections if (value := load_metadata(connection, key, None))]
    if values:
        save_metadata(connections.target, key, max(values, key=lambda value: (value[0], json.dumps(value))))


# Ingest state


def merge_ingest_state(connections: ConnectionPair) -> None:
    """Merge the source's read positions. They are valid for the target only after all jobs have been copied."""
    source, target = connections
    schedd_names = load_metadata(source, ADVERTISED_SCHEDDS_KEY, None)
    if schedd_names is not None and _load_last_schedd_query_time(source) >= _load_last_schedd_query_time(target):
        save_metadata(target, ADVERTISED_SCHEDDS_KEY, schedd_names)
    merge_table_rows(connections, schema.source_statuses, resolve_conflict=_merge_source_status)
    merge_table_rows(connections, schema.history_cursors, resolve_conflict=_select_latest_cursor)
    merge_table_rows(connections, schema.skipped_records, resolve_conflict=_select_earliest_skipped_record)
    merge_table_rows(connections, schema.reported_conflicts)
    _merge_file_checkpoints(connections)
    _merge_path_signatures(connections)


def _load_last_schedd_query_time(connection: Connection) -> int:
    columns = schema.source_statuses.c
    query = sa.select(sa.func.max(columns.last_attempt_time))
    return connection.scalar(query.where(columns.source_name.startswith(SCHEDD_SOURCE_PREFIX))) or 0


def _merge_source_status(target_row: RowDict, source_row: RowDict) -> RowDict:
    latest_row = max(source_row, target_row, key=lambda row: row["last_attempt_time"] or row["last_success_time"])
    return latest_row | {"last_success_time": max(target_row["last_success_time"], source_row["last_success_time"])}


def _select_latest_cursor(target_row: RowDict, source_row: RowDict) -> RowDict:
    return max(source_row, target_row, key=lambda row: json.loads(row["cursor_json"])["read_until_time"])


def _select_earliest_skipped_record(target_row: RowDict, source_row: RowDict) -> RowDict:
    return min(target_row, source_row, key=lambda row: (row["ingest_time"], row["location"]))


def _merge_file_checkpoints(connections: ConnectionPair) -> None:
    """Add the source's checkpoints, and delete those that it has advanced past, which would otherwise accumulate."""
    source_checkpoints = set(load_ingest_state(connections.source, FileCheckpoint))
    target_checkpoints = set(load_ingest_state(connections.target, FileCheckpoint))
    max_offsets = {checkpoint.fingerprint: checkpoint.byte_offset for checkpoint in sorted(source_checkpoints)}
    obsolete_checkpoints = [
        checkpoint
        for checkpoint in target_checkpoints - source_checkpoints
        if checkpoint.byte_offset < max_offsets.get(checkpoint.fingerprint, 0)
    ]
    delete_ingest_state(connections.target, obsolete_checkpoints)
    save_ingest_state(connections.target, sorted(source_checkpoints - target_checkpoints))


def _merge_path_signatures(connections: ConnectionPair) -> None:
    """Replace the signatures in each directory that the source reads. A deleted one only causes a file to be opened."""
    source, target = connections
    for directory in source.scalars(sa.select(schema.path_signatures.c.directory).distinct()).all():
        source_signatures = set(load_ingest_state(source, PathSignature, directory))
        target_signatures = set(load_ingest_state(target, PathSignature, directory))
        delete_ingest_state(target, list(target_signatures - source_signatures))
        save_ingest_state(target, list(source_signatures - target_signatures))


# Negotiator data


def merge_negotiator_names(connections: ConnectionPair) -> None:
    """Merge the negotiator names, and the observations that determine which are aliases."""
    merge_table_rows(connections, schema.negotiators)
    merge_negotiator_observations(connections.source, connections.target)


def merge_negotiator_data(connections: ConnectionPair, period: Period) -> MergeCounts:
    """Merge the configurations, pool sizes, samples and snapshots in `period`."""

    def merge_rows_in_period(table: Table) -> list[RowDict]:
        return merge_table_rows(connections, table, build_period_clause(table.c.time, period))

    configuration_count = _merge_configurations(connections, period)
    pool_size_rows = merge_rows_in_period(schema.pool_sizes)
    machine_rows = merge_rows_in_period(schema.machine_samples)
    partial_ad_rows = merge_rows_in_period(schema.partial_snapshot_ads)
    sample_rows = _merge_samples(connections, period)
    changed_times = (row["time"] for row in (*pool_size_rows, *machine_rows, *partial_ad_rows, *sample_rows))
    mark_changed(connections.target, TokenCategory.NEGOTIATORS, changed_times)
    snapshot_rows = merge_snapshots(connections, period)
    _invalidate_demand_for_snapshots(connections.target, [*snapshot_rows, *partial_ad_rows])

    partial_snapshot_count = len({(row["time"], row["negotiator_name"]) for row in partial_ad_rows})
    sample_count = sum(
        row["origin"] in (SampleOrigin.SLOT_ADS, SampleOrigin.SUBMITTER_ADS) for row in (*pool_size_rows, *sample_rows)
    )
    return MergeCounts(len(snapshot_rows) + partial_snapshot_count, sample_count, configuration_count)


def _invalidate_demand_for_snapshots(target: Connection, new_rows: list[RowDict]) -> None:
    """Invalidate the demand blocks in which the ceilings of the new complete or partial snapshots apply."""
    sorted_keys = sorted((row["negotiator_name"], row["time"]) for row in new_rows)
    last_time_by_day = {(negotiator_name, timestamp // DAY): timestamp for negotiator_name, timestamp in sorted_keys}
    for (negotiator_name, _), timestamp in last_time_by_day.items():
        invalidate_demand_blocks(NegotiatorScope(target, negotiator_name), timestamp)


def _merge_samples(connections: ConnectionPair, period: Period) -> list[RowDict]:
    """Merge the rows of `samples` in `period`, and return those that were written."""
    new_rows = merge_table_rows(
        connections,
        schema.samples,
        build_period_clause(schema.samples.c.time, period),
        resolve_conflict=_select_sample_with_quotas,
        interned_columns=("names_id", "quotas_id"),
    )
    block_keys = {(row["time"] // DAY * DAY, row["negotiator_name"]) for row in new_rows}
    upsert_rows(connections.target, schema.demand_blocks, [(*key, None, None) for key in sorted(block_keys)])
    submitter_sample_hours = {
        (row["negotiator_name"], row["time"] // HOUR * HOUR)
        for row in new_rows
        if row["origin"] == SampleOrigin.SUBMITTER_DETAILS
    }
    for negotiator_name, hour_start in sorted(submitter_sample_hours):
        downsample_submitter_samples(NegotiatorScope(connections.target, negotiator_name), hour_start)
    return new_rows


def _select_sample_with_quotas(target_row: RowDict, source_row: RowDict) -> RowDict:
    """Return `target_row` if only it has quotas, and otherwise `source_row`."""
    return target_row if target_row["quotas_id"] and not source_row["quotas_id"] else source_row


def _merge_configurations(connections: ConnectionPair, period: Period) -> int:
    """Merge the configurations that start in `period`, and return the number of new ones.

    One that either database has deleted is deleted, so that copying an old database does not restore a mistake.
    """

    def is_deleted(row: RowDict) -> bool:
        return (row["negotiator_name"], row["start_time"], row["knobs_id"]) in deleted_keys

    def select_config(target_row: RowDict, source_row: RowDict) -> RowDict:
        """Prefer a row that is not deleted, and then compare the knobs, so that the merge order does not matter."""
        knobs_by_id = load_knobs_by_id(connections.target, [target_row["knobs_id"], source_row["knobs_id"]])
        return max(
            target_row, source_row, key=lambda row: (not is_deleted(row), json.dumps(knobs_by_id[row["knobs_id"]]))
        )

    version_clause = build_period_clause(schema.configuration_versions.c.start_time, period)
    version_rows = merge_table_rows(
        connections,
        schema.configuration_versions,
        version_clause,
        resolve_conflict=_select_higher_version,
        interned_columns=("knobs_id",),
    )
    deleted_keys = load_deleted_config_keys(connections.target, version_clause)

    table = schema.configurations
    config_clause = build_period_clause(table.c.start_time, period)
    config_rows = merge_table_rows(
        connections,
        table,
        config_clause,
        resolve_conflict=select_config,
        interned_columns=("knobs_id", "grouping_knobs_id"),
    )
    if deleted_keys:
        stored_rows = load_row_dicts(connections.target, table, config_clause)
        delete_rows(connections.target, table, [get_primary_key(table, row) for row in stored_rows if is_deleted(row)])
    new_rows = [row for row in config_rows if not is_deleted(row)]
    changed_times = (row["start_time"] for row in (*version_rows, *new_rows))
    mark_changed(connections.target, TokenCategory.NEGOTIATORS, changed_times)
    return len(new_rows)


def _select_higher_version(target_row: RowDict, source_row: RowDict) -> RowDict:
    return max(target_row, source_row, key=lambda row: row["version"])
