"""File permissions for copies of a database: a copy is never readable by more users than its original."""

import contextlib
import os
import stat
from pathlib import Path

from userprio.store.connection import is_postgresql_url

_ACL_XATTR_NAME = "system.posix_acl_access"


def create_private_file(path: str) -> None:
    """Create an empty file at `path` that only its owner can access. Raise `FileExistsError` if it exists."""
    os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))


def copy_file_permissions(source_path: str, target_path: str) -> None:
    """Give the private file `target_path` the owner, group, ACL and mode of `source_path`.

    If the owner and group cannot be set, the file stays private.
    """
    source_status = os.stat(source_path)
    with contextlib.suppress(PermissionError):
        os.chown(target_path, source_status.st_uid, source_status.st_gid)
        _copy_acl(source_path, target_path)
        os.chmod(target_path, source_status.st_mode & 0o666)


def _copy_acl(source_path: str, target_path: str) -> None:
    """Replace the ACL that `target_path` may have inherited from its directory with that of `source_path`.

    If a file has an ACL, its mode alone does not determine who can read it.
    """
    with contextlib.suppress(OSError):  # The target has no ACL.
        os.removexattr(target_path, _ACL_XATTR_NAME)
    try:
        acl_entries = os.getxattr(source_path, _ACL_XATTR_NAME)
    except OSError:
        return
    os.setxattr(target_path, _ACL_XATTR_NAME, acl_entries)


def initialize_database_permissions(path: str, source_locations: list[str]) -> None:
    """Make a missing or empty database file at `path` private, unless every user can read all `source_locations`."""
    if all(map(_is_world_readable, source_locations)):
        return
    with contextlib.suppress(OSError):  # Opening the database reports the error.
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
            create_private_file(os.path.realpath(path))
        elif os.path.isfile(path) and not os.path.getsize(path):
            os.chmod(path, 0o600)


def _is_world_readable(database_location: str) -> bool:
    """Return whether `database_location` is a file that every user can reach and read."""
    if is_postgresql_url(database_location):
        return False
    path = Path(database_location).resolve()
    return _is_granted_to_all(path, stat.S_IRGRP | stat.S_IROTH) and all(
        _is_granted_to_all(directory, stat.S_IXGRP | stat.S_IXOTH) for directory in path.parents
    )


def _is_granted_to_all(path: Path, mode_bits: int) -> bool:
    """Return whether `path` has all of `mode_bits`, and no ACL, which could deny them to some users."""
    with contextlib.suppress(OSError):  # The file system has no extended attributes.
        if _ACL_XATTR_NAME in os.listxattr(path):
            return False
    return path.stat().st_mode & mode_bits == mode_bits
