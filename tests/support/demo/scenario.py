"""The groups and workload of the demo pool in the first quarter of 2026.

- biology does not accept surplus, so its bursts of jobs wait while slots are idle.
- computing runs mostly on borrowed slots, requests far more memory than it uses, and is exhausting its award.
- chemistry submits little in February, and the demand of physics.atlas grows linearly. Groups that borrow slots
  starve both in March.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from tests.support.ad_builders import parse_utc_time
from tests.support.simulation.ground_truth import Account, Job
from tests.support.simulation.settings import DAY, HOUR

START_TIME = parse_utc_time("2026-01-01T00:00")
CRON_START_TIME = parse_utc_time("2026-03-01T00:00")  # Earlier times have only job history.
CURRENT_TIME = parse_utc_time("2026-04-01T12:00")
SCHEDD_NAMES = _FIRST_SCHEDD, _SECOND_SCHEDD = "ap1.example.org", "ap2.example.org"
MACHINE_COUNT = 10
CORES_PER_MACHINE = 40
CORES_PER_JOB = 10
POOL_SIZE = MACHINE_COUNT * CORES_PER_MACHINE
_MIN_BACKLOG_JOBS = 3

# The values that fixtures/demo/groups.conf gives: each group's fraction of its parent, and the quota of its subtree.
QUOTA_FRACTIONS = frozendict(
    {"biology": 0.15, "chemistry": 0.25, "computing": 0.1, "physics": 0.5, "physics.atlas": 0.4, "physics.cms": 0.6}
)
SUBTREE_QUOTAS = frozendict(
    {"biology": 60, "chemistry": 100, "computing": 40, "physics": 200, "physics.atlas": 80, "physics.cms": 120}
)
GROUPS_WITHOUT_SURPLUS = frozenset({"biology"})


class GroupWorkload(NamedTuple):
    """The jobs that one leaf group submits."""

    schedd_name: str
    owners: tuple[str, str]
    project: str
    compute_requested_cores: Callable[[int], float]  # The mean demand, given the zero-based day of the year.
    median_run_hours: float
    cpu_efficiency: float = 0.9
    memory_efficiency: float = 0.7
    requested_memory_mb: int = 20480
    requested_gpus: int = 0
    failed_share: float = 0.03


WORKLOADS_BY_GROUP = frozendict(
    {
        "physics.cms": GroupWorkload(
            schedd_name=_FIRST_SCHEDD,
            owners=("user01", "user02"),
            project="collider",
            compute_requested_cores=lambda day_index: 95 + 40 * math.sin(day_index / 9),
            median_run_hours=20,
        ),
        "physics.atlas": GroupWorkload(
            schedd_name=_FIRST_SCHEDD,
            owners=("user03", "user04"),
            project="collider",
            compute_requested_cores=lambda day_index: 25 + 0.6 * day_index,
            median_run_hours=20,
        ),
        "chemistry": GroupWorkload(
            schedd_name=_SECOND_SCHEDD,
            owners=("user05", "user06"),
            project="catalysis",
            compute_requested_cores=lambda day_index: 15 if 31 <= day_index < 62 else 85,
            median_run_hours=22,
        ),
        "biology": GroupWorkload(
            schedd_name=_SECOND_SCHEDD,
            owners=("user07", "user08"),
            project="genomes",
            compute_requested_cores=lambda day_index: 130 if day_index % 11 < 2 else 15,
            median_run_hours=12,
            cpu_efficiency=0.75,
        ),
        "computing": GroupWorkload(
            schedd_name=_SECOND_SCHEDD,
            owners=("user09", "user10"),
            project="training",
            compute_requested_cores=lambda day_index: 170 if 45 <= day_index < 64 else 45,
            median_run_hours=36,
            cpu_efficiency=0.4,
            memory_efficiency=0.15,
            requested_memory_mb=40960,
            requested_gpus=1,
            failed_share=0.2,
        ),
    }
)


def generate_demo_jobs(rng):
    """Yield all jobs, still idle. A group submits a cluster in each hour in which its backlog is large enough."""
    cluster_id_counters = {schedd_name: itertools.count(1) for schedd_name in SCHEDD_NAMES}
    backlog_jobs = dict.fromkeys(WORKLOADS_BY_GROUP, float(_MIN_BACKLOG_JOBS))
    for hour_start in range(START_TIME, CURRENT_TIME, HOUR):
        for group, workload in WORKLOADS_BY_GROUP.items():
            requested_cores = workload.compute_requested_cores((hour_start - START_TIME) // DAY)
            backlog_jobs[group] += requested_cores / CORES_PER_JOB / workload.median_run_hours
            proc_count = rng.randint(1, 4)
            if backlog_jobs[group] < _MIN_BACKLOG_JOBS:
                continue
            backlog_jobs[group] -= proc_count
            # The first jobs are already queued when the quarter begins.
            submit_time = START_TIME - 600 if hour_start == START_TIME else hour_start - rng.randrange(HOUR)
            account = Account(rng.choices(workload.owners, weights=[7, 3])[0], group, workload.project)
            cluster_id = next(cluster_id_counters[workload.schedd_name])
            for proc_id in range(proc_count):
                yield Job.from_submission(
                    schedd=workload.schedd_name,
                    cluster_id=cluster_id,
                    proc_id=proc_id,
                    submit_time=submit_time,
                    account=account,
                    requested_cores=CORES_PER_JOB,
                    requested_gpus=workload.requested_gpus,
                    requested_memory_mb=workload.requested_memory_mb,
                )
