"""Write a synthetic HTCondor job history file, its group configuration and its true totals.

    python -m tests.tools.benchmarks.make_history --jobs 200000 --users 2000 --groups 200 --days 90 --out DIRECTORY

DIRECTORY receives `history` (long-format ClassAds in completion order, each followed by its banner),
`groups.conf` (the matching negotiator configuration) and `truth.json` (the job count and summed
CumulativeSlotTime of each submitter). The same options always give the same bytes.
"""

import argparse
import enum
import functools
import itertools
import json
import random
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

DAY = 86_400
MAX_RUN_SECONDS = 4 * DAY
_DOMAIN = "example.org"
_SCHEDD_NAME = f"ap1.{_DOMAIN}"
_MAX_GROUP_DEPTH = 3
_MAX_ACTIVE_CLUSTERS = 16


class JobStatus(enum.IntEnum):
    """The values of the JobStatus attribute."""

    IDLE = 1
    RUNNING = 2
    REMOVED = 3
    COMPLETED = 4


class JobFlag(enum.IntFlag):
    """The properties of a job that determine which attributes its ad has."""

    HAS_RUN = enum.auto()
    IS_COMPLETED = enum.auto()
    IS_REMOVED = enum.auto()
    HAS_RESTARTED = enum.auto()
    HAS_HOLD = enum.auto()
    HAS_GROUP = enum.auto()
    HAS_GPU = enum.auto()
    IS_DAG_NODE = enum.auto()


# The attribute lines of every job, and those that each combination of flags adds, as %-format templates.
_COMMON_TEMPLATE = """
Arguments = "--input run%(cluster_id)s/part-%(proc_id)s.root --config conf/analysis.yaml --label \\"pass 2\\""
ClusterId = %(cluster_id)s
Cmd = "/home/%(owner)s/analysis/bin/run_analysis.sh"
CommittedSlotTime = %(committed_slot_seconds)s.0
CommittedSuspensionTime = 0
CommittedTime = %(committed_seconds)s
CondorPlatform = "$CondorPlatform: X86_64-AlmaLinux_9.4 $"
CondorVersion = "$CondorVersion: 23.9.6 2024-08-08 BuildID: 748275 PackageID: 23.9.6-1 $"
CumulativeRemoteSysCpu = %(total_system_cpu_seconds)s.0
CumulativeRemoteUserCpu = %(total_user_cpu_seconds)s.0
CumulativeSlotTime = %(slot_seconds)s.0
CumulativeSuspensionTime = 0
CurrentHosts = 0
DiskUsage = %(disk_kb)s
DiskUsage_RAW = %(disk_kb)s
EnteredCurrentStatus = %(end_time)s
Environment = "HOME=/home/%(owner)s LANG=en_US.UTF-8 OMP_NUM_THREADS=%(cpu_count)s PATH=/opt/software/2024/bin:/usr/local/bin:/usr/bin:/bin LD_LIBRARY_PATH=/opt/software/2024/lib64:/opt/software/2024/lib PYTHONPATH=/home/%(owner)s/analysis/python"
Err = "logs/job.%(cluster_id)s.%(proc_id)s.err"
ExecutableSize = 45
ExecutableSize_RAW = 43
ExitBySignal = false
ExitStatus = 0
FileSystemDomain = "%(domain)s"
GlobalJobId = "%(schedd_name)s#%(cluster_id)s.%(proc_id)s#%(submit_time)s"
ImageSize = %(rss_kb)s
ImageSize_RAW = %(rss_kb)s
In = "/dev/null"
Iwd = "/home/%(owner)s/analysis/run%(cluster_id)s"
JobBatchName = "analysis-%(cluster_id)s"
JobFinishedHookDone = %(end_time)s
JobLeaseDuration = 2400
JobNotification = 0
JobPrio = 0
JobStatus = %(status)s
JobSubmitFile = "analysis.sub"
JobSubmitMethod = 0
JobUniverse = 5
LastJobStatus = %(last_status)s
LastSuspensionTime = 0
LeaveJobInQueue = false
MaxHosts = 1
MinHosts = 1
MyType = "Job"
NumCkpts = 0
NumCkpts_RAW = 0
NumJobCompletions = %(completion_count)s
NumJobStarts = %(start_count)s
NumRestarts = 0
NumSystemHolds = 0
OnExitRemove = NumJobCompletions > 3 || ExitCode =?= 0 || ExitBySignal =?= false
Out = "logs/job.%(cluster_id)s.%(proc_id)s.out"
Owner = "%(owner)s"
PeriodicRemove = (JobStatus == 5 && time() - EnteredCurrentStatus > 604800) || NumJobStarts > 10
ProcId = %(proc_id)s
QDate = %(submit_time)s
Rank = 0.0
RemoteSysCpu = %(system_cpu_seconds)s.0
RemoteUserCpu = %(user_cpu_seconds)s.0
RemoteWallClockTime = %(wall_seconds)s.0
RequestCpus = %(request_cpus)s
RequestDisk = DiskUsage
RequestMemory = %(request_memory)s
Requirements = (TARGET.Arch == "X86_64") && (TARGET.OpSys == "LINUX") && (TARGET.Disk >= RequestDisk) && (TARGET.Memory >= RequestMemory) && (TARGET.Cpus >= RequestCpus) && (TARGET.HasFileTransfer)
ShouldTransferFiles = "YES"
StreamErr = false
StreamOut = false
TargetType = "Machine"
TotalSubmitProcs = %(proc_count)s
TotalSuspensions = 0
TransferIn = false
TransferInput = "conf/analysis.yaml,/data/shared/calibration/constants-v12.db,run%(cluster_id)s/part-%(proc_id)s.root"
TransferInputSizeMB = 118
User = "%(owner)s@%(domain)s"
UserLog = "/home/%(owner)s/analysis/run%(cluster_id)s/logs/job.%(cluster_id)s.log"
WhenToTransferOutput = "ON_EXIT"
"""
_TEMPLATES_BY_FLAGS = frozendict(
    {
        JobFlag.HAS_RUN: """
ActivationDuration = %(last_run_seconds)s
ActivationExecutionDuration = %(last_run_seconds)s
ActivationSetupDuration = 0
ActivationTeardownDuration = 0
BlockReadKbytes = %(disk_kb)s
BlockReads = 1520
BlockWriteKbytes = 20480
BlockWrites = 311
BytesRecvd = 123731968.0
BytesSent = %(disk_kb)s.0
CpusProvisioned = %(cpu_count)s
CpusUsage = %(cpus_usage).16g
DiskProvisioned = 10485760
JobCurrentReconnectAttempt = undefined
JobCurrentStartDate = %(last_start_time)s
JobCurrentStartExecutingDate = %(last_start_time)s
JobRunCount = %(start_count)s
JobStartDate = %(first_start_time)s
LastJobLeaseRenewal = %(end_time)s
LastMatchTime = %(last_start_time)s
LastPublicClaimId = "<192.0.2.%(node_number)s:9618?addrs=192.0.2.%(node_number)s-9618&alias=node%(node_number)s.%(domain)s&noUDP&sock=startd_2114_8c1f>#%(submit_time)s#%(proc_id)s#..."
LastRemoteHost = "slot1_%(slot_number)s@node%(node_number)s.%(domain)s"
LastRemoteWallClockTime = %(last_run_seconds)s.0
MachineAttrCpus0 = %(cpu_count)s
MachineAttrSlotWeight0 = %(cpu_count)s
MemoryProvisioned = %(memory_size_mb)s
MemoryUsage = ((ResidentSetSize + 1023) / 1024)
NumJobMatches = %(start_count)s
NumShadowStarts = %(start_count)s
OrigMaxHosts = 1
RecentBlockReadKbytes = 0
RecentBlockReads = 0
RecentBlockWriteKbytes = 0
RecentBlockWrites = 0
RecentStatsLifetimeStarter = 1200
ResidentSetSize = %(rss_kb)s
ResidentSetSize_RAW = %(rss_kb)s
StartdPrincipal = "execute-side@matchsession/192.0.2.%(node_number)s"
StatsLifetimeStarter = %(last_run_seconds)s
TransferInputStats = [ CedarFilesCountTotal = 4; CedarFilesCountLastRun = 4; CedarSizeBytesTotal = 123731968; CedarSizeBytesLastRun = 123731968 ]
TransferOutputStats = [  ]
""",
        JobFlag.IS_COMPLETED: """
CompletionDate = %(end_time)s
ExitCode = %(exit_code)s
TerminationPending = true
ToE = [ How = "OF_ITS_OWN_ACCORD"; Who = "itself"; When = %(end_time)s; HowCode = 0; ExitCode = %(exit_code)s; ExitBySignal = false ]
""",
        JobFlag.IS_REMOVED: """
RemoveReason = "via condor_rm (by user %(owner)s)"
""",
        JobFlag.HAS_RESTARTED: """
JobLastStartDate = %(previous_start_time)s
LastRejMatchReason = "no match found "
LastRejMatchTime = %(previous_end_time)s
LastVacateTime = %(previous_end_time)s
""",
        JobFlag.HAS_HOLD: """
LastHoldReason = "via condor_hold (by user %(owner)s)"
LastHoldReasonCode = 1
LastHoldReasonSubCode = 0
NumHolds = 1
NumHoldsByReason = [ UserRequest = 1 ]
ReleaseReason = "via condor_release (by user %(owner)s)"
""",
        JobFlag.HAS_GROUP: """
AccountingGroup = "%(group)s.%(owner)s"
AcctGroup = "%(group)s"
AcctGroupUser = "%(owner)s"
ProjectName = "%(project)s"
""",
        JobFlag.HAS_GPU: """
RequestGPUs = 1
RequireGPUs = Capability >= 7.5
""",
        JobFlag.HAS_GPU | JobFlag.HAS_RUN: """
AssignedGPUs = "GPU-5f3a91c2"
GPUsProvisioned = 1
""",
        JobFlag.IS_DAG_NODE: """
DAGManJobId = %(dagman_job_id)s
DAGNodeName = "node_%(cluster_id)s"
DAGParentNodeNames = "prepare"
SubmitEventNotes = "DAG Node: node_%(cluster_id)s"
""",
    }
)
_BANNER_TEMPLATE = (
    '*** Offset = %(previous_banner_offset)s ClusterId = %(cluster_id)s ProcId = %(proc_id)s Owner = "%(owner)s"'
    " CompletionDate = %(completion_date)s"
)
DEFAULT_REQUEST_MEMORY = "ifthenelse(MemoryUsage =!= undefined,MemoryUsage,(ImageSize + 1023) / 1024)"


@dataclass(frozen=True)
class Submitter:
    """A user, and the accounting group of the user's jobs if they have one."""

    owner: str
    group: str | None

    @property
    def name(self) -> str:
        """The name under which the negotiator accounts usage."""
        prefix = f"{self.group}." if self.group else ""
        return f"{prefix}{self.owner}@{_DOMAIN}"


@dataclass
class Cluster:
    """One submission, whose jobs leave the queue interleaved with those of other clusters."""

    submitter: Submitter
    flags: JobFlag
    proc_count: int
    median_run_seconds: float
    submit_time: int
    template_values: dict[str, object]
    cpu_count: int
    next_proc_id: int = 0


class Run(NamedTuple):
    """The start and end time of one run."""

    start: int
    end: int


@dataclass(frozen=True)
class Job:
    """A finished job, with the values for its record template."""

    submitter: Submitter
    flags: JobFlag
    slot_seconds: int
    template_values: dict[str, object]


def generate_groups(rng: random.Random, group_count: int) -> list[str]:
    """Return `group_count` dotted group names, each parent before its children."""
    top_level_count = min(group_count, max(1, round(group_count**0.5)))
    groups = [f"group_{index:02d}" for index in range(top_level_count)]
    parent_groups = list(groups)
    while len(groups) < group_count:
        group = f"{rng.choice(parent_groups)}.team{len(groups)}"
        groups.append(group)
        if group.count(".") + 1 < _MAX_GROUP_DEPTH:
            parent_groups.append(group)
    return groups


def format_group_config(rng: random.Random, groups: list[str]) -> str:
    """Return a negotiator configuration for `groups`, with random dynamic quotas that sum to at most 1 per parent."""
    weights = {group: rng.randint(1, 10) for group in groups}
    total_weights_by_parent: Counter[str] = Counter()
    for group, weight in weights.items():
        total_weights_by_parent[group.rpartition(".")[0]] += weight
    lines = [f"GROUP_NAMES = {', '.join(sorted(groups))}", "GROUP_ACCEPT_SURPLUS = true"]
    for group in sorted(groups):
        quota_per_mille = max(1, 950 * weights[group] // total_weights_by_parent[group.rpartition(".")[0]])
        lines.append(f"GROUP_QUOTA_DYNAMIC_{group} = {quota_per_mille / 1000}")
    return "\n".join([*lines, ""])


def generate_submitters(rng: random.Random, submitter_count: int, groups: list[str]) -> list[Submitter]:
    """Return `submitter_count` submitters in random `groups`. About 5% have no group."""
    return [
        Submitter(f"user{index:04d}", rng.choice(groups) if groups and rng.random() > 0.05 else None)
        for index in range(submitter_count)
    ]


def generate_cluster(rng: random.Random, cluster_id: int, submitter: Submitter, first_end_time: int) -> Cluster:
    """Return a cluster that was submitted early enough for its first job to end at `first_end_time`."""
    flags = JobFlag.HAS_GROUP if submitter.group else JobFlag(0)
    for flag, probability in ((JobFlag.HAS_GPU, 0.05), (JobFlag.IS_DAG_NODE, 0.2)):
        if rng.random() < probability:
            flags |= flag
    proc_count = min(200, int(rng.lognormvariate(1.2, 1.3)) + 1)
    cpu_count = rng.choices((1, 2, 4, 8, 32), (70, 8, 10, 10, 2))[0]
    memory_size_mb = cpu_count * rng.choice((1024, 2048, 4096))
    median_run_seconds = min(rng.lognormvariate(7.8, 1.5), MAX_RUN_SECONDS / 2)
    submit_time = first_end_time - int(3 * median_run_seconds + rng.expovariate(1 / 3600)) - 60
    cpus_expression = f"ifThenElse(TARGET.Cpus =!= undefined,min({{ TARGET.Cpus,{cpu_count} }}),1)"
    template_values: dict[str, object] = {
        "domain": _DOMAIN,
        "schedd_name": _SCHEDD_NAME,
        "owner": submitter.owner,
        "group": submitter.group,
        "project": f"project{cluster_id % 40:02d}",
        "cluster_id": cluster_id,
        "dagman_job_id": cluster_id - 1,
        "proc_count": proc_count,
        "submit_time": submit_time,
        "cpu_count": cpu_count,
        "memory_size_mb": memory_size_mb,
        "request_cpus": cpus_expression if rng.random() < 0.03 else cpu_count,
        "request_memory": DEFAULT_REQUEST_MEMORY if rng.random() < 0.3 else memory_size_mb,
    }
    return Cluster(submitter, flags, proc_count, median_run_seconds, submit_time, template_values, cpu_count)


def generate_jobs(
    rng: random.Random, job_count: int, submitters: list[Submitter], start_time: int, end_time: int
) -> Iterator[Job]:
    """Yield `job_count` jobs in the order of their end times. The submitters' frequencies follow Zipf's law."""
    cumulative_weights = list(itertools.accumulate(1 / rank for rank in range(1, len(submitters) + 1)))
    cluster_ids = itertools.count(1000)
    active_clusters: list[Cluster] = []
    for job_index in range(job_count):
        job_end_time = start_time + int((end_time - start_time) * (job_index + rng.random()) / job_count)
        if len(active_clusters) < _MAX_ACTIVE_CLUSTERS:
            submitter = rng.choices(submitters, cum_weights=cumulative_weights)[0]
            active_clusters.append(generate_cluster(rng, next(cluster_ids), submitter, job_end_time))
        cluster_index = rng.randrange(len(active_clusters))
        cluster = active_clusters[cluster_index]
        yield _generate_job(rng, cluster, job_end_time)
        cluster.next_proc_id += 1
        if cluster.next_proc_id == cluster.proc_count:
            del active_clusters[cluster_index]


def write_history(path: Path, jobs: Iterator[Job], attribute_order: str) -> dict[str, object]:
    """Write `jobs` to the history file `path`, and return their true totals, overall and by submitter."""
    job_counts: Counter[str] = Counter()
    slot_seconds: Counter[str] = Counter()
    file_size = previous_banner_offset = 0
    with path.open("wb") as file:
        for job in jobs:
            job.template_values["previous_banner_offset"] = previous_banner_offset
            record = (_build_record_template(job.flags, attribute_order) % job.template_values).encode()
            file.write(record)
            previous_banner_offset = file_size + record.rindex(b"*** ")
            file_size += len(record)
            submitter_name = job.submitter.name
            job_counts[submitter_name] += 1
            slot_seconds[submitter_name] += job.slot_seconds
    return {
        "totals": {"jobs": job_counts.total(), "slot_time": slot_seconds.total(), "bytes": file_size},
        "submitters": {
            name: {"jobs": job_counts[name], "slot_time": slot_seconds[name]} for name in sorted(job_counts)
        },
    }


@functools.cache
def _build_record_template(flags: JobFlag, attribute_order: str) -> str:
    """Return the ad and banner of a job with `flags`, as a %-format string."""
    flag_templates = [template for required_flags, template in _TEMPLATES_BY_FLAGS.items() if required_flags in flags]
    lines = [line for template in [_COMMON_TEMPLATE, *flag_templates] for line in template.splitlines() if line]

    def get_attribute_name(line: str) -> str:
        return line.partition(" ")[0].lower()

    if attribute_order == "sorted":
        lines.sort(key=get_attribute_name)
    else:  # The iteration order of a hash table depends on its set of keys.
        line_count = len(lines)  # A list appears empty while it is being sorted.
        lines.sort(key=lambda line: zlib.adler32(get_attribute_name(line).encode()) * line_count % 251)
    return "\n".join([*lines, _BANNER_TEMPLATE, ""])


def _generate_runs(rng: random.Random, cluster: Cluster, end_time: int) -> list[Run]:
    """Return the runs of a job of `cluster` that ends at `end_time`, earliest first. The list can be empty."""
    runs: list[Run] = []
    run_end = end_time
    for _ in range(rng.choices((0, 1, 2, 3), (4, 88, 6, 2))[0]):
        run_seconds = min(int(cluster.median_run_seconds * rng.lognormvariate(0, 0.4)) + 1, MAX_RUN_SECONDS)
        run_start = max(run_end - run_seconds, cluster.submit_time + 1)
        if run_start >= run_end:
            break
        runs.append(Run(run_start, run_end))
        run_end = run_start - rng.randint(20, 900)
    return runs[::-1]


def _generate_job(rng: random.Random, cluster: Cluster, end_time: int) -> Job:
    """Return the next job of `cluster`, which completes or is removed at `end_time`."""
    runs = _generate_runs(rng, cluster, end_time)
    is_completed = bool(runs) and rng.random() > 0.03
    flags = cluster.flags | (JobFlag.IS_COMPLETED if is_completed else JobFlag.IS_REMOVED)
    if rng.random() < 0.03:
        flags |= JobFlag.HAS_HOLD
    wall_seconds = sum(run.end - run.start for run in runs)
    slot_seconds = wall_seconds * cluster.cpu_count
    last_run_seconds = end_time - runs[-1].start if runs else 0
    committed_seconds = last_run_seconds if is_completed else 0
    cpus_usage = cluster.cpu_count * rng.uniform(0.3, 0.97)
    template_values = cluster.template_values | {
        "proc_id": cluster.next_proc_id,
        "end_time": end_time,
        "completion_date": end_time if is_completed else -1,
        "status": JobStatus.COMPLETED if is_completed else JobStatus.REMOVED,
        "last_status": JobStatus.RUNNING if runs else JobStatus.IDLE,
        "completion_count": int(is_completed),
        "exit_code": int(rng.random() < 0.08),
        "start_count": len(runs),
        "wall_seconds": wall_seconds,
        "last_run_seconds": last_run_seconds,
        "slot_seconds": slot_seconds,
        "committed_seconds": committed_seconds,
        "committed_slot_seconds": committed_seconds * cluster.cpu_count,
        "cpus_usage": cpus_usage,
        "user_cpu_seconds": int(last_run_seconds * cpus_usage),
        "system_cpu_seconds": int(last_run_seconds * cpus_usage * 0.02),
        "total_user_cpu_seconds": int(wall_seconds * cpus_usage),
        "total_system_cpu_seconds": int(wall_seconds * cpus_usage * 0.02),
        "rss_kb": 20_000 + rng.getrandbits(19),
        "disk_kb": 120_000 + rng.getrandbits(21),
        "node_number": 1 + rng.getrandbits(7),
        "slot_number": 1 + rng.getrandbits(5),
    }
    if runs:
        flags |= JobFlag.HAS_RUN
        template_values |= {"first_start_time": runs[0].start, "last_start_time": runs[-1].start}
    if len(runs) > 1:
        flags |= JobFlag.HAS_RESTARTED
        template_values |= {"previous_start_time": runs[-2].start, "previous_end_time": runs[-2].end}
    return Job(cluster.submitter, flags, slot_seconds, template_values)


def parse_timestamp(text: str) -> int:
    """Return the Unix time in `text`: seconds, or an ISO 8601 time that is in UTC unless it has an offset."""
    if text.isdigit():
        return int(text)
    parsed_time = datetime.fromisoformat(text)
    return int(parsed_time.replace(tzinfo=parsed_time.tzinfo or UTC).timestamp())


def main() -> None:
    """Write the three files that the command line specifies."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_argument = parser.add_argument
    add_argument("--jobs", type=int, default=10_000, help="job records (default: %(default)s)")
    add_argument("--users", type=int, default=200, help="possible submitters (default: %(default)s)")
    add_argument("--groups", type=int, default=20, help="groups in the tree (default: %(default)s)")
    add_argument("--days", type=float, default=30, help="days of completions (default: %(default)s)")
    add_argument("--end", type=parse_timestamp, default="2026-01-01", help="end of period (default: %(default)s)")
    add_argument("--seed", type=int, default=1, help="random seed (default: %(default)s)")
    add_argument("--order", choices=("sorted", "hashed"), default="sorted", help="attribute order in an ad")
    add_argument("--out", type=Path, required=True, help="output directory")
    options = parser.parse_args()
    for option_name, minimum in (("users", 1), ("jobs", 0), ("groups", 0), ("days", 0)):
        if (value := getattr(options, option_name)) < minimum:
            parser.error(f"--{option_name} must be at least {minimum}, got {value}")

    rng = random.Random(options.seed)
    groups = generate_groups(rng, options.groups)
    submitters = generate_submitters(rng, options.users, groups)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "groups.conf").write_text(format_group_config(rng, groups))
    jobs = generate_jobs(rng, options.jobs, submitters, options.end - int(options.days * DAY), options.end)
    true_totals = write_history(options.out / "history", jobs, options.order)
    (options.out / "truth.json").write_text(json.dumps(true_totals, indent=1) + "\n")


if __name__ == "__main__":
    main()
