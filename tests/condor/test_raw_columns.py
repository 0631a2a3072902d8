"""Vectorized parsing and factorization of unparsed attribute values."""

import numpy as np

from userprio.condor.formats.raw_table import RawColumn, factorize_raw_columns, factorize_word_rows
from userprio.core.arrays import HASH_MULTIPLIER


def test_parse_integers_accepts_only_digits_with_optional_point_zero():
    integers = {b"0": 0, b"60.0": 60, b"0.0": 0, b"999999999999999": 10**15 - 1, b"999999999999999.0": 10**15 - 1}
    invalid_values = [b"", b".0", b"1.5", b"1.00", b"-1", b"1e3", b"1.0.0", b"1000000000000000", b'"1"']
    parsed_values = RawColumn.from_values([*integers, *invalid_values]).parse_integers()
    assert np.array_equal(parsed_values, [*integers.values(), *[np.nan] * len(invalid_values)], equal_nan=True)


def test_factorize_raw_columns_groups_only_equal_values():
    values = [b"", b"a", b"a\0", b"a" * 8, b"a" * 9, b"a" * 128 + b"x", b"a" * 128 + b"y"] * 2
    unique_rows, codes = factorize_raw_columns([RawColumn.from_values(values)])
    assert [values[unique_rows[code]] for code in codes] == values
    assert len(unique_rows) == 5 + 4  # Long values are not compared, so each gets its own code.


def test_factorize_word_rows_with_hash_collision_assigns_distinct_codes():
    colliding_rows = np.array([[HASH_MULTIPLIER, 0], [0, 1]], np.uint64)
    _, codes = factorize_word_rows(colliding_rows)
    assert len(set(codes.tolist())) == 2
