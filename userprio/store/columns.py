"""Transferring numpy columns to and from the database. NaN represents NULL."""

import contextlib
import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import sqlalchemy as sa
from sqlalchemy import Connection, Table

from userprio.core.arrays import Floats, Mask, is_known
from userprio.store.bulk import load_rows

_MAX_SQLITE_PARAMETERS = 999

# PostgreSQL's binary COPY format
_COPY_BATCH_SIZE = 5000
_COPY_HEADER = b"PGCOPY\n\xff\r\n\0" + struct.pack("!ii", 0, 0)
_COPY_TRAILER = struct.pack("!h", -1)


def insert_columns(connection: Connection, table: Table, columns: Mapping[str, Floats]) -> None:
    """Insert the rows of `columns`, which maps column names of `table` to arrays of equal length."""
    non_null_columns = {name: column for name, column in columns.items() if is_known(column).any()}
    if not non_null_columns:
        return
    if connection.dialect.name == "sqlite":
        _insert_columns_sqlite(connection, table, non_null_columns)
    else:
        _insert_columns_postgresql(connection, table, non_null_columns)


def _insert_columns_sqlite(connection: Connection, table: Table, columns: Mapping[str, Floats]) -> None:
    """Insert `columns` as floats. SQLite stores NaN as NULL, and an integral value as an integer.

    Statements and parameters dominate the cost. Each statement therefore inserts many rows, and a digit that is the
    same in all rows is written as a literal.
    """
    first_name, *other_names = columns
    literal_by_name = {name: int(columns[name][0]) for name in other_names if _is_constant_digit(columns[name])}
    parameter_names = [first_name, *(name for name in other_names if name not in literal_by_name)]
    matrix = np.column_stack([columns[name] for name in parameter_names])
    column_list = _quote_column_names(connection, [*parameter_names, *literal_by_name])
    # OR FAIL avoids a statement journal. A failure aborts the whole transaction in any case.
    statement_prefix = f"INSERT OR FAIL INTO {table.name} ({column_list}) VALUES "
    row_template = f"({','.join([*'?' * len(parameter_names), *map(str, literal_by_name.values())])})"
    batch_size = _MAX_SQLITE_PARAMETERS // len(columns)
    batched_row_count = len(matrix) // batch_size * batch_size
    batches = matrix[:batched_row_count].reshape(-1, batch_size * len(parameter_names))
    with _open_driver_cursor(connection) as cursor:
        cursor.executemany(statement_prefix + ",".join([row_template] * batch_size), (batch.data for batch in batches))
        cursor.executemany(statement_prefix + row_template, matrix[batched_row_count:].tolist())


def _is_constant_digit(column: Floats) -> bool:
    return column[0] in range(10) and bool((column == column[0]).all())


def _insert_columns_postgresql(connection: Connection, table: Table, columns: Mapping[str, Floats]) -> None:
    matrix = np.column_stack(list(columns.values()))
    is_integer_column = np.array([isinstance(table.c[name].type, sa.Integer) for name in columns])
    statement = f"COPY {table.name} ({_quote_column_names(connection, columns)}) FROM STDIN (FORMAT BINARY)"
    with _open_driver_cursor(connection) as cursor, cursor.copy(statement) as copy_stream:
        copy_stream.write(_COPY_HEADER)
        for start_index in range(0, len(matrix), _COPY_BATCH_SIZE):
            batch = matrix[start_index : start_index + _COPY_BATCH_SIZE]
            copy_stream.write(_encode_copy_rows(batch, is_integer_column))
        copy_stream.write(_COPY_TRAILER)


def _encode_copy_rows(matrix: Floats, is_integer_column: Mask) -> bytes:
    """Return the rows of `matrix` in the binary COPY format.

    A row is its field count, followed by each field's length and bytes. NULL has the length -1 and no bytes.
    """
    row_count, column_count = matrix.shape
    has_value = is_known(matrix)
    rows = np.empty(row_count, [("field_count", ">i2"), ("fields", [("length", ">i4"), ("bits", ">i8")], column_count)])
    rows["field_count"] = column_count
    rows["fields"]["length"] = np.where(has_value, 8, -1)
    integers = np.where(has_value & is_integer_column, matrix, 0).astype(np.int64)
    rows["fields"]["bits"] = np.where(is_integer_column, integers, matrix.view(np.int64))
    # The mask has the layout of `rows`, with a 1 in each byte to send.
    byte_mask = np.ones(
        row_count, [("field_count", "V2"), ("fields", [("length", "V4"), ("bits", "u8")], column_count)]
    )
    byte_mask.view(np.uint8)[:] = 1
    byte_mask["fields"]["bits"] *= has_value
    return bytes(rows.view(np.uint8)[byte_mask.view(bool)].data)


def _quote_column_names(connection: Connection, column_names: Iterable[str]) -> str:
    return ", ".join(map(connection.dialect.identifier_preparer.quote, column_names))


@contextlib.contextmanager
def _open_driver_cursor(connection: Connection) -> Iterator[Any]:
    """Yield a DB-API cursor inside the transaction of `connection`, and wrap its errors as SQLAlchemy does."""
    if not connection.in_transaction():
        connection.begin()
    driver_error_class = connection.dialect.loaded_dbapi.Error
    try:
        with contextlib.closing(connection.connection.cursor()) as cursor:
            yield cursor
    except driver_error_class as error:
        raise sa.exc.DBAPIError(None, None, error) from error


def load_columns(connection: Connection, query: Any) -> Floats:
    """Return the result of `query` as a matrix with one row for each selected column."""
    return _convert_rows_to_columns(load_rows(connection, query), len(query.selected_columns))


def iter_column_batches(connection: Connection, query: Any, batch_size: int) -> Iterator[Floats]:
    """Yield the result of `query` as `load_columns` returns it, in batches of at most `batch_size` result rows."""
    column_count = len(query.selected_columns)
    if connection.dialect.name == "sqlite":  # The driver's cursor streams, and avoids a `Row` object for each row.
        with connection.execute(query) as result:
            while tuples := result.cursor.fetchmany(batch_size):
                yield _convert_rows_to_columns(list(tuples), column_count)
        return
    with connection.execute(query, execution_options={"stream_results": True}) as result:
        for rows in result.partitions(batch_size):
            yield _convert_rows_to_columns(list(map(tuple, rows)), column_count)


def _convert_rows_to_columns(rows: list[Any], column_count: int) -> Floats:
    row_major_values = np.fromiter(itertools.chain.from_iterable(rows), float, len(rows) * column_count)
    return np.ascontiguousarray(row_major_values.reshape(-1, column_count).T)
