"""Keeps the caches that the SQL views read consistent with the jobs, the configurations and the site file.

Finding that nothing changed loads neither numpy nor the site file's parser.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from userprio.core.groups import GroupTree, add_ancestor_groups, infer_group_tree
from userprio.core.jobs.accounts import Account
from userprio.core.periods import ALL_TIME, merge_periods
from userprio.core.site import DateRange
from userprio.store.daily_totals import load_daily_usage_inputs, load_stale_usage
from userprio.store.database import Connection
from userprio.store.negotiators import (
    NegotiatorScope,
    load_group_tree_changes,
    load_knobs_by_id,
    load_negotiator_names,
    load_stored_configs,
    resolve_negotiator,
)
from userprio.store.registry import (
    IdLookup,
    compute_json_digest,
    compute_membership_inputs,
    load_membership_inputs,
    save_memberships,
    save_unweighted_periods,
)
from userprio.store.site import compute_site_digest, load_stored_site
lazy from userprio.condor.expressions import evaluate_expression
lazy from userprio.core.group_mapping import GroupMapping
lazy from userprio.core.negotiator.config import NegotiatorConfig
lazy from userprio.query.config_history import load_config_history
lazy from userprio.query.daily_usage import update_daily_totals


class _GroupDefinition(NamedTuple):
    """The source of the group tree: the newest configuration, or else the group names in the newest snapshot."""

    knobs: Mapping[str, str] | None = None
    reported_group_names: list[str] | None = None


class _GroupHistory(NamedTuple):
    """The stored sources of the group tree. With no `changes`, the tree is inferred from the jobs."""

    newest_definition: _GroupDefinition
    changes: list[tuple[int, object]]
    """The time and the new value of each change to the grouping knobs, or else to the snapshots' group names."""


def refresh_view_caches(connection: Connection, get_id_lookup: Callable[[], IdLookup]) -> None:
    """Update the stale parts of the views' caches, under the negotiator whose name sorts first.

    `get_id_lookup` is called only if an update is necessary.
    """
    negotiator = resolve_negotiator(connection, min(load_negotiator_names(connection), default=None))
    group_history, site_digest = _load_group_history(negotiator), compute_site_digest(connection)
    _refresh_memberships(connection, group_history.newest_definition, site_digest, get_id_lookup)

    settings_digest = compute_json_digest([site_digest, group_history.changes])
    old_inputs, stale_usage = load_daily_usage_inputs(connection), load_stale_usage(connection)
    has_new_settings = settings_digest != old_inputs.settings_digest
    if has_new_settings:
        config_history = load_config_history(negotiator, ALL_TIME, should_infer_tree=False)
        unweighted_periods = [interval.period for interval in config_history if not interval.config.uses_slot_weights]
        save_unweighted_periods(connection, merge_periods(unweighted_periods))
    if has_new_settings or stale_usage.periods:
        update_daily_totals(
            negotiator,
            get_id_lookup(),
            old_inputs,
            stale_usage,
            settings_digest=settings_digest,
            is_tree_inferred=not group_history.changes,
        )


def _refresh_memberships(
    connection: Connection,
    definition: _GroupDefinition,
    site_digest: str,
    get_id_lookup: Callable[[], IdLookup],
) -> None:
    """Store the submitter name and group of each new account, or of all accounts if the groups may have changed."""
    old_inputs = load_membership_inputs(connection)
    new_inputs = compute_membership_inputs(connection, [definition, site_digest])
    has_same_config = new_inputs.config_digest == old_inputs.config_digest
    if has_same_config and new_inputs.max_account_id == old_inputs.max_account_id:
        return

    accounts, tree = get_id_lookup().accounts, None
    if definition.knobs is None:
        tree = _build_unconfigured_tree(definition.reported_group_names, accounts.values())
    config = NegotiatorConfig(definition.knobs or {}, evaluate_expression, tree=tree)
    new_inputs = new_inputs._replace(group_names_digest=compute_json_digest(config.tree.names))
    if has_same_config and new_inputs.group_names_digest == old_inputs.group_names_digest:
        accounts = {
            account_id: account for account_id, account in accounts.items() if account_id > old_inputs.max_account_id
        }
    undated_moves = [move for move in load_stored_site(connection).moves if move.date_range == DateRange()]
    group_mapping = GroupMapping(config, undated_moves)
    memberships = {
        account_id: (
            account.get_accountant_name(config.accounting_domain),
            group_mapping.resolve_account_group(account),
        )
        for account_id, account in accounts.items()
    }
    save_memberships(connection, new_inputs, memberships)


def _load_group_history(negotiator: NegotiatorScope) -> _GroupHistory:
    """Return the history of the configurations of `negotiator`, or else that of its snapshots."""
    definition, entries = _GroupDefinition(), list[tuple[int, object]]()
    if configs := load_stored_configs(negotiator):
        knobs_by_id = load_knobs_by_id(negotiator.connection, (config.grouping_knobs_id for config in configs))
        definition = _GroupDefinition(knobs=knobs_by_id[configs[-1].grouping_knobs_id])
        entries = [(config.start_time, knobs_by_id[config.grouping_knobs_id]) for config in configs]
    elif tree_changes := load_group_tree_changes(negotiator):
        _, newest_group_names, _ = tree_changes[-1]
        definition = _GroupDefinition(reported_group_names=newest_group_names)
        entries = [(timestamp, group_names) for timestamp, group_names, _ in tree_changes]
    return _GroupHistory(definition, [next(run) for _, run in itertools.groupby(entries, lambda entry: entry[1])])


def _build_unconfigured_tree(reported_group_names: list[str] | None, accounts: Iterable[Account]) -> GroupTree:
    """Return the tree of `reported_group_names`, or else of the groups that `accounts` request."""
    if reported_group_names is not None:
        return GroupTree(add_ancestor_groups(reported_group_names))
    accounts_by_submitter = {account.submitter: account for account in sorted(accounts, key=Account.get_sort_key)}
    return infer_group_tree(account.requested_group for account in accounts_by_submitter.values())
