"""The job attributes that are read, and the limit on their string values."""

from collections.abc import Iterable

from userprio.core.classad_values import ClassAdValue

MAX_NAME_LENGTH = 500

ACCOUNT_ATTRIBUTES = ("AccountingGroup", "AcctGroup", "AcctGroupUser", "Owner", "User")
NICE_USER_ATTRIBUTES = ("NiceUser", "CondorVersion")
JOB_ATTRIBUTES = (
    *("GlobalJobId", "ClusterId", "ProcId", *ACCOUNT_ATTRIBUTES, *NICE_USER_ATTRIBUTES),
    *("JobUniverse", "RoutedToJobId", "RemotePool", "LastRemotePool"),
    *("JobStatus", "LastJobStatus", "ExitCode", "ExitBySignal", "ExitSignal"),
    *("NumJobStarts", "NumShadowStarts", "TotalJobReconnectAttempts"),
    *("QDate", "JobStartDate", "JobCurrentStartDate", "ShadowBday", "CompletionDate", "EnteredCurrentStatus"),
    *("ServerTime", "EpochWriteDate", "EpochAdType", "RemoteHost", "LastVacateTime", "JobFinishedHookDone"),
    *("RemoteWallClockTime", "LastRemoteWallClockTime", "CumulativeSlotTime", "CommittedSlotTime", "CommittedTime"),
    *("CumulativeRemoteUserCpu", "CumulativeRemoteSysCpu", "ResidentSetSize", "MemoryUsage"),
    *("MaxHosts", "MachineAttrSlotWeight0", "MachineAttrCpus0", "CpusProvisioned", "GPUsProvisioned"),
    *("MemoryProvisioned", "RequestCpus", "RequestGPUs", "RequestMemory"),
)


def build_job_projection(kept_attribute_names: Iterable[str]) -> tuple[str, ...]:
    """Return `JOB_ATTRIBUTES` and `kept_attribute_names` in lowercase, without duplicates."""
    return tuple(dict.fromkeys(name.lower() for name in (*JOB_ATTRIBUTES, *kept_attribute_names)))


def truncate_string_value(value: ClassAdValue) -> str:
    """Return the first `MAX_NAME_LENGTH` characters of `value`, or "" if it is not a string."""
    return value[:MAX_NAME_LENGTH] if isinstance(value, str) else ""
