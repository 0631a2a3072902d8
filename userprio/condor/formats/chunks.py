"""Splitting a file into chunks of complete records, in bounded memory."""

import io
import math
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from userprio.condor.formats.input_files import IGNORED_LINE_PATTERN, MAX_RECORD_BYTES, decode_text
from userprio.core.errors import Error

CHUNK_BYTES = 22 * 2**20
_STREAM_CHUNK_BYTES = 5 * 2**20
"""Chunks that are read sequentially are smaller, because each is copied several times."""
_OVERLAP_BYTES = 1024
"""The number of bytes that are searched again after a read, because a terminator may span two reads."""
_PROBE_BYTES = 2**17
"""The number of bytes at the end of a chunk in which `ChunkReader.iter_ranges` searches for a terminator."""
_MAX_SKIPPED_BYTES = 16 * MAX_RECORD_BYTES

BUFFER_PADDING = b" " * 128
"""Precedes and follows the text in every buffer, so that a byte window on its first or last value stays in bounds."""

BANNER_TERMINATOR = rb"\n[ \t]*\*\*\*[^\n]*\n"
BLANK_LINE_TERMINATOR = rb"(?:\n[ \t\r]*\n|%s)" % BANNER_TERMINATOR
OVERSIZED_RECORD_MESSAGE = f"it is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB"


class OversizedRecord(NamedTuple):
    """A record that exceeds `MAX_RECORD_BYTES` and was skipped."""

    byte_count: int
    line_count: int
    tail_bytes: bytes


class ChunkRange(NamedTuple):
    """The byte range of a chunk that has not been read, so that a worker process can read it."""

    offset: int
    byte_count: int


class ChunkReader:
    """Splits `head` and the rest of `stream` into chunks that end with a match of the regex `terminator`.

    After iteration, `tail` holds the bytes that follow the last match.
    """

    def __init__(self, stream: io.BufferedIOBase, head: bytes, terminator: bytes, is_export: bool = False) -> None:
        self.tail = head
        self._stream = stream
        # Decoded JSON and XML need several times their size in memory.
        self._chunk_bytes = CHUNK_BYTES // 4 if is_export else CHUNK_BYTES
        self._first_terminator_pattern = re.compile(terminator)
        self._last_terminator_pattern = re.compile(rb"(?s).*" + terminator)

    def iter_ranges(self) -> Iterator[ChunkRange]:
        """Yield the ranges of the leading chunks of an uncompressed file, reading only the end of each.

        Stops at the first chunk with no terminator near its end. Iterating over the reader yields the rest.
        """
        offset = self._stream.tell() - len(self.tail)
        file_descriptor, probe_bytes = self._stream.fileno(), min(_PROBE_BYTES, self._chunk_bytes)
        while (remaining_bytes := os.fstat(file_descriptor).st_size - offset) >= probe_bytes:
            # Use chunks of equal size, because a small last chunk has a high overhead per byte.
            chunk_count = math.ceil(remaining_bytes / self._chunk_bytes)
            probe_offset = max(probe_bytes, remaining_bytes // chunk_count) - probe_bytes
            match = self._last_terminator_pattern.match(os.pread(file_descriptor, probe_bytes, offset + probe_offset))
            if not match:
                break
            byte_count = probe_offset + match.end()
            yield ChunkRange(offset, byte_count)
            offset += byte_count
        self._stream.seek(offset)
        self.tail = b""

    def __iter__(self) -> Iterator[bytes | OversizedRecord]:
        """Yield each chunk, and an `OversizedRecord` for each record that exceeds `MAX_RECORD_BYTES`."""
        pending_buffers: list[bytes] = []  # The start of a record whose terminator has not been read.
        while True:
            buffer, pending_byte_count = self.tail, sum(map(len, pending_buffers))
            if self._is_record_oversized(pending_byte_count, buffer):
                pending_line_count = sum(pending_buffer.count(b"\n") for pending_buffer in pending_buffers)
                pending_buffers = []
                yield self._skip_record(pending_byte_count, pending_line_count)
                continue
            if match := self._last_terminator_pattern.match(buffer):
                yield b"".join([*pending_buffers, memoryview(buffer)[: match.end()]])
                pending_buffers, self.tail = [], buffer[match.end() :]
            else:
                overlap_offset = _find_overlap_offset(buffer)
                pending_buffers.append(buffer[:overlap_offset])
                self.tail = buffer[overlap_offset:]
            if not self._fill_buffer():
                self.tail = b"".join([*pending_buffers, self.tail])
                return

    def _fill_buffer(self) -> bool:
        """Append the next read to `tail`. Return False at the end of the stream."""
        new_bytes = self._stream.read(min(self._chunk_bytes, _STREAM_CHUNK_BYTES))
        self.tail += new_bytes
        return bool(new_bytes)

    def _is_record_oversized(self, pending_byte_count: int, buffer: bytes) -> bool:
        """Return whether a record exceeds the limit, given that `pending_byte_count` of its bytes precede `buffer`."""
        if pending_byte_count + len(buffer) <= MAX_RECORD_BYTES:
            return False
        match = self._first_terminator_pattern.search(buffer)
        return match is None or pending_byte_count + match.end() > MAX_RECORD_BYTES

    def _skip_record(self, byte_count: int, line_count: int) -> OversizedRecord:
        """Discard the rest of a record, of which `byte_count` bytes and `line_count` lines are already discarded."""
        while not (match := self._first_terminator_pattern.search(self.tail)):
            discarded_bytes = self.tail[: _find_overlap_offset(self.tail)]
            new_bytes = self._stream.read(CHUNK_BYTES // 2)
            if not new_bytes or byte_count > _MAX_SKIPPED_BYTES or len(self.tail) > 2 * MAX_RECORD_BYTES:
                raise Error(f"a record has no terminator, and {OVERSIZED_RECORD_MESSAGE}")
            byte_count += len(discarded_bytes)
            line_count += discarded_bytes.count(b"\n")
            self.tail = self.tail[len(discarded_bytes) :] + new_bytes
        record_tail, self.tail = self.tail[: match.end()], self.tail[match.end() :]
        return OversizedRecord(
            byte_count + len(record_tail), line_count + record_tail.count(b"\n"), record_tail[-_OVERLAP_BYTES:]
        )


def _find_overlap_offset(buffer: bytes) -> int:
    """Return the offset in `buffer` from which to search again after the next read. A banner has no maximum length."""
    offset, last_newline_offset = max(len(buffer) - _OVERLAP_BYTES, 0), buffer.rfind(b"\n")
    return min(offset, last_newline_offset) if buffer.startswith(b"\n***", last_newline_offset) else offset


def read_chunk(file_descriptor: int, offset: int, byte_count: int) -> memoryview:
    """Return `byte_count` bytes from `offset`, as a view of a padded buffer that `pad_chunk` need not copy."""
    start_offset = len(BUFFER_PADDING) + 1
    buffer = io.BytesIO(bytes(start_offset + byte_count + len(BUFFER_PADDING)))
    buffer.write(BUFFER_PADDING + b"\n")
    with buffer.getbuffer() as view:
        end_offset = start_offset + os.preadv(file_descriptor, [view[start_offset : start_offset + byte_count]], offset)
    buffer.truncate(end_offset + len(BUFFER_PADDING))
    return memoryview(buffer.getvalue())[start_offset:end_offset]


def pad_chunk(chunk: bytes | memoryview) -> bytes:
    """Return a buffer of padding, a newline, `chunk` and padding. The padding's byte values are unspecified."""
    if isinstance(chunk, memoryview) and isinstance(chunk.obj, bytes):
        return chunk.obj
    return b"".join([BUFFER_PADDING, b"\n", chunk, BUFFER_PADDING])


def has_ad_content(text: bytes) -> bool:
    """Return whether `text` has any line other than blank lines, comments and prompts."""
    return not all(IGNORED_LINE_PATTERN.fullmatch(match[0]) for match in re.finditer(r"\S.*", decode_text(text)))
