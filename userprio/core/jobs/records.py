"""The stored form of job ads. A record is the state of one job as one ad reports it."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from userprio.core.arrays import Floats, Ints, Mask, is_group_start
from userprio.core.jobs.accounts import Account, KeptAttributes, SkippedRecord

# A reported value above its limit is invalid.
MAX_WALL_SECONDS = 1e8  # About 3 years.
MAX_TOTAL_SECONDS = 1e11  # About 3,000 core-years.
MAX_CORE_COUNT = 1e6
MAX_MEMORY_MB = 1e9  # About 1 PB.

TIME_TOLERANCE_SECONDS = 10
"""The maximum difference between a run's duration by its dates and its duration by the reported totals."""


class RecordKind(IntEnum):
    """The event that a record describes. The values are stored, and a higher one supersedes a lower one."""

    IDLE = 0  # The queue showed the job idle or held.
    RUNNING = 1  # The queue showed the job running.
    EPOCH = 2  # A shadow ended a run.
    HISTORY = 3  # The job left the queue.


class RecordFlag(IntEnum):
    """A special case that applies to a record. The values are stored."""

    ROUTED = 1  # The original of a routed job.
    ID_MISMATCH = 2  # The GlobalJobId names another job.
    SECONDARY_PROC = 3  # A proc of a parallel job other than proc 0.


class JobStatus(IntEnum):
    """Values of HTCondor's JobStatus attribute."""

    IDLE = 1
    RUNNING = 2
    REMOVED = 3
    COMPLETED = 4
    HELD = 5
    BLOCKED = 9


class JobRecords(NamedTuple):
    """A table of records, with one array for each column. Times are Unix seconds, and NaN means unknown.

    `wall_seconds`, `slot_seconds` and `committed_slot_seconds` are the job's reported totals for one node. They exclude
    the active run: see `has_active_run`.
    """

    schedd_id: Floats
    cluster_id: Floats
    proc_id: Floats
    global_id_time: Floats
    """The time in GlobalJobId. With the three ids above, it identifies the job."""
    kind: Floats
    """A `RecordKind`."""
    account_id: Floats
    attribute_set_id: Floats
    record_time: Floats
    """By `kind`: when the job became idle, the queue was read, the epoch was written, or the job left the queue."""
    submit_time: Floats
    first_start_time: Floats
    current_start_time: Floats
    """JobCurrentStartDate, which identifies the run that the record describes."""
    shadow_start_time: Floats
    """ShadowBday. It is later than `current_start_time` if the shadow reconnected to the run."""
    last_wall_seconds: Floats
    """The duration of the most recent run that has ended."""
    wall_seconds: Floats
    slot_seconds: Floats
    committed_slot_seconds: Floats
    cpu_seconds: Floats
    node_count: Floats
    slot_weight: Floats
    core_count: Floats
    requested_core_count: Floats
    """Known only if it is less than `core_count`."""
    gpu_count: Floats
    memory_mb: Floats
    requested_memory_mb: Floats
    peak_memory_mb: Floats
    job_status: Floats
    exit_code: Floats
    """The negated signal number, if a signal ended the job."""
    run_count: Floats
    flag: Floats
    """A `RecordFlag`, or NaN."""

    @property
    def row_count(self) -> int:
        """The number of records."""
        return len(self.record_time)

    @property
    def job_key_columns(self) -> tuple[Floats, ...]:
        """The columns that together identify a job."""
        return self.schedd_id, self.cluster_id, self.proc_id, self.global_id_time

    @property
    def has_active_run(self) -> Mask:
        """Whether each record was written before the schedd added its run to the job's totals."""
        mask: Mask = (self.kind == RecordKind.RUNNING) | (self.kind == RecordKind.EPOCH)
        return mask

    def format_global_job_ids(self, schedd_names: Mapping[int, str]) -> list[str]:
        """Return each record's GlobalJobId. `schedd_names` maps a `schedd_id` to its name."""
        key_columns = (column.astype(np.int64).tolist() for column in self.job_key_columns)
        return [
            f"{schedd_names[schedd_id]}#{cluster_id}.{proc_id}#{global_id_time}"
            for schedd_id, cluster_id, proc_id, global_id_time in zip(*key_columns, strict=True)
        ]

    def compute_job_indices(self) -> Ints:
        """Return the zero-based index of each record's job. The records of a job must be adjacent."""
        return np.cumsum(is_group_start(*self.job_key_columns)) - 1


EMPTY_JOB_RECORDS = JobRecords(*np.empty((len(JobRecords._fields), 0)))


class RecordBatch(NamedTuple):
    """Parsed job ads that have no database ids yet.

    In `records`, the columns `schedd_id`, `account_id` and `attribute_set_id` are indices into `schedd_names`,
    `accounts` and `attribute_sets`.
    """

    records: JobRecords
    schedd_names: list[str]
    accounts: list[Account]
    attribute_sets: list[KeptAttributes]
    skipped_records: list[SkippedRecord]
    queue_read_times: dict[str, int]
    """The time at which each schedd's queue was read, for the schedds that have queue ads in the batch."""
    startd_ad_count: int
    """The number of ads that a startd wrote. They are excluded from `records`."""
    is_queue_record: Mask
    """Which records come from the queue. A finished job can remain there, and does not extend history coverage."""
    transfer_shadows: JobRecords = EMPTY_JOB_RECORDS
    """Records of transfer shadows, which are never stored. Their `account_id` and `attribute_set_id` are invalid."""
