"""The contents of the site file: rates, awards, moves and schedd lifetimes.

They are applied when a report is built, and never change a stored record.
"""

from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

from userprio.core.groups import ROOT_GROUP
from userprio.core.periods import (
    ALL_TIME,
    DEFAULT_FISCAL_YEAR_START,
    MAX_TIMESTAMP,
    Calendar,
    FiscalYearStart,
    Period,
    TimeZone,
    compute_midnight_timestamp,
)
from userprio.core.time_parsing import parse_time_zone

METRIC_KEY_BY_PRICE_KEY = frozendict(
    slot_hour="slot_hours", core_hour="core_hours", gpu_hour="gpu_hours", gb_hour="memory_gb_hours"
)
"""The metric by which each price of a rate is multiplied."""
AWARD_UNITS = ("slot_hours", "core_hours", "gpu_hours", "cost")
"""The metrics in which an award can be specified."""


class DateRange(NamedTuple):
    """The local dates from `since` up to, but excluding, `until`. None is an open side."""

    since: date | None = None
    until: date | None = None

    def to_period(self, zone: TimeZone) -> Period:
        """Return the period between the midnights of `since` and `until` in `zone`."""
        start = compute_midnight_timestamp(self.since, zone) if self.since else 0
        end = compute_midnight_timestamp(self.until, zone) if self.until else MAX_TIMESTAMP
        return Period(start, end)

    def overlaps(self, other: DateRange) -> bool:
        """Return whether any day is in both this range and `other`."""
        later_start = max(self.since or date.min, other.since or date.min)
        earlier_end = min(self.until or date.max, other.until or date.max)
        return later_start < earlier_end


class Rate(NamedTuple):
    """A `[[rate]]` entry: the prices per unit that apply in `date_range`."""

    date_range: DateRange
    slot_hour: float = 0.0
    core_hour: float = 0.0
    gpu_hour: float = 0.0
    gb_hour: float = 0.0
    bill_waste: bool = True


class Award(NamedTuple):
    """An `[[award]]` entry: `amount` of `unit` for the entire subtree of `group`."""

    group: str
    date_range: DateRange
    unit: str
    amount: float
    warn_at: float
    """The fraction of `amount` at which `budget` warns."""
    location: str
    """The entry's `file:line`."""


class Move(NamedTuple):
    """A `[[move]]` entry: a group's rename or, if it has a user or dates, a correction of its usage."""

    source_group: str
    target_group: str
    user: str
    date_range: DateRange
    reason: str
    location: str
    """The entry's `file:line`."""

    @property
    def is_rename(self) -> bool:
        """Whether the move also applies to the group's quota and awards, and not only to its usage."""
        return (
            not self.user
            and self.date_range == DateRange()
            and ROOT_GROUP not in (self.source_group, self.target_group)
        )

    def matches_group(self, group_name: str) -> bool:
        """Return whether `group_name` is in the source subtree, and not in a target that is nested in the source."""
        is_target_nested = is_in_subtree(self.target_group, self.source_group)
        is_already_moved = is_target_nested and is_in_subtree(group_name, self.target_group)
        return is_in_subtree(group_name, self.source_group) and not is_already_moved

    def apply(self, group_name: str) -> str:
        """Return the new name of `group_name`, which must satisfy `matches_group`."""
        if ROOT_GROUP in (self.source_group, self.target_group):
            return self.target_group
        return self.target_group + group_name[len(self.source_group) :]


def is_in_subtree(group_name: str, subtree_root: str) -> bool:
    """Return whether `group_name` is `subtree_root` or one of its descendants, comparing only the names."""
    return f"{group_name}.".lower().startswith(f"{subtree_root}.".lower())


class ScheddLifetime(NamedTuple):
    """A `[[schedd]]` entry: the dates on which the schedd `name` was in service."""

    name: str
    date_range: DateRange
    location: str
    """The entry's `file:line`."""
    is_ignored: bool = False
    """Whether it is intended that the schedd is never read."""


class Site(NamedTuple):
    """A parsed site file. The defaults are those of a site without one."""

    name: str = ""
    fiscal_year_start: FiscalYearStart = DEFAULT_FISCAL_YEAR_START
    currency: str = ""
    rates: Sequence[Rate] = ()
    awards: Sequence[Award] = ()
    moves: Sequence[Move] = ()
    schedd_lifetimes: Sequence[ScheddLifetime] = ()
    zone: TimeZone = None
    """The time zone of all dates. If the file has no `timezone`, the database supplies it when the file is loaded."""

    def build_calendar(self, tz: str | TimeZone = None) -> Calendar:
        """Return the site's calendar in the zone of the option `tz`, which defaults to the site's zone."""
        return Calendar(self.zone if tz is None else parse_time_zone(tz), self.fiscal_year_start)

    @property
    def ignored_schedd_names(self) -> set[str]:
        """The lowercase names of the schedds with `ignore = true`."""
        return {lifetime.name.lower() for lifetime in self.schedd_lifetimes if lifetime.is_ignored}

    def get_active_period(self, schedd_name: str) -> Period:
        """Return the period in which `schedd_name` was in service. Time outside it is never a coverage gap."""
        for lifetime in self.schedd_lifetimes:
            if lifetime.name.lower() == schedd_name.lower():
                return lifetime.date_range.to_period(self.zone)
        return ALL_TIME
