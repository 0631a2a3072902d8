"""The known runs of jobs, and the totals that jobs are charged: steps 2 and 3 of `compute_spans`.

A job's reported totals are correct on a healthy schedd. But a schedd restart loses time from them, and a submitter can
edit them. So the job's dates set a lower and an upper bound on its totals.

Throughout, `final_records` has one record for each job: the one that reports its totals. `cutoff_time` is the time up
to which each job's records describe it.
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
    factorize_keys,
    is_group_end,
    is_group_start,
    is_known,
    is_unknown,
    keep_where,
    take_rows,
)
from userprio.core.jobs.accounts import DoubtReason
from userprio.core.jobs.records import (
    MAX_TOTAL_SECONDS,
    MAX_WALL_SECONDS,
    TIME_TOLERANCE_SECONDS,
    JobRecords,
    JobStatus,
    RecordFlag,
    RecordKind,
)
from userprio.core.periods import MAX_TIMESTAMP

_MAX_UNKNOWN_RUN_WEIGHT_FACTOR = 1000
"""The maximum ratio of the slot weight of a run without a record to the slot weight in the final record."""


class JobRuns(NamedTuple):
    """Known runs, sorted by job and start time. The runs of one job do not overlap."""

    job_index: Ints
    account_record_index: Ints
    """The row of the record that gives the run's account and resources."""
    start_time: Floats
    end_time: Floats
    is_reconnected: Mask
    """Whether a shadow of the run started more than `TIME_TOLERANCE_SECONDS` after the run."""

    @property
    def duration_seconds(self) -> Floats:
        """The duration of each run."""
        return self.end_time - self.start_time


class JobTotals(NamedTuple):
    """The totals of each job, summed over its nodes."""

    wall_seconds: Floats
    """The wall time that the job is charged."""
    slot_seconds: Floats
    """The slot time that the job is charged."""
    known_wall_seconds: Floats
    """The wall time of the job's known runs."""
    known_slot_seconds: Floats
    """The slot time of the job's known runs."""
    earliest_start_time: Floats
    """The lower bound on the time of any usage of the job."""
    doubt_reason: Floats
    """A `DoubtReason`, or NaN if the job is valid."""


def find_known_runs(records: JobRecords, job_indices: Ints, is_run_evidence: Mask, cutoff_time: Floats) -> JobRuns:
    """Return the runs described by the merged `records` that `is_run_evidence` selects.

    `job_indices` gives each record's job. The records of one job with equal `current_start_time` describe one run. It
    ends at the latest end time that any of them implies, but not after the job's `cutoff_time` or the start of its
    next run. Its account and resources are those of its epoch, or else of its last record.
    """
    record_rows = np.flatnonzero(is_run_evidence & is_known(records.current_start_time))
    run_rows, run_codes = factorize_keys(job_indices[record_rows], records.current_start_time[record_rows])
    by_run = GroupBy(run_codes, len(run_rows))
    run_job_indices = job_indices[record_rows[run_rows]]
    run_cutoff_time = cutoff_time[run_job_indices]
    record_kinds = records.kind[record_rows]

    start_time = by_run.min(_compute_run_start_times(records)[record_rows])
    start_time = np.clip(start_time, run_cutoff_time - MAX_WALL_SECONDS, run_cutoff_time)
    end_time = np.minimum(by_run.max(_compute_run_end_times(records)[record_rows]), run_cutoff_time)
    runs = JobRuns(
        job_index=run_job_indices,
        # `argmax` returns the last of equal rows, so a run without an epoch gets its last record.
        account_record_index=record_rows[by_run.argmax((record_kinds == RecordKind.EPOCH).astype(float))],
        start_time=start_time,
        end_time=np.maximum(start_time, end_time),
        is_reconnected=by_run.max(records.shadow_start_time[record_rows]) > start_time + TIME_TOLERANCE_SECONDS,
    )

    sort_order = np.lexsort((runs.start_time, runs.job_index))
    has_only_running_records = by_run.sum(record_kinds != RecordKind.RUNNING) == 0
    return _remove_run_overlaps(take_rows(runs, sort_order), has_only_running_records[sort_order])


def _compute_run_start_times(records: JobRecords) -> Floats:
    """Return each record's `current_start_time`, or its `submit_time` if that is later by more than the tolerance."""
    is_before_submission = records.current_start_time < records.submit_time - TIME_TOLERANCE_SECONDS
    return np.where(is_before_submission, records.submit_time, records.current_start_time)


def _compute_run_end_times(records: JobRecords) -> Floats:
    """Return the end time that each record implies for its run.

    It is the latest of the run's start and the following, but at most `record_time`:

    - `record_time`, if the run was active then or completed the job;
    - start + `last_wall_seconds`, if the run has ended. In an active run, that is the duration of the previous run;
    - start + `wall_seconds`, if the run has ended, was the job's only run, and this is not after `record_time`.
    """
    start_time = records.current_start_time
    has_ended = ~records.has_active_run
    is_completed = (records.kind == RecordKind.HISTORY) & (records.job_status == JobStatus.COMPLETED)
    has_one_run = records.first_start_time == start_time
    is_total_plausible = start_time + records.wall_seconds <= records.record_time + TIME_TOLERANCE_SECONDS

    candidate_end_times = [
        start_time,
        keep_where(records.record_time, records.has_active_run | is_completed),
        keep_where(start_time + records.last_wall_seconds, has_ended),
        keep_where(start_time + records.wall_seconds, has_ended & has_one_run & is_total_plausible),
    ]
    end_time: Floats = np.minimum(np.rint(np.fmax.reduce(candidate_end_times)), records.record_time)
    return end_time


def _remove_run_overlaps(runs: JobRuns, has_only_running_records: Mask) -> JobRuns:
    """Return the sorted `runs` without overlaps inside a job, since a job has at most one run at a time.

    A run that is known only from the queue and lies inside an earlier run is removed: it is that run, with a start
    time set by a later shadow. Every other run is truncated at the start of the next.
    """
    # The offset makes each job's times greater than those of the preceding jobs, so the running maximum is per job.
    job_time_offset = runs.job_index * 2 * MAX_TIMESTAMP
    max_end_time = np.maximum.accumulate(job_time_offset + runs.end_time.astype(np.int64)) - job_time_offset
    is_inside_earlier_run = ~is_group_start(runs.job_index) & (runs.end_time <= np.roll(max_end_time, 1))
    runs = take_rows(runs, ~(has_only_running_records & is_inside_earlier_run))

    next_start_time = np.where(is_group_end(runs.job_index), np.inf, np.roll(runs.start_time, -1))
    return runs._replace(end_time=np.minimum(runs.end_time, next_start_time))


def is_routed_original(final_records: JobRecords) -> Mask:
    """Return which jobs are the original of a routed job, and have plausible totals.

    The job router overwrites an original's dates with those of its copy. So such a job has no known runs, and is
    charged only its own reported slot time. A job with the ROUTED flag and implausible totals is validated like any
    other, because a submitter can set RoutedToJobId.
    """
    queue_seconds = coalesce(final_records.record_time - final_records.submit_time, MAX_WALL_SECONDS)
    max_slot_seconds = _compute_max_slot_weight(final_records) * (queue_seconds + TIME_TOLERANCE_SECONDS)
    has_usage_without_start = (final_records.slot_seconds > 0) & _has_no_reported_start(final_records)
    mask: Mask = (
        (final_records.flag == RecordFlag.ROUTED)
        & (final_records.slot_seconds <= max_slot_seconds)
        & ~has_usage_without_start
        & ~_has_negative_total(final_records)
        & ~_has_out_of_range_total(final_records)
    )
    return mask


def compute_job_totals(
    final_records: JobRecords,
    cutoff_time: Floats,
    is_routed: Mask,
    runs: JobRuns,
    run_node_count: Floats,
    run_slot_weight: Floats,
) -> JobTotals:
    """Return the totals that each job is charged: those in `final_records`, validated against its known `runs`.

    `run_node_count` and `run_slot_weight` have one value for each run; the other arrays have one for each job.
    With sums over a job's known runs:

        known_wall_seconds     = sum(duration_seconds * node_count)
        known_slot_seconds     = sum(duration_seconds * node_count * slot_weight)
        wall_tolerance_seconds = 10 * sum(node_count)                  (at least that of the final record)
        slot_tolerance_seconds = 10 * sum(node_count * slot_weight)    (at least that of the final record)

    Upper bound. A job is doubtful if a reported total is above its maximum plus its tolerance. `DoubtReason` lists the
    other validations. The maximums do not apply to routed originals (`is_routed`).

        max_wall_seconds = (cutoff_time - earliest_start_time) * node_count
        max_slot_seconds = known_slot_seconds + 1000 * max(slot_weight, 1) * max_unattributed_wall_seconds

        max_unattributed_wall_seconds = 0                                           if the job had one run,
                                        max_wall_seconds - known_wall_seconds       if a restart lost time,
                                        reported_wall_seconds - known_wall_seconds  otherwise

    Lower bound. For wall time and for slot time separately, the charged total is

        the known total     if the job is doubtful, or the reported total is unknown or below known - tolerance,
        the reported total  otherwise.

    A job whose only fault is ID_MISMATCH is doubtful, but its totals count as valid.
    """
    by_job = GroupBy(runs.job_index, final_records.row_count)
    reported_wall_seconds, reported_slot_seconds = _compute_reported_totals(final_records, is_routed)
    known_wall_seconds = by_job.sum(runs.duration_seconds * run_node_count)
    known_slot_seconds = by_job.sum(runs.duration_seconds * run_node_count * run_slot_weight)
    wall_tolerance_seconds = TIME_TOLERANCE_SECONDS * np.maximum(by_job.sum(run_node_count), final_records.node_count)
    slot_tolerance_seconds = TIME_TOLERANCE_SECONDS * np.maximum(
        by_job.sum(run_node_count * run_slot_weight), final_records.node_count * final_records.slot_weight
    )
    first_run_start_time = by_job.min(runs.start_time)
    earliest_start_time = _compute_earliest_start_times(final_records, first_run_start_time, cutoff_time)

    # Upper bound.
    max_wall_seconds = (cutoff_time - earliest_start_time) * final_records.node_count
    available_wall_seconds = np.maximum(max_wall_seconds - known_wall_seconds, 0)
    has_one_run = (final_records.first_start_time == final_records.current_start_time) & (by_job.count() == 1)
    # After a restart, reported - known understates the unknown runs, which may have used all the available time.
    has_lost_time = known_wall_seconds > reported_wall_seconds + wall_tolerance_seconds
    has_lost_time |= by_job.sum(runs.is_reconnected) > 0
    max_unattributed_wall_seconds = np.select(
        [has_one_run, has_lost_time],
        [0, available_wall_seconds],
        np.fmax(reported_wall_seconds - known_wall_seconds, 0),
    )
    max_slot_seconds = known_slot_seconds + _compute_max_slot_weight(final_records) * max_unattributed_wall_seconds
    has_never_started = _has_no_reported_start(final_records) & is_unknown(first_run_start_time)
    has_reported_usage = (reported_wall_seconds > 0) | (reported_slot_seconds > 0)
    has_only_empty_runs = is_known(first_run_start_time) & (known_wall_seconds == 0)
    # The first reason that applies is reported.
    masks_by_reason = {
        DoubtReason.ID_MISMATCH: final_records.flag == RecordFlag.ID_MISMATCH,
        DoubtReason.NEGATIVE_TOTAL: _has_negative_total(final_records),
        DoubtReason.TOTAL_OUT_OF_RANGE: _has_out_of_range_total(final_records),
        DoubtReason.NEVER_STARTED: ~is_routed & has_never_started & has_reported_usage,
        DoubtReason.EXCESS_WALL_TIME: ~is_routed & (reported_wall_seconds > max_wall_seconds + wall_tolerance_seconds),
        DoubtReason.EXCESS_SLOT_TIME: ~is_routed & (reported_slot_seconds > max_slot_seconds + slot_tolerance_seconds),
        DoubtReason.MISSING_DURATION: is_unknown(reported_slot_seconds) & has_only_empty_runs,
    }
    reason_masks = list(masks_by_reason.values())
    doubt_reason = np.select(reason_masks, [float(reason) for reason in masks_by_reason], UNKNOWN)

    # Lower bound.
    has_only_id_mismatch = (doubt_reason == DoubtReason.ID_MISMATCH) & (np.sum(reason_masks, axis=0) == 1)
    is_valid = is_unknown(doubt_reason) | has_only_id_mismatch
    is_wall_accepted = is_valid & (known_wall_seconds <= reported_wall_seconds + wall_tolerance_seconds)
    is_slot_accepted = is_valid & (known_slot_seconds <= reported_slot_seconds + slot_tolerance_seconds)
    wall_seconds = np.where(is_wall_accepted, reported_wall_seconds, known_wall_seconds)
    slot_seconds = np.where(is_slot_accepted, reported_slot_seconds, known_slot_seconds)

    # A restart can leave unattributed slot time without any unattributed wall time to spread it over. That wall time is
    # then estimated from the last slot weight.
    is_wall_time_missing = (
        has_lost_time
        & (wall_seconds <= known_wall_seconds)
        & (slot_seconds > known_slot_seconds + slot_tolerance_seconds)
    )
    estimated_wall_seconds = np.minimum(
        np.ceil((slot_seconds - known_slot_seconds) / np.maximum(final_records.slot_weight, 1)), available_wall_seconds
    )
    wall_seconds = np.where(is_wall_time_missing, known_wall_seconds + estimated_wall_seconds, wall_seconds)
    return JobTotals(
        wall_seconds, slot_seconds, known_wall_seconds, known_slot_seconds, earliest_start_time, doubt_reason
    )


def _compute_reported_totals(final_records: JobRecords, is_routed: Mask) -> tuple[Floats, Floats]:
    """Return each job's reported wall seconds and slot seconds, summed over its nodes.

    Epoch and running ads exclude the active run from RemoteWallClockTime and CumulativeSlotTime, so the time since
    ShadowBday is added here.
    """
    has_active_run = final_records.has_active_run & is_known(final_records.current_start_time) & ~is_routed
    active_start_time = np.fmax(final_records.shadow_start_time, final_records.current_start_time)
    active_run_seconds = np.where(has_active_run, np.fmax(final_records.record_time - active_start_time, 0), 0)
    wall_seconds = final_records.wall_seconds + active_run_seconds
    slot_seconds = final_records.slot_seconds + active_run_seconds * final_records.slot_weight
    return wall_seconds * final_records.node_count, slot_seconds * final_records.node_count


def _compute_earliest_start_times(
    final_records: JobRecords, first_run_start_time: Floats, cutoff_time: Floats
) -> Floats:
    """Return the lower bound on the time of each job's usage.

    It is `first_start_time`, but not before `submit_time`, not after `first_run_start_time`, and at most
    `MAX_WALL_SECONDS` before `cutoff_time`. A job without `first_start_time` may have run at any time since submission.
    """
    min_start_time = cutoff_time - MAX_WALL_SECONDS
    start_time = np.fmin(first_run_start_time, np.fmax(final_records.first_start_time, final_records.submit_time))
    start_time = np.clip(coalesce(start_time, 0), np.maximum(min_start_time, 0), cutoff_time)
    fallback_start_time = np.fmin(start_time, np.maximum(coalesce(final_records.submit_time, 0), min_start_time))
    return np.where(is_unknown(final_records.first_start_time), fallback_start_time, start_time)


def _compute_max_slot_weight(final_records: JobRecords) -> Floats:
    """Return the highest plausible slot weight of a run that has no record."""
    return _MAX_UNKNOWN_RUN_WEIGHT_FACTOR * np.maximum(final_records.slot_weight, 1)


def _has_no_reported_start(records: JobRecords) -> Mask:
    mask: Mask = (
        is_unknown(records.first_start_time) & is_unknown(records.current_start_time) & (records.run_count == 0)
    )
    return mask


def _has_negative_total(records: JobRecords) -> Mask:
    return (records.wall_seconds < 0) | (records.slot_seconds < 0)


def _has_out_of_range_total(records: JobRecords) -> Mask:
    return (records.wall_seconds > MAX_WALL_SECONDS) | (records.slot_seconds * records.node_count > MAX_TOTAL_SECONDS)
