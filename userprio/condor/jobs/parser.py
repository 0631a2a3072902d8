"""Converting job ads to `JobRecords`: the attributes that give each field, and the ads that must be skipped.

The rules that compute usage from the records are in `core.jobs`.
"""

import re
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from userprio.condor.ad_table import AdTable
from userprio.condor.formats.input_files import decode_text
from userprio.condor.formats.raw_table import ParseError, RawAdTable
from userprio.condor.jobs.attributes import JOB_ATTRIBUTES, truncate_string_value
from userprio.condor.jobs.classification import (
    ACTIVE_JOB_STATUSES,
    RecordClassification,
    UnstoredKind,
    classify_job_ads,
    extract_accounts,
    extract_global_job_ids,
    extract_kept_attributes,
    extract_timestamps,
    is_transfer_shadow,
)
from userprio.core.arrays import (
    Floats,
    GroupBy,
    Mask,
    coalesce,
    divide_or_default,
    find_unique,
    is_known,
    is_unknown,
    keep_where,
    take_rows,
)
from userprio.core.jobs.accounts import Account, SkippedRecord
from userprio.core.jobs.records import (
    MAX_CORE_COUNT,
    MAX_MEMORY_MB,
    MAX_TOTAL_SECONDS,
    MAX_WALL_SECONDS,
    JobRecords,
    JobStatus,
    RecordBatch,
    RecordFlag,
    RecordKind,
)
from userprio.core.periods import DAY

_PARALLEL_UNIVERSE = 11
_MAX_REPORTED_SECONDS = 1e15
_MAX_FUTURE_SECONDS = 366 * DAY
"""A record whose time is further in the future is skipped."""
_MAX_SKIPPED_VALUE_BYTES = 1000
"""The number of bytes of each value that are stored for a skipped record."""
_JOB_ID_ASSIGNMENT_PATTERN = re.compile(rb"(?im)^(GlobalJobId|ClusterId|ProcId) = (.{1,%d})" % _MAX_SKIPPED_VALUE_BYTES)


class _SlotResources(NamedTuple):
    """The resources of each job's latest slot."""

    slot_weight: Floats
    has_reported_weight: Mask
    core_count: Floats
    requested_core_count: Floats
    """Known only where it is less than `core_count`."""
    gpu_count: Floats
    memory_mb: Floats
    requested_memory_mb: Floats


class _ReportedTotals(NamedTuple):
    """The cumulative times that each ad reports, and whether the job router copied its job."""

    wall_seconds: Floats
    slot_seconds: Floats
    committed_slot_seconds: Floats
    is_routed: Mask
    has_only_routed_runs: Mask


def parse_job_ads(raw_table: RawAdTable, kept_attribute_names: Iterable[str]) -> RecordBatch:
    """Return the records of the job ads in `raw_table`, and the cause for each ad that is skipped.

    `raw_table` must have the columns of `build_job_projection(kept_attribute_names)`.
    """
    ads = AdTable(raw_table, limit_complexity=True)
    submit_time = extract_timestamps(ads, "QDate")
    first_start_time = extract_timestamps(ads, "JobStartDate")
    start_time = extract_timestamps(ads, "JobCurrentStartDate")
    last_wall_seconds = ads.get_bounded_numbers("LastRemoteWallClockTime", MAX_WALL_SECONDS)
    classification = classify_job_ads(ads, start_time, last_wall_seconds)
    kind, record_time = classification.kind, classification.record_time
    job_ids = extract_global_job_ids(ads, submit_time)
    job_universe = ads.get_bounded_numbers("JobUniverse", 100)

    # Only proc 0 of a parallel job has start dates. For the other procs, only the status shows that they run.
    is_parallel = job_universe == _PARALLEL_UNIVERSE
    is_secondary_proc = is_parallel & (job_ids.proc_id > 0) & (kind == RecordKind.RUNNING) & is_unknown(start_time)
    start_time = np.where(is_secondary_proc, extract_timestamps(ads, "EnteredCurrentStatus"), start_time)
    has_start_time = is_known(start_time) | is_known(first_start_time)
    has_run = has_start_time | (ads.get_numbers("RemoteWallClockTime") != 0)

    resources = _extract_slot_resources(ads, has_run)
    totals = _extract_reported_totals(ads, resources, is_routable=(kind != RecordKind.EPOCH) & ~job_ids.is_forged)
    accounts, account_indices = extract_accounts(ads, job_ids, kind, job_universe, totals.has_only_routed_runs)
    attribute_sets, attribute_set_indices = extract_kept_attributes(
        ads, sorted({name.lower() for name in kept_attribute_names})
    )
    node_count = np.where(is_parallel, np.floor(ads.get_bounded_numbers("MaxHosts", MAX_CORE_COUNT)), 1)
    records = JobRecords(
        schedd_id=job_ids.schedd_index.astype(float),
        cluster_id=job_ids.cluster_id,
        proc_id=job_ids.proc_id,
        global_id_time=job_ids.global_id_time,
        kind=kind,
        account_id=account_indices.astype(float),
        attribute_set_id=attribute_set_indices.astype(float),
        record_time=record_time,
        submit_time=submit_time,
        first_start_time=keep_where(first_start_time, record_time - first_start_time <= MAX_WALL_SECONDS),
        current_start_time=start_time,
        shadow_start_time=keep_where(
            extract_timestamps(ads, "ShadowBday"), (kind == RecordKind.RUNNING) | (kind == RecordKind.EPOCH)
        ),
        last_wall_seconds=np.fmax(last_wall_seconds, _compute_last_run_seconds(ads, classification, start_time)),
        wall_seconds=totals.wall_seconds,
        slot_seconds=totals.slot_seconds,
        committed_slot_seconds=totals.committed_slot_seconds,
        cpu_seconds=_extract_cpu_seconds(ads),
        node_count=np.fmax(node_count, 1),
        slot_weight=resources.slot_weight,
        core_count=resources.core_count,
        requested_core_count=resources.requested_core_count,
        gpu_count=resources.gpu_count,
        memory_mb=resources.memory_mb,
        requested_memory_mb=resources.requested_memory_mb,
        peak_memory_mb=_extract_peak_memory_mb(ads),
        job_status=classification.job_status,
        exit_code=_extract_exit_codes(ads, classification.job_status),
        run_count=_count_runs(ads, has_start_time),
        flag=np.select(
            [job_ids.is_forged, totals.is_routed, is_secondary_proc],
            [RecordFlag.ID_MISMATCH, RecordFlag.ROUTED, RecordFlag.SECONDARY_PROC],
            np.nan,
        ),
    )

    is_storable_kind = (kind != UnstoredKind.NO_USAGE) & (kind != UnstoredKind.STARTD_HISTORY)
    has_account = np.array([account is not None for account in accounts], bool)[account_indices]
    is_skipped, skipped_records = _find_skipped_records(ads, records, is_storable_kind, has_account)
    is_valid = is_storable_kind & ~is_skipped
    is_stored = is_valid & (has_run | (kind != RecordKind.IDLE))
    queue_read_times = GroupBy(job_ids.schedd_index, len(job_ids.schedd_names)).max(
        keep_where(classification.queue_read_time, is_valid & ~job_ids.is_forged)
    )
    used_account_indices = find_unique(account_indices[is_valid])
    account_ids = used_account_indices.searchsorted(account_indices).astype(float)
    return RecordBatch(
        records=take_rows(records._replace(account_id=account_ids), is_stored),
        schedd_names=job_ids.schedd_names,
        accounts=[accounts[account_index] or Account("") for account_index in used_account_indices.tolist()],
        attribute_sets=attribute_sets,
        skipped_records=skipped_records,
        queue_read_times={
            schedd_name: int(read_time)
            for schedd_name, read_time in zip(job_ids.schedd_names, queue_read_times.tolist(), strict=True)
            if is_known(read_time)
        },
        startd_ad_count=int(np.count_nonzero(kind == UnstoredKind.STARTD_HISTORY)),
        is_queue_record=ads.has_attribute("ServerTime")[is_stored],
        # A transfer shadow's LastVacateTime is its own end time, not that of the run whose ad it copies.
        transfer_shadows=take_rows(
            records._replace(last_wall_seconds=last_wall_seconds),
            is_transfer_shadow(ads) & is_known(job_ids.cluster_id),
        ),
    )


def parse_fragment_job_id(fragment: bytes) -> dict[str, str]:
    """Return those of GlobalJobId, ClusterId and ProcId that the truncated record `fragment` has, unparsed."""
    return {decode_text(name): decode_text(value) for name, value in _JOB_ID_ASSIGNMENT_PATTERN.findall(fragment)}


def _find_skipped_records(
    ads: AdTable, records: JobRecords, is_storable_kind: Mask, has_account: Mask
) -> tuple[Mask, list[SkippedRecord]]:
    """Return which of `ads` are skipped, and a `SkippedRecord` for each of those and each truncated record.

    An ad is skipped only if it has a parse error, or lacks a job ID, an account or a plausible time.
    """
    raw_table, has_no_time = ads.raw_table, is_unknown(records.record_time)
    mask_by_cause = {
        "the record has no GlobalJobId": ~ads.has_attribute("GlobalJobId") | is_unknown(records.cluster_id),
        "the record has no AccountingGroup, Owner or User": ~has_account,
        "the job is running, but its ad has no ServerTime": has_no_time & (records.kind == RecordKind.RUNNING),
        "the epoch has no EpochWriteDate": has_no_time & (records.kind == RecordKind.EPOCH),
        "neither CompletionDate nor EnteredCurrentStatus is a time": has_no_time,
        "it ends more than a year from now": records.record_time > time.time() + _MAX_FUTURE_SECONDS,
    }
    error_by_ad_index = dict(raw_table.parse_errors)
    for cause, has_error in mask_by_cause.items():
        for ad_index in np.flatnonzero(has_error & is_storable_kind).tolist():
            error_by_ad_index.setdefault(ad_index, ParseError(raw_table.get_line_number(ad_index), cause))
    skipped_records = [
        SkippedRecord(error.line_number, error.cause, _extract_raw_attributes(raw_table, ad_index))
        for ad_index, error in error_by_ad_index.items()
    ]
    skipped_records += [
        SkippedRecord(error.line_number, error.cause, parse_fragment_job_id(fragment))
        for error, fragment in raw_table.truncated_records
    ]
    is_skipped = np.zeros(ads.ad_count, bool)
    is_skipped[list(error_by_ad_index)] = True
    return is_skipped, sorted(skipped_records, key=lambda record: record.line_number)


def _extract_raw_attributes(raw_table: RawAdTable, ad_index: int) -> dict[str, str]:
    """Return the unparsed `JOB_ATTRIBUTES` of the ad at `ad_index`."""
    return {
        name: decode_text(raw_value[:_MAX_SKIPPED_VALUE_BYTES])
        for name in JOB_ATTRIBUTES
        if (raw_value := raw_table.find_raw_value(ad_index, name.lower()))
    }


def _compute_last_run_seconds(ads: AdTable, classification: RecordClassification, start_time: Floats) -> Floats:
    """Return the time from `start_time` to the end of the last run, or NaN if its end is unknown.

    After a schedd restart, LastRemoteWallClockTime may be less than this.
    """
    was_active = np.isin(ads.get_numbers("LastJobStatus"), ACTIVE_JOB_STATUSES)
    has_reconnected = ads.get_numbers("TotalJobReconnectAttempts") > 0
    vacate_time = keep_where(extract_timestamps(ads, "LastVacateTime"), has_reconnected)
    record_time = classification.record_time
    end_time = np.where(was_active & (classification.kind == RecordKind.HISTORY), record_time, vacate_time)
    return keep_where(end_time - start_time, (start_time <= end_time) & (end_time <= record_time))


def _extract_slot_resources(ads: AdTable, has_run: Mask) -> _SlotResources:
    """Return the resources that were provisioned for `ads`, or else those that they request.

    A request is often an expression, so it is evaluated only where `has_run` and the provisioned amount is unknown.
    """
    core_count = coalesce(
        ads.get_bounded_numbers("MachineAttrCpus0", MAX_CORE_COUNT),
        ads.get_bounded_numbers("CpusProvisioned", MAX_CORE_COUNT),
    )
    requested_core_count = ads.get_bounded_numbers(
        "RequestCpus", MAX_CORE_COUNT, should_evaluate=is_unknown(core_count) & has_run
    )
    requested_core_count = keep_where(requested_core_count, requested_core_count > 0)
    core_count = coalesce(core_count, requested_core_count)

    gpu_count = ads.get_bounded_numbers("GPUsProvisioned", MAX_CORE_COUNT)
    requested_gpu_count = ads.get_bounded_numbers(
        "RequestGPUs", MAX_CORE_COUNT, should_evaluate=is_unknown(gpu_count) & has_run
    )
    memory_mb = ads.get_bounded_numbers("MemoryProvisioned", MAX_MEMORY_MB)
    requested_memory_mb = ads.get_bounded_numbers(
        "RequestMemory", MAX_MEMORY_MB, should_evaluate=is_unknown(memory_mb) & has_run
    )
    reported_weight = ads.get_bounded_numbers("MachineAttrSlotWeight0", MAX_CORE_COUNT)
    return _SlotResources(
        slot_weight=coalesce(reported_weight, keep_where(core_count, core_count > 0), 1),
        has_reported_weight=is_known(reported_weight),
        core_count=core_count,
        requested_core_count=keep_where(requested_core_count, requested_core_count < core_count),
        gpu_count=coalesce(gpu_count, np.where(ads.has_attribute("RequestGPUs"), requested_gpu_count, 0)),
        memory_mb=coalesce(memory_mb, requested_memory_mb),
        requested_memory_mb=requested_memory_mb,
    )


def _extract_reported_totals(ads: AdTable, resources: _SlotResources, is_routable: Mask) -> _ReportedTotals:
    """Return the wall, slot and committed time of `ads`. A missing wall or slot time is derived from the other.

    Negative and implausible totals are preserved, so that the validation in `core.jobs` marks them as doubtful.
    `is_routable` selects the ads in which RoutedToJobId applies; an epoch shows that its job itself ran.
    """
    wall_seconds, slot_seconds = (
        ads.get_numbers(name).clip(-_MAX_REPORTED_SECONDS, _MAX_REPORTED_SECONDS)
        for name in ("RemoteWallClockTime", "CumulativeSlotTime")
    )
    has_slot_time = is_known(slot_seconds) & (slot_seconds != 0)
    # The job router copies wall time and dates back to the original job, but not slot time.
    routed_job_ids, routed_job_indices = ads.factorize_attributes(["RoutedToJobId"])
    has_routed_job = np.array([bool(truncate_string_value(job_id)) for (job_id,) in routed_job_ids])[routed_job_indices]
    is_routed = has_routed_job & is_routable & ~(wall_seconds < 0)
    has_only_routed_runs = is_routed & ~has_slot_time & ~(wall_seconds > MAX_WALL_SECONDS)

    # If the ad has no slot weight, the schedd counted every slot with weight 1.
    slot_weight = resources.slot_weight
    is_unweighted = ~has_slot_time | (~resources.has_reported_weight & (slot_seconds == wall_seconds))
    derived_wall_seconds = np.where(slot_weight > 0, divide_or_default(slot_seconds, slot_weight), slot_seconds)
    derived_wall_seconds = derived_wall_seconds.clip(-_MAX_REPORTED_SECONDS, _MAX_REPORTED_SECONDS)
    needs_wall_time = is_unknown(wall_seconds) | (wall_seconds == 0) | (is_routed & has_slot_time & ~is_unweighted)
    wall_seconds = np.where(needs_wall_time, coalesce(derived_wall_seconds, wall_seconds), wall_seconds)

    committed_slot_seconds = ads.get_bounded_numbers("CommittedSlotTime", MAX_TOTAL_SECONDS)
    committed_seconds = coalesce(ads.get_bounded_numbers("CommittedTime", MAX_WALL_SECONDS), committed_slot_seconds)
    return _ReportedTotals(
        wall_seconds=wall_seconds,
        slot_seconds=np.where(is_unweighted, wall_seconds * slot_weight, slot_seconds),
        committed_slot_seconds=np.where(
            is_unweighted | is_unknown(committed_slot_seconds), committed_seconds * slot_weight, committed_slot_seconds
        ),
        is_routed=is_routed,
        has_only_routed_runs=has_only_routed_runs,
    )


def _extract_cpu_seconds(ads: AdTable) -> Floats:
    """Return the user plus system CPU time of `ads`, or NaN where the user time is unknown."""
    system_cpu_seconds = coalesce(ads.get_bounded_numbers("CumulativeRemoteSysCpu", MAX_TOTAL_SECONDS), 0)
    return ads.get_bounded_numbers("CumulativeRemoteUserCpu", MAX_TOTAL_SECONDS) + system_cpu_seconds


def _extract_peak_memory_mb(ads: AdTable) -> Floats:
    """Return the ResidentSetSize of `ads` in MB, or else their MemoryUsage if it is a literal."""
    resident_kb = ads.get_bounded_numbers("ResidentSetSize", 1024 * MAX_MEMORY_MB)
    memory_usage_mb = ads.get_bounded_numbers("MemoryUsage", MAX_MEMORY_MB, should_evaluate=False)
    return coalesce(np.ceil(resident_kb / 1024), memory_usage_mb)


def _extract_exit_codes(ads: AdTable, job_status: Floats) -> Floats:
    """Return the exit code or negated signal number of each completed job, and NaN for other jobs.

    An eviction also sets a signal in the ad, which is not an exit status.
    """
    flag_values, flag_indices = ads.factorize_attributes(["ExitBySignal"])
    is_signal_exit = np.array([flag_value is True for (flag_value,) in flag_values])[flag_indices]
    signal_number = np.fmax(ads.get_bounded_numbers("ExitSignal", 2**31), 1)
    # On Windows an exit code may be negative. It is converted to the equivalent unsigned 32-bit integer.
    exit_code = ads.get_numbers("ExitCode")
    exit_code = keep_where(exit_code, abs(exit_code) < 2**32) % 2**32
    return keep_where(np.floor(np.where(is_signal_exit, -signal_number, exit_code)), job_status == JobStatus.COMPLETED)


def _count_runs(ads: AdTable, has_start_time: Mask) -> Floats:
    """Return the number of runs of each job.

    A schedd restart can decrease NumJobStarts, and starts a shadow that reconnects instead of starting a run.
    """
    job_start_count, shadow_start_count, reconnect_count = (
        np.floor(ads.get_bounded_numbers(name, 2**31))
        for name in ("NumJobStarts", "NumShadowStarts", "TotalJobReconnectAttempts")
    )
    shadow_run_count = shadow_start_count - coalesce(reconnect_count, 0)
    return np.where(has_start_time, np.fmax(job_start_count, shadow_run_count), job_start_count)
