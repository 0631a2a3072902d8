"""Tests of the accuracy of `replay` on recordings of real pools."""

from unittest import mock

import pytest

from tests.support.ad_builders import map_column_by_key
from tests.support.replay_recordings import RECORDINGS_DIRECTORY, compute_wait_error, ingest_recording
from userprio import api
from userprio.commands.replay import statistics


@pytest.mark.parametrize(("workload_name", "max_error"), [("single", 0.1), ("mixed", 0.2)])
def test_replay_of_baseline_predicts_repeat_and_changed_quotas(workload_name, max_error):
    ingest_recording(f"{workload_name}-baseline")
    report = api.replay(config=RECORDINGS_DIRECTORY / f"{workload_name}-shift/groups.conf")
    assert compute_wait_error(f"{workload_name}-baseline", report.rows, "real_wait_hours") < 0.002
    assert compute_wait_error(f"{workload_name}-repeat", report.rows, "replayed_wait_hours") < max_error
    assert compute_wait_error(f"{workload_name}-shift", report.rows, "proposed_wait_hours") < max_error
    baseline_error = compute_wait_error(f"{workload_name}-baseline", report.rows, "replayed_wait_hours")
    assert report.facts["wait_error"] == pytest.approx(baseline_error, abs=0.002)
    assert map_column_by_key(report.rows, "group", "verdict")["chem"] == "shorter"
    assert not report.warnings


def test_replay_of_baseline_predicts_autoregroup():
    ingest_recording("campus-baseline")
    rows = api.replay(config=RECORDINGS_DIRECTORY / "campus-regroup/groups.conf").rows
    assert compute_wait_error("campus-regroup", rows, "proposed_wait_hours") < 0.2


def test_replay_of_baseline_predicts_static_quotas_in_larger_pool():
    """The two recordings of this configuration differ by about 17%, so the test uses the mean of both errors."""
    ingest_recording("campus-baseline")
    rows = api.replay(config=RECORDINGS_DIRECTORY / "campus-static/groups.conf", pool_size="+25%").rows
    wait_errors = [
        compute_wait_error(recording_name, rows, "proposed_wait_hours")
        for recording_name in ("campus-static", "campus-static-repeat")
    ]
    assert sum(wait_errors) / 2 < 0.2


def test_replay_applies_recorded_floor_and_ceiling():
    ingest_recording("campus-limits")
    with mock.patch.object(statistics, "simulate_workload", wraps=statistics.simulate_workload) as simulation_spy:
        assert api.replay().facts["wait_error"] < 0.2
    workload = simulation_spy.call_args_list[0].args[0]
    limits_by_submitter = {state.name: (state.floor, state.ceiling) for state in workload.submitters}
    assert limits_by_submitter["astro.sim.alice@example.org"] == (0, 8)
    assert limits_by_submitter["geo.carol@example.org"] == (10, None)


@pytest.mark.parametrize("offset_minutes", [2, 4])
def test_replay_from_middle_of_recording_starts_with_running_jobs(offset_minutes):
    ingest_recording("campus-baseline")
    report = api.replay(since=api.replay().facts["start"].timestamp() + 60 * offset_minutes)
    assert report.facts["wait_error"] < 0.2
    assert report.total["jobs"] < 273
    assert any(note.startswith("It starts with") for note in report.notes)


def test_replay_by_hour_conserves_slot_hours_in_every_outcome():
    ingest_recording("single-baseline")
    expected_hours = map_column_by_key(api.usage().rows, "group", "slot_hours")
    rows = api.replay(every="hour", pool_size="-75%").rows
    assert len({row["start"] for row in rows}) > 1
    for outcome_name in ("real", "replayed", "proposed"):
        for group in ("bio", "chem", "physics.atlas", "physics.cms"):
            slot_hours = sum(row[f"{outcome_name}_slot_hours"] for row in rows if row["group"] == group)
            assert slot_hours == pytest.approx(expected_hours[group])
