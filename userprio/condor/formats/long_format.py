"""Converting chunks of `Name = value` text (job history, epoch history and `-l` output) to `RawAdTable`s."""

import re

import numpy as np

from userprio.condor.formats.chunks import BUFFER_PADDING
from userprio.condor.formats.input_files import IGNORED_LINE_PATTERN, decode_text
from userprio.condor.formats.line_scanner import AttributeMatches, LineKind, is_assignment_kind, scan_lines
from userprio.condor.formats.raw_table import (
    BANNER_COLUMN,
    ParseError,
    RawAdTable,
    RawColumn,
    factorize_raw_columns,
    factorize_word_rows,
    parse_long_value,
)
from userprio.condor.formats.record_boundaries import (
    find_attribute_suffix,
    find_boundary_in_banner,
    find_leading_boundary,
    find_record_boundary,
    has_second_assignment,
)
from userprio.core.arrays import UNKNOWN, Floats, GroupBy, Ints, factorize_keys, find_unique

_INVALID_LINE_MESSAGE = "this line is not `Name = value`"
_TRUNCATED_RECORD_MESSAGE = "the record is truncated, and the next record follows with no banner between them"
_TRUNCATED_BANNER_MESSAGE = "the banner is truncated, and the next record follows on the same line"

_COMPLETE_BANNER_SUFFIX_PATTERN = re.compile(rb"(?i)(?:ionDate|entTime) ?= ?-?0+$")
"""Matches the end of a banner whose last field is CompletionDate or CurrentTime, with its digits replaced by 0."""
_BANNER_SUFFIX_BYTES = 24
_NUL_PATTERN = re.compile(rb"\0[^\n]*")
_LEADING_LINE_COUNT = 48
"""The number of lines of each ad that are searched for duplicates of any name.

A longer fragment includes an attribute of the projection, whose duplicate is detected separately.
"""


def scan_long_chunk(
    chunk: bytes | memoryview, projection: tuple[str, ...], has_banners: bool, is_first_chunk: bool
) -> tuple[RawAdTable, int]:
    """Return the ads in `chunk`, with a column for each lowercase name in `projection`, and its line count.

    Unless `has_banners`, a blank line also ends an ad. If `is_first_chunk`, a title may precede the first ad.
    """
    scanner = _LongFormatScanner(chunk, projection, has_banners, is_first_chunk)
    raw_table = RawAdTable(
        scanner.ad_count,
        scanner.get_column,
        scanner.get_numbers,
        scanner.find_raw_value,
        parse_long_value,
        scanner.get_line_number,
        scanner.parse_errors,
        scanner.truncated_records,
    )
    return raw_table, scanner.line_count


class _LongFormatScanner:
    """Groups the lines of a chunk into ads, and removes the fragments of truncated records.

    A line index is a row of the `LineTable`, which omits empty lines. The offsets and integer values of the
    projection are matrices that are indexed by attribute and then by ad.
    """

    def __init__(
        self, chunk: bytes | memoryview, projection: tuple[str, ...], has_banners: bool, is_first_chunk: bool
    ) -> None:
        self._column_index_by_name = {name: column_index for column_index, name in enumerate(projection)}
        self._buffer, self._lines, matches, self.line_count, self._has_nul = scan_lines(chunk, projection)
        self.parse_errors: dict[int, ParseError] = {}
        self.truncated_records: list[tuple[ParseError, bytes]] = []
        self._lowercase_ad_cache = -1, 0, b""

        special_indices = np.flatnonzero(self._lines.kinds != LineKind.ASSIGNMENT.value)
        kinds = self._lines.kinds[special_indices]
        invalid_indices = self._find_invalid_lines(special_indices[kinds == LineKind.UNRECOGNIZED], is_first_chunk)
        ignored_indices = np.setdiff1d(special_indices[~is_assignment_kind(kinds)], invalid_indices, assume_unique=True)
        self._split_ads(has_banners, special_indices[kinds == LineKind.BANNER], ignored_indices)
        candidate_ad_indices = np.append(
            self._fill_columns(matches),
            self._find_truncation_candidates(special_indices[kinds == LineKind.MULTI_ASSIGNMENT], invalid_indices),
        )
        self._repair_truncated_records(find_unique(candidate_ad_indices), invalid_indices)
        self._repair_truncated_banners()
        self._add_invalid_line_errors(invalid_indices)

    def get_column(self, name: str) -> RawColumn:
        """Return the values of `name`, which is in the projection or is `BANNER_COLUMN`."""
        if name == BANNER_COLUMN:
            last_lines = self._lines.take_lines(self._buffer, self._last_line_indices)
            return last_lines.keep_where(self._lines.kinds[self._last_line_indices] == LineKind.BANNER)
        column_index = self._column_index_by_name[name]
        return RawColumn(self._buffer, self._start_offsets[column_index], self._end_offsets[column_index])

    def get_numbers(self, name: str) -> Floats:
        """Return a copy of the integer values of `name`, with NaN for other values."""
        numbers: Floats = self._integer_values[self._column_index_by_name[name]].copy()
        return numbers

    def find_raw_value(self, ad_index: int, name: str) -> bytes:
        """Return the value of the lowercase `name` in the ad at `ad_index`, or an empty value if the ad lacks it."""
        if (column_index := self._column_index_by_name.get(name)) is not None:
            start_offset = self._start_offsets.item(column_index, ad_index)
            return self._buffer[start_offset : self._end_offsets.item(column_index, ad_index)]
        ad_offset, lowercase_text = self._get_lowercase_ad(ad_index)
        line_prefix = b"\n%s = " % name.encode()
        if (prefix_offset := lowercase_text.rfind(line_prefix)) < 0:
            return b""
        start_offset = ad_offset + prefix_offset + len(line_prefix)
        return self._buffer[start_offset : self._buffer.index(b"\n", start_offset)]

    def get_line_number(self, ad_index: int) -> int:
        """Return the first line number of the ad at `ad_index`."""
        return int(self._lines.line_numbers[self._get_first_line_index(ad_index)])

    def _get_first_line_index(self, ad_index: int) -> int:
        # Dropping a fragment can leave an ad with no line of its own.
        return int(min(self._first_line_indices[ad_index], self._last_line_indices[ad_index]))

    def _get_lowercase_ad(self, ad_index: int) -> tuple[int, bytes]:
        """Return the offset of the newline before the ad at `ad_index`, and the ad's lowercase text from there."""
        if self._lowercase_ad_cache[0] != ad_index:
            start_offset = int(self._lines.start_offsets[self._get_first_line_index(ad_index)]) - 1
            end_offset = self._lines.end_offsets[self._last_line_indices[ad_index]]
            self._lowercase_ad_cache = ad_index, start_offset, self._buffer[start_offset:end_offset].lower()
        return self._lowercase_ad_cache[1:]

    def _find_invalid_lines(self, unrecognized_indices: Ints, is_first_chunk: bool) -> Ints:
        """Return the indices of lines that have a NUL, or are unrecognized and not a prompt, comment or file title."""
        buffer, lines, invalid_indices = self._buffer, self._lines, []
        title_end_offset = buffer.find(b"=") if is_first_chunk else 0
        unrecognized_lines = lines.take_lines(buffer, unrecognized_indices).to_list()
        for line_index, line in zip(unrecognized_indices.tolist(), unrecognized_lines, strict=True):
            is_title = lines.end_offsets[line_index] <= title_end_offset and b'"' not in line
            if not (is_title or line.endswith(b" =") or IGNORED_LINE_PATTERN.fullmatch(decode_text(line))):
                invalid_indices.append(line_index)
        if self._has_nul:
            nul_matches = _NUL_PATTERN.finditer(buffer, len(BUFFER_PADDING), len(buffer) - len(BUFFER_PADDING))
            invalid_indices += lines.end_offsets.searchsorted([match.start() for match in nul_matches]).tolist()
        return find_unique(np.array(invalid_indices, np.int64))

    def _split_ads(self, has_banners: bool, banner_indices: Ints, ignored_indices: Ints) -> None:
        """Set each ad's first and last line index. Lines that are all in `ignored_indices` do not form an ad."""
        last_indices = banner_indices
        if not has_banners:
            precedes_empty_line = np.diff(self._lines.line_numbers, append=self.line_count + 1) > 1
            last_indices = np.union1d(last_indices, np.flatnonzero(precedes_empty_line))
        first_indices = np.concatenate([[0], last_indices + 1])[:-1]
        ignored_counts = ignored_indices.searchsorted(last_indices, "right") - ignored_indices.searchsorted(
            first_indices
        )
        is_ad = ignored_counts <= last_indices - first_indices
        self._first_line_indices, self._last_line_indices = first_indices[is_ad], last_indices[is_ad]
        self.ad_count = int(is_ad.sum())

    def _fill_columns(self, matches: AttributeMatches) -> Ints:
        """Store `matches` by attribute and ad. Return the indices of ads with duplicates, of which the last applies."""
        ad_end_offsets = self._lines.end_offsets[self._last_line_indices]
        match_counts = np.diff(matches.end_offsets.searchsorted(ad_end_offsets, "right"), prepend=0)
        ad_indices = np.repeat(np.arange(self.ad_count), match_counts)
        match_count = len(ad_indices)
        cell_indices = matches.attribute_indices[:match_count].astype(np.int64) * self.ad_count + ad_indices
        shape = len(self._column_index_by_name), self.ad_count
        self._start_offsets, self._end_offsets = np.full((2, *shape), len(BUFFER_PADDING))
        self._start_offsets.ravel()[cell_indices] = matches.start_offsets[:match_count]
        self._integer_values = np.full(shape, UNKNOWN)
        self._integer_values.ravel()[cell_indices] = matches.integer_values[:match_count]
        self._end_offsets.ravel()[cell_indices] = matches.end_offsets[:match_count]
        return np.flatnonzero(np.count_nonzero(self._end_offsets > len(BUFFER_PADDING), axis=0) < match_counts)

    def _find_truncation_candidates(self, multi_assignment_indices: Ints, invalid_indices: Ints) -> Ints:
        """Return the indices of ads with an invalid or concatenated line, or with a duplicate name near their start."""
        lines, buffer = self._lines, self._buffer
        multi_assignment_lines = lines.take_lines(buffer, multi_assignment_indices).to_list()
        is_concatenated = np.array(list(map(has_second_assignment, multi_assignment_lines)), bool)
        leading_name_columns = [
            lines.take_names(buffer, np.minimum(self._first_line_indices + relative_index, self._last_line_indices))
            for relative_index in (0, 1)
        ]
        unique_indices, inverse_indices = factorize_raw_columns(leading_name_columns)
        unique_names = (column.take_values(unique_indices) for column in leading_name_columns)
        boundaries = map(find_leading_boundary, *unique_names, strict=True)
        has_leading_boundary = np.array([boundary is not None for boundary in boundaries], bool)[inverse_indices]
        ad_indices = np.concatenate(
            [
                self._find_leading_duplicates(),
                self._last_line_indices.searchsorted([*multi_assignment_indices[is_concatenated], *invalid_indices]),
                np.flatnonzero(has_leading_boundary),
            ]
        )
        return ad_indices[ad_indices < self.ad_count]

    def _find_leading_duplicates(self) -> Ints:
        """Return the indices of ads that have a duplicate name in their first `_LEADING_LINE_COUNT` lines."""
        line_indices = self._first_line_indices[:, None] + np.arange(_LEADING_LINE_COUNT)
        name_hashes = self._lines.name_hashes.take(line_indices, mode="clip").astype(np.int32)
        distinct_fill_values = -1 - np.arange(_LEADING_LINE_COUNT, dtype=np.int32)
        is_in_ad = line_indices <= self._last_line_indices[:, None]
        name_hashes = np.sort(np.where(is_in_ad, name_hashes, distinct_fill_values))
        is_duplicate = name_hashes[:, 1:] == name_hashes[:, :-1]
        ad_indices, hash_indices = np.divmod(np.flatnonzero(is_duplicate), _LEADING_LINE_COUNT - 1)
        return ad_indices[self._verify_duplicate_names(ad_indices, name_hashes[ad_indices, hash_indices])]

    def _verify_duplicate_names(self, ad_indices: Ints, duplicate_hashes: Ints) -> Ints:
        """Return the indices into `ad_indices` at which `duplicate_hashes` is a duplicate name, not a collision."""
        line_indices = self._first_line_indices[ad_indices, None] + np.arange(_LEADING_LINE_COUNT)
        has_hash = self._lines.name_hashes.take(line_indices, mode="clip") == duplicate_hashes[:, None]
        is_in_ad = line_indices <= self._last_line_indices[ad_indices, None]
        candidate_indices, relative_indices = np.nonzero(has_hash & is_in_ad)
        name_column = self._lines.take_names(self._buffer, line_indices[candidate_indices, relative_indices])
        _, name_indices = factorize_raw_columns([name_column])
        unique_indices, inverse_indices = factorize_keys(candidate_indices, name_indices)
        is_duplicate = GroupBy(inverse_indices, len(unique_indices)).count() > 1
        return np.asarray(candidate_indices[unique_indices[is_duplicate]])

    def _repair_truncated_records(self, ad_indices: Ints, invalid_indices: Ints) -> None:
        """Drop the fragment from each ad at `ad_indices` that starts with one."""
        for ad_index in ad_indices.tolist():
            line_indices = np.arange(self._first_line_indices[ad_index], self._last_line_indices[ad_index] + 1)
            invalid_slice = slice(*invalid_indices.searchsorted([line_indices[0], line_indices[-1] + 1]))
            is_invalid = np.isin(line_indices, invalid_indices[invalid_slice])
            kinds = self._lines.kinds[line_indices]
            is_relevant = is_assignment_kind(kinds) | (is_invalid & (kinds == LineKind.UNRECOGNIZED))
            line_indices = line_indices[is_relevant]
            lines = self._lines.take_lines(self._buffer, line_indices).to_list()
            if boundary := find_record_boundary(lines, is_invalid[is_relevant].tolist(), self._column_index_by_name):
                self._drop_fragment(ad_index, line_indices[0], line_indices[boundary.line_index], boundary.offset)

    def _drop_fragment(self, ad_index: int, first_line_index: int, boundary_line_index: int, offset: int) -> None:
        """Make the ad at `ad_index` start at `offset` in line `boundary_line_index`, and report the text before it."""
        boundary_offset = int(self._lines.start_offsets[boundary_line_index]) + offset
        line_end_offset = int(self._lines.end_offsets[boundary_line_index])
        fragment = self._buffer[self._lines.start_offsets[first_line_index] : boundary_offset]
        self.truncated_records.append((ParseError(self.get_line_number(ad_index), _TRUNCATED_RECORD_MESSAGE), fragment))
        if offset:
            self._clear_values(ad_index, end_offset=line_end_offset + 1)
            self._first_line_indices[ad_index] = boundary_line_index + 1
            self._recover_first_attribute(ad_index, boundary_offset, line_end_offset)
        else:
            self._clear_values(ad_index, end_offset=boundary_offset)
            self._first_line_indices[ad_index] = boundary_line_index

    def _clear_values(self, ad_index: int, end_offset: int) -> None:
        """Remove the values that start before `end_offset` from the ad at `ad_index`."""
        is_in_fragment = self._start_offsets[:, ad_index] < end_offset
        self._end_offsets[is_in_fragment, ad_index] = self._start_offsets[is_in_fragment, ad_index]
        self._integer_values[is_in_fragment, ad_index] = UNKNOWN

    def _repair_truncated_banners(self) -> None:
        """Report each truncated banner, and give the assignment on its line to the next ad."""
        banners = self.get_column(BANNER_COLUMN)
        # With each digit replaced by 0, there are few distinct suffixes to test.
        suffixes = banners.slice_suffix(_BANNER_SUFFIX_BYTES).pack_words().view(np.uint8)
        digits = suffixes - np.uint8(ord("0"))
        suffixes -= digits * (digits < 10)
        unique_indices, inverse_indices = factorize_word_rows(suffixes.view(np.uint64))
        unique_suffixes = [suffix.tobytes().rstrip(b"\0") for suffix in suffixes[unique_indices]]
        is_candidate = np.array(
            [bool(suffix) and not _COMPLETE_BANNER_SUFFIX_PATTERN.search(suffix) for suffix in unique_suffixes], bool
        )
        for ad_index in np.flatnonzero(is_candidate[inverse_indices]).tolist():
            offset = find_boundary_in_banner(banners.take_values([ad_index])[0])
            if offset is not None and ad_index + 1 < self.ad_count:
                line_number = int(self._lines.line_numbers[self._last_line_indices[ad_index]])
                self.truncated_records.append((ParseError(line_number, _TRUNCATED_BANNER_MESSAGE), b""))
                boundary_offset = int(banners.start_offsets[ad_index]) + offset
                self._recover_first_attribute(ad_index + 1, boundary_offset, int(banners.end_offsets[ad_index]))

    def _recover_first_attribute(self, ad_index: int, start_offset: int, end_offset: int) -> None:
        """Give the ad at `ad_index` the assignment between the offsets, which is the end of a fragment's line."""
        name, separator, _ = self._buffer[start_offset:end_offset].partition(b" = ")
        column_index = self._column_index_by_name.get(find_attribute_suffix(name, self._column_index_by_name))
        if not separator or column_index is None:
            return
        cell_index = column_index, ad_index
        if self._end_offsets[cell_index] == self._start_offsets[cell_index]:
            self._start_offsets[cell_index] = start_offset + len(name) + len(separator)
            self._end_offsets[cell_index] = end_offset

    def _add_invalid_line_errors(self, invalid_indices: Ints) -> None:
        """Add a parse error for each ad that still has one of the lines at `invalid_indices`."""
        ad_indices = self._last_line_indices.searchsorted(invalid_indices)
        for line_index, ad_index in zip(invalid_indices.tolist(), ad_indices.tolist(), strict=True):
            if ad_index < self.ad_count and line_index >= self._first_line_indices[ad_index]:
                line_number = int(self._lines.line_numbers[line_index])
                self.parse_errors.setdefault(ad_index, ParseError(line_number, _INVALID_LINE_MESSAGE))
