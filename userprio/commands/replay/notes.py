"""Build the notes and warnings about a replay's inputs and accuracy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from userprio.commands.replay.inputs import (
    ReplayHistory,
    Scenario,
    ScenarioOverride,
)
from userprio.commands.replay.scenario import (
    TIMING_DEFAULTS,
    NegotiatorTiming,
    evaluate_numeric_knob,
    parse_negotiator_timing,
)
from userprio.commands.replay.statistics import SimulationOutcome, Verdict
from userprio.commands.replay.workload import ExcludedJobCounts, SimulatedJobs
from userprio.core.arrays import is_known, is_unknown
from userprio.core.groups import format_group_label
from userprio.core.negotiator.config import TIMING_KNOBS
from userprio.core.negotiator.overrides import UNCHANGED_QUOTAS_NOTE, format_knob_changes, format_quota_changes
from userprio.core.periods import HOUR, Period
from userprio.core.report import DetailNote, Row
from userprio.core.text import format_count, format_duration, format_list, format_number

WAIT_ERROR_THRESHOLD = 0.25
RESCAN_HINT = "if an older userprio stored them, read their history again with `userprio ingest --rescan`"
_MODEL_LIMITATIONS = (
    "job requirements (memory and GPUs among them), DAGs and other limits on idle jobs, preemption, "
    "or how users would have reacted"
)
_MAX_LISTED_GROUPS = 3
_MIN_HEADING_JOB_FRACTION = 0.1
"""A note on simplified or excluded jobs is in the heading if it applies to at least this fraction of the jobs."""
_EXCLUSION_REASONS = ("with no submit time", "that never ran", "that this pool does not charge for")


class ModelAccuracy(NamedTuple):
    """The notes and the warnings about a replay's wait error."""

    notes: list[str]
    warnings: list[str]


def rank_rows_by_wait_change(rows: Sequence[Row], *verdicts: str) -> list[Row]:
    """Return the `rows` with one of `verdicts`: first those with jobs that never start, then by descending change."""
    matching_rows = [row for row in rows if row["verdict"] in verdicts]
    return sorted(
        matching_rows, key=lambda row: (row["verdict"] != Verdict.NEVER_STARTED, -abs(row["change_hours"] or 0))
    )


def format_wait_changes(rows: Sequence[Row], *, is_root_subtree: bool) -> str:
    """Return the result of a proposal: the groups of `rows` whose mean wait clearly changes, largest change first."""
    verdicts_by_heading = {
        "Shorter waits": (Verdict.SHORTER,),
        "Longer waits": (Verdict.LONGER, Verdict.NEVER_STARTED),
    }
    sentences = []
    for heading, verdicts in verdicts_by_heading.items():
        if changes := [
            f"{format_group_label(row['group'], is_subtree=is_root_subtree)} ({_format_wait_change(row)})"
            for row in rank_rows_by_wait_change(rows, *verdicts)
        ]:
            sentences.append(f"{heading}: {format_list(changes, max_items=_MAX_LISTED_GROUPS)}.")
    return " ".join(sentences) or "No group's wait clearly changes."


def _format_wait_change(row: Row) -> str:
    if row["verdict"] == Verdict.NEVER_STARTED:
        return Verdict.NEVER_STARTED
    return format_duration(row["change_hours"] * HOUR, is_abbreviated=True, is_signed=True)


def build_scenario_notes(scenario: Scenario) -> list[str]:
    """Return the note that describes the pool and timing of `scenario`."""
    pool = scenario.initial_pool
    note = (
        f"In force: a pool of {format_number(pool.size)} slots, as {pool}; "
        f"{_format_timing(parse_negotiator_timing(scenario.initial_config))}."
    )
    if scenario.interval_count > 1:
        note += f" The replay follows {format_count(scenario.interval_count - 1, 'later change')} of settings or size."
    return [DetailNote(note)]


def build_proposal_notes(scenario: Scenario, proposal: ScenarioOverride) -> list[str]:
    """Return the notes on what `proposal` changes in `scenario`, and on the resulting quotas."""
    if not proposal.has_changes:
        return ["Nothing is proposed; try --set, --config, --pool-size or --slots."]
    pool, changes = scenario.initial_pool, []
    proposed_pool, proposed_config = proposal.apply_to_pool(pool), proposal.apply_to_config(scenario.initial_config)
    if proposal.config_override.has_config_changes:
        changes.append(
            format_knob_changes(scenario.initial_config, proposed_config, proposal.config_override.assignments)
        )
    if proposal.pool or proposal.config_override.pool_size:
        size_text = f"{format_number(proposed_pool.size)} slots (was {format_number(pool.size)})"
        changes.append(f"a pool of {size_text}, as {proposed_pool}")
    quota_note = format_quota_changes(scenario.initial_config, pool.size, proposed_config, proposed_pool.size)
    # A knob can change other groups' quotas unexpectedly, because the negotiator rescales them.
    is_heading_note = proposal.config_override.has_config_changes and quota_note != UNCHANGED_QUOTAS_NOTE
    return [f"Proposed: {'; '.join(changes)}.", quota_note if is_heading_note else DetailNote(quota_note)]


def _format_timing(timing: NegotiatorTiming) -> str:
    if math.isfinite(timing.worklife_seconds):
        claim_reuse_text = f"reused for {format_number(timing.worklife_seconds)} s"
    elif timing.worklife_seconds > 0:
        claim_reuse_text = "reused without end"
    else:
        claim_reuse_text = "not reused"
    return f"a cycle every {format_number(timing.interval_seconds)} s; claims {claim_reuse_text}"


def build_workload_notes(history: ReplayHistory, replay_period: Period) -> list[str]:
    """Return the notes on the jobs of `history` that precede `replay_period`, were simplified or were excluded."""
    notes: list[str] = []

    def add_note(note: str, job_count: int) -> None:
        is_heading_note = job_count >= _MIN_HEADING_JOB_FRACTION * len(history.jobs.submit_time)
        notes.append(note if is_heading_note else DetailNote(note))

    if earlier_job_count := int(np.sum(history.jobs.submit_time < replay_period.start)):
        running_job_count = int(np.sum(is_known(history.jobs.active_run_start_time)))
        idle_job_count = earlier_job_count - running_job_count
        note = f"It starts with {format_count(running_job_count, 'job')} running and {idle_job_count:,} waiting."
        notes.append(DetailNote(note))
    if history.multi_run_job_count == 1:
        add_note("The runs of 1 job that ran several times are joined into one.", 1)
    elif history.multi_run_job_count:
        add_note(
            f"The runs of {format_count(history.multi_run_job_count, 'job')} that ran several times "
            "are joined into one each.",
            history.multi_run_job_count,
        )
    if history.unfinished_job_count:
        add_note(
            f"{format_count(history.unfinished_job_count, 'job')} had not finished, "
            "and ran here only for as long as is known.",
            history.unfinished_job_count,
        )
    if any(history.excluded_counts):
        add_note(f"This leaves out {format_excluded_counts(history.excluded_counts)}.", sum(history.excluded_counts))
    return notes


def format_excluded_counts(excluded_counts: ExcludedJobCounts) -> str:
    """Format each nonzero count of `excluded_counts` with its reason, or return "" if all are zero."""
    return ", ".join(
        f"{format_count(job_count, 'job')} {reason}"
        for job_count, reason in zip(excluded_counts, _EXCLUSION_REASONS, strict=True)
        if job_count
    )


def build_missing_input_warnings(history: ReplayHistory, scenario: Scenario) -> list[str]:
    """Return the warnings about unknown submit times in `history` and non-numeric timing knobs in `scenario`."""
    warnings = []
    if history.excluded_counts.no_submit_time:
        warnings.append(
            f"the submit time (QDate) of {format_count(history.excluded_counts.no_submit_time, 'job')} is not known, "
            f"so the replayed pool is emptier than the real one; {RESCAN_HINT}"
        )
    config = scenario.initial_config
    if non_numeric_knobs := [
        knob for knob in TIMING_KNOBS if config.get_text(knob) and evaluate_numeric_knob(config, knob) is None
    ]:
        defaults_text = " and ".join(f"{knob} as {TIMING_DEFAULTS[knob]:g}" for knob in non_numeric_knobs)
        warnings.append(f"this takes {defaults_text} seconds, as what is configured is no number")
    return warnings


def build_never_started_warnings(
    message_prefix: str, jobs: SimulatedJobs, scenario: Scenario, override: ScenarioOverride, outcome: SimulationOutcome
) -> list[str]:
    """Return the warnings about the `jobs` that never started in `outcome`, each beginning with `message_prefix`."""
    never_started_cores = jobs.core_count[jobs.is_counted][is_unknown(outcome.wait_seconds[0])]
    if not len(never_started_cores):
        return []
    max_machine_cores = max(override.apply_to_pool(pool).max_machine_cores for _, pool in scenario.pool_history)
    warnings = []
    if oversized_job_count := int(np.sum(never_started_cores > max_machine_cores)):
        warnings.append(
            f"{message_prefix}, no machine is large enough for {format_count(oversized_job_count, 'job')} "
            f"(the largest has {format_count(max_machine_cores, 'core')}); the waits leave those out"
        )
    if other_job_count := int(np.sum(never_started_cores <= max_machine_cores)):
        warnings.append(
            f"{message_prefix}, {format_count(other_job_count, 'job')} never started, "
            "for want of a quota, surplus or a machine; the waits leave those out"
        )
    return warnings


def describe_model_accuracy(wait_error: float | None, replay_count: int) -> ModelAccuracy:
    """Return the notes on `wait_error` and `replay_count`, with a warning above `WAIT_ERROR_THRESHOLD`."""
    if wait_error is None:
        return ModelAccuracy(["No job really waited, so there is nothing to check the model against."], [])
    notes = [f"Wait error: {wait_error:.0%} (replayed against real waits, under the settings in force)."]
    if replay_count > 1:
        note = f"Waits are the mean of {replay_count} replays, with run times shifted by up to a second."
        notes.append(DetailNote(note))
    if wait_error <= WAIT_ERROR_THRESHOLD:
        return ModelAccuracy(notes, [])
    warning = (
        f"the model does not fit this pool: its waits are {wait_error:.0%} off under the settings that were in force, "
        f"so do not rely on what it predicts; it cannot know {_MODEL_LIMITATIONS}"
    )
    return ModelAccuracy(notes, [warning])
