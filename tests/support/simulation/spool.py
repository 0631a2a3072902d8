"""Replays a schedd's logs into real directories by appending, renaming and deleting, so files keep their inodes."""

import os
from pathlib import Path
from typing import NamedTuple


class CronRun(NamedTuple):
    """The files that cron finds at `timestamp`, for each schedd that is not in an outage."""

    timestamp: int
    paths_by_schedd: dict[str, list[Path]]  # The copies, then each log from its oldest file on.

    @property
    def paths(self):
        """The paths of all schedds."""
        return [path for paths in self.paths_by_schedd.values() for path in paths]


class _FileState(NamedTuple):
    path: Path
    record_count: int


class Spool:
    """One schedd's `spool`, `archive` and `copies` directories."""

    def __init__(self, directory, logs, has_archive):
        self._directory = directory
        self._logs = logs
        self._has_archive = has_archive
        self._file_states = {}
        self._copy_paths = []
        (directory / "spool").mkdir(parents=True)

    def update_files(self, timestamp):
        """Advance the directories to their state at `timestamp`, and return the paths of their files."""
        files = self._list_files(timestamp)
        # Oldest first, so that the live file is renamed before its successor takes its name.
        for file in files:
            if file.has_expired(timestamp) and not self._has_archive:
                self._delete_file(file)
            else:
                self._update_file(file, timestamp)
        return self._copy_paths + [self._file_states[file].path for file in files if file in self._file_states]

    def add_copy(self, rng, timestamp):
        """Copy a random file of the spool, with the name and content that it had at the earlier `timestamp`."""
        if files := [file for file in self._list_files(timestamp) if not file.has_expired(timestamp)]:
            file = rng.choice(files)
            copy_path = self._directory / "copies" / str(len(self._copy_paths)) / file.get_name(timestamp)
            _append_records(copy_path, file.get_records(timestamp))
            self._copy_paths.append(copy_path)

    def _list_files(self, timestamp):
        return [file for log in self._logs for file in log.list_files(timestamp)]

    def _delete_file(self, file):
        if file in self._file_states:
            self._file_states.pop(file).path.unlink()

    def _update_file(self, file, timestamp):
        path = self._directory / ("archive" if file.has_expired(timestamp) else "spool") / file.get_name(timestamp)
        previous_state = self._file_states.get(file, _FileState(path, 0))
        if previous_state.path != path:
            path.parent.mkdir(exist_ok=True)
            previous_state.path.rename(path)
        records = file.get_records(timestamp)
        if new_records := records[previous_state.record_count :]:
            _append_records(path, new_records)
        self._file_states[file] = _FileState(path, len(records))


def _append_records(path, records):
    """Append `records` to `path`, and set its modification time to the last write time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write("".join(record.text for record in records).encode())
    os.utime(path, (records[-1].write_time, records[-1].write_time))
