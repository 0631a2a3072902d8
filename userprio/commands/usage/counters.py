"""The usage report as Prometheus counters, for the node exporter's textfile collector."""

import functools
from collections.abc import Iterable, Sequence

from userprio.core.periods import HOUR
from userprio.core.report import Report, Row, TextLayout
from userprio.output.prometheus import LabelValues, MetricSpec, build_label_names, build_labels, render_metrics
from userprio.query.usage_reader import UsageSource

_BYTES_PER_GB = 2**30
_declare_counter = functools.partial(MetricSpec, is_counter=True)
_ACCOUNTANT_COUNTER = _declare_counter(
    "accountant_hours", "usage_accountant_seconds", "Slot time by the negotiator's counters.", HOUR
)
_USAGE_COUNTERS = (
    _declare_counter("jobs", "usage_jobs", "Jobs that have left the queue."),
    _declare_counter("slot_hours", "usage_slot_seconds", "Wall time of runs, times their slot weight.", HOUR),
    _declare_counter("wall_hours", "usage_wall_seconds", "Wall time of runs.", HOUR),
    _declare_counter("core_hours", "usage_core_seconds", "Wall time of runs, times their cores.", HOUR),
    _declare_counter("gpu_hours", "usage_gpu_seconds", "Wall time of runs, times their GPUs.", HOUR),
    _declare_counter(
        "memory_gb_hours", "usage_memory_byte_seconds", "Wall time of runs, times their memory.", _BYTES_PER_GB * HOUR
    ),
    _declare_counter("wasted_slot_hours", "usage_wasted_slot_seconds", "Slot time of runs whose work was lost.", HOUR),
    _declare_counter("failed_slot_hours", "usage_failed_slot_seconds", "Slot time of jobs that failed.", HOUR),
    _declare_counter("cost", "usage_cost", "Cost at the site file's rates."),
    _ACCOUNTANT_COUNTER,
)


def render_usage_counters(report: Report, _layout: TextLayout) -> str:
    """Return `report` as Prometheus counters. A series excludes its group's subgroups, so that series can be summed."""
    column_keys = [column.key for column in report.columns]
    dimensions = column_keys[: column_keys.index("start")]
    counters: Sequence[MetricSpec] = _USAGE_COUNTERS
    if report.facts["source"] == UsageSource.ACCOUNTANT:  # A separate name prevents summing the two sources.
        counters = [_ACCOUNTANT_COUNTER._replace(key="slot_hours")]
    counters = [counter for counter in counters if counter.key in column_keys[len(dimensions) :]]
    totals_by_series = _sum_rows_by_series(report.rows, dimensions, [counter.key for counter in counters])
    label_names = build_label_names(dimensions)
    return render_metrics(
        counters, [(build_labels(label_names, series), totals) for series, totals in totals_by_series.items()]
    )


def _sum_rows_by_series(
    rows: Iterable[Row], dimensions: Sequence[str], metric_keys: Sequence[str]
) -> dict[LabelValues, dict[str, float]]:
    """Return the sums of the known values of `metric_keys` over the `rows` whose `dimensions` give equal labels."""
    totals_by_series: dict[LabelValues, dict[str, float]] = {}
    for row in rows:
        totals = totals_by_series.setdefault(tuple(_format_label_value(row[key]) for key in dimensions), {})
        for key in metric_keys:
            if row[key] is not None:
                totals[key] = totals.get(key, 0) + row[key]
    return totals_by_series


def _format_label_value(value: object) -> str:
    return "" if value is None else str(value)
