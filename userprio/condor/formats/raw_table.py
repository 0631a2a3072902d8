"""Columns of unparsed attribute values: the result of every format's reader.

A column is a set of byte ranges in one buffer. Its methods hide the vectorized byte arithmetic from their callers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from userprio.condor.formats.chunks import BUFFER_PADDING
from userprio.condor.formats.input_files import parse_classad_literal
from userprio.core.arrays import HASH_MULTIPLIER, Floats, Ints, Mask, factorize_column
from userprio.core.classad_values import ClassAdValue

BANNER_COLUMN = "***"
"""The name of the column that holds the banner line at the end of each record."""

LEADING_BYTE_MASKS = np.array([2 ** (8 * byte_count) - 1 for byte_count in range(9)], np.uint64)
"""Item N selects the first N bytes of a little-endian 64-bit word."""

_MAX_WINDOW_BYTES = len(BUFFER_PADDING)
_MAX_CACHED_VALUE_BYTES = 200

_MAX_DIGITS = 15
_PACKED_ASCII_ZEROS, _PACKED_SIXES, _HIGH_NIBBLE_MASK = (
    np.uint64(0x0101010101010101 * byte) for byte in (0x30, 0x06, 0xF0)
)
_DIGIT_REDUCTION_STEPS = np.array(
    [[8, 10, 0x00FF00FF00FF00FF], [16, 100, 0x0000FFFF0000FFFF], [32, 10**4, 2**32 - 1]], np.uint64
)
"""The shift, scale and mask that combine adjacent groups of one, two and four digits."""
_DIGIT_MASKS = ~LEADING_BYTE_MASKS[np.clip([[16 - length, 8 - length] for length in range(_MAX_DIGITS + 2)], 0, 8)]
"""Row N selects the last N bytes of two 64-bit words."""
_ZERO_FRACTION_SUFFIX = int.from_bytes(b".0", "little")

type ValueParser = Callable[[bytes], ClassAdValue]


class RawColumn(NamedTuple):
    """One byte range of `buffer` for each ad. The range is empty if the ad lacks the attribute."""

    buffer: bytes
    start_offsets: Ints
    end_offsets: Ints

    @classmethod
    def from_values(cls, values: Sequence[Any]) -> RawColumn:
        """Return a column of `values`, which are bytes-like objects."""
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        end_offsets = np.cumsum(lengths) + len(BUFFER_PADDING)
        return cls(b"".join([BUFFER_PADDING, *values, BUFFER_PADDING]), end_offsets - lengths, end_offsets)

    @property
    def is_present(self) -> Mask:
        """Whether each value is non-empty."""
        return self.end_offsets > self.start_offsets

    def to_list(self) -> list[bytes]:
        """Return all values."""
        return self.take_values(slice(None))

    def take_values(self, row_indices: Ints | Sequence[int] | slice) -> list[bytes]:
        """Return the values at `row_indices`."""
        ranges = zip(self.start_offsets[row_indices].tolist(), self.end_offsets[row_indices].tolist(), strict=True)
        return [self.buffer[start_offset:end_offset] for start_offset, end_offset in ranges]

    def pack_words(self) -> NDArray[np.uint64]:
        """Return the first `_MAX_WINDOW_BYTES` of each value as a row of zero-padded 64-bit words."""
        lengths = self.end_offsets - self.start_offsets
        max_length = min(int(lengths.max(initial=1)), _MAX_WINDOW_BYTES)
        window_bytes = (max_length + 7) // 8 * 8
        words = take_byte_windows(self.buffer, self.start_offsets, window_bytes).view(np.uint64)
        words &= _build_length_masks(window_bytes).take(lengths, axis=0, mode="clip")
        return words

    def parse_integers(self) -> Floats:
        """Return the number for each value such as `60` or `60.0`, and NaN for any other value.

        Eight digits are converted in each 64-bit word, by combining adjacent digits, then pairs, then groups of four.
        """
        lengths = self.end_offsets - self.start_offsets
        suffixes = take_byte_windows(self.buffer, self.end_offsets - 16, 16)
        fraction_indices = np.flatnonzero((suffixes.view(np.uint16)[:, -1] == _ZERO_FRACTION_SUFFIX) & (lengths > 2))
        lengths[fraction_indices] -= 2
        _get_void_view(suffixes)[fraction_indices] = _get_void_view(
            take_byte_windows(self.buffer, self.end_offsets.take(fraction_indices) - 18, 16)
        )
        digits = suffixes.view(np.uint64)
        digits ^= _PACKED_ASCII_ZEROS
        digits &= _DIGIT_MASKS.take(lengths, 0, mode="clip")
        non_digit_bits = (digits | digits + _PACKED_SIXES) & _HIGH_NIBBLE_MASK
        is_valid = (non_digit_bits[:, 0] | non_digit_bits[:, 1] == 0) & (lengths > 0) & (lengths <= _MAX_DIGITS)
        for shift, scale, mask in _DIGIT_REDUCTION_STEPS:
            digits *= (scale << shift) + np.uint64(1)
            digits >>= shift
            digits &= mask
        word_values = digits.view(np.int64)
        return np.where(is_valid, word_values[:, 0] * 10**8 + word_values[:, 1], np.nan)

    def strip_quotes(self) -> RawColumn:
        """Return each quoted value without its quotes. Other values become empty."""
        characters = np.frombuffer(self.buffer, np.uint8)
        is_quoted = (characters[self.start_offsets] == ord('"')) & (characters[self.end_offsets - 1] == ord('"'))
        is_quoted &= self.end_offsets - self.start_offsets > 1
        start_offsets = self.start_offsets + 1
        return RawColumn(self.buffer, start_offsets, np.where(is_quoted, self.end_offsets - 1, start_offsets))

    def partition(self, separator: bytes) -> tuple[RawColumn, RawColumn]:
        """Return the columns before and after the first occurrence of the byte `separator` in each value.

        Only the first `_MAX_WINDOW_BYTES` are searched. Without a separator, the second value is empty.
        """
        is_separator = self.pack_words().view(np.uint8) == ord(separator)
        separator_indices = is_separator.argmax(axis=1)
        has_separator = is_separator[np.arange(len(separator_indices)), separator_indices]
        prefix_end_offsets = np.where(has_separator, self.start_offsets + separator_indices, self.end_offsets)
        suffix_start_offsets = np.where(has_separator, prefix_end_offsets + 1, self.end_offsets)
        return self._replace(end_offsets=prefix_end_offsets), self._replace(start_offsets=suffix_start_offsets)

    def slice_prefix(self, byte_count: int) -> RawColumn:
        """Return the first `byte_count` bytes of each value."""
        return self._replace(end_offsets=np.minimum(self.end_offsets, self.start_offsets + byte_count))

    def slice_suffix(self, byte_count: int) -> RawColumn:
        """Return the last `byte_count` bytes of each value."""
        return self._replace(start_offsets=np.maximum(self.start_offsets, self.end_offsets - byte_count))

    def keep_where(self, is_selected: Mask) -> RawColumn:
        """Return a column whose values are empty where `is_selected` is False."""
        return self._replace(end_offsets=np.where(is_selected, self.end_offsets, self.start_offsets))


class ParseError(NamedTuple):
    """The location and cause of an invalid record."""

    line_number: int
    cause: str


class RawAdTable(NamedTuple):
    """A batch of unparsed ads. Attribute names are lowercase, and line numbers are relative to the chunk."""

    ad_count: int
    get_column: Callable[[str], RawColumn]
    """Returns the column of an attribute in the projection."""
    get_numbers: Callable[[str], Floats]
    """Returns such a column as numbers. Values other than non-negative integers, which are rare, may be NaN."""
    find_raw_value: Callable[[int, str], bytes]
    """Returns any attribute of the ad at an index, or an empty value if the ad lacks it."""
    parse_value: ValueParser
    get_line_number: Callable[[int], int]
    """Returns the first line number of the ad at an index."""
    parse_errors: dict[int, ParseError]
    """The error of each invalid ad, by its index."""
    truncated_records: list[tuple[ParseError, bytes]]
    """The error and the remaining fragment of each truncated record. These records are not rows of the table."""


def take_byte_windows(buffer: bytes, start_offsets: Ints, window_bytes: int) -> NDArray[np.uint8]:
    """Return a row of `window_bytes` bytes of `buffer` for each of `start_offsets`."""
    windows: NDArray[Any] = np.ndarray(len(buffer) - window_bytes + 1, f"V{window_bytes}", buffer, strides=(1,))
    return np.asarray(windows[start_offsets].view(np.uint8).reshape(-1, window_bytes))


def _get_void_view(rows: NDArray[np.uint8]) -> NDArray[Any]:
    """Return a view with one item for each of `rows`, which numpy copies much faster than rows of bytes."""
    return rows.view(f"V{rows.shape[1]}")[:, 0]


@functools.cache
def _build_length_masks(window_bytes: int) -> NDArray[np.uint64]:
    """Return a table whose row N selects the first N bytes of a window of 64-bit words."""
    return LEADING_BYTE_MASKS.take(np.arange(window_bytes + 1)[:, None] - np.arange(0, window_bytes, 8), mode="clip")


def factorize_raw_columns(columns: Sequence[RawColumn]) -> tuple[Ints, Ints]:
    """Group the rows that are equal in all `columns`. Return one row index for each group, and each row's group.

    Values longer than `_MAX_WINDOW_BYTES` are not compared, so a row that has one is a group by itself.
    """
    row_count = len(columns[0].start_offsets)
    is_too_long = np.zeros(row_count, bool)
    word_matrices = [np.zeros((row_count, 1), np.uint64)]
    for column in columns:
        lengths = column.end_offsets - column.start_offsets
        if lengths.any():
            is_too_long |= lengths > _MAX_WINDOW_BYTES
            word_matrices += [lengths.view(np.uint64)[:, None], column.pack_words()]
    return factorize_word_rows(np.hstack(word_matrices), is_too_long)


def factorize_word_rows(words: NDArray[np.uint64], is_singleton: Mask | bool = False) -> tuple[Ints, Ints]:
    """Group the equal rows of `words`. Return one row index for each group, and each row's group.

    A row for which `is_singleton` is True does not join the group of another row.
    """
    row_count, word_count = words.shape
    row_hashes = words @ np.cumprod(np.full(word_count, HASH_MULTIPLIER))
    unique_indices, inverse_indices = factorize_column(row_hashes)
    representative_indices = unique_indices.take(inverse_indices)
    is_hash_collision = np.zeros(row_count, bool)
    is_hash_collision[np.flatnonzero(words != words.take(representative_indices, axis=0)) // word_count] = True
    singleton_indices = np.flatnonzero(
        (is_hash_collision | is_singleton) & (representative_indices != np.arange(row_count))
    )
    inverse_indices[singleton_indices] = len(unique_indices) + np.arange(len(singleton_indices))
    return np.concatenate([unique_indices, singleton_indices]), inverse_indices


def memoize_value_parser(parse_value: ValueParser) -> ValueParser:
    """Return `parse_value` with a cache for short values, most of which occur many times."""
    parse_cached_value = functools.lru_cache(maxsize=16384)(parse_value)
    return lambda raw_value: (
        parse_cached_value(raw_value) if len(raw_value) < _MAX_CACHED_VALUE_BYTES else parse_value(raw_value)
    )


@memoize_value_parser
def parse_long_value(raw_value: bytes) -> ClassAdValue:
    """Return the value of `raw_value`, which has the syntax of `-l` output."""
    return parse_classad_literal(raw_value.decode("utf-8", "backslashreplace").replace("\0", "\\x00"))
