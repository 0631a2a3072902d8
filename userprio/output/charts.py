# mypy: allow-untyped-calls
"""Render charts with a date axis as inline SVG that needs no script, font or other file."""

import io
from collections.abc import Callable, Sequence
from datetime import datetime, tzinfo
from typing import NamedTuple
from xml.etree import ElementTree

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import StepPatch
from numpy.typing import ArrayLike

from userprio.core.arrays import Floats
from userprio.core.periods import DAY, HOUR, Period, TimeZone
from userprio.core.text import escape_terminal
from userprio.core.time_zones import find_local_zone

_MATPLOTLIB_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "userprio",  # Without a salt, the ids differ between renderings.
    "path.simplify": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#aab1bb",
    "axes.axisbelow": True,
    "grid.color": "#dde2e8",
    **dict.fromkeys(("xtick.labelcolor", "ytick.labelcolor"), "#566170"),
    **dict.fromkeys(("xtick.bottom", "ytick.left"), False),
}
_POINTS_PER_INCH = 72
_POINTS_PER_LABEL, _POINTS_PER_DIGIT = 38, 6
_RIGHT_MARGIN_POINTS, _TOP_MARGIN_POINTS, _BOTTOM_MARGIN_POINTS = 20, 8, 22
_Y_LIMIT_FACTOR = 1.06

MISSING_DATA_COLOR = "#f6e3df"


class ChartSize(NamedTuple):
    """The size of a chart in points. A page scales the chart and its text together."""

    width: int
    height: int


class _TickSpec(NamedTuple):
    """The positions and labels of the date ticks at one spacing."""

    min_spacing_seconds: int
    make_locator: Callable[[tzinfo], dates.DateLocator]
    label_format: str
    boundary_label_format: str
    """For a tick at midnight or, if the ticks are months, at the start of a year."""

    def format_label(self, local_time: datetime) -> str:
        """Return the label of the tick at `local_time`."""
        is_boundary = not (local_time.hour or local_time.minute)
        if self.min_spacing_seconds > 14 * DAY:
            is_boundary = local_time.month == 1
        date_format = self.boundary_label_format if is_boundary else self.label_format
        return local_time.strftime(date_format)


class StepSeries(NamedTuple):
    """One value per interval. In a line, None or NaN leaves a gap."""

    values: Sequence[float | None]
    color: str
    line_style: str = "-"


WIDE_CHART_SIZE = ChartSize(720, 200)
NARROW_CHART_SIZE = ChartSize(290, 170)
PANEL_CHART_SIZE = ChartSize(260, 125)
SMALL_CHART_SIZE = ChartSize(210, 115)


def _make_minute_ticks(minutes: int) -> _TickSpec:
    return _TickSpec(minutes * 60, lambda zone: dates.MinuteLocator(range(0, 60, minutes), tz=zone), "%H:%M", "%-d %b")


def _make_hour_ticks(hours: int) -> _TickSpec:
    return _TickSpec(hours * HOUR, lambda zone: dates.HourLocator(range(0, 24, hours), tz=zone), "%H:%M", "%-d %b")


def _make_day_ticks(days: int) -> _TickSpec:
    return _TickSpec(days * DAY, lambda zone: dates.DayLocator(interval=days, tz=zone), "%-d %b", "%-d %b")


def _make_month_ticks(months: int) -> _TickSpec:
    return _TickSpec(months * 28 * DAY, lambda zone: dates.MonthLocator(range(1, 13, months), tz=zone), "%b", "%Y")


def _make_year_ticks(years: int) -> _TickSpec:
    return _TickSpec(years * 365 * DAY, lambda zone: dates.YearLocator(years, tz=zone), "%Y", "%Y")


_TICK_SPECS = (
    *map(_make_minute_ticks, (1, 2, 5, 15, 30)),
    *map(_make_hour_ticks, (1, 2, 3, 6, 12)),
    *map(_make_day_ticks, (1, 2, 3)),
    _TickSpec(7 * DAY, lambda zone: dates.DayLocator((1, 8, 15, 22), tz=zone), "%-d %b", "%-d %b"),
    _TickSpec(14 * DAY, lambda zone: dates.DayLocator((1, 15), tz=zone), "%-d %b", "%-d %b"),
    *map(_make_month_ticks, (1, 2, 3, 6)),
    *map(_make_year_ticks, (1, 2, 5, 10, 100)),
)


def to_axis_dates(timestamps: ArrayLike) -> Floats:
    """Convert Unix `timestamps` to matplotlib date numbers."""
    axis_dates: Floats = dates.date2num(np.asarray(timestamps, np.int64).astype("datetime64[s]"))
    return axis_dates


def render_svg_chart(
    label: str, draw_artists: Callable[[Axes], None], period: Period, zone: TimeZone, max_value: float, size: ChartSize
) -> Markup:
    """Return the SVG of what `draw_artists` adds to axes that span `period` and 0 to `max_value`.

    `label` is the text for screen readers. An artist's gid becomes its CSS class.
    """
    with matplotlib.style.context(["default", _MATPLOTLIB_STYLE]):
        figure = Figure(figsize=(size.width / _POINTS_PER_INCH, size.height / _POINTS_PER_INCH))
        y_limit = _Y_LIMIT_FACTOR * max_value or 1
        y_ticks = [
            tick for tick in ticker.MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, y_limit) if tick <= y_limit
        ]
        y_labels = [f"{tick:,.12g}" for tick in y_ticks]
        left_margin_points = max(_RIGHT_MARGIN_POINTS, 8 + _POINTS_PER_DIGIT * max(map(len, y_labels)))
        axes_width, axes_height = (
            size.width - left_margin_points - _RIGHT_MARGIN_POINTS,
            size.height - _BOTTOM_MARGIN_POINTS - _TOP_MARGIN_POINTS,
        )
        axes = figure.add_axes(
            (
                left_margin_points / size.width,
                _BOTTOM_MARGIN_POINTS / size.height,
                axes_width / size.width,
                axes_height / size.height,
            )
        )
        axes.set(xlim=to_axis_dates([period.start, max(period.end, period.start + 1)]), ylim=(0, y_limit))
        axes.set_yticks(y_ticks, y_labels)
        axes.grid(clip_on=False)
        _set_date_ticks(axes, period.duration_seconds * _POINTS_PER_LABEL / axes_width, zone or find_local_zone())
        draw_artists(axes)
        # Automatic positioning of these measures every tick label, which takes longer than the drawing.
        axes.set_title("", y=1)
        axes.xaxis.set_label_coords(0, 0)
        axes.yaxis.set_label_coords(0, 0)
        document = io.BytesIO()
        figure.savefig(document, format="svg", transparent=True, metadata={"Date": None})
    return _convert_to_inline_svg(document.getvalue(), label, size)


def _set_date_ticks(axes: Axes, label_width_seconds: float, zone: tzinfo) -> None:
    """Set the densest date ticks whose labels, each `label_width_seconds` wide, do not overlap."""
    tick_spec = next(spec for spec in _TICK_SPECS if spec.min_spacing_seconds >= label_width_seconds)
    start, end = axes.get_xlim()
    candidate_positions = tick_spec.make_locator(zone).tick_values(*dates.num2date([start, end], zone))
    positions = np.unique([position for position in candidate_positions if start <= position <= end] or [start])
    # A tick in an hour that daylight saving time skips moves to the next hour, where its label may overlap.
    positions = positions[np.diff(positions, append=np.inf) * DAY > 0.9 * label_width_seconds]
    axes.set_xticks(positions, [tick_spec.format_label(local_time) for local_time in dates.num2date(positions, zone)])


def _convert_to_inline_svg(document: bytes, label: str, size: ChartSize) -> Markup:
    """Remove the prolog, style sheet and ids from `document`, because a page contains several charts."""
    figure_element = next(child for child in ElementTree.fromstring(document) if child.get("id") == "figure_1")
    for element in figure_element.iter():
        element.tag, element.tail = element.tag.rpartition("}")[2], None
        if element.tag == "g" and "id" in element.attrib:
            element.set("class", element.attrib.pop("id"))
        if element.tag != "text":
            element.text = None
    svg = ElementTree.Element(
        "svg", {"viewBox": f"0 0 {size.width} {size.height}", "role": "img", "aria-label": escape_terminal(label)}
    )
    svg.append(figure_element)
    return Markup(ElementTree.tostring(svg, encoding="unicode"))


def render_datetime_step_chart(
    label: str,
    boundaries: Sequence[datetime],
    areas: Sequence[StepSeries],
    lines: Sequence[StepSeries],
    size: ChartSize = WIDE_CHART_SIZE,
) -> Markup:
    """Call `render_step_chart` with the timestamps and the time zone of `boundaries`."""
    zones = {boundary.tzinfo for boundary in boundaries}  # Local times have several if the UTC offset changes.
    timestamps = [int(boundary.timestamp()) for boundary in boundaries]
    zone = zones.pop() if len(zones) == 1 else None
    return render_step_chart(label, timestamps, zone, areas, lines, size)


def render_step_chart(
    label: str,
    boundaries: Sequence[int],
    zone: TimeZone,
    areas: Sequence[StepSeries],
    lines: Sequence[StepSeries],
    size: ChartSize,
    shaded_periods: Sequence[Period] = (),
) -> Markup:
    """Render `areas` stacked from the bottom up, `lines` over them, and `shaded_periods` behind them.

    `boundaries` has the start of each interval and the end of the last.
    """
    axis_dates = to_axis_dates(boundaries)
    cumulative_values = np.nancumsum(
        [np.zeros(len(boundaries) - 1), *(np.array(area.values, float) for area in areas)], axis=0
    )
    line_values = [np.array(line.values, float) for line in lines]

    def draw_series(axes: Axes) -> None:
        for period in shaded_periods:
            axes.axvspan(
                *to_axis_dates(period), color=MISSING_DATA_COLOR, linewidth=0, zorder=0, clip_on=False, gid="missing"
            )
        # Unlike `add_patch`, `add_artist` skips the slow update of the data limits.
        for area, lower_values, upper_values in zip(areas, cumulative_values[:-1], cumulative_values[1:], strict=True):
            patch = StepPatch(upper_values, axis_dates, baseline=lower_values, color=area.color, linewidth=0)
            axes.add_artist(patch).set(gid="layer", clip_on=False)
        for line, values in zip(lines, line_values, strict=True):
            patch = StepPatch(values, axis_dates, baseline=None, fill=False, color=line.color)  # type: ignore[arg-type]
            axes.add_artist(patch).set(gid="limit", clip_on=False, linestyle=line.line_style, lw=1.2)

    max_value = np.nanmax(np.concatenate([cumulative_values[-1], *line_values]))
    return render_svg_chart(label, draw_series, Period(boundaries[0], boundaries[-1]), zone, max_value, size)
