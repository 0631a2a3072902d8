"""The schedd side of the simulator: groups, submitters, their idle jobs, and the claims on which jobs run."""

import math
from collections import deque
from collections.abc import Mapping
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from userprio.commands.replay.machines import FreeMachineIndex
from userprio.commands.replay.scenario import parse_negotiator_timing
from userprio.commands.replay.workload import InitialSubmitterState, Workload, quantize_weight
from userprio.core.accountant.snapshot import MIN_REAL_PRIORITY
from userprio.core.arrays import UNKNOWN, Floats, Ints, is_known
from userprio.core.negotiator.allocation import EnforcedCaps
from userprio.core.negotiator.config import NegotiatorConfig
from userprio.core.negotiator.surplus import GroupEntry

NO_JOB_INDEX = -1
_NO_IDLE_JOB_CORES = 2**62
"""The `min_idle_cores` of a group without idle jobs, which exceeds every machine."""
_CLAIM_ACTIVATION_SECONDS = 1.0
"""The time from a match to the start of its job."""

type _Claim = tuple[SimulatedSubmitter, int, int, float, float]
"""The submitter, machine index, core count, slot weight and match time. A named tuple slows a replay by 10%."""


class JobSchedule(NamedTuple):
    """The result of a simulation, with one row per job."""

    start_time: Floats
    """NaN if the job never started."""
    machine_index: Ints
    core_count: Ints
    """The cores of the claim, which can exceed the job's request."""
    slot_weight: Floats
    """The weight of the claim."""


class SimulatedGroup:
    """The usage, demand and idle job sizes of a group's own submitters."""

    __slots__ = (
        "active_submitters",
        "autoregroup",
        "caps",
        "demand",
        "entry",
        "min_idle_cores",
        "submitter_count_by_cores",
        "tree_index",
        "usage",
    )

    def __init__(self, tree_index: int, entry: GroupEntry, caps: EnforcedCaps, autoregroup: bool) -> None:
        self.tree_index = tree_index
        """The breadth-first position, which breaks ties in the negotiation order."""
        self.entry, self.caps, self.autoregroup = entry, caps, autoregroup
        self.usage = self.demand = 0.0
        self.active_submitters: dict[SimulatedSubmitter, None] = {}
        """An ordered set of the submitters that have idle jobs or claims."""
        self.submitter_count_by_cores: dict[int, int] = {}
        """For each core count, the number of submitters with idle jobs of that size."""
        self.min_idle_cores = _NO_IDLE_JOB_CORES

    def add_job_size(self, core_count: int) -> None:
        """Record that one more submitter has idle jobs of `core_count`."""
        self.submitter_count_by_cores[core_count] = self.submitter_count_by_cores.get(core_count, 0) + 1
        if core_count < self.min_idle_cores:
            self.min_idle_cores = core_count

    def remove_job_size(self, core_count: int) -> None:
        """Record that one submitter no longer has idle jobs of `core_count`."""
        submitter_counts = self.submitter_count_by_cores
        submitter_counts[core_count] -= 1
        if not submitter_counts[core_count]:
            del submitter_counts[core_count]
            self.min_idle_cores = min(submitter_counts) if submitter_counts else _NO_IDLE_JOB_CORES


class SimulatedSubmitter:
    """A submitter's priority, usage, demand and idle jobs."""

    __slots__ = (
        "ceiling",
        "demand",
        "floor",
        "group",
        "half_life_seconds",
        "idle_jobs_by_cores",
        "initial_state",
        "job_count",
        "name_index",
        "priority_factor",
        "real_priority",
        "update_time",
        "usage",
    )
    group: SimulatedGroup

    def __init__(self, name_index: int, initial_state: InitialSubmitterState, now: float) -> None:
        self.name_index = name_index
        """The position in name order, which breaks ties in priority."""
        self.initial_state = initial_state
        self.floor = initial_state.floor
        self.ceiling = math.inf if initial_state.ceiling is None else initial_state.ceiling
        self.priority_factor = self.half_life_seconds = 1.0  # `JobQueues.apply_config` sets both.
        self.real_priority, self.update_time = initial_state.real_priority, now
        self.usage = self.demand = 0.0
        self.job_count = 0
        """The number of idle and running jobs."""
        self.idle_jobs_by_cores: dict[int, deque[int]] = {}
        """The indices of idle jobs by core count, oldest first."""

    def update_priority(self, now: float) -> None:
        """Advance `real_priority` to `now`. Call this before reading it, and before changing `usage`."""
        if now != self.update_time:
            decay_factor = 0.5 ** ((now - self.update_time) / self.half_life_seconds)
            priority = decay_factor * self.real_priority + (1 - decay_factor) * self.usage
            # A call of `max` measurably slows a replay.
            self.real_priority = priority if priority > MIN_REAL_PRIORITY else MIN_REAL_PRIORITY
            self.update_time = now

    def find_oldest_idle_job(self, max_cores: int) -> int:
        """Return the index of the oldest idle job with at most `max_cores`, or `NO_JOB_INDEX`."""
        oldest_job_index = NO_JOB_INDEX
        for core_count, queue in self.idle_jobs_by_cores.items():
            if core_count <= max_cores and (oldest_job_index == NO_JOB_INDEX or queue[0] < oldest_job_index):
                oldest_job_index = queue[0]
        return oldest_job_index


class JobQueues:
    """The idle and running jobs of all submitters. Submits, starts and finishes jobs, and records the `schedule`."""

    def __init__(self, workload: Workload, machines: FreeMachineIndex, config: NegotiatorConfig) -> None:
        """Create empty queues. `config` determines, for the entire simulation, if usage and demand are weighted."""
        jobs = self._jobs = workload.jobs
        self.submitters = [
            SimulatedSubmitter(name_index, initial_state, workload.start_time)
            for name_index, initial_state in enumerate(workload.submitters)
        ]
        self.groups_with_idle_jobs: set[SimulatedGroup] = set()
        self.ready_groups: set[SimulatedGroup] = set()
        """The groups with idle jobs that are not marked as blocked by a cap."""
        self._blocked_by_quota: dict[str, set[SimulatedGroup]] = {}
        """The blocked groups, by the name of the capping group."""
        self.changed_groups: set[SimulatedGroup] = set()
        """The groups whose `demand` may differ from the `requested` of their entry."""
        self.subtree_usage: dict[str, float] = {}
        """By group name. It is maintained only for groups that have a cap."""
        self.completion_heap: list[tuple[float, int, _Claim]] = []
        """The end time, job index and claim of each running job."""
        self.schedule = JobSchedule(
            np.full(jobs.job_count, UNKNOWN),
            np.full(jobs.job_count, -1),
            np.zeros(jobs.job_count, np.int64),
            np.zeros(jobs.job_count),
        )
        self._oversized_jobs: list[int] = []
        """Jobs that fit no machine. They are not queued, as their demand would absorb surplus indefinitely."""
        self._machines = machines
        self._worklife_seconds = 0.0
        self._max_machine_cores = 0
        self._uses_slot_weights = config.uses_slot_weights
        self._uses_weighted_demand = config.uses_weighted_demand
        self.core_counts, self._submitter_indices, self._run_seconds = map(
            _get_memory_view, (jobs.core_count, jobs.submitter_index, jobs.run_seconds)
        )
        self._slot_weights = _get_memory_view(jobs.get_weights(config.uses_slot_weights))
        self._requested_weights = _get_memory_view(jobs.get_weights(config.uses_weighted_demand))
        self._start_times, self._machine_indices, self._claimed_cores, self._claimed_weights = map(
            _get_memory_view, self.schedule
        )

    @property
    def has_idle_jobs(self) -> bool:
        """Whether any submitted job has not started, including jobs that fit no machine."""
        return bool(self.groups_with_idle_jobs or self._oversized_jobs)

    def apply_config(self, config: NegotiatorConfig, submitter_groups: list[str], now: float) -> None:
        """Apply the worklife, half-life and priority factors of `config`. `submitter_groups` has the group names."""
        self._worklife_seconds = parse_negotiator_timing(config).worklife_seconds
        for submitter, group_name in zip(self.submitters, submitter_groups, strict=True):
            if submitter.half_life_seconds != config.half_life_seconds:
                submitter.update_priority(now)
                submitter.half_life_seconds = config.half_life_seconds
            state = submitter.initial_state
            submitter.priority_factor = state.priority_factor or config.get_priority_factor(state.name, group_name)

    def assign_groups(self, groups: Mapping[str, SimulatedGroup], submitter_groups: list[str]) -> None:
        """Move each submitter to the one of the empty `groups` that `submitter_groups` names for it."""
        self.subtree_usage = dict.fromkeys(groups, 0.0)
        for submitter, group_name in zip(self.submitters, submitter_groups, strict=True):
            group = submitter.group = groups[group_name]
            if submitter.job_count:
                group.active_submitters[submitter] = None
                group.demand += submitter.demand
                self.charge_group(group, submitter.usage)
                for core_count in submitter.idle_jobs_by_cores:
                    group.add_job_size(core_count)
        self.groups_with_idle_jobs = {group for group in groups.values() if group.submitter_count_by_cores}
        self.ready_groups, self._blocked_by_quota = set(self.groups_with_idle_jobs), {}
        self.changed_groups = set(groups.values())

    def set_max_machine_cores(self, max_machine_cores: int) -> None:
        """Accept jobs of up to `max_machine_cores`, and resubmit the jobs that were too large."""
        self._max_machine_cores = max_machine_cores
        job_indices, self._oversized_jobs = self._oversized_jobs, []
        for job_index in job_indices:
            self.submit_job(job_index)

    def mark_blocked_by_quota(self, group: SimulatedGroup, capping_group: str) -> None:
        """Remove `group` from `ready_groups` until the subtree usage of `capping_group` decreases."""
        self.ready_groups.remove(group)
        self._blocked_by_quota.setdefault(capping_group, set()).add(group)

    def charge_group(self, group: SimulatedGroup, weight: float) -> None:
        """Add `weight` to the usage of `group` and of its capped subtrees. A negative `weight` unblocks groups."""
        group.usage += weight
        for capping_group, _ in group.caps:
            self.subtree_usage[capping_group] += weight
            if weight < 0 and capping_group in self._blocked_by_quota:
                self.ready_groups |= self._blocked_by_quota.pop(capping_group) & self.groups_with_idle_jobs

    def restore_initial_jobs(self, now: float) -> int:
        """Add the jobs that were submitted before `now`, and return their count.

        Jobs that were running get claims, largest first. Those that fit no available machine become idle.
        """
        jobs, machines = self._jobs, self._machines
        running_indices = np.flatnonzero(is_known(jobs.active_run_start_time))
        started_indices = set()
        for job_index in running_indices[np.argsort(-jobs.core_count[running_indices], kind="stable")].tolist():
            if self.core_counts[job_index] <= machines.get_max_free_cores():
                machine_index = machines.find_best_fit(self.core_counts[job_index])
                machines.reserve_machine(machine_index)
                self.submit_job(job_index)
                submitter = self.submitters[self._submitter_indices[job_index]]
                match_time = jobs.active_run_start_time[job_index].item()
                self._create_claim(submitter, job_index, machine_index, match_time, now, start_time=now)
                machines.restore_machine(machine_index)
                started_indices.add(job_index)
        initial_job_count = int(jobs.submit_time.searchsorted(now))
        for job_index in range(initial_job_count):
            if job_index not in started_indices:
                self.submit_job(job_index)
        return initial_job_count

    def submit_job(self, job_index: int) -> None:
        """Append `job_index` to the idle jobs of its submitter, and add its demand."""
        submitter = self.submitters[self._submitter_indices[job_index]]
        core_count, requested_weight = self.core_counts[job_index], self._requested_weights[job_index]
        if core_count > self._max_machine_cores:
            self._oversized_jobs.append(job_index)
            return
        group = submitter.group
        submitter.job_count += 1
        submitter.demand += requested_weight
        group.demand += requested_weight
        self.changed_groups.add(group)
        if core_count in submitter.idle_jobs_by_cores:
            submitter.idle_jobs_by_cores[core_count].append(job_index)
        else:
            submitter.idle_jobs_by_cores[core_count] = deque([job_index])
            group.add_job_size(core_count)
            group.active_submitters[submitter] = None
            self.groups_with_idle_jobs.add(group)
            self.ready_groups.add(group)

    def fill_machine(self, submitter: SimulatedSubmitter, job_index: int, machine_index: int, now: float) -> None:
        """Start `job_index` on the reserved `machine_index`, then all jobs of `submitter` that fit, oldest first."""
        free_cores = self._machines.free_cores
        while job_index != NO_JOB_INDEX:
            self._create_claim(submitter, job_index, machine_index, now, now, now + _CLAIM_ACTIVATION_SECONDS)
            job_index = submitter.find_oldest_idle_job(free_cores[machine_index])

    def _create_claim(
        self,
        submitter: SimulatedSubmitter,
        job_index: int,
        machine_index: int,
        match_time: float,
        now: float,
        start_time: float,
    ) -> None:
        """Claim cores on `machine_index`, charge them from `now`, and start `job_index` at `start_time`."""
        core_count, weight = self.core_counts[job_index], self._slot_weights[job_index]
        machine_class = self._machines.machine_classes[machine_index]
        if not machine_class.is_partitionable and machine_class.core_count > core_count:
            # A job claims all of a static slot.
            if self._uses_slot_weights:
                weight = quantize_weight(weight * machine_class.core_count / core_count)
            core_count = machine_class.core_count
        self._machines.free_cores[machine_index] -= core_count
        submitter.update_priority(now)
        submitter.usage += weight
        self.charge_group(submitter.group, weight)
        self._start_job(job_index, (submitter, machine_index, core_count, weight, match_time), start_time)

    def _start_job(self, job_index: int, claim: _Claim, start_time: float) -> None:
        """Run `job_index`, which must be the submitter's oldest idle job of its size, on `claim`."""
        submitter, machine_index, claim_cores, claim_weight, _ = claim
        self._start_times[job_index], self._machine_indices[job_index] = start_time, machine_index
        self._claimed_cores[job_index], self._claimed_weights[job_index] = claim_cores, claim_weight
        heappush(self.completion_heap, (start_time + self._run_seconds[job_index], job_index, claim))

        core_count, group = self.core_counts[job_index], submitter.group
        queue = submitter.idle_jobs_by_cores[core_count]
        queue.popleft()
        if not queue:
            del submitter.idle_jobs_by_cores[core_count]
            group.remove_job_size(core_count)
            if not group.submitter_count_by_cores:
                self.groups_with_idle_jobs.remove(group)
                self.ready_groups.discard(group)
        if claim_weight != self._slot_weights[job_index] and self._uses_weighted_demand:
            # The demand of a running job is the weight of its claim, not that of its request.
            extra_weight = claim_weight - self._slot_weights[job_index]
            submitter.demand += extra_weight
            group.demand += extra_weight
            self.changed_groups.add(group)

    def finish_next_job(self) -> None:
        """Finish the job with the earliest end time, and reuse its claim for the same submitter or release it."""
        now, job_index, claim = heappop(self.completion_heap)
        submitter, machine_index, claim_cores, claim_weight, match_time = claim
        group, requested_weight = submitter.group, self._requested_weights[job_index]
        if self._uses_weighted_demand:
            requested_weight += claim_weight - self._slot_weights[job_index]
        submitter.job_count -= 1
        submitter.demand -= requested_weight
        group.demand -= requested_weight
        self.changed_groups.add(group)
        if (
            submitter.idle_jobs_by_cores
            and now - match_time <= self._worklife_seconds
            and machine_index not in self._machines.retired_machines
        ):
            next_job_index = submitter.find_oldest_idle_job(claim_cores)
            if next_job_index != NO_JOB_INDEX:
                self._start_job(next_job_index, claim, now)
                return
        submitter.update_priority(now)
        submitter.usage -= claim_weight
        self.charge_group(group, -claim_weight)
        self._machines.release_cores(machine_index, claim_cores)
        if not submitter.job_count:
            del group.active_submitters[submitter]


def _get_memory_view(column: NDArray[Any]) -> Any:
    """Return a view of `column`, which has faster scalar access than an array and is smaller than a list."""
    return column.data
