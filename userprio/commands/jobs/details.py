"""The detail view of a job: its runs, the accounts charged, and its slot hours in each calendar interval."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import numpy as np

from userprio.commands.jobs.rows import RUN_REPORT_COLUMNS, SPREAD_LABEL, JobRowBuilder, SegmentedJobs, SpanSplitter
from userprio.core.arrays import GroupBy, factorize_keys, take_rows
from userprio.core.groups import format_group_label
from userprio.core.jobs.records import JobRecords
from userprio.core.jobs.spans import MS_PER_HOUR, compute_spans
from userprio.core.periods import HOUR, Period, to_local_datetime
from userprio.core.report import Row
from userprio.core.text import format_count, format_decimal, format_duration, format_number
from userprio.query.context import ReportContext

_MESSAGE_BY_ACTIVE_STATUS = frozendict(
    running="It was running when last seen.", queued="It had not left the queue when last seen."
)
_MESSAGE_BY_FINAL_STATUS = frozendict(
    {"removed": "It was removed", "completed": "It completed", None: "It left the queue"}
)


class JobDetails:
    """Collects the details of jobs: `lines` for the terminal, and `run_rows` and `period_rows` for JSON."""

    def __init__(self, context: ReportContext, splitter: SpanSplitter, calendar_interval: str) -> None:
        self._context, self.splitter, self._calendar_interval = context, splitter, calendar_interval
        self._row_builder = JobRowBuilder(context, splitter.selector.key_index)
        self.run_rows: list[Row] = []
        self.period_rows: list[Row] = []
        self.lines: list[str] = []

    def add_records(self, records: JobRecords) -> None:
        """Append the details of the jobs in `records`."""
        intervals = self._build_intervals(records)
        jobs = self.splitter.split_spans(records, intervals)
        run_rows = [
            {column.key: run_row[column.key] for column in RUN_REPORT_COLUMNS}
            for run_row in self._row_builder.build_run_rows(jobs)
        ]
        period_rows = list(_iter_period_rows(self._context, jobs, intervals))
        for job_row in self._row_builder.build_job_rows(jobs):
            if self.lines:
                self.lines.append("")
            self.lines += _iter_detail_lines(
                job_row,
                _filter_rows_by_job(run_rows, job_row["job"]),
                _filter_rows_by_job(period_rows, job_row["job"]),
                self._context.site.currency,
            )
        self.run_rows += run_rows
        self.period_rows += period_rows

    def _build_intervals(self, records: JobRecords) -> list[Period]:
        """Return the consecutive calendar intervals that contain all usage of `records`."""
        job_usage, calendar = compute_spans(records), self._context.calendar
        job_period = Period(int(job_usage.start_time.min()), int(job_usage.end_time.max()) + 1)
        expanded_period = calendar.expand_period(job_period, self._calendar_interval)
        return calendar.split_period(expanded_period, self._calendar_interval)


def _filter_rows_by_job(rows: Sequence[Row], job_id: str) -> list[Row]:
    return [row for row in rows if row["job"] == job_id]


def _iter_period_rows(context: ReportContext, jobs: SegmentedJobs, intervals: Sequence[Period]) -> Iterator[Row]:
    """Yield a row with the slot hours of each of `jobs` in each of `intervals` in which it has usage."""
    segments = take_rows(jobs.segments, jobs.segments.slot_ms > 0)
    job_indices = jobs.spans.job_index[segments.span_index]
    start_times = [interval.start for interval in intervals]
    interval_indices = np.searchsorted(start_times, segments.interval_start_time, "right") - 1
    first_segment_indices, row_indices = factorize_keys(job_indices, interval_indices)
    final_records = take_rows(jobs.records, jobs.job_usage.final_record_index[job_indices[first_segment_indices]])
    job_ids = final_records.format_global_job_ids(context.id_lookup.schedd_names)
    slot_hours_by_row = GroupBy(row_indices, len(first_segment_indices)).sum(segments.slot_ms) / MS_PER_HOUR
    for job_id, interval_index, slot_hours in zip(
        job_ids, interval_indices[first_segment_indices].tolist(), slot_hours_by_row.tolist(), strict=True
    ):
        interval = intervals[interval_index]
        yield {
            "job": job_id,
            "period": context.format_period_name(interval),
            "start": to_local_datetime(interval.start, context.zone),
            "end": to_local_datetime(interval.end, context.zone),
            "slot_hours": slot_hours,
        }


def _iter_detail_lines(
    job_row: Row, run_rows: Sequence[Row], period_rows: Sequence[Row], currency: str
) -> Iterator[str]:
    """Yield the lines that describe one job."""
    yield f"Job {job_row['job']}"
    if job_row["submitted"]:
        yield f"  {_format_submission(job_row)}"
    yield from (f"  {_format_run(run_row)}" for run_row in run_rows)
    if not run_rows and not job_row["slot_hours"]:
        yield f"  It used no time, and counts for {_format_account(job_row)}."
    yield f"  {_format_outcome(job_row)}"
    if job_row["doubt"]:
        yield f"  It is doubtful, as {job_row['doubt']}, and so is charged only for its known runs."
    charge_text = f"  It is charged {format_number(job_row['slot_hours'])} slot hours"
    if job_row["cost"] is not None:
        charge_text += f", which cost {format_decimal(job_row['cost'])} {currency}".rstrip()
    yield f"{charge_text}:" if period_rows else f"{charge_text}."
    yield from (f"    {format_number(row['slot_hours'])} in {row['period']}" for row in period_rows)


def _format_submission(job_row: Row) -> str:
    submission_text = f"It was submitted at {_format_datetime(job_row['submitted'])}"
    if job_row["wait_hours"] is None:
        return f"{submission_text}."
    return f"{submission_text}, and waited {format_duration(job_row['wait_hours'] * HOUR)}."


def _format_datetime(local_time: datetime) -> str:
    return f"{local_time:%Y-%m-%d %H:%M:%S}"


def _format_account(row: Row) -> str:
    return f"{row['submitter']} in {format_group_label(row['group'])}"


def _format_run(run_row: Row) -> str:
    period_text = f"from {_format_datetime(run_row['started'])} to {_format_datetime(run_row['ended'])}"
    charge_text = f"{format_number(run_row['slot_hours'])} slot hours, paid by {_format_account(run_row)}"
    if run_row["placed"] == SPREAD_LABEL:
        return f"Runs with no record of their own are spread {period_text}: {charge_text}."
    resource_texts = [
        format_count(round(run_row[key]), noun) for key, noun in (("cores", "core"), ("gpus", "GPU")) if run_row[key]
    ]
    if not resource_texts:
        return f"It ran {period_text}: {charge_text}."
    return f"It ran {period_text} on {' and '.join(resource_texts)}: {charge_text}."


def _format_outcome(job_row: Row) -> str:
    status = job_row["status"]
    if status in _MESSAGE_BY_ACTIVE_STATUS:
        return _MESSAGE_BY_ACTIVE_STATUS[status]
    end_time_text = _format_datetime(job_row["ended"])
    if status != "failed":
        return f"{_MESSAGE_BY_FINAL_STATUS[status]} at {end_time_text}."
    if job_row["signal"]:
        return f"It failed at {end_time_text}, with signal {job_row['signal']}."
    return f"It failed at {end_time_text}, with exit code {job_row['exit_code']}."
