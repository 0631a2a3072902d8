"""Opening a database of the current format. A reader never creates one or blocks; a writer holds the writer lock."""

import contextlib
import os
from collections.abc import Callable, Iterator

import sqlalchemy as sa
from sqlalchemy import Connection

from userprio.core.arguments import DatabaseArgument
from userprio.core.errors import Error
from userprio.core.periods import TimeZone
from userprio.core.progress import ProgressCallback, ignore_progress
from userprio.store import schema
from userprio.store.caches import load_cache_version, rebuild_caches
from userprio.store.connection import (
    TEMPORARY_DATABASE,
    ForeignDatabaseError,
    database_exists,
    disable_transaction_timeouts,
    is_postgresql_url,
    open_connection,
    open_postgresql_writer_lock,
    open_sqlite_writer_lock,
    redact_password,
    resolve_database_location,
)
from userprio.store.integrity import DamagedBlockError, delete_damaged_data
lazy from userprio.store.migration import create_backup, create_database, release_free_pages, upgrade_database
lazy from userprio.store.site import initialize_default_zone

# `Connection` is exported so that other packages can annotate with it without importing SQLAlchemy.
__all__ = [
    "DEFAULT_LOCK_TIMEOUT_SECONDS",
    "Connection",
    "convert_damage_errors",
    "open_any_version",
    "open_reader",
    "open_temporary_database",
    "open_writer",
]

DEFAULT_LOCK_TIMEOUT_SECONDS = 600


@contextlib.contextmanager
def open_reader(db: DatabaseArgument) -> Iterator[Connection]:
    """Yield a connection that sees one consistent state of `db`, even during a concurrent ingest."""
    database_location = resolve_database_location(db)
    if not database_exists(database_location):
        _validate_directory_access(database_location)
        raise _build_missing_database_error(database_location)
    with open_connection(database_location, is_writer=False) as connection, convert_damage_errors(database_location):
        revision = _load_schema_revision(connection, database_location)
        if revision is None:
            raise _build_missing_database_error(database_location)
        if revision != schema.SCHEMA_REVISION:
            raise Error(
                f"{redact_password(database_location)}: format {revision} is from an older userprio; "
                f"run `userprio ingest --rebuild` to upgrade it to format {schema.SCHEMA_REVISION}"
            )
        cache_version = load_cache_version(connection)
        if cache_version > schema.CACHE_VERSION:
            raise _build_newer_cache_error(database_location, cache_version)
        if cache_version < schema.CACHE_VERSION:
            raise Error(
                f"{redact_password(database_location)}: cache version {cache_version} is from an older userprio; "
                "run `userprio ingest --rebuild`"
            )
        yield connection


@contextlib.contextmanager
def convert_damage_errors(database_location: str) -> Iterator[None]:
    """Raise a `DamagedBlockError` as an `Error` that names `database_location`."""
    try:
        yield
    except DamagedBlockError as error:
        raise Error(str(error), redact_password(database_location)) from None


@contextlib.contextmanager
def open_any_version(database_location: str) -> Iterator[tuple[Connection, str]]:
    """Yield a reader's connection to `database_location` and its schema revision, which may be an older one."""
    with open_connection(database_location, is_writer=False) as connection:
        disable_transaction_timeouts(connection)
        try:
            revision = _load_schema_revision(connection, database_location)
        except ForeignDatabaseError:
            revision = None
        if revision is None:
            raise Error(
                f"{redact_password(database_location)} is not a userprio database; "
                "name one that `userprio ingest` has written"
            )
        yield connection, revision


def open_temporary_database() -> contextlib.AbstractContextManager[Connection]:
    """Open an empty database on disk that is deleted when it is closed or its process is killed."""
    return open_connection(TEMPORARY_DATABASE, is_writer=True)


@contextlib.contextmanager
def open_writer(
    db: DatabaseArgument,
    lock_timeout_seconds: float = DEFAULT_LOCK_TIMEOUT_SECONDS,
    dry_run: bool = False,
    rebuild: bool = False,
    on_progress: ProgressCallback = ignore_progress,
    upgrade_zone: TimeZone = None,
    on_warning: Callable[[str], object] = lambda _: None,
) -> Iterator[Connection]:
    """Acquire the writer lock on `db`, create or upgrade it if necessary, and yield a connection. The caller commits.

    With `dry_run`, the caller must not commit, and nothing is created on disk. `rebuild` always rebuilds the caches.
    It also deletes damaged samples and snapshots, and reports that to `on_warning`.
    An upgrade stores `upgrade_zone` as the site's default zone.
    """
    database_location = resolve_database_location(db)
    # `dry_run` is tested last, so that a foreign file is always rejected before a lock file is created beside it.
    if not is_postgresql_url(database_location) and not _is_userprio_database(database_location) and dry_run:
        database_location = TEMPORARY_DATABASE
    with contextlib.ExitStack() as stack:
        if is_postgresql_url(database_location):
            stack.enter_context(open_postgresql_writer_lock(database_location, lock_timeout_seconds))
        elif database_location != TEMPORARY_DATABASE:
            stack.enter_context(open_sqlite_writer_lock(database_location, lock_timeout_seconds))
        connection = stack.enter_context(open_connection(database_location, is_writer=True))
        stack.enter_context(convert_damage_errors(database_location))
        _ensure_current_version(connection, database_location, dry_run, rebuild, on_progress, upgrade_zone, on_warning)
        yield connection


def _validate_directory_access(path: str) -> None:
    """Raise `Error` if the directory of `path` cannot be searched, in which case `path` only appears to be missing."""
    directory = os.path.dirname(os.path.abspath(path))
    if os.path.isdir(directory) and not os.access(directory, os.X_OK, effective_ids=True):
        raise Error(f"cannot use the database at {path}: permission denied; you need the right to enter {directory}")


def _is_userprio_database(path: str) -> bool:
    """Return False if `path` is missing or empty. Raise `ForeignDatabaseError` if it has other content."""
    if not os.path.exists(path):
        return False
    with open_connection(path, is_writer=False) as connection:
        return _load_schema_revision(connection, path) is not None


def _ensure_current_version(
    connection: Connection,
    database_location: str,
    dry_run: bool,
    rebuild: bool,
    on_progress: ProgressCallback,
    upgrade_zone: TimeZone,
    on_warning: Callable[[str], object],
) -> None:
    """Create or upgrade the schema and rebuild outdated caches in one transaction, so that a kill changes nothing."""
    revision = _load_schema_revision(connection, database_location)
    if revision is None:
        create_database(connection)
    elif revision != schema.SCHEMA_REVISION:
        if not dry_run:
            create_backup(connection, database_location, revision)
        upgrade_database(connection, database_location, revision, on_progress)
        initialize_default_zone(connection, upgrade_zone)
    cache_version = load_cache_version(connection)
    if cache_version > schema.CACHE_VERSION and not rebuild:
        raise _build_newer_cache_error(database_location, cache_version)
    if rebuild:
        for warning in delete_damaged_data(connection):
            on_warning(warning)
    if rebuild or cache_version != schema.CACHE_VERSION:
        rebuild_caches(connection, on_progress)
    if not dry_run:
        connection.commit()
        if revision not in (None, schema.SCHEMA_REVISION):
            release_free_pages(connection)


def _build_missing_database_error(database_location: str) -> Error:
    return Error(
        f"there is no database at {redact_password(database_location)}; "
        "make one with `userprio ingest`, or name one with --db"
    )


def _build_newer_cache_error(database_location: str, cache_version: int) -> Error:
    return Error(
        f"{redact_password(database_location)}: cache version {cache_version} is from a newer userprio, "
        "and the database is unchanged; upgrade userprio"
    )


def _load_schema_revision(connection: Connection, database_location: str) -> str | None:
    """Return the schema revision, or None if the database is empty. Raise `Error` if it is foreign or too new."""
    table_names = sa.inspect(connection).get_table_names()
    if not table_names:
        return None
    if schema.VERSION_TABLE_NAME not in table_names:
        raise ForeignDatabaseError(database_location)
    revision = connection.scalar(sa.select(sa.table(schema.VERSION_TABLE_NAME, sa.column("version_num"))))
    if revision is None:
        raise ForeignDatabaseError(database_location)
    if revision > schema.SCHEMA_REVISION:
        raise Error(
            f"{redact_password(database_location)}: format {revision} is from a newer userprio, "
            "and the database is unchanged; upgrade userprio"
        )
    return str(revision)
