"""The accountant's arithmetic: usage deltas from its cumulative counters, and real priority from usage intervals."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from userprio.core.accountant.snapshot import MIN_REAL_PRIORITY
from userprio.core.arrays import Floats, Ints
from userprio.core.periods import HOUR, TimeZone, format_time

type WeightedIntervalMatrix = NDArray[np.float64]
"""One row for each usage interval, with the columns start time, end time and slot weight."""


class WeightedIntervals(NamedTuple):
    """A column table of usage intervals: who used which slot weight, and when."""

    owner_id: Ints
    """The id of an account or of a submitter."""
    start_time: Floats
    end_time: Floats
    slot_weight: Floats


EMPTY_INTERVAL_MATRIX: WeightedIntervalMatrix = np.empty((0, 3))
EMPTY_WEIGHTED_INTERVALS = WeightedIntervals(np.empty(0, np.int64), np.empty(0), np.empty(0), np.empty(0))


@dataclass(slots=True)
class _CounterReading:
    usage_seconds: float
    begin_usage_time: int
    """BeginUsageTime, or 0 if that was never set."""

    def is_reset_after(self, previous_reading: _CounterReading) -> bool:
        """Return whether the counter was reset between `previous_reading` and this reading."""
        if self.begin_usage_time <= previous_reading.begin_usage_time:
            return False
        # A reset advances BeginUsageTime, but so does the first usage if the attribute was never set.
        return previous_reading.begin_usage_time != 0 or self.usage_seconds < previous_reading.usage_seconds


class CounterTracker:
    """Converts successive readings of each submitter's usage counter into deltas.

    A counter only increases, except through a reset, a deletion or an edit. `initial_readings` maps each submitter to
    its usage seconds (None if it is deleted) and its BeginUsageTime. `data_start_time` is the start of the stored data.
    `zone` is that of the times in warnings.
    """

    def __init__(
        self,
        initial_readings: Mapping[str, tuple[float | None, int | None]],
        data_start_time: int,
        first_complete_snapshot_time: int | None,
        zone: TimeZone = None,
    ) -> None:
        self._zone = zone
        self._last_readings = {
            submitter: _CounterReading(usage_seconds, begin_usage_time or 0)
            for submitter, (usage_seconds, begin_usage_time) in initial_readings.items()
            if usage_seconds is not None
        }
        self._deleted_submitters = initial_readings.keys() - self._last_readings.keys()
        self._data_start_time = data_start_time
        self._first_complete_snapshot_time = first_complete_snapshot_time
        self._usage_seconds_before_reset: dict[tuple[str, int], float] = {}
        """The last value of each counter that was reset, by submitter and BeginUsageTime."""
        self.decreases: list[str] = []
        """A warning for each decrease that no reset explains."""
        self.reset_count = 0

    def compute_delta(
        self, timestamp: int, submitter: str, is_edited: bool, usage_seconds: float | None, begin_usage_time: int | None
    ) -> float:
        """Record a reading of `submitter` at `timestamp`, and return the usage seconds since its previous reading.

        `usage_seconds` is None if the submitter was deleted. A reading that `is_edited` counts as no usage.
        """
        if usage_seconds is None:
            self._last_readings.pop(submitter, None)
            self._deleted_submitters.add(submitter)
            return 0.0
        previous_reading = self._last_readings.get(submitter)
        reading = self._last_readings[submitter] = _CounterReading(usage_seconds, begin_usage_time or 0)
        if is_edited:
            return 0.0
        if previous_reading is None:
            return usage_seconds if self._is_new_submitter(timestamp, submitter, reading) else 0.0
        previous_seconds = previous_reading.usage_seconds
        if reading.is_reset_after(previous_reading):
            self.reset_count += 1
            self._usage_seconds_before_reset[submitter, previous_reading.begin_usage_time] = previous_seconds
            return usage_seconds
        if 0 < reading.begin_usage_time < previous_reading.begin_usage_time and usage_seconds > previous_seconds:
            return self._compute_failback_delta(timestamp, submitter, reading)
        if usage_seconds < previous_seconds:
            self.decreases.append(
                f"the usage of {submitter} fell by {(previous_seconds - usage_seconds) / HOUR:,.2f} hours "
                f"at {format_time(timestamp, self._zone)} with no reset; that interval is counted as 0"
            )
            return 0.0
        return usage_seconds - previous_seconds

    def _is_new_submitter(self, timestamp: int, submitter: str, first_reading: _CounterReading) -> bool:
        """Return whether all usage in `first_reading` accrued within the stored data."""
        # A submitter that is absent from a complete snapshot did not exist, but a partial snapshot may omit any.
        is_after_complete_snapshot = (
            self._first_complete_snapshot_time is not None and self._first_complete_snapshot_time < timestamp
        )
        return (
            is_after_complete_snapshot
            or submitter in self._deleted_submitters
            or first_reading.begin_usage_time > self._data_start_time
        )

    def _compute_failback_delta(self, timestamp: int, submitter: str, reading: _CounterReading) -> float:
        """Return the delta of an old counter that reappears after a failover to an empty accountant and back."""
        counter_key = submitter, reading.begin_usage_time
        if counter_key in self._usage_seconds_before_reset:
            return max(0.0, reading.usage_seconds - self._usage_seconds_before_reset.pop(counter_key))
        self.decreases.append(
            f"the BeginUsageTime of {submitter} decreased at {format_time(timestamp, self._zone)}, "
            "as when an older accountant is restored; that interval is counted as 0"
        )
        return 0.0


def compute_decayed_priority(
    usage_intervals: WeightedIntervalMatrix,
    half_life_seconds: float,
    timestamp: float,
    initial_time: float = -np.inf,
    initial_priority: float = MIN_REAL_PRIORITY,
) -> float:
    """Return the real priority at `timestamp`, given `usage_intervals` and `initial_priority` at `initial_time`.

    The priority decays exponentially towards the slot weight in use, and is clamped at `MIN_REAL_PRIORITY`. Whenever
    the clamp applies, earlier usage has no further effect. The result is therefore the maximum of the unclamped values
    that a restart from the minimum would give, over all times at which the usage changes.
    """
    start_times, end_times, slot_weights = usage_intervals.T
    change_times = np.concatenate([[initial_time], start_times, end_times, [timestamp]]).clip(initial_time, timestamp)
    weight_deltas = np.concatenate([[0.0], slot_weights, -slot_weights, [0.0]])
    sort_order = change_times.argsort(kind="stable")
    decay_factors = np.exp2((change_times[sort_order] - timestamp) / half_life_seconds)
    weights_in_use = weight_deltas[sort_order[:-1]].cumsum()
    interval_contributions = (weights_in_use - MIN_REAL_PRIORITY) * (decay_factors[1:] - decay_factors[:-1])
    suffix_sums = interval_contributions[::-1].cumsum()
    suffix_sums[-1] += (initial_priority - MIN_REAL_PRIORITY) * decay_factors[0]
    return MIN_REAL_PRIORITY + max(0.0, float(suffix_sums.max()))
