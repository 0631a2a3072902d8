"""Builders of job, submitter and accountant ads in HTCondor's syntax, and readers of the files in fixtures/.

In every builder, `overrides` adds or replaces attributes by their ClassAd names. See `format_long_ad` for the values.
"""

import gzip
import json
import re
import sys
from datetime import datetime
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
FIXTURES = REPOSITORY_ROOT / "fixtures"
BUSY_POOL = FIXTURES / "busy-pool"
USERPRIO_COMMAND = [sys.executable, "-m", "userprio"]
HOUR, DAY = 3600, 86400
T0 = 1772323200  # 2026-03-01 00:00 UTC

ABC_CONFIG = "GROUP_NAMES = a, a.b, a.c\nGROUP_QUOTA_a = 10\nGROUP_QUOTA_a.b = 5\nGROUP_QUOTA_a.c = 5\n"


def parse_utc_time(text):
    """Return the timestamp of `text`, an ISO 8601 time in UTC without a zone suffix."""
    return int(datetime.fromisoformat(text + "Z").timestamp())


def read_text(path):
    """Return the text of the file at `path`, decompressed if its name ends with .gz."""
    return gzip.decompress(path.read_bytes()).decode() if path.suffix == ".gz" else path.read_text()


def read_cases(path):
    """Return the objects in the JSON Lines file at `path`, which is relative to fixtures/cases."""
    return [json.loads(line) for line in read_text(FIXTURES / "cases" / path).splitlines()]


def format_long_ad(attributes):
    """Return `attributes` as `Name = value` lines. A string is written as an expression, and None is omitted."""
    return "".join(f"{name} = {value}\n" for name, value in sorted(attributes.items()) if value is not None)


def make_job_attributes(cluster_id, group, start, seconds, cores):
    """Return the attributes that every kind of job ad has. `group` is the AccountingGroup, or None."""
    return {
        "AccountingGroup": group and f'"{group}"',
        "ClusterId": cluster_id,
        "CpusProvisioned": cores,
        "GlobalJobId": f'"ap#{cluster_id}.0#1700000000"',
        "JobCurrentStartDate": start,
        "JobStartDate": start,
        "JobUniverse": 5,
        "MachineAttrSlotWeight0": cores,
        "MyType": '"Job"',
        "NumShadowStarts": 1,
        "Owner": '"alice"',
        "User": '"alice@x"',
    }


def make_job_ad(cluster_id, group="a.u", start=T0, seconds=HOUR, cores=1, banner=True, **overrides):
    """Return the history ad of a job that ran once, for `seconds` from `start`, and completed.

    It ends with a history file's banner, or with a blank line if `banner` is false.
    """
    end_time = start + seconds
    attributes = make_job_attributes(cluster_id, group, start, seconds, cores) | {
        "CommittedSlotTime": float(seconds * cores),
        "CompletionDate": end_time,
        "CumulativeSlotTime": float(seconds * cores),
        "EnteredCurrentStatus": end_time,
        "JobStatus": 4,
        "LastRemoteWallClockTime": float(seconds),
        "RemoteWallClockTime": float(seconds),
    }
    banner_line = f'*** Offset = 0 ClusterId = {cluster_id} ProcId = 0 Owner = "alice" CompletionDate = {end_time}\n'
    return format_long_ad(attributes | overrides) + (banner_line if banner else "\n")


def make_epoch_ad(
    cluster_id, group="a.u", start=T0, seconds=HOUR, cores=1, run_number=1, previous_wall_seconds=0, **overrides
):
    """Return the epoch ad of a run of `seconds` from `start`. Its totals include only `previous_wall_seconds`."""
    end_time = start + seconds
    attributes = make_job_attributes(cluster_id, group, start, seconds, cores) | {
        "CommittedSlotTime": 0,
        "CumulativeSlotTime": previous_wall_seconds * cores,
        "EpochWriteDate": end_time,
        "JobStatus": 2,
        "NumShadowStarts": run_number,
        "RemoteWallClockTime": float(previous_wall_seconds),
    }
    banner_line = (
        f'*** EPOCH ClusterId={cluster_id} ProcId=0 RunInstanceId={run_number - 1} Owner="alice" '
        f"CurrentTime={end_time}\n"
    )
    return format_long_ad(attributes | overrides) + banner_line


def make_running_ad(cluster_id, group="a.u", start=T0, seconds=HOUR, cores=1, **overrides):
    """Return the queue ad of a job that has been running for `seconds` since `start`."""
    attributes = make_job_attributes(cluster_id, group, start, seconds, cores) | {
        "CommittedSlotTime": 0,
        "CumulativeSlotTime": 0,
        "EnteredCurrentStatus": start,
        "JobStatus": 2,
        "RemoteWallClockTime": 0.0,
        "ServerTime": start + seconds,
        "ShadowBday": start,
    }
    return format_long_ad(attributes | overrides) + "\n"


def make_accountant_dump(timestamp, users, groups=("<none>", "a"), quota=10.0, **overrides):
    """Return the numbered ad that `condor_userprio -l` prints at `timestamp`.

    `users` maps each submitter's name to its accumulated hours and its BeginUsageTime.
    """
    records = [
        {"Name": f'"{name}"', "IsAccountingGroup": "true", "SubtreeQuota": quota, "Requested": 0.0} for name in groups
    ]
    records += [
        {
            "Name": f'"{name}"',
            "IsAccountingGroup": "false",
            "AccountingGroup": '"a"',
            "BeginUsageTime": begin_usage_time,
            "WeightedAccumulatedUsage": float(usage_hours * HOUR),
            "LastUsageTime": timestamp,
        }
        for name, (usage_hours, begin_usage_time) in users.items()
    ]
    defaults = {
        "Priority": 500.0,
        "PriorityFactor": 1000.0,
        "WeightedAccumulatedUsage": 0.0,
        "WeightedResourcesUsed": 0.0,
    }
    attributes = {
        f"{name}{record_number}": value
        for record_number, record in enumerate(records, 1)
        for name, value in (defaults | record).items()
    }
    return format_long_ad(attributes | {"LastUpdate": timestamp, "NumSubmittors": len(records)} | overrides)


def make_submitter_ad(name, timestamp, idle_slots, running_slots, schedd="ap"):
    """Return the collector ad of the submitter `name`, with `idle_slots` requested and `running_slots` in use."""
    attributes = {
        "LastHeardFrom": timestamp,
        "MyType": '"Submitter"',
        "Name": f'"{name}"',
        "ScheddName": f'"{schedd}"',
        "WeightedIdleJobs": idle_slots,
        "WeightedRunningJobs": running_slots,
    }
    return format_long_ad(attributes) + "\n"


def strip_time_since_1970(table):
    """Return `table` with blanks for the time since 1970, which HTCondor prints for a record that has no usage."""
    return re.sub(r"\d{5}\+\d\d:\d", " " * 10, table)


def map_column_by_key(rows, key_column, value_column):
    """Return a dict from `key_column` to `value_column` of each of `rows`."""
    return {row[key_column]: row[value_column] for row in rows}
