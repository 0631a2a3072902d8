"""Load the inputs of a replay: the jobs, the submitters' initial state, and the configuration and pool over time."""

import functools
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from userprio.commands.replay.scenario import (
    HALF_LIFE_KNOB,
    ScenarioInterval,
    SimulatedPool,
    build_default_pool,
    build_simulated_pool,
    scale_pool,
)
from userprio.commands.replay.statistics import compute_peak_usage
from userprio.commands.replay.workload import (
    ExcludedJobCounts,
    HistoricalJobBatch,
    InitialSubmitterState,
    SimulatedJobs,
    build_simulated_jobs,
    extract_historical_jobs,
)
from userprio.condor.config.loader import build_negotiator_config
from userprio.core.accountant.counters import WeightedIntervals
from userprio.core.accountant.snapshot import MIN_REAL_PRIORITY, get_ad_name, get_number
from userprio.core.arrays import Floats, GroupBy, Ints, concat_tables, take_rows
from userprio.core.classad_values import Ad
from userprio.core.groups import ROOT_GROUP
from userprio.core.jobs.accounts import Account
from userprio.core.jobs.records import EMPTY_JOB_RECORDS
from userprio.core.jobs.spans import MS_PER_SECOND
from userprio.core.negotiator.config import STATIC_QUOTA_PREFIX, TIMING_KNOBS, NegotiatorConfig
from userprio.core.negotiator.overrides import NO_OVERRIDE, ConfigOverride
from userprio.core.periods import DAY, HOUR, MAX_TIMESTAMP, Period
from userprio.core.text import format_number
from userprio.query.config_history import (
    ConfigInterval,
    iter_stored_configs,
    load_config_history,
    load_config_interval_at,
)
from userprio.query.context import load_pool_size_history
from userprio.store.job_records import iter_jobs_submitted_in
from userprio.store.negotiators import NegotiatorScope, load_stored_configs
from userprio.store.registry import IdLookup
from userprio.store.samples import load_machine_sample
from userprio.store.snapshots import StoredSnapshot, load_snapshot, load_snapshot_times
from userprio.store.usage import iter_usage_between

_LOOKBACK_HALF_LIVES = 12
_INTERVALS_PER_HALF_LIFE = 12

_POOL_SIZE_TOLERANCE = 0.01
"""The relative difference below which two pool sizes, or two weights per core, count as equal."""
_INHERITED_KNOBS = (*TIMING_KNOBS, HALF_LIFE_KNOB)


class ReplayHistory(NamedTuple):
    """The stored jobs of a replay, with their real usage and their submitters."""

    jobs: SimulatedJobs
    usage_intervals: WeightedIntervals
    """The real usage of `jobs`, by submitter."""
    account_by_submitter: dict[str, Account]
    """One account of each submitter, sorted by submitter name."""
    submitter_index_by_account: Ints
    """Each account's index in `account_by_submitter`, or -1 if it is uncharged or its submitter is not there."""
    excluded_counts: ExcludedJobCounts
    unfinished_job_count: int
    multi_run_job_count: int


class ScenarioOverride(NamedTuple):
    """The changes that a replay proposes. The default changes nothing."""

    config_override: ConfigOverride = NO_OVERRIDE
    pool: SimulatedPool | None = None
    """The machines of `--slots`."""

    @property
    def has_changes(self) -> bool:
        """Whether anything is proposed."""
        return self.config_override.has_changes or self.pool is not None

    def apply_to_config(self, stored_config: NegotiatorConfig) -> NegotiatorConfig:
        """Return `stored_config` with the proposed changes.

        A `--config` file inherits each of `_INHERITED_KNOBS` that it does not set. A quota file seldom repeats them,
        and the effect of their defaults would exceed that of the quotas.
        """
        proposed_config = self.config_override.apply(stored_config).validate()
        if not self.config_override.file_config:
            return proposed_config
        unset_knobs = [knob for knob in _INHERITED_KNOBS if not proposed_config.get_location(knob)]
        differing_knobs = [
            knob for knob in unset_knobs if stored_config.get_text(knob) != proposed_config.get_text(knob)
        ]
        return proposed_config.apply_overrides(
            {knob: stored_config.get_text(knob) for knob in differing_knobs if "$" not in stored_config.get_text(knob)}
        )

    def apply_to_pool(self, stored_pool: SimulatedPool) -> SimulatedPool:
        """Return the proposed machines, or else `stored_pool`, scaled to the proposed size."""
        pool = self.pool or stored_pool
        if size_override := self.config_override.pool_size:
            return scale_pool(pool, size_override.apply(pool.size))
        return pool


def load_replay_history(id_lookup: IdLookup, period: Period, config: NegotiatorConfig) -> ReplayHistory:
    """Load the jobs submitted in `period`, and the jobs that competed with them.

    The competing jobs are those in the queue at the start of `period`, and those submitted after it while its jobs were
    still idle.
    """
    historical_jobs, usage_intervals, excluded_counts = _load_historical_jobs(
        id_lookup, Period(0, period.end), period, config
    )
    is_in_period = historical_jobs.submit_time >= period.start
    unfinished_job_count, multi_run_job_count = (
        int(np.sum(historical_jobs.is_unfinished & is_in_period)),
        int(np.sum(historical_jobs.has_multiple_runs & is_in_period)),
    )
    last_start_time = int(historical_jobs.first_start_time[is_in_period].max(initial=0))
    following_period = Period(period.end, min(last_start_time + 1, period.end + period.duration_seconds))
    if following_period.duration_seconds:
        historical_jobs = concat_tables(
            [historical_jobs, _load_historical_jobs(id_lookup, following_period, period, config).jobs]
        )

    account_ids = np.unique(np.concatenate([historical_jobs.account_id.astype(int), usage_intervals.owner_id])).tolist()
    accounts = sorted(map(id_lookup.get_account, account_ids), key=Account.get_sort_key)
    account_by_submitter = dict(
        sorted({account.get_accountant_name(config.accounting_domain): account for account in accounts}.items())
    )
    submitter_index_by_account = _map_accounts_to_submitters(
        id_lookup, list(account_by_submitter), config.accounting_domain
    )
    jobs = build_simulated_jobs(historical_jobs, submitter_index_by_account, _rank_schedds_by_name(id_lookup), period)
    usage_intervals = usage_intervals._replace(owner_id=submitter_index_by_account[usage_intervals.owner_id])
    return ReplayHistory(
        jobs,
        usage_intervals,
        account_by_submitter,
        submitter_index_by_account,
        excluded_counts,
        unfinished_job_count,
        multi_run_job_count,
    )


def _load_historical_jobs(
    id_lookup: IdLookup, submit_period: Period, period: Period, config: NegotiatorConfig
) -> HistoricalJobBatch:
    """Load the jobs submitted in `submit_period` that had not left the queue at the start of `period`."""
    is_charged = np.zeros(max(id_lookup.accounts, default=0) + 1, bool)
    is_charged[[account_id for account_id, account in id_lookup.accounts.items() if not account.uncharged_reason]] = (
        True
    )
    record_batches = iter_jobs_submitted_in(id_lookup.connection, submit_period, max(period.start, submit_period.start))
    job_batches = [
        extract_historical_jobs(records, is_charged, period, config.uses_slot_weights)
        for records in itertools.chain([EMPTY_JOB_RECORDS], record_batches)
    ]
    excluded_counts = functools.reduce(ExcludedJobCounts.add, (batch.excluded_counts for batch in job_batches))
    return HistoricalJobBatch(
        concat_tables([batch.jobs for batch in job_batches]),
        concat_tables([batch.usage_intervals for batch in job_batches]),
        excluded_counts,
    )


def _map_accounts_to_submitters(id_lookup: IdLookup, submitter_names: list[str], domain: str) -> Ints:
    """Return each account's index in `submitter_names`, or -1 if it is uncharged or its submitter is absent."""
    index_by_name = {name: index for index, name in enumerate(submitter_names)}
    submitter_index_by_account = np.full(max(id_lookup.accounts, default=0) + 1, -1)
    for account_id, account in id_lookup.accounts.items():
        if not account.uncharged_reason:
            submitter_index_by_account[account_id] = index_by_name.get(account.get_accountant_name(domain), -1)
    return submitter_index_by_account


def _rank_schedds_by_name(id_lookup: IdLookup) -> Ints:
    """Return the alphabetical rank of each schedd id. Ids depend on the order of ingestion, and results must not."""
    sorted_schedd_ids = [id_lookup.schedds[name].id for name in sorted(id_lookup.schedds)]
    ranks = np.zeros(max(sorted_schedd_ids, default=0) + 1, np.int64)
    ranks[sorted_schedd_ids] = range(len(sorted_schedd_ids))
    return ranks


def load_initial_submitter_states(
    negotiator: NegotiatorScope, id_lookup: IdLookup, history: ReplayHistory, period: Period, config: NegotiatorConfig
) -> list[InitialSubmitterState]:
    """Load each submitter's priority, factor, floor and ceiling for the start of `period`.

    Priorities are computed from earlier usage, starting from the last snapshot if it is recent. Job records have no
    factors, floors or ceilings, so those come from the last snapshot of `period`.
    """
    start_time = max(0, period.start - int(min(_LOOKBACK_HALF_LIVES * config.half_life_seconds, MAX_TIMESTAMP)))
    priorities = np.full(len(history.account_by_submitter), MIN_REAL_PRIORITY)
    previous_snapshot = load_snapshot(negotiator, period.start)
    if previous_snapshot and previous_snapshot.time >= start_time:
        start_time, ad_by_name = previous_snapshot.time, _index_ads_by_name(previous_snapshot)
        priorities = np.array(
            [_compute_real_priority(ad_by_name.get(name, {})) for name in history.account_by_submitter]
        )
    if start_time < period.start:
        priorities = _apply_usage_to_priorities(
            priorities, id_lookup, history.submitter_index_by_account, Period(start_time, period.start), config
        )

    ad_by_name = _index_ads_by_name(_load_latest_or_next_snapshot(negotiator, period.end))
    return [
        _apply_accountant_edits(InitialSubmitterState(name, account, priority), ad_by_name.get(name, {}), config)
        for (name, account), priority in zip(history.account_by_submitter.items(), priorities.tolist(), strict=True)
    ]


def _load_latest_or_next_snapshot(negotiator: NegotiatorScope, timestamp: int) -> StoredSnapshot | None:
    if snapshot := load_snapshot(negotiator, timestamp):
        return snapshot
    if snapshot_times := load_snapshot_times(negotiator):
        return load_snapshot(negotiator, snapshot_times[0])
    return None


def _index_ads_by_name(stored_snapshot: StoredSnapshot | None) -> dict[str, Ad]:
    if stored_snapshot is None:
        return {}
    return {get_ad_name(ad): ad for ad in stored_snapshot.snapshot.ads}


def _compute_real_priority(ad: Ad) -> float:
    factor = get_number(ad, "PriorityFactor")
    if factor <= 0:
        return MIN_REAL_PRIORITY
    return max(MIN_REAL_PRIORITY, get_number(ad, "Priority") / factor)


def _apply_accountant_edits(state: InitialSubmitterState, ad: Ad, config: NegotiatorConfig) -> InitialSubmitterState:
    """Return `state` with the factor, ceiling and floor of `ad`.

    A factor equal to the one from `config` is not copied, so that a proposal can change it.
    """
    factor, ceiling = get_number(ad, "PriorityFactor"), get_number(ad, "Ceiling")
    group_name = config.tree.resolve_submitter_group(state.account.submitter).name
    if factor > 0 and factor != config.get_priority_factor(state.name, group_name):
        state = state._replace(priority_factor=factor)
    if "Ceiling" in ad and ceiling >= 0:
        state = state._replace(ceiling=ceiling)
    return state._replace(floor=max(0, get_number(ad, "Floor")))


def _apply_usage_to_priorities(
    priorities: Floats, id_lookup: IdLookup, submitter_index_by_account: Ints, period: Period, config: NegotiatorConfig
) -> Floats:
    """Return the real `priorities` after the usage and the decay of `period`."""
    boundaries, submitter_count = _compute_decay_boundaries(period, config.half_life_seconds), len(priorities)
    slot_seconds = np.zeros((len(boundaries) - 1) * submitter_count)
    for batch in iter_usage_between(id_lookup, boundaries, (config.charged_field,)):
        batch = take_rows(batch, submitter_index_by_account[batch.account_id.astype(int)] >= 0)
        cell_indices = (
            batch.bucket.astype(np.int64) * submitter_count + submitter_index_by_account[batch.account_id.astype(int)]
        )
        slot_seconds += (
            GroupBy(cell_indices, len(slot_seconds)).sum(getattr(batch.totals, config.charged_field)) / MS_PER_SECOND
        )
    for interval_seconds, interval_slot_seconds in zip(
        np.diff(boundaries), slot_seconds.reshape(-1, submitter_count), strict=True
    ):
        decay_factor = 0.5 ** (interval_seconds / config.half_life_seconds)
        priorities = np.maximum(
            decay_factor * priorities + (1 - decay_factor) * interval_slot_seconds / interval_seconds, MIN_REAL_PRIORITY
        )
    return priorities


def _compute_decay_boundaries(period: Period, half_life_seconds: float) -> Ints:
    """Split `period` into intervals within which usage counts as constant.

    The intervals are aligned to hours or days where possible, because those load fastest.
    """
    interval_seconds = max(1, int(min(half_life_seconds, MAX_TIMESTAMP) / _INTERVALS_PER_HALF_LIFE))
    for unit_seconds in (HOUR, DAY):
        if interval_seconds > unit_seconds:
            interval_seconds -= interval_seconds % unit_seconds
    first_aligned_time = math.ceil(period.start / interval_seconds) * interval_seconds
    return np.unique([*period, *range(first_aligned_time, period.end, interval_seconds)])


def load_replay_config(negotiator: NegotiatorScope, timestamp: int) -> NegotiatorConfig:
    """Load the configuration that was effective at `timestamp`, or a default if none is stored."""
    config_interval = load_config_interval_at(negotiator, timestamp)
    if config_interval.is_configured:
        return config_interval.config.validate()
    return _build_default_config(config_interval, config_interval.get_quotas_at(timestamp))


def _build_default_config(config_interval: ConfigInterval, reported_quotas: Mapping[str, float]) -> NegotiatorConfig:
    """Return a configuration in which the groups have `reported_quotas`, if any, and accept surplus."""
    knobs = {"GROUP_NAMES": ", ".join(config_interval.config.tree.names[1:]), "GROUP_ACCEPT_SURPLUS": "true"}
    knobs |= {STATIC_QUOTA_PREFIX + name: repr(quota) for name, quota in reported_quotas.items() if name != ROOT_GROUP}
    return build_negotiator_config(knobs)


class Scenario:
    """The stored configurations and pools of a period.

    The configurations are reloaded for each simulation, because there may be too many to keep in memory.
    """

    def __init__(self, negotiator: NegotiatorScope, period: Period, history: ReplayHistory) -> None:
        self._negotiator, self._period, self._history = negotiator, period, history
        self.config_history = load_config_history(negotiator, period)
        self.initial_config = load_replay_config(negotiator, period.start)
        self.warnings: list[str] = []
        self._has_default_machines = False
        self._core_weight = _compute_core_weight(history, self.initial_config)
        self.pool_history = self._load_pool_history()
        """Each pool with the time from which it is effective."""
        _, self.initial_pool = self.pool_history[0]
        stored_configs = load_stored_configs(negotiator)
        self.interval_count = len(self.pool_history) + sum(
            period.start < stored_config.start_time < period.end for stored_config in stored_configs
        )
        if not self.config_history[0].is_configured:
            quota_assumption = (
                "have the quotas that snapshots reported"
                if self.config_history[0].reported_quotas
                else "share the pool equally"
            )
            self.warnings.append(
                f"no configuration is stored, so this assumes that groups {quota_assumption} and accept surplus; "
                "store it with `userprio ingest --config`"
            )

    def iter_intervals(self, override: ScenarioOverride) -> Iterator[ScenarioInterval]:
        """Yield an interval for each change of configuration or pool, with `override` applied."""
        config_changes = (
            (start_time, override.apply_to_config(stored_value)) for start_time, stored_value in self._iter_configs()
        )
        pool_changes = (
            (start_time, override.apply_to_pool(stored_value)) for start_time, stored_value in self.pool_history
        )
        (_, first_config), (_, first_pool) = next(config_changes), next(pool_changes)
        interval = ScenarioInterval(self._period.start, first_config, first_pool)
        changes: Iterable[tuple[int, NegotiatorConfig | SimulatedPool]] = heapq.merge(
            config_changes, pool_changes, key=lambda change: change[0]
        )
        for start_time, change in changes:
            if start_time != interval.start_time:
                yield interval
            if isinstance(change, SimulatedPool):
                interval = interval._replace(start_time=start_time, pool=change)
            else:
                interval = interval._replace(start_time=start_time, config=change)
        yield interval

    def _iter_configs(self) -> Iterator[tuple[int, NegotiatorConfig]]:
        if self.config_history[0].is_configured:
            yield from (
                (subperiod.start, config) for subperiod, config in iter_stored_configs(self._negotiator, self._period)
            )
            return
        for config_interval in self.config_history:
            quotas_by_subperiod = config_interval.reported_quotas.split_period(config_interval.period) or [
                (config_interval.period, {})
            ]
            for subperiod, subtree_quotas in quotas_by_subperiod:
                yield subperiod.start, _build_default_config(config_interval, subtree_quotas)

    def _load_pool_history(self) -> list[tuple[int, SimulatedPool]]:
        """Return the initial pool, and a pool for each hour in which the size changed, each with its start time."""
        start_time, end_time = self._period
        size_history = load_pool_size_history(self._negotiator, self._period)
        pool = self._load_pool(start_time, size_history.get_size_at(start_time))
        pool_history = [(start_time, pool)]
        for hour_start in range(start_time - start_time % HOUR + HOUR, end_time, HOUR):
            pool_size = size_history.get_size_at(hour_start)
            if pool_size and not math.isclose(pool_size, pool.size, rel_tol=_POOL_SIZE_TOLERANCE):
                pool = self._load_pool(hour_start + HOUR - 1, pool_size)
                pool_history.append((hour_start, pool))
        return pool_history

    def _load_pool(self, timestamp: int, pool_size: float | None) -> SimulatedPool:
        machine_sets = load_machine_sample(self._negotiator, timestamp)
        if not machine_sets:
            return self._estimate_pool(pool_size)
        if pool_size and self._core_weight == 1:
            return scale_pool(build_simulated_pool(machine_sets), pool_size)
        return build_simulated_pool(
            machine_sets, pool_size or build_simulated_pool(machine_sets).core_count * self._core_weight
        )

    def _estimate_pool(self, pool_size: float | None) -> SimulatedPool:
        """Return a pool of identical machines, and add a warning for each assumption."""
        if not pool_size:
            pool_size = max(1.0, round(compute_peak_usage(self._history.usage_intervals), 2))
            self.warnings.append(
                f"the pool's size is not known, so this takes it as {format_number(pool_size)}, "
                "the most that these jobs held at once; store it with `userprio ingest --pool-size N`"
            )
        core_weight = self._core_weight if self.initial_config.uses_slot_weights else 1.0
        job_core_counts = self._history.jobs.core_count
        fitting_core_counts = job_core_counts[job_core_counts <= round(pool_size / core_weight)]
        pool = build_default_pool(pool_size, core_weight, max_job_cores=int(fitting_core_counts.max(initial=1)))
        if not self._has_default_machines:
            self._has_default_machines = True
            self.warnings.append(
                f"the machines' sizes are not known, so this assumes {pool}; ingest what `condor_status -l` prints"
            )
        return pool


def _compute_core_weight(history: ReplayHistory, config: NegotiatorConfig) -> float:
    """Return the slot weight per core, averaged over the jobs' run time. It is exactly 1 if SlotWeight is Cpus."""
    jobs = history.jobs
    weights, run_seconds = jobs.get_weights(config.uses_slot_weights), jobs.run_seconds + 1
    mean_core_weight = float((weights * run_seconds).sum() / (jobs.core_count * run_seconds).sum())
    return 1.0 if math.isclose(mean_core_weight, 1, rel_tol=_POOL_SIZE_TOLERANCE) else mean_core_weight
