"""Loading of a period's usage into a `UsageBreakdown`, from the jobs, the accountant's counters, or both."""

import enum
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from userprio.core.arrays import Floats, Ints, concat_tables, find_unique, take_rows
from userprio.core.errors import NoDataError
from userprio.core.group_mapping import BillingInterval
from userprio.core.groups import GroupTree
from userprio.core.jobs.accounts import Account
from userprio.core.jobs.buckets import split_by_config_interval
from userprio.core.jobs.costs import compute_cost
from userprio.core.jobs.spans import MS_PER_HOUR, UsageTotals
from userprio.core.periods import MAX_TIMESTAMP, Period, merge_periods
from userprio.core.text import format_number
from userprio.query.aggregation import GroupedUsage, UsageBreakdown, UsageCube
from userprio.query.context import (
    NO_JOBS_MESSAGE,
    EmptyDatabaseError,
    ReportContext,
    merge_billing_trees,
    resolve_open_bounds,
)
from userprio.query.filters import FLOCKED_OUT, UsageFilter, UsageSelector, list_displayed_groups
from userprio.query.metrics import build_derived_columns
from userprio.query.wait_statistics import EMPTY_KEYED_WAITS, KeyedWaits
from userprio.store.usage import iter_usage_between, iter_waits_between, load_usage_period
lazy from userprio.query.accountant_usage import AccountantUsageSource
lazy from userprio.query.assumptions import build_grouping_assumption_notes
lazy from userprio.query.comparison import (
    Comparability,
    Comparison,
    ComparisonKind,
    assess_comparability,
    build_comparison,
    compute_overlap_seconds,
)
lazy from userprio.query.coverage_notes import (
    build_coverage_notes,
    build_coverage_warnings,
    build_flocking_notes,
    format_no_data_message,
)
lazy from userprio.query.move_notes import build_move_notes
lazy from userprio.query.site_checks import load_accountant_accounts


class UsageSource(enum.StrEnum):
    """The values of `usage --source`."""

    JOBS = "jobs"
    ACCOUNTANT = "accountant"
    BOTH = "both"


class UsageResult(NamedTuple):
    """The usage that `UsageReader` loaded for one report."""

    report_period: Period
    intervals: list[Period]
    """The period that each interval actually covers. The earlier periods of `comparisons` come first."""
    breakdown: UsageBreakdown
    group_names_by_interval: list[list[str]]
    """The displayed groups that existed in each interval. Each has a row even if it has no usage."""
    comparisons: Sequence[Comparison]
    """One for each interval of `report_period`, or none."""
    comparability: Comparability
    """An element for each of `comparisons`, and a last one for their total."""
    stored_period: Period
    notes: list[str]
    warnings: list[str]


class JobUsageSource:
    """Loads usage and waits from the stored jobs. `UsageReader` describes the arguments."""

    def __init__(
        self,
        context: ReportContext,
        is_slot_time_only: bool = False,
        account_ids: Sequence[int] | None = None,
        stored_period: Period | None = None,
    ) -> None:
        self._context, self._flocked_slot_ms = context, 0.0
        self._selected_fields = ("slot_ms", "wall_ms") if is_slot_time_only else UsageTotals._fields
        self._account_ids = account_ids
        self.stored_period = stored_period or self._load_stored_period()

    def _load_stored_period(self) -> Period:
        usage_period = load_usage_period(self._context.connection)
        if usage_period is None:
            raise EmptyDatabaseError(NO_JOBS_MESSAGE)
        coverage = self._context.coverage
        return Period(
            min(coverage.covered_period.start, usage_period.start), max(coverage.latest_data_time, usage_period.end) + 1
        )

    def iter_usage(
        self, boundaries: Ints, billing_intervals: Sequence[BillingInterval], selector: UsageSelector
    ) -> Iterator[GroupedUsage]:
        """Yield the usage between consecutive `boundaries` in batches. Each billing change must be a boundary."""
        batches = iter_usage_between(
            self._context.id_lookup,
            self._extend_outer_boundaries(boundaries),
            self._selected_fields,
            selector.evaluator.required_attributes,
            self._account_ids,
        )
        for billing_interval, batch in split_by_config_interval(batches, boundaries, billing_intervals):
            group_mapping = billing_interval.group_mapping
            key_ids = selector.compute_key_ids(group_mapping, batch.account_id, batch.attribute_set_id)
            if key_ids.min() < 0:
                charged_ms = getattr(batch.totals, group_mapping.config.charged_field)
                self._flocked_slot_ms += charged_ms[key_ids == FLOCKED_OUT].sum()
                batch, key_ids = take_rows(batch, key_ids >= 0), key_ids[key_ids >= 0]
            columns = compute_reported_usage(
                batch.totals, billing_interval, selector, batch.account_id, batch.attribute_set_id
            )
            yield GroupedUsage.from_columns(batch.bucket.astype(np.int64), key_ids, columns)

    def load_waits(
        self, boundaries: Ints, billing_intervals: Sequence[BillingInterval], selector: UsageSelector
    ) -> KeyedWaits:
        """Return the waits of the jobs that first started between each pair of consecutive `boundaries`."""
        extended_boundaries = self._extend_outer_boundaries(boundaries)
        batches = list(
            iter_waits_between(self._context.id_lookup, extended_boundaries, selector.evaluator.required_attributes)
        )
        no_waits = EMPTY_KEYED_WAITS.wait_seconds
        tables = [EMPTY_KEYED_WAITS]
        wait_group_batches = (batch.wait_groups for batch in batches)
        for billing_interval, wait_groups in split_by_config_interval(
            wait_group_batches, boundaries, billing_intervals
        ):
            key_ids = selector.compute_key_ids(
                billing_interval.group_mapping, wait_groups.account_id, wait_groups.attribute_set_id
            )
            interval_indices = wait_groups.interval_index.astype(np.int64)
            tables.append(KeyedWaits(interval_indices, key_ids, wait_groups.job_count.astype(np.int64), no_waits))
        wait_seconds = np.concatenate([no_waits, *(batch.wait_seconds for batch in batches)])
        return concat_tables(tables)._replace(wait_seconds=wait_seconds)

    def build_notes_and_warnings(self, period: Period) -> tuple[list[str], list[str]]:
        """Return the notes and the warnings for `period`. Call this after `iter_usage`."""
        coverage, zone = self._context.coverage, self._context.zone
        notes = build_coverage_notes(coverage, period, zone) + build_flocking_notes(self._flocked_slot_ms / MS_PER_HOUR)
        return notes, build_coverage_warnings(coverage, period, zone)

    def _extend_outer_boundaries(self, boundaries: Ints) -> Ints:
        """Move the `boundaries` outside `stored_period` to the limits of time, where they split no aggregate bucket."""
        start_time, end_time = self.stored_period
        return np.where(boundaries <= start_time, 0, np.where(boundaries >= end_time, MAX_TIMESTAMP, boundaries))


class UsageReader:
    """Loads the usage that a `UsageFilter` selects.

    `source` is a value of `UsageSource`. With `is_slot_time_only`, all totals except slot time and wall time are 0,
    which is several times faster. `account_ids` limits the jobs' usage, but not their waits, to those accounts.
    `stored_period` replaces the period of the stored jobs and coverage, which is then not loaded.
    """

    def __init__(
        self,
        context: ReportContext,
        usage_filter: UsageFilter,
        source: str = UsageSource.JOBS,
        is_slot_time_only: bool = False,
        *,
        account_ids: Sequence[int] | None = None,
        stored_period: Period | None = None,
    ) -> None:
        self._context, self._usage_filter = context, usage_filter
        self._job_source = (
            None
            if source == UsageSource.ACCOUNTANT
            else JobUsageSource(context, is_slot_time_only, account_ids, stored_period)
        )
        self._accountant_source = None if source == UsageSource.JOBS else AccountantUsageSource(context)
        self._sources: list[JobUsageSource | AccountantUsageSource] = [
            usage_source for usage_source in (self._accountant_source, self._job_source) if usage_source
        ]
        self.stored_period = self._sources[0].stored_period

    def load_period(
        self,
        requested_period: Period,
        every: str | None,
        comparison_kind: ComparisonKind | None,
        should_load_waits: bool,
    ) -> UsageResult:
        """Return the usage of `requested_period`, split into the calendar intervals of `every`.

        An omitted bound is that of `stored_period`. Raise `NoDataError` if the two periods do not overlap.
        """
        calendar = self._context.calendar
        report_period = resolve_open_bounds(requested_period, self.stored_period)
        if not self._has_stored_data(report_period):
            raise NoDataError(format_no_data_message(self.stored_period, calendar.zone))
        intervals = [
            interval
            for interval in calendar.split_period(report_period, every)
            if self._has_stored_data(self._round_to_snapshots(interval))
        ]
        comparisons = self.build_comparisons(intervals, comparison_kind, every) if comparison_kind else []
        return self.load_intervals(report_period, intervals, comparisons, should_load_waits)

    def build_comparisons(
        self, intervals: Sequence[Period], kind: ComparisonKind, every: str | None = None
    ) -> list[Comparison]:
        """Return the comparison of each of `intervals`, which are those of `every`, with its earlier period."""
        data_period = self.stored_period if self._accountant_source else self._context.data_period
        return [
            build_comparison(self._context.calendar, interval, data_period.end, kind, every) for interval in intervals
        ]

    def assess_comparisons(self, comparisons: Sequence[Comparison]) -> Comparability:
        """Return which of `comparisons` have enough data on both sides, in every source."""
        periods = [period for entry in comparisons for period in (entry.current_period, entry.earlier_period)]
        missing_seconds = np.zeros(len(periods))
        if self._job_source and comparisons:
            before_data = Period(0, self.stored_period.start)
            missing_periods = merge_periods([before_data, *self._context.coverage.find_pool_missing_periods()])
            missing_seconds = compute_overlap_seconds(periods, missing_periods)
        if self._accountant_source:
            rounding_seconds = [
                abs(period.duration_seconds - self._round_to_snapshots(period).duration_seconds) for period in periods
            ]
            missing_seconds = np.maximum(missing_seconds, rounding_seconds)
        return assess_comparability(comparisons, self.stored_period, missing_seconds.reshape(-1, 2))

    def load_intervals(
        self,
        report_period: Period,
        intervals: Sequence[Period],
        comparisons: Sequence[Comparison] = (),
        should_load_waits: bool = False,
    ) -> UsageResult:
        """Return the usage of consecutive `intervals`. The earlier periods of `comparisons` are loaded too."""
        usage_filter, comparison_offset = self._usage_filter, len(comparisons)
        intervals = [*(comparison.earlier_period for comparison in comparisons), *intervals]
        rounded_intervals = list(map(self._round_to_snapshots, intervals))
        billing_intervals = self._build_billing_intervals(report_period, rounded_intervals)
        tree = merge_billing_trees(billing_intervals)
        selector = UsageSelector(usage_filter, tree, self._context.id_lookup)
        selector.validate_users(billing_intervals, self._load_accountant_submitters())
        cube = self.load_cube(rounded_intervals, billing_intervals, selector, should_load_waits)

        start_time = min([report_period.start, *(interval.start for interval in intervals[comparison_offset:])])
        notes, warnings = self._build_notes_and_warnings(Period(start_time, report_period.end), selector)
        if self._job_source:
            for period in merge_periods(intervals[:comparison_offset]):
                warnings += build_coverage_warnings(self._context.coverage, period, self._context.zone)
        return UsageResult(
            report_period,
            rounded_intervals,
            UsageBreakdown(usage_filter.dimensions, cube, selector.key_index, tree, len(intervals), comparison_offset),
            _list_groups_by_interval(tree, usage_filter, intervals, billing_intervals, comparison_offset),
            comparisons=comparisons,
            comparability=self.assess_comparisons(comparisons),
            stored_period=self.stored_period,
            notes=notes,
            warnings=list(dict.fromkeys(warnings)),
        )

    def _has_stored_data(self, period: Period) -> bool:
        return bool(period.intersect(self.stored_period).duration_seconds)

    def _round_to_snapshots(self, period: Period) -> Period:
        return self._accountant_source.round_to_snapshots(period) if self._accountant_source else period

    def _build_billing_intervals(self, report_period: Period, intervals: list[Period]) -> list[BillingInterval]:
        """Return the billing intervals of the stored part of `intervals`, or else the one at their start."""
        period = Period(min(intervals).start, intervals[-1].end) if intervals else report_period
        if self._has_stored_data(period):
            return self._context.build_billing_intervals(period.intersect(self.stored_period))
        return self._context.build_billing_intervals(Period(period.start, period.start + 1))

    def _load_accountant_submitters(self) -> list[Account]:
        if self._accountant_source and self._usage_filter.user_names:
            return load_accountant_accounts(self._context.negotiator)
        return []

    def _build_notes_and_warnings(self, period: Period, selector: UsageSelector) -> tuple[list[str], list[str]]:
        notes, warnings = list[str](), list[str]()
        for source in self._sources:
            source_notes, source_warnings = source.build_notes_and_warnings(self._round_to_snapshots(period))
            notes += source_notes
            warnings += source_warnings
        applied_moves = set(self._accountant_source.applied_moves if self._accountant_source else ())
        if self._job_source:
            applied_moves |= self._context.find_applied_moves(period, self._usage_filter.is_uncharged)
        notes += build_move_notes(self._context.site.moves, applied_moves, self._usage_filter.group_names)
        notes += build_grouping_assumption_notes(self._context, max(period.start, self.stored_period.start))
        warnings += selector.evaluator.build_warnings()
        warnings += build_scale_warnings(selector)
        warnings += self._context.build_site_warnings()
        return notes, warnings

    def load_cube(
        self,
        intervals: list[Period],
        billing_intervals: list[BillingInterval],
        selector: UsageSelector,
        should_load_waits: bool,
    ) -> UsageCube:
        """Load `intervals`, which may overlap, into a cube. Each subperiod between two boundaries is loaded once."""
        billing_start_times = [interval.period.start for interval in billing_intervals[1:]]
        all_boundaries = find_unique(np.array([*itertools.chain(*intervals), *billing_start_times]))
        batches, wait_tables = list[GroupedUsage](), list[KeyedWaits]()
        for period in filter(self._has_stored_data, merge_periods(intervals)):
            boundaries = all_boundaries[(period.start <= all_boundaries) & (all_boundaries <= period.end)]
            subperiod_batches, waits = self._load_subperiods(boundaries, billing_intervals, selector, should_load_waits)
            for interval_by_subperiod in _map_subperiods_to_intervals(boundaries[:-1], intervals):
                batches += (_assign_usage_intervals(batch, interval_by_subperiod) for batch in subperiod_batches)
                wait_tables.append(_assign_wait_intervals(waits, interval_by_subperiod))
        return UsageCube(
            batches, wait_tables[0] if len(wait_tables) == 1 else concat_tables([EMPTY_KEYED_WAITS, *wait_tables])
        )

    def _load_subperiods(
        self,
        boundaries: Ints,
        billing_intervals: list[BillingInterval],
        selector: UsageSelector,
        should_load_waits: bool,
    ) -> tuple[list[GroupedUsage], KeyedWaits]:
        """Return the usage and the waits of every source between consecutive `boundaries`."""
        batches, waits = list[GroupedUsage](), EMPTY_KEYED_WAITS
        if self._job_source:
            batches += self._job_source.iter_usage(boundaries, billing_intervals, selector)
        if self._job_source and should_load_waits:
            waits = self._job_source.load_waits(boundaries, billing_intervals, selector)
        if self._accountant_source:
            batches += self._accountant_source.iter_usage(
                boundaries, billing_intervals, selector, has_job_source=self._job_source is not None
            )
        return batches, waits


def _map_subperiods_to_intervals(start_times: Ints, intervals: Sequence[Period]) -> Iterator[Ints]:
    """Yield arrays with the index of an interval that contains each of the sorted `start_times`, or -1.

    Overlapping `intervals` are in different arrays, and each interval is in only one.
    """
    bounds = np.reshape(intervals, (-1, 2))
    remaining_ranges = [
        (interval_index, start_index, end_index)
        for interval_index, (start_index, end_index) in enumerate(start_times.searchsorted(bounds).tolist())
        if start_index < end_index
    ]
    while remaining_ranges:
        interval_indices, previous_end_index, overlapping_ranges = np.full(len(start_times), -1), 0, []
        for interval_index, start_index, end_index in remaining_ranges:
            if start_index < previous_end_index:
                overlapping_ranges.append((interval_index, start_index, end_index))
            else:
                interval_indices[start_index:end_index], previous_end_index = interval_index, end_index
        yield interval_indices
        remaining_ranges = overlapping_ranges


def _assign_usage_intervals(batch: GroupedUsage, interval_by_subperiod: Ints) -> GroupedUsage:
    """Return `batch` with each subperiod replaced by its interval, and without the subperiods that have none."""
    batch = batch._replace(interval_index=interval_by_subperiod.take(batch.interval_index))
    has_interval = batch.interval_index >= 0
    return batch if has_interval.all() else take_rows(batch, has_interval)


def _assign_wait_intervals(waits: KeyedWaits, interval_by_subperiod: Ints) -> KeyedWaits:
    """Return `waits` with each subperiod replaced by its interval, and without the subperiods that have none."""
    interval_indices = interval_by_subperiod.take(waits.interval_index)
    has_interval = interval_indices >= 0
    if has_interval.all():
        return waits._replace(interval_index=interval_indices)
    wait_seconds = waits.wait_seconds[has_interval.repeat(waits.job_count)]
    return KeyedWaits(
        interval_indices[has_interval], waits.key_id[has_interval], waits.job_count[has_interval], wait_seconds
    )


def compute_reported_usage(
    totals: UsageTotals,
    billing_interval: BillingInterval,
    selector: UsageSelector,
    account_ids: Floats,
    attribute_set_ids: Floats,
) -> list[Floats | None]:
    """Return the columns of `GroupedUsage` for stored `totals`, with the weight policy, `--scale` and rate applied.

    The cost is computed from the unscaled totals.
    """
    if not billing_interval.group_mapping.config.uses_slot_weights:
        totals = totals.to_unweighted()
    scaled_totals = totals
    if selector.usage_filter.scale_expression:
        factors = selector.compute_scale_factors(account_ids, attribute_set_ids, totals.slot_ms)
        scaled_totals = UsageTotals(*(column * factors for column in totals))._replace(job_count=totals.job_count)
    if billing_interval.rate:
        return [*scaled_totals, *build_derived_columns(cost=compute_cost(totals, billing_interval.rate))]
    return [*scaled_totals, *build_derived_columns(unpriced_wall_ms=scaled_totals.wall_ms)]


def build_scale_warnings(selector: UsageSelector) -> list[str]:
    """Return a warning if `selector` found usage for which `--scale` gave no valid factor."""
    if not selector.unscaled_slot_ms:
        return []
    hours_text = format_number(selector.unscaled_slot_ms / MS_PER_HOUR)
    remedy = f"to count them once, write '({selector.usage_filter.scale_expression}) ?: 1'"
    return [f"{hours_text} slot hours count as 0, as --scale gives no number for their jobs; {remedy}"]


def _list_groups_by_interval(
    tree: GroupTree,
    usage_filter: UsageFilter,
    intervals: Sequence[Period],
    billing_intervals: list[BillingInterval],
    comparison_offset: int,
) -> list[list[str]]:
    """Return the displayed groups that existed in each of `intervals` or in the one `comparison_offset` before it."""
    displayed_groups = list_displayed_groups(tree, usage_filter.group_names, usage_filter.max_depth)

    @functools.cache
    def list_existing_groups(effective_trees: frozenset[GroupTree]) -> list[str]:
        return [
            group.name
            for group in displayed_groups
            if any(effective_tree.find_group(group.name) for effective_tree in effective_trees)
        ]

    def list_interval_groups(interval_index: int) -> list[str]:
        if interval_index < comparison_offset:
            return []
        periods = {intervals[interval_index - comparison_offset], intervals[interval_index]}
        effective_trees = frozenset(
            billing_interval.group_mapping.tree
            for billing_interval in billing_intervals
            for period in periods
            if billing_interval.period.intersect(period).duration_seconds
        )
        return list_existing_groups(effective_trees)

    return list(map(list_interval_groups, range(len(intervals))))
