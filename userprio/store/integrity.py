"""Detecting damaged blocks, and deleting the damaged ones that are no cache and cannot be recomputed.

Every block ends with the CRC-32 of its other bytes. The Adler-32 inside a zlib stream misses some flipped bits.
"""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from userprio.core.periods import Period
from userprio.core.text import format_count
from userprio.store import schema
from userprio.store.bulk import build_in_clause, delete_rows

_CHECKSUM_BYTES = 4
_SCAN_BATCH_SIZE = 100


class DamagedBlockError(Exception):
    """A stored block does not match its checksum. The code that opened the database converts this to an `Error`.

    Like a driver error, it is not an `Error`: a handler for one failed source would commit a partial transaction.
    """


class DamagedCacheError(DamagedBlockError):
    """A block of aggregates, waits or demand is damaged."""

    def __init__(self) -> None:
        super().__init__("a cache block is damaged; run `userprio ingest --rebuild` to recompute it, with no data loss")


class DamagedDataError(DamagedBlockError):
    """A sample, a snapshot or a baseline is damaged."""

    def __init__(self) -> None:
        super().__init__(
            "a stored sample or snapshot is damaged, and cannot be recomputed; restore a backup, "
            "or run `userprio ingest --rebuild` on this database to delete the damaged data"
        )


def append_checksum(payload: bytes) -> bytes:
    """Return the block for `payload`, which must not be empty."""
    return payload + _compute_checksum(payload)


def has_valid_checksum(block: object) -> bool:
    """Return whether `block` is an intact result of `append_checksum`."""
    # SQLite returns another type if the row's header is damaged.
    if not isinstance(block, bytes | memoryview) or len(block) <= _CHECKSUM_BYTES:
        return False
    block_view = memoryview(block)
    return _compute_checksum(block_view[:-_CHECKSUM_BYTES]) == block_view[-_CHECKSUM_BYTES:]


def _compute_checksum(payload: bytes | memoryview) -> bytes:
    return zlib.crc32(payload).to_bytes(_CHECKSUM_BYTES, "little")


def compress_block(data: bytes) -> bytes:
    """Return `data` as a zlib stream with a checksum."""
    return append_checksum(zlib.compress(data))


def decompress_block(block: bytes) -> bytes:
    """Return the data that `compress_block` encoded as `block`. Raise `DamagedDataError` if it is damaged."""
    if has_valid_checksum(block):
        with contextlib.suppress(zlib.error):  # It was damaged before an upgrade added the checksum.
            return zlib.decompress(block[:-_CHECKSUM_BYTES])
    raise DamagedDataError


def validate_negotiator_blocks(connection: Connection, period: Period) -> None:
    """Raise `DamagedDataError` if a sample or a snapshot in `period`, or the baseline of one, is damaged."""
    samples, snapshots, baselines = schema.samples.c, schema.snapshots.c, schema.snapshot_baselines.c
    snapshot_clause = snapshots.time.between(period.start, period.end - 1)
    for block_column, clause in (
        (samples.encoded_values, samples.time.between(period.start, period.end - 1)),
        (snapshots.encoded_delta, snapshot_clause),
        (baselines.encoded_ads, baselines.id.in_(sa.select(snapshots.baseline_id).where(snapshot_clause))),
    ):
        if list(_iter_damaged_keys(connection, block_column, clause)):
            raise DamagedDataError


def delete_damaged_data(connection: Connection) -> list[str]:
    """Delete the samples and snapshots that cannot be decoded, and return a warning for each of the two tables."""
    sample_keys = list(_iter_damaged_keys(connection, schema.samples.c.encoded_values))
    snapshot_keys = set(_iter_damaged_keys(connection, schema.snapshots.c.encoded_delta))
    if baseline_keys := list(_iter_damaged_keys(connection, schema.snapshot_baselines.c.encoded_ads)):
        clause = build_in_clause(connection, schema.snapshots.c.baseline_id, [key for (key,) in baseline_keys])
        snapshot_keys.update(map(tuple, connection.execute(sa.select(*schema.snapshots.primary_key).where(clause))))
        delete_rows(connection, schema.snapshot_baselines, baseline_keys)
    delete_rows(connection, schema.samples, sample_keys)
    delete_rows(connection, schema.snapshots, list(snapshot_keys))
    return [
        f"--rebuild: deleted {format_count(len(keys), f'damaged {noun}')}; "
        "to restore the data, ingest a backup or the original dumps with --rescan"
        for noun, keys in (("sample", sample_keys), ("snapshot", snapshot_keys))
        if keys
    ]


def _iter_damaged_keys(
    connection: Connection, block_column: sa.Column[Any], *conditions: sa.ColumnElement[bool]
) -> Iterator[tuple[Any, ...]]:
    """Yield the primary key of each row that satisfies `conditions`, and whose `block_column` is damaged."""
    query = sa.select(*block_column.table.primary_key, block_column).where(*conditions)
    with connection.execute(query, execution_options={"yield_per": _SCAN_BATCH_SIZE}) as result:
        for *key, block in result:
            try:
                decompress_block(block)
            except DamagedDataError:
                yield tuple(key)
