"""The cache behind the view `daily_usage`, and the record of which of its rows are stale.

A change to the jobs marks rows as stale in its own transaction, so the next ingest repairs them even after a kill.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from userprio.core.periods import Period, merge_periods
from userprio.store import schema
from userprio.store.bulk import (
    build_in_clause,
    delete_rows,
    insert_rows,
    load_metadata,
    load_rows,
    save_metadata,
    upsert_rows,
)

_STALE_USAGE_KEY = "stale_daily_usage"
_INPUTS_KEY = "daily_usage_inputs"

_COLUMNS = schema.daily_totals.c


class StaleUsage(NamedTuple):
    """The usage that changed since the daily totals were computed: that of `account_ids` during `periods`."""

    periods: Sequence[Period] = ()
    account_ids: Sequence[int] = ()


class DailyUsageInputs(NamedTuple):
    """The inputs, other than jobs, from which the stored daily totals were computed."""

    settings_digest: str = ""
    """A digest of the stored settings. It can be computed without parsing them."""
    inferred_tree_digest: str = ""
    """A digest of the group tree if it is inferred from the jobs, or else empty."""
    periods_by_digest: Mapping[str, Sequence[Sequence[int]]] = frozendict()
    """The periods in which each configuration, rate and move is effective."""
    spelling_by_lowercase: Mapping[str, str] = frozendict()
    """The newest name of each group whose letter case differs between configurations."""
    active_account_ids: Sequence[int] = ()
    """If the group tree is inferred from the jobs, the accounts from which it was inferred."""


class DailyKey(NamedTuple):
    """The group and the submitter of a row."""

    group_name: str
    submitter: str


class DailyTotals(NamedTuple):
    """Rows of `daily_totals` as parallel columns. None is unknown."""

    day: list[str]
    """An ISO date."""
    key: list[DailyKey]
    job_count: list[int]
    slot_ms: list[int]
    core_ms: list[int | None]
    gpu_ms: list[int | None]
    cost: list[float | None]


def load_stale_usage(connection: Connection) -> StaleUsage:
    """Return the usage that `mark_usage_stale` has marked since the last `save_daily_usage_inputs`."""
    periods, account_ids = load_metadata(connection, _STALE_USAGE_KEY, StaleUsage())
    return StaleUsage(list(map(Period._make, periods)), account_ids)


def mark_usage_stale(connection: Connection, periods: Iterable[Period], account_ids: Iterable[int]) -> None:
    """Record that the usage of `account_ids` during `periods` has changed."""
    old_usage = load_stale_usage(connection)
    new_usage = StaleUsage(
        merge_periods([*old_usage.periods, *periods]), sorted({*old_usage.account_ids, *account_ids})
    )
    save_metadata(connection, _STALE_USAGE_KEY, new_usage)


def load_daily_usage_inputs(connection: Connection) -> DailyUsageInputs:
    """Return the inputs of the stored daily totals, or the defaults if all totals must be recomputed."""
    return DailyUsageInputs(*load_metadata(connection, _INPUTS_KEY, []))


def save_daily_usage_inputs(connection: Connection, inputs: DailyUsageInputs) -> None:
    """Record that no daily total is stale, and that all were computed from `inputs`."""
    save_metadata(connection, _INPUTS_KEY, inputs)
    delete_rows(connection, schema.metadata_entries, [(_STALE_USAGE_KEY,)])


def invalidate_daily_totals(connection: Connection) -> None:
    """Mark all daily totals as stale."""
    delete_rows(connection, schema.metadata_entries, [(_INPUTS_KEY,)])


def load_stored_days(connection: Connection, first_day: date, last_day: date) -> list[date]:
    """Return the days from `first_day` through `last_day` that have a daily total."""
    query = sa.select(_COLUMNS.day).where(_COLUMNS.day.between(first_day, last_day))
    return list(connection.scalars(query.distinct()))


class DailyTotalsWriter:
    """Replaces rows of `daily_totals`, and stores the keys to which they refer."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._id_by_key: dict[DailyKey, int] = {
            DailyKey(group_name, submitter): key_id
            for key_id, group_name, submitter in load_rows(connection, sa.select(schema.daily_keys))
        }

    def find_key_ids(self, is_selected_submitter: Callable[[str], bool]) -> list[int]:
        """Return the ids of the stored keys whose submitter satisfies `is_selected_submitter`."""
        return [key_id for key, key_id in self._id_by_key.items() if is_selected_submitter(key.submitter)]

    def replace_days(self, first_day: date, end_day: date, key_ids: Sequence[int] | None, totals: DailyTotals) -> None:
        """Replace the rows of `key_ids` (None: all keys) from `first_day` until before `end_day` with `totals`.

        A row that is unchanged is not written.
        """
        connection = self._connection
        query = sa.select(schema.daily_totals).where(_COLUMNS.day >= first_day, _COLUMNS.day < end_day)
        if key_ids is not None:
            query = query.where(build_in_clause(connection, _COLUMNS.key_id, key_ids))
        old_rows = {(str(day), *values) for day, *values in load_rows(connection, query)}  # PostgreSQL returns a date.
        new_rows = set(zip(totals.day, self._intern_keys(totals.key), *totals[2:], strict=True))
        delete_rows(connection, schema.daily_totals, [(day, key_id) for day, key_id, *_ in old_rows - new_rows])
        upsert_rows(connection, schema.daily_totals, sorted(new_rows - old_rows))

    def _intern_keys(self, keys: list[DailyKey]) -> list[int]:
        new_keys = sorted(set(keys).difference(self._id_by_key))
        new_ids = {key: key_id for key_id, key in enumerate(new_keys, len(self._id_by_key) + 1)}
        insert_rows(self._connection, schema.daily_keys, [(key_id, *key) for key, key_id in new_ids.items()])
        self._id_by_key |= new_ids
        return list(map(self._id_by_key.__getitem__, keys))
