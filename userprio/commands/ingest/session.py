"""The state of one ingest run: its connection, its uncommitted records and its summary."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from userprio.commands.ingest.coverage import MAX_CLOCK_SKEW_SECONDS, CoverageTracker
from userprio.commands.ingest.view_caches import refresh_view_caches
from userprio.core.errors import Error
from userprio.core.jobs.accounts import SkippedRecord
from userprio.core.jobs.extents import SourceKind
from userprio.core.negotiator.config import NegotiatorConfig, parse_group_knob
from userprio.core.periods import MAX_TIMESTAMP, TimeZone
from userprio.store.caches import update_demand_cache
from userprio.store.database import Connection
from userprio.store.ingest_state import (
    SourceStatus,
    delete_idle_hosts,
    load_ingest_state,
    save_ingest_state,
    save_reported_conflicts,
    save_skipped_records,
)
from userprio.store.negotiators import (
    NegotiatorScope,
    attach_negotiator_aliases,
    delete_configs_after,
    load_effective_config,
    load_effective_knobs,
    load_negotiator_names,
    register_negotiator,
    save_config,
)
from userprio.store.registry import IdRegistry, load_kept_attribute_names
lazy from userprio.condor.config.loader import build_negotiator_config
lazy from userprio.core.arrays import concat_tables
lazy from userprio.core.jobs.conflicts import HistoryConflict
lazy from userprio.core.jobs.records import JobRecords, RecordBatch
lazy from userprio.store.job_writer import JobWriter, JobWriteResult

_COMMIT_BATCH_SIZE = 19_000
_MAX_WARNINGS_PER_KIND = 50
_BEFORE_UNIX_EPOCH = -1


@dataclass
class Summary:
    """The counts and messages of one ingest run. The attribute names are public."""

    jobs: int = 0
    """The number of new finished jobs."""
    updated: int = 0
    """The number of jobs with a new run or a new state in the queue."""
    snapshots: int = 0
    samples: int = 0
    """The number of pool size and demand samples."""
    configurations: int = 0
    skipped: int = 0
    """The number of records that cannot be charged, and were not reported by an earlier run."""
    doubtful: int = 0
    """The number of jobs whose totals failed validation, and that are charged for their known runs."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Messages about skipped records, doubtful jobs, conflicts, gaps and daemons that did not respond."""
    errors: list[str] = field(default_factory=list)


class IngestSession:
    """Buffers the records of one ingest run, and commits them in batches.

    Records are committed in the same transaction as the checkpoints and cursors that cover them, so the two are
    consistent after a kill. `explicit_time` is the value of `--at`, and `negotiator_name` is that of `--name`, or "".
    """

    def __init__(
        self,
        connection: Connection,
        now: int,
        explicit_time: int | None,
        negotiator_name: str,
        is_dry_run: bool,
        *,
        explicit_zone: TimeZone = None,
        is_rescan: bool = False,
        on_read: Callable[[int], object] | None = None,
    ) -> None:
        self.connection = connection
        self.now = now
        self.explicit_time = explicit_time
        self.kept_attribute_names = load_kept_attribute_names(connection)
        self.rotation_zones = (None, explicit_zone)
        """The zones in which a rotation's name is read: this machine's, and that of `--tz`."""
        self.is_rescan = is_rescan
        self.summary = Summary()
        self.coverage_tracker = CoverageTracker(connection, now)
        self._negotiator_name = negotiator_name
        self._is_dry_run = is_dry_run
        self._on_read = on_read
        self._conflict_count = 0
        self._pending_records: list[JobRecords] = []
        self._pending_skipped_records: list[tuple[str, SkippedRecord]] = []
        self._queue_read_times: dict[str, int] = {}

    @functools.cached_property
    def registry(self) -> IdRegistry:
        """The registry of account, schedd and attribute set ids, loaded on first use."""
        return IdRegistry(self.connection)

    @functools.cached_property
    def _job_writer(self) -> JobWriter:
        return JobWriter(self.registry)

    @property
    def default_time(self) -> int:
        """The timestamp for data that has none."""
        return self.now if self.explicit_time is None else self.explicit_time

    @property
    def signature_suffix(self) -> str:
        """A suffix for file signatures, so that a file is read again if `--at` or `--name` differs."""
        if self.explicit_time is None and not self._negotiator_name:
            return ""
        return f":{self.explicit_time}:{self._negotiator_name}"

    @property
    def is_batch_full(self) -> bool:
        """Whether enough records are pending for a commit."""
        record_count = sum(records.row_count for records in self._pending_records)
        return record_count + len(self._pending_skipped_records) >= _COMMIT_BATCH_SIZE

    def report_bytes_read(self, byte_count: int) -> None:
        """Pass `byte_count` to the `on_read` callback, if there is one."""
        if self._on_read:
            self._on_read(byte_count)

    def add_records(self, batch: RecordBatch) -> None:
        """Buffer the records of `batch` until the next commit, without updating coverage."""
        self._pending_records.append(self._job_writer.assign_ids(batch))

    def add_batch(self, batch: RecordBatch) -> None:
        """Buffer the records of `batch`, and apply its transfer shadows, active jobs and queue read times."""
        self.add_records(batch)
        if batch.transfer_shadows.row_count:
            self._add_to_summary(self._job_writer.correct_transfer_shadows(batch))
        self.coverage_tracker.extend_shared_extent(SourceKind.ACTIVE_JOBS, batch)
        for schedd_name, read_time in batch.queue_read_times.items():
            if read_time <= self.now + MAX_CLOCK_SKEW_SECONDS:
                self.record_queue_read(schedd_name, read_time)
                self._queue_read_times[schedd_name] = max(read_time, self._queue_read_times.get(schedd_name, 0))

    def add_skipped_records(self, source_name: str, records: Iterable[SkippedRecord], line_offset: int = 0) -> None:
        """Buffer the skipped `records` of `source_name`, adding `line_offset` to their line numbers."""
        self._pending_skipped_records += [
            (source_name, record._replace(line_number=record.line_number + line_offset)) for record in records
        ]

    def record_queue_read(self, schedd_name: str, read_time: int, has_history: bool = False) -> None:
        """Record that the queue of `schedd_name` was read at `read_time`, even if it was empty.

        `has_history` means that the schedd's history was also read up to that time.
        """
        schedd = self.registry.register_schedd(schedd_name)
        history_read_time = schedd.history_read_time
        if has_history:
            history_read_time = max(read_time, history_read_time or 0)
        queue_read_time = max(read_time, schedd.queue_read_time or 0)
        self.registry.update_schedd(schedd_name, queue_read_time=queue_read_time, history_read_time=history_read_time)

    def record_queue_dumps(self) -> None:
        """Store the time of each queue dump that this run read together with its schedd's history."""
        if self._queue_read_times and not self.summary.errors:
            for schedd_name in self._queue_read_times.keys() & self.coverage_tracker.find_schedds_with_history():
                self.coverage_tracker.save_queue_dump(schedd_name, self._queue_read_times[schedd_name])

    def commit(self) -> None:
        """Write the buffered records and extents, and commit the transaction unless this is a dry run."""
        if self._pending_records:
            self._save_pending_records()
        for row in save_skipped_records(self.connection, self._pending_skipped_records, self.now):
            self.summary.skipped += 1
            warning = f"{row.location}: skipped a record: {row.reason}"
            self._add_limited_warning(
                self.summary.skipped, warning, "more records were skipped; `userprio status` counts them"
            )
        self._pending_skipped_records = []
        self.coverage_tracker.save_shared_extents()
        if not self._is_dry_run:
            self.connection.commit()

    def commit_if_batch_full(self) -> None:
        """Call `commit` if enough records are pending."""
        if self.is_batch_full:
            self.commit()

    def finalize(self, tz: str | None = None) -> None:
        """Update the derived tables, commit, and warn about coverage. Call this after all sources are read."""
        update_demand_cache(self.connection, self.now)
        delete_idle_hosts(self.connection, self.now)
        self.commit()
        self.coverage_tracker.delete_obsolete_queue_dumps()
        refresh_view_caches(self.connection, lambda: self.registry)
        self.commit()
        self.summary.warnings += self.coverage_tracker.build_warnings(tz)

    def _save_pending_records(self) -> None:
        records, self._pending_records = concat_tables(self._pending_records), []
        self._add_to_summary(self._job_writer.add_records(records))

    def _add_to_summary(self, write_result: JobWriteResult) -> None:
        self.summary.jobs += write_result.finished_count
        self.summary.updated += write_result.updated_count
        for job_id, doubt_reason in write_result.doubtful_jobs:
            self.summary.doubtful += 1
            warning = f"job {job_id} is doubtful, and is charged for its known runs: {doubt_reason.description}"
            self._add_limited_warning(
                self.summary.doubtful, warning, "more jobs are doubtful; `userprio status` counts them"
            )
        if write_result.conflicts:
            self._report_new_conflicts({conflict.key: conflict for conflict in write_result.conflicts})

    def _report_new_conflicts(self, conflicts_by_key: dict[str, HistoryConflict]) -> None:
        for key in save_reported_conflicts(self.connection, conflicts_by_key):
            conflict = conflicts_by_key[key]
            self._conflict_count += 1
            outcome = "counts only for its own run" if conflict.is_other_run else "does not"
            warning = (
                f"job {conflict.global_job_id} has conflicting history records: "
                f"{conflict.counted_values} counts, and {conflict.other_values} {outcome}"
            )
            self._add_limited_warning(self._conflict_count, warning, "more jobs have conflicting history records")

    def _add_limited_warning(self, occurrence_count: int, warning: str, overflow_warning: str) -> None:
        """Add `warning` while `occurrence_count` is within the limit, and `overflow_warning` once when it is not."""
        if occurrence_count <= _MAX_WARNINGS_PER_KIND:
            self.summary.warnings.append(warning)
        elif occurrence_count == _MAX_WARNINGS_PER_KIND + 1:
            self.summary.warnings.append(overflow_warning)

    def save_source_status(self, source_name: str, error_message: str | None = None) -> None:
        """Store, for `status`, that `source_name` was read, or that it failed with `error_message`."""
        last_success_time = self.now
        if error_message:
            stored_statuses = load_ingest_state(self.connection, SourceStatus, source_name)
            last_success_time = max((status.last_success_time for status in stored_statuses), default=0)
        save_ingest_state(self.connection, [SourceStatus(source_name, last_success_time, error_message, self.now)])

    def register_negotiator(self, negotiator_name: str = "") -> NegotiatorScope:
        """Register and return the negotiator `negotiator_name`, or that of `--name` if the name is empty."""
        return register_negotiator(self.connection, negotiator_name or self._negotiator_name)

    def _resolve_config_negotiator(self, negotiator_name: str = "") -> NegotiatorScope:
        """Return the negotiator of a configuration. With no name, that is the only stored one, if there is just one."""
        stored_names = load_negotiator_names(self.connection)
        if not (negotiator_name or self._negotiator_name) and len(stored_names) == 1:
            (negotiator_name,) = stored_names
        return attach_negotiator_aliases(self.register_negotiator(negotiator_name))

    def load_latest_config(self) -> NegotiatorConfig:
        """Return the newest stored configuration, or else HTCondor's defaults."""
        return build_negotiator_config(load_effective_knobs(self._resolve_config_negotiator(), MAX_TIMESTAMP) or {})

    def save_config(self, config: NegotiatorConfig, negotiator_name: str = "", should_replace: bool = False) -> None:
        """Store `config` as effective from `--at`, or else from now unless it equals the effective configuration.

        `should_replace` first deletes the configurations after `--at`, or all of them if `--at` is not set.
        """
        negotiator, start_time = self._resolve_config_negotiator(negotiator_name), self.default_time
        is_fragment = (
            not negotiator_name and not config.get_text("GROUP_NAMES") and any(map(parse_group_knob, config.knobs))
        )
        if is_fragment and self.load_latest_config().tree.root.children:
            raise Error(
                "--config: the configuration has group settings but no GROUP_NAMES; "
                "if it consists of several files, specify all of them"
            )
        if should_replace:
            delete_configs_after(negotiator, _BEFORE_UNIX_EPOCH if self.explicit_time is None else self.explicit_time)
        previous_config = load_effective_config(negotiator, start_time)
        if (
            previous_config
            and self.explicit_time in (None, previous_config.start_time)
            and load_effective_knobs(negotiator, start_time) == config.knobs
        ):
            return
        save_config(negotiator, start_time, config.knobs)
        self.summary.configurations += 1
        if previous_config and not should_replace:
            self.summary.notes.append(
                "the previous configuration still applies to earlier times; to correct a mistake, add --replace"
            )
