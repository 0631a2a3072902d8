"""Build the web page of `replay`, and render it as one HTML document that needs no network and no script."""

from datetime import datetime
from typing import NamedTuple, Unpack

import numpy as np
lazy from markupsafe import Markup

from userprio.commands.replay.command import (
    ReplayRowIndex,
    build_replay_row_index,
    build_report_from_replay,
    compute_replay_boundaries,
)
from userprio.commands.replay.notes import rank_rows_by_wait_change
from userprio.commands.replay.runner import ReplayOptions, ReplayResult, run_replay
from userprio.commands.replay.statistics import (
    SimulationOutcome,
    Verdict,
    compute_interval_slot_seconds,
)
from userprio.core.arrays import Ints
from userprio.core.groups import ROOT_GROUP
from userprio.core.periods import DAY, HOUR, to_local_datetime
from userprio.core.progress import ProgressCallback
from userprio.core.report import Report, Row, select_heading_notes
from userprio.core.text import format_duration
lazy from userprio.output.charts import (
    PANEL_CHART_SIZE,
    WIDE_CHART_SIZE,
    ChartSize,
    StepSeries,
    render_datetime_step_chart,
)
lazy from userprio.output.templates import render_template

_SERIES_COLORS = frozendict(real="#d3dae3", replayed="#3d6fb4", proposed="#d9730d")
_MAX_CHART_COUNT = 24
_MAX_SUMMARY_GROUPS = 5

_MAX_CHART_INTERVALS = 125
_CHART_INTERVAL_SECONDS = (1, 10, 30, 60, 300, 900, HOUR, 3 * HOUR, 6 * HOUR, DAY, 7 * DAY)


class ReplayUsageSeries(NamedTuple):
    """The mean number of slots in use in each interval."""

    real: list[float]
    replayed: list[float]
    proposed: list[float] | None = None


class ReplayPage(NamedTuple):
    """The contents of the web page: the report, and the usage over time in total and by group."""

    report: Report
    boundaries: list[datetime]
    """The start of each interval, and the end of the last."""
    total_series: ReplayUsageSeries
    series_by_group: dict[str, ReplayUsageSeries]

    def render_html(self) -> str:
        """Return the page as one self-contained HTML document."""
        return render_replay_page(self)


def _format_wait_cell(hours: float | None, is_signed: bool = False) -> str:
    return "–" if hours is None else format_duration(hours * HOUR, is_abbreviated=True, is_signed=is_signed)


def _render_usage_chart(page: ReplayPage, group_name: str, series: ReplayUsageSeries, size: ChartSize) -> Markup:
    lines = [StepSeries(series.replayed, _SERIES_COLORS["replayed"])]
    if series.proposed:
        lines.append(StepSeries(series.proposed, _SERIES_COLORS["proposed"]))
    return render_datetime_step_chart(
        f"Slots in use by {group_name}", page.boundaries, [StepSeries(series.real, _SERIES_COLORS["real"])], lines, size
    )


def _select_chart_rows(page: ReplayPage) -> list[Row]:
    """Return the rows whose usage changes most, or the largest if there is no proposal, in table order."""

    def get_sort_key(group_name: str) -> tuple[float, float]:
        series = page.series_by_group[group_name]
        slot_pairs = zip(series.proposed or series.replayed, series.replayed, strict=True)
        return sum(abs(proposed_slots - replayed_slots) for proposed_slots, replayed_slots in slot_pairs), sum(
            series.real
        )

    selected_names = sorted(page.series_by_group, key=get_sort_key, reverse=True)[:_MAX_CHART_COUNT]
    return [row for row in page.report.rows if row["group"] in selected_names]


def render_replay_page(page: ReplayPage) -> str:
    """Return `page` as an HTML document."""
    rows, heading_notes = page.report.rows, select_heading_notes(page.report.notes)
    root_label = next(column.root_label for column in page.report.columns if column.root_label)

    def format_group(row: Row) -> str:
        return root_label if row["group"] == ROOT_GROUP else str(row["group"])

    return render_template(
        "userprio.commands.replay",
        "replay.html",
        format_wait=_format_wait_cell,
        format_group=format_group,
        report=page.report,
        heading_notes=heading_notes,
        has_proposal=page.total_series.proposed is not None,
        series_colors=_SERIES_COLORS,
        summary_cards=[
            ("Wait longer", rank_rows_by_wait_change(rows, Verdict.LONGER, Verdict.NEVER_STARTED)),
            ("Wait less", rank_rows_by_wait_change(rows, Verdict.SHORTER)),
        ],
        max_card_rows=_MAX_SUMMARY_GROUPS,
        never_started_verdict=Verdict.NEVER_STARTED,
        total_charts=[
            _render_usage_chart(page, "all these groups", page.total_series, size)
            for size in (WIDE_CHART_SIZE, PANEL_CHART_SIZE)
        ],
        panels=[
            (row, _render_usage_chart(page, format_group(row), page.series_by_group[row["group"]], PANEL_CHART_SIZE))
            for row in _select_chart_rows(page)
        ],
    )


def build_replay_page(*, on_progress: ProgressCallback | None = None, **options: Unpack[ReplayOptions]) -> ReplayPage:
    """Return the web page of `replay` for `options`. `every` sets only the charts' interval."""
    result, depth = run_replay(options, on_progress), options.get("depth")
    report = build_report_from_replay(result, depth, every=None)
    boundaries = np.array(_compute_chart_boundaries(result, options.get("every")))
    row_index = build_replay_row_index(result, result.selected_groups, depth)
    series_by_group = dict(zip(row_index.group_names, _build_usage_series(result, row_index, boundaries), strict=True))
    [total_series] = _build_usage_series(result, row_index.total_row_index, boundaries)
    return ReplayPage(
        report,
        [to_local_datetime(boundary, result.calendar.zone) for boundary in boundaries.tolist()],
        total_series,
        {row["group"]: series_by_group[row["group"]] for row in report.rows},
    )


def _compute_chart_boundaries(result: ReplayResult, every: str | None) -> list[int]:
    if every:
        return compute_replay_boundaries(result, every)
    period = result.period
    interval_seconds = next(
        (
            interval_seconds
            for interval_seconds in _CHART_INTERVAL_SECONDS
            if period.duration_seconds <= interval_seconds * _MAX_CHART_INTERVALS
        ),
        _CHART_INTERVAL_SECONDS[-1],
    )
    return [*range(period.start, period.end, interval_seconds), period.end]


def _build_usage_series(result: ReplayResult, row_index: ReplayRowIndex, boundaries: Ints) -> list[ReplayUsageSeries]:
    """Return the usage series of each row of `row_index`."""

    def compute_mean_slots(outcome: SimulationOutcome) -> list[list[float]]:
        slot_seconds = compute_interval_slot_seconds(
            outcome.usage_intervals, row_index.row_index_by_submitter, len(row_index.group_names), boundaries
        )
        return list((slot_seconds / np.diff(boundaries)).tolist())

    if result.proposed:
        return list(
            map(
                ReplayUsageSeries,
                compute_mean_slots(result.real),
                compute_mean_slots(result.replayed),
                compute_mean_slots(result.proposed),
                strict=True,
            )
        )
    return list(
        map(ReplayUsageSeries, compute_mean_slots(result.real), compute_mean_slots(result.replayed), strict=True)
    )
