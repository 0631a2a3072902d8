"""Finding the start of the record that follows one truncated by a full disk or a crash.

HTCondor appends the next record directly after the fragment, so the fragment's last line and the record's first line
are concatenated. A submitter can write almost anything into a value, but can neither duplicate an attribute name nor
produce an invalid line. Only those two count as evidence of truncation, so that no submitter can cause the start of
their own ad to be dropped.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

_REQUIRED_ATTRIBUTES = frozenset(("globaljobid", "clusterid", "procid", "owner", "user", "jobstatus", "qdate"))
_JOB_ID_ATTRIBUTES = ("globaljobid", "clusterid", "procid")
_ACCOUNTING_GROUP_ATTRIBUTE = "accountinggroup"
"""The first attribute of a sorted ad, and so the one that is most often concatenated to a fragment."""
_FIRST_SORTED_ATTRIBUTES = (_ACCOUNTING_GROUP_ATTRIBUTE, "activationduration")
_ATTRIBUTE_PREFIXES = frozenset(("last", "recent", "cumulative", "committed", "orig", "total", "num", "job"))
"""HTCondor derives attribute names from others with these prefixes, as in LastRemoteHost."""

_ATTRIBUTE_NAME_PATTERN = re.compile(rb"\w+(?= = )")
_CONCATENATED_NAMES_PATTERN = re.compile(rb"\w+ =?\w+ = ")
_STRING_LITERAL_PATTERN = re.compile(rb'"(?:[^"]|(?<=\\)")*+(?:"|(?<=\\"))')
_NESTED_AD_PATTERN = re.compile(rb"\[[^][]*\]")
_SINGLE_STRING_PATTERN = re.compile(rb'"(?:[^"]|(?<=\\)")*"')
_LAST_ASSIGNMENT_PATTERN = re.compile(rb'\w+ = (?:"(?:[^"]|(?<=\\)")*"|\[.*\]|(?:(?! = ).)*)$')
_BANNER_FIELD_PATTERN = re.compile(rb"(?i)(?<![a-z0-9])(?:Offset|ClusterId|ProcId|Owner|CompletionDate) = [^ ]*$")
_COMPACT_BANNER_PATTERN = re.compile(rb"\*+(?: \w+)?(?: \w+=(?:-?[0-9]+|%s)){1,16}" % _SINGLE_STRING_PATTERN.pattern)
"""Matches a complete banner with no spaces around `=`. JobBatchId and JobBatchName are quoted submitter text."""

_MAX_SEARCH_BYTES = 4096
_MAX_NESTING_DEPTH = 4096
_MIN_DUPLICATE_NAME_COUNT = 6
"""Ads of old HTCondor versions duplicate names too, but not this many that also make up most of their start."""


class RecordBoundary(NamedTuple):
    """The position at which a complete record starts after a fragment."""

    line_index: int
    offset: int
    """An offset in that line, from the record's start to the end of its first name. 0 if the line has no fragment."""


def has_second_assignment(line: bytes) -> bool:
    """Return whether `line` has a second assignment outside its strings and nested ads."""
    value = line.partition(b" = ")[2]
    if _SINGLE_STRING_PATTERN.fullmatch(value):
        return False
    unquoted_text = _STRING_LITERAL_PATTERN.sub(b"", value)
    if b'"' in unquoted_text:
        return True
    for _ in range(_MAX_NESTING_DEPTH):
        unquoted_text, nested_ad_count = _NESTED_AD_PATTERN.subn(b"", unquoted_text)
        if not nested_ad_count:
            return b" = " in unquoted_text
    return False


def find_leading_boundary(first_raw_name: bytes, second_raw_name: bytes) -> RecordBoundary | None:
    """Return the boundary if one of a record's first two names is a truncated name followed by an ad's first name.

    A truncation that early leaves no duplicate name to detect.
    """
    first_name, second_name = first_raw_name.decode("latin-1").lower(), second_raw_name.decode("latin-1").lower()
    fragment = first_name.removesuffix(_ACCOUNTING_GROUP_ATTRIBUTE)
    is_concatenated = fragment not in ("", first_name)
    if is_concatenated and any(name.startswith(fragment.rstrip(" =")) for name in _FIRST_SORTED_ATTRIBUTES):
        return RecordBoundary(0, 1)
    fragment = second_name.removesuffix(first_name).removesuffix(" ")
    is_plausible_second_name = fragment.isalpha() and first_name[:1] <= fragment[0] <= "c"
    if second_name.endswith(first_name) and is_plausible_second_name:
        return RecordBoundary(1, 1)
    return None


def find_attribute_suffix(concatenated_name: bytes, attribute_names: Collection[str]) -> str:
    """Return the longest of the lowercase `attribute_names` that `concatenated_name` ends with, or ""."""
    lowercase_name = concatenated_name[-_MAX_SEARCH_BYTES:].decode("latin-1").lower()
    return max((name for name in attribute_names if lowercase_name.endswith(name)), key=len, default="")


def find_boundary_in_banner(banner: bytes) -> int | None:
    """Return the offset at which the next record starts in the line `banner`, or None if it is not truncated."""
    if b" = " not in banner or _COMPACT_BANNER_PATTERN.fullmatch(banner):
        return None
    has_spaced_fields = banner.partition(b"=")[0].endswith(b" ")
    if has_spaced_fields and _BANNER_FIELD_PATTERN.search(banner):
        return None
    return _find_concatenation_offset(banner)


def find_record_boundary(
    lines: list[bytes], is_invalid: list[bool], projection: Collection[str]
) -> RecordBoundary | None:
    """Return the start of the last record in `lines`, the text before one terminator, or None if none is truncated.

    `is_invalid` has an item for each line. `projection` has lowercase names that a concatenated name may end with.
    """
    names = list(map(_parse_attribute_name, lines))
    last_index_by_name = {name: line_index for line_index, name in enumerate(names)}
    superseded_indices = [
        line_index for line_index, name in enumerate(names) if name and last_index_by_name[name] != line_index
    ]
    boundary = _find_boundary_at_invalid_line(lines, is_invalid, superseded_indices)
    if boundary is None:
        boundary = _find_boundary_at_duplicates(lines, names, superseded_indices, projection)
    if boundary is None and len(lines) > 1:
        boundary = find_leading_boundary(lines[0].partition(b" = ")[0], lines[1].partition(b" = ")[0])
    if boundary is None:
        return None
    first_intact_index = boundary.line_index + 1 if boundary.offset else boundary.line_index
    boundary_name = lines[boundary.line_index][boundary.offset :].partition(b" = ")[0]
    record_names = {*names[first_intact_index:], find_attribute_suffix(boundary_name, projection)}
    loses_required_attribute = not _REQUIRED_ATTRIBUTES.intersection(names) <= record_names
    if loses_required_attribute or record_names.isdisjoint(_REQUIRED_ATTRIBUTES):
        return None
    return boundary


def _find_concatenation_offset(line: bytes) -> int | None:
    """Return the offset of the assignment at the end of `line`, or None if there is none after its first name."""
    search_offset = max(1, len(line) - _MAX_SEARCH_BYTES)
    if name_match := _ATTRIBUTE_NAME_PATTERN.match(line):
        search_offset = max(search_offset, name_match.end())
    assignment_match = _LAST_ASSIGNMENT_PATTERN.search(line, search_offset)
    return assignment_match.start() if assignment_match else None


def _parse_attribute_name(line: bytes) -> str:
    """Return the lowercase name that `line` assigns, or "" if it is not an assignment."""
    name, separator, _ = line.partition(b" = ")
    return name.decode("latin-1").lower() if separator else ""


def _is_concatenated_line(line: bytes) -> bool:
    return _CONCATENATED_NAMES_PATTERN.match(line) is not None or has_second_assignment(line)


def _find_boundary_at_invalid_line(
    lines: list[bytes], is_invalid: list[bool], superseded_indices: list[int]
) -> RecordBoundary | None:
    """Return a boundary in the last invalid or concatenated line, unless a later line's name is assigned again."""
    invalid_indices = [
        line_index
        for line_index in range(max(superseded_indices, default=0), len(lines))
        if is_invalid[line_index] or _is_concatenated_line(lines[line_index])
    ]
    if not invalid_indices:
        return None
    line_index = invalid_indices[-1]
    offset = _find_concatenation_offset(lines[line_index])
    if offset is None and line_index and not superseded_indices:
        return None  # An invalid line inside a record is no evidence that earlier lines belong to another record.
    return RecordBoundary(line_index, offset or len(lines[line_index]))


def _find_boundary_at_duplicates(
    lines: list[bytes], names: list[str], superseded_indices: list[int], projection: Collection[str]
) -> RecordBoundary | None:
    """Return a boundary between the last line whose name is assigned again and the first duplicate after it."""
    if not superseded_indices:
        return None
    min_fragment_length = superseded_indices[-1] + 1
    fragment_names = set(names[:min_fragment_length])
    duplicate_indices = [
        line_index for line_index in range(min_fragment_length, len(names)) if names[line_index] in fragment_names
    ]
    candidate_indices = range(min_fragment_length, duplicate_indices[0] + 1)
    known_names = {*projection, *fragment_names}
    missing_names = known_names.difference(names[min_fragment_length:])
    for line_index in candidate_indices:
        if names[line_index] not in known_names and _is_concatenated_name(names[line_index], missing_names, names[0]):
            return RecordBoundary(line_index, 1)

    boundary_index = _find_sort_order_restart(names, candidate_indices)
    # Ads of old HTCondor versions have a few scattered duplicates. A new record duplicates most of a fragment's names.
    starts_with_duplicates = 2 * len(duplicate_indices) > duplicate_indices[-1] - boundary_index
    superseded_count = len(superseded_indices)
    is_fragment_mostly_duplicated = (
        superseded_count >= _MIN_DUPLICATE_NAME_COUNT and 3 * superseded_count > 2 * min_fragment_length
    )
    if _has_multiple_job_ids(lines, names) or starts_with_duplicates or is_fragment_mostly_duplicated:
        return RecordBoundary(boundary_index, 0)
    return None


def _has_multiple_job_ids(lines: list[bytes], names: list[str]) -> bool:
    id_assignments = {(name, line) for name, line in zip(names, lines, strict=True) if name in _JOB_ID_ATTRIBUTES}
    return len(id_assignments) > len({name for name, _ in id_assignments})


def _is_concatenated_name(name: str, missing_names: Collection[str], first_name: str) -> bool:
    """Return whether `name` ends with one of `missing_names`, and is not a name that HTCondor derives from it."""
    suffix = find_attribute_suffix(name.encode("latin-1"), missing_names)
    can_start_record = suffix in (_ACCOUNTING_GROUP_ATTRIBUTE, first_name)
    is_derived_name = name.removesuffix(suffix) in _ATTRIBUTE_PREFIXES and not can_start_record
    return bool(suffix) and not is_derived_name


def _find_sort_order_restart(names: list[str], candidate_indices: range) -> int:
    """Return the last of `candidate_indices` at which sorted `names` restart, or the first if they are unsorted.

    The first candidate gives the complete record every line that may belong to it.
    """
    first_index = candidate_indices[0]
    descent_indices = [index for index in range(first_index, len(names)) if names[index] < names[index - 1]]
    is_sorted = 8 * len(descent_indices) <= len(names) - first_index
    return max((index for index in descent_indices if is_sorted and index in candidate_indices), default=first_index)
