"""A value that changes at known times, such as a configuration or a pool size."""

import bisect
import itertools
from collections.abc import Iterable, Mapping

lazy import numpy as np

from userprio.core.periods import MAX_TIMESTAMP, Period
lazy from userprio.core.arrays import Ints


class Timeline[T]:
    """Values that each apply from their start time until the next start time.

    The first value also applies to all earlier time. Of several values with one start time, the last applies.
    """

    def __init__(self, entries: Iterable[tuple[int, T]] = ()) -> None:
        """Store `entries`, which are pairs of a start time and a value, sorted by start time."""
        self.start_times: list[int] = []
        self.values: list[T] = []
        for start_time, value in entries:
            self.start_times.append(start_time)
            self.values.append(value)

    def __len__(self) -> int:
        return len(self.values)

    def find_index(self, timestamp: float) -> int:
        """Return the index of the value that applies at `timestamp`, or 0 if the timeline is empty."""
        return max(0, bisect.bisect_right(self.start_times, timestamp) - 1)

    def find_indices(self, timestamps: Ints) -> Ints:
        """Return `find_index` of each element of `timestamps`."""
        return np.searchsorted(self.start_times[1:], timestamps, "right")

    def find_value(self, timestamp: float) -> T | None:
        """Return the value that applies at `timestamp`, or None if the timeline is empty."""
        return self.values[self.find_index(timestamp)] if self.values else None

    def split_period(self, period: Period) -> list[tuple[Period, T]]:
        """Split `period` at the start times, and return each non-empty subperiod with its value."""
        if not self.values:
            return []
        boundaries = [0, *self.start_times[1:], MAX_TIMESTAMP]
        subperiods = (Period(start, end).intersect(period) for start, end in itertools.pairwise(boundaries))
        return [
            (subperiod, value)
            for subperiod, value in zip(subperiods, self.values, strict=True)
            if subperiod.duration_seconds
        ]


def build_overlap_timeline[T](period_by_entry: Mapping[T, Period], period: Period) -> Timeline[tuple[T, ...]]:
    """Return the entries that apply at each time of `period`, in the order of `period_by_entry`."""
    entries = list(period_by_entry)
    toggled_indices_by_time: dict[int, list[int]] = {period.start: []}
    for index, entry_period in enumerate(period_by_entry.values()):
        overlap = entry_period.intersect(period)
        if overlap.duration_seconds:
            for timestamp in overlap:
                toggled_indices_by_time.setdefault(timestamp, []).append(index)
    active_indices: set[int] = set()
    changes = []
    for timestamp, toggled_indices in sorted(toggled_indices_by_time.items()):
        active_indices.symmetric_difference_update(toggled_indices)
        changes.append((timestamp, tuple(entries[index] for index in sorted(active_indices))))
    return Timeline(changes)
