"""The `records` table: inserting and deleting jobs, and finding them by id and by time.

Each job's final record also caches the time range of the job's usage. Final records are indexed by `duration_class`,
which bounds the duration, and then by `end_time`. A search for the jobs that overlap a timestamp therefore scans a
bounded range in each class, and one month-long job does not slow every query.

The end time of an unfinished job is the time at which it was last observed.
"""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import sqlalchemy as sa
from sqlalchemy import Connection

from userprio.core.arrays import (
    UNKNOWN,
    Floats,
    GroupBy,
    Mask,
    concat_tables,
    factorize_keys,
    find_unique,
    is_group_start,
    keep_where,
    take_rows,
)
from userprio.core.jobs.merge import derive_secondary_proc_history
from userprio.core.jobs.records import EMPTY_JOB_RECORDS, JobRecords, RecordFlag, RecordKind
from userprio.core.jobs.spans import MS_PER_SECOND, JobUsage
from userprio.core.periods import HOUR, MAX_TIMESTAMP, Period
from userprio.store import schema
from userprio.store.bulk import build_in_clause, delete_rows, load_metadata, load_rows, save_metadata
from userprio.store.columns import insert_columns, iter_column_batches, load_columns
from userprio.store.replication.change_tokens import TokenCategory, mark_changed

RECORD_BATCH_SIZE = 10_000

_DURATION_CLASS_MAX_SECONDS = (HOUR, 6 * HOUR, 36 * HOUR, 216 * HOUR, 1296 * HOUR, MAX_TIMESTAMP)
DURATION_CLASSES = range(len(_DURATION_CLASS_MAX_SECONDS))

_LOW_PROC_ID_LIMIT = 100
"""Jobs with a lower proc id are looked up by one query for all clusters, and others by one query for each cluster."""

_COLUMNS = schema.records.c
_JOB_KEY_COLUMNS = (_COLUMNS.schedd_id, _COLUMNS.cluster_id, _COLUMNS.proc_id, _COLUMNS.global_id_time)
_RECORDS_QUERY = sa.select(*(_COLUMNS[name] for name in JobRecords._fields))
_JOB_KEYS_QUERY = sa.select(*_JOB_KEY_COLUMNS, _COLUMNS.end_time)
"""With a condition on a column that only final records have, it selects one row for each job."""

type _Condition = sa.ColumnElement[bool]


_PENDING_CLUSTERS_KEY = "pending_parallel_clusters"

type _ClusterKey = tuple[int, int]
"""A schedd id and a cluster id."""


def insert_job_records(connection: Connection, records: JobRecords, usage: JobUsage) -> None:
    """Insert the merged `records` of jobs that are not stored, with the cache columns that follow from `usage`."""

    def expand_to_records(job_values: Floats) -> Floats:
        """Return a column with each of `job_values` at the job's final record, and NaN elsewhere."""
        column = np.full(records.row_count, UNKNOWN)
        column[usage.final_record_index] = job_values
        return column

    job_indices = records.compute_job_indices()
    first_record_indices = np.flatnonzero(is_group_start(job_indices))
    duration_seconds = usage.end_time - usage.start_time
    duration_classes = np.searchsorted(_DURATION_CLASS_MAX_SECONDS, duration_seconds)
    by_record = GroupBy(usage.spans.account_record_index, records.row_count)
    charged_wall_seconds = by_record.sum(usage.spans.totals.wall_ms) / MS_PER_SECOND
    derived_columns = {
        "record_index": (np.arange(records.row_count) - first_record_indices[job_indices]).astype(float),
        "duration_class": expand_to_records(duration_classes.astype(float)),
        "end_time": expand_to_records(usage.end_time),
        "duration_seconds": expand_to_records(duration_seconds),
        "doubt_reason": expand_to_records(usage.doubt_reason),
        "charged_slot_seconds": by_record.sum(usage.spans.totals.slot_ms) / MS_PER_SECOND,
        # It usually equals `wall_seconds`, and NULL takes less space.
        "charged_wall_seconds": keep_where(charged_wall_seconds, charged_wall_seconds != records.wall_seconds),
    }
    insert_columns(connection, schema.records, records._asdict() | derived_columns)
    mark_changed(connection, TokenCategory.JOBS, (find_unique(usage.end_time // HOUR).astype(int) * HOUR).tolist())


def delete_job_records(connection: Connection, records: JobRecords) -> None:
    """Delete all stored records of the jobs in `records`, which are grouped by job."""
    job_keys = np.column_stack(records.job_key_columns)[is_group_start(*records.job_key_columns)]
    delete_rows(connection, schema.records, job_keys.astype(np.int64).tolist())


def _load_job_records(connection: Connection, *conditions: _Condition) -> JobRecords:
    """Return the records that satisfy `conditions`, grouped by job."""
    query = _RECORDS_QUERY.where(*conditions).order_by(*schema.records.primary_key)
    return JobRecords(*load_columns(connection, query))


def load_cluster_records(connection: Connection, schedd_id: int, cluster_id: int) -> JobRecords:
    """Return the records of all jobs in cluster `cluster_id` of schedd `schedd_id`, grouped by job."""
    return _load_job_records(connection, _COLUMNS.schedd_id == schedd_id, _COLUMNS.cluster_id == cluster_id)


def load_records_of_same_jobs(connection: Connection, records: JobRecords) -> JobRecords:
    """Return the stored records of the jobs that occur in `records`, grouped by job."""
    batches = [EMPTY_JOB_RECORDS]
    for schedd_id in find_unique(records.schedd_id).astype(int).tolist():
        schedd_clause = _COLUMNS.schedd_id == schedd_id
        max_cluster_id = connection.scalar(sa.select(sa.func.max(_COLUMNS.cluster_id)).where(schedd_clause))
        if max_cluster_id is None:
            continue
        is_selected = (records.schedd_id == schedd_id) & (records.cluster_id <= max_cluster_id)
        cluster_ids, proc_ids = records.cluster_id[is_selected], records.proc_id[is_selected]
        time_clause = _COLUMNS.global_id_time.between(
            int(records.global_id_time.min()), int(records.global_id_time.max())
        )
        for job_id_clause in _iter_job_id_clauses(connection, cluster_ids, proc_ids):
            batches.append(_load_job_records(connection, schedd_clause, time_clause, job_id_clause))
    candidates = concat_tables(batches)
    if not candidates.row_count:
        return candidates
    _, job_indices = factorize_keys(
        *(np.concatenate(pair) for pair in zip(candidates.job_key_columns, records.job_key_columns, strict=True))
    )
    is_match = np.isin(job_indices[: candidates.row_count], job_indices[candidates.row_count :], kind="table")
    row_indices = np.flatnonzero(is_match)
    return take_rows(candidates, row_indices[np.argsort(job_indices[row_indices], kind="stable")])


def _iter_job_id_clauses(connection: Connection, cluster_ids: Floats, proc_ids: Floats) -> Iterator[_Condition]:
    """Yield conditions that match the given jobs and few others, even if a cluster has a million jobs."""
    is_low_proc_id = proc_ids < _LOW_PROC_ID_LIMIT
    if is_low_proc_id.any():
        unique_cluster_ids = find_unique(cluster_ids[is_low_proc_id]).astype(int).tolist()
        yield sa.and_(
            build_in_clause(connection, _COLUMNS.cluster_id, unique_cluster_ids),
            _COLUMNS.proc_id <= int(proc_ids[is_low_proc_id].max()),
        )
    cluster_ids, proc_ids = cluster_ids[~is_low_proc_id], proc_ids[~is_low_proc_id]
    first_indices, cluster_indices = factorize_keys(cluster_ids)
    by_cluster = GroupBy(cluster_indices, len(first_indices))
    proc_ranges = zip(cluster_ids[first_indices], by_cluster.min(proc_ids), by_cluster.max(proc_ids), strict=True)
    for cluster_id, min_proc_id, max_proc_id in proc_ranges:
        yield sa.and_(
            _COLUMNS.cluster_id == int(cluster_id), _COLUMNS.proc_id.between(int(min_proc_id), int(max_proc_id))
        )


def iter_jobs_overlapping(
    connection: Connection, period: Period, account_ids: Collection[int] | None = None, batch_size: int | None = None
) -> Iterator[JobRecords]:
    """Yield the records of the jobs whose time range, including its end, overlaps `period`.

    Jobs are ordered by end time, and each is complete in one batch of about `batch_size` records. With `account_ids`,
    only jobs that have a record for one of these accounts are included.
    """
    job_clause = _build_starts_before_clause(_COLUMNS, period.end)
    if account_ids is not None:
        job_clause = _build_account_clause(connection, account_ids, period.end)
    class_queries = [
        _JOB_KEYS_QUERY.where(
            _COLUMNS.duration_class == duration_class,
            _COLUMNS.end_time >= period.start,
            _COLUMNS.end_time < period.end + max_duration_seconds,
            job_clause,
        )
        for duration_class, max_duration_seconds in enumerate(_DURATION_CLASS_MAX_SECONDS)
    ]
    return _iter_job_batches(connection, sa.union_all(*class_queries), batch_size)


def _build_starts_before_clause(columns: Any, timestamp: int) -> Any:
    return columns.end_time - columns.duration_seconds < timestamp


def _build_account_clause(connection: Connection, account_ids: Collection[int], end_time: int) -> _Condition:
    """Return the condition that a job has a record for one of `account_ids` and starts before `end_time`.

    The index alone excludes most jobs, because every other column is read in a subquery.
    """
    sibling_columns = schema.records.alias().c
    has_sibling = sa.exists().where(*(sibling_columns[column.name] == column for column in _JOB_KEY_COLUMNS))
    return sa.and_(
        sa.or_(build_in_clause(connection, _COLUMNS.account_id, account_ids), _COLUMNS.record_index > 0),
        has_sibling.where(build_in_clause(connection, sibling_columns.account_id, account_ids)),
        has_sibling.where(_build_starts_before_clause(sibling_columns, end_time)),
    )


def iter_jobs_ending_in(connection: Connection, period: Period) -> Iterator[JobRecords]:
    """Yield the records of the jobs whose end time is in `period`."""
    end_time_clause = _build_end_time_clause(period)
    # Most jobs have a single record, and those need no sorting.
    single_record_query = _RECORDS_QUERY.where(end_time_clause, _COLUMNS.record_index == 0)
    for columns in iter_column_batches(connection, single_record_query, RECORD_BATCH_SIZE):
        yield JobRecords(*columns)
    yield from _iter_job_batches(connection, _JOB_KEYS_QUERY.where(end_time_clause, _COLUMNS.record_index > 0))


def count_jobs_ending_in_period(connection: Connection, period: Period) -> int:
    """Return the number of jobs whose end time is in `period`."""
    return int(connection.scalar(sa.select(sa.func.count()).where(_build_end_time_clause(period))) or 0)


def count_jobs_by_end_hour(connection: Connection, period: Period) -> dict[int, int]:
    """Return the number of jobs whose end time is in each hour of `period`, keyed by the start of the hour."""
    hour_start = (_COLUMNS.end_time - _COLUMNS.end_time % sa.literal_column(str(HOUR))).label("hour_start")
    query = sa.select(hour_start, sa.func.count()).where(_build_end_time_clause(period)).group_by(hour_start)
    return dict(load_rows(connection, query))


def _build_end_time_clause(period: Period) -> _Condition:
    """Return the condition that a job's end time is in `period`. It lists every duration class to use the index."""
    return sa.and_(
        _COLUMNS.duration_class.in_(DURATION_CLASSES), _COLUMNS.end_time >= period.start, _COLUMNS.end_time < period.end
    )


def iter_doubtful_jobs(connection: Connection) -> Iterator[JobRecords]:
    """Yield the records of the jobs that have a doubt reason."""
    return _iter_job_batches(connection, _JOB_KEYS_QUERY.where(_COLUMNS.doubt_reason.is_not(None)))


def iter_jobs_submitted_in(connection: Connection, period: Period, min_end_time: int) -> Iterator[JobRecords]:
    """Yield the records of the jobs that were submitted in `period` and did not end before `min_end_time`.

    A job with no submit time counts as submitted at the start of its usage.
    """
    submit_time = sa.func.coalesce(_COLUMNS.submit_time, _COLUMNS.end_time - _COLUMNS.duration_seconds)
    query = _JOB_KEYS_QUERY.where(
        _COLUMNS.duration_class.in_(DURATION_CLASSES),
        _COLUMNS.end_time >= min_end_time,
        submit_time >= period.start,
        submit_time < period.end,
    )
    return _iter_job_batches(connection, query)


def iter_jobs_by_id(
    connection: Connection, schedd_ids: Collection[int], cluster_id: int, proc_id: int | None
) -> Iterator[JobRecords]:
    """Yield the records of job `cluster_id`.`proc_id` on each of `schedd_ids`. A `proc_id` of None matches all."""
    query = _JOB_KEYS_QUERY.where(
        _COLUMNS.schedd_id.in_(schedd_ids), _COLUMNS.cluster_id == cluster_id, _COLUMNS.end_time.is_not(None)
    )
    if proc_id is not None:
        query = query.where(_COLUMNS.proc_id == proc_id)
    return _iter_job_batches(connection, query)


def _iter_job_batches(
    connection: Connection, job_keys_query: Any, batch_size: int | None = None
) -> Iterator[JobRecords]:
    """Yield the records of the jobs that `job_keys_query` selects, by end time. No job is split between batches."""
    batch_size = batch_size or RECORD_BATCH_SIZE
    job_keys = job_keys_query.subquery()
    join_clause = sa.and_(*(job_keys.c[column.name] == column for column in _JOB_KEY_COLUMNS))
    query = _RECORDS_QUERY.join_from(job_keys, schema.records, join_clause).order_by(
        job_keys.c.end_time, *_build_schedd_name_ordering(connection), *schema.records.primary_key
    )
    pending_records = EMPTY_JOB_RECORDS
    for columns in iter_column_batches(connection, query, batch_size):
        records = concat_tables([pending_records, JobRecords(*columns)])
        if columns.shape[1] < batch_size:  # This is the last batch.
            yield records
            return
        last_job_start_index = np.flatnonzero(is_group_start(*records.job_key_columns))[-1]
        pending_records = take_rows(records, slice(last_job_start_index, None))
        if last_job_start_index:
            yield take_rows(records, slice(last_job_start_index))
    if pending_records.row_count:
        yield pending_records


def _build_schedd_name_ordering(connection: Connection) -> list[Any]:
    """Return the ORDER BY terms that sort records by schedd name, because schedd ids depend on the ingest order."""
    schedd_rows = load_rows(connection, sa.select(schema.schedds.c.name, schema.schedds.c.id))
    schedd_ids = [schedd_id for _, schedd_id in sorted(schedd_rows)]
    if schedd_ids == sorted(schedd_ids):
        return []
    return [sa.case({schedd_id: rank for rank, schedd_id in enumerate(schedd_ids)}, value=_COLUMNS.schedd_id)]


def iter_all_record_batches(connection: Connection) -> Iterator[tuple[JobRecords, _Condition]]:
    """Yield all records in batches of complete jobs, each with the condition that selects the batch.

    The caller may rewrite a batch before it requests the next.
    """
    last_key_query = sa.select(*_JOB_KEY_COLUMNS).order_by(*_JOB_KEY_COLUMNS).offset(RECORD_BATCH_SIZE - 1).limit(1)
    remainder_clause: _Condition = sa.true()
    while last_key := connection.execute(last_key_query.where(remainder_clause)).first():
        batch_clause = sa.and_(remainder_clause, sa.tuple_(*_JOB_KEY_COLUMNS) <= tuple(last_key))
        yield _load_job_records(connection, batch_clause), batch_clause
        remainder_clause = sa.tuple_(*_JOB_KEY_COLUMNS) > tuple(last_key)
    yield _load_job_records(connection, remainder_clause), remainder_clause


def count_job_records(connection: Connection) -> int:
    """Return the number of stored records."""
    return int(connection.scalar(sa.select(sa.func.count()).select_from(schema.records)) or 0)


def load_job_end_range(connection: Connection) -> Period | None:
    """Return the period from the earliest to the latest end time of a job, or None if no job is stored."""
    subqueries = [
        sa.select(aggregate_function(_COLUMNS.end_time))
        .where(_COLUMNS.duration_class == duration_class)
        .scalar_subquery()
        for duration_class in DURATION_CLASSES
        for aggregate_function in (sa.func.min, sa.func.max)
    ]
    end_times = [end_time for end_time in connection.execute(sa.select(*subqueries)).one() if end_time is not None]
    return Period(min(end_times), max(end_times)) if end_times else None


def find_adjacent_job_ids(
    connection: Connection, schedd_id: int, cluster_id: int, proc_id: int
) -> list[tuple[int, int]]:
    """Return the nearest stored (cluster id, proc id) of `schedd_id` up to `cluster_id`.`proc_id`, and above it."""
    id_columns = (_COLUMNS.cluster_id, _COLUMNS.proc_id)
    job_id = sa.tuple_(*id_columns)
    query = sa.select(*id_columns).where(_COLUMNS.schedd_id == schedd_id).limit(1)
    previous_query = query.where(job_id <= (cluster_id, proc_id)).order_by(*(column.desc() for column in id_columns))
    next_query = query.where(job_id > (cluster_id, proc_id)).order_by(*id_columns)
    return [*load_rows(connection, previous_query), *load_rows(connection, next_query)]


def update_parallel_clusters(connection: Connection, new_records: JobRecords) -> JobRecords:
    """Update the list of pending clusters with `new_records`, which have just been stored.

    Return the derived history records of the secondary procs in each cluster whose proc 0 has finished.
    """
    old_pending_keys = {tuple(key) for key in load_metadata(connection, _PENDING_CLUSTERS_KEY, [])}
    observed_keys = _collect_cluster_keys(new_records, new_records.flag == RecordFlag.SECONDARY_PROC)
    finished_keys = set()
    if old_pending_keys:
        is_first_proc_history = (new_records.proc_id == 0) & (new_records.kind == RecordKind.HISTORY)
        finished_keys = old_pending_keys & _collect_cluster_keys(new_records, is_first_proc_history)
    history_by_key = {
        key: derive_secondary_proc_history(load_cluster_records(connection, *key))
        for key in sorted(observed_keys | finished_keys)
    }
    resolved_keys = {key for key, history in history_by_key.items() if history.row_count}
    pending_keys = (old_pending_keys | observed_keys) - resolved_keys
    if pending_keys != old_pending_keys:
        save_metadata(connection, _PENDING_CLUSTERS_KEY, sorted(pending_keys))
    return concat_tables([EMPTY_JOB_RECORDS, *history_by_key.values()])


def _collect_cluster_keys(records: JobRecords, is_selected: Mask) -> set[_ClusterKey]:
    schedd_ids = records.schedd_id[is_selected].astype(int).tolist()
    cluster_ids = records.cluster_id[is_selected].astype(int).tolist()
    return set(zip(schedd_ids, cluster_ids, strict=True))
