"""Parses the bytes of job files into records. The functions use no database, so they can run in worker processes."""

import bisect
import itertools
import os
import re
from typing import NamedTuple

from userprio.commands.ingest.file_names import PER_JOB_HISTORY_NAME_PATTERN, is_per_job_file
from userprio.condor.formats.chunks import read_chunk
from userprio.condor.formats.detection import HEAD_BYTES, AdSource, AdSyntax
from userprio.condor.jobs.attributes import build_job_projection
from userprio.core.jobs.accounts import SkippedRecord
from userprio.store.bulk import compute_digest
lazy from userprio.condor.formats.raw_table import BANNER_COLUMN
lazy from userprio.condor.jobs.parser import parse_job_ads
lazy from userprio.core.jobs.records import RecordBatch

TAIL_DIGEST_INPUT_BYTES = 256

_MIN_FAST_PATH_FILE_COUNT = 50
_MAX_LINES_AFTER_USER_ATTRIBUTE = 14
_BANNER_LINE_PATTERN = re.compile(rb"(?m)^[ \t]*\*\*\*.*\n")
_ASSIGNMENT_PATTERN = re.compile(rb"\w+ = ")
_USER_ATTRIBUTE_PATTERN = re.compile(rb'(?im)^[ \t]*User[ \t]*=[ \t]*".*"[ \t\r]*$')

# A NamedTuple evaluates its annotations, which would import numpy. The value of a `type` alias stays unevaluated.
type _LazyRecordBatch = RecordBatch


class ParseOptions(NamedTuple):
    """The parameters for parsing one chunk of a file."""

    syntax: AdSyntax
    kept_attribute_names: list[str]
    is_first_chunk: bool = False
    is_last_chunk: bool = False


class ParsedChunk(NamedTuple):
    """The records of one chunk, with the values that advance the file's checkpoint."""

    batch: _LazyRecordBatch
    line_count: int
    byte_count: int
    tail_bytes: bytes
    """The last `TAIL_DIGEST_INPUT_BYTES` bytes of the chunk."""


class ParsedFile(NamedTuple):
    """A prefetched history file."""

    signature: str
    """The file's signature before it was read."""
    fingerprint: str
    chunks: list[ParsedChunk]
    unparsed_tail: bytes
    """The bytes after the last complete record."""


class ParsedSingleAdFiles(NamedTuple):
    """The result of parsing many files that each contain one job ad."""

    batch: _LazyRecordBatch | None
    byte_count: int
    skipped_records: list[tuple[str, SkippedRecord]]
    """Each skipped record, with the name of its file."""
    stable_signatures: list[tuple[str, str]]
    """The name and signature of each parsed file that last changed before the cutoff time."""
    unparsed_file_names: list[str]
    """The names of the files that have any other content."""


def parse_job_chunk(chunk: bytes | memoryview, options: ParseOptions) -> ParsedChunk:
    """Parse the job ads in `chunk`."""
    projection = build_job_projection(options.kept_attribute_names)
    raw_table, line_count = options.syntax.scan_chunk(chunk, projection, options.is_first_chunk, options.is_last_chunk)
    batch = parse_job_ads(raw_table, options.kept_attribute_names)
    return ParsedChunk(batch, line_count, len(chunk), bytes(chunk[-TAIL_DIGEST_INPUT_BYTES:]))


def parse_file_range(file_descriptor: int, offset: int, byte_count: int, options: ParseOptions) -> ParsedChunk:
    """Read `byte_count` bytes at `offset` of `file_descriptor`, and parse their job ads."""
    return parse_job_chunk(read_chunk(file_descriptor, offset, byte_count), options)


def is_complete_ad(file_name: str, ad_text: bytes) -> bool:
    """Return whether `ad_text`, which no blank line terminates, is a complete ad."""
    if ad_text.endswith(b"\n") and PER_JOB_HISTORY_NAME_PATTERN.fullmatch(file_name) and b"\nOwner" in ad_text:
        return True
    # In a sorted ad, User is among the last attributes.
    user_match = _USER_ATTRIBUTE_PATTERN.search(ad_text)
    return user_match is not None and (
        ad_text.endswith(b"\n") or ad_text.count(b"\n", user_match.end()) <= _MAX_LINES_AFTER_USER_ATTRIBUTE
    )


def compute_file_fingerprint(source: AdSource) -> str:
    """Return a digest of the first record of `source`, or "" if it is not a history file."""
    banner_match = _BANNER_LINE_PATTERN.search(source.head)
    if source.syntax is not AdSyntax.LONG_WITH_BANNERS or banner_match is None:
        return ""
    return compute_digest(source.head[: banner_match.end()])


def compute_file_signature(file_stat: os.stat_result) -> str:
    """Return a string, derived from `file_stat`, that changes whenever the file changes."""
    return f"{file_stat.st_size}:{file_stat.st_mtime_ns}:{file_stat.st_ctime_ns}:{file_stat.st_ino}"


def parse_single_ad_files(
    directory: str, file_names: list[str], kept_attribute_names: list[str], stable_cutoff_time: float
) -> ParsedSingleAdFiles:
    """Parse those of `file_names` in `directory` that contain one job ad in HTCondor's own format.

    A file's signature is returned only if its ctime is before `stable_cutoff_time`.
    """
    contents_by_name, stats_by_name = _read_small_files(directory, file_names)
    batch = _try_parse_as_job_ads(list(contents_by_name.values()), kept_attribute_names)
    skipped_records: list[tuple[str, SkippedRecord]] = []
    if batch is None:
        contents_by_name = {name: content for name, content in contents_by_name.items() if _is_job_ad(name, content)}
    if batch is None and contents_by_name:
        chunk = b"\n".join([*contents_by_name.values(), b""])
        batch = parse_job_chunk(chunk, ParseOptions(AdSyntax.LONG, kept_attribute_names)).batch
        skipped_records = _map_skipped_records_to_files(batch.skipped_records, contents_by_name)
    stable_signatures = [
        (name, compute_file_signature(stats_by_name[name]))
        for name in contents_by_name
        if stats_by_name[name].st_ctime < stable_cutoff_time
    ]
    unparsed_file_names = [name for name in file_names if name not in contents_by_name]
    byte_count = sum(map(len, contents_by_name.values()))
    return ParsedSingleAdFiles(batch, byte_count, skipped_records, stable_signatures, unparsed_file_names)


def _read_small_files(directory: str, file_names: list[str]) -> tuple[dict[str, bytes], dict[str, os.stat_result]]:
    """Return the content and the stat result of each small per-job file that starts and ends with a full line."""
    contents_by_name, stats_by_name = {}, {}
    directory_descriptor = os.open(directory, os.O_PATH)
    for name in file_names:
        try:
            file_descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=directory_descriptor)
            try:
                file_stat = stats_by_name[name] = os.fstat(file_descriptor)
                if file_stat.st_size >= HEAD_BYTES:
                    continue
                content = os.read(file_descriptor, file_stat.st_size)
            finally:
                os.close(file_descriptor)
        except OSError:  # `ingest_file` reports the error when it opens the file again.
            continue
        if content.endswith(b"\n") and _ASSIGNMENT_PATTERN.match(content) and is_per_job_file(name, content):
            contents_by_name[name] = content
    os.close(directory_descriptor)
    return contents_by_name, stats_by_name


def _try_parse_as_job_ads(file_contents: list[bytes], kept_attribute_names: list[str]) -> RecordBatch | None:
    """Return the records of `file_contents`, or None unless each is one complete, valid job ad.

    This is the common case, and checking all files in one scan is faster than checking each.
    """
    if len(file_contents) < _MIN_FAST_PATH_FILE_COUNT:
        return None
    projection = build_job_projection([*kept_attribute_names, "MyType"])
    raw_table, _ = AdSyntax.LONG.scan_chunk(b"\n".join([*file_contents, b""]), projection, is_first_chunk=False)
    has_one_job_ad_per_file = (
        raw_table.ad_count == len(file_contents)
        and set(raw_table.get_column("mytype").to_list()) == {b'"Job"'}
        and raw_table.get_column("user").is_present.all()
        and not raw_table.get_column(BANNER_COLUMN).is_present.any()
    )
    if not has_one_job_ad_per_file:
        return None
    batch = parse_job_ads(raw_table, kept_attribute_names)
    return None if batch.skipped_records else batch


def _is_job_ad(file_name: str, content: bytes) -> bool:
    """Return whether `content` has a job ad and no banner, and its last ad is complete."""
    return (
        b'\nMyType = "Job"\n' in content
        and b"\n***" not in content
        and is_complete_ad(file_name, content.rstrip().rpartition(b"\n\n")[2] + b"\n")
    )


def _map_skipped_records_to_files(
    skipped_records: list[SkippedRecord], contents_by_name: dict[str, bytes]
) -> list[tuple[str, SkippedRecord]]:
    """Return each of `skipped_records` of concatenated files with its file's name and its line number in that file."""
    file_names = list(contents_by_name)
    line_offsets = [0, *itertools.accumulate(content.count(b"\n") + 1 for content in contents_by_name.values())]
    file_indices = [bisect.bisect_left(line_offsets, record.line_number) - 1 for record in skipped_records]
    return [
        (file_names[file_index], record._replace(line_number=record.line_number - line_offsets[file_index]))
        for file_index, record in zip(file_indices, skipped_records, strict=True)
    ]
