"""The entry point of `ingest`: validates the options, and reads each kind of source in order."""

import os
import time
from collections.abc import Callable, Iterable
from datetime import UTC
from typing import NamedTuple

from userprio.commands.ingest.directories import ingest_paths, is_existing_input
from userprio.commands.ingest.session import IngestSession, Summary
from userprio.condor.subprocesses import has_local_pool
from userprio.core.arguments import DatabaseArgument, Paths, normalize_names, normalize_paths, parse_number
from userprio.core.connection_strings import is_connection_string
from userprio.core.errors import CallError, Error
from userprio.core.negotiator.config import NegotiatorConfig
from userprio.core.negotiator.overrides import NO_OVERRIDE
from userprio.core.periods import HOUR, Calendar, TimeZone
from userprio.core.progress import ProgressCallback, ignore_progress
from userprio.core.site import Site
from userprio.core.time_parsing import TimeArgument, parse_calendar_time, parse_time_zone
from userprio.query.context import ReportContext, read_site_file
from userprio.query.site_checks import has_possible_overlap
from userprio.store.connection import (
    build_unsupported_location_error,
    database_exists,
    is_database,
    is_postgresql_url,
    is_same_database,
    redact_password,
    resolve_database_location,
)
from userprio.store.database import DEFAULT_LOCK_TIMEOUT_SECONDS, open_writer
from userprio.store.file_permissions import initialize_database_permissions
from userprio.store.negotiators import SampleOrigin, load_negotiator_choices, resolve_negotiator, save_pool_size
from userprio.store.postgresql_urls import parse_postgresql_url
from userprio.store.registry import add_kept_attribute_names
from userprio.store.site import (
    apply_default_zone,
    check_site_groups,
    initialize_default_zone,
    load_stored_site,
    save_site_text,
    try_check_site_groups,
)
from userprio.store.sqlite_files import is_empty_database_file
lazy from userprio.commands.ingest.pool import ingest_pool
lazy from userprio.commands.ingest.replication import ingest_database
lazy from userprio.condor.config.loader import EmptyConfigError, read_nonempty_config

_MAX_ATTRIBUTE_NAME_LENGTH = 100


class Incomplete(Error):
    """Some sources could not be read. The others were stored, and `summary` has their counts."""

    def __init__(self, summary: Summary) -> None:
        super().__init__("\n".join(summary.errors))
        self.summary = summary


class _ClassifiedSources(NamedTuple):
    database_locations: list[str]
    input_paths: list[str]
    """Files, directories and standard input."""
    error_messages: list[str]
    """An error message for each source that does not exist, is an empty database file, or is a malformed URL."""


class _ParsedSiteFile(NamedTuple):
    text: str
    site: Site


def run_ingest(
    paths: Paths = (),
    *,
    db: DatabaseArgument = None,
    config: Paths = (),
    pool_size: float | None = None,
    pool: str | None = None,
    name: str | None = None,
    at: TimeArgument | None = None,
    tz: str | None = None,
    replace: bool = False,
    keep: str | Iterable[str] = (),
    site: str | os.PathLike[str] | None = None,
    rebuild: bool = False,
    rescan: bool = False,
    dry_run: bool = False,
    wait: float = DEFAULT_LOCK_TIMEOUT_SECONDS,
    on_read: Callable[[int], object] | None = None,
    on_progress: ProgressCallback = ignore_progress,
) -> Summary:
    """Store the new data of `paths` and `pool` in the database `db`, and return a summary of the changes.

    A path is a file, a directory, standard input (`-`) or another userprio database. With neither `paths` nor `pool`,
    the source is this machine's HTCondor. The database is created if it does not exist. `at` is the timestamp of
    `config`, of `pool_size` and of dumps that have none. `tz` is the zone of `at`; the first ingest also stores it
    as the site's zone.

    `on_read` is called with the byte count of each chunk read. `on_progress` is called during an upgrade, a `rebuild`
    or a copy, with the operation, the completed record count and the total record count.

    Raise `Incomplete` if a source failed, after storing the others.
    """
    source_paths, kept_attribute_names = normalize_paths(paths), _parse_keep_option(keep)
    explicit_zone = parse_time_zone(tz)
    if at is not None:  # An invalid value must not create a database. The site's calendar is not known yet.
        parse_calendar_time(at, time.time(), Calendar(explicit_zone or UTC))
    if pool_size is not None:
        pool_size = parse_number("--pool-size", pool_size, require_positive=True)
    should_query_pool = _should_query_pool(source_paths, pool, rebuild)
    has_sources = bool(source_paths) or should_query_pool
    negotiator_config, config_errors = _read_config_option(config, name, is_only_input=not has_sources)
    if not any([has_sources, negotiator_config, pool_size, kept_attribute_names, site, rebuild]):
        raise Error("this machine has no HTCondor configuration; specify history files, a directory or --pool HOST")
    site_ingester = _SiteFileIngester(site, is_only_input=not has_sources)
    if replace and not (config or should_query_pool):
        raise CallError("--replace requires a new configuration; specify it with --config")
    sources = _classify_sources(source_paths, db)
    if rebuild and not (source_paths or pool):
        _validate_rebuild_target(db)
    is_new_database = not dry_run and not database_exists(db)
    if not dry_run and not is_postgresql_url(resolve_database_location(db)):
        initialize_database_permissions(resolve_database_location(db), sources.database_locations)

    initial_zone = site_ingester.zone if tz is None else explicit_zone
    rebuild_warnings: list[str] = []
    with open_writer(
        db, parse_number("--wait", wait), dry_run, rebuild, on_progress, initial_zone, rebuild_warnings.append
    ) as connection:
        add_kept_attribute_names(connection, kept_attribute_names)
        session = IngestSession(
            connection,
            int(time.time()),
            None,
            name or "",
            dry_run,
            explicit_zone=explicit_zone,
            is_rescan=rescan,
            on_read=on_read,
        )
        summary = session.summary
        summary.errors += sources.error_messages
        summary.warnings += rebuild_warnings
        if is_new_database:
            summary.notes.append(f"there was no database at {resolve_database_location(db)}, so one was made")
        if rescan and not has_sources:
            summary.warnings.append("--rescan had nothing to read; specify the history files or --pool HOST")
        # Databases are copied first, so that the files which they have already read are skipped.
        for database_location in sources.database_locations:
            ingest_database(session, database_location, on_progress)
        initialize_default_zone(connection, initial_zone)  # A copied database's zone takes precedence.
        if at is not None:
            session.explicit_time = parse_calendar_time(at, session.now, site_ingester.build_calendar(session, tz))
        if negotiator_config:
            session.save_config(negotiator_config, should_replace=replace)
        if pool_size:
            _save_pool_size_option(session, pool_size)
        site_ingester.save_if_valid(session)
        ingest_paths(session, sources.input_paths)
        session.record_queue_dumps()
        if should_query_pool:
            ingest_pool(session, pool, name, should_save_config=not config, should_replace_config=replace)
        summary.errors += config_errors
        site_ingester.save_or_report_errors(session)
        session.finalize(tz)
    if summary.errors:
        raise Incomplete(summary)
    return summary


def _parse_keep_option(keep: str | Iterable[str]) -> list[str]:
    """Return the attribute names in `keep`. Raise `CallError` for an invalid name."""
    attribute_names = normalize_names(keep)
    for name in attribute_names:
        if not (name.isascii() and name.isidentifier() and len(name) <= _MAX_ATTRIBUTE_NAME_LENGTH):
            raise CallError(f"--keep: invalid attribute name {name!r}; expected a job attribute, such as RequestDisk")
    return attribute_names


def _read_config_option(
    paths: Paths, negotiator_name: str | None, is_only_input: bool
) -> tuple[NegotiatorConfig | None, list[str]]:
    """Return the configuration in `paths`, or else the error of an empty one, which does not block the sources."""
    if not paths:
        return None, []
    try:
        return read_nonempty_config(paths, negotiator_name), []
    except EmptyConfigError as error:
        if is_only_input:
            raise
        return None, [str(error)]


def _should_query_pool(source_paths: list[str], pool: str | None, is_rebuild: bool) -> bool:
    """Return whether to query a live pool. The local pool is the default if no other source is specified."""
    if pool is not None:
        return bool(pool)
    return not source_paths and not is_rebuild and has_local_pool()


def _classify_sources(source_paths: list[str], db: DatabaseArgument) -> _ClassifiedSources:
    """Partition `source_paths` by type. Raise `Error` if none exists, or `CallError` if one is `db` itself."""
    sources = _ClassifiedSources([], [], [])
    for path in dict.fromkeys(source_paths):
        if error_message := _check_source(path):
            sources.error_messages.append(error_message)
        elif is_database(path):
            if is_same_database(path, resolve_database_location(db)):
                raise CallError(f"{redact_password(path)} cannot be copied into itself; name the copy with --db")
            sources.database_locations.append(path)
        else:
            sources.input_paths.append(path)
    if sources.error_messages and not (sources.database_locations or sources.input_paths):
        raise Error("\n".join(sources.error_messages))
    return sources


def _check_source(source: str) -> str | None:
    """Return the reason why `source` cannot be ingested, or None. The message never contains a password."""
    if is_postgresql_url(source):
        try:
            parse_postgresql_url(source)
        except CallError as error:
            return str(error)
    elif not is_existing_input(source):
        if is_connection_string(source):
            return str(build_unsupported_location_error("source", source))
        return f"{source}: no such file or directory"
    elif is_empty_database_file(source):
        return f"{source}: the database file is empty (0 bytes); copy it again, or restore a backup"
    return None


def _validate_rebuild_target(db: DatabaseArgument) -> None:
    """Raise `Error` if the database `db` does not exist."""
    if not database_exists(db):
        database_location = redact_password(resolve_database_location(db))
        raise Error(f"--rebuild: there is no database at {database_location}; specify one with --db")


def _save_pool_size_option(session: IngestSession, pool_size: float) -> None:
    """Store `pool_size` at the start of its hour, so that repeating the option within the hour adds no row."""
    hour_start_time = session.default_time // HOUR * HOUR
    save_pool_size(session.register_negotiator(), hour_start_time, SampleOrigin.COMMAND_LINE, pool_size)


class _SiteFileIngester:
    """Validates and stores the file of `--site`, if there is one.

    An invalid file leaves the stored version in effect, and does not block the other sources. Validation has two
    attempts, because the file's groups may first appear in the sources of the same run.
    """

    def __init__(self, path: str | os.PathLike[str] | None, is_only_input: bool) -> None:
        self._pending_file: _ParsedSiteFile | None = None
        self._error_messages: list[str] = []
        self._is_only_input = is_only_input
        self._site_to_check: Site | None = None
        if path is None:
            return
        try:
            text, site = read_site_file(path, allow_empty=False)
            self._pending_file = _ParsedSiteFile(text, site)
        except Error as error:
            if is_only_input:
                raise
            self._error_messages = [str(error)]

    @property
    def zone(self) -> TimeZone:
        """The file's `timezone`, or None if there is none."""
        return self._pending_file.site.zone if self._pending_file else None

    def build_calendar(self, session: IngestSession, tz: str | None) -> Calendar:
        """Return the calendar of the file, or else of the stored one, in the zone of the option `tz`."""
        if self._pending_file:
            return apply_default_zone(session.connection, self._pending_file.site).build_calendar(tz)
        return load_stored_site(session.connection).build_calendar(tz)

    def save_if_valid(self, session: IngestSession) -> None:
        """Store the file if its groups are already known, so that its schedd lifetimes apply to this run's sources."""
        if not self._pending_file or has_possible_overlap(self._pending_file.site.moves):
            return
        if try_check_site_groups(session.connection, self._pending_file.site) == []:
            self._save_pending_file(session)

    def save_or_report_errors(self, session: IngestSession) -> None:
        """Store the file, or add its errors to the summary of `session`. Call this after all sources are read."""
        if self._pending_file:
            session.commit()
            site = self._pending_file.site
            self._error_messages = check_site_groups(session.connection, site)
            self._error_messages += _create_site_context(session, site).build_move_overlap_errors()
        if self._error_messages:
            session.summary.errors += [
                *self._error_messages,
                "the site file was not stored; the last good one still holds",
            ]
        else:
            self._save_pending_file(session)
            if self._site_to_check:
                session.commit()
                session.summary.warnings += _create_site_context(
                    session, self._site_to_check
                ).build_site_entry_warnings()

    def _save_pending_file(self, session: IngestSession) -> None:
        if self._pending_file:
            changes = save_site_text(session.connection, self._pending_file.text, session.now)
            session.summary.notes += [f"the site file: {change}" for change in changes]
            if changes or self._is_only_input:  # Cron may pass the same file in every run.
                self._site_to_check = self._pending_file.site
        self._pending_file = None


def _create_site_context(session: IngestSession, site: Site) -> ReportContext:
    """Return the context in which reports would apply `site`, for the first negotiator of the database."""
    connection = session.connection
    negotiator = resolve_negotiator(connection, next(iter(load_negotiator_choices(connection)), None))
    site = apply_default_zone(connection, site)
    return ReportContext(negotiator, site, site.build_calendar(), NO_OVERRIDE, is_site_new=True)
