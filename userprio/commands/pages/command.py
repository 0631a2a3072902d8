"""Build the contents of the web pages of `usage` and `report`, and of each group's statement."""

import functools
from collections.abc import Collection, Sequence
from typing import Unpack

from userprio.commands.pages.aggregation import UsageAggregator
from userprio.commands.pages.group_rows import GroupRowBuilder
from userprio.commands.pages.model import AwardBurnDown, ChartLayer, Page, PageTableRow, UsageSeries
from userprio.commands.pages.quotas import NullPageQuotas, PageQuotas, has_known_quotas
from userprio.commands.pages.series import (
    assign_group_colors,
    build_award_burn_downs,
    build_chart_intervals,
    build_chart_layers,
    build_group_layers,
    build_page_heading,
    find_peer_groups,
    get_interval_boundaries,
)
from userprio.commands.pages.tables import (
    PROJECT_DIMENSION_INDEX,
    USER_DIMENSION_INDEX,
    UsageTables,
)
from userprio.commands.report.command import (
    QuotaReportOptions,
    open_quota_report_context,
    resolve_report_period,
    select_quota_metrics,
)
from userprio.commands.usage.command import UsageOptions, UsageQuery, load_usage_report
from userprio.core.arguments import normalize_names
from userprio.core.errors import Error
from userprio.core.groups import GroupNode
from userprio.core.periods import Period
from userprio.query.aggregation import GROUP_DIMENSION
from userprio.query.context import ReportContext, open_report_context
from userprio.query.coverage_notes import (
    build_coverage_warnings,
    build_ongoing_period_notes,
    clip_to_elapsed,
    filter_significant_periods,
)
from userprio.query.filters import UsageFilter, list_displayed_groups, resolve_selected_groups
from userprio.query.usage_reader import UsageReader
lazy from userprio.commands.pages.html import render_report_page

_MAX_RANKED_ROWS, _MAX_QUOTA_PANELS = 15, 4


def build_usage_page(**options: Unpack[UsageOptions]) -> Page:
    """Return the web page of `usage` for `options`: its table, under a chart of the first `by` dimension.

    `every` is also the chart's interval. The table and the chart are read in one transaction. Raise `NoDataError` if
    the period has no data.
    """
    query, every = UsageQuery.from_options(options), options.get("every")
    usage_filter = query.usage_filter
    with open_report_context(options) as context:
        report = load_usage_report(context, query, context.resolve_period(options), every)
        report_period = Period(int(report.facts["start"].timestamp()), int(report.facts["end"].timestamp()))
        series = _build_usage_series(context, usage_filter, report_period, every, query.source)
        heading = build_page_heading(context, report_period)
    total_name = ", ".join([*usage_filter.group_names, *usage_filter.user_names])
    slot_hours = sum(sum(layer.slot_hours) for layer in series.layers)
    display_report = report.display_report or report
    return Page(
        report._replace(rows=list(report.rows)),
        heading,
        PageTableRow(total_name, report.facts["total"] | {"slot_hours": slot_hours}),
        series,
        display_report.notes,
        report.warnings,
        _render_page,
        caveats=_build_filter_caveats(usage_filter),
        usage_table=display_report,
    )


def _render_page(page: Page) -> str:
    """Call `render_report_page`. Referring to that function itself would import matplotlib with every page."""
    return render_report_page(page)


def _build_filter_caveats(usage_filter: UsageFilter) -> list[str]:
    caveats = [f"Only jobs for which {constraint} are counted." for constraint in usage_filter.constraints]
    if usage_filter.is_uncharged:
        caveats.append("Only jobs that the pool does not charge for are counted.")
    return caveats


def _build_usage_series(
    context: ReportContext, usage_filter: UsageFilter, report_period: Period, every: str | None, source: str
) -> UsageSeries:
    """Load the usage of `report_period` by the first dimension of `usage_filter`."""
    reader = UsageReader(context, usage_filter._replace(dimensions=usage_filter.dimensions[:1]), source)
    aggregator = UsageAggregator(
        reader.load_intervals(report_period, build_chart_intervals(context, report_period, every, reader.stored_period))
    )
    series = UsageSeries(
        get_interval_boundaries(aggregator.usage_result.intervals),
        _build_usage_layers(context, aggregator, usage_filter),
        missing_periods=[],
    )
    if source == "accountant":  # The accountant's counters include every schedd.
        return series
    elapsed_period = clip_to_elapsed(context.coverage, report_period)
    return series._replace(
        missing_periods=filter_significant_periods(context.coverage.find_pool_missing_periods(), elapsed_period)
    )


def _build_usage_layers(
    context: ReportContext, aggregator: UsageAggregator, usage_filter: UsageFilter
) -> list[ChartLayer]:
    if usage_filter.dimensions[0] != GROUP_DIMENSION:
        return build_chart_layers(
            aggregator,
            [label or "(not set)" for label in aggregator.get_dimension_labels(0)],
            aggregator.select_key_labels(()),
        )
    tree = aggregator.usage_result.breakdown.tree
    displayed_groups = set(list_displayed_groups(tree, usage_filter.group_names, usage_filter.max_depth))
    peer_groups = find_peer_groups(
        resolve_selected_groups(tree, usage_filter.group_names) or [tree.root], lambda group: group in displayed_groups
    )
    return build_group_layers(aggregator, (), peer_groups, assign_group_colors(context, tree))


class PageBuilder:
    """Load the usage once, and build any number of pages from it.

    The constructor's `group_names` are the groups of all pages. A method's `group_names` are those of one page. An
    empty sequence selects the whole pool.
    """

    def __init__(self, context: ReportContext, options: QuotaReportOptions, group_names: Sequence[str]) -> None:
        self._selected_metrics = select_quota_metrics(options)
        requested_period, every = context.resolve_period(options), options.get("every")
        report_period = resolve_report_period(context, requested_period)
        self._context, self._report_period, self._group_names = context, report_period, group_names
        self._data_period = report_period.intersect(context.data_period)
        self._usage_tables = UsageTables(context, requested_period, report_period, group_names)
        self._intervals = build_chart_intervals(context, report_period, every, self._data_period)
        self._boundaries = get_interval_boundaries(self._intervals)
        self._quotas: PageQuotas | NullPageQuotas = NullPageQuotas(context, report_period, self._usage_tables)
        if context.override.assignments or has_known_quotas(context, self._data_period):
            self._quotas = PageQuotas(context, report_period, self._boundaries)
        # Not the usage tables' tree: only they include the last second, in which a group may have been created.
        self.tree = self._quotas.tree
        self._color_by_group = assign_group_colors(context, self.tree)
        self._row_builder = GroupRowBuilder(self.tree, self._usage_tables, self._quotas, self._color_by_group)
        self._burn_downs = build_award_burn_downs(context, self._data_period.end, self._color_by_group)
        self._get_chart_usage = functools.cache(self._load_chart_usage)

    def build_page(self, group_names: Sequence[str], depth: int | None) -> Page:
        """Return the page of `group_names`, with subgroups down to `depth`.

        A group's page can be sent to that group: it lists all its users, and has no warning about other groups.
        """
        context, report = self._context, self._quotas.build_report(group_names, depth, self._selected_metrics)
        displayed_names = {row["group"] for row in report.rows}
        peer_groups = self._find_peer_groups(group_names, displayed_names)
        if len(group_names) == 1:
            series, panel_series = self._build_padded_series(group_names, self._build_user_layers(group_names)), []
        else:
            series = self._build_padded_series(group_names, self._build_group_layers(group_names, peer_groups))
            panel_series = self._build_panel_series(series)
        if group_names:
            warnings, max_user_rows = build_coverage_warnings(context.coverage, self._report_period, context.zone), None
        else:
            warnings, max_user_rows = list(report.warnings), _MAX_RANKED_ROWS
        caveats = [
            *self._quotas.override_notes,
            *build_ongoing_period_notes(context.coverage, self._report_period, context.zone),
        ]
        notes = [note for note in report.notes if note not in caveats] + self._usage_tables.build_partial_metric_notes(
            group_names
        )
        return Page(
            report,
            build_page_heading(context, self._report_period),
            self._row_builder.build_total_row(group_names),
            series,
            notes,
            warnings,
            _render_page,
            self._usage_tables.comparison_period,
            caveats,
            group_rows=list(self._row_builder.iter_group_rows(group_names, displayed_names)),
            peer_rows=sorted(
                map(self._row_builder.build_group_row, peer_groups), key=lambda row: -row.figures["slot_hours"]
            ),
            panel_series=panel_series,
            user_rows=self._usage_tables.build_ranked_rows(group_names, USER_DIMENSION_INDEX, "user", max_user_rows),
            project_rows=self._usage_tables.build_ranked_rows(
                group_names, PROJECT_DIMENSION_INDEX, "project", _MAX_RANKED_ROWS
            ),
            burn_downs=self._select_burn_downs(group_names),
            quota_columns=[metric.column for metric in self._selected_metrics],
        )

    def _find_peer_groups(self, group_names: Sequence[str], displayed_names: Collection[str]) -> list[GroupNode]:
        """Return the groups to compare, excluding the root and the only group of a page."""
        selected_groups = [self.tree.resolve_group(group_name) for group_name in group_names] or [self.tree.root]
        peer_groups = find_peer_groups(selected_groups, lambda group: group.name in displayed_names)
        return [group for group in peer_groups if group.parent and [group.name] != list(group_names)]

    def _load_chart_usage(self, *dimensions: str) -> UsageAggregator:
        data_intervals = [
            interval for interval in self._intervals if interval.intersect(self._data_period).duration_seconds
        ]
        reader = UsageReader(
            self._context, UsageFilter(dimensions, group_names=self._group_names), is_slot_time_only=True
        )
        return UsageAggregator(reader.load_intervals(self._data_period, data_intervals))

    def _build_user_layers(self, group_names: Sequence[str]) -> list[ChartLayer]:
        aggregator = self._get_chart_usage(GROUP_DIMENSION, "user")
        return build_chart_layers(
            aggregator, aggregator.get_dimension_labels(USER_DIMENSION_INDEX), aggregator.select_key_labels(group_names)
        )

    def _build_group_layers(self, group_names: Sequence[str], peer_groups: Sequence[GroupNode]) -> list[ChartLayer]:
        return build_group_layers(
            self._get_chart_usage(GROUP_DIMENSION), group_names, peer_groups, self._color_by_group
        )

    def _build_padded_series(self, group_names: Sequence[str], layers: Sequence[ChartLayer]) -> UsageSeries:
        """Return the series of `layers`, padded with zeros for the intervals outside the data period."""
        leading_zeros = [0.0] * self._boundaries.index(self._data_period.start)
        trailing_zeros = [0.0] * self._boundaries[::-1].index(self._data_period.end)
        padded_layers = [
            layer._replace(slot_hours=[*leading_zeros, *layer.slot_hours, *trailing_zeros]) for layer in layers
        ]
        return self._build_quota_series(group_names, padded_layers)

    def _build_quota_series(self, group_names: Sequence[str], layers: Sequence[ChartLayer]) -> UsageSeries:
        elapsed_period = clip_to_elapsed(self._context.coverage, self._report_period)
        missing_periods = filter_significant_periods(self._quotas.find_missing_periods(group_names), elapsed_period)
        return UsageSeries(self._boundaries, layers, self._quotas.compute_quota_series(group_names), missing_periods)

    def _build_panel_series(self, series: UsageSeries) -> list[UsageSeries]:
        if isinstance(self._quotas, NullPageQuotas):
            return []
        group_layers = [layer for layer in series.layers if layer.color_index is not None]
        return [self._build_quota_series([layer.name], [layer]) for layer in group_layers[:_MAX_QUOTA_PANELS]]

    def _select_burn_downs(self, group_names: Sequence[str]) -> list[AwardBurnDown]:
        if not group_names:
            return self._burn_downs
        subtree_names = {
            group.name.lower() for group in list_displayed_groups(self.tree, group_names, None) if group.parent
        }
        return [burn_down for burn_down in self._burn_downs if burn_down.budget_row["group"].lower() in subtree_names]


def build_page(**options: Unpack[QuotaReportOptions]) -> Page:
    """Return the web page of `report` for `options`. `every` is the charts' interval."""
    group_names = normalize_names(options.get("group") or ())
    with open_quota_report_context(options) as context:
        builder = PageBuilder(context, options, group_names)
        selected_groups = resolve_selected_groups(builder.tree, group_names)
        return builder.build_page([group.name for group in selected_groups], options.get("depth"))


def build_statements(**options: Unpack[QuotaReportOptions]) -> dict[str, Page]:
    """Return the page of each group down to `depth`, by group name. `options` are those of `report`.

    The database is read once for all pages. Jobs in no group have a page only if `group` names `<none>`.
    """
    group_names, depth = normalize_names(options.get("group") or ()), options.get("depth")
    with open_quota_report_context(options) as context:
        builder = PageBuilder(context, options, group_names)
        displayed_groups = list_displayed_groups(builder.tree, group_names, depth)
        page_names = [group.name for group in displayed_groups if group_names or group.parent]
        if not page_names:
            depth_text = "" if depth is None else f" at --depth {depth}"
            raise Error(
                f"--each-group: no group to write a page for{depth_text}; omit --each-group, or increase --depth"
            )
        return {name: builder.build_page([name], depth) for name in page_names}
