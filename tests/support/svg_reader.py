"""Parse a web page's tables by their headings, and its SVG charts by their axis labels."""

import html
import itertools
import re
from datetime import datetime
from xml.etree import ElementTree

from tests.support.ad_builders import HOUR


def parse_table(page_html, section_id):
    """Return the cell texts of the first table in `section_id`, by row name and then by column heading."""
    table_html = re.search(rf'(?s)id="{section_id}">.*?<table>(.*?)</table>', page_html)[1]
    (_, *headings), *rows = (
        map(_extract_text, re.findall(r"(?s)<t[hd]\b.*?</t[hd]>", row_html))
        for row_html in table_html.split("</tr>")[:-1]
    )
    return {row_name: dict(zip(headings, cells, strict=True)) for row_name, *cells in rows}


def parse_column(page_html, section_id, heading):
    """Return the cell texts under `heading` in the first table in `section_id`, by row name."""
    return {row_name: cells[heading] for row_name, cells in parse_table(page_html, section_id).items()}


def parse_legend(page_html):
    """Return the label of each color in the main chart."""
    legend_html = re.search(r'(?s)<p class="legend">(.*?)</p>', page_html)[1]
    entries = re.findall(r'background: (#\w+)"></i>(.*?)</span>', legend_html)
    return {color: _extract_text(label) for color, label in entries}


def parse_charts(page_html):
    """Return the charts of `page_html` in document order."""
    return [SvgChart(markup) for markup in re.findall(r"(?s)<svg .*?</svg>", page_html)]


def _extract_text(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup)).strip()


def _parse_vertices(path):
    return [(float(x), float(y)) for x, y in re.findall(r"[ML] (\S+) (\S+)", path.get("d"))]


class SvgChart:
    """One chart. In each method, `start_time` and `end_time` are the values at the ends of the date axis."""

    def __init__(self, markup):
        self._svg = ElementTree.fromstring(markup)
        self.date_ticks = [(label, x) for label, (x, _) in self._parse_ticks("xtick")]
        (min_label, (_, self._baseline_y)), *_, (max_label, (_, max_tick_y)) = self._parse_ticks("ytick")
        assert min_label == "0"
        self._units_per_point = float(max_label.replace(",", "")) / (self._baseline_y - max_tick_y)
        (self._left_x, _), (self._right_x, _) = _parse_vertices(self._find_groups("ytick")[0].find(".//path"))

    def parse_shapes(self, css_class, start_time, end_time):
        """Return the color and the (time, value) vertices of each shape with `css_class`."""
        return [
            (
                re.search(r"#\w+", path.get("style"))[0],
                [
                    (self._convert_to_time(x, start_time, end_time), (self._baseline_y - y) * self._units_per_point)
                    for x, y in _parse_vertices(path)
                ],
            )
            for group in self._find_groups(css_class)
            for path in group.iter("path")
        ]

    def compute_slot_hours_by_color(self, start_time, end_time):
        """Return the area of each layer in slot hours."""
        slot_hours_by_color = {}
        for color, vertices in self.parse_shapes("layer", start_time, end_time):
            segments = list(itertools.pairwise([*vertices, vertices[0]]))
            assert all(x1 == x2 or y1 == y2 for (x1, y1), (x2, y2) in segments), "a segment is not axis-parallel"
            slot_hours_by_color[color] = sum((x2 - x1) * y1 for (x1, y1), (x2, _) in segments) / HOUR
        return slot_hours_by_color

    def compute_tick_times(self, start_time, end_time, zone):
        """Return each label of the date axis, with the time in `zone` at its position."""
        return [
            (label, datetime.fromtimestamp(round(self._convert_to_time(x, start_time, end_time)), zone))
            for label, x in self.date_ticks
        ]

    def _find_groups(self, css_class):
        return [group for group in self._svg.iter("g") if group.get("class", "").startswith(css_class)]

    def _parse_ticks(self, css_class):
        return [
            (tick.find(".//text").text, _parse_vertices(tick.find(".//path"))[0])
            for tick in self._find_groups(css_class)
        ]

    def _convert_to_time(self, x, start_time, end_time):
        return start_time + (x - self._left_x) / (self._right_x - self._left_x) * (end_time - start_time)
