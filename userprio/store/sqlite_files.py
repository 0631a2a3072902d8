"""The files of a SQLite database: truncation, the owner of the side files, and readers that cannot create those.

Without the -wal and -shm files, SQLite opens a database only as immutable, and takes no lock. Such a reader holds a
shared `flock` on the database file instead. A writer that finds it runs no checkpoint, so its changes stay in the
write-ahead log and the file really is immutable. The reader locks before it looks for the log, and the writer creates
the log before it tests the lock, so at least one of them sees the other.
"""

import contextlib
import fcntl
import os
import re
import stat
import struct
from collections.abc import Iterator

from userprio.core.sqlite_header import SQLITE_MAGIC_BYTES

_HEADER = struct.Struct(">16xH10xI68x")
"""The page size and the page count in the 100 bytes of the file header."""
_MAX_PAGE_BYTES = 65536
"""The header has 1 for this size."""
_MIN_SIGNATURE_BYTES = len(b"SQLite")
_SHARED_LOCK_OFFSET, _SHARED_LOCK_LENGTH = 0x40000002, 510
"""The byte range that SQLite's own readers lock."""

_DATABASE_NAME_PATTERN = r"\.(db3?|sqlite3?)([._-](\d.*|backup.*|bak|old|copy|tmp))?$"
_BACKUP_NAME_PATTERN = r"^(?!.*(history|epoch|queue|-(wal|shm|lock)$)).*(backup|\.bak$)"


def has_sqlite_signature(path: str) -> bool:
    """Return whether `path` is a regular file that begins like a SQLite database, which may be truncated."""
    signature = _read_header(path)[: len(SQLITE_MAGIC_BYTES)]
    return len(signature) >= _MIN_SIGNATURE_BYTES and SQLITE_MAGIC_BYTES.startswith(signature)


def _read_header(path: str) -> bytes:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb", buffering=0) as file:
                return file.read(_HEADER.size)
    return b""


def is_truncated_database(path: str) -> bool:
    """Return whether `path` is a SQLite database that is shorter than its header states."""
    if not has_sqlite_signature(path):
        return False
    header = _read_header(path)
    if len(header) < _HEADER.size:
        return True
    page_bytes, page_count = _HEADER.unpack(header)
    return bool(os.path.getsize(path) < page_count * (_MAX_PAGE_BYTES if page_bytes == 1 else page_bytes))


def has_partial_last_page(path: str, page_bytes: int) -> bool:
    """Return whether the database at `path` is truncated inside a page, which SQLite would fill with zeros."""
    # During a checkpoint the file is short too, but the write-ahead log then has the missing pages.
    return bool(os.path.getsize(path) % page_bytes) and not _get_wal_size(path) and is_truncated_database(path)


def _get_wal_size(path: str) -> int:
    try:
        return os.path.getsize(f"{os.path.realpath(path)}-wal")
    except FileNotFoundError:
        return 0


def is_empty_database_file(path: str) -> bool:
    """Return whether `path` has zero bytes, and is a database by its name or by its side files."""
    if not os.path.isfile(path) or os.path.getsize(path):
        return False
    has_side_file = any(os.path.exists(f"{os.path.realpath(path)}-{suffix}") for suffix in ("wal", "lock"))
    name_pattern = f"{_DATABASE_NAME_PATTERN}|{_BACKUP_NAME_PATTERN}"
    return has_side_file or re.search(name_pattern, os.path.basename(path), re.I) is not None


def open_lock_file(database_path: str) -> int:
    """Return a descriptor of the lock file of `database_path`. A new one gets the database's mode."""
    real_path = os.path.realpath(database_path)
    lock_path, flags = f"{real_path}-lock", os.O_RDWR | os.O_NOFOLLOW
    try:
        descriptor = os.open(lock_path, flags | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        is_writable = os.access(lock_path, os.W_OK, effective_ids=True)
        if not is_writable and os.access(real_path, os.W_OK, effective_ids=True):
            flags = os.O_RDONLY | os.O_NOFOLLOW  # Another user created it. A local `flock` needs no write access.
        return os.open(lock_path, flags)
    with contextlib.suppress(OSError):  # The database does not exist yet, or the file system has no modes.
        os.fchmod(descriptor, os.stat(real_path).st_mode & 0o666 | 0o600)
    set_side_file_owners(real_path)
    return descriptor


def set_side_file_owners(database_path: str) -> None:
    """Give the -lock, -wal and -shm files the owner and the group of `database_path`, as far as this user may."""
    real_path = os.path.realpath(database_path)
    for side_path in (f"{real_path}-{suffix}" for suffix in ("lock", "wal", "shm")):
        with contextlib.suppress(OSError):
            database_status, side_status = os.stat(real_path), os.lstat(side_path)
            if not stat.S_ISREG(side_status.st_mode) or side_status.st_nlink > 1:  # A link may refer to any file.
                continue
            if side_status.st_gid != database_status.st_gid:
                os.lchown(side_path, -1, database_status.st_gid)
            if side_status.st_uid != database_status.st_uid:
                os.lchown(side_path, database_status.st_uid, -1)


@contextlib.contextmanager
def open_immutable_reader_lock(path: str) -> Iterator[bool]:
    """Yield whether a reader must open `path` as immutable. If so, the file does not change until the context ends."""
    real_path = os.path.realpath(path)
    if _has_wal_files(real_path) or _can_create_wal_files(real_path):
        yield False
        return
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # SQLite reports an unreadable file. A read-only mount may have no locks.
            file = stack.enter_context(open(real_path, "rb"))
            fcntl.flock(file, fcntl.LOCK_SH)
            # This lock keeps other SQL clients from running a checkpoint when they close.
            fcntl.lockf(file, fcntl.LOCK_SH, _SHARED_LOCK_LENGTH, _SHARED_LOCK_OFFSET)
        yield not _has_wal_files(real_path)


def _has_wal_files(real_path: str) -> bool:
    return os.path.exists(f"{real_path}-wal") and (os.path.exists(f"{real_path}-shm") or _get_wal_size(real_path) > 0)


def _can_create_wal_files(real_path: str) -> bool:
    """Return whether this user can create -wal and -shm files to which the database's owner can write."""
    is_writable = all(os.access(path, os.W_OK, effective_ids=True) for path in (real_path, os.path.dirname(real_path)))
    return is_writable and os.geteuid() in (0, os.stat(real_path).st_uid)


def has_immutable_reader(database_descriptor: int) -> bool:
    """Return whether a reader holds `open_immutable_reader_lock` on the file of `database_descriptor`."""
    try:
        fcntl.flock(database_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(database_descriptor, fcntl.LOCK_UN)
    return False
