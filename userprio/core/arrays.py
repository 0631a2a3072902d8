"""Vectorized operations on columns, and on tables that are named tuples of columns.

An unknown number is NaN, so every comparison with it is false. A table's rows are the last axis of each column.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

UNKNOWN = np.nan
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""The constant of Fibonacci hashing: the high bits of a product depend on every bit of the other factor."""
_HASH_BIT_COUNT = 17
_MAX_KEY_CODE_COUNT = 2**62

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Mask = NDArray[np.bool_]


def is_unknown(column: Floats) -> Mask:
    """Return whether each element of `column` is NaN."""
    return np.isnan(column)


def is_known(column: Floats) -> Mask:
    """Return whether each element of `column` is not NaN."""
    return ~np.isnan(column)


def coalesce(column: Floats, *fallbacks: Floats | float) -> Floats:
    """Return `column` with each unknown element replaced by the first known one of `fallbacks`."""
    for fallback in fallbacks:
        column = np.where(is_unknown(column), fallback, column)
    return column


def keep_where(column: Floats | float, condition: Mask | bool) -> Floats:
    """Return `column` where `condition` is true, and NaN elsewhere."""
    return np.where(condition, column, UNKNOWN)


def divide_or_default(numerators: Floats, denominators: Floats, default: float = 0.0) -> Floats:
    """Return `numerators / denominators`, or `default` where the denominator is not positive."""
    quotients: Floats = np.divide(
        numerators, denominators, out=np.full(np.shape(numerators), default, float), where=denominators > 0
    )
    return quotients


def take_rows[TableT: tuple[Any, ...]](table: TableT, row_selector: Ints | Mask | slice) -> TableT:
    """Return the rows of `table` that `row_selector`, which is indices, a mask or a slice, selects."""
    if isinstance(row_selector, slice):
        return type(table)(*(column[..., row_selector] for column in table))
    row_indices = np.flatnonzero(row_selector) if row_selector.dtype == bool else row_selector
    return type(table)(*(column.take(row_indices, axis=-1) for column in table))


def take_items(items: Sequence[Any], indices: Ints) -> list[Any]:
    """Return the elements of the Python sequence `items` at `indices`."""
    return list(map(items.__getitem__, indices.tolist()))


def concat_tables[TableT: tuple[Any, ...]](tables: Sequence[TableT]) -> TableT:
    """Return the rows of one or more `tables` as one table. If only one has rows, it is not copied."""
    nonempty_tables = [table for table in tables if table[0].shape[-1]] or tables[:1]
    if len(nonempty_tables) == 1:
        return nonempty_tables[0]
    return type(tables[0])(*(np.concatenate(columns, axis=-1) for columns in zip(*nonempty_tables, strict=True)))


def encode_keys(*key_columns: NDArray[Any]) -> Ints:
    """Return one code for each row, which sorts and compares like the row's tuple of integer `key_columns`.

    The code is a mixed-radix number with one digit for each column.
    """
    codes, code_count = np.zeros(len(key_columns[0]), np.int64), 1
    if not len(codes):
        return codes
    for key_column in key_columns:
        digits = key_column.astype(np.int64)
        digits -= digits.min()
        radix = int(digits.max()) + 1
        if radix == 1:
            continue
        # Ranks keep the order and have a smaller range, which prevents an overflow.
        if code_count * radix > _MAX_KEY_CODE_COUNT:
            codes, code_count = _compute_dense_ranks(codes)
        if code_count * radix > _MAX_KEY_CODE_COUNT:
            digits, radix = _compute_dense_ranks(digits)
        codes, code_count = codes * radix + digits, code_count * radix
    return codes


def _compute_dense_ranks(values: Ints) -> tuple[Ints, int]:
    """Return the index of each of `values` among the sorted unique values, and the count of unique values."""
    unique_row_indices, ranks = factorize_column(values)
    return ranks, len(unique_row_indices)


def factorize_keys(*key_columns: NDArray[Any]) -> tuple[Ints, Ints]:
    """Return `factorize_column` for the tuples of integer `key_columns`."""
    return factorize_column(encode_keys(*key_columns))


def factorize_column(column: NDArray[Any]) -> tuple[Ints, Ints]:
    """Return one row index for each unique value of `column`, sorted by value, and each row's index into those."""
    sort_order = np.argsort(column)
    is_start = is_group_start(column[sort_order])
    codes = np.empty(len(sort_order), np.int64)
    codes[sort_order] = np.cumsum(is_start) - 1
    return sort_order[is_start], codes


def find_unique(column: NDArray[Any]) -> NDArray[Any]:
    """Return the sorted unique values of `column`. `np.unique` imports `numpy.ma`, which slows a short run."""
    sorted_values = np.sort(column)
    unique_values: NDArray[Any] = sorted_values[is_group_start(sorted_values)]
    return unique_values


def is_group_start(*key_columns: NDArray[Any]) -> Mask:
    """Return whether each row is the first, or differs from the previous row in any of `key_columns`."""
    is_start = np.zeros(len(key_columns[0]), bool)
    is_start[:1] = True
    for key_column in key_columns:
        is_start[1:] |= key_column[1:] != key_column[:-1]
    return is_start


def is_group_end(*key_columns: NDArray[Any]) -> Mask:
    """Return whether each row is the last, or differs from the next row in any of `key_columns`."""
    return np.roll(is_group_start(*key_columns), -1)


def repeat_indices(counts: Ints) -> tuple[Ints, Ints]:
    """Return each index `i` repeated `counts[i]` times, and the offset of each repetition within its index.

    For example, `[2, 0, 1]` gives `[0, 0, 2]` and `[0, 1, 0]`.
    """
    row_indices = np.repeat(np.arange(len(counts)), counts)
    return row_indices, np.arange(len(row_indices)) - (np.cumsum(counts) - counts)[row_indices]


def compute_percentiles(sorted_values: NDArray[Any], start_indices: Ints, counts: Ints, fraction: float) -> Floats:
    """Return the `fraction` percentile of each segment of `sorted_values`, interpolated linearly between ranks.

    Segment `i` has `counts[i]` values, at least one, in ascending order from `start_indices[i]`.
    """
    rank = (counts - 1) * fraction
    lower_values = sorted_values[start_indices + np.floor(rank).astype(np.int64)]
    upper_values = sorted_values[start_indices + np.ceil(rank).astype(np.int64)]
    percentiles: Floats = lower_values + (upper_values - lower_values) * (rank % 1)
    return percentiles


class GroupBy:
    """Aggregation of columns by group. Each method returns one value for each group, including empty groups."""

    def __init__(self, group_ids: Ints, group_count: int) -> None:
        """Group rows by `group_ids`, which are in `range(group_count)`."""
        self._group_ids, self._group_count = group_ids, group_count

    def count(self) -> Ints:
        """Return each group's row count."""
        return np.bincount(self._group_ids, minlength=self._group_count)

    def sum(self, values: Floats | Mask) -> Floats:
        """Return each group's sum of `values`."""
        return np.bincount(self._group_ids, values, self._group_count).astype(float, copy=False)

    def sum_columns(self, columns: Sequence[Floats | None]) -> Floats:
        """Return a matrix with the group sums of each of `columns` as a row. None stands for a column of zeros."""
        sums = np.zeros((len(columns), self._group_count))
        for column_index, column in enumerate(columns):
            if column is not None and (column != 0).any():
                sums[column_index] = np.bincount(self._group_ids, column, self._group_count)
        return sums

    def max(self, values: Floats) -> Floats:
        """Return the maximum of each group's known `values`, or NaN for a group that has none."""
        maxima = np.full(self._group_count, UNKNOWN)
        np.fmax.at(maxima, self._group_ids, values)
        return maxima

    def min(self, values: Floats) -> Floats:
        """Return the minimum of each group's known `values`, or NaN for a group that has none."""
        minima = np.full(self._group_count, UNKNOWN)
        np.fmin.at(minima, self._group_ids, values)
        return minima

    def percentile(self, values: Floats, fraction: float) -> Floats:
        """Return the `fraction` percentile of each group's known `values`, or NaN for a group that has none."""
        group_ids, values = self._group_ids[is_known(values)], values[is_known(values)]
        counts = np.bincount(group_ids, minlength=self._group_count)
        start_indices, has_values = np.cumsum(counts) - counts, counts > 0
        percentiles = np.full(self._group_count, UNKNOWN)
        percentiles[has_values] = compute_percentiles(
            values[np.lexsort((values, group_ids))], start_indices[has_values], counts[has_values], fraction
        )
        return percentiles

    def argmax(self, values: Floats) -> Ints:
        """Return the index of each group's last row with its maximum of `values`, or 0 for a group that has none."""
        max_row_indices = np.flatnonzero(values == self.max(values)[self._group_ids])
        last_row_indices = np.zeros(self._group_count, np.int64)
        np.maximum.at(last_row_indices, self._group_ids[max_row_indices], max_row_indices)
        return last_row_indices


class ColumnCache:
    """Memoizes a Python function over long columns of non-negative integers with few unique values.

    A direct-mapped hash table answers most lookups, many times faster than the binary search behind it.
    """

    def __init__(self, function: Callable[[Ints], list[float]]) -> None:
        """Wrap `function`, which returns one result for each argument and receives each argument only once."""
        self._function = function
        # The sentinel keeps every result of `searchsorted` in bounds.
        self._arguments, self._results = np.array([2**63 - 1]), np.zeros(1)
        self._hashed_arguments, self._hashed_results = np.full(2**_HASH_BIT_COUNT, -1), np.zeros(2**_HASH_BIT_COUNT)

    def __call__(self, column: Ints) -> Floats:
        """Return the function's result for each element of `column`."""
        hashes = (column.view(np.uint64) * HASH_MULTIPLIER >> np.uint64(64 - _HASH_BIT_COUNT)).view(np.int64)
        results = self._hashed_results.take(hashes)
        miss_indices = np.flatnonzero(self._hashed_arguments.take(hashes) != column)
        results[miss_indices] = self._search_or_compute(column[miss_indices])
        self._hashed_arguments[hashes[miss_indices]] = column[miss_indices]
        self._hashed_results[hashes[miss_indices]] = results[miss_indices]
        return results

    def _search_or_compute(self, column: Ints) -> Floats:
        """Return the results for `column` from the sorted cache, after inserting those that are missing."""
        cache_indices = self._arguments.searchsorted(column)
        is_new = self._arguments.take(cache_indices) != column
        if is_new.any():
            new_arguments = find_unique(column[is_new])
            insertion_indices = self._arguments.searchsorted(new_arguments)
            self._results = np.insert(self._results, insertion_indices, self._function(new_arguments))
            self._arguments = np.insert(self._arguments, insertion_indices, new_arguments)
            cache_indices = self._arguments.searchsorted(column)
        return self._results.take(cache_indices)


class DenseColumnCache:
    """A `ColumnCache` for arguments in `range(size)`, which index the results directly."""

    def __init__(self, function: Callable[[Ints], list[float]], size: int) -> None:
        self._function, self._results = function, np.full(size, np.nan)

    def __call__(self, column: Ints) -> Floats:
        """Return the function's result for each element of `column`."""
        results = self._results.take(column)
        if np.isnan(results.sum()):
            new_arguments = find_unique(column[np.isnan(results)])
            self._results[new_arguments] = self._function(new_arguments)
            results = self._results.take(column)
        return np.asarray(results)
