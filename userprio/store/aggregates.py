"""Usage by account and attribute set in buckets of an hour, a day and 32 days (a "month").

The aggregates are a cache of the records, exact to the millisecond. A row of the table holds one block: the hourly
buckets of one day, or one bucket of a larger size.
"""

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa
from sqlalchemy import Connection

from userprio.core.arrays import (
    Floats,
    Mask,
    coalesce,
    concat_tables,
    encode_keys,
    factorize_keys,
    find_unique,
    is_known,
    keep_where,
    take_rows,
)
from userprio.core.jobs.accounts import KeptAttributes, fill_kept_attributes
from userprio.core.jobs.buckets import (
    EMPTY_AGGREGATES,
    UsageAggregates,
    aggregate_spans_by_hour,
    combine_aggregates,
    downsample_aggregates,
    list_span_days,
)
from userprio.core.jobs.spans import UsageSpans, UsageTotals
from userprio.core.periods import DAY, HOUR, Period
from userprio.store import schema
from userprio.store.bulk import delete_rows, load_metadata, load_rows, save_metadata, upsert_rows
from userprio.store.encoding import decode_column_block, encode_column_block
from userprio.store.registry import IdLookup

MONTH_BUCKET_SECONDS = 32 * DAY

_KEY_COLUMNS = ("bucket", "account_id", "attribute_set_id")
_LEADING_COLUMNS = (*_KEY_COLUMNS, "first_usage_time", "last_usage_time")
AGGREGATE_COLUMNS = (*_LEADING_COLUMNS, *UsageTotals._fields)
"""The columns of a block, in the stored order."""

MAX_ATTRIBUTE_CARDINALITY = 2000
OVERFLOW_VALUE = ""
"""Replaces each value of an attribute beyond the first `MAX_ATTRIBUTE_CARDINALITY`. No ClassAd value has this text."""
AGGREGATED_VALUES_KEY = "aggregated_attribute_values"
"""The metadata key of each attribute's values that are aggregated separately."""

_BLOCK_BATCH_SIZE = 32

_COLUMNS = schema.aggregates.c
_SINGLE_BLOCK_QUERY = sa.select(_COLUMNS.block).where(
    _COLUMNS.bucket_seconds == sa.bindparam("bucket_seconds"), _COLUMNS.start_time == sa.bindparam("start_time")
)

type RecomputeCallback = Callable[[Period, list[int]], UsageAggregates]
"""Takes a period and account ids, and computes their hourly aggregates from the records."""


class _AggregateDelta(NamedTuple):
    """The change to the aggregates of one day."""

    aggregates: UsageAggregates
    has_stale_usage_times: bool = False
    """Whether a first or last usage time may have been removed, which a difference of aggregates cannot express."""


class CardinalityLimiter:
    """Limits the number of values of each kept attribute that are aggregated separately.

    An attribute may have a different value in each job, which would create an aggregate for each job. Later values are
    therefore aggregated as `OVERFLOW_VALUE`, and a report that needs them reads the records. A value that is aggregated
    separately stays so, which guarantees that usage is subtracted from the aggregate to which it was added.
    """

    def __init__(self, id_lookup: IdLookup) -> None:
        self._id_lookup = id_lookup
        stored_values = load_metadata(id_lookup.connection, AGGREGATED_VALUES_KEY, {})
        self._values_by_attribute = {name: set(values) for name, values in stored_values.items()}

    def apply(self, spans: UsageSpans) -> UsageSpans:
        """Return `spans` with the `attribute_set_id` under which each is aggregated."""
        id_lookup = self._id_lookup
        spans = fill_span_attributes(spans, id_lookup)
        old_value_count = self._count_values()
        unique_ids, inverse_indices = np.unique(spans.attribute_set_id, return_inverse=True)
        attribute_sets = id_lookup.load_attribute_sets(unique_ids.astype(int).tolist())
        limited_ids = id_lookup.resolve_attribute_set_ids(list(map(self._limit_attribute_set, attribute_sets)))
        if self._count_values() > old_value_count:
            sorted_values = {name: sorted(values) for name, values in self._values_by_attribute.items()}
            save_metadata(id_lookup.connection, AGGREGATED_VALUES_KEY, sorted_values)
        return spans._replace(attribute_set_id=np.array(limited_ids, float)[inverse_indices])

    def _count_values(self) -> int:
        return sum(map(len, self._values_by_attribute.values()))

    def _limit_attribute_set(self, attribute_set: KeptAttributes) -> KeptAttributes:
        return tuple((name, self._limit_value(name, value)) for name, value in attribute_set)

    def _limit_value(self, attribute_name: str, value: str) -> str:
        values = self._values_by_attribute.setdefault(attribute_name, {"undefined"})
        if len(values) < MAX_ATTRIBUTE_CARDINALITY:
            values.add(value)
        return value if value in values else OVERFLOW_VALUE


def has_overflow_values(connection: Connection, attribute_names: Collection[str]) -> bool:
    """Return whether any of `attribute_names` has reached `MAX_ATTRIBUTE_CARDINALITY` values."""
    if not attribute_names:
        return False
    values_by_attribute = load_metadata(connection, AGGREGATED_VALUES_KEY, {})
    return any(len(values_by_attribute.get(name, ())) >= MAX_ATTRIBUTE_CARDINALITY for name in attribute_names)


def fill_span_attributes(spans: UsageSpans, id_lookup: IdLookup) -> UsageSpans:
    """Return `spans` with attribute sets in which the job's values replace those that the run lacks."""
    row_indices = np.flatnonzero(spans.attribute_set_id != spans.job_attribute_set_id)
    if not len(row_indices):
        return spans
    run_set_ids, job_set_ids = spans.attribute_set_id[row_indices], spans.job_attribute_set_id[row_indices]
    first_indices, pair_indices = factorize_keys(run_set_ids, job_set_ids)
    run_sets = id_lookup.load_attribute_sets(run_set_ids[first_indices].astype(int).tolist())
    job_sets = id_lookup.load_attribute_sets(job_set_ids[first_indices].astype(int).tolist())
    filled_ids = id_lookup.resolve_attribute_set_ids(list(map(fill_kept_attributes, run_sets, job_sets, strict=True)))
    attribute_set_ids = spans.attribute_set_id.copy()
    attribute_set_ids[row_indices] = np.array(filled_ids)[pair_indices]
    return spans._replace(attribute_set_id=attribute_set_ids)


def load_block_start_times(connection: Connection, bucket_seconds: int, period: Period) -> list[int]:
    """Return the sorted start times in `period` of the stored blocks of `bucket_seconds`."""
    query = sa.select(_COLUMNS.start_time).where(
        _COLUMNS.bucket_seconds == bucket_seconds, _COLUMNS.start_time >= period.start, _COLUMNS.start_time < period.end
    )
    return [start_time for (start_time,) in load_rows(connection, query.order_by(_COLUMNS.start_time))]


def iter_encoded_blocks(connection: Connection, bucket_seconds: int, start_times: Collection[int]) -> Iterator[bytes]:
    """Yield the stored blocks of `bucket_seconds` that begin at `start_times`, oldest first."""
    for batch in itertools.batched(sorted(start_times), _BLOCK_BATCH_SIZE, strict=False):
        query = sa.select(_COLUMNS.block).where(
            _COLUMNS.bucket_seconds == bucket_seconds, _COLUMNS.start_time.in_(batch)
        )
        yield from (block for (block,) in load_rows(connection, query.order_by(_COLUMNS.start_time)))


def save_encoded_block(connection: Connection, bucket_seconds: int, start_time: int, block: bytes) -> None:
    """Store `block` under `bucket_seconds` and `start_time`, replacing any existing one."""
    upsert_rows(connection, schema.aggregates, [(bucket_seconds, start_time, block)])


def delete_encoded_block(connection: Connection, bucket_seconds: int, start_time: int) -> None:
    """Delete the block of `bucket_seconds` that begins at `start_time`, if it exists."""
    delete_rows(connection, schema.aggregates, [(bucket_seconds, start_time)])


def iter_aggregates(
    connection: Connection,
    bucket_seconds: int,
    start_times: Collection[int],
    columns: Collection[str] = AGGREGATE_COLUMNS,
) -> Iterator[UsageAggregates]:
    """Yield the decoded blocks of `bucket_seconds` that begin at `start_times`. Only `columns` have valid values."""
    column_indices = [AGGREGATE_COLUMNS.index(name) for name in columns]
    blocks = iter_encoded_blocks(connection, bucket_seconds, start_times)
    return (_decode_aggregates(block, column_indices) for block in blocks)


def _load_aggregates(connection: Connection, bucket_seconds: int, start_time: int) -> UsageAggregates:
    block = connection.scalar(_SINGLE_BLOCK_QUERY, {"bucket_seconds": bucket_seconds, "start_time": start_time})
    if block is None:
        return EMPTY_AGGREGATES
    return _decode_aggregates(block, range(len(AGGREGATE_COLUMNS)))


def _decode_aggregates(block: bytes, column_indices: Collection[int]) -> UsageAggregates:
    columns = decode_column_block(block, column_indices)
    buckets, account_ids, attribute_set_ids, first_usage_times, last_usage_times = columns[: len(_LEADING_COLUMNS)]
    if AGGREGATE_COLUMNS.index("first_usage_time") in column_indices:
        first_usage_times = keep_where(buckets + first_usage_times, first_usage_times >= 0)
        last_usage_times = keep_where(buckets + last_usage_times, last_usage_times >= 0)
    totals_matrix = columns[len(_LEADING_COLUMNS) :]
    return UsageAggregates(buckets, account_ids, attribute_set_ids, first_usage_times, last_usage_times, totals_matrix)


def _save_aggregates(connection: Connection, bucket_seconds: int, start_time: int, aggregates: UsageAggregates) -> None:
    """Store `aggregates` as one block. Usage times are stored as offsets from the bucket's start, or -1 if unknown."""
    if not aggregates.row_count:
        delete_encoded_block(connection, bucket_seconds, start_time)
        return
    columns = [
        aggregates.bucket,
        aggregates.account_id,
        aggregates.attribute_set_id,
        coalesce(aggregates.first_usage_time - aggregates.bucket, -1),
        coalesce(aggregates.last_usage_time - aggregates.bucket, -1),
        *aggregates.totals_matrix,
    ]
    save_encoded_block(connection, bucket_seconds, start_time, encode_column_block(columns))


def update_aggregates(
    connection: Connection, added_spans: UsageSpans, removed_spans: UsageSpans, recompute: RecomputeCallback
) -> None:
    """Add `added_spans` to the stored aggregates, and subtract `removed_spans`.

    The records must already be updated, because `recompute` reads them.
    """
    for month_start, day_starts in itertools.groupby(
        list_span_days(added_spans, removed_spans),
        lambda day_start: day_start // MONTH_BUCKET_SECONDS * MONTH_BUCKET_SECONDS,
    ):
        day_deltas = [
            _update_day_aggregates(connection, Period(start, start + DAY), added_spans, removed_spans, recompute)
            for start in day_starts
        ]
        _update_month_aggregates(connection, month_start, day_deltas)


def _update_month_aggregates(connection: Connection, month_start: int, day_deltas: list[_AggregateDelta]) -> None:
    """Add `day_deltas` to the month's block, or recompute it from its days if a usage time may be stale."""
    if any(delta.has_stale_usage_times for delta in day_deltas):
        day_starts = load_block_start_times(connection, DAY, Period(month_start, month_start + MONTH_BUCKET_SECONDS))
        summands = list(iter_aggregates(connection, DAY, day_starts))
    else:
        old_aggregates = _load_aggregates(connection, MONTH_BUCKET_SECONDS, month_start)
        summands = [old_aggregates, *(delta.aggregates for delta in day_deltas)]
    month_aggregates = downsample_aggregates(concat_tables([EMPTY_AGGREGATES, *summands]), MONTH_BUCKET_SECONDS)
    _save_aggregates(connection, MONTH_BUCKET_SECONDS, month_start, month_aggregates)


def _update_day_aggregates(
    connection: Connection,
    day: Period,
    added_spans: UsageSpans,
    removed_spans: UsageSpans,
    recompute: RecomputeCallback,
) -> _AggregateDelta:
    """Update the hourly and the daily block of `day`, and return the change."""
    added_aggregates = aggregate_spans_by_hour(added_spans, day)
    removed_aggregates = aggregate_spans_by_hour(removed_spans, day)
    is_stale = _compute_stale_mask(removed_aggregates, added_aggregates)
    difference = _subtract_aggregates(added_aggregates, removed_aggregates)
    if not difference.row_count and not is_stale.any():
        return _AggregateDelta(EMPTY_AGGREGATES)
    old_aggregates = _load_aggregates(connection, HOUR, day.start)
    if not (old_aggregates.row_count or removed_aggregates.row_count):
        return _AggregateDelta(_save_day_aggregates(connection, day, added_aggregates))
    new_aggregates = combine_aggregates(old_aggregates, difference)
    if is_stale.any():
        new_aggregates = _repair_aggregates(new_aggregates, take_rows(removed_aggregates, is_stale), recompute)
    _save_day_aggregates(connection, day, new_aggregates)
    return _AggregateDelta(difference, bool(is_stale.any()))


def _save_day_aggregates(connection: Connection, day: Period, hourly_aggregates: UsageAggregates) -> UsageAggregates:
    """Store `hourly_aggregates` and their totals for `day`, and return the totals."""
    daily_aggregates = downsample_aggregates(hourly_aggregates, DAY)
    _save_aggregates(connection, HOUR, day.start, hourly_aggregates)
    _save_aggregates(connection, DAY, day.start, daily_aggregates)
    return daily_aggregates


def _repair_aggregates(
    aggregates: UsageAggregates, stale_aggregates: UsageAggregates, recompute: RecomputeCallback
) -> UsageAggregates:
    """Return `aggregates` with the hours and accounts of `stale_aggregates` recomputed.

    A first or last usage time cannot be subtracted, so it must be recomputed from the records.
    """
    period = Period(int(stale_aggregates.bucket.min()), int(stale_aggregates.bucket.max()) + HOUR)
    account_ids = find_unique(stale_aggregates.account_id)
    is_in_period = (aggregates.bucket >= period.start) & (aggregates.bucket < period.end)
    is_stale = is_in_period & np.isin(aggregates.account_id, account_ids)
    return combine_aggregates(take_rows(aggregates, ~is_stale), recompute(period, account_ids.astype(int).tolist()))


def _subtract_aggregates(minuend: UsageAggregates, subtrahend: UsageAggregates) -> UsageAggregates:
    """Return the rows of `minuend` followed by the negated rows of `subtrahend`, or no rows if the two are equal."""
    if not subtrahend.row_count:
        return minuend
    if all(np.array_equal(*pair, equal_nan=True) for pair in zip(minuend, subtrahend, strict=True)):
        return EMPTY_AGGREGATES
    unknown_times = np.full(subtrahend.row_count, np.nan)
    negated_aggregates = subtrahend._replace(
        first_usage_time=unknown_times, last_usage_time=unknown_times, totals_matrix=-subtrahend.totals_matrix
    )
    return concat_tables([minuend, negated_aggregates])


def _compute_stale_mask(removed_aggregates: UsageAggregates, added_aggregates: UsageAggregates) -> Mask:
    """Return which `removed_aggregates` have usage outside the time range of the added row with the same key."""
    has_usage = is_known(removed_aggregates.first_usage_time)
    added_count = added_aggregates.row_count
    if not (removed_aggregates.row_count and added_count):
        return has_usage
    keys = encode_keys(
        *(np.concatenate([getattr(added_aggregates, name), getattr(removed_aggregates, name)]) for name in _KEY_COLUMNS)
    )
    added_keys, removed_keys = keys[:added_count], keys[added_count:]
    match_indices = added_keys.searchsorted(removed_keys).clip(max=added_count - 1)
    has_match = added_keys[match_indices] == removed_keys
    first_usage_times: Floats = keep_where(added_aggregates.first_usage_time[match_indices], has_match)
    last_usage_times = added_aggregates.last_usage_time[match_indices]
    is_covered: Mask = first_usage_times <= removed_aggregates.first_usage_time
    is_covered &= last_usage_times >= removed_aggregates.last_usage_time
    return has_usage & ~is_covered
