"""Multi-row statements that work on both SQLite and PostgreSQL, and the shared tables of interned values and metadata.

The rows bypass SQLAlchemy's type conversion, so they must hold plain values: `int`, not an `IntEnum` member.
"""

import functools
import hashlib
import importlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, Table

from userprio.store import schema

_VALUES_CLAUSE_PATTERN = re.compile(r"(?<= VALUES )(\(.*?\))")
_UPSERT_BATCH_SIZE = 500

type SqlRows = Sequence[Sequence[Any]]
type ConflictUpdate = Callable[[Any], Mapping[str, Any]]
"""Takes the columns of the row that conflicts, and returns the new values of the existing row by column name."""


def load_rows(connection: Connection, statement: sa.Executable) -> list[Any]:
    """Return the result of `statement` as the driver's tuples, which avoids a `Row` object for each row."""
    with connection.execute(statement) as result:
        return list(result.cursor.fetchall())


def insert_rows(connection: Connection, table: Table, rows: SqlRows) -> None:
    """Insert `rows`, each of which has all columns of `table` in order."""
    _execute_many(connection, str(table.insert().compile(connection)), rows)


def upsert_rows(connection: Connection, table: Table, rows: SqlRows, on_conflict: ConflictUpdate | None = None) -> None:
    """Insert `rows`. An existing row with the same key is replaced, or updated as `on_conflict` specifies."""
    if not rows:
        return
    statement = _compile_upsert(connection.dialect, table, on_conflict)
    # One PostgreSQL statement must not change a row twice.
    if connection.dialect.name != "sqlite" and _has_unique_keys(table, rows):
        _execute_multirow(connection, statement, rows)
    else:
        _execute_many(connection, statement, rows)


def keep_existing_row(_conflicting_row: Any) -> Mapping[str, Any]:
    """Return no new values. As the `on_conflict` of `upsert_rows`, this leaves the existing row unchanged."""
    return {}


def delete_rows(connection: Connection, table: Table, keys: SqlRows) -> None:
    """Delete the rows of `table` that match `keys`, which are primary keys or prefixes of equal length."""
    if keys:
        key_columns = list(table.primary_key)[: len(keys[0])]
        statement = table.delete().where(*(column == sa.bindparam(column.name) for column in key_columns))
        _execute_many(connection, str(statement.compile(connection)), keys)


def _execute_many(connection: Connection, statement: str, rows: SqlRows) -> None:
    """Execute `statement` with each of `rows` as positional parameters, which are many times faster than named ones."""
    if rows:
        connection.exec_driver_sql(statement, list(map(tuple, rows)))


def _has_unique_keys(table: Table, rows: SqlRows) -> bool:
    key_length = len(table.primary_key)
    return len({tuple(row[:key_length]) for row in rows}) == len(rows)


def _execute_multirow(connection: Connection, statement: str, rows: SqlRows) -> None:
    """Execute `statement` with many `rows` in its VALUES clause. On a server, a statement costs far more than a row."""
    prefix, row_template, suffix = _VALUES_CLAUSE_PATTERN.split(statement, maxsplit=1)
    for batch in itertools.batched(rows, _UPSERT_BATCH_SIZE, strict=False):
        parameters = tuple(itertools.chain.from_iterable(batch))
        connection.exec_driver_sql(prefix + ", ".join([row_template] * len(batch)) + suffix, parameters)


@functools.lru_cache(maxsize=64)
def _compile_upsert(dialect: sa.Dialect, table: Table, on_conflict: ConflictUpdate | None) -> str:
    statement = importlib.import_module(f"sqlalchemy.dialects.{dialect.name}").insert(table)
    conflicting_row = statement.excluded
    if on_conflict:
        new_values = on_conflict(conflicting_row)
    else:
        new_values = {column.name: conflicting_row[column.name] for column in table.c if not column.primary_key}
    if new_values:
        statement = statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=new_values)
    else:
        statement = statement.on_conflict_do_nothing()
    return str(statement.compile(dialect=dialect))


def build_in_clause(
    connection: Connection, column: sa.ColumnElement[Any], values: Iterable[Any]
) -> sa.ColumnElement[bool]:
    """Return the condition `column IN values`, with a single bound parameter for any number of `values`."""
    if connection.dialect.name == "sqlite":
        return column.in_(sa.select(sa.func.json_each(json.dumps(list(values))).table_valued("value")))
    return column == sa.any_(sa.literal(list(values), sa.ARRAY(column.type)))


def allocate_row_id(connection: Connection, table: Table) -> int:
    """Return an id above all those in `table`. The writer lock prevents a concurrent allocation."""
    return int(connection.scalar(sa.select(sa.func.max(table.c.id))) or 0) + 1


def compute_digest(data: bytes) -> str:
    """Return the 12-byte BLAKE2b digest of `data` in hexadecimal."""
    return hashlib.blake2b(data, digest_size=12).hexdigest()


def intern_values(connection: Connection, values: Sequence[Any]) -> list[int]:
    """Return the id of each of the JSON-serializable `values`, and store those that are new."""
    json_texts = [json.dumps(value, separators=(",", ":")) for value in values]
    digests = [compute_digest(text.encode()) for text in json_texts]
    digest_table = schema.interned_digests
    query = sa.select(digest_table).where(build_in_clause(connection, digest_table.c.digest, digests))
    id_by_digest = dict(load_rows(connection, query))
    new_texts = {digest: text for digest, text in zip(digests, json_texts, strict=True) if digest not in id_by_digest}
    if new_texts:
        first_id = allocate_row_id(connection, schema.interned_values)
        new_ids = {digest: value_id for value_id, digest in enumerate(new_texts, first_id)}
        insert_rows(connection, schema.interned_values, [(new_ids[digest], text) for digest, text in new_texts.items()])
        insert_rows(connection, digest_table, list(new_ids.items()))
        id_by_digest |= new_ids
    return [id_by_digest[digest] for digest in digests]


def load_interned_values(connection: Connection, value_ids: Iterable[int]) -> dict[int, Any]:
    """Return the interned value for each of `value_ids`."""
    table = schema.interned_values
    query = sa.select(table).where(build_in_clause(connection, table.c.id, set(value_ids)))
    return {value_id: json.loads(value_json) for value_id, value_json in load_rows(connection, query)}


def load_metadata(connection: Connection, key: str, default: Any) -> Any:
    """Return the metadata value that is stored under `key`, or `default`."""
    table = schema.metadata_entries
    value_json = connection.scalar(sa.select(table.c.value).where(table.c.name == key))
    return default if value_json is None else json.loads(value_json)


def save_metadata(connection: Connection, key: str, value: Any) -> None:
    """Store the JSON-serializable `value` under `key`."""
    upsert_rows(connection, schema.metadata_entries, [(key, json.dumps(value))])
