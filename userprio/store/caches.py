"""The cache version, and rebuilding everything that is derived from the stored records and samples."""

import functools

from sqlalchemy import Connection

from userprio.core.periods import DAY, MAX_TIMESTAMP
from userprio.core.progress import ProgressCallback, ignore_progress
from userprio.store import schema
from userprio.store.bulk import load_metadata, save_metadata
from userprio.store.negotiators import find_uncached_demand_days, reset_negotiator_caches
from userprio.store.registry import IdRegistry
from userprio.store.replication.change_tokens import mark_negotiator_data_changed
lazy from userprio.store.job_writer import rebuild_job_caches
lazy from userprio.store.samples import save_demand_blocks

_CACHE_VERSION_KEY = "cache_version"


def load_cache_version(connection: Connection) -> int:
    """Return the `schema.CACHE_VERSION` with which the caches were built, or 0 if they were not built."""
    return int(load_metadata(connection, _CACHE_VERSION_KEY, 0))


def save_cache_version(connection: Connection) -> None:
    """Record that the caches are of the current `schema.CACHE_VERSION`."""
    save_metadata(connection, _CACHE_VERSION_KEY, schema.CACHE_VERSION)


def rebuild_caches(connection: Connection, on_progress: ProgressCallback = ignore_progress) -> None:
    """Recompute every cache, and report the count of processed records to `on_progress`."""
    rebuild_job_caches(IdRegistry(connection), functools.partial(on_progress, "rebuilding"))
    reset_negotiator_caches(connection)
    mark_negotiator_data_changed(connection)
    update_demand_cache(connection, MAX_TIMESTAMP)
    save_cache_version(connection)


def update_demand_cache(connection: Connection, now: int) -> None:
    """Build the missing demand block of each day that has ended by `now`."""
    if uncached_days := find_uncached_demand_days(connection, now - DAY):
        save_demand_blocks(connection, uncached_days)
