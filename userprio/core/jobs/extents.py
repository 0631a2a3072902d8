"""Source extents: the time range and the statistics of one schedd's records in one history file, query or export.

Only the functions that take arrays load numpy, because an idle ingest imports this module.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

lazy import numpy as np

from userprio.core.periods import DAY, HOUR, MAX_TIMESTAMP
lazy from userprio.core.arrays import Floats, GroupBy, coalesce, find_unique
lazy from userprio.core.jobs.records import MAX_WALL_SECONDS, JobRecords

LEADING_RECORD_COUNT = 10
"""The number of records that date a source's start. One record can be written late, but rarely this many in a row."""

_MAX_RECORD_INTERVAL_FACTOR = 4
"""The longest pause between two sources that is not a gap, as a multiple of the median interval between records."""
_LATE_RECORD_PAUSE_FACTOR = 2
"""The longest pause after a late first record that is not a gap, as a multiple of the longest pause in either file."""
_MAX_RECORD_DELAY_SECONDS = 30 * DAY
"""A record that is written later than this after its end time is ignored when the schedd's start is determined."""
_MAX_OUT_OF_ORDER_FRACTION = 0.7
_FOREIGN_RECORD_RATIO = 20
"""A schedd is foreign to a source that has more than this many records for each record of the schedd."""
_TYPICAL_DURATION_QUANTILE = 0.99

_ROTATION_TOLERANCE_SECONDS = 2
_UTC_OFFSET_GRANULARITY_SECONDS = 900
_MAX_UTC_OFFSET_SECONDS = 14 * HOUR

_HISTOGRAM_BIN_WIDTHS = frozendict({120: 1, 2 * HOUR: 60, DAY: 600, 30 * DAY: HOUR, math.inf: DAY})
"""The bin width for durations up to each limit, both in seconds."""

type Histogram = Mapping[int, float]
"""The total weight for each duration, in seconds and rounded up to its bin."""


class SourceKind(StrEnum):
    """The kind of source that an extent describes. The values are stored.

    A history file or a schedd query has every job that left the queue within its extent, so only these reveal gaps.
    """

    FILE = "file"
    SCHEDD_QUERY = "schedd_query"
    EXPORT = "export"  # Exports and per-job files, which may hold any subset of the jobs.
    ACTIVE_JOBS = "active_jobs"  # Epochs and queue records, which cover no time.
    QUEUE_DUMP = "queue_dump"  # The time of a queue dump that was ingested together with the schedd's history.


class SourceExtent(NamedTuple):
    """The time range of one schedd's records in one source. A record's end time is when its job left the queue."""

    schedd_name: str
    source_name: str
    kind: str
    """A `SourceKind`."""
    record_count: int = 0
    leading_end_times: tuple[int, ...] = ()
    """The end times of the first `LEADING_RECORD_COUNT` records, in source order."""
    end_time: int = 0
    first_job_start_time: int = MAX_TIMESTAMP
    """The start time of the job that ended first among the leading records."""
    earliest_start_time: int = MAX_TIMESTAMP
    """The earliest start time of any job."""
    has_first_cluster: bool = False
    """Whether the source has a job of the schedd's cluster 1."""
    median_interval_seconds: int | None = None
    """The median time between consecutive records."""
    rotation_time: int | None = None
    """The local time in a rotated file's name, parsed as UTC. 0 if the name has none, and None if the file may grow."""
    rotation_utc_offsets: tuple[int, ...] = ()
    """The UTC offsets at `rotation_time` of the ingests that read the file, in seconds. Empty if they are unknown."""
    max_interval_seconds: int = 0
    """The longest time between consecutive records. In a history, those among the leading records are excluded."""

    @property
    def start_time(self) -> int:
        """The time from which the source has every job: the latest of `leading_end_times`."""
        return max(self.leading_end_times)

    @property
    def longest_pause_seconds(self) -> int:
        """The longest time between consecutive records, including the leading records of an export."""
        end_times = self.leading_end_times if self.kind == SourceKind.EXPORT else ()
        return max([self.max_interval_seconds, *(later - earlier for earlier, later in itertools.pairwise(end_times))])

    def align_start(self, end_times: Collection[int]) -> SourceExtent:
        """Return the extent with its start moved back to the earliest of `end_times` among its leading records.

        `end_times` are those of other extents. A source that has another's last record is contiguous with it.
        """
        shared_end_times = [
            end_time for end_time in self.leading_end_times if end_time in end_times and end_time < self.start_time
        ]
        if not shared_end_times:
            return self
        return self._replace(leading_end_times=(min(shared_end_times),) * len(self.leading_end_times))

    def replace_start(self, start_time: int) -> SourceExtent:
        """Return the extent with `start_time` as its start."""
        return self._replace(leading_end_times=(start_time,) * LEADING_RECORD_COUNT)

    def clamp_start_after(self, timestamp: int) -> SourceExtent:
        """Return the extent with its leading end times after `timestamp`, so that it cannot close a gap there."""
        return self._replace(
            leading_end_times=tuple(max(end_time, timestamp + 1) for end_time in self.leading_end_times)
        )

    def merge(self, other: SourceExtent) -> SourceExtent:
        """Return the extent of the union of two unordered sets of records, `self` and `other`.

        Both may describe the same records, so `record_count` is their maximum and not their sum.
        """
        earlier_extent = min(
            self, other, key=lambda extent: (min(extent.leading_end_times), extent.first_job_start_time)
        )
        return earlier_extent._replace(
            record_count=max(self.record_count, other.record_count),
            leading_end_times=tuple(sorted({*self.leading_end_times, *other.leading_end_times})[:LEADING_RECORD_COUNT]),
            end_time=max(self.end_time, other.end_time),
            earliest_start_time=min(self.earliest_start_time, other.earliest_start_time),
            has_first_cluster=self.has_first_cluster or other.has_first_cluster,
        )

    def is_continued_by(self, other: SourceExtent) -> bool:
        """Return whether the export `other` overlaps this one, and adds nothing to coverage but a later end."""
        return (
            self.leading_end_times[0] <= other.leading_end_times[0] <= self.end_time
            and self.start_time <= other.start_time
            and self.first_job_start_time <= other.first_job_start_time
            and self.earliest_start_time <= other.earliest_start_time
            and self.has_first_cluster >= other.has_first_cluster
            and self.max_interval_seconds == other.max_interval_seconds
        )

    def merge_rotation(self, other: SourceExtent) -> SourceExtent:
        """Return the extent with the combined rotation of itself and `other`, another read of the same records."""
        if other.rotation_time is None:
            return self
        if self.rotation_time is None or self.rotation_time < other.rotation_time:
            return self._replace(rotation_time=other.rotation_time, rotation_utc_offsets=other.rotation_utc_offsets)
        if self.rotation_time > other.rotation_time:
            return self
        is_offset_known = self.rotation_utc_offsets and other.rotation_utc_offsets
        utc_offsets = {*self.rotation_utc_offsets, *other.rotation_utc_offsets} if is_offset_known else ()
        return self._replace(rotation_utc_offsets=tuple(sorted(utc_offsets)))

    def find_first_end_time_after(self, timestamp: int) -> int:
        """Return the first of `leading_end_times` that is after `timestamp`, or `timestamp` if there is none."""
        return next((end_time for end_time in self.leading_end_times if end_time > timestamp), timestamp)

    def infer_utc_offset(self, next_extent: SourceExtent) -> int | None:
        """Return the UTC offset at which `rotation_time` is the time of the first record of `next_extent`, if any.

        HTCondor rotates a file just before it appends a record, so that record's end time is the rotation time.
        """
        difference_seconds = (self.rotation_time or 0) - next_extent.leading_end_times[0]
        utc_offset = round(difference_seconds / _UTC_OFFSET_GRANULARITY_SECONDS) * _UTC_OFFSET_GRANULARITY_SECONDS
        is_match = abs(difference_seconds - utc_offset) <= _ROTATION_TOLERANCE_SECONDS
        return utc_offset if is_match and abs(utc_offset) <= _MAX_UTC_OFFSET_SECONDS else None

    def is_contiguous_with(self, next_extent: SourceExtent, neighbor_utc_offsets: Sequence[int]) -> bool:
        """Return whether no job can have left the queue between this extent and `next_extent`.

        `neighbor_utc_offsets` are the offsets that are inferred from the nearest rotation on either side.
        """
        if next_extent.start_time <= self.end_time or (next_extent.has_first_cluster and not self.record_count):
            return True
        if self.rotation_time is not None and self._is_rotated_into(next_extent, neighbor_utc_offsets):
            return True
        pause_seconds = next_extent.find_first_end_time_after(self.end_time) - self.end_time
        return pause_seconds <= _MAX_RECORD_INTERVAL_FACTOR * (self.median_interval_seconds or 0)

    def _is_rotated_into(self, next_extent: SourceExtent, neighbor_utc_offsets: Sequence[int]) -> bool:
        """Return whether the first record of `next_extent` is the one that caused this file's rotation."""
        first_end_time, inferred_offset = next_extent.leading_end_times[0], self.infer_utc_offset(next_extent)
        if not self.rotation_utc_offsets:
            return inferred_offset is not None or first_end_time < self.end_time
        offset_counts = Counter([*self.rotation_utc_offsets, *neighbor_utc_offsets])
        if inferred_offset in offset_counts:
            return True
        if first_end_time >= self.end_time:
            # A wrong offset would make a timely record look late, so each offset needs two independent sources.
            offset_counts = Counter({offset: count for offset, count in offset_counts.items() if count > 1})
        rotation_time = max([self.end_time, *((self.rotation_time or 0) - offset for offset in offset_counts)])
        # A late record does not date its file, so the pause from the rotation to the next timely record decides.
        pause_seconds = next_extent.find_first_end_time_after(rotation_time) - rotation_time
        max_pause_seconds = _LATE_RECORD_PAUSE_FACTOR * max(self.max_interval_seconds, next_extent.max_interval_seconds)
        return first_end_time < rotation_time and pause_seconds <= max_pause_seconds


class JobDurations(NamedTuple):
    """Statistics of the time from first start to leaving the queue, over the jobs of a schedd."""

    typical_seconds: int = 0
    """The 99th percentile, weighted by slot time."""
    max_seconds: int = 0


def select_history_extents(extents: Iterable[SourceExtent]) -> list[SourceExtent]:
    """Return the `extents` that describe finished jobs."""
    return [extent for extent in extents if extent.kind not in (SourceKind.ACTIVE_JOBS, SourceKind.QUEUE_DUMP)]


def is_foreign_schedd(schedd_record_count: int, source_record_count: int) -> bool:
    """Return whether `schedd_record_count` is too small a part of `source_record_count` to be the schedd's history."""
    return _FOREIGN_RECORD_RATIO * schedd_record_count < source_record_count


def drop_foreign_extents(extents: Sequence[SourceExtent]) -> list[SourceExtent]:
    """Return `extents` without those of a schedd that has only a few records in another schedd's file.

    A submitter can edit GlobalJobId, so such records must not extend coverage. But a file may also be several
    concatenated histories. So a foreign extent counts as an export if it has at least `LEADING_RECORD_COUNT` records
    and its schedd has no other history.
    """
    record_counts_by_source = Counter[str]()
    for extent in extents:
        record_counts_by_source[extent.source_name] += extent.record_count
    trusted_extents: list[SourceExtent] = []
    foreign_extents: list[SourceExtent] = []
    for extent in extents:
        source_record_count = record_counts_by_source[extent.source_name]
        if extent.kind == SourceKind.FILE and is_foreign_schedd(extent.record_count, source_record_count):
            foreign_extents.append(extent)
        else:
            trusted_extents.append(extent)
    schedds_with_history = {extent.schedd_name for extent in select_history_extents(trusted_extents)}
    return trusted_extents + [
        extent._replace(kind=SourceKind.EXPORT)
        for extent in foreign_extents
        if extent.schedd_name not in schedds_with_history and extent.record_count >= LEADING_RECORD_COUNT
    ]


def build_histogram(duration_seconds: Floats, weights: Floats) -> Counter[int]:
    """Return the sum of `weights` for each bin of `duration_seconds`."""
    bin_widths = np.select(
        [duration_seconds <= max_seconds for max_seconds in _HISTOGRAM_BIN_WIDTHS], list(_HISTOGRAM_BIN_WIDTHS.values())
    )
    bin_seconds, bin_indices = np.unique(np.ceil(duration_seconds / bin_widths) * bin_widths, return_inverse=True)
    bin_weights = GroupBy(bin_indices, len(bin_seconds)).sum(weights)
    return Counter(dict(zip(bin_seconds.astype(int).tolist(), bin_weights.tolist(), strict=True)))


def _compute_quantile(histogram: Histogram, quantile: float) -> int | None:
    """Return the first bin of `histogram` at which the cumulative weight reaches `quantile`, or None if it is empty."""
    remaining_weight = quantile * sum(histogram.values())
    for bin_seconds in sorted(histogram):
        remaining_weight -= histogram[bin_seconds]
        if remaining_weight <= 0:
            return bin_seconds
    return None


def compute_job_durations(duration_histogram: Histogram) -> JobDurations:
    """Return the statistics of `duration_histogram`, whose weights are slot time."""
    return JobDurations(
        typical_seconds=_compute_quantile(duration_histogram, _TYPICAL_DURATION_QUANTILE) or 0,
        max_seconds=max(duration_histogram, default=0),
    )


def extend_source_extent(
    extent: SourceExtent, interval_histogram: Histogram, records: JobRecords
) -> tuple[SourceExtent, Histogram]:
    """Return `extent` and `interval_histogram`, updated with the source's next `records`.

    `interval_histogram` counts the intervals between consecutive records.
    """
    end_times, start_times = records.record_time, _compute_first_start_times(records)
    previous_max_end_times = np.maximum.accumulate(np.concatenate([[extent.end_time or end_times[0]], end_times[:-1]]))
    interval_seconds = end_times - previous_max_end_times  # Negative for a late record.
    if extent.kind == SourceKind.FILE and not extent.record_count and _is_out_of_order(interval_seconds):
        extent = extent._replace(kind=SourceKind.EXPORT)

    if extent.kind in (SourceKind.EXPORT, SourceKind.ACTIVE_JOBS):
        earliest_end_times = find_unique(end_times)[:LEADING_RECORD_COUNT].astype(int).tolist()
        leading_end_times = sorted({*extent.leading_end_times, *earliest_end_times})
        is_leading = is_timely = np.ones(len(end_times), bool)
    else:
        leading_end_times = [*extent.leading_end_times, *end_times[:LEADING_RECORD_COUNT].astype(int).tolist()]
        is_timely = interval_seconds > -_MAX_RECORD_DELAY_SECONDS
        is_leading = is_timely & (np.arange(len(end_times)) < LEADING_RECORD_COUNT - extent.record_count)
        # A source's first record has no interval, and neither has a late record.
        sample_seconds = interval_seconds if extent.record_count else interval_seconds[1:]
        sample_seconds = sample_seconds[sample_seconds >= 0]
        interval_histogram = Counter(interval_histogram) + build_histogram(sample_seconds, np.ones(len(sample_seconds)))
        # An interval among the leading records may be only the delay of a late record.
        later_interval_seconds = interval_seconds[max(LEADING_RECORD_COUNT - extent.record_count, 0) :]
        extent = extent._replace(
            max_interval_seconds=int(later_interval_seconds.max(initial=extent.max_interval_seconds))
        )

    batch_first_end_time = end_times.min(where=is_leading, initial=MAX_TIMESTAMP)
    batch_first_start_time = start_times.min(
        where=is_leading & (end_times == batch_first_end_time), initial=MAX_TIMESTAMP
    )
    _, first_job_start_time = min(
        (batch_first_end_time, batch_first_start_time),
        (min(extent.leading_end_times, default=MAX_TIMESTAMP), extent.first_job_start_time),
    )
    updated_extent = extent._replace(
        record_count=extent.record_count + records.row_count,
        leading_end_times=tuple(leading_end_times[:LEADING_RECORD_COUNT]),
        end_time=max(extent.end_time, int(end_times.max())),
        first_job_start_time=int(first_job_start_time),
        earliest_start_time=int(start_times.min(where=is_timely, initial=extent.earliest_start_time)),
        has_first_cluster=extent.has_first_cluster or bool((records.cluster_id == 1).any()),
        median_interval_seconds=_compute_quantile(interval_histogram, 0.5),
        rotation_time=None,  # The source has grown, so a file that looked like its rotation was only a copy.
        rotation_utc_offsets=(),
    )
    return updated_extent, interval_histogram


def compute_max_interval(end_time_batches: list[Floats]) -> int:
    """Return the longest time between consecutive values of `end_time_batches`, which may be in any order."""
    return int(np.diff(np.sort(np.concatenate(end_time_batches))).max(initial=0))


def _is_out_of_order(interval_seconds: Floats) -> bool:
    """Return whether most `interval_seconds` are negative, which means that a tool wrote the file, not the schedd."""
    return len(interval_seconds) >= LEADING_RECORD_COUNT and bool(
        np.mean(interval_seconds < 0) > _MAX_OUT_OF_ORDER_FRACTION
    )


def _compute_first_start_times(records: JobRecords) -> Floats:
    """Return the first start time of each record's job, or its end time if it never ran."""
    reported_start_times = np.maximum(
        coalesce(records.first_start_time, records.current_start_time), coalesce(records.submit_time, 0)
    )
    end_times = records.record_time
    return coalesce(reported_start_times, end_times).clip(end_times - MAX_WALL_SECONDS, end_times)
