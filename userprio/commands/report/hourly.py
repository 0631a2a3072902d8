"""Loads each group's quota, usage and demand from the database, hour by hour.

Every matrix has one row per group, as given by `GroupRowIndex`.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from userprio.commands.report.entitlement import (
    ConstantIntervals,
    DemandIntervals,
    GroupRowIndex,
    HourlyQuotaUsage,
    QuotaUsage,
    aggregate_by_hour,
    compute_quota_usage,
    compute_sample_end_times,
    compute_starvation,
)
from userprio.core.arrays import Floats, GroupBy, Ints
from userprio.core.errors import Error
from userprio.core.group_mapping import BillingInterval, GroupMapping
from userprio.core.groups import ROOT_GROUP
from userprio.core.jobs.accounts import FLOCKED_OUT_REASON
from userprio.core.jobs.buckets import split_by_config_interval
from userprio.core.jobs.spans import MS_PER_SECOND
from userprio.core.negotiator.allocation import assign_quotas, compute_min_pool_size
from userprio.core.negotiator.overrides import ConfigOverride
from userprio.core.periods import DAY, HOUR, Period, intersect_periods, merge_periods
from userprio.query.config_history import ConfigInterval, iter_stored_configs, load_config_history
from userprio.query.context import ReportContext, load_pool_size_history, merge_billing_trees
from userprio.query.group_coverage import GroupSchedds
from userprio.store.negotiators import NegotiatorScope
from userprio.store.samples import DemandMatrix, iter_demand_matrices
from userprio.store.usage import iter_usage_between

_MAX_QUOTA_CACHE_SIZE = 4096
_MAX_ACCOUNT_ROW_CACHE_SIZE = 16
_MAX_CHUNK_SECONDS = 32 * DAY
_MAX_CHUNK_CELLS = 1_000_000
"""The maximum number of groups times hours in one chunk."""
_UNCHARGED_ROW = -1


class MissingCoverage(NamedTuple):
    """The rows of groups that have jobs on the same schedds, and the periods in which any of those is not covered."""

    row_indices: Ints
    periods: list[Period]


class _NameRowMapping(NamedTuple):
    """The group names of a `DemandMatrix`, and the row index of each."""

    group_names: list[str]
    row_indices: Ints


class EffectiveQuotas:
    """Computes each group's quota over time, capped at the pool size.

    Periods must be requested in chronological order, because the configurations are loaded one at a time: there may
    be too many to keep in memory.
    """

    def __init__(
        self,
        negotiator: NegotiatorScope,
        config_history: list[ConfigInterval],
        group_index: GroupRowIndex,
        override: ConfigOverride,
        apply_renames: Callable[[str], str],
    ) -> None:
        history_period = Period(config_history[0].period.start, config_history[-1].period.end)
        self._group_index, self._override = group_index, override
        self._get_row = functools.cache(lambda group_name: group_index.get_row(apply_renames(group_name)))
        self._is_renamed = functools.cache(lambda group_name: apply_renames(group_name) != group_name)
        self._top_level_rows = [group_index.get_row(group.name) for group in group_index.tree.root.children]
        self._pool_sizes = load_pool_size_history(negotiator, history_period)
        self.is_pool_size_unknown = not self._get_pool_size_at(0)
        self._remaining_intervals: Iterator[ConfigInterval] = iter(config_history)
        if config_history[0].is_configured and not override.overridden_file_config:
            self._remaining_intervals = (
                ConfigInterval(period, override.apply(config).validate())
                for period, config in iter_stored_configs(negotiator, history_period)
            )
        self._load_next_interval()

    def _get_pool_size_at(self, timestamp: int) -> float | None:
        return self._override.apply_to_pool_size(self._pool_sizes.get_size_at(timestamp))

    def _load_next_interval(self) -> None:
        self._config_interval = next(self._remaining_intervals)
        self._quota_cache: dict[tuple[float | None, int], Floats] = {}

    def compute_quota_changes(self, period: Period) -> tuple[Ints, Floats]:
        """Return the times in `period` at which quotas change, from its start, and a column of quotas for each."""
        change_times, quota_columns = list[int](), list[Floats]()
        timestamp = period.start
        while timestamp < period.end:
            while self._config_interval.period.end <= timestamp:
                self._load_next_interval()
            hour_start_time = timestamp // HOUR * HOUR
            snapshot_index = self._config_interval.reported_quotas.find_index(hour_start_time + HOUR // 2)
            quota_column = self._compute_entitlements(self._get_pool_size_at(timestamp), snapshot_index)
            # Columns are cached, so unchanged inputs give the same object.
            if not quota_columns or quota_column is not quota_columns[-1]:
                change_times.append(timestamp)
                quota_columns.append(quota_column)
            timestamp = min(hour_start_time + HOUR, self._config_interval.period.end)
        return np.array(change_times), np.column_stack(quota_columns)

    def _compute_entitlements(self, pool_size: float | None, snapshot_index: int) -> Floats:
        """Return each row's entitled slots for `pool_size` and `snapshot_index` in the current configuration.

        The root is entitled to the pool, and submitters without a group to what the top-level quotas leave.
        """
        cache_key = pool_size, snapshot_index
        if cache_key not in self._quota_cache:
            if len(self._quota_cache) > _MAX_QUOTA_CACHE_SIZE:
                self._quota_cache.clear()
            quota_column = self._map_quotas_to_rows(self._compute_subtree_quotas(pool_size, snapshot_index))
            pool_slots = pool_size or np.nan
            quota_column[self._group_index.get_row(ROOT_GROUP)] = pool_slots
            unassigned_slots = pool_slots - quota_column[self._top_level_rows].sum()
            quota_column[self._group_index.ungrouped_row] = np.maximum(unassigned_slots, 0)
            self._quota_cache[cache_key] = np.minimum(quota_column, pool_size or np.inf)
        return self._quota_cache[cache_key]

    def _map_quotas_to_rows(self, subtree_quota_by_group: Mapping[str, float]) -> Floats:
        """Return `subtree_quota_by_group` by row. A renamed group's quota moves from its old parent to its new one."""
        subtree_quotas = self._sum_by_row(subtree_quota_by_group, subtree_quota_by_group.values())
        if not any(map(self._is_renamed, subtree_quota_by_group)):
            return subtree_quotas
        parent_names = [group_name.rpartition(".")[0] or ROOT_GROUP for group_name in subtree_quota_by_group]
        direct_quotas = subtree_quotas - self._sum_by_row(parent_names, subtree_quota_by_group.values())
        return np.maximum(self._group_index.accumulate_subtrees(direct_quotas), 0)

    def _sum_by_row(self, group_names: Iterable[str], quotas: Iterable[float]) -> Floats:
        row_indices = list(map(self._get_row, group_names))
        return np.bincount(row_indices, list(quotas), self._group_index.row_count).astype(float)

    def _compute_subtree_quotas(self, pool_size: float | None, snapshot_index: int) -> Mapping[str, float]:
        """Return each group's subtree quota from the configuration, or without one, from snapshot `snapshot_index`."""
        if not self._config_interval.is_configured:
            return self._config_interval.reported_quotas.values[snapshot_index]
        config = self._config_interval.config
        effective_pool_size = pool_size or compute_min_pool_size(config)
        if effective_pool_size is None:
            raise Error("dynamic quotas require the pool size; specify --pool-size, or ingest it")
        group_entries = assign_quotas(config, effective_pool_size)
        return {group_name: entry.subtree_quota for group_name, entry in group_entries.items()}


def _iter_demand_intervals(
    negotiator: NegotiatorScope, period: Period, group_mapping: GroupMapping, group_index: GroupRowIndex
) -> Iterator[DemandIntervals]:
    """Yield the demand samples that are effective in `period`, clipped to it, one day at a time.

    `group_mapping` must be valid throughout `period`.
    """
    daily_matrices = iter_demand_matrices(negotiator, Period(period.start - HOUR, period.end))
    # Most days share one list object of names. The cache keeps a reference to it, so that its id() is not reused.
    mapping_by_list_id: dict[int, _NameRowMapping] = {}
    for matrix, next_matrix in itertools.pairwise(itertools.chain(daily_matrices, [None])):
        assert matrix is not None
        if id(matrix.names) not in mapping_by_list_id:
            charged_groups = map(group_mapping.resolve_charged_group, matrix.names)
            row_indices = np.array(list(map(group_index.get_direct_usage_row, charged_groups)), int)
            mapping_by_list_id[id(matrix.names)] = _NameRowMapping(matrix.names, row_indices)
        row_indices = mapping_by_list_id[id(matrix.names)].row_indices
        sample_times = matrix.times if next_matrix is None else np.append(matrix.times, next_matrix.times[0])
        end_times = compute_sample_end_times(sample_times)[: len(matrix.times)].clip(*period)
        yield _aggregate_demand_by_subtree(matrix, matrix.times.clip(*period), end_times, row_indices, group_index)


def _aggregate_demand_by_subtree(
    matrix: DemandMatrix, start_times: Ints, end_times: Ints, row_indices: Ints, group_index: GroupRowIndex
) -> DemandIntervals:
    """Return the subtree totals of `matrix`, whose names have the rows `row_indices`. Negative demand is unknown."""
    has_unique_rows = len(set(row_indices.tolist())) == len(row_indices)

    def sum_subtrees(*name_matrices: Floats) -> Floats:
        """Return the subtree totals of each of `name_matrices`, in a single traversal of the tree."""
        totals = np.zeros((group_index.row_count, len(name_matrices), len(start_times)))
        row_matrices = totals.swapaxes(0, 1)
        for row_matrix, name_matrix in zip(row_matrices, name_matrices, strict=True):
            if has_unique_rows:
                row_matrix[row_indices] = name_matrix
            else:
                np.add.at(row_matrix, row_indices, name_matrix)
        group_index.accumulate_subtrees(totals)
        return row_matrices

    requested_slots, slots_in_use = sum_subtrees(matrix.demand, matrix.in_use)
    if matrix.demand.min(initial=0) >= 0:
        return DemandIntervals(start_times, end_times, requested_slots, slots_in_use, None)
    [unknown_counts] = sum_subtrees((matrix.demand < 0).astype(float))
    return DemandIntervals(start_times, end_times, requested_slots, slots_in_use, unknown_counts == 0)


class HourlyQuotaReader:
    """Compares usage with quota within `data_period`. Intervals must be requested in chronological order."""

    def __init__(self, context: ReportContext, data_period: Period) -> None:
        self._negotiator, self._id_lookup, self._data_period = context.negotiator, context.id_lookup, data_period
        self.config_history = load_config_history(context.negotiator, data_period, context.override)
        if not all(
            interval.is_configured or (interval.reported_quotas and not context.override.assignments)
            for interval in self.config_history
        ):
            raise Error("the database has no configuration to take quotas from; specify --config, or ingest one")
        self._billing_intervals = context.build_billing_intervals(data_period, self.config_history)
        self.group_index = GroupRowIndex(merge_billing_trees(self._billing_intervals))
        self.effective_quotas = EffectiveQuotas(
            context.negotiator,
            self.config_history,
            self.group_index,
            context.override,
            self._billing_intervals[0].group_mapping.apply_renames,
        )
        self.flocked_slot_seconds = np.zeros(self.group_index.row_count)
        """Each subtree's slot seconds in other pools, accumulated over the intervals read."""
        self.has_sampled_usage = np.zeros(self.group_index.row_count, bool)
        """Whether each subtree had slots in use in any demand sample read."""
        self._get_account_rows = functools.lru_cache(_MAX_ACCOUNT_ROW_CACHE_SIZE)(self._map_accounts_to_rows)
        self.missing_coverage = self._find_missing_coverage(context)

    def _map_accounts_to_rows(self, group_mapping: GroupMapping) -> Ints:
        """Return the row index of each account's group under `group_mapping`, indexed by account id.

        For an account that flocked out, `row_count` is added. Any other uncharged account has `_UNCHARGED_ROW`.
        """
        group_index = self.group_index
        row_indices = np.full(max(self._id_lookup.accounts, default=0) + 1, _UNCHARGED_ROW)
        for account_id, account in self._id_lookup.accounts.items():
            is_flocked_out = account.uncharged_reason == FLOCKED_OUT_REASON
            if is_flocked_out or not account.uncharged_reason:
                row_index = group_index.get_direct_usage_row(group_mapping.resolve_account_group(account))
                row_indices[account_id] = row_index + group_index.row_count if is_flocked_out else row_index
        return row_indices

    def _find_missing_coverage(self, context: ReportContext) -> list[MissingCoverage]:
        """Return the missing periods for each distinct set of schedds on which a subtree has jobs."""
        coverage, group_schedds = context.coverage, GroupSchedds(context, self._billing_intervals)
        schedds_by_row = [
            *map(group_schedds.get_subtree_schedds, self.group_index.tree.names),
            group_schedds.get_ungrouped_schedds(),
        ]
        rows_by_schedds = defaultdict(list)
        for row_index, schedd_names in enumerate(schedds_by_row):
            rows_by_schedds[schedd_names].append(row_index)
        # No schedd's history reaches the stored usage outside the covered period.
        uncovered_periods = self._data_period.subtract([coverage.covered_period])
        return [
            MissingCoverage(
                np.array(row_indices), merge_periods([*coverage.find_missing_periods(schedd_names), *uncovered_periods])
            )
            for schedd_names, row_indices in rows_by_schedds.items()
        ]

    def compute_totals(
        self, interval: Period, on_hourly_usage: Callable[[HourlyQuotaUsage], None] | None
    ) -> QuotaUsage:
        """Return each group's totals over `interval`, and call `on_hourly_usage` with each chunk of its hours."""
        totals = np.zeros((len(QuotaUsage._fields), self.group_index.row_count))
        for chunk in self._iter_chunks(interval.intersect(self._data_period)):
            billing_intervals = self._clip_billing_intervals(chunk)
            constant_intervals = self._build_constant_intervals(chunk, billing_intervals)
            hourly_usage = aggregate_by_hour(constant_intervals)
            starved_slot_seconds, demand_known_seconds = self._compute_starvation(constant_intervals, billing_intervals)
            totals += compute_quota_usage(hourly_usage, starved_slot_seconds, demand_known_seconds)
            if on_hourly_usage:
                on_hourly_usage(hourly_usage)
        return QuotaUsage(*totals)

    def _iter_chunks(self, period: Period) -> Iterator[Period]:
        """Yield `period` in chunks of whole UTC days, so that memory use is independent of its length."""
        if not period.duration_seconds:
            return
        chunk_days = max(1, _MAX_CHUNK_CELLS // self.group_index.row_count // (DAY // HOUR))
        chunk_seconds = min(_MAX_CHUNK_SECONDS, chunk_days * DAY)
        for start_time in range(period.start // DAY * DAY, period.end, chunk_seconds):
            yield Period(start_time, start_time + chunk_seconds).intersect(period)

    def _clip_billing_intervals(self, chunk: Period) -> list[BillingInterval]:
        return [
            interval._replace(period=overlap)
            for interval in self._billing_intervals
            if (overlap := interval.period.intersect(chunk)).duration_seconds
        ]

    def _build_constant_intervals(self, chunk: Period, billing_intervals: list[BillingInterval]) -> ConstantIntervals:
        """Split `chunk` at each hour and each change of quota, groups or coverage, and load the usage of each part."""
        group_index = self.group_index
        missing_coverage = [
            entry._replace(periods=intersect_periods(entry.periods, [chunk])) for entry in self.missing_coverage
        ]
        split_times = [boundary for entry in missing_coverage for period in entry.periods for boundary in period]
        split_times += [interval.period.start for interval in billing_intervals]
        hour_start_times = range(chunk.start // HOUR * HOUR + HOUR, chunk.end, HOUR)
        usage_boundaries = np.unique([*chunk, *split_times, *hour_start_times])
        # Usage is not split at quota changes, because it is compared with the entitlement of the whole hour.
        quota_change_times, quota_slots = self.effective_quotas.compute_quota_changes(chunk)
        boundaries = np.union1d(usage_boundaries, quota_change_times)
        matrix_shape = group_index.row_count, len(boundaries) - 1

        def find_column_slice(period: Period) -> slice:
            return slice(*boundaries.searchsorted(period))

        has_group, is_covered = np.zeros(matrix_shape, bool), np.ones(matrix_shape, bool)
        for interval in billing_intervals:
            row_indices = [*map(group_index.get_row, interval.group_mapping.tree.names), group_index.ungrouped_row]
            has_group[row_indices, find_column_slice(interval.period)] = True
        for entry in missing_coverage:
            for period in entry.periods:
                is_covered[entry.row_indices, find_column_slice(period)] = False
        used_slot_seconds = np.zeros(matrix_shape)
        usage_column_indices = boundaries.searchsorted(usage_boundaries[:-1])
        used_slot_seconds[:, usage_column_indices] = self._load_used_slot_seconds(usage_boundaries, billing_intervals)
        change_indices = quota_change_times.searchsorted(boundaries[:-1], "right") - 1
        return ConstantIntervals(
            boundaries, quota_slots.take(change_indices, axis=1), has_group, is_covered, used_slot_seconds
        )

    def _load_used_slot_seconds(self, boundaries: Ints, billing_intervals: list[BillingInterval]) -> Floats:
        """Return each subtree's slot seconds between consecutive `boundaries`, and update `flocked_slot_seconds`."""
        group_index, group_count = self.group_index, self.group_index.row_count
        # Each bucket has a column per group, another per group for flocked-out runs, and a last for uncharged usage.
        column_count = 2 * group_count + 1
        used_ms = np.zeros((len(boundaries) - 1, column_count))
        charged_fields = {interval.group_mapping.config.charged_field for interval in billing_intervals}
        usage_batches = iter_usage_between(self._id_lookup, boundaries, charged_fields)
        for interval, usage in split_by_config_interval(usage_batches, boundaries, billing_intervals):
            first_bucket, bucket_count = int(usage.bucket[0]), int(usage.bucket[-1] - usage.bucket[0]) + 1
            column_by_account = self._get_account_rows(interval.group_mapping) % column_count
            column_indices = column_by_account.take(usage.account_id.astype(np.int64))
            cell_indices = (usage.bucket.astype(np.int64) - first_bucket) * column_count + column_indices
            charged_ms = getattr(usage.totals, interval.group_mapping.config.charged_field)
            cell_totals = GroupBy(cell_indices, bucket_count * column_count).sum(charged_ms)
            used_ms[first_bucket : first_bucket + bucket_count] += cell_totals.reshape(bucket_count, column_count)
        flocked_ms = used_ms[:, group_count:-1].sum(axis=0)
        self.flocked_slot_seconds += group_index.accumulate_subtrees(flocked_ms) / MS_PER_SECOND
        return group_index.accumulate_subtrees(np.ascontiguousarray(used_ms[:, :group_count].T)) / MS_PER_SECOND

    def _compute_starvation(
        self, constant_intervals: ConstantIntervals, billing_intervals: list[BillingInterval]
    ) -> tuple[Floats, Floats]:
        """Return each group's starved slot seconds and seconds of known demand, and update `has_sampled_usage`."""
        totals = np.zeros((2, self.group_index.row_count))
        for interval in billing_intervals:
            for demand in _iter_demand_intervals(
                self._negotiator, interval.period, interval.group_mapping, self.group_index
            ):
                totals += compute_starvation(constant_intervals, demand)
                self.has_sampled_usage |= demand.slots_in_use.any(axis=1, where=demand.end_times > demand.start_times)
        starved_slot_seconds, demand_known_seconds = totals
        return starved_slot_seconds, demand_known_seconds
