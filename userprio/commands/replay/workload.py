"""The simulator's input: stored job records converted to jobs with one run each, and the submitters' initial state."""

from typing import NamedTuple

import numpy as np

from userprio.core.accountant.counters import WeightedIntervals
from userprio.core.accountant.snapshot import MIN_REAL_PRIORITY
from userprio.core.arrays import (
    Floats,
    GroupBy,
    Ints,
    Mask,
    coalesce,
    divide_or_default,
    is_known,
    is_unknown,
    keep_where,
    repeat_indices,
    take_rows,
)
from userprio.core.jobs.accounts import Account
from userprio.core.jobs.records import MAX_WALL_SECONDS, JobRecords, RecordKind
from userprio.core.jobs.spans import MS_PER_SECOND, UsageSpans, compute_spans
from userprio.core.periods import Period

_WEIGHT_QUANTIZATION_SCALE = 1024
_MAX_NODE_COUNT = 4096


class SimulatedJobs(NamedTuple):
    """The jobs of a simulation, in submission order."""

    submitter_index: Ints
    submit_time: Floats
    run_seconds: Floats
    """For a job that is running when the simulation starts, only the remaining time."""
    core_count: Ints
    slot_weight: Floats
    """The weight that counts against quotas, rounded by `quantize_weights`."""
    active_run_start_time: Floats
    """NaN unless the job is running when the simulation starts."""
    real_wait_seconds: Floats
    """NaN for jobs outside the report period, which only compete for slots. The simulator does not read this."""

    @property
    def job_count(self) -> int:
        """The number of jobs."""
        return len(self.submit_time)

    @property
    def is_counted(self) -> Mask:
        """Whether each job is included in the wait statistics."""
        return ~np.isnan(self.real_wait_seconds)

    def get_weights(self, is_weighted: bool) -> Floats:
        """Return `slot_weight` if `is_weighted`, and otherwise 1 for each job."""
        return self.slot_weight if is_weighted else np.ones(self.job_count)


class InitialSubmitterState(NamedTuple):
    """The accountant's values for a submitter when the simulation starts."""

    name: str
    account: Account
    real_priority: float = MIN_REAL_PRIORITY
    priority_factor: float | None = None
    """None to use the factor from the configuration."""
    floor: float = 0.0
    ceiling: float | None = None


class Workload(NamedTuple):
    """The input of a simulation, apart from the pool and the configuration."""

    start_time: float
    jobs: SimulatedJobs
    submitters: list[InitialSubmitterState]
    """Sorted by name."""


class HistoricalJobs(NamedTuple):
    """Real jobs that can be replayed. The runs of each job are merged into one with their total duration."""

    account_id: Floats
    schedd_id: Floats
    cluster_id: Floats
    proc_id: Floats
    submit_time: Floats
    first_start_time: Floats
    run_seconds: Floats
    """Only the time after the start of the replay."""
    node_count: Floats
    core_count: Floats
    slot_weight: Floats
    active_run_start_time: Floats
    """NaN unless the job was running at the start of the replay."""
    is_unfinished: Mask
    has_multiple_runs: Mask


class ExcludedJobCounts(NamedTuple):
    """The number of jobs that cannot be replayed, by reason."""

    no_submit_time: int = 0
    never_ran: int = 0
    uncharged: int = 0

    def add(self, other: ExcludedJobCounts) -> ExcludedJobCounts:
        """Return the field-wise sum of these counts and `other`."""
        return ExcludedJobCounts(*(count + other_count for count, other_count in zip(self, other, strict=True)))


class HistoricalJobBatch(NamedTuple):
    """The result of `extract_historical_jobs` for one batch of records."""

    jobs: HistoricalJobs
    usage_intervals: WeightedIntervals
    """The real usage of `jobs`, by account id."""
    excluded_counts: ExcludedJobCounts


def quantize_weights(weights: Floats) -> Floats:
    """Round `weights` to multiples of 1/1024, so that their sums and differences are exact in floating point.

    The minimum is 1/1024, because a job of weight 0 would create no demand.
    """
    return np.maximum(np.rint(weights * _WEIGHT_QUANTIZATION_SCALE), 1) / _WEIGHT_QUANTIZATION_SCALE


def quantize_weight(weight: float) -> float:
    """Round one `weight` as `quantize_weights` does."""
    return max(1, round(weight * _WEIGHT_QUANTIZATION_SCALE)) / _WEIGHT_QUANTIZATION_SCALE


def jitter_run_times(workload: Workload, seed: int) -> Workload:
    """Return `workload` with each run time changed randomly by up to one second, to measure the results' spread."""
    jobs = workload.jobs
    jitter_seconds = np.random.Generator(np.random.PCG64(seed)).uniform(-1, 1, jobs.job_count)
    return workload._replace(jobs=jobs._replace(run_seconds=np.maximum(jobs.run_seconds + jitter_seconds, 0)))


def extract_historical_jobs(
    records: JobRecords, is_charged: Mask, period: Period, uses_slot_weights: bool
) -> HistoricalJobBatch:
    """Return the replayable jobs in `records`, their usage, and the counts of excluded jobs in `period`.

    `is_charged` is indexed by account id, and is true for accounts whose runs were in this pool.
    """
    job_usage = compute_spans(records)
    spans, final_records = job_usage.spans, take_rows(records, job_usage.final_record_index)
    runs = take_rows(spans, spans.is_run | (spans.totals.wall_ms > 0))
    charged_runs = take_rows(runs, is_charged[runs.account_id.astype(int)])
    charged_runs_by_job = GroupBy(charged_runs.job_index, final_records.row_count)

    first_run_time = GroupBy(runs.job_index, final_records.row_count).min(runs.start_time)
    queue_seconds = coalesce(first_run_time, final_records.record_time) - final_records.submit_time
    submit_time = keep_where(final_records.submit_time, queue_seconds <= MAX_WALL_SECONDS)
    has_charged_run = charged_runs_by_job.count() > 0
    ends_after_period_start = charged_runs_by_job.max(charged_runs.end_time) > period.start
    is_replayable = has_charged_run & is_known(submit_time) & (ends_after_period_start | (submit_time >= period.start))

    reference_time = coalesce(submit_time, first_run_time, final_records.record_time)
    is_in_period = (reference_time >= period.start) & (reference_time < period.end)
    has_never_run = is_unknown(first_run_time) & is_charged[final_records.account_id.astype(int)]
    excluded_counts = ExcludedJobCounts(
        no_submit_time=int(np.sum(is_in_period & has_charged_run & is_unknown(submit_time))),
        never_ran=int(np.sum(is_in_period & has_never_run)),
        uncharged=int(np.sum(is_in_period & ~has_charged_run & ~has_never_run)),
    )

    account_records = final_records
    if len(charged_runs.job_index):
        last_run_indices = charged_runs_by_job.argmax(charged_runs.end_time)
        account_records = take_rows(records, charged_runs.account_record_index[last_run_indices])
    first_start_time = np.fmax(coalesce(final_records.first_start_time, first_run_time), submit_time)
    jobs = _build_historical_jobs(final_records, account_records, charged_runs, period.start)._replace(
        submit_time=submit_time, first_start_time=first_start_time
    )
    replayable_runs = take_rows(charged_runs, is_replayable[charged_runs.job_index])
    return HistoricalJobBatch(
        take_rows(jobs, is_replayable), _build_usage_intervals(replayable_runs, uses_slot_weights), excluded_counts
    )


def _build_historical_jobs(
    final_records: JobRecords, account_records: JobRecords, runs: UsageSpans, replay_start_time: int
) -> HistoricalJobs:
    """Return one job for each of `final_records`, with its `runs` merged.

    The account and size come from `account_records`, which describe each job's last run in the pool. The size is the
    job's request, which can be smaller than that run's slot.
    """
    runs_by_job = GroupBy(runs.job_index, final_records.row_count)
    remaining_fraction = divide_or_default(
        runs.end_time - np.maximum(runs.start_time, replay_start_time), runs.end_time - runs.start_time, 1.0
    ).clip(0)
    remaining_seconds = runs_by_job.sum(runs.totals.wall_ms / MS_PER_SECOND * remaining_fraction)
    is_active_run = (runs.start_time < replay_start_time) & (runs.end_time > replay_start_time)
    slot_cores = np.ceil(coalesce(account_records.core_count, account_records.slot_weight)).clip(1)
    requested_cores = np.ceil(coalesce(account_records.requested_core_count, slot_cores))
    return HistoricalJobs(
        account_id=account_records.account_id,
        schedd_id=final_records.schedd_id,
        cluster_id=final_records.cluster_id,
        proc_id=final_records.proc_id,
        submit_time=final_records.submit_time,
        first_start_time=final_records.first_start_time,
        run_seconds=remaining_seconds / final_records.node_count,
        node_count=final_records.node_count,
        core_count=requested_cores,
        slot_weight=account_records.slot_weight * requested_cores / slot_cores,
        active_run_start_time=runs_by_job.max(keep_where(runs.start_time, is_active_run)),
        is_unfinished=final_records.kind != RecordKind.HISTORY,
        has_multiple_runs=(runs_by_job.count() > 1) | (final_records.run_count > 1),
    )


def _build_usage_intervals(runs: UsageSpans, uses_slot_weights: bool) -> WeightedIntervals:
    """Return `runs` by account id, each with its mean weight."""
    charged_ms = runs.totals.slot_ms if uses_slot_weights else runs.totals.wall_ms
    return WeightedIntervals(
        runs.account_id.astype(np.int64),
        runs.start_time,
        runs.end_time,
        divide_or_default(charged_ms / MS_PER_SECOND, runs.end_time - runs.start_time),
    )


def build_simulated_jobs(
    jobs: HistoricalJobs, submitter_index_by_account: Ints, name_rank_by_schedd: Ints, period: Period
) -> SimulatedJobs:
    """Return `jobs` sorted by submit time, schedd name and job id. Those submitted in `period` are counted.

    Each node of a parallel job becomes a separate job, and only the first is counted. A job with more than
    `_MAX_NODE_COUNT` nodes stays a single job with their total size.
    """
    schedd_ranks = name_rank_by_schedd[jobs.schedd_id.astype(int)]
    sort_indices = np.lexsort((jobs.proc_id, jobs.cluster_id, schedd_ranks, jobs.submit_time))
    split_counts = np.where(jobs.node_count > _MAX_NODE_COUNT, 1, jobs.node_count)
    sorted_positions, node_indices = repeat_indices(split_counts[sort_indices].astype(np.int64))
    row_indices = sort_indices[sorted_positions]
    submit_time, nodes_per_job = jobs.submit_time[row_indices], (jobs.node_count / split_counts)[row_indices]
    is_counted = (node_indices == 0) & (submit_time >= period.start) & (submit_time < period.end)
    return SimulatedJobs(
        submitter_index=submitter_index_by_account[jobs.account_id[row_indices].astype(int)],
        submit_time=submit_time,
        run_seconds=jobs.run_seconds[row_indices],
        core_count=(jobs.core_count[row_indices] * nodes_per_job).astype(np.int64),
        slot_weight=quantize_weights(jobs.slot_weight[row_indices] * nodes_per_job),
        active_run_start_time=keep_where(jobs.active_run_start_time[row_indices], submit_time < period.start),
        real_wait_seconds=keep_where(jobs.first_start_time[row_indices] - submit_time, is_counted),
    )
