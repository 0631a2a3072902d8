"""Ingests a schedd's response: its queue, and then its history and epochs page by page.

The history arrives newest first. The cursor records where the next query stops, and which gaps are still open.
"""

import re
from collections.abc import Iterator

from userprio.commands.ingest.coverage import MAX_CLOCK_SKEW_SECONDS, ExtentBuilder
from userprio.commands.ingest.session import IngestSession
from userprio.condor.formats.detection import ContentType
from userprio.condor.jobs.attributes import build_job_projection
from userprio.condor.pool.client import PoolTimeoutError, build_text_source
from userprio.condor.pool.responses import (
    EPOCH_LOG,
    HistoryCursor,
    HistoryPage,
    HistoryRange,
    QueueResponse,
    Response,
    ScheddAdvertisement,
)
from userprio.core.jobs.extents import SourceExtent, SourceKind, is_foreign_schedd
from userprio.store.ingest_state import SCHEDD_SOURCE_PREFIX, StoredCursor, load_ingest_state, save_ingest_state
lazy from userprio.condor.jobs.parser import parse_job_ads
lazy from userprio.core.arrays import take_rows
lazy from userprio.core.jobs.records import RecordBatch

_GLOBAL_JOB_ID_PATTERN = re.compile(r'(?im)^GlobalJobId = "(.*)"$')
_MIN_ROTATED_RECORD_COUNT = 1000
"""HTCondor has not deleted any rotation of a history with fewer records."""
_MAX_TRACKED_GAPS = 100


def build_schedd_source_name(schedd_name: str) -> str:
    """Return the source name of `schedd_name` for messages and for `status`."""
    return SCHEDD_SOURCE_PREFIX + schedd_name


def load_history_cursor(session: IngestSession, schedd_name: str) -> HistoryCursor:
    """Return the stored cursor of `schedd_name`. For a rescan, return one that fetches the entire history."""
    rows = load_ingest_state(session.connection, StoredCursor, schedd_name)
    if not rows:
        return HistoryCursor()
    cursor = HistoryCursor.from_json(rows[0].cursor_json)
    if session.is_rescan:  # A query stops at the second newest job id, so without one it fetches everything.
        return cursor._replace(newest_job_ids=cursor.newest_job_ids[:1], newest_epoch_time=0)
    return cursor


def ingest_queue(
    session: IngestSession, queue: QueueResponse, advertisement: ScheddAdvertisement | None = None
) -> None:
    """Ingest the job ads of `queue`, and update the schedd's configuration from it and from `advertisement`."""
    schedd_config = queue.update_schedd_config(session.registry.register_schedd(queue.schedd_name).config)
    if advertisement:
        schedd_config = advertisement.update_schedd_config(queue, schedd_config)
    session.registry.update_schedd(queue.schedd_name, config=schedd_config)
    for _ in _ingest_ads_text(session, f"{build_schedd_source_name(queue.schedd_name)}, queue", queue.ads_text):
        pass
    session.record_queue_read(queue.schedd_name, queue.query_time)


def _ingest_ads_text(session: IngestSession, source_name: str, ads_text: str) -> Iterator[RecordBatch]:
    """Parse `ads_text` in batches, and yield each after adding it to `session`."""
    if not ads_text:
        return
    source = build_text_source(source_name, ads_text, ContentType.JOBS)
    for raw_table in source.iter_raw_tables(build_job_projection(session.kept_attribute_names)):
        batch = parse_job_ads(raw_table, session.kept_attribute_names)
        session.add_batch(batch)
        session.add_skipped_records(source_name, batch.skipped_records)
        yield batch


class ScheddResponseIngester:
    """Ingests one `response`, which was requested with `cursor`.

    Each page is committed together with the updated cursor, so the next run resumes where this response ended.
    """

    _queue: QueueResponse  # The first part of every response.

    def __init__(
        self, session: IngestSession, response: Response, cursor: HistoryCursor, advertisement: ScheddAdvertisement
    ) -> None:
        self._session = session
        self._response = response
        self._cursor = cursor
        self._advertisement = advertisement
        self._history_ranges: list[HistoryRange | None] = list(response.history_ranges)
        """The requested ranges. A range is replaced by None after its last page."""

    @property
    def _source_name(self) -> str:
        return build_schedd_source_name(self._queue.schedd_name)

    def ingest(self) -> None:
        """Store the queue and the pages. A timeout is only a warning if the next run can resume a range."""
        has_resumable_progress = False
        try:
            for response_part in self._response.iter_parts():
                if isinstance(response_part, QueueResponse):
                    self._queue = response_part._replace(ads_text="")
                    ingest_queue(self._session, response_part, self._advertisement)
                else:
                    self._ingest_page(response_part)
                    self._save_cursor_and_commit()
                    has_resumable_progress |= response_part.upper_bound_time is not None
        except PoolTimeoutError:
            if not has_resumable_progress:
                raise
            self._session.summary.warnings.append(
                f"{self._source_name} has more history than it can send in one run; "
                "the received records are stored, and the next run goes on from there"
            )

    def _save_cursor_and_commit(self) -> None:
        pending_ranges = [
            history_range
            for history_range in self._history_ranges
            if history_range and history_range.upper_bound_time is not None
        ]
        self._cursor = self._cursor._replace(pending_ranges=pending_ranges)
        save_ingest_state(self._session.connection, [StoredCursor(self._queue.schedd_name, self._cursor.to_json())])
        self._session.commit()

    def _ingest_page(self, page: HistoryPage) -> None:
        """Ingest the records of `page`, and advance its range and the cursor."""
        history_range = self._history_ranges[page.range_index]
        assert history_range is not None
        batches = list(_ingest_ads_text(self._session, f"{self._source_name}, {history_range.log_name}", page.ads_text))
        record_times = [
            record_time
            for batch in batches
            for record_time in batch.records.record_time.tolist()
            if record_time <= self._queue.query_time + MAX_CLOCK_SKEW_SECONDS
        ]
        history_range = _add_page_to_range(history_range, page, record_times)
        if history_range.log_name == EPOCH_LOG:
            newest_epoch_time = int(max([self._cursor.newest_epoch_time, *record_times]))
            self._cursor = self._cursor._replace(newest_epoch_time=newest_epoch_time)
        else:
            job_ids = _GLOBAL_JOB_ID_PATTERN.findall(page.ads_text)
            history_range = history_range._replace(has_reached_cursor=_has_reached_cursor(history_range, job_ids))
            self._update_history_progress(history_range, page, job_ids, self._build_page_extent(batches))
        self._history_ranges[page.range_index] = (
            history_range._replace(upper_bound_time=page.upper_bound_time) if page.upper_bound_time else None
        )

    def _build_page_extent(self, batches: list[RecordBatch]) -> SourceExtent | None:
        """Return the extent of this schedd's records in `batches`, and store the extents of its former names."""
        builder = ExtentBuilder("", SourceKind.SCHEDD_QUERY, self._session.now)
        for batch in reversed(batches):  # The builder expects the oldest record first.
            builder.add_batch(batch._replace(records=take_rows(batch.records, slice(None, None, -1))))
        extents_by_schedd = {
            schedd_name: extent._replace(median_interval_seconds=None)
            for schedd_name, (extent, _) in builder.extents_by_schedd.items()
        }
        total_record_count = sum(extent.record_count for extent in extents_by_schedd.values())
        page_extent = extents_by_schedd.pop(self._queue.schedd_name, None)
        # The history of a renamed schedd has records with its former name.
        for extent in extents_by_schedd.values():
            if not is_foreign_schedd(extent.record_count, total_record_count):
                self._session.coverage_tracker.save_query_extent(extent)
        return page_extent

    def _update_history_progress(
        self, history_range: HistoryRange, page: HistoryPage, job_ids: list[str], page_extent: SourceExtent | None
    ) -> None:
        """Update the cursor and the stored coverage for a history `page` with `job_ids`."""
        is_first_page = history_range.upper_bound_time is None
        if is_first_page and (job_ids or not history_range.last_read_job_id):
            self._record_newest_job_ids(history_range, job_ids, page_extent)
        self._remove_closed_gaps(job_ids)
        if page.upper_bound_time is None:
            self._finalize_range(history_range)
            page_extent = self._adjust_last_page_extent(history_range, page_extent)
        elif page_extent:
            page_extent = page_extent.replace_start(page.upper_bound_time)
        if page_extent:
            self._save_page_extent(history_range, page_extent)

    def _save_page_extent(self, history_range: HistoryRange, page_extent: SourceExtent) -> None:
        """Store `page_extent`, extended up to the previous (newer) page. A later gap can start only after its end."""
        # Timestamps cannot close a gap: its jobs may have ended in the same second as the jobs on either side.
        earlier_gap_start_times = [
            start_time
            for start_time in self._cursor.gap_start_by_job_id.values()
            if start_time <= history_range.read_until_time
        ]
        if earlier_gap_start_times:
            page_extent = page_extent.clamp_start_after(max(earlier_gap_start_times))
        end_time = max(page_extent.end_time, page_extent.start_time, history_range.upper_bound_time or 0)
        if history_range.has_reached_cursor:
            end_time = max(end_time, history_range.read_until_time)
        self._session.coverage_tracker.save_query_extent(page_extent._replace(end_time=end_time))
        self._cursor = self._cursor._replace(read_until_time=max(self._cursor.read_until_time, end_time))

    def _record_newest_job_ids(
        self, history_range: HistoryRange, job_ids: list[str], page_extent: SourceExtent | None
    ) -> None:
        """Set the cursor's stop position for the next run from `job_ids`, which are those of the first page."""
        cursor, queue = self._cursor, self._queue
        self._session.record_queue_read(queue.schedd_name, queue.query_time, has_history=True)
        newest_job_ids = job_ids[:2]
        if history_range.has_reached_cursor:
            newest_job_ids += cursor.newest_job_ids
        if page_extent is None and not cursor.read_until_time:
            cursor = cursor._replace(read_until_time=queue.query_time)
        if cursor.truncation_limit and (queue.history_limit or 0) > cursor.truncation_limit:
            cursor = cursor._replace(truncation_limit=queue.history_limit)
        self._cursor = cursor._replace(newest_job_ids=list(dict.fromkeys(newest_job_ids))[:2])

    def _remove_closed_gaps(self, job_ids: list[str]) -> None:
        """Remove each gap whose preceding job is in `job_ids`: the response has then included all jobs of the gap."""
        received_job_ids = set(job_ids)
        open_gaps = {
            job_id: start_time
            for job_id, start_time in self._cursor.gap_start_by_job_id.items()
            if job_id not in received_job_ids
        }
        self._cursor = self._cursor._replace(gap_start_by_job_id=open_gaps)

    def _is_truncated(self, history_range: HistoryRange) -> bool:
        """Return whether `history_range` has reached the schedd's HISTORY_HELPER_MAX_HISTORY."""
        return self._queue.history_limit is not None and history_range.fetched_count >= self._queue.history_limit

    def _is_contiguous(self, history_range: HistoryRange) -> bool:
        """Return whether no job can be missing between the earlier runs' records and the completed `history_range`."""
        is_entire_history = (
            not history_range.last_read_job_id
            and not self._is_truncated(history_range)
            and history_range.fetched_count < _MIN_ROTATED_RECORD_COUNT
        )
        return history_range.has_reached_cursor or is_entire_history

    def _finalize_range(self, history_range: HistoryRange) -> None:
        """Record any gap or truncation after the last page of `history_range`."""
        queue, is_truncated = self._queue, self._is_truncated(history_range)
        if not history_range.has_reached_cursor:
            self._cursor = self._cursor._replace(truncation_limit=queue.history_limit)
        if history_range.read_until_time and not self._is_contiguous(history_range):
            preceding_job_id = history_range.last_read_job_id or ""
            open_gaps = {**self._cursor.gap_start_by_job_id, preceding_job_id: history_range.read_until_time}
            newest_gaps = dict(list(open_gaps.items())[-_MAX_TRACKED_GAPS:])
            self._cursor = self._cursor._replace(gap_start_by_job_id=newest_gaps)
        if is_truncated and not history_range.has_reached_cursor:
            self._session.summary.warnings.append(
                f"{self._source_name} sent only its newest {history_range.fetched_count:,} jobs, the limit of "
                "HISTORY_HELPER_MAX_HISTORY; increase that knob, or ingest the schedd's history files"
            )
        if self._advertisement.is_new and not is_truncated:
            self._session.registry.update_schedd(queue.schedd_name, is_new=True)

    def _adjust_last_page_extent(
        self, history_range: HistoryRange, page_extent: SourceExtent | None
    ) -> SourceExtent | None:
        """Return `page_extent` of the last page, extended back to the earlier runs' records if no job is missing."""
        if page_extent is None:
            is_first_query = not history_range.read_until_time and history_range.upper_bound_time is None
            return _build_empty_history_extent(self._queue) if is_first_query else None
        if 0 < history_range.read_until_time < page_extent.start_time and self._is_contiguous(history_range):
            return page_extent.replace_start(history_range.read_until_time)
        return page_extent


def _add_page_to_range(history_range: HistoryRange, page: HistoryPage, record_times: list[float]) -> HistoryRange:
    """Return `history_range` with the records of `page` counted, except those that the next page repeats."""
    is_paged_by_time = page.skip_expression == history_range.skip_expression
    if page.upper_bound_time and is_paged_by_time:
        record_times = [record_time for record_time in record_times if record_time > page.upper_bound_time]
    return history_range._replace(
        fetched_count=history_range.fetched_count + len(record_times), skip_expression=page.skip_expression
    )


def _has_reached_cursor(history_range: HistoryRange, job_ids: list[str]) -> bool:
    """Return whether `history_range`, including the page with `job_ids`, overlaps the records of earlier runs."""
    # When the entire history is fetched again, the last job of the previous run may be on any page.
    upper_bound_time = history_range.upper_bound_time
    has_passed_cursor = upper_bound_time is not None and upper_bound_time < history_range.read_until_time
    return history_range.has_reached_cursor or history_range.last_read_job_id in job_ids or has_passed_cursor


def _build_empty_history_extent(queue: QueueResponse) -> SourceExtent:
    """Return a zero-length extent at the query time of `queue`."""
    return SourceExtent(
        queue.schedd_name,
        "",
        SourceKind.SCHEDD_QUERY,
        leading_end_times=(queue.query_time,),
        end_time=queue.query_time,
        first_job_start_time=queue.query_time,
        earliest_start_time=queue.query_time,
    )
