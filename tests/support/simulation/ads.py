"""A job's ad at a given time, as HTCondor 23.9 shows it in the queue, the epoch history and the history.

Attribute values print as ClassAd text. HTCondor's totals are the integer 0 until the first addition, and then reals.
"""

from signal import SIGTERM

from tests.support.simulation.ground_truth import DOMAIN, ROOT_GROUP, JobStatus

# A shadow sends its counters to the schedd only at this interval, and at the end of its run.
SHADOW_UPDATE_INTERVAL_SECONDS = 900
_CONDOR_VERSION = '"$CondorVersion: 23.9.6 2024-08-08 $"'


def format_history_ad(job):
    """Return the history ad of `job`, without its banner."""
    return _format_ad(_build_schedd_ad(job, job.end_time))


def format_history_banner(job, previous_banner_offset):
    """Return the line that ends the history record of `job`."""
    completion_date = -1 if job.status == JobStatus.REMOVED else job.end_time
    return (
        f"*** Offset = {previous_banner_offset} ClusterId = {job.cluster_id} ProcId = {job.proc_id} "
        f'Owner = "{job.account.owner}" CompletionDate = {completion_date}\n'
    )


def format_epoch_record(job, run):
    """Return the ad and banner that the shadow writes at the end of `run`.

    The ad shows how the run ended, but the schedd has not yet added the run to the totals.
    """
    runs = _list_started_runs(job, run.end)
    ad = (
        _build_identity_attributes(job, run.end)
        | _build_status_attributes(job, run.start)
        | _build_start_attributes(runs, run.end)
        | _build_progress_attributes(job, runs, run.end)
        | _build_total_attributes(runs[:-1], active_run=run, timestamp=run.end)
    )
    if len(runs) == 1:
        ad["GpusProvisioned"] = ad.pop("GPUsProvisioned")
    return (
        f"{_format_ad(ad)}EpochWriteDate = {run.end}\n"
        f"*** EPOCH ClusterId={job.cluster_id} ProcId={job.proc_id} RunInstanceId={ad['NumShadowStarts'] - 1} "
        f'Owner="{job.account.owner}" CurrentTime={run.end}\n'
    )


def format_queue_ad(job, timestamp):
    """Return what `condor_q -l` prints for `job` at `timestamp`."""
    return _format_ad(_build_schedd_ad(job, timestamp) | {"ServerTime": timestamp}, sort_key=str.lower) + "\n"


def _format_ad(ad, sort_key=None):
    return "".join([f"{name} = {ad[name]}\n" for name in sorted(ad, key=sort_key)])


def _list_started_runs(job, timestamp):
    return [run for run in job.runs if run.start <= timestamp]


def _build_schedd_ad(job, timestamp):
    """Return the attributes that the schedd has for `job` at `timestamp`."""
    runs = _list_started_runs(job, timestamp)
    ad = (
        _build_identity_attributes(job, timestamp)
        | _build_status_attributes(job, timestamp)
        | _build_progress_attributes(job, runs, timestamp)
    )
    if runs:
        ad |= _build_start_attributes(runs, timestamp)
    if ad["JobStatus"] == JobStatus.RUNNING:
        return ad | _build_total_attributes(runs[:-1], active_run=runs[-1], timestamp=timestamp)
    if runs:
        ad["LastRemoteHost"] = ad.pop("RemoteHost")
        del ad["ShadowBday"]
    return ad | _build_total_attributes(runs)


def _build_identity_attributes(job, timestamp):
    """Return the id and requests of `job`, and its account at `timestamp`."""
    account = [change.account for change in job.account_changes if change.timestamp <= timestamp][-1]
    ad = {
        "ClusterId": job.cluster_id,
        "CondorVersion": _CONDOR_VERSION,
        "GlobalJobId": f'"{job.id}"',
        "JobUniverse": 5,
        "MaxHosts": 1,
        "MyType": '"Job"',
        "Owner": f'"{account.owner}"',
        "ProcId": job.proc_id,
        "ProjectName": f'"{account.project}"',
        "QDate": job.submit_time,
        "RequestCpus": job.requested_cores,
        "RequestMemory": job.requested_memory_mb,
        "User": f'"{account.owner}@{DOMAIN}"',
    }
    if job.requested_gpus:
        ad["RequestGPUs"] = job.requested_gpus
    if account.group != ROOT_GROUP:
        ad["AccountingGroup"] = f'"{account.name}"'
    # condor_submit sets these two attributes, and an edit of AccountingGroup does not update them.
    original_account = job.account_changes[0].account
    if original_account.group != ROOT_GROUP:
        ad["AcctGroup"] = f'"{original_account.group}"'
        ad["AcctGroupUser"] = f'"{original_account.owner}"'
    return ad


def _build_status_attributes(job, timestamp):
    *earlier_changes, latest_change = [change for change in job.status_changes if change.timestamp <= timestamp]
    ad = {"JobStatus": latest_change.status, "EnteredCurrentStatus": latest_change.timestamp}
    if earlier_changes:
        ad["LastJobStatus"] = earlier_changes[-1].status
    if latest_change.status == JobStatus.COMPLETED:
        ad["CompletionDate"] = latest_change.timestamp
    return ad


def _build_start_attributes(runs, timestamp):
    """Return the attributes that the schedd set when it started the latest shadow up to `timestamp`."""
    latest_run = runs[-1]
    shadow_start_times = [shadow.start for run in runs for shadow in run.shadows if shadow.start <= timestamp]
    ad = {
        "CpusProvisioned": latest_run.cores,
        "GPUsProvisioned": latest_run.gpus,
        "JobCurrentStartDate": latest_run.start,
        "JobRunCount": len(shadow_start_times),
        "JobStartDate": runs[0].start,
        "MachineAttrCpus0": latest_run.cores,
        "MachineAttrSlotWeight0": latest_run.weight,
        "MemoryProvisioned": latest_run.memory_mb,
        "NumShadowStarts": len(shadow_start_times),
        "RemoteHost": f'"slot1_{latest_run.start % 16 + 1}@node{latest_run.start % 7 + 1}.{DOMAIN}"',
        "ShadowBday": shadow_start_times[-1],
    }
    if len(runs) > 1:
        ad["JobLastStartDate"] = runs[-2].start
    return ad


def _has_sent_update(shadow, run, timestamp):
    """Return whether `shadow` has updated the schedd by `timestamp`. A restart discards unsent counters."""
    has_ended_run = shadow is run.shadows[-1] and run.end <= timestamp
    return has_ended_run or min(shadow.end, timestamp) - shadow.start >= SHADOW_UPDATE_INTERVAL_SECONDS


def _build_progress_attributes(job, runs, timestamp):
    """Return the attributes that shadows report: starts, reconnects, CPU time, memory and exit status."""
    start_count = sum(_has_sent_update(run.shadows[0], run, timestamp) for run in runs)
    reconnect_count = sum(_has_sent_update(shadow, run, timestamp) for run in runs for shadow in run.shadows[1:])
    cpu_seconds = [run.cpu_seconds * run.compute_overlap_seconds(0, timestamp) // run.wall_seconds for run in runs]
    ad = {
        "CumulativeRemoteSysCpu": 0.0,
        "CumulativeRemoteUserCpu": float(sum(cpu_seconds)),
        "ExitBySignal": "false",
        "NumJobStarts": start_count,
        "RemoteSysCpu": 0.0,
        "RemoteUserCpu": float(cpu_seconds[-1]) if runs else 0.0,
    }
    if reconnect_count:
        ad["NumJobReconnects"] = reconnect_count
    if start_count or reconnect_count:
        ad["ResidentSetSize"] = job.peak_memory_mb * 1024
        ad["MemoryUsage"] = "((ResidentSetSize + 1023) / 1024)"
    for run in runs:
        if run.end <= timestamp:
            ad |= _build_exit_attributes(job, run)
    return ad


def _build_exit_attributes(job, run):
    """Return the attributes that the end of `run` sets.

    HTCondor never deletes them, so the ExitSignal of an eviction remains after a later successful run.
    """
    if not run.is_committed:
        return {"ExitBySignal": "true", "ExitSignal": SIGTERM, "LastVacateTime": run.end}
    if job.exit_signal:
        return {"ExitBySignal": "true", "ExitSignal": job.exit_signal}
    return {"ExitBySignal": "false", "ExitCode": job.exit_code}


def _build_total_attributes(finished_runs, active_run=None, timestamp=None):
    """Return the schedd's totals over the shadows that have exited.

    A shadow of `active_run` counts as exited if its successor has started by `timestamp`.
    """
    weighted_shadows = [(shadow, run.weight) for run in finished_runs for shadow in run.shadows]
    if active_run:
        started_shadows = [shadow for shadow in active_run.shadows if shadow.start <= timestamp]
        weighted_shadows += [(shadow, active_run.weight) for shadow in started_shadows[:-1]]
    ad = {"CommittedSlotTime": 0, "CommittedTime": 0, "CumulativeSlotTime": 0, "RemoteWallClockTime": 0.0}
    for shadow, weight in weighted_shadows:
        if shadow.counted_seconds or not shadow.has_crashed:
            ad["RemoteWallClockTime"] += shadow.counted_seconds
            ad["CumulativeSlotTime"] += float(shadow.counted_seconds * weight)
        if not shadow.has_crashed:
            ad["LastRemoteWallClockTime"] = float(shadow.counted_seconds)
    if finished_runs and (last_run := finished_runs[-1]).is_committed:
        # Unlike the other totals, these are measured from the run's start, so a restart does not reduce them.
        ad["CommittedTime"] = last_run.wall_seconds
        ad["CommittedSlotTime"] = float(last_run.wall_seconds * last_run.weight)
    return ad
