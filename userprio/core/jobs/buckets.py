"""Assignment of usage spans and job waits to time buckets.

`boundaries` is a sorted array of timestamps. Bucket `i` is the interval from `boundaries[i]` up to, but excluding,
`boundaries[i + 1]`.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from userprio.core.arrays import (
    Floats,
    GroupBy,
    Ints,
    Mask,
    coalesce,
    concat_tables,
    divide_or_default,
    factorize_keys,
    is_group_start,
    is_known,
    keep_where,
    repeat_indices,
    take_rows,
)
from userprio.core.jobs.records import MAX_WALL_SECONDS, JobRecords
from userprio.core.jobs.spans import JobUsage, UsageSpans, UsageTotals
from userprio.core.periods import DAY, HOUR, Period
from userprio.core.timeline import Timeline

_SEGMENT_BATCH_SIZE = 20_000
_JOB_COUNT_INDEX = UsageTotals._fields.index("job_count")


class UsageAggregates(NamedTuple):
    """Usage summed by bucket, account and attribute set."""

    bucket: Floats
    """The bucket's start time."""
    account_id: Floats
    attribute_set_id: Floats
    first_usage_time: Floats
    """NaN in a row without wall time, as is `last_usage_time`."""
    last_usage_time: Floats
    totals_matrix: Floats
    """One row for each field of `UsageTotals`, and one column for each aggregate."""

    @property
    def row_count(self) -> int:
        """The number of aggregates."""
        return len(self.bucket)

    @property
    def totals(self) -> UsageTotals:
        """The rows of `totals_matrix` by name."""
        return UsageTotals(*self.totals_matrix)


class JobWaits(NamedTuple):
    """Each job's wait from submission to first start. A wait belongs to the bucket that contains `start_time`."""

    start_time: Floats
    """The time of the job's first start, at which the wait ended."""
    account_id: Floats
    attribute_set_id: Floats
    wait_seconds: Floats

    @property
    def row_count(self) -> int:
        """The number of waits."""
        return len(self.start_time)


class WaitGroups(NamedTuple):
    """Groups of adjacent waits with the same report interval, account and attribute set."""

    interval_index: Floats
    account_id: Floats
    attribute_set_id: Floats
    job_count: Floats


class GroupedWaits(NamedTuple):
    """Waits in groups, so that a report resolves the account once for each group instead of once for each job."""

    wait_groups: WaitGroups
    wait_seconds: NDArray[np.int32]
    """The waits of all groups, concatenated in the order of `wait_groups`."""

    def select_groups(self, is_selected: Mask) -> GroupedWaits:
        """Return the groups for which `is_selected` is true, with their waits."""
        return GroupedWaits(
            take_rows(self.wait_groups, is_selected),
            self.wait_seconds[np.repeat(is_selected, self.wait_groups.job_count.astype(np.int64))],
        )


class _HasPeriod(Protocol):
    @property
    def period(self) -> Period: ...


EMPTY_AGGREGATES = UsageAggregates(*np.empty((5, 0)), np.empty((len(UsageTotals._fields), 0)))  # type: ignore[call-arg]
EMPTY_JOB_WAITS = JobWaits(*np.empty((len(JobWaits._fields), 0)))


def combine_aggregates(*tables: UsageAggregates) -> UsageAggregates:
    """Return the rows of `tables` summed by bucket, account and attribute set, without rows that are entirely zero."""
    aggregates = concat_tables([EMPTY_AGGREGATES, *tables])
    key_rows, key_codes = factorize_keys(aggregates.bucket, aggregates.account_id, aggregates.attribute_set_id)
    by_key = GroupBy(key_codes, len(key_rows))
    totals_matrix = by_key.sum_columns(list(aggregates.totals_matrix))
    has_wall_time = UsageTotals(*totals_matrix).wall_ms != 0
    combined_aggregates = UsageAggregates(
        bucket=aggregates.bucket[key_rows],
        account_id=aggregates.account_id[key_rows],
        attribute_set_id=aggregates.attribute_set_id[key_rows],
        first_usage_time=keep_where(by_key.min(aggregates.first_usage_time), has_wall_time),
        last_usage_time=keep_where(by_key.max(aggregates.last_usage_time), has_wall_time),
        totals_matrix=totals_matrix,
    )
    is_nonzero = (totals_matrix != 0).any(axis=0)
    return combined_aggregates if is_nonzero.all() else take_rows(combined_aggregates, is_nonzero)


def downsample_aggregates(aggregates: UsageAggregates, bucket_seconds: int) -> UsageAggregates:
    """Return `aggregates` summed into wider buckets, which start at multiples of `bucket_seconds`."""
    return combine_aggregates(aggregates._replace(bucket=aggregates.bucket // bucket_seconds * bucket_seconds))


def aggregate_spans(spans: UsageSpans, boundaries: Ints) -> UsageAggregates:
    """Return the usage of `spans` in each bucket of `boundaries`."""
    first_bucket_indices, bucket_counts = _find_bucket_range(spans, boundaries)
    # A long span is split into many segments. Batches limit how many are in memory.
    batch_offsets = np.flatnonzero(np.diff(np.cumsum(bucket_counts) // _SEGMENT_BATCH_SIZE)) + 1
    aggregates = EMPTY_AGGREGATES
    for batch_start, batch_end in itertools.pairwise([0, *batch_offsets, len(bucket_counts)]):
        batch_rows, bucket_offsets = repeat_indices(bucket_counts[batch_start:batch_end])
        span_indices = batch_start + batch_rows
        bucket_indices = first_bucket_indices[span_indices] + bucket_offsets
        start_time, end_time = boundaries[bucket_indices].astype(float), boundaries[bucket_indices + 1].astype(float)
        aggregates = combine_aggregates(aggregates, clip_spans(spans, span_indices, start_time, end_time))
    return aggregates


def aggregate_spans_by_hour(spans: UsageSpans, period: Period) -> UsageAggregates:
    """Return the usage of `spans` in each hour of `period`, whose duration must be a multiple of an hour."""
    is_in_period = (spans.start_time < period.end) & (spans.end_time >= period.start)
    if not is_in_period.any():
        return EMPTY_AGGREGATES
    return aggregate_spans(take_rows(spans, is_in_period), np.arange(period.start, period.end + 1, HOUR))


def _find_bucket_range(spans: UsageSpans, boundaries: Ints) -> tuple[Ints, Ints]:
    """Return the index of the first bucket that each of `spans` intersects, and the number of such buckets.

    A span includes its `end_time` here, because its job is counted at that instant.
    """
    first_indices = np.maximum(boundaries.searchsorted(spans.start_time, "right") - 1, 0)
    last_indices = np.minimum(boundaries.searchsorted(spans.end_time, "right") - 1, len(boundaries) - 2)
    return first_indices, np.maximum(last_indices - first_indices + 1, 0)


def find_span_bucket_pairs(spans: UsageSpans, boundaries: Ints) -> tuple[Ints, Ints]:
    """Return the span index and the bucket index of each intersection of `spans` with a bucket of `boundaries`."""
    first_bucket_indices, bucket_counts = _find_bucket_range(spans, boundaries)
    span_indices, bucket_offsets = repeat_indices(bucket_counts)
    return span_indices, first_bucket_indices[span_indices] + bucket_offsets


def clip_spans(
    spans: UsageSpans, span_indices: Ints, clip_start_time: Floats, clip_end_time: Floats
) -> UsageAggregates:
    """Return the usage of each span in `span_indices` from its `clip_start_time` to its `clip_end_time`.

        usage = round(total * fraction before clip_end_time) - round(total * fraction before clip_start_time)

    Rounding the cumulative usage makes the segments of a span add up exactly to its total, wherever it is split.
    """
    start_time, end_time = spans.start_time[span_indices], spans.end_time[span_indices]
    span_totals = spans.totals_matrix.take(span_indices, axis=1)

    def compute_fraction_before(timestamp: Floats) -> Floats:
        elapsed_seconds = np.maximum(timestamp - start_time, 0)
        return np.where(timestamp > end_time, 1, divide_or_default(elapsed_seconds, end_time - start_time))

    job_counts = span_totals[_JOB_COUNT_INDEX] * ((clip_start_time <= end_time) & (end_time < clip_end_time))
    totals_matrix = np.rint(span_totals * compute_fraction_before(clip_end_time))
    span_totals *= compute_fraction_before(clip_start_time)  # `take` returned a copy, which is reused as a buffer.
    totals_matrix -= np.rint(span_totals, out=span_totals)
    totals_matrix[_JOB_COUNT_INDEX] = job_counts
    has_wall_time = UsageTotals(*totals_matrix).wall_ms != 0
    return UsageAggregates(
        bucket=clip_start_time,
        account_id=spans.account_id[span_indices],
        attribute_set_id=spans.attribute_set_id[span_indices],
        first_usage_time=keep_where(np.maximum(start_time, clip_start_time), has_wall_time),
        last_usage_time=keep_where(np.minimum(end_time, clip_end_time), has_wall_time),
        totals_matrix=totals_matrix,
    )


def list_span_days(*span_tables: UsageSpans) -> list[int]:
    """Return the start time of each UTC day that a span in `span_tables` intersects, in ascending order."""
    start_days = np.concatenate([spans.start_time for spans in span_tables]).astype(np.int64) // DAY
    end_days = np.concatenate([spans.end_time for spans in span_tables]).astype(np.int64) // DAY
    if not len(start_days):
        return []
    first_day = start_days.min()
    day_count = end_days.max() - first_day + 2
    start_counts = np.bincount(start_days - first_day, minlength=day_count)
    end_counts = np.bincount(end_days + 1 - first_day, minlength=day_count)
    active_span_counts = np.cumsum(start_counts - end_counts)
    day_start_times: list[int] = ((np.flatnonzero(active_span_counts) + first_day) * DAY).tolist()
    return day_start_times


def find_effective_indices(boundaries: Ints, config_intervals: Sequence[_HasPeriod]) -> Ints:
    """Return the index of the entry of `config_intervals` that is effective at the start of each bucket.

    The first entry also applies before its own period.
    """
    # Callers pass the same entries for many short ranges, so only those between the outer boundaries are visited.
    first_index, last_index = (
        max(0, bisect.bisect_right(config_intervals, timestamp, key=lambda interval: interval.period.start) - 1)
        for timestamp in (boundaries[[0, -1]].tolist() if len(boundaries) else (0, 0))
    )
    timeline = Timeline(
        (interval.period.start, interval) for interval in config_intervals[first_index : last_index + 1]
    )
    return first_index + timeline.find_indices(boundaries[:-1])


def split_by_config_interval[IntervalT: _HasPeriod, TableT: tuple[Any, ...]](
    tables: Iterable[TableT], boundaries: Ints, config_intervals: Sequence[IntervalT]
) -> Iterator[tuple[IntervalT, TableT]]:
    """Split each of `tables` where the effective entry of `config_intervals` changes, and yield each entry and slice.

    A table's first column must hold bucket indices of `boundaries`, in ascending order. No slice is empty.
    """
    config_index_by_bucket = find_effective_indices(boundaries, config_intervals)
    for table in tables:
        bucket_indices = table[0]
        if not len(bucket_indices):
            continue
        first_config_index = config_index_by_bucket[int(bucket_indices[0])]
        last_config_index = config_index_by_bucket[int(bucket_indices[-1])]
        if first_config_index == last_config_index:
            yield config_intervals[first_config_index], table
            continue
        first_bucket_indices = config_index_by_bucket.searchsorted(range(first_config_index, last_config_index + 2))
        row_offsets = bucket_indices.searchsorted(first_bucket_indices)
        for config_index, (start_row, end_row) in enumerate(itertools.pairwise(row_offsets), first_config_index):
            if end_row > start_row:
                yield config_intervals[config_index], take_rows(table, slice(start_row, end_row))


def compute_wait_seconds(final_records: JobRecords) -> Floats:
    """Return the time from submission to first start of each job in `final_records`, or NaN if it never started."""
    has_started = (final_records.wall_seconds > 0) | is_known(final_records.current_start_time)
    wait_seconds = final_records.first_start_time - final_records.submit_time
    return keep_where(wait_seconds.clip(0, MAX_WALL_SECONDS), has_started)


def build_job_waits(records: JobRecords, job_usage: JobUsage, spans: UsageSpans) -> JobWaits:
    """Return the waits of the jobs in `records` that ran, each with the account and attributes of its first span.

    `job_usage` is the result of `compute_spans(records)`, and `spans` are its spans with the attribute sets to report.
    """
    final_records = take_rows(records, job_usage.final_record_index)
    wait_seconds = compute_wait_seconds(final_records)
    start_time = coalesce(final_records.first_start_time, 0).clip(job_usage.start_time, job_usage.end_time)
    by_job = GroupBy(spans.job_index, final_records.row_count)
    has_run = by_job.sum(spans.is_run + spans.totals.wall_ms) > 0
    job_indices = np.flatnonzero(is_known(wait_seconds) & has_run)
    first_span_indices = by_job.argmax(-spans.start_time)[job_indices]
    return JobWaits(
        start_time=start_time[job_indices],
        account_id=spans.account_id[first_span_indices],
        attribute_set_id=spans.attribute_set_id[first_span_indices],
        wait_seconds=wait_seconds[job_indices],
    )


def build_wait_groups(interval_indices: Floats, waits: JobWaits) -> WaitGroups:
    """Return one group for each sequence of adjacent `waits` with equal `interval_indices`, account and attributes."""
    first_rows = np.flatnonzero(is_group_start(interval_indices, waits.account_id, waits.attribute_set_id))
    return WaitGroups(
        interval_index=interval_indices[first_rows],
        account_id=waits.account_id[first_rows],
        attribute_set_id=waits.attribute_set_id[first_rows],
        job_count=np.diff(first_rows, append=waits.row_count).astype(float),
    )


def group_waits_by_interval(waits: JobWaits, boundaries: Ints) -> GroupedWaits:
    """Return the `waits` that ended in a bucket of `boundaries`, grouped and sorted by bucket index."""
    selected_rows = np.flatnonzero((waits.start_time >= boundaries[0]) & (waits.start_time < boundaries[-1]))
    start_time = waits.start_time[selected_rows]
    time_range = [start_time.min(initial=boundaries[-1]), start_time.max(initial=boundaries[0])]
    lower_index, upper_index = boundaries.searchsorted(time_range, "right")
    bucket_offsets = boundaries[lower_index:upper_index].searchsorted(start_time, "right")
    # A stable sort keeps each group's waits adjacent, and is much faster on a narrow integer type.
    offset_dtype = np.min_scalar_type(abs(upper_index - lower_index))
    sort_order = np.argsort(bucket_offsets.astype(offset_dtype), kind="stable")
    sorted_waits = take_rows(waits, selected_rows[sort_order])
    wait_groups = build_wait_groups(lower_index - 1.0 + bucket_offsets[sort_order], sorted_waits)
    return GroupedWaits(wait_groups, sorted_waits.wait_seconds.astype(np.int32))
