"""Renders the `status` report for a terminal, for Prometheus, and as the output of a Nagios or Icinga plugin."""

import enum
import re
from collections.abc import Mapping, Sequence

from userprio.core.report import Formatter, Report, TextLayout
from userprio.core.text import escape_terminal, format_count, wrap_text
from userprio.output.prometheus import MetricSpec, render_age_gauge, render_metrics, render_unlabeled_metrics

_PERFDATA_KEYS = ("jobs", "gaps", "doubtful_jobs", "skipped_records")
_COLUMN_GAP_WIDTH = 2
_MIN_TEXT_WIDTH = 20

_STATUS_GAUGES = (
    MetricSpec("jobs", "jobs", "Finished jobs stored."),
    MetricSpec("uncharged_jobs", "uncharged_jobs", "Finished jobs that are stored but not charged."),
    MetricSpec("snapshots", "snapshots", "Snapshots of the accountant stored."),
    MetricSpec("skipped_records", "skipped_records", "Records that could not be charged."),
    MetricSpec("doubtful_jobs", "doubtful_jobs", "Jobs that are charged for their known runs, not their totals."),
    MetricSpec("gaps", "gaps", "Open gaps in the history."),
    MetricSpec("start", "coverage_start_timestamp_seconds", "Start of the time covered."),
    MetricSpec("end", "newest_data_timestamp_seconds", "Time of the newest data."),
)
_SOURCE_GAUGES = (
    MetricSpec("read", "source_read_timestamp_seconds", "When a source was last read."),
    MetricSpec("failing", "source_failing", "1 if the last attempt to read a source failed."),
)
_SCHEDD_GAUGES = (
    MetricSpec("end", "schedd_covered_timestamp_seconds", "Time up to which a schedd's jobs are stored."),
    MetricSpec("gaps", "schedd_gaps", "Open gaps in a schedd's history."),
)


class ServiceState(enum.IntEnum):
    """The result of a Nagios plugin. The value is its exit code."""

    OK = 0
    WARNING = 1
    CRITICAL = 2
    UNKNOWN = 3


def get_service_state(report: Report) -> ServiceState:
    """Return CRITICAL if `report` has overdue data, WARNING if it has any other warning, and otherwise OK.

    Overdue data is the more urgent, because its jobs can still be ingested. A gap has already occurred.
    """
    if report.facts["overdue"]:
        return ServiceState.CRITICAL
    if report.warnings:
        return ServiceState.WARNING
    return ServiceState.OK


def render_nagios_status(report: Report) -> str:
    """Return the plugin output for `report`: its problems, most urgent first, or else a summary."""
    facts = report.facts
    problems = list(dict.fromkeys([*facts["overdue"], *report.warnings]))
    summary = f"{format_count(facts['jobs'], 'job')} of {format_count(len(facts['schedds']), 'schedd')}, and no gap"
    perfdata = " ".join(f"{key}={facts[key]}" for key in _PERFDATA_KEYS)
    return _format_plugin_output(get_service_state(report), problems or [summary], perfdata)


def render_nagios_error(message: str) -> str:
    """Return the plugin output for the error `message`, with the state UNKNOWN."""
    return _format_plugin_output(ServiceState.UNKNOWN, message.split("\n"), "")


def _format_plugin_output(state: ServiceState, lines: Sequence[str], perfdata: str) -> str:
    """Return `lines`, with `state` before and `perfdata` after the first line."""
    # "|" starts the performance data, so a message must not contain it.
    first_line, *remaining_lines = (escape_terminal(line).replace("|", "/") for line in lines)
    status_line = f"USERPRIO {state.name} - {first_line}"
    if perfdata:
        status_line += f" | {perfdata}"
    return "".join(f"{line}\n" for line in (status_line, *remaining_lines))


def render_status_gauges(report: Report, _layout: TextLayout) -> str:
    """Return the facts of `report` as Prometheus gauges. Retired schedds are omitted."""
    facts = report.facts
    source_rows = [({"source": source["name"]}, source) for source in facts["sources"]]
    schedd_rows = [({"schedd": schedd["name"]}, schedd) for schedd in facts["schedds"] if not schedd["retired"]]
    return (
        render_unlabeled_metrics(_STATUS_GAUGES, facts)
        + render_metrics(_SOURCE_GAUGES, source_rows)
        + render_metrics(_SCHEDD_GAUGES, schedd_rows)
        + render_age_gauge("newest_data", facts["end"])
    )


def render_status_table(report: Report, layout: TextLayout) -> str:
    """Return `report` in two columns: each item's kind, and its description wrapped to the width of `layout`."""
    rows = (report.display_report or report).rows
    indent_width = max(len(row["kind"]) for row in rows) + _COLUMN_GAP_WIDTH
    lines = [*wrap_text(escape_terminal(report.title), layout.width), ""]
    for row in rows:
        first_line, *remaining_lines = _wrap_at_clauses(escape_terminal(row["description"]), layout.width, indent_width)
        lines.append(row["kind"].ljust(indent_width) + first_line)
        lines += [" " * indent_width + line for line in remaining_lines]
    return "".join(f"{line.rstrip()}\n" for line in lines)


def _wrap_at_clauses(text: str, line_width: int | None, indent_width: int) -> list[str]:
    """Wrap `text` to `line_width` minus `indent_width`; None is no limit. A long path is never broken.

    Lines break after commas where possible, so that a date and its time stay on one line.
    """
    if line_width is None:
        return [text]
    text_width = max(line_width - indent_width, _MIN_TEXT_WIDTH)
    lines: list[str] = []
    for clause in re.split("(?<=,) ", text):
        if lines and len(f"{lines[-1]} {clause}") <= text_width:
            lines[-1] += f" {clause}"
        else:
            lines += wrap_text(clause, text_width, hanging_indent=0)
    return lines or [text]


STATUS_FORMATTERS: Mapping[str, Formatter] = frozendict(table=render_status_table, prometheus=render_status_gauges)
