"""Loads the items that `status` lists. Each converts to a row for CSV and JSON, and to a description for tables."""

from collections import Counter, deque
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from userprio.core.arrays import take_rows
from userprio.core.errors import format_suggestion
from userprio.core.jobs.accounts import DoubtReason
from userprio.core.jobs.coverage import PoolCoverage, ScheddCoverage
from userprio.core.jobs.spans import MS_PER_HOUR, compute_spans
from userprio.core.periods import ALL_TIME, MAX_TIMESTAMP, Period, TimeZone, format_time, to_local_datetime
from userprio.core.report import Row
from userprio.core.site import Site
from userprio.core.text import format_count, format_number
from userprio.query.context import load_pool_size_at
from userprio.query.coverage_notes import find_missing_periods, format_period_bounds, format_time_to_minute
from userprio.store.database import Connection
from userprio.store.ingest_state import SourceStatus, StoredSkippedRecord
from userprio.store.job_records import iter_doubtful_jobs
from userprio.store.negotiators import (
    NegotiatorScope,
    load_knobs_by_id,
    load_negotiator_choices,
    load_stored_configs,
    resolve_negotiator,
)
from userprio.store.registry import IdLookup, load_kept_attribute_names
from userprio.store.site import JOURNAL_TARGET_SITE, JournalEntry, load_journal_entries
from userprio.store.snapshots import load_snapshot_times
from userprio.store.usage import load_usage_by_account

SNAPSHOTS_ITEM_KIND = "snapshots"
_MAX_ITEMS_PER_KIND = 50
_NO_UNCHARGED_REASON = ""
"""The `uncharged_reason` of an account that is charged."""


class StatusItem(NamedTuple):
    """One row of `status`."""

    kind: str
    name: str | None = None
    quantity: int | None = None
    start_time: int | None = None
    end_time: int | None = None
    detail: str | None = None
    display_text: str = ""
    """If set, replaces the fields after `name` in the description."""

    def to_row(self, zone: TimeZone) -> Row:
        """Return the item under its public keys, with times in `zone`."""
        return {
            "kind": self.kind,
            "name": self.name,
            "count": self.quantity,
            "start": to_optional_datetime(self.start_time, zone),
            "end": to_optional_datetime(self.end_time, zone),
            "detail": self.detail,
        }

    def format_description(self, zone: TimeZone) -> str:
        """Return the fields after `kind` as comma-separated text, with times in `zone`."""
        if self.display_text:
            return _join_clauses(self.name, self.display_text)
        quantity_text = "" if self.quantity is None else f"{self.quantity:,}"
        time_range_text = _format_time_range(self.start_time, self.end_time, zone)
        return _join_clauses(self.name, quantity_text, time_range_text, self.detail)


class DoubtfulJob(NamedTuple):
    """A job whose totals failed validation."""

    job_id: str
    end_time: int
    reason: str


class JobCounts(NamedTuple):
    """Totals over all stored jobs. The two mappings are keyed by the account's `uncharged_reason`."""

    finished_count_by_reason: Counter[str]
    slot_hours_by_reason: dict[str, float]
    doubtful_count: int
    latest_doubtful_jobs: list[DoubtfulJob]

    @property
    def charged_count(self) -> int:
        """The number of finished jobs that are charged."""
        return self.finished_count_by_reason[_NO_UNCHARGED_REASON]


def load_job_counts(connection: Connection) -> JobCounts:
    """Return the totals over all jobs in the database of `connection`."""
    id_lookup = IdLookup(connection)
    finished_count_by_reason, slot_ms_by_reason = Counter[str](), Counter[str]()
    usage = load_usage_by_account(id_lookup, ALL_TIME, ("job_count", "slot_ms"))
    for account_id, job_count, slot_ms in zip(
        usage.account_id.tolist(), usage.totals.job_count.tolist(), usage.totals.slot_ms.tolist(), strict=True
    ):
        reason = id_lookup.get_account(int(account_id)).uncharged_reason
        finished_count_by_reason[reason] += int(job_count)
        slot_ms_by_reason[reason] += int(slot_ms)
    slot_hours_by_reason = {reason: slot_ms / MS_PER_HOUR for reason, slot_ms in slot_ms_by_reason.items()}

    doubtful_count, latest_doubtful_jobs = 0, deque[DoubtfulJob](maxlen=_MAX_ITEMS_PER_KIND)
    for job in _iter_charged_doubtful_jobs(id_lookup):
        doubtful_count += 1
        latest_doubtful_jobs.append(job)
    return JobCounts(finished_count_by_reason, slot_hours_by_reason, doubtful_count, list(latest_doubtful_jobs))


def _iter_charged_doubtful_jobs(id_lookup: IdLookup) -> Iterator[DoubtfulJob]:
    for records in iter_doubtful_jobs(id_lookup.connection):
        job_usage = compute_spans(records)
        final_records = take_rows(records, job_usage.final_record_index)
        job_ids = final_records.format_global_job_ids(id_lookup.schedd_names)
        for job_id, account_id, record_time, doubt_reason in zip(
            job_ids, final_records.account_id, final_records.record_time, job_usage.doubt_reason, strict=True
        ):
            if not id_lookup.get_account(int(account_id)).uncharged_reason:
                yield DoubtfulJob(job_id, int(record_time), DoubtReason(int(doubt_reason)).description)


def _join_clauses(*clauses: str | None) -> str:
    """Join the non-empty `clauses` with commas."""
    return ", ".join(filter(None, clauses))


def to_optional_datetime(timestamp: int | None, zone: TimeZone) -> datetime | None:
    """Return `timestamp` as a datetime in `zone`, or None if it is unset or the open bound of a period."""
    if not timestamp or timestamp >= MAX_TIMESTAMP:
        return None
    return to_local_datetime(timestamp, zone)


def _format_time_range(start_time: int | None, end_time: int | None, zone: TimeZone) -> str:
    """Return the range from `start_time` to `end_time` as text, omitting a bound that is unset or open."""
    finite_bounds = [timestamp for timestamp in (start_time, end_time) if timestamp and timestamp < MAX_TIMESTAMP]
    if len(finite_bounds) == 2:
        return format_period_bounds(Period(*finite_bounds), zone)
    return _join_clauses(*(format_time_to_minute(timestamp, zone) for timestamp in finite_bounds))


def iter_job_items(job_counts: JobCounts, coverage: PoolCoverage, zone: TimeZone) -> Iterator[StatusItem]:
    """Yield an item for the charged jobs in `job_counts`, then one for each reason for which jobs are not charged."""

    def format_slot_hours(reason: str) -> str:
        return f"{format_number(job_counts.slot_hours_by_reason.get(reason, 0))} slot hours"

    start_time, end_time = coverage.covered_period.start, coverage.latest_data_time
    job_count, hours_text = job_counts.charged_count, format_slot_hours(_NO_UNCHARGED_REASON)
    time_range_text = _format_time_range(start_time, end_time, zone)
    display_text = _join_clauses(format_count(job_count, "job"), hours_text, time_range_text)
    yield StatusItem("jobs", "charged", job_count, start_time, end_time, hours_text, display_text)
    for reason in sorted(job_counts.finished_count_by_reason.keys() - {_NO_UNCHARGED_REASON}):
        job_count, hours_text = job_counts.finished_count_by_reason[reason], format_slot_hours(reason)
        display_text = _join_clauses(format_count(job_count, "job"), hours_text)
        yield StatusItem("uncharged", reason, job_count, detail=hours_text, display_text=display_text)


def iter_schedd_items(site: Site, coverage: PoolCoverage, zone: TimeZone) -> Iterator[StatusItem]:
    """Yield each schedd of `coverage` with its gaps and missing periods, then the schedds that only `site` names."""
    for schedd in coverage.schedds:
        schedd_name = schedd.schedd_name
        yield StatusItem("schedd", schedd_name, None, *schedd.covered_period, _format_schedd_detail(schedd, zone))
        for gap in schedd.gaps:
            yield StatusItem("gap", schedd_name, None, *gap, "ingest the missing file to close it")
        for period in find_missing_periods(schedd, coverage.covered_period):
            yield StatusItem(
                "missing", schedd_name, None, *period, "ingest it, or date the [[schedd]] in the site file"
            )
    yield from _iter_unknown_schedd_items(site, coverage)


def _format_schedd_detail(schedd: ScheddCoverage, zone: TimeZone) -> str:
    clauses = ["in the collector" if schedd.is_unread else "", "queue never read"]
    if schedd.queue_read_time:
        clauses = [f"queue read {format_time_to_minute(schedd.queue_read_time, zone)}"]
    if not schedd.covered_period.end:
        clauses.append("no history stored")
    if schedd.is_flocked_in:
        clauses.append("flocks in from another pool")
    if schedd.active_period.end < MAX_TIMESTAMP:
        clauses.append(f"retired {format_time(schedd.active_period.end, zone)}")
    return _join_clauses(*clauses)


def _iter_unknown_schedd_items(site: Site, coverage: PoolCoverage) -> Iterator[StatusItem]:
    """Yield an item for each schedd of `site` that is not in `coverage`."""
    stored_names = [schedd.schedd_name for schedd in coverage.schedds]
    for lifetime in site.schedd_lifetimes:
        if lifetime.name.lower() not in map(str.lower, stored_names):
            suggestion = format_suggestion(lifetime.name, stored_names)
            detail = f"the site file names it, but nothing of it is stored{suggestion}"
            if lifetime.is_ignored:
                detail = "ignored by the site file"
            yield StatusItem("schedd", lifetime.name, detail=detail)


def iter_negotiator_items(connection: Connection, zone: TimeZone) -> Iterator[StatusItem]:
    """Yield the snapshot count, the configurations and the pool size of each negotiator."""
    negotiator_names: list[str | None] = [*load_negotiator_choices(connection)]
    for negotiator_name in negotiator_names or [None]:
        negotiator = resolve_negotiator(connection, negotiator_name)
        snapshot_times = load_snapshot_times(negotiator)
        first_time, last_time = min(snapshot_times, default=0), max(snapshot_times, default=0)
        yield StatusItem(SNAPSHOTS_ITEM_KIND, negotiator_name, len(snapshot_times), first_time, last_time)
        yield from _iter_config_items(negotiator, negotiator_name, zone)
        if pool_size := load_pool_size_at(negotiator, None):
            slot_count = round(pool_size)
            display_text = format_count(slot_count, "slot")
            yield StatusItem("pool size", negotiator_name, slot_count, detail="slots", display_text=display_text)


def _iter_config_items(
    negotiator: NegotiatorScope, negotiator_name: str | None, zone: TimeZone
) -> Iterator[StatusItem]:
    """Yield an item for each recent configuration of `negotiator`, after one that counts the older ones."""
    configs = load_stored_configs(negotiator)
    older_configs, recent_configs = configs[:-_MAX_ITEMS_PER_KIND], configs[-_MAX_ITEMS_PER_KIND:]
    if older_configs:
        start_time, end_time = older_configs[0].start_time, recent_configs[0].start_time
        yield StatusItem("older configurations", negotiator_name, len(older_configs), start_time, end_time)
    knobs_by_id = load_knobs_by_id(negotiator.connection, (config.grouping_knobs_id for config in recent_configs))
    for config in recent_configs:
        group_count = len(knobs_by_id[config.grouping_knobs_id].get("GROUP_NAMES", "").replace(",", " ").split())
        display_text = format_count(group_count, "group")
        if config.start_time:
            display_text += f", since {format_time_to_minute(config.start_time, zone)}"
        yield StatusItem(
            "configuration", negotiator_name, group_count, config.start_time, detail="groups", display_text=display_text
        )


def build_kept_attributes_item(connection: Connection) -> StatusItem:
    """Return the item that lists the names of the kept job attributes."""
    return StatusItem("kept attributes", ", ".join(load_kept_attribute_names(connection)))


def build_source_item(source: SourceStatus, zone: TimeZone) -> StatusItem:
    """Return the item with the last successful read of `source` and its current error, if any."""
    item = StatusItem("source", source.source_name, end_time=source.last_success_time)
    last_read_text = f"last read {format_time_to_minute(source.last_success_time, zone)}"
    if not source.error_message:
        return item._replace(detail="last read", display_text=last_read_text)
    if not source.last_success_time:
        return item._replace(detail=f"failing, and never read: {source.error_message}")
    failure_text = f"failing: {source.error_message}"
    return item._replace(detail=failure_text, display_text=_join_clauses(last_read_text, failure_text))


def iter_problem_items(skipped_records: list[StoredSkippedRecord], job_counts: JobCounts) -> Iterator[StatusItem]:
    """Yield the count and the most recent of `skipped_records`, then the same for the doubtful jobs."""
    yield StatusItem("skipped records", None, len(skipped_records))
    for record in sorted(skipped_records, key=lambda record: record.ingest_time)[-_MAX_ITEMS_PER_KIND:]:
        yield StatusItem("skipped", record.location, start_time=record.ingest_time, detail=record.reason)
    yield StatusItem("doubtful jobs", None, job_counts.doubtful_count)
    for job in job_counts.latest_doubtful_jobs:
        yield StatusItem("doubtful", job.job_id, end_time=job.end_time, detail=job.reason)


def iter_journal_items(connection: Connection) -> Iterator[StatusItem]:
    """Yield an item for each accountant edit and site file change in the journal."""
    return map(_build_journal_item, load_journal_entries(connection))


def _build_journal_item(entry: JournalEntry) -> StatusItem:
    action, submitter, value = entry.edit
    if entry.target == JOURNAL_TARGET_SITE:
        return StatusItem("site file", None, start_time=entry.time, detail=f"{action}, by {entry.user_name}")
    option_text = f"-{action}" if value is None else f"-{action} {value:.15g}"
    detail = f"{option_text} on {entry.target}, by {entry.user_name}"
    return StatusItem("edit", submitter, start_time=entry.time, detail=detail)
