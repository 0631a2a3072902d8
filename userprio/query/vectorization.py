"""Application of a scalar function to columns of account ids and attribute set ids, once for each distinct pair."""

from collections.abc import Callable

import numpy as np

from userprio.core.arrays import ColumnCache, DenseColumnCache, Floats, Ints
from userprio.core.jobs.accounts import Account, KeptAttributes
from userprio.store.registry import IdLookup

_ATTRIBUTE_SET_ID_BITS = 36
"""An account id and an attribute set id are packed into one integer, whose low bits are the attribute set id."""
_ATTRIBUTE_SET_ID_OFFSET = 2 ** (_ATTRIBUTE_SET_ID_BITS - 1)
"""Added to an attribute set id before packing, because the id can be negative."""

type AccountAttributeFunction = Callable[[Account, KeptAttributes], float]
type VectorizedAccountFunction = Callable[[Floats, Floats], Floats]
"""A function of a column of account ids and a column of attribute set ids."""


def vectorize_by_account(function: AccountAttributeFunction, id_lookup: IdLookup) -> VectorizedAccountFunction:
    """Return a vectorized, cached form of `function`, which must not depend on kept attributes."""

    def compute_values(account_ids: Ints) -> list[float]:
        return [function(account, ()) for account in map(id_lookup.get_account, account_ids.tolist())]

    cache = DenseColumnCache(compute_values, _get_account_id_limit(id_lookup))
    return lambda account_ids, _attribute_set_ids: cache(account_ids.astype(np.int64))


def vectorize_by_attributes(
    function: AccountAttributeFunction, id_lookup: IdLookup, is_account_specific: bool
) -> VectorizedAccountFunction:
    """Return a vectorized, cached form of `function`.

    Unless `is_account_specific`, one account represents all accounts that have the same `uncharged_reason`.
    """
    representative_ids = np.arange(_get_account_id_limit(id_lookup))
    if not is_account_specific:
        accounts = id_lookup.accounts
        id_by_reason = {account.uncharged_reason: account_id for account_id, account in accounts.items()}
        representative_ids[list(accounts)] = [id_by_reason[account.uncharged_reason] for account in accounts.values()]

    def compute_values(packed_ids: Ints) -> list[float]:
        accounts = map(id_lookup.get_account, (packed_ids >> _ATTRIBUTE_SET_ID_BITS).tolist())
        attribute_set_ids = packed_ids % 2**_ATTRIBUTE_SET_ID_BITS - _ATTRIBUTE_SET_ID_OFFSET
        return list(map(function, accounts, id_lookup.load_attribute_sets(attribute_set_ids.tolist()), strict=True))

    cache = ColumnCache(compute_values)

    def get_values(account_ids: Floats, attribute_set_ids: Floats) -> Floats:
        high_bits = representative_ids.take(account_ids.astype(np.int64)) << _ATTRIBUTE_SET_ID_BITS
        return cache(high_bits + attribute_set_ids.astype(np.int64) + _ATTRIBUTE_SET_ID_OFFSET)

    return get_values


def _get_account_id_limit(id_lookup: IdLookup) -> int:
    return max(id_lookup.accounts, default=0) + 1
