"""Ingests paths: selects the new and changed files of each directory, and reads them in rotation order."""

import contextlib
import itertools
import os
from collections.abc import Iterable
from functools import partial

from userprio.commands.ingest.file_names import (
    escape_path,
    has_rotation_suffix,
    parse_rotation_time,
    strip_rotation_suffix,
)
from userprio.commands.ingest.files import STARTD_HISTORY_DESCRIPTION, ingest_file
from userprio.commands.ingest.parsing import (
    ParsedFile,
    ParsedSingleAdFiles,
    compute_file_signature,
    parse_single_ad_files,
)
from userprio.commands.ingest.prefetch import prefetch_files
from userprio.commands.ingest.session import IngestSession
from userprio.commands.ingest.workers import run_tasks
from userprio.condor.formats.input_files import STDIN_PATH
from userprio.core.jobs.extents import SourceKind
from userprio.core.text import format_count
from userprio.store.ingest_state import (
    PathSignature,
    delete_ingest_state,
    load_ingest_state,
    save_ingest_state,
    save_path_signatures,
)

_MAX_DIRECTORY_SCANS = 5
_MAX_SOURCES_PER_DIRECTORY = 20
_FILE_BATCH_SIZE = 2000
_MAX_PENDING_FILE_BATCHES = 6
_IGNORED_SIGNATURE_SUFFIX = ":other"
"""Appended to the stored signature of a file with unsupported content."""


def is_existing_input(path: str) -> bool:
    """Return whether `path` is standard input, exists, or has rotations.

    Immediately after a rotation, a history file does not exist until the next job is appended.
    """
    directory, file_name = os.path.split(path)
    return (
        path == STDIN_PATH
        or os.path.lexists(path)
        or file_name in map(strip_rotation_suffix, _list_file_names(directory or os.curdir))
    )


def build_path_source_name(path: str) -> str:
    """Return "HOST:ABSOLUTE_PATH" for `path`. Several access points with the same paths may share one database."""
    return f"{os.uname().nodename}:{escape_path(os.path.abspath(path))}"


def ingest_paths(session: IngestSession, paths: Iterable[str]) -> None:
    """Ingest the files, directories and streams in `paths`, and commit. An error in one does not stop the others."""
    explicit_names_by_directory: dict[str, set[str]] = {}
    full_scan_directories: set[str] = set()
    for path in paths:
        if os.path.isdir(path):
            directory = os.path.normpath(path)
            full_scan_directories.add(directory)
            explicit_names_by_directory.setdefault(directory, set())
        elif path == STDIN_PATH or (os.path.exists(path) and not os.path.isfile(path)):
            ingest_file(session, path, None, is_explicit_path=True)
        else:
            directory, file_name = os.path.split(os.path.normpath(path))
            explicit_names_by_directory.setdefault(directory or os.curdir, set()).add(file_name)
    for directory, explicit_names in explicit_names_by_directory.items():
        _DirectoryIngester(session, directory, explicit_names, is_full_scan=directory in full_scan_directories).ingest()
    session.commit()


class _DirectoryIngester:
    """Ingests the files `explicit_names` of a directory with their rotations, or all its files if `is_full_scan`."""

    def __init__(self, session: IngestSession, directory: str, explicit_names: set[str], is_full_scan: bool) -> None:
        self._session = session
        self._directory = directory
        self._explicit_names = explicit_names
        self._is_full_scan = is_full_scan
        self._source_name = build_path_source_name(directory)
        self._stored_signatures = {
            row.file_name: row for row in load_ingest_state(session.connection, PathSignature, self._source_name)
        }
        self._failed_names: set[str] = set()
        self._has_found_data = False
        # A file modified after this time can change again within one clock tick, and keep its signature.
        self._stable_cutoff_time = session.now - 1

    def ingest(self) -> None:
        """Ingest the new and changed files, and update the stored signatures and source statuses."""
        session, summary = self._session, self._session.summary
        if self._is_full_scan and not os.access(self._directory, os.R_OK | os.X_OK):
            error_message = f"{self._directory}: cannot read it: Permission denied"
            summary.errors.append(error_message)
            session.save_source_status(self._source_name, error_message)
            return
        initial_message_count = len(summary.errors) + len(summary.warnings)
        existing_names = self._ingest_changed_files()
        if self._stored_signatures:
            deleted_names = self._stored_signatures.keys() - set(map(escape_path, existing_names))
            delete_ingest_state(session.connection, [self._stored_signatures[name] for name in deleted_names])
        has_new_messages = len(summary.errors) + len(summary.warnings) != initial_message_count
        if (
            self._is_full_scan
            and not (has_new_messages or self._has_found_data)
            and _has_visible_entries(self._directory)
        ):
            summary.warnings.append(
                f"{self._directory}: this directory contains no history and no dump of HTCondor's tools; "
                "a subdirectory or a database in it is read only if you name it"
            )
        self._save_source_statuses()

    def _ingest_changed_files(self) -> list[str]:
        """Ingest the new and changed files, and return the names of all existing files.

        The scan is repeated while new names appear, because a file may be rotated while the others are read.
        """
        existing_names: list[str] = []
        for _ in range(_MAX_DIRECTORY_SCANS):
            previous_names, existing_names = existing_names, self._list_existing_names()
            new_names = sorted(filter(self._is_selected, set(existing_names).difference(previous_names)))
            if not new_names:
                break
            changed_names = [name for name in new_names if not self._try_skip_unchanged_file(name)]
            remaining_names = self._ingest_single_ad_files(changed_names)
            self._ingest_files(sorted(remaining_names, key=_get_file_sort_key))
            if os.path.exists(self._directory) and os.stat(self._directory).st_mtime < self._stable_cutoff_time:
                break
        return existing_names

    def _list_existing_names(self) -> list[str]:
        """Return the names of the regular files, and the explicit names that exist, such as broken symlinks."""
        explicit_names = [name for name in self._explicit_names if os.path.lexists(os.path.join(self._directory, name))]
        return [*_list_file_names(self._directory), *explicit_names]

    def _is_selected(self, file_name: str) -> bool:
        return file_name in self._explicit_names or (
            file_name[0] != "." and (self._is_full_scan or strip_rotation_suffix(file_name) in self._explicit_names)
        )

    def _try_skip_unchanged_file(self, file_name: str) -> bool:
        """Return whether the stored signature of `file_name` is current. If so, register the file as checked."""
        stored_row = self._stored_signatures.get(escape_path(file_name))
        if stored_row is None or self._session.is_rescan:
            return False
        try:
            file_stat = os.stat(f"{self._directory}/{file_name}")
        except OSError:
            return False
        signature = compute_file_signature(file_stat) + self._session.signature_suffix
        if stored_row.signature == signature:
            self._has_found_data |= _is_data_file(file_name, file_stat)
            if stored_row.fingerprint and parse_rotation_time(file_name) is None:
                self._session.coverage_tracker.register_live_file(stored_row.fingerprint)
            return True
        # A file that a scan ignored is opened again when it is specified explicitly, so that the error is reported.
        return stored_row.signature == signature + _IGNORED_SIGNATURE_SUFFIX and file_name not in self._explicit_names

    def _ingest_single_ad_files(self, file_names: list[str]) -> list[str]:
        """Ingest, in batches, those of `file_names` that contain one job ad. Return the remaining names."""
        candidate_names: list[str] = []
        remaining_names: list[str] = []
        for name in file_names:
            if name.endswith("history") or has_rotation_suffix(name):
                remaining_names.append(name)
            else:
                candidate_names.append(name)
        # Job ids are then in numeric order, so each batch updates the aggregates of only a few days.
        candidate_names.sort(key=len)
        kept_attribute_names = self._session.kept_attribute_names
        tasks = (
            partial(parse_single_ad_files, self._directory, list(batch), kept_attribute_names, self._stable_cutoff_time)
            for batch in itertools.batched(candidate_names, _FILE_BATCH_SIZE, strict=False)
        )
        for parsed_files in run_tasks(tasks, _MAX_PENDING_FILE_BATCHES):
            remaining_names += parsed_files.unparsed_file_names
            self._add_single_ad_files(parsed_files)
        return remaining_names

    def _add_single_ad_files(self, parsed_files: ParsedSingleAdFiles) -> None:
        """Add the records of `parsed_files` to the session, and store the files' signatures."""
        session, batch = self._session, parsed_files.batch
        if batch is None:
            return
        self._has_found_data = True
        session.add_batch(batch)
        session.coverage_tracker.extend_shared_extent(SourceKind.EXPORT, batch)
        session.report_bytes_read(parsed_files.byte_count)
        for file_name, skipped_record in parsed_files.skipped_records:
            session.add_skipped_records(escape_path(self._build_path(file_name)), [skipped_record])
        if batch.startd_ad_count:
            count_text = format_count(batch.startd_ad_count, "file")
            session.summary.warnings.append(f"{self._directory}: left out {count_text} of {STARTD_HISTORY_DESCRIPTION}")
        signatures = [
            (escape_path(file_name), signature + session.signature_suffix)
            for file_name, signature in parsed_files.stable_signatures
        ]
        save_path_signatures(session.connection, self._source_name, signatures)
        session.commit_if_batch_full()

    def _build_path(self, file_name: str) -> str:
        return os.path.normpath(os.path.join(self._directory, file_name))

    def _ingest_files(self, file_names: list[str]) -> None:
        paths = list(map(self._build_path, file_names))
        with contextlib.closing(prefetch_files(self._session, paths)) as prefetched_files:
            for file_name, prefetched_file in zip(file_names, prefetched_files, strict=True):
                self._ingest_file(file_name, prefetched_file)

    def _ingest_file(self, file_name: str, prefetched_file: ParsedFile | None) -> None:
        """Ingest `file_name`, and store its signature if the next run can rely on that to skip the file."""
        session, path = self._session, self._build_path(file_name)
        is_explicit_path = file_name in self._explicit_names
        try:
            file_stat = os.stat(path)
        except OSError as error:
            if not isinstance(error, FileNotFoundError) or (is_explicit_path and os.path.islink(path)):
                session.summary.errors.append(f"{path}: cannot read it: {error.strerror}")
            self._failed_names.add(file_name)
            return
        if prefetched_file and prefetched_file.signature != compute_file_signature(file_stat):
            prefetched_file = None
        is_history_expected = strip_rotation_suffix(file_name) in self._explicit_names
        may_resume = not self._may_be_edited(file_name, file_stat)
        result = ingest_file(
            session, path, file_stat, is_explicit_path, is_history_expected, prefetched_file, may_resume
        )
        self._has_found_data |= result.is_read and _is_data_file(file_name, file_stat)
        signature = compute_file_signature(file_stat) + session.signature_suffix
        if not result.is_read:
            self._failed_names.add(file_name)
            signature += _IGNORED_SIGNATURE_SUFFIX
        # A history file, which has a fingerprint, is append-only: any change alters the size in its signature.
        is_signature_reliable = (
            not result.is_read or result.fingerprint or file_stat.st_ctime < self._stable_cutoff_time
        )
        if result.is_final and is_signature_reliable and (result.is_read or not is_explicit_path):
            row = PathSignature(self._source_name, escape_path(file_name), signature, result.fingerprint)
            save_ingest_state(session.connection, [row])
        session.commit_if_batch_full()

    def _may_be_edited(self, file_name: str, file_stat: os.stat_result) -> bool:
        """Return whether the signature of `file_name` has changed in a way that appending records does not explain."""
        stored_row = self._stored_signatures.get(escape_path(file_name))
        if stored_row is None or f"{stored_row.signature}:".startswith(f"{compute_file_signature(file_stat)}:"):
            return False
        return has_rotation_suffix(file_name) or stored_row.signature.startswith(f"{file_stat.st_size}:")

    def _save_source_statuses(self) -> None:
        """Store a status for each explicit file, or one for the directory if it was scanned or the files are many."""
        source_file_names = {
            name
            for name in self._explicit_names
            if not (has_rotation_suffix(name) and strip_rotation_suffix(name) in self._explicit_names)
        }
        if self._is_full_scan or len(source_file_names) > _MAX_SOURCES_PER_DIRECTORY:
            self._session.save_source_status(self._source_name)
            return
        for name in source_file_names:
            error_message = "cannot be read" if name in self._failed_names else None
            self._session.save_source_status(build_path_source_name(self._build_path(name)), error_message)


def _list_file_names(directory: str) -> list[str]:
    """Return the names of the regular files in `directory`, or an empty list if it is unreadable."""
    try:
        return [entry.name for entry in os.scandir(directory) if entry.is_file()]
    except OSError:
        return []


def _has_visible_entries(directory: str) -> bool:
    return any(not name.startswith(".") for name in os.listdir(directory))


def _is_data_file(file_name: str, file_stat: os.stat_result) -> bool:
    """Return False for a database's empty lock or WAL file.

    Any other empty file may be a new history file, or the output of a query without results.
    """
    return file_stat.st_size > 0 or not file_name.endswith(("-lock", "-wal"))


def _get_file_sort_key(file_name: str) -> tuple[bool, str, bool, str]:
    """Sort rotations before their live file, and epoch files last: most epochs then add nothing to their job."""
    return "epoch" in file_name, strip_rotation_suffix(file_name), not has_rotation_suffix(file_name), file_name
