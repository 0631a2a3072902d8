"""Samples of a pool's machines and submitters, and the daily blocks of demand samples.

The demand blocks are a cache of the `samples` table, so that a year of demand loads quickly.
"""

import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection
lazy import numpy as np

from userprio.core.accountant.snapshot import MAX_DEMAND_AGE_SECONDS
from userprio.core.negotiator.pool import MachineSet, Submitter
from userprio.core.periods import DAY, HOUR, Period
from userprio.store import schema
from userprio.store.bulk import delete_rows, intern_values, load_interned_values, load_rows, upsert_rows
from userprio.store.negotiators import (
    NegotiatorScope,
    SampleOrigin,
    iter_encoded_samples,
    load_negotiator_names,
    resolve_negotiator,
)
from userprio.store.replication.change_tokens import TokenCategory, mark_changed
from userprio.store.snapshot_encoding import decode_compressed_json, encode_compressed_json
from userprio.store.snapshots import load_ceiling_history
lazy from userprio.core.arrays import Floats, Ints
lazy from userprio.store.encoding import (
    decode_column_block,
    encode_column_block,
    join_column_blocks,
    split_column_blocks,
)

_FULL_RESOLUTION_SECONDS = 7 * DAY
"""The age from which only one submitter sample per hour is kept."""
_PRIORITY_SIGNIFICANT_DIGITS = 6

_MACHINE_COLUMNS = schema.machine_samples.c
_SAMPLE_COLUMNS = schema.samples.c
_BLOCK_COLUMNS = schema.demand_blocks.c

# A named tuple evaluates its annotations. These aliases keep that from importing numpy.
type _Timestamps = Ints
type _SlotMatrix = Floats


class DemandMatrix(NamedTuple):
    """The demand samples of one day. `demand` and `in_use` have a row for each name and a column for each time."""

    times: _Timestamps
    names: list[str]
    demand: _SlotMatrix
    """The requested slots, excluding those above a ceiling. A negative value is unknown."""
    in_use: _SlotMatrix


class _DemandBlockRow(NamedTuple):
    """A row of `demand_blocks`. `names_id` and `block` are NULL until the block is built."""

    day_start: int
    names_id: int
    block: bytes | None


# Machines


def save_machine_sample(negotiator: NegotiatorScope, timestamp: int, machines: list[MachineSet]) -> None:
    """Store `machines` at `timestamp`, unless the list is empty or equal to the preceding sample."""
    sorted_machines = sorted(machines)
    if machines and sorted_machines != _load_effective_machines(negotiator, timestamp):
        row = (timestamp, negotiator.name, json.dumps(sorted_machines))
        upsert_rows(negotiator.connection, schema.machine_samples, [row])
        mark_changed(negotiator.connection, TokenCategory.NEGOTIATORS, [timestamp])


def load_machine_sample(negotiator: NegotiatorScope, timestamp: int) -> list[MachineSet] | None:
    """Return the machines at `timestamp`, or None if no slot ads were read. The first sample also applies earlier."""
    oldest_first_query = sa.select(_MACHINE_COLUMNS.machines_json).order_by(_MACHINE_COLUMNS.time)
    return _load_effective_machines(negotiator, timestamp) or _load_first_machines(negotiator, oldest_first_query)


def _load_effective_machines(negotiator: NegotiatorScope, timestamp: int) -> list[MachineSet] | None:
    query = (
        sa.select(_MACHINE_COLUMNS.machines_json)
        .where(_MACHINE_COLUMNS.time <= timestamp)
        .order_by(_MACHINE_COLUMNS.time.desc(), _MACHINE_COLUMNS.negotiator_name.desc())
    )
    return _load_first_machines(negotiator, query)


def _load_first_machines(negotiator: NegotiatorScope, query: sa.Select[Any]) -> list[MachineSet] | None:
    """Return the machines in the first row of `query` that belongs to `negotiator`."""
    machines_json = negotiator.connection.scalar(query.where(negotiator.build_filter(schema.machine_samples)).limit(1))
    if machines_json is None:
        return None
    return [MachineSet(*field_values) for field_values in json.loads(machines_json)]


# Submitters


def save_submitter_sample(negotiator: NegotiatorScope, timestamp: int, submitters: list[Submitter]) -> None:
    """Store the `submitters` that have jobs at `timestamp`, so that `quotas --explain` can explain their waiting.

    The row's `names_id` refers to the field names, because the submitter names change too often to be interned.
    """
    connection = negotiator.connection
    active_submitters = [_round_priority(submitter) for submitter in submitters if submitter.is_active]
    encoded_values = encode_compressed_json(active_submitters)
    [field_names_id] = intern_values(connection, [Submitter._fields])
    row = (timestamp, negotiator.name, SampleOrigin.SUBMITTER_DETAILS, field_names_id, encoded_values, None)
    upsert_rows(connection, schema.samples, [row])
    mark_changed(connection, TokenCategory.NEGOTIATORS, [timestamp])
    downsample_submitter_samples(negotiator, timestamp)


def _round_priority(submitter: Submitter) -> Submitter:
    priority = submitter.effective_priority
    return submitter._replace(effective_priority=priority and float(f"{priority:.{_PRIORITY_SIGNIFICANT_DIGITS}g}"))


def downsample_submitter_samples(negotiator: NegotiatorScope, now: int) -> None:
    """Keep only the first submitter sample of each hour in the day that ends a week before `now`."""
    end_time = (now - _FULL_RESOLUTION_SECONDS) // HOUR * HOUR
    query = sa.select(_SAMPLE_COLUMNS.time).where(
        _SAMPLE_COLUMNS.negotiator_name == negotiator.name,
        _SAMPLE_COLUMNS.origin == SampleOrigin.SUBMITTER_DETAILS,
        _SAMPLE_COLUMNS.time >= end_time - DAY,
        _SAMPLE_COLUMNS.time < end_time,
    )
    sample_times = negotiator.connection.scalars(query.order_by(_SAMPLE_COLUMNS.time)).all()
    redundant_keys = [
        (sample_time, negotiator.name, SampleOrigin.SUBMITTER_DETAILS)
        for previous_time, sample_time in itertools.pairwise(sample_times)
        if previous_time // HOUR == sample_time // HOUR
    ]
    delete_rows(negotiator.connection, schema.samples, redundant_keys)


def load_submitter_sample(negotiator: NegotiatorScope, timestamp: int) -> tuple[int, list[Submitter]] | None:
    """Return the time and submitters of the newest sample in the `MAX_DEMAND_AGE_SECONDS` up to `timestamp`."""
    query = sa.select(_SAMPLE_COLUMNS.time, _SAMPLE_COLUMNS.encoded_values).where(
        negotiator.build_filter(schema.samples),
        _SAMPLE_COLUMNS.origin == SampleOrigin.SUBMITTER_DETAILS,
        _SAMPLE_COLUMNS.time.between(timestamp - MAX_DEMAND_AGE_SECONDS, timestamp),
    )
    row = negotiator.connection.execute(query.order_by(_SAMPLE_COLUMNS.time.desc()).limit(1)).first()
    if row is None:
        return None
    return row.time, [Submitter(*field_values) for field_values in decode_compressed_json(row.encoded_values)]


# Demand blocks


def iter_demand_matrices(negotiator: NegotiatorScope, period: Period) -> Iterator[DemandMatrix]:
    """Yield the demand samples of each day that overlaps `period` and has any."""
    connection = negotiator.connection
    query = sa.select(_BLOCK_COLUMNS.day_start, _BLOCK_COLUMNS.names_id, _BLOCK_COLUMNS.block).where(
        negotiator.build_filter(schema.demand_blocks),
        _BLOCK_COLUMNS.day_start > period.start - DAY,
        _BLOCK_COLUMNS.day_start < period.end,
    )
    rows = list(map(_DemandBlockRow._make, load_rows(connection, query.order_by(*schema.demand_blocks.primary_key))))
    names_by_id = load_interned_values(connection, (row.names_id for row in rows if row.names_id))

    for day_start, (first_row, *other_rows) in itertools.groupby(rows, lambda row: row.day_start):
        if first_row.block and not other_rows:
            matrix = _decode_demand_matrix(names_by_id[first_row.names_id], first_row.block)
        else:
            # The block is not built, or the day has blocks under several names (after a failover) to interleave.
            matrix = _build_demand_matrix(negotiator, day_start, negotiator)
        if len(matrix.times):
            yield matrix


def save_demand_blocks(connection: Connection, block_keys: list[tuple[int, str]]) -> None:
    """Build and store the block for each of `block_keys`, which are (day start, negotiator name) pairs."""
    resolve_snapshot_scope = functools.cache(functools.partial(_resolve_snapshot_scope, connection))
    for day_start, negotiator_name in block_keys:
        sample_scope = NegotiatorScope(connection, negotiator_name)
        matrix = _build_demand_matrix(sample_scope, day_start, resolve_snapshot_scope(negotiator_name))
        if not matrix.demand.size:
            delete_rows(connection, schema.demand_blocks, [(day_start, negotiator_name)])
            continue
        [names_id] = intern_values(connection, [matrix.names])
        row = (day_start, negotiator_name, names_id, _encode_demand_matrix(matrix))
        upsert_rows(connection, schema.demand_blocks, [row])


def _resolve_snapshot_scope(connection: Connection, negotiator_name: str) -> NegotiatorScope:
    """Return the scope of the snapshots that correspond to the samples stored under `negotiator_name`."""
    if not negotiator_name and len(load_negotiator_names(connection)) > 1:
        return NegotiatorScope(connection, "")
    return resolve_negotiator(connection, negotiator_name or None)


def _build_demand_matrix(
    sample_scope: NegotiatorScope, day_start: int, snapshot_scope: NegotiatorScope
) -> DemandMatrix:
    """Return one day of the samples in `sample_scope`, limited by the ceilings in the snapshots of `snapshot_scope`."""
    samples = list(iter_encoded_samples(sample_scope, Period(day_start, day_start + DAY)))
    name_lists = {id(sample.names): sample.names for sample in samples}
    all_names = list(dict.fromkeys(itertools.chain.from_iterable(name_lists.values())))
    row_index_by_name = {name: row_index for row_index, name in enumerate(all_names)}
    row_indices_by_list_id = {
        list_id: np.array([row_index_by_name[name] for name in names], int) for list_id, names in name_lists.items()
    }
    values = np.zeros((3, len(all_names), len(samples)))
    for column_index, sample in enumerate(samples):
        if sample.names:
            sample_values = np.frombuffer(sample.encoded_values).reshape(-1, len(sample.names))
            values[: len(sample_values), row_indices_by_list_id[id(sample.names)], column_index] = sample_values
    requested, in_use, requested_above_ceilings = values
    sample_times = np.array([sample.time for sample in samples], np.int64)
    demand = requested - requested_above_ceilings
    if any("@" in name for name in all_names):
        ceilings = _load_ceiling_matrix(snapshot_scope, sample_times, row_index_by_name)
        demand = np.minimum(demand, np.maximum(ceilings, in_use))
    demand = np.where(np.isnan(demand) | np.isnan(in_use), -1, demand)
    return DemandMatrix(sample_times, all_names, demand, np.nan_to_num(in_use))


def _load_ceiling_matrix(negotiator: NegotiatorScope, sample_times: Ints, row_index_by_name: dict[str, int]) -> Floats:
    """Return each submitter's ceiling at each of `sample_times`, from snapshots, because submitter ads lack it."""
    ceiling_history = load_ceiling_history(negotiator, Period(int(sample_times[0]), int(sample_times[-1]) + 1))
    matrix = np.full((len(row_index_by_name), len(ceiling_history)), np.inf)
    for column_index, (_, ceilings) in enumerate(ceiling_history):
        for name in ceilings.keys() & row_index_by_name.keys():
            matrix[row_index_by_name[name], column_index] = ceilings[name]
    effective_indices = np.searchsorted([timestamp for timestamp, _ in ceiling_history], sample_times, "right") - 1
    return matrix.take(effective_indices, axis=1)


def _encode_demand_matrix(matrix: DemandMatrix) -> bytes:
    time_block = encode_column_block([matrix.times.astype(float)])
    value_block = encode_column_block([matrix.demand.ravel(), matrix.in_use.ravel()])
    return join_column_blocks(time_block, value_block)


def _decode_demand_matrix(names: list[str], block: bytes) -> DemandMatrix:
    (sample_times,), (demand, in_use) = map(decode_column_block, split_column_blocks(block))
    shape = (len(names), -1)
    return DemandMatrix(sample_times.astype(np.int64), names, demand.reshape(shape), in_use.reshape(shape))
