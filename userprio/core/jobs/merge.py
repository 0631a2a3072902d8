"""Selection of the records to store for each job.

The result depends only on the set of ingested records, not on their order or on how often each was ingested.
"""

from typing import Protocol

import numpy as np

from userprio.core.arrays import (
    UNKNOWN,
    Floats,
    Ints,
    Mask,
    coalesce,
    divide_or_default,
    encode_keys,
    factorize_keys,
    is_group_end,
    is_known,
    take_rows,
)
from userprio.core.jobs.accounts import Account, KeptAttributes, fill_kept_attributes
from userprio.core.jobs.records import TIME_TOLERANCE_SECONDS, JobRecords, JobStatus, RecordFlag, RecordKind

_RESOURCE_FIELDS = ("node_count", "slot_weight", "core_count", "gpu_count", "memory_mb")
_PER_PROC_FIELDS = (
    "proc_id",
    "global_id_time",
    "account_id",
    "attribute_set_id",
    *_RESOURCE_FIELDS,
    "requested_memory_mb",
)
"""The fields in which the procs of one parallel job can differ."""

_SUBMISSION_TOLERANCE_SECONDS = 3600
"""The maximum difference in `global_id_time` between procs of one cluster. A new queue reuses cluster ids."""


class IdResolver(Protocol):
    """The mapping between the ids in the columns `account_id` and `attribute_set_id` and their values."""

    def get_account(self, account_id: int, /) -> Account:
        """Return the account that has `account_id`."""

    def load_attribute_sets(self, attribute_set_ids: list[int], /) -> list[KeptAttributes]:
        """Return the attribute set of each of `attribute_set_ids`."""

    def resolve_attribute_set_ids(self, attribute_sets: list[KeptAttributes], /) -> list[int]:
        """Return the id of each of `attribute_sets`, and assign ids to new sets."""


def merge_job_records(records: JobRecords, id_resolver: IdResolver) -> JobRecords:
    """Return `records` without duplicate and superseded records, sorted by job.

    Each job's records are in time order, with history records last. The last one is the job's final record, which
    reports its totals.
    """
    job_rows, _ = factorize_keys(*records.job_key_columns)
    if len(job_rows) == records.row_count:  # Each job has one record.
        return take_rows(records, job_rows)
    records = _deduplicate_run_records(records, id_resolver)
    records = take_rows(records, ~_is_superseded_by_history(records))
    sort_keys = encode_keys(
        *records.job_key_columns,
        records.kind == RecordKind.HISTORY,
        records.record_time,
        records.kind,
        _get_run_key(records),
    )
    return take_rows(records, np.argsort(sort_keys))


def _get_run_key(records: JobRecords) -> Floats:
    """Return the column that identifies a run within its job. It is 0 in a record that describes no run."""
    return coalesce(records.current_start_time, 0)


def _deduplicate_run_records(records: JobRecords, id_resolver: IdResolver) -> JobRecords:
    """Return the highest-ranked record for each combination of job, run and kind."""
    _, key_codes = factorize_keys(*records.job_key_columns, records.kind, _get_run_key(records))
    is_duplicate = np.bincount(key_codes)[key_codes] > 1
    if not is_duplicate.any():
        return records
    duplicate_rows = np.flatnonzero(is_duplicate)
    ranking_keys = _compute_ranking_keys(take_rows(records, duplicate_rows), id_resolver)
    # `lexsort` takes the most significant key last.
    duplicate_rows = duplicate_rows[np.lexsort([*reversed(ranking_keys), key_codes[duplicate_rows]])]
    is_best = is_group_end(key_codes[duplicate_rows])
    best_row_of_duplicate = duplicate_rows[is_best][np.cumsum(is_best) - is_best]
    records = records._replace(
        attribute_set_id=_merge_duplicate_attribute_sets(records, duplicate_rows, best_row_of_duplicate, id_resolver)
    )
    return take_rows(records, np.concatenate([np.flatnonzero(~is_duplicate), duplicate_rows[is_best]]))


def _compute_ranking_keys(records: JobRecords, id_resolver: IdResolver) -> list[Floats | Ints | Mask]:
    """Return the columns that rank duplicate `records`, most significant first. A higher value ranks higher."""
    # The epoch of a shadow that reconnected must not extend a run that an earlier epoch ended.
    is_reconnected = (records.kind == RecordKind.EPOCH) & (records.shadow_start_time > records.current_start_time)
    # A transfer shadow record that an earlier version stored must rank below the real epoch of the run that it copies.
    is_blocked = (records.kind == RecordKind.EPOCH) & (records.job_status == JobStatus.BLOCKED)
    # These two ids depend on the order of ingestion.
    value_columns = [
        column for name, column in records._asdict().items() if name not in ("account_id", "attribute_set_id")
    ]
    return [
        (records.kind == RecordKind.HISTORY) & (records.job_status == JobStatus.COMPLETED),
        (records.kind >= RecordKind.EPOCH) & is_known(records.job_status),
        ~is_blocked,
        ~is_reconnected,
        np.where(is_reconnected | is_blocked, -records.record_time, records.record_time),
        is_known(records.job_status),
        coalesce(records.slot_seconds, -np.inf),
        np.sum([is_known(column) for column in value_columns], axis=0),
        # The remaining keys only break ties, independently of the order of ingestion.
        *(coalesce(column, -np.inf) for column in value_columns),
        _rank_accounts(records.account_id, id_resolver),
    ]


def _rank_accounts(account_ids: Floats, id_resolver: IdResolver) -> Ints:
    """Return the rank of each of `account_ids` by `Account.get_sort_key`."""
    unique_rows, account_codes = factorize_keys(account_ids)
    sort_keys = [id_resolver.get_account(int(account_id)).get_sort_key() for account_id in account_ids[unique_rows]]
    return np.argsort(sorted(range(len(sort_keys)), key=sort_keys.__getitem__))[account_codes]


def _merge_duplicate_attribute_sets(
    records: JobRecords, duplicate_rows: Ints, best_rows: Ints, id_resolver: IdResolver
) -> Floats:
    """Return the column `attribute_set_id`, in which each of `best_rows` also has the attributes of its copies.

    `best_rows[i]` is the record that replaces `duplicate_rows[i]`. If both have the same `record_time`, they are one
    record that was ingested twice, possibly with different `--keep` lists.
    """
    has_same_time = records.record_time[duplicate_rows] == records.record_time[best_rows]
    is_copy = has_same_time & (records.attribute_set_id[duplicate_rows] != records.attribute_set_id[best_rows])
    source_rows, target_rows = duplicate_rows[is_copy].tolist(), best_rows[is_copy].tolist()
    attribute_set_ids = records.attribute_set_id.astype(int)
    target_sets = id_resolver.load_attribute_sets(attribute_set_ids[target_rows].tolist())
    source_sets = id_resolver.load_attribute_sets(attribute_set_ids[source_rows].tolist())
    merged_sets = dict(zip(target_rows, target_sets, strict=True))
    for target_row, source_set in zip(target_rows, source_sets, strict=True):
        merged_sets[target_row] = _merge_kept_attributes(merged_sets[target_row], source_set)
    attribute_set_ids[list(merged_sets)] = id_resolver.resolve_attribute_set_ids(list(merged_sets.values()))
    return attribute_set_ids.astype(float)


def _merge_kept_attributes(left_set: KeptAttributes, right_set: KeptAttributes) -> KeptAttributes:
    """Return the union of both sets. A defined value replaces `undefined`; of two defined values, the greater stays."""
    return tuple(
        map(max, fill_kept_attributes(left_set, right_set), fill_kept_attributes(right_set, left_set), strict=True)
    )


def _is_superseded_by_history(records: JobRecords) -> Mask:
    """Return which `records` are redundant with the history record of the run that completed their job.

    Another record of that run is still needed if it extends the run, or is an epoch with another account or other
    resources.
    """
    run_rows, run_codes = factorize_keys(*records.job_key_columns, _get_run_key(records))
    completion_rows = np.flatnonzero((records.kind == RecordKind.HISTORY) & (records.job_status == JobStatus.COMPLETED))
    completion_row_by_run = np.full(len(run_rows), -1)
    completion_row_by_run[run_codes[completion_rows]] = completion_rows
    candidate_rows = np.flatnonzero((records.kind != RecordKind.HISTORY) & (completion_row_by_run[run_codes] >= 0))
    candidates = take_rows(records, candidate_rows)
    completions = take_rows(records, completion_row_by_run[run_codes[candidate_rows]])

    is_charged_equally = candidates.account_id == completions.account_id
    for field_name in _RESOURCE_FIELDS:
        is_charged_equally &= coalesce(getattr(candidates, field_name), -1) == coalesce(
            getattr(completions, field_name), -1
        )
    is_epoch = candidates.kind == RecordKind.EPOCH
    is_running_later = (candidates.kind == RecordKind.RUNNING) & (candidates.record_time > completions.record_time)
    has_later_end = is_epoch & (candidates.record_time > completions.record_time + TIME_TOLERANCE_SECONDS)
    is_superseded = np.zeros(records.row_count, bool)
    is_superseded[candidate_rows] = (is_charged_equally | ~is_epoch) & ~is_running_later & ~has_later_end
    return is_superseded


def derive_secondary_proc_history(cluster_records: JobRecords) -> JobRecords:
    """Return history records for the secondary procs of the parallel job in `cluster_records`, which is sorted by job.

    HTCondor writes dates and history only for proc 0, but all procs start and end with it. Each result is the history
    record of proc 0, with the identity and resources of a secondary proc's last queue record.
    """
    is_secondary_run = (cluster_records.flag == RecordFlag.SECONDARY_PROC) & (
        cluster_records.kind == RecordKind.RUNNING
    )
    secondary_records = take_rows(cluster_records, is_secondary_run)
    secondary_records = take_rows(secondary_records, is_group_end(*secondary_records.job_key_columns))
    is_primary_history = (cluster_records.proc_id == 0) & (cluster_records.kind == RecordKind.HISTORY)
    primary_records = take_rows(cluster_records, is_primary_history)

    submission_offset_seconds = abs(secondary_records.global_id_time[:, None] - primary_records.global_id_time)
    secondary_rows, primary_rows = np.nonzero(submission_offset_seconds <= _SUBMISSION_TOLERANCE_SECONDS)
    secondary_records = take_rows(secondary_records, secondary_rows)
    primary_records = take_rows(primary_records, primary_rows)

    committed_wall_seconds = divide_or_default(primary_records.committed_slot_seconds, primary_records.slot_weight)
    # The schedd has no CPU time or peak memory for these nodes.
    unknown_column = np.full(secondary_records.row_count, UNKNOWN)
    return primary_records._replace(
        **{field_name: getattr(secondary_records, field_name) for field_name in _PER_PROC_FIELDS},
        slot_seconds=primary_records.wall_seconds * secondary_records.slot_weight,
        committed_slot_seconds=committed_wall_seconds * secondary_records.slot_weight,
        cpu_seconds=unknown_column,
        peak_memory_mb=unknown_column,
    )
