"""Interprets the names of history files: rotation suffixes, rotation times and per-job files."""

import os
import re
from collections.abc import Iterable
from datetime import UTC, datetime, tzinfo

from userprio.core.periods import MAX_TIMESTAMP

PER_JOB_HISTORY_NAME_PATTERN = re.compile(r"history\.\d+\.\d+")
_PER_JOB_HISTORY_PREFIX_PATTERN = re.compile(r"history\.(\d+|.*#\d+)\.\d+")
_BLANK_LINE_PATTERN = re.compile(rb"\n\r?\n")
_ROTATION_SUFFIX_PATTERN = re.compile(
    r"(?<!\.\d)(?P<rotation>[.-](?P<time>\d{8}T\d{6})|(?<=\D)[.-]\d+|\.old)?"
    r"(?:\.(?:gz|xz|bz2|zst|zstd|lz4|lzma|zip|7z|Z))?$"
)


def strip_rotation_suffix(file_name: str) -> str:
    """Return `file_name` without its rotation and compression suffixes."""
    if PER_JOB_HISTORY_NAME_PATTERN.fullmatch(file_name):
        return file_name
    return _ROTATION_SUFFIX_PATTERN.sub("", file_name, count=1)


def has_rotation_suffix(file_name: str) -> bool:
    """Return whether `file_name` has a rotation or compression suffix."""
    return file_name != strip_rotation_suffix(file_name)


def parse_rotation_time(file_name: str) -> int | None:
    """Return the timestamp in `file_name`, read as UTC; 0 for a rotation without one; None if it is no rotation."""
    match = _ROTATION_SUFFIX_PATTERN.search(file_name)
    if match is None or not match["rotation"]:
        return None
    try:
        return int(datetime.fromisoformat(match["time"] or "").replace(tzinfo=UTC).timestamp())
    except ValueError:
        return 0


def compute_utc_offsets(rotation_time: int, zones: Iterable[tzinfo | None]) -> tuple[int, ...]:
    """Return the UTC offsets of `zones` at `rotation_time`, a local time read as UTC. None is this machine's zone.

    A zone has two offsets in the hour that repeats when daylight saving time ends.
    """
    local_time = datetime.fromtimestamp(min(max(rotation_time, 0), MAX_TIMESTAMP), UTC)
    timestamps = {local_time.replace(tzinfo=zone, fold=fold).timestamp() for zone in zones for fold in (0, 1)}
    return tuple(sorted(int(local_time.timestamp() - timestamp) for timestamp in timestamps))


def is_per_job_file(file_name: str, head: bytes) -> bool:
    """Return whether a long-format file that starts with `head` is from a PER_JOB_HISTORY_DIR, and not an export.

    Such a file keeps HTCondor's name, or has no blank line. In an export, a blank line follows each ad.
    """
    return bool(_PER_JOB_HISTORY_PREFIX_PATTERN.match(file_name)) or not _BLANK_LINE_PATTERN.search(head)


def escape_path(path: str) -> str:
    """Return `path` with backslash escapes for the bytes that are not valid UTF-8, so that it can be stored."""
    if path.isascii():
        return path
    return os.fsencode(path).decode(errors="backslashreplace")
