"""Classifying job ads by the keys under which they are stored: job id, record kind, account and kept attributes.

Few ads differ in those, so each distinct value is computed once. The imports that need numpy are lazy, because the
pool client calls `build_job_account` for commands that do not otherwise load it.

Both are derived from banners and attributes that a daemon writes and a submitter cannot set.
"""

import functools
import hashlib
import re
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from userprio.condor.ad_table import AdTable
from userprio.condor.formats.raw_table import BANNER_COLUMN, factorize_raw_columns
from userprio.condor.jobs.attributes import (
    ACCOUNT_ATTRIBUTES,
    MAX_NAME_LENGTH,
    NICE_USER_ATTRIBUTES,
    truncate_string_value,
)
from userprio.core.arrays import UNKNOWN, Floats, Ints, Mask, coalesce, is_known, is_unknown, keep_where
from userprio.core.classad_values import CLASSAD_UNDEFINED, ClassAdValue, Expr, format_classad_value
from userprio.core.groups import NICE_USER_GROUP
from userprio.core.jobs.accounts import ROUTED_REASON, Account, KeptAttributes
from userprio.core.jobs.records import TIME_TOLERANCE_SECONDS, JobStatus, RecordKind
from userprio.core.periods import MAX_TIMESTAMP
lazy from userprio.core.arrays import factorize_keys

ACTIVE_JOB_STATUSES = (2, 6, 7)
"""The values of JobStatus for running, transferring output and suspended."""

_MAX_TRANSFER_SHADOW_PROC_ID = -1000
_BANNER_PREFIX_BYTES = 32
_HISTORY_BANNER_PATTERN = re.compile(rb"(?i)\*+ *(Offset ?|ClusterId |ProcId )")
_EPOCH_BANNER_PATTERN = re.compile(rb"(?i)\*+ *(?:([a-z]+) )?ClusterId")
_BANNER_TIME_PATTERN = re.compile(rb'(?i)[^"]*(?:"[^"]*")? CurrentTime=([0-9]{10})(?![0-9])')
"""Matches from the start of a banner. Owner is the only string before CurrentTime; later ones are submitter text."""


_UNKNOWN_SCHEDD_NAME = "(unknown)"
_JOB_ID_PATTERN = re.compile(r"([0-9]{1,15})\.([0-9]{1,15})(?:#([0-9]{1,15}))?")
_MAX_JOB_ID_NUMBER = 2**31


_NICE_USER_GROUP_MIN_VERSION = (8, 9, 9)
_EXEMPTION_REASON_BY_UNIVERSE = frozendict({7: "scheduler universe", 9: "grid universe", 12: "local universe"})


class UnstoredKind(IntEnum):
    """The kinds of ad that are not stored. The values are disjoint from those of `RecordKind`."""

    NO_USAGE = -1  # The start of a run, the statistics of a transfer, or a transfer shadow.
    STARTD_HISTORY = -2  # A startd's record of a run.
    UNKNOWN = -3  # The banner is absent or does not determine the kind. `classify_job_ads` never returns this.


class RecordClassification(NamedTuple):
    """The kind, time and job status of each ad."""

    kind: Floats
    """A `RecordKind` or an `UnstoredKind`."""
    record_time: Floats
    job_status: Floats
    queue_read_time: Floats
    """The ServerTime of an ad from the job queue, and NaN for other ads."""


def extract_timestamps(ads: AdTable, name: str) -> Floats:
    """Return the attribute `name` where it is a valid Unix time, and NaN elsewhere. HTCondor writes 0 for no time."""
    timestamps = np.floor(ads.get_bounded_numbers(name, MAX_TIMESTAMP - 1))
    return keep_where(timestamps, timestamps > 0)


def is_transfer_shadow(ads: AdTable) -> Mask:
    """Return which of `ads` a transfer shadow wrote. A submitter can set IsTransferShadow, but not ProcId."""
    return ads.get_numbers("ProcId", should_evaluate=False) <= _MAX_TRANSFER_SHADOW_PROC_ID


def classify_job_ads(ads: AdTable, start_time: Floats, last_wall_seconds: Floats) -> RecordClassification:
    """Return the kind and time of `ads`, given the `start_time` and reported `last_wall_seconds` of the latest run."""
    job_status = np.floor(ads.get_bounded_numbers("JobStatus", 100))
    status_time, server_time = extract_timestamps(ads, "EnteredCurrentStatus"), extract_timestamps(ads, "ServerTime")
    banner_kind, banner_time = _parse_banners(ads)
    kind = _infer_record_kinds(ads, banner_kind, job_status, start_time)

    completion_time = _extract_completion_times(ads, job_status, start_time, status_time)
    history_time = coalesce(completion_time, status_time)
    epoch_time = coalesce(banner_time, extract_timestamps(ads, "EpochWriteDate"))
    # An idle job's record time is constant, so that reading the queue again changes nothing.
    idle_start_time = np.fmin(np.fmax(status_time, np.rint(start_time + last_wall_seconds)), server_time)
    record_time = np.select(
        [kind == RecordKind.HISTORY, kind == RecordKind.EPOCH, kind == RecordKind.RUNNING],
        [history_time, epoch_time, server_time],
        idle_start_time,
    )

    default_status = np.where(
        kind == RecordKind.HISTORY,
        np.where(is_known(completion_time), JobStatus.COMPLETED, JobStatus.REMOVED),
        JobStatus.RUNNING,
    )
    is_in_queue = (kind == RecordKind.RUNNING) | (kind == RecordKind.IDLE)
    return RecordClassification(
        kind, record_time, coalesce(job_status, default_status), keep_where(server_time, is_in_queue)
    )


def _extract_completion_times(ads: AdTable, job_status: Floats, start_time: Floats, status_time: Floats) -> Floats:
    """Return CompletionDate where the job left the queue then: from `start_time` and QDate to `status_time`."""
    completion_time = extract_timestamps(ads, "CompletionDate")
    is_after_start = (completion_time >= start_time) | (
        is_unknown(start_time) & ((job_status != JobStatus.REMOVED) | is_unknown(status_time))
    )
    is_too_early = completion_time < extract_timestamps(ads, "QDate")
    is_too_late = completion_time > status_time + TIME_TOLERANCE_SECONDS
    return keep_where(completion_time, is_after_start & ~is_too_early & ~is_too_late)


def _parse_banners(ads: AdTable) -> tuple[Floats, Floats]:
    """Return the kind that each ad's banner indicates, and the CurrentTime of each epoch banner."""
    banners = ads.raw_table.get_column(BANNER_COLUMN)
    prefixes, _ = banners.slice_prefix(_BANNER_PREFIX_BYTES).partition(b"=")
    unique_indices, inverse_indices = factorize_raw_columns([prefixes])
    kind = np.array(list(map(_classify_banner, prefixes.take_values(unique_indices))), float)[inverse_indices]
    epoch_indices, banner_time = np.flatnonzero(kind == RecordKind.EPOCH), np.full(ads.ad_count, UNKNOWN)
    time_matches = map(_BANNER_TIME_PATTERN.match, banners.take_values(epoch_indices))
    banner_time[epoch_indices] = [int(match[1]) if match else UNKNOWN for match in time_matches]
    return kind, banner_time


def _classify_banner(prefix: bytes) -> RecordKind | UnstoredKind:
    """Return the kind for a banner whose text before the first `=` is `prefix`.

    A history banner starts with Offset or has spaces around `=`. An epoch banner does neither.
    """
    if _HISTORY_BANNER_PATTERN.fullmatch(prefix):
        return RecordKind.HISTORY
    epoch_match = _EPOCH_BANNER_PATTERN.fullmatch(prefix)
    if epoch_match is None:
        return UnstoredKind.UNKNOWN
    ad_type = epoch_match[1] or b"epoch"
    return RecordKind.EPOCH if ad_type.lower() == b"epoch" else UnstoredKind.NO_USAGE


def _infer_record_kinds(ads: AdTable, banner_kind: Floats, job_status: Floats, start_time: Floats) -> Floats:
    """Return the kind of each of `ads`, from the first rule that applies to it."""
    # The schedd deletes RemoteHost and ShadowBday when a run ends, and sets JobFinishedHookDone when the job leaves.
    has_shadow = (
        ads.has_attribute("RemoteHost") & ads.has_attribute("ShadowBday") & ~ads.has_attribute("JobFinishedHookDone")
    )
    is_finished = (job_status == JobStatus.COMPLETED) | (job_status == JobStatus.REMOVED)
    is_active = np.isin(job_status, ACTIVE_JOB_STATUSES)
    queue_kind = np.where(is_active | is_finished, RecordKind.RUNNING, RecordKind.IDLE).astype(float)
    epoch_kind = np.where(_is_run_end(ads, start_time), RecordKind.EPOCH, UnstoredKind.NO_USAGE).astype(float)
    rules: list[tuple[Mask, Floats | int]] = [
        (is_transfer_shadow(ads), UnstoredKind.NO_USAGE),
        ((banner_kind == RecordKind.HISTORY) & is_finished & has_shadow, UnstoredKind.STARTD_HISTORY),
        (banner_kind != UnstoredKind.UNKNOWN, banner_kind),
        (is_finished & ~has_shadow, RecordKind.HISTORY),
        (ads.has_attribute("ServerTime"), queue_kind),
        (ads.has_attribute("EpochWriteDate") & (is_active | is_finished | is_unknown(job_status)), epoch_kind),
        (is_finished, UnstoredKind.STARTD_HISTORY),
        (is_active, RecordKind.RUNNING),
        (is_known(job_status), RecordKind.IDLE),
    ]
    conditions, kinds = [condition for condition, _ in rules], [kind for _, kind in rules]
    return np.select(conditions, kinds, RecordKind.HISTORY).astype(float)


def _is_run_end(ads: AdTable, start_time: Floats) -> Mask:
    """Return which of `ads` have a `start_time`, and an EpochAdType that is absent or EPOCH."""
    ad_types, ad_type_indices = ads.factorize_attributes(["EpochAdType"])
    is_epoch = np.array([ad_type == CLASSAD_UNDEFINED or str(ad_type).upper() == "EPOCH" for (ad_type,) in ad_types])
    is_run_end: Mask = is_epoch[ad_type_indices] & is_known(start_time)
    return is_run_end


class GlobalJobIds(NamedTuple):
    """The components of each ad's GlobalJobId."""

    schedd_names: list[str]
    schedd_index: Ints
    """An index into `schedd_names`."""
    cluster_id: Floats
    proc_id: Floats
    global_id_time: Floats
    is_forged: Mask
    """Whether GlobalJobId disagrees with ClusterId or ProcId."""


def extract_global_job_ids(ads: AdTable, submit_time: Floats) -> GlobalJobIds:
    """Return the job ID of each of `ads`. A forged ID is replaced with the one that the schedd would have assigned."""
    schedd_names, schedd_indices, (cluster_id, proc_id, global_id_time), is_standard = _parse_global_job_ids(ads)
    ad_cluster_id = np.floor(ads.get_bounded_numbers("ClusterId", _MAX_JOB_ID_NUMBER))
    ad_proc_id = np.floor(ads.get_bounded_numbers("ProcId", _MAX_JOB_ID_NUMBER))
    has_cluster_mismatch = is_known(ad_cluster_id) & ((cluster_id != ad_cluster_id) | ~is_standard)
    is_forged = has_cluster_mismatch | (is_known(ad_proc_id) & (proc_id != ad_proc_id))

    # With GLOBAL_JOB_ID_WITH_TIME off, a new job queue reuses IDs, so the submit time must distinguish them.
    global_id_time = np.where(is_forged | is_unknown(global_id_time), coalesce(submit_time, 0), global_id_time)
    cluster_id = np.where(is_forged, coalesce(ad_cluster_id, cluster_id), cluster_id)
    proc_id = np.where(is_forged, coalesce(ad_proc_id, 0), proc_id)
    return GlobalJobIds(schedd_names, schedd_indices, cluster_id, proc_id, global_id_time, is_forged)


def _parse_global_job_ids(ads: AdTable) -> tuple[list[str], Ints, tuple[Floats, Floats, Floats], Mask]:
    """Return the schedd names, and each ad's schedd index, (cluster, proc, time) and whether its ID is standard."""
    schedd_column, number_column = ads.get_column("GlobalJobId").strip_quotes().partition(b"#")
    job_id_column, time_column = number_column.partition(b"#")
    cluster_id, proc_id = (column.parse_integers() for column in job_id_column.partition(b"."))
    global_id_time = time_column.parse_integers()
    unique_indices, schedd_indices = factorize_raw_columns([schedd_column])
    schedd_names = [
        truncate_string_value(ads.raw_table.parse_value(b'"%s"' % raw_name)) or _UNKNOWN_SCHEDD_NAME
        for raw_name in schedd_column.take_values(unique_indices)
    ]

    has_schedd_name = np.array([name != _UNKNOWN_SCHEDD_NAME for name in schedd_names], bool)[schedd_indices]
    has_valid_time = is_known(global_id_time) | ~time_column.is_present
    is_standard = has_schedd_name & is_known(cluster_id) & is_known(proc_id) & has_valid_time
    for ad_index in np.flatnonzero(~is_standard & ads.has_attribute("GlobalJobId")).tolist():
        schedd_name, cluster_id[ad_index], proc_id[ad_index], global_id_time[ad_index] = _parse_nonstandard_job_id(
            ads.evaluate_attribute(ad_index, "GlobalJobId")
        )
        schedd_indices[ad_index], is_standard[ad_index] = len(schedd_names), cluster_id[ad_index] >= 0
        schedd_names.append(schedd_name)
    index_by_name = {name: index for index, name in enumerate(dict.fromkeys(schedd_names))}
    schedd_indices = np.array([index_by_name[name] for name in schedd_names], np.int64)[schedd_indices]
    return list(index_by_name), schedd_indices, (cluster_id, proc_id, global_id_time), is_standard


def _parse_nonstandard_job_id(global_job_id: ClassAdValue) -> tuple[str, float, float, float]:
    """Return the schedd name, cluster, proc and time of a `global_job_id` that the vectorized parser rejected.

    HTCondor's manual guarantees that the ID is unique, but not its format, so an ID of another format is hashed.
    """
    if not isinstance(global_job_id, str):
        return _UNKNOWN_SCHEDD_NAME, UNKNOWN, UNKNOWN, UNKNOWN
    prefix, separator, suffix = global_job_id.partition("#")
    if not separator:
        return _UNKNOWN_SCHEDD_NAME, *_hash_job_id(global_job_id)
    schedd_name = truncate_string_value(prefix) or _UNKNOWN_SCHEDD_NAME
    if match := _JOB_ID_PATTERN.fullmatch(suffix):
        return schedd_name, float(match[1]), float(match[2]), float(match[3] or UNKNOWN)
    return schedd_name, *_hash_job_id(suffix)


def _hash_job_id(job_id: str) -> tuple[float, float, float]:
    """Return a cluster, proc and time that are derived from `job_id`, and that no standard ID has."""
    digest = hashlib.blake2b(job_id.encode(), digest_size=6).digest()
    return -1, 0, float(MAX_TIMESTAMP + int.from_bytes(digest))


@functools.lru_cache(maxsize=16384, typed=True)
def build_job_account(
    schedd_name: str,
    exemption_reason: str,
    remote_pool: str,
    accounting_group: ClassAdValue,
    acct_group: ClassAdValue,
    acct_group_user: ClassAdValue,
    owner: ClassAdValue,
    user: ClassAdValue,
    nice_user: ClassAdValue = False,
    condor_version: ClassAdValue = "",
) -> Account | None:
    """Return the account that a job is charged to, or None if it has no `accounting_group`, `owner` or `user`.

    The parameters after `remote_pool` are the values of `ACCOUNT_ATTRIBUTES` and `NICE_USER_ATTRIBUTES`, in order.
    """
    owner_name, separator, domain = truncate_string_value(user).rpartition("@")
    if not separator:  # UID_DOMAIN defaults to the schedd's host.
        owner_name, domain = domain, schedd_name.rpartition("@")[2]
    owner_name = truncate_string_value(owner) or owner_name
    accounting_name = truncate_string_value(accounting_group)
    submitter_name = accounting_name or owner_name
    if not submitter_name:
        return None
    group_name, group_user = truncate_string_value(acct_group), truncate_string_value(acct_group_user)
    if accounting_name != _format_accounting_group(group_name, group_user):
        group_user = ""
    needs_prefix = nice_user is True and _needs_nice_user_prefix(truncate_string_value(condor_version))
    if needs_prefix and not submitter_name.startswith(NICE_USER_GROUP):
        submitter_name, group_user = f"{NICE_USER_GROUP}.{submitter_name}"[:MAX_NAME_LENGTH], ""
    return Account(
        f"{submitter_name}@{domain}",
        owner_name,
        schedd_name,
        bool(accounting_name),
        exemption_reason,
        remote_pool,
        group_name,
        group_user,
    )


def extract_accounts(
    ads: AdTable, job_ids: GlobalJobIds, record_kind: Floats, job_universe: Floats, has_only_routed_runs: Mask
) -> tuple[list[Account | None], Ints]:
    """Return the accounts of `ads`, and each ad's index into them. An ad that names no submitter has None."""
    account_values, account_value_indices = ads.factorize_attributes(_select_account_attributes(ads))
    pool_values, pool_value_indices = ads.factorize_attributes(["RemotePool", "LastRemotePool"])
    key_columns = (
        job_ids.schedd_index,
        account_value_indices,
        pool_value_indices,
        (record_kind == RecordKind.HISTORY) | (record_kind == RecordKind.IDLE),
        coalesce(job_universe, 0).astype(np.int64),
        has_only_routed_runs,
    )

    def build_account(
        schedd_index: int,
        account_value_index: int,
        pool_value_index: int,
        has_run_ended: bool,
        universe_id: int,
        is_routed: bool,
    ) -> Account | None:
        remote_pool, last_remote_pool = pool_values[pool_value_index]
        return build_job_account(
            job_ids.schedd_names[schedd_index],
            ROUTED_REASON if is_routed else _EXEMPTION_REASON_BY_UNIVERSE.get(universe_id, ""),
            truncate_string_value(last_remote_pool if has_run_ended else remote_pool),
            *account_values[account_value_index],
        )

    unique_indices, account_indices = factorize_keys(*key_columns)
    unique_key_columns = (column[unique_indices].tolist() for column in key_columns)
    return list(map(build_account, *unique_key_columns, strict=True)), account_indices


def extract_kept_attributes(ads: AdTable, attribute_names: list[str]) -> tuple[list[KeptAttributes], Ints]:
    """Return the sets of values that `attribute_names` have in `ads`, and each ad's index into them."""
    combinations, attribute_set_indices = ads.factorize_attributes(attribute_names)
    attribute_sets = [
        tuple(zip(attribute_names, map(_format_kept_attribute, values), strict=True)) for values in combinations
    ]
    return attribute_sets, attribute_set_indices


def _format_accounting_group(group_name: str, group_user: str) -> str:
    """Return the AccountingGroup that condor_submit derives from AcctGroup and AcctGroupUser."""
    return f"{group_name}.{group_user}" if group_name else group_user


def _needs_nice_user_prefix(condor_version: str) -> bool:
    """Return whether `condor_version` is unknown or predates the accounting group for nice users."""
    match = re.search(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", condor_version)
    return match is None or tuple(map(int, match.groups())) < _NICE_USER_GROUP_MIN_VERSION


def _select_account_attributes(ads: AdTable) -> tuple[str, ...]:
    """Return the attributes that determine the accounts of `ads`. The version matters only for the rare nice users."""
    nice_user_values, _ = ads.factorize_attributes(["NiceUser"])
    if (True,) in nice_user_values:
        return ACCOUNT_ATTRIBUTES + NICE_USER_ATTRIBUTES
    return ACCOUNT_ATTRIBUTES


def _format_kept_attribute(value: ClassAdValue) -> str:
    """Return `value` in the syntax of `-l` output. A long string or expression becomes a truncated string."""
    if isinstance(value, Expr) and len(value.text) > MAX_NAME_LENGTH:
        value = value.text
    if isinstance(value, str):
        value = truncate_string_value(value)
    return format_classad_value(value)
