"""Builds the `status` report, and checks the age of the data against `--max-age`."""

import time

from userprio.commands.status.formats import STATUS_FORMATTERS
from userprio.commands.status.items import (
    SNAPSHOTS_ITEM_KIND,
    StatusItem,
    build_kept_attributes_item,
    build_source_item,
    iter_job_items,
    iter_journal_items,
    iter_negotiator_items,
    iter_problem_items,
    iter_schedd_items,
    load_job_counts,
    to_optional_datetime,
)
from userprio.core.arguments import DatabaseArgument
from userprio.core.jobs.coverage import PoolCoverage, ScheddCoverage
from userprio.core.periods import TimeZone
from userprio.core.report import Column, Report, Row
from userprio.core.time_parsing import parse_duration
from userprio.query.context import SitePath, resolve_site
from userprio.query.coverage_notes import (
    SCHEDD_LIFETIME_HINT,
    format_gap_message,
    format_time_to_minute,
    format_unread_schedd_message,
)
from userprio.store.connection import redact_password, resolve_database_location
from userprio.store.database import open_reader
from userprio.store.ingest_state import (
    SourceStatus,
    StoredSkippedRecord,
    load_ingest_state,
    load_stored_coverage,
    parse_schedd_source_name,
)

_STATUS_COLUMNS = [
    Column("kind", "What"),
    Column("name", "Which"),
    Column("count", "Count", ",d"),
    Column("start", "From"),
    Column("end", "To"),
    Column("detail", "Detail"),
]
_DISPLAY_COLUMNS = [Column("kind", "What"), Column("description", "Detail")]


class StalenessCheck:
    """Finds the data that is older than `max_age`, a duration such as "15m", at the time `now`."""

    def __init__(self, max_age: str, now: int, zone: TimeZone) -> None:
        self._option_text, self._current_time, self._zone = f"--max-age {max_age}", now, zone
        self._cutoff_time = now - parse_duration(max_age, option_name="--max-age")

    def build_warnings(self, coverage: PoolCoverage, sources: list[SourceStatus], latest_data_time: int) -> list[str]:
        """Return a warning if `latest_data_time` is too old, and one for each stale schedd and each failing source."""
        schedd_warnings = [
            f"{schedd.schedd_name} {self._format_schedd_staleness(schedd)}; {SCHEDD_LIFETIME_HINT}"
            for schedd in coverage.schedds
            if self._is_schedd_stale(schedd) and not schedd.is_unread
        ]
        source_warnings = [self._format_source_warning(source) for source in sources if self._is_source_failing(source)]
        return self._build_database_warnings(latest_data_time) + schedd_warnings + source_warnings

    def _format_time(self, timestamp: int) -> str:
        return format_time_to_minute(timestamp, self._zone)

    def _build_database_warnings(self, latest_data_time: int) -> list[str]:
        remedy = "check that ingest is running"
        if not latest_data_time:
            return [f"the database holds no job, queue or snapshot; {remedy}"]
        if latest_data_time < self._cutoff_time:
            time_text = self._format_time(latest_data_time)
            return [f"the newest data is from {time_text}, older than {self._option_text}; {remedy}"]
        return []

    def _is_schedd_stale(self, schedd: ScheddCoverage) -> bool:
        """Return whether `schedd` is a local schedd, active since the cutoff, whose coverage ends before the cutoff."""
        is_active = schedd.active_period.start <= self._cutoff_time and self._current_time < schedd.active_period.end
        return is_active and not schedd.is_flocked_in and schedd.covered_period.end < self._cutoff_time

    def _format_schedd_staleness(self, schedd: ScheddCoverage) -> str:
        """Return the problem and the remedy for a stale `schedd`, to follow its name."""
        if not schedd.covered_period.end:
            return "has no history stored; ingest it"
        end_time_text = self._format_time(schedd.covered_period.end)
        problem = f"is covered only up to {end_time_text}, longer ago than {self._option_text}"
        if not schedd.queue_read_time:
            return f"{problem}; if it is only idle, read its queue too (`ingest` with no path, or --pool)"
        if schedd.queue_read_time >= self._cutoff_time:
            return (
                f"{problem}; its queue has been read since, but not together with its history, or as a dump long "
                "after its newest record; run `ingest` with no path, or with --pool"
            )
        return f"{problem}; check that its ingest is running and reads its queue too"

    def _is_source_failing(self, source: SourceStatus) -> bool:
        """Return whether `source` has been attempted since the cutoff, always without success.

        A source that is no longer attempted is reported through its schedd's coverage instead.
        """
        last_attempt_time = source.last_attempt_time or 0
        return bool(source.error_message) and source.last_success_time < self._cutoff_time <= last_attempt_time

    def _format_source_warning(self, source: SourceStatus) -> str:
        if not source.last_success_time:
            return f"{source.source_name} has never been read: {source.error_message}"
        success_time_text = self._format_time(source.last_success_time)
        return f"{source.source_name} has not been read since {success_time_text}: {source.error_message}"


def build_status_report(
    *, db: DatabaseArgument = None, max_age: str | float | None = None, tz: str | None = None, site: SitePath = None
) -> Report:
    """Return a row for each item that is stored in or missing from `db`, with the totals in the facts.

    Each schedd with a gap, or never read, has a warning. With `max_age` (seconds, or a duration such as "15m"), so
    has each schedd whose coverage ends longer ago than that, and each source that has been failing for longer.
    """
    now = int(time.time())
    with open_reader(db) as connection:
        site_config = resolve_site(connection, site)
        zone = site_config.build_calendar(tz).zone
        staleness_check = None if max_age is None else StalenessCheck(str(max_age), now, zone)
        coverage = load_stored_coverage(connection, site_config)
        job_counts = load_job_counts(connection)
        sources = load_ingest_state(connection, SourceStatus)
        skipped_records = load_ingest_state(connection, StoredSkippedRecord)
        items = [
            *iter_job_items(job_counts, coverage, zone),
            *iter_schedd_items(site_config, coverage, zone),
            *iter_negotiator_items(connection, zone),
            build_kept_attributes_item(connection),
            *(build_source_item(source, zone) for source in sources),
            *iter_problem_items(skipped_records, job_counts),
            *iter_journal_items(connection),
        ]

    retired_names = {schedd.schedd_name for schedd in coverage.schedds if schedd.active_period.end <= now}
    active_sources = [source for source in sources if parse_schedd_source_name(source.source_name) not in retired_names]
    snapshot_items = [item for item in items if item.kind == SNAPSHOTS_ITEM_KIND]
    latest_data_time = max([coverage.latest_data_time, *(item.end_time or 0 for item in snapshot_items)])
    staleness_warnings = (
        staleness_check.build_warnings(coverage, active_sources, latest_data_time) if staleness_check else []
    )
    finished_count = job_counts.finished_count_by_reason.total()
    facts = {
        "start": to_optional_datetime(coverage.covered_period.start, zone),
        "end": to_optional_datetime(latest_data_time, zone),
        "jobs": finished_count,
        "uncharged_jobs": finished_count - job_counts.charged_count,
        "doubtful_jobs": job_counts.doubtful_count,
        "snapshots": sum(item.quantity or 0 for item in snapshot_items),
        "skipped_records": len(skipped_records),
        "gaps": sum(len(schedd.gaps) for schedd in coverage.schedds),
        "schedds": [
            _build_schedd_facts(schedd, schedd.schedd_name in retired_names, zone) for schedd in coverage.schedds
        ],
        "sources": [_build_source_facts(source, zone) for source in active_sources],
        "overdue": staleness_warnings,
    }
    title = f"The database at {redact_password(resolve_database_location(db))}"
    return _build_report(title, items, facts, _build_coverage_warnings(coverage, now, zone) + staleness_warnings, zone)


def _build_report(title: str, items: list[StatusItem], facts: Row, warnings: list[str], zone: TimeZone) -> Report:
    display_rows = [{"kind": item.kind, "description": item.format_description(zone)} for item in items]
    return Report(
        title,
        _STATUS_COLUMNS,
        [item.to_row(zone) for item in items],
        facts,
        warnings=warnings,
        display_report=Report(title, _DISPLAY_COLUMNS, display_rows, warnings=warnings),
        formatters=STATUS_FORMATTERS,
    )


def _build_coverage_warnings(coverage: PoolCoverage, now: int, zone: TimeZone) -> list[str]:
    return list(map(format_unread_schedd_message, coverage.find_unread_schedds(now))) + [
        f"{format_gap_message(schedd, schedd.gaps, zone)}; {SCHEDD_LIFETIME_HINT}"
        for schedd in coverage.schedds
        if schedd.gaps
    ]


def _build_schedd_facts(schedd: ScheddCoverage, is_retired: bool, zone: TimeZone) -> Row:
    return {
        "name": schedd.schedd_name,
        "end": to_optional_datetime(schedd.covered_period.end, zone),
        "gaps": len(schedd.gaps),
        "retired": is_retired,
    }


def _build_source_facts(source: SourceStatus, zone: TimeZone) -> Row:
    return {
        "name": source.source_name,
        "read": to_optional_datetime(source.last_success_time, zone),
        "failing": bool(source.error_message),
    }
