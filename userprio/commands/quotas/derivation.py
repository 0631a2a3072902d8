"""The shared types of `quotas --explain`, and the sentences that derive a group's quota and surplus."""

import functools
import math
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

from userprio.core.groups import NO_GROUP_LABEL, ROOT_GROUP, GroupNode, format_group_label
from userprio.core.negotiator.allocation import Allocation, QuotaAssignment, compute_allocation
from userprio.core.negotiator.config import ALLOCATION_ROUNDS_KNOB, OVERSUBSCRIPTION_KNOB, STATIC_QUOTA_PREFIX
from userprio.core.negotiator.pool import Submitter, compute_demand_above_ceilings, group_submitters
from userprio.core.text import format_list, format_number

EPSILON = 1e-9
_MAX_LISTED_NAMES = 5


class LimitedBy(StrEnum):
    """The values of the public key `limited_by`, which docs/explain.md defines."""

    DEMAND = "demand"
    CEILING = "ceiling"
    MATCHING = "matching"
    CLAIMS = "claims"
    UNAVAILABLE_SLOTS = "unavailable slots"
    OWN_FLAG = "own flag"
    ANCESTOR_CAP = "ancestor's cap"
    SIBLINGS = "siblings"
    POOL = "pool"
    PRIORITY = "priority"
    GROUP_NAME = "group name"


class LimitingFactor(NamedTuple):
    """The constraint that prevents a group or a submitter from getting more slots."""

    limited_by: LimitedBy
    setting: str | None
    """The knob that controls the constraint, if there is one."""
    sentences: list[str]


class AllocationContext:
    """An allocation with its submitters, and the quantities that explanations derive from them."""

    def __init__(
        self,
        allocation: Allocation,
        submitters: Iterable[Submitter],
        is_demand_known: bool,
        is_observed: bool,
        unavailable_size: float = 0.0,
    ) -> None:
        self.allocation = allocation
        self.config = allocation.config
        self.is_demand_known = is_demand_known
        self.is_observed = is_observed
        """Whether the inputs come from a pool without overrides, so that the negotiator has already acted on them."""
        self.submitters = list(submitters)
        self._submitters_by_group = group_submitters(self.config.tree, self.submitters)
        unclaimed_slots = max(0.0, allocation.pool_size - allocation.group_limits[ROOT_GROUP].subtree_in_use)
        self.unavailable_slots = min(unavailable_size, unclaimed_slots)
        """The unclaimed slots that are draining or in the Owner state."""
        self.free_slots = unclaimed_slots - self.unavailable_slots
        self.has_free_slot = self.free_slots >= 1
        self.has_unmatched_slot = is_observed and self.has_free_slot
        """Whether the real negotiator left a slot unmatched."""
        self.has_later_rounds = self.config.evaluate_knob(ALLOCATION_ROUNDS_KNOB) != 1
        self.get_later_round_allocation = functools.cache(self._compute_later_round_allocation)

    def get_submitters(self, group_name: str) -> list[Submitter]:
        """Return the submitters that are charged directly to `group_name`."""
        return self._submitters_by_group.get(group_name, [])

    def get_group(self, submitter: Submitter) -> GroupNode:
        """Return the group to which `submitter` is charged."""
        return self.config.tree.resolve_submitter_group(submitter.name)

    def list_group_peers(self, submitter: Submitter) -> list[Submitter]:
        """Return the other active submitters in the group of `submitter`, best priority first."""
        group_name = self.get_group(submitter).name
        peers = [peer for peer in self.get_submitters(group_name) if peer.is_active and peer.name != submitter.name]
        return sorted(peers, key=lambda peer: (peer.effective_priority or math.inf, peer.name))

    def list_better_priority_peers(self, submitter: Submitter) -> list[Submitter]:
        """Return the group peers whose priority is better than that of `submitter`, best first."""
        return [peer for peer in self.list_group_peers(submitter) if peer.has_better_priority_than(submitter)]

    def get_in_use(self, group_name: str) -> float:
        """Return the slots in use by the own submitters of `group_name`."""
        return self.allocation.group_limits[group_name].in_use

    def get_requested(self, group_name: str) -> float:
        """Return the slots requested by the own submitters of `group_name`, including those in use."""
        return self.allocation.group_entries[group_name].requested

    def compute_idle_slots(self, group_name: str) -> float:
        """Return the slots that `group_name` requests beyond those in use."""
        return self.get_requested(group_name) - self.get_in_use(group_name)

    def compute_requested_within_ceiling(self, group_name: str) -> float:
        """Return the demand of `group_name`, minus the part above its submitters' ceilings."""
        requested = self.get_requested(group_name)
        return requested - compute_demand_above_ceilings(self.get_submitters(group_name), requested)

    def _compute_later_round_allocation(self, group_name: str) -> Allocation:
        """Return the allocation for `group_name` after later rounds have redistributed what other groups do not use.

        Other groups do not use slots above their submitters' ceilings. If the negotiator left a slot unmatched, they
        use no additional slots at all.
        """
        if not self.has_later_rounds:
            return self.allocation
        get_usable_slots = self.get_in_use if self.has_unmatched_slot else self.compute_requested_within_ceiling
        return self.allocate_with_demand(
            {
                name: min(get_usable_slots(name), self.get_requested(name))
                for name in self.allocation.group_entries
                if name != group_name
            }
        )

    def allocate_with_demand(self, demand_overrides: Mapping[str, float]) -> Allocation:
        """Return the allocation in which `demand_overrides` replaces the demand of the groups that it names."""
        allocation, demand = self.allocation, self.allocation.demand
        if demand_overrides.items() <= demand.items():
            return allocation
        return compute_allocation(self.config, allocation.pool_size, demand | dict(demand_overrides), allocation.in_use)

    def compute_effective_limit(self, group_name: str) -> float:
        """Return the maximum slots in use for `group_name` after all rounds. Autoregroup adds every free slot."""
        limit = compute_integer_limit(self.get_later_round_allocation(group_name), group_name)
        if self.config.groups[group_name].autoregroup:
            return max(limit, self.get_in_use(group_name) + self.free_slots)
        return limit

    def is_below_limit(self, group_name: str) -> bool:
        """Return whether `group_name` has fewer slots in use than its effective limit."""
        return self.compute_effective_limit(group_name) - self.get_in_use(group_name) > EPSILON

    def compute_excess_usage(self) -> dict[str, float]:
        """Return the slots in use beyond the allocation, for each group that has any."""
        excess_by_group = {
            name: self.get_in_use(name) - entry.allocated for name, entry in self.allocation.group_entries.items()
        }
        return {name: excess_slots for name, excess_slots in excess_by_group.items() if excess_slots > EPSILON}


def compute_integer_limit(allocation: Allocation, group_name: str) -> float:
    """Return the limit of `group_name`, rounded down as in matchmaking, and at most the pool size."""
    limit = allocation.group_limits[group_name].limit or 0.0
    return min(math.floor(limit + EPSILON), allocation.pool_size)


def format_largest_amounts(amounts: Mapping[str, float], max_items: int = _MAX_LISTED_NAMES) -> str:
    """Return the `max_items` largest positive `amounts` as "name (amount), ...", or "" if there are none."""
    names = sorted((name for name, amount in amounts.items() if amount > EPSILON), key=lambda name: -amounts[name])
    return format_list(
        [f"{format_group_label(name)} ({format_number(amounts[name])})" for name in names], max_items=max_items
    )


def explain_subtree_quota(allocation: Allocation, group: GroupNode) -> str:
    """Return a sentence that derives the subtree quota of `group` from its knob and its parent's quota."""
    if group.parent is None:
        return f"The pool has {format_number(allocation.pool_size)} slots."
    name, config = group.name, allocation.config
    group_config, knob = config.groups[name], config.get_quota_knob(name)
    subtree_quota, parent_quota = allocation.quotas[name].subtree_quota, allocation.quotas[group.parent.name]
    parent_label = "the pool" if group.parent.name == ROOT_GROUP else group.parent.name
    if not config.get_text(knob):
        return f"{name} has a quota of 0: neither {STATIC_QUOTA_PREFIX}{name} nor {knob} is set."
    if parent_quota.subtree_quota <= 0:
        return f"{name} has a quota of 0 whatever {knob} says, since {parent_label} has none to pass on."
    if not group_config.is_static:
        return (
            f"{name} has a quota of {format_number(subtree_quota)}: {group_config.config_quota:g} ({knob}) of "
            f"{_describe_dynamic_quota_base(parent_quota, parent_label)}."
        )
    if subtree_quota >= group_config.config_quota:
        return f"{name} has a static quota of {format_number(subtree_quota)} ({knob})."
    return (
        f"{name} has a quota of {format_number(subtree_quota)}: {knob} is {format_number(group_config.config_quota)}, "
        f"but the static quotas under {parent_label} come to {format_number(parent_quota.child_static_total)} "
        f"and are scaled down to its {format_number(parent_quota.subtree_quota)}."
    )


def _describe_dynamic_quota_base(parent_quota: QuotaAssignment, parent_label: str) -> str:
    """Return a phrase for the slots to which the fractions under a parent apply."""
    phrase = f"the {format_number(parent_quota.subtree_quota)} of {parent_label}"
    if parent_quota.child_static_total:
        phrase = (
            f"the {format_number(parent_quota.dynamic_quota_base)} that static quotas of "
            f"{format_number(parent_quota.child_static_total)} leave of {phrase}"
        )
    if parent_quota.child_dynamic_total > 1 + EPSILON:
        phrase += f", scaled down as the fractions there add up to {parent_quota.child_dynamic_total:g}"
    return phrase


def explain_own_quota(allocation: Allocation, group: GroupNode) -> str:
    """Return a sentence that derives the quota of the own submitters of `group`, which has subgroups."""
    quota_text = format_number(allocation.group_entries[group.name].quota)
    if group.name == ROOT_GROUP and allocation.config.autoregroup:
        return f"Autoregroup is on, so {NO_GROUP_LABEL} negotiates last, with the whole pool as its quota."
    if group.name != ROOT_GROUP and allocation.config.allows_oversubscription:
        return (
            f"Its own submitters have all {quota_text} as well as its subgroups, since {OVERSUBSCRIPTION_KNOB} is true."
        )
    return f"Its subgroups leave {quota_text} for its own submitters."


def find_surplus_recipients(allocation: Allocation, group: GroupNode) -> dict[str, float]:
    """Return the slots that other groups received from surplus collected at `group` or its ancestors."""
    origin_names = [ancestor.name for ancestor in group.path]
    return {
        name: sum(entry.surplus_by_origin.get(origin_name, 0.0) for origin_name in origin_names)
        for name, entry in allocation.group_entries.items()
        if entry.surplus_by_origin and name != group.name
    }


def _find_surplus_donors(allocation: Allocation, origin_name: str) -> dict[str, float]:
    """Return the slots that `origin_name` and each of its children contributed to the surplus collected there."""
    entry = allocation.group_entries[origin_name]
    own_surplus = allocation.quotas[origin_name].quota - entry.requested
    return {origin_name: own_surplus} | {child.name: child.returned_surplus for child in entry.children}


def explain_surplus(allocation: Allocation, group: GroupNode) -> list[str]:
    """Return sentences that derive the allocation and the limit of `group` from its demand and surplus."""
    entry, group_limit = allocation.group_entries[group.name], allocation.group_limits[group.name]
    sentences = [
        f"Its own submitters ask for {format_number(entry.requested)} and hold {format_number(group_limit.in_use)}; "
        f"it is allocated {format_number(entry.allocated)}."
    ]
    for origin_name, surplus in entry.surplus_by_origin.items():
        if surplus > EPSILON:
            donor_list = format_largest_amounts(_find_surplus_donors(allocation, origin_name))
            origin_label = format_group_label(origin_name, is_subtree=True)
            sentences.append(
                f"It gains {format_number(surplus)} of the surplus under {origin_label}, "
                f"which was left unused by {donor_list}."
            )
    unused_quota = allocation.quotas[group.name].quota - entry.requested
    if unused_quota > EPSILON:
        recipient_sentence = "No group that may take it wants it."
        if recipient_list := format_largest_amounts(find_surplus_recipients(allocation, group)):
            recipient_sentence = f"Surplus from there goes to {recipient_list}."
        sentences.append(f"It gives up {format_number(unused_quota)} of its quota. {recipient_sentence}")
    if entry.rounding_adjustment > EPSILON:
        sentences.append(f"Rounding to whole slots adds {format_number(entry.rounding_adjustment)}.")
    elif entry.rounding_adjustment < -EPSILON:
        sentences.append(f"Rounding to whole slots takes {format_number(-entry.rounding_adjustment)}.")
    if group.parent and allocation.config.groups[group.name].autoregroup:
        sentences.append(
            f"It regroups, so its submitters also compete in {NO_GROUP_LABEL} for whatever is still free at the end."
        )
    if group_limit.limit is not None:
        sentences.append(f"It negotiates up to a limit of {format_number(group_limit.limit)}.")
    return sentences
