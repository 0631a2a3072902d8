"""Aggregation of usage by interval and group key, and from there into report rows.

A group key has one value for each dimension (`--by`). A cell is a pair of an interval index and a key id.
`UsageCube` holds the totals of each cell, and `UsageBreakdown` assigns cells to rows.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from userprio.core.arrays import (
    Floats,
    GroupBy,
    Ints,
    coalesce,
    concat_tables,
    is_group_start,
    repeat_indices,
    take_rows,
)
from userprio.core.groups import GroupNode, GroupTree
from userprio.core.jobs.spans import UsageTotals
from userprio.query.metrics import DerivedTotals, MetricInputs, UsageMetric
from userprio.query.wait_statistics import EMPTY_KEYED_WAITS, KeyedWaits, WaitAggregator, WaitStatistics

GROUP_DIMENSION = "group"
NOT_KEPT_LABEL = "(not kept)"
_OTHER_LABEL = "(other)"
_ALL_INTERVALS = -1
"""The interval index of a row that covers every interval."""
_TOTALS_FIELD_COUNT = len(UsageTotals._fields) + len(DerivedTotals._fields)
_MAX_LOOKUP_TABLE_SIZE = 2**22
_MAX_BINS_PER_ROW = 8
"""Above this ratio of possible cells to input rows, sorting is used instead of counting."""

type KeyComponent = tuple[str, Any]
"""The text by which a dimension's value is compared and sorted, and the value itself."""
type GroupKey = tuple[KeyComponent, ...]


class GroupKeyIndex:
    """Assigns consecutive ids to group keys, in order of first occurrence."""

    def __init__(self) -> None:
        self.keys: list[GroupKey] = []
        self._id_by_key: dict[GroupKey, int] = {}

    def intern_key(self, key: GroupKey) -> int:
        """Return the id of `key`, adding the key if it is new."""
        if key not in self._id_by_key:
            self._id_by_key[key] = len(self.keys)
            self.keys.append(key)
        return self._id_by_key[key]

    def intern_not_kept_key(self, dimension_count: int) -> int:
        """Return the id of the key for jobs that were stored without an attribute that `--where` references."""
        return self.intern_key(((NOT_KEPT_LABEL, NOT_KEPT_LABEL),) * dimension_count)

    def compute_ranks(self) -> Ints:
        """Return the rank of each key when the keys are sorted by the texts of their components."""
        return np.argsort(sorted(range(len(self.keys)), key=lambda key_id: [text for text, _ in self.keys[key_id]]))


class CellIndex(NamedTuple):
    """A table of cells."""

    interval_index: Ints
    key_id: Ints

    def find_indices(self, query_cells: CellIndex) -> Ints:
        """Return the index in this table of each of `query_cells`, or -1 if it is absent or its key id is negative."""
        # Out-of-range values are clipped into padding: one id on each side of the keys, and one interval at the end.
        row_stride = int(self.key_id.max(initial=0)) + 3
        padding_interval_index = int(self.interval_index.max(initial=0)) + 1

        def encode_cells(cells: CellIndex) -> Ints:
            interval_indices: Ints = np.minimum(cells.interval_index, padding_interval_index)
            return interval_indices * row_stride + cells.key_id.clip(-1, row_stride - 2) + 1

        table_codes, query_codes = encode_cells(self), encode_cells(query_cells)
        code_count = (padding_interval_index + 1) * row_stride
        if code_count <= _MAX_LOOKUP_TABLE_SIZE:
            index_by_code = np.full(code_count, -1)
            index_by_code[table_codes] = np.arange(len(table_codes))
            return np.asarray(index_by_code.take(query_codes))
        sort_order = np.argsort(table_codes)
        insertion_points = table_codes.searchsorted(query_codes, sorter=sort_order)
        candidate_indices = sort_order[insertion_points.clip(max=len(table_codes) - 1)]
        return np.where(table_codes[candidate_indices] == query_codes, candidate_indices, -1)


class GroupedUsage(NamedTuple):
    """A table of cells with their usage totals."""

    interval_index: Ints
    key_id: Ints
    totals_matrix: Floats
    """One array for each field of `UsageTotals`, followed by one for each field of `DerivedTotals`."""

    @classmethod
    def from_columns(cls, interval_indices: Ints, key_ids: Ints, columns: Sequence[Floats | None]) -> GroupedUsage:
        """Sum `columns` by cell, and sort the cells by interval and key id. A column that is None counts as 0."""
        if not len(key_ids):
            return _EMPTY_GROUPED_USAGE
        min_interval_index, key_count = interval_indices.min(), key_ids.max() + 1
        cell_codes = (interval_indices - min_interval_index) * key_count + key_ids
        if cell_codes.max() < _MAX_BINS_PER_ROW * len(cell_codes):
            is_used = np.bincount(cell_codes) > 0
            unique_codes, cell_indices = np.flatnonzero(is_used), (np.cumsum(is_used) - 1).take(cell_codes)
        else:
            unique_codes, cell_indices = np.unique(cell_codes, return_inverse=True)
        totals_matrix = GroupBy(cell_indices, len(unique_codes)).sum_columns(columns)
        return cls(unique_codes // key_count + min_interval_index, unique_codes % key_count, totals_matrix)

    @property
    def totals(self) -> UsageTotals:
        """A view of the `UsageTotals` columns."""
        return UsageTotals(*self.totals_matrix[: len(UsageTotals._fields)])

    @property
    def derived_totals(self) -> DerivedTotals:
        """A view of the `DerivedTotals` columns."""
        return DerivedTotals(*self.totals_matrix[len(UsageTotals._fields) :])


_EMPTY_GROUPED_USAGE = GroupedUsage(np.empty(0, np.int64), np.empty(0, np.int64), np.empty((_TOTALS_FIELD_COUNT, 0)))


class UsageCube:
    """The usage totals and waits of every cell of a report."""

    def __init__(self, batches: Sequence[GroupedUsage], waits: KeyedWaits = EMPTY_KEYED_WAITS) -> None:
        interval_indices, key_ids, totals_matrix = concat_tables([_EMPTY_GROUPED_USAGE, *batches])
        self._usage = GroupedUsage.from_columns(interval_indices, key_ids, list(totals_matrix))
        self.cells = CellIndex(self._usage.interval_index, self._usage.key_id)
        self._wait_aggregator = WaitAggregator(waits)
        self._wait_group_cell_indices = self.cells.find_indices(CellIndex(waits.interval_index, waits.key_id))

    def aggregate_rows(self, interval_indices: Ints, row_assignments: Sequence[Ints]) -> MetricInputs:
        """Return the metric inputs of one row for each of `interval_indices`, which may include `_ALL_INTERVALS`.

        Each of `row_assignments` maps every cell to a row index, or to -1 for no row. A row occurs in at most one.
        """
        row_count = len(interval_indices)
        row_usage = GroupedUsage(interval_indices, interval_indices, self._sum_by_row(row_count, row_assignments))

        @functools.cache
        def get_wait_statistics() -> WaitStatistics:
            wait_group_assignments = [
                np.append(row_indices, -1).take(self._wait_group_cell_indices) for row_indices in row_assignments
            ]
            is_multi_interval = bool((interval_indices == _ALL_INTERVALS).any())
            return self._wait_aggregator.compute_wait_statistics(row_count, wait_group_assignments, is_multi_interval)

        interval_slot_ms = self._compute_interval_slot_ms(interval_indices)
        return MetricInputs(row_usage.totals, row_usage.derived_totals, interval_slot_ms, get_wait_statistics)

    def _sum_by_row(self, row_count: int, row_assignments: Sequence[Ints]) -> Floats:
        bin_count = row_count + 1  # The last bin receives the cells that have no row.
        cell_totals = self._usage.totals_matrix
        row_totals = np.zeros((_TOTALS_FIELD_COUNT, bin_count))
        for row_indices in row_assignments:
            assigned_cell_indices = np.flatnonzero(row_indices >= 0)
            if 2 * len(assigned_cell_indices) < len(row_indices):
                assigned_totals = cell_totals.take(assigned_cell_indices, axis=1)
                row_totals += GroupBy(row_indices[assigned_cell_indices], bin_count).sum_columns(list(assigned_totals))
            else:
                row_totals += GroupBy(row_indices % bin_count, bin_count).sum_columns(list(cell_totals))
        return row_totals[:, :row_count]

    def _compute_interval_slot_ms(self, interval_indices: Ints) -> Floats:
        """Return the slot time of all cells in each of `interval_indices`."""
        interval_count = int(max(interval_indices.max(initial=0), self.cells.interval_index.max(initial=0))) + 1
        slot_ms = GroupBy(self.cells.interval_index, interval_count).sum(self._usage.totals.slot_ms)
        return np.append(slot_ms, slot_ms.sum()).take(interval_indices)  # `_ALL_INTERVALS` selects the appended sum.


class UsageBreakdown:
    """Selects the rows of a report, and aggregates the cells of a `UsageCube` into them.

    With a comparison, the first `comparison_offset` intervals are the earlier periods, and have no rows. The
    `aggregate_*` methods then accept `is_previous`, which aggregates the earlier period of each row's interval.
    """

    def __init__(
        self,
        dimensions: Sequence[str],
        cube: UsageCube,
        key_index: GroupKeyIndex,
        tree: GroupTree,
        interval_count: int,
        comparison_offset: int,
    ) -> None:
        self.dimensions, self.key_index, self.tree = dimensions, key_index, tree
        self._cube, self._interval_count, self._comparison_offset = cube, interval_count, comparison_offset
        self.other_key_id = key_index.intern_key((("", _OTHER_LABEL),) * len(dimensions))
        """The key of the row that merges all rows after the row limit."""
        self.not_kept_key_id = key_index.intern_not_kept_key(len(dimensions))

    def get_dimension_values(self, dimension: str) -> list[Any]:
        """Return each key's value of `dimension`. A subtotal's key has only a group, and None for other dimensions."""
        dimension_index = self.dimensions.index(dimension)
        return [_get_key_value(key, dimension_index) for key in self.key_index.keys]

    def get_key_groups(self) -> list[GroupNode | None]:
        """Return each key's group, or None if it is not in the tree."""
        return [self.tree.find_group(group_name or "") for group_name in self.get_dimension_values(GROUP_DIMENSION)]

    def get_group_key_id(self, group_name: str) -> int:
        """Return the id of the key whose only component is `group_name`."""
        return self.key_index.intern_key(((group_name, group_name),))

    def find_rows_with_usage(self) -> CellIndex:
        """Return a row for each cell that has usage or, with a comparison, had usage in the previous interval."""
        cells = self._cube.cells
        if not self._comparison_offset:
            return cells
        shifted_cells = self._get_cells(is_previous=True)
        shifted_cells = take_rows(shifted_cells, shifted_cells.interval_index < self._interval_count)
        previous_only_cells = take_rows(shifted_cells, cells.find_indices(shifted_cells) < 0)
        return concat_tables([take_rows(cells, cells.interval_index >= self._comparison_offset), previous_only_cells])

    def build_group_rows(self, group_names_by_interval: Sequence[Sequence[str]]) -> CellIndex:
        """Return a row for each of `group_names_by_interval`, followed in each interval by its "(not kept)" row."""

        @functools.cache
        def get_key_ids(group_names: tuple[str, ...]) -> Ints:
            return np.array(list(map(self.get_group_key_id, group_names)), np.int64)

        group_counts = [len(group_names) for group_names in group_names_by_interval]
        key_id_arrays = [get_key_ids(tuple(group_names)) for group_names in group_names_by_interval]
        group_rows = CellIndex(
            np.repeat(np.arange(len(group_counts)), group_counts),
            np.concatenate([np.empty(0, np.int64), *key_id_arrays]),
        )
        usage_rows = self.find_rows_with_usage()
        rows = concat_tables([group_rows, take_rows(usage_rows, usage_rows.key_id == self.not_kept_key_id)])
        return take_rows(rows, np.argsort(rows.interval_index, kind="stable"))

    def sort_rows_descending(self, rows: CellIndex, metric: UsageMetric, row_limit: int | None) -> CellIndex:
        """Sort each interval's `rows` by `metric`, and replace those after `row_limit` with one "(other)" row."""
        metric_values = coalesce(metric.compute(self.aggregate_rows(rows)), -np.inf)
        key_ranks = self.key_index.compute_ranks()[rows.key_id]
        rows = take_rows(rows, np.lexsort((key_ranks, -metric_values, rows.interval_index)))
        if row_limit is None:
            return rows
        row_counts = np.diff(np.flatnonzero(is_group_start(rows.interval_index)), append=len(rows.interval_index))
        _, row_ranks = repeat_indices(row_counts)
        key_ids = np.where(row_ranks == row_limit, self.other_key_id, rows.key_id)
        return take_rows(rows._replace(key_id=key_ids), row_ranks <= row_limit)

    def aggregate_rows(self, rows: CellIndex, is_previous: bool = False) -> MetricInputs:
        """Return the metric inputs of `rows`, excluding subgroups, so that the rows sum to the total."""
        cells = self._get_cells(is_previous)
        row_indices = rows.find_indices(cells)
        if (rows.key_id == self.other_key_id).any():
            other_row_indices = rows.find_indices(cells._replace(key_id=np.full(len(row_indices), self.other_key_id)))
            row_indices = np.where(row_indices < 0, other_row_indices, row_indices)
        return self._cube.aggregate_rows(rows.interval_index - self._get_shift(is_previous), [row_indices])

    def aggregate_subtrees(
        self, rows: CellIndex, is_previous: bool = False, is_group_only: bool = False
    ) -> MetricInputs:
        """Return the metric inputs of `rows`, including subgroups.

        A row receives the cells that match it in all other dimensions, or all its subtree's cells if `is_group_only`.
        """
        cells = self._get_cells(is_previous)
        paths = [self._get_path_key_ids(key, is_group_only) for key in list(self.key_index.keys)]
        key_ids_by_depth = map(np.array, itertools.zip_longest(*paths, fillvalue=-1))
        row_assignments = [
            rows.find_indices(cells._replace(key_id=ancestor_key_ids[cells.key_id]))
            for ancestor_key_ids in key_ids_by_depth
        ]
        return self._cube.aggregate_rows(rows.interval_index - self._get_shift(is_previous), row_assignments)

    def aggregate_by_key_mapping(
        self, rows: CellIndex, row_key_ids: Sequence[int], is_previous: bool = False
    ) -> MetricInputs:
        """Return the metric inputs of `rows` that each merge several keys. `row_key_ids` maps a key id to its row's."""
        cells = self._get_cells(is_previous)
        row_indices = rows.find_indices(cells._replace(key_id=np.array(row_key_ids)[cells.key_id]))
        return self._cube.aggregate_rows(rows.interval_index - self._get_shift(is_previous), [row_indices])

    def group_by(self, key_labels: Sequence[str | None]) -> tuple[list[str], MetricInputs]:
        """Aggregate the keys by `key_labels`, which has a label for each key id, or None to omit the key.

        Return the distinct labels in order of first occurrence, and a row for each interval and label, in that order.
        """
        labels = [label for label in dict.fromkeys(key_labels) if label is not None]
        index_by_label: dict[str | None, int] = {label: index for index, label in enumerate(labels)}
        rows = CellIndex(*np.divmod(np.arange(self._interval_count * len(labels)), max(len(labels), 1)))
        return labels, self.aggregate_by_key_mapping(rows, [index_by_label.get(label, -1) for label in key_labels])

    def aggregate_total(self, is_previous: bool = False) -> MetricInputs:
        """Return the metric inputs of one row that covers all displayed intervals."""
        interval_indices = self._get_cells(is_previous).interval_index
        is_displayed = (interval_indices >= self._comparison_offset) & (interval_indices < self._interval_count)
        inputs = self._cube.aggregate_rows(np.array([_ALL_INTERVALS]), [np.where(is_displayed, 0, -1)])
        return inputs._replace(interval_slot_ms=inputs.totals.slot_ms)

    def _get_cells(self, is_previous: bool) -> CellIndex:
        """Return the cube's cells. If `is_previous`, shift the earlier periods' cells onto the rows' intervals."""
        return self._cube.cells._replace(interval_index=self._cube.cells.interval_index + self._get_shift(is_previous))

    def _get_shift(self, is_previous: bool) -> int:
        return self._comparison_offset if is_previous else 0

    def _get_path_key_ids(self, key: GroupKey, is_group_only: bool) -> list[int]:
        """Return the ids of `key` with its group replaced by each group on the path from the root to that group."""
        group_index = self.dimensions.index(GROUP_DIMENSION)
        group_name, _ = key[group_index]
        path_names = [group_name]
        if group := self.tree.find_group(group_name):
            path_names = [ancestor.name for ancestor in group.path]
        if is_group_only:
            return list(map(self.get_group_key_id, path_names))
        return [
            self.key_index.intern_key((*key[:group_index], (name, name), *key[group_index + 1 :]))
            for name in path_names
        ]


def _get_key_value(key: GroupKey, dimension_index: int) -> Any:
    if dimension_index >= len(key):
        return None
    _, value = key[dimension_index]
    return value
