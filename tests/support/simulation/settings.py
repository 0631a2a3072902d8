"""The parameters of a simulated pool."""

from dataclasses import dataclass

HOUR = 3600
DAY = 24 * HOUR

# Disables every fault, so that a test can enable one: `FAULT_FREE_SETTINGS | {"held_share": 0.2}`.
FAULT_FREE_SETTINGS = frozendict(
    evicted_share=0,
    held_share=0,
    removed_share=0,
    failed_share=0,
    late_share=0,
    restart_count=0,
    outage_count=0,
)


@dataclass(frozen=True)
class SimulationSettings:
    """The workload, faults, spools and cron schedule of a pool. A share or count of 0 disables its feature."""

    start_time: int = 1_767_226_637  # 2026-01-01 00:17:17 UTC
    days: float = 14  # Length of the submission period. The queues drain after it.
    jobs_per_day: float = 82  # Summed over all schedds.
    median_run_hours: float = 1.5
    schedd_count: int = 3
    pool_size: int | None = None  # In slot weight. The default gives a utilization of about two thirds.
    first_cluster_id: int = 1
    max_procs_per_cluster: int = 3
    gpu_weight: int = 4  # Slot weight = cores + GPUs * gpu_weight.

    # Probabilities for each run.
    evicted_share: float = 0.12
    held_share: float = 0.04
    larger_slot_share: float = 0.15  # The slot has twice the requested cores and memory.

    # Probabilities for each job.
    removed_share: float = 0.04  # Applies to each wait and to each run.
    edited_share: float = 0.25  # The group or project is edited. Applies after each eviction or hold.
    failed_share: float = 0.1
    late_share: float = 0.1  # The job stays in the queue after completion, for up to `max_late_days`.
    max_late_days: float = 5

    # Schedd restarts.
    restart_count: int = 4  # For each schedd, over the simulation.
    graceful_share: float = 0.3  # The other restarts are crashes.
    duplicate_share: float = 0.5  # Share of crashes that occur just as a job is written to the history.

    # Spool directories.
    records_per_file: int = 50
    max_rotations: int = 2
    time_zone: str = "America/Chicago"  # Of the timestamps in the names of rotated files.
    archiving_schedd_count: int = 0  # The first N schedds archive expired rotations instead of deleting them.

    # Cron.
    cron_interval_hours: float = 6
    outage_count: int = 1  # For each schedd, over the simulation.
    max_outage_factor: float = 2  # Multiple of the time in which a schedd fills all the files that it retains.
    copy_share: float = 0  # Share of a schedd's cron runs that find a new copy of an earlier version of a file.

    @property
    def submission_seconds(self):
        """The length of the submission period."""
        return round(self.days * DAY)
