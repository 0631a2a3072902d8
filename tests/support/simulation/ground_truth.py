"""The ground truth of a simulation: schedds, jobs and runs as plain values."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

DOMAIN = "example.org"
ROOT_GROUP = "<none>"


class JobStatus(IntEnum):
    """The values of the JobStatus attribute."""

    IDLE = 1
    RUNNING = 2
    REMOVED = 3
    COMPLETED = 4
    HELD = 5


class Restart(NamedTuple):
    """One graceful restart or crash of a schedd."""

    down_time: int
    up_time: int
    is_graceful: bool
    checkpoint_time: int  # When the schedd last saved the wall time of its running jobs.
    has_duplicate_write: bool  # The crash occurs as a job is written to the history, if any job is running.


class Schedd(NamedTuple):
    """A schedd and its restarts, in time order."""

    name: str
    restarts: list[Restart]

    def get_next_up_time(self, timestamp):
        """Return `timestamp` or, if the schedd is down then, the end of that downtime."""
        up_times = (restart.up_time for restart in self.restarts if restart.down_time <= timestamp < restart.up_time)
        return next(up_times, timestamp)

    def find_restarts(self, start, end):
        """Return the restarts that begin strictly between `start` and `end`."""
        return [restart for restart in self.restarts if start < restart.down_time < end]


class Account(NamedTuple):
    """The owner, group and project that a job's usage is charged to."""

    owner: str
    group: str
    project: str

    @property
    def name(self):
        """The submitter name without its domain."""
        return self.owner if self.group == ROOT_GROUP else f"{self.group}.{self.owner}"


class AccountChange(NamedTuple):
    """A job's account from `timestamp` on."""

    timestamp: int
    account: Account


class StatusChange(NamedTuple):
    """A job's status from `timestamp` on."""

    timestamp: int
    status: JobStatus


class Shadow(NamedTuple):
    """The process that monitors a run. Each restart of the schedd replaces it."""

    start: int
    end: int
    counted_seconds: int  # The part of its lifetime that is added to the job's totals.
    has_crashed: bool = False


class Run(NamedTuple):
    """One period in which a job occupies a slot.

    If the program exits while the schedd is down, the slot stays occupied until the schedd is up again.
    """

    schedd: str
    submitter: str
    group: str
    project: str
    start: int
    end: int
    weight: int
    cores: int
    gpus: int
    memory_mb: int
    cpu_seconds: int
    is_committed: bool
    shadows: list[Shadow]

    @property
    def wall_seconds(self):
        """The length of the run."""
        return self.end - self.start

    def compute_overlap_seconds(self, start, end):
        """Return the seconds of the run that lie between `start` and `end`."""
        return max(0, min(self.end, end) - max(self.start, start))


@dataclass(eq=False, slots=True)
class Job:
    """A job's requests, and the lifecycle that the scheduler fills in."""

    schedd: str
    cluster_id: int
    proc_id: int
    submit_time: int
    requested_cores: int
    requested_gpus: int
    requested_memory_mb: int
    account_changes: list[AccountChange]
    status_changes: list[StatusChange]
    runs: list[Run] = field(default_factory=list)
    write_times: list[int] = field(default_factory=list)  # Of its history records. A crash can cause a second one.
    peak_memory_mb: int | None = None
    exit_code: int | None = None
    exit_signal: int | None = None

    @classmethod
    def from_submission(cls, *, submit_time, account, **fields):
        """Return a job that is idle and charged to `account` from `submit_time` on."""
        return cls(
            submit_time=submit_time,
            account_changes=[AccountChange(submit_time, account)],
            status_changes=[StatusChange(submit_time, JobStatus.IDLE)],
            **fields,
        )

    @property
    def id(self):
        """The GlobalJobId."""
        return f"{self.schedd}#{self.cluster_id}.{self.proc_id}#{self.submit_time}"

    @property
    def account(self):
        """The latest account, which the history record shows. An edit can follow the last run."""
        return self.account_changes[-1].account

    @property
    def status(self):
        """The latest status."""
        return self.status_changes[-1].status

    @property
    def end_time(self):
        """The time of completion or removal. A late job is written to the history long after it."""
        return self.status_changes[-1].timestamp

    @property
    def dequeue_time(self):
        """The time of the last history write, at which the job leaves the queue."""
        return self.write_times[-1]

    @property
    def outcome(self):
        """One of "removed", "completed" and "failed"."""
        if self.status == JobStatus.REMOVED:
            return "removed"
        return "completed" if self.exit_code == 0 else "failed"

    @property
    def wait_seconds(self):
        """The time from submission to the first start, or None if the job never started."""
        return self.runs[0].start - self.submit_time if self.runs else None

    def set_status(self, status, timestamp):
        """Record that the job enters `status` at `timestamp`."""
        self.status_changes.append(StatusChange(timestamp, status))


def list_group_and_ancestors(group):
    """Return `group`, its parent, and so on up to and including the root group."""
    if group == ROOT_GROUP:
        return [ROOT_GROUP]
    return [group, *list_group_and_ancestors(group.rpartition(".")[0] or ROOT_GROUP)]
