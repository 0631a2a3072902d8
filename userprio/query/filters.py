"""Selection of the usage and groups that a report includes, and assignment of usage to group keys."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from userprio.core.arguments import normalize_names
from userprio.core.arrays import Floats, Ints
from userprio.core.classad_values import (
    CLASSAD_ERROR,
    ClassAdValue,
    format_classad_value,
    is_classad_true,
    to_json_value,
    to_number,
)
from userprio.core.errors import CallError
from userprio.core.group_mapping import BillingInterval, GroupMapping
from userprio.core.groups import ROOT_GROUP, GroupNode, GroupTree, strip_domain
from userprio.core.jobs.accounts import FLOCKED_OUT_REASON, Account, KeptAttributes
from userprio.query.aggregation import GROUP_DIMENSION, NOT_KEPT_LABEL, GroupKeyIndex, KeyComponent
from userprio.query.context import SelectionOptions, StringListArgument
from userprio.query.job_expressions import JobExpressionEvaluator
from userprio.query.site_checks import suggest_user
from userprio.query.vectorization import (
    AccountAttributeFunction,
    VectorizedAccountFunction,
    vectorize_by_account,
    vectorize_by_attributes,
)
from userprio.store.registry import IdLookup, load_kept_attribute_names

BUILTIN_DIMENSIONS = (GROUP_DIMENSION, "submitter", "user", "owner", "schedd", "reason")
FILTERED_OUT = -1
"""The key id of usage that the filter excludes."""
FLOCKED_OUT = -2
"""The key id of usage that matches the filter, but ran in another pool."""
_MAX_SCALE_FACTOR = 1e12
_INVALID_SCALE_FACTOR = -1
_GROUP_MAPPING_CACHE_SIZE = 16
_COMPONENT_CACHE_SIZE = 2**16

type _KeyComponents = dict[str, KeyComponent]
"""Components of a group key, by dimension."""


class UnknownGroupError(CallError):
    """`--group` names a group that is not in the report's tree."""

    def __init__(self, group_name: str, message: str) -> None:
        super().__init__(message)
        self.group_name = group_name


class _EvaluationResult(NamedTuple):
    is_selected: bool | None
    """None if `--where` references an attribute that was not kept."""
    key_components: _KeyComponents


class UsageFilter(NamedTuple):
    """The options that select, group and scale usage."""

    dimensions: Sequence[str] = ()
    constraints: Sequence[str] = ()
    group_names: Sequence[str] = ()
    user_names: Sequence[str] = ()
    max_depth: int | None = None
    is_uncharged: bool = False
    scale_expression: str | None = None

    @classmethod
    def from_options(cls, options: SelectionOptions, dimensions: StringListArgument) -> UsageFilter:
        """Return the filter that `options` specify, with usage grouped by `dimensions`."""
        scale_expression = options.get("scale")
        return cls(
            _deduplicate_names(dimensions),
            _deduplicate_names(options.get("where")),
            _deduplicate_names(options.get("group")),
            _deduplicate_names(options.get("user")),
            options.get("depth"),
            options.get("uncharged", False),
            None if scale_expression is None else str(scale_expression),
        )

    @property
    def option_by_expression(self) -> dict[str, str]:
        """Each ClassAd expression of the filter, with the name of its option for error messages."""
        option_names = dict.fromkeys(self.constraints, "--where")
        option_names |= {dimension: "--by" for dimension in self.dimensions if dimension not in BUILTIN_DIMENSIONS}
        if self.scale_expression:
            option_names[self.scale_expression] = "--scale"
        return option_names


class UsageSelector:
    """Applies a `UsageFilter`: maps each pair of an account and its kept attributes to a key id and a scale factor."""

    def __init__(self, usage_filter: UsageFilter, tree: GroupTree, id_lookup: IdLookup) -> None:
        self.usage_filter, self.tree, self._id_lookup = usage_filter, tree, id_lookup
        self.key_index = GroupKeyIndex()
        self.evaluator = JobExpressionEvaluator(
            usage_filter.option_by_expression, load_kept_attribute_names(id_lookup.connection), BUILTIN_DIMENSIONS
        )
        self.unscaled_slot_ms = 0.0
        """The slot time that was excluded because `--scale` gave no valid factor for it."""
        displayed_groups = set(list_displayed_groups(tree, usage_filter.group_names, usage_filter.max_depth))
        self._displayed_ancestor_by_group = {
            group.name.lower(): next(node.name for node in group.iter_path_reverse() if node in displayed_groups)
            for group in list_displayed_groups(tree, usage_filter.group_names, None)
        }
        """For the lowercase name of each selected group, the group whose row includes its usage."""
        self._get_key_id_function = functools.lru_cache(_GROUP_MAPPING_CACHE_SIZE)(
            lambda group_mapping: self._vectorize_function(functools.partial(self.compute_key_id, group_mapping))
        )
        # An account recurs with many attribute sets, and an attribute set with many accounts.
        self._get_account_components = functools.lru_cache(_COMPONENT_CACHE_SIZE)(self._build_account_components)
        self._evaluate_cached = functools.lru_cache(_COMPONENT_CACHE_SIZE)(self._evaluate_expressions)

    def compute_key_ids(self, group_mapping: GroupMapping, account_ids: Floats, attribute_set_ids: Floats) -> Ints:
        """Return `compute_key_id` for each pair of `account_ids` and `attribute_set_ids`."""
        key_ids: Ints = self._get_key_id_function(group_mapping)(account_ids, attribute_set_ids).astype(np.int64)
        return key_ids

    def compute_key_id(self, group_mapping: GroupMapping, account: Account, kept_attributes: KeptAttributes) -> int:
        """Return the key id of the jobs of `account` with `kept_attributes`, or `FILTERED_OUT` or `FLOCKED_OUT`."""
        account_components = self._get_account_components(group_mapping, account)
        if account_components is None:
            return FILTERED_OUT
        referenced_account = account if self.evaluator.has_account_reference else None
        is_selected, expression_components = self._evaluate_cached(referenced_account, kept_attributes)
        if is_selected is False:
            return FILTERED_OUT
        if account.uncharged_reason == FLOCKED_OUT_REASON and not self.usage_filter.is_uncharged:
            return FLOCKED_OUT
        if is_selected is None:
            return self.key_index.intern_not_kept_key(len(self.usage_filter.dimensions))
        components = account_components | expression_components
        return self.key_index.intern_key(tuple(map(components.__getitem__, self.usage_filter.dimensions)))

    def compute_scale_factors(self, account_ids: Floats, attribute_set_ids: Floats, slot_ms: Floats) -> Floats:
        """Return the `--scale` factor of each row. An invalid one is 0, and adds `slot_ms` to `unscaled_slot_ms`."""
        factors = self._scale_factor_function(account_ids, attribute_set_ids)
        self.unscaled_slot_ms += slot_ms[factors == _INVALID_SCALE_FACTOR].sum()
        return factors.clip(min=0)

    def find_candidate_account_ids(self, billing_intervals: Sequence[BillingInterval]) -> list[int] | None:
        """Return the accounts that match `--group` and `--user` in `billing_intervals`; None if neither is set."""
        if not (self.usage_filter.group_names or self.usage_filter.user_names):
            return None
        group_mappings = {interval.group_mapping for interval in billing_intervals}
        return [
            account_id
            for account_id, account in self._id_lookup.accounts.items()
            if any(self._matches_account(group_mapping, account) for group_mapping in group_mappings)
        ]

    def validate_users(
        self, billing_intervals: Sequence[BillingInterval], extra_accounts: Iterable[Account] = ()
    ) -> None:
        """Raise `CallError` for a `--user` that matches neither a stored account nor one of `extra_accounts`."""
        if not self.usage_filter.user_names:
            return
        accounts = [*self._id_lookup.accounts.values(), *extra_accounts]
        group_mappings = {interval.group_mapping for interval in billing_intervals}
        known_names = {
            name
            for group_mapping in group_mappings
            for account in accounts
            for name in _get_user_aliases(group_mapping, account)
        }
        for user_name in self.usage_filter.user_names:
            if user_name not in known_names:
                raise CallError(f"--user: unknown user {user_name!r}{suggest_user(user_name, known_names)}")

    @functools.cached_property
    def _scale_factor_function(self) -> VectorizedAccountFunction:
        return self._vectorize_function(self._compute_scale_factor)

    def _vectorize_function(self, function: AccountAttributeFunction) -> VectorizedAccountFunction:
        usage_filter = self.usage_filter
        if not self.evaluator.required_attributes:
            return vectorize_by_account(function, self._id_lookup)
        has_builtin_dimension = not set(usage_filter.dimensions).isdisjoint(BUILTIN_DIMENSIONS)
        has_account_filter = bool(usage_filter.group_names or usage_filter.user_names)
        is_account_specific = has_builtin_dimension or has_account_filter or self.evaluator.has_account_reference
        return vectorize_by_attributes(function, self._id_lookup, is_account_specific)

    def _compute_scale_factor(self, account: Account, kept_attributes: KeptAttributes) -> float:
        factor = to_number(self.evaluator.evaluate(account, kept_attributes)[self.usage_filter.scale_expression or ""])
        if factor is None or not 0 <= factor <= _MAX_SCALE_FACTOR:
            return _INVALID_SCALE_FACTOR
        return factor

    def _build_account_components(self, group_mapping: GroupMapping, account: Account) -> _KeyComponents | None:
        """Return the key components of the built-in dimensions, or None if the filter excludes `account`.

        A flocked-out account is not excluded for being uncharged, because a note reports its hours.
        """
        has_selected_charge_status = bool(account.uncharged_reason) == self.usage_filter.is_uncharged
        is_flocked_out = account.uncharged_reason == FLOCKED_OUT_REASON
        if not (has_selected_charge_status or is_flocked_out) or not self._matches_account(group_mapping, account):
            return None
        return {
            dimension: self._build_builtin_component(dimension, group_mapping, account)
            for dimension in self.usage_filter.dimensions
            if dimension in BUILTIN_DIMENSIONS
        }

    def _build_builtin_component(self, dimension: str, group_mapping: GroupMapping, account: Account) -> KeyComponent:
        match dimension:
            case "group":
                group_name = group_mapping.resolve_account_group(account)
                text = self._displayed_ancestor_by_group.get(group_name.lower(), ROOT_GROUP)
            case "submitter":
                text = account.get_accountant_name(group_mapping.config.accounting_domain)
            case "user":
                text = group_mapping.resolve_user(account)
            case "reason":
                text = account.uncharged_reason
            case _:
                text = getattr(account, dimension)
        return text, text

    def _evaluate_expressions(self, account: Account | None, kept_attributes: KeptAttributes) -> _EvaluationResult:
        values = self.evaluator.evaluate(account, kept_attributes)
        components = {
            dimension: _build_key_component(values[dimension])
            for dimension in self.usage_filter.dimensions
            if dimension not in BUILTIN_DIMENSIONS
        }
        constraint_values = [values[constraint] for constraint in self.usage_filter.constraints]
        if any(value is not None and not is_classad_true(value) for value in constraint_values):
            return _EvaluationResult(False, components)
        if None in constraint_values:
            return _EvaluationResult(None, components)
        return _EvaluationResult(True, components)

    def _matches_account(self, group_mapping: GroupMapping, account: Account) -> bool:
        """Return whether `account` matches `--group` and `--user`."""
        group_names, user_names = self.usage_filter.group_names, self.usage_filter.user_names
        if (
            group_names
            and group_mapping.resolve_account_group(account).lower() not in self._displayed_ancestor_by_group
        ):
            return False
        return not user_names or not _get_user_aliases(group_mapping, account).isdisjoint(user_names)


def resolve_selected_groups(tree: GroupTree, group_names: Sequence[str]) -> list[GroupNode]:
    """Return the groups of `group_names`, omitting descendants of another. The root does not include its subtree."""
    groups = list(dict.fromkeys(_resolve_group(tree, group_name) for group_name in group_names))
    subtree_roots = {group for group in groups if group.parent}
    return [group for group in groups if subtree_roots.isdisjoint(group.ancestors)]


def list_displayed_groups(tree: GroupTree, group_names: Sequence[str], max_depth: int | None) -> list[GroupNode]:
    """Return the subtrees of `group_names` (default: all groups) down to `max_depth`, in depth-first order."""
    if not group_names:
        return tree.list_depth_first(None, max_depth)
    displayed_groups: list[GroupNode] = []
    for group in resolve_selected_groups(tree, group_names):
        displayed_groups += tree.list_depth_first(group, max_depth) if group.parent else [group]
    return displayed_groups


def _resolve_group(tree: GroupTree, group_name: str) -> GroupNode:
    try:
        return tree.resolve_group(group_name)
    except CallError as error:
        raise UnknownGroupError(group_name, str(error)) from None


def _deduplicate_names(argument: StringListArgument) -> list[str]:
    return list(dict.fromkeys(normalize_names(argument or ())))


def _get_user_aliases(group_mapping: GroupMapping, account: Account) -> set[str]:
    """Return the user and the submitter of `account` as reports show them, with and without the domain."""
    names = [group_mapping.resolve_user(account), account.get_accountant_name(group_mapping.config.accounting_domain)]
    return {*names, *map(strip_domain, names)}


def _build_key_component(value: ClassAdValue | None) -> KeyComponent:
    if value is None:
        return NOT_KEPT_LABEL, NOT_KEPT_LABEL
    if value == CLASSAD_ERROR:
        return format_classad_value(value), "(error)"
    return format_classad_value(value), to_json_value(value)
