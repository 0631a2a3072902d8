"""The report note that lists the site file's moves."""

from collections.abc import Iterable, Sequence

from userprio.core.group_mapping import AppliedMove
from userprio.core.groups import format_group_label
from userprio.core.site import Move, is_in_subtree
from userprio.core.text import format_list

_MAX_LISTED_MOVES = 5


def build_move_notes(
    moves: Sequence[Move], applied_moves: Iterable[AppliedMove], selected_groups: Sequence[str]
) -> list[str]:
    """Return a note on those of `moves` that moved usage into or out of `selected_groups` (default: all groups)."""
    is_fully_selected_by_move: dict[Move, bool] = {}
    for move, *group_names in applied_moves:
        selection_flags = [_is_group_selected(group_name, selected_groups) for group_name in group_names]
        if any(selection_flags):
            is_fully_selected_by_move[move] = is_fully_selected_by_move.get(move, True) and all(selection_flags)
    move_texts = [
        _format_move(move, is_fully_selected_by_move[move] and _has_selected_groups(move, selected_groups))
        for move in moves
        if move in is_fully_selected_by_move
    ]
    if not move_texts:
        return []
    return [f"The site file moves usage {format_list(move_texts, max_items=_MAX_LISTED_MOVES, separator='; ')}."]


def _is_group_selected(group_name: str, selected_groups: Sequence[str]) -> bool:
    return not selected_groups or any(is_in_subtree(group_name, subtree_root) for subtree_root in selected_groups)


def _has_selected_groups(move: Move, selected_groups: Sequence[str]) -> bool:
    return all(_is_group_selected(name, selected_groups) for name in (move.source_group, move.target_group))


def _format_move(move: Move, is_fully_selected: bool) -> str:
    """Return a description of `move`.

    A report on one group must not disclose another group's users. The user and the reason, which can name a user,
    are therefore included only if `is_fully_selected`: the report has both groups of `move`.
    """
    phrases = []
    if move.user:
        phrases.append(f"of {move.user}" if is_fully_selected else "of one user")
    phrases.append(f"from {format_group_label(move.source_group)} to {format_group_label(move.target_group)}")
    if move.date_range.since:
        phrases.append(f"since {move.date_range.since}")
    if move.date_range.until:
        phrases.append(f"until {move.date_range.until}")
    if move.reason and is_fully_selected:
        phrases.append(f"({move.reason})")
    return " ".join(phrases)
