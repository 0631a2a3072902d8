"""Encoding columns of numbers as one block of bytes, from which each column can be decoded separately.

A block is a block header, a header for each column, a body for each column, and the CRC-32 of all of these. A column of
integers is stored as offsets from its minimum, in the fewest bytes that hold the largest. A body is a zstd frame,
unless compression saves little; an uncompressed body is recognized by its length.

Blocks are stored only in caches, so a change to this layout needs a new `schema.CACHE_VERSION` and no migration.
"""

import struct
from collections.abc import Container, Sequence
from compression import zstd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from userprio.core.arrays import Floats
from userprio.store.integrity import DamagedCacheError, append_checksum, has_valid_checksum

_LENGTH_PREFIX = struct.Struct("<q")
_BLOCK_HEADER = struct.Struct("<qq")
"""The column count and the row count."""
_COLUMN_HEADER = struct.Struct("<dqq")
"""The base that is added to each value, the item size in bytes, and the length of the body."""

_FLOAT64_BYTES = 8
_DTYPES_BY_ITEM_SIZE = frozendict({1: "<u1", 2: "<u2", 4: "<u4", _FLOAT64_BYTES: "<f8"})

_COMPRESSION_LEVEL = 1
_MAX_COMPRESSED_FRACTION = 0.8


def encode_column_block(columns: Sequence[Floats]) -> bytes:
    """Return `columns`, which have equal and nonzero length, as one block."""
    matrix = np.array(columns, float)
    minima, maxima = matrix.min(axis=1), matrix.max(axis=1)
    offsets = np.floor(matrix - minima[:, None])
    has_integer_offsets = (offsets + minima[:, None] == matrix).all(axis=1).tolist()
    compressor = zstd.ZstdCompressor(_COMPRESSION_LEVEL)
    headers, bodies = [], []
    for index, (minimum, max_offset) in enumerate(zip(minima.tolist(), (maxima - minima).tolist(), strict=True)):
        item_size = _compute_item_size(max_offset, has_integer_offsets[index])
        base, values = (0.0, matrix[index]) if item_size == _FLOAT64_BYTES else (minimum, offsets[index])
        body = _encode_column(values, item_size, compressor)
        headers.append(_COLUMN_HEADER.pack(base, item_size, len(body)))
        bodies.append(body)
    return append_checksum(b"".join([_BLOCK_HEADER.pack(*matrix.shape), *headers, *bodies]))


def _compute_item_size(max_offset: float, has_integer_offsets: bool) -> int:
    """Return the bytes that each value of a column needs, which is 0 if the column is constant."""
    for item_size in (0, 1, 2, 4):
        if has_integer_offsets and max_offset < 256**item_size:
            return item_size
    return _FLOAT64_BYTES


def _encode_column(values: Floats, item_size: int, compressor: zstd.ZstdCompressor) -> bytes:
    if not item_size:
        return b""
    raw_body = values.astype(_DTYPES_BY_ITEM_SIZE[item_size]).tobytes()
    compressed_body = compressor.compress(raw_body, zstd.ZstdCompressor.FLUSH_FRAME)
    return compressed_body if len(compressed_body) < _MAX_COMPRESSED_FRACTION * len(raw_body) else raw_body


def decode_column_block(block: bytes | memoryview, column_indices: Container[int] | None = None) -> Floats:
    """Return a matrix with one row for each column of `block`. With `column_indices`, all other columns are 0.

    Raise `DamagedCacheError` if `block` does not match its checksum.
    """
    if not has_valid_checksum(block):
        raise DamagedCacheError
    column_count, row_count = _BLOCK_HEADER.unpack_from(block)
    block_view = memoryview(block)
    body_start = _BLOCK_HEADER.size + column_count * _COLUMN_HEADER.size
    column_headers = _COLUMN_HEADER.iter_unpack(block_view[_BLOCK_HEADER.size : body_start])
    columns = np.zeros((column_count, row_count))
    for index, (base, item_size, body_length) in enumerate(column_headers):
        if column_indices is None or index in column_indices:
            body = block_view[body_start : body_start + body_length]
            np.add(_decode_column(body, item_size, row_count), base, out=columns[index])
        body_start += body_length
    return columns


def _decode_column(body: memoryview, item_size: int, row_count: int) -> NDArray[Any] | float:
    if not item_size:
        return 0.0
    is_compressed = len(body) != item_size * row_count
    return np.frombuffer(zstd.decompress(body) if is_compressed else body, _DTYPES_BY_ITEM_SIZE[item_size])


def join_column_blocks(first_block: bytes, second_block: bytes) -> bytes:
    """Return the length of `first_block`, followed by both blocks."""
    return b"".join([_LENGTH_PREFIX.pack(len(first_block)), first_block, second_block])


def split_column_blocks(block_pair: bytes) -> tuple[memoryview, memoryview]:
    """Return the two blocks that `join_column_blocks` combined into `block_pair`.

    The length needs no checksum of its own: if it is wrong, the checksums of both blocks fail.
    """
    if not isinstance(block_pair, bytes) or len(block_pair) < _LENGTH_PREFIX.size:
        raise DamagedCacheError
    (first_length,) = _LENGTH_PREFIX.unpack_from(block_pair)
    payload = memoryview(block_pair)[_LENGTH_PREFIX.size :]
    return payload[:first_length], payload[first_length:]
