"""Parses a backlog of history files in worker processes, one file per task, ahead of the writer process.

A single rotation is too small to be split among workers, but a backlog has many rotations.
"""

import io
import itertools
import os
from collections.abc import Generator, Iterator
from functools import partial

from userprio.commands.ingest.parsing import (
    ParsedChunk,
    ParsedFile,
    ParseOptions,
    compute_file_fingerprint,
    compute_file_signature,
    parse_job_chunk,
)
from userprio.commands.ingest.session import IngestSession
from userprio.commands.ingest.workers import run_optional_tasks
from userprio.condor.formats.chunks import ChunkReader, OversizedRecord, read_chunk
from userprio.condor.formats.detection import ContentType, detect_ad_source
from userprio.condor.formats.input_files import open_input_file
from userprio.core.errors import Error
from userprio.store.ingest_state import FileCheckpoint, load_ingest_state

_MIN_PREFETCH_FILE_COUNT = 3
_MAX_PENDING_FILES = 6
# Limits on the decompressed size. A larger file is not prefetched: its chunks are parsed in parallel instead.
_MIN_PREFETCH_BYTES = 2**20
_MAX_PREFETCH_BYTES = 2**26
_ESTIMATED_COMPRESSION_RATIO = 16


def prefetch_files(session: IngestSession, paths: list[str]) -> Generator[ParsedFile | None]:
    """Yield the parsed content of each of `paths` in order, or None for a file that was not prefetched."""
    if len(paths) < _MIN_PREFETCH_FILE_COUNT:
        yield from itertools.repeat(None, len(paths))
        return
    for should_prefetch, consecutive_paths in itertools.groupby(paths, partial(_should_prefetch, session)):
        if should_prefetch:
            tasks = [partial(_parse_history_file, path, session.kept_attribute_names) for path in consecutive_paths]
            yield from run_optional_tasks(tasks, _MAX_PENDING_FILES)
        else:
            yield from (None for _ in consecutive_paths)


def _should_prefetch(session: IngestSession, path: str) -> bool:
    """Return whether `path` is a history file within the size limits that has to be read from its start."""
    try:
        size_bytes = os.stat(path).st_size
        if not _MIN_PREFETCH_BYTES // _ESTIMATED_COMPRESSION_RATIO <= size_bytes <= _MAX_PREFETCH_BYTES:
            return False
        with open_input_file(path) as stream:
            source = detect_ad_source(stream, path)
    except OSError, Error:  # `ingest_file` reports the error.
        return False
    if not isinstance(source.stream, io.BufferedReader):
        size_bytes *= _ESTIMATED_COMPRESSION_RATIO
    fingerprint = compute_file_fingerprint(source)
    is_history_file = source.content_type is ContentType.JOBS and fingerprint
    if not (is_history_file and _MIN_PREFETCH_BYTES <= size_bytes <= _MAX_PREFETCH_BYTES):
        return False
    return session.is_rescan or not load_ingest_state(session.connection, FileCheckpoint, fingerprint)


def _parse_history_file(path: str, kept_attribute_names: list[str]) -> ParsedFile | None:
    """Return the parsed file, or None if it is unreadable, has an oversized record or is much larger than estimated."""
    try:
        signature = compute_file_signature(os.stat(path))
        with open_input_file(path) as stream:
            source = detect_ad_source(stream, path)
            reader = ChunkReader(stream, source.head, source.find_terminator() or b"")
            parsed_chunks: list[ParsedChunk] = []
            byte_count = 0
            for chunk in _iter_file_chunks(reader, stream):
                if isinstance(chunk, OversizedRecord) or byte_count > 4 * _MAX_PREFETCH_BYTES:
                    return None
                options = ParseOptions(source.syntax, kept_attribute_names, is_first_chunk=not parsed_chunks)
                parsed_chunks.append(parse_job_chunk(chunk, options))
                byte_count += len(chunk)
    except OSError, Error:
        return None
    return ParsedFile(signature, compute_file_fingerprint(source), parsed_chunks, reader.tail)


def _iter_file_chunks(reader: ChunkReader, stream: io.BufferedIOBase) -> Iterator[bytes | memoryview | OversizedRecord]:
    if isinstance(stream, io.BufferedReader):  # Reading an uncompressed file by byte range needs fewer copies.
        yield from (read_chunk(stream.fileno(), offset, byte_count) for offset, byte_count in reader.iter_ranges())
    yield from reader
