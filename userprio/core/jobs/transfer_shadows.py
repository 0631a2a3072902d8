"""Correction of the transfer shadow records that an earlier version stored as epochs.

Such a record is a copy of a job's ad between two runs, with the start of the previous run and totals that include it.
It replaced that run's real epoch, whose file may no longer exist.
"""

import numpy as np

from userprio.core.arrays import GroupBy, coalesce, concat_tables, factorize_keys, is_known, is_unknown, take_rows
from userprio.core.jobs.records import JobRecords, JobStatus, RecordKind


def correct_transfer_shadow_records(stored_records: JobRecords, shadow_records: JobRecords) -> JobRecords:
    """Return `stored_records`, with each match in `shadow_records` rewritten as the epoch of the run that it copies.

    A match without a start time describes no run, and is removed. A rewritten record keeps its BLOCKED status, so
    `merge_job_records` prefers the real epoch whenever that is ingested.
    """
    all_records = concat_tables([stored_records, shadow_records])
    # A real epoch's wall time excludes its run, so it differs from that of the shadow's copy.
    key_rows, key_codes = factorize_keys(
        *all_records.job_key_columns, coalesce(all_records.current_start_time, 0), coalesce(all_records.wall_seconds, 0)
    )
    stored_codes, shadow_codes = key_codes[: stored_records.row_count], key_codes[stored_records.row_count :]
    is_shadow = (
        np.isin(stored_codes, shadow_codes)
        & (stored_records.kind == RecordKind.EPOCH)
        & (stored_records.job_status == JobStatus.BLOCKED)
        & is_unknown(stored_records.shadow_start_time)
    )

    has_run = is_shadow & is_known(stored_records.current_start_time)
    run_copies = take_rows(stored_records, has_run)
    # The stored `last_wall_seconds` may extend to the end of the transfer shadow, so it is not the run's duration.
    run_seconds_by_code = GroupBy(shadow_codes, len(key_rows)).max(shadow_records.last_wall_seconds)
    run_seconds = np.floor(coalesce(run_seconds_by_code, 0))[stored_codes[has_run]]
    epoch_records = run_copies._replace(
        record_time=np.minimum(run_copies.record_time, run_copies.current_start_time + run_seconds),
        last_wall_seconds=run_seconds,
        wall_seconds=np.maximum(run_copies.wall_seconds - run_seconds, 0),
        slot_seconds=np.maximum(run_copies.slot_seconds - run_seconds * run_copies.slot_weight, 0),
    )
    return concat_tables([take_rows(stored_records, ~is_shadow), epoch_records])
