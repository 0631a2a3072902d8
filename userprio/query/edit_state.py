"""Replay of the journal's accountant edits for a submitter or group whose ad is derived from jobs."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from userprio.core.accountant.snapshot import ATTRIBUTE_BY_EDIT_ACTION, MIN_REAL_PRIORITY, AccountantEdit
from userprio.core.classad_values import Ad
from userprio.store.site import JournalEntry


class EditState(NamedTuple):
    """The combined effect of a sequence of edits on one accountant record."""

    attributes: Ad
    """The attributes that edits have set directly."""
    is_deleted: bool = False
    delete_time: int = 0
    reset_time: int = 0
    usage_set_time: int = 0
    weighted_usage: float = 0.0
    """The weighted usage at `usage_set_time`."""
    priority_set_time: float = -math.inf
    real_priority: float = MIN_REAL_PRIORITY
    """The real priority at `priority_set_time`."""


def replay_edits(
    entries: Iterable[JournalEntry], record_name: str, end_time: int, has_usage_since: Callable[[str, int], bool]
) -> EditState:
    """Apply the `entries` for `record_name` in order. An edit after `end_time` takes effect at `end_time`."""
    state = EditState({})
    for entry in entries:
        edit, effective_time = entry.edit, min(entry.time, end_time)
        if edit.submitter not in (record_name, None):
            continue
        if edit.submitter == record_name:  # An edit that names a deleted submitter recreates it.
            state = state._replace(is_deleted=False)
        is_superseded = edit.action == "setlast" and has_usage_since(record_name, effective_time)
        if not is_superseded:
            state = _apply_edit(state, edit, entry.time, effective_time)
    return state


def _apply_edit(state: EditState, edit: AccountantEdit, edit_time: int, effective_time: int) -> EditState:
    value = edit.value or 0.0
    match edit.action:
        case "delete":
            return EditState(
                {},
                is_deleted=True,
                delete_time=effective_time,
                reset_time=effective_time,
                usage_set_time=effective_time,
                priority_set_time=effective_time,
            )
        case "resetusage" | "resetall":
            if not state.is_deleted:
                state = _set_attribute(state, "BeginUsageTime", edit_time)
            return state._replace(reset_time=effective_time, usage_set_time=effective_time, weighted_usage=0.0)
        case "setaccum":
            return state._replace(usage_set_time=effective_time, weighted_usage=value)
        case "setprio":
            return state._replace(priority_set_time=effective_time, real_priority=max(MIN_REAL_PRIORITY, value))
        case "setfactor":
            return _set_attribute(state, "PriorityFactor", value)
        case _:
            return _set_attribute(state, ATTRIBUTE_BY_EDIT_ACTION[edit.action], int(value))


def _set_attribute(state: EditState, attribute_name: str, value: float) -> EditState:
    return state._replace(attributes=state.attributes | {attribute_name: value})
