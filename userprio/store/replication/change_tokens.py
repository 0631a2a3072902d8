"""A change token for each hour of stored data, by which replication finds the hours to copy.

A new random token is assigned whenever an hour's data changes. A token that has been replicated therefore identifies
the same contents, even if the source was since replaced by another database or by an older backup of itself.
"""

import itertools
import os
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from userprio.core.periods import HOUR, Period
from userprio.store import schema
from userprio.store.bulk import delete_rows, load_rows, upsert_rows

_TOKEN_BYTES = 7
_HOUR_BATCH_SIZE = 7 * 24

_NEGOTIATOR_TIME_COLUMNS = (
    schema.pool_sizes.c.time,
    schema.machine_samples.c.time,
    schema.samples.c.time,
    schema.snapshots.c.time,
    schema.partial_snapshot_ads.c.time,
    schema.usage_counters.c.time,
    schema.configurations.c.start_time,
    schema.configuration_versions.c.start_time,
)


class TokenCategory(StrEnum):
    """The kind of data that a token covers. The values are stored."""

    JOBS = "jobs"  # A job belongs to the hour in which it ended or was last observed.
    NEGOTIATORS = "negotiators"


class HourToken(NamedTuple):
    """The change token of one hour."""

    hour_start: int
    token: int


class ChangedHours(NamedTuple):
    """A batch of a source's hours that are copied together."""

    category: TokenCategory
    hour_tokens: list[HourToken]

    @property
    def period(self) -> Period:
        """The period from the start of the first hour to the end of the last."""
        return Period(self.hour_tokens[0].hour_start, self.hour_tokens[-1].hour_start + HOUR)


def mark_changed(connection: Connection, category: TokenCategory, timestamps: Iterable[int]) -> None:
    """Assign a new token in `category` to the hour of each of `timestamps`."""
    token = int.from_bytes(os.urandom(_TOKEN_BYTES))
    hour_starts = sorted({timestamp // HOUR * HOUR for timestamp in timestamps})
    upsert_rows(connection, schema.change_tokens, [(category, hour_start, token) for hour_start in hour_starts])


def mark_negotiator_data_changed(connection: Connection) -> None:
    """Assign a new token to every hour that has negotiator data."""
    for time_column in _NEGOTIATOR_TIME_COLUMNS:
        hour_starts = connection.scalars(sa.select(time_column - time_column % HOUR).distinct()).all()
        mark_changed(connection, TokenCategory.NEGOTIATORS, hour_starts)


def iter_changed_hours(
    source: Connection, target: Connection, source_location: str, category: TokenCategory
) -> Iterator[ChangedHours]:
    """Yield the hours of `category` that changed in `source` since `target` copied `source_location`, oldest first."""
    source_columns, target_columns = schema.change_tokens.c, schema.replicated_tokens.c
    replicated_query = sa.select(target_columns.hour_start, target_columns.token).where(
        target_columns.database_location == source_location, target_columns.category == category
    )
    replicated_rows = set(load_rows(target, replicated_query))
    current_query = sa.select(source_columns.hour_start, source_columns.token).where(
        source_columns.category == category
    )
    current_rows = load_rows(source, current_query.order_by(source_columns.hour_start))
    for is_replicated, consecutive_rows in itertools.groupby(current_rows, lambda row: row in replicated_rows):
        if not is_replicated:
            for batch in itertools.batched(consecutive_rows, _HOUR_BATCH_SIZE, strict=False):
                yield ChangedHours(category, list(map(HourToken._make, batch)))


def save_replicated_tokens(target: Connection, source_location: str, changed_hours: ChangedHours) -> None:
    """Record in `target` that `changed_hours` have been copied from `source_location`."""
    rows = [(source_location, changed_hours.category, *hour_token) for hour_token in changed_hours.hour_tokens]
    upsert_rows(target, schema.replicated_tokens, rows)


def delete_replicated_tokens(target: Connection, source_location: str) -> None:
    """Delete the tokens that `target` has copied from `source_location`, so that every hour is copied again."""
    delete_rows(target, schema.replicated_tokens, [(source_location,)])
