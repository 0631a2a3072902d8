"""The entry points of `usage`, which validate its options, load the usage and assemble the report."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Unpack

from userprio.commands.usage.counters import render_usage_counters
from userprio.commands.usage.display import build_usage_view
from userprio.commands.usage.notes import build_unknown_metric_notes, build_usage_notes, format_usage_title
from userprio.commands.usage.rows import ReportLayout, build_usage_rows, build_usage_table
from userprio.core.arguments import split_name_list
from userprio.core.errors import CallError, NoDataError
from userprio.core.metric import select_columns_by_key
from userprio.core.periods import Period
from userprio.core.report import Column, Formatter, Report, Row
from userprio.query.aggregation import GROUP_DIMENSION
from userprio.query.comparison import ComparisonKind
from userprio.query.context import (
    ReportContext,
    SelectionOptions,
    StringListArgument,
    build_empty_period_facts,
    build_period_facts,
    open_report_context,
    validate_options,
)
from userprio.query.filters import UsageFilter
from userprio.query.metrics import (
    COST_METRIC,
    SHARE_METRIC,
    SLOT_HOURS_METRIC,
    SOURCE_COMPARISON_METRICS,
    USAGE_METRICS,
    WAIT_METRICS,
    UsageMetric,
    make_blank_metric,
    make_unsupported_metric,
)
from userprio.query.usage_reader import UsageReader, UsageResult, UsageSource

_ACCOUNTANT_DIMENSIONS = (GROUP_DIMENSION, "submitter", "user")
_COUNTER_INCOMPATIBLE_OPTIONS = ("since", "until", "period", "every", "compare", "top", "scale", "uncharged")
_FORMATTERS: Mapping[str, Formatter] = frozendict(prometheus=render_usage_counters)


class UsageOptions(SelectionOptions, total=False):
    """The keyword arguments of `usage`."""

    by: StringListArgument
    compare: str | None
    source: str


class UsageQuery(NamedTuple):
    """The validated options of `usage` that determine what is read and which columns are reported."""

    usage_filter: UsageFilter
    layout: ReportLayout
    source: UsageSource
    has_explicit_columns: bool

    @classmethod
    def from_options(cls, options: UsageOptions, *, should_include_waits: bool = True) -> UsageQuery:
        """Validate `options`. Without `should_include_waits`, only `columns` or `sort` adds a wait metric."""
        validate_options(options, UsageOptions)
        usage_filter = UsageFilter.from_options(options, options.get("by") or GROUP_DIMENSION)
        source = _parse_source(options.get("source", UsageSource.JOBS), usage_filter)
        layout = _build_layout(options, usage_filter, source, should_include_waits)
        return cls(usage_filter, layout, source, bool(options.get("columns")))


def build_usage_report(**options: Unpack[UsageOptions]) -> Report:
    """Return hours, waits, efficiency and cost, with one row for each value of `by` in each interval of the period.

    `by` takes `group` (the default), `submitter`, `user`, `owner`, `schedd`, `reason`, a kept attribute or a ClassAd
    expression. `where`, `group` and `user` select jobs. `depth` merges deeper groups into their ancestors, `columns`
    selects metrics, `sort` orders by one, and `top` merges all but the first rows into one. `scale` multiplies
    hours. `compare`, which is `previous` or `year`, adds `before_…` and `change_…` for each metric. `source` is `jobs`
    (the default), `accountant` or `both`.
    """
    return _run_query(UsageQuery.from_options(options), options)


def build_usage_display_report(**options: Unpack[UsageOptions]) -> Report:
    """Return the usage report for table output, without the expensive wait metrics that the table omits."""
    return _run_query(UsageQuery.from_options(options, should_include_waits=False), options)


def build_usage_counter_report(**options: Unpack[UsageOptions]) -> Report:
    """Return the usage report for Prometheus counters, which cover all charged usage and include no waits."""
    for option_name in _COUNTER_INCOMPATIBLE_OPTIONS:
        if option_name in options:
            raise CallError(
                f"--{option_name}: cannot be combined with --format prometheus, whose counters are cumulative totals "
                "of all charged usage; omit the option, and select a period with increase() in PromQL"
            )
    return build_usage_display_report(**options)


def _run_query(query: UsageQuery, options: UsageOptions) -> Report:
    """Open the database and return the report of `query`. A period with no data gives no rows and a warning."""
    with open_report_context(options) as context:
        requested_period = context.resolve_period(options)
        try:
            return load_usage_report(context, query, requested_period, options.get("every"))
        except NoDataError as error:
            total_row = dict.fromkeys(column.key for column in _build_total_columns(query.layout))
            facts = _build_facts(
                context, build_empty_period_facts(requested_period, context.zone), query.source, total_row
            )
            return Report(
                "Usage", query.layout.build_columns(), [], facts, warnings=[str(error)], formatters=_FORMATTERS
            )


def load_usage_report(context: ReportContext, query: UsageQuery, requested_period: Period, every: str | None) -> Report:
    """Return the report of `query` from an open `context`. Raise `NoDataError` if `requested_period` has no data."""
    layout = query.layout
    if not context.site.rates:  # The cost is then unknown even for a group with no usage.
        layout = layout._replace(metrics=list(map(_clear_cost_metric, layout.metrics)))
    should_load_waits = any(metric in WAIT_METRICS for metric in (*layout.metrics, layout.sort_metric))
    reader = UsageReader(context, query.usage_filter, query.source)
    usage = reader.load_period(requested_period, every, layout.comparison_kind, should_load_waits)
    return _build_report(context, usage, query._replace(layout=layout))


def _build_total_columns(layout: ReportLayout) -> list[Column]:
    return [column for metric in layout.metrics for column in layout.build_metric_columns(metric)]


def _build_facts(context: ReportContext, period_facts: Row, source: UsageSource, total_row: Row) -> Row:
    return period_facts | {"source": source.value, "total": total_row, "currency": context.site.currency or None}


def _parse_source(source_name: str, usage_filter: UsageFilter) -> UsageSource:
    """Return the source `source_name`. Raise `CallError` if it is invalid or does not support `usage_filter`."""
    if source_name not in UsageSource:
        raise CallError(f"--source: invalid value {source_name!r}; expected jobs, accountant or both")
    source = UsageSource(source_name)
    if source is UsageSource.JOBS:
        return source
    for dimension in usage_filter.dimensions:
        if dimension not in _ACCOUNTANT_DIMENSIONS:
            raise CallError(
                f"--by {dimension} requires --source jobs; the accountant supports only group, submitter and user"
            )
    job_options = {
        "--where": usage_filter.constraints,
        "--uncharged": usage_filter.is_uncharged,
        "--scale": usage_filter.scale_expression,
    }
    for option_name, value in job_options.items():
        if value:
            raise CallError(f"{option_name} requires --source jobs, got --source {source}")
    return source


def _build_layout(
    options: UsageOptions, usage_filter: UsageFilter, source: UsageSource, should_include_waits: bool
) -> ReportLayout:
    metrics: Sequence[UsageMetric] = SOURCE_COMPARISON_METRICS if source is UsageSource.BOTH else USAGE_METRICS
    if source is UsageSource.ACCOUNTANT:
        metrics = list(map(_restrict_to_accountant, metrics))
    metric_by_key = {metric.key: metric for metric in metrics}
    sort_key = options.get("sort")
    sort_metric = select_columns_by_key("--sort", [sort_key], metric_by_key)[0] if sort_key else None
    if column_keys := options.get("columns"):
        metrics = select_columns_by_key("--columns", split_name_list(column_keys), metric_by_key)
    elif not should_include_waits:
        metrics = [metric for metric in metrics if metric not in WAIT_METRICS or metric is sort_metric]
    comparison = options.get("compare")
    if comparison not in (None, *ComparisonKind):
        raise CallError(f"--compare: invalid value {comparison!r}; expected previous or year")
    comparison_kind = None if comparison is None else ComparisonKind(comparison)
    return ReportLayout(usage_filter.dimensions, metrics, sort_metric, options.get("top"), comparison_kind)


def _clear_cost_metric(metric: UsageMetric) -> UsageMetric:
    return make_blank_metric(metric) if metric is COST_METRIC else metric


def _restrict_to_accountant(metric: UsageMetric) -> UsageMetric:
    """Return `metric` if it depends only on slot time, the accountant's only total, or else a blank copy."""
    return metric if metric in (SLOT_HOURS_METRIC, SHARE_METRIC) else make_unsupported_metric(metric)


def _build_report(context: ReportContext, usage: UsageResult, query: UsageQuery) -> Report:
    """Return the report of `usage`, with its display table attached."""
    layout, usage_filter = query.layout, query.usage_filter
    usage_rows = build_usage_rows(usage, layout)
    totals = usage_rows.build_total_row(_build_total_columns(layout))
    facts = _build_facts(context, build_period_facts(usage.report_period, context.zone), query.source, totals)
    has_cost = totals.get(COST_METRIC.key) is not None
    title = format_usage_title(context, usage.report_period, usage_filter, query.source, has_cost)
    notes = [*usage.notes, *build_usage_notes(context, usage, layout, usage_filter)]

    view = build_usage_view(context, usage, layout, usage_rows, usage_filter, query.has_explicit_columns)
    display_notes = notes + build_unknown_metric_notes(
        view.unknown_metrics, query.has_explicit_columns, has_rates=bool(context.site.rates)
    )
    display_report = Report(title, view.table.columns, view.table, facts, display_notes, usage.warnings, view.total_row)
    table = build_usage_table(usage, layout, usage_rows, context.zone)
    total_row = {layout.dimensions[0]: "Total"} | totals
    return Report(
        title,
        table.columns,
        table,
        facts,
        notes,
        usage.warnings,
        total_row,
        layout.is_tree,
        display_report,
        _FORMATTERS,
    )
