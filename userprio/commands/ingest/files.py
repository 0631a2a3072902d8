"""Ingests one file: job ads from the last checkpoint on, or a dump of the accountant's or a collector's ads."""

import contextlib
import io
import itertools
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from userprio.commands.ingest.coverage import ExtentBuilder
from userprio.commands.ingest.file_names import (
    compute_utc_offsets,
    escape_path,
    has_rotation_suffix,
    is_per_job_file,
    parse_rotation_time,
    strip_rotation_suffix,
)
from userprio.commands.ingest.parsing import (
    TAIL_DIGEST_INPUT_BYTES,
    ParsedChunk,
    ParsedFile,
    ParseOptions,
    compute_file_fingerprint,
    is_complete_ad,
    parse_file_range,
    parse_job_chunk,
)
from userprio.commands.ingest.session import IngestSession
from userprio.commands.ingest.workers import run_tasks
from userprio.condor.formats.chunks import OVERSIZED_RECORD_MESSAGE, ChunkReader, OversizedRecord, has_ad_content
from userprio.condor.formats.detection import AdSource, AdSyntax, ContentType, detect_ad_source
from userprio.condor.formats.input_files import (
    MAX_RECORD_BYTES,
    UnreadableFileError,
    UnsupportedFileError,
    format_input_name,
    open_input_file,
)
from userprio.condor.formats.mixed_ads import split_by_content_type
from userprio.condor.jobs.attributes import build_job_projection
from userprio.core.errors import Error
from userprio.core.jobs.accounts import SkippedRecord
from userprio.core.jobs.extents import SourceKind
from userprio.core.periods import HOUR
from userprio.core.text import format_count
from userprio.store.bulk import compute_digest
from userprio.store.ingest_state import FileCheckpoint, delete_ingest_state, load_ingest_state, save_ingest_state
from userprio.store.negotiators import SampleOrigin, save_demand_sample, save_pool_size
lazy from userprio.condor.accountant_ads import parse_accountant_source
lazy from userprio.condor.collector_ads import parse_advertisements, summarize_slot_ads, summarize_submitter_dump
lazy from userprio.condor.jobs.parser import parse_fragment_job_id, parse_job_ads
lazy from userprio.core.jobs.records import RecordBatch
lazy from userprio.store.samples import save_machine_sample
lazy from userprio.store.snapshots import save_snapshot

STARTD_HISTORY_DESCRIPTION = "a startd's history, whose runs are also in the schedd's history and would count twice"

_HISTORY_FILE_NAMES = ("history", "epoch_history")
_TRAILING_BANNER_PATTERN = re.compile(rb"\n[ \t]*\*\*\*[^\n]*\Z")
_COMPLETE_BANNER_PATTERN = re.compile(rb"\n\*\*\* [^\n]* CompletionDate = (?:[0-9]{10}|0|-1)\r?\Z")
_MAX_PENDING_RANGES = 10
# The spool file is a ring buffer with one segment for each pending chunk, so no unparsed chunk is overwritten.
_MAX_PENDING_CHUNKS = 12
_SPOOL_SEGMENT_BYTES = 2 * MAX_RECORD_BYTES

type _ParseTask = Callable[[], ParsedChunk | OversizedRecord]


class _StartdHistoryError(UnsupportedFileError):
    """The file is a startd's history, which duplicates the runs in the schedd's history."""


class FileIngestResult(NamedTuple):
    """The outcome of `ingest_file`."""

    is_read: bool
    is_final: bool = True
    """Whether the outcome stays the same until the file changes."""
    fingerprint: str | None = None


def ingest_file(
    session: IngestSession,
    path: str,
    file_stat: os.stat_result | None,
    is_explicit_path: bool,
    is_history_expected: bool = False,
    prefetched_file: ParsedFile | None = None,
    may_resume: bool = True,
) -> FileIngestResult:
    """Ingest the file at `path`, and add any error to the summary of `session`.

    `file_stat` is None for a stream. `is_explicit_path` is False for a file that a directory scan found. Unsupported
    content is then ignored, unless `is_history_expected` or the file has the name of a history file. Without
    `may_resume`, a history file is read from its start even if a checkpoint matches.
    """
    summary, display_name, file_name = session.summary, escape_path(format_input_name(path)), os.path.basename(path)
    is_history_expected = is_history_expected or strip_rotation_suffix(file_name) in _HISTORY_FILE_NAMES
    try:
        with open_input_file(path) as stream:
            source = detect_ad_source(stream, display_name)
            if source.content_type is ContentType.JOBS:
                return _ingest_job_file(session, source, file_stat, prefetched_file, may_resume)
            with split_by_content_type(source) as sources:
                for typed_source in sources.values():
                    _ingest_dump_file(session, typed_source, file_stat, is_explicit_path)
            return FileIngestResult(is_read=True)
    except UnsupportedFileError as error:
        if is_explicit_path:
            summary.errors.append(error.format_with_location(display_name))
        elif is_history_expected or isinstance(error, _StartdHistoryError):
            summary.warnings.append(error.format_with_location(display_name))
        return FileIngestResult(is_read=False)
    except Error as error:
        is_deleted = isinstance(error.__cause__, FileNotFoundError)
        is_relevant = (
            is_explicit_path
            or is_history_expected
            or "history" in file_name
            or not isinstance(error, UnreadableFileError)
        )
        if is_relevant and not is_deleted:
            summary.errors.append(error.format_with_location(display_name))
        return FileIngestResult(is_read=False, is_final=False)


def _ingest_dump_file(
    session: IngestSession, source: AdSource, file_stat: os.stat_result | None, is_explicit_path: bool
) -> None:
    """Store the ads of `source`, which are all of one type. Undated ads get `--at`, or else the file's mtime."""
    summary, default_time = session.summary, session.default_time
    if file_stat and session.explicit_time is None:
        default_time = int(file_stat.st_mtime)
    if source.content_type is ContentType.ACCOUNTANT:
        for snapshot in parse_accountant_source(source, default_time):
            summary.snapshots += save_snapshot(session.register_negotiator(snapshot.negotiator_name), snapshot)
            if snapshot.is_rolled_up:
                summary.notes.append(f"{source.name}: this dump is rolled up, so only its submitters are stored")
    elif source.content_type is ContentType.SLOTS:
        slot_summary = summarize_slot_ads(source, session.load_latest_config())
        negotiator, sample_time = session.register_negotiator(), slot_summary.sample_time or default_time
        save_pool_size(
            negotiator, sample_time, SampleOrigin.SLOT_ADS, slot_summary.pool_size, slot_summary.unavailable_size
        )
        save_machine_sample(negotiator, sample_time, slot_summary.machine_classes)
        summary.samples += 1
    elif source.content_type is ContentType.SUBMITTERS:
        sample, advertisements = summarize_submitter_dump(source, session.load_latest_config(), default_time)
        session.coverage_tracker.save_advertisements(advertisements)
        save_demand_sample(session.register_negotiator(), SampleOrigin.SUBMITTER_ADS, sample)
        summary.samples += 1
    elif source.content_type is ContentType.SCHEDDS:
        session.coverage_tracker.save_advertisements(parse_advertisements(source, default_time))
    elif source.content_type is ContentType.JOBS:
        JobFileIngester(session, source, is_seekable=False, is_stable=True).ingest(rotation_time=None)
    elif is_explicit_path:
        summary.notes.append(f"{source.name} is empty")


def _ingest_job_file(
    session: IngestSession,
    source: AdSource,
    file_stat: os.stat_result | None,
    prefetched_file: ParsedFile | None,
    may_resume: bool,
) -> FileIngestResult:
    file_name = os.path.basename(source.name)
    is_regular_file = file_stat is not None and stat.S_ISREG(file_stat.st_mode)
    # No writer will complete the last record of a pipe, of a rotation or of a file that is unmodified for an hour.
    is_stable = file_stat is None or has_rotation_suffix(file_name) or file_stat.st_mtime < session.now - HOUR
    rotation_time = parse_rotation_time(file_name)
    ingester = JobFileIngester(session, source, is_seekable=is_regular_file, is_stable=is_stable, may_resume=may_resume)
    ingester.ingest(rotation_time, prefetched_file)
    fingerprint = ingester.checkpoint.fingerprint or None
    if fingerprint and rotation_time is None:
        session.coverage_tracker.register_live_file(fingerprint)
    return FileIngestResult(is_read=True, is_final=not ingester.has_incomplete_record, fingerprint=fingerprint)


class JobFileIngester:
    """Reads one file of job ads, starting at the checkpoint of an earlier run if one matches.

    Afterwards, `checkpoint` is the end of the last complete record, and `has_incomplete_record` is True if a partially
    written record follows it. `is_stable` means that no writer will append to the file.
    """

    def __init__(
        self, session: IngestSession, source: AdSource, is_seekable: bool, is_stable: bool, may_resume: bool = True
    ) -> None:
        self._session = session
        self._source = source
        self._is_seekable = is_seekable
        self._is_stable = is_stable
        self._may_resume = may_resume and is_seekable and not session.is_rescan
        self._saved_checkpoint: FileCheckpoint | None = None
        self._extent_builder: ExtentBuilder | None = None
        self._export_builder = ExtentBuilder("", SourceKind.EXPORT, session.now)
        self._is_per_job_file = source.syntax is AdSyntax.LONG and is_per_job_file(
            os.path.basename(source.name), source.head
        )
        self._tail_bytes = b""
        self._has_schedd_jobs = False
        self._startd_ad_count = 0
        self.checkpoint = FileCheckpoint("", line_count=source.first_line_number - 1)
        self.has_incomplete_record = False

    def ingest(self, rotation_time: int | None, prefetched_file: ParsedFile | None = None) -> None:
        """Store the file's jobs, taking them from `prefetched_file` if it matches.

        `rotation_time` is the result of `parse_rotation_time` for the file's name.
        """
        terminator = self._source.find_terminator()
        try:
            if terminator is None:
                self._ingest_sequentially()
            else:
                self._ingest_chunks(terminator, prefetched_file)
        except Error, EOFError:  # The records before an input error are stored.
            self._session.coverage_tracker.save_export_extents(self._export_builder)
            raise
        self._session.coverage_tracker.save_export_extents(self._export_builder)
        if self._startd_ad_count and not self._has_schedd_jobs:
            raise _StartdHistoryError(
                f"this is {STARTD_HISTORY_DESCRIPTION}; ingest the access point's history instead"
            )
        if self._startd_ad_count:
            count_text = format_count(self._startd_ad_count, "record")
            self._session.summary.warnings.append(
                f"{self._source.name}: left out {count_text} from {STARTD_HISTORY_DESCRIPTION}"
            )
        if self._extent_builder and rotation_time is not None:
            self._extent_builder.mark_rotated(
                rotation_time, compute_utc_offsets(rotation_time, self._session.rotation_zones)
            )
        self._save_checkpoint()

    def _ingest_sequentially(self) -> None:
        """Ingest a file that has no record terminator at which to split it into chunks."""
        session = self._session
        self.checkpoint = FileCheckpoint("")
        for raw_table in self._source.iter_raw_tables(build_job_projection(session.kept_attribute_names)):
            self._add_batch(parse_job_ads(raw_table, session.kept_attribute_names))
            session.commit_if_batch_full()

    def _ingest_chunks(self, terminator: bytes, prefetched_file: ParsedFile | None) -> None:
        """Ingest a file whose records end with the pattern `terminator`."""
        source = self._source
        buffered_bytes = self._resume_from_checkpoint()
        if (
            prefetched_file
            and prefetched_file.fingerprint == self.checkpoint.fingerprint
            and not self.checkpoint.byte_offset
        ):
            for parsed_chunk in prefetched_file.chunks:
                self._add_chunk(parsed_chunk)
            unparsed_tail = prefetched_file.unparsed_tail
        else:
            reader = ChunkReader(source.stream, buffered_bytes, terminator, source.syntax.is_export)
            self._parse_and_add_chunks(reader)
            unparsed_tail = reader.tail
        if source.syntax.is_export or has_ad_content(unparsed_tail):
            self._ingest_unterminated_record(unparsed_tail)

    def _parse_and_add_chunks(self, reader: ChunkReader) -> None:
        has_random_access = self._is_seekable and isinstance(self._source.stream, io.BufferedReader)
        max_pending_tasks = _MAX_PENDING_RANGES if has_random_access else _MAX_PENDING_CHUNKS
        try:
            with contextlib.nullcontext() if has_random_access else tempfile.TemporaryFile() as spool_file:
                for parsed_chunk in run_tasks(self._iter_parse_tasks(reader, spool_file), max_pending_tasks):
                    self._add_chunk(parsed_chunk)
        except Error, EOFError:
            # Only after an input error: a database error may have rolled back records that the checkpoint covers.
            self._save_checkpoint()
            raise

    def _iter_parse_tasks(self, reader: ChunkReader, spool_file: io.BufferedRandom | None) -> Iterator[_ParseTask]:
        """Yield a task for each chunk of `reader`.

        Workers read an uncompressed regular file directly. They read the chunks of any other input from `spool_file`.
        """
        options = self._build_parse_options()
        if spool_file is None:
            for offset, byte_count in reader.iter_ranges():
                yield partial(parse_file_range, self._source.stream.fileno(), offset, byte_count, options)
                options = options._replace(is_first_chunk=False)
        spool_offsets = itertools.cycle(range(0, _MAX_PENDING_CHUNKS * _SPOOL_SEGMENT_BYTES, _SPOOL_SEGMENT_BYTES))
        for chunk in reader:
            if isinstance(chunk, OversizedRecord):
                yield partial(OversizedRecord, *chunk)
            elif spool_file is None:
                yield partial(parse_job_chunk, chunk, options)
            else:
                offset = spool_file.seek(next(spool_offsets))
                spool_file.write(chunk)
                spool_file.flush()
                yield partial(parse_file_range, spool_file.fileno(), offset, len(chunk), options)
            options = options._replace(is_first_chunk=False)

    def _build_parse_options(self, is_last_chunk: bool = False) -> ParseOptions:
        """Return the options for the chunk that starts at the current checkpoint."""
        return ParseOptions(
            self._source.syntax,
            self._session.kept_attribute_names,
            is_first_chunk=not self.checkpoint.byte_offset,
            is_last_chunk=is_last_chunk,
        )

    def _resume_from_checkpoint(self) -> bytes:
        """Seek to the furthest stored checkpoint that matches the file. Return the bytes read but not yet parsed."""
        session, source = self._session, self._source
        fingerprint = compute_file_fingerprint(source)
        if not fingerprint:
            return source.head
        self.checkpoint = FileCheckpoint(fingerprint)
        stored_checkpoints = []
        if self._may_resume:
            stored_checkpoints = load_ingest_state(session.connection, FileCheckpoint, fingerprint)
        # Copies of different lengths may have been read, and this one may have been truncated and appended to.
        self._saved_checkpoint = next(filter(self._try_seek_to_checkpoint, reversed(stored_checkpoints)), None)
        self._extent_builder = session.coverage_tracker.create_extent_builder(
            fingerprint, SourceKind.FILE, is_resumed=self._saved_checkpoint is not None
        )
        if not stored_checkpoints:
            return source.head
        if self._saved_checkpoint:
            self.checkpoint, self._has_schedd_jobs = self._saved_checkpoint, True
        else:
            source.stream.seek(0)
        return b""

    def _try_seek_to_checkpoint(self, checkpoint: FileCheckpoint) -> bool:
        """Seek to `checkpoint`, and return whether the bytes before it match its digest."""
        self._source.stream.seek(max(0, checkpoint.byte_offset - TAIL_DIGEST_INPUT_BYTES))
        try:
            tail_bytes = self._source.stream.read(min(checkpoint.byte_offset, TAIL_DIGEST_INPUT_BYTES))
        except EOFError:  # This copy is truncated before the checkpoint.
            return False
        if not tail_bytes or compute_digest(tail_bytes) != checkpoint.tail_digest:
            return False
        self._tail_bytes = tail_bytes
        return True

    def _add_batch(self, batch: RecordBatch) -> None:
        """Add `batch` to the session and to the file's extent."""
        self._startd_ad_count += batch.startd_ad_count
        self._has_schedd_jobs |= bool(batch.accounts)
        self._session.add_batch(batch)
        self._session.add_skipped_records(self._source.name, batch.skipped_records, self.checkpoint.line_count)
        if self._extent_builder:
            self._extent_builder.add_batch(batch)
        elif self._is_per_job_file:
            self._session.coverage_tracker.extend_shared_extent(SourceKind.EXPORT, batch)
        else:
            self._export_builder.add_batch(batch)

    def _add_chunk(self, chunk: ParsedChunk | OversizedRecord) -> None:
        """Add the records of `chunk`, and advance the checkpoint to its end."""
        session = self._session
        if isinstance(chunk, OversizedRecord):
            self._add_skipped_record(SkippedRecord(1, OVERSIZED_RECORD_MESSAGE, {}))
        else:
            self._add_batch(chunk.batch)
        session.report_bytes_read(chunk.byte_count)
        self._tail_bytes = (self._tail_bytes + chunk.tail_bytes)[-TAIL_DIGEST_INPUT_BYTES:]
        self.checkpoint = self.checkpoint._replace(
            byte_offset=self.checkpoint.byte_offset + chunk.byte_count,
            tail_digest=compute_digest(self._tail_bytes),
            line_count=self.checkpoint.line_count + chunk.line_count,
        )
        if session.is_batch_full:
            self._save_checkpoint()
            session.commit()

    def _add_skipped_record(self, record: SkippedRecord) -> None:
        """Add `record`, whose line number is relative to the current checkpoint."""
        self._session.add_skipped_records(self._source.name, [record], self.checkpoint.line_count)

    def _save_checkpoint(self) -> None:
        """Store the file's extents, and replace its stored checkpoint with the current one."""
        if self._extent_builder:
            self._session.coverage_tracker.save_extents(self._extent_builder)
        checkpoint = self.checkpoint
        is_startd_history = self._startd_ad_count and not self._has_schedd_jobs
        is_resumable = checkpoint.fingerprint and checkpoint.byte_offset and not is_startd_history
        if is_resumable and checkpoint != self._saved_checkpoint:
            if self._saved_checkpoint:
                delete_ingest_state(self._session.connection, [self._saved_checkpoint])
            save_ingest_state(self._session.connection, [checkpoint])
            self._saved_checkpoint = checkpoint

    def _ingest_unterminated_record(self, record_text: bytes) -> None:
        """Parse, skip or defer `record_text`, which follows the file's last terminator."""
        options = self._build_parse_options(is_last_chunk=True)
        if self._source.syntax.is_export:
            self._add_batch(parse_job_chunk(record_text, options).batch)
        elif self._is_complete_record(record_text):
            self._add_batch(parse_job_chunk(record_text + b"\n\n", options).batch)
        elif self._is_stable:
            job_id_attributes = parse_fragment_job_id(record_text)
            self._add_skipped_record(SkippedRecord(1, "the file ends in the middle of this record", job_id_attributes))
        else:
            self.has_incomplete_record = True
            self._session.summary.notes.append(
                f"{self._source.name}: the last record is partially written; the next run will read it"
            )

    def _is_complete_record(self, record_text: bytes) -> bool:
        if self._source.syntax is AdSyntax.LONG_WITH_BANNERS:
            banner_pattern = _TRAILING_BANNER_PATTERN if self._is_stable else _COMPLETE_BANNER_PATTERN
            return banner_pattern.search(record_text) is not None
        file_name = os.path.basename(self._source.name)
        # A history file is indistinguishable from a single-ad file until its first banner is written.
        is_banner_pending = file_name.endswith("history") and not self.checkpoint.byte_offset and not self._is_stable
        return is_complete_ad(file_name, record_text) and not is_banner_pending
