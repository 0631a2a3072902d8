"""A vectorized tokenizer for `Name = value` lines, so that no Python code runs for lines outside the projection."""

import functools
import re
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from userprio.condor.formats.chunks import BUFFER_PADDING, pad_chunk
from userprio.condor.formats.raw_table import LEADING_BYTE_MASKS, RawColumn, take_byte_windows
from userprio.core.arrays import HASH_MULTIPLIER, UNKNOWN, Floats, Ints, Mask, concat_tables, repeat_indices, take_rows

_LINE_BATCH_BYTES = 2**21
"""Small enough for a batch to stay in the CPU cache."""
_SMALL_LINE_BATCH_BYTES = 2**18
"""The batch size for a short chunk, so that its batches also reuse each other's memory."""

_NEWLINE, _EQUALS, _SPACE = b"\n= "
_SPACED_EQUALS = int.from_bytes(b" = ", "little")
_LOWERCASE_WORD_MASK, _LOWERCASE_BIT = np.uint64(0x2020202020202020), np.uint8(0x20)
_HASH_MULTIPLIER_16_BIT = np.uint16(0x9E37)
_SHIFT_BITS_BY_NAME_LENGTH = np.array([63, *range(56, -1, -8)], np.uint64)
"""The number of bits that precede a name in the 64-bit word that ends with it."""
_IS_BLANK = np.isin(np.arange(256), list(b" \t\r"))
_IS_BLANK_OR_BOM = np.isin(np.arange(256), list(b" \t\r\xef"))  # 0xEF is the first byte of a byte-order mark.
_LINE_START_PATTERN = re.compile(rb"\n(?!\n)(?:\xef\xbb\xbf)?[ \t]*+(?:(\w+)[ \t]*=[ \t]*)?")

type _Int32Array = NDArray[np.int32]
type _ByteArray = NDArray[np.uint8]


class LineKind(IntEnum):
    """The syntactic category of a line.

    Comparisons over all lines use `.value`, because numpy widens a uint8 array to compare it with an enum member.
    """

    ASSIGNMENT = 0
    MULTI_ASSIGNMENT = 1  # An assignment whose value has another ` = ` and is not a nested ad.
    BANNER = 2
    UNRECOGNIZED = 3
    EMPTY = 4


class LineTable(NamedTuple):
    """The non-empty lines of a buffer."""

    line_numbers: _Int32Array
    start_offsets: _Int32Array
    name_end_offsets: _Int32Array
    end_offsets: _Int32Array
    name_hashes: NDArray[np.uint16]
    """Case-insensitive hashes of each name's length, first byte and last eight bytes."""
    kinds: _ByteArray

    def take_names(self, buffer: bytes, line_indices: Ints) -> RawColumn:
        """Return the attribute names of the lines at `line_indices`."""
        start_offsets, end_offsets = self.start_offsets[line_indices], self.name_end_offsets[line_indices]
        return RawColumn(buffer, start_offsets.astype(np.int64), end_offsets.astype(np.int64))

    def take_lines(self, buffer: bytes, line_indices: Ints) -> RawColumn:
        """Return the text of the lines at `line_indices`."""
        start_offsets, end_offsets = self.start_offsets[line_indices], self.end_offsets[line_indices]
        return RawColumn(buffer, start_offsets.astype(np.int64), end_offsets.astype(np.int64))


class AttributeMatches(NamedTuple):
    """The values of the lines whose name is in the projection, in file order."""

    attribute_indices: NDArray[np.int16]
    """The index of each line's name in the projection."""
    start_offsets: _Int32Array
    end_offsets: _Int32Array
    integer_values: Floats
    """The result of `RawColumn.parse_integers`, which is fastest while the text is in the CPU cache."""


class LineScanResult(NamedTuple):
    """The lines of a chunk. All offsets refer to `buffer`."""

    buffer: bytes
    """The padded chunk, with the whitespace that HTCondor writes."""
    lines: LineTable
    matches: AttributeMatches
    line_count: int
    has_nul: bool


class _IrregularWhitespaceError(Exception):
    """The text has whitespace that HTCondor does not write."""


def scan_lines(chunk: bytes | memoryview, projection: tuple[str, ...]) -> LineScanResult:
    """Return the lines of `chunk`, and the values of the attributes in `projection`."""
    matcher = _get_projection_matcher(projection)
    try:
        return _scan_line_batches(chunk, matcher, should_validate_whitespace=True)
    except _IrregularWhitespaceError:
        return _scan_line_batches(_normalize_whitespace(bytes(chunk)), matcher, should_validate_whitespace=False)


def is_assignment_kind(kinds: _ByteArray) -> Mask:
    """Return which of `kinds` are `LineKind.ASSIGNMENT` or `LineKind.MULTI_ASSIGNMENT`."""
    return kinds <= LineKind.MULTI_ASSIGNMENT.value


def _normalize_whitespace(chunk: bytes) -> bytes:
    """Return `chunk` without indentation or trailing whitespace, and with one space on each side of a name's `=`."""

    def format_line_start(match: re.Match[bytes]) -> bytes:
        name = match[1]
        return b"\n%s = " % name if name else b"\n"

    lines = re.split(rb"\n(?!\n{9})", chunk)  # A long sequence of empty lines remains one list item.
    stripped_text = b"\n".join(line.rstrip(b" \t\r") for line in lines)
    return _LINE_START_PATTERN.sub(format_line_start, b"\n" + stripped_text)[1:]


def _scan_line_batches(
    chunk: bytes | memoryview, matcher: _ProjectionMatcher, should_validate_whitespace: bool
) -> LineScanResult:
    """Scan `chunk` in batches. If `should_validate_whitespace`, this may raise `_IrregularWhitespaceError`."""
    buffer, chunk_end_offset = pad_chunk(chunk), len(BUFFER_PADDING) + 1 + len(chunk)
    line_tables, match_tables = list[LineTable](), list[AttributeMatches]()
    start_offset, line_count, has_nul = len(BUFFER_PADDING), 0, False
    batch_bytes = _LINE_BATCH_BYTES if len(chunk) > 2 * _LINE_BATCH_BYTES else _SMALL_LINE_BATCH_BYTES
    while not line_tables or buffer.find(b"\n", start_offset + 1, chunk_end_offset) >= 0:
        last_newline_offset = buffer.rfind(b"\n", start_offset + 1, min(start_offset + batch_bytes, chunk_end_offset))
        # A line may be longer than `batch_bytes`.
        end_offset = max(last_newline_offset, buffer.find(b"\n", start_offset + 1, chunk_end_offset), start_offset)
        batch = _LineBatch(buffer, start_offset, end_offset)
        match_tables.append(matcher.find_matches(batch))
        if should_validate_whitespace and not batch.has_normalized_whitespace(match_tables[-1]):
            raise _IrregularWhitespaceError
        line_tables.append(batch.build_line_table(line_count))
        has_nul = has_nul or buffer.find(b"\0", start_offset, end_offset) >= 0
        start_offset, line_count = end_offset, line_count + len(batch.start_offsets)
    return LineScanResult(buffer, concat_tables(line_tables), concat_tables(match_tables), line_count, has_nul)


class _LineBatch:
    """The lines of `buffer` between the newlines at `start_offset` and `end_offset`."""

    def __init__(self, buffer: bytes, start_offset: int, end_offset: int) -> None:
        self.buffer, self.characters = buffer, np.frombuffer(buffer, np.uint8)
        delimiter_offsets = self._find_delimiters(start_offset, end_offset)
        newline_indices = np.flatnonzero(self.characters.take(delimiter_offsets) == _NEWLINE)
        newline_offsets = delimiter_offsets.take(newline_indices)
        self.start_offsets, self.end_offsets = newline_offsets[:-1] + 1, newline_offsets[1:]
        # A name ends one byte before its line's first delimiter, which is `=` or the newline.
        self.name_end_offsets = delimiter_offsets[1:].take(newline_indices[:-1]) - 1
        self.name_lengths = self.name_end_offsets - self.start_offsets

        # Each window holds the last eight bytes of a name, ` = ` and the start of the value.
        windows = take_byte_windows(buffer, self.name_end_offsets - 8, 16)
        self.name_suffixes = windows.view(np.uint64)[:, 0] | _LOWERCASE_WORD_MASK
        self.name_suffixes >>= _SHIFT_BITS_BY_NAME_LENGTH.take(self.name_lengths, mode="clip")
        self._last_name_bytes, self.first_value_bytes = windows[:, 7].copy(), windows[:, 11].copy()
        first_name_bytes = self.characters.take(self.start_offsets)
        self.name_hashes = self._hash_names(first_name_bytes)

        has_spaced_equals = windows.view(np.uint32)[:, 2] & np.uint32(0xFFFFFF) == _SPACED_EQUALS
        is_assignment = has_spaced_equals & _is_identifier_start(first_name_bytes)
        self._non_assignment_indices = np.flatnonzero(~is_assignment)
        self.kinds = np.zeros(len(self.start_offsets), np.uint8)  # LineKind.ASSIGNMENT
        self.kinds[self._non_assignment_indices] = self._classify_non_assignments()
        multi_assignment_indices = self._find_multi_assignments(delimiter_offsets, newline_indices, is_assignment)
        self.kinds[multi_assignment_indices] = LineKind.MULTI_ASSIGNMENT

    def has_normalized_whitespace(self, matches: AttributeMatches) -> bool:
        """Return whether no name, banner or value in `matches` has irregular whitespace around it."""
        characters, non_assignment_indices = self.characters, self._non_assignment_indices
        unrecognized_indices = non_assignment_indices[self.kinds[non_assignment_indices] == LineKind.UNRECOGNIZED]
        return not (
            ((self._last_name_bytes <= _SPACE) & is_assignment_kind(self.kinds)).any()
            or _contains_whitespace(characters.take(matches.end_offsets - 1))
            or _contains_whitespace(characters.take(matches.start_offsets))
            or _contains_whitespace(characters.take(self.end_offsets[non_assignment_indices] - 1))
            or _IS_BLANK_OR_BOM.take(characters[self.start_offsets[unrecognized_indices]]).any()
            or (self.name_end_offsets[unrecognized_indices] + 1 < self.end_offsets[unrecognized_indices]).any()
        )

    def build_line_table(self, preceding_line_count: int) -> LineTable:
        """Return the non-empty lines, numbered from `preceding_line_count` + 1."""
        first_line_number = preceding_line_count + 1
        lines = LineTable(
            np.arange(first_line_number, first_line_number + len(self.start_offsets), dtype=np.int32),
            self.start_offsets.astype(np.int32),
            self.name_end_offsets.astype(np.int32),
            self.end_offsets.astype(np.int32),
            self.name_hashes,
            self.kinds,
        )
        if (self.kinds[self._non_assignment_indices] == LineKind.EMPTY).any():
            return take_rows(lines, self.kinds != LineKind.EMPTY.value)
        return lines

    def _find_delimiters(self, start_offset: int, end_offset: int) -> Ints:
        """Return the offset of each newline and each `=`. Only the first `_LINE_BATCH_BYTES` of a line are searched."""
        characters = self.characters[start_offset : min(end_offset, start_offset + _LINE_BATCH_BYTES) + 1]
        is_delimiter = characters == _NEWLINE
        is_delimiter |= characters == _EQUALS
        delimiter_offsets = np.flatnonzero(is_delimiter)
        delimiter_offsets += start_offset
        if end_offset > start_offset + _LINE_BATCH_BYTES:
            return np.append(delimiter_offsets, end_offset)
        return delimiter_offsets

    def _hash_names(self, first_name_bytes: _ByteArray) -> NDArray[np.uint16]:
        length_and_first_byte = self.name_lengths.astype(np.uint16) << 8 | first_name_bytes | _LOWERCASE_BIT
        suffix_hashes = (self.name_suffixes * HASH_MULTIPLIER).view(np.uint16)[3::4]
        name_hashes: NDArray[np.uint16] = suffix_hashes + length_and_first_byte * _HASH_MULTIPLIER_16_BIT
        return name_hashes

    def _classify_non_assignments(self) -> Ints:
        start_offsets = self.start_offsets[self._non_assignment_indices]
        is_empty = start_offsets == self.end_offsets[self._non_assignment_indices]
        is_banner = (take_byte_windows(self.buffer, start_offsets, 3) == ord("*")).all(axis=1)
        return np.where(is_banner, LineKind.BANNER, np.where(is_empty, LineKind.EMPTY, LineKind.UNRECOGNIZED))

    def _find_multi_assignments(self, delimiter_offsets: Ints, newline_indices: Ints, is_assignment: Mask) -> Ints:
        """Return the indices of the lines with another `=` between two spaces, which cannot be part of an operator."""
        delimiter_counts = np.diff(newline_indices)
        line_indices = np.flatnonzero((delimiter_counts > 2) & is_assignment & (self.first_value_bytes != ord("[")))
        repeated_indices, equals_indices = repeat_indices(delimiter_counts.take(line_indices) - 2)
        line_indices = line_indices.take(repeated_indices)
        equals_offsets = delimiter_offsets.take(newline_indices.take(line_indices) + 2 + equals_indices)
        previous_bytes, next_bytes = self.characters.take(equals_offsets - 1), self.characters.take(equals_offsets + 1)
        return line_indices.compress((previous_bytes == _SPACE) & (next_bytes == _SPACE))


def _is_identifier_start(characters: _ByteArray) -> Mask:
    is_letter = (characters | _LOWERCASE_BIT) - np.uint8(ord("a")) < 26
    is_start: Mask = is_letter | (characters == ord("_")) | (characters == ord("'"))
    return is_start


def _contains_whitespace(characters: _ByteArray) -> bool:
    return bool(_IS_BLANK.take(characters[characters <= _SPACE]).any())


class _ProjectionMatcher:
    """Finds the lines whose name is in `projection`. Hash tables exclude most lines before names are compared."""

    def __init__(self, projection: tuple[str, ...]) -> None:
        buffer = b"".join([BUFFER_PADDING, b"\n", *(f"{name} = 0\n".encode() for name in projection), BUFFER_PADDING])
        batch = _LineBatch(buffer, len(BUFFER_PADDING), len(buffer) - len(BUFFER_PADDING) - 1)
        self._name_suffixes, self._name_lengths = batch.name_suffixes, batch.name_lengths
        name_column = RawColumn(buffer, batch.start_offsets, batch.name_end_offsets)
        self._name_words = (name_column.pack_words() | _LOWERCASE_WORD_MASK).T.copy()
        word_offsets = np.arange(0, 8 * len(self._name_words), 8)
        self._word_masks = LEADING_BYTE_MASKS.take(batch.name_lengths - word_offsets[:, None], mode="clip")
        # Each table maps a hash to an index in `projection`, or to -1. Colliding names go into separate tables.
        self._hash_tables: list[NDArray[np.int16]] = []
        for attribute_index, name_hash in enumerate(batch.name_hashes.tolist()):
            if all(hash_table[name_hash] >= 0 for hash_table in self._hash_tables):
                self._hash_tables.append(np.full(2**16, -1, np.int16))
            available_table = next(hash_table for hash_table in self._hash_tables if hash_table[name_hash] < 0)
            available_table[name_hash] = attribute_index

    def find_matches(self, batch: _LineBatch) -> AttributeMatches:
        """Return the values in `batch` whose name is in the projection."""
        match_tables = [self._match_hash_table(hash_table, batch) for hash_table in self._hash_tables]
        if len(match_tables) == 1:
            return match_tables[0]
        matches = concat_tables(match_tables)
        return take_rows(matches, np.argsort(matches.end_offsets))

    def _match_hash_table(self, hash_table: NDArray[np.int16], batch: _LineBatch) -> AttributeMatches:
        """Return the values in `batch` whose name is in `hash_table`."""
        attribute_indices = hash_table.take(batch.name_hashes)
        line_indices = np.flatnonzero((attribute_indices >= 0) & is_assignment_kind(batch.kinds))
        is_equal = self._compare_names(batch, line_indices, attribute_indices.take(line_indices).astype(np.int64))
        if not is_equal.all():
            line_indices = line_indices[is_equal]
        start_offsets = batch.name_end_offsets.take(line_indices) + len(" = ")
        end_offsets = batch.end_offsets.take(line_indices)
        numeric_indices = np.flatnonzero(batch.first_value_bytes.take(line_indices) - np.uint8(ord("0")) < 10)
        numeric_column = RawColumn(batch.buffer, start_offsets.take(numeric_indices), end_offsets.take(numeric_indices))
        integer_values = np.full(len(line_indices), UNKNOWN)
        integer_values[numeric_indices] = numeric_column.parse_integers()
        return AttributeMatches(
            attribute_indices.take(line_indices),
            start_offsets.astype(np.int32),
            end_offsets.astype(np.int32),
            integer_values,
        )

    def _compare_names(self, batch: _LineBatch, line_indices: Ints, attribute_indices: Ints) -> Mask:
        """Return whether each name at `line_indices` equals the projection's name at `attribute_indices`.

        A submitter can construct hash collisions, so all bytes are compared: the last eight, then the rest by words.
        """
        name_lengths, start_offsets = batch.name_lengths.take(line_indices), batch.start_offsets.take(line_indices)
        is_equal: Mask = name_lengths == self._name_lengths.take(attribute_indices)
        is_equal &= batch.name_suffixes.take(line_indices) == self._name_suffixes.take(attribute_indices)
        leading_words = take_byte_windows(batch.buffer, start_offsets, 16).view(np.uint64)
        for word_index in range(min(2, len(self._name_words))):
            is_equal &= self._compare_words(leading_words[:, word_index], word_index, attribute_indices)
        for word_index in range(2, len(self._name_words) - 1):
            long_name_indices = np.flatnonzero(name_lengths > 8 * word_index + 8)
            word_offsets = start_offsets[long_name_indices] + 8 * word_index
            words = take_byte_windows(batch.buffer, word_offsets, 8).view(np.uint64)[:, 0]
            is_equal[long_name_indices] &= self._compare_words(words, word_index, attribute_indices[long_name_indices])
        return is_equal

    def _compare_words(self, words: NDArray[np.uint64], word_index: int, attribute_indices: Ints) -> Mask:
        """Return whether `words` equal word `word_index` of the names at `attribute_indices`, ignoring case."""
        differing_bits = (words | _LOWERCASE_WORD_MASK) ^ self._name_words[word_index].take(attribute_indices)
        is_equal: Mask = differing_bits & self._word_masks[word_index].take(attribute_indices) == 0
        return is_equal


_get_projection_matcher = functools.lru_cache(maxsize=64)(_ProjectionMatcher)
