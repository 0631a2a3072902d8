"""Hourly comparison of each group's quota with its usage and demand.

Every matrix has one row per group, as given by `GroupRowIndex`, and one column per time interval or sample.
"""

import itertools
from typing import NamedTuple

import numpy as np

from userprio.core.arrays import Floats, Ints, Mask, divide_or_default, keep_where
from userprio.core.groups import GroupTree
from userprio.core.periods import HOUR

_ROOT_ROW_INDEX = 0


class GroupRowIndex:
    """Maps groups to matrix rows, breadth first. An additional last row is for submitters without a group."""

    def __init__(self, tree: GroupTree) -> None:
        self.tree = tree
        self.ungrouped_row = len(tree.breadth_first_groups)
        self.row_count = self.ungrouped_row + 1
        self._row_by_group = {group_name.lower(): row_index for row_index, group_name in enumerate(tree.names)}
        parent_rows = [self.get_row(group.parent.name) for group in tree.breadth_first_groups if group.parent]
        self._child_slices = [(_ROOT_ROW_INDEX, slice(self.ungrouped_row, self.row_count))]
        """Pairs of a parent's row and its children's rows, which are contiguous in breadth-first order."""
        start_row = _ROOT_ROW_INDEX + 1
        for parent_row, children in itertools.groupby(parent_rows):
            end_row = start_row + len(list(children))
            self._child_slices.append((parent_row, slice(start_row, end_row)))
            start_row = end_row

    def get_row(self, group_name: str) -> int:
        """Return the row index of `group_name`, ignoring case."""
        return self._row_by_group[group_name.lower()]

    def get_direct_usage_row(self, group_name: str) -> int:
        """Return the row index for usage charged directly to `group_name`. For the root, that is `ungrouped_row`."""
        row_index = self.get_row(group_name)
        return self.ungrouped_row if row_index == _ROOT_ROW_INDEX else row_index

    def accumulate_subtrees(self, matrix: Floats) -> Floats:
        """Replace each group's own values in `matrix` with its subtree totals, in place, and return `matrix`."""
        for parent_row, child_rows in reversed(self._child_slices):
            matrix[parent_row] += matrix[child_rows].sum(axis=0)
        return matrix


class ConstantIntervals(NamedTuple):
    """Consecutive intervals, each within one hour and with constant quotas and coverage."""

    boundaries: Ints
    quota_slots: Floats
    has_group: Mask
    """Whether the group exists in the interval."""
    is_covered: Mask
    used_slot_seconds: Floats


class HourlyQuotaUsage(NamedTuple):
    """Entitlement and usage in each UTC hour that overlaps a period."""

    start_times: Ints
    lifetime_seconds: Floats
    """The time for which the group existed."""
    covered_seconds: Floats
    entitled_slot_seconds: Floats
    used_slot_seconds: Floats
    covered_entitled_slot_seconds: Floats
    covered_used_slot_seconds: Floats


class QuotaUsage(NamedTuple):
    """Each group's totals over a period. NaN means unknown."""

    lifetime_seconds: Floats
    covered_seconds: Floats
    entitled_slot_seconds: Floats
    used_slot_seconds: Floats
    covered_entitled_slot_seconds: Floats
    covered_used_slot_seconds: Floats
    borrowed_slot_seconds: Floats
    unused_slot_seconds: Floats
    unknown_slot_seconds: Floats
    """Entitlement without recorded usage, at times for which job records may be missing."""
    starved_slot_seconds: Floats
    demand_known_seconds: Floats

    @property
    def share_of_quota(self) -> Floats:
        """Usage divided by entitlement, over the covered time only."""
        return divide_or_default(self.covered_used_slot_seconds, self.covered_entitled_slot_seconds, np.nan)

    @property
    def starved_slot_seconds_or_nan(self) -> Floats:
        """`starved_slot_seconds`, with NaN for groups whose demand was never known."""
        return keep_where(self.starved_slot_seconds, self.demand_known_seconds > 0)


class DemandIntervals(NamedTuple):
    """Samples of each subtree's demand and usage, with the interval in which each sample is effective."""

    start_times: Ints
    end_times: Ints
    requested_slots: Floats
    slots_in_use: Floats
    is_known: Mask | None
    """None if every value is known."""


def aggregate_by_hour(intervals: ConstantIntervals) -> HourlyQuotaUsage:
    """Return the totals of `intervals` for each UTC hour."""
    hour_start_times, first_interval_indices = np.unique(intervals.boundaries[:-1] // HOUR * HOUR, return_index=True)
    lifetime_seconds = np.diff(intervals.boundaries) * intervals.has_group.astype(float)
    entitled_slot_seconds = intervals.quota_slots * lifetime_seconds

    def sum_by_hour(matrix: Floats) -> Floats:
        if len(first_interval_indices) == matrix.shape[1]:  # Each hour has exactly one interval.
            return matrix
        return np.add.reduceat(matrix, first_interval_indices, axis=1)

    return HourlyQuotaUsage(
        hour_start_times,
        lifetime_seconds=sum_by_hour(lifetime_seconds),
        covered_seconds=sum_by_hour(lifetime_seconds * intervals.is_covered),
        entitled_slot_seconds=sum_by_hour(entitled_slot_seconds),
        used_slot_seconds=sum_by_hour(intervals.used_slot_seconds),
        covered_entitled_slot_seconds=sum_by_hour(entitled_slot_seconds * intervals.is_covered),
        covered_used_slot_seconds=sum_by_hour(intervals.used_slot_seconds * intervals.is_covered),
    )


def compute_quota_usage(
    hourly_usage: HourlyQuotaUsage, starved_slot_seconds: Floats, demand_known_seconds: Floats
) -> QuotaUsage:
    """Return each group's totals of `hourly_usage`, with the two results of `compute_starvation`.

    Borrowed and unused quota are computed per hour, so they do not cancel between hours. A shortfall outside the
    covered time counts as unknown instead of unused, because job records may be missing.
    """
    excess_slot_seconds = hourly_usage.used_slot_seconds - hourly_usage.entitled_slot_seconds
    shortfall_slot_seconds = np.maximum(-excess_slot_seconds, 0)
    unused_slot_seconds = np.minimum(
        shortfall_slot_seconds,
        np.maximum(hourly_usage.covered_entitled_slot_seconds - hourly_usage.covered_used_slot_seconds, 0),
    )
    return QuotaUsage(
        lifetime_seconds=hourly_usage.lifetime_seconds.sum(axis=1),
        covered_seconds=hourly_usage.covered_seconds.sum(axis=1),
        entitled_slot_seconds=hourly_usage.entitled_slot_seconds.sum(axis=1),
        used_slot_seconds=hourly_usage.used_slot_seconds.sum(axis=1),
        covered_entitled_slot_seconds=hourly_usage.covered_entitled_slot_seconds.sum(axis=1),
        covered_used_slot_seconds=hourly_usage.covered_used_slot_seconds.sum(axis=1),
        borrowed_slot_seconds=np.maximum(excess_slot_seconds, 0).sum(axis=1),
        unused_slot_seconds=unused_slot_seconds.sum(axis=1),
        unknown_slot_seconds=(shortfall_slot_seconds - unused_slot_seconds).sum(axis=1),
        starved_slot_seconds=starved_slot_seconds,
        demand_known_seconds=demand_known_seconds,
    )


def compute_sample_end_times(sample_times: Ints) -> Ints:
    """Return when each of the sorted `sample_times` expires: at the next sample, or after one hour if earlier."""
    return np.minimum(sample_times + HOUR, np.append(sample_times[1:], sample_times[-1:] + HOUR))


def compute_starvation(intervals: ConstantIntervals, demand: DemandIntervals) -> tuple[Floats, Floats]:
    """Return each group's starved slot seconds, and the seconds for which its `demand` is known.

    The starved slots at any time are max(0, min(quota, requested) - in use).
    """
    starved_slot_seconds, demand_known_seconds = np.zeros((2, len(intervals.quota_slots)))
    boundaries = intervals.boundaries
    start_times, end_times, requested_slots, slots_in_use, is_known = demand
    # A sample can span intervals with different quotas. Each iteration processes one interval of every sample.
    while len(start_times):
        interval_indices = np.minimum(boundaries.searchsorted(start_times, "right"), len(boundaries) - 1) - 1
        overlap_end_times = np.minimum(end_times, boundaries[interval_indices + 1])
        overlap_seconds = np.maximum(overlap_end_times - start_times, 0).astype(float)
        starved_slots = intervals.quota_slots.take(interval_indices, axis=1)
        np.minimum(starved_slots, requested_slots, out=starved_slots)
        starved_slots -= slots_in_use
        np.maximum(starved_slots, 0, out=starved_slots)
        if is_known is None:
            first_index, last_index = interval_indices.min(), interval_indices.max()
            seconds_by_interval = np.bincount(interval_indices - first_index, overlap_seconds)
            demand_known_seconds += intervals.has_group[:, first_index : last_index + 1] @ seconds_by_interval
        else:
            demand_known_seconds += (intervals.has_group.take(interval_indices, axis=1) & is_known) @ overlap_seconds
            starved_slots *= is_known
        starved_slot_seconds += starved_slots @ overlap_seconds

        remaining_indices = np.flatnonzero(end_times > overlap_end_times)
        start_times, end_times = overlap_end_times[remaining_indices], end_times[remaining_indices]
        requested_slots, slots_in_use = requested_slots[:, remaining_indices], slots_in_use[:, remaining_indices]
        if is_known is not None:
            is_known = is_known[:, remaining_indices]
    return starved_slot_seconds, demand_known_seconds
