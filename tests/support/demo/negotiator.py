"""The demo's negotiator, which gives each free slot to the group that uses the smallest fraction of its quota."""

import heapq
from collections import Counter
from dataclasses import replace
from random import Random

from tests.support.demo.scenario import (
    GROUPS_WITHOUT_SURPLUS,
    POOL_SIZE,
    SCHEDD_NAMES,
    START_TIME,
    SUBTREE_QUOTAS,
    WORKLOADS_BY_GROUP,
    generate_demo_jobs,
)
from tests.support.simulation.ground_truth import ROOT_GROUP, Schedd, list_group_and_ancestors
from tests.support.simulation.scheduler import Scheduler
from tests.support.simulation.settings import HOUR, SimulationSettings

_CYCLE_SECONDS = 60
DEMO_SETTINGS = SimulationSettings(
    evicted_share=0.02,
    held_share=0,
    removed_share=0.01,
    larger_slot_share=0,
    edited_share=0,
    late_share=0,
    gpu_weight=0,
    records_per_file=10_000,
)


class QuotaScheduler(Scheduler):
    """Starts jobs in negotiation cycles, in the order of their groups' quota use. It never preempts."""

    def __init__(self, rng):
        schedds = {name: Schedd(name, restarts=[]) for name in SCHEDD_NAMES}
        super().__init__(rng, DEMO_SETTINGS, schedds, POOL_SIZE)
        self._idle_jobs = []
        self._active_runs = []

    def run_jobs(self, jobs):
        """Fill in the lifecycle of `jobs`, with a negotiation cycle after each slot request and each run end."""
        for job in jobs:
            self.enqueue_job(job, job.submit_time)
        cycle_time = START_TIME
        while self.request_heap or self._idle_jobs:
            self._run_cycle(cycle_time)
            end_times = [run.end for run in self._active_runs]
            next_event_time = min(end_times + [request.ready_time for request in self.request_heap[:1]])
            cycle_time = next_event_time + -next_event_time % _CYCLE_SECONDS

    def run_job(self, job, ready_time):
        """Run `job` with the failure rate and memory efficiency of its group."""
        workload = WORKLOADS_BY_GROUP[job.account.group]
        self.settings = replace(DEMO_SETTINGS, failed_share=workload.failed_share)
        super().run_job(job, ready_time)
        if len(job.runs) == 1:
            job.peak_memory_mb = round(job.requested_memory_mb * self._add_jitter(workload.memory_efficiency))

    def create_run(self, job, ready_time, is_committed):
        """Return a run of `job` with the CPU efficiency of its group."""
        run = super().create_run(job, ready_time, is_committed)
        cpu_efficiency = self._add_jitter(WORKLOADS_BY_GROUP[run.group].cpu_efficiency)
        return run._replace(cpu_seconds=round(run.wall_seconds * run.cores * cpu_efficiency))

    def sample_run_seconds(self, job):
        """Return a run length within 50% of the median for the group of `job`."""
        return round(WORKLOADS_BY_GROUP[job.account.group].median_run_hours * HOUR * self.rng.uniform(0.5, 1.5))

    def _run_cycle(self, cycle_time):
        self._active_runs = [run for run in self._active_runs if run.end > cycle_time]
        while self.request_heap and self.request_heap[0].ready_time <= cycle_time:
            self._idle_jobs.append(heapq.heappop(self.request_heap).job)
        while job := self._find_next_job():
            self._idle_jobs.remove(job)
            self.run_job(job, cycle_time)
            self._active_runs.append(job.runs[-1])

    def _find_next_job(self):
        """Return the idle job to start next, or None if the pool is full or no job is eligible."""
        weight_in_use = Counter()
        for run in self._active_runs:
            weight_in_use.update(dict.fromkeys(list_group_and_ancestors(run.group), run.weight))
        if weight_in_use[ROOT_GROUP] >= POOL_SIZE:
            return None

        def is_at_limit(group):
            return group in GROUPS_WITHOUT_SURPLUS and weight_in_use[group] >= SUBTREE_QUOTAS[group]

        def get_sort_key(job):
            groups_below_root = list_group_and_ancestors(job.account.group)[:-1]
            used_fractions = [weight_in_use[group] / SUBTREE_QUOTAS[group] for group in reversed(groups_below_root)]
            return used_fractions, job.submit_time, job.proc_id

        eligible_jobs = (job for job in self._idle_jobs if not is_at_limit(job.account.group))
        return min(eligible_jobs, key=get_sort_key, default=None)

    def _add_jitter(self, efficiency):
        return efficiency * self.rng.uniform(0.9, 1.1)


def simulate_demo_jobs():
    """Return all jobs of the demo with their runs. The last runs end after `CURRENT_TIME`."""
    rng = Random(1)
    jobs = list(generate_demo_jobs(rng))
    QuotaScheduler(rng).run_jobs(jobs)
    return jobs
