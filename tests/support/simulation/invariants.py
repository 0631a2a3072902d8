"""Invariants between a job's attributes and its ground truth, which recorded and simulated ads must both satisfy.

Each `assert_*` function takes an `Observation`, and applies to every observation that meets its preconditions.
"""

import re

from tests.support.simulation.ads import SHADOW_UPDATE_INTERVAL_SECONDS
from tests.support.simulation.ground_truth import JobStatus
from tests.support.simulation.observations import AdKind

_TIME_TOLERANCE_SECONDS = 2
_PRECONDITIONS = frozendict(
    is_history=lambda observation: observation.kind == AdKind.HISTORY,
    is_epoch=lambda observation: observation.kind == AdKind.EPOCH,
    is_queue=lambda observation: observation.kind == AdKind.QUEUE,
    is_running=lambda observation: observation.ad["JobStatus"] == JobStatus.RUNNING,
    is_not_running=lambda observation: observation.ad["JobStatus"] != JobStatus.RUNNING,
    is_completed=lambda observation: observation.ad["JobStatus"] == JobStatus.COMPLETED,
    is_removed=lambda observation: observation.ad["JobStatus"] == JobStatus.REMOVED,
    is_held=lambda observation: observation.ad["JobStatus"] == JobStatus.HELD,
    was_running=lambda observation: observation.ad.get("LastJobStatus") == JobStatus.RUNNING,
    was_idle_or_held=lambda observation: observation.ad.get("LastJobStatus") in (JobStatus.IDLE, JobStatus.HELD),
    has_exit_code=lambda observation: "ExitCode" in observation.ad,
    has_no_runs=lambda observation: not observation.runs,
    has_runs=lambda observation: bool(observation.runs),
    has_one_run=lambda observation: len(observation.runs) == 1,
    has_multiple_runs=lambda observation: len(observation.runs) > 1,
    has_no_downtime=lambda observation: not observation.downtimes,
    has_reconnected=lambda observation: (
        bool(observation.downtimes) and observation.downtimes[-1].start > observation.runs[-1].start
    ),
    has_only_graceful_restarts=lambda observation: all(downtime.is_graceful for downtime in observation.downtimes),
    has_only_crashes=lambda observation: not any(downtime.is_graceful for downtime in observation.downtimes),
    has_restart_before_first_update=lambda observation: (
        observation.downtimes[0].start - observation.runs[0].start
        < min(SHADOW_UPDATE_INTERVAL_SECONDS, 2 * observation.checkpoint_interval_seconds)
    ),
)

# Maps each invariant to the predicate that selects the observations to which it applies.
INVARIANTS = {}


def _register_invariant(*precondition_names):
    """Return a decorator that adds a function to `INVARIANTS`. The preconditions are evaluated in order."""
    preconditions = [_PRECONDITIONS[name] for name in precondition_names]

    def register_function(invariant):
        INVARIANTS[invariant] = lambda observation: all(precondition(observation) for precondition in preconditions)
        return invariant

    return register_function


def _is_close(actual_seconds, expected_seconds):
    return abs(actual_seconds - expected_seconds) <= _TIME_TOLERANCE_SECONDS


def _sum_seconds(periods):
    return sum(period.end - period.start for period in periods)


@_register_invariant()
def assert_attributes_are_sorted(observation):
    """Attributes are sorted by name. Only condor_q ignores case."""
    names = [name for name in observation.ad if name != "EpochWriteDate"]
    assert names == sorted(names, key=str.lower if observation.kind == AdKind.QUEUE else None)


@_register_invariant("is_history")
def assert_history_banner_matches_ad(observation):
    """A history banner repeats the ad's id, owner and completion date."""
    ad = observation.ad
    assert re.sub(r"Offset = \d+ ", "", observation.banner) == (
        f"*** ClusterId = {ad['ClusterId']} ProcId = {ad['ProcId']} Owner = {ad['Owner']} "
        f"CompletionDate = {ad.get('CompletionDate', -1)}"
    )


@_register_invariant("is_epoch")
def assert_epoch_shows_running_job_at_run_end(observation):
    """An epoch ad is written at the end of a run, but still shows the job as running."""
    ad = observation.ad
    assert ad["JobStatus"] == JobStatus.RUNNING
    assert _is_close(ad["EpochWriteDate"], observation.runs[-1].end)
    assert ad["CommittedTime"] == 0
    assert observation.banner == (
        f"*** EPOCH ClusterId={ad['ClusterId']} ProcId={ad['ProcId']} RunInstanceId={ad['NumShadowStarts'] - 1} "
        f"Owner={ad['Owner']} CurrentTime={ad['EpochWriteDate']}"
    )


@_register_invariant()
def assert_status_determines_date_attributes(observation):
    """The job status and the ad kind determine which date attributes exist."""
    ad = observation.ad
    assert ("CompletionDate" in ad) == (ad["JobStatus"] == JobStatus.COMPLETED)
    assert ("ShadowBday" in ad) == ("RemoteHost" in ad) == (ad["JobStatus"] == JobStatus.RUNNING)
    assert ("ServerTime" in ad) == (observation.kind == AdKind.QUEUE)


@_register_invariant("has_no_runs")
def assert_unstarted_job_has_no_run_attributes(observation):
    """A job that never started has no start date or slot, and totals of 0."""
    ad = observation.ad
    assert not ad.keys() & {"JobStartDate", "NumShadowStarts", "MachineAttrSlotWeight0", "ResidentSetSize"}
    assert ad["NumJobStarts"] == ad["RemoteWallClockTime"] == ad["CumulativeSlotTime"] == 0


@_register_invariant("has_runs")
def assert_start_dates_match_runs(observation):
    """The start dates are those of the first and the latest run."""
    ad, runs = observation.ad, observation.runs
    assert _is_close(ad["JobStartDate"], runs[0].start)
    assert _is_close(ad["JobCurrentStartDate"], runs[-1].start)
    assert ("JobLastStartDate" in ad) == (len(runs) > 1)


@_register_invariant("has_runs")
def assert_shadow_count_includes_reconnects(observation):
    """Each run and each reconnect starts a shadow."""
    ad = observation.ad
    assert ad["NumShadowStarts"] == ad["JobRunCount"] == len(observation.runs) + len(observation.downtimes)


@_register_invariant("has_runs", "is_not_running", "has_no_downtime")
def assert_totals_match_runs_without_downtime(observation):
    """The totals are correct if the schedd was never down."""
    ad, runs = observation.ad, observation.runs
    assert _is_close(ad["RemoteWallClockTime"], _sum_seconds(runs))
    assert _is_close(ad["LastRemoteWallClockTime"], _sum_seconds(runs[-1:]))
    assert ad["NumJobStarts"] == len(runs)


@_register_invariant("has_one_run")
def assert_slot_time_is_weighted_wall_time(observation):
    """Slot time equals wall time times slot weight."""
    ad = observation.ad
    assert ad["CumulativeSlotTime"] == ad["RemoteWallClockTime"] * ad["MachineAttrSlotWeight0"]


@_register_invariant("is_running", "has_no_downtime")
def assert_totals_exclude_active_run(observation):
    """The totals of a running job cover only its earlier runs."""
    ad, runs = observation.ad, observation.runs
    assert _is_close(ad["RemoteWallClockTime"], _sum_seconds(runs[:-1]))
    assert _is_close(ad.get("LastRemoteWallClockTime", 0), _sum_seconds(runs[-2:-1]))
    assert ad["ShadowBday"] == ad["JobCurrentStartDate"] == ad["EnteredCurrentStatus"]


@_register_invariant("is_completed")
def assert_completion_commits_last_run(observation):
    """Completion commits the entire last run, even if the schedd restarted during it."""
    ad, runs = observation.ad, observation.runs
    assert _is_close(ad["CommittedTime"], _sum_seconds(runs[-1:]))
    assert ad["CommittedSlotTime"] == ad["CommittedTime"] * ad["MachineAttrSlotWeight0"]
    assert ad["CompletionDate"] == ad["EnteredCurrentStatus"]
    assert _is_close(ad["CompletionDate"], runs[-1].end)
    assert ("ExitCode" in ad) == (ad["ExitBySignal"] == "false")


@_register_invariant("is_queue", "is_completed")
def assert_late_job_has_final_dates(observation):
    """A completed job that stays in the queue already has its final dates."""
    ad = observation.ad
    assert ad["ServerTime"] >= ad["CompletionDate"] == ad["EnteredCurrentStatus"]


@_register_invariant("has_multiple_runs", "has_exit_code")
def assert_eviction_signal_persists_after_exit(observation):
    """The ExitSignal of an eviction remains after a later run exits normally."""
    ad = observation.ad
    assert ad["ExitSignal"] == 15
    assert ad["ExitBySignal"] == "false"
    assert _is_close(ad["LastVacateTime"], observation.runs[-2].end)


@_register_invariant("is_removed", "was_running")
def assert_removal_ends_run_by_signal(observation):
    """Removal ends a run with a signal, and commits no time."""
    ad = observation.ad
    assert _is_close(ad["EnteredCurrentStatus"], observation.runs[-1].end)
    assert ad["ExitBySignal"] == "true"
    assert ad["CommittedTime"] == 0


@_register_invariant("is_held")
def assert_hold_ends_run_by_signal(observation):
    """A hold ends a run in the same way as a removal."""
    assert_removal_ends_run_by_signal(observation)


@_register_invariant("is_removed", "has_runs", "was_idle_or_held")
def assert_removal_of_waiting_job_follows_last_run(observation):
    """The removal date of an idle or held job is later than the end of its last run."""
    ad, last_run = observation.ad, observation.runs[-1]
    assert ad["EnteredCurrentStatus"] > last_run.end + _TIME_TOLERANCE_SECONDS
    assert _is_close(ad["LastVacateTime"], last_run.end)


@_register_invariant("is_running", "has_reconnected")
def assert_reconnect_changes_only_shadow_date(observation):
    """A reconnect resets ShadowBday, but not the start date of the run."""
    ad, last_downtime = observation.ad, observation.downtimes[-1]
    assert _is_close(ad["ShadowBday"], last_downtime.end)
    assert ad["EnteredCurrentStatus"] == ad["JobCurrentStartDate"] < last_downtime.start


@_register_invariant("is_not_running", "has_reconnected")
def assert_last_wall_time_covers_only_last_shadow(observation):
    """LastRemoteWallClockTime is measured from the last reconnect."""
    ad = observation.ad
    assert _is_close(ad["LastRemoteWallClockTime"], observation.runs[-1].end - observation.downtimes[-1].end)
    assert ad["NumJobReconnects"] >= 1


@_register_invariant("is_not_running", "has_reconnected", "has_only_graceful_restarts")
def assert_graceful_restart_loses_only_downtime(observation):
    """After graceful restarts, the wall time lacks exactly the downtime."""
    uptime_seconds = _sum_seconds(observation.runs) - _sum_seconds(observation.downtimes)
    assert _is_close(observation.ad["RemoteWallClockTime"], uptime_seconds)


@_register_invariant("is_running", "has_one_run", "has_reconnected", "has_only_graceful_restarts")
def assert_graceful_restart_counts_previous_shadow(observation):
    """A graceful restart adds the previous shadow's time to the totals immediately."""
    assert 0 < observation.ad["LastRemoteWallClockTime"] <= observation.ad["RemoteWallClockTime"]


@_register_invariant("is_not_running", "has_reconnected", "has_only_crashes")
def assert_crash_loses_at_most_two_checkpoint_intervals(observation):
    """In addition to the downtime, each crash loses up to two checkpoint intervals of wall time."""
    uptime_seconds = _sum_seconds(observation.runs) - _sum_seconds(observation.downtimes)
    lost_seconds = uptime_seconds - observation.ad["RemoteWallClockTime"]
    assert 0 <= lost_seconds <= 2 * observation.checkpoint_interval_seconds * len(observation.downtimes)


@_register_invariant("is_running", "has_one_run", "has_reconnected", "has_only_crashes")
def assert_crash_sets_no_last_wall_time(observation):
    """A shadow that ends in a crash does not set LastRemoteWallClockTime."""
    assert "LastRemoteWallClockTime" not in observation.ad


@_register_invariant("has_one_run", "has_reconnected", "has_restart_before_first_update")
def assert_restart_discards_unreported_start(observation):
    """NumJobStarts omits a start that the shadow had not reported before the restart."""
    assert observation.ad["NumJobStarts"] == 0
