"""The group under which an account's usage is reported: the negotiator's rule, followed by the site's moves.

A *path* is the dotted group name that an account claims. It may name a group that does not exist.
"""

import functools
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from userprio.core.groups import (
    MAX_GROUP_DEPTH,
    ROOT_GROUP,
    GroupTree,
    add_ancestor_groups,
    get_group_depth,
    infer_group_tree,
    strip_domain,
)
from userprio.core.jobs.accounts import Account
from userprio.core.negotiator.config import NegotiatorConfig
from userprio.core.periods import Period
from userprio.core.site import Move, Rate


class AppliedMove(NamedTuple):
    """A move that changes the group of an account, with the group that the usage leaves and the one that reports it."""

    move: Move
    source_group: str
    target_group: str


class _RenameChain(NamedTuple):
    """The successive names of a path, starting with the claimed one, and the renames between them."""

    names: list[str]
    renames: list[Move]


class _CorrectionMatch(NamedTuple):
    """A correction that matches an account. The least of several matches applies."""

    precedence: tuple[bool, int]
    """Whether the correction is for all users, and how many levels the account's path is below its `from`."""
    move_index: int
    move: Move
    chain_index: int
    """The index of the name that `from` matches in the path's `_RenameChain`."""


class GroupMapping:
    """Maps accounts to groups and users under one configuration and one set of moves."""

    def __init__(
        self, config: NegotiatorConfig, moves: Sequence[Move] = (), latest_tree: GroupTree | None = None
    ) -> None:
        """Combine `config` and `moves`. A move's target takes its subgroups from `latest_tree`, the current tree."""
        self.config = config
        latest_tree = latest_tree or config.tree
        self._moves = sorted(moves, key=lambda move: -get_group_depth(move.source_group))
        self._target_trees = (latest_tree, config.tree)
        self._renames_by_source: dict[str, list[Move]] = {}
        """The keys are in lowercase."""
        self._final_name_by_name: dict[str, str] = {}
        self._followed_renames: set[Move] = set()
        """Includes every rename that an entry of `_final_name_by_name` depends on."""
        self._corrections_by_user: dict[str, list[tuple[int, Move]]] = {}
        """The corrections with their indices in `moves`. Those for all users have the key ""."""
        for index, move in enumerate(moves):
            if move.is_rename:
                self._renames_by_source.setdefault(move.source_group.lower(), []).append(move)
            else:
                self._corrections_by_user.setdefault(move.user, []).append((index, move))
        self._get_rename_chain = functools.cache(self._build_rename_chain)
        renames = [move for move in self._moves if move.is_rename]
        self._renamed_tree = self._build_tree_with_moves(renames, latest_tree) if renames else config.tree
        self.tree = self._renamed_tree
        if self._corrections_by_user:
            self.tree = self._build_tree_with_moves(self._moves, latest_tree)
        self._resolve_uncorrected_group = functools.cache(self._find_uncorrected_group)
        self._find_nearest_group_name = functools.cache(lambda path: self.tree.find_nearest_group(path).name)

    def resolve_account_group(self, account: Account) -> str:
        """Return the group of `tree` under which the usage of `account` is reported."""
        if corrected_path := self._find_corrected_path(account):
            return self._find_nearest_group_name(corrected_path)
        return self._resolve_uncorrected_group(self.config.get_claimed_group(account))

    def resolve_charged_group(self, name: str) -> str:
        """Return the group that is charged for `name`, which is a submitter if it contains `@` and else a group."""
        if "@" in name:
            return self.resolve_account_group(make_submitter_account(name))
        return self._resolve_uncorrected_group(name)

    def resolve_user(self, account: Account) -> str:
        """Return the submitter name of `account`, without its group prefix and with its domain."""
        submitter = account.get_accountant_name(self.config.accounting_domain)
        group_name = self.config.tree.resolve_submitter_group(submitter).name
        if self._moves:
            group_name = max(group_name, self._resolve_source_group(account), key=get_group_depth)
        return account.get_user_name(submitter, group_name)

    def get_user_aliases(self, account: Account) -> set[str]:
        """Return the names by which the `user` of a move selects `account`: its user and its submitter.

        Each is included with and without its domain. A user name may contain dots, so it is taken after each group
        that the submitter can be in: the requested one, the charged one, and the one that a rename implies.
        """
        submitter = account.get_accountant_name(self.config.accounting_domain)
        group_names = [account.requested_group or ROOT_GROUP, self.config.tree.resolve_submitter_group(submitter).name]
        path = self.config.get_claimed_group(account)
        if self._get_rename_chain(path).renames:
            group_names.append(self._strip_unknown_subgroups(path, self.apply_renames(path)))
        names = [submitter, *(account.get_user_name(submitter, group_name) for group_name in group_names)]
        return {*names, *map(strip_domain, names)}

    def apply_renames(self, group_name: str) -> str:
        """Return the current name of `group_name`. Renames may chain, but each applies at most once."""
        if not self._renames_by_source:
            return group_name
        # Chains share the result of a common suffix, so that the names of one long chain take linear time in total.
        name, previous_names = group_name, list[str]()
        while name not in self._final_name_by_name and (rename := self._find_rename(name)):
            if rename in self._followed_renames:  # The chain may repeat it, so its suffix is not independent.
                if not self._resolve_cycle(previous_names, name):
                    return self._get_rename_chain(group_name).names[-1]
                break
            self._followed_renames.add(rename)
            previous_names.append(name)
            name = self._apply_move(name, rename)
        final_name = self._final_name_by_name.get(name, name)
        for previous_name in previous_names:
            self._final_name_by_name.setdefault(previous_name, final_name)
        return final_name

    def list_applied_moves(self, account: Account) -> list[AppliedMove]:
        """Return the moves that change the group of `account`."""
        path = self.config.get_claimed_group(account)
        chain, final_group = self._get_rename_chain(path), self.resolve_account_group(account)
        uncorrected_group = self._resolve_uncorrected_group(path)
        if final_group == uncorrected_group:
            return [
                AppliedMove(rename, name, final_group) for rename, name in zip(chain.renames, chain.names, strict=False)
            ]
        match = min(self._iter_matching_corrections(account))
        moves = [
            *chain.renames[: match.chain_index],
            match.move,
            *self._get_rename_chain(self._apply_move(chain.names[match.chain_index], match.move)).renames,
        ]
        return [AppliedMove(move, uncorrected_group, final_group) for move in moves]

    def list_corrections_by_precedence(self, account: Account) -> list[tuple[Move, ...]]:
        """Return the corrections that match `account`, in tuples of equal precedence."""
        matches_by_precedence = itertools.groupby(
            sorted(self._iter_matching_corrections(account)), lambda match: match.precedence
        )
        return [tuple(match.move for match in matches) for _, matches in matches_by_precedence]

    def _resolve_cycle(self, previous_names: list[str], name: str) -> bool:
        """Return whether `name` closes a cycle in `previous_names` that no other rename leaves.

        If so, store each name on the cycle as its own final name, because each rename applies once.
        """
        if name not in previous_names:
            return False
        cycle_names = previous_names[previous_names.index(name) :]
        cycle_renames = set(filter(None, map(self._find_rename, cycle_names)))
        if any(self._find_rename(cycle_name, cycle_renames) for cycle_name in cycle_names):
            return False
        self._final_name_by_name |= {cycle_name: cycle_name for cycle_name in cycle_names}
        return True

    def _find_rename(self, path: str, excluded_renames: Container[Move] = ()) -> Move | None:
        """Return the rename of `path` with the deepest source, other than `excluded_renames`, or None."""
        for prefix in _list_lowercase_prefixes(path):
            for rename in self._renames_by_source.get(prefix, ()):
                if rename not in excluded_renames and rename.matches_group(path):
                    return rename
        return None

    @functools.cached_property
    def _configured_names_by_prefix(self) -> dict[str, list[str]]:
        """Every name that a configured group has before or after a rename, by each of its lowercase prefixes."""
        names_by_prefix: dict[str, list[str]] = {}
        for group_name in self.config.tree.names:
            for name in self._get_rename_chain(group_name).names:
                for prefix in _list_lowercase_prefixes(name):
                    names_by_prefix.setdefault(prefix, []).append(name)
        return names_by_prefix

    def _build_rename_chain(self, path: str) -> _RenameChain:
        chain, applied_renames = _RenameChain([path], []), set[Move]()
        while rename := self._find_rename(chain.names[-1], applied_renames):
            applied_renames.add(rename)
            chain.renames.append(rename)
            chain.names.append(self._apply_move(chain.names[-1], rename))
        return chain

    def _build_tree_with_moves(self, moves: Sequence[Move], latest_tree: GroupTree) -> GroupTree:
        """Return the renamed configured tree with the targets of `moves`. A name's first letter case is kept."""
        group_names = [self.apply_renames(name) for name in self.config.tree.names]
        for move in {(move.source_group, move.target_group): move for move in moves}.values():
            group_names += self._list_target_groups(move, latest_tree)
        spelling_by_lowercase = {name.lower(): name for name in reversed(add_ancestor_groups(group_names))}
        return GroupTree(spelling_by_lowercase.values())

    def _list_target_groups(self, move: Move, latest_tree: GroupTree) -> list[str]:
        """Return the target subtree of `move`. A target that is not in `latest_tree` gets its source's subgroups."""
        if move.target_group == ROOT_GROUP:
            return []
        target_name = self.apply_renames(self._get_target_name(move))
        if target_node := latest_tree.find_group(target_name):
            return [self.apply_renames(group.name) for group in latest_tree.list_depth_first(target_node)]
        source_names = self._configured_names_by_prefix.get(move.source_group.lower(), ())
        return [
            target_name,
            *(self.apply_renames(self._apply_move(name, move)) for name in source_names if move.matches_group(name)),
        ]

    def _find_uncorrected_group(self, path: str) -> str:
        """Return the group of `path` after all renames.

        A group that exists only as the target of a correction does not count, because it receives only corrected usage.
        """
        return self._find_nearest_group_name(self._renamed_tree.find_nearest_group(self.apply_renames(path)).name)

    def _find_corrected_path(self, account: Account) -> str:
        """Return the path of `account` after its correction and all renames, or "" if no correction matches."""
        if self._corrections_by_user and (match := min(self._iter_matching_corrections(account), default=None)):
            chain = self._get_rename_chain(self.config.get_claimed_group(account))
            return self.apply_renames(self._apply_move(chain.names[match.chain_index], match.move))
        return ""

    def _iter_matching_corrections(self, account: Account) -> Iterator[_CorrectionMatch]:
        """Yield the corrections for `account`. Their `from` may be any name that its group has had."""
        path = self.config.get_claimed_group(account)
        names = self._get_rename_chain(path).names
        for user in {"", *self.get_user_aliases(account)}:
            for move_index, move in self._corrections_by_user.get(user, ()):
                if move.source_group == ROOT_GROUP:  # It applies only to paths in no other group.
                    if self._resolve_uncorrected_group(path) == ROOT_GROUP:
                        yield _CorrectionMatch((not user, MAX_GROUP_DEPTH), move_index, move, 0)
                elif chain_indices := [index for index, name in enumerate(names) if move.matches_group(name)]:
                    subgroup_depth = get_group_depth(names[chain_indices[0]]) - get_group_depth(move.source_group)
                    yield _CorrectionMatch((not user, subgroup_depth), move_index, move, chain_indices[0])

    def _apply_move(self, path: str, move: Move) -> str:
        """Return `path` after `move` alone."""
        return move._replace(target_group=self._get_target_name(move)).apply(path)

    def _get_target_name(self, move: Move) -> str:
        """Return the target of `move`, in the letter case of the latest configuration that has it."""
        groups = filter(None, (tree.find_group(move.target_group) for tree in self._target_trees))
        return next((group.name for group in groups), move.target_group)

    def _resolve_source_group(self, account: Account) -> str:
        """Return the prefix of the path of `account` that the moves map to an existing group, or the root."""
        path = self.config.get_claimed_group(account)
        match = min(self._iter_matching_corrections(account), default=None)
        if match and ROOT_GROUP not in (match.move.source_group, match.move.target_group):
            return self._strip_unknown_subgroups(path, self._find_corrected_path(account))
        if self._get_rename_chain(path).renames:
            return self._strip_unknown_subgroups(path, self.apply_renames(path))
        return ROOT_GROUP

    def _strip_unknown_subgroups(self, path: str, target_path: str) -> str:
        """Return `path` without as many components as `target_path` has below its nearest group."""
        excess_depth = get_group_depth(target_path) - get_group_depth(self._find_nearest_group_name(target_path))
        return path.rsplit(".", excess_depth)[0]


class BillingInterval(NamedTuple):
    """A period with one group mapping and one rate."""

    period: Period
    group_mapping: GroupMapping
    rate: Rate | None = None


def _list_lowercase_prefixes(path: str) -> list[str]:
    """Return `path` and those of its ancestors that can be groups, deepest first and in lowercase."""
    components = path.lower().split(".", MAX_GROUP_DEPTH)
    return [".".join(components[:depth]) for depth in range(len(components), 0, -1)]


def make_submitter_account(submitter: str) -> Account:
    """Return the account of `submitter`, a name in the accountant."""
    return Account(submitter, accounting_domain="")


def infer_tree_from_accounts(accounts: Iterable[Account]) -> GroupTree:
    """Return the tree that the groups requested by `accounts` imply, for a pool whose groups are not known.

    Each submitter counts once, and the result does not depend on the order of `accounts`.
    """
    sorted_accounts = sorted(accounts, key=Account.get_sort_key)
    group_by_submitter = {account.submitter: account.requested_group for account in sorted_accounts}
    return infer_group_tree(group_by_submitter.values())
