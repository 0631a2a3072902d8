"""Loading of the group trees and negotiator configurations that were effective during a period."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from userprio.condor.expressions import evaluate_expression
from userprio.core.groups import GroupTree, add_ancestor_groups, merge_group_trees
from userprio.core.negotiator.config import NegotiatorConfig, parse_group_tree
from userprio.core.negotiator.overrides import NO_OVERRIDE, ConfigOverride
from userprio.core.periods import ALL_TIME, MAX_TIMESTAMP, Period
from userprio.core.timeline import Timeline
from userprio.store.negotiators import (
    NegotiatorScope,
    load_effective_knobs,
    load_group_tree_changes,
    load_knobs_by_id,
    load_stored_configs,
)
from userprio.store.registry import IdLookup
lazy from userprio.core.group_mapping import infer_tree_from_accounts
lazy from userprio.store.usage import load_active_account_ids

_CONFIG_BATCH_SIZE = 200
_TREE_CACHE_SIZE = 16


class ConfigInterval(NamedTuple):
    """A period with a constant group tree."""

    period: Period
    config: NegotiatorConfig
    is_configured: bool = True
    """False if only the tree is known, from snapshots or from the jobs' group names."""
    reported_quotas: Timeline[Mapping[str, float]] = Timeline()
    """The subtree quotas that snapshots reported, by group name."""

    @property
    def explicit_config(self) -> NegotiatorConfig | None:
        """`config`, or None if only its tree is known."""
        return self.config if self.is_configured else None

    def get_quotas_at(self, timestamp: int) -> Mapping[str, float]:
        """Return the subtree quotas that snapshots reported for `timestamp`; empty if none did."""
        return self.reported_quotas.find_value(timestamp) or {}


class _TreeChange(NamedTuple):
    """A snapshot whose groups or quotas differ from those of the previous snapshot."""

    timestamp: int
    group_names: list[str]
    subtree_quotas: list[float] | None


def load_config_history(
    negotiator: NegotiatorScope, period: Period, override: ConfigOverride = NO_OVERRIDE, should_infer_tree: bool = True
) -> list[ConfigInterval]:
    """Return the configuration intervals that overlap `period`, clipped to it, with `override` applied.

    Of a stored configuration, only the knobs that attribute usage to groups are loaded, because the others change
    often. With no configuration and no snapshot, the tree is inferred from the jobs if `should_infer_tree`.
    """
    if override.overridden_file_config:
        return [ConfigInterval(period, override.overridden_file_config)]
    if stored_configs := load_stored_configs(negotiator):
        knob_changes = [(config.start_time, config.grouping_knobs_id) for config in stored_configs]
        config_periods = _build_config_periods(knob_changes, period)
        knobs_by_id = load_knobs_by_id(negotiator.connection, (knobs_id for _, knobs_id in config_periods))
        config_by_id = {
            knobs_id: override.apply(NegotiatorConfig(knobs, evaluate_expression))
            for knobs_id, knobs in knobs_by_id.items()
        }
        return [ConfigInterval(subperiod, config_by_id[knobs_id]) for subperiod, knobs_id in config_periods]
    if tree_changes := load_group_tree_changes(negotiator):
        return list(_iter_snapshot_intervals([_TreeChange(*change) for change in tree_changes], period))
    tree = _infer_tree_from_jobs(negotiator) if should_infer_tree else GroupTree()
    return [ConfigInterval(period, _build_tree_only_config(tree), is_configured=False)]


def load_config_interval_at(
    negotiator: NegotiatorScope,
    timestamp: int | None,
    override: ConfigOverride = NO_OVERRIDE,
    should_infer_tree: bool = True,
) -> ConfigInterval:
    """Return the configuration at `timestamp`, or the latest if it is None, with all its knobs."""
    start_time = MAX_TIMESTAMP - 1 if timestamp is None else timestamp
    period = Period(start_time, start_time + 1)
    if not override.overridden_file_config:
        knobs = load_effective_knobs(negotiator, start_time)
        if knobs is not None:
            return ConfigInterval(period, override.apply(NegotiatorConfig(knobs, evaluate_expression)))
    return load_config_history(negotiator, period, override, should_infer_tree)[0]


def iter_stored_configs(negotiator: NegotiatorScope, period: Period) -> Iterator[tuple[Period, NegotiatorConfig]]:
    """Yield the subperiods of `period` in order, each with its stored configuration, including all knobs."""
    knob_changes = [(config.start_time, config.knobs_id) for config in load_stored_configs(negotiator)]
    parse_tree_cached = functools.lru_cache(_TREE_CACHE_SIZE)(parse_group_tree)
    previous_config = None
    for batch in itertools.batched(_build_config_periods(knob_changes, period), _CONFIG_BATCH_SIZE, strict=False):
        config_by_id = {}
        for knobs_id, knobs in load_knobs_by_id(negotiator.connection, (knobs_id for _, knobs_id in batch)).items():
            group_names_text = next((value for knob, value in knobs.items() if knob.upper() == "GROUP_NAMES"), "")
            previous_config = config_by_id[knobs_id] = NegotiatorConfig(
                knobs, evaluate_expression, tree=parse_tree_cached(group_names_text), base_config=previous_config
            )
        yield from ((subperiod, config_by_id[knobs_id]) for subperiod, knobs_id in batch)


def merge_config_trees(config_history: Sequence[ConfigInterval]) -> GroupTree:
    """Return the union of the group trees of `config_history`."""
    return merge_group_trees([interval.config.tree for interval in config_history])


def _iter_snapshot_intervals(changes: list[_TreeChange], period: Period) -> Iterator[ConfigInterval]:
    """Yield an interval for each subperiod of `period` in which the snapshots of `changes` list the same groups."""
    change_runs = (list(run) for _, run in itertools.groupby(changes, lambda change: change.group_names))
    for subperiod, run in Timeline((run[0].timestamp, run) for run in change_runs).split_period(period):
        config = _build_tree_only_config(GroupTree(add_ancestor_groups(run[0].group_names)))
        reported_quotas = Timeline[Mapping[str, float]](
            (timestamp, dict(zip(group_names, quotas, strict=True))) for timestamp, group_names, quotas in run if quotas
        )
        yield ConfigInterval(subperiod, config, is_configured=False, reported_quotas=reported_quotas)


def _infer_tree_from_jobs(negotiator: NegotiatorScope) -> GroupTree:
    """Return the tree of the groups of all jobs that have run or left the queue."""
    id_lookup = IdLookup(negotiator.connection)
    return build_inferred_config_history(id_lookup, load_active_account_ids(id_lookup, ALL_TIME))[0].config.tree


def build_inferred_config_history(id_lookup: IdLookup, account_ids: Iterable[int]) -> list[ConfigInterval]:
    """Return one interval for all time, with the tree of the groups that `account_ids` request."""
    tree = infer_tree_from_accounts(map(id_lookup.get_account, sorted(account_ids)))
    return [ConfigInterval(ALL_TIME, _build_tree_only_config(tree), is_configured=False)]


def _build_config_periods(changes: list[tuple[int, int]], period: Period) -> list[tuple[Period, int]]:
    """Split `period` wherever the knobs id changes. `changes` are sorted pairs of a start time and a knobs id."""
    distinct_changes = (next(run) for _, run in itertools.groupby(changes, lambda change: change[1]))
    return Timeline(distinct_changes).split_period(period)


def _build_tree_only_config(tree: GroupTree) -> NegotiatorConfig:
    return NegotiatorConfig({}, evaluate_expression, tree=tree)
