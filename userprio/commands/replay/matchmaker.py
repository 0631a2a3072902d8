"""Matchmaking within one group: its limit is divided among its submitters, whose jobs are matched to machines."""

import math
from collections.abc import Iterable

from userprio.commands.replay.machines import FreeMachineIndex
from userprio.commands.replay.scenario import SimulatedPool
from userprio.commands.replay.simulator_state import NO_JOB_INDEX, JobQueues, SimulatedGroup, SimulatedSubmitter
from userprio.commands.replay.workload import quantize_weight


class Matchmaker:
    """Matches idle jobs to machines during a negotiation cycle.

    A matched machine stays reserved until the cycle ends. Until then, its unclaimed cores count as usage.
    """

    def __init__(
        self, queues: JobQueues, machines: FreeMachineIndex, pool: SimulatedPool, uses_slot_weights: bool
    ) -> None:
        self._queues, self._machines, self._pool_size = queues, machines, pool.size
        # A difference below 1 comes from rounding a fractional pool size to cores, not from the slot weight.
        self._core_weight = 1.0
        if abs(pool.size - pool.core_count) >= 1:
            self._core_weight = quantize_weight(pool.size / pool.core_count)
        self._uses_slot_weights = uses_slot_weights
        self._has_floors = any(submitter.floor for submitter in queues.submitters)
        self._matched_machines: list[int] = []
        self._unclaimed_weights: dict[SimulatedSubmitter, float] = {}
        self.current_time = 0.0

    def finish_cycle(self) -> bool:
        """Make the unclaimed cores of matched machines available again. Return whether the cycle had any match."""
        if not self._matched_machines:
            return False
        for machine_index in self._matched_machines:
            self._machines.restore_machine(machine_index)
        for submitter, unclaimed_weight in self._unclaimed_weights.items():
            self._queues.charge_group(submitter.group, -unclaimed_weight)
        self._matched_machines, self._unclaimed_weights = [], {}
        return True

    def distribute_limit(
        self, submitters: Iterable[SimulatedSubmitter], limit: float, group: SimulatedGroup | None
    ) -> None:
        """Match `submitters` up to their floors, and then by priority until the usage of `group` reaches `limit`.

        `group` is None for the autoregroup pass, in which no usage counts against `limit`.
        """
        candidates = self._sort_by_priority(submitters)
        if self._has_floors:
            for submitter in candidates:
                floor_deficit = submitter.floor - self._compute_usage(submitter)
                self._match_submitter(submitter, min(floor_deficit, _compute_remaining_limit(group, limit)))
        is_first_spin = True
        while candidates and _compute_remaining_limit(group, limit) > 0 and self._machines.get_max_free_cores():
            previous_match_count = len(self._matched_machines)
            next_candidates = self._spin_pie(candidates, limit, group, is_first_spin)
            if len(next_candidates) == len(candidates) and len(self._matched_machines) == previous_match_count:
                break
            candidates, is_first_spin = next_candidates, False

    def _sort_by_priority(self, submitters: Iterable[SimulatedSubmitter]) -> list[SimulatedSubmitter]:
        """Return `submitters` by effective priority, best first, and then by name."""
        sorted_submitters = list(submitters)
        if len(sorted_submitters) > 1:
            for submitter in sorted_submitters:
                submitter.update_priority(self.current_time)
            sorted_submitters.sort(
                key=lambda submitter: (submitter.real_priority * submitter.priority_factor, submitter.name_index)
            )
        return sorted_submitters

    def _spin_pie(
        self, submitters: list[SimulatedSubmitter], limit: float, group: SimulatedGroup | None, is_first_spin: bool
    ) -> list[SimulatedSubmitter]:
        """Match each of the sorted `submitters` up to its share of `limit`, and return those that could use more.

        HTCondor calls the slots to divide the "pie", and one pass over the submitters a "spin". Shares are inversely
        proportional to effective priority.
        """
        remaining_limit, pie = _compute_remaining_limit(group, limit), min(limit, self._pool_size)
        best_priority = submitters[0].real_priority * submitters[0].priority_factor
        weights = [best_priority / (submitter.real_priority * submitter.priority_factor) for submitter in submitters]
        total_weight = 0.0  # `sum` rounds differently from the negotiator, and the last bit can decide a match.
        for weight in weights:
            total_weight += weight
        next_candidates = []
        for submitter, weight in zip(submitters, weights, strict=True):
            if not submitter.idle_jobs_by_cores:
                continue
            if not is_first_spin and _compute_remaining_limit(group, limit) <= 0:
                break
            submitter_limit = min(weight / total_weight * pie - self._compute_usage(submitter), remaining_limit)
            is_skipped = submitter_limit < 1 and not is_first_spin
            if is_skipped or self._match_submitter(submitter, submitter_limit):
                next_candidates.append(submitter)
        return next_candidates

    def _match_submitter(self, submitter: SimulatedSubmitter, submitter_limit: float) -> bool:
        """Match jobs of `submitter`, adding up to `submitter_limit` of weight. The first match may exceed it.

        Return True if `submitter_limit` ended the matching, and False if the ceiling or a lack of fitting jobs did.
        """
        machines, queues = self._machines, self._queues
        ceiling_headroom = submitter.ceiling - self._compute_usage(submitter)
        if (
            ceiling_headroom < math.inf
            and machines.get_max_free_cores()
            and ceiling_headroom < self._compute_match_cost(machines.find_best_fit(1))
        ):
            return False
        total_cost = 0.0
        while total_cost < submitter_limit:
            job_index = submitter.find_oldest_idle_job(machines.get_max_free_cores())
            if job_index == NO_JOB_INDEX or total_cost >= ceiling_headroom:
                return False
            machine_index = machines.find_best_fit(queues.core_counts[job_index])
            match_cost = self._compute_match_cost(machine_index)
            if total_cost and match_cost > submitter_limit - total_cost:
                break
            total_cost += match_cost
            machines.reserve_machine(machine_index)
            self._matched_machines.append(machine_index)
            queues.fill_machine(submitter, job_index, machine_index, self.current_time)
            if machines.free_cores[machine_index] and self._uses_slot_weights:
                unclaimed_weight = machines.free_cores[machine_index] * self._core_weight
                self._unclaimed_weights[submitter] = self._unclaimed_weights.get(submitter, 0.0) + unclaimed_weight
                queues.charge_group(submitter.group, unclaimed_weight)
        return True

    def _compute_match_cost(self, machine_index: int) -> float:
        """Return the weight that a match of `machine_index` charges, which is that of all its free cores."""
        if not self._uses_slot_weights:
            return 1.0
        return self._machines.free_cores[machine_index] * self._core_weight

    def _compute_usage(self, submitter: SimulatedSubmitter) -> float:
        """Return the usage of `submitter`, including the unclaimed cores of its matches in this cycle."""
        return submitter.usage + self._unclaimed_weights.get(submitter, 0.0)


def _compute_remaining_limit(group: SimulatedGroup | None, limit: float) -> float:
    return limit - group.usage if group else limit
