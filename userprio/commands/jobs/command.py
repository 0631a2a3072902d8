"""Selects the jobs for `jobs`, by id or by filter, and streams their rows with a title, a total and notes."""

import contextlib
import functools
import heapq
import itertools
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple, Unpack

import numpy as np

from userprio.commands.jobs.details import JobDetails
from userprio.commands.jobs.rows import (
    JOB_DIMENSIONS,
    JOB_ID_COLUMN,
    JOB_REPORT_COLUMNS,
    RUN_REPORT_COLUMNS,
    SHORT_ID_COLUMN,
    JobRowBuilder,
    SpanSplitter,
    select_job_display_columns,
)
from userprio.core.arguments import normalize_names, split_name_list
from userprio.core.arrays import Mask, take_rows
from userprio.core.errors import CallError, format_suggestion
from userprio.core.jobs.records import JobRecords
from userprio.core.jobs.spans import MS_PER_HOUR
from userprio.core.metric import select_columns_by_key
from userprio.core.periods import Period, get_time_zone_name
from userprio.core.report import Column, Report, Row, Stream
from userprio.core.text import format_count
from userprio.query.assumptions import build_grouping_assumption_notes
from userprio.query.context import (
    ReportContext,
    SelectionOptions,
    StringListArgument,
    build_period_facts,
    open_report_context,
    resolve_open_bounds,
    validate_options,
)
from userprio.query.coverage_notes import (
    build_coverage_notes,
    build_coverage_warnings,
    build_flocking_notes,
    format_no_data_message,
)
from userprio.query.filters import UsageFilter
from userprio.query.metrics import INCOMPLETE_RECORDS_NOTE
from userprio.query.move_notes import build_move_notes
from userprio.query.usage_reader import JobUsageSource, build_scale_warnings
from userprio.store.job_records import find_adjacent_job_ids, iter_doubtful_jobs, iter_jobs_by_id, iter_jobs_overlapping
from userprio.store.registry import IdLookup

_JOB_ID_PATTERN = re.compile(
    r"(?:(?P<schedd>[^#]+)#)?(?P<cluster_id>-?\d{1,15})(?:\.(?P<proc_id>\d{1,15})?)?(?:#(?P<global_id_time>\d{1,15}))?"
)
_JOB_ID_EXAMPLES = "1234, 1234.5 or ap1.example.org#1234.5#1772375400"
_NOT_STARTED_HINT = "a job that has not yet started is not stored until it runs or leaves the queue"
_MAX_SUGGESTED_JOB_IDS = 2


JOB_ROW_BATCH_SIZE = 2000
"""Smaller than the batches for aggregation, because rendering a row takes several kilobytes."""
_MAX_DETAILED_JOBS = 100


class _ParsedJobId(NamedTuple):
    """A complete or partial GlobalJobId. A field that is None matches any value."""

    schedd_ids: list[int]
    cluster_id: int
    proc_id: int | None = None
    global_id_time: int | None = None


def iter_records_by_job_id(id_lookup: IdLookup, job_ids: Sequence[str]) -> Iterator[JobRecords]:
    """Yield the records of the jobs that match `job_ids`, each job once.

    Raise `CallError` for an id that is invalid or matches no job.
    """
    previous_ids: list[_ParsedJobId] = []
    for job_id in job_ids:
        parsed_id = _parse_job_id(id_lookup, job_id)
        same_cluster_ids = [
            previous_id for previous_id in previous_ids if previous_id.cluster_id == parsed_id.cluster_id
        ]
        has_match = False
        for records in iter_jobs_by_id(
            id_lookup.connection, parsed_id.schedd_ids, parsed_id.cluster_id, parsed_id.proc_id
        ):
            is_selected = _match_job_id(records, parsed_id)
            has_match |= bool(is_selected.any())
            for previous_id in same_cluster_ids:
                is_selected &= ~_match_job_id(records, previous_id)
            if is_selected.any():
                yield take_rows(records, is_selected)
        if not has_match:
            suggestion = _suggest_nearest_job_ids(id_lookup, parsed_id)
            raise CallError(f"unknown job {job_id}{suggestion}; {_NOT_STARTED_HINT}")
        previous_ids.append(parsed_id)


def count_matching_jobs(id_lookup: IdLookup, job_ids: Sequence[str]) -> int:
    """Return the number of distinct jobs that match `job_ids`. Raises like `iter_records_by_job_id`."""
    return sum(int(records.compute_job_indices()[-1]) + 1 for records in iter_records_by_job_id(id_lookup, job_ids))


def _parse_job_id(id_lookup: IdLookup, job_id: str) -> _ParsedJobId:
    """Parse `job_id`. Without a schedd name, it applies to every schedd."""
    match = _JOB_ID_PATTERN.fullmatch(job_id.strip("\"' "))
    if not match:
        raise CallError(f"invalid job id {job_id!r}; expected a value such as {_JOB_ID_EXAMPLES}")
    schedd_ids = list(id_lookup.schedd_names)
    if schedd_name := match["schedd"]:
        schedd_ids = [
            schedd_id
            for schedd_id, stored_name in id_lookup.schedd_names.items()
            if stored_name.lower() == schedd_name.lower()
        ]
        if not schedd_ids:
            suggestion = format_suggestion(schedd_name, id_lookup.schedds)
            raise CallError(f"job {job_id}: unknown schedd {schedd_name!r}{suggestion}")
    numeric_fields = {field: int(match[field]) for field in ("cluster_id", "proc_id", "global_id_time") if match[field]}
    return _ParsedJobId(schedd_ids, **numeric_fields)


def _match_job_id(records: JobRecords, parsed_id: _ParsedJobId) -> Mask:
    """Return which of `records`, which must all be in the cluster of `parsed_id`, match it."""
    is_match = np.isin(records.schedd_id, parsed_id.schedd_ids)
    if parsed_id.proc_id is not None:
        is_match &= records.proc_id == parsed_id.proc_id
    if parsed_id.global_id_time is not None:
        is_match &= records.global_id_time == parsed_id.global_id_time
    return is_match


def _suggest_nearest_job_ids(id_lookup: IdLookup, parsed_id: _ParsedJobId) -> str:
    """Return a message suffix with the stored ids nearest to `parsed_id`, or "" if there are none."""
    target_cluster_id, target_proc_id = parsed_id.cluster_id, parsed_id.proc_id or 0
    adjacent_ids = {
        adjacent_id
        for schedd_id in parsed_id.schedd_ids
        for adjacent_id in find_adjacent_job_ids(id_lookup.connection, schedd_id, target_cluster_id, target_proc_id)
    }
    if not adjacent_ids:
        return ""

    def compute_distance(adjacent_id: tuple[int, int]) -> tuple[int, int]:
        cluster_id, proc_id = adjacent_id
        return abs(cluster_id - target_cluster_id), abs(proc_id - target_proc_id)

    nearest_ids = sorted(sorted(adjacent_ids), key=compute_distance)[:_MAX_SUGGESTED_JOB_IDS]
    return "; nearest ids: " + " and ".join(f"{cluster_id}.{proc_id}" for cluster_id, proc_id in sorted(nearest_ids))


class JobQuery:
    """One execution of `jobs`: reads the selected jobs in batches, and accumulates their total."""

    def __init__(
        self,
        context: ReportContext,
        usage_filter: UsageFilter,
        requested_period: Period,
        job_ids: list[str],
        *,
        has_row_per_run: bool,
        is_doubtful_only: bool,
    ) -> None:
        self._context, self._usage_filter, self._job_ids = context, usage_filter, job_ids
        self._is_doubtful_only = is_doubtful_only
        self._stored_period = JobUsageSource(context).stored_period
        self._report_period = resolve_open_bounds(requested_period, self._stored_period)
        data_period = self._report_period.intersect(self._stored_period)
        self._has_data = bool(data_period.duration_seconds)
        # Without data in the period, group and user names are still validated, against the whole stored period.
        self._billing_intervals = context.build_billing_intervals(
            data_period if self._has_data else self._stored_period
        )
        self._splitter = self._create_splitter()
        self._splitter.selector.validate_users(self._billing_intervals)
        self._row_builder = JobRowBuilder(context, self._splitter.selector.key_index, is_doubtful_only=is_doubtful_only)
        self._row_noun = "run" if has_row_per_run else "job"
        self._build_rows = self._row_builder.build_run_rows if has_row_per_run else self._row_builder.build_job_rows

    def _create_splitter(self) -> SpanSplitter:
        return SpanSplitter(self._context, self._usage_filter, self._billing_intervals, self._report_period)

    def format_title(self) -> str:
        """Return the report title, such as "Doubtful jobs, March 2026 (UTC)"."""
        subject = f"{self._row_noun}s"
        if self._usage_filter.is_uncharged:
            subject = f"uncharged {subject}"
        if self._is_doubtful_only:
            subject = f"doubtful {subject}"
        subject = subject.capitalize()
        if not self._report_period.duration_seconds:
            return subject
        zone_name = get_time_zone_name(self._report_period.start, self._context.zone)
        return f"{subject}, {self._context.format_period_name(self._report_period)} ({zone_name})"

    def build_details(self, calendar_interval: str) -> JobDetails | None:
        """Return the details of the jobs selected by id, with their hours in each `calendar_interval`.

        Return None if there are no ids, or more than `_MAX_DETAILED_JOBS` jobs match. Raise `CallError` for an id
        that matches no job.
        """
        if not self._job_ids or count_matching_jobs(self._context.id_lookup, self._job_ids) > _MAX_DETAILED_JOBS:
            return None
        details = JobDetails(self._context, self._create_splitter(), calendar_interval)
        for records in self._iter_records():
            details.add_records(records)
        return details

    def _iter_records(self) -> Iterable[JobRecords]:
        """Return batches of the records that may pass the filter."""
        if not self._has_data:
            return ()
        if self._job_ids:
            return iter_records_by_job_id(self._context.id_lookup, self._job_ids)
        if self._is_doubtful_only:
            return iter_doubtful_jobs(self._context.connection)
        account_ids = self._splitter.selector.find_candidate_account_ids(self._billing_intervals)
        return iter_jobs_overlapping(self._context.connection, self._report_period, account_ids, JOB_ROW_BATCH_SIZE)

    def iter_row_batches(self) -> Generator[Sequence[Row]]:
        """Yield the rows in non-empty batches."""
        for records in self._iter_records():
            if rows := self._build_rows(self._splitter.split_spans(records)):
                yield rows

    def build_summary_report(
        self, columns: Sequence[Column], details: JobDetails | None, max_rows: int | None
    ) -> Report:
        """Return the report without its rows. Call this after `iter_row_batches` is exhausted."""
        row_count, total = self._row_builder.row_count, self._row_builder.compute_total()
        facts: Row = {
            **build_period_facts(self._report_period, self._context.zone),
            "total": {"rows": row_count, **total},
            "currency": self._context.site.currency or None,
        }
        if details:
            facts |= {"runs": details.run_rows, "periods": details.period_rows}
        notes = self._build_notes(details)
        if max_rows and row_count > max_rows:
            notes.insert(0, f"These are the first {max_rows:,}; the total is that of all.")
        total_labels = dict.fromkeys((JOB_ID_COLUMN.key, SHORT_ID_COLUMN.key), format_count(row_count, self._row_noun))
        return Report(self.format_title(), columns, [], facts, notes, self._build_warnings(), {**total_labels, **total})

    def _build_notes(self, details: JobDetails | None) -> list[str]:
        context, notes = self._context, []
        if self._has_data and not self._job_ids:
            if not self._row_builder.row_count:
                notes.append(f"There are no such {self._row_noun}s.")
            notes += build_coverage_notes(context.coverage, self._report_period, context.zone)
        notes += build_flocking_notes(self._splitter.flocked_slot_ms / MS_PER_HOUR)
        if self._job_ids:
            applied_moves = (details.splitter if details else self._splitter).find_applied_moves()
        else:
            applied_moves = context.find_applied_moves(self._report_period, self._usage_filter.is_uncharged)
        notes += build_move_notes(context.site.moves, applied_moves, self._usage_filter.group_names)
        if self._has_data and not self._job_ids:
            notes += build_grouping_assumption_notes(context, max(self._report_period.start, self._stored_period.start))
        if self._row_builder.has_incomplete_records:
            notes.append(INCOMPLETE_RECORDS_NOTE)
        return notes

    def _build_warnings(self) -> list[str]:
        context, selector = self._context, self._splitter.selector
        warnings = [*selector.evaluator.build_warnings(), *build_scale_warnings(selector)]
        if not self._has_data:
            warnings.append(format_no_data_message(self._stored_period, context.zone))
        elif not self._job_ids:
            warnings += build_coverage_warnings(context.coverage, self._report_period, context.zone)
        elif not self._row_builder.row_count and not self._is_doubtful_only:
            hint = "charged; omit" if self._usage_filter.is_uncharged else "not charged; add"
            subject = "the specified jobs never ran," if self._row_noun == "run" else "the specified jobs"
            warnings.append(f"{subject} do not match the other options, or are {hint} --uncharged")
        return warnings + context.build_site_warnings()


@contextlib.contextmanager
def stream_jobs(
    ids: str | int | Iterable[str | int] = (),
    *,
    runs: bool = False,
    doubtful: bool = False,
    **options: Unpack[SelectionOptions],
) -> Iterator[Stream]:
    """Open a stream with a row for each job that has usage in the period or left the queue in it, by end time.

    The options shared with `usage` select the same jobs, and `slot_hours` counts only the time inside the period.
    `runs` gives a row for each run. `doubtful` selects only the jobs whose totals failed validation. With `ids`, the
    fact `runs` lists those jobs' runs, and the fact `periods` their hours in each interval of `every` (default: month).
    """
    validate_options(options, SelectionOptions)
    usage_filter = UsageFilter.from_options(options, JOB_DIMENSIONS)
    calendar_interval, max_rows = options.get("every"), options.get("top")
    job_ids = [] if ids is None else normalize_names(ids)
    if calendar_interval and not job_ids:
        raise CallError(f"--every {calendar_interval} requires job ids; for all jobs, use `userprio usage`")
    available_columns = RUN_REPORT_COLUMNS if runs else JOB_REPORT_COLUMNS
    sort_column = _resolve_sort_column(available_columns, options.get("sort"), max_rows)
    selected_columns = _resolve_selected_columns(available_columns, options.get("columns"))

    with open_report_context(options) as context, contextlib.ExitStack() as exit_stack:
        requested_period = context.resolve_period(options)
        query = JobQuery(
            context, usage_filter, requested_period, job_ids, has_row_per_run=runs, is_doubtful_only=doubtful
        )
        details = query.build_details(calendar_interval or "month")
        # If the caller leaves early, the generator's cursor must be closed before the connection.
        open_batches = exit_stack.enter_context(contextlib.closing(query.iter_row_batches()))
        row_batches = _iter_while_open(open_batches, context)
        if sort_column:
            row_batches = _sort_rows_descending(row_batches, sort_column, max_rows)
        if selected_columns:
            display_columns = [SHORT_ID_COLUMN, *selected_columns[1:]]
        else:
            required_keys = _list_required_column_keys(sort_column, doubtful)
            display_columns = select_job_display_columns(available_columns, required_keys, bool(context.site.rates))
        columns = selected_columns or available_columns
        get_summary_report = functools.cache(lambda: query.build_summary_report(columns, details, max_rows))
        stream = Stream(query.format_title(), columns, display_columns, row_batches, get_summary_report)
        is_table_requested = bool(runs or selected_columns or sort_column or doubtful)
        if details and not is_table_requested:
            stream = stream._replace(detail_lines=details.lines)
        yield stream


def _iter_while_open(row_batches: Iterator[Sequence[Row]], context: ReportContext) -> Iterator[Sequence[Row]]:
    """Yield `row_batches`. Raise `CallError` if they end because `context` is closed, as rows may then be missing."""
    yield from row_batches
    if context.connection.closed:
        raise CallError("the stream of jobs is closed; read its rows inside the `with` block")


def _list_required_column_keys(sort_column: Column | None, is_doubtful_only: bool) -> list[str]:
    """Return the keys of the columns that the options refer to. A table keeps these at any width."""
    required_keys = [sort_column.key] if sort_column else []
    if is_doubtful_only:
        required_keys.append("doubt")
    return required_keys


def _resolve_sort_column(columns: Sequence[Column], sort_key: str | None, max_rows: int | None) -> Column | None:
    """Return the column to sort by, if any. With `max_rows` but no `sort_key`, that is `slot_hours`."""
    if not (sort_key or max_rows):
        return None
    return select_columns_by_key("--sort", [sort_key or "slot_hours"], {column.key: column for column in columns})[0]


def _resolve_selected_columns(columns: Sequence[Column], selected_keys: StringListArgument) -> list[Column] | None:
    """Return the job id column followed by the columns of `selected_keys`, or None if none is selected."""
    if not selected_keys:
        return None
    column_keys = [JOB_ID_COLUMN.key, *split_name_list(selected_keys)]
    return select_columns_by_key("--columns", column_keys, {column.key: column for column in columns})


def _sort_rows_descending(
    row_batches: Iterable[Sequence[Row]], sort_column: Column, max_rows: int | None
) -> Iterator[Sequence[Row]]:
    """Yield one batch, sorted by `sort_column` with unknown values last. At most `max_rows` rows are kept in memory."""

    def get_sort_key(row: Row) -> tuple[object, ...]:
        return () if row[sort_column.key] is None else (row[sort_column.key],)

    rows = itertools.chain.from_iterable(row_batches)
    if max_rows:
        yield heapq.nlargest(max_rows, rows, key=get_sort_key)
    else:
        yield sorted(rows, key=get_sort_key, reverse=True)
