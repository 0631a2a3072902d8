"""Detection of history records of one job that state different payers or totals.

`merge_job_records` selects the record that counts. This module only compares the others with it.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from userprio.core.arrays import Mask, factorize_keys, is_group_end, take_rows
from userprio.core.jobs.merge import IdResolver
from userprio.core.jobs.records import JobRecords, RecordKind
from userprio.core.text import format_number

_UNIT_BY_FIELD = frozendict(
    slot_seconds="slot seconds",
    wall_seconds="wall seconds",
    committed_slot_seconds="committed slot seconds",
    cpu_seconds="CPU seconds",
    core_count="cores",
    gpu_count="GPUs",
)
"""The compared fields of `JobRecords`."""
_MAX_ROUNDING_DIFFERENCE = 0.5
"""HTCondor's formats print a real with different numbers of digits."""


class HistoryConflict(NamedTuple):
    """A history record that disagrees with the one that counts for its job."""

    global_job_id: str
    counted_values: str
    """The payer of the record that counts, and the totals in which the two differ."""
    other_values: str
    is_other_run: bool
    """Whether the record describes another run than the one that counts. That run is then charged too."""
    key: str
    """Identifies the job and what the other record states, whichever record it was compared with."""


def find_history_conflicts(
    records: JobRecords, merged_records: JobRecords, id_resolver: IdResolver, schedd_names: Mapping[int, str]
) -> list[HistoryConflict]:
    """Return the conflicts among `records`. `merged_records` is the result of `merge_job_records` for them."""
    is_history = records.kind == RecordKind.HISTORY
    is_final_history = (merged_records.kind == RecordKind.HISTORY) & is_group_end(*merged_records.job_key_columns)
    if np.count_nonzero(is_history) == np.count_nonzero(is_final_history):
        return []
    candidates = take_rows(records, is_history)
    _, job_indices = factorize_keys(*candidates.job_key_columns)
    counted = take_rows(merged_records, np.flatnonzero(is_final_history)[job_indices])
    mask_by_field = {name: _find_different_totals(candidates, counted, name) for name in _UNIT_BY_FIELD}
    rows = np.flatnonzero(np.any([candidates.account_id != counted.account_id, *mask_by_field.values()], axis=0))
    is_other_run = abs(candidates.current_start_time - counted.current_start_time) > 0

    conflicts = []
    for row, job_id in zip(rows.tolist(), take_rows(candidates, rows).format_global_job_ids(schedd_names), strict=True):
        payer, counted_payer = (_format_payer(table, row, id_resolver) for table in (candidates, counted))
        field_names = [name for name, is_different in mask_by_field.items() if is_different[row]]
        if field_names or payer != counted_payer:
            totals = [getattr(candidates, name)[row] for name in _UNIT_BY_FIELD]
            conflicts.append(
                HistoryConflict(
                    job_id,
                    ", ".join([counted_payer, *_format_totals(counted, row, field_names)]),
                    ", ".join([payer, *_format_totals(candidates, row, field_names)]),
                    bool(is_other_run[row]),
                    repr([job_id, payer, *(None if math.isnan(total) else round(total) for total in totals)]),
                )
            )
    return conflicts


def _find_different_totals(left_records: JobRecords, right_records: JobRecords, field_name: str) -> Mask:
    """Return the rows in which both tables state `field_name`, with different values."""
    left_values, right_values = getattr(left_records, field_name), getattr(right_records, field_name)
    is_different: Mask = abs(left_values - right_values) > _MAX_ROUNDING_DIFFERENCE
    if field_name == "gpu_count":  # It is also 0 in an export that omits the GPU attributes.
        is_different &= (left_values > 0) & (right_values > 0)
    return is_different


def _format_payer(records: JobRecords, row: int, id_resolver: IdResolver) -> str:
    account = id_resolver.get_account(int(records.account_id[row]))
    return f"{account.submitter} (not charged)" if account.uncharged_reason else account.submitter


def _format_totals(records: JobRecords, row: int, field_names: list[str]) -> list[str]:
    return [f"{format_number(float(getattr(records, name)[row]))} {_UNIT_BY_FIELD[name]}" for name in field_names]
