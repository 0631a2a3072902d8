"""The exact mean and percentiles of the waits in each row of a report."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from userprio.core.arrays import UNKNOWN, Floats, GroupBy, Ints, compute_percentiles

_THREAD_COUNT = 2
_WAIT_BATCH_SIZE = 100_000
_WAIT_GROUP_BATCH_SIZE = 10_000


class WaitStatistics(NamedTuple):
    """The wait statistics of each row; NaN for a row in which no job started."""

    mean_seconds: Floats
    median_seconds: Floats
    p90_seconds: Floats


class KeyedWaits(NamedTuple):
    """A table of wait groups, each with one interval and one key. A group with a negative key id is in no row."""

    interval_index: Ints
    key_id: Ints
    job_count: Ints
    wait_seconds: NDArray[np.int32]
    """The concatenated waits of all groups, `job_count` for each."""


EMPTY_KEYED_WAITS = KeyedWaits(
    np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.int32)
)


class WaitAggregator:
    """Computes exact wait statistics by sorting every wait, in batches of intervals that fit the CPU cache."""

    def __init__(self, waits: KeyedWaits) -> None:
        self._waits = waits
        self._group_offsets = np.concatenate([[0], np.cumsum(waits.job_count)])
        self._group_wait_seconds = _sum_wait_groups(waits.wait_seconds, self._group_offsets)
        self._wait_bit_count = int(waits.wait_seconds.max(initial=0)).bit_length()

    def compute_wait_statistics(
        self, row_count: int, row_assignments: Sequence[Ints], is_multi_interval: bool
    ) -> WaitStatistics:
        """Return the statistics of `row_count` rows. `is_multi_interval` means that a row can span intervals.

        Each of `row_assignments` maps every wait group to a row index, or to -1. A row occurs in at most one.
        """
        statistics = WaitStatistics(*np.full((len(WaitStatistics._fields), row_count), UNKNOWN))
        tasks = itertools.product(row_assignments, self._split_into_batches(is_multi_interval))
        # numpy releases the GIL while it sorts, and no two tasks fill the same row.
        with ThreadPoolExecutor(_THREAD_COUNT) as executor:
            futures = [executor.submit(self._fill_statistics, statistics, *task) for task in tasks]
        for future in futures:
            future.result()
        return statistics

    def _split_into_batches(self, is_multi_interval: bool) -> list[slice]:
        """Return slices of the wait groups, such that all groups of a row are in one slice."""
        interval_indices = self._waits.interval_index
        if is_multi_interval or (interval_indices[1:] < interval_indices[:-1]).any():
            return [slice(0, len(interval_indices))]
        batch_offsets = np.arange(0, self._group_offsets[-1], _WAIT_BATCH_SIZE)
        group_indices = self._group_offsets.searchsorted(batch_offsets, "right") - 1
        start_indices = dict.fromkeys(interval_indices.searchsorted(interval_indices[group_indices]).tolist())
        return list(itertools.starmap(slice, itertools.pairwise([*start_indices, len(interval_indices)])))

    def _fill_statistics(self, statistics: WaitStatistics, row_assignment: Ints, batch: slice) -> None:
        """Set `statistics` for the rows to which `row_assignment` maps the wait groups in `batch`."""
        row_indices, job_counts = row_assignment[batch], self._waits.job_count[batch]
        is_assigned = row_indices >= 0
        if not is_assigned.any():
            return
        # Bin 1 is the batch's first row. Bin 0 receives the groups that have no row.
        row_offset = int(row_indices.min(where=is_assigned, initial=len(statistics.mean_seconds))) - 1
        bin_indices = np.where(is_assigned, row_indices - row_offset, 0)
        wait_seconds = self._waits.wait_seconds[self._group_offsets[batch.start] : self._group_offsets[batch.stop]]
        sorted_waits = self._sort_waits(wait_seconds, bin_indices, job_counts)

        group_by = GroupBy(bin_indices, int(bin_indices.max()) + 1)
        bin_sizes = group_by.sum(job_counts.astype(float)).astype(np.int64)
        nonempty_bins = np.flatnonzero(bin_sizes[1:]) + 1
        start_indices, wait_counts = np.cumsum(bin_sizes)[nonempty_bins - 1], bin_sizes[nonempty_bins]
        total_seconds = group_by.sum(self._group_wait_seconds[batch])[nonempty_bins]
        output_indices = row_offset + nonempty_bins
        statistics.mean_seconds[output_indices] = total_seconds / wait_counts
        statistics.median_seconds[output_indices] = compute_percentiles(sorted_waits, start_indices, wait_counts, 0.5)
        statistics.p90_seconds[output_indices] = compute_percentiles(sorted_waits, start_indices, wait_counts, 0.9)

    def _sort_waits(self, wait_seconds: NDArray[np.int32], bin_indices: Ints, job_counts: Ints) -> NDArray[Any]:
        """Return `wait_seconds` sorted by bin and value. Both are packed into one integer, so one sort suffices."""
        high_bits = bin_indices << self._wait_bit_count
        if high_bits.max() < 2**31:  # 32-bit integers sort faster.
            high_bits = high_bits.astype(np.int32)
        packed_waits = np.repeat(high_bits, job_counts)
        packed_waits |= wait_seconds
        packed_waits.sort()
        packed_waits &= 2**self._wait_bit_count - 1
        return packed_waits


def _sum_wait_groups(wait_seconds: NDArray[np.int32], group_offsets: Ints) -> Floats:
    """Return the sum of each group's waits. Batches limit memory, because numpy first converts its input to int64."""
    batch_sums = [np.empty(0)]
    for start_index in range(0, len(group_offsets) - 1, _WAIT_GROUP_BATCH_SIZE):
        offsets = group_offsets[start_index : start_index + _WAIT_GROUP_BATCH_SIZE + 1]
        batch_seconds = wait_seconds[offsets[0] : offsets[-1]]
        batch_sums.append(np.add.reduceat(batch_seconds, offsets[:-1] - offsets[0], dtype=np.int64))
    return np.concatenate(batch_sums)
