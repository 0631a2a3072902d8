"""Records the time range (extent) of each source as it is read, and reports new gaps and unread schedds."""

import json
from collections.abc import Iterable, Mapping

from userprio.core.jobs.advertisements import Advertisement
from userprio.core.jobs.coverage import PoolCoverage
from userprio.core.jobs.extents import SourceExtent, SourceKind, compute_max_interval, extend_source_extent
from userprio.core.periods import HOUR, format_period
from userprio.store.bulk import compute_digest
from userprio.store.database import Connection
from userprio.store.ingest_state import (
    EXPORT_SOURCE_PREFIX,
    ExtentWithHistogram,
    delete_queue_dumps_before_newest_record,
    delete_source_extents,
    load_extents_with_histograms,
    load_failing_schedd_names,
    load_similar_export_extents,
    load_source_extents,
    load_stored_coverage,
    merge_advertisements,
    save_ingest_state,
    save_source_extents,
)
from userprio.store.site import load_stored_site
lazy from userprio.core.arrays import Floats, Mask, take_rows
lazy from userprio.core.jobs.records import RecordBatch, RecordFlag, RecordKind
lazy from userprio.query.coverage_notes import format_unread_schedd_message

MAX_CLOCK_SKEW_SECONDS = HOUR
"""A timestamp that is further in the future than this does not affect coverage."""
PER_JOB_SOURCE_NAME = SourceKind.EXPORT
"""The source name of the one export that all per-job files form."""


class ExtentBuilder:
    """Builds one source's extent for each schedd from the batches of its records."""

    def __init__(
        self, source_name: str, kind: str, now: int, initial_extents: Mapping[str, ExtentWithHistogram] = frozendict()
    ) -> None:
        self.source_name = source_name
        self.kind = kind
        self.extents_by_schedd = dict(initial_extents)
        self._now = now
        self._export_end_times_by_schedd: dict[str, list[Floats]] = {}

    def add_batch(self, batch: RecordBatch) -> list[str]:
        """Extend the extents by the records of `batch`, and return the names of the affected schedds."""
        is_included = self._compute_included_mask(batch)
        if not is_included.any():
            return []
        records, affected_schedd_names = batch.records, []
        for schedd_index, schedd_name in enumerate(batch.schedd_names):
            is_schedd_record = is_included & (records.schedd_id == schedd_index)
            if not is_schedd_record.any():
                continue
            empty_extent = ExtentWithHistogram(SourceExtent(schedd_name, self.source_name, self.kind), {})
            extent, histogram = self.extents_by_schedd.get(schedd_name, empty_extent)
            schedd_records = records if is_schedd_record.all() else take_rows(records, is_schedd_record)
            self.extents_by_schedd[schedd_name] = ExtentWithHistogram(
                *extend_source_extent(extent, histogram, schedd_records)
            )
            # The extent of the per-job files grows over many runs, so its intervals would depend on their order.
            is_export = self.extents_by_schedd[schedd_name].extent.kind == SourceKind.EXPORT
            if is_export and self.source_name != PER_JOB_SOURCE_NAME:
                self._export_end_times_by_schedd.setdefault(schedd_name, []).append(schedd_records.record_time.copy())
            affected_schedd_names.append(schedd_name)
        return affected_schedd_names

    def build_extents(self) -> list[ExtentWithHistogram]:
        """Return the extents of the records added so far. An export's longest interval needs all of its end times."""
        extents = []
        for schedd_name, (extent, histogram) in self.extents_by_schedd.items():
            if end_time_batches := self._export_end_times_by_schedd.get(schedd_name):
                max_interval_seconds = max(extent.max_interval_seconds, compute_max_interval(end_time_batches))
                extent = extent._replace(max_interval_seconds=max_interval_seconds)
            extents.append(ExtentWithHistogram(extent, histogram))
        return extents

    def _compute_included_mask(self, batch: RecordBatch) -> Mask:
        """Return which records belong to this kind of source, and have neither a mismatched id nor a future date."""
        records = batch.records
        is_history = records.kind == RecordKind.HISTORY
        if self.kind in (SourceKind.EXPORT, SourceKind.ACTIVE_JOBS):
            is_history &= ~batch.is_queue_record
        is_matching_kind = ~is_history if self.kind == SourceKind.ACTIVE_JOBS else is_history
        is_included: Mask = (
            is_matching_kind
            & (records.flag != RecordFlag.ID_MISMATCH)
            & (records.record_time <= self._now + MAX_CLOCK_SKEW_SECONDS)
        )
        return is_included

    def mark_rotated(self, rotation_time: int, utc_offsets: tuple[int, ...]) -> None:
        """Record that the source was rotated at the local `rotation_time`: it has been read, and will not grow."""
        self.extents_by_schedd = {
            schedd_name: ExtentWithHistogram(
                extent._replace(rotation_time=rotation_time, rotation_utc_offsets=utc_offsets), histogram
            )
            for schedd_name, (extent, histogram) in self.extents_by_schedd.items()
        }


class CoverageTracker:
    """Stores the extents of one ingest run, and compares the coverage before and after it."""

    def __init__(self, connection: Connection, now: int) -> None:
        self._connection = connection
        self._now = now
        self._initial_coverage: PoolCoverage | None = None
        self._shared_builders_by_kind: dict[str, ExtentBuilder] = {}
        self._live_file_fingerprints: set[str] = set()
        self._exported_schedd_names: set[str] = set()

    def create_extent_builder(self, source_name: str, kind: str, is_resumed: bool) -> ExtentBuilder:
        """Return a builder for `source_name`, which starts from the stored extents if `is_resumed`."""
        initial_extents = load_extents_with_histograms(self._connection, source_name) if is_resumed else {}
        return ExtentBuilder(source_name, kind, self._now, initial_extents)

    def extend_shared_extent(self, kind: str, batch: RecordBatch) -> None:
        """Add `batch` to the extent that all per-job files (`kind` is `EXPORT`) or all `ACTIVE_JOBS` share."""
        if kind not in self._shared_builders_by_kind:
            self._shared_builders_by_kind[kind] = self.create_extent_builder(kind, kind, is_resumed=True)
        schedd_names = self._shared_builders_by_kind[kind].add_batch(batch)
        if kind == SourceKind.EXPORT:
            self._exported_schedd_names.update(schedd_names)

    def save_shared_extents(self) -> None:
        """Store the extents that `extend_shared_extent` has built."""
        for builder in self._shared_builders_by_kind.values():
            self.save_extents(builder)

    def save_extents(self, builder: ExtentBuilder) -> None:
        """Store the changed extents of `builder`. Among several copies of a file, the longest takes precedence."""
        if not builder.extents_by_schedd:
            return
        stored_extents = load_extents_with_histograms(self._connection, builder.source_name)
        changed_extents = []
        for extent, histogram in builder.build_extents():
            schedd_name = extent.schedd_name
            old_extent = SourceExtent(schedd_name, "", "")
            if schedd_name in stored_extents:
                old_extent = stored_extents[schedd_name].extent
            if extent.end_time == old_extent.end_time:
                extent = extent.merge_rotation(old_extent)
            is_shorter = (extent.end_time, extent.record_count) < (old_extent.end_time, old_extent.record_count)
            if not is_shorter and extent != old_extent:
                changed_extents.append(ExtentWithHistogram(extent, histogram))
        if changed_extents:
            self._cache_initial_coverage()
            save_source_extents(self._connection, changed_extents)

    def save_export_extents(self, builder: ExtentBuilder) -> None:
        """Store the extents of a completely read export, under names that are equal for any copy of its records.

        One that continues a stored export only extends it, so a cron job that repeats an export adds few rows.
        """
        extents = []
        for extent, histogram in builder.build_extents():
            self._exported_schedd_names.add(extent.schedd_name)
            digest = compute_digest(json.dumps(extent).encode())
            new_extent = extent._replace(source_name=EXPORT_SOURCE_PREFIX + digest)
            for stored_extent in load_similar_export_extents(self._connection, extent):
                if stored_extent.is_continued_by(extent):
                    new_extent = stored_extent._replace(end_time=max(stored_extent.end_time, extent.end_time))
            extents.append(ExtentWithHistogram(new_extent, histogram))
        if extents:
            self._cache_initial_coverage()
            save_source_extents(self._connection, extents)

    def save_queue_dump(self, schedd_name: str, dump_time: int) -> None:
        """Record that a queue dump of `dump_time` was read together with the history of `schedd_name`."""
        extent = SourceExtent(
            schedd_name, f"queue_dump at {dump_time}", SourceKind.QUEUE_DUMP, 0, (dump_time,), dump_time
        )
        self._cache_initial_coverage()
        save_source_extents(self._connection, [ExtentWithHistogram(extent, {})])

    def delete_obsolete_queue_dumps(self) -> None:
        """Delete the extent of each queue dump that is not newer than its schedd's newest record."""
        if self._initial_coverage is None:  # No extent has changed.
            return
        delete_queue_dumps_before_newest_record(self._connection)

    def save_query_extent(self, query_extent: SourceExtent) -> None:
        """Store `query_extent`, which a schedd's response covers, merged with the query extents that it overlaps."""
        self._cache_initial_coverage()
        stored_extents = load_source_extents(self._connection, query_extent.schedd_name)
        # The extent of a truncated response overlaps no stored one, and is not aligned.
        if _find_overlapping_query_extents(stored_extents, query_extent):
            gapless_kinds = SourceKind.FILE, SourceKind.SCHEDD_QUERY
            query_extent = query_extent.align_start(
                {extent.end_time for extent in stored_extents if extent.kind in gapless_kinds}
            )
        overlapping_extents = _find_overlapping_query_extents(stored_extents, query_extent)
        merged_extent = _merge_query_extents([*overlapping_extents, query_extent])
        delete_source_extents(self._connection, overlapping_extents)
        save_source_extents(self._connection, [ExtentWithHistogram(merged_extent, {})])

    def save_advertisements(self, advertisements: Iterable[Advertisement]) -> None:
        """Store the schedds and submitters that a collector lists."""
        if changed_ads := merge_advertisements(self._connection, advertisements):
            self._cache_initial_coverage()
            save_ingest_state(self._connection, changed_ads)

    def register_live_file(self, fingerprint: str) -> None:
        """Record that this run has checked the unrotated history file with `fingerprint`."""
        self._live_file_fingerprints.add(fingerprint)

    def find_schedds_with_history(self) -> set[str]:
        """Return the names of the schedds whose newest history this run has checked."""
        live_file_extents = (
            load_extents_with_histograms(self._connection, fingerprint) for fingerprint in self._live_file_fingerprints
        )
        return self._exported_schedd_names.union(*live_file_extents)

    def build_warnings(self, tz: str | None) -> list[str]:
        """Return a warning for each gap that overlaps no gap from before this run, and for each newly unread schedd.

        A gap is therefore reported once, even if its boundaries change later. `tz` is the value of `--tz`.
        """
        if self._initial_coverage is None:
            return []
        initial_gaps = {schedd.schedd_name: schedd.gaps for schedd in self._initial_coverage.schedds}
        coverage, zone = self._load_coverage(), load_stored_site(self._connection).build_calendar(tz).zone
        gap_warnings = [
            f"{schedd.schedd_name}: a gap: history from {format_period(gap, zone)} became unavailable before it was "
            "read; ingest the missing file if you have it, and ingest more often or increase MAX_HISTORY_ROTATIONS"
            for schedd in coverage.schedds
            for gap in schedd.gaps
            if not any(old_gap.intersect(gap).duration_seconds for old_gap in initial_gaps.get(schedd.schedd_name, ()))
        ]
        # A schedd whose query has failed has a warning with the cause.
        reported_names = load_failing_schedd_names(self._connection).union(
            schedd.schedd_name for schedd in self._initial_coverage.find_unread_schedds(self._now)
        )
        return gap_warnings + [
            format_unread_schedd_message(schedd)
            for schedd in coverage.find_unread_schedds(self._now)
            if schedd.schedd_name not in reported_names
        ]

    def _load_coverage(self) -> PoolCoverage:
        return load_stored_coverage(self._connection, load_stored_site(self._connection))

    def _cache_initial_coverage(self) -> None:
        """Load the coverage once, before this run first changes an extent or an advertisement."""
        if self._initial_coverage is None:
            self._initial_coverage = self._load_coverage()


def _find_overlapping_query_extents(extents: list[SourceExtent], query_extent: SourceExtent) -> list[SourceExtent]:
    return [
        extent
        for extent in extents
        if extent.kind == SourceKind.SCHEDD_QUERY
        and extent.start_time <= query_extent.end_time
        and query_extent.start_time <= extent.end_time
    ]


def _merge_query_extents(extents: list[SourceExtent]) -> SourceExtent:
    """Return the union of `extents`, which overlap."""
    oldest_extent = min(extents, key=lambda extent: extent.start_time)
    return oldest_extent._replace(
        source_name=f"schedd_query from {oldest_extent.start_time}",  # Stored as part of the primary key.
        end_time=max(extent.end_time for extent in extents),
        earliest_start_time=min(extent.earliest_start_time for extent in extents),
        has_first_cluster=any(extent.has_first_cluster for extent in extents),
        max_interval_seconds=max(extent.max_interval_seconds for extent in extents),
    )
