"""The binary encoding of column blocks."""

import numpy as np

from userprio.store.encoding import decode_column_block, encode_column_block


def test_column_block_round_trip_preserves_every_column_type():
    rng = np.random.default_rng(1)
    range_sizes = [1, 256, 257, 2**16, 2**16 + 1, 2**32, 2**32 + 1, 2**50]
    integer_columns = [
        np.append(rng.integers(0, range_size, 998), [0, range_size - 1]) - 7.0 for range_size in range_sizes
    ]
    float_columns = [np.full(1000, 0.25), rng.random(1000), np.arange(1000) % 2 * 0.5, np.arange(1000) // 500 + 1e15]
    columns = integer_columns + float_columns
    assert np.array_equal(decode_column_block(encode_column_block(columns)), columns)
