"""The rules of `userprio check`: mistakes in group names, knob names, quotas and the groups that jobs name."""

import math
import re
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from userprio.core.classad_values import to_number
from userprio.core.errors import format_suggestion
from userprio.core.groups import NICE_USER_GROUP, ROOT_GROUP, GroupTree, format_group_label, strip_domain
from userprio.core.jobs.accounts import Account
from userprio.core.negotiator.allocation import QuotaAssignment, assign_quotas
from userprio.core.negotiator.config import (
    DYNAMIC_QUOTA_PREFIX,
    STATIC_QUOTA_PREFIX,
    NegotiatorConfig,
    is_supported_knob,
    parse_group_knob,
    suggest_knob_name,
)
from userprio.core.text import format_number

_MAX_SUGGESTION_COUNT = 50
_EPSILON = 1e-9
_FRACTION_SUM_TOLERANCE = 0.01 + _EPSILON  # Accepts rounded thirds, such as 0.34 + 0.33 + 0.34.
_UNBOUNDED_POOL_SIZE = 1e13
_KNOB_SUFFIX_PATTERN = re.compile(r"[\w./]+", re.ASCII)
_INTEGER_PATTERN = re.compile(r"(?<![\w.])(\d+)(?![\w.])")


class Severity(StrEnum):
    """The values of the public key `severity`."""

    ERROR = "error"
    WARNING = "warning"


class Finding(NamedTuple):
    """One mistake and its remedy."""

    severity: Severity
    group: str | None
    knob: str | None
    """The knob to change."""
    message: str
    remedy: str
    location: str | None = None
    """The file and line, or the option, that set the knob."""


class _ChildQuotas(NamedTuple):
    """A parent's quota, and the nonzero configured quotas of its children by name."""

    parent_name: str
    parent_quota: QuotaAssignment
    static_quotas: dict[str, float]
    dynamic_quotas: dict[str, float]

    @property
    def parent_label(self) -> str:
        """The parent's name in a message."""
        return "the pool" if self.parent_name == ROOT_GROUP else self.parent_name


def collect_findings(
    config: NegotiatorConfig, pool_size: float | None, accounts: Iterable[Account] = ()
) -> list[Finding]:
    """Return all findings for `config` and the `accounts` of stored jobs. `pool_size` is None if unknown."""
    charged_accounts = sorted(
        (account for account in accounts if not account.uncharged_reason), key=Account.get_sort_key
    )
    config_findings = [
        *(Finding(Severity.ERROR, error.group, error.knob, error.message, error.remedy) for error in config.errors),
        *_check_group_names(config),
        *_check_unlisted_group_knobs(config),
        *_check_misspelled_knobs(config),
        *_check_quotas(config, pool_size),
        *_check_accounting_groups(config.tree, charged_accounts),
    ]
    return [
        *(_add_location(finding, config) for finding in config_findings),
        *_check_acct_group_attributes(charged_accounts),
    ]


def _add_location(finding: Finding, config: NegotiatorConfig) -> Finding:
    """Return `finding` with the location of its knob, or of GROUP_NAMES if that knob is unset."""
    return finding._replace(location=config.get_location(finding.knob or "") or config.get_location("GROUP_NAMES"))


def _suggest_similar_groups(tree: GroupTree, group_name: str, previous_finding_count: int) -> str:
    """Return a suggestion for `group_name`. The search is slow in a large tree, so later findings get none."""
    if previous_finding_count >= _MAX_SUGGESTION_COUNT:
        return ""
    return format_suggestion(group_name, tree.names[1:])


def _check_accounting_groups(tree: GroupTree, accounts: Iterable[Account]) -> Iterator[Finding]:
    """Report submitters whose AccountingGroup has no user part, or names a group that is not in `tree`."""
    account_by_submitter = {account.submitter: account for account in accounts if account.has_accounting_group}
    for submitter_index, (submitter, account) in enumerate(account_by_submitter.items()):
        accounting_group, requested_group = strip_domain(submitter), account.requested_group
        if tree.find_group(accounting_group):
            requested_group = accounting_group
            example = f"{requested_group}.{account.owner}"
            remedy = f"add a user after the group, as in {example}; accounting_group in a submit file does that"
        elif requested_group not in ("", NICE_USER_GROUP) and not tree.find_group(requested_group):
            suggestion = _suggest_similar_groups(tree, requested_group, submitter_index)
            remedy = f"add {requested_group} to GROUP_NAMES, or correct the jobs' accounting_group{suggestion}"
        else:
            continue
        charged_group = format_group_label(tree.resolve_submitter_group(submitter).name)
        message = f"jobs of {submitter} named {requested_group} but were charged to {charged_group}"
        yield Finding(Severity.WARNING, requested_group, "GROUP_NAMES", message, remedy)


def _check_acct_group_attributes(accounts: Iterable[Account]) -> Iterator[Finding]:
    """Report submitters whose jobs set only AcctGroup, which the negotiator ignores."""
    ungrouped_accounts = [account for account in accounts if account.acct_group and not account.has_accounting_group]
    for submitter, group in sorted({(account.submitter, account.acct_group) for account in ungrouped_accounts}):
        message = f"jobs of {submitter} have AcctGroup {group} but no AccountingGroup, so they are charged to no group"
        remedy = f"write accounting_group = {group} in the submit file, not +AcctGroup"
        yield Finding(Severity.WARNING, group, None, message, remedy)


def _is_valid_knob_suffix(group_name: str) -> bool:
    return _KNOB_SUFFIX_PATTERN.fullmatch(group_name) is not None


def _check_group_names(config: NegotiatorConfig) -> Iterator[Finding]:
    """Report an unset GROUP_NAMES, and names in it that lack a parent, repeat, or cannot be part of a knob name."""
    tree = config.tree
    if not config.get_text("GROUP_NAMES"):
        message = "GROUP_NAMES is not set, so there are no groups"
        remedy = "pass every file that the negotiator reads, or their directory, to --config"
        yield Finding(Severity.WARNING, None, "GROUP_NAMES", message, remedy)
    for group_name in tree.orphan_names:
        parent_name = group_name.rpartition(".")[0]
        message = f"the negotiator drops {group_name}, as its parent {parent_name} is not among the groups"
        yield Finding(Severity.ERROR, group_name, "GROUP_NAMES", message, f"add {parent_name} to GROUP_NAMES")
    for group_name in tree.duplicate_names:
        message = f"{group_name} is listed more than once; names ignore letter case"
        yield Finding(Severity.WARNING, group_name, "GROUP_NAMES", message, "remove the duplicate from GROUP_NAMES")
    for group_name in tree.names[1:]:
        if not _is_valid_knob_suffix(group_name):
            character_label = "a hyphen" if "-" in group_name else "a character"
            message = f"{group_name} has {character_label} that no knob's name may have, so it cannot be given a quota"
            remedy = "use only letters, digits, _ and dots; a comment needs a line of its own"
            yield Finding(Severity.WARNING, group_name, "GROUP_NAMES", message, remedy)


def _check_unlisted_group_knobs(config: NegotiatorConfig) -> list[Finding]:
    """Report per-group knobs whose group is not in GROUP_NAMES."""
    tree = config.tree
    listed_names = {name.lower() for name in (*tree.names, *tree.orphan_names)}
    findings: list[Finding] = []
    for knob in config.knobs:
        group_knob = parse_group_knob(knob)
        if group_knob is None or group_knob.group.lower() in listed_names:
            continue
        group_name = group_knob.group
        suggestion = _suggest_similar_groups(tree, group_name, len(findings))
        message = f"{knob} has no effect, as {group_name} is not in GROUP_NAMES"
        remedy = f"add {group_name} to GROUP_NAMES or remove the setting{suggestion}"
        findings.append(Finding(Severity.ERROR, group_name, knob, message, remedy))
    return findings


def _check_misspelled_knobs(config: NegotiatorConfig) -> Iterator[Finding]:
    """Report unsupported knobs whose name is similar to that of a group knob."""
    for knob in config.knobs:
        if not is_supported_knob(knob) and (suggested_knob := suggest_knob_name(knob)):
            group_knob = parse_group_knob(suggested_knob)
            group_name = group_knob.group if group_knob else None
            message = f"{knob} has no effect, as the negotiator has no such knob"
            yield Finding(Severity.WARNING, group_name, knob, message, f"did you mean {suggested_knob}?")


def _check_quotas(config: NegotiatorConfig, pool_size: float | None) -> Iterator[Finding]:
    """Report quotas that are missing, or whose effective value differs from the configured one."""
    quotas = assign_quotas(config, pool_size or _UNBOUNDED_POOL_SIZE)
    for group_name, child_names in config.tree.child_names_by_group.items():
        if group_name != ROOT_GROUP:
            yield from _check_group_quota(config, group_name)
        if child_names:
            child_quotas = _collect_child_quotas(config, group_name, quotas[group_name])
            yield from _check_dynamic_quotas(config, child_quotas)
            yield from _check_oversubscription(config, child_quotas)
            yield from _check_dynamic_quota_starvation(config, child_quotas, pool_size)


def _check_group_quota(config: NegotiatorConfig, group_name: str) -> Iterator[Finding]:
    """Report a group with both kinds of quota, with neither, or with an integer division that evaluates to 0."""
    static_knob, dynamic_knob = STATIC_QUOTA_PREFIX + group_name, DYNAMIC_QUOTA_PREFIX + group_name
    group_config = config.groups[group_name]
    if group_config.is_static and config.get_text(dynamic_knob):
        message = f"{group_name} has both a static and a dynamic quota, and {dynamic_knob} is ignored"
        yield Finding(Severity.WARNING, group_name, dynamic_knob, message, "remove one of the two")
    if group_config.config_quota:
        return
    quota_knob = config.get_quota_knob(group_name)
    expression = config.get_text(quota_knob)
    if not expression and _is_valid_knob_suffix(group_name):
        message = f"{group_name} has no quota, so it and its subgroups run only on surplus that nobody else wants"
        remedy = f"set {static_knob} or {dynamic_knob}; write 0 if that is meant"
        yield Finding(Severity.WARNING, group_name, static_knob, message, remedy)
    if "/" in expression and config.evaluate_knob(quota_knob) == 0:
        float_expression = _INTEGER_PATTERN.sub(r"\1.0", expression)
        if to_number(config.evaluate(float_expression, {})):
            message = f"{quota_knob} is {expression}, which is integer division and evaluates to 0"
            yield Finding(Severity.ERROR, group_name, quota_knob, message, f"write {float_expression}")


def _collect_child_quotas(config: NegotiatorConfig, parent_name: str, parent_quota: QuotaAssignment) -> _ChildQuotas:
    child_quotas = _ChildQuotas(parent_name, parent_quota, {}, {})
    for child_name in config.tree.child_names_by_group[parent_name]:
        child_config = config.groups[child_name]
        if child_config.config_quota:
            quota_by_group = child_quotas.static_quotas if child_config.is_static else child_quotas.dynamic_quotas
            quota_by_group[child_name] = child_config.config_quota
    return child_quotas


def _find_largest_group(quota_by_group: dict[str, float]) -> str:
    return max(quota_by_group, key=quota_by_group.__getitem__)


def _check_dynamic_quotas(config: NegotiatorConfig, child_quotas: _ChildQuotas) -> Iterator[Finding]:
    """Report fractions whose sum exceeds 1, or whose parent has zero quota."""
    parent_name, dynamic_quotas = child_quotas.parent_name, child_quotas.dynamic_quotas
    fraction_sum = sum(dynamic_quotas.values())
    if fraction_sum > 1 + _FRACTION_SUM_TOLERANCE:
        message = f"the fractions under {child_quotas.parent_label} add up to {fraction_sum:g}, so each is scaled down"
        knob = DYNAMIC_QUOTA_PREFIX + _find_largest_group(dynamic_quotas)
        yield Finding(Severity.WARNING, parent_name, knob, message, "make them add up to 1 at most")
    if dynamic_quotas and parent_name != ROOT_GROUP and not config.groups[parent_name].config_quota:
        message = f"the fractions under {parent_name} give 0 slots, as its own quota is 0"
        knob = DYNAMIC_QUOTA_PREFIX + next(iter(dynamic_quotas))
        yield Finding(Severity.WARNING, parent_name, knob, message, f"give {parent_name} a quota")


def _check_oversubscription(config: NegotiatorConfig, child_quotas: _ChildQuotas) -> Iterator[Finding]:
    """Report static quotas whose sum exceeds the parent's subtree quota."""
    static_total, subtree_quota = sum(child_quotas.static_quotas.values()), child_quotas.parent_quota.subtree_quota
    if static_total <= subtree_quota * (1 + _EPSILON):
        return
    is_oversubscribed = config.allows_oversubscription and subtree_quota > 0
    consequence = "they cannot all be met" if is_oversubscribed else "they are scaled down"
    message = (
        f"the static quotas under {child_quotas.parent_label} add up to {format_number(static_total)}, "
        f"more than its {format_number(subtree_quota)}, so {consequence}"
    )
    remedy = "lower them"
    if child_quotas.parent_name != ROOT_GROUP:
        remedy += f", or raise the quota of {child_quotas.parent_name}"
    knob = STATIC_QUOTA_PREFIX + _find_largest_group(child_quotas.static_quotas)
    yield Finding(Severity.WARNING, child_quotas.parent_name, knob, message, remedy)


def _check_dynamic_quota_starvation(
    config: NegotiatorConfig, child_quotas: _ChildQuotas, pool_size: float | None
) -> Iterator[Finding]:
    """Report dynamic quotas that are 0 because their static siblings take the parent's entire quota.

    If `pool_size` is None, also report the pool size at or below which that would happen.
    """
    parent_name, parent_quota, static_quotas, dynamic_quotas = child_quotas
    if not (static_quotas and dynamic_quotas and parent_quota.subtree_quota):
        return
    knob = STATIC_QUOTA_PREFIX + _find_largest_group(static_quotas)
    static_group_list = ", ".join(static_quotas)
    remedy = f"make {knob} a dynamic quota too, or lower it"
    if parent_quota.dynamic_quota_base <= 0:
        cause = (
            f"the static quota of {static_group_list} takes all {format_number(parent_quota.subtree_quota)} "
            f"of {child_quotas.parent_label} first"
        )
        for group_name in dynamic_quotas:
            yield Finding(Severity.ERROR, group_name, knob, f"{group_name} gets no quota: {cause}", remedy)
        return
    if pool_size is not None or parent_name == ROOT_GROUP:
        return
    if threshold_pool_size := _compute_pool_size_for_quota(config, parent_name, sum(static_quotas.values())):
        cause = f"the static quota of {static_group_list} is taken from {parent_name} first"
        remedy += "; --pool-size tells whether yours is affected"
        for group_name in dynamic_quotas:
            message = f"{group_name} gets no quota in a pool of {threshold_pool_size:,} slots or fewer: {cause}"
            yield Finding(Severity.WARNING, group_name, knob, message, remedy)


def _compute_pool_size_for_quota(config: NegotiatorConfig, group_name: str, target_quota: float) -> int | None:
    """Return the largest pool size at which the subtree quota of `group_name` is at most `target_quota`.

    Return None if the group or an ancestor has a static quota, so that the pool size has no effect.
    """
    required_slots = target_quota
    for group in reversed(config.tree.resolve_group(group_name).path[1:]):
        group_config = config.groups[group.name]
        if group_config.is_static:
            return None
        sibling_configs = [config.groups[sibling.name] for sibling in group.parent.children]
        dynamic_total = sum(sibling.config_quota for sibling in sibling_configs if not sibling.is_static)
        static_total = sum(sibling.config_quota for sibling in sibling_configs if sibling.is_static)
        required_slots = required_slots * max(1.0, dynamic_total) / group_config.config_quota + static_total
    return math.floor(required_slots + _EPSILON)
