"""Merging job records into the database, and updating the caches that are derived from them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from userprio.core.arrays import (
    GroupBy,
    Ints,
    Mask,
    concat_tables,
    factorize_keys,
    find_unique,
    is_group_start,
    is_known,
    is_unknown,
    take_rows,
)
from userprio.core.jobs.accounts import DoubtReason
from userprio.core.jobs.buckets import (
    EMPTY_AGGREGATES,
    UsageAggregates,
    aggregate_spans_by_hour,
    build_job_waits,
    combine_aggregates,
    list_span_days,
)
from userprio.core.jobs.conflicts import HistoryConflict, find_history_conflicts
from userprio.core.jobs.extents import build_histogram, compute_job_durations
from userprio.core.jobs.merge import merge_job_records
from userprio.core.jobs.records import EMPTY_JOB_RECORDS, JobRecords, RecordBatch, RecordKind
from userprio.core.jobs.spans import JobUsage, compute_spans
from userprio.core.jobs.transfer_shadows import correct_transfer_shadow_records
from userprio.core.periods import DAY, Period
from userprio.store import schema
from userprio.store.aggregates import AGGREGATED_VALUES_KEY, CardinalityLimiter, update_aggregates
from userprio.store.bulk import load_metadata, save_metadata
from userprio.store.daily_totals import invalidate_daily_totals, mark_usage_stale
from userprio.store.job_records import (
    count_job_records,
    delete_job_records,
    insert_job_records,
    iter_all_record_batches,
    iter_jobs_overlapping,
    load_records_of_same_jobs,
    update_parallel_clusters,
)
from userprio.store.registry import IdRegistry, StoredSchedd
from userprio.store.waits import update_wait_blocks

_DURATION_HISTOGRAM_KEY_PREFIX = "duration_histogram "
"""With a schedd id appended, it is the metadata key of that schedd's histogram."""


class JobWriteResult(NamedTuple):
    """The changes that one write made to the stored jobs."""

    finished_count: int
    """The number of jobs whose history record was new."""
    updated_count: int
    """The number of other jobs whose records changed."""
    doubtful_jobs: list[tuple[str, DoubtReason]]
    """The GlobalJobId and the reason of each charged job that has become doubtful."""
    conflicts: Sequence[HistoryConflict] = ()
    """The history records that disagree with the one that counts, whether or not they were reported before."""


class JobWriter:
    """Adds records to the database of `registry`. Adding a record a second time changes nothing."""

    def __init__(self, registry: IdRegistry) -> None:
        self._registry = registry
        self._connection = registry.connection
        self._cardinality_limiter = CardinalityLimiter(registry)

    def assign_ids(self, batch: RecordBatch) -> JobRecords:
        """Return the records of `batch` with database ids in place of its schedd, account and attribute set indices."""
        registry, records = self._registry, batch.records
        schedd_indices = find_unique(records.schedd_id).astype(int).tolist()
        schedd_ids = np.zeros(len(batch.schedd_names))
        schedd_ids[schedd_indices] = [
            registry.register_schedd(batch.schedd_names[index]).id for index in schedd_indices
        ]
        account_ids = np.array(registry.register_accounts(batch.accounts), float)
        attribute_set_ids = np.array(registry.resolve_attribute_set_ids(batch.attribute_sets), float)
        return records._replace(
            schedd_id=schedd_ids[records.schedd_id.astype(int)],
            account_id=account_ids[records.account_id.astype(int)],
            attribute_set_id=attribute_set_ids[records.attribute_set_id.astype(int)],
        )

    def add_records(self, records: JobRecords) -> JobWriteResult:
        """Merge `records`, which have database ids, with the stored records of the same jobs."""
        result = self._merge_and_save(records)
        secondary_proc_records = update_parallel_clusters(self._connection, records)
        if not secondary_proc_records.row_count:
            return result
        secondary_result = self._merge_and_save(secondary_proc_records)
        return JobWriteResult(
            result.finished_count + secondary_result.finished_count,
            result.updated_count,
            result.doubtful_jobs + secondary_result.doubtful_jobs,
            result.conflicts,
        )

    def correct_transfer_shadows(self, batch: RecordBatch) -> JobWriteResult:
        """Correct the stored records that `batch.transfer_shadows` shows to be those of transfer shadows."""
        schedds, shadows = self._registry.schedds, batch.transfer_shadows
        schedd_ids = np.array([schedds[name].id if name in schedds else -1 for name in batch.schedd_names], float)
        shadows = shadows._replace(schedd_id=schedd_ids[shadows.schedd_id.astype(int)])
        stored_records = load_records_of_same_jobs(self._connection, shadows)
        corrected_records = correct_transfer_shadow_records(stored_records, shadows)
        return self._replace_jobs(stored_records, merge_job_records(corrected_records, self._registry))

    def reinsert_records(self, records: JobRecords) -> None:
        """Insert the `records` of jobs that have been deleted from both the table and the caches."""
        merged_records = merge_job_records(records, self._registry)
        usage = compute_spans(merged_records)
        insert_job_records(self._connection, merged_records, usage)
        self._update_caches(merged_records, usage, EMPTY_JOB_RECORDS, compute_spans(EMPTY_JOB_RECORDS))

    def _merge_and_save(self, records: JobRecords) -> JobWriteResult:
        stored_records = load_records_of_same_jobs(self._connection, records)
        all_records = concat_tables([stored_records, records])
        merged_records = merge_job_records(all_records, self._registry)
        conflicts = find_history_conflicts(all_records, merged_records, self._registry, self._registry.schedd_names)
        return self._replace_jobs(stored_records, merged_records)._replace(conflicts=conflicts)

    def _replace_jobs(self, stored_records: JobRecords, merged_records: JobRecords) -> JobWriteResult:
        """Replace `stored_records`, which are complete jobs, with `merged_records`."""
        old_records, new_records = _select_changed_jobs(stored_records, merged_records)
        if not new_records.row_count and not old_records.row_count:
            return JobWriteResult(0, 0, [])
        old_usage, new_usage = compute_spans(old_records), compute_spans(new_records)
        delete_job_records(self._connection, old_records)
        insert_job_records(self._connection, new_records, new_usage)
        self._update_caches(new_records, new_usage, old_records, old_usage)

        finished_count = _count_finished_jobs(new_records, new_usage) - _count_finished_jobs(old_records, old_usage)
        old_doubt_reasons = self._find_doubtful_jobs(old_records, old_usage)
        new_doubt_reasons = self._find_doubtful_jobs(new_records, new_usage)
        doubtful_jobs = [
            (job_id, reason) for job_id, reason in new_doubt_reasons.items() if job_id not in old_doubt_reasons
        ]
        return JobWriteResult(finished_count, len(new_usage.final_record_index) - finished_count, doubtful_jobs)

    def _update_caches(
        self, new_records: JobRecords, new_usage: JobUsage, old_records: JobRecords, old_usage: JobUsage
    ) -> None:
        """Add the new version of some jobs to the caches, and subtract their old version."""
        added_spans = self._cardinality_limiter.apply(new_usage.spans)
        removed_spans = self._cardinality_limiter.apply(old_usage.spans)
        update_aggregates(self._connection, added_spans, removed_spans, self._recompute_aggregates)
        mark_usage_stale(
            self._connection,
            [Period(day_start, day_start + DAY) for day_start in list_span_days(added_spans, removed_spans)],
            find_unique(np.concatenate([added_spans.account_id, removed_spans.account_id])).astype(int).tolist(),
        )
        update_wait_blocks(
            self._connection,
            build_job_waits(new_records, new_usage, added_spans),
            build_job_waits(old_records, old_usage, removed_spans),
        )
        for schedd in list(self._registry.schedds.values()):
            if (new_records.schedd_id == schedd.id).any():
                self._update_duration_histogram(
                    schedd,
                    _build_duration_histogram(new_records, new_usage, schedd.id),
                    _build_duration_histogram(old_records, old_usage, schedd.id),
                )
        self._registry.trim_attribute_set_cache()

    def _recompute_aggregates(self, period: Period, account_ids: list[int]) -> UsageAggregates:
        """Return the hourly aggregates of `account_ids` in `period`, computed from the records."""
        aggregates = EMPTY_AGGREGATES
        for records in iter_jobs_overlapping(self._connection, period, account_ids):
            spans = compute_spans(records).spans
            account_spans = self._cardinality_limiter.apply(take_rows(spans, np.isin(spans.account_id, account_ids)))
            aggregates = combine_aggregates(aggregates, aggregate_spans_by_hour(account_spans, period))
        return aggregates

    def _update_duration_histogram(
        self, schedd: StoredSchedd, added_histogram: Counter[int], removed_histogram: Counter[int]
    ) -> None:
        """Update the stored histogram of `schedd`, and the typical and maximum job durations that follow from it."""
        if added_histogram == removed_histogram:
            return
        key = f"{_DURATION_HISTOGRAM_KEY_PREFIX}{schedd.id}"
        histogram = Counter(dict(load_metadata(self._connection, key, []))) + added_histogram - removed_histogram
        save_metadata(self._connection, key, sorted(histogram.items()))
        typical_seconds, max_seconds = compute_job_durations(histogram)
        self._registry.update_schedd(
            schedd.name, typical_duration_seconds=typical_seconds, max_duration_seconds=max_seconds
        )

    def _find_doubtful_jobs(self, records: JobRecords, usage: JobUsage) -> dict[str, DoubtReason]:
        """Return the reason of each charged, doubtful job in `records`, keyed by GlobalJobId."""
        is_doubtful = is_known(usage.doubt_reason)
        final_records = take_rows(records, usage.final_record_index[is_doubtful])
        job_ids = final_records.format_global_job_ids(self._registry.schedd_names)
        reasons = usage.doubt_reason[is_doubtful]
        return {
            job_id: DoubtReason(int(reason))
            for job_id, account_id, reason in zip(job_ids, final_records.account_id, reasons, strict=True)
            if not self._registry.get_account(int(account_id)).uncharged_reason
        }


def _count_finished_jobs(records: JobRecords, usage: JobUsage) -> int:
    return int(np.count_nonzero(records.kind[usage.final_record_index] == RecordKind.HISTORY))


def _select_changed_jobs(old_records: JobRecords, new_records: JobRecords) -> tuple[JobRecords, JobRecords]:
    """Return `old_records` and `new_records`, both restricted to the jobs in which they differ."""
    if not old_records.row_count:
        return old_records, new_records
    first_indices, job_indices = factorize_keys(
        *(np.concatenate(pair) for pair in zip(old_records.job_key_columns, new_records.job_key_columns, strict=True))
    )
    job_count = len(first_indices)
    old_job_indices, new_job_indices = job_indices[: old_records.row_count], job_indices[old_records.row_count :]
    has_equal_count = GroupBy(old_job_indices, job_count).count() == GroupBy(new_job_indices, job_count).count()
    is_old_comparable, is_new_comparable = has_equal_count[old_job_indices], has_equal_count[new_job_indices]
    is_different = _compute_difference_mask(
        take_rows(old_records, is_old_comparable), take_rows(new_records, is_new_comparable)
    )
    has_changed = ~has_equal_count
    has_changed[old_job_indices[is_old_comparable][is_different]] = True
    return take_rows(old_records, has_changed[old_job_indices]), take_rows(new_records, has_changed[new_job_indices])


def _compute_difference_mask(old_records: JobRecords, new_records: JobRecords) -> Mask:
    """Return which rows differ between the two tables of equal length. NaN is equal to NaN."""
    is_different = np.zeros(old_records.row_count, bool)
    for old_column, new_column in zip(old_records, new_records, strict=True):
        is_different |= (old_column != new_column) & ~(is_unknown(old_column) & is_unknown(new_column))
    return is_different


def _build_duration_histogram(records: JobRecords, usage: JobUsage, schedd_id: int) -> Counter[int]:
    """Return the slot milliseconds of the jobs of `schedd_id`, by the time from their first usage to their end."""
    by_job = GroupBy(usage.spans.job_index, len(usage.final_record_index))
    slot_ms = by_job.sum(usage.spans.totals.slot_ms)
    job_schedd_ids = records.schedd_id[is_group_start(*records.job_key_columns)]
    job_indices: Ints = np.flatnonzero((job_schedd_ids == schedd_id) & (slot_ms > 0))
    duration_seconds = usage.end_time - by_job.min(usage.spans.start_time)
    return build_histogram(duration_seconds[job_indices], slot_ms[job_indices])


def rebuild_job_caches(registry: IdRegistry, on_progress: Callable[[int, int], object]) -> None:
    """Recompute all caches of the records. `on_progress` receives the processed and the total record count."""
    connection = registry.connection
    connection.execute(schema.aggregates.delete())
    invalidate_daily_totals(connection)
    key_column = schema.metadata_entries.c.name
    is_cache_key = key_column.startswith(_DURATION_HISTOGRAM_KEY_PREFIX) | (key_column == AGGREGATED_VALUES_KEY)
    connection.execute(schema.metadata_entries.delete().where(is_cache_key))
    for schedd_name in list(registry.schedds):
        registry.update_schedd(schedd_name, typical_duration_seconds=0, max_duration_seconds=0)
    registry.refresh_accounts()

    writer = JobWriter(registry)
    processed_count, total_count = 0, count_job_records(connection)
    for records, batch_clause in iter_all_record_batches(connection):
        connection.execute(schema.records.delete().where(batch_clause))
        writer.reinsert_records(records)
        processed_count += records.row_count
        on_progress(processed_count, total_count)
