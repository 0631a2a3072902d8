"""A schedd's history or epoch history: its records in write order, split into files as HTCondor rotates them."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter, itemgetter
from typing import NamedTuple
from zoneinfo import ZoneInfo

from tests.support.simulation.ads import format_epoch_record, format_history_ad, format_history_banner
from tests.support.simulation.ground_truth import Job

_get_write_time = attrgetter("write_time")


class LogRecord(NamedTuple):
    """One ad with its banner."""

    write_time: int
    job: Job
    text: str


@dataclass(eq=False)
class LogFile:
    """One file of a log, from its first record through its rotation to its expiration."""

    live_name: str
    records: list[LogRecord] = field(default_factory=list)
    rotated_name: str | None = None
    rotation_time: int | None = None
    expiration_time: int | None = None  # When it was deleted or archived.

    def get_name(self, timestamp):
        """Return the file's name at `timestamp`."""
        return self.rotated_name if self.rotation_time and self.rotation_time <= timestamp else self.live_name

    def has_expired(self, timestamp):
        """Return whether the file has left the spool by `timestamp`."""
        return self.expiration_time is not None and self.expiration_time <= timestamp

    def get_records(self, timestamp):
        """Return the records written up to and including `timestamp`."""
        return self.records[: bisect_right(self.records, timestamp, key=_get_write_time)]


class RotatingLog:
    """All files of one log, oldest first, including the expired ones."""

    def __init__(self, live_name, settings):
        self.files = [LogFile(live_name)]
        self._settings = settings

    @property
    def records(self):
        """The records of all files."""
        return [record for file in self.files for record in file.records]

    @property
    def rotated_files(self):
        """All files except the live one."""
        return self.files[:-1]

    def get_text(self, until=math.inf):
        """Return the text written up to and including the time `until`, as if no file were ever deleted."""
        return "".join(record.text for record in self.records if record.write_time <= until)

    def list_files(self, timestamp):
        """Return the files created by `timestamp`, including the expired ones."""
        return [file for file in self.files if file.records and file.records[0].write_time <= timestamp]

    def prepare_live_file(self, write_time):
        """Return the file to append to at `write_time`. HTCondor rotates a full file only just before an append."""
        if len(self.files[-1].records) >= self._settings.records_per_file:
            self._rotate_live_file(write_time)
        return self.files[-1]

    def _rotate_live_file(self, rotation_time):
        full_file = self.files[-1]
        local_time = datetime.fromtimestamp(rotation_time, ZoneInfo(self._settings.time_zone))
        rotated_name = f"{full_file.live_name}.{local_time:%Y%m%dT%H%M%S}"
        if any(file.rotated_name == rotated_name for file in self.files):
            return  # With very small files, a second rotation within one second would overwrite the first.
        full_file.rotation_time, full_file.rotated_name = rotation_time, rotated_name
        self.files.append(LogFile(full_file.live_name))
        if len(self.rotated_files) > self._settings.max_rotations:
            self.rotated_files[-self._settings.max_rotations - 1].expiration_time = rotation_time


def build_history_log(jobs, settings):
    """Return the job history of the schedd that has `jobs`."""
    log = RotatingLog("history", settings)
    writes = [(write_time, job) for job in jobs for write_time in job.write_times]
    for write_time, job in sorted(writes, key=itemgetter(0)):
        file = log.prepare_live_file(write_time)
        if not file.records:
            file_size = previous_banner_offset = 0
        ad_text = format_history_ad(job)
        record = LogRecord(write_time, job, ad_text + format_history_banner(job, previous_banner_offset))
        file.records.append(record)
        previous_banner_offset = file_size + len(ad_text)
        file_size += len(record.text)
    return log


def build_epoch_log(jobs, settings):
    """Return the epoch history of the schedd that has `jobs`."""
    log = RotatingLog("epoch_history", settings)
    records = [LogRecord(run.end, job, format_epoch_record(job, run)) for job in jobs for run in job.runs]
    for record in sorted(records, key=_get_write_time):
        log.prepare_live_file(record.write_time).records.append(record)
    return log
