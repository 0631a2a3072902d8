"""The stored site file, the validation of its group names, and the journal of edits and site file changes."""

import os
import pwd
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from userprio.core.accountant.snapshot import AccountantEdit
from userprio.core.errors import format_suggestions
from userprio.core.groups import ROOT_GROUP, add_ancestor_groups
from userprio.core.periods import TimeZone
from userprio.core.site import Site
from userprio.store import schema
from userprio.store.bulk import allocate_row_id, insert_rows, load_interned_values, load_metadata, save_metadata
from userprio.store.negotiators import load_group_tree_changes, load_negotiator_choices, resolve_negotiator
from userprio.store.registry import compute_json_digest, load_accounts
lazy from userprio.core.site_parser import diff_site_files, parse_site_file
lazy from userprio.core.time_zones import build_zone_identifier, parse_zone_identifier

JOURNAL_TARGET_JOBS = "jobs"
"""The target of an edit to the accounts that are derived from jobs. The target of any other edit names a negotiator."""
JOURNAL_TARGET_SITE = "site"
"""The target of a change to the site file. The entry's action describes the change."""

SITE_FILE_KEY = "site"
"""The metadata key of the site file. Its value is the time at which the file was stored, and the text."""
DEFAULT_ZONE_KEY = "default_time_zone"
"""The metadata key of the identifier of the zone that applies if the site file has no `timezone`. It never changes."""

_UNKNOWN_GROUP_REMEDY = "; correct it, or ingest its configuration first"


class JournalEntry(NamedTuple):
    """One edit to the accounts, or one change to the site file."""

    time: int
    user_name: str
    target: str
    edit: AccountantEdit


class DiscardedSiteFile(NamedTuple):
    """A site file that a merge replaced with a later one."""

    is_from_source: bool
    entries: list[str]
    """The entries that the later file lacks."""


class _GroupReference(NamedTuple):
    """A group name in the site file."""

    group_name: str
    location: str


def get_current_user() -> str:
    """Return the login name of this process for the journal, preceded by the invoking user's under sudo."""
    try:
        login_name = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        login_name = f"uid {os.getuid()}"
    if "SUDO_USER" in os.environ:
        return f"{os.environ['SUDO_USER']} as {login_name}"
    return login_name


def add_journal_entry(connection: Connection, entry: JournalEntry) -> None:
    """Append `entry` to the journal."""
    add_journal_entries(connection, [entry])


def add_journal_entries(connection: Connection, entries: Iterable[JournalEntry]) -> None:
    """Append `entries` to the journal."""
    rows = [
        (row_id, entry.time, entry.user_name, entry.target, *entry.edit)
        for row_id, entry in enumerate(entries, allocate_row_id(connection, schema.journal))
    ]
    insert_rows(connection, schema.journal, rows)


def load_journal_entries(connection: Connection) -> list[JournalEntry]:
    """Return all journal entries, oldest first."""
    columns = schema.journal.c
    query = sa.select(
        columns.time,
        columns.user_name,
        columns.target,
        columns.action,
        columns.submitter,
        sa.cast(columns.value, sa.Double).label("value"),
    )
    return [
        JournalEntry(row.time, row.user_name, row.target, AccountantEdit(row.action, row.submitter, row.value))
        for row in connection.execute(query.order_by(columns.time, columns.id))
    ]


def _load_site_text(connection: Connection) -> tuple[int, str]:
    """Return the time at which the site file was stored and its text, or 0 and an empty string."""
    save_time, text = load_metadata(connection, SITE_FILE_KEY, [0, ""])
    return save_time, text


def load_stored_site(connection: Connection) -> Site:
    """Return the parsed site file, or the defaults if none is stored. Its `zone` is the site's time zone."""
    _, text = _load_site_text(connection)
    return apply_default_zone(connection, parse_site_file(text, "the stored site file") if text else Site())


def compute_site_digest(connection: Connection) -> str:
    """Return a digest of everything that `load_stored_site` reads, without parsing it."""
    return compute_json_digest([load_metadata(connection, key, None) for key in (SITE_FILE_KEY, DEFAULT_ZONE_KEY)])


def load_site_zone(connection: Connection) -> TimeZone:
    """Return the site's time zone: `timezone` of the stored site file, or else the stored default zone."""
    return load_stored_site(connection).zone


def apply_default_zone(connection: Connection, site: Site) -> Site:
    """Return `site`, with the stored default zone if it has no `timezone`. Until one is stored, that is local time."""
    if site.zone is None and (identifier := load_metadata(connection, DEFAULT_ZONE_KEY, None)):
        return site._replace(zone=parse_zone_identifier(identifier))
    return site


def initialize_default_zone(connection: Connection, zone: TimeZone) -> None:
    """Store `zone` as the default zone, unless one is stored. None is this machine's zone."""
    if load_metadata(connection, DEFAULT_ZONE_KEY, None) is None:
        save_metadata(connection, DEFAULT_ZONE_KEY, build_zone_identifier(zone))


def copy_default_zone(source: Connection, target: Connection) -> None:
    """Store the default zone of `source` in `target`, unless `target` has one."""
    identifier = load_metadata(target, DEFAULT_ZONE_KEY, None) or load_metadata(source, DEFAULT_ZONE_KEY, None)
    if identifier:
        save_metadata(target, DEFAULT_ZONE_KEY, identifier)


def save_site_text(connection: Connection, text: str, now: int) -> list[str]:
    """Store `text`, which is a valid site file. Add a description of each change to the journal, and return them."""
    old_save_time, old_text = _load_site_text(connection)
    changes = diff_site_files(old_text, text)
    _add_site_changes(connection, changes, now)
    if text != old_text:
        # The time must increase, because replication selects the later of two site files.
        save_metadata(connection, SITE_FILE_KEY, [max(now, old_save_time + 1), text])
    return changes


def _add_site_changes(connection: Connection, changes: Iterable[str], timestamp: int) -> None:
    user_name = get_current_user()
    entries = (JournalEntry(timestamp, user_name, JOURNAL_TARGET_SITE, AccountantEdit(change)) for change in changes)
    add_journal_entries(connection, entries)


def merge_site_files(source: Connection, target: Connection, now: int) -> DiscardedSiteFile | None:
    """Store the later of the two site files in `target`, whose journal must already include that of `source`.

    Return the other file if it has entries that the journal does not list as removed, and list them so. An earlier
    version of the same file, as in a backup, has none; nor has a file that an earlier merge discarded.
    """
    source_file, target_file = _load_site_text(source), _load_site_text(target)
    if source_file == target_file:
        return None
    (_, discarded_text), (save_time, kept_text) = sorted([source_file, target_file])
    save_metadata(target, SITE_FILE_KEY, [save_time, kept_text])
    change_counts = Counter(entry.edit.action for entry in load_journal_entries(target))
    discarded_entries, removals = [], []
    for change in dict.fromkeys(diff_site_files(discarded_text, kept_text)):
        verb, _, entry_text = change.partition(" ")
        # Each database that stored the entry has its own addition in the journal.
        pending_count = max(change_counts[f"added {entry_text}"], 1) - change_counts[change]
        if verb == "removed" and pending_count > 0:
            discarded_entries.append(entry_text)
            removals += [change] * pending_count
    _add_site_changes(target, removals, max(now, save_time))
    return DiscardedSiteFile(source_file < target_file, discarded_entries) if discarded_entries else None


def check_site_groups(connection: Connection, site: Site, extra_group_names: Iterable[str] = ()) -> list[str]:
    """Return the messages of `try_check_site_groups`, or no messages if the database knows no group yet."""
    return try_check_site_groups(connection, site, extra_group_names) or []


def try_check_site_groups(
    connection: Connection, site: Site, extra_group_names: Iterable[str] = ()
) -> list[str] | None:
    """Return an error message for each group in the awards and moves of `site` that was never configured or used.

    `extra_group_names` count as configured. Return None if the database knows no group yet.
    """
    if not (site.awards or site.moves):
        return []
    references = [_GroupReference(award.group, award.location) for award in site.awards]
    for move in site.moves:
        references += [_GroupReference(name, move.location) for name in (move.source_group, move.target_group)]
    configured_names = {*_load_configured_group_names(connection), *extra_group_names}
    used_names = {account.requested_group for account in load_accounts(connection).values()} - {""}
    known_names = configured_names | used_names
    # Without a configuration, the target of a move defines a new group.
    implied_names = [] if configured_names else [move.target_group for move in site.moves]
    if _find_unknown_references(references, [*known_names, *implied_names]):
        known_names |= _load_snapshot_group_names(connection)  # This is the slowest source, so it is read last.
    if not known_names:
        return None
    return _format_unknown_group_errors(references, [*known_names, *implied_names])


def _find_unknown_references(references: list[_GroupReference], known_names: list[str]) -> list[_GroupReference]:
    lowercase_names = {name.lower() for name in (*add_ancestor_groups(known_names), ROOT_GROUP)}
    return [reference for reference in references if reference.group_name.lower() not in lowercase_names]


def _format_unknown_group_errors(references: list[_GroupReference], known_names: list[str]) -> list[str]:
    unknown_references = _find_unknown_references(references, known_names)
    suggestion_by_name = format_suggestions(
        (reference.group_name for reference in unknown_references), add_ancestor_groups(sorted(known_names))
    )
    return [
        f"{location}: no group {group_name} was ever configured or used"
        f"{suggestion_by_name[group_name] or _UNKNOWN_GROUP_REMEDY}"
        for group_name, location in unknown_references
    ]


def _load_snapshot_group_names(connection: Connection) -> set[str]:
    negotiators = [resolve_negotiator(connection, name) for name in load_negotiator_choices(connection) or [""]]
    return {
        group_name
        for negotiator in negotiators
        for _, group_names, _ in load_group_tree_changes(negotiator)
        for group_name in group_names
    }


def _load_configured_group_names(connection: Connection) -> set[str]:
    knobs_ids = connection.scalars(sa.select(schema.configurations.c.grouping_knobs_id).distinct())
    return {
        group_name
        for knobs in load_interned_values(connection, knobs_ids).values()
        for group_name in knobs.get("GROUP_NAMES", "").replace(",", " ").split()
    }
