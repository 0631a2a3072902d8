"""The state that ingest keeps between runs: checkpoints, cursors, source statuses and extents, and skipped records."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from userprio.core.jobs.accounts import SkippedRecord
from userprio.core.jobs.advertisements import Advertisement, find_member_submitters
from userprio.core.jobs.coverage import PoolCoverage, ScheddCoverage, build_unread_coverage, compute_coverage
from userprio.core.jobs.extents import JobDurations, SourceExtent, SourceKind, drop_foreign_extents
from userprio.core.periods import DAY
from userprio.core.site import Site
from userprio.store import schema
from userprio.store.bulk import build_in_clause, compute_digest, delete_rows, load_rows, upsert_rows
from userprio.store.registry import StoredSchedd, load_schedds

SCHEDD_SOURCE_PREFIX = "schedd "
"""The prefix of the source name of a schedd that is queried over the network."""
EXPORT_SOURCE_PREFIX = "export "
"""The prefix of the source name of an export. The rest is a digest of its extent."""
ADVERTISED_SCHEDDS_KEY = "advertised_schedd_names"
"""The metadata key of the names of the schedds that the collector has listed."""

_MAX_IDLE_HOSTS = 20

_EXTENTS_QUERY = sa.select(*(schema.source_extents.c[name] for name in SourceExtent._fields))


class FileCheckpoint(NamedTuple):
    """The position up to which a file has been read."""

    fingerprint: str
    """A digest of the file's first record, which does not change when the file grows, moves or is compressed."""
    byte_offset: int = 0
    tail_digest: str = ""
    """A digest of the bytes immediately before `byte_offset`."""
    line_count: int = 0


class PathSignature(NamedTuple):
    """The state of a path when it was last read, so that an unchanged file is not opened again."""

    directory: str
    file_name: str
    signature: str
    fingerprint: str | None = None


class StoredCursor(NamedTuple):
    """The position up to which a schedd's history has been fetched over the network."""

    schedd_name: str
    cursor_json: str


class SourceStatus(NamedTuple):
    """The outcome of the latest attempts to read a source."""

    source_name: str
    last_success_time: int
    """0 if the source was never read successfully."""
    error_message: str | None
    last_attempt_time: int | None


class StoredSkippedRecord(NamedTuple):
    """A record that could not be charged."""

    digest: str
    ingest_time: int
    location: str
    reason: str
    attributes_json: str


class ExtentWithHistogram(NamedTuple):
    """A source extent, with the histogram of the intervals between its records, which is needed to extend it."""

    extent: SourceExtent
    interval_histogram: Mapping[int, float]


type _StateRow = FileCheckpoint | PathSignature | StoredCursor | SourceStatus | StoredSkippedRecord | Advertisement

_TABLES_BY_ROW_TYPE: Mapping[type, sa.Table] = frozendict(
    {
        FileCheckpoint: schema.file_checkpoints,
        PathSignature: schema.path_signatures,
        StoredCursor: schema.history_cursors,
        SourceStatus: schema.source_statuses,
        StoredSkippedRecord: schema.skipped_records,
        Advertisement: schema.advertised_schedds,
    }
)


def load_ingest_state[RowT: _StateRow](
    connection: Connection, row_type: type[RowT], first_field_value: str | None = None
) -> list[RowT]:
    """Return the stored rows of `row_type` in key order: all, or those whose first field is `first_field_value`."""
    table = _TABLES_BY_ROW_TYPE[row_type]
    query = sa.select(table).order_by(*table.primary_key)
    if first_field_value is not None:
        query = query.where(table.c[0] == first_field_value)
    return list(itertools.starmap(row_type, load_rows(connection, query)))


def save_ingest_state[RowT: _StateRow](connection: Connection, rows: list[RowT]) -> None:
    """Insert or replace `rows`, which are all of one type."""
    if rows:
        upsert_rows(connection, _TABLES_BY_ROW_TYPE[type(rows[0])], rows)


def delete_ingest_state[RowT: _StateRow](connection: Connection, rows: list[RowT]) -> None:
    """Delete the stored rows that have the keys of `rows`, which are all of one type."""
    if rows:
        table = _TABLES_BY_ROW_TYPE[type(rows[0])]
        delete_rows(connection, table, [row[: len(table.primary_key)] for row in rows])


def save_path_signatures(connection: Connection, directory: str, signatures: list[tuple[str, str]]) -> None:
    """Store `signatures`, which are (file name, signature) pairs for files in `directory`, with no fingerprint."""
    if connection.dialect.name != "sqlite":
        save_ingest_state(connection, [PathSignature(directory, name, signature) for name, signature in signatures])
        return
    json_entries = sa.func.json_each(json.dumps(dict(signatures))).table_valued("key", "value")
    rows_query = sa.select(sa.literal(directory), json_entries.c.key, json_entries.c.value)
    statement = schema.path_signatures.insert().prefix_with("OR REPLACE")
    connection.execute(statement.from_select(["directory", "file_name", "signature"], rows_query))


def merge_advertisements(connection: Connection, advertisements: Iterable[Advertisement]) -> list[Advertisement]:
    """Return the rows that are new or changed when `advertisements` are merged with the stored ones."""
    stored_ads = {(ad.schedd_name, ad.submitter): ad for ad in load_ingest_state(connection, Advertisement)}
    merged_ads = dict(stored_ads)
    for ad in advertisements:
        key = ad.schedd_name, ad.submitter
        merged_ads[key] = ad.merge(merged_ads.get(key, ad))
    return [ad for key, ad in merged_ads.items() if ad != stored_ads.get(key)]


def save_skipped_records(
    connection: Connection, skipped_records: Iterable[tuple[str, SkippedRecord]], now: int
) -> list[StoredSkippedRecord]:
    """Store `skipped_records`, which are (file name, record) pairs, and return those that were not already stored."""
    rows_by_digest: dict[str, StoredSkippedRecord] = {}
    for file_name, record in skipped_records:
        location = f"{file_name}:{record.line_number}"
        # A record without attributes is identified by its location.
        digest = compute_digest(json.dumps([record.reason, record.attributes or location], sort_keys=True).encode())
        attributes_json = json.dumps(record.attributes, sort_keys=True)
        rows_by_digest.setdefault(digest, StoredSkippedRecord(digest, now, location, record.reason, attributes_json))
    if not rows_by_digest:
        return []
    digest_column = schema.skipped_records.c.digest
    query = sa.select(digest_column).where(build_in_clause(connection, digest_column, rows_by_digest))
    for stored_digest in connection.scalars(query):
        del rows_by_digest[stored_digest]
    new_rows = list(rows_by_digest.values())
    save_ingest_state(connection, new_rows)
    return new_rows


def save_reported_conflicts(connection: Connection, conflict_keys: Iterable[str]) -> list[str]:
    """Record that `conflict_keys` have been reported, and return those that had not been reported before."""
    keys_by_digest = {compute_digest(key.encode()): key for key in conflict_keys}
    digest_column = schema.reported_conflicts.c.digest
    query = sa.select(digest_column).where(build_in_clause(connection, digest_column, keys_by_digest))
    for stored_digest in connection.scalars(query):
        del keys_by_digest[stored_digest]
    upsert_rows(connection, schema.reported_conflicts, [(digest,) for digest in keys_by_digest])
    return list(keys_by_digest.values())


def delete_idle_hosts(connection: Connection, now: int) -> None:
    """Delete the statuses and path signatures of hosts that were idle for a day, except the latest `_MAX_IDLE_HOSTS`.

    A container may have a new host name at each cron run. Extents and checkpoints belong to no host, and are kept.
    """
    status_columns = schema.source_statuses.c
    query = sa.select(status_columns.source_name, status_columns.last_attempt_time)
    attempt_time_by_host: dict[str, int] = {}
    for source_name, attempt_time in load_rows(connection, query):
        host, separator, _ = source_name.partition(":/")
        if separator:
            attempt_time_by_host[host] = max(attempt_time_by_host.get(host, 0), attempt_time or 0)
    idle_hosts = sorted(
        (attempt_time, host) for host, attempt_time in attempt_time_by_host.items() if attempt_time < now - DAY
    )
    for _, host in idle_hosts[:-_MAX_IDLE_HOSTS]:
        for column in (status_columns.source_name, schema.path_signatures.c.directory):
            connection.execute(column.table.delete().where(column.startswith(f"{host}:/", autoescape=True)))


def parse_schedd_source_name(source_name: str) -> str | None:
    """Return the schedd name in `source_name`, or None if the source is not a schedd."""
    return source_name.removeprefix(SCHEDD_SOURCE_PREFIX) if source_name.startswith(SCHEDD_SOURCE_PREFIX) else None


def load_source_extents(connection: Connection, schedd_name: str | None = None) -> list[SourceExtent]:
    """Return the extents of `schedd_name`, or of all schedds."""
    query = _EXTENTS_QUERY
    if schedd_name is not None:
        query = query.where(schema.source_extents.c.schedd_name == schedd_name)
    return [_decode_extent_row(row) for row in load_rows(connection, query)]


def load_similar_export_extents(connection: Connection, extent: SourceExtent) -> list[SourceExtent]:
    """Return the stored exports with the schedd and longest interval of `extent` that end at or after its start."""
    columns = schema.source_extents.c
    query = _EXTENTS_QUERY.order_by(columns.source_name).where(
        columns.source_name.startswith(EXPORT_SOURCE_PREFIX),
        columns.schedd_name == extent.schedd_name,
        columns.max_interval_seconds == extent.max_interval_seconds,
        columns.end_time >= extent.leading_end_times[0],
    )
    return [_decode_extent_row(row) for row in load_rows(connection, query)]


def load_extents_with_histograms(connection: Connection, source_name: str) -> dict[str, ExtentWithHistogram]:
    """Return the extents of `source_name`, keyed by schedd name."""
    columns = schema.source_extents.c
    query = _EXTENTS_QUERY.add_columns(columns.interval_histogram).where(columns.source_name == source_name)
    extents_by_schedd = {}
    for *field_values, histogram_json in load_rows(connection, query):
        extent = _decode_extent_row(field_values)
        extents_by_schedd[extent.schedd_name] = ExtentWithHistogram(extent, dict(json.loads(histogram_json)))
    return extents_by_schedd


def _decode_extent_row(row: Iterable[Any]) -> SourceExtent:
    raw_extent = SourceExtent._make(row)
    return raw_extent._replace(
        leading_end_times=tuple(map(int, str(raw_extent.leading_end_times).split())),
        has_first_cluster=bool(raw_extent.has_first_cluster),
        rotation_utc_offsets=tuple(map(int, str(raw_extent.rotation_utc_offsets).split())),
    )


def save_source_extents(connection: Connection, extents: Iterable[ExtentWithHistogram]) -> None:
    """Insert or replace `extents`."""
    upsert_rows(connection, schema.source_extents, list(itertools.starmap(_encode_extent_row, extents)))


def _encode_extent_row(extent: SourceExtent, interval_histogram: Mapping[int, float]) -> tuple[Any, ...]:
    histogram_pairs = [(seconds, int(count)) for seconds, count in sorted(interval_histogram.items())]
    values_by_column = extent._asdict() | {
        "kind": str(extent.kind),
        "leading_end_times": " ".join(map(str, extent.leading_end_times)),
        "rotation_utc_offsets": " ".join(map(str, extent.rotation_utc_offsets)),
        "interval_histogram": json.dumps(histogram_pairs, separators=(",", ":")),
    }
    return tuple(values_by_column[column.name] for column in schema.source_extents.c)


def delete_source_extents(connection: Connection, extents: Iterable[SourceExtent]) -> None:
    """Delete the stored extents that have the source and schedd of one of `extents`."""
    delete_rows(connection, schema.source_extents, [(extent.source_name, extent.schedd_name) for extent in extents])


def delete_queue_dumps_before_newest_record(connection: Connection) -> None:
    """Delete the extent of each queue dump that cannot extend coverage, because its schedd has a record as new."""
    table, history = schema.source_extents, schema.source_extents.alias()
    has_newer_record = sa.exists().where(
        history.c.schedd_name == table.c.schedd_name,
        history.c.end_time >= table.c.end_time,
        history.c.kind.not_in([SourceKind.ACTIVE_JOBS.value, SourceKind.QUEUE_DUMP.value]),
    )
    connection.execute(table.delete().where(table.c.kind == SourceKind.QUEUE_DUMP.value, has_newer_record))


def load_stored_coverage(connection: Connection, site: Site) -> PoolCoverage:
    """Return the coverage of each schedd. One that was queried or advertised but never read is missing for all time."""
    extents_by_schedd: dict[str, list[SourceExtent]] = {}
    for extent in drop_foreign_extents(load_source_extents(connection)):
        extents_by_schedd.setdefault(extent.schedd_name, []).append(extent)
    failing_names = load_failing_schedd_names(connection)
    schedds = {
        name: StoredSchedd(0, name) for name in failing_names if name.lower() not in site.ignored_schedd_names
    } | {
        schedd.name: schedd
        for schedd in load_schedds(connection)
        if schedd.name in extents_by_schedd or schedd.queue_read_time
    }
    schedd_coverages = [
        compute_coverage(
            name,
            extents_by_schedd.get(name, []),
            queue_read_time=schedd.queue_read_time,
            history_read_time=schedd.history_read_time,
            is_new=schedd.is_new,
            is_flocked_in=schedd.config.local_pool_names is not None and name not in failing_names,
            job_durations=JobDurations(schedd.typical_duration_seconds, schedd.max_duration_seconds),
            active_period=site.get_active_period(name),
        )
        for name, schedd in sorted(schedds.items())
    ]

    return PoolCoverage(_apply_advertisements(schedd_coverages, load_ingest_state(connection, Advertisement), site))


def _apply_advertisements(
    schedds: list[ScheddCoverage], advertisements: list[Advertisement], site: Site
) -> list[ScheddCoverage]:
    """Return `schedds` and the pool's other advertised schedds, with the submitters of those that have no history."""
    schedds_by_name = {schedd.schedd_name: schedd for schedd in schedds}
    stored_names = {schedd_name.lower(): schedd_name for schedd_name in schedds_by_name}
    member_names = [schedd.schedd_name for schedd in schedds if schedd.latest_data_time and not schedd.is_flocked_in]
    submitters_by_schedd = find_member_submitters(advertisements, member_names)
    if len({*stored_names, *map(str.lower, submitters_by_schedd)}) == 1 and not member_names:
        return schedds  # The pool's only schedd cannot be overlooked: no report on jobs has any data.
    for advertised_name, submitters in submitters_by_schedd.items():
        name = stored_names.get(advertised_name.lower(), advertised_name)
        if schedd := schedds_by_name.get(name):
            if not schedd.covered_period.end:
                is_unread = not schedd.latest_data_time
                schedds_by_name[name] = schedd._replace(is_unread=is_unread, advertised_submitters=submitters)
        elif name.lower() not in site.ignored_schedd_names:
            schedds_by_name[name] = build_unread_coverage(name, submitters, site.get_active_period(name))
    return [schedds_by_name[name] for name in sorted(schedds_by_name)]


def load_known_schedd_names(connection: Connection) -> set[str]:
    """Return the names of the schedds that were read, that were queried, or that a collector has listed."""
    return load_failing_schedd_names(connection).union(
        connection.scalars(sa.select(schema.schedds.c.name)),
        connection.scalars(sa.select(schema.advertised_schedds.c.schedd_name)),
    )


def load_failing_schedd_names(connection: Connection) -> set[str]:
    """Return the names of the schedds whose latest query failed."""
    columns = schema.source_statuses.c
    source_names = connection.scalars(sa.select(columns.source_name).where(columns.error_message.is_not(None))).all()
    return set(filter(None, map(parse_schedd_source_name, source_names)))
