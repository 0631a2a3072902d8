"""Checks of the site file against the database: overlapping moves, and entries that apply to nothing."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import date

from userprio.core.errors import format_suggestion
from userprio.core.group_mapping import GroupMapping, make_submitter_account
from userprio.core.groups import ROOT_GROUP, strip_domain
from userprio.core.jobs.accounts import Account
from userprio.core.periods import MAX_TIMESTAMP
from userprio.core.site import Move, Site, is_in_subtree
from userprio.store.ingest_state import load_known_schedd_names
from userprio.store.negotiators import NegotiatorScope
from userprio.store.registry import IdLookup
lazy from userprio.store.snapshots import extract_counters, load_snapshot

_MAX_SUGGESTION_COUNT = 20
"""The number of unknown users that get a suggestion. Each suggestion compares the name with every known user."""

type _MovePair = tuple[Move, Move]


class SiteChecker:
    """Checks the moves and schedds of `site`. `group_mapping` has all of its moves, whatever their dates."""

    def __init__(
        self, site: Site, group_mapping: GroupMapping, negotiator: NegotiatorScope, id_lookup: IdLookup
    ) -> None:
        self._site, self._group_mapping = site, group_mapping
        self._negotiator, self._id_lookup = negotiator, id_lookup

    def build_overlap_errors(self) -> list[str]:
        """Return a message for each move that applies to the same usage as another move of equal precedence."""
        candidate_lists = [*_list_moves_by_subject(self._site.moves), *sorted(self._matching_corrections, key=repr)]
        earlier_by_later = {later: earlier for moves in candidate_lists for earlier, later in _iter_overlaps(moves)}
        return [_format_overlap_error(earlier, later) for later, earlier in earlier_by_later.items()]

    def build_user_warnings(self) -> dict[Move, str]:
        """Return a warning for each move whose `user` is unknown, or has never used the group `from`."""
        matched_moves = {move for moves in self._matching_corrections for move in moves}
        unmatched_moves = [move for move in self._site.moves if move.user and move not in matched_moves]
        if not unmatched_moves:
            return {}
        accountant_accounts = load_accountant_accounts(self._negotiator)
        matched_moves = {move for moves in self._list_matching_corrections(accountant_accounts) for move in moves}
        accounts = [*self._id_lookup.accounts.values(), *accountant_accounts]
        known_names = {name for account in accounts for name in self._group_mapping.get_user_aliases(account)}
        warning_by_move: dict[Move, str] = {}
        for move in unmatched_moves:
            if move.user in known_names:
                # Which usage is in no group depends on the configuration at its time.
                if move not in matched_moves and move.source_group != ROOT_GROUP:
                    warning_by_move[move] = self._format_no_usage_warning(move)
            elif known_names:
                candidates = known_names if len(warning_by_move) < _MAX_SUGGESTION_COUNT else ()
                warning_by_move[move] = (
                    f"{move.location}: unknown user {move.user}{suggest_user(move.user, candidates)}"
                )
        return warning_by_move

    def has_equal_groups(self, move: Move) -> bool:
        """Return whether `move` is a correction whose `from` and `to` are one group after renames."""
        apply_renames = self._group_mapping.apply_renames
        return not move.is_rename and (
            apply_renames(move.source_group).lower() == apply_renames(move.target_group).lower()
        )

    def build_schedd_warnings(self) -> list[str]:
        """Return a warning for each `[[schedd]]` with an unknown name, unless its `since` is in the future."""
        known_names = sorted(load_known_schedd_names(self._id_lookup.connection))
        lowercase_names = {name.lower() for name in known_names}
        return [
            f"{lifetime.location}: unknown schedd {lifetime.name}{_suggest_schedd(lifetime.name, known_names)}"
            for lifetime in self._site.schedd_lifetimes
            if known_names
            and lifetime.name.lower() not in lowercase_names
            and (lifetime.date_range.since or date.min) <= date.today()
        ]

    def _format_no_usage_warning(self, move: Move) -> str:
        problem = f"{move.location}: user {move.user} has no usage in group {move.source_group}"
        source_group = self._group_mapping.apply_renames(move.source_group)
        if any(is_in_subtree(group_name, source_group) for group_name in self._corrected_groups_by_user[move.user]):
            return f"{problem} before corrections, which do not chain; set `from` to the group in the submitter's name"
        return f"{problem}; `userprio usage --user {move.user}` lists the user's groups"

    @functools.cached_property
    def _corrected_groups_by_user(self) -> defaultdict[str, set[str]]:
        """The targets of the corrections that match each user alias, after renames."""
        groups_by_user = defaultdict[str, set[str]](set)
        for account in self._id_lookup.accounts.values():
            corrections = itertools.chain.from_iterable(self._group_mapping.list_corrections_by_precedence(account))
            target_groups = {self._group_mapping.apply_renames(move.target_group) for move in corrections}
            for user_alias in self._group_mapping.get_user_aliases(account):
                groups_by_user[user_alias] |= target_groups
        return groups_by_user

    @functools.cached_property
    def _matching_corrections(self) -> set[tuple[Move, ...]]:
        if all(move.is_rename for move in self._site.moves):
            return set()
        return self._list_matching_corrections(self._id_lookup.accounts.values())

    def _list_matching_corrections(self, accounts: Iterable[Account]) -> set[tuple[Move, ...]]:
        """Return each set of corrections that match one of `accounts` with equal precedence."""
        return {moves for account in accounts for moves in self._group_mapping.list_corrections_by_precedence(account)}


def load_accountant_accounts(negotiator: NegotiatorScope) -> list[Account]:
    """Return an account for each submitter in the latest snapshot."""
    stored_snapshot = load_snapshot(negotiator, MAX_TIMESTAMP)
    return list(map(make_submitter_account, extract_counters(stored_snapshot.snapshot.ads))) if stored_snapshot else []


def suggest_user(user_name: str, known_names: Collection[str]) -> str:
    """Return a remedy for the unknown `user_name`, with the most similar `known_names` of the same form."""
    candidates = sorted(name for name in known_names if ("@" in name) == ("@" in user_name))
    # A name that ends with `user_name` is suggested first, which would hide a name that differs only in case.
    candidates = [name for name in candidates if name.lower() == user_name.lower()] or candidates
    return format_suggestion(user_name, candidates) or "; `userprio usage --by user` lists them"


def _suggest_schedd(schedd_name: str, known_names: Sequence[str]) -> str:
    if full_names := [name for name in known_names if name.lower().startswith(f"{schedd_name.lower()}.")]:
        return f"; did you mean {full_names[0]}?"
    return format_suggestion(schedd_name, known_names) or "; `userprio status` lists the schedds"


def has_possible_overlap(moves: Sequence[Move]) -> bool:
    """Return whether two of `moves` could overlap for some submitter, which only that submitter's jobs can decide."""
    moves_by_suffix = defaultdict[tuple[str, bool], list[Move]](list)
    for move in moves:
        key = move.source_group.lower() if move.is_rename else strip_domain(move.user).rpartition(".")[2]
        moves_by_suffix[key, move.is_rename].append(move)
    return any(next(_iter_overlaps(candidates), None) for candidates in moves_by_suffix.values())


def _list_moves_by_subject(moves: Sequence[Move]) -> list[list[Move]]:
    """Return the lists of `moves` whose `from` and `user` show, without any stored job, that they have one subject."""
    moves_by_subject = defaultdict[tuple[str, str, bool], list[Move]](list)
    for move in moves:
        user_name, group_prefix = strip_domain(move.user), f"{move.source_group}.".lower()
        if user_name.lower().startswith(group_prefix):
            user_name = user_name[len(group_prefix) :]
        moves_by_subject[group_prefix, user_name, move.is_rename].append(move)
    return list(moves_by_subject.values())


def _iter_overlaps(moves: Iterable[Move]) -> Iterator[_MovePair]:
    """Yield each of `moves` that starts before an earlier one ends, preceded by that earlier one.

    Moves whose users have different domains do not overlap. A user without a domain matches every domain.
    """
    last_ending_move_by_domain: dict[str | None, Move] = {}  # The key None is for all domains together.
    for move in sorted(moves, key=lambda move: move.date_range.since or date.min):
        _, _, domain = move.user.partition("@")
        for key in (domain, "") if domain else (None,):
            earlier_move = last_ending_move_by_domain.get(key)
            if earlier_move and earlier_move.date_range.overlaps(move.date_range):
                yield earlier_move, move
        for key in (domain, None):
            last_ending_move_by_domain[key] = max(
                last_ending_move_by_domain.get(key, move), move, key=lambda move: move.date_range.until or date.max
            )


def _format_overlap_error(earlier_move: Move, later_move: Move) -> str:
    location, group_name = later_move.location, later_move.source_group
    if later_move.is_rename:
        return f"{location}: {earlier_move.location} already renames {group_name}; remove one of the two moves"
    return (
        f"{location}: this move overlaps that of {earlier_move.location} for {later_move.user or 'all users'} "
        f"in {group_name}; set the earlier move's until, which may equal the later move's since"
    )
