"""Locating a SQLite or PostgreSQL database, connecting to it, and acquiring its writer lock.

A database location is a file path or a `postgresql://` URL. Driver errors are converted to one-line `Error` messages.
"""

import contextlib
import fcntl
import os
import pwd
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
lazy import shlex
lazy import sqlite3
lazy from urllib.parse import quote

lazy import sqlalchemy as sa
lazy from sqlalchemy import Connection

from userprio.core.arguments import DatabaseArgument
from userprio.core.connection_strings import is_connection_string
from userprio.core.errors import CallError, Error
from userprio.store import sqlite_files
lazy from userprio.store.postgresql_urls import build_invalid_url_error, format_redacted_url, parse_postgresql_url

TEMPORARY_DATABASE = ""
"""SQLite's name for a database that is deleted when it is closed."""

_SQLITE_BUSY_TIMEOUT_SECONDS = 60
_SQLITE_WRITER_PRAGMAS = (
    "page_size=16384",
    "journal_mode=WAL",
    "synchronous=NORMAL",
    "cache_size=-6000",
    "wal_autocheckpoint=500",
)

_POSTGRESQL_CONNECT_TIMEOUT_SECONDS = 30
_MIN_VERSION_WITH_TRANSACTION_TIMEOUT = (17,)
_CREATEDB_COMMAND = "createdb --encoding UTF8 --template template0 NAME"
_MISSING_DATABASE_PATTERN = r'database ".*" does not exist'
"""Matches the server's message, because a failed connection attempt has no error code."""
_WRITER_LOCK_KEY = 0x7573657270726F
"""The key of the PostgreSQL advisory lock that a writer holds until it closes."""
_TRANSACTION_LOCK_KEY = 0x75736572707270
"""The key of the PostgreSQL advisory lock that each transaction of a writer acquires."""

_LOCK_POLL_INTERVAL_SECONDS = 0.05


class ForeignDatabaseError(Error):
    """The file or database at `database_location` was not created by userprio."""

    def __init__(self, database_location: str) -> None:
        super().__init__(
            f"{redact_password(database_location)} is not a userprio database, and is unchanged; name another with --db"
        )


class TruncatedDatabaseError(Error):
    """The SQLite file at `path` is shorter than its header states."""

    def __init__(self, path: str) -> None:
        super().__init__(f"{path}: the database is truncated, and is unchanged; copy it again, or restore a backup")


def resolve_database_location(db: DatabaseArgument) -> str:
    """Return the path or URL to which `db` refers. Raise `CallError` if it cannot name a database."""
    option_name = "--db"
    if db is None:
        option_name, db = "USERPRIO_DB", os.environ.get("USERPRIO_DB") or _get_default_database_path()
    location = os.fspath(db)
    if is_postgresql_url(location):
        parse_postgresql_url(location)
        return location
    path = location.removeprefix("sqlite:///")
    if not path:
        raise CallError("--db is empty; expected a path or a postgresql:// URL")
    if is_connection_string(path):
        raise build_unsupported_location_error(option_name, location)
    if os.path.isdir(path):
        example_path = os.path.join(path, "userprio.db")
        raise CallError(f"{option_name}: {path} is a directory; expected a file, such as {example_path}")
    return os.path.expanduser(path)


def build_unsupported_location_error(option_name: str, location: str) -> CallError:
    """Return the error for `location`, which is neither a path nor a PostgreSQL URL. It names at most the scheme."""
    scheme_match = re.match(r"([\w+]+)://", location)
    problem = f"unsupported URL scheme {scheme_match[1]!r}" if scheme_match else "malformed URL or connection string"
    return CallError(f"{option_name}: {problem}; expected a path or a postgresql:// URL")


def _get_default_database_path() -> str:
    data_directory = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return os.path.expanduser(f"{data_directory}/userprio/userprio.db")


def is_postgresql_url(location: str) -> bool:
    """Return whether `location` is a PostgreSQL URL rather than a path."""
    return re.match(r"postgres(ql)?(\+psycopg)?://", location) is not None


def is_database(source: str) -> bool:
    """Return whether the ingest source `source` is a database, of userprio or of any other program."""
    return is_postgresql_url(source) or sqlite_files.has_sqlite_signature(source)


def is_same_database(first_location: str, second_location: str) -> bool:
    """Return whether `first_location` and `second_location` are the same URL or the same existing file."""
    if is_postgresql_url(first_location) or is_postgresql_url(second_location):
        return first_location == second_location
    return (
        os.path.exists(first_location)
        and os.path.exists(second_location)
        and os.path.samefile(first_location, second_location)
    )


def database_exists(db: DatabaseArgument) -> bool:
    """Return whether `db` is an existing file or a URL. The server is not contacted."""
    location = resolve_database_location(db)
    return is_postgresql_url(location) or os.path.exists(location)


def redact_password(location: str) -> str:
    """Return the form of the path or URL `location` that may be printed or stored."""
    return format_redacted_url(location) if is_postgresql_url(location) else location


@contextlib.contextmanager
def open_connection(location: str, is_writer: bool) -> Iterator[Connection]:
    """Yield a connection to `location`, without the writer lock or a format check. Raise driver errors as `Error`."""
    if is_postgresql_url(location):
        connection_context = _open_postgresql_connection(location, is_writer)
    else:
        connection_context = _open_sqlite_writer(location) if is_writer else _open_sqlite_reader(location)
    try:
        with connection_context as connection:
            yield connection
    except (sa.exc.DBAPIError, sqlite3.Error) as error:
        error_code = getattr(_get_driver_error(error), "sqlite_errorcode", None)
        is_unreadable = error_code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT)
        if is_unreadable and sqlite_files.is_truncated_database(location):
            raise TruncatedDatabaseError(location) from None
        if is_unreadable and sqlite_files.has_sqlite_signature(location):
            raise Error(
                f"{location}: the database is damaged: {format_driver_error(error)}; restore a backup"
            ) from None
        if error_code == sqlite3.SQLITE_NOTADB:
            raise ForeignDatabaseError(location) from None
        message = _format_database_error(error, location, is_writer)
        raise Error(f"cannot use the database at {redact_password(location)}: {message}") from None


def format_driver_error(error: Exception) -> str:
    """Return the first line of the driver's message in `error`."""
    return str(_get_driver_error(error)).strip().partition("\n")[0]


def _get_driver_error(error: Exception) -> Exception:
    return getattr(error, "orig", error)


def _format_database_error(error: Exception, location: str, is_writer: bool) -> str:
    """Return the cause of `error`, followed by the remedy if one is known."""
    cause = format_driver_error(error)
    if is_postgresql_url(location):
        if re.search(_MISSING_DATABASE_PATTERN, cause):
            return f"{cause}; it must be created first, as with `{_CREATEDB_COMMAND}`"
        if "invalid connection option" in cause and "password" in location.lower():
            return "invalid connection option; in a password, write & as %26"  # The name may be part of the password.
        return cause
    # SQLite does not report why it cannot open a file.
    real_path = os.path.realpath(location)
    existing_paths = [path for path in (real_path, f"{real_path}-wal", f"{real_path}-shm") if os.path.isfile(path)]
    for path in existing_paths:
        if not os.access(path, os.R_OK, effective_ids=True):
            return f"permission denied; you need the right to read {path}, which belongs to {_get_file_owner(path)}"
    if is_writer and not all(os.access(path, os.W_OK, effective_ids=True) for path in existing_paths):
        return f"{cause}; {_format_write_permission_remedy(real_path)}"
    return cause


def _format_write_permission_remedy(path: str) -> str:
    """Return the remedy for a user who cannot write to the existing database at `path`."""
    if os.stat(path).st_uid == os.geteuid():
        return "you own it, so give yourself the right to write to it, its directory and the files beside it"
    return f"run this as its owner, {_get_file_owner(path)}"


def _get_file_owner(path: str) -> str:
    user_id = os.stat(path).st_uid
    try:
        return pwd.getpwuid(user_id).pw_name
    except KeyError:
        return f"user {user_id}"


@contextlib.contextmanager
def _open_sqlite_reader(path: str) -> Iterator[Connection]:
    with sqlite_files.open_immutable_reader_lock(path) as is_immutable:
        engine = _create_sqlite_engine(partial(_connect_sqlite_reader, path, is_immutable), begin_statement="BEGIN")
        with engine.connect() as connection:
            if sqlite_files.has_partial_last_page(path, connection.exec_driver_sql("PRAGMA page_size").scalar_one()):
                raise TruncatedDatabaseError(path)
            yield connection


@contextlib.contextmanager
def _open_sqlite_writer(path: str) -> Iterator[Connection]:
    driver_connection = _connect_sqlite_writer(path)
    with _create_sqlite_engine(lambda: driver_connection, begin_statement="BEGIN IMMEDIATE").connect() as connection:
        if path == TEMPORARY_DATABASE:
            yield connection
            return
        driver_connection.execute("SELECT count(*) FROM sqlite_master").fetchall()  # Creates the -wal and -shm files.
        sqlite_files.set_side_file_owners(path)
        # Closing any descriptor of the file releases SQLite's locks, so this one is closed after the connection.
        with open(path, "rb") as database_file:
            if sqlite_files.has_immutable_reader(database_file.fileno()):
                driver_connection.execute("PRAGMA wal_autocheckpoint=0")
            try:
                yield connection
            finally:
                should_checkpoint = not sqlite_files.has_immutable_reader(database_file.fileno())
                _close_preserving_wal(connection, path, should_checkpoint)


def _create_sqlite_engine(connect: Callable[[], sqlite3.Connection], begin_statement: str) -> sa.Engine:
    """Return an engine that starts each transaction with `begin_statement`.

    With the driver's implicit transactions, a failed revision would stay partially applied.
    """
    engine = sa.create_engine("sqlite://", creator=connect, poolclass=sa.NullPool)
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(begin_statement))
    return engine


def _connect_sqlite_writer(path: str) -> sqlite3.Connection:
    driver_connection = sqlite3.connect(path, timeout=_SQLITE_BUSY_TIMEOUT_SECONDS, isolation_level=None)
    for pragma in _SQLITE_WRITER_PRAGMAS:
        driver_connection.execute(f"PRAGMA {pragma}")
    return driver_connection


def _connect_sqlite_reader(path: str, is_immutable: bool = False) -> sqlite3.Connection:
    uri = f"file:{quote(os.fsencode(os.path.realpath(path)))}?mode=ro&immutable={is_immutable:d}"
    return sqlite3.connect(uri, uri=True, timeout=_SQLITE_BUSY_TIMEOUT_SECONDS, isolation_level=None)


def _close_preserving_wal(connection: Connection, path: str, should_checkpoint: bool) -> None:
    """Close the writer's `connection`, and preserve the -wal and -shm files, which read-only users need."""
    connection.rollback()
    driver_connection = connection.connection.driver_connection
    if should_checkpoint and driver_connection is not None:
        driver_connection.execute("PRAGMA busy_timeout=200")
        driver_connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    # The last connection to close deletes the two files, unless it is read-only.
    with contextlib.closing(_connect_sqlite_reader(path)) as reader:
        reader.execute("SELECT count(*) FROM sqlite_master").fetchall()
        connection.close()


@contextlib.contextmanager
def _open_postgresql_connection(location: str, is_writer: bool) -> Iterator[Connection]:
    with _create_postgresql_engine(location, is_writer).connect() as connection:
        driver_connection: Any = connection.connection.driver_connection
        encoding = driver_connection.info.parameter_status("server_encoding")
        if encoding != "UTF8":
            raise Error(
                f"{redact_password(location)}: the database has the encoding {encoding}; expected UTF8; "
                f"create one with `{_CREATEDB_COMMAND}`, and move any data into it with pg_dump"
            )
        yield connection


def _create_postgresql_engine(location: str, is_writer: bool) -> sa.Engine:
    url = parse_postgresql_url(location).set(drivername="postgresql+psycopg")
    try:
        # A connection pooler may switch to a session that lacks a prepared statement.
        connect_arguments: dict[str, int | str | None] = {"prepare_threshold": None, "client_encoding": "UTF8"}
        if "connect_timeout" not in url.query:
            connect_arguments["connect_timeout"] = _POSTGRESQL_CONNECT_TIMEOUT_SECONDS
        engine = sa.create_engine(
            url,
            poolclass=sa.NullPool,
            paramstyle="format",
            connect_args=connect_arguments,
            isolation_level="READ COMMITTED" if is_writer else "REPEATABLE READ",
        )
    except sa.exc.ArgumentError, ValueError:
        raise build_invalid_url_error() from None
    except ImportError:
        install_command = shlex.join([sys.executable, "-m", "pip", "install", "psycopg[binary]"])
        raise Error(f"PostgreSQL needs psycopg; install it with `{install_command}`") from None
    if is_writer:
        sa.event.listen(engine, "begin", disable_transaction_timeouts)
        sa.event.listen(engine, "begin", _acquire_transaction_lock)
    return engine


def disable_transaction_timeouts(connection: Connection) -> None:
    """Exempt the current transaction from the PostgreSQL server's limits on its duration and on its idle time."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        if (connection.dialect.server_version_info or ()) >= _MIN_VERSION_WITH_TRANSACTION_TIMEOUT:
            connection.exec_driver_sql("SET LOCAL transaction_timeout = 0")


def _acquire_transaction_lock(connection: Connection) -> None:
    """Wait for the last transaction of the previous writer.

    A killed writer loses the writer lock immediately, while the server may still be committing its transaction.
    """
    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_TRANSACTION_LOCK_KEY})")


def _acquire_writer_lock(try_lock: Callable[[], bool], location: str, timeout_seconds: float) -> None:
    """Call `try_lock` until it returns True. Raise `Error` after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not try_lock():
        if time.monotonic() >= deadline:
            raise Error(
                f"timed out after {timeout_seconds:g} s waiting for the writer lock on {redact_password(location)}; "
                "check the other userprio process, or increase --wait"
            )
        time.sleep(_LOCK_POLL_INTERVAL_SECONDS)


@contextlib.contextmanager
def open_sqlite_writer_lock(path: str, timeout_seconds: float) -> Iterator[None]:
    """Hold the lock file beside the database at `path`. Raise `Error` if it is not free within `timeout_seconds`."""

    def try_lock() -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    try:
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        lock_descriptor = sqlite_files.open_lock_file(path)
    except OSError as error:
        remedy = "name another place with --db"
        if isinstance(error, PermissionError) and os.path.exists(path):
            remedy = _format_write_permission_remedy(path)  # Another path would create a second database.
        raise Error(f"cannot write to {path}: {error.strerror}; {remedy}") from error
    try:
        _acquire_writer_lock(try_lock, path, timeout_seconds)
        yield
    finally:
        os.close(lock_descriptor)


@contextlib.contextmanager
def open_postgresql_writer_lock(url: str, timeout_seconds: float) -> Iterator[None]:
    """Hold the advisory writer lock at `url`. Raise `Error` if it is not free within `timeout_seconds`.

    A separate transaction holds the lock, because a pooler may run each of the writer's in a different session.
    """

    def try_lock() -> bool:
        lock_connection.rollback()
        disable_transaction_timeouts(lock_connection)
        lock_key = sa.literal(_WRITER_LOCK_KEY, sa.BigInteger)
        if lock_connection.scalar(sa.select(sa.func.pg_try_advisory_xact_lock(lock_key))):
            return True
        lock_connection.rollback()
        return False

    with open_connection(url, is_writer=False) as lock_connection:
        # This level holds no snapshot, which would block vacuuming.
        lock_connection.execution_options(isolation_level="READ COMMITTED")
        _acquire_writer_lock(try_lock, url, timeout_seconds)
        yield
