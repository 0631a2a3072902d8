"""A simulated pool: its ground truth, the ads that HTCondor would write, and the files that cron would find."""

from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path
from random import Random

from tests.support.simulation.ads import format_queue_ad
from tests.support.simulation.cron import exclude_outages, find_unread_records, generate_cron_times, generate_outages
from tests.support.simulation.ground_truth import list_group_and_ancestors
from tests.support.simulation.logs import build_epoch_log, build_history_log
from tests.support.simulation.scheduler import Scheduler
from tests.support.simulation.settings import DAY, HOUR
from tests.support.simulation.site import (
    compute_pool_size,
    compute_quotas,
    format_group_config,
    generate_jobs,
    generate_schedds,
)
from tests.support.simulation.spool import CronRun, Spool

RUN_TOLERANCE_SECONDS = 10


class SimulatedPool:
    """The result of one simulation.

    All events lie in [`start`, `end`), which is the default period of the ground truth methods.
    Their `by` parameter names the field of `Run` to group by.
    """

    def __init__(self, seed, settings):
        self.seed = seed
        self.settings = settings
        self.size = compute_pool_size(settings)
        self.quotas = compute_quotas(self.size)
        self.config = format_group_config(self.quotas)
        self.schedds = {schedd.name: schedd for schedd in generate_schedds(self._create_rng("restarts"), settings)}

        rng = self._create_rng("jobs")
        self.jobs = [job for schedd in self.schedds.values() for job in generate_jobs(rng, settings, schedd)]
        Scheduler(rng, settings, self.schedds, self.size).run_jobs(self.jobs)
        self.runs = [run for job in self.jobs for run in job.runs]

        self.start = settings.start_time
        self.end = max((job.dequeue_time for job in self.jobs), default=self.start) + 1  # The queues have drained.

        self.outages = {name: generate_outages(self._create_rng(f"outages {name}"), settings) for name in self.schedds}
        self._cron_times = generate_cron_times(self._create_rng("cron"), settings, self.end)
        self._read_times = {name: exclude_outages(self._cron_times, self.outages[name]) for name in self.schedds}
        self._archiving_schedds = list(self.schedds)[: settings.archiving_schedd_count]
        self._log_cache = {}

    def _create_rng(self, purpose):
        """Return a separate generator for `purpose`, so that spool and cron settings do not change the jobs."""
        return Random(f"{self.seed} {purpose}")

    # Ground truth.

    def find_runs(self, start=None, end=None):
        """Return the runs that overlap the period from `start` to `end`."""
        start, end = self._resolve_period(start, end)
        first_day = start // DAY
        return [
            run
            for day in _get_day_range(start, end)
            for run in self._runs_by_day.get(day, [])
            if day == max(first_day, run.start // DAY) and run.compute_overlap_seconds(start, end)
        ]

    def compute_slot_seconds(self, start=None, end=None, by="submitter", resource="weight"):
        """Return the sums of seconds times `resource`, a field of `Run` such as "weight", "cores" or "gpus"."""
        start, end = self._resolve_period(start, end)
        totals = Counter()
        for run in self.find_runs(start, end):
            totals[getattr(run, by)] += run.compute_overlap_seconds(start, end) * getattr(run, resource)
        return dict(totals)

    def count_runs(self, start=None, end=None, by="submitter"):
        """Return the counts of the runs that overlap the period from `start` to `end`."""
        return dict(Counter(getattr(run, by) for run in self.find_runs(start, end)))

    def compute_tolerances(self, start=None, end=None, by="submitter"):
        """Return the allowed errors in slot seconds: `RUN_TOLERANCE_SECONDS` times the weight of each run."""
        tolerances = Counter()
        for run in self.find_runs(start, end):
            tolerances[getattr(run, by)] += RUN_TOLERANCE_SECONDS * run.weight
        return dict(tolerances)

    def compute_hourly_subtree_slot_seconds(self):
        """Return {group: {start of a UTC hour: slot seconds}}, including subgroups. `<none>` is the entire pool."""
        totals_by_group = defaultdict(Counter)
        for run in self.runs:
            subtree_totals = [totals_by_group[group] for group in list_group_and_ancestors(run.group)]
            for hour_start in range(run.start - run.start % HOUR, run.end, HOUR):
                slot_seconds = run.compute_overlap_seconds(hour_start, hour_start + HOUR) * run.weight
                for hourly_totals in subtree_totals:
                    hourly_totals[hour_start] += slot_seconds
        return dict(totals_by_group)

    def _resolve_period(self, start, end):
        return (self.start if start is None else int(start), self.end if end is None else int(end))

    @cached_property
    def _runs_by_day(self):
        runs_by_day = defaultdict(list)
        for run in self.runs:
            for day in _get_day_range(run.start, run.end):
                runs_by_day[day].append(run)
        return runs_by_day

    # HTCondor's output.

    def get_history(self, schedd_name):
        """Return the job history of `schedd_name`, as a `RotatingLog`."""
        return self._get_log(build_history_log, schedd_name)

    def get_epoch_history(self, schedd_name):
        """Return the epoch history of `schedd_name`, as a `RotatingLog`."""
        return self._get_log(build_epoch_log, schedd_name)

    def format_queue(self, schedd_name, timestamp):
        """Return the output of `condor_q -allusers -l` on `schedd_name`, after all events at `timestamp`."""
        candidate_jobs = self._queued_jobs_by_day.get((schedd_name, timestamp // DAY), [])
        queued_jobs = [job for job in candidate_jobs if job.submit_time <= timestamp < job.dequeue_time]
        return "".join(format_queue_ad(job, timestamp) for job in queued_jobs)

    def list_rotated_files(self):
        """Return the rotated history files of all schedds."""
        return [file for schedd_name in self.schedds for file in self.get_history(schedd_name).rotated_files]

    def _get_log(self, build_log, schedd_name):
        if schedd_name not in self.schedds:
            raise KeyError(f"schedd_name: unknown schedd {schedd_name!r}; expected one of {list(self.schedds)}")
        if (build_log, schedd_name) not in self._log_cache:
            jobs = [job for job in self.jobs if job.schedd == schedd_name]
            self._log_cache[build_log, schedd_name] = build_log(jobs, self.settings)
        return self._log_cache[build_log, schedd_name]

    @cached_property
    def _queued_jobs_by_day(self):
        jobs_by_day = defaultdict(list)
        for job in self.jobs:
            for day in _get_day_range(job.submit_time, job.dequeue_time):
                jobs_by_day[job.schedd, day].append(job)
        return jobs_by_day

    # Cron's input.

    def iter_cron_runs(self, directory, has_epochs=False):
        """Yield a `CronRun` for each cron time, after updating the files in `directory`/SCHEDD/{spool,archive,copies}.

        A schedd in an outage is omitted, and its directories stay unchanged. The last run includes every schedd.
        """
        rng = self._create_rng("copies")
        spools = {name: self._create_spool(Path(directory), name, has_epochs) for name in self.schedds}
        read_indices = {
            name: {read_time: index for index, read_time in enumerate(read_times)}
            for name, read_times in self._read_times.items()
        }
        for cron_time in self._cron_times:
            paths_by_schedd = {}
            for name, spool in spools.items():
                read_index = read_indices[name].get(cron_time)
                if read_index is None:
                    continue
                if read_index > 0 and rng.random() < self.settings.copy_share:
                    spool.add_copy(rng, self._read_times[name][rng.randrange(read_index)])
                paths_by_schedd[name] = spool.update_files(cron_time)
            if paths_by_schedd:
                yield CronRun(cron_time, paths_by_schedd)

    def find_lost_records(self):
        """Return the history records of the jobs that no cron run finds in any history file."""
        unread_records = [
            record
            for name in self.schedds
            if name not in self._archiving_schedds
            for record in find_unread_records(self.get_history(name), self._read_times[name])
        ]
        unread_counts = Counter(record.job for record in unread_records)
        return [record for record in unread_records if unread_counts[record.job] == len(record.job.write_times)]

    def _create_spool(self, directory, schedd_name, has_epochs):
        logs = [self.get_history(schedd_name)]
        if has_epochs:
            logs.append(self.get_epoch_history(schedd_name))
        return Spool(directory / schedd_name, logs, has_archive=schedd_name in self._archiving_schedds)


def _get_day_range(start, end):
    """Return the UTC days, counted from 1970, that overlap the period from `start` to `end`."""
    return range(start // DAY, (end - 1) // DAY + 1)
