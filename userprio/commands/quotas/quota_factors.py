"""The limiting factor of a group that has reached its limit: a cap, a surplus flag, its siblings or the pool size."""

from userprio.commands.quotas.derivation import (
    EPSILON,
    AllocationContext,
    LimitedBy,
    LimitingFactor,
    find_surplus_recipients,
    format_largest_amounts,
)
from userprio.core.groups import ROOT_GROUP, GroupNode
from userprio.core.negotiator.allocation import Allocation, compute_allocation, get_subtree_cap
from userprio.core.negotiator.config import ACCEPT_SURPLUS_PREFIX, ALLOCATION_ROUNDS_KNOB
from userprio.core.text import format_number


def find_quota_limiting_factor(context: AllocationContext, group: GroupNode) -> LimitingFactor:
    """Return the factor that determines the negotiation limit of `group`."""
    allocation = context.get_later_round_allocation(group.name)
    entry = allocation.group_entries[group.name]
    if cap_factor := _find_enforced_cap_factor(allocation, group.name):
        return cap_factor
    if entry.requested > allocation.pool_size and entry.allocated >= allocation.pool_size:
        reason = "It is limited by the pool, all of which it is allocated. Only more slots would help."
        return LimitingFactor(LimitedBy.POOL, None, [reason])
    if entry.allocated >= entry.requested - EPSILON:
        return build_demand_factor()
    # The groups on the path that do not accept surplus, from `group` upwards.
    no_surplus_groups = [
        ancestor.name
        for ancestor in reversed(group.path)
        if not allocation.group_entries[ancestor.name].accepts_surplus
    ]
    if flag_factor := _find_surplus_flag_factor(allocation, group.name, no_surplus_groups):
        return flag_factor
    return _build_surplus_shortage_factor(context, group, no_surplus_groups)


def build_demand_factor() -> LimitingFactor:
    """Return the factor for a group whose entire demand is met."""
    reason = "It is limited only by its own demand: it gets all that it asks for, and no setting would add to that."
    return LimitingFactor(LimitedBy.DEMAND, None, [reason])


def _find_enforced_cap_factor(allocation: Allocation, group_name: str) -> LimitingFactor | None:
    """Return the factor for a strictly enforced quota that lowers the limit of `group_name` below its allocation."""
    entry, group_limit = allocation.group_entries[group_name], allocation.group_limits[group_name]
    capping_group, limit = group_limit.capping_group, group_limit.limit
    if not capping_group or limit is None or limit >= min(entry.allocated, entry.requested) - EPSILON:
        return None
    knob = ACCEPT_SURPLUS_PREFIX + capping_group
    subtree_in_use = allocation.group_limits[capping_group].subtree_in_use
    cap = get_subtree_cap(allocation.config, allocation.group_entries[capping_group])
    reason = (
        f"It is limited by the cap of {capping_group}, which refuses surplus, "
        f"and whose subtree holds {format_number(subtree_in_use)} of {format_number(cap)}."
    )
    remedy = f"Set {knob} = true, or raise {allocation.config.get_quota_knob(capping_group)}."
    limited_by = LimitedBy.OWN_FLAG if capping_group == group_name else LimitedBy.ANCESTOR_CAP
    return LimitingFactor(limited_by, knob, [reason, remedy])


def _find_surplus_flag_factor(
    allocation: Allocation, group_name: str, no_surplus_groups: list[str]
) -> LimitingFactor | None:
    """Return the factor for the shortest prefix of `no_surplus_groups` whose flags, if true, would add slots."""
    for flag_count in range(1, len(no_surplus_groups) + 1):
        groups_to_enable = no_surplus_groups[:flag_count]
        new_limit = _compute_limit_with_surplus(allocation, group_name, groups_to_enable)
        if new_limit > allocation.group_entries[group_name].allocated + EPSILON:
            return _build_surplus_flag_factor(allocation, group_name, groups_to_enable, new_limit)
    return None


def _compute_limit_with_surplus(allocation: Allocation, group_name: str, groups_to_enable: list[str]) -> float:
    """Return the slots that `group_name` could use if `groups_to_enable` accepted surplus."""
    config = allocation.config.apply_overrides({ACCEPT_SURPLUS_PREFIX + name: "true" for name in groups_to_enable})
    new_allocation = compute_allocation(config, allocation.pool_size, allocation.demand, allocation.in_use)
    return min(
        new_allocation.group_entries[group_name].allocated,
        new_allocation.group_limits[group_name].limit or 0.0,
        allocation.pool_size,
    )


def _build_surplus_flag_factor(
    allocation: Allocation, group_name: str, groups_to_enable: list[str], new_limit: float
) -> LimitingFactor:
    """Return the factor for the flag of `group_name` if it is in `groups_to_enable`, else for the highest of them."""
    limiting_group = group_name if group_name in groups_to_enable else groups_to_enable[-1]
    quota_text = format_number(allocation.group_entries[limiting_group].subtree_quota)
    assignment_list = " and ".join(f"{ACCEPT_SURPLUS_PREFIX}{name} = true" for name in groups_to_enable)
    remedy = (
        f"Raise {allocation.config.get_quota_knob(limiting_group)}, or set {assignment_list}, "
        f"with which it could have {format_number(new_limit)}."
    )
    knob = ACCEPT_SURPLUS_PREFIX + limiting_group
    if limiting_group == group_name:
        reason = f"It is limited by its quota of {quota_text} and its own flag: it refuses surplus."
        return LimitingFactor(LimitedBy.OWN_FLAG, knob, [reason, remedy])
    reason = (
        f"It is limited by the cap of its ancestor {limiting_group}, "
        f"which refuses surplus from beyond its {quota_text}."
    )
    return LimitingFactor(LimitedBy.ANCESTOR_CAP, knob, [reason, remedy])


def _build_surplus_shortage_factor(
    context: AllocationContext, group: GroupNode, no_surplus_groups: list[str]
) -> LimitingFactor:
    """Return the factor for a `group` that gets no more surplus, because other groups take it or there is none."""
    allocation = context.get_later_round_allocation(group.name)
    knob, remedy = None, "lower the groups' quotas"
    if group.name != ROOT_GROUP:
        knob = allocation.config.get_quota_knob(group.name)
        remedy = f"raise {knob} at another group's cost"
    notes = []
    if no_surplus_groups:
        notes.append(
            f"{ACCEPT_SURPLUS_PREFIX}{no_surplus_groups[0]} is false, but making it true would gain nothing now."
        )
    if context.has_unmatched_slot and not context.has_later_rounds:
        notes.append(f"{ALLOCATION_ROUNDS_KNOB} is 1, so what others are allocated and leave free is not handed on.")
    if recipient_list := format_largest_amounts(find_surplus_recipients(allocation, group)):
        reason = (
            "It is limited by the demand of its siblings: surplus is shared in proportion to quota, "
            f"and the rest goes to {recipient_list}."
        )
        return LimitingFactor(LimitedBy.SIBLINGS, knob, [*notes, reason, f"To give it more, {remedy}."])
    reason = (
        f"It is limited by its quota of {format_number(allocation.group_entries[group.name].quota)} and by the pool: "
        f"no quota among the {format_number(allocation.pool_size)} slots is left unused."
    )
    return LimitingFactor(LimitedBy.POOL, knob, [*notes, reason, f"To give it more, {remedy}, or add slots."])
