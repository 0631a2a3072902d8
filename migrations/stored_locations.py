"""Redacting the database locations that format 0002 stored, in which a password could remain.

Revision 0003 applies this to the database, and `userprio.store.migration` to its backup. Like a revision, this file
imports nothing from userprio.
"""

import re
from typing import Any
from urllib.parse import unquote

import sqlalchemy as sa
from sqlalchemy import Connection

_PUBLIC_PARAMETERS = ("host", "hostaddr", "port", "dbname", "user", "service", "options")


def redact_stored_locations(connection: Connection, schema_name: str | None = None) -> bool:
    """Redact the tables of format 0002 in `schema_name`, and return whether any row changed."""
    changes = [
        _redact_table(connection, schema_name, "sources", ("place",), "place"),
        _redact_table(connection, schema_name, "copied", ("place", "subject", "hour"), "place"),
        _redact_table(connection, schema_name, "journal", ("id",), "target"),
    ]
    return any(changes)


def _redact_table(
    connection: Connection, schema_name: str | None, table_name: str, key_names: tuple[str, ...], location_name: str
) -> bool:
    """Redact the column `location_name` and any error message. Of rows that become duplicates, keep the latest."""
    column_names = [column["name"] for column in sa.inspect(connection).get_columns(table_name, schema_name)]
    table = sa.table(table_name, *map(sa.column, column_names), schema=schema_name)
    old_rows = [dict(row) for row in connection.execute(sa.select(table)).mappings()]
    old_rows.sort(key=lambda row: row.get("tried_at") or row.get("read_at") or 0)
    new_locations = {location: _redact_location(location) for location in {row[location_name] for row in old_rows}}
    new_rows = [_redact_row(row, location_name, new_locations[row[location_name]]) for row in old_rows]
    if new_rows == old_rows:
        return False
    # Both forms overwrite or unlink the old bytes, which a plain DELETE would leave in the file.
    if connection.dialect.name == "sqlite":
        old_setting = connection.exec_driver_sql("PRAGMA secure_delete").scalar_one()
        connection.exec_driver_sql("PRAGMA secure_delete = ON")
        connection.execute(table.delete())
        connection.exec_driver_sql(f"PRAGMA secure_delete = {old_setting}")
    else:
        connection.exec_driver_sql(f"TRUNCATE {table.fullname}")
    rows_by_key = {tuple(row[name] for name in key_names): row for row in new_rows}
    connection.execute(table.insert(), list(rows_by_key.values()))
    return True


def _redact_row(row: dict[str, Any], location_name: str, new_location: str) -> dict[str, Any]:
    new_row = row | {location_name: new_location}
    if row.get("error"):
        new_row["error"] = new_location.join(map(_redact_text, row["error"].split(row[location_name])))
    return new_row


def _redact_location(location: str) -> str:
    """Return `location` in the form that userprio now stores, so that the next copy finds its status and tokens."""
    if not re.match(r"postgres(ql)?(\+psycopg)?://", location):
        return _redact_text(location)
    masked_url = re.sub(r"(://[^:]*):.*@", r"\1:***@", _redact_text(location), flags=re.S)
    try:
        url = sa.make_url(masked_url)
    except sa.exc.ArgumentError, ValueError:
        return "postgresql://***"
    public_query = {name: value for name, value in url.query.items() if name in _PUBLIC_PARAMETERS}
    return unquote(url.set(query=public_query).render_as_string(hide_password=True))


def _redact_text(text: str) -> str:
    """Return `text`, such as a message or the path of a file that was named after a URL, without passwords."""
    text = re.sub(r"(password\s*=).*", r"\1***", text, flags=re.I | re.S)
    return re.sub(r"([:/]/[^:/]*):.*@", r"\1:***@", text, flags=re.S)
