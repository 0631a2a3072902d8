"""Renders metrics in the Prometheus text format, for the node exporter's textfile collector."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from userprio.core.text import escape_terminal

type MetricLabels = Mapping[str, str]
type LabelValues = tuple[str, ...]
"""The label values that identify a time series."""
type LabeledRow = tuple[MetricLabels, Mapping[str, Any]]
"""The labels of a time series, and the report row or facts that hold its value for each metric."""

_COUNTER_SAMPLE_PATTERN = re.compile(r"(?m)^(userprio_\w+_total(?:\{.*\})?) (-?[\d.]+(?:e[+-]\d+)?)$")
_RESERVED_LABEL_NAMES = ("le", "quantile")
_COUNTER_DECREASE_TOLERANCE = 0.01
"""The largest relative decrease of a counter that is clamped. A larger one is a real correction."""


class MetricSpec(NamedTuple):
    """The declaration of a Prometheus metric."""

    key: str
    """The key of its value in a row."""
    name: str
    """Without the prefix `userprio_` and a counter's suffix `_total`."""
    help_text: str
    unit_factor: int | None = None
    """Converts the report's unit to the metric's; the product is rounded to 6 decimals. None leaves it as it is."""
    is_counter: bool = False


def render_metrics(specs: Iterable[MetricSpec], labeled_rows: Sequence[LabeledRow]) -> str:
    """Return each metric of `specs`, with a sample for each of `labeled_rows` that has a value for it."""
    return "".join(_render_metric(spec, labeled_rows) for spec in specs)


def render_unlabeled_metrics(specs: Iterable[MetricSpec], values: Mapping[str, Any]) -> str:
    """Return each metric of `specs` with a single sample, taken from `values`."""
    return render_metrics(specs, [({}, values)])


def render_age_gauge(name_prefix: str, data_time: datetime | None) -> str:
    """Return the gauge `<name_prefix>_age_seconds`, the time since `data_time`, or nothing if that is None."""
    if data_time is None:
        return ""
    age_seconds = max(0, round((datetime.now(data_time.tzinfo) - data_time).total_seconds()))
    spec = MetricSpec("age", f"{name_prefix}_age_seconds", "Age of the data when this was written.")
    return render_unlabeled_metrics([spec], {spec.key: age_seconds})


def _render_metric(spec: MetricSpec, labeled_rows: Sequence[LabeledRow]) -> str:
    """Return one metric, or nothing if it has no sample.

    Only the first sample of a series is kept, because a duplicate makes Prometheus reject the whole file.
    """
    name, metric_type = f"userprio_{spec.name}", "gauge"
    if spec.is_counter:
        name, metric_type = f"{name}_total", "counter"
    line_by_series: dict[str, str] = {}
    for labels, row in labeled_rows:
        if (value := row.get(spec.key)) is not None:
            series = name + _format_labels(labels)
            line_by_series.setdefault(series, f"{series} {_convert_sample_value(value, spec.unit_factor)!r}\n")
    if not line_by_series:
        return ""
    help_text = _escape_text(spec.help_text)
    return f"# HELP {name} {help_text}\n# TYPE {name} {metric_type}\n{''.join(line_by_series.values())}"


def _convert_sample_value(value: float | datetime, unit_factor: int | None) -> float:
    if isinstance(value, datetime):
        return value.timestamp()
    if unit_factor is not None:
        value = round(value * unit_factor, 6)
    return value + 0  # Converts True to 1, and -0.0 to 0.0.


def _format_labels(labels: MetricLabels) -> str:
    if not labels:
        return ""
    label_pairs = ",".join(f'{name}="{_escape_label_value(value)}"' for name, value in labels.items())
    return "{" + label_pairs + "}"


def _escape_label_value(text: str) -> str:
    return _escape_text(text).replace('"', '\\"')


def _escape_text(text: str) -> str:
    """Escape `text` for a help line. The format escapes only the newline, so other controls become Python escapes."""
    lines = text.encode(errors="backslashreplace").decode().split("\n")
    return "\\n".join(escape_terminal(line).replace("\\", "\\\\") for line in lines)


def build_label_names(keys: Iterable[str]) -> list[str]:
    """Return a valid, distinct label name in snake case for each of `keys`, which are attributes or expressions."""
    label_names: list[str] = []
    for key in keys:
        words = re.findall(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+|[0-9]+", key)
        label_name = "_".join(words).lower()
        while not label_name[:1].isalpha() or label_name in (*label_names, *_RESERVED_LABEL_NAMES):
            label_name = f"by_{label_name}"
        label_names.append(label_name)
    return label_names


def build_labels(label_names: Sequence[str], label_values: Sequence[str]) -> MetricLabels:
    """Return the labels that pair `label_names` with `label_values`."""
    return dict(zip(label_names, label_values, strict=True))


def clamp_counter_decreases(metrics_text: str, previous_metrics_text: str) -> str:
    """Return `metrics_text`, with each slightly decreased counter restored to its value in `previous_metrics_text`.

    A run's final duration can be a second less than the queue reported. Prometheus would treat that decrease as a
    counter reset.
    """
    previous_value_by_series = {
        series: float(value) for series, value in _COUNTER_SAMPLE_PATTERN.findall(previous_metrics_text)
    }

    def clamp_sample(sample_match: re.Match[str]) -> str:
        series, value = sample_match[1], float(sample_match[2])
        previous_value = previous_value_by_series.get(series, value)
        if 0 < previous_value - value <= _COUNTER_DECREASE_TOLERANCE * previous_value:
            return f"{series} {previous_value!r}"
        return sample_match[0]

    return _COUNTER_SAMPLE_PATTERN.sub(clamp_sample, metrics_text)
