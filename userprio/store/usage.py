"""Reading usage and waits by interval: from the cached blocks where possible, and otherwise from the records.

`boundaries` are sorted timestamps. Interval `i` extends from `boundaries[i]` to `boundaries[i + 1]`.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from sqlalchemy import Connection

from userprio.core.arrays import Floats, Ints, Mask, find_unique, take_rows
from userprio.core.jobs.buckets import (
    EMPTY_AGGREGATES,
    GroupedWaits,
    UsageAggregates,
    aggregate_spans,
    build_job_waits,
    combine_aggregates,
    group_waits_by_interval,
)
from userprio.core.jobs.spans import UsageSpans, compute_spans
from userprio.core.periods import ALL_TIME, DAY, HOUR, Period, merge_periods
from userprio.store.aggregates import (
    AGGREGATE_COLUMNS,
    MONTH_BUCKET_SECONDS,
    OVERFLOW_VALUE,
    fill_span_attributes,
    has_overflow_values,
    iter_aggregates,
    load_block_start_times,
)
from userprio.store.job_records import iter_jobs_overlapping, load_job_end_range
from userprio.store.registry import IdLookup
from userprio.store.waits import iter_daily_grouped_waits, iter_daily_waits, load_wait_days


def load_usage_period(connection: Connection) -> Period | None:
    """Return the period from the first usage to the last end time of a job, or None if no job is stored."""
    end_range = load_job_end_range(connection)
    if end_range is None:
        return None
    first_day_starts = load_block_start_times(connection, DAY, ALL_TIME)[:1]
    blocks = iter_aggregates(connection, DAY, first_day_starts, ("bucket", "first_usage_time"))
    start_time = np.fmin.reduce([end_range.start, *(np.fmin.reduce(block.first_usage_time) for block in blocks)])
    return Period(int(start_time), end_range.end)


def iter_usage_spans(
    id_lookup: IdLookup, period: Period, account_ids: Collection[int] | None = None
) -> Iterator[UsageSpans]:
    """Yield the spans of the jobs that overlap `period`. With `account_ids`, yield only those accounts' spans."""
    for records in iter_jobs_overlapping(id_lookup.connection, period, account_ids):
        spans = fill_span_attributes(compute_spans(records).spans, id_lookup)
        if account_ids is not None:
            spans = take_rows(spans, np.isin(spans.account_id, list(account_ids)))
        yield spans


def iter_usage_between(
    id_lookup: IdLookup,
    boundaries: Sequence[int] | Ints,
    columns: Collection[str] = AGGREGATE_COLUMNS,
    attribute_names: Collection[str] = (),
    account_ids: Sequence[int] | None = None,
) -> Iterator[UsageAggregates]:
    """Yield the usage in each interval of `boundaries`, in batches whose `bucket` is the interval's index.

    Only `columns` have valid values, and an attribute set is valid only for `attribute_names`. `account_ids` selects
    accounts, and defaults to all.
    """
    boundaries = np.asarray(boundaries)
    selected_columns = {"bucket", "account_id", *columns}
    if attribute_names:
        selected_columns.add("attribute_set_id")
    overflow_account_ids = _find_overflow_account_ids(id_lookup, boundaries, attribute_names)
    if account_ids is not None:
        overflow_account_ids = sorted(set(overflow_account_ids).intersection(account_ids))
    split_hour_starts: list[int] = []
    for bucket_seconds, block in _iter_largest_blocks(id_lookup.connection, boundaries, selected_columns):
        if account_ids is not None:
            block = take_rows(block, np.isin(block.account_id.astype(np.int64), account_ids, kind="table"))
        if bucket_seconds == HOUR:
            is_contained = _is_within_one_interval(boundaries, block.bucket, HOUR)
            if not is_contained.all():
                split_hour_starts += find_unique(block.bucket[~is_contained]).astype(int).tolist()
                block = take_rows(block, is_contained)
        if overflow_account_ids:
            block = take_rows(block, ~np.isin(block.account_id, overflow_account_ids))
        yield _assign_interval_indices(block, boundaries)

    yield from _iter_split_hour_usage(id_lookup, boundaries, split_hour_starts, account_ids, overflow_account_ids)
    if overflow_account_ids:
        for spans in iter_usage_spans(id_lookup, _get_enclosing_period(boundaries), overflow_account_ids):
            yield _assign_interval_indices(aggregate_spans(spans, boundaries), boundaries)


def load_usage_by_account(
    id_lookup: IdLookup, period: Period, columns: Collection[str] = AGGREGATE_COLUMNS
) -> UsageAggregates:
    """Return one aggregate for each account that has a job in `period`. Only `columns` have valid values."""
    if not period.duration_seconds:
        return EMPTY_AGGREGATES
    batches = iter_usage_between(id_lookup, period, columns)
    return combine_aggregates(*(batch._replace(attribute_set_id=np.zeros(batch.row_count)) for batch in batches))


def find_accounts_with_usage(id_lookup: IdLookup, boundaries: Sequence[int]) -> set[tuple[int, int]]:
    """Return each pair of the index of an interval of `boundaries` and the id of an account with usage in it."""
    pairs: set[tuple[int, int]] = set()
    account_id_limit = max(id_lookup.accounts, default=0) + 1
    for batch in iter_usage_between(id_lookup, boundaries, ("slot_ms", "wall_ms")):
        has_usage = (batch.totals.slot_ms > 0) | (batch.totals.wall_ms > 0)
        pair_codes = find_unique((batch.bucket * account_id_limit + batch.account_id)[has_usage])
        pairs.update(divmod(int(pair_code), account_id_limit) for pair_code in pair_codes.tolist())
    return pairs


def load_active_account_ids(id_lookup: IdLookup, period: Period) -> set[int]:
    """Return the accounts of the jobs that ran or left the queue in `period`."""
    account_ids: set[int] = set()
    for batch in iter_usage_between(id_lookup, period, ("job_count", "wall_ms")):
        is_active = (batch.totals.job_count != 0) | (batch.totals.wall_ms != 0)
        account_ids.update(find_unique(batch.account_id[is_active]).astype(int).tolist())
    return account_ids


def iter_waits_between(
    id_lookup: IdLookup, boundaries: Ints, attribute_names: Collection[str]
) -> Iterator[GroupedWaits]:
    """Yield the waits of the jobs that first started in each interval of `boundaries`, in batches.

    An attribute set is valid only for `attribute_names`.
    """
    connection = id_lookup.connection
    overflow_account_ids = _find_overflow_account_ids(id_lookup, boundaries, attribute_names)
    if not overflow_account_ids:
        yield from _iter_stored_waits(connection, boundaries)
        return
    for batch in _iter_stored_waits(connection, boundaries):
        yield batch.select_groups(~np.isin(batch.wait_groups.account_id, overflow_account_ids))
    for records in iter_jobs_overlapping(connection, _get_enclosing_period(boundaries), overflow_account_ids):
        usage = compute_spans(records)
        waits = build_job_waits(records, usage, fill_span_attributes(usage.spans, id_lookup))
        yield group_waits_by_interval(take_rows(waits, np.isin(waits.account_id, overflow_account_ids)), boundaries)


def _get_enclosing_period(boundaries: Ints) -> Period:
    return Period(int(boundaries[0]), int(boundaries[-1]))


def _load_overlapping_block_starts(connection: Connection, bucket_seconds: int, boundaries: Ints) -> list[int]:
    """Return the start times of the daily or monthly blocks that overlap the intervals of `boundaries`."""
    period = _get_enclosing_period(boundaries)
    aligned_start = period.start // bucket_seconds * bucket_seconds
    return load_block_start_times(connection, bucket_seconds, Period(aligned_start, period.end))


def _iter_largest_blocks(
    connection: Connection, boundaries: Ints, columns: Collection[str]
) -> Iterator[tuple[int, UsageAggregates]]:
    """Yield the largest blocks that no boundary splits, and hourly blocks for other days, each with its bucket size."""
    day_starts = np.array(_load_overlapping_block_starts(connection, DAY, boundaries), np.int64)
    month_starts = day_starts // MONTH_BUCKET_SECONDS * MONTH_BUCKET_SECONDS
    is_month_contained = _is_within_one_interval(boundaries, month_starts, MONTH_BUCKET_SECONDS)
    is_day_contained = _is_within_one_interval(boundaries, day_starts, DAY)
    start_times_by_bucket_seconds = {
        MONTH_BUCKET_SECONDS: month_starts[is_month_contained],
        DAY: day_starts[is_day_contained & ~is_month_contained],
        HOUR: day_starts[~is_day_contained],
    }
    for bucket_seconds, start_times in start_times_by_bucket_seconds.items():
        blocks = iter_aggregates(connection, bucket_seconds, set(start_times.tolist()), columns)
        yield from zip(itertools.repeat(bucket_seconds), blocks)


def _iter_split_hour_usage(
    id_lookup: IdLookup,
    boundaries: Ints,
    hour_starts: list[int],
    account_ids: Sequence[int] | None,
    excluded_account_ids: list[int],
) -> Iterator[UsageAggregates]:
    """Yield the usage in the hours that a boundary splits, from the records, as an aggregate cannot be divided."""
    enclosing_period = _get_enclosing_period(boundaries)
    for subperiod in merge_periods(Period(start, start + HOUR).intersect(enclosing_period) for start in hour_starts):
        inner_boundaries = boundaries[slice(*boundaries.searchsorted(subperiod))]
        subperiod_boundaries = find_unique(np.array([*subperiod, *inner_boundaries]))
        for spans in iter_usage_spans(id_lookup, subperiod, account_ids):
            selected_spans = take_rows(spans, ~np.isin(spans.account_id, excluded_account_ids))
            yield _assign_interval_indices(aggregate_spans(selected_spans, subperiod_boundaries), boundaries)


def _iter_stored_waits(connection: Connection, boundaries: Ints) -> Iterator[GroupedWaits]:
    """Yield the waits of each stored day. Start times are decoded only for days that a boundary splits."""
    day_starts = np.array(load_wait_days(connection, _get_enclosing_period(boundaries)), np.int64)
    is_day_contained = _is_within_one_interval(boundaries, day_starts, DAY)
    contained_day_waits = iter_daily_grouped_waits(connection, day_starts[is_day_contained].tolist())
    split_day_waits = iter_daily_waits(connection, day_starts[~is_day_contained].tolist())
    interval_indices = boundaries.searchsorted(day_starts, "right") - 1
    for interval_index, is_contained in zip(interval_indices, is_day_contained, strict=True):
        if is_contained:
            grouped_waits = next(contained_day_waits)
            grouped_waits.wait_groups.interval_index[:] = interval_index
            yield grouped_waits
        else:
            yield group_waits_by_interval(next(split_day_waits), boundaries)


def _assign_interval_indices(aggregates: UsageAggregates, boundaries: Ints) -> UsageAggregates:
    """Return `aggregates`, which are sorted by `bucket`, with each bucket's start replaced by its interval's index."""
    buckets, row_count = aggregates.bucket, aggregates.row_count
    if row_count and buckets[0] == buckets[-1]:
        return aggregates._replace(bucket=np.full(row_count, boundaries.searchsorted(buckets[0], "right") - 1.0))
    first_indices = np.flatnonzero(np.diff(buckets, prepend=-1))
    interval_indices = boundaries.searchsorted(buckets[first_indices], "right") - 1.0
    return aggregates._replace(bucket=np.repeat(interval_indices, np.diff(first_indices, append=row_count)))


def _is_within_one_interval(boundaries: Ints, start_times: Floats | Ints, bucket_seconds: int) -> Mask:
    """Return which of the buckets that begin at `start_times` are contained in a single interval."""
    next_indices = boundaries.searchsorted(start_times, "right")
    next_boundaries = boundaries.take(next_indices, mode="clip")
    is_contained: Mask = (next_indices > 0) & (next_boundaries >= start_times + bucket_seconds)
    return is_contained


def _find_overflow_account_ids(id_lookup: IdLookup, boundaries: Ints, attribute_names: Collection[str]) -> list[int]:
    """Return the accounts that have an aggregate with `OVERFLOW_VALUE` for one of `attribute_names`."""
    connection = id_lookup.connection
    if not has_overflow_values(connection, attribute_names):
        return []
    month_starts = _load_overlapping_block_starts(connection, MONTH_BUCKET_SECONDS, boundaries)
    account_ids: set[int] = set()
    for block in iter_aggregates(connection, MONTH_BUCKET_SECONDS, month_starts, ("account_id", "attribute_set_id")):
        set_ids = np.unique(block.attribute_set_id).astype(int).tolist()
        overflow_set_ids = [
            set_id
            for set_id, attribute_set in zip(set_ids, id_lookup.load_attribute_sets(set_ids), strict=True)
            if any(value == OVERFLOW_VALUE and name in attribute_names for name, value in attribute_set)
        ]
        account_ids.update(block.account_id[np.isin(block.attribute_set_id, overflow_set_ids)].astype(int).tolist())
    return sorted(account_ids)
