"""Negotiator identities, and each negotiator's configurations, pool sizes and demand samples over time.

After a failover or a move, one negotiator has several names. The earlier ones are its aliases.
"""

import array
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection, Table

from userprio.core.accountant.failover import (
    NegotiatorNamePair,
    are_names_concurrent,
    group_negotiator_aliases,
    make_name_pair,
)
from userprio.core.accountant.snapshot import MAX_DEMAND_AGE_SECONDS, DemandSample, select_negotiator_name
from userprio.core.negotiator.config import GROUPING_KNOBS
from userprio.core.periods import DAY, HOUR, MAX_TIMESTAMP, Period
from userprio.store import schema
from userprio.store.bulk import (
    intern_values,
    keep_existing_row,
    load_interned_values,
    load_metadata,
    load_rows,
    save_metadata,
    upsert_rows,
)
from userprio.store.config_versions import mark_config_saved, mark_configs_deleted
from userprio.store.integrity import compress_block, decompress_block
from userprio.store.replication.change_tokens import TokenCategory, mark_changed

_UNNAMED_NEGOTIATOR = "unnamed"
"""Selects the dumps that name no negotiator, if several negotiators are known and the dumps could belong to any."""

_SHARED_TABLES = (schema.configurations, schema.pool_sizes, schema.machine_samples)
"""The tables in which a row without a negotiator name applies to every negotiator."""

_CONCURRENT_PAIRS_KEY = "concurrent_negotiator_pairs"
_NEGOTIATOR_POOLS_KEY = "negotiator_pools"
_CONCURRENCY_PRECEDENCE = (None, False, True)
"""Unknown, consecutive, concurrent. Of two observations of the same pair, the later in this order applies."""

_CONFIG_COLUMNS = schema.configurations.c
_SAMPLE_COLUMNS = schema.samples.c


class SampleOrigin(StrEnum):
    """The source of a pool size or a sample. The values are stored, and the view `capacity` shows the first three."""

    COMMAND_LINE = "given"
    SLOT_ADS = "slots"
    SNAPSHOT = "snapshot"
    PARTIAL_SNAPSHOT = "partial"
    SUBMITTER_ADS = "submitters"
    SUBMITTER_DETAILS = "submitter_details"  # Not a demand sample, but the submitters from which one was computed.


class NegotiatorScope(NamedTuple):
    """One negotiator's rows in the database."""

    connection: Connection
    name: str
    is_only_negotiator: bool = False
    """Whether no other negotiator is known, so that dumps without a name belong to this one."""
    aliases: tuple[str, ...] = ()
    """The names that it had before a failover or a move."""

    def build_filter(self, table: Table) -> sa.ColumnElement[bool]:
        """Return the condition that selects this negotiator's rows in `table`."""
        negotiator_names = {self.name, *self.aliases}
        if self.is_only_negotiator or table in _SHARED_TABLES:
            negotiator_names.add("")
        return table.c.negotiator_name.in_(negotiator_names)


class StoredConfig(NamedTuple):
    """A configuration that is effective from `start_time`."""

    start_time: int
    knobs_id: int
    """The id of the interned knobs."""
    grouping_knobs_id: int
    """The id of the interned subset of the knobs that determines the group and submitter of a run."""


class EncodedSample(NamedTuple):
    """A demand sample whose numbers are not yet decoded."""

    time: int
    names: list[str]
    """Equal lists are the same object."""
    encoded_values: bytes
    """Doubles: each name's requested slots, then its slots in use, and optionally its request above ceilings."""


# Identities


def register_negotiator(connection: Connection, name: str) -> NegotiatorScope:
    """Store the negotiator `name` unless it is empty, and return the scope for writing under that name."""
    if name:
        upsert_rows(connection, schema.negotiators, [(name,)])
    return NegotiatorScope(connection, name)


def resolve_negotiator(connection: Connection, name: str | None) -> NegotiatorScope:
    """Return the scope for reading the negotiator that has or had `name`. None selects the only negotiator."""
    aliases_by_name = {names[-1]: tuple(names[:-1]) for names in load_negotiator_aliases(connection)}
    choices = _add_unnamed_choice(connection, list(aliases_by_name))
    if name:
        name_by_alias = {
            alias.lower(): current_name for current_name, aliases in aliases_by_name.items() for alias in aliases
        }
        name = name_by_alias.get(name.lower(), name)
    option_hint = "--name (in the table, -source accountant -name)"
    selected_name = select_negotiator_name(choices, name, "the database", option_hint)
    return NegotiatorScope(
        connection,
        "" if selected_name == _UNNAMED_NEGOTIATOR else selected_name,
        is_only_negotiator=len(choices) < 2,
        aliases=aliases_by_name.get(selected_name, ()),
    )


def attach_negotiator_aliases(negotiator: NegotiatorScope) -> NegotiatorScope:
    """Return a scope that writes under the name of `negotiator`, and also reads the rows of its other names."""
    all_names = next(
        (names for names in load_negotiator_aliases(negotiator.connection) if negotiator.name in names), []
    )
    return negotiator._replace(aliases=tuple(name for name in all_names if name != negotiator.name))


def load_negotiator_aliases(connection: Connection) -> list[list[str]]:
    """Return a list of names for each negotiator, with the current name last."""
    registered_names = load_registered_names(connection)
    if len(registered_names) < 2:
        return [[name] for name in registered_names]
    observation_times = _load_observation_times(connection, registered_names)
    return group_negotiator_aliases(observation_times, _load_concurrent_pairs(connection))


def find_unrelated_negotiators(connection: Connection) -> set[NegotiatorNamePair]:
    """Return the pairs of names that were in use at the same time, and that no live pool has listed together."""
    registered_names = load_registered_names(connection)
    if len(registered_names) < 2:
        return set()
    observation_times = _load_observation_times(connection, registered_names)
    concurrent_pairs = _load_concurrent_pairs(connection)
    return {
        name_pair
        for name_pair in itertools.combinations(sorted(filter(observation_times.get, registered_names)), 2)
        if not concurrent_pairs.get(name_pair) and are_names_concurrent(name_pair, observation_times, concurrent_pairs)
    }


def _load_observation_times(connection: Connection, registered_names: list[str]) -> dict[str, list[int]]:
    """Return the sorted times of the complete and partial snapshots of each of `registered_names`."""
    complete_query = sa.select(schema.snapshots.c.time, schema.snapshots.c.negotiator_name)
    partial_query = sa.select(_SAMPLE_COLUMNS.time, _SAMPLE_COLUMNS.negotiator_name).where(
        _SAMPLE_COLUMNS.origin == SampleOrigin.PARTIAL_SNAPSHOT
    )
    observation_times: dict[str, list[int]] = {name: [] for name in registered_names}
    for timestamp, name in sorted([*load_rows(connection, complete_query), *load_rows(connection, partial_query)]):
        if name:
            observation_times[name].append(timestamp)
    return observation_times


def load_negotiator_names(connection: Connection) -> list[str]:
    """Return the current name of each negotiator, sorted."""
    return sorted(names[-1] for names in load_negotiator_aliases(connection))


def load_negotiator_choices(connection: Connection) -> list[str]:
    """Return the valid values of `--name`, without aliases."""
    return _add_unnamed_choice(connection, load_negotiator_names(connection))


def load_registered_names(connection: Connection) -> list[str]:
    """Return every stored negotiator name, including aliases."""
    return list(connection.scalars(sa.select(schema.negotiators).order_by(schema.negotiators.c.name)))


def _add_unnamed_choice(connection: Connection, negotiator_names: list[str]) -> list[str]:
    unnamed_snapshot_query = sa.select(sa.exists().where(schema.snapshots.c.negotiator_name == ""))
    if len(negotiator_names) > 1 and connection.scalar(unnamed_snapshot_query):
        return [*negotiator_names, _UNNAMED_NEGOTIATOR]
    return negotiator_names


def save_negotiator_observation(connection: Connection, name: str, pool: str, concurrent_names: Iterable[str]) -> None:
    """Record that the negotiator `name` responded while the live `pool` also listed `concurrent_names`.

    Two names that were ever concurrent are never treated as aliases.
    """
    pool_by_name: dict[str, str] = load_metadata(connection, _NEGOTIATOR_POOLS_KEY, {})
    if pool_by_name.get(name) != pool:
        save_metadata(connection, _NEGOTIATOR_POOLS_KEY, pool_by_name | {name: pool})
    old_pairs = _load_concurrent_pairs(connection)
    new_pairs = dict(old_pairs)
    for other_name in set(load_registered_names(connection)) - {name}:
        name_pair = make_name_pair(name, other_name)
        new_pairs.setdefault(name_pair, None)
        if new_pairs[name_pair] is None and pool_by_name.get(other_name) == pool:
            new_pairs[name_pair] = False
    new_pairs |= {make_name_pair(name, other_name): True for other_name in concurrent_names}
    if new_pairs != old_pairs:
        _save_concurrent_pairs(connection, new_pairs)


def merge_negotiator_observations(source: Connection, target: Connection) -> None:
    """Merge the observations of `save_negotiator_observation` from `source` into `target`."""
    if source_pools := load_metadata(source, _NEGOTIATOR_POOLS_KEY, {}):
        save_metadata(target, _NEGOTIATOR_POOLS_KEY, load_metadata(target, _NEGOTIATOR_POOLS_KEY, {}) | source_pools)
    merged_pairs = _load_concurrent_pairs(target)
    for name_pair, is_concurrent in _load_concurrent_pairs(source).items():
        merged_pairs[name_pair] = max(is_concurrent, merged_pairs.get(name_pair), key=_CONCURRENCY_PRECEDENCE.index)
    if merged_pairs:
        _save_concurrent_pairs(target, merged_pairs)


def _load_concurrent_pairs(connection: Connection) -> dict[NegotiatorNamePair, bool | None]:
    entries = load_metadata(connection, _CONCURRENT_PAIRS_KEY, [])
    return {(first_name, second_name): is_concurrent for first_name, second_name, is_concurrent in entries}


def _save_concurrent_pairs(connection: Connection, concurrent_pairs: Mapping[NegotiatorNamePair, bool | None]) -> None:
    entries = [[*name_pair, concurrent_pairs[name_pair]] for name_pair in sorted(concurrent_pairs)]
    save_metadata(connection, _CONCURRENT_PAIRS_KEY, entries)


# Configurations


def save_config(negotiator: NegotiatorScope, start_time: int, knobs: Mapping[str, str]) -> None:
    """Store `knobs` as the configuration of `negotiator` from `start_time`."""
    connection = negotiator.connection
    sorted_knobs = dict(sorted(knobs.items()))
    grouping_knobs = {name.upper(): value for name, value in sorted_knobs.items() if name.upper() in GROUPING_KNOBS}
    knobs_id, grouping_knobs_id = intern_values(connection, [sorted_knobs, grouping_knobs])
    mark_config_saved(connection, (negotiator.name, start_time, knobs_id))
    upsert_rows(connection, schema.configurations, [(negotiator.name, start_time, knobs_id, grouping_knobs_id)])


def delete_configs_after(negotiator: NegotiatorScope, timestamp: int) -> None:
    """Delete the configurations that start after `timestamp`: those of `negotiator` if it is one of several, or all."""
    connection = negotiator.connection
    conditions = [_CONFIG_COLUMNS.start_time > timestamp]
    if negotiator.name and len(load_negotiator_names(connection)) > 1:
        conditions.append(_CONFIG_COLUMNS.negotiator_name == negotiator.name)
    mark_configs_deleted(connection, *conditions)
    connection.execute(schema.configurations.delete().where(*conditions))


def _build_configs_query(negotiator: NegotiatorScope) -> sa.Select[Any]:
    columns = (_CONFIG_COLUMNS[name] for name in StoredConfig._fields)
    return sa.select(*columns).where(negotiator.build_filter(schema.configurations))


def load_stored_configs(negotiator: NegotiatorScope) -> list[StoredConfig]:
    """Return the configurations of `negotiator`, oldest first. At equal start times, one with a name has precedence."""
    query = _build_configs_query(negotiator).order_by(_CONFIG_COLUMNS.start_time, _CONFIG_COLUMNS.negotiator_name)
    configs = map(StoredConfig._make, load_rows(negotiator.connection, query))
    return list({config.start_time: config for config in configs}.values())


def load_effective_config(negotiator: NegotiatorScope, timestamp: int) -> StoredConfig | None:
    """Return the newest configuration of `negotiator` that starts at or before `timestamp`."""
    query = (
        _build_configs_query(negotiator)
        .where(_CONFIG_COLUMNS.start_time <= timestamp)
        .order_by(_CONFIG_COLUMNS.start_time.desc(), _CONFIG_COLUMNS.negotiator_name.desc())
        .limit(1)
    )
    return next(map(StoredConfig._make, load_rows(negotiator.connection, query)), None)


def load_knobs_by_id(connection: Connection, knobs_ids: Iterable[int]) -> dict[int, dict[str, str]]:
    """Return the knobs for each of `knobs_ids`."""
    return load_interned_values(connection, knobs_ids)


def load_effective_knobs(negotiator: NegotiatorScope, timestamp: int) -> dict[str, str] | None:
    """Return the knobs that are effective at `timestamp`, if any. The first configuration also applies earlier."""
    config = load_effective_config(negotiator, timestamp) or next(iter(load_stored_configs(negotiator)), None)
    if config is None:
        return None
    return load_knobs_by_id(negotiator.connection, [config.knobs_id])[config.knobs_id]


# Pool sizes


def save_pool_size(
    negotiator: NegotiatorScope,
    timestamp: int,
    origin: SampleOrigin,
    pool_size: float,
    unavailable_size: float | None = None,
) -> None:
    """Store `pool_size` at `timestamp`, unless it is 0, which a negotiator reports before its first cycle.

    `unavailable_size` is the part of it that is unclaimed and accepts no jobs, which only slot ads show.
    """
    if pool_size > 0:
        row = (timestamp, negotiator.name, origin, pool_size, unavailable_size)
        upsert_rows(negotiator.connection, schema.pool_sizes, [row])
        mark_changed(negotiator.connection, TokenCategory.NEGOTIATORS, [timestamp])


def load_unavailable_size(negotiator: NegotiatorScope, timestamp: int) -> float:
    """Return the unavailable size of the slot sample nearest to `timestamp`, or 0 if there is no current one."""
    columns = schema.pool_sizes.c
    query = sa.select(columns.unavailable_size).where(
        negotiator.build_filter(schema.pool_sizes),
        columns.origin == SampleOrigin.SLOT_ADS,
        columns.time.between(timestamp - MAX_DEMAND_AGE_SECONDS, timestamp + MAX_DEMAND_AGE_SECONDS),
    )
    query = query.order_by(sa.func.abs(columns.time - timestamp), columns.time).limit(1)
    return float(negotiator.connection.scalar(query) or 0)


def load_pool_size_samples(negotiator: NegotiatorScope, period: Period) -> list[tuple[int, bool, float]]:
    """Return (time, is from the command line, pool size) for `period` and the nearest sampled hour on either side."""
    connection, columns = negotiator.connection, schema.pool_sizes.c
    negotiator_clause = negotiator.build_filter(schema.pool_sizes)
    time_query = sa.select(columns.time).where(negotiator_clause).limit(1)
    previous_time = connection.scalar(time_query.where(columns.time < period.start).order_by(columns.time.desc()))
    next_time = connection.scalar(time_query.where(columns.time >= period.end).order_by(columns.time))
    time_clause = columns.time.between(
        (previous_time or period.start) - HOUR, min((next_time or period.end) + HOUR, MAX_TIMESTAMP)
    )
    query = sa.select(columns.time, columns.origin, columns.pool_size).where(negotiator_clause, time_clause)
    return [
        (timestamp, origin == SampleOrigin.COMMAND_LINE, float(pool_size))
        for timestamp, origin, pool_size in load_rows(connection, query.order_by(columns.time))
    ]


# Demand samples


def save_demand_sample(negotiator: NegotiatorScope, origin: SampleOrigin, sample: DemandSample) -> None:
    """Store `sample` under `origin`, and invalidate the demand block of its day."""
    connection = negotiator.connection
    values = array.array("d", [*sample.requested, *sample.in_use])
    if sample.requested_above_ceilings and any(sample.requested_above_ceilings):
        values.extend(sample.requested_above_ceilings)
    quotas_id, on_conflict = None, None
    if sample.subtree_quota is None:
        [names_id] = intern_values(connection, [sample.names])
    elif any(map(math.isnan, sample.subtree_quota)):
        [names_id] = intern_values(connection, [sample.names])
        on_conflict = keep_existing_row  # The accountant's log has less information than a dump of the same time.
    else:
        names_id, quotas_id = intern_values(connection, [sample.names, sample.subtree_quota])
    row = (sample.timestamp, negotiator.name, origin, names_id, compress_block(values.tobytes()), quotas_id)
    upsert_rows(connection, schema.samples, [row], on_conflict)
    upsert_rows(connection, schema.demand_blocks, [(sample.timestamp // DAY * DAY, negotiator.name, None, None)])
    mark_changed(connection, TokenCategory.NEGOTIATORS, [sample.timestamp])


def _build_has_demand_clause() -> sa.ColumnElement[bool]:
    return sa.or_(_SAMPLE_COLUMNS.origin == SampleOrigin.SUBMITTER_ADS, _SAMPLE_COLUMNS.quotas_id.is_not(None))


def iter_encoded_samples(negotiator: NegotiatorScope, period: Period) -> Iterator[EncodedSample]:
    """Yield the demand samples of `negotiator` in `period`, oldest first."""
    query = sa.select(_SAMPLE_COLUMNS.time, _SAMPLE_COLUMNS.names_id, _SAMPLE_COLUMNS.encoded_values).where(
        negotiator.build_filter(schema.samples),
        _SAMPLE_COLUMNS.time >= period.start,
        _SAMPLE_COLUMNS.time < period.end,
        _build_has_demand_clause(),
    )
    rows = load_rows(negotiator.connection, query.order_by(_SAMPLE_COLUMNS.time, _SAMPLE_COLUMNS.origin))
    names_by_id = load_interned_values(negotiator.connection, (names_id for _, names_id, _ in rows))
    for timestamp, names_id, compressed_values in rows:
        yield EncodedSample(timestamp, names_by_id[names_id], decompress_block(compressed_values))


def load_latest_demand_sample(negotiator: NegotiatorScope, timestamp: int) -> DemandSample | None:
    """Return the newest demand sample at or before `timestamp`."""
    query = sa.select(_SAMPLE_COLUMNS.time).where(
        negotiator.build_filter(schema.samples), _SAMPLE_COLUMNS.time <= timestamp, _build_has_demand_clause()
    )
    sample_time = negotiator.connection.scalar(query.order_by(_SAMPLE_COLUMNS.time.desc()).limit(1))
    if sample_time is None:
        return None
    *_, sample = iter_encoded_samples(negotiator, Period(sample_time, sample_time + 1))
    values, name_count = array.array("d", sample.encoded_values).tolist(), len(sample.names)
    return DemandSample(sample_time, sample.names, values[:name_count], values[name_count : 2 * name_count])


def load_effective_demand_sample(negotiator: NegotiatorScope, timestamp: int) -> DemandSample | None:
    """Return the newest demand sample at or before `timestamp`, unless it is older than `MAX_DEMAND_AGE_SECONDS`."""
    sample = load_latest_demand_sample(negotiator, timestamp)
    if sample is None or timestamp - sample.timestamp > MAX_DEMAND_AGE_SECONDS:
        return None
    return sample


def load_first_snapshot_time(negotiator: NegotiatorScope) -> int:
    """Return the time of the first snapshot that has group ads, or 0."""
    query = sa.select(_SAMPLE_COLUMNS.time).where(
        negotiator.build_filter(schema.samples),
        _SAMPLE_COLUMNS.origin.in_([SampleOrigin.SNAPSHOT, SampleOrigin.PARTIAL_SNAPSHOT]),
    )
    return negotiator.connection.scalar(query.order_by(_SAMPLE_COLUMNS.time).limit(1)) or 0


def load_group_tree_changes(negotiator: NegotiatorScope) -> list[tuple[int, list[str], list[float] | None]]:
    """Return (time, group names, subtree quotas) for each snapshot in which they changed, oldest first.

    Partial snapshots may lack groups, so they are used only if there is no complete one.
    """
    connection = negotiator.connection
    query = (
        sa.select(_SAMPLE_COLUMNS.time, _SAMPLE_COLUMNS.names_id, _SAMPLE_COLUMNS.quotas_id)
        .where(negotiator.build_filter(schema.samples))
        .order_by(_SAMPLE_COLUMNS.time)
    )
    rows = load_rows(connection, query.where(_SAMPLE_COLUMNS.origin == SampleOrigin.SNAPSHOT))
    if not rows:
        rows = load_rows(connection, query.where(_SAMPLE_COLUMNS.origin == SampleOrigin.PARTIAL_SNAPSHOT))
    changes, previous_names_id, previous_quotas_id = [], None, None
    for timestamp, names_id, quotas_id in rows:
        if names_id != previous_names_id or quotas_id not in (None, previous_quotas_id):
            changes.append((timestamp, names_id, quotas_id))
            previous_names_id, previous_quotas_id = names_id, quotas_id
    values_by_id = load_interned_values(
        connection, (value_id for _, *value_ids in changes for value_id in value_ids if value_id)
    )
    return [
        (timestamp, values_by_id[names_id], values_by_id.get(quotas_id)) for timestamp, names_id, quotas_id in changes
    ]


# Caches


def reset_negotiator_caches(connection: Connection) -> None:
    """Recompute the grouping knobs of each configuration, and invalidate the demand block of each day."""
    query = sa.select(_CONFIG_COLUMNS.negotiator_name, _CONFIG_COLUMNS.start_time, _CONFIG_COLUMNS.knobs_id)
    for negotiator_name, start_time, knobs_id in load_rows(connection, query):
        knobs = load_knobs_by_id(connection, [knobs_id])[knobs_id]
        save_config(NegotiatorScope(connection, negotiator_name), start_time, knobs)
    connection.execute(schema.demand_blocks.delete())
    day_start = _SAMPLE_COLUMNS.time - _SAMPLE_COLUMNS.time % DAY
    days_query = sa.select(day_start, _SAMPLE_COLUMNS.negotiator_name).distinct()
    connection.execute(schema.demand_blocks.insert().from_select(["day_start", "negotiator_name"], days_query))


def find_uncached_demand_days(connection: Connection, max_day_start: int) -> list[tuple[int, str]]:
    """Return (day start, negotiator name) for each demand block up to `max_day_start` that must be built."""
    columns = schema.demand_blocks.c
    query = sa.select(columns.day_start, columns.negotiator_name)
    return load_rows(connection, query.where(columns.names_id.is_(None), columns.day_start <= max_day_start))
