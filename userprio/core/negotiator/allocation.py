"""One allocation round of the negotiator, from configuration and demand to each group's limit.

`compute_allocation` runs the stages in order:

1. `assign_quotas` divides the pool size top down into quotas.
2. `distribute_slots` allocates slots bottom up, by the rules in the `surplus` module.
3. `compute_group_limit` and `compute_group_sort_key` give each group's limit and its position in the negotiation order.

Only stage 3 depends on the slots in use. Stage 1 keeps the negotiator's order of additions and its parentheses, for
the reason given in `surplus`.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

from userprio.core.classad_values import Ad, to_number
from userprio.core.groups import ROOT_GROUP, GroupTree
from userprio.core.negotiator.config import NegotiatorConfig
lazy from userprio.core.negotiator.surplus import GroupEntry, LazyAllocation, compute_fairshare, recover_remainders

# The negotiator's sort keys for special cases. The lowest key negotiates first.
_ZERO_QUOTA_SORT_KEY = 3.3e38
_ROOT_SORT_KEY = 3.4e38
_INVALID_SORT_KEY = 3.40282e38

type GroupEntries = dict[str, GroupEntry]
"""Entries by group name, breadth first. As an alias, it annotates a field without triggering the lazy import."""

type EnforcedCaps = list[tuple[str, float]]
"""Pairs of a group name and the maximum slots that its subtree may have in use."""


class QuotaAssignment(NamedTuple):
    """A group's quotas in slots, and the intermediate values from which its children's were computed."""

    quota: float
    """The quota of the group's own submitters."""
    subtree_quota: float
    """The slots that the group received from its parent."""
    child_static_total: float = 0.0
    """The sum of the children's configured static quotas."""
    child_dynamic_total: float = 0.0
    """The sum of the children's configured fractions."""
    dynamic_quota_base: float = 0.0
    """The slots that remain after the static children, to which the fractions apply."""


class GroupLimit(NamedTuple):
    """A group's usage, sort key and negotiation limit."""

    in_use: float
    subtree_in_use: float
    sort_key: float
    limit: float | None
    """The maximum slots in use up to which the group is matched, or None if the negotiator skips the group."""
    capping_group: str | None
    """The group, itself or an ancestor, whose strictly enforced quota lowers `limit`."""


class Allocation(NamedTuple):
    """The result of one round. Each dict is keyed by group name, breadth first."""

    config: NegotiatorConfig
    pool_size: float
    quotas: dict[str, QuotaAssignment]
    group_entries: GroupEntries
    group_limits: dict[str, GroupLimit]

    @property
    def demand(self) -> dict[str, float]:
        """The slots requested by each group's own submitters."""
        return {group_name: entry.requested for group_name, entry in self.group_entries.items()}

    @property
    def in_use(self) -> dict[str, float]:
        """The slots in use by each group's own submitters."""
        return {group_name: group_limit.in_use for group_name, group_limit in self.group_limits.items()}

    @property
    def order(self) -> list[str]:
        """The group names in negotiation order."""
        group_names = sorted(self.group_limits, key=lambda group_name: self.group_limits[group_name].sort_key)
        if self.config.autoregroup:
            group_names.remove(ROOT_GROUP)
            group_names.append(ROOT_GROUP)
        return group_names

    @property
    def total_allocated(self) -> float:
        """The sum of all allocations. Under autoregroup it excludes the root, which is allocated the entire pool."""
        entries = list(self.group_entries.values())
        if self.config.autoregroup:
            entries.remove(self.group_entries[ROOT_GROUP])
        return sum(entry.allocated for entry in entries)


def compute_allocation(
    config: NegotiatorConfig, pool_size: float, demand: Mapping[str, float], in_use: Mapping[str, float]
) -> Allocation:
    """Return the first round of a negotiation cycle in a pool of `pool_size` slots.

    `demand` and `in_use` are slots by submitter or group name. `demand` includes the slots in use.
    """
    tree = config.tree
    quotas = assign_quotas(config, pool_size)
    requested_by_group = sum_by_charged_group(tree, demand)
    entries = build_group_entries(config, quotas)
    for group_name, entry in entries.items():
        entry.requested = requested_by_group[group_name]
    root = entries[ROOT_GROUP]
    compute_allocated = distribute_slots(config, root)
    for entry in entries.values():
        compute_allocated(entry)
    if config.autoregroup:
        # The submitters of autoregroup groups negotiate a second time, as members of the root, for any free slot.
        root.quota = root.allocated = float(pool_size)
        requested_by_group[ROOT_GROUP] += sum(
            requested_by_group[group_name] for group_name in tree.names[1:] if config.groups[group_name].autoregroup
        )

    in_use_by_group = sum_by_charged_group(tree, in_use)
    in_use_by_subtree = tree.roll_up(in_use_by_group, operator.add)
    group_limits = {}
    for group_name, entry in entries.items():
        group_in_use = in_use_by_group[group_name]
        limit, capping_group = None, None
        if entry.allocated > 0 and requested_by_group[group_name] > 0:
            uncapped_limit, caps = max(entry.allocated, entry.quota), list_enforced_caps(config, entry)
            limit, capping_group = compute_group_limit(config, uncapped_limit, group_in_use, caps, in_use_by_subtree)
        sort_key = compute_group_sort_key(config, entry, group_in_use)
        group_limits[group_name] = GroupLimit(
            group_in_use, in_use_by_subtree[group_name], sort_key, limit, capping_group
        )
    return Allocation(config, pool_size, quotas, entries, group_limits)


def sum_by_charged_group(tree: GroupTree, slots_by_name: Mapping[str, float]) -> dict[str, float]:
    """Return the total of `slots_by_name` for every group in `tree`. Each key is a submitter or a group name."""
    slots_by_group = dict.fromkeys(tree.names, 0.0)
    for name, slots in slots_by_name.items():
        slots_by_group[tree.resolve_charged_group(name).name] += slots
    return slots_by_group


def assign_quotas(config: NegotiatorConfig, pool_size: float) -> dict[str, QuotaAssignment]:
    """Return every group's quotas in a pool of `pool_size` slots, breadth first.

    The descendants of a group that receives no slots have zero quota, even if they configure a static one.
    """
    subtree_quotas = {ROOT_GROUP: float(pool_size)}
    quotas = {}
    for group_name, child_names in config.tree.child_names_by_group.items():
        subtree_quota = subtree_quotas.get(group_name, 0.0)
        if subtree_quota <= 0:
            quotas[group_name] = QuotaAssignment(0.0, 0.0)
        elif child_names:
            quotas[group_name] = _divide_quota(config, group_name, subtree_quotas)
        else:
            quotas[group_name] = QuotaAssignment(subtree_quota, subtree_quota, 0.0, 0.0, subtree_quota)
    return quotas


def _divide_quota(config: NegotiatorConfig, group_name: str, subtree_quotas: dict[str, float]) -> QuotaAssignment:
    """Add the children of `group_name` to `subtree_quotas`, and return the group's own assignment.

    Static quotas are subtracted first, and are scaled down to fit only if oversubscription is off. Fractions apply to
    the rest. They are scaled down if their sum exceeds 1, and are never scaled up.
    """
    subtree_quota = subtree_quotas[group_name]
    child_configs = [(name, config.groups[name]) for name in config.tree.child_names_by_group[group_name]]
    static_total = dynamic_total = child_quota_total = 0.0
    for _, child_config in child_configs:
        if child_config.is_static:
            static_total += child_config.config_quota
        else:
            dynamic_total += child_config.config_quota
    static_slots = static_total if config.allows_oversubscription else min(static_total, subtree_quota)
    dynamic_quota_base = max(0.0, subtree_quota - static_slots)
    static_scale = static_slots / static_total if static_total else 0.0
    dynamic_scale = dynamic_quota_base / max(dynamic_total, 1.0)
    for child_name, child_config in child_configs:
        scale = static_scale if child_config.is_static else dynamic_scale
        subtree_quotas[child_name] = child_config.config_quota * scale
        child_quota_total += subtree_quotas[child_name]
    own_quota = max(0.0, subtree_quota - child_quota_total)
    if config.allows_oversubscription and group_name != ROOT_GROUP:
        # The quota counts twice, for the group and for its children, so allocations can exceed the pool size.
        own_quota = subtree_quota
    return QuotaAssignment(own_quota, subtree_quota, static_total, dynamic_total, dynamic_quota_base)


def compute_min_pool_size(config: NegotiatorConfig) -> float | None:
    """Return the sum of the top-level static quotas, or None if any top-level group has a dynamic quota."""
    top_level_configs = [config.groups[group.name] for group in config.tree.root.children]
    if any(group_config.config_quota and not group_config.is_static for group_config in top_level_configs):
        return None
    return sum(group_config.config_quota for group_config in top_level_configs)


def build_group_entries(config: NegotiatorConfig, quotas: Mapping[str, QuotaAssignment]) -> GroupEntries:
    """Return a linked tree of entries with `quotas` and no demand."""
    entries = {
        name: GroupEntry(name, config.groups[name].accepts_surplus, assignment.quota, assignment.subtree_quota)
        for name, assignment in quotas.items()
    }
    for parent_name, child_names in config.tree.child_names_by_group.items():
        for child_name in child_names:
            entries[child_name].parent = entries[parent_name]
            entries[parent_name].children.append(entries[child_name])
    return entries


def distribute_slots(config: NegotiatorConfig, root: GroupEntry) -> Callable[[GroupEntry], float]:
    """Allocate slots in the tree of `root`, and return a function that gives an entry's `allocated`.

    The fields of an entry are final only after that function has been called with it.
    """
    if config.uses_slot_weights:
        return LazyAllocation(root).compute_allocated
    compute_fairshare(root)
    recover_remainders(root)
    return operator.attrgetter("allocated")


def get_subtree_cap(config: NegotiatorConfig, entry: GroupEntry) -> float:
    """Return the maximum slots in use for the subtree of `entry`, if its quota is strictly enforced.

    For a static quota this is the configured value, even if the quota was scaled down.
    """
    group_config = config.groups[entry.name]
    return group_config.config_quota if group_config.is_static else entry.subtree_quota


def list_enforced_caps(config: NegotiatorConfig, entry: GroupEntry) -> EnforcedCaps:
    """Return the cap of each group from `entry` up to the root that does not accept surplus.

    The list is empty if NEGOTIATOR_STRICT_ENFORCE_QUOTA is false.
    """
    if not config.is_quota_strict:
        return []
    caps = []
    ancestor: GroupEntry | None = entry
    while ancestor:
        if not ancestor.accepts_surplus:
            caps.append((ancestor.name, get_subtree_cap(config, ancestor)))
        ancestor = ancestor.parent
    return caps


def compute_group_limit(
    config: NegotiatorConfig,
    uncapped_limit: float,
    in_use: float,
    caps: EnforcedCaps,
    in_use_by_subtree: Mapping[str, float],
) -> tuple[float, str | None]:
    """Return a group's limit, and the name of the group in `caps` that lowers it, or None.

    `uncapped_limit` is the greater of the group's allocation and quota. Each cap restricts the limit to the group's
    own `in_use` plus the slots that are still available under that cap.
    """
    limit, capping_group = uncapped_limit, None
    if not config.uses_slot_weights:
        limit = float(math.floor(uncapped_limit))
    for group_name, cap in caps:
        available_slots = cap - in_use_by_subtree[group_name]
        capped_limit = in_use + available_slots if available_slots > 0 else in_use
        if capped_limit < limit:
            limit, capping_group = capped_limit, group_name
    return limit, capping_group


def compute_group_sort_key(config: NegotiatorConfig, entry: GroupEntry, in_use: float) -> float:
    """Return the value of GROUP_SORT_EXPR for `entry`. The default is `in_use` divided by the quota."""
    if config.sort_expression:
        return _evaluate_sort_expression(config, entry, in_use)
    if entry.name == ROOT_GROUP:
        return _ROOT_SORT_KEY
    return in_use / entry.quota if entry.quota > 0 else _ZERO_QUOTA_SORT_KEY


def _evaluate_sort_expression(config: NegotiatorConfig, entry: GroupEntry, in_use: float) -> float:
    group_ad: Ad = {
        "AccountingGroup": entry.name,
        "GroupQuota": entry.quota,
        "GroupResourcesInUse": in_use,
        "GroupResourcesAllocated": entry.allocated,
    }
    sort_key = to_number(config.evaluate(config.sort_expression, group_ad))
    if sort_key is None or not math.isfinite(sort_key):
        return _INVALID_SORT_KEY
    return float(sort_key)
