"""Derivation of the accountant's ads at any time from the stored jobs and the journal's edits."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from userprio.core.accountant.counters import (
    EMPTY_INTERVAL_MATRIX,
    EMPTY_WEIGHTED_INTERVALS,
    WeightedIntervalMatrix,
    WeightedIntervals,
    compute_decayed_priority,
)
from userprio.core.accountant.snapshot import DEFAULT_LIMIT_ATTRIBUTES, MIN_REAL_PRIORITY, Snapshot, get_number
from userprio.core.arrays import Floats, coalesce, concat_tables, find_unique, is_group_start, take_rows
from userprio.core.classad_values import Ad
from userprio.core.groups import ROOT_GROUP
from userprio.core.jobs.buckets import UsageAggregates, combine_aggregates, split_by_config_interval
from userprio.core.jobs.spans import MS_PER_SECOND
from userprio.core.negotiator.allocation import compute_allocation, compute_min_pool_size
from userprio.core.negotiator.config import NegotiatorConfig
from userprio.core.negotiator.overrides import ConfigOverride
from userprio.core.periods import ALL_TIME, DAY, HOUR, MAX_TIMESTAMP, Period
from userprio.query.config_history import load_config_history, load_config_interval_at
from userprio.query.context import load_pool_size_at
from userprio.query.edit_state import EditState, replay_edits
from userprio.store.aggregates import MONTH_BUCKET_SECONDS, iter_aggregates, load_block_start_times
from userprio.store.negotiators import NegotiatorScope, load_effective_demand_sample
from userprio.store.registry import IdLookup
from userprio.store.site import JOURNAL_TARGET_JOBS, load_journal_entries
from userprio.store.usage import iter_usage_between, iter_usage_spans

_LOOKBACK_HALF_LIVES = 40
"""Older usage has decayed by a factor of more than 1e12."""
_MAX_EXACT_JOBS = 20_000
"""Priority is computed from the records of this many of the latest jobs, and from aggregates for earlier usage."""
_MIN_AGGREGATE_HALF_LIFE_SECONDS = 2 * HOUR
"""With a shorter half-life, only job records are used."""
_QUEUE_READ_TOLERANCE_SECONDS = 30


class ResourcesInUse(NamedTuple):
    """A number of slots, and the sum of their weights."""

    slot_count: float = 0.0
    slot_weight: float = 0.0

    def apply_weight_policy(self, config: NegotiatorConfig) -> ResourcesInUse:
        """Return these resources with a weight of 1 for each slot if `config` disables slot weights."""
        return self if config.uses_slot_weights else ResourcesInUse(self.slot_count, self.slot_count)

    def add(self, other: ResourcesInUse) -> ResourcesInUse:
        """Return the sum of these resources and `other`."""
        return ResourcesInUse(self.slot_count + other.slot_count, self.slot_weight + other.slot_weight)


class _AccumulatedUsage(NamedTuple):
    first_usage_time: int = MAX_TIMESTAMP
    last_usage_time: int = 0
    wall_ms: float = 0.0
    slot_ms: float = 0.0

    def merge(self, other: _AccumulatedUsage) -> _AccumulatedUsage:
        return _AccumulatedUsage(
            min(self.first_usage_time, other.first_usage_time),
            max(self.last_usage_time, other.last_usage_time),
            self.wall_ms + other.wall_ms,
            self.slot_ms + other.slot_ms,
        )


_ZERO_USAGE = _AccumulatedUsage()


def derive_snapshot(
    negotiator: NegotiatorScope, requested_time: int | None, latest_data_time: int, override: ConfigOverride
) -> Snapshot:
    """Return the accountant's ads at `requested_time`.

    If `requested_time` is None, return them at `latest_data_time`, with the latest configuration and all edits.
    """
    return _SnapshotBuilder(negotiator, requested_time, latest_data_time, override).build_snapshot()


def load_resources_in_use(id_lookup: IdLookup, timestamp: int) -> dict[int, ResourcesInUse]:
    """Return the charged resources in use at `timestamp`, by account id.

    A job last recorded as running in the preceding hour is included, unless a later read of its queue omitted it.
    """
    in_use_by_account: dict[int, ResourcesInUse] = {}
    for batch in iter_usage_spans(id_lookup, Period(timestamp - HOUR, timestamp + 1)):
        is_active = (batch.end_time > timestamp) | (batch.is_running & (batch.end_time >= timestamp - HOUR))
        spans = take_rows(batch, is_active & (batch.start_time <= timestamp) & (batch.end_time > batch.start_time))
        duration_seconds = spans.end_time - spans.start_time
        slot_counts = spans.totals.wall_ms / duration_seconds / MS_PER_SECOND
        slot_weights = spans.totals.slot_ms / duration_seconds / MS_PER_SECOND
        span_resources = map(ResourcesInUse, slot_counts.tolist(), slot_weights.tolist(), strict=True)
        for account_id, end_time, resources in zip(
            spans.account_id.astype(int).tolist(), spans.end_time.tolist(), span_resources, strict=True
        ):
            account = id_lookup.get_account(account_id)
            queue_read_time = id_lookup.schedds[account.schedd].queue_read_time or 0
            has_left_queue = end_time <= timestamp and end_time < queue_read_time - _QUEUE_READ_TOLERANCE_SECONDS
            if not account.uncharged_reason and not has_left_queue:
                in_use_by_account[account_id] = in_use_by_account.get(account_id, ResourcesInUse()).add(resources)
    return in_use_by_account


class _SnapshotBuilder:
    """Builds the ad of every group and submitter. A record name is the name of either."""

    def __init__(
        self, negotiator: NegotiatorScope, requested_time: int | None, latest_data_time: int, override: ConfigOverride
    ) -> None:
        self._negotiator, self._requested_time = negotiator, requested_time
        self._snapshot_time, self._end_time, history_period = latest_data_time, MAX_TIMESTAMP, ALL_TIME
        if requested_time is not None:
            self._snapshot_time = self._end_time = requested_time
            history_period = Period(0, requested_time + 1)
        self._id_lookup = IdLookup(negotiator.connection)
        self._charged_accounts = {
            account_id: account
            for account_id, account in self._id_lookup.accounts.items()
            if not account.uncharged_reason
        }
        self._config_history = load_config_history(negotiator, history_period, override)
        self._config_interval = self._config_history[-1]
        if self._config_interval.is_configured:  # The history has only the knobs that attribute usage to groups.
            self._config_interval = load_config_interval_at(negotiator, requested_time, override)
        self._config = self._config_interval.config
        self._submitter_by_account_id = {
            account_id: account.get_accountant_name(self._config.accounting_domain)
            for account_id, account in self._charged_accounts.items()
        }
        self._edit_entries = [
            entry
            for entry in load_journal_entries(negotiator.connection)
            if entry.target == JOURNAL_TARGET_JOBS and entry.time <= self._end_time
        ]
        self._get_totals_since = functools.cache(self._load_totals_since)

    def build_snapshot(self) -> Snapshot:
        """Return the ads of all groups, and of each submitter that has usage or an edit."""
        tree = self._config.tree
        in_use_by_account = load_resources_in_use(self._id_lookup, self._snapshot_time)
        submitters = self._get_totals_since(0).keys() - set(tree.names)
        submitters |= {entry.edit.submitter for entry in self._edit_entries if entry.edit.submitter}
        submitters |= {self._submitter_by_account_id[account_id] for account_id in in_use_by_account}
        group_by_submitter = {
            submitter: tree.resolve_submitter_group(submitter).name for submitter in sorted(submitters)
        }
        in_use_by_name = self._aggregate_resources_in_use(in_use_by_account, group_by_submitter)
        intervals_by_name = self._load_usage_intervals(group_by_submitter)

        ads = self._build_group_ads(in_use_by_name, intervals_by_name)
        for submitter, group_name in group_by_submitter.items():
            if ad := self._build_ad(submitter, group_name, in_use_by_name[submitter], intervals_by_name[submitter]):
                ads.append(DEFAULT_LIMIT_ATTRIBUTES | ad | {"IsAccountingGroup": False, "AccountingGroup": group_name})
        return Snapshot(self._snapshot_time, ads)

    def _aggregate_resources_in_use(
        self, in_use_by_account: dict[int, ResourcesInUse], group_by_submitter: dict[str, str]
    ) -> dict[str, ResourcesInUse]:
        """Return the resources in use by record name."""
        in_use_by_name: defaultdict[str, ResourcesInUse] = defaultdict(ResourcesInUse)
        for account_id, resources in in_use_by_account.items():
            submitter = self._submitter_by_account_id[account_id]
            for record_name in (submitter, group_by_submitter[submitter]):
                in_use_by_name[record_name] = in_use_by_name[record_name].add(
                    resources.apply_weight_policy(self._config)
                )
        return in_use_by_name

    def _load_usage_intervals(self, group_by_submitter: dict[str, str]) -> dict[str, list[WeightedIntervalMatrix]]:
        """Return the usage intervals that affect priority, by record name."""
        intervals_by_name: defaultdict[str, list[WeightedIntervalMatrix]] = defaultdict(list)
        for account_id, intervals in _load_priority_intervals(self._id_lookup, self._snapshot_time, self._config):
            submitter = self._submitter_by_account_id.get(account_id, "")
            if submitter in group_by_submitter:
                intervals_by_name[submitter].append(intervals)
                intervals_by_name[group_by_submitter[submitter]].append(intervals)
        return intervals_by_name

    def _build_group_ads(
        self, in_use_by_name: dict[str, ResourcesInUse], intervals_by_name: dict[str, list[WeightedIntervalMatrix]]
    ) -> list[Ad]:
        tree = self._config.tree
        weight_by_group = {group_name: in_use_by_name[group_name].slot_weight for group_name in tree.names}
        subtree_weights = tree.roll_up(weight_by_group, operator.add)
        subtree_intervals = tree.roll_up(intervals_by_name, operator.add)
        quota_attributes = self._compute_quota_attributes(weight_by_group)
        ads = []
        for group in tree.breadth_first_groups:
            group_attributes: Ad = {
                "IsAccountingGroup": True,
                "AccountingGroup": (group.parent or tree.root).name,
                "PriorityFactor": self._config.groups[group.name].priority_factor,
                "HierWeightedResourcesUsed": subtree_weights[group.name],
            }
            ad = self._build_ad(
                group.name, group.name, in_use_by_name[group.name], subtree_intervals.get(group.name, [])
            )
            ads.append(ad | group_attributes | quota_attributes.get(group.name, {}))
        return ads

    def _build_ad(
        self, record_name: str, group_name: str, resources: ResourcesInUse, intervals: list[WeightedIntervalMatrix]
    ) -> Ad:
        """Return the ad of `record_name` with its edits applied; empty if it was deleted and has no later usage."""
        edit_state = replay_edits(self._edit_entries, record_name, self._snapshot_time, self._has_usage_since)
        lifetime_usage = self._get_usage_since(record_name, edit_state.delete_time)
        if edit_state.is_deleted and not lifetime_usage.last_usage_time:
            return {}
        first_usage_time, last_usage_time = 0, 0
        if lifetime_usage.last_usage_time:
            first_usage_time, last_usage_time = lifetime_usage.first_usage_time, lifetime_usage.last_usage_time
        if resources.slot_count:
            first_usage_time, last_usage_time = first_usage_time or self._snapshot_time, self._snapshot_time
        edited_factor = get_number(edit_state.attributes, "PriorityFactor")
        priority_factor = edited_factor or self._config.get_priority_factor(record_name, group_name)
        wall_seconds = self._get_usage_since(record_name, edit_state.reset_time).wall_ms / MS_PER_SECOND
        slot_seconds = self._get_usage_since(record_name, edit_state.usage_set_time).slot_ms / MS_PER_SECOND
        derived_attributes: Ad = {
            "Name": record_name,
            "Priority": self._compute_real_priority(intervals, edit_state) * priority_factor,
            "PriorityFactor": priority_factor,
            "ResourcesUsed": round(resources.slot_count),
            "WeightedResourcesUsed": round(resources.slot_weight, 6),
            "AccumulatedUsage": wall_seconds,
            "WeightedAccumulatedUsage": edit_state.weighted_usage + slot_seconds,
            "BeginUsageTime": first_usage_time,
            "LastUsageTime": last_usage_time,
        }
        return derived_attributes | edit_state.attributes

    def _compute_real_priority(self, intervals: list[WeightedIntervalMatrix], edit_state: EditState) -> float:
        if not intervals and edit_state.real_priority == MIN_REAL_PRIORITY:
            return MIN_REAL_PRIORITY
        return compute_decayed_priority(
            np.concatenate([EMPTY_INTERVAL_MATRIX, *intervals]),
            self._config.half_life_seconds,
            self._snapshot_time,
            edit_state.priority_set_time,
            edit_state.real_priority,
        )

    def _get_usage_since(self, record_name: str, start_time: int) -> _AccumulatedUsage:
        return self._get_totals_since(start_time).get(record_name, _ZERO_USAGE)

    def _has_usage_since(self, record_name: str, start_time: int) -> bool:
        return self._get_usage_since(record_name, start_time).last_usage_time != 0

    def _load_totals_since(self, start_time: int) -> dict[str, _AccumulatedUsage]:
        """Return the usage since `start_time` by record name. A run's group follows the tree at the time of the run."""
        usage_by_name: dict[str, _AccumulatedUsage] = {}
        period = Period(start_time, self._end_time)
        if not period.duration_seconds:
            return usage_by_name
        config_start_times = [interval.period.start for interval in self._config_history]
        boundaries = find_unique(np.clip([*period, *config_start_times], *period))
        batches_by_config: defaultdict[NegotiatorConfig, list[UsageAggregates]] = defaultdict(list)
        batches = iter_usage_between(
            self._id_lookup, boundaries, ("first_usage_time", "last_usage_time", "wall_ms", "slot_ms", "job_count")
        )
        for interval, batch in split_by_config_interval(batches, boundaries, self._config_history):
            # Reducing each batch to one row for each account limits memory.
            account_batch = batch._replace(bucket=np.zeros(batch.row_count), attribute_set_id=np.zeros(batch.row_count))
            batches_by_config[interval.config].append(combine_aggregates(account_batch))
        for config, config_batches in batches_by_config.items():
            for account_id, usage in _iter_account_totals(combine_aggregates(*config_batches), config):
                if account_id in self._charged_accounts:
                    original_group = config.tree.resolve_submitter_group(self._charged_accounts[account_id].submitter)
                    current_group = self._config.tree.find_nearest_group(original_group.name)
                    for record_name in (self._submitter_by_account_id[account_id], current_group.name):
                        usage_by_name[record_name] = usage_by_name.get(record_name, _ZERO_USAGE).merge(usage)
        return usage_by_name

    def _compute_quota_attributes(self, weight_by_group: dict[str, float]) -> dict[str, Ad]:
        """Return the known quota attributes by group name, given the slot weight that each group has in use."""
        if not self._config_interval.is_configured:
            reported_quotas = self._config_interval.get_quotas_at(self._snapshot_time)
            return {group_name: {"SubtreeQuota": quota} for group_name, quota in reported_quotas.items()}
        config = self._config
        attributes_by_group: dict[str, Ad] = {group_name: {} for group_name in config.tree.names}
        demand_sample = load_effective_demand_sample(self._negotiator, self._snapshot_time)
        requested_by_name = demand_sample.requested_by_name if demand_sample else None
        stored_pool_size = load_pool_size_at(self._negotiator, self._requested_time)
        pool_size = stored_pool_size or compute_min_pool_size(config)
        allocation = compute_allocation(config, pool_size or 0, requested_by_name or {}, weight_by_group)
        for group_name, attributes in attributes_by_group.items():
            group_entry, group_config = allocation.group_entries[group_name], config.groups[group_name]
            attributes |= {"ConfigQuota": group_config.config_quota, "SurplusPolicy": group_config.surplus_policy}
            attributes["GroupSortKey"] = allocation.group_limits[group_name].sort_key
            if requested_by_name is not None:
                attributes["Requested"] = group_entry.requested
            if stored_pool_size or (pool_size and group_name != ROOT_GROUP):
                attributes |= {"EffectiveQuota": group_entry.quota, "SubtreeQuota": group_entry.subtree_quota}
        return attributes_by_group


def _iter_account_totals(
    aggregates: UsageAggregates, config: NegotiatorConfig
) -> Iterator[tuple[int, _AccumulatedUsage]]:
    """Yield the account id and usage of each row of `aggregates`, with the slot time that `config` charges."""
    account_usage = map(
        _AccumulatedUsage,
        coalesce(aggregates.first_usage_time, MAX_TIMESTAMP).astype(int).tolist(),
        coalesce(aggregates.last_usage_time, 0).astype(int).tolist(),
        aggregates.totals.wall_ms.tolist(),
        getattr(aggregates.totals, config.charged_field).tolist(),
        strict=True,
    )
    return zip(aggregates.account_id.astype(int).tolist(), account_usage, strict=True)


def _load_priority_intervals(
    id_lookup: IdLookup, timestamp: int, config: NegotiatorConfig
) -> Iterator[tuple[int, WeightedIntervalMatrix]]:
    """Return pairs of an account id and the usage intervals that affect its priority at `timestamp`."""
    half_life_seconds, charged_field = config.half_life_seconds, config.charged_field
    window = Period(max(0, timestamp - round(_LOOKBACK_HALF_LIVES * half_life_seconds)), timestamp)
    exact_start_time = window.start
    if half_life_seconds >= _MIN_AGGREGATE_HALF_LIFE_SECONDS:
        exact_start_time = _find_exact_start_time(id_lookup, window)
    batches = list(_iter_record_intervals(id_lookup, Period(exact_start_time, timestamp), charged_field))
    if exact_start_time > window.start:
        aggregate_period = Period(window.start, exact_start_time)
        batches += _iter_aggregate_intervals(id_lookup, aggregate_period, half_life_seconds, charged_field)
    return _group_intervals_by_account(concat_tables([EMPTY_WEIGHTED_INTERVALS, *batches]))


def _group_intervals_by_account(intervals: WeightedIntervals) -> Iterator[tuple[int, WeightedIntervalMatrix]]:
    intervals = take_rows(intervals, np.argsort(intervals.owner_id, kind="stable"))
    interval_matrix = np.column_stack([intervals.start_time, intervals.end_time, intervals.slot_weight])
    start_indices = np.flatnonzero(is_group_start(intervals.owner_id)).tolist()
    for start_index, end_index in itertools.pairwise([*start_indices, len(interval_matrix)]):
        yield int(intervals.owner_id[start_index]), interval_matrix[start_index:end_index]


def _find_exact_start_time(id_lookup: IdLookup, window: Period) -> int:
    """Return the earliest hour in `window` since which at most about `_MAX_EXACT_JOBS` jobs ended, or its start."""
    remaining_job_count = float(_MAX_EXACT_JOBS)
    block_start_times = load_block_start_times(id_lookup.connection, HOUR, Period(window.start - DAY, window.end))
    for block_start_time in reversed(block_start_times):
        aggregates = next(iter_aggregates(id_lookup.connection, HOUR, [block_start_time], ("bucket", "job_count")))
        job_counts = np.where(aggregates.bucket < window.end, aggregates.totals.job_count, 0)
        suffix_sums = np.cumsum(job_counts[::-1])[::-1]
        if suffix_sums[0] > remaining_job_count:
            return max(window.start, int(aggregates.bucket[suffix_sums > remaining_job_count][-1]))
        remaining_job_count -= suffix_sums[0]
    return window.start


def _iter_record_intervals(id_lookup: IdLookup, period: Period, charged_field: str) -> Iterator[WeightedIntervals]:
    """Yield the exact usage intervals in `period`, from job records."""
    for spans in iter_usage_spans(id_lookup, period):
        slot_weights = _compute_mean_weight(getattr(spans.totals, charged_field), spans.end_time - spans.start_time)
        start_times, end_times = spans.start_time.clip(period.start), spans.end_time.clip(period.start)
        yield WeightedIntervals(spans.account_id.astype(np.int64), start_times, end_times, slot_weights)


def _iter_aggregate_intervals(
    id_lookup: IdLookup, period: Period, half_life_seconds: float, charged_field: str
) -> Iterator[WeightedIntervals]:
    """Yield approximate usage intervals in `period`, treating each aggregate as uniform from first to last usage.

    Buckets are hourly for the last two half-lives, and before that the widest that fit in `half_life_seconds`.
    """
    hourly_start_time = max(period.start, (period.end - round(2 * half_life_seconds)) // DAY * DAY) // HOUR * HOUR
    bucket_seconds = max(seconds for seconds in (HOUR, DAY, MONTH_BUCKET_SECONDS) if seconds <= half_life_seconds)
    first_boundary = math.ceil(period.start / bucket_seconds) * bucket_seconds
    boundaries = [
        *range(first_boundary, hourly_start_time, bucket_seconds),
        *range(hourly_start_time, period.end + 1, HOUR),
    ]
    if len(boundaries) < 2:
        return
    for batch in iter_usage_between(id_lookup, boundaries, ("first_usage_time", "last_usage_time", charged_field)):
        start_times, end_times = batch.first_usage_time, batch.last_usage_time
        slot_weights = _compute_mean_weight(getattr(batch.totals, charged_field), end_times - start_times)
        intervals = WeightedIntervals(batch.account_id.astype(np.int64), start_times, end_times, slot_weights)
        yield take_rows(intervals, end_times > start_times)


def _compute_mean_weight(charged_ms: Floats, duration_seconds: Floats) -> Floats:
    return charged_ms / np.maximum(duration_seconds, 1) / MS_PER_SECOND
