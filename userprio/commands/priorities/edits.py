"""Apply edits such as `-setfactor` to a live negotiator or the job-derived state, and verify and journal them."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from userprio.condor.pool.condor_tool import reject_recursive_call as reject_recursive_call
from userprio.core.accountant.snapshot import (
    ATTRIBUTE_BY_EDIT_ACTION,
    INTEGER_EDIT_ACTIONS,
    LEASE_ACTION_BY_CANCEL_ACTION,
    LEASE_NAME_BY_ACTION,
    MIN_REAL_PRIORITY,
    AccountantEdit,
    Snapshot,
    get_ad_name,
    get_number,
    is_group_ad,
)
from userprio.core.arguments import JOBS_SOURCE, DatabaseArgument, SourceOptions
from userprio.core.classad_values import Ad
from userprio.core.errors import CallError, CondorCompatibleError, Error, format_suggestion
from userprio.core.periods import MAX_TIMESTAMP
from userprio.store.connection import database_exists, redact_password, resolve_database_location
lazy from userprio.condor.config.loader import build_negotiator_config
lazy from userprio.condor.pool.client import LOCAL_POOL, PoolClient
lazy from userprio.store.database import Connection, open_reader, open_writer
lazy from userprio.store.negotiators import load_effective_knobs, register_negotiator, resolve_negotiator
lazy from userprio.store.registry import load_accounts
lazy from userprio.store.site import (
    JOURNAL_TARGET_JOBS,
    JournalEntry,
    add_journal_entry,
    get_current_user,
    load_journal_entries,
)
lazy from userprio.store.snapshots import save_live_snapshot

_VALUE_TOLERANCE = 1e-6


_EDIT_ACTIONS = (*ATTRIBUTE_BY_EDIT_ACTION, "resetusage", "delete", "resetall", *LEASE_ACTION_BY_CANCEL_ACTION)
_VERIFICATION_DELAYS_SECONDS = (0.0, 0.2, 1.0)
_MAX_INT32 = 2**31 - 1
_DEFAULT_MAXIMUM = 1e30
_MAXIMUM_BY_ACTION = frozendict(
    setfloor=_MAX_INT32, setceiling=_MAX_INT32, setbegin=MAX_TIMESTAMP, setlast=MAX_TIMESTAMP
)
# Scripts match on condor_userprio's error messages, so the next two tables have its exact wording.
_MINIMUM_AND_MESSAGE_BY_ACTION = frozendict(
    setfactor=(1, "Priority factors must be greater than or equal to 1."),
    setfloor=(0, "floor must be greater than or equal to 0."),
    setceiling=(-1, "ceiling must be greater than or equal to -1."),
    setaccum=(0, "Usage must be greater than 0 seconds"),
    setbegin=(0, "Time must be greater than 0 seconds"),
    setlast=(0, "Time must be greater than 0 seconds"),
)
_ATTRIBUTE_LABEL_BY_ACTION = frozendict(
    setfloor="floor",
    setceiling="ceiling",
    setaccum="Accumulated usage",
    setbegin="begin usage time",
    setlast="last usage time",
)


def is_edit_applied(
    edit: AccountantEdit, old_snapshot: Snapshot, new_snapshot: Snapshot, half_life_seconds: float
) -> bool:
    """Return whether `new_snapshot` shows the effect of `edit`.

    A negotiation cycle since `old_snapshot` may also have changed the values of submitters with slots in use.
    """
    old_ad_by_name = {get_ad_name(ad): ad for ad in old_snapshot.ads}
    new_ad_by_name = {get_ad_name(ad): ad for ad in new_snapshot.ads}
    elapsed_seconds = max(0, new_snapshot.timestamp - old_snapshot.timestamp)
    if edit.submitter is None:
        return all(
            _is_usage_reset(old_ad_by_name.get(name, {}), new_ad, elapsed_seconds)
            for name, new_ad in new_ad_by_name.items()
        )
    if edit.submitter not in new_ad_by_name:
        return edit.action in ("delete", "resetusage")
    old_ad, new_ad = old_ad_by_name.get(edit.submitter, {}), new_ad_by_name[edit.submitter]
    if edit.action == "delete":
        return _is_usage_reset(old_ad, new_ad, elapsed_seconds) and new_ad != old_ad
    if edit.action == "resetusage":
        return _is_usage_reset(old_ad, new_ad, elapsed_seconds)
    weight_in_use = max(get_number(old_ad, "WeightedResourcesUsed"), get_number(new_ad, "WeightedResourcesUsed"))
    return _has_expected_value(edit, new_ad, weight_in_use, elapsed_seconds, half_life_seconds)


def _is_usage_reset(old_ad: Ad, new_ad: Ad, elapsed_seconds: int) -> bool:
    """Return whether the usage in `new_ad` is 0, or began to accumulate later than that in `old_ad`."""
    has_restarted = elapsed_seconds > 0 and get_number(new_ad, "BeginUsageTime") > get_number(old_ad, "BeginUsageTime")
    return has_restarted or not get_number(new_ad, "WeightedAccumulatedUsage")


def _has_expected_value(
    edit: AccountantEdit, ad: Ad, weight_in_use: float, elapsed_seconds: int, half_life_seconds: float
) -> bool:
    """Return whether `ad` has the value of `edit`, within the drift from `weight_in_use` over `elapsed_seconds`."""
    actual_value, expected_value = get_number(ad, ATTRIBUTE_BY_EDIT_ACTION[edit.action]), edit.value or 0.0
    max_drift = 0.0
    if edit.action == "setprio":
        actual_value /= get_number(ad, "PriorityFactor") or 1
        expected_value = max(MIN_REAL_PRIORITY, expected_value)
        max_drift = max(expected_value, weight_in_use) * elapsed_seconds / half_life_seconds
    elif edit.action == "setaccum":
        max_drift = weight_in_use * elapsed_seconds
    elif edit.action == "setlast" and elapsed_seconds and weight_in_use:
        return True  # A negotiation cycle has overwritten LastUsageTime.
    relative_tolerance = 0 if edit.action in INTEGER_EDIT_ACTIONS else _VALUE_TOLERANCE
    return math.isclose(actual_value, expected_value, rel_tol=relative_tolerance, abs_tol=max_drift + _VALUE_TOLERANCE)


class _EditResult(NamedTuple):
    """The time of a live edit, and the negotiator's snapshots before and after it."""

    edit_time: int
    old_snapshot: Snapshot
    new_snapshot: Snapshot


def validate_submitter_name(action: str, submitter: str) -> None:
    """Raise condor_userprio's error for `action` if `submitter` has no domain."""
    if "@" in submitter:
        return
    noun, operation, suffix = "submittor", f"update the {_ATTRIBUTE_LABEL_BY_ACTION.get(action, 'priority')} of", ""
    if action == "delete":
        noun, operation = "record", "delete"
    elif action in ("setfloor", "setceiling"):
        suffix = f" (not {submitter})"
    raise CondorCompatibleError(
        f"condor_userprio: You must specify the full name of the {noun} you wish\n"
        f"\tto {operation} (user@uid.domain or user@full.host.name){suffix}"
    )


def parse_edit(action: str, submitter: str | None = None, value: str | float | None = None) -> AccountantEdit:
    """Return the edit for `action`, `submitter` and `value`. Raise `Error` if one of them is invalid."""
    if action not in _EDIT_ACTIONS:
        raise CallError(f"unknown edit action {action!r}; expected one of {', '.join(_EDIT_ACTIONS)}")
    if action == "resetall":
        return AccountantEdit(action)
    validate_submitter_name(action, submitter or "")
    if not submitter or not submitter.isprintable() or " " in submitter or submitter.startswith("-"):
        raise CallError(
            f"-{action}: invalid submitter name {submitter!r}; "
            "expected printable characters, without a space or a leading hyphen"
        )
    if action not in ATTRIBUTE_BY_EDIT_ACTION:
        return AccountantEdit(action, submitter)
    return AccountantEdit(action, submitter, _parse_edit_value(action, value))


def _parse_edit_value(action: str, value: str | float | None) -> float:
    try:
        number = math.nan if value is None else float(value)
    except ValueError:
        number = math.nan
    maximum = _MAXIMUM_BY_ACTION.get(action, _DEFAULT_MAXIMUM)
    if not abs(number) <= maximum:  # The negated comparison also rejects NaN.
        raise CallError(f"-{action}: invalid value {value!r}; expected a number up to {maximum:.10g}")
    if action in INTEGER_EDIT_ACTIONS:
        number = float(int(number))
    minimum, error_message = _MINIMUM_AND_MESSAGE_BY_ACTION.get(action, (-math.inf, ""))
    if number < minimum:
        raise CondorCompatibleError(error_message)
    return number


def parse_lease_duration(edit: AccountantEdit, duration: str | int | None) -> int | None:
    """Return `duration` in seconds, or None if it is None. Raise `CallError` if it is invalid for `edit`."""
    if duration is None:
        return None
    if edit.action not in LEASE_NAME_BY_ACTION:
        raise CallError(f"-duration requires -setceiling, -setfloor or -setfactor, got -{edit.action}")
    is_short_integer = str(duration).isdecimal() and len(str(duration)) <= len(str(_MAX_INT32))
    if not (is_short_integer and 0 < int(duration) <= _MAX_INT32):
        raise CallError(f"-duration: invalid value {duration!r}; expected a positive integer of seconds, such as 3600")
    return int(duration)


def execute_edit(
    action: str,
    submitter: str | None = None,
    value: str | float | None = None,
    *,
    db: DatabaseArgument = None,
    pool: str | None = None,
    name: str | None = None,
    source: str | None = None,
    duration: str | int | None = None,
) -> list[str]:
    """Apply the edit `action`, which is the name of its flag (such as "setfactor"), and return any warnings.

    By default the edit is sent to the live negotiator and then verified. With `source="jobs"` it changes only the
    state that is derived from jobs. If there is a database, the edit is recorded in its journal. With `duration`, a
    ceiling, floor or factor is a lease, which the negotiator reverts after that many seconds.
    """
    edit = parse_edit(action, submitter, value)
    duration_seconds = parse_lease_duration(edit, duration)
    SourceOptions(has_pool=pool is not None, usage_source=source).resolve_source()  # Raises if the options conflict.
    if source != JOBS_SOURCE:
        client = PoolClient(pool or LOCAL_POOL, name, needs_explicit_name=True)
        return _edit_live_negotiator(edit, duration_seconds, client, db)
    if duration_seconds or edit.action in LEASE_ACTION_BY_CANCEL_ACTION:
        flag = "duration" if duration_seconds else edit.action
        raise CallError(f"-{flag} cannot be combined with -source jobs; a lease requires a live negotiator")
    return _edit_derived_state(edit, db, name)


def _build_unknown_submitter_warnings(edit: AccountantEdit, submitter_names: Iterable[str]) -> list[str]:
    """Return a warning if the submitter of `edit` is not among `submitter_names`."""
    known_names = set(submitter_names)
    if edit.submitter is None or edit.submitter in known_names:
        return []
    is_removal = edit.action in ("delete", *LEASE_ACTION_BY_CANCEL_ACTION)
    consequence = "nothing was changed" if is_removal else "one was created"
    suggestion = format_suggestion(edit.submitter, known_names)
    return [f"the accountant had no record of {edit.submitter}, so {consequence}{suggestion}"]


def _open_existing_database(database: DatabaseArgument) -> contextlib.AbstractContextManager[Connection]:
    """Return a writer for `database`. Raise `Error` instead of creating or upgrading it, which only ingest does."""
    with open_reader(database):
        pass
    return open_writer(database)


def _edit_derived_state(edit: AccountantEdit, database: DatabaseArgument, negotiator_name: str | None) -> list[str]:
    """Add `edit` to the journal that is replayed when state is derived from jobs, and return any warnings."""
    with _open_existing_database(database) as connection:
        knobs = load_effective_knobs(resolve_negotiator(connection, negotiator_name), MAX_TIMESTAMP)
        accounting_domain = build_negotiator_config(knobs or {}).accounting_domain
        known_names = [account.get_accountant_name(accounting_domain) for account in load_accounts(connection).values()]
        known_names += [
            entry.edit.submitter or ""
            for entry in load_journal_entries(connection)
            if entry.target == JOURNAL_TARGET_JOBS
        ]
        add_journal_entry(connection, JournalEntry(int(time.time()), get_current_user(), JOURNAL_TARGET_JOBS, edit))
        connection.commit()
    return _build_unknown_submitter_warnings(edit, known_names)


def _edit_live_negotiator(
    edit: AccountantEdit, duration_seconds: int | None, client: PoolClient, database: DatabaseArgument
) -> list[str]:
    """Send `edit` to the negotiator, record it in the journal if there is a database, and return any warnings.

    The writer lock is acquired first, so that no administrator's edit is applied without a journal entry. For
    `setfactor` a database error is only a warning: a non-administrator may set a factor, and may lack write access.
    """
    journal_warnings: list[str] = []

    @contextlib.contextmanager
    def handle_journal_errors() -> Iterator[None]:
        try:
            yield
        except Error as error:
            if edit.action != "setfactor":
                raise
            journal_warnings.append(f"the edit was applied, but not recorded in the journal: {error}")

    if database is not None and not database_exists(database):
        database_location = redact_password(resolve_database_location(database))
        raise Error(f"-db: there is no database at {database_location}; create one with `userprio ingest`, or omit -db")
    with contextlib.ExitStack() as stack:
        connection = None
        if database_exists(database):
            with handle_journal_errors():
                connection = stack.enter_context(_open_existing_database(database))
        result = _send_and_verify_edit(edit, duration_seconds, client)
        if connection is not None:
            with handle_journal_errors(), stack.pop_all():
                _save_journal_entry(connection, edit, duration_seconds, result)
    known_names = (get_ad_name(ad) for ad in result.old_snapshot.ads if not is_group_ad(ad))
    return [*_build_unknown_submitter_warnings(edit, known_names), *journal_warnings]


def _send_and_verify_edit(edit: AccountantEdit, duration_seconds: int | None, client: PoolClient) -> _EditResult:
    """Send `edit`, and poll the negotiator until a snapshot shows it. Raise `Error` if none does."""
    old_snapshot = client.fetch_negotiator_state(int(time.time())).snapshot
    edit_time = int(time.time())
    client.send_edit(edit, duration_seconds)
    # The negotiator acknowledges only lease commands. Any other edit may still be queued at the first poll.
    is_acknowledged = duration_seconds is not None or edit.action in LEASE_ACTION_BY_CANCEL_ACTION
    for delay_seconds in _VERIFICATION_DELAYS_SECONDS:
        time.sleep(delay_seconds)
        state = client.fetch_negotiator_state(int(time.time()))
        if is_acknowledged or is_edit_applied(edit, old_snapshot, state.snapshot, state.config.half_life_seconds):
            return _EditResult(edit_time, old_snapshot, state.snapshot)
    access_level = "WRITE" if edit.action == "setfactor" else "ADMINISTRATOR"
    raise Error(
        f"-{edit.action}: the negotiator of {client} did not apply the edit; "
        f"check that you have {access_level} authorization"
    )


def _save_journal_entry(
    connection: Connection, edit: AccountantEdit, duration_seconds: int | None, result: _EditResult
) -> None:
    """Save the two snapshots of `result` and a journal entry for `edit`, and commit."""
    negotiator = register_negotiator(connection, result.new_snapshot.negotiator_name)
    save_live_snapshot(negotiator, result.old_snapshot, result.edit_time - 1, is_permanent=True)
    edited_submitter = edit.submitter if edit.action in ("setaccum", "setbegin") else None
    save_live_snapshot(
        negotiator, result.new_snapshot, int(time.time()), is_permanent=True, edited_submitter=edited_submitter
    )
    if duration_seconds:  # The journal has no duration column, so the action records both flags.
        edit = edit._replace(action=f"duration {duration_seconds} -{edit.action}")
    journal_entry = JournalEntry(result.edit_time, get_current_user(), f"negotiator {negotiator.name}", edit)
    add_journal_entry(connection, journal_entry)
    connection.commit()
