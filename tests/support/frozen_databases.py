"""Restoring a frozen database of fixtures/formats as the test database, and accessing a database directly."""

import contextlib
import gzip
import os
import sqlite3
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from tests.support.ad_builders import FIXTURES, read_text
from userprio.store import schema
from userprio.store.connection import is_postgresql_url
from userprio.store.migration import MIGRATIONS_DIRECTORY

FORMATS_DIRECTORY = FIXTURES / "formats"


def read_fixture_input(file_name):
    """Return the text of `file_name` in the directory of inputs for the database 0001-runs."""
    return read_text(FORMATS_DIRECTORY / f"0001-runs/{file_name}.gz")


@contextlib.contextmanager
def open_raw_connection(database_location=None):
    """Yield a transaction on `database_location` (by default `$USERPRIO_DB`) that bypasses userprio's checks."""
    database_location = database_location or os.environ["USERPRIO_DB"]
    url = f"sqlite:///{database_location}"
    if is_postgresql_url(str(database_location)):
        url = database_location.replace("postgresql:", "postgresql+psycopg:")
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        yield connection


def execute_sql(*statements):
    """Execute `statements` on `$USERPRIO_DB` in one transaction."""
    with open_raw_connection() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


def read_table_rows(database_location=None, schema_name=None):
    """Return the set of rows in each table, keyed by table name. The values are those that the driver returns."""
    with open_raw_connection(database_location) as connection:
        prefix = f"{schema_name}." if schema_name else ""
        return {
            table_name: set(connection.exec_driver_sql(f"SELECT * FROM {prefix}{table_name}"))
            for table_name in sa.inspect(connection).get_table_names(schema_name)
        }


def restore_frozen_database(database_name):
    """Restore `database_name`, which begins with its revision, as `$USERPRIO_DB`, and return that location."""
    database_location = os.environ["USERPRIO_DB"]
    is_postgresql = is_postgresql_url(database_location)
    sqlite_path = Path("restored.db" if is_postgresql else database_location)
    sqlite_path.write_bytes(gzip.decompress((FORMATS_DIRECTORY / f"{database_name}.db.gz").read_bytes()))
    if is_postgresql:
        _copy_to_postgresql(sqlite_path, revision=database_name[:4])
    return database_location


def _copy_to_postgresql(sqlite_path, revision):
    with open_raw_connection() as target, contextlib.closing(sqlite3.connect(sqlite_path)) as source:
        config = Config(attributes={"connection": target})
        config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY))
        command.upgrade(config, revision)
        source.row_factory = sqlite3.Row
        target_metadata = sa.MetaData()
        target_metadata.reflect(target, only=lambda table_name, _: table_name != schema.VERSION_TABLE_NAME)
        for table_name, table in target_metadata.tables.items():
            if rows := list(map(dict, source.execute(f"SELECT * FROM {table_name}"))):
                target.execute(table.insert(), rows)
        # The migrations create no views. Their SQL is the same in both dialects.
        for (statement,) in source.execute("SELECT sql FROM sqlite_master WHERE type = 'view'"):
            target.execute(sa.text(statement))
