"""Ingests another userprio database, for a copy, a merge or a backup.

There are two passes. In the optional parallel pass, each worker process opens the source separately, and may see a
different state of it. The serial pass reads one consistent state, and copies every hour whose change token differs from
the replicated one. It therefore repairs whatever changed during the parallel pass.

Jobs are copied first and coverage last, so a killed copy never claims to cover jobs that it lacks.
"""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from userprio.commands.ingest.coverage import ExtentBuilder
from userprio.commands.ingest.directories import build_path_source_name
from userprio.commands.ingest.file_names import escape_path
from userprio.commands.ingest.session import IngestSession
from userprio.commands.ingest.workers import run_optional_tasks
from userprio.core.accountant.failover import NegotiatorNamePair
from userprio.core.errors import Error
from userprio.core.jobs.accounts import ScheddConfig
from userprio.core.jobs.advertisements import Advertisement
from userprio.core.jobs.extents import SourceKind
from userprio.core.periods import HOUR, Period
from userprio.core.progress import ProgressCallback
from userprio.core.text import format_list
from userprio.store import schema
from userprio.store.connection import is_postgresql_url, redact_password
from userprio.store.database import convert_damage_errors, open_any_version
from userprio.store.ingest_state import load_extents_with_histograms, load_ingest_state, load_source_extents
from userprio.store.integrity import validate_negotiator_blocks
from userprio.store.negotiators import find_unrelated_negotiators, load_registered_names
from userprio.store.registry import IdLookup, StoredSchedd, load_kept_attribute_names, load_schedds
from userprio.store.replication.change_tokens import (
    ChangedHours,
    TokenCategory,
    delete_replicated_tokens,
    iter_changed_hours,
    save_replicated_tokens,
)
from userprio.store.replication.merge import (
    merge_ingest_state,
    merge_metadata_and_journal,
    merge_negotiator_data,
    merge_negotiator_names,
)
from userprio.store.replication.source import (
    ConnectionPair,
    iter_source_batches,
    load_job_change_tokens,
    open_source_database,
)
from userprio.store.site import load_site_zone, load_stored_site, merge_site_files
lazy from userprio.core.jobs.records import RecordBatch
lazy from userprio.store.job_records import count_jobs_by_end_hour, count_jobs_ending_in_period

_COPY_BATCH_SIZE = 8000
_MAX_JOBS_PER_HOUR = 40_000
"""A batch is held in memory entirely, so an hour with more jobs is left to the serial pass."""
_MIN_PARALLEL_BATCH_COUNT = 3
_MAX_PENDING_COPY_BATCHES = 4


class _CopyBatch(NamedTuple):
    """The jobs that end in `period`, which one worker task loads."""

    period: Period
    job_count: int


def ingest_database(session: IngestSession, database_location: str, on_progress: ProgressCallback) -> None:
    """Copy the new data of the database at `database_location`.

    If it cannot be opened, the error is added to the summary of `session`, so that the other sources are still read.
    """
    replication_key, source_name = _build_source_names(database_location)
    if session.is_rescan:
        delete_replicated_tokens(session.connection, replication_key)
    copy_batches = _prepare_parallel_copy(session, database_location, replication_key)
    _copy_jobs_in_parallel(session, database_location, replication_key, copy_batches, on_progress)
    with contextlib.ExitStack() as exit_stack:
        try:
            source_connection = exit_stack.enter_context(open_source_database(database_location, on_progress))
        except Error as error:
            session.summary.errors.append(str(error))
            session.save_source_status(source_name, error_message=str(error))
            return
        connections = ConnectionPair(source_connection, session.connection)
        _copy_settings(session, connections)
        _copy_site_file(session, connections, database_location)
        _copy_jobs(session, connections, replication_key, on_progress)
        known_name_pairs = find_unrelated_negotiators(session.connection)
        _copy_negotiator_data(session, connections, database_location, replication_key)
        _report_unrelated_negotiators(session, connections, database_location, known_name_pairs)
        _copy_extents(session, connections)
        _copy_schedd_state(session, connections)
        merge_ingest_state(connections)
        session.save_source_status(source_name)
        session.commit()


def _build_source_names(database_location: str) -> tuple[str, str]:
    """Return the key of the database's replicated change tokens, and its source name for `status`."""
    if is_postgresql_url(database_location):
        redacted_url = redact_password(database_location)
        return redacted_url, redacted_url
    return escape_path(os.path.abspath(database_location)), build_path_source_name(database_location)


def _prepare_parallel_copy(session: IngestSession, database_location: str, replication_key: str) -> list[_CopyBatch]:
    """Return the batches of the parallel pass, after copying the settings that they depend on.

    An error in the source gives no batches. The serial pass reports it.
    """
    with contextlib.suppress(Error), open_any_version(database_location) as (source_connection, revision):
        connections = ConnectionPair(source_connection, session.connection)
        if revision == schema.SCHEMA_REVISION and (copy_batches := _build_copy_batches(connections, replication_key)):
            _copy_settings(session, connections)
            return copy_batches
    return []


def _build_copy_batches(connections: ConnectionPair, replication_key: str) -> list[_CopyBatch]:
    """Return the changed hours in batches of about equal size, or an empty list if they have too few jobs."""
    copy_batches = [
        copy_batch
        for changed_hours in _load_changed_job_hours(connections, replication_key)
        for copy_batch in _iter_copy_batches(count_jobs_by_end_hour(connections.source, changed_hours.period))
    ]
    if sum(copy_batch.job_count for copy_batch in copy_batches) < _MIN_PARALLEL_BATCH_COUNT * _COPY_BATCH_SIZE:
        return []
    return copy_batches


def _load_changed_job_hours(connections: ConnectionPair, replication_key: str) -> list[ChangedHours]:
    return list(iter_changed_hours(connections.source, connections.target, replication_key, TokenCategory.JOBS))


def _iter_copy_batches(job_counts_by_hour: dict[int, int]) -> Iterator[_CopyBatch]:
    """Group consecutive hours into batches of about `_COPY_BATCH_SIZE` jobs, omitting those with too many."""
    batch_start_time, batch_job_count = None, 0
    for hour_start_time, hour_job_count in sorted(job_counts_by_hour.items()):
        if batch_start_time is not None and batch_job_count + hour_job_count > _COPY_BATCH_SIZE:
            yield _CopyBatch(Period(batch_start_time, hour_start_time), batch_job_count)
            batch_start_time, batch_job_count = None, 0
        if hour_job_count > _MAX_JOBS_PER_HOUR:
            continue
        if batch_start_time is None:
            batch_start_time = hour_start_time
        batch_job_count += hour_job_count
    if batch_start_time is not None:
        yield _CopyBatch(Period(batch_start_time, max(job_counts_by_hour) + HOUR), batch_job_count)


def _copy_jobs_in_parallel(
    session: IngestSession,
    database_location: str,
    replication_key: str,
    copy_batches: list[_CopyBatch],
    on_progress: ProgressCallback,
) -> None:
    """Copy `copy_batches` with worker processes. The source must be closed: a SQLite connection is not fork-safe."""
    copied_count, total_count = 0, sum(copy_batch.job_count for copy_batch in copy_batches)
    tasks = [partial(_load_copy_batch, database_location, copy_batch.period) for copy_batch in copy_batches]
    for result, copy_batch in zip(run_optional_tasks(tasks, _MAX_PENDING_COPY_BATCHES), copy_batches, strict=True):
        if result is None:
            continue
        changed_hours, record_batches = result
        for record_batch in record_batches:
            session.add_records(record_batch)
        save_replicated_tokens(session.connection, replication_key, changed_hours)
        copied_count += copy_batch.job_count
        on_progress("copying", copied_count, total_count)
        session.commit_if_batch_full()


def _load_copy_batch(database_location: str, period: Period) -> tuple[ChangedHours, list[RecordBatch]] | None:
    """Return the change tokens and the records of `period`, or None on an error, which the serial pass reports."""
    try:
        with open_any_version(database_location) as (connection, _):
            return load_job_change_tokens(connection, period), list(iter_source_batches(IdLookup(connection), period))
    except Error:
        return None


def _copy_settings(session: IngestSession, connections: ConnectionPair) -> None:
    """Merge the source's metadata, journal and schedd configurations into the target."""
    merge_metadata_and_journal(connections)
    session.kept_attribute_names = load_kept_attribute_names(session.connection)
    for source_schedd in load_schedds(connections.source):
        target_schedd = session.registry.register_schedd(source_schedd.name)
        session.registry.update_schedd(source_schedd.name, config=_merge_schedd_configs(target_schedd, source_schedd))


def _copy_site_file(session: IngestSession, connections: ConnectionPair, database_location: str) -> None:
    """Keep the later of the two site files, and warn if that discards entries of the other or shifts its dates."""
    previous_site = load_stored_site(connections.target)
    if discarded_file := merge_site_files(connections.source, connections.target, session.now):
        discarded_name, kept_name = "its", "this database's"
        if not discarded_file.is_from_source:
            discarded_name, kept_name = kept_name, discarded_name
        session.summary.warnings.append(
            f"{redact_password(database_location)}: {discarded_name} site file was discarded, because {kept_name} "
            f"site file is newer; that removed {format_list(discarded_file.entries)}; "
            "to keep the entries of both, store a combined file with --site"
        )
    site = load_stored_site(connections.target)
    is_site_replaced = site._replace(zone=None) != previous_site._replace(zone=None)
    source_zone = load_site_zone(connections.source) if is_site_replaced else None
    if source_zone and site.zone and str(source_zone) != str(site.zone):
        session.summary.warnings.append(
            f"{redact_password(database_location)}: the dates of its site file were in {source_zone}, "
            f"and this database reads them in {site.zone}; add `timezone` to the file, and store it with --site"
        )


def _report_unrelated_negotiators(
    session: IngestSession,
    connections: ConnectionPair,
    database_location: str,
    known_name_pairs: set[NegotiatorNamePair],
) -> None:
    """Warn about each negotiator of the source that the copy has shown to be concurrent with one that it lacks."""
    source_names = set(load_registered_names(connections.source))
    for name_pair in sorted(find_unrelated_negotiators(connections.target) - known_name_pairs):
        target_name, source_name = sorted(name_pair, key=source_names.__contains__)
        if source_name in source_names and target_name not in source_names:
            session.summary.warnings.append(
                f"{redact_password(database_location)}: its negotiator {source_name} ran at the same time as "
                f"{target_name} of this database, so it may belong to another pool; its data was merged, "
                "so restore a backup if it does, and use one database for each pool"
            )


def _merge_schedd_configs(target_schedd: StoredSchedd, source_schedd: StoredSchedd) -> ScheddConfig:
    """Return the configuration that was queried more recently, with the union of both `flock_to` lists."""
    queried_schedds = [schedd for schedd in (source_schedd, target_schedd) if schedd.config != ScheddConfig()]
    if not queried_schedds:
        return target_schedd.config
    newest_config = max(queried_schedds, key=lambda schedd: schedd.queue_read_time or 0).config
    flock_to_lists = [schedd.config.flock_to for schedd in queried_schedds if schedd.config.flock_to is not None]
    if not flock_to_lists:
        return newest_config
    return newest_config._replace(flock_to=sorted({pool for flock_to in flock_to_lists for pool in flock_to}))


def _copy_jobs(
    session: IngestSession, connections: ConnectionPair, replication_key: str, on_progress: ProgressCallback
) -> None:
    """Copy the jobs of every hour whose change token has not been replicated."""
    changed_ranges = _load_changed_job_hours(connections, replication_key)
    if not changed_ranges:
        return
    source_id_lookup = IdLookup(connections.source)
    copied_count = 0
    total_count = sum(
        count_jobs_ending_in_period(connections.source, changed_hours.period) for changed_hours in changed_ranges
    )
    on_progress("copying", copied_count, total_count)
    for changed_hours in changed_ranges:
        for batch in iter_source_batches(source_id_lookup, changed_hours.period):
            session.add_records(batch)
            copied_count += batch.records.row_count
            on_progress("copying", min(copied_count, total_count), total_count)
            session.commit_if_batch_full()
        save_replicated_tokens(connections.target, replication_key, changed_hours)
    session.commit()


def _copy_negotiator_data(
    session: IngestSession, connections: ConnectionPair, database_location: str, replication_key: str
) -> None:
    """Copy the snapshots, samples and configurations of every hour whose change token has not been replicated."""
    merge_negotiator_names(connections)
    for changed_hours in iter_changed_hours(
        connections.source, connections.target, replication_key, TokenCategory.NEGOTIATORS
    ):
        with convert_damage_errors(database_location):  # A damaged block must not replace an intact copy.
            validate_negotiator_blocks(connections.source, changed_hours.period)
        merge_counts = merge_negotiator_data(connections, changed_hours.period)
        session.summary.snapshots += merge_counts.snapshot_count
        session.summary.samples += merge_counts.sample_count
        session.summary.configurations += merge_counts.configuration_count
        save_replicated_tokens(connections.target, replication_key, changed_hours)
        session.commit()


def _copy_extents(session: IngestSession, connections: ConnectionPair) -> None:
    """Store each source extent as if this run had read its source, so a gap between the databases is detected."""
    target_extents = {
        (extent.source_name, extent.schedd_name): extent for extent in load_source_extents(connections.target)
    }
    source_extents = load_source_extents(connections.source)
    for extent in sorted(source_extents, key=lambda extent: (extent.start_time, extent.end_time)):
        target_extent = target_extents.get((extent.source_name, extent.schedd_name))
        if extent == target_extent:
            continue
        if extent.kind == SourceKind.SCHEDD_QUERY:
            session.coverage_tracker.save_query_extent(extent)
            continue
        extent_with_histogram = load_extents_with_histograms(connections.source, extent.source_name)[extent.schedd_name]
        if target_extent and extent.source_name in (SourceKind.EXPORT, SourceKind.ACTIVE_JOBS):
            extent = target_extent.merge(extent)
        extents_by_schedd = {extent.schedd_name: extent_with_histogram._replace(extent=extent)}
        session.coverage_tracker.save_extents(
            ExtentBuilder(extent.source_name, extent.kind, session.now, extents_by_schedd)
        )


def _copy_schedd_state(session: IngestSession, connections: ConnectionPair) -> None:
    """Copy each schedd's `is_new` flag, the times at which it was read, and its advertisements."""
    session.coverage_tracker.save_advertisements(load_ingest_state(connections.source, Advertisement))
    for schedd in load_schedds(connections.source):
        if schedd.is_new:
            session.registry.update_schedd(schedd.name, is_new=True)
        if schedd.queue_read_time:
            session.record_queue_read(schedd.name, schedd.queue_read_time)
        if schedd.history_read_time:
            session.record_queue_read(schedd.name, schedd.history_read_time, has_history=True)
