"""The options and inputs that reports share: the database, site file, coverage, pool size and billing intervals.

Commands that need no database also import this module, so imports that load numpy or SQLAlchemy are lazy.
"""

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

from userprio.condor.formats.input_files import format_input_name, open_input_file
from userprio.core.arguments import DatabaseArgument, Paths, StateSource, validate_min_integer
from userprio.core.errors import CallError, Error
from userprio.core.groups import GroupTree, merge_group_trees
from userprio.core.negotiator.config import NegotiatorConfig
from userprio.core.periods import (
    ALL_TIME,
    HOUR,
    MAX_TIMESTAMP,
    Calendar,
    Period,
    TimeZone,
    get_time_zone_name,
    to_local_datetime,
)
from userprio.core.time_parsing import TimeArgument, parse_period
from userprio.core.timeline import Timeline, build_overlap_timeline
lazy from userprio.condor.config.loader import read_config_override
lazy from userprio.condor.subprocesses import has_local_pool
lazy from userprio.core.group_mapping import AppliedMove, BillingInterval, GroupMapping
lazy from userprio.core.jobs.accounts import Account
lazy from userprio.core.jobs.coverage import PoolCoverage
lazy from userprio.core.negotiator.overrides import ConfigOverride
lazy from userprio.core.negotiator.pool import PoolSizeHistory
lazy from userprio.core.report import Row
lazy from userprio.core.site import Move, Rate, Site
lazy from userprio.core.site_parser import parse_site_file
lazy from userprio.query.config_history import ConfigInterval, load_config_history, load_config_interval_at
lazy from userprio.query.coverage_notes import format_period_bounds
lazy from userprio.query.filters import UnknownGroupError
lazy from userprio.query.move_notes import build_move_notes
lazy from userprio.query.site_checks import SiteChecker
lazy from userprio.store.connection import database_exists, redact_password, resolve_database_location
lazy from userprio.store.database import Connection, open_reader
lazy from userprio.store.ingest_state import load_stored_coverage
lazy from userprio.store.negotiators import NegotiatorScope, load_pool_size_samples, resolve_negotiator
lazy from userprio.store.registry import IdLookup
lazy from userprio.store.site import apply_default_zone, check_site_groups, load_stored_site
lazy from userprio.store.usage import find_accounts_with_usage, load_usage_period

type SitePath = str | os.PathLike[str] | None
"""A site file to use instead of the stored one."""
type StringListArgument = str | Iterable[str] | None
"""The value of a repeatable option: one string or several."""
type KnobAssignments = Mapping[str, object] | Iterable[str]
"""The value of `--set`: a mapping, or `KNOB=VALUE` strings."""


NO_JOBS_MESSAGE = "the database holds no jobs; add them with `userprio ingest`, or try `usage --source accountant`"
_MAX_SITE_FILE_BYTES = 2**24


class EmptyDatabaseError(Error):
    """The database has no jobs or no covered period. `open_report_context` adds its location to the message."""


class ContextOptions(TypedDict, total=False):
    """The options that `open_report_context` reads."""

    db: DatabaseArgument
    tz: str | TimeZone
    config: Paths
    name: str | None
    site: SitePath


class ReportOptions(ContextOptions, total=False):
    """The options of every report on a period."""

    since: TimeArgument | None
    until: TimeArgument | None
    period: str | int | None
    every: str | None
    group: StringListArgument
    depth: int | None


class SelectionOptions(ReportOptions, total=False):
    """The options by which `usage` and `jobs` select jobs, columns and rows."""

    where: StringListArgument
    user: StringListArgument
    uncharged: bool
    scale: str | None
    columns: StringListArgument
    sort: str | None
    top: int | None


def validate_options(options: Mapping[str, Any], options_type: Any) -> None:
    """Check `options` against the TypedDict `options_type`, which Python does not do for `**options`.

    Raise `TypeError` for an unknown key, as a call with an unknown keyword does, and `CallError` for an invalid
    `depth` or `top`.
    """
    if unknown_keys := options.keys() - options_type.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown_keys)!r}")
    validate_min_integer("--depth", options.get("depth"), 0)
    validate_min_integer("--top", options.get("top"), 1)


class ReportContext:
    """The inputs that all reports share: one database transaction, the site file, the calendar and the override."""

    def __init__(
        self,
        negotiator: NegotiatorScope,
        site: Site,
        calendar: Calendar,
        override: ConfigOverride,
        is_site_new: bool = False,
        id_lookup: IdLookup | None = None,
    ) -> None:
        """`is_site_new` is whether `site` is not the stored file. Its moves are then checked against all usage."""
        self.negotiator, self.connection = negotiator, negotiator.connection
        self.site, self.calendar, self.override = site, calendar, override
        self.id_lookup = id_lookup or IdLookup(self.connection)
        self._get_group_mapping = functools.cache(self._build_group_mapping)
        self._get_used_accounts = functools.cache(self._load_used_accounts)
        self._is_site_new = is_site_new
        self._rename_moves = tuple(move for move in site.moves if move.is_rename)

    @functools.cached_property
    def coverage(self) -> PoolCoverage:
        """The periods that the stored job history covers."""
        return load_stored_coverage(self.connection, self.site)

    @functools.cached_property
    def data_period(self) -> Period:
        """The period that encloses all stored usage and all coverage. Raise `Error` if there is neither."""
        covered_period, usage_period = self.coverage.covered_period, load_usage_period(self.connection)
        if usage_period is None:
            return require_coverage(self.coverage).covered_period
        start_time = min(covered_period.start, usage_period.start)
        return Period(start_time, max(covered_period.end, usage_period.end, start_time + 1))

    @property
    def zone(self) -> TimeZone:
        """The time zone of the report. That of the site file's dates is `site.zone`."""
        return self.calendar.zone

    def resolve_period(self, options: ReportOptions) -> Period:
        """Return the period that `options` request. An omitted bound is that of `ALL_TIME`."""
        return parse_period(
            options.get("since"), options.get("until"), options.get("period"), time.time(), self.calendar
        )

    def format_period_name(self, period: Period) -> str:
        """Return the name of `period`, such as "March 2026", or else its start and end."""
        return self.calendar.format_period_name(period) or format_period_bounds(period, self.zone)

    def build_billing_intervals(
        self, period: Period, config_history: Sequence[ConfigInterval] | None = None
    ) -> list[BillingInterval]:
        """Split `period` wherever the groups, moves or rate change. `config_history` is loaded if omitted."""
        config_history = config_history or load_config_history(self.negotiator, period, self.override)
        if not config_history:
            return []
        enclosing_period = Period(config_history[0].period.start, config_history[-1].period.end)
        move_timeline = build_overlap_timeline(self._period_by_move, enclosing_period)
        rate_timeline = build_overlap_timeline(self._period_by_rate, enclosing_period)
        billing_intervals = []
        for config_interval in config_history:
            for move_period, moves in _split_by_timeline(config_interval.period, move_timeline):
                group_mapping = self._get_group_mapping(config_interval.config, moves)
                billing_intervals += [
                    BillingInterval(subperiod, group_mapping, rates[0] if rates else None)
                    for subperiod, rates in _split_by_timeline(move_period, rate_timeline)
                ]
        return billing_intervals

    def resolve_group_name(self, group_name: str) -> str:
        """Return `group_name` with all of the site file's renames applied."""
        if not self._rename_moves:
            return group_name
        return self._get_group_mapping(self._latest_config, self._rename_moves).apply_renames(group_name)

    def reject_renamed_group(self, group_name: str) -> None:
        """Raise `CallError` with the new name if the site file renames `group_name`."""
        if matching_moves := [move for move in self._rename_moves if move.matches_group(group_name)]:
            # A subgroup's move takes precedence over its parent's.
            move = max(matching_moves, key=lambda move: len(move.source_group))
            raise CallError(
                f"there is no group {group_name}, as the site file moves {move.source_group} to {move.target_group}; "
                f"give --group {self.resolve_group_name(group_name)}"
            )

    def build_site_notes(self, period: Period, selected_groups: Sequence[str] = ()) -> list[str]:
        """Return a note on the moves that moved charged usage of `selected_groups` (default: all) in `period`."""
        return build_move_notes(self.site.moves, self.find_applied_moves(period), selected_groups)

    def find_applied_moves(self, period: Period, is_uncharged: bool = False) -> set[AppliedMove]:
        """Return the moves that change the group of any charged usage in `period`, or of any uncharged usage."""
        return {
            applied_move
            for group_mapping, account in self._get_used_accounts(period)
            if bool(account.uncharged_reason) == is_uncharged
            for applied_move in group_mapping.list_applied_moves(account)
        }

    def build_site_warnings(self) -> list[str]:
        """Return warnings about the site file's unknown groups, users and schedds, and its ineffective moves."""
        return list(self._site_warnings)

    def build_move_overlap_errors(self) -> list[str]:
        """Return a message for each move that overlaps another one."""
        return self._site_checker.build_overlap_errors() if self.site.moves else []

    def build_site_entry_warnings(self) -> list[str]:
        """Return a warning for each move or schedd entry that applies to nothing."""
        if not (self.site.moves or self.site.schedd_lifetimes):
            return []
        warning_by_move = self._site_checker.build_user_warnings()
        if self._is_site_new:
            for move in self._find_unapplied_corrections():
                warning_by_move.setdefault(
                    move,
                    f"{move.location}: this entry changes no stored usage; check its groups and dates, or remove it",
                )
        return [*warning_by_move.values(), *self._site_checker.build_schedd_warnings()]

    @functools.cached_property
    def _site_warnings(self) -> list[str]:
        file_config = self.override.overridden_file_config
        group_warnings = check_site_groups(self.connection, self.site, file_config.tree.names if file_config else ())
        # Overlapping moves are refused in a new file, but an earlier release may have stored them.
        return group_warnings + self.build_move_overlap_errors() + self.build_site_entry_warnings()

    @functools.cached_property
    def _site_checker(self) -> SiteChecker:
        group_mapping = self._get_group_mapping(self._latest_config, tuple(self.site.moves))
        return SiteChecker(self.site, group_mapping, self.negotiator, self.id_lookup)

    def _find_unapplied_corrections(self) -> list[Move]:
        """Return the corrections that moved no usage, except those that may be intended for future usage."""
        usage_period = load_usage_period(self.connection)
        if usage_period is None:
            return []
        past_corrections = [
            move
            for move, move_period in self._period_by_move.items()
            if move_period.end <= usage_period.end
            or (move.user and move_period == ALL_TIME)
            or self._site_checker.has_equal_groups(move)
        ]
        if not past_corrections:
            return []
        applied_moves = {
            applied_move.move
            for is_uncharged in (False, True)
            for applied_move in self.find_applied_moves(usage_period, is_uncharged)
        }
        return [move for move in past_corrections if move not in applied_moves]

    def _load_used_accounts(self, period: Period) -> set[tuple[GroupMapping, Account]]:
        """Return each account that has usage in `period` with the mapping of that time, or none if no move applies."""
        if not any(move_period.intersect(period).duration_seconds for move_period in self._period_by_move.values()):
            return set()
        period = period.intersect(load_usage_period(self.connection) or Period(0, 0))
        if not period.duration_seconds:
            return set()
        billing_intervals = self.build_billing_intervals(period)
        boundaries = [*(interval.period.start for interval in billing_intervals), period.end]
        return {
            (billing_intervals[interval_index].group_mapping, self.id_lookup.get_account(account_id))
            for interval_index, account_id in find_accounts_with_usage(self.id_lookup, boundaries)
        }

    @functools.cached_property
    def _latest_config(self) -> NegotiatorConfig:
        return load_config_interval_at(self.negotiator, None, self.override, should_infer_tree=False).config

    @functools.cached_property
    def _period_by_move(self) -> dict[Move, Period]:
        return {move: move.date_range.to_period(self.site.zone) for move in self.site.moves}

    @functools.cached_property
    def _period_by_rate(self) -> dict[Rate, Period]:
        return {rate: rate.date_range.to_period(self.site.zone) for rate in self.site.rates}

    def _build_group_mapping(self, config: NegotiatorConfig, moves: Sequence[Move]) -> GroupMapping:
        if not moves:
            return GroupMapping(config)
        return GroupMapping(config, moves, self._latest_config.tree)


@contextlib.contextmanager
def open_report_context(options: ContextOptions, override: ConfigOverride | None = None) -> Iterator[ReportContext]:
    """Open the database of `options` for reading, and yield the context of a report.

    `override` defaults to the files of the option `config`. The caller checks `options` with `validate_options`.
    """
    if override is None:
        override = read_config_override(options.get("config", ()), (), options.get("name"))
    with open_reader(options.get("db")) as connection:
        negotiator = resolve_negotiator(connection, options.get("name"))
        site = resolve_site(connection, options.get("site"))
        is_site_new = options.get("site") is not None
        context = ReportContext(negotiator, site, site.build_calendar(options.get("tz")), override, is_site_new)
        if is_site_new and (overlap_errors := context.build_move_overlap_errors()):
            raise Error(overlap_errors[0])
        try:
            yield context
        except UnknownGroupError as error:
            context.reject_renamed_group(error.group_name)
            raise
        except EmptyDatabaseError as error:
            raise Error(str(error), redact_password(resolve_database_location(options.get("db")))) from None


def find_available_source(preferred_source: StateSource) -> StateSource | None:
    """Return this machine's pool or the default database, whichever exists, trying `preferred_source` first."""
    is_available = {StateSource.POOL: has_local_pool(), StateSource.DATABASE: database_exists(None)}
    return next((source for source in (preferred_source, *is_available) if is_available[source]), None)


def read_site_file(path: str | os.PathLike[str], *, allow_empty: bool = True) -> tuple[str, Site]:
    """Return the text of the site file at `path`, and the parsed `Site`. Raise `Error` if the file is invalid."""
    file_name = os.fspath(path)
    with open_input_file(file_name) as stream:
        content = stream.read(_MAX_SITE_FILE_BYTES + 1)
    if len(content) > _MAX_SITE_FILE_BYTES:
        raise Error(f"the site file is larger than the limit of {_MAX_SITE_FILE_BYTES >> 20} MiB", file_name)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Error("the site file is not UTF-8 text; save it as UTF-8", file_name) from None
    if not (allow_empty or text.strip()):
        message = "the site file is empty; to clear the stored one, give a file that has only a comment"
        raise Error(message, format_input_name(file_name))
    return text, parse_site_file(text, format_input_name(file_name))


def resolve_site(connection: Connection, site_path: SitePath) -> Site:
    """Return the site file at `site_path`, or the stored one if `site_path` is None."""
    if site_path is None:
        return load_stored_site(connection)
    _, site = read_site_file(site_path)
    return apply_default_zone(connection, site)


def load_site_calendar(db: DatabaseArgument) -> Calendar:
    """Return the time zone and the fiscal year of the site of `db`."""
    with open_reader(db) as connection:
        return load_stored_site(connection).build_calendar()


def load_site_coverage(connection: Connection, site_path: SitePath = None) -> PoolCoverage:
    """Return the stored coverage, using the schedd lifetimes in `site_path` or in the stored site file."""
    return load_stored_coverage(connection, resolve_site(connection, site_path))


def require_coverage(coverage: PoolCoverage) -> PoolCoverage:
    """Return `coverage`. Raise `EmptyDatabaseError` if its covered period is empty."""
    if coverage.covered_period.duration_seconds:
        return coverage
    if coverage.covered_period.start == MAX_TIMESTAMP:
        raise EmptyDatabaseError(NO_JOBS_MESSAGE)
    raise EmptyDatabaseError("the database has no covered period; add history files with `userprio ingest`")


def load_pool_size_at(negotiator: NegotiatorScope, timestamp: int | None) -> float | None:
    """Return the pool size at `timestamp`, or the latest if it is None. Return None if no size is stored."""
    if timestamp is None:
        timestamp = MAX_TIMESTAMP - 1
    return load_pool_size_history(negotiator, Period(timestamp, timestamp + 1)).get_size_at(timestamp)


def load_pool_size_history(negotiator: NegotiatorScope, period: Period) -> PoolSizeHistory:
    """Return the pool sizes during `period`, from the start of its first hour."""
    aligned_period = Period(period.start - period.start % HOUR, period.end)
    return PoolSizeHistory(load_pool_size_samples(negotiator, aligned_period))


def resolve_open_bounds(requested_period: Period, stored_period: Period) -> Period:
    """Return `requested_period` with each omitted bound replaced by that of `stored_period`."""
    end_time = stored_period.end if requested_period.end == MAX_TIMESTAMP else requested_period.end
    return Period(requested_period.start or stored_period.start, end_time)


def split_period_at(period: Period, timestamps: Iterable[int]) -> list[Period]:
    """Split `period` at each of `timestamps` that is inside it."""
    inner_boundaries = sorted({timestamp for timestamp in timestamps if period.start < timestamp < period.end})
    return list(itertools.starmap(Period, itertools.pairwise([period.start, *inner_boundaries, period.end])))


def merge_billing_trees(billing_intervals: Sequence[BillingInterval]) -> GroupTree:
    """Return the union of the group trees of `billing_intervals`."""
    return merge_group_trees([interval.group_mapping.tree for interval in billing_intervals])


def build_period_fields(period: Period, zone: TimeZone) -> Row:
    """Return `start` and `end` of `period` as datetimes in `zone`."""
    return {"start": to_local_datetime(period.start, zone), "end": to_local_datetime(period.end, zone)}


def build_period_facts(period: Period, zone: TimeZone) -> Row:
    """Return the facts `start`, `end` and `zone` of a report on `period`."""
    return build_period_fields(period, zone) | {"zone": get_time_zone_name(period.start, zone)}


def build_empty_period_facts(requested_period: Period, zone: TimeZone) -> Row:
    """Return `build_period_facts` for a report with no data. An omitted bound of `requested_period` is None."""
    facts = build_period_facts(requested_period, zone)
    if requested_period.start == ALL_TIME.start:
        facts["start"] = None
    if requested_period.end == ALL_TIME.end:
        facts["end"] = None
    return facts


def _split_by_timeline[T](period: Period, timeline: Timeline[T]) -> list[tuple[Period, T]]:
    """Split `period` where `timeline` changes. Unlike `Timeline.split_period`, this keeps an empty `period`."""
    inner_times = timeline.start_times[timeline.find_index(period.start) : timeline.find_index(period.end) + 1]
    return [
        (subperiod, timeline.values[timeline.find_index(subperiod.start)])
        for subperiod in split_period_at(period, inner_times)
    ]
