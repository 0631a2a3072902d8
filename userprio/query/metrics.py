"""The usage metrics, and the inputs from which they are computed.

To add a metric, declare it in `USAGE_METRICS`, and append its keys to the column order in `commands/usage/rows.py`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from userprio.core.arrays import UNKNOWN, Floats, divide_or_default, keep_where
from userprio.core.jobs.spans import MB_SECONDS_PER_GB_HOUR, MS_PER_HOUR, UsageTotals
from userprio.core.metric import Metric
from userprio.core.periods import HOUR
from userprio.core.report import DetailNote
from userprio.query.wait_statistics import WaitStatistics

INCOMPLETE_RECORDS_NOTE = (
    "Jobs that an older userprio stored have no waits, outcomes or peak memory; "
    "`userprio ingest --rescan` fills them in from the history that is still there."
)
_FRACTION_TOLERANCE = 1e-9
_MAX_NEGLIGIBLE_UNKNOWN_FRACTION = 0.01

type UsageMetric = Metric[MetricInputs]


class DerivedTotals(NamedTuple):
    """Totals that are not stored, but computed when usage is loaded."""

    cost: Floats
    unpriced_wall_ms: Floats
    """Wall time during which no rate was effective."""
    accountant_slot_ms: Floats
    """Slot time according to the accountant's counters."""
    reset_count: Floats


class MetricInputs(NamedTuple):
    """The columns from which the metrics of a set of rows are computed."""

    totals: UsageTotals
    derived_totals: DerivedTotals
    interval_slot_ms: Floats
    """The slot time of all rows in the same interval."""
    get_wait_statistics: Callable[[], WaitStatistics]
    """Computes the statistics on first use, because they are the most expensive input."""


def _keep_where_known(values: Floats, unknown_wall_ms: Floats, totals: UsageTotals) -> Floats:
    """Return `values`, with NaN in each row that has wall time if all of it is `unknown_wall_ms`."""
    return keep_where(values, (totals.wall_ms == 0) | (unknown_wall_ms < totals.wall_ms))


def _build_hours_metric(
    key: str,
    heading: str,
    total_field: str,
    unknown_field: str,
    display_name: str,
    units_per_hour: float = MS_PER_HOUR,
) -> UsageMetric:
    """Return the metric of `total_field` in hours. `unknown_field` is the wall time of jobs that do not report it."""

    def compute_hours(inputs: MetricInputs) -> Floats:
        totals = inputs.totals
        return _keep_where_known(getattr(totals, total_field) / units_per_hour, getattr(totals, unknown_field), totals)

    def compute_unknown_fraction(inputs: MetricInputs) -> Floats:
        return divide_or_default(getattr(inputs.totals, unknown_field), inputs.totals.wall_ms)

    return Metric(key, heading, ",.2f", compute_hours, compute_unknown_fraction, display_name)


def _build_wait_metric(key: str, heading: str, get_seconds: Callable[[WaitStatistics], Floats]) -> UsageMetric:
    return Metric(
        key, heading, ",.2f", lambda inputs: get_seconds(inputs.get_wait_statistics()) / HOUR, display_name="waits"
    )


def _compute_core_hours(inputs: MetricInputs) -> Floats:
    totals = inputs.totals
    return keep_where(totals.core_ms / MS_PER_HOUR, (totals.wall_ms == 0) | (totals.core_ms > 0))


def _compute_cost(inputs: MetricInputs) -> Floats:
    derived_totals = inputs.derived_totals
    return _keep_where_known(derived_totals.cost, derived_totals.unpriced_wall_ms, inputs.totals)


def _compute_cpu_efficiency(inputs: MetricInputs) -> Floats:
    totals = inputs.totals
    return divide_or_default(totals.cpu_ms, totals.core_ms - totals.cpu_unknown_ms, UNKNOWN)


def _compute_memory_efficiency(inputs: MetricInputs) -> Floats:
    totals = inputs.totals
    return divide_or_default(totals.peak_memory_mb_seconds, totals.memory_with_peak_mb_seconds, UNKNOWN)


SLOT_HOURS_METRIC: UsageMetric = Metric(
    "slot_hours", "Slot h", ",.2f", lambda inputs: inputs.totals.slot_ms / MS_PER_HOUR
)
SHARE_METRIC: UsageMetric = Metric(
    "share", "Share", ".1%", lambda inputs: divide_or_default(inputs.totals.slot_ms, inputs.interval_slot_ms, UNKNOWN)
)
COST_METRIC: UsageMetric = Metric(
    "cost",
    "Cost",
    ",.2f",
    _compute_cost,
    compute_unknown_fraction=lambda inputs: divide_or_default(
        inputs.derived_totals.unpriced_wall_ms, inputs.totals.wall_ms
    ),
    display_name="cost",
)
WAIT_METRICS: tuple[UsageMetric, ...] = (
    _build_wait_metric("wait_mean_hours", "Mean\nwait h", lambda statistics: statistics.mean_seconds),
    _build_wait_metric("wait_median_hours", "Median\nwait h", lambda statistics: statistics.median_seconds),
    _build_wait_metric("wait_p90_hours", "90th %\nwait h", lambda statistics: statistics.p90_seconds),
)
USAGE_METRICS: tuple[UsageMetric, ...] = (
    Metric("jobs", "Jobs", ",d", lambda inputs: inputs.totals.job_count),
    SLOT_HOURS_METRIC,
    Metric("core_hours", "Core h", ",.2f", _compute_core_hours, display_name="cores"),
    _build_hours_metric("gpu_hours", "GPU h", "gpu_ms", "gpu_unknown_ms", "GPUs"),
    _build_hours_metric(
        "memory_gb_hours", "GB h", "memory_mb_seconds", "memory_unknown_ms", "memory", MB_SECONDS_PER_GB_HOUR
    ),
    _build_hours_metric("wasted_slot_hours", "Wasted h", "wasted_slot_ms", "wasted_unknown_ms", "waste"),
    Metric(
        "cpu_efficiency",
        "CPU eff.",
        ".0%",
        _compute_cpu_efficiency,
        compute_unknown_fraction=lambda inputs: divide_or_default(inputs.totals.cpu_unknown_ms, inputs.totals.core_ms),
        display_name="CPU efficiency",
    ),
    Metric("wall_hours", "Wall h", ",.2f", lambda inputs: inputs.totals.wall_ms / MS_PER_HOUR),
    _build_hours_metric("failed_slot_hours", "Failed h", "failed_slot_ms", "outcome_unknown_ms", "outcomes"),
    Metric(
        "memory_efficiency",
        "Mem. eff.",
        ".0%",
        _compute_memory_efficiency,
        compute_unknown_fraction=lambda inputs: (
            1 - divide_or_default(inputs.totals.memory_with_peak_mb_seconds, inputs.totals.memory_mb_seconds, 1)
        ),
        display_name="memory efficiency",
    ),
    *WAIT_METRICS,
    SHARE_METRIC,
    COST_METRIC,
)
SOURCE_COMPARISON_METRICS: tuple[UsageMetric, ...] = (
    SLOT_HOURS_METRIC._replace(heading="Jobs' h"),
    Metric(
        "accountant_hours",
        "Accountant's h",
        ",.2f",
        lambda inputs: inputs.derived_totals.accountant_slot_ms / MS_PER_HOUR,
    ),
    Metric(
        "difference_hours",
        "Difference",
        "+z,.2f",
        lambda inputs: (inputs.derived_totals.accountant_slot_ms - inputs.totals.slot_ms) / MS_PER_HOUR,
    ),
    Metric("resets", "Resets", ",d", lambda inputs: inputs.derived_totals.reset_count),
)
"""The metrics of `--source both`."""


def build_derived_columns(**columns: Floats) -> list[Floats | None]:
    """Return `columns` in the field order of `DerivedTotals`, with None for each omitted field."""
    return [columns.get(field_name) for field_name in DerivedTotals._fields]


def make_blank_metric(metric: UsageMetric) -> UsageMetric:
    """Return a copy of `metric` that is unknown in every row."""
    return metric._replace(
        compute=lambda inputs: np.full(len(inputs.interval_slot_ms), UNKNOWN), compute_unknown_fraction=None
    )


def make_unsupported_metric(metric: UsageMetric) -> UsageMetric:
    """Return a blank copy of `metric` that tables and notes omit, for a source that cannot provide it."""
    return make_blank_metric(metric)._replace(heading=None, display_name="")


def build_partial_metric_notes(metrics: Sequence[UsageMetric], total_inputs: MetricInputs) -> list[str]:
    """Return a note on the `metrics` that are known for only part of the usage in `total_inputs`."""
    descriptions, is_significant = [], False
    for metric in metrics:
        if metric.compute_unknown_fraction is None:
            continue
        known_fraction = 1 - metric.compute_unknown_fraction(total_inputs)[0]
        if _FRACTION_TOLERANCE < known_fraction < 1 - _FRACTION_TOLERANCE:
            descriptions.append(f"{metric.display_name} for {min(max(known_fraction, 0.01), 0.99):.0%}")
            is_significant |= metric.key == COST_METRIC.key or 1 - known_fraction > _MAX_NEGLIGIBLE_UNKNOWN_FRACTION
    if not descriptions:
        return []
    note = f"Some figures are known for only part of the time used: {', '.join(descriptions)}."
    return [note if is_significant else DetailNote(note)]
