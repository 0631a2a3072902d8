"""Opening another database as a read-only source, and reading its rows and job records for a merge."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection, Table
lazy import numpy as np

from userprio.core.errors import Error
from userprio.core.periods import Period
from userprio.core.progress import ProgressCallback
from userprio.store import schema
from userprio.store.bulk import insert_rows, intern_values, load_interned_values, load_rows, upsert_rows
from userprio.store.caches import rebuild_caches
from userprio.store.connection import format_driver_error, redact_password
from userprio.store.database import convert_damage_errors, open_any_version, open_temporary_database
from userprio.store.registry import IdLookup
from userprio.store.replication.change_tokens import ChangedHours, HourToken, TokenCategory
lazy from userprio.core.arrays import Floats, factorize_keys
lazy from userprio.core.jobs.records import JobRecords, RecordBatch
lazy from userprio.store.job_records import iter_jobs_ending_in
lazy from userprio.store.migration import apply_migrations, upgrade_database

_TABLE_COPY_BATCH_SIZE = 5000


type RowDict = dict[str, Any]
type ConflictResolver = Callable[[RowDict, RowDict], RowDict]
"""Takes the target's row and the source's row with the same key, and returns the row to store."""


class ConnectionPair(NamedTuple):
    """The database that is copied, and the database into which it is merged."""

    source: Connection
    target: Connection


@contextlib.contextmanager
def open_source_database(database_location: str, on_progress: ProgressCallback) -> Iterator[Connection]:
    """Yield one consistent state of the database at `database_location`, in the current format.

    A database of an older format is upgraded in a temporary copy. The caches may have another version, so they must not
    be read.
    """
    with contextlib.ExitStack() as stack:
        source, revision = stack.enter_context(open_any_version(database_location))
        if revision != schema.SCHEMA_REVISION:
            temporary_copy = stack.enter_context(open_temporary_database())
            apply_migrations(temporary_copy, revision, on_progress)
            _copy_all_tables(source, temporary_copy)
            upgrade_database(temporary_copy, database_location, revision, on_progress)
            with convert_damage_errors(database_location):
                rebuild_caches(temporary_copy, on_progress)
            source = temporary_copy
        try:
            yield source
        except (sa.exc.DBAPIError, sqlite3.Error) as error:  # The error may be from the source or the target.
            raise Error(
                f"the copy of {redact_password(database_location)} stopped: {format_driver_error(error)}; "
                "the data copied so far is kept, and the next run resumes from there"
            ) from None


def _copy_all_tables(source: Connection, target: Connection) -> None:
    """Copy every row of `source` into the empty SQLite database `target`, which has the same format."""
    target_metadata = sa.MetaData()
    target_metadata.reflect(target, only=lambda table_name, _: table_name != schema.VERSION_TABLE_NAME)
    for table in target_metadata.tables.values():
        # The columns are untyped, because the reflected type NUMERIC would round values to `Decimal`.
        query = sa.select(sa.table(table.name, *map(sa.column, table.c.keys())))
        with source.execute(query, execution_options={"stream_results": True}) as result:
            for rows in result.partitions(_TABLE_COPY_BATCH_SIZE):
                insert_rows(target, table, rows)


def load_job_change_tokens(source: Connection, period: Period) -> ChangedHours:
    """Return the tokens of the hours in `period` in which a job of `source` ended."""
    columns = schema.change_tokens.c
    query = sa.select(columns.hour_start, columns.token).where(
        columns.category == TokenCategory.JOBS, columns.hour_start >= period.start, columns.hour_start < period.end
    )
    return ChangedHours(TokenCategory.JOBS, list(map(HourToken._make, load_rows(source, query))))


def iter_source_batches(id_lookup: IdLookup, period: Period) -> Iterator[RecordBatch]:
    """Yield the jobs in the database of `id_lookup` that ended or were last observed in `period`."""
    for records in iter_jobs_ending_in(id_lookup.connection, period):
        yield _build_record_batch(records, id_lookup)
        id_lookup.trim_attribute_set_cache()


def _build_record_batch(records: JobRecords, id_lookup: IdLookup) -> RecordBatch:
    """Return `records` as a batch, with indices into its lists in place of the source's ids."""
    schedd_ids, schedd_indices = _factorize_ids(records.schedd_id)
    account_ids, account_indices = _factorize_ids(records.account_id)
    attribute_set_ids, attribute_set_indices = _factorize_ids(records.attribute_set_id)
    schedd_names = id_lookup.schedd_names
    return RecordBatch(
        records._replace(schedd_id=schedd_indices, account_id=account_indices, attribute_set_id=attribute_set_indices),
        [schedd_names[schedd_id] for schedd_id in schedd_ids],
        [id_lookup.get_account(account_id) for account_id in account_ids],
        id_lookup.load_attribute_sets(attribute_set_ids),
        skipped_records=[],
        queue_read_times={},
        startd_ad_count=0,
        is_queue_record=np.zeros(records.row_count, bool),
    )


def _factorize_ids(ids: Floats) -> tuple[list[int], Floats]:
    """Return the unique values of `ids`, and the index of each of `ids` among them."""
    first_indices, inverse_indices = factorize_keys(ids)
    return ids[first_indices].astype(int).tolist(), inverse_indices.astype(float)


def build_period_clause(time_column: sa.ColumnElement[Any], period: Period) -> sa.ColumnElement[bool]:
    """Return the condition that `time_column` is in `period`."""
    return sa.and_(time_column >= period.start, time_column < period.end)


def get_primary_key(table: Table, row: RowDict) -> tuple[Any, ...]:
    """Return the values of the primary key of `table` in `row`."""
    return tuple(row[column.name] for column in table.primary_key)


def load_row_dicts(connection: Connection, table: Table, *conditions: sa.ColumnElement[bool]) -> list[RowDict]:
    """Return the rows of `table` that satisfy `conditions`, in primary key order."""
    column_names = table.c.keys()
    query = sa.select(table).where(*conditions).order_by(*table.primary_key)
    return [dict(zip(column_names, row, strict=True)) for row in load_rows(connection, query)]


def save_row_dicts(connection: Connection, table: Table, rows: Iterable[RowDict]) -> None:
    """Insert or replace `rows` in `table`."""
    # SQLite returns a boolean as an integer, which PostgreSQL rejects.
    boolean_names = [column.name for column in table.c if isinstance(column.type, sa.Boolean)]
    converted_rows = (row | {name: bool(row[name]) for name in boolean_names} for row in rows)
    upsert_rows(connection, table, [tuple(row.values()) for row in converted_rows])


def _select_source_row(_target_row: RowDict, source_row: RowDict) -> RowDict:
    """Return `source_row`: as with files, data that is ingested later corrects earlier data."""
    return source_row


def merge_table_rows(
    connections: ConnectionPair,
    table: Table,
    *conditions: sa.ColumnElement[bool],
    resolve_conflict: ConflictResolver = _select_source_row,
    interned_columns: Sequence[str] = (),
) -> list[RowDict]:
    """Merge the source's rows of `table` that satisfy `conditions`, and return the rows that were written.

    `interned_columns` hold ids of interned values, which differ between databases.
    """
    source_rows = load_row_dicts(connections.source, table, *conditions)
    if not source_rows:
        return []
    if interned_columns:
        source_rows = _translate_interned_ids(connections, source_rows, interned_columns)
    target_rows = {get_primary_key(table, row): row for row in load_row_dicts(connections.target, table, *conditions)}
    changed_rows = []
    for source_row in source_rows:
        target_row = target_rows.get(get_primary_key(table, source_row))
        if target_row is None:
            changed_rows.append(source_row)
        elif (resolved_row := resolve_conflict(target_row, source_row)) != target_row:
            changed_rows.append(resolved_row)
    save_row_dicts(connections.target, table, changed_rows)
    return changed_rows


def _translate_interned_ids(
    connections: ConnectionPair, rows: list[RowDict], column_names: Sequence[str]
) -> list[RowDict]:
    """Return the source's `rows` with the target's ids in `column_names`, interning the values that it lacks."""
    source_ids = {row[name] for row in rows for name in column_names} - {None}
    values_by_source_id = load_interned_values(connections.source, source_ids)
    target_ids = intern_values(connections.target, list(values_by_source_id.values()))
    target_id_by_source_id = dict(zip(values_by_source_id, target_ids, strict=True))
    return [row | {name: target_id_by_source_id.get(row[name]) for name in column_names} for row in rows]
