"""Conversion of job records to usage spans: intervals in which a job used resources at a constant rate.

`compute_spans` is the entry point, and its docstring describes the algorithm.
"""

from typing import NamedTuple

import numpy as np

from userprio.core.arrays import (
    UNKNOWN,
    Floats,
    GroupBy,
    Ints,
    Mask,
    coalesce,
    concat_tables,
    divide_or_default,
    is_group_end,
    is_group_start,
    is_known,
    is_unknown,
    keep_where,
    take_rows,
)
from userprio.core.jobs.records import JobRecords, RecordFlag, RecordKind
from userprio.core.jobs.runs import JobRuns, JobTotals, compute_job_totals, find_known_runs, is_routed_original

MS_PER_SECOND = 1000
MS_PER_HOUR = 3_600_000
MB_SECONDS_PER_GB_HOUR = 1024 * 3600

_ROUNDING_TOLERANCE_MS = 1e-3
"""Added before rounding down, because a floating-point product can be slightly below an exact integer."""


class UsageTotals(NamedTuple):
    """Usage quantities that are additive across jobs, groups and time. The order of the fields is stored.

    The values are integers, so that a sum does not depend on order or grouping. They are held in doubles, so that no
    sum overflows.
    """

    slot_ms: Floats
    wall_ms: Floats
    job_count: Floats
    core_ms: Floats
    gpu_ms: Floats
    memory_mb_seconds: Floats
    wasted_slot_ms: Floats
    """Slot time that was not committed. The other `wasted_*` totals are the same fraction of their resource."""
    wasted_wall_ms: Floats
    wasted_core_ms: Floats
    wasted_gpu_ms: Floats
    wasted_memory_mb_seconds: Floats
    failed_slot_ms: Floats
    """Slot time of jobs that ended with a signal or a nonzero exit code."""
    failed_wall_ms: Floats
    peak_memory_mb_seconds: Floats
    """Peak memory times wall time, where both the peak and the slot's memory are known."""
    memory_with_peak_mb_seconds: Floats
    """The part of `memory_mb_seconds` whose peak memory is known."""
    cpu_ms: Floats
    cpu_unknown_ms: Floats
    """Core time whose CPU time is unknown."""
    gpu_unknown_ms: Floats
    """Wall time whose GPU count is unknown."""
    memory_unknown_ms: Floats
    """Wall time whose memory is unknown."""
    wasted_unknown_ms: Floats
    """Wall time whose committed time is unknown."""
    outcome_unknown_ms: Floats
    """Wall time of jobs whose status is unknown."""

    @classmethod
    def from_slot_ms(cls, slot_ms: Floats) -> UsageTotals:
        """Return totals with `slot_ms`, and zero in every other field."""
        zero_totals = cls(*np.zeros((len(cls._fields), len(slot_ms))))
        return zero_totals._replace(slot_ms=slot_ms)

    def to_unweighted(self) -> UsageTotals:
        """Return the totals with a weight of 1 for every slot, as when NEGOTIATOR_USE_SLOT_WEIGHTS is false."""
        return self._replace(
            slot_ms=self.wall_ms, wasted_slot_ms=self.wasted_wall_ms, failed_slot_ms=self.failed_wall_ms
        )


class UsageSpans(NamedTuple):
    """Usage at a constant rate from `start_time` to `end_time`. Only `job_count` applies at the instant `end_time`."""

    job_index: Ints
    account_record_index: Ints
    """The row of the record that gives the span's account and resources."""
    account_id: Floats
    attribute_set_id: Floats
    job_attribute_set_id: Floats
    """The kept attributes of the job's final record, which supply those that an earlier run lacks."""
    start_time: Floats
    end_time: Floats
    is_run: Mask
    """True for a known run. False for an unattributed interval, and for a span that only counts its job."""
    is_running: Mask
    """Whether the span is the last run of a job whose final record shows it running."""
    totals_matrix: Floats
    """One row for each field of `UsageTotals`, and one column for each span."""

    @property
    def totals(self) -> UsageTotals:
        """The rows of `totals_matrix` by name."""
        return UsageTotals(*self.totals_matrix)


class JobUsage(NamedTuple):
    """The result of `compute_spans`. Every field but `spans` has one value for each job."""

    spans: UsageSpans
    final_record_index: Ints
    """The row of the record that reports the job's totals."""
    start_time: Floats
    """The start of the job's first span, or the job's first start if that is earlier."""
    end_time: Floats
    """The cutoff time: the time up to which the records describe the job."""
    doubt_reason: Floats
    """A `DoubtReason`, or NaN if the job is valid."""


class _RunSegments(NamedTuple):
    """Known runs and unattributed intervals, each with its unrounded share of its job's totals."""

    job_index: Ints
    account_record_index: Ints
    start_time: Floats
    end_time: Floats
    wall_seconds: Floats
    slot_seconds: Floats
    is_run: Mask
    is_last_run: Mask


def compute_spans(records: JobRecords) -> JobUsage:
    """Return when each job in `records` used how much, and on which account.

    `records` must be in the order that `merge_job_records` returns. A job ad reports cumulative totals for all runs of
    the job, but the dates of only the latest run. Earlier runs are known only if an epoch or a queue record describes
    them. So the totals determine how much a job is charged, and the known runs determine when:

    1. Take each job's last record as its final record, which reports its totals. The job's cutoff time is the time of
       that record, or a later time at which the queue showed the job running.
    2. Find the known runs: one for each distinct start time in the job's records (`find_known_runs`).
    3. Validate the reported totals against the runs and dates (`compute_job_totals`). The job is charged its reported
       totals, unless they are implausible or less than the known runs add up to. It is then charged its known runs.
    4. Distribute the charged totals over segments. Each known run gets its own duration (`_build_run_segments`). The
       remainder is unattributed, and is spread over the time outside the runs (`_build_unattributed_intervals`).
    5. Round the segments to milliseconds, so that they add up exactly to the charged totals (`_round_segments_to_ms`).
    6. Derive core, GPU, memory and wasted time for each segment, and count each job at the time that it left the queue
       (`_build_spans`).

    Example: a job on a slot of weight 1 first starts at 0:00, runs for the last time from 4:00 to 5:00, and reports
    2.5 hours. Its history record alone gives two spans: 1 hour in the known run, and 1.5 unattributed hours spread
    over 0:00 to 4:00. If an epoch adds a run from 0:00 to 1:00, only 0.5 hours remain to spread, over 1:00 to 4:00.

    A job's spans depend only on its own records, never on the other jobs in `records`. Spans are not stored: to update
    the aggregates, the store recomputes a job's previous spans and subtracts them.
    """
    # Step 1.
    job_indices = records.compute_job_indices()
    is_final_record = is_group_end(job_indices)
    final_rows = np.flatnonzero(is_final_record)
    final_records = take_rows(records, final_rows)
    has_own_dates = records.flag != RecordFlag.ROUTED  # The job router overwrites the dates with those of the copy.
    last_running_time = GroupBy(job_indices, final_records.row_count).max(
        keep_where(records.record_time, (records.kind == RecordKind.RUNNING) & has_own_dates)
    )
    cutoff_time = np.fmax(final_records.record_time, last_running_time)

    # Step 2. A routed original has no known runs. A final record that fails `is_routed_original` is used as usual.
    is_routed = is_routed_original(final_records)
    is_run_evidence = ~is_routed[job_indices] & (is_final_record | has_own_dates)
    runs = find_known_runs(records, job_indices, is_run_evidence, cutoff_time)

    # Step 3.
    run_node_count = records.node_count[runs.account_record_index]
    run_slot_weight = records.slot_weight[runs.account_record_index]
    totals = compute_job_totals(final_records, cutoff_time, is_routed, runs, run_node_count, run_slot_weight)

    # Steps 4 to 6.
    segments = concat_tables(
        [
            _build_unattributed_intervals(final_records, final_rows, cutoff_time, runs, totals),
            _build_run_segments(runs, run_node_count, run_slot_weight, totals),
        ]
    )
    wall_ms, slot_ms = _round_segments_to_ms(segments, totals)
    spans = _build_spans(records, final_records, final_rows, segments, wall_ms, slot_ms)

    has_dated_usage = is_known(final_records.first_start_time) & (totals.wall_seconds > 0)
    start_time = np.fmin(
        GroupBy(spans.job_index, final_records.row_count).min(spans.start_time),
        keep_where(totals.earliest_start_time, has_dated_usage),
    )
    return JobUsage(spans, final_rows, coalesce(start_time, cutoff_time), cutoff_time, totals.doubt_reason)


def _build_run_segments(
    runs: JobRuns, run_node_count: Floats, run_slot_weight: Floats, totals: JobTotals
) -> _RunSegments:
    """Return one segment for each of `runs`.

        wall_seconds = duration_seconds * node_count               * min(totals.wall_seconds / known_wall_seconds, 1)
        slot_seconds = duration_seconds * node_count * slot_weight * min(totals.slot_seconds / known_slot_seconds, 1)

    The last factor is below 1 only if the job is charged a reported total that is less than its known runs, within
    the tolerance.
    """
    wall_scale = np.minimum(divide_or_default(totals.wall_seconds, totals.known_wall_seconds), 1)
    slot_scale = np.minimum(divide_or_default(totals.slot_seconds, totals.known_slot_seconds), 1)
    node_seconds = runs.duration_seconds * run_node_count
    return _RunSegments(
        job_index=runs.job_index,
        account_record_index=runs.account_record_index,
        start_time=runs.start_time,
        end_time=runs.end_time,
        wall_seconds=node_seconds * wall_scale[runs.job_index],
        slot_seconds=node_seconds * run_slot_weight * slot_scale[runs.job_index],
        is_run=np.ones(len(node_seconds), bool),
        is_last_run=is_group_end(runs.job_index),
    )


def _build_unattributed_intervals(
    final_records: JobRecords, final_rows: Ints, cutoff_time: Floats, runs: JobRuns, totals: JobTotals
) -> _RunSegments:
    """Return segments for the part of each job's `totals` that is not in its known `runs`.

        unattributed_wall_seconds = max(totals.wall_seconds - known_wall_seconds, 0)
        unattributed_slot_seconds = max(totals.slot_seconds - known_slot_seconds, 0)

    A job has a gap before each known run, and a trailing interval from its last run to `cutoff_time`:

        job start                                                     cutoff_time
        |-- gap --|== run ==|---- gap ----|== run ==|-- trailing interval --|

    Unknown runs precede the last known run, so the gaps are filled first, all at the same rate. The trailing interval
    gets only what exceeds their capacity. In a job without known runs, it is the job's entire time.

        gap_wall_seconds      = min(unattributed_wall_seconds, total gap duration * node_count)
        trailing_wall_seconds = min(unattributed_wall_seconds - gap_wall_seconds, trailing duration * node_count)

    Slot time is distributed in proportion to wall time. The account and resources are those of the final record.
    """
    job_count, node_count = final_records.row_count, final_records.node_count
    by_job = GroupBy(runs.job_index, job_count)
    unattributed_wall_seconds = np.maximum(totals.wall_seconds - totals.known_wall_seconds, 0)
    unattributed_slot_seconds = np.maximum(totals.slot_seconds - totals.known_slot_seconds, 0)

    # A job without `first_start_time` is assumed to start as late as its unattributed time allows.
    first_run_start_time = coalesce(by_job.min(runs.start_time), cutoff_time)
    latest_start_time = first_run_start_time - np.ceil(unattributed_wall_seconds / node_count)
    job_start_time = np.where(
        is_known(final_records.first_start_time),
        totals.earliest_start_time,
        np.maximum(totals.earliest_start_time, latest_start_time),
    )

    is_first_run = is_group_start(runs.job_index)
    gap_start_time = np.where(is_first_run, job_start_time[runs.job_index], np.roll(runs.end_time, 1))
    gap_seconds = runs.start_time - gap_start_time
    available_seconds = by_job.sum(gap_seconds)
    gap_wall_seconds = np.minimum(unattributed_wall_seconds, available_seconds * node_count)
    gap_fill_rate = divide_or_default(gap_wall_seconds, available_seconds)
    trailing_start_time = coalesce(by_job.max(runs.end_time), job_start_time)
    trailing_wall_seconds = np.minimum(
        unattributed_wall_seconds - gap_wall_seconds, (cutoff_time - trailing_start_time) * node_count
    )

    job_indices = np.concatenate([runs.job_index, np.arange(job_count)])
    wall_seconds = np.concatenate([gap_seconds * gap_fill_rate[runs.job_index], trailing_wall_seconds])
    mean_slot_weight = divide_or_default(unattributed_slot_seconds, unattributed_wall_seconds)
    false_mask = np.zeros(len(job_indices), bool)
    intervals = _RunSegments(
        job_index=job_indices,
        account_record_index=final_rows[job_indices],
        start_time=np.concatenate([gap_start_time, trailing_start_time]),
        end_time=np.concatenate([runs.start_time, cutoff_time]),
        wall_seconds=wall_seconds,
        slot_seconds=wall_seconds * mean_slot_weight[job_indices],
        is_run=false_mask,
        is_last_run=false_mask,
    )
    # `_round_segments_to_ms` needs a segment for every job, so a job without runs keeps even an empty interval.
    has_no_run = by_job.count() == 0
    return take_rows(intervals, (wall_seconds > 0) | has_no_run[job_indices])


def _round_segments_to_ms(segments: _RunSegments, totals: JobTotals) -> tuple[Floats, Floats]:
    """Return the wall time and slot time of `segments` in integer milliseconds that add up to each job's `totals`.

    Each segment is rounded down, and the job's segment with the most wall time gets the remainder. The remainder
    includes any unattributed time that fit in no interval, such as a total that exceeds a job's only run by 5 s.
    """
    by_job = GroupBy(segments.job_index, len(totals.wall_seconds))
    longest_rows = by_job.argmax(segments.wall_seconds)
    wall_ms = np.floor(segments.wall_seconds * MS_PER_SECOND + _ROUNDING_TOLERANCE_MS)
    slot_ms = np.floor(segments.slot_seconds * MS_PER_SECOND + _ROUNDING_TOLERANCE_MS)
    wall_ms[longest_rows] += np.rint(totals.wall_seconds * MS_PER_SECOND) - by_job.sum(wall_ms)
    slot_ms[longest_rows] += np.rint(totals.slot_seconds * MS_PER_SECOND) - by_job.sum(slot_ms)
    return wall_ms, slot_ms


def _build_spans(
    records: JobRecords,
    final_records: JobRecords,
    final_rows: Ints,
    segments: _RunSegments,
    wall_ms: Floats,
    slot_ms: Floats,
) -> UsageSpans:
    """Return a span for each of `segments` that is a run or has usage, and count each job that has left the queue.

    A job is counted at the time that it left the queue. If its last run ended then, that run's span has a `job_count`
    of 1. Otherwise, such as for a job that was removed while idle, an extra span of zero duration counts it.
    """
    job_indices, account_rows = segments.job_index, segments.account_record_index
    has_left_queue = final_records.kind == RecordKind.HISTORY
    is_job_end = (
        segments.is_last_run
        & has_left_queue[job_indices]
        & (segments.end_time == final_records.record_time[job_indices])
    )
    usage = _compute_usage_totals(records, final_records, segments, wall_ms, slot_ms)
    job_attribute_set_ids = final_records.attribute_set_id[job_indices]
    spans = UsageSpans(
        job_index=job_indices,
        account_record_index=account_rows,
        account_id=records.account_id[account_rows],
        attribute_set_id=np.where(segments.is_last_run, job_attribute_set_ids, records.attribute_set_id[account_rows]),
        job_attribute_set_id=job_attribute_set_ids,
        start_time=segments.start_time,
        end_time=segments.end_time,
        is_run=segments.is_run,
        is_running=segments.is_last_run & (final_records.kind[job_indices] == RecordKind.RUNNING),
        totals_matrix=np.rint(usage._replace(job_count=is_job_end.astype(float))),
    )
    has_usage = (spans.totals_matrix != 0).any(axis=0)
    is_uncounted = has_left_queue & (GroupBy(job_indices, final_records.row_count).sum(is_job_end) == 0)
    return concat_tables(
        [
            take_rows(spans, has_usage | spans.is_run),
            _build_job_count_spans(final_records, final_rows, np.flatnonzero(is_uncounted)),
        ]
    )


def _build_job_count_spans(final_records: JobRecords, final_rows: Ints, job_indices: Ints) -> UsageSpans:
    """Return a span of zero duration for each of `job_indices`, which counts the job when it left the queue."""
    span_count = len(job_indices)
    attribute_set_ids, exit_time = final_records.attribute_set_id[job_indices], final_records.record_time[job_indices]
    false_mask = np.zeros(span_count, bool)
    return UsageSpans(
        job_index=job_indices,
        account_record_index=final_rows[job_indices],
        account_id=final_records.account_id[job_indices],
        attribute_set_id=attribute_set_ids,
        job_attribute_set_id=attribute_set_ids,
        start_time=exit_time,
        end_time=exit_time,
        is_run=false_mask,
        is_running=false_mask,
        totals_matrix=np.array(UsageTotals.from_slot_ms(np.zeros(span_count))._replace(job_count=np.ones(span_count))),
    )


def _compute_usage_totals(
    records: JobRecords, final_records: JobRecords, segments: _RunSegments, wall_ms: Floats, slot_ms: Floats
) -> UsageTotals:
    """Return the usage of each of `segments`, derived from its `wall_ms` and `slot_ms`. `job_count` is 0.

        core, GPU and memory time = wall time * the resource's amount in the segment's account record
        CPU time                  = core time * (the job's CPU time / the job's core time)
        wasted time of a resource = that resource's time * (wasted_slot_ms / slot_ms)

    An unknown amount counts as 0, and the segment's time is added to the corresponding `*_unknown_ms` field.
    """
    job_indices, account_rows = segments.job_index, segments.account_record_index
    core_count, gpu_count = records.core_count[account_rows], records.gpu_count[account_rows]
    memory_mb = records.memory_mb[account_rows]
    # Unknown runs may have had other core counts. If the slot weight equals the core count, slot time reflects those.
    is_slot_time_core_time = ~segments.is_run & (records.slot_weight[account_rows] == core_count)
    core_ms = np.where(is_slot_time_core_time, slot_ms, wall_ms * coalesce(core_count, 0))
    gpu_ms = wall_ms * coalesce(gpu_count, 0)
    memory_mb_seconds = wall_ms * coalesce(memory_mb, 0) / MS_PER_SECOND

    job_core_ms = GroupBy(job_indices, final_records.row_count).sum(core_ms)
    cpu_efficiency = divide_or_default(final_records.cpu_seconds * MS_PER_SECOND, job_core_ms, UNKNOWN)[job_indices]
    wasted_slot_ms = _compute_wasted_slot_ms(final_records, segments, slot_ms)
    wasted_fraction = divide_or_default(coalesce(wasted_slot_ms, 0), slot_ms)
    has_failed = (is_known(final_records.exit_code) & (final_records.exit_code != 0))[job_indices]
    peak_memory_mb = keep_where(final_records.peak_memory_mb[job_indices], memory_mb > 0)
    return UsageTotals(
        slot_ms=slot_ms,
        wall_ms=wall_ms,
        job_count=np.zeros(len(wall_ms)),
        core_ms=core_ms,
        gpu_ms=gpu_ms,
        memory_mb_seconds=memory_mb_seconds,
        wasted_slot_ms=coalesce(wasted_slot_ms, 0),
        wasted_wall_ms=wall_ms * wasted_fraction,
        wasted_core_ms=core_ms * wasted_fraction,
        wasted_gpu_ms=gpu_ms * wasted_fraction,
        wasted_memory_mb_seconds=memory_mb_seconds * wasted_fraction,
        failed_slot_ms=slot_ms * has_failed,
        failed_wall_ms=wall_ms * has_failed,
        peak_memory_mb_seconds=wall_ms * coalesce(peak_memory_mb, 0) / MS_PER_SECOND,
        memory_with_peak_mb_seconds=memory_mb_seconds * is_known(peak_memory_mb),
        cpu_ms=core_ms * coalesce(cpu_efficiency, 0),
        cpu_unknown_ms=core_ms * is_unknown(cpu_efficiency),
        gpu_unknown_ms=wall_ms * is_unknown(gpu_count),
        memory_unknown_ms=wall_ms * is_unknown(memory_mb),
        wasted_unknown_ms=wall_ms * is_unknown(wasted_slot_ms),
        outcome_unknown_ms=wall_ms * is_unknown(final_records.job_status)[job_indices],
    )


def _compute_wasted_slot_ms(final_records: JobRecords, segments: _RunSegments, slot_ms: Floats) -> Floats:
    """Return the part of each segment's `slot_ms` that was not committed, or NaN where that is unknown.

        job_wasted_ms = max(slot time outside the active run - committed slot time * node_count, 0)

    It is assigned to the segments other than the last run first, in proportion to their slot time. The last run gets
    the rest. If the final record shows that run as running, its waste is 0. If the final record is its epoch, its waste
    is unknown, because the epoch is written before the schedd commits the run.
    """
    job_indices = segments.job_index
    by_job = GroupBy(job_indices, final_records.row_count)
    last_run_ms = by_job.sum(slot_ms * segments.is_last_run)
    earlier_runs_ms = by_job.sum(slot_ms) - last_run_ms
    ended_runs_ms = np.where(final_records.has_active_run, earlier_runs_ms, earlier_runs_ms + last_run_ms)
    committed_ms = final_records.committed_slot_seconds * final_records.node_count * MS_PER_SECOND
    job_wasted_ms = np.maximum(ended_runs_ms - committed_ms, 0)
    earlier_wasted_ms = np.minimum(job_wasted_ms, earlier_runs_ms)
    last_run_wasted_ms = np.select(
        [final_records.kind == RecordKind.RUNNING, final_records.kind == RecordKind.EPOCH],
        [0, UNKNOWN],
        job_wasted_ms - earlier_wasted_ms,
    )
    segment_fraction = divide_or_default(slot_ms, earlier_runs_ms[job_indices])
    return np.where(
        segments.is_last_run, last_run_wasted_ms[job_indices], earlier_wasted_ms[job_indices] * segment_fraction
    )
