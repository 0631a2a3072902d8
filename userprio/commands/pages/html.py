"""Render the page of `report` or `usage` as one HTML document that needs no network and no script.

The charts contain no names: legends are in the HTML, where they can wrap.
"""

import colorsys
import math
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.patches import Polygon

from userprio.commands.budget.command import format_award_group, format_award_unit
from userprio.commands.pages.formatted_tables import (
    AUTO_PRECISION,
    build_award_table,
    build_group_tables,
    build_project_table,
    build_usage_page_table,
    build_user_table,
    collapse_group_tables,
    format_page_cell,
    select_informative_columns,
)
from userprio.commands.pages.model import AwardBurnDown, ColorIndex, Page, UsageSeries
from userprio.commands.pages.summary import (
    build_glossary,
    build_headline_metrics,
    build_summary_sentences,
    find_quota_deviations,
    format_coverage_caveat,
    format_long_date,
    format_page_percent,
    sort_awards_by_relevance,
)
from userprio.core.arrays import divide_or_default
from userprio.core.periods import HOUR, Period, TimeZone, get_time_zone_name
from userprio.core.report import Column
from userprio.output.charts import (
    MISSING_DATA_COLOR,
    NARROW_CHART_SIZE,
    SMALL_CHART_SIZE,
    WIDE_CHART_SIZE,
    ChartSize,
    StepSeries,
    render_step_chart,
    render_svg_chart,
    to_axis_dates,
)
from userprio.output.templates import render_template

_GROUP_PALETTE = (
    *("#3f9a78", "#e08a2e", "#8468b8", "#3d6fb4", "#c4524f", "#5fb0d0"),
    *("#c9ad33", "#c56fa0", "#7a5a44", "#8fbf5a", "#27476e", "#f0b48c"),
    *("#1f6b4f", "#8c2f52", "#b9cdf0", "#6e7420", "#f08fa0", "#4b3380", "#8fdcc8", "#f2dc6d"),
)
_NON_GROUP_PALETTE = ("#35607a", "#8cc5c0", "#b5683c", "#e8c87a", "#66508c", "#c3b1dd", "#5b7f3a", "#e3a0a0")
"""For users and other labels, so that they are not mistaken for groups."""
_OTHERS_COLOR, _LINE_COLOR = "#a3abb6", "#1d2530"
_LIGHTNESS_LEVELS = (0.36, 0.52, 0.68)
_HUE_INCREMENT = 0.381966
"""The golden angle as a fraction of a turn, so that successive hues do not repeat."""


_MAX_CARD_ROWS, _MAX_BURN_DOWN_CHARTS, _MAX_VISIBLE_AWARDS = 4, 4, 10
_EXCESS_COLUMN = Column("excess_hours", format_spec=AUTO_PRECISION)


def get_hex_color(color_index: ColorIndex) -> str:
    """Return the color of `color_index` as "#rrggbb". Colors beyond the group palette are generated."""
    if color_index is None:
        return _OTHERS_COLOR
    if color_index < 0:
        return _NON_GROUP_PALETTE[(-1 - color_index) % len(_NON_GROUP_PALETTE)]
    if color_index < len(_GROUP_PALETTE):
        return _GROUP_PALETTE[color_index]
    hue, lightness = color_index * _HUE_INCREMENT % 1, _LIGHTNESS_LEVELS[color_index % len(_LIGHTNESS_LEVELS)]
    return to_hex(colorsys.hls_to_rgb(hue, lightness, 0.5))


def render_usage_chart(label: str, series: UsageSeries, zone: TimeZone, size: ChartSize) -> Markup:
    """Render the mean slots in use in each interval of `series`, so that a layer's area equals its slot hours."""
    interval_hours = np.diff(series.boundaries) / HOUR
    areas = [
        StepSeries(
            divide_or_default(np.array(layer.slot_hours), interval_hours, 0).tolist(), get_hex_color(layer.color_index)
        )
        for layer in series.layers
    ]
    lines = []
    if np.isfinite(series.limit_slots).any():
        lines.append(StepSeries(series.limit_slots, _LINE_COLOR, line_style="--"))
    return render_step_chart(label, series.boundaries, zone, areas, lines, size, series.missing_periods)


def render_burn_down_chart(label: str, burn_down: AwardBurnDown, zone: TimeZone, size: ChartSize) -> Markup:
    """Render the remaining amount of `burn_down`, and the constant rate that would exhaust it on its last day."""
    award_end = burn_down.budget_row["end"]
    period = Period(burn_down.boundaries[0], burn_down.boundaries[-1])
    if award_end:
        period = period._replace(end=int(award_end.timestamp()))
    axis_dates, remaining_amounts = to_axis_dates(burn_down.boundaries), np.maximum(burn_down.remaining_amounts, 0)

    def draw_burn_down(axes: Axes) -> None:
        vertices = [(axis_dates[0], 0), *zip(axis_dates, remaining_amounts, strict=True), (axis_dates[-1], 0)]
        axes.add_artist(
            Polygon(vertices, color=get_hex_color(burn_down.color_index), linewidth=0, gid="left")
        ).set_clip_on(False)
        if award_end:
            axes.plot(
                to_axis_dates(period),
                [remaining_amounts[0], 0],
                "--",
                color=_LINE_COLOR,
                linewidth=1,
                clip_on=False,
                gid="pace",
            )

    return render_svg_chart(label, draw_burn_down, period, zone, remaining_amounts[0], size)


class _QuotaCard(NamedTuple):
    heading: str
    rows: list[tuple[str, str]]
    """Each group's name and formatted deviation."""
    omitted_count: int


class _ChartPanel(NamedTuple):
    name: str
    subtitle: str
    chart: Markup


def render_report_page(page: Page) -> str:
    """Return `page` as an HTML document."""
    heading = page.heading
    collapsed_tables = collapse_group_tables(page, build_group_tables(page))
    known_burn_downs = [
        burn_down for burn_down in sort_awards_by_relevance(page) if burn_down.budget_row["used"] is not None
    ]
    chart_label = "Slots in use, on average"
    return render_template(
        "userprio.commands.pages",
        "report.html",
        page=page,
        title=_format_page_title(page),
        zone_name=get_time_zone_name(heading.period.start, heading.zone),
        creation_date=format_long_date(heading.creation_time),
        summary_sentences=build_summary_sentences(page),
        coverage_caveat=format_coverage_caveat(page),
        headlines=build_headline_metrics(page),
        glossary=build_glossary(page),
        cards=_build_quota_cards(page),
        main_charts=[
            render_usage_chart(chart_label, page.series, heading.zone, size)
            for size in (WIDE_CHART_SIZE, NARROW_CHART_SIZE)
        ],
        has_limit=any(map(math.isfinite, page.series.limit_slots)),
        quota_panels=[_build_quota_panel(page, series) for series in page.panel_series],
        group_tables=collapsed_tables.top_level_tables,
        subtree_tables=collapsed_tables.subtree_tables,
        award_table=build_award_table(page),
        max_visible_awards=_MAX_VISIBLE_AWARDS,
        burn_down_panels=[
            _build_burn_down_panel(page, burn_down) for burn_down in known_burn_downs[:_MAX_BURN_DOWN_CHARTS]
        ],
        user_table=build_user_table(page),
        project_table=build_project_table(page),
        usage_table=build_usage_page_table(page),
        get_hex_color=get_hex_color,
        missing_data_color=MISSING_DATA_COLOR,
    )


def _format_page_title(page: Page) -> str:
    if page.total.name:
        return f"{page.total.name}: {page.heading.period_name}"
    return f"Computing use, {page.heading.period_name}"


def _build_quota_cards(page: Page) -> list[_QuotaCard]:
    cards = []
    for heading, page_rows in find_quota_deviations(page).items():
        displayed_rows = page_rows[:_MAX_CARD_ROWS]
        columns = select_informative_columns([_EXCESS_COLUMN], [page_row.figures for page_row in displayed_rows])
        formatted_rows = [
            (page_row.name, format_page_cell(abs(page_row.figures["excess_hours"]), columns[0]))
            for page_row in displayed_rows
        ]
        cards.append(_QuotaCard(heading, formatted_rows, len(page_rows) - len(displayed_rows)))
    return cards


def _build_quota_panel(page: Page, series: UsageSeries) -> _ChartPanel:
    name = series.layers[0].name
    quota_fraction = next(page_row.figures["share_of_quota"] for page_row in page.peer_rows if page_row.name == name)
    chart = render_usage_chart(f"Slots in use by {name}", series, page.heading.zone, SMALL_CHART_SIZE)
    if quota_fraction is None:
        return _ChartPanel(name, "", chart)
    return _ChartPanel(name, f"{format_page_percent(quota_fraction)} of its quota", chart)


def _build_burn_down_panel(page: Page, burn_down: AwardBurnDown) -> _ChartPanel:
    group_name = format_award_group(burn_down.budget_row)
    chart = render_burn_down_chart(
        f"What is left of the award of {group_name}", burn_down, page.heading.zone, SMALL_CHART_SIZE
    )
    return _ChartPanel(group_name, f"{format_award_unit(burn_down.budget_row, page.heading.currency)} left", chart)
