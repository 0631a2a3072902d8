"""Repeated simulation, and the statistics of its results: waits, usage over time, and the model's error."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from userprio.commands.replay.scenario import ScenarioInterval
from userprio.commands.replay.simulator import simulate_workload
from userprio.commands.replay.workload import Workload, jitter_run_times
from userprio.core.accountant.counters import WeightedIntervals
from userprio.core.arrays import (
    UNKNOWN,
    Floats,
    GroupBy,
    Ints,
    coalesce,
    divide_or_default,
    is_known,
    is_unknown,
    take_rows,
)

_MAX_SIMULATION_COUNT = 32
# The unit of cost is the time to simulate one job.
_MAX_TOTAL_SIMULATION_COST = 20_000
_SIMULATION_COST_PER_INTERVAL = 50
_SLOT_SECONDS_TOLERANCE = 1e-3


class Verdict(StrEnum):
    """The values of the public key `verdict`: the effect of a proposal on waits."""

    LONGER = "longer"
    SHORTER = "shorter"
    NO_CLEAR_CHANGE = "no clear change"
    NEVER_STARTED = "some never start"


class SimulationOutcome(NamedTuple):
    """The waits and usage of a workload, either simulated or real."""

    wait_seconds: Floats
    """One row per simulation and one column per counted job. NaN if the job never started."""
    usage_intervals: WeightedIntervals
    """By submitter index, from the first simulation, which has no jitter."""


class ReplayWaitStatistics(NamedTuple):
    """Wait statistics with one value per report row. The times include only jobs that started."""

    mean_seconds: Floats
    p90_seconds: Floats
    spread_seconds: Floats
    """Half the range of the simulations' means. NaN if there was only one simulation."""
    never_started_count: Floats
    """From the first simulation."""


def compute_simulation_count(job_count: int, interval_count: int) -> int:
    """Return how many simulations to run for `job_count` jobs and `interval_count` scenario intervals.

    Small workloads get more, because their results vary most and they are cheap to repeat.
    """
    simulation_cost = job_count + _SIMULATION_COST_PER_INTERVAL * interval_count
    return min(_MAX_SIMULATION_COUNT, max(1, _MAX_TOTAL_SIMULATION_COST // simulation_cost))


def run_simulations(
    workload: Workload,
    iter_intervals: Callable[[], Iterable[ScenarioInterval]],
    simulation_count: int,
    on_progress: Callable[[int], None],
) -> SimulationOutcome:
    """Simulate `workload` `simulation_count` times. Only the first has no jitter, and calls `on_progress`."""
    jobs = workload.jobs
    schedule = simulate_workload(workload, iter_intervals(), on_progress)
    start_times = [schedule.start_time]
    for seed in range(1, simulation_count):
        start_times.append(simulate_workload(jitter_run_times(workload, seed), iter_intervals()).start_time)
    usage_intervals = WeightedIntervals(
        jobs.submitter_index, schedule.start_time, schedule.start_time + jobs.run_seconds, schedule.slot_weight
    )
    return SimulationOutcome(
        (np.array(start_times) - jobs.submit_time)[:, jobs.is_counted],
        take_rows(usage_intervals, is_known(schedule.start_time)),
    )


def compute_replay_wait_statistics(
    outcome: SimulationOutcome, row_index_by_job: Ints, row_count: int
) -> ReplayWaitStatistics:
    """Return the wait statistics of `outcome` for `row_count` rows. In `row_index_by_job`, -1 excludes a job."""
    is_included = row_index_by_job >= 0
    wait_matrix, row_indices = outcome.wait_seconds[:, is_included], row_index_by_job[is_included]
    simulation_count = len(wait_matrix)
    jobs_by_row = GroupBy(row_indices, row_count)
    total_seconds = np.array([jobs_by_row.sum(coalesce(wait_seconds, 0)) for wait_seconds in wait_matrix])
    started_counts = np.array([jobs_by_row.sum(is_known(wait_seconds)) for wait_seconds in wait_matrix])
    spread_seconds = np.full(row_count, UNKNOWN)
    if simulation_count > 1:
        simulation_means = divide_or_default(total_seconds, started_counts, UNKNOWN)
        spread_seconds = (np.fmax.reduce(simulation_means) - np.fmin.reduce(simulation_means)) / 2
    return ReplayWaitStatistics(
        mean_seconds=divide_or_default(total_seconds.sum(axis=0), started_counts.sum(axis=0), UNKNOWN),
        p90_seconds=GroupBy(np.tile(row_indices, simulation_count), row_count).percentile(wait_matrix.ravel(), 0.9),
        spread_seconds=spread_seconds,
        never_started_count=jobs_by_row.sum(is_unknown(wait_matrix[0])),
    )


def compute_wait_error(job_counts: Ints, real_means: Floats, predicted_means: Floats) -> float | None:
    """Return the absolute error of `predicted_means`, weighted by `job_counts`, as a fraction of the total real wait.

    Each argument has one value per group. Return None if the total real wait is 0.
    """
    real_means, predicted_means = coalesce(real_means, 0), coalesce(predicted_means, 0)
    total_real_wait = float(np.sum(job_counts * real_means))
    if not total_real_wait:
        return None
    return float(np.sum(job_counts * abs(predicted_means - real_means))) / total_real_wait


def classify_wait_changes(
    real_waits: ReplayWaitStatistics, replayed_waits: ReplayWaitStatistics, proposed_waits: ReplayWaitStatistics
) -> list[str | None]:
    """Return each row's `Verdict` on the change from `replayed_waits` to `proposed_waits`; None if it has no jobs.

    A change is clear only if it exceeds the model's error in that row, the difference from `real_waits`.
    """
    change_seconds = proposed_waits.mean_seconds - replayed_waits.mean_seconds
    error_seconds = abs(replayed_waits.mean_seconds - real_waits.mean_seconds)
    verdicts = np.full(len(change_seconds), Verdict.NO_CLEAR_CHANGE, object)
    verdicts[change_seconds > error_seconds] = Verdict.LONGER
    verdicts[change_seconds < -error_seconds] = Verdict.SHORTER
    verdicts[proposed_waits.never_started_count > replayed_waits.never_started_count] = Verdict.NEVER_STARTED
    verdicts[is_unknown(real_waits.mean_seconds)] = None
    return list(verdicts)


def compute_interval_slot_seconds(
    usage: WeightedIntervals, row_index_by_owner: Ints, row_count: int, boundaries: Ints
) -> Floats:
    """Return the slot seconds of `usage` in a matrix of `row_count` rows by the intervals between `boundaries`.

    In `row_index_by_owner`, -1 excludes an owner.
    """
    usage = take_rows(usage, row_index_by_owner[usage.owner_id] >= 0)
    row_indices, interval_count = row_index_by_owner[usage.owner_id], len(boundaries) - 1
    shape, cell_count = (row_count, interval_count), row_count * interval_count
    # Each start or end changes the weight in use. The change applies to the rest of its interval and to all later ones.
    partial_slot_seconds, weight_deltas = np.zeros(cell_count), np.zeros(cell_count)
    for event_times, sign in ((usage.start_time, 1), (usage.end_time, -1)):
        clipped_times = event_times.clip(boundaries[0], boundaries[-1])
        interval_indices = (boundaries.searchsorted(clipped_times, "right") - 1).clip(0, interval_count - 1)
        events_by_cell = GroupBy(row_indices * interval_count + interval_indices, cell_count)
        remaining_seconds = boundaries[interval_indices + 1] - clipped_times
        partial_slot_seconds += sign * events_by_cell.sum(usage.slot_weight * remaining_seconds)
        weight_deltas += sign * events_by_cell.sum(usage.slot_weight)
    delta_matrix = weight_deltas.reshape(shape)
    start_weights = delta_matrix.cumsum(axis=1) - delta_matrix
    slot_seconds = partial_slot_seconds.reshape(shape) + start_weights * np.diff(boundaries)
    return np.asarray(np.where(slot_seconds > _SLOT_SECONDS_TOLERANCE, slot_seconds.round(3), 0.0))


def compute_peak_usage(usage: WeightedIntervals) -> float:
    """Return the maximum total weight of `usage` at any time. At equal times, ends precede starts."""
    event_times = np.concatenate([usage.end_time, usage.start_time])
    weight_deltas = np.concatenate([-usage.slot_weight, usage.slot_weight])
    return float(np.cumsum(weight_deltas[np.argsort(event_times, kind="stable")]).max(initial=0))
