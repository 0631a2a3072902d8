"""`quotas --explain`: how the allocation of a group, submitter or user is derived, and what limits it."""

from typing import NamedTuple

from userprio.commands.quotas.derivation import (
    EPSILON,
    AllocationContext,
    explain_own_quota,
    explain_subtree_quota,
    explain_surplus,
    format_largest_amounts,
)
from userprio.commands.quotas.limiting_factors import (
    add_subgroup_hint,
    build_ceiling_factor,
    describe_submitter,
    find_group_limiting_factor,
    find_intended_group,
    find_submitter_limiting_factor,
)
from userprio.commands.quotas.pool_state import PoolState
from userprio.core.accountant.snapshot import MIN_REAL_PRIORITY
from userprio.core.errors import CallError, format_suggestion
from userprio.core.groups import (
    GroupNode,
    GroupTree,
    format_group_label,
    parse_group_prefix,
    strip_domain,
    strip_group_prefix,
)
from userprio.core.negotiator.allocation import Allocation
from userprio.core.negotiator.pool import Submitter, apply_submitter_demand
from userprio.core.periods import HOUR
from userprio.core.text import format_list, format_number

_UNKNOWN_DEMAND_MESSAGE = "Its demand is not known; give one with --demand."


class ExplanationOutput(NamedTuple):
    """The notes and facts that `--explain` adds to the report."""

    sentences: list[str]
    facts: dict[str, object]


class _Explanation(NamedTuple):
    """The explanation of one group or submitter. Its last sentences name the limiting factor."""

    group_name: str
    limited_by: str | None
    """One of the values that docs/explain.md lists; None if demand is unknown."""
    knob: str | None
    """The knob that would raise the limit, if there is one."""
    sentences: list[str]


def build_explanation_output(allocation: Allocation, state: PoolState, name: str) -> ExplanationOutput:
    """Explain the group `name` or, if there is no such group, the submitter or user `name`."""
    if not name.strip():
        raise CallError(f"--explain takes a group, submitter or user name, such as physics; got {name!r}")
    tree = allocation.config.tree
    submitters = apply_submitter_demand(state.submitters, tree, state.demand, state.in_use)
    is_observed = state.is_observed and state.in_use is not None and state.pool_size is not None
    context = AllocationContext(allocation, submitters, state.demand is not None, is_observed, state.unavailable_size)
    if group := tree.find_group(name):
        explanation = _explain_group(context, group)
        return ExplanationOutput(explanation.sentences, {"explanation": _build_explanation_facts(explanation)})
    matching_submitters = _resolve_submitter_name(context, name)
    explanation = _explain_submitters(context, matching_submitters)
    facts: dict[str, object] = {
        "explanation": _build_explanation_facts(explanation),
        "submitters": [_build_submitter_facts(context, submitter) for submitter in matching_submitters],
    }
    return ExplanationOutput(explanation.sentences, facts)


def _explain_group(context: AllocationContext, group: GroupNode) -> _Explanation:
    """Explain the quota of `group` from the root down, then its surplus, and then its limiting factor."""
    allocation = context.allocation
    sentences = [explain_subtree_quota(allocation, path_group) for path_group in group.path]
    if group.children:
        sentences.append(explain_own_quota(allocation, group))
    if not context.is_demand_known:
        return _Explanation(group.name, None, None, [*sentences, _UNKNOWN_DEMAND_MESSAGE])
    sentences += explain_surplus(allocation, group)
    sentences += _describe_ceilings(context, group.name)
    idle_slots_by_subgroup = _compute_subgroup_idle_slots(context, group)
    if idle_slots_by_subgroup:
        idle_slots_text = format_largest_amounts(idle_slots_by_subgroup)
        sentences.append(f"Demand that waits in its subgroups has causes of its own: {idle_slots_text}.")
    sentences += _describe_misspelled_submitters(context, group.name)
    sentences += _describe_excess_usage(context, group.name)
    factor = find_group_limiting_factor(context, group)
    if idle_slots_by_subgroup and factor.limited_by == "demand":
        factor = add_subgroup_hint(factor, idle_slots_by_subgroup)
    return _Explanation(group.name, factor.limited_by, factor.setting, [*sentences, *factor.sentences])


def _explain_submitters(context: AllocationContext, submitters: list[Submitter]) -> _Explanation:
    """Explain each of `submitters`. The one with the most idle slots is last, and gives the limiting factor."""
    sorted_submitters = sorted(submitters, key=lambda submitter: (submitter.idle_slots, submitter.is_active))
    *other_explanations, main_explanation = [_explain_submitter(context, submitter) for submitter in sorted_submitters]
    leading_lines = [line for explanation in other_explanations for line in (*explanation.sentences, "")]
    return main_explanation._replace(sentences=[*leading_lines, *main_explanation.sentences])


def _explain_submitter(context: AllocationContext, submitter: Submitter) -> _Explanation:
    """Explain `submitter`. If demand is unknown, only a ceiling can be identified as its limiting factor."""
    group = context.get_group(submitter)
    sentences = describe_submitter(context, submitter)
    if context.is_demand_known:
        sentences += _describe_excess_usage(context, group.name)
        factor = find_submitter_limiting_factor(context, submitter)
    elif submitter.is_at_ceiling:
        factor = build_ceiling_factor([submitter])
    else:
        return _Explanation(group.name, None, None, [*sentences, _UNKNOWN_DEMAND_MESSAGE])
    return _Explanation(group.name, factor.limited_by, factor.setting, [*sentences, *factor.sentences])


def _describe_ceilings(context: AllocationContext, group_name: str) -> list[str]:
    """Return a sentence on the submitters of `group_name` that a ceiling limits, if there are any."""
    submitters = context.get_submitters(group_name)
    excess_by_submitter = {submitter.name: submitter.requested_above_ceiling for submitter in submitters}
    if excess_text := format_largest_amounts(excess_by_submitter):
        return [f"Some of its demand lies above a ceiling, and cannot be served: {excess_text}."]
    capped_names = [
        submitter.name for submitter in submitters if submitter.requested is None and submitter.is_at_ceiling
    ]
    if capped_names:
        names_text = format_list(capped_names)
        return [f"It is not known whose jobs wait. Those of {names_text} would be stopped by a ceiling."]
    return []


def _compute_subgroup_idle_slots(context: AllocationContext, group: GroupNode) -> dict[str, float]:
    """Return the slots that idle jobs request in each descendant of `group` that has any."""
    subgroups = context.config.tree.list_depth_first(group)[1:]
    idle_slots_by_subgroup = {subgroup.name: context.compute_idle_slots(subgroup.name) for subgroup in subgroups}
    return {name: idle_slots for name, idle_slots in idle_slots_by_subgroup.items() if idle_slots > EPSILON}


def _describe_misspelled_submitters(context: AllocationContext, group_name: str) -> list[str]:
    """Return a sentence on the active submitters whose prefix may be a typo for `group_name`, if there are any."""
    tree = context.config.tree
    active_names = (submitter.name for submitter in context.submitters if submitter.is_active)
    if misspelled_names := [name for name in active_names if find_intended_group(tree, name) == group_name]:
        return [f"These are charged elsewhere, but may have misspelt its name: {format_list(misspelled_names)}."]
    return []


def _describe_excess_usage(context: AllocationContext, group_name: str) -> list[str]:
    """Return sentences on the groups that use more than their allocation, which does not preempt their claims."""
    excess_by_group, sentences = context.compute_excess_usage(), []
    if group_name in excess_by_group:
        excess_text = format_number(excess_by_group.pop(group_name))
        group_label = format_group_label(group_name)
        sentences.append(f"{group_label} holds {excess_text} more than it is allocated, until its claims end.")
    if excess_by_group:
        excess_text = format_largest_amounts(excess_by_group, len(excess_by_group))
        sentences.append(f"Other groups hold more than they are allocated: {excess_text}.")
    return sentences


def _resolve_submitter_name(context: AllocationContext, name: str) -> list[Submitter]:
    """Return the submitters that `name` matches; only the active ones, if any is. Raise `CallError` if none does."""
    tree = context.config.tree
    matches = [submitter for submitter in context.submitters if submitter.name == name]
    if not matches:
        matches = [submitter for submitter in context.submitters if _matches_name(tree, submitter.name, name)]
    if not matches:
        hint = _format_name_suggestion(context, name)
        raise CallError(f"--explain: there is no group {name}, and no submitter or user of that name{hint}")
    return [submitter for submitter in matches if submitter.is_active] or matches


def _matches_name(tree: GroupTree, submitter_name: str, name: str) -> bool:
    """Return whether `name` is a variant of `submitter_name`, in any letter case."""
    return any(variant.lower() == name.lower() for variant in _list_name_variants(tree, submitter_name))


def _list_name_variants(tree: GroupTree, submitter_name: str) -> list[str]:
    """Return `submitter_name`, its user name and its last component, each with and without the domain."""
    user_name = strip_group_prefix(submitter_name, tree.resolve_submitter_group(submitter_name).name)
    last_component = submitter_name.removeprefix(parse_group_prefix(submitter_name) + ".")
    qualified_names = [submitter_name, user_name, last_component]
    return [*qualified_names, *map(strip_domain, qualified_names)]


def _has_same_name_format(candidate: str, name: str) -> bool:
    """Return whether `candidate` has a domain if and only if `name` has one, and dots only if `name` has any."""
    if ("@" in candidate) != ("@" in name):
        return False
    return "." in name or "." not in candidate


def _format_name_suggestion(context: AllocationContext, name: str) -> str:
    """Return the end of an error message that suggests groups, or submitter names in the format of `name`."""
    tree = context.config.tree
    variants = {variant for submitter in context.submitters for variant in _list_name_variants(tree, submitter.name)}
    candidates = sorted(variant for variant in variants if _has_same_name_format(variant, name))
    if hint := format_suggestion(name, [*candidates, *tree.names[1:]]):
        return hint
    if not context.submitters:
        return f"; no submitters are known here, so give a group, such as {tree.names[-1]}, or use --pool"
    return f"; give a name such as {tree.names[-1]} or {context.submitters[0].name}"


def _build_explanation_facts(explanation: _Explanation) -> dict[str, object]:
    """Return `explanation` under its public keys."""
    return {
        "group": explanation.group_name,
        "limited_by": explanation.limited_by,
        "setting": explanation.knob,
        "sentences": explanation.sentences,
    }


def _build_submitter_facts(context: AllocationContext, submitter: Submitter) -> dict[str, object]:
    """Return the priority, rank, limits and demand of `submitter` under their public keys."""
    recovery_seconds = submitter.compute_decay_seconds(MIN_REAL_PRIORITY, context.config.half_life_seconds)
    rank = None
    if submitter.effective_priority is not None:
        rank = len(context.list_better_priority_peers(submitter)) + 1
    return {
        "submitter": submitter.name,
        "group": context.get_group(submitter).name,
        "effective_priority": submitter.effective_priority,
        "real_priority": submitter.real_priority,
        "factor": submitter.priority_factor,
        "rank": rank,
        "floor": submitter.floor or None,
        "ceiling": submitter.ceiling,
        "requested": submitter.requested,
        "in_use": submitter.in_use,
        "recovery_hours": None if recovery_seconds is None else recovery_seconds / HOUR,
    }
