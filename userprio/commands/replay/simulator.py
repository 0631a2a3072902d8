"""A discrete-event simulation of a pool: the event loop and the negotiation cycle.

Events with equal times are processed in this order: submissions, completions, and then the cycle. A cycle consists of
allocation rounds, and in each round the groups negotiate in order. `matchmaker` matches the jobs of one group.
"""

import math
from collections.abc import Callable, Iterable

from userprio.commands.replay.machines import FreeMachineIndex
from userprio.commands.replay.matchmaker import Matchmaker
from userprio.commands.replay.scenario import ScenarioInterval, parse_negotiator_timing
from userprio.commands.replay.simulator_state import JobQueues, JobSchedule, SimulatedGroup
from userprio.commands.replay.workload import Workload
from userprio.core.groups import ROOT_GROUP
from userprio.core.negotiator.allocation import (
    assign_quotas,
    build_group_entries,
    compute_group_limit,
    compute_group_sort_key,
    distribute_slots,
    list_enforced_caps,
)
from userprio.core.negotiator.config import NegotiatorConfig
from userprio.core.negotiator.surplus import GroupEntry

_UNLIMITED_SLOTS = 2.0**62
_PROGRESS_INTERVAL_JOBS = 2048


def simulate_workload(
    workload: Workload, intervals: Iterable[ScenarioInterval], on_progress: Callable[[int], None] | None = None
) -> JobSchedule:
    """Return when and where each job of `workload` runs under `intervals`, which are sorted by start time.

    `on_progress` is called periodically with the number of submitted jobs.
    """
    return _Simulator(workload, intervals, on_progress).run_event_loop()


class _Simulator:
    """The event loop of one simulation."""

    def __init__(
        self, workload: Workload, intervals: Iterable[ScenarioInterval], on_progress: Callable[[int], None] | None
    ) -> None:
        self._workload, self._intervals, self._on_progress = workload, iter(intervals), on_progress
        first_interval = next(self._intervals)
        self._uses_slot_weights = first_interval.config.uses_slot_weights
        self._machines = FreeMachineIndex()
        self._queues = JobQueues(workload, self._machines, first_interval.config)
        self._config: NegotiatorConfig | None = None
        self._submitter_groups: list[str] = []
        """The name of each submitter's group."""
        self._start_interval(first_interval, workload.start_time)
        self._next_job_index = self._queues.restore_initial_jobs(workload.start_time)
        self._submit_times: list[float] = [*workload.jobs.submit_time.tolist(), math.inf]

    def run_event_loop(self) -> JobSchedule:
        """Alternate between events and cycles until no event remains, and return the schedule."""
        next_cycle_time, last_cycle_time = self._workload.start_time, -math.inf
        while True:
            now = self._process_events(next_cycle_time, last_cycle_time + self._negotiator.timing.cycle_delay_seconds)
            while self._next_interval and self._next_interval.start_time <= now:
                self._start_interval(self._next_interval, now)
            interval_seconds = self._negotiator.timing.interval_seconds
            next_cycle_time = now + interval_seconds
            if not self._negotiator.run_cycle(now):
                # Skip the cycles before the next event, as they would match nothing either.
                event_time = self._find_next_event_time()
                if event_time == math.inf:
                    return self._queues.schedule
                cycle_count = math.ceil((event_time - now) / interval_seconds)
                next_cycle_time = max(next_cycle_time, now + cycle_count * interval_seconds)
            last_cycle_time = next_cycle_time - interval_seconds

    def _process_events(self, cycle_time: float, min_cycle_time: float) -> float:
        """Process submissions and completions up to the next cycle, and return the time of that cycle.

        It is scheduled for `cycle_time`. A submission triggers it earlier, but not before `min_cycle_time`.
        """
        queues, submit_times, job_index = self._queues, self._submit_times, self._next_job_index
        completion_heap = queues.completion_heap
        if submit_times[job_index] <= cycle_time:
            cycle_time = min(cycle_time, max(submit_times[job_index], min_cycle_time))
        while submit_times[job_index] <= cycle_time:
            while completion_heap and completion_heap[0][0] < submit_times[job_index]:
                queues.finish_next_job()
            queues.submit_job(job_index)
            job_index += 1
            if not job_index % _PROGRESS_INTERVAL_JOBS and self._on_progress:
                self._on_progress(job_index)
        while completion_heap and completion_heap[0][0] <= cycle_time:
            queues.finish_next_job()
        self._next_job_index = job_index
        return cycle_time

    def _find_next_event_time(self) -> float:
        """Return the time of the next submission, completion or, if jobs are idle, interval. Infinity if none."""
        event_time = self._submit_times[self._next_job_index]
        if self._queues.completion_heap:
            event_time = min(event_time, self._queues.completion_heap[0][0])
        if self._next_interval and self._queues.has_idle_jobs:
            event_time = min(event_time, self._next_interval.start_time)
        return event_time

    def _start_interval(self, interval: ScenarioInterval, now: float) -> None:
        """Switch to the pool and the configuration of `interval`."""
        self._machines.resize_pool(interval.pool)
        self._negotiator = _SimulatedNegotiator(interval, self._queues, self._machines, self._uses_slot_weights)
        if interval.config is not self._config:
            self._apply_config(interval.config, now)
        self._queues.assign_groups(self._negotiator.groups, self._submitter_groups)
        self._queues.set_max_machine_cores(interval.pool.max_machine_cores)
        self._next_interval = next(self._intervals, None)

    def _apply_config(self, config: NegotiatorConfig, now: float) -> None:
        if not self._config or config.tree is not self._config.tree:
            self._submitter_groups = [
                config.tree.resolve_submitter_group(state.account.submitter).name for state in self._workload.submitters
            ]
        self._queues.apply_config(config, self._submitter_groups, now)
        self._config = config


class _SimulatedNegotiator:
    """The negotiator during one scenario interval. It computes an allocation only if that can affect a match."""

    def __init__(
        self, interval: ScenarioInterval, queues: JobQueues, machines: FreeMachineIndex, uses_slot_weights: bool
    ) -> None:
        config = self._config = interval.config
        self.timing = parse_negotiator_timing(config)
        entries = build_group_entries(config, assign_quotas(config, interval.pool.size))
        self.groups = {
            name: SimulatedGroup(tree_index, entry, list_enforced_caps(config, entry), config.groups[name].autoregroup)
            for tree_index, (name, entry) in enumerate(entries.items())
        }
        self._root, self._pool_size = self.groups[ROOT_GROUP], interval.pool.size
        self._queues, self._machines = queues, machines
        self._matchmaker = Matchmaker(queues, machines, interval.pool, uses_slot_weights)
        self._allocation_getter: Callable[[GroupEntry], float] | None = None
        """The result of `distribute_slots` for the current demand, or None if it is not computed yet."""

    def run_cycle(self, now: float) -> bool:
        """Run a negotiation cycle at `now`, and return whether it matched any job."""
        self._matchmaker.current_time = now
        candidate_groups = self._find_candidate_groups()
        if not candidate_groups:
            return False
        self._update_requested()
        for remaining_round_count in reversed(range(self.timing.max_round_count)):
            self._run_round(candidate_groups)
            if not remaining_round_count:
                break
            candidate_groups = self._find_candidate_groups()
            if not candidate_groups or not self._reduce_requested_to_usage():
                break
        return self._matchmaker.finish_cycle()

    def _find_candidate_groups(self) -> list[SimulatedGroup]:
        """Return the groups that have an idle job that fits an available machine, and that no cap blocks."""
        max_free_cores = self._machines.get_max_free_cores()
        if not max_free_cores:
            return []
        groups = [group for group in self._queues.ready_groups if group.min_idle_cores <= max_free_cores]
        return [group for group in groups if not group.caps or group.autoregroup or self._check_group_caps(group)]

    def _check_group_caps(self, group: SimulatedGroup) -> bool:
        """Return whether the caps of `group` allow another slot. If not, mark it as blocked."""
        limit, capping_group = compute_group_limit(
            self._config, _UNLIMITED_SLOTS, group.usage, group.caps, self._queues.subtree_usage
        )
        if capping_group and int(limit) <= group.usage:
            self._queues.mark_blocked_by_quota(group, capping_group)
            return False
        return True

    def _update_requested(self) -> None:
        """Copy the demand of each changed group to its entry, and invalidate the allocation."""
        for group in self._queues.changed_groups:
            group.entry.set_requested(group.demand)
        self._queues.changed_groups.clear()
        self._allocation_getter = None

    def _run_round(self, candidate_groups: list[SimulatedGroup]) -> None:
        """Negotiate with `candidate_groups` in order. Under autoregroup, the root's pass comes last."""
        has_autoregroup = self._config.autoregroup
        for group in self._sort_groups(candidate_groups):
            if has_autoregroup and group is self._root:
                continue
            if group.min_idle_cores <= self._machines.get_max_free_cores():
                self._negotiate_group(group)
        if has_autoregroup:
            submitters = [
                submitter
                for group in self.groups.values()
                if group.autoregroup
                for submitter in group.active_submitters
            ]
            self._matchmaker.distribute_limit(submitters, math.floor(self._pool_size), None)

    def _sort_groups(self, groups: list[SimulatedGroup]) -> list[SimulatedGroup]:
        """Sort `groups` into negotiation order, in place, and return them."""
        if len(groups) > 1:
            config = self._config
            if config.sort_expression:  # It can refer to GroupResourcesAllocated.
                for group in groups:
                    self._compute_allocated(group)
            groups.sort(key=lambda group: (compute_group_sort_key(config, group.entry, group.usage), group.tree_index))
        return groups

    def _negotiate_group(self, group: SimulatedGroup) -> None:
        """Match jobs of `group` up to its limit."""
        allocated = self._compute_allocated(group)
        if allocated > 0:
            uncapped_limit = max(allocated, group.entry.quota)
            limit, _ = compute_group_limit(
                self._config, uncapped_limit, group.usage, group.caps, self._queues.subtree_usage
            )
            if int(limit) > group.usage:
                self._matchmaker.distribute_limit(group.active_submitters, int(limit), group)

    def _compute_allocated(self, group: SimulatedGroup) -> float:
        """Return the allocation of `group`, and store it in `group.entry.allocated`."""
        entry = group.entry
        is_independent_of_surplus = entry.requested <= entry.quota or not (entry.accepts_surplus or entry.children)
        if is_independent_of_surplus and self._config.uses_slot_weights:
            entry.allocated = min(entry.requested, entry.quota)
            return entry.allocated
        if not self._allocation_getter:
            self._allocation_getter = distribute_slots(self._config, self._root.entry)
        return self._allocation_getter(entry)

    def _reduce_requested_to_usage(self) -> bool:
        """Lower `requested` to the usage for each group that is below its allocation. Return whether there was any.

        The next round then allocates the unused slots to other groups. Only a group with idle jobs can have some.
        """
        underused_groups = [
            group for group in self._queues.groups_with_idle_jobs if group.usage < self._compute_allocated(group)
        ]
        for group in underused_groups:
            group.entry.set_requested(group.usage)
        self._queues.changed_groups.update(underused_groups)
        self._allocation_getter = None
        return bool(underused_groups)
