"""Coverage: the times for which every job of a schedd is stored.

Ingest stores a `SourceExtent` for each history file or schedd query. Gaps and coverage are computed from the set of
extents, and do not depend on the order of ingestion. docs/coverage.md describes the rules for users.
"""

import bisect
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from userprio.core.jobs.extents import JobDurations, SourceExtent, SourceKind, select_history_extents
from userprio.core.periods import ALL_TIME, DAY, MAX_TIMESTAMP, Period, intersect_periods, merge_periods

_MAX_QUEUE_DUMP_DELAY_SECONDS = DAY
"""A queue dump that is taken up to this long after the newest record extends coverage, even on a busy schedd."""


class ScheddCoverage(NamedTuple):
    """The coverage of one schedd."""

    schedd_name: str
    first_job_start_time: int
    latest_data_time: int
    """The time of the newest record or of the last queue read, whichever is later."""
    covered_period: Period
    """The range of the stored history, including `gaps`. Empty if no history is stored."""
    gaps: list[Period]
    """The periods in which jobs left the queue without being ingested."""
    missing_periods: list[Period]
    """The periods in which jobs that are not stored may have run."""
    active_period: Period
    """The period in which the schedd existed according to the site file, by default all time."""
    queue_read_time: int | None
    job_durations: JobDurations
    is_flocked_in: bool = False
    """Whether the schedd belongs to another pool. It can then be queried only while it has jobs for ours."""
    is_unread: bool = False
    """Whether the collector lists the schedd as one of this pool, but none of its jobs or history was ever read."""
    advertised_submitters: Sequence[str] = ()
    """For a schedd with no stored history, the names in its submitter ads. Their groups have jobs on it."""

    def can_usage_increase(self, period: Period) -> bool:
        """Return whether a job that ran in `period` may be unrecorded because it was still running at the last read."""
        if self.is_unread:
            return False
        is_queue_current = (self.queue_read_time or 0) >= min(period.end, self.active_period.end) - 1
        if is_queue_current or not period.intersect(self.active_period).duration_seconds:
            return False
        return (
            self.latest_data_time < self.active_period.end
            and self.latest_data_time - period.end < self.job_durations.max_seconds
        )


class PoolCoverage(NamedTuple):
    """The coverage of all schedds of a pool."""

    schedds: list[ScheddCoverage]

    @property
    def latest_data_time(self) -> int:
        """The greatest `latest_data_time` of any schedd, or 0 if there is no schedd."""
        return max((schedd.latest_data_time for schedd in self.schedds), default=0)

    @property
    def covered_period(self) -> Period:
        """The period from the start of any schedd's first job to the last covered time."""
        start_time = min((schedd.first_job_start_time for schedd in self.schedds), default=MAX_TIMESTAMP)
        end_time = max((schedd.covered_period.end for schedd in self.schedds), default=0)
        return Period(start_time, end_time or self.latest_data_time)

    def find_unread_schedds(self, now: int) -> list[ScheddCoverage]:
        """Return the schedds that the collector lists, that were never read, and that are not retired at `now`."""
        return [schedd for schedd in self.schedds if schedd.is_unread and now < schedd.active_period.end]

    def find_missing_periods(self, schedd_names: Collection[str]) -> list[Period]:
        """Return the periods in which any of `schedd_names` is missing.

        If `schedd_names` matches no schedd, return the periods in which some schedd is missing and none is covered.
        """
        selected_schedds = [schedd for schedd in self.schedds if schedd.schedd_name in schedd_names]
        if selected_schedds:
            return _merge_missing_periods(selected_schedds)
        uncovered_periods = ALL_TIME.subtract(_merge_covered_periods(self.schedds))
        return intersect_periods(_merge_missing_periods(self.schedds), uncovered_periods)

    def find_pool_missing_periods(self) -> list[Period]:
        """Return the periods in which any schedd is missing."""
        return self.find_missing_periods({schedd.schedd_name for schedd in self.schedds})

    def is_schedd_stale(self, schedd: ScheddCoverage, period: Period) -> bool:
        """Return whether `schedd` is missing for more than a day of `period` in which another schedd is covered."""
        other_schedds = [other_schedd for other_schedd in self.schedds if other_schedd is not schedd]
        stale_periods = intersect_periods(schedd.missing_periods, _merge_covered_periods(other_schedds))
        return sum(subperiod.duration_seconds for subperiod in intersect_periods(stale_periods, [period])) > DAY


def _merge_missing_periods(schedds: Iterable[ScheddCoverage]) -> list[Period]:
    return merge_periods(period for schedd in schedds for period in schedd.missing_periods)


def _merge_covered_periods(schedds: Iterable[ScheddCoverage]) -> list[Period]:
    return merge_periods(
        period
        for schedd in schedds
        for period in schedd.covered_period.intersect(schedd.active_period).subtract(schedd.missing_periods)
    )


def compute_coverage(
    schedd_name: str,
    extents: Collection[SourceExtent],
    *,
    queue_read_time: int | None = None,
    history_read_time: int | None = None,
    is_new: bool = False,
    is_flocked_in: bool = False,
    job_durations: JobDurations,
    active_period: Period = ALL_TIME,
) -> ScheddCoverage:
    """Return the coverage of `schedd_name` by its `extents`.

    `history_read_time` is the last time that the live queue and the history were read together. `is_new` means that
    the schedd is known to have no history before its extents.
    """
    history_extents = select_history_extents(extents)
    all_gaps, unexported_periods = find_history_gaps(history_extents), _find_unexported_periods(history_extents)
    if history_extents:
        oldest_extent = min(history_extents, key=lambda extent: (extent.start_time, not extent.has_first_cluster))
        is_new = is_new or oldest_extent.has_first_cluster
        end_time = max(history_read_time or 0, _find_history_end_time(extents, all_gaps + unexported_periods))
        if is_new:
            first_job_start_time = min(extent.earliest_start_time for extent in history_extents)
            covered_period = Period(first_job_start_time, end_time)
        else:
            first_job_start_time = min(extent.first_job_start_time for extent in history_extents)
            covered_period = Period(oldest_extent.start_time, end_time)
    else:
        first_job_start_time = min(
            [history_read_time or MAX_TIMESTAMP, *(extent.earliest_start_time for extent in extents)]
        )
        covered_period = Period(first_job_start_time, history_read_time) if history_read_time else Period(0, 0)
    gaps = [gap for gap in all_gaps if gap.intersect(active_period).duration_seconds]
    missing_periods = _compute_missing_periods(
        covered_period, gaps + unexported_periods, job_durations, is_new, is_flocked_in
    )
    return ScheddCoverage(
        schedd_name=schedd_name,
        first_job_start_time=first_job_start_time,
        latest_data_time=max([queue_read_time or 0, *(extent.end_time for extent in extents)]),
        covered_period=covered_period,
        gaps=gaps,
        missing_periods=intersect_periods(missing_periods, [active_period]),
        active_period=active_period,
        queue_read_time=queue_read_time,
        job_durations=job_durations,
        is_flocked_in=is_flocked_in,
    )


def build_unread_coverage(schedd_name: str, submitters: Sequence[str], active_period: Period) -> ScheddCoverage:
    """Return the coverage of a schedd that only the collector lists. Without `submitters`, no job is missing."""
    coverage = compute_coverage(schedd_name, [], job_durations=JobDurations(), active_period=active_period)
    return coverage._replace(
        missing_periods=coverage.missing_periods if submitters else [], is_unread=True, advertised_submitters=submitters
    )


def _find_history_end_time(extents: Collection[SourceExtent], unread_periods: list[Period]) -> int:
    """Return the time of the newest record, or of the latest queue dump that follows it after a plausible pause."""
    history_extents = select_history_extents(extents)
    end_time = max(extent.end_time for extent in history_extents)
    dump_times = [extent.end_time for extent in extents if extent.kind == SourceKind.QUEUE_DUMP]
    if not dump_times:
        return end_time
    max_delay_seconds = _compute_max_dump_delay(history_extents, unread_periods)
    return max([end_time, *(dump_time for dump_time in dump_times if dump_time - end_time <= max_delay_seconds)])


def _compute_max_dump_delay(extents: list[SourceExtent], unread_periods: list[Period]) -> int:
    """Return the longest pause between the records of `extents` outside `unread_periods`, and at least a day."""
    pauses: list[Period] = []
    latest_end_time = min(extents, key=_get_sort_key).leading_end_times[0]
    for extent in sorted(extents, key=_get_sort_key):
        for end_time in extent.leading_end_times:
            if end_time > latest_end_time:
                pauses.append(Period(latest_end_time, end_time))
                latest_end_time = end_time
        latest_end_time = max(latest_end_time, extent.end_time)
    long_pauses = [
        pause.duration_seconds
        for pause in pauses
        if pause.duration_seconds > _MAX_QUEUE_DUMP_DELAY_SECONDS and not intersect_periods([pause], unread_periods)
    ]
    return max([_MAX_QUEUE_DUMP_DELAY_SECONDS, *long_pauses, *(extent.max_interval_seconds for extent in extents)])


def _find_unexported_periods(extents: list[SourceExtent]) -> list[Period]:
    """Return the periods between an export and the next source that exceed the longest pause within either."""
    if not any(extent.kind == SourceKind.EXPORT for extent in extents):
        return []
    covered_periods: list[Period] = []
    history_periods: list[Period] = []
    pause_periods: list[Period] = []
    for extent in extents:
        is_export, pause_seconds = extent.kind == SourceKind.EXPORT, extent.longest_pause_seconds
        period = Period(min(extent.leading_end_times), extent.end_time)
        (covered_periods if is_export else history_periods).append(period)
        pause_periods.append(Period(period.start - pause_seconds, period.end + pause_seconds))
    if history_periods:  # `find_history_gaps` decides about the time between these.
        covered_periods.append(Period(min(history_periods).start, max(period.end for period in history_periods)))
    # A period is short enough if one of `pause_periods` contains it. The running maximum finds that in one lookup.
    pause_periods.sort()
    pause_starts = [period.start for period in pause_periods]
    max_pause_ends = list(itertools.accumulate((period.end for period in pause_periods), max))
    covered_periods.sort()
    max_covered_ends = itertools.accumulate((period.end for period in covered_periods), max)
    return [
        Period(end_time, next_period.start)
        for end_time, next_period in zip(max_covered_ends, covered_periods[1:], strict=False)
        if end_time < next_period.start
        and max_pause_ends[bisect.bisect_right(pause_starts, end_time) - 1] < next_period.start
    ]


def _compute_missing_periods(
    covered_period: Period, gaps: list[Period], job_durations: JobDurations, is_new: bool, is_flocked_in: bool
) -> list[Period]:
    """Return the periods before, inside and after `covered_period` in which jobs that are not stored may have run."""
    # A job that left the queue during a gap was running before the gap.
    missing_periods = [Period(gap.start - job_durations.typical_seconds, gap.end) for gap in gaps]
    if not is_new:
        missing_periods.append(Period(0, covered_period.start))
    # A schedd of another pool leaves the collector when it has no jobs for ours, so it is not missing afterwards.
    if not (is_flocked_in and covered_period.end > 0):
        missing_periods.append(Period(covered_period.end, MAX_TIMESTAMP))
    return merge_periods(missing_periods)


def find_history_gaps(extents: Collection[SourceExtent]) -> list[Period]:
    """Return the periods between one schedd's `extents` in which jobs left the queue without being ingested."""
    query_extents = [extent for extent in extents if extent.kind == SourceKind.SCHEDD_QUERY]
    query_end_times = {extent.end_time for extent in query_extents}
    file_extents = [extent.align_start(query_end_times) for extent in extents if extent.kind == SourceKind.FILE]
    successions = list(_iter_successions(query_extents + file_extents))
    rotation_offsets = _RotationOffsets(successions)
    covered_periods: list[Period] = []
    for predecessors, extent in successions:
        predecessor_end_times = [
            predecessor.end_time
            for predecessor in predecessors
            if predecessor.is_contiguous_with(extent, rotation_offsets.find_neighbor_offsets(predecessor))
        ]
        covered_periods.append(Period(min([extent.start_time, *predecessor_end_times]), extent.end_time))
    if not covered_periods:
        return []
    history_period = Period(min(covered_periods).start, max(period.end for period in covered_periods))
    return history_period.subtract(covered_periods)


class _Succession(NamedTuple):
    """An extent, and the earlier extents of each kind that end last."""

    predecessors: list[SourceExtent]
    extent: SourceExtent


def _iter_successions(extents: list[SourceExtent]) -> Iterator[_Succession]:
    """Yield each of `extents` in chronological order, with its predecessors."""
    latest_extents_by_kind: dict[str, list[SourceExtent]] = {SourceKind.FILE: [], SourceKind.SCHEDD_QUERY: []}
    for extent in sorted(extents, key=_get_sort_key):
        yield _Succession(list(itertools.chain(*latest_extents_by_kind.values())), extent)
        latest_extents_by_kind[extent.kind] = _select_latest_extents([*latest_extents_by_kind[extent.kind], extent])


class _RotationOffsets:
    """The UTC offsets at which the names of one schedd's rotations match the first record of the next file."""

    def __init__(self, successions: list[_Succession]) -> None:
        self._offset_by_rotation_time: dict[int, int] = {}
        for predecessors, extent in successions:
            for predecessor in predecessors:
                if predecessor.rotation_time and predecessor.end_time <= extent.leading_end_times[0]:
                    utc_offset = predecessor.infer_utc_offset(extent)
                    if utc_offset is not None:
                        self._offset_by_rotation_time.setdefault(predecessor.rotation_time, utc_offset)
        self._rotation_times = sorted(self._offset_by_rotation_time)

    def find_neighbor_offsets(self, extent: SourceExtent) -> list[int]:
        """Return the offsets of the nearest matching rotation before that of `extent`, and of the nearest after it."""
        rotation_times = self._rotation_times
        lower_index = bisect.bisect_left(rotation_times, extent.rotation_time or 0)
        upper_index = bisect.bisect_right(rotation_times, extent.rotation_time or 0)
        neighbor_times = [
            *rotation_times[max(lower_index - 1, 0) : lower_index],
            *rotation_times[upper_index : upper_index + 1],
        ]
        return [self._offset_by_rotation_time[rotation_time] for rotation_time in neighbor_times]


def _get_sort_key(extent: SourceExtent) -> tuple[int, int, int, str]:
    # A short file may start and end in the same second as the next file. Only its first record is then earlier.
    return extent.start_time, extent.end_time, extent.leading_end_times[0], extent.source_name


def _select_latest_extents(extents: list[SourceExtent]) -> list[SourceExtent]:
    """Return the `extents` with the latest end time.

    Several can end with the same record, such as a rotated file and a partial copy of it. Any of them may be the one
    that is contiguous with the next extent.
    """
    latest_end_time = max(extent.end_time for extent in extents)
    return [extent for extent in extents if extent.end_time == latest_end_time]
