"""The tree of accounting groups, and the negotiator's rule for a submitter's group."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from anytree import LevelOrderIter, NodeMixin, PreOrderIter

from userprio.core.errors import CallError, Error, format_suggestion

ROOT_GROUP = "<none>"
WHOLE_POOL_LABEL = "Whole pool"
"""The display name of `ROOT_GROUP` with its subtree."""
NO_GROUP_LABEL = "(no group)"
"""The display name of `ROOT_GROUP` alone: the submitters that are in no group."""
NICE_USER_GROUP = "nice-user"
MAX_GROUP_DEPTH = 64
_MAX_GROUP_COUNT = 100_000
_MAX_INFERRED_GROUP_COUNT = 20_000
_MIN_INFERRED_DEPTH = 4
"""Levels down to this depth are inferred even if they exceed `_MAX_INFERRED_GROUP_COUNT`."""


class GroupNode(NodeMixin):  # type: ignore[misc]
    """One accounting group. `name` is its full dotted name."""

    parent: GroupNode | None
    children: tuple[GroupNode, ...]

    def __init__(self, name: str, parent: GroupNode | None = None) -> None:
        self.name = name
        self.parent = parent


class GroupTree:
    """The hierarchy that a negotiator builds from GROUP_NAMES. Names are case-insensitive."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        """Build the tree of `names`. Repeats go to `duplicate_names`, and names without a parent to `orphan_names`."""
        sorted_names = sorted((name for name in names if name.lower() != ROOT_GROUP), key=str.lower)
        if len(sorted_names) > _MAX_GROUP_COUNT:
            raise Error(f"GROUP_NAMES lists {len(sorted_names):,} groups; the limit is {_MAX_GROUP_COUNT:,}")
        self.root = GroupNode(ROOT_GROUP)
        self.duplicate_names: list[str] = []
        self.orphan_names: list[str] = []
        self._group_by_lowercase_name = {ROOT_GROUP: self.root}
        for name in sorted_names:
            self._add_group(name)
        self.breadth_first_groups: list[GroupNode] = list(LevelOrderIter(self.root))

    def _add_group(self, name: str) -> None:
        if name.count(".") >= MAX_GROUP_DEPTH:
            raise Error(f"group {name[:40]}... is {name.count('.') + 1} levels deep; the limit is {MAX_GROUP_DEPTH}")
        parent_name, separator, _ = name.rpartition(".")
        parent = self.find_group(parent_name) if separator else self.root
        if name.lower() in self._group_by_lowercase_name:
            self.duplicate_names.append(name)
        elif parent is None:
            self.orphan_names.append(name)
        else:
            self._group_by_lowercase_name[name.lower()] = GroupNode(name, parent)

    @property
    def names(self) -> list[str]:
        """All group names in breadth-first order, starting with the root's."""
        return [group.name for group in self.breadth_first_groups]

    @functools.cached_property
    def child_names_by_group(self) -> dict[str, list[str]]:
        """The names of each group's children, in breadth-first order. This is much faster to traverse than nodes."""
        return {group.name: [child.name for child in group.children] for group in self.breadth_first_groups}

    def list_depth_first(self, subtree_root: GroupNode | None = None, depth: int | None = None) -> list[GroupNode]:
        """Return `subtree_root` and its descendants in preorder, down to `depth` levels below the tree's root."""
        subtree_root = subtree_root or self.root
        if depth is None:
            return list(PreOrderIter(subtree_root))
        return list(PreOrderIter(subtree_root, maxlevel=max(0, depth - subtree_root.depth) + 1))

    def find_group(self, name: str) -> GroupNode | None:
        """Return the group with the full name `name`, or None."""
        return self._group_by_lowercase_name.get(name.lower())

    def resolve_group(self, name: str, *, option_name: str = "") -> GroupNode:
        """Return the group `name`. If there is none, raise `CallError` with `option_name` and a suggestion."""
        group = self.find_group(name)
        if group is None:
            prefix = f"{option_name}: " if option_name else ""
            hint = format_suggestion(name, self.names) or self._format_example_hint()
            raise CallError(f"{prefix}there is no group {name}{hint}")
        return group

    def _format_example_hint(self) -> str:
        if not self.root.children:
            return "; there are no groups"
        return f"; give a full name, such as {self.names[-1]}"

    def find_nearest_group(self, path: str) -> GroupNode:
        """Return the deepest group whose name is a prefix of the dotted `path`, or else the root."""
        components = path.lower().split(".", MAX_GROUP_DEPTH)
        group = self.root
        for depth in range(1, len(components) + 1):
            child = self._group_by_lowercase_name.get(".".join(components[:depth]))
            if child is None:
                break
            group = child
        return group

    def resolve_submitter_group(self, submitter: str) -> GroupNode:
        """Return the group that the negotiator charges for `submitter`."""
        return self.find_nearest_group(parse_group_prefix(submitter))

    def resolve_charged_group(self, name: str) -> GroupNode:
        """Return the group that is charged for `name`, which is a submitter if it contains `@` and else a group."""
        if "@" in name:
            return self.resolve_submitter_group(name)
        return self.find_nearest_group(name)

    def roll_up[T](self, value_by_group: Mapping[str, T], merge: Callable[[T, T], T]) -> dict[str, T]:
        """Return each group's subtree total of `value_by_group` under `merge`. Subtrees with no value are omitted."""
        totals = dict(value_by_group)
        for group in reversed(self.breadth_first_groups):
            for child in group.children:
                if child.name not in totals:
                    continue
                if group.name in totals:
                    totals[group.name] = merge(totals[group.name], totals[child.name])
                else:
                    totals[group.name] = totals[child.name]
        return totals


def strip_domain(submitter: str) -> str:
    """Return `submitter` without its `@domain`."""
    return submitter.rsplit("@", 1)[0]


def parse_group_prefix(submitter: str) -> str:
    """Return the group prefix of `submitter`, whether or not that group exists."""
    return strip_domain(submitter).rpartition(".")[0]


def strip_group_prefix(submitter: str, group_name: str) -> str:
    """Return `submitter` without the prefix `group_name`, the group that it is charged to."""
    if group_name == ROOT_GROUP:
        return submitter
    return submitter[len(group_name) + 1 :]


def format_group_label(group_name: str, *, is_subtree: bool = False) -> str:
    """Return the display name of `group_name`. `is_subtree` is whether the values beside it include subgroups."""
    if group_name != ROOT_GROUP:
        return group_name
    return WHOLE_POOL_LABEL if is_subtree else NO_GROUP_LABEL


def get_group_depth(group_name: str) -> int:
    """Return the number of levels between the root and `group_name`."""
    return 0 if group_name == ROOT_GROUP else group_name.count(".") + 1


def merge_group_trees(trees: Sequence[GroupTree]) -> GroupTree:
    """Return the union of `trees`, with each group in the letter case of the last tree that has it."""
    unique_trees = list(dict.fromkeys(reversed(trees)))[::-1]
    if len(unique_trees) == 1:
        return unique_trees[0]
    return GroupTree({name.lower(): name for tree in unique_trees for name in tree.names}.values())


def add_ancestor_groups(group_names: Sequence[str]) -> list[str]:
    """Return `group_names`, followed by those of their ancestors that are missing from them."""
    ancestor_names: set[str] = set()
    for name in group_names:
        ancestor_count = min(name.count("."), MAX_GROUP_DEPTH)
        ancestor_names.update(name.rsplit(".", distance)[0] for distance in range(1, ancestor_count + 1))
    return [*group_names, *sorted(ancestor_names - set(group_names))]


def infer_group_tree(requested_groups: Iterable[str]) -> GroupTree:
    """Return the tree that jobs' `requested_groups` imply, with each group in its most frequent letter case.

    A job can request any group, so the tree ends above the level that would exceed `_MAX_INFERRED_GROUP_COUNT`.
    """
    paths = [
        name.split(".", MAX_GROUP_DEPTH)
        for name in requested_groups
        if name and name.partition(".")[0] != NICE_USER_GROUP
    ]
    name_counts: Counter[str] = Counter()
    for depth in range(1, MAX_GROUP_DEPTH + 1):
        level_counts = Counter(".".join(components[:depth]) for components in paths if len(components) >= depth)
        is_too_large = depth > _MIN_INFERRED_DEPTH and len(name_counts) + len(level_counts) > _MAX_INFERRED_GROUP_COUNT
        if not level_counts or is_too_large:
            break
        name_counts += level_counts
    names_by_frequency = sorted(filter(None, name_counts), key=lambda name: (-name_counts[name], name.swapcase()))
    return GroupTree(names_by_frequency[:_MAX_GROUP_COUNT])
