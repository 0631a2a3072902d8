"""A change to the counting rules or to the block layout requires a new `schema.CACHE_VERSION`.

The input is the stored records of a frozen database, so neither a change to the parsers nor a refactoring affects the
digests. The blocks are decoded here, independently of userprio, so a layout change does affect them.
"""

import hashlib
import itertools
import struct
from compression import zstd

import sqlalchemy as sa

from tests.support.frozen_databases import open_raw_connection, restore_frozen_database
from userprio import api
from userprio.store import schema

# Add an entry for each new cache version. Never edit an entry: existing databases hold caches of that version.
DIGESTS_BY_CACHE_VERSION = {
    2: {
        "usage": "2cd50889d00bb5de",
        "waits": "34417056b1f44637",
        "records": "62f935329f6b662b",
        "schedds": "c8429f4a79a5ba09",
        "demand": "c206f794141fc8a5",
    },
    3: {  # Only the compression changed, from deflate to zstd.
        "usage": "2cd50889d00bb5de",
        "waits": "34417056b1f44637",
        "records": "62f935329f6b662b",
        "schedds": "c8429f4a79a5ba09",
        "demand": "c206f794141fc8a5",
    },
    4: {  # Only the checksum at the end of each block is new.
        "usage": "2cd50889d00bb5de",
        "waits": "34417056b1f44637",
        "records": "62f935329f6b662b",
        "schedds": "c8429f4a79a5ba09",
        "demand": "c206f794141fc8a5",
    },
}

FORMAT_BY_ITEM_SIZE = frozendict({1: "B", 2: "H", 4: "I", 8: "d"})
WAIT_BLOCK_BUCKET_SECONDS = 0


def decode_block(block):
    """Return the rows of a block: a header, (offset, item_size, body_size) for each column, and the column bodies."""
    column_count, row_count = struct.unpack_from("<qq", block)
    body_start = 16 + 24 * column_count
    columns = []
    for offset, item_size, body_size in struct.iter_unpack("<dqq", block[16:body_start]):
        body = block[body_start : body_start + body_size]
        body_start += body_size
        if body_size != item_size * row_count:
            body = zstd.decompress(body)
        deltas = struct.unpack(f"<{row_count}{FORMAT_BY_ITEM_SIZE[item_size]}", body) if item_size else [0] * row_count
        columns.append([offset + delta for delta in deltas])
    return list(zip(*columns, strict=True))


def decode_block_pair(block_pair):
    """Return the rows of two concatenated blocks, which follow the size of the first."""
    boundary = 8 + int.from_bytes(block_pair[:8], "little")
    return decode_block(block_pair[8:boundary]), decode_block(block_pair[boundary:])


def decode_waits(block_pair):
    """Return one row per job, sorted because the stored order of jobs with equal keys is unspecified."""
    groups, jobs = decode_block_pair(block_pair)
    keys = itertools.chain.from_iterable([key] * int(job_count) for *key, job_count in groups)
    return sorted(zip(keys, jobs, strict=True))


def load_rows(*columns):
    """Return the values of `columns`, which belong to one table, in primary key order."""
    with open_raw_connection() as connection:
        return list(map(tuple, connection.execute(sa.select(*columns).order_by(*columns[0].table.primary_key))))


def compute_cache_digests():
    """Return a digest of the decoded contents of each cache."""
    aggregates, records, schedds = schema.aggregates.c, schema.records.c, schema.schedds.c
    blocks = load_rows(aggregates.bucket_seconds, aggregates.start_time, aggregates.block)
    demand_blocks = load_rows(schema.demand_blocks.c.day_start, schema.demand_blocks.c.block)
    caches = {
        "usage": [
            (bucket_seconds, start_time, decode_block(block))
            for bucket_seconds, start_time, block in blocks
            if bucket_seconds != WAIT_BLOCK_BUCKET_SECONDS
        ],
        "waits": [
            (start_time, decode_waits(block))
            for bucket_seconds, start_time, block in blocks
            if bucket_seconds == WAIT_BLOCK_BUCKET_SECONDS
        ],
        "records": load_rows(
            records.duration_class,
            records.end_time,
            records.duration_seconds,
            records.doubt_reason,
            sa.cast(records.charged_slot_seconds, sa.Double),
        ),
        "schedds": load_rows(schedds.typical_duration_seconds, schedds.max_duration_seconds),
        "demand": [(day_start, decode_block_pair(block)) for day_start, block in demand_blocks],
    }
    return {name: hashlib.sha256(repr(values).encode()).hexdigest()[:16] for name, values in caches.items()}


def test_rebuilt_caches_of_frozen_records_match_digests_of_cache_version():
    restore_frozen_database("0002-rules")
    api.ingest(rebuild=True)
    digests = compute_cache_digests()
    assert digests == DIGESTS_BY_CACHE_VERSION.get(schema.CACHE_VERSION), (
        f"the caches differ from those recorded for schema.CACHE_VERSION = {schema.CACHE_VERSION}; if that is "
        f"intended, increase it and add this entry to DIGESTS_BY_CACHE_VERSION: {digests}"
    )
