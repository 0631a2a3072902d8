"""Version numbers of deleted configurations, so that replication propagates a deletion.

A configuration's version is incremented each time that it is deleted or stored again. It is deleted while its version
is odd. When two databases are merged, the higher version applies.
"""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from userprio.store import schema
from userprio.store.bulk import load_rows, upsert_rows
from userprio.store.replication.change_tokens import TokenCategory, mark_changed

_CONFIG_COLUMNS = schema.configurations.c
_VERSION_COLUMNS = schema.configuration_versions.c

type StoredConfigKey = tuple[str, int, int]
"""A configuration's negotiator name, start time and knobs id."""


def load_deleted_config_keys(connection: Connection, *conditions: sa.ColumnElement[bool]) -> set[StoredConfigKey]:
    """Return the keys of the deleted configurations that satisfy `conditions` on `configuration_versions`."""
    query = sa.select(*schema.configuration_versions.primary_key).where(_VERSION_COLUMNS.version % 2 == 1, *conditions)
    return set(load_rows(connection, query))


def mark_configs_deleted(connection: Connection, *conditions: sa.ColumnElement[bool]) -> None:
    """Record that the rows of `configurations` that satisfy `conditions` are about to be deleted."""
    query = sa.select(_CONFIG_COLUMNS.negotiator_name, _CONFIG_COLUMNS.start_time, _CONFIG_COLUMNS.knobs_id)
    _increment_versions(connection, load_rows(connection, query.where(*conditions)))


def mark_config_saved(connection: Connection, key: StoredConfigKey) -> None:
    """Record that the configuration `key` is about to be stored, replacing any other with the same start time."""
    negotiator_name, start_time, knobs_id = key
    mark_configs_deleted(
        connection,
        _CONFIG_COLUMNS.negotiator_name == negotiator_name,
        _CONFIG_COLUMNS.start_time == start_time,
        _CONFIG_COLUMNS.knobs_id != knobs_id,
    )
    deleted_keys = load_deleted_config_keys(
        connection, _VERSION_COLUMNS.negotiator_name == negotiator_name, _VERSION_COLUMNS.start_time == start_time
    )
    if key in deleted_keys:
        _increment_versions(connection, [key])
    mark_changed(connection, TokenCategory.NEGOTIATORS, [start_time])


def _increment_versions(connection: Connection, keys: list[StoredConfigKey]) -> None:
    upsert_rows(connection, schema.configuration_versions, [(*key, 1) for key in keys], _add_to_version)
    mark_changed(connection, TokenCategory.NEGOTIATORS, (start_time for _, start_time, _ in keys))


def _add_to_version(conflicting_row: Any) -> Mapping[str, Any]:
    return {"version": _VERSION_COLUMNS.version + conflicting_row.version}
