"""Creating a database, backing it up, and upgrading it to the current format with Alembic."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection
lazy from alembic import command
lazy from alembic.config import Config
lazy from alembic.util import load_python_file

from userprio.core.errors import Error
from userprio.core.progress import ProgressCallback
from userprio.store import schema
from userprio.store.caches import save_cache_version
from userprio.store.connection import format_driver_error, is_postgresql_url, redact_password
from userprio.store.file_permissions import copy_file_permissions, create_private_file
lazy from userprio.store.views import VIEW_QUERIES, create_views, detach_views

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent
_WHEEL_MIGRATIONS_DIRECTORY = _PACKAGE_DIRECTORY / "_migrations"
_CHECKOUT_MIGRATIONS_DIRECTORY = _PACKAGE_DIRECTORY.parent / "migrations"
MIGRATIONS_DIRECTORY = (
    _WHEEL_MIGRATIONS_DIRECTORY if _WHEEL_MIGRATIONS_DIRECTORY.is_dir() else _CHECKOUT_MIGRATIONS_DIRECTORY
)


class _Grant(NamedTuple):
    privilege: str
    grantee: str
    """A role or PUBLIC, followed by WITH GRANT OPTION if that applies."""


def create_database(connection: Connection) -> None:
    """Create the tables and views of the current format directly, which avoids importing Alembic."""
    schema.build_schema_with_indexes(connection.dialect.name).create_all(connection, checkfirst=False)
    if connection.dialect.name == "postgresql":  # The blocks are compressed already.
        connection.exec_driver_sql("ALTER TABLE aggregates ALTER block SET STORAGE EXTERNAL")
    create_views(connection)
    version_table = sa.Table(
        schema.VERSION_TABLE_NAME, sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
    )
    version_table.create(connection)
    connection.execute(version_table.insert().values(version_num=schema.SCHEMA_REVISION))
    save_cache_version(connection)


def apply_migrations(connection: Connection, target_revision: str, on_progress: ProgressCallback) -> None:
    """Apply the missing revisions up to `target_revision`, inside the transaction of `connection`."""
    config = Config(attributes={"connection": connection, "on_progress": on_progress})
    config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
    command.upgrade(config, target_revision)


def upgrade_database(
    connection: Connection, database_location: str, old_revision: str, on_progress: ProgressCallback
) -> None:
    """Upgrade the tables and views to the current format, and preserve their grants. The caller commits.

    `database_location` and `old_revision` are used in the error message.
    """
    old_grants = _load_grants(connection)
    try:
        old_view_names = detach_views(connection, old_revision)
        apply_migrations(connection, "head", on_progress)
        create_views(connection, old_view_names)
    except sa.exc.DBAPIError as error:
        cause = " ".join(str(error.orig).splitlines()[:2])
        raise Error(
            f"{redact_password(database_location)}: cannot upgrade from format {old_revision} to "
            f"{schema.SCHEMA_REVISION}, and the database is unchanged: {cause}; "
            "if this names a view of yours, drop that view and recreate it after the upgrade"
        ) from None
    for statement in _iter_grant_statements(old_grants):
        connection.exec_driver_sql(statement.replace("%", "%%"))


def release_free_pages(connection: Connection) -> None:
    """Shrink a SQLite file after a committed upgrade, in which the old copies of the tables became free pages."""
    driver_connection = connection.connection.driver_connection
    if isinstance(driver_connection, sqlite3.Connection):
        # VACUUM is atomic. If it lacks disk space, the database is still valid, and later writes reuse the pages.
        with contextlib.suppress(sqlite3.OperationalError):
            driver_connection.execute("VACUUM")


def _load_grants(connection: Connection) -> dict[str, list[_Grant]]:
    """Return the grants on each PostgreSQL table and view, which are lost if an upgrade recreates it."""
    if connection.dialect.name == "sqlite":
        return {}
    query = """
        SELECT relname, privilege_type,
            CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
            || CASE WHEN is_grantable THEN ' WITH GRANT OPTION' ELSE '' END
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'records'::regclass)
            AND relkind IN ('r', 'v')
    """
    grants_by_relation: dict[str, list[_Grant]] = {}
    for relation_name, privilege, grantee in connection.exec_driver_sql(query):
        grants_by_relation.setdefault(relation_name, []).append(_Grant(privilege, grantee))
    return grants_by_relation


def _iter_grant_statements(old_grants: Mapping[str, list[_Grant]]) -> Iterator[str]:
    """Yield the statements that give each current table and view the `old_grants` that it inherits."""
    grant_sources = load_python_file(MIGRATIONS_DIRECTORY, "grant_sources.py")
    job_grants = [grant for name in grant_sources.JOB_TABLE_NAMES for grant in old_grants.get(name, ())]
    for relation_name in [*schema.metadata.tables, *VIEW_QUERIES]:
        candidate_names = (relation_name, *grant_sources.PREDECESSORS_BY_TABLE.get(relation_name, ()))
        for grant in next((old_grants[name] for name in candidate_names if name in old_grants), job_grants):
            yield f"GRANT {grant.privilege} ON {relation_name} TO {grant.grantee}"


def create_backup(connection: Connection, database_location: str, revision: str) -> None:
    """Copy the database of format `revision` to a file beside it (SQLite) or into another schema (PostgreSQL).

    The backup is not readable by more users than the database, and has no passwords.
    """
    if is_postgresql_url(database_location):
        _create_postgresql_backup(connection, f"userprio_backup_{revision}")
        _redact_backup(connection, revision, f"userprio_backup_{revision}")
        return
    backup_path = f"{os.path.realpath(database_location)}.backup-{revision}"  # A link may be in a public directory.
    temporary_path = f"{backup_path}.tmp"
    try:
        _create_sqlite_backup(database_location, temporary_path, revision)
        os.replace(temporary_path, backup_path)
    except (OSError, sqlite3.Error, sa.exc.DBAPIError) as error:
        with contextlib.suppress(OSError):
            os.remove(temporary_path)
        cause = error.strerror if isinstance(error, OSError) else format_driver_error(error)
        raise Error(f"cannot write the backup {backup_path}: {cause}; nothing was upgraded") from error


def _create_sqlite_backup(database_path: str, backup_path: str, revision: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(backup_path)
    create_private_file(backup_path)
    with (
        contextlib.closing(sqlite3.connect(database_path)) as source,
        contextlib.closing(sqlite3.connect(backup_path)) as target,
    ):
        target.execute("PRAGMA journal_mode=OFF")
        source.backup(target)
        with sa.create_engine("sqlite://", creator=lambda: target, poolclass=sa.StaticPool).begin() as connection:
            had_locations = _redact_backup(connection, revision)
        if had_locations:
            target.execute("VACUUM")  # Free pages may hold earlier versions of the rows.
    copy_file_permissions(database_path, backup_path)


def _redact_backup(connection: Connection, revision: str, schema_name: str | None = None) -> bool:
    """Redact the database locations in a backup of format `revision`, and return whether any changed."""
    if revision != "0002":  # No other format stores a password.
        return False
    stored_locations = load_python_file(MIGRATIONS_DIRECTORY, "stored_locations.py")
    return bool(stored_locations.redact_stored_locations(connection, schema_name))


def _create_postgresql_backup(connection: Connection, schema_name: str) -> None:
    connection.execute(sa.schema.DropSchema(schema_name, cascade=True, if_exists=True))
    connection.execute(sa.schema.CreateSchema(schema_name))
    # Default privileges may have given other roles access to the new schema.
    grantees_query = f"""
        SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_namespace, aclexplode(nspacl) WHERE nspname = '{schema_name}' AND grantee <> nspowner
    """
    for (role,) in connection.exec_driver_sql(grantees_query).all():
        connection.exec_driver_sql(f"REVOKE ALL ON SCHEMA {schema_name} FROM {role}".replace("%", "%%"))
    for table_name in map(connection.dialect.identifier_preparer.quote, sa.inspect(connection).get_table_names()):
        connection.exec_driver_sql(f"CREATE TABLE {schema_name}.{table_name} AS TABLE {table_name}")
