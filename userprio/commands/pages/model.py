"""The contents of the web page of `report` or `usage`, as plain values."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

from userprio.core.periods import Period, TimeZone
from userprio.core.report import Column, Report, Row

type ColorIndex = int | None
"""An index into the group palette if it is 0 or more, and into the palette for users and other labels if negative.

None is the gray of the remainder.
"""


class ChartLayer(NamedTuple):
    """One area of a stacked chart."""

    name: str
    color_index: ColorIndex
    slot_hours: Sequence[float]
    """One value per interval."""


class UsageSeries(NamedTuple):
    """The usage in each interval of a period."""

    boundaries: Sequence[int]
    layers: Sequence[ChartLayer]
    """Their sum is the total usage."""
    limit_slots: Sequence[float] = ()
    """The quota or the pool size in each interval. NaN means unknown."""
    missing_periods: Sequence[Period] = ()


class PageTableRow(NamedTuple):
    """One row of a table of groups, users or projects."""

    name: str
    figures: Row
    """The metrics under the keys of `usage` and `report`, and `change` as a fraction."""
    indent_level: int = 0
    """The depth below the page's total row."""
    color_index: ColorIndex = None


class AwardBurnDown(NamedTuple):
    """An award's row in `budget`, and its remaining amount at each of `boundaries`."""

    budget_row: Row
    color_index: ColorIndex
    boundaries: Sequence[int]
    remaining_amounts: Sequence[float]


class ComparisonPeriod(NamedTuple):
    """The previous period, against which `change` is computed."""

    name: str
    calendar_unit: str | None
    """A unit such as "month", if the period is exactly one such unit."""
    is_partial: bool
    """Whether only its start is compared, because the data ends inside the page's period."""


class PageHeading(NamedTuple):
    """The site, period and creation time of a page."""

    site_name: str
    currency: str
    period: Period
    period_name: str
    """The display name of `period`, such as "March 2026"."""
    zone: TimeZone
    creation_time: datetime


class Page(NamedTuple):
    """The contents of one web page."""

    report: Report
    """The report that the command prints in its other formats."""
    heading: PageHeading
    total: PageTableRow
    """The total of the selected groups. Its name is empty for the whole pool."""
    series: UsageSeries
    notes: Sequence[str]
    warnings: Sequence[str]
    """The warnings of `report` that concern the selected groups."""
    formatter: Callable[[Page], str]
    """The implementation of `render_html`. It is a field because its module imports this one."""
    comparison_period: ComparisonPeriod | None = None
    caveats: Sequence[str] = ()
    """Notes that change how the metrics must be read, shown at the top of the page."""
    group_rows: Sequence[PageTableRow] = ()
    """In depth-first order, each with the metrics of its subtree."""
    peer_rows: Sequence[PageTableRow] = ()
    """The highest groups that can be compared, by descending usage. Their subtrees are disjoint."""
    panel_series: Sequence[UsageSeries] = ()
    """The usage and quota of each of the largest peer groups."""
    user_rows: Sequence[PageTableRow] = ()
    project_rows: Sequence[PageTableRow] = ()
    burn_downs: Sequence[AwardBurnDown] = ()
    usage_table: Report | None = None
    """The display table of `usage`. None on a page of `report`."""
    quota_columns: Sequence[Column] = ()
    """The columns of the quota table, if `--columns` selects them."""

    def render_html(self) -> str:
        """Return the page as one self-contained HTML document."""
        return self.formatter(self)
