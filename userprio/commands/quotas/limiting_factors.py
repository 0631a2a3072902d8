"""Selection of the one factor that prevents a group or a submitter from getting more slots.

Factors that follow from quotas and surplus alone are in `quota_factors`. This module adds those that depend on
submitters and on the slots in use.
"""

import functools
import math
lazy import difflib

from userprio.commands.quotas.derivation import (
    EPSILON,
    AllocationContext,
    LimitedBy,
    LimitingFactor,
    compute_integer_limit,
    format_largest_amounts,
)
from userprio.commands.quotas.quota_factors import build_demand_factor, find_quota_limiting_factor
from userprio.core.accountant.snapshot import MIN_REAL_PRIORITY
from userprio.core.groups import NICE_USER_GROUP, GroupNode, GroupTree, format_group_label, parse_group_prefix
from userprio.core.negotiator.pool import Submitter, compute_submitter_shares
from userprio.core.text import format_duration, format_list, format_number

_BETTER_ANALYZE_HINT = "`condor_q -better-analyze` says why a job matches no slot."
_CLAIM_EXPIRY_HINT = "It gets slots as claims end (CLAIM_WORKLIFE), or by preemption (PREEMPTION_REQUIREMENTS)."
_UNAVAILABLE_SLOTS_HINT = "It gets slots when draining ends (`condor_drain -cancel`), or when START admits jobs again."
_MIN_GROUP_NAME_SIMILARITY = 0.7


def find_group_limiting_factor(context: AllocationContext, group: GroupNode) -> LimitingFactor:
    """Return the limiting factor of `group`.

    For hypothetical inputs, this is the factor that would apply after the negotiator has acted on them.
    """
    if not context.is_observed:
        return _find_steady_state_limit(context, group)
    if context.compute_idle_slots(group.name) <= EPSILON:
        return build_demand_factor()
    if capped_submitters := _find_submitters_at_ceiling(context, group.name):
        return build_ceiling_factor(capped_submitters)
    return _find_idle_job_limiting_factor(context, group)


def _find_idle_job_limiting_factor(context: AllocationContext, group: GroupNode) -> LimitingFactor:
    """Return the factor for observed idle jobs of `group` that no ceiling blocks."""
    if not context.is_below_limit(group.name):
        return find_quota_limiting_factor(context, group)
    if context.has_free_slot:
        return _build_matching_factor(context, group.name)
    if _is_blocked_by_unavailable_slots(context):
        return LimitingFactor(LimitedBy.UNAVAILABLE_SLOTS, None, _explain_claimed_slots(context))
    return LimitingFactor(LimitedBy.CLAIMS, "CLAIM_WORKLIFE", _explain_claimed_slots(context))


def _find_steady_state_limit(context: AllocationContext, group: GroupNode) -> LimitingFactor:
    """Return the factor that applies once `group` uses all the slots that it can, with a hint on how it gets them."""
    requested_within_ceiling = context.compute_requested_within_ceiling(group.name)
    effective_limit = context.compute_effective_limit(group.name)
    factor = find_quota_limiting_factor(context, group)
    has_demand_above_ceiling = requested_within_ceiling < context.get_requested(group.name) - EPSILON
    if has_demand_above_ceiling and requested_within_ceiling <= effective_limit:
        capped_submitters = [
            submitter
            for submitter in context.get_submitters(group.name)
            if submitter.requested_above_ceiling or submitter.requested is None
        ]
        factor = build_ceiling_factor(capped_submitters)
    steady_state_slots = min(requested_within_ceiling, effective_limit)
    additional_slots = steady_state_slots - context.get_in_use(group.name)
    if additional_slots > context.free_slots + EPSILON:
        return factor._replace(sentences=[*_explain_claimed_slots(context), *factor.sentences])
    if additional_slots >= 1:
        return factor._replace(sentences=[_format_matching_hint(steady_state_slots), *factor.sentences])
    return factor


def _build_matching_factor(context: AllocationContext, group_name: str) -> LimitingFactor:
    """Return the factor for idle jobs that are not matched although their group is below its limit."""
    effective_limit, in_use = context.compute_effective_limit(group_name), context.get_in_use(group_name)
    group_label = format_group_label(group_name)
    usage_clause = f"{group_label} holds {format_number(in_use)} and may hold {format_number(effective_limit)}"
    if effective_limit > compute_integer_limit(context.allocation, group_name):
        usage_clause += " with what others leave"
    hint = "Jobs that stay idle past the next cycle fit none of the free slots, or meet a limit of another kind."
    conclusion = f"Quota is not the cause, as {_format_free_slots(context)}: {_BETTER_ANALYZE_HINT}"
    return LimitingFactor(LimitedBy.MATCHING, None, [f"{usage_clause}.", hint, conclusion])


def build_ceiling_factor(capped_submitters: list[Submitter]) -> LimitingFactor:
    """Return the factor for the ceilings of `capped_submitters`, which must not be empty."""
    labels = [f"{submitter.name} ({format_number(submitter.ceiling or 0)})" for submitter in capped_submitters]
    reason = f"It is limited by the ceiling of {format_list(labels)}, and no quota would change that."
    remedy = f"Raise it, or lift it with `userprio -setceiling {capped_submitters[0].name} -1`."
    return LimitingFactor(LimitedBy.CEILING, None, [reason, remedy])


def add_subgroup_hint(demand_factor: LimitingFactor, idle_slots_by_subgroup: dict[str, float]) -> LimitingFactor:
    """Replace the last sentence of `demand_factor` with a reference to the subgroup that has the most idle slots."""
    subgroup_name = max(idle_slots_by_subgroup, key=idle_slots_by_subgroup.__getitem__)
    hint = (
        "Its own submitters get all that they ask for, but jobs wait in its subgroups. "
        f"To see why, use --explain {subgroup_name}."
    )
    return demand_factor._replace(sentences=[*demand_factor.sentences[:-1], hint])


def _find_submitters_at_ceiling(context: AllocationContext, group_name: str) -> list[Submitter]:
    """Return the submitters of `group_name` with idle jobs if all of them are at their ceilings, else an empty list.

    Among submitters with unknown demand, those with slots in use are assumed to have idle jobs, or all if none has any.
    """
    submitters = context.get_submitters(group_name)
    waiting_submitters = [submitter for submitter in submitters if submitter.idle_slots > 0]
    unknown_demand_submitters = [submitter for submitter in submitters if submitter.requested is None]
    running_submitters = [submitter for submitter in unknown_demand_submitters if submitter.in_use]
    waiting_submitters += running_submitters or unknown_demand_submitters
    if all(submitter.is_at_ceiling for submitter in waiting_submitters):
        return waiting_submitters
    return []


def _is_blocked_by_unavailable_slots(context: AllocationContext) -> bool:
    """Return whether slots are unavailable, and no other group's excess explains a shortage."""
    return context.unavailable_slots >= 1 and not context.compute_excess_usage()


def _explain_claimed_slots(context: AllocationContext) -> list[str]:
    """Return sentences for an allocation that exceeds the free slots."""
    if _is_blocked_by_unavailable_slots(context):
        return [f"For now it cannot get its allocation: {_format_free_slots(context)}.", _UNAVAILABLE_SLOTS_HINT]
    cause = "allocations exceed the pool"
    if context.compute_excess_usage():
        cause = "others hold more than they are allocated"
    return [f"For now it cannot get its allocation: {_format_free_slots(context)}, as {cause}.", _CLAIM_EXPIRY_HINT]


def _format_matching_hint(expected_slots: float) -> str:
    return (
        f"If its jobs stay idle while it holds fewer than {format_number(expected_slots)}, "
        f"quota is not the cause: {_BETTER_ANALYZE_HINT}"
    )


def _format_free_slots(context: AllocationContext) -> str:
    pool_size = context.allocation.pool_size
    text = f"{format_number(context.free_slots)} of the pool's {format_number(pool_size)} slots are free"
    if context.unavailable_slots:
        text += f" ({format_number(context.unavailable_slots)} are draining or in the Owner state)"
    return text


def find_submitter_limiting_factor(context: AllocationContext, submitter: Submitter) -> LimitingFactor:
    """Return the first constraint that must change for `submitter` to get another slot."""
    group = context.get_group(submitter)
    if submitter.requested is None:  # Assume that all of the group's idle jobs belong to this submitter.
        submitter = submitter._replace(requested=submitter.in_use + max(0.0, context.compute_idle_slots(group.name)))
    peers, effective_limit = context.list_group_peers(submitter), context.compute_effective_limit(group.name)
    fair_share = compute_submitter_shares([submitter, *peers], effective_limit)[submitter.name]
    hint = "A job on hold makes no demand; `condor_q -hold` lists those."
    if not context.is_observed and _is_below_fair_share(submitter, fair_share):
        submitter = submitter._replace(in_use=math.floor(fair_share + EPSILON))
        hint = _format_matching_hint(submitter.in_use) if context.has_free_slot else _CLAIM_EXPIRY_HINT

    if submitter.idle_slots <= EPSILON:
        reason = "It is limited only by its own demand: none of its jobs is left waiting for a slot."
        return LimitingFactor(LimitedBy.DEMAND, None, [hint, reason])
    if submitter.is_at_ceiling:
        return build_ceiling_factor([submitter])
    if context.is_observed:
        group_factor = _find_idle_job_limiting_factor(context, group)
    else:
        group_factor = find_quota_limiting_factor(context, group)
    if group_factor.limited_by is LimitedBy.MATCHING:
        return group_factor
    return (
        _find_group_name_factor(context, submitter, group)
        or _find_priority_limit(submitter, peers, effective_limit, fair_share)
        or _add_submitter_context(group_factor, group.name, submitter, peers, fair_share)
    )


def _is_below_fair_share(submitter: Submitter, fair_share: float) -> bool:
    """Return whether `fair_share` allows `submitter` at least one more slot."""
    return fair_share >= submitter.in_use + 1 - EPSILON


def _find_group_name_factor(
    context: AllocationContext, submitter: Submitter, group: GroupNode
) -> LimitingFactor | None:
    """Return the factor for a `submitter` that names a nonexistent group, and is therefore charged to `group`.

    It applies if the intended group would provide a slot, or if `group` has a limit below one slot.
    """
    tree = context.config.tree
    missing_group, intended_group = _find_missing_group(tree, submitter.name), find_intended_group(tree, submitter.name)
    reason = (
        f"It is limited by its group's name: there is no group {missing_group}, "
        f"so it has only what {format_group_label(group.name)} is given."
    )
    if intended_group and _can_match_in_target_group(context, submitter, group.name, intended_group):
        remedy = f"Did you mean {intended_group}? Submit the jobs again with `accounting_group = {intended_group}`."
        return LimitingFactor(LimitedBy.GROUP_NAME, None, [reason, remedy])
    if missing_group and context.compute_effective_limit(group.name) < 1:
        example = f", such as {intended_group}" if intended_group else ""
        remedy = (
            f"Submit the jobs again under a group in GROUP_NAMES{example}, or add {missing_group} there with a quota."
        )
        return LimitingFactor(LimitedBy.GROUP_NAME, "GROUP_NAMES", [reason, remedy])
    return None


def _can_match_in_target_group(
    context: AllocationContext, submitter: Submitter, source_group: str, target_group: str
) -> bool:
    """Return whether `target_group` would be below its limit if the idle jobs of `submitter` moved there."""
    demand_overrides = {
        source_group: max(0.0, context.get_requested(source_group) - submitter.idle_slots),
        target_group: context.get_requested(target_group) + submitter.idle_slots,
    }
    limit = compute_integer_limit(context.allocate_with_demand(demand_overrides), target_group)
    return limit > context.get_in_use(target_group)


def _find_priority_limit(
    submitter: Submitter, peers: list[Submitter], effective_limit: float, fair_share: float
) -> LimitingFactor | None:
    """Return the factor for a `submitter` at its `fair_share`, behind `peers` with a better priority or higher floor.

    It applies if equal priorities would add to its slots, or if it has no slot while such a peer has idle jobs.
    """
    preferred_peers = [
        peer for peer in peers if peer.has_better_priority_than(submitter) or peer.floor > submitter.floor
    ]
    if not preferred_peers or effective_limit < 1 or _is_below_fair_share(submitter, fair_share):
        return None
    equalized_submitters = [member._replace(effective_priority=1.0, floor=0.0) for member in (submitter, *peers)]
    equal_share = compute_submitter_shares(equalized_submitters, effective_limit)[submitter.name]
    is_equal_share_larger = equal_share >= submitter.in_use + 0.5 and equal_share > fair_share + EPSILON
    is_starved = not submitter.in_use and any(peer.requested_within_ceiling > peer.in_use for peer in preferred_peers)
    if not (is_equal_share_larger or is_starved):
        return None
    peer_list = format_list([_format_submitter_state(peer) for peer in preferred_peers])
    reason = (
        f"It is limited by its priority: it is due {format_number(round(fair_share, 2))} of its group's "
        f"{format_number(effective_limit)} slots, as these come first: {peer_list}."
    )
    remedy = (
        f"With a lower factor (`userprio -setfactor {submitter.name} N`) or a floor (`-setfloor`), "
        "it gets slots as their claims end."
    )
    return LimitingFactor(LimitedBy.PRIORITY, None, [reason, remedy])


def _format_submitter_state(submitter: Submitter) -> str:
    details = []
    if submitter.effective_priority:
        details.append(f"priority {format_number(submitter.effective_priority)}")
    if submitter.floor:
        details.append(f"floor {format_number(submitter.floor)}")
    details.append(f"holds {format_number(submitter.in_use)}")
    return f"{submitter.name} ({', '.join(details)})"


def _add_submitter_context(
    group_factor: LimitingFactor, group_name: str, submitter: Submitter, peers: list[Submitter], fair_share: float
) -> LimitingFactor:
    """Return `group_factor` with leading sentences that relate it to `submitter`."""
    sentences = []
    peer_usage_list = format_largest_amounts({peer.name: peer.in_use for peer in peers})
    if _is_below_fair_share(submitter, fair_share) and peer_usage_list:
        sentences.append(f"It is due {format_number(fair_share)} of the group's slots, and gets them as claims end.")
        sentences.append(f"Other submitters in the group hold them now: {peer_usage_list}.")
    sentences.append(f"The limiting factor is its group, {format_group_label(group_name)}.")
    return group_factor._replace(sentences=[*sentences, *group_factor.sentences])


def _find_missing_group(tree: GroupTree, submitter_name: str) -> str | None:
    """Return the group prefix of `submitter_name` if `tree` has groups but not that one."""
    group_prefix = parse_group_prefix(submitter_name)
    if group_prefix in ("", NICE_USER_GROUP) or not tree.root.children or tree.find_group(group_prefix):
        return None
    return group_prefix


def find_intended_group(tree: GroupTree, submitter_name: str) -> str | None:
    """Return the group of which the prefix of `submitter_name` is a misspelling or a suffix, or None."""
    if missing_group := _find_missing_group(tree, submitter_name):
        return _find_similar_group(tree, missing_group.lower())
    return None


@functools.lru_cache(256)
def _find_similar_group(tree: GroupTree, group_path: str) -> str | None:
    """Return the group that best matches the lowercase `group_path`, among the descendants of the charged group."""
    charged_group = tree.find_nearest_group(group_path)
    # All candidates share this prefix, which would inflate their similarity.
    common_prefix = f"{charged_group.name.lower()}."
    relative_path = group_path.removeprefix(common_prefix)
    group_name_by_path = {
        group.name.lower().removeprefix(common_prefix): group.name for group in tree.list_depth_first(charged_group)[1:]
    }
    if suffix_matches := [path for path in group_name_by_path if path.endswith(f".{relative_path}")]:
        return group_name_by_path[suffix_matches[0]]
    close_matches = difflib.get_close_matches(relative_path, group_name_by_path, n=1, cutoff=_MIN_GROUP_NAME_SIMILARITY)
    return group_name_by_path[close_matches[0]] if close_matches else None


def describe_submitter(context: AllocationContext, submitter: Submitter) -> list[str]:
    """Return sentences on the group, priority, floor, ceiling, demand and usage of `submitter`."""
    group_name = context.get_group(submitter).name
    sentences = [
        _describe_charged_group(context.config.tree, submitter.name, group_name),
        *_describe_priority(context, submitter, group_name),
    ]
    if submitter.has_accountant_ad:
        sentences.append(_describe_floor_and_ceiling(submitter))
    if submitter.requested is not None:
        sentences.append(
            f"It asks for {_format_slot_count(submitter.requested)} and holds {format_number(submitter.in_use)}."
        )
    elif context.is_demand_known:
        sentences.append(
            f"It holds {_format_slot_count(submitter.in_use)}. Which of the group's idle jobs are its own is not known."
        )
    if context.is_demand_known:
        entry = context.allocation.group_entries[group_name]
        sentences.append(
            f"{format_group_label(group_name)} has a quota of {format_number(entry.quota)}, "
            f"asks for {format_number(entry.requested)}, "
            f"is allocated {format_number(entry.allocated)} and holds {format_number(context.get_in_use(group_name))}; "
            f"{_format_free_slots(context)}."
        )
    return sentences


def _describe_charged_group(tree: GroupTree, submitter_name: str, group_name: str) -> str:
    group_label = format_group_label(group_name)
    if missing_group := _find_missing_group(tree, submitter_name):
        return f"{submitter_name} is charged to {group_label}, as there is no group {missing_group}."
    return f"{submitter_name} is charged to {group_label}."


def _describe_floor_and_ceiling(submitter: Submitter) -> str:
    floor_phrase = f"a floor of {format_number(submitter.floor)}" if submitter.floor else "no floor"
    ceiling_phrase = "no ceiling" if submitter.ceiling is None else f"a ceiling of {format_number(submitter.ceiling)}"
    return f"It has {floor_phrase} and {ceiling_phrase}."


def _format_slot_count(slot_count: float) -> str:
    return "1 slot" if slot_count == 1 else f"{format_number(slot_count)} slots"


def _describe_priority(context: AllocationContext, submitter: Submitter, group_name: str) -> list[str]:
    """Return sentences on the priority of `submitter`, its rank in `group_name`, and its decay times."""
    real_priority, priority_factor = submitter.real_priority, submitter.priority_factor
    if real_priority is None or priority_factor is None:
        return ["The accountant's record of it is not known, and so neither are its priority, floor and ceiling."]
    better_peers, half_life_seconds = context.list_better_priority_peers(submitter), context.config.half_life_seconds
    sentences = [
        f"Its effective priority is {format_number(real_priority * priority_factor)}: "
        f"a real priority of {format_number(real_priority)} times a factor of {format_number(priority_factor)}. "
        f"Lower is better, and among those with jobs in {format_group_label(group_name)} "
        f"it ranks {len(better_peers) + 1} of {len(context.list_group_peers(submitter)) + 1}."
    ]
    if recovery_seconds := submitter.compute_decay_seconds(MIN_REAL_PRIORITY, half_life_seconds):
        sentences.append(
            f"If it held nothing, its real priority would recover to {MIN_REAL_PRIORITY} "
            f"in {format_duration(recovery_seconds)}."
        )
    else:
        sentences.append("Its real priority is the best there is, so it has nothing to recover.")
    if better_peers:
        sentences.append(_describe_priority_decay(submitter, priority_factor, better_peers[0], half_life_seconds))
    return sentences


def _describe_priority_decay(
    submitter: Submitter, priority_factor: float, best_peer: Submitter, half_life_seconds: float
) -> str:
    """Return a sentence on when `submitter`, without usage, would reach the current priority of `best_peer`."""
    target_priority = (best_peer.effective_priority or 0.0) / priority_factor
    if target_priority < MIN_REAL_PRIORITY:
        return f"With its factor, it cannot reach the present priority of {best_peer.name} by waiting."
    decay_seconds = submitter.compute_decay_seconds(target_priority, half_life_seconds) or 0.0
    return f"It would reach the present priority of {best_peer.name} in {format_duration(decay_seconds)}."
