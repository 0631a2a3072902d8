"""Computes the used amount, the burn rate and the exhaustion time of awards."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from userprio.core.arrays import Floats, Mask
from userprio.core.jobs.coverage import PoolCoverage
from userprio.core.periods import DAY, Period, compute_midnight_timestamp, intersect_periods, to_local_datetime
from userprio.core.report import Row
from userprio.core.site import Award
from userprio.query.aggregation import GROUP_DIMENSION
from userprio.query.context import ReportContext
from userprio.query.filters import UsageFilter
from userprio.query.group_coverage import GroupSchedds
from userprio.query.metrics import USAGE_METRICS
from userprio.query.usage_reader import UsageReader, UsageResult

METRIC_BY_AWARD_UNIT = frozendict({metric.key: metric for metric in USAGE_METRICS})
_BURN_RATE_WINDOW_SECONDS = 30 * DAY
"""The length of the recent period whose average usage is extrapolated."""
_RELATIVE_TOLERANCE = 1e-12
"""The floating-point error of a sum. An award that is used up to within it has no remainder."""


def get_effective_awards(context: ReportContext, timestamp: int) -> list[Award]:
    """Return the awards that are effective at `timestamp`. The award of a renamed group has the group's new name."""
    one_second_period = Period(timestamp, timestamp + 1)
    return [
        award._replace(group=context.resolve_group_name(award.group))
        for award in context.site.awards
        if award.date_range.to_period(context.site.zone).intersect(one_second_period).duration_seconds
    ]


class AwardUsage:
    """The usage that counts against `awards` in each interval of `usage`, which must be grouped by group."""

    def __init__(self, usage: UsageResult, awards: Sequence[Award]) -> None:
        breakdown = usage.breakdown
        self.tree, self.intervals = breakdown.tree, usage.intervals
        self._start_times = np.array([interval.start for interval in self.intervals], np.int64)
        groups = filter(None, (self.tree.find_group(award.group) for award in awards))
        group_names = list(dict.fromkeys(group.name for group in groups))
        self._index_by_group = {group_name.lower(): index for index, group_name in enumerate(group_names)}
        self._metric_inputs = breakdown.aggregate_subtrees(
            breakdown.build_group_rows([group_names] * len(self.intervals))
        )
        self.get_overlap_mask = functools.cache(self._compute_overlap_mask)
        self._get_unit_values = functools.cache(lambda unit: METRIC_BY_AWARD_UNIT[unit].compute(self._metric_inputs))

    def _compute_overlap_mask(self, periods: tuple[Period, ...]) -> Mask:
        """Return which intervals overlap any of `periods`."""
        return np.array(
            [any(interval.intersect(period).duration_seconds for period in periods) for interval in self.intervals],
            bool,
        )

    def has_group(self, award: Award) -> bool:
        """Return whether the group of `award` existed in the loaded period."""
        return award.group.lower() in self._index_by_group

    def _select_group_values(self, award: Award, values: Floats) -> Floats:
        """Return the elements for the group of `award` from `values`, which is ordered by interval, then by group."""
        return values[self._index_by_group[award.group.lower()] :: len(self._index_by_group)]

    def get_usage_by_interval(self, award: Award) -> Floats:
        """Return the usage of the subtree of `award` in each interval, in the award's unit. NaN means unknown."""
        if not self.has_group(award):
            return np.zeros(len(self.intervals))
        return self._select_group_values(award, self._get_unit_values(award.unit))

    def find_first_interval(self, start_time: int) -> int:
        """Return the index of the first interval that starts at or after `start_time`."""
        return int(self._start_times.searchsorted(start_time))

    def is_partly_unknown(self, award: Award, start_time: int) -> bool:
        """Return whether any usage since `start_time` has no value in the unit of `award`."""
        compute_unknown_fraction = METRIC_BY_AWARD_UNIT[award.unit].compute_unknown_fraction
        if not compute_unknown_fraction:
            return False
        unknown_fractions = self._select_group_values(award, compute_unknown_fraction(self._metric_inputs))
        return bool(unknown_fractions[self.find_first_interval(start_time) :].any())


class AwardBalances:
    """Computes the balances of `awards` at `timestamp`."""

    def __init__(self, context: ReportContext, awards: Sequence[Award], timestamp: int) -> None:
        self._context, self._awards, self._timestamp = context, awards, timestamp
        self._reader = UsageReader(context, UsageFilter([GROUP_DIMENSION]))
        recent_period = Period(max(timestamp - 2 * _BURN_RATE_WINDOW_SECONDS, 0), timestamp + 1)
        group_schedds = GroupSchedds(context, context.build_billing_intervals(recent_period))
        find_periods = functools.cache(functools.partial(_find_burn_rate_periods, context.coverage, timestamp))
        self._burn_rate_periods = {
            award: tuple(find_periods(group_schedds.get_subtree_schedds(award.group))) for award in awards
        }
        self.has_recent_data = bool(find_periods(frozenset()))
        """Whether any schedd is covered recently enough to compute a burn rate."""

    def has_burn_rate(self, award: Award) -> bool:
        """Return whether the schedds of the group of `award` are covered recently enough to compute a burn rate."""
        return bool(self._burn_rate_periods[award])

    def get_start_time(self, award: Award) -> int:
        """Return the start of `award`, or the start of the stored period if it has no `since`."""
        return award.date_range.to_period(self._context.site.zone).start or self._reader.stored_period.start

    def get_boundaries(self) -> list[int]:
        """Return the times at which the intervals passed to `load_usage` must be split."""
        burn_rate_boundaries = {
            boundary for periods in set(self._burn_rate_periods.values()) for period in periods for boundary in period
        }
        return [*map(self.get_start_time, self._awards), *burn_rate_boundaries]

    def load_usage(self, period: Period, intervals: Sequence[Period]) -> AwardUsage:
        """Return the awards' usage in each of `intervals`, limited to `period`."""
        return AwardUsage(self._reader.load_intervals(period, intervals), self._awards)

    def build_rows(self, awards: Sequence[Award], usage: AwardUsage) -> list[Row]:
        """Return the `budget` row of each of `awards`, which must be among the awards of this object."""
        used_amounts = {award: self._compute_used_amount(award, usage) for award in awards}
        exhausted_awards = [award for award in awards if _is_exhausted(award, used_amounts[award])]
        exhaustion_days = self._find_exhaustion_days(exhausted_awards, used_amounts)
        rows = []
        for award in awards:
            burn_rate = self._compute_burn_rate(award, usage)
            exhaustion_time = exhaustion_days.get(award)
            if exhaustion_time is None:
                exhaustion_time = self._forecast_exhaustion_time(award, used_amounts[award], burn_rate)
            rows.append(self._build_row(award, used_amounts[award], exhaustion_time, burn_rate))
        return rows

    def _compute_burn_rate(self, award: Award, usage: AwardUsage) -> float | None:
        """Return the recent usage per day in the unit of `award`, or None if it is unknown."""
        periods = self._burn_rate_periods[award]
        is_recent = usage.get_overlap_mask(periods)
        recent_amount = _sum_known_values(usage.get_usage_by_interval(award)[is_recent])
        if recent_amount is None or not periods:
            return None
        return recent_amount * DAY / sum(period.duration_seconds for period in periods)

    def _compute_used_amount(self, award: Award, usage: AwardUsage) -> float | None:
        """Return the usage since the start of `award`, or None if it is unknown."""
        first_index = usage.find_first_interval(self.get_start_time(award))
        return _sum_known_values(usage.get_usage_by_interval(award)[first_index:])

    def _forecast_exhaustion_time(self, award: Award, used_amount: float | None, burn_rate: float | None) -> int | None:
        """Return when `award` will be exhausted at `burn_rate` per day, or None if not before its end."""
        if used_amount is None or not burn_rate:
            return None
        remaining_seconds = _compute_remaining_amount(award, used_amount) / burn_rate * DAY
        if remaining_seconds >= award.date_range.to_period(self._context.site.zone).end - self._timestamp:
            return None
        return self._timestamp + round(remaining_seconds)

    def _find_exhaustion_days(
        self, exhausted_awards: Iterable[Award], used_amounts: Mapping[Award, float | None]
    ) -> dict[Award, int]:
        """Return the start of the day on which each award was exhausted. For an amount of 0, that is its first day."""
        exhaustion_times = {award: min(self.get_start_time(award), self._timestamp) for award in exhausted_awards}
        nonzero_awards = [award for award in exhaustion_times if award.amount and used_amounts[award]]
        if nonzero_awards:
            start_time = min(map(self.get_start_time, nonzero_awards))
            period = Period(start_time, self._timestamp).intersect(self._reader.stored_period)
            day_intervals = self._context.calendar.split_period(period, "day")
            daily_usage = AwardUsage(self._reader.load_intervals(period, day_intervals), nonzero_awards)
            exhaustion_times |= {
                award: _find_exhaustion_interval(award, daily_usage, self.get_start_time(award)).start
                for award in nonzero_awards
            }
        return {award: self._compute_start_of_day(timestamp) for award, timestamp in exhaustion_times.items()}

    def _compute_start_of_day(self, timestamp: int) -> int:
        zone = self._context.zone
        return compute_midnight_timestamp(to_local_datetime(timestamp, zone).date(), zone)

    def _build_row(
        self, award: Award, used_amount: float | None, exhaustion_time: int | None, burn_rate: float | None
    ) -> Row:
        zone = self._context.zone
        award_period = award.date_range.to_period(self._context.site.zone)
        return {
            "group": award.group,
            "start": to_local_datetime(award_period.start, zone) if award.date_range.since else None,
            "end": to_local_datetime(award_period.end, zone) if award.date_range.until else None,
            "unit": award.unit,
            "awarded": award.amount,
            "used": used_amount,
            "remaining": None if used_amount is None else _compute_remaining_amount(award, used_amount),
            "share": used_amount / award.amount if used_amount is not None and award.amount else None,
            "runs_out": None if exhaustion_time is None else to_local_datetime(exhaustion_time, zone),
            "warn_at": award.warn_at,
            "per_day": burn_rate,
        }


def _find_burn_rate_periods(coverage: PoolCoverage, timestamp: int, schedd_names: frozenset[str]) -> list[Period]:
    """Return the parts of the burn rate window before `timestamp` in which all of `schedd_names` are covered.

    Time that is not covered is excluded, because it would count as time without usage.
    """
    covered_periods = coverage.covered_period.subtract(coverage.find_missing_periods(schedd_names))
    if not covered_periods or covered_periods[0].start >= timestamp:
        # If only a few long jobs are stored, no time is covered. Use the time that every schedd has records of.
        recorded_periods = (
            Period(schedd.first_job_start_time, schedd.latest_data_time)
            for schedd in coverage.schedds
            if schedd.schedd_name in schedd_names
        )
        covered_periods = functools.reduce(Period.intersect, recorded_periods, coverage.covered_period).subtract([])
    if not covered_periods or covered_periods[-1].end <= timestamp - _BURN_RATE_WINDOW_SECONDS:
        return []
    # If ingest has stopped, the window moves back, because its last few hours alone would not be representative.
    end_time = min(timestamp, covered_periods[-1].end)
    return intersect_periods(covered_periods, [Period(end_time - _BURN_RATE_WINDOW_SECONDS, end_time)])


def _sum_known_values(values: Floats) -> float | None:
    """Return the sum of `values`, ignoring NaN, or None if there is a NaN and the sum is 0.

    Intervals without usage are exactly 0, which must not make an unknown total look known.
    """
    total = float(np.nansum(values))
    if np.isnan(values).any() and not total:
        return None
    return total


def _compute_remaining_amount(award: Award, used_amount: float) -> float:
    if math.isclose(used_amount, award.amount, rel_tol=_RELATIVE_TOLERANCE):
        return 0.0
    return award.amount - used_amount


def _is_exhausted(award: Award, used_amount: float | None) -> bool:
    return used_amount is not None and _compute_remaining_amount(award, used_amount) <= 0


def _find_exhaustion_interval(award: Award, usage: AwardUsage, start_time: int) -> Period:
    """Return the interval in which the usage since `start_time` reached `award`, which must be exhausted."""
    first_index = usage.find_first_interval(start_time)
    cumulative_usage = np.nancumsum(usage.get_usage_by_interval(award)[first_index:])
    # This sum is in a different order from that of the used amount, so it may be slightly below the award.
    is_exhausted = cumulative_usage >= min(award.amount, cumulative_usage[-1]) * (1 - _RELATIVE_TOLERANCE)
    return usage.intervals[first_index + int(is_exhausted.argmax())]
