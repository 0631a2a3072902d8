"""The accountant's state over time: complete snapshots, and the changes of each submitter's usage counter.

A complete snapshot is stored as a delta from a baseline, so an unchanged attribute takes no space. Counter changes are
stored separately, so that the usage in a period can be computed without decoding a snapshot.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from userprio.core.accountant.snapshot import (
    Claim,
    Snapshot,
    SnapshotFormat,
    apply_partial_ads,
    build_demand_sample,
    build_tree_from_ads,
    get_ad_name,
    get_number,
    get_timestamp,
    is_group_ad,
)
from userprio.core.classad_values import Ad
from userprio.core.groups import ROOT_GROUP
from userprio.core.negotiator.pool import add_demand_above_ceilings, extract_ceilings, extract_submitters
from userprio.core.periods import DAY, HOUR, MAX_TIMESTAMP, Period
from userprio.store import schema
from userprio.store.bulk import (
    allocate_row_id,
    delete_rows,
    insert_rows,
    keep_existing_row,
    load_metadata,
    load_rows,
    save_metadata,
    upsert_rows,
)
from userprio.store.negotiators import (
    NegotiatorScope,
    SampleOrigin,
    save_demand_sample,
    save_pool_size,
)
from userprio.store.partial_snapshots import (
    TimestampedAd,
    build_ad_key,
    build_submitter_key,
    load_latest_partial_ads,
    load_partial_ads_with_ceilings,
    save_partial_ads,
)
from userprio.store.replication.change_tokens import TokenCategory, mark_changed
from userprio.store.snapshot_encoding import (
    decode_baseline,
    decode_snapshot_delta,
    encode_baseline,
    encode_snapshot_delta,
)

CLAIMS_KEY = "claims"
"""The metadata key of the newest list of claims. Its value is the time of the snapshot, and the list."""

_COUNTER_BATCH_SECONDS = 30 * DAY
_CLOCK_SKEW_TOLERANCE_SECONDS = 60
"""A live snapshot is stored after any snapshot that is at most this far in the future."""

_SNAPSHOT_COLUMNS = schema.snapshots.c
_COUNTER_COLUMNS = schema.usage_counters.c
_COUNTER_CHANGES_QUERY = sa.select(
    _COUNTER_COLUMNS.time,
    _COUNTER_COLUMNS.submitter_key,
    _COUNTER_COLUMNS.is_edited,
    sa.cast(_COUNTER_COLUMNS.accumulated_usage, sa.Double),
    _COUNTER_COLUMNS.begin_usage_time,
)

type CounterValue = tuple[float | None, int | None]
"""A submitter's WeightedAccumulatedUsage and BeginUsageTime. Both are None if the accountant has deleted it."""


class StoredSnapshot(NamedTuple):
    """A snapshot, with the time from which it is effective."""

    time: int
    """The update time of a dump, or the time at which a live negotiator was queried."""
    snapshot: Snapshot
    is_transient: bool = False
    """Whether the next live snapshot replaces this one."""
    baseline_id: int = 0


# Reading snapshots


def load_snapshot(negotiator: NegotiatorScope, timestamp: int) -> StoredSnapshot | None:
    """Return the state at `timestamp`: the newest complete snapshot, updated with any newer ads of partial ones."""
    complete_snapshot = _load_snapshot_at_or_before(negotiator, timestamp)
    base = complete_snapshot or StoredSnapshot(0, Snapshot(0, [], SnapshotFormat.COLLECTOR))
    newer_ads = load_latest_partial_ads(negotiator, base.time, timestamp)
    if not newer_ads:
        return complete_snapshot
    update_time = max(entry.time for entry in newer_ads)
    ads = apply_partial_ads(base.snapshot.ads, [entry.ad for entry in newer_ads])
    return StoredSnapshot(update_time, Snapshot(update_time, ads, base.snapshot.snapshot_format, negotiator.name))


def load_complete_snapshot(negotiator: NegotiatorScope, timestamp: int) -> StoredSnapshot:
    """Return the complete snapshot that is stored under `timestamp`, which must exist."""
    stored_snapshot = _load_snapshot_at_or_before(negotiator, timestamp)
    assert stored_snapshot is not None
    return stored_snapshot


def load_snapshot_times(negotiator: NegotiatorScope, is_complete_only: bool = False) -> list[int]:
    """Return the sorted times of all complete snapshots and, unless `is_complete_only`, of all partial ads."""
    tables = [schema.snapshots] if is_complete_only else [schema.snapshots, schema.partial_snapshot_ads]
    queries = [sa.select(table.c.time).where(negotiator.build_filter(table)).distinct() for table in tables]
    return sorted({timestamp for query in queries for timestamp in negotiator.connection.scalars(query)})


def load_claims(negotiator: NegotiatorScope, timestamp: int) -> list[Claim] | None:
    """Return the claims of the newest accountant log if its snapshot has `timestamp`, and otherwise None."""
    claims_time, claim_rows = load_metadata(negotiator.connection, CLAIMS_KEY, [0, []])
    if claims_time != timestamp:
        return None
    return [Claim(*row) for row in claim_rows]


def load_ceiling_history(negotiator: NegotiatorScope, period: Period) -> list[tuple[int, dict[str, float]]]:
    """Return (time, ceiling by submitter) for the start of `period` and for each snapshot in it."""
    complete_ceilings = _load_complete_snapshot_ceilings(negotiator, period)
    partial_ads = load_partial_ads_with_ceilings(negotiator, period)
    initial_snapshot = load_snapshot(negotiator, period.start)
    ceilings = extract_ceilings(initial_snapshot.snapshot.ads) if initial_snapshot else {}
    history = [(period.start, ceilings)]
    for timestamp in sorted({*complete_ceilings, *partial_ads}):
        if timestamp in complete_ceilings:
            ceilings = complete_ceilings[timestamp]
        else:
            updated_names = set(map(get_ad_name, partial_ads[timestamp]))
            unchanged_ceilings = {name: ceiling for name, ceiling in ceilings.items() if name not in updated_names}
            ceilings = unchanged_ceilings | extract_ceilings(partial_ads[timestamp])
        history.append((timestamp, ceilings))
    return history


def _load_complete_snapshot_ceilings(negotiator: NegotiatorScope, period: Period) -> dict[int, dict[str, float]]:
    """Return the ceilings in each complete snapshot that is strictly inside `period`, keyed by time."""

    @functools.lru_cache(maxsize=1)
    def load_baseline(baseline_id: int) -> list[Ad]:
        return decode_baseline(load_encoded_baseline(negotiator.connection, baseline_id))

    query = sa.select(_SNAPSHOT_COLUMNS.time, _SNAPSHOT_COLUMNS.baseline_id, _SNAPSHOT_COLUMNS.encoded_delta).where(
        negotiator.build_filter(schema.snapshots),
        _SNAPSHOT_COLUMNS.time > period.start,
        _SNAPSHOT_COLUMNS.time < period.end,
    )
    return {
        timestamp: extract_ceilings(decode_snapshot_delta(encoded_delta, load_baseline(baseline_id)))
        for timestamp, baseline_id, encoded_delta in load_rows(negotiator.connection, query)
    }


def load_encoded_baseline(connection: sa.Connection, baseline_id: int) -> bytes:
    """Return the encoded ads of the baseline with `baseline_id`."""
    columns = schema.snapshot_baselines.c
    return bytes(connection.execute(sa.select(columns.encoded_ads).where(columns.id == baseline_id)).scalar_one())


def _load_snapshot_at_or_before(negotiator: NegotiatorScope, timestamp: int) -> StoredSnapshot | None:
    return _load_first_snapshot(negotiator, _SNAPSHOT_COLUMNS.time <= timestamp, _SNAPSHOT_COLUMNS.time.desc())


def _load_snapshot_after(negotiator: NegotiatorScope, timestamp: int) -> StoredSnapshot | None:
    return _load_first_snapshot(negotiator, _SNAPSHOT_COLUMNS.time > timestamp, _SNAPSHOT_COLUMNS.time)


def _load_first_snapshot(
    negotiator: NegotiatorScope, condition: sa.ColumnElement[bool], ordering: sa.ColumnElement[Any]
) -> StoredSnapshot | None:
    """Return the first complete snapshot by `ordering` that satisfies `condition`, preferring the higher format."""
    query = sa.select(schema.snapshots).where(condition, negotiator.build_filter(schema.snapshots))
    row = negotiator.connection.execute(
        query.order_by(ordering, _SNAPSHOT_COLUMNS.snapshot_format.desc()).limit(1)
    ).first()
    if row is None:
        return None
    baseline = decode_baseline(load_encoded_baseline(negotiator.connection, row.baseline_id))
    ads = decode_snapshot_delta(row.encoded_delta, baseline)
    snapshot = Snapshot(row.update_time, ads, SnapshotFormat(row.snapshot_format), row.negotiator_name)
    return StoredSnapshot(row.time, snapshot, row.is_transient, row.baseline_id)


# Writing snapshots


def save_snapshot(negotiator: NegotiatorScope, snapshot: Snapshot) -> bool:
    """Store `snapshot`, which was read from a file, and return whether it was new."""
    save = _save_complete_snapshot if snapshot.is_complete else _save_partial_snapshot
    is_new = save(negotiator, snapshot)
    if is_new:
        invalidate_demand_blocks(negotiator, snapshot.timestamp)
    return is_new


def save_live_snapshot(
    negotiator: NegotiatorScope,
    snapshot: Snapshot,
    now: int,
    is_permanent: bool = False,
    edited_submitter: str | None = None,
) -> int:
    """Store `snapshot`, which a negotiator returned at `now`, and return the time under which it is stored.

    The next live snapshot replaces it, unless it is the first of its hour or `is_permanent`. `edited_submitter` names a
    submitter whose counter was changed by an edit rather than by usage.
    """
    predecessor = _load_snapshot_at_or_before(negotiator, now + _CLOCK_SKEW_TOLERANCE_SECONDS)
    timestamp = max(now, predecessor.time + 1) if predecessor else now
    _save_snapshot_samples(negotiator, snapshot._replace(timestamp=timestamp))
    is_first_of_hour = predecessor is None or predecessor.time // HOUR != timestamp // HOUR
    new_snapshot = StoredSnapshot(timestamp, snapshot, is_transient=not (is_first_of_hour or is_permanent))
    _insert_snapshot(negotiator, new_snapshot, predecessor, predecessor, edited_submitter)
    if predecessor and predecessor.is_transient:
        move_counter_changes(negotiator, predecessor.time, timestamp, snapshot)
        delete_snapshot(negotiator, predecessor)
    return timestamp


def delete_snapshot(negotiator: NegotiatorScope, stored_snapshot: StoredSnapshot) -> None:
    """Delete `stored_snapshot`, and its baseline if no other snapshot refers to it."""
    connection = negotiator.connection
    delete_rows(connection, schema.snapshots, [(stored_snapshot.time, negotiator.name)])
    query = sa.select(_SNAPSHOT_COLUMNS.time).where(_SNAPSHOT_COLUMNS.baseline_id == stored_snapshot.baseline_id)
    if connection.scalar(query.order_by(_SNAPSHOT_COLUMNS.time.desc()).limit(1)) is None:
        delete_rows(connection, schema.snapshot_baselines, [(stored_snapshot.baseline_id,)])


def invalidate_demand_blocks(negotiator: NegotiatorScope, timestamp: int) -> None:
    """Invalidate the demand blocks from `timestamp` to the next snapshot, in which a new snapshot's ceilings apply."""
    connection, block_columns = negotiator.connection, schema.demand_blocks.c
    next_time_query = sa.select(sa.func.min(_SNAPSHOT_COLUMNS.time)).where(
        negotiator.build_filter(schema.snapshots), _SNAPSHOT_COLUMNS.time > timestamp
    )
    statement = schema.demand_blocks.update().where(
        block_columns.day_start > timestamp - DAY,
        block_columns.day_start < (connection.scalar(next_time_query) or MAX_TIMESTAMP),
        block_columns.names_id.is_not(None),
    )
    connection.execute(statement.values(names_id=None, block=None))


def _save_complete_snapshot(negotiator: NegotiatorScope, snapshot: Snapshot) -> bool:
    """Store `snapshot` and return True, unless an equal one or one of a higher format has the same time."""
    timestamp = snapshot.timestamp
    _save_snapshot_samples(negotiator, snapshot)
    if snapshot.claims is not None:
        _save_claims(negotiator, snapshot)
    predecessor = _load_snapshot_at_or_before(negotiator, timestamp)
    if predecessor and predecessor.time == timestamp:
        if predecessor.snapshot.snapshot_format > snapshot.snapshot_format or predecessor.snapshot.ads == snapshot.ads:
            return False
        conditions = (negotiator.build_filter(schema.snapshots), _SNAPSHOT_COLUMNS.time == timestamp)
        negotiator.connection.execute(schema.snapshots.delete().where(*conditions))
        predecessor = _load_snapshot_at_or_before(negotiator, timestamp)
    delete_counter_changes(negotiator, timestamp)
    successor = _load_snapshot_after(negotiator, timestamp)
    _insert_snapshot(negotiator, StoredSnapshot(timestamp, snapshot), predecessor, predecessor or successor)
    if successor:
        save_counter_changes(negotiator, successor.time, snapshot, successor.snapshot)
    return True


def _save_partial_snapshot(negotiator: NegotiatorScope, snapshot: Snapshot) -> bool:
    """Store each ad of `snapshot` under its LastUpdate, and return whether any was new."""
    timestamped_ads = [
        TimestampedAd(get_timestamp(ad, "LastUpdate") or snapshot.timestamp, ad)
        for ad in snapshot.ads
        if not (snapshot.is_rolled_up and is_group_ad(ad))
    ]
    new_ads = save_partial_ads(negotiator, timestamped_ads)
    complete_times = set(load_snapshot_times(negotiator, is_complete_only=True))
    _save_partial_counters(negotiator, [entry for entry in new_ads if entry.time not in complete_times])
    if group_entries := [entry for entry in timestamped_ads if is_group_ad(entry.ad)]:
        update_time = max(entry.time for entry in group_entries)
        group_snapshot = snapshot._replace(timestamp=update_time, ads=[entry.ad for entry in group_entries])
        _save_snapshot_samples(negotiator, group_snapshot)
    return bool(new_ads)


def _save_claims(negotiator: NegotiatorScope, snapshot: Snapshot) -> None:
    """Store the claims of `snapshot` if they are the newest. A busy pool has too many to keep a history."""
    claims_time, _ = load_metadata(negotiator.connection, CLAIMS_KEY, [0, []])
    if snapshot.timestamp >= claims_time:
        save_metadata(negotiator.connection, CLAIMS_KEY, [snapshot.timestamp, snapshot.claims])


def _save_snapshot_samples(negotiator: NegotiatorScope, snapshot: Snapshot) -> None:
    """Store the demand sample and the pool size that `snapshot` contains."""
    sample = build_demand_sample(snapshot)
    if snapshot.is_complete and extract_ceilings(snapshot.ads):
        sample = add_demand_above_ceilings(sample, build_tree_from_ads(snapshot.ads), extract_submitters(snapshot.ads))
    if sample.names:
        save_demand_sample(
            negotiator, SampleOrigin.SNAPSHOT if snapshot.is_complete else SampleOrigin.PARTIAL_SNAPSHOT, sample
        )
    if sample.names[:1] == [ROOT_GROUP] and sample.subtree_quota:
        save_pool_size(negotiator, snapshot.timestamp, SampleOrigin.SNAPSHOT, sample.subtree_quota[0])


def _insert_snapshot(
    negotiator: NegotiatorScope,
    new_snapshot: StoredSnapshot,
    predecessor: StoredSnapshot | None,
    neighbor: StoredSnapshot | None,
    edited_submitter: str | None = None,
) -> None:
    """Insert `new_snapshot` and its counter changes since `predecessor`, reusing the baseline of `neighbor`."""
    snapshot = new_snapshot.snapshot
    baseline_id, encoded_delta = _encode_against_baseline(negotiator.connection, snapshot.ads, neighbor)
    row = (
        new_snapshot.time,
        negotiator.name,
        snapshot.timestamp,
        int(snapshot.snapshot_format),
        new_snapshot.is_transient,
        baseline_id,
        encoded_delta,
    )
    insert_rows(negotiator.connection, schema.snapshots, [row])
    old_snapshot = predecessor.snapshot if predecessor else None
    save_counter_changes(negotiator, new_snapshot.time, old_snapshot, snapshot, edited_submitter)


def _encode_against_baseline(
    connection: sa.Connection, ads: list[Ad], neighbor: StoredSnapshot | None
) -> tuple[int, bytes]:
    """Return a baseline id and the delta of `ads` from that baseline.

    The baseline of `neighbor` is reused if the delta is at most half its size. Otherwise `ads` become a new baseline.
    """
    if neighbor:
        encoded_baseline = load_encoded_baseline(connection, neighbor.baseline_id)
        encoded_delta = encode_snapshot_delta(ads, decode_baseline(encoded_baseline))
        if len(encoded_delta) <= len(encoded_baseline) // 2:
            return neighbor.baseline_id, encoded_delta
    baseline_id = allocate_row_id(connection, schema.snapshot_baselines)
    insert_rows(connection, schema.snapshot_baselines, [(baseline_id, encode_baseline(ads))])
    return baseline_id, encode_snapshot_delta(ads, ads)


# Usage counters


def extract_counters(ads: list[Ad]) -> dict[str, CounterValue]:
    """Return the counter of each submitter in `ads`, keyed by submitter key."""
    return {
        build_ad_key(ad): (get_number(ad, "WeightedAccumulatedUsage"), get_timestamp(ad, "BeginUsageTime"))
        for ad in ads
        if not is_group_ad(ad)
    }


def iter_counter_changes(negotiator: NegotiatorScope, period: Period) -> Iterator[Any]:
    """Yield the changes after `period.start` up to and including `period.end`, oldest first.

    Each is (time, submitter key, is edited, accumulated usage, begin usage time).
    """
    for batch_start in range(period.start, period.end, _COUNTER_BATCH_SECONDS):
        query = _COUNTER_CHANGES_QUERY.where(
            negotiator.build_filter(schema.usage_counters),
            _COUNTER_COLUMNS.time > batch_start,
            _COUNTER_COLUMNS.time <= min(batch_start + _COUNTER_BATCH_SECONDS, period.end),
        )
        yield from load_rows(negotiator.connection, query.order_by(_COUNTER_COLUMNS.time))


def save_counter_changes(
    negotiator: NegotiatorScope,
    timestamp: int,
    old_snapshot: Snapshot | None,
    new_snapshot: Snapshot,
    edited_submitter: str | None = None,
) -> None:
    """Store under `timestamp` the counters that differ between the complete `old_snapshot` and `new_snapshot`."""
    old_counters = extract_counters(old_snapshot.ads) if old_snapshot else {}
    new_counters = extract_counters(new_snapshot.ads)
    for deleted_key in old_counters.keys() - new_counters.keys():
        new_counters[deleted_key] = (None, None)
    edited_key = build_submitter_key(edited_submitter) if edited_submitter else None
    rows = [
        (timestamp, negotiator.name, submitter_key, submitter_key == edited_key, *counter)
        for submitter_key, counter in new_counters.items()
        if counter != old_counters.get(submitter_key)
    ]
    upsert_rows(negotiator.connection, schema.usage_counters, rows, keep_existing_row)
    mark_changed(negotiator.connection, TokenCategory.NEGOTIATORS, [timestamp])


def _save_partial_counters(negotiator: NegotiatorScope, timestamped_ads: Iterable[TimestampedAd]) -> None:
    rows = [
        (timestamp, negotiator.name, submitter_key, False, *counter)
        for timestamp, ad in timestamped_ads
        if "WeightedAccumulatedUsage" in ad
        for submitter_key, counter in extract_counters([ad]).items()
    ]
    upsert_rows(negotiator.connection, schema.usage_counters, rows, keep_existing_row)


def delete_counter_changes(negotiator: NegotiatorScope, timestamp: int) -> None:
    """Delete the counter changes that are stored under `timestamp`."""
    delete_rows(negotiator.connection, schema.usage_counters, [(timestamp, negotiator.name)])


def move_counter_changes(negotiator: NegotiatorScope, old_time: int, new_time: int, successor: Snapshot) -> None:
    """Move the counter changes of the replaced snapshot at `old_time` to `new_time`, the time of its `successor`.

    The change of a counter that was then reset stays at `old_time`, because it is the last value before the reset.
    """
    connection = negotiator.connection
    successor_counters = extract_counters(successor.ads)
    query = _COUNTER_CHANGES_QUERY.where(
        _COUNTER_COLUMNS.time == old_time, _COUNTER_COLUMNS.negotiator_name == negotiator.name
    )
    old_keys, new_rows = [], []
    for _, submitter_key, is_edited, usage, begin_time in load_rows(connection, query):
        next_usage, next_begin_time = successor_counters.get(submitter_key, (None, None))
        if usage is not None and next_usage is not None and next_begin_time == begin_time and next_usage >= usage:
            old_keys.append((old_time, negotiator.name, submitter_key))
            new_rows.append((new_time, negotiator.name, submitter_key, is_edited, usage, begin_time))
    delete_rows(connection, schema.usage_counters, old_keys)
    upsert_rows(connection, schema.usage_counters, new_rows, keep_existing_row)
