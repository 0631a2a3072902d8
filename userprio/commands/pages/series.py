"""Build the data of a page's charts: intervals, layers, colors and award burn-downs."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from userprio.commands.budget.balances import AwardBalances, get_effective_awards
from userprio.commands.pages.aggregation import KeyLabels, UsageAggregator, filter_key_labels
from userprio.commands.pages.model import AwardBurnDown, ChartLayer, PageHeading
from userprio.core.arrays import Floats
from userprio.core.groups import NO_GROUP_LABEL, GroupNode, GroupTree
from userprio.core.periods import ALL_TIME, DAY, HOUR, Period, to_local_datetime
from userprio.query.config_history import load_config_history
from userprio.query.context import ReportContext, split_period_at

_MAX_CHART_LAYERS = 8
_OTHERS_LAYER_LABEL = "(all others)"

_SECONDS_PER_MINUTE = 60
_MAX_PERIOD_SECONDS_BY_UNIT = frozendict(hour=4 * DAY, day=130 * DAY, week=1000 * DAY)
"""The longest period that is charted in each calendar unit. Longer periods are charted by month."""


def build_page_heading(context: ReportContext, report_period: Period) -> PageHeading:
    """Return the heading of a page for `report_period` that is created now."""
    creation_time = to_local_datetime(int(time.time()), context.zone)
    return PageHeading(
        context.site.name,
        context.site.currency,
        report_period,
        context.format_period_name(report_period),
        context.zone,
        creation_time,
    )


def build_chart_intervals(
    context: ReportContext, report_period: Period, every: str | None, extra_boundaries: Iterable[int] = ()
) -> list[Period]:
    """Split `report_period` by `every`, or by a unit that suits its length, and also at `extra_boundaries`."""
    if not every and report_period.duration_seconds <= 2 * HOUR:
        start_times = list(
            range(
                report_period.start - report_period.start % _SECONDS_PER_MINUTE, report_period.end, _SECONDS_PER_MINUTE
            )
        )
    else:
        default_unit = next(
            (
                unit
                for unit, max_seconds in _MAX_PERIOD_SECONDS_BY_UNIT.items()
                if report_period.duration_seconds <= max_seconds
            ),
            "month",
        )
        start_times = [
            interval.start for interval in context.calendar.split_period(report_period, every or default_unit)
        ]
    return split_period_at(report_period, [*start_times, *extra_boundaries])


def get_interval_boundaries(intervals: Sequence[Period]) -> list[int]:
    """Return the start of the first of the consecutive `intervals`, and the end of each."""
    return [intervals[0].start, *(interval.end for interval in intervals)]


def assign_group_colors(context: ReportContext, tree: GroupTree) -> dict[str, int]:
    """Return each group's color index, by lower-case name.

    The indices follow the order of first appearance, so neither the report period nor a new group changes a color.
    """
    trees = [
        interval.config.tree for interval in load_config_history(context.negotiator, ALL_TIME, should_infer_tree=False)
    ]
    group_names = dict.fromkeys(name.lower() for group_tree in (*trees, tree) for name in group_tree.names[1:])
    return {name: color_index for color_index, name in enumerate(group_names)}


def find_peer_groups(groups: Sequence[GroupNode], is_displayed: Callable[[GroupNode], bool]) -> list[GroupNode]:
    """Descend from `groups` to the first level that has several displayed groups, or else to the only leaf."""
    while len(groups) == 1 and any(map(is_displayed, groups[0].children)):
        groups = list(filter(is_displayed, groups[0].children))
    return list(groups)


def build_chart_layers(
    aggregator: UsageAggregator, labels: KeyLabels, filter_labels: KeyLabels, unlabeled_name: str = _OTHERS_LAYER_LABEL
) -> list[ChartLayer]:
    """Return a layer for each of the largest `labels` and one for the remainder, with non-group colors.

    Keys for which `filter_labels` has None are excluded. The remainder is named `unlabeled_name` if it consists only of
    keys without a label.
    """
    hours_by_label = aggregator.compute_slot_hours_by_interval(
        filter_key_labels(list(map(_get_layer_label, labels)), filter_labels)
    )
    nonzero_hours = {name: slot_hours for name, slot_hours in hours_by_label.items() if slot_hours.any()}
    ranked_labels = sorted(
        (name for name in nonzero_hours if name != _OTHERS_LAYER_LABEL),
        key=lambda name: (-nonzero_hours[name].sum(), name),
    )
    largest_labels, remaining_labels = ranked_labels[:_MAX_CHART_LAYERS], ranked_labels[_MAX_CHART_LAYERS:]
    layers = [ChartLayer(name, -1 - rank, nonzero_hours[name].tolist()) for rank, name in enumerate(largest_labels)]
    remaining_hours: list[Floats] = [
        nonzero_hours[name] for name in (*remaining_labels, _OTHERS_LAYER_LABEL) if name in nonzero_hours
    ]
    if remaining_hours:
        name = _OTHERS_LAYER_LABEL if remaining_labels else unlabeled_name
        layers.append(ChartLayer(name, None, np.sum(remaining_hours, axis=0).tolist()))
    return layers


def _get_layer_label(label: str | None) -> str:
    return _OTHERS_LAYER_LABEL if label is None else label


def build_group_layers(
    aggregator: UsageAggregator,
    group_names: Sequence[str],
    peer_groups: Sequence[GroupNode],
    color_by_group: Mapping[str, int],
) -> list[ChartLayer]:
    """Split the usage of `group_names`, or of the whole pool if it is empty, by the disjoint `peer_groups`."""
    peer_names = [group.name for group in peer_groups if group.parent]
    if not peer_names:
        unlabeled_name = "(all jobs)"
    elif all(group.depth == 1 for group in peer_groups):
        unlabeled_name = NO_GROUP_LABEL
    else:
        unlabeled_name = _OTHERS_LAYER_LABEL
    layers = build_chart_layers(
        aggregator,
        aggregator.map_keys_to_subtrees(peer_names),
        aggregator.select_key_labels(group_names),
        unlabeled_name,
    )
    return [layer._replace(color_index=color_by_group.get(layer.name.lower())) for layer in layers]


def build_award_burn_downs(
    context: ReportContext, timestamp: int, color_by_group: Mapping[str, int]
) -> list[AwardBurnDown]:
    """Return the burn-down of each award that is effective just before `timestamp`.

    An award that ends at `timestamp` is included, and one that starts then is not.
    """
    awards = get_effective_awards(context, timestamp - 1)
    if not awards:
        return []
    balances = AwardBalances(context, awards, timestamp)
    award_boundaries = balances.get_boundaries()
    period = Period(min(award_boundaries), timestamp)
    award_usage = balances.load_usage(period, build_chart_intervals(context, period, None, award_boundaries))
    boundaries = get_interval_boundaries(award_usage.intervals)
    burn_downs = []
    for award, budget_row in zip(awards, balances.build_rows(awards, award_usage), strict=True):
        first_index = award_usage.find_first_interval(balances.get_start_time(award))
        remaining_amounts = award.amount - np.nancumsum([0, *award_usage.get_usage_by_interval(award)[first_index:]])
        burn_downs.append(
            AwardBurnDown(
                budget_row,
                color_by_group.get(award.group.lower()),
                boundaries[first_index:],
                remaining_amounts.tolist(),
            )
        )
    return burn_downs
