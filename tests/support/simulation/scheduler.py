"""A first come, first served scheduler that simulates each job's lifecycle and never exceeds the pool size."""

import heapq
import itertools
import math
from typing import NamedTuple

from tests.support.simulation.ground_truth import DOMAIN, ROOT_GROUP, AccountChange, Job, JobStatus, Run, Shadow
from tests.support.simulation.settings import DAY, HOUR
from tests.support.simulation.site import CHECKPOINT_INTERVAL_SECONDS, PROJECTS, list_schedd_groups


class SlotRequest(NamedTuple):
    """A heap entry for a job that can start from `ready_time` on."""

    ready_time: int
    sequence_number: int  # Breaks ties, because jobs are not comparable.
    job: Job


class SlotAllocator:
    """Allocates the pool's slot weight in request order."""

    def __init__(self, total_weight):
        self._free_weight = total_weight
        self._current_time = 0
        self._release_heap = []

    def wait_for_weight(self, ready_time, weight):
        """Advance to the earliest time from `ready_time` on at which `weight` is free, and return that time."""
        self._current_time = max(self._current_time, ready_time)
        while self._free_weight < weight:
            release_time, released_weight = heapq.heappop(self._release_heap)
            self._free_weight += released_weight
            self._current_time = max(self._current_time, release_time)
        return self._current_time

    def claim_slot(self, run):
        """Reserve the weight of `run` until its end."""
        self._current_time = run.start
        self._free_weight -= run.weight
        heapq.heappush(self._release_heap, (run.end, run.weight))


class Scheduler:
    """Starts, evicts, holds, edits, removes and completes jobs, with the probabilities in `settings`."""

    def __init__(self, rng, settings, schedds, total_weight):
        self.rng = rng
        self.settings = settings
        self.request_heap = []
        self._schedds = schedds
        self._allocator = SlotAllocator(total_weight)
        self._sequence_numbers = itertools.count()
        self._crashes_with_duplicate = set()

    def run_jobs(self, jobs):
        """Fill in the runs, status changes and write times of `jobs`."""
        for job in jobs:
            self.enqueue_job(job, job.submit_time)
        while self.request_heap:
            request = heapq.heappop(self.request_heap)
            self.run_job(request.job, request.ready_time)

    def enqueue_job(self, job, timestamp):
        """Request a slot for the idle or held `job` after `timestamp`, or else remove it."""
        if self._sample_boolean(self.settings.removed_share):
            self._remove_job(job, self._sample_later_time(job, timestamp, 9 * HOUR))
            return
        if job.status == JobStatus.HELD:
            timestamp = self._sample_later_time(job, timestamp, 20 * HOUR)
            job.set_status(JobStatus.IDLE, timestamp)
        ready_time = self._sample_later_time(job, timestamp, 290)
        heapq.heappush(self.request_heap, SlotRequest(ready_time, next(self._sequence_numbers), job))

    def run_job(self, job, ready_time):
        """Add a run to `job` from `ready_time` on, and then complete, remove or requeue the job."""
        next_status = self._sample_status_after_run()
        run = self.create_run(job, ready_time, is_committed=next_status == JobStatus.COMPLETED)
        self._allocator.claim_slot(run)
        if not job.runs:
            job.peak_memory_mb = round(job.requested_memory_mb * self.rng.uniform(0.05, 1))
        job.runs.append(run)
        job.set_status(JobStatus.RUNNING, run.start)
        if next_status == JobStatus.COMPLETED:
            self._complete_job(job, run.end)
        elif next_status == JobStatus.REMOVED:
            self._remove_job(job, run.end)
        else:
            job.set_status(next_status, run.end)
            is_edited = self._sample_boolean(self.settings.edited_share)
            self.enqueue_job(job, self._edit_account(job, run.end) if is_edited else run.end)

    def create_run(self, job, ready_time, is_committed):
        """Return a run of `job` in the first slot that is free from `ready_time` on."""
        schedd = self._schedds[job.schedd]
        slot_scale = 2 if self._sample_boolean(self.settings.larger_slot_share) else 1
        cores = job.requested_cores * slot_scale
        weight = cores + job.requested_gpus * self.settings.gpu_weight
        start = schedd.get_next_up_time(self._allocator.wait_for_weight(ready_time, weight))
        end = schedd.get_next_up_time(start + self.sample_run_seconds(job))
        if is_committed:
            end = self._truncate_at_crash(schedd, start, end)
        return Run(
            schedd=job.schedd,
            submitter=f"{job.account.name}@{DOMAIN}",
            group=job.account.group,
            project=job.account.project,
            start=start,
            end=end,
            weight=weight,
            cores=cores,
            gpus=job.requested_gpus,
            memory_mb=math.ceil(job.requested_memory_mb * slot_scale / 128) * 128,
            cpu_seconds=round((end - start) * job.requested_cores * self.rng.uniform(0.2, 1)),
            is_committed=is_committed,
            shadows=_build_shadows(start, end, schedd.find_restarts(start, end)),
        )

    def sample_run_seconds(self, job):
        """Return the length of a run of `job`. Here all jobs share one truncated log-normal distribution."""
        median_seconds = self.settings.median_run_hours * HOUR
        return 13 + round(median_seconds * min(self.rng.lognormvariate(0, 1.2), self.rng.uniform(50, 70)))

    def _sample_boolean(self, probability):
        return self.rng.random() < probability

    def _sample_later_time(self, job, timestamp, max_delay_seconds):
        """Return `timestamp` plus a random delay, postponed further while the schedd of `job` is down."""
        delay_seconds = self.rng.randint(7, max(7, round(max_delay_seconds)))
        return self._schedds[job.schedd].get_next_up_time(timestamp + delay_seconds)

    def _sample_status_after_run(self):
        if self._sample_boolean(self.settings.evicted_share):
            return JobStatus.IDLE
        if self._sample_boolean(self.settings.held_share):
            return JobStatus.HELD
        return JobStatus.REMOVED if self._sample_boolean(self.settings.removed_share) else JobStatus.COMPLETED

    def _sample_different_value(self, values, current_value):
        return self.rng.choice([value for value in values if value != current_value])

    def _truncate_at_crash(self, schedd, start, end):
        """Return `end`, or the time of a crash during the run that has no job for its duplicate write yet."""
        for restart in schedd.find_restarts(start, end):
            if restart.has_duplicate_write and restart not in self._crashes_with_duplicate:
                self._crashes_with_duplicate.add(restart)
                return restart.down_time
        return end

    def _edit_account(self, job, timestamp):
        """Change the group or project of `job` after `timestamp`, and return the time of the edit."""
        if self._sample_boolean(0.5):
            groups = [group for group in list_schedd_groups(job.schedd, self.settings) if group != ROOT_GROUP]
            account = job.account._replace(group=self._sample_different_value(groups, job.account.group))
        else:
            account = job.account._replace(project=self._sample_different_value(PROJECTS, job.account.project))
        edit_time = self._sample_later_time(job, timestamp, HOUR)
        job.account_changes.append(AccountChange(edit_time, account))
        return edit_time

    def _remove_job(self, job, removal_time):
        job.set_status(JobStatus.REMOVED, removal_time)
        job.write_times = [removal_time]

    def _complete_job(self, job, completion_time):
        job.set_status(JobStatus.COMPLETED, completion_time)
        if not self._sample_boolean(self.settings.failed_share):
            job.exit_code = 0
        elif self._sample_boolean(0.7):
            job.exit_code = self.rng.choice([1, 2, 127])
        else:
            job.exit_signal = self.rng.choice([6, 9, 11])

        up_time = self._schedds[job.schedd].get_next_up_time(completion_time)
        if up_time > completion_time:
            # The schedd crashed after the write, but before it committed the job's removal from the queue.
            job.write_times = [completion_time, up_time]
        elif self._sample_boolean(self.settings.late_share):
            job.write_times = [self._sample_later_time(job, completion_time, self.settings.max_late_days * DAY)]
        else:
            job.write_times = [completion_time]


def _build_shadows(start, end, restarts):
    """Return the shadows of a run from `start` to `end` that outlasts `restarts`. Downtime is never counted."""
    shadows = []
    shadow_start = start
    for restart in restarts:
        if restart.is_graceful:
            counted_seconds = restart.down_time - shadow_start
        else:
            # A checkpoint skips shadows that are younger than the checkpoint interval.
            age_seconds = restart.checkpoint_time - shadow_start
            counted_seconds = age_seconds if age_seconds > CHECKPOINT_INTERVAL_SECONDS else 0
        shadows.append(Shadow(shadow_start, restart.down_time, counted_seconds, has_crashed=not restart.is_graceful))
        shadow_start = restart.up_time
    return [*shadows, Shadow(shadow_start, end, counted_seconds=end - shadow_start)]
