"""The vectorized grouping functions, compared with plain Python."""

import numpy as np
import pytest

from userprio.core.arrays import GroupBy, factorize_keys


@pytest.mark.parametrize("key_limit", [3, 2**50], ids=["narrow keys", "keys that overflow a combined code"])
def test_factorize_keys_codes_follow_tuple_order(key_limit):
    rng = np.random.default_rng(1)
    key_columns = rng.choice(rng.integers(-key_limit, key_limit, 5), (3, 200))
    keys = list(zip(*key_columns.tolist(), strict=True))
    unique_keys = sorted(set(keys))

    unique_rows, codes = factorize_keys(*key_columns)

    assert [keys[row_index] for row_index in unique_rows] == unique_keys
    assert codes.tolist() == [unique_keys.index(key) for key in keys]


def test_group_by_argmax_with_ties_returns_last_row():
    group_by = GroupBy(np.array([0, 1, 0, 1, 0]), 2)
    assert group_by.argmax(np.array([7.0, 9.0, 7.0, 2.0, 1.0])).tolist() == [2, 1]
