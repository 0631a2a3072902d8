"""Builds a row for each job or run from its segments: its usage spans, split at time boundaries and priced."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np

from userprio.core.arrays import (
    Floats,
    GroupBy,
    Ints,
    Mask,
    concat_tables,
    is_known,
    is_unknown,
    keep_where,
    take_items,
    take_rows,
)
from userprio.core.group_mapping import AppliedMove, BillingInterval, GroupMapping
from userprio.core.groups import NO_GROUP_LABEL
from userprio.core.jobs.accounts import DoubtReason
from userprio.core.jobs.buckets import (
    clip_spans,
    compute_wait_seconds,
    find_span_bucket_pairs,
    split_by_config_interval,
)
from userprio.core.jobs.records import JobRecords, JobStatus, RecordKind
from userprio.core.jobs.spans import MS_PER_HOUR, JobUsage, UsageSpans, UsageTotals, compute_spans
from userprio.core.periods import HOUR, Period, to_local_datetime
from userprio.core.report import Column, ColumnarRows
from userprio.query.aggregation import GroupKeyIndex
from userprio.query.context import ReportContext, merge_billing_trees
from userprio.query.filters import FLOCKED_OUT, UsageFilter, UsageSelector
from userprio.query.metrics import DerivedTotals
from userprio.query.usage_reader import compute_reported_usage
from userprio.store.aggregates import fill_span_attributes

JOB_DIMENSIONS = ("group", "submitter")
SPREAD_LABEL = "spread"
"""The value of the column `placed` for time that is not attributed to a known run."""

JOB_ID_COLUMN = Column("job", "Job")
SHORT_ID_COLUMN = Column("id", "Job")
"""The job id for display: without the timestamp, and without the schedd name if there is only one schedd."""

_IDENTITY_COLUMNS = [
    JOB_ID_COLUMN,
    Column("submitter", "Submitter"),
    Column("group", "Group", root_label=NO_GROUP_LABEL),
]
_TIME_COLUMNS = [Column("started", "Started"), Column("ended", "Ended")]
_RESOURCE_COLUMNS = [Column("cores", "Cores", ",.10g"), Column("gpus", "GPUs", ",.10g")]
_CHARGE_COLUMNS = [Column("slot_hours", "Slot h", ",.2f"), Column("cost", "Cost", ",.2f")]
JOB_REPORT_COLUMNS = [
    *_IDENTITY_COLUMNS,
    Column("status", "Status"),
    Column("exit_code", "Exit", "d"),
    Column("submitted", "Submitted"),
    *_TIME_COLUMNS,
    Column("runs", "Runs", ",d"),
    *_RESOURCE_COLUMNS,
    Column("wait_hours", "Wait h", ",.2f"),
    *_CHARGE_COLUMNS,
    Column("doubt", "Doubt"),
    Column("signal", "Signal", "d"),
    Column("requested_memory_mb", "Asked MB", ",.0f"),
    Column("peak_memory_mb", "Peak MB", ",.0f"),
]
RUN_REPORT_COLUMNS = [
    *_IDENTITY_COLUMNS,
    *_TIME_COLUMNS,
    *_RESOURCE_COLUMNS,
    *_CHARGE_COLUMNS,
    Column("placed", "Placed"),
]

_OPTIONAL_COLUMN_KEYS = (
    *("submitter", "cost", "started", "status", "ended", "placed", "cores", "wait_hours", "runs", "gpus", "group"),
    *("submitted", "exit_code", "doubt"),
)
"""A table that is too wide drops these columns starting from the last key, regardless of their order in the table."""

type _ColumnValues = dict[str, Floats | Sequence[object]]


class SpanSegments(NamedTuple):
    """The segments of spans that pass the filter. Each is within one billing interval and one calendar interval."""

    span_index: Ints
    interval_start_time: Ints
    """The start of the interval to which the segment is clipped."""
    key_id: Ints
    slot_ms: Floats
    cost: Floats
    has_usage: Mask
    is_priced: Mask
    """Whether the segment has usage for which a rate was effective."""


class SegmentedJobs(NamedTuple):
    """A batch of jobs, with their spans and segments."""

    records: JobRecords
    job_usage: JobUsage
    spans: UsageSpans
    segments: SpanSegments


class _SpanOverlaps(NamedTuple):
    """Pairs of an interval between two consecutive boundaries and a span that overlaps it."""

    interval_index: Ints
    span_index: Ints


_EMPTY_INTS, _EMPTY_FLOATS, _EMPTY_MASK = np.empty(0, np.int64), np.empty(0), np.empty(0, bool)
_EMPTY_SEGMENTS = SpanSegments(
    _EMPTY_INTS, _EMPTY_INTS, _EMPTY_INTS, _EMPTY_FLOATS, _EMPTY_FLOATS, _EMPTY_MASK, _EMPTY_MASK
)


class SpanSplitter:
    """Computes the segments of jobs that lie within `period` and pass `usage_filter`."""

    def __init__(
        self,
        context: ReportContext,
        usage_filter: UsageFilter,
        billing_intervals: Sequence[BillingInterval],
        period: Period,
    ) -> None:
        self.selector = UsageSelector(usage_filter, merge_billing_trees(billing_intervals), context.id_lookup)
        self.flocked_slot_ms = 0.0
        """The accumulated slot time that is excluded only because it ran in another pool."""
        self._id_lookup, self._billing_intervals, self._period = context.id_lookup, billing_intervals, period
        self._used_accounts: set[tuple[GroupMapping, int]] = set()
        """The id of each account with usage in the segments so far, with the mapping of that time."""

    def find_applied_moves(self) -> set[AppliedMove]:
        """Return the moves that changed the group of any usage in the segments so far."""
        return {
            applied_move
            for group_mapping, account_id in self._used_accounts
            for applied_move in group_mapping.list_applied_moves(self._id_lookup.get_account(account_id))
        }

    def split_spans(self, records: JobRecords, calendar_intervals: Sequence[Period] = ()) -> SegmentedJobs:
        """Return the segments of `records`, split at the start of each billing interval and `calendar_intervals`."""
        job_usage = compute_spans(records)
        spans = fill_span_attributes(job_usage.spans, self._id_lookup)
        split_times = [interval.start for interval in calendar_intervals]
        split_times += [billing_interval.period.start for billing_interval in self._billing_intervals[1:]]
        boundaries = np.unique(np.clip([*self._period, *split_times], *self._period))
        span_indices, interval_indices = find_span_bucket_pairs(spans, boundaries)
        sorted_overlaps = take_rows(
            _SpanOverlaps(interval_indices, span_indices), np.argsort(interval_indices, kind="stable")
        )
        segment_tables = [
            self._select_segments(spans, overlaps, boundaries, billing_interval)
            for billing_interval, overlaps in split_by_config_interval(
                [sorted_overlaps], boundaries, self._billing_intervals
            )
        ]
        return SegmentedJobs(records, job_usage, spans, concat_tables([_EMPTY_SEGMENTS, *segment_tables]))

    def _select_segments(
        self, spans: UsageSpans, overlaps: _SpanOverlaps, boundaries: Ints, billing_interval: BillingInterval
    ) -> SpanSegments:
        """Return the segments for those of `overlaps` that pass the filter, priced by `billing_interval`."""
        group_mapping = billing_interval.group_mapping
        start_times, end_times = boundaries[overlaps.interval_index], boundaries[overlaps.interval_index + 1]
        usage = clip_spans(spans, overlaps.span_index, start_times.astype(float), end_times.astype(float))
        key_ids = self.selector.compute_key_ids(group_mapping, usage.account_id, usage.attribute_set_id)
        charged_ms = getattr(usage.totals, group_mapping.config.charged_field)
        self.flocked_slot_ms += charged_ms[key_ids == FLOCKED_OUT].sum()

        has_usage = (usage.totals.wall_ms > 0) | (usage.totals.slot_ms > 0)
        selected_indices = np.flatnonzero((key_ids >= 0) & (has_usage | (usage.totals.job_count > 0)))
        usage = take_rows(usage, selected_indices)
        used_account_ids = set(usage.account_id[has_usage[selected_indices]].tolist())
        self._used_accounts.update((group_mapping, account_id) for account_id in used_account_ids)
        reported_usage = compute_reported_usage(
            usage.totals, billing_interval, self.selector, usage.account_id, usage.attribute_set_id
        )
        totals_by_field = dict(zip((*UsageTotals._fields, *DerivedTotals._fields), reported_usage, strict=True))
        return SpanSegments(
            span_index=overlaps.span_index[selected_indices],
            interval_start_time=start_times[selected_indices],
            key_id=key_ids[selected_indices],
            slot_ms=_replace_none_with_zeros(totals_by_field["slot_ms"], len(selected_indices)),
            cost=_replace_none_with_zeros(totals_by_field["cost"], len(selected_indices)),
            has_usage=has_usage[selected_indices],
            is_priced=has_usage[selected_indices] & (billing_interval.rate is not None),
        )


def _replace_none_with_zeros(column: Floats | None, row_count: int) -> Floats:
    return np.zeros(row_count) if column is None else column


def select_job_display_columns(
    columns: Sequence[Column], required_keys: Collection[str], has_rates: bool
) -> list[Column]:
    """Return those of `columns` that a table displays. `slot_hours` and `required_keys` are never dropped."""
    display_columns = [SHORT_ID_COLUMN]
    for column in columns:
        is_always_empty = column.key == "cost" and not has_rates
        if column != JOB_ID_COLUMN and column.key in ("slot_hours", *required_keys):
            display_columns.append(column)
        elif column.key in _OPTIONAL_COLUMN_KEYS and not is_always_empty:
            drop_priority = _OPTIONAL_COLUMN_KEYS.index(column.key)
            display_columns.append(column._replace(drop_group=column.key, drop_priority=drop_priority))
    return display_columns


class JobRowBuilder:
    """Builds the rows of one report, batch by batch, and accumulates their total."""

    def __init__(self, context: ReportContext, key_index: GroupKeyIndex, *, is_doubtful_only: bool = False) -> None:
        self._context, self._key_index, self._is_doubtful_only = context, key_index, is_doubtful_only
        self.row_count = 0
        self.has_incomplete_records = False
        self._slot_ms = self._cost = 0.0
        self._has_usage = self._has_priced_usage = False

    def compute_total(self) -> dict[str, float | None]:
        """Return the slot hours and the cost of all rows built. The cost is None if no rate applies to the usage."""
        cost = None
        if self._context.site.rates and (self._has_priced_usage or not self._has_usage):
            cost = self._cost
        return {"slot_hours": self._slot_ms / MS_PER_HOUR, "cost": cost}

    def build_job_rows(self, jobs: SegmentedJobs) -> ColumnarRows:
        """Return a row for each of `jobs` that has a segment."""
        segments, spans, job_usage = jobs.segments, jobs.spans, jobs.job_usage
        if self._is_doubtful_only:
            segments = take_rows(segments, _compute_doubtful_mask(jobs))
        job_indices, charge_columns = self._compute_charges(segments, spans.job_index[segments.span_index])
        final_records = take_rows(jobs.records, job_usage.final_record_index[job_indices])
        self.has_incomplete_records |= bool(is_unknown(final_records.job_status).any())
        known_run_counts = GroupBy(spans.job_index, len(job_usage.final_record_index)).sum(spans.is_run)[job_indices]
        doubt_descriptions = [None, *(reason.description for reason in DoubtReason)]
        exit_codes = final_records.exit_code  # A signal is stored as its negated number.
        has_left_queue = final_records.kind == RecordKind.HISTORY
        job_columns: _ColumnValues = {
            "status": _compute_job_statuses(final_records),
            "exit_code": keep_where(exit_codes, exit_codes >= 0),
            "signal": keep_where(-exit_codes, exit_codes < 0),
            "submitted": self._to_datetimes(final_records.submit_time),
            "started": self._to_datetimes(np.fmin(final_records.first_start_time, final_records.current_start_time)),
            "ended": self._to_datetimes(keep_where(final_records.record_time, has_left_queue)),
            "runs": keep_where(np.fmax(final_records.run_count, known_run_counts), is_known(final_records.job_status)),
            "wait_hours": compute_wait_seconds(final_records) / HOUR,
            "doubt": take_items(doubt_descriptions, np.nan_to_num(job_usage.doubt_reason[job_indices]).astype(int)),
            "requested_memory_mb": final_records.requested_memory_mb,
            "peak_memory_mb": final_records.peak_memory_mb,
        }
        record_columns = self._build_id_and_resource_columns(final_records)
        return ColumnarRows([*JOB_REPORT_COLUMNS, SHORT_ID_COLUMN], record_columns | charge_columns | job_columns)

    def build_run_rows(self, jobs: SegmentedJobs) -> ColumnarRows:
        """Return a row for each run of `jobs`. Unattributed time has rows too, so the rows sum to the job's total.

        A run is split where a move or a configuration changes its group, so the rows also sum to each group's total.
        """
        is_selected = jobs.segments.has_usage
        if self._is_doubtful_only:
            is_selected = is_selected & _compute_doubtful_mask(jobs)
        segments = take_rows(jobs.segments, is_selected)
        span_order = np.lexsort((jobs.spans.start_time, jobs.spans.job_index))
        rank_by_span = np.argsort(span_order)
        segments = take_rows(segments, np.lexsort((segments.interval_start_time, rank_by_span[segments.span_index])))
        is_span_start = np.diff(segments.span_index, prepend=-1) != 0
        is_row_start = is_span_start | (np.diff(segments.key_id, prepend=-1) != 0)
        _, charge_columns = self._compute_charges(segments, np.cumsum(is_row_start))
        spans = take_rows(jobs.spans, segments.span_index[is_row_start])
        is_continuation, split_times = ~is_span_start[is_row_start], segments.interval_start_time[is_row_start]
        start_times = np.where(is_continuation, split_times, spans.start_time)
        is_continued = np.roll(is_continuation, -1)
        end_times = np.where(is_continued, np.roll(split_times, -1), spans.end_time)
        run_columns: _ColumnValues = {
            "started": self._to_datetimes(start_times),
            "ended": self._to_datetimes(end_times),
            "placed": _classify_spans(spans._replace(is_running=spans.is_running & ~is_continued)),
        }
        record_columns = self._build_id_and_resource_columns(take_rows(jobs.records, spans.account_record_index))
        return ColumnarRows([*RUN_REPORT_COLUMNS, SHORT_ID_COLUMN], record_columns | charge_columns | run_columns)

    def _build_id_and_resource_columns(self, records: JobRecords) -> _ColumnValues:
        global_ids = records.format_global_job_ids(self._context.id_lookup.schedd_names)
        short_ids = [global_id.rpartition("#")[0] for global_id in global_ids]
        if len(self._context.id_lookup.schedds) == 1:
            short_ids = [short_id.rpartition("#")[2] for short_id in short_ids]
        return {
            JOB_ID_COLUMN.key: global_ids,
            SHORT_ID_COLUMN.key: short_ids,
            "cores": records.core_count * records.node_count,
            "gpus": records.gpu_count * records.node_count,
        }

    def _compute_charges(self, segments: SpanSegments, row_id_by_segment: Ints) -> tuple[Ints, _ColumnValues]:
        """Sum `segments` by `row_id_by_segment`, and add them to the total.

        Return the sorted distinct row ids, and the columns of slot hours, cost, group and submitter. A row has the
        group and submitter of its largest segment.
        """
        row_ids, row_indices = np.unique(row_id_by_segment, return_inverse=True)
        group_by_row = GroupBy(row_indices, len(row_ids))
        has_cost = (group_by_row.sum(segments.is_priced) > 0) | (group_by_row.sum(segments.has_usage) == 0)
        charge_columns: _ColumnValues = {
            "slot_hours": group_by_row.sum(segments.slot_ms) / MS_PER_HOUR,
            "cost": keep_where(group_by_row.sum(segments.cost), has_cost & bool(self._context.site.rates)),
        }
        dominant_key_ids = segments.key_id[group_by_row.argmax(segments.slot_ms)]
        for dimension_index, dimension in enumerate(JOB_DIMENSIONS):
            labels = [group_key[dimension_index][1] for group_key in self._key_index.keys]
            charge_columns[dimension] = take_items(labels, dominant_key_ids)
        self._add_to_total(segments, len(row_ids))
        return row_ids, charge_columns

    def _add_to_total(self, segments: SpanSegments, row_count: int) -> None:
        self.row_count += row_count
        self._slot_ms += float(segments.slot_ms.sum())
        self._cost += float(segments.cost.sum())
        self._has_usage |= bool(segments.has_usage.any())
        self._has_priced_usage |= bool(segments.is_priced.any())

    def _to_datetimes(self, timestamps: Floats) -> list[object]:
        """Return `timestamps` as local datetimes, with None for NaN or 0. Each distinct value is converted once."""
        unique_timestamps, inverse_indices = np.unique(np.nan_to_num(timestamps), return_inverse=True)
        return take_items(list(map(self._to_datetime, unique_timestamps.tolist())), inverse_indices)

    def _to_datetime(self, timestamp: float) -> datetime | None:
        return to_local_datetime(timestamp, self._context.zone) if timestamp else None


def _compute_doubtful_mask(jobs: SegmentedJobs) -> Mask:
    """Return which segments of `jobs` belong to a doubtful job."""
    return is_known(jobs.job_usage.doubt_reason[jobs.spans.job_index[jobs.segments.span_index]])


def _select_first_match(mask_by_label: Mapping[str | None, Mask], default_label: str) -> list[object]:
    """Return for each row the first label whose mask is true, or else `default_label`."""
    label_indices = np.select(list(mask_by_label.values()), list(range(len(mask_by_label))), len(mask_by_label))
    return take_items([*mask_by_label, default_label], label_indices)


def _classify_spans(spans: UsageSpans) -> list[object]:
    """Return the value of the column `placed` for each of `spans`."""
    return _select_first_match({"still running": spans.is_running, "exactly": spans.is_run}, SPREAD_LABEL)


def _compute_job_statuses(final_records: JobRecords) -> list[object]:
    """Return the value of the column `status` for each of `final_records`."""
    mask_by_status = {
        "running": final_records.kind == RecordKind.RUNNING,
        # An epoch record shows that a run has ended, but not that the job has left the queue.
        "queued": final_records.kind != RecordKind.HISTORY,
        None: is_unknown(final_records.job_status),
        "removed": final_records.job_status != JobStatus.COMPLETED,
        "failed": is_known(final_records.exit_code) & (final_records.exit_code != 0),
    }
    return _select_first_match(mask_by_status, "completed")
