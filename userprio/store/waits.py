"""Each job's wait time, in one block for each day on which a job first started. This is a cache of the records.

A block is a pair of column blocks. The first has a row for each account and attribute set, with its job count. The
second has the start time and the wait of each job, in the order of the first.
"""

from collections.abc import Iterator

import numpy as np
from sqlalchemy import Connection

from userprio.core.arrays import Floats, GroupBy, concat_tables, encode_keys, factorize_keys, find_unique, take_rows
from userprio.core.jobs.buckets import EMPTY_JOB_WAITS, GroupedWaits, JobWaits, WaitGroups, build_wait_groups
from userprio.core.periods import DAY, Period
from userprio.store.aggregates import (
    delete_encoded_block,
    iter_encoded_blocks,
    load_block_start_times,
    save_encoded_block,
)
from userprio.store.encoding import decode_column_block, encode_column_block, join_column_blocks, split_column_blocks

_WAIT_BLOCK_BUCKET_SECONDS = 0
"""The blocks are stored in the `aggregates` table, under a `bucket_seconds` that no usage block has."""
_WAIT_SECONDS_COLUMN_INDEX = 1
"""The index of the waits in the second column block."""


def load_wait_days(connection: Connection, period: Period) -> list[int]:
    """Return the start of each day that overlaps `period` and in which a job first started."""
    return load_block_start_times(connection, _WAIT_BLOCK_BUCKET_SECONDS, Period(period.start - DAY + 1, period.end))


def iter_daily_waits(connection: Connection, day_starts: list[int]) -> Iterator[JobWaits]:
    """Yield the waits of each of `day_starts`, sorted by account and attribute set."""
    return map(_decode_waits, iter_encoded_blocks(connection, _WAIT_BLOCK_BUCKET_SECONDS, day_starts))


def iter_daily_grouped_waits(connection: Connection, day_starts: list[int]) -> Iterator[GroupedWaits]:
    """Yield the waits of each of `day_starts`, with an `interval_index` of 0.

    This is much faster than `iter_daily_waits`, because it does not decode the start times.
    """
    return map(_decode_grouped_waits, iter_encoded_blocks(connection, _WAIT_BLOCK_BUCKET_SECONDS, day_starts))


def _decode_waits(block: bytes) -> JobWaits:
    group_block, job_block = split_column_blocks(block)
    account_ids, attribute_set_ids, job_counts = decode_column_block(group_block)
    start_times, wait_seconds = decode_column_block(job_block)
    repeat_counts = job_counts.astype(np.int64)
    return JobWaits(
        start_times, np.repeat(account_ids, repeat_counts), np.repeat(attribute_set_ids, repeat_counts), wait_seconds
    )


def _decode_grouped_waits(block: bytes) -> GroupedWaits:
    group_block, job_block = split_column_blocks(block)
    account_ids, attribute_set_ids, job_counts = decode_column_block(group_block)
    wait_seconds = decode_column_block(job_block, [_WAIT_SECONDS_COLUMN_INDEX])[_WAIT_SECONDS_COLUMN_INDEX]
    wait_groups = WaitGroups(np.zeros(len(job_counts)), account_ids, attribute_set_ids, job_counts)
    return GroupedWaits(wait_groups, wait_seconds.astype(np.int32))


def update_wait_blocks(connection: Connection, added_waits: JobWaits, removed_waits: JobWaits) -> None:
    """Add `added_waits` to the stored blocks, and remove `removed_waits`."""
    changed_waits, count_deltas = _compute_net_changes(added_waits, removed_waits)
    if not changed_waits.row_count:
        return
    day_start_by_row = changed_waits.start_time // DAY * DAY
    changed_days = find_unique(day_start_by_row).astype(int).tolist()
    stored_days = set(load_wait_days(connection, Period(changed_days[0], changed_days[-1] + DAY)))
    for day_start in changed_days:
        old_waits = EMPTY_JOB_WAITS
        if day_start in stored_days:
            (old_waits,) = iter_daily_waits(connection, [day_start])
        is_in_day = day_start_by_row == day_start
        new_waits = _apply_changes(old_waits, take_rows(changed_waits, is_in_day), count_deltas[is_in_day])
        _save_wait_block(connection, day_start, new_waits)


def _compute_net_changes(added_waits: JobWaits, removed_waits: JobWaits) -> tuple[JobWaits, Floats]:
    """Return the waits whose count changes, and the change of each. The wait of most updated jobs is unchanged."""
    all_waits = concat_tables([added_waits, removed_waits])
    count_deltas = np.repeat([1.0, -1.0], [added_waits.row_count, removed_waits.row_count])
    if not removed_waits.row_count:
        return all_waits, count_deltas
    first_indices, group_indices = factorize_keys(*all_waits)
    net_deltas = GroupBy(group_indices, len(first_indices)).sum(count_deltas)
    has_changed = net_deltas != 0
    return take_rows(all_waits, first_indices[has_changed]), net_deltas[has_changed]


def _apply_changes(old_waits: JobWaits, changed_waits: JobWaits, count_deltas: Floats) -> JobWaits:
    """Return `old_waits` with the count of each of `changed_waits` adjusted by `count_deltas`."""
    all_waits = concat_tables([old_waits, changed_waits])
    if (count_deltas == 1).all():
        return all_waits
    first_indices, group_indices = factorize_keys(*all_waits)
    row_weights = np.concatenate([np.ones(old_waits.row_count), count_deltas])
    job_counts = GroupBy(group_indices, len(first_indices)).sum(row_weights)
    return take_rows(all_waits, np.repeat(first_indices, job_counts.astype(int)))


def _save_wait_block(connection: Connection, day_start: int, waits: JobWaits) -> None:
    if not waits.row_count:
        delete_encoded_block(connection, _WAIT_BLOCK_BUCKET_SECONDS, day_start)
        return
    sorted_waits = take_rows(waits, np.argsort(encode_keys(waits.account_id, waits.attribute_set_id, waits.start_time)))
    wait_groups = build_wait_groups(np.zeros(sorted_waits.row_count), sorted_waits)
    group_block = encode_column_block([wait_groups.account_id, wait_groups.attribute_set_id, wait_groups.job_count])
    job_block = encode_column_block([sorted_waits.start_time, sorted_waits.wait_seconds])
    save_encoded_block(connection, _WAIT_BLOCK_BUCKET_SECONDS, day_start, join_column_blocks(group_block, job_block))
