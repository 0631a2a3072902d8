"""Loads the accountant's ads for the default command from a file, a live pool or the database, and filters them."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from userprio.core.accountant.snapshot import (
    Claim,
    Snapshot,
    SnapshotFormat,
    get_ad_name,
    normalize_accountant_ads,
    roll_up_snapshot,
    select_negotiator_name,
)
from userprio.core.arguments import (
    ACCOUNTANT_SOURCE,
    JOBS_SOURCE,
    DatabaseArgument,
    Paths,
    SourceOptions,
    StateSource,
    normalize_names,
    normalize_paths,
)
from userprio.core.classad_values import CLASSAD_UNDEFINED, Ad, ClassAdValue, Expr, is_classad_true, to_json_value
from userprio.core.errors import CondorCompatibleError, Error, format_suggestion
from userprio.core.negotiator.config import DEFAULT_PRIORITY_FACTOR, NegotiatorConfig
from userprio.core.periods import DAY, HOUR, MAX_TIMESTAMP, Calendar, Period, format_time, to_local_datetime
from userprio.core.text import format_count
lazy from userprio.commands.priorities.ad_format import PRIORITY_FORMATTERS
lazy from userprio.condor.accountant_ads import read_accountant_file
lazy from userprio.condor.config.loader import read_config_option
lazy from userprio.condor.expressions import is_valid_expression, normalize_expression, resolve_value
lazy from userprio.condor.formats.input_files import reject_connection_string
lazy from userprio.condor.pool.client import LOCAL_POOL, PoolClient
lazy from userprio.core.jobs.coverage import PoolCoverage
lazy from userprio.core.negotiator.overrides import ConfigOverride
lazy from userprio.core.report import Column, Report
lazy from userprio.core.time_parsing import TimeArgument, parse_calendar_time
lazy from userprio.query.config_history import load_config_interval_at
lazy from userprio.query.context import find_available_source, load_site_calendar, load_site_coverage
lazy from userprio.query.coverage_notes import build_coverage_warnings
lazy from userprio.query.derived_state import derive_snapshot
lazy from userprio.store.connection import database_exists
lazy from userprio.store.database import Connection, open_reader
lazy from userprio.store.negotiators import NegotiatorScope, resolve_negotiator
lazy from userprio.store.snapshots import StoredSnapshot, load_claims, load_snapshot, load_snapshot_times
lazy from userprio.store.usage import load_usage_period

_RESERVED_IDENTIFIERS = ("true", "false", "error", "currenttime")
_MISSING_DATA_BY_SOURCE = frozendict(
    {JOBS_SOURCE: "jobs", ACCOUNTANT_SOURCE: "snapshots", None: "jobs and no snapshots"}
)
_AGE_UNITS = ((DAY, "day"), (HOUR, "hour"), (60, "minute"))
"""The seconds and the name of each unit, largest first."""


class State(NamedTuple):
    """The accountant's ads, with a description of their source."""

    snapshot: Snapshot
    reference_time: int
    """The time relative to which ages are computed."""
    source_description: str
    """One line with the name and the age of the source."""
    needs_source_notice: bool = False
    """Whether to print `source_description` in non-interactive use too, because the data is old or unexpected."""
    warnings: tuple[str, ...] = ()
    default_factor: float = DEFAULT_PRIORITY_FACTOR
    ad_numbers: tuple[int, ...] = ()
    """The 1-based number of each ad in the source."""
    warning_by_unmatched_name: Mapping[str, str] = frozendict()
    """The warning for each requested submitter name that no ad of the source has."""

    @property
    def rows(self) -> list[Ad]:
        """The ads of the submitters and groups."""
        return self.snapshot.ads

    def replace_rows(self, ads: list[Ad]) -> State:
        """Return a copy whose snapshot has `ads`."""
        return self._replace(snapshot=self.snapshot._replace(ads=ads))


def load_accountant_state(
    *,
    db: DatabaseArgument = None,
    inputfile: Paths | None = None,
    pool: str | None = None,
    name: str | None = None,
    collector: bool | None = None,
    at: TimeArgument | None = None,
    source: str | None = None,
    config: Paths = (),
    rollup: bool = False,
    submitters: str | Iterable[str] = (),
    constraint: str | Iterable[str] = (),
    claims_of: str | None = None,
) -> State:
    """Return the ads that `condor_userprio` lists, under HTCondor's attribute names.

    The source is `inputfile`, if given; else a live pool, if `pool` or `collector` is given (`collector=False`
    queries the negotiator); else the database, if `db`, `at` or `source` is given. The default is this machine's
    pool if it has one, and otherwise the database. `rollup` gives each group the totals of its subtree.
    """
    now = int(time.time())
    constraints = normalize_names(constraint)
    for expression in constraints:
        if not is_valid_expression(expression):
            raise CondorCompatibleError(f"Error:  could not parse constraint ( ({expression}) )")
    is_pool_requested = pool is not None or collector is not None
    source_options = SourceOptions(inputfile is not None, is_pool_requested, db is not None, at is not None, source)
    state_source = source_options.resolve_source() or find_available_source(StateSource.POOL)
    requested_time = None
    if at is not None:
        has_site = state_source is StateSource.DATABASE and database_exists(db)
        requested_time = parse_calendar_time(at, now, load_site_calendar(db) if has_site else Calendar())
    negotiator_config = read_config_option(config, name) if config else None
    if inputfile is not None:
        state = _read_file_state(normalize_paths(inputfile)[0], name, requested_time, now, negotiator_config)
    elif state_source is StateSource.POOL:
        with _suggest_database_on_error(is_default_source=not is_pool_requested):
            state = _fetch_pool_state(pool, name, bool(collector), now, claims_of)
        if negotiator_config:
            state = state._replace(warnings=("-config has no effect on a live pool; add -source jobs or -db",))
    else:
        override = ConfigOverride.from_config(negotiator_config)
        state = _load_stored_state(
            db, name, requested_time, source, override, now, should_load_claims=claims_of is not None
        )
    # An accountant log still has the groups that are no longer configured.
    if negotiator_config and state.snapshot.snapshot_format == SnapshotFormat.LOG:
        state = state.replace_rows(normalize_accountant_ads(state.rows, negotiator_config))
    if rollup:
        state = state._replace(snapshot=roll_up_snapshot(state.snapshot, state.default_factor))
    elif state.snapshot.is_rolled_up:
        description = f"{state.source_description}; it is rolled up, so groups include their subgroups"
        state = state._replace(needs_source_notice=True, source_description=description)
    return _filter_state(state, normalize_names(submitters), constraints)


def _read_file_state(
    path: str, negotiator_name: str | None, requested_time: int | None, now: int, config: NegotiatorConfig | None
) -> State:
    """Return the state at `requested_time` (default: the latest) from the file at `path`; "-" is stdin."""
    if path != "-" and not os.path.exists(path):
        reject_connection_string(path)
        raise CondorCompatibleError(f"Can't open file of userprio ads: {path}")
    snapshot = _select_snapshot(read_accountant_file(path, requested_time, now), negotiator_name, requested_time, path)
    return State(
        snapshot,
        snapshot.timestamp if requested_time is None else requested_time,
        f"the accountant's records in {path}, of {format_time(snapshot.timestamp)}",
        default_factor=config.default_priority_factor if config else DEFAULT_PRIORITY_FACTOR,
    )


def _select_snapshot(
    snapshots: list[Snapshot], negotiator_name: str | None, requested_time: int | None, source_name: str
) -> Snapshot:
    """Return the latest of the negotiator's `snapshots` at or before `requested_time`, or else its earliest."""
    available_names = (snapshot.negotiator_name for snapshot in snapshots)
    selected_name = select_negotiator_name(available_names, negotiator_name, source_name)
    negotiator_snapshots = [snapshot for snapshot in snapshots if snapshot.negotiator_name in (selected_name, "")]
    negotiator_snapshots.sort(key=lambda snapshot: snapshot.timestamp)
    for snapshot in reversed(negotiator_snapshots):
        if requested_time is None or snapshot.timestamp <= requested_time:
            return snapshot
    return negotiator_snapshots[0]


@contextlib.contextmanager
def _suggest_database_on_error(*, is_default_source: bool) -> Iterator[None]:
    """Append a hint about the database to an error from the pool, if the pool `is_default_source`."""
    try:
        yield
    except Error as error:
        if is_default_source and database_exists(None):
            raise Error(f"{error}; -source accountant shows the last snapshot in the database") from error
        raise


def _fetch_pool_state(
    pool_address: str | None,
    negotiator_name: str | None,
    should_query_collector: bool,
    now: int,
    claims_submitter: str | None,
) -> State:
    """Return the current state of a live pool, with the claims of `claims_submitter`, which only a negotiator has."""
    client = PoolClient(pool_address or LOCAL_POOL, negotiator_name)
    if should_query_collector and claims_submitter is None:
        snapshot = _select_snapshot(client.fetch_collector_snapshots(now), negotiator_name, None, str(client))
        return State(snapshot, now, f"the collector of {client}, now")
    negotiator_state = client.fetch_negotiator_state(now)
    snapshot = negotiator_state.snapshot
    if claims_submitter is not None:
        snapshot = snapshot._replace(claims=client.fetch_claims(claims_submitter))
    default_factor = negotiator_state.config.default_priority_factor
    return State(snapshot, now, f"the negotiator of {client}, now", default_factor=default_factor)


def _load_stored_state(
    db: DatabaseArgument,
    negotiator_name: str | None,
    requested_time: int | None,
    source: str | None,
    override: ConfigOverride,
    now: int,
    *,
    should_load_claims: bool,
) -> State:
    """Return the state at `requested_time` (default: that of the latest data) from the database `db`.

    Unless `source` decides, the latest snapshot is used if it is less than a day older than that time, or if no jobs
    are stored. Otherwise the state is derived from the jobs.
    """
    with open_reader(db) as connection:
        negotiator = resolve_negotiator(connection, negotiator_name)
        coverage = PoolCoverage([]) if source == ACCOUNTANT_SOURCE else load_site_coverage(connection)
        max_snapshot_time = MAX_TIMESTAMP if requested_time is None else requested_time
        age_reference_time = now if requested_time is None else requested_time
        stored_snapshot = None if source == JOBS_SOURCE else load_snapshot(negotiator, max_snapshot_time)
        latest_data_time = max(coverage.latest_data_time, stored_snapshot.time if stored_snapshot else 0)
        state_time = latest_data_time if requested_time is None else requested_time
        config = load_config_interval_at(negotiator, requested_time, override, should_infer_tree=False).config
        default_factor = config.default_priority_factor

        if stored_snapshot and (not coverage.latest_data_time or state_time - stored_snapshot.time < DAY):
            state = _build_state_from_snapshot(
                negotiator, stored_snapshot, state_time, age_reference_time, should_load_claims
            )
        else:
            snapshot_times = [] if source == JOBS_SOURCE else load_snapshot_times(negotiator)
            _validate_job_coverage(connection, coverage, state_time, snapshot_times, source)
            derived_snapshot = derive_snapshot(negotiator, requested_time, coverage.latest_data_time, override)
            state = _build_state_from_jobs(
                derived_snapshot, coverage, state_time, age_reference_time, has_snapshots=bool(snapshot_times)
            )
    return state._replace(default_factor=default_factor)


def _build_state_from_snapshot(
    negotiator: NegotiatorScope,
    stored_snapshot: StoredSnapshot,
    state_time: int,
    age_reference_time: int,
    should_load_claims: bool,
) -> State:
    claims = load_claims(negotiator, stored_snapshot.time) if should_load_claims else None
    return State(
        stored_snapshot.snapshot._replace(claims=claims),
        state_time,
        f"the accountant's snapshot of {_format_time_with_age(stored_snapshot.time, age_reference_time)}",
        needs_source_notice=age_reference_time - stored_snapshot.time > DAY,
    )


def _build_state_from_jobs(
    derived_snapshot: Snapshot, coverage: PoolCoverage, state_time: int, age_reference_time: int, *, has_snapshots: bool
) -> State:
    data_end_time = min(state_time, coverage.latest_data_time)
    description = f"accounts derived from jobs, up to {_format_time_with_age(data_end_time, age_reference_time)}"
    if has_snapshots:
        description += "; the snapshots are passed over, as none is from the day before that (-source accountant)"
    needs_source_notice = has_snapshots or age_reference_time - data_end_time > DAY
    warnings = tuple(build_coverage_warnings(coverage, Period(0, state_time), None))
    return State(derived_snapshot, derived_snapshot.timestamp, description, needs_source_notice, warnings)


def _validate_job_coverage(
    connection: Connection, coverage: PoolCoverage, state_time: int, snapshot_times: list[int], source: str | None
) -> None:
    """Raise `Error` unless the stored jobs start at or before `state_time`."""
    usage_period = load_usage_period(connection) if coverage.latest_data_time else None
    if usage_period is None and snapshot_times:
        raise Error(
            f"there is no snapshot at or before {format_time(state_time)}; "
            f"the first is of {format_time(snapshot_times[0])}"
        )
    if usage_period is None:
        raise Error(f"the database holds no {_MISSING_DATA_BY_SOURCE[source]}; add them with `userprio ingest`")
    first_job_time = min(coverage.covered_period.start, usage_period.start)
    if state_time < first_job_time:
        raise Error(
            f"there is no data at or before {format_time(state_time)}; the jobs begin at {format_time(first_job_time)}"
        )


def _format_time_with_age(timestamp: int, age_reference_time: int) -> str:
    """Return `timestamp` as text, followed by its age at `age_reference_time` if that is at least a minute."""
    age_seconds = age_reference_time - timestamp
    for unit_seconds, unit_name in _AGE_UNITS:
        if age_seconds >= unit_seconds:
            return f"{format_time(timestamp)} ({format_count(age_seconds // unit_seconds, unit_name)} old)"
    return format_time(timestamp)


def _filter_state(state: State, submitter_names: list[str], constraints: list[str]) -> State:
    """Return `state` with only the ads that match one of `submitter_names`, if any, and all `constraints`."""
    selected_ad_by_number = {
        ad_number: ad
        for ad_number, ad in enumerate(state.rows, 1)
        if _is_ad_selected(ad_number, ad, submitter_names, constraints)
    }
    ad_names = [get_ad_name(ad) for ad in state.rows] if submitter_names else []
    warning_by_name = {
        name: f"no record is named {name}{format_suggestion(name, ad_names)}"
        for name in submitter_names
        if not any(_matches_name(name, ad_name) for ad_name in ad_names)
    }
    warnings = (*state.warnings, *warning_by_name.values())
    if submitter_names or constraints:
        state = state._replace(snapshot=state.snapshot._replace(concurrency_limits=None))
    state = state.replace_rows(list(selected_ad_by_number.values()))
    return state._replace(
        ad_numbers=tuple(selected_ad_by_number), warnings=warnings, warning_by_unmatched_name=warning_by_name
    )


def _matches_name(submitter_name: str, ad_name: str) -> bool:
    """Return whether `submitter_name` equals `ad_name`, or its part before the `@`."""
    return submitter_name in (ad_name, ad_name.partition("@")[0])


def _is_ad_selected(ad_number: int, ad: Ad, submitter_names: list[str], constraints: list[str]) -> bool:
    if submitter_names and not any(_matches_name(name, get_ad_name(ad)) for name in submitter_names):
        return False
    return not constraints or all(map(is_classad_true, _evaluate_expressions(ad_number, ad, constraints)))


def _evaluate_expressions(ad_number: int, ad: Ad, expressions: list[str], is_raw: bool = False) -> list[ClassAdValue]:
    """Return the value of each of `expressions` in `ad`, whose SubmittorId defaults to `ad_number`."""
    attributes = {"submittorid": ad_number} | {name.lower(): value for name, value in ad.items()}
    return [_evaluate_ad_expression(expression, attributes, is_raw) for expression in expressions]


def _evaluate_ad_expression(expression: str, attributes: Ad, is_raw: bool) -> ClassAdValue:
    """Return the value of `expression` in `attributes`, which has lowercase keys. With `is_raw`, do not evaluate it."""
    # A bare attribute name is the common case, and is looked up without importing the ClassAd library.
    if expression.isidentifier() and expression.lower() not in _RESERVED_IDENTIFIERS:
        value = attributes.get(expression.lower())
    elif is_raw:
        value = Expr(normalize_expression(expression))
    else:
        value = Expr(expression)
    if is_raw and value is not None:
        return value
    return resolve_value(value, attributes.get)


def evaluate_autoformat(state: State, expressions: list[str], is_raw: bool = False) -> list[list[ClassAdValue]]:
    """Return the value of each of `expressions` in each ad of `state`, for `-af`. `is_raw` leaves them unevaluated."""
    return [
        _evaluate_expressions(ad_number, ad, expressions, is_raw)
        for ad_number, ad in zip(state.ad_numbers, state.rows, strict=True)
    ]


def validate_autoformat_expressions(expressions: list[str]) -> None:
    """Raise `CondorCompatibleError` if one of `expressions` is not a valid ClassAd expression."""
    for expression in expressions:
        if not expression.isidentifier() and not is_valid_expression(expression):
            raise CondorCompatibleError(f"Error: Invalid expression: {expression}")


def get_submitter_claims(state: State, submitter: str) -> list[Claim]:
    """Return the claims of `submitter` in `state`, for `-getreslist`. Raise `Error` if the source has no claims."""
    if state.snapshot.claims is None:
        source_name = "the collector" if state.snapshot.snapshot_format == SnapshotFormat.COLLECTOR else "this source"
        raise Error(
            f"-getreslist: {source_name} does not list claims; "
            "query a live pool with -pool, or read Accountantnew.log with -inputfile"
        )
    return [claim for claim in state.snapshot.claims if claim.submitter == submitter]


def build_priorities_report(state: State) -> Report:
    """Return a report with a row for each ad of `state`, for `-json`, `-csv` and `-prometheus`."""
    column_keys = ["Name", *sorted({attribute for ad in state.rows for attribute in ad} - {"Name"})]
    rows = [{key: to_json_value(ad.get(key, CLASSAD_UNDEFINED)) for key in column_keys} for ad in state.rows]
    facts = {"last_update": to_local_datetime(state.snapshot.timestamp), "rolled_up": state.snapshot.is_rolled_up}
    return Report(
        f"From {state.source_description}",
        [Column(key) for key in column_keys],
        rows,
        facts,
        warnings=state.warnings,
        formatters=PRIORITY_FORMATTERS,
    )
