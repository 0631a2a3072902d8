"""Run the simulations of one `replay` call. The report and the web page are both built from the result."""

import functools
import os
from typing import NamedTuple

import numpy as np

from userprio.commands.replay.inputs import (
    ReplayHistory,
    Scenario,
    ScenarioOverride,
    load_initial_submitter_states,
    load_replay_config,
    load_replay_history,
)
from userprio.commands.replay.notes import (
    RESCAN_HINT,
    build_missing_input_warnings,
    build_never_started_warnings,
    build_proposal_notes,
    build_scenario_notes,
    build_workload_notes,
    format_excluded_counts,
)
from userprio.commands.replay.scenario import (
    SimulatedPool,
    build_simulated_pool,
    validate_timing_knobs,
)
from userprio.commands.replay.statistics import SimulationOutcome, compute_simulation_count, run_simulations
from userprio.commands.replay.workload import ExcludedJobCounts, Workload
from userprio.condor.config.loader import read_config_override
from userprio.condor.formats.mixed_ads import split_by_content_type
from userprio.core.arguments import normalize_names, parse_pool_size
from userprio.core.errors import Error, NoDataError
from userprio.core.groups import GroupTree
from userprio.core.jobs.coverage import PoolCoverage
from userprio.core.negotiator.config import NegotiatorConfig
from userprio.core.negotiator.overrides import NO_OVERRIDE
from userprio.core.periods import ALL_TIME, MAX_TIMESTAMP, Calendar, Period, TimeZone, format_period
from userprio.core.progress import ProgressCallback
from userprio.core.report import Row
from userprio.query.assumptions import build_assumption_notes
from userprio.query.config_history import ConfigInterval, merge_config_trees
from userprio.query.context import (
    KnobAssignments,
    ReportOptions,
    build_empty_period_facts,
    open_report_context,
    require_coverage,
    resolve_open_bounds,
    validate_options,
)
from userprio.query.coverage_notes import build_coverage_notes, build_coverage_warnings
from userprio.query.filters import resolve_selected_groups
from userprio.store.negotiators import NegotiatorScope
lazy from userprio.condor.collector_ads import summarize_slot_ads
lazy from userprio.condor.formats.detection import ContentType, detect_ad_source
lazy from userprio.condor.formats.input_files import format_input_name, open_input_file


class ReplayOptions(ReportOptions, total=False):
    """The keyword arguments of `replay`."""

    set: KnobAssignments
    pool_size: float | str | None
    slots: str | os.PathLike[str] | None


class EmptyReplayError(NoDataError):
    """The period has no job that can be replayed. `facts` are those that an empty report can still state."""

    def __init__(self, message: str, facts: Row) -> None:
        super().__init__(message)
        self.facts = facts


class ReplayResult(NamedTuple):
    """The real and simulated outcomes of a period's jobs."""

    period: Period
    calendar: Calendar
    workload: Workload
    tree: GroupTree
    """The groups of the stored and the proposed configurations."""
    submitter_groups: list[str]
    """Each submitter's group in `tree`."""
    selected_groups: list[str]
    """The groups named by `--group`."""
    real: SimulationOutcome
    replayed: SimulationOutcome
    proposed: SimulationOutcome | None
    facts: dict[str, object]
    proposal_notes: list[str]
    notes: list[str]
    warnings: list[str]

    @property
    def outcomes(self) -> dict[str, SimulationOutcome]:
        """The outcomes by series name, which is the prefix of their keys in a report."""
        outcomes = {"real": self.real, "replayed": self.replayed}
        if self.proposed:
            outcomes["proposed"] = self.proposed
        return outcomes


def run_replay(options: ReplayOptions, on_progress: ProgressCallback | None = None) -> ReplayResult:
    """Simulate the jobs of the period under the stored configuration, and again under the changes in `options`.

    Raise `EmptyReplayError` if the period has no job to simulate.
    """
    validate_options(options, ReplayOptions)
    group_names = normalize_names(options.get("group") or ())
    size_override = parse_pool_size(options.get("pool_size"), require_positive=True)
    override = read_config_override(options.get("config", ()), options.get("set", ()), options.get("name"))
    override = override._replace(pool_size=size_override)

    # The override applies only to the proposal. The context supplies the baseline, which is what was stored.
    with open_report_context(options, NO_OVERRIDE) as context:
        negotiator, id_lookup, zone = context.negotiator, context.id_lookup, context.zone
        period, coverage = context.resolve_period(options), require_coverage(context.coverage)
        config = load_replay_config(negotiator, max(period.start, coverage.covered_period.start))
        history = load_replay_history(id_lookup, period, config)
        replay_period = _resolve_replay_period(history, period, coverage, zone)
        scenario = Scenario(negotiator, _extend_to_last_start(replay_period, history), history)
        proposal = ScenarioOverride(override, _read_slot_dump(options.get("slots"), override.apply(config)))
        tree = _build_combined_tree(negotiator, scenario, proposal)
        resolve_selected_groups(tree, group_names)  # Reject an unknown group before the slow simulation.

        first_time = max(replay_period.start, int(history.jobs.submit_time[0]))
        assumption_notes = build_assumption_notes(negotiator, first_time, zone)

        workload = Workload(
            replay_period.start,
            history.jobs,
            load_initial_submitter_states(negotiator, id_lookup, history, replay_period, config),
        )
        run_simulation = functools.partial(_simulate_scenario, workload, scenario, on_progress)
        replayed_outcome, proposed_outcome = run_simulation("replaying", ScenarioOverride()), None
        never_started_warnings = build_never_started_warnings(
            "in the replay", history.jobs, scenario, ScenarioOverride(), replayed_outcome
        )
        if proposal.has_changes:
            proposed_outcome = run_simulation("replaying the proposal", proposal)
            never_started_warnings += build_never_started_warnings(
                "under the proposal", history.jobs, scenario, proposal, proposed_outcome
            )

    real_outcome = SimulationOutcome(
        history.jobs.real_wait_seconds[None, history.jobs.is_counted], history.usage_intervals
    )
    bounded_period = resolve_open_bounds(period, coverage.covered_period)
    notes = [
        *build_scenario_notes(scenario),
        *assumption_notes,
        *build_workload_notes(history, replay_period),
        *build_coverage_notes(coverage, bounded_period, zone),
    ]
    warnings = [
        *scenario.warnings,
        *build_missing_input_warnings(history, scenario),
        *never_started_warnings,
        *build_coverage_warnings(coverage, bounded_period, zone),
    ]
    if period.end == MAX_TIMESTAMP:
        replay_period = _extend_to_last_completion(
            replay_period, [outcome for outcome in (replayed_outcome, proposed_outcome) if outcome]
        )
    submitter_groups = [
        tree.resolve_submitter_group(account.submitter).name for account in history.account_by_submitter.values()
    ]
    facts = _build_facts(history, scenario, proposal, replayed_outcome)
    return ReplayResult(
        replay_period,
        context.calendar,
        workload,
        tree,
        submitter_groups,
        group_names,
        real_outcome,
        replayed_outcome,
        proposed_outcome,
        facts,
        build_proposal_notes(scenario, proposal),
        notes,
        warnings,
    )


def _resolve_replay_period(history: ReplayHistory, period: Period, coverage: PoolCoverage, zone: TimeZone) -> Period:
    """Close each open bound of `period` at the extent of the jobs. Raise `EmptyReplayError` if `history` has none."""
    if not history.jobs.is_counted.any():
        if exclusions_text := format_excluded_counts(history.excluded_counts):
            message = f"no job of this period can be replayed, as this leaves out {exclusions_text}"
            if history.excluded_counts.no_submit_time:
                message += f"; {RESCAN_HINT}"
        else:
            stored_period_text = format_period(coverage.covered_period, zone)
            message = f"no job was submitted in this period; the database holds {stored_period_text}"
        simulation_facts = _build_simulation_facts(None, None, 0, history.excluded_counts)
        raise EmptyReplayError(message, build_empty_period_facts(period, zone) | simulation_facts)
    start_time, end_time = (
        history.jobs.submit_time[0],
        max(history.usage_intervals.end_time.max(), history.jobs.submit_time[-1] + 1),
    )
    return resolve_open_bounds(period, Period(int(start_time), int(end_time)))


def _extend_to_last_start(replay_period: Period, history: ReplayHistory) -> Period:
    last_start_time = int(np.nanmax(history.jobs.submit_time + history.jobs.real_wait_seconds))
    return Period(replay_period.start, max(replay_period.end, last_start_time + 1))


def _extend_to_last_completion(replay_period: Period, outcomes: list[SimulationOutcome]) -> Period:
    last_end_time = max(outcome.usage_intervals.end_time.max(initial=replay_period.end) for outcome in outcomes)
    return Period(replay_period.start, min(int(np.ceil(last_end_time)), MAX_TIMESTAMP - 1))


def _read_slot_dump(path: str | os.PathLike[str] | None, config: NegotiatorConfig) -> SimulatedPool | None:
    """Return the pool that the slot ads in `path` describe, or None if `path` is None."""
    if path is None:
        return None

    source_name = format_input_name(os.fspath(path))
    with (
        open_input_file(os.fspath(path)) as stream,
        split_by_content_type(detect_ad_source(stream, source_name)) as sources,
    ):
        dump = sources.get(ContentType.SLOTS)
        if dump is None:
            raise Error(
                f"--slots: {source_name} contains {next(iter(sources)).value}; "
                "expected the output of `condor_status -l`"
            )
        slot_summary = summarize_slot_ads(dump, config)
    if not slot_summary.machine_classes:
        raise Error(
            f"--slots: {dump.name} has no slot that has Cpus and is in the negotiator's pool; "
            "expected the complete output of `condor_status -l`"
        )
    return build_simulated_pool(slot_summary.machine_classes, slot_summary.pool_size)


def _build_combined_tree(negotiator: NegotiatorScope, scenario: Scenario, proposal: ScenarioOverride) -> GroupTree:
    """Return the tree of all stored and proposed groups. Raise `CallError` for a `--set` that has no effect."""
    timestamps = [
        *(interval.period.start for interval in scenario.config_history),
        scenario.config_history[-1].period.end - 1,
    ]
    proposed_configs = [proposal.apply_to_config(load_replay_config(negotiator, timestamp)) for timestamp in timestamps]
    if proposal.config_override.has_config_changes:
        proposal.config_override.validate_assignments(proposed_configs)
        validate_timing_knobs(proposed_configs[-1], proposal.config_override.assignments)
    return merge_config_trees(
        [*scenario.config_history, *(ConfigInterval(ALL_TIME, config) for config in proposed_configs)]
    )


def _simulate_scenario(
    workload: Workload,
    scenario: Scenario,
    on_progress: ProgressCallback | None,
    progress_label: str,
    proposal: ScenarioOverride,
) -> SimulationOutcome:
    def report_progress(completed_count: int) -> None:
        if on_progress:
            on_progress(progress_label, completed_count, workload.jobs.job_count)

    report_progress(0)
    simulation_count = compute_simulation_count(workload.jobs.job_count, scenario.interval_count)
    return run_simulations(workload, lambda: scenario.iter_intervals(proposal), simulation_count, report_progress)


def _build_facts(
    history: ReplayHistory, scenario: Scenario, proposal: ScenarioOverride, replayed_outcome: SimulationOutcome
) -> dict[str, object]:
    proposed_size = None
    if proposal.has_changes:
        proposed_size = proposal.apply_to_pool(scenario.initial_pool).size
    replay_count = len(replayed_outcome.wait_seconds)
    return _build_simulation_facts(scenario.initial_pool.size, proposed_size, replay_count, history.excluded_counts)


def _build_simulation_facts(
    pool_size: float | None, proposed_pool_size: float | None, replay_count: int, excluded_counts: ExcludedJobCounts
) -> Row:
    """Return the arguments under their public keys."""
    return {
        "pool_size": pool_size,
        "proposed_pool_size": proposed_pool_size,
        "replays": replay_count,
        "left_out": {
            "no_submit_time": excluded_counts.no_submit_time,
            "never_ran": excluded_counts.never_ran,
            "uncharged": excluded_counts.uncharged,
        },
    }
