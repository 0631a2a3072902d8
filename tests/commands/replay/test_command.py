"""`replay` on pools small enough to compute the expected waits by hand."""

import json
import os
import pty
import subprocess

import pytest

from tests.support.ad_builders import (
    HOUR,
    T0,
    USERPRIO_COMMAND,
    make_accountant_dump,
    make_epoch_ad,
    make_job_ad,
    make_running_ad,
    map_column_by_key,
)
from tests.support.replay_recordings import (
    EQUAL_QUOTA_CONFIG,
    FAST_CYCLE_CONFIG,
    ingest_recording,
    make_queued_job_ad,
    make_slot_ads,
)
from userprio import api


def get_seconds_by_group(report, key):
    """Return the hours in column `key` of `report` as seconds, by group."""
    return {row["group"]: round(row[key] * HOUR, 1) for row in report.rows}


@pytest.fixture
def four_jobs(ingest_ads):
    """Group a runs two jobs at a time, of 95 s each. The last two start in the cycle at 100 s."""
    ingest_ads(make_slot_ads(4), config=EQUAL_QUOTA_CONFIG)
    ingest_ads(
        *(make_queued_job_ad(job_id, "a.u", 0, wait_seconds) for job_id, wait_seconds in enumerate([1, 1, 101, 101], 1))
    )


def test_proposed_surplus_shortens_waits(four_jobs, run_cli):
    result = run_cli("replay", "--set", "GROUP_ACCEPT_SURPLUS_a=true", "--format", "json")
    [row], facts = result.rows, json.loads(result.out)
    series_names = ("real", "replayed", "proposed")
    assert [row[f"{series_name}_wait_hours"] * HOUR for series_name in series_names] == pytest.approx([51, 51, 1])
    assert [row[f"{series_name}_wait_p90_hours"] * HOUR for series_name in series_names] == pytest.approx([101, 101, 1])
    assert row["group"] == "a"
    assert row["jobs"] == 4
    assert row["verdict"] == "shorter"
    assert facts["wait_error"] == 0
    assert result.code == 0
    assert "Proposed: GROUP_ACCEPT_SURPLUS_a = true (was unset)." in facts["notes"]


def test_replay_without_proposal_reports_only_stored_configuration(four_jobs, run_cli):
    [row] = api.replay().rows
    assert row["replayed_wait_hours"] == 51 / HOUR
    assert row["proposed_wait_hours"] is None
    assert row["verdict"] is None
    assert "Proposed" not in run_cli("replay").out


@pytest.mark.parametrize("output_format", ["table", "markdown", "csv", "json", "html"])
def test_output_in_each_format_is_deterministic(four_jobs, run_cli, output_format):
    first_result, second_result = (
        run_cli("replay", "--pool-size", "-75%", "--format", output_format) for _ in range(2)
    )
    assert first_result == second_result
    assert first_result.code == 0
    assert "longer" in first_result.out


def test_result_is_independent_of_ingest_order(switch_database, ingest_ads):
    job_ads = [
        make_queued_job_ad(job_id, submitter, 0, 9, 20 * job_id, GlobalJobId=f'"{schedd}#1.0#1"', ClusterId=1)
        for job_id, submitter, schedd in [(1, "a.v", "ap1"), (2, "a.u", "ap2"), (3, "a.v", "ap0")]
    ]
    reports = []
    for ordered_ads in (job_ads, job_ads[::-1]):
        switch_database()
        for job_ad in ordered_ads:
            ingest_ads(job_ad, config=EQUAL_QUOTA_CONFIG, pool_size=1)
        reports.append(api.replay())
    assert reports[0].rows == reports[1].rows
    assert reports[0].total["jobs"] == 3


def test_proposed_slots_or_pool_size_change_waits(four_jobs, write_file):
    def compute_proposed_wait(**proposal):
        return get_seconds_by_group(api.replay(**proposal), "proposed_wait_hours")["a"]

    assert (
        compute_proposed_wait(slots=write_file("slots", make_slot_ads(1, 4))) == 1
    )  # The first match takes the whole machine.
    assert compute_proposed_wait(pool_size=1) == compute_proposed_wait(pool_size="25%") == (1 + 101 + 201 + 301) / 4
    assert compute_proposed_wait(pool_size="+100%", set=["GROUP_QUOTA_a=", "GROUP_QUOTA_DYNAMIC_a=0.7"]) == 1


def test_proposed_config_file_inherits_stored_timing_knobs(four_jobs, write_file):
    quota_config = "GROUP_NAMES = a\nGROUP_QUOTA_a = 3\n"
    assert get_seconds_by_group(api.replay(config=write_file("c", quota_config)), "proposed_wait_hours") == {
        "a": (1 + 1 + 1 + 101) / 4
    }
    slow_cycle_path = write_file("c", quota_config, "NEGOTIATOR_INTERVAL = 60\n")
    assert get_seconds_by_group(api.replay(config=slow_cycle_path), "proposed_wait_hours") == {
        "a": (1 + 1 + 1 + 121) / 4
    }


def test_configuration_change_within_period_is_applied(ingest_ads):
    ingest_ads(make_slot_ads(4), config=EQUAL_QUOTA_CONFIG, at=T0)
    ingest_ads(*(make_queued_job_ad(job_id, "a.u", 0, 1, 500) for job_id in range(1, 5)))
    ingest_ads(config=EQUAL_QUOTA_CONFIG + "GROUP_QUOTA_a = 4\n", at=T0 + 200)
    assert get_seconds_by_group(api.replay(), "replayed_wait_hours") == {"a": (1 + 1 + 201 + 201) / 4}


def test_jobs_outside_period_compete_but_are_not_counted(ingest_ads):
    ingest_ads(
        make_slot_ads(1), config=FAST_CYCLE_CONFIG + "GROUP_NAMES = a, b\nGROUP_QUOTA_a = 1\nGROUP_QUOTA_b = 1\n"
    )
    ingest_ads(
        make_queued_job_ad(1, "b.u", -500, 1, 594),  # runs until 95
        make_queued_job_ad(2, "b.u", -400, 501),  # waits, and runs from 101 to 196
        make_queued_job_ad(4, "a.u", 150, 51),  # submitted after the period; its group sorts first by name
        make_queued_job_ad(3, "b.u", 10, 291),
    )
    report = api.replay(since=T0, until=T0 + 145)
    assert get_seconds_by_group(report, "replayed_wait_hours") == {"b": 291}
    assert report.total["jobs"] == 1
    assert "It starts with 1 job running and 1 waiting." in report.notes


def ingest_two_users(ingest_ads, *earlier_job_ads):
    """Ingest one job each of a.u and a.v. With equal priorities a.u sorts first, so the long job of a.v waits 101 s."""
    ingest_ads(make_slot_ads(1), config=EQUAL_QUOTA_CONFIG)
    ingest_ads(*earlier_job_ads, make_queued_job_ad(2, "a.u", 0, 1), make_queued_job_ad(3, "a.v", 0, 101, 495))


def test_earlier_usage_sets_initial_priorities(ingest_ads):
    ingest_two_users(ingest_ads, make_queued_job_ad(1, "a.u", -30 * HOUR, 1, 29 * HOUR))
    assert get_seconds_by_group(api.replay(since=T0), "replayed_wait_hours") == {"a": (1 + 501) / 2}


@pytest.mark.parametrize(
    ("edited_attributes", "expected_wait_seconds"),
    [({}, 51), ({"Priority3": 9000.0}, 251), ({"PriorityFactor3": 2000.0}, 251), ({"Floor4": 1}, 251)],
)
def test_snapshot_sets_priorities_factors_and_floors(ingest_ads, edited_attributes, expected_wait_seconds):
    ingest_two_users(ingest_ads)
    ingest_ads(make_accountant_dump(T0 - 60, {"a.u@x": (0, 0), "a.v@x": (0, 0)}, quota=1.0, **edited_attributes))
    assert get_seconds_by_group(api.replay(), "replayed_wait_hours") == {"a": expected_wait_seconds}


def test_simulated_job_has_requested_cores_and_total_run_time(ingest_ads):
    ingest_ads(make_slot_ads(1, 2), config=EQUAL_QUOTA_CONFIG)
    total_attributes = {
        "RemoteWallClockTime": 195.0,
        "CumulativeSlotTime": 195.0,
        "NumShadowStarts": 2,
        "JobStartDate": T0 + 1,
    }
    ingest_ads(make_epoch_ad(1, "a.u", T0 + 1, 100, QDate=T0))
    ingest_ads(
        make_queued_job_ad(1, "a.u", 0, 900, **total_attributes),
        make_queued_job_ad(2, "a.u", 0, 1, 45, 2, RequestCpus=1),
        make_queued_job_ad(3, "a.u", 0, 1, 5, 2),
    )
    report = api.replay()
    assert get_seconds_by_group(report, "replayed_wait_hours") == {"a": round((1 + 1 + 201) / 3, 1)}
    assert get_seconds_by_group(report, "replayed_slot_hours") == {"a": 195 + 45 + 10}


def test_slot_weight_above_core_count_is_charged_to_quota(ingest_ads):
    ingest_ads(make_slot_ads(4, weight=10), config=EQUAL_QUOTA_CONFIG + "GROUP_QUOTA_a = 30\n")
    ingest_ads(
        *(
            make_queued_job_ad(job_id, "a.u", 0, 1, MachineAttrSlotWeight0=10, CumulativeSlotTime=950.0)
            for job_id in range(1, 5)
        )
    )
    assert get_seconds_by_group(api.replay(), "replayed_wait_hours") == {"a": (1 + 1 + 1 + 101) / 4}


def test_parallel_job_uses_one_slot_per_node(ingest_ads):
    ingest_ads(make_slot_ads(2), config=EQUAL_QUOTA_CONFIG)
    ingest_ads(make_queued_job_ad(1, "a.u", 0, 1, JobUniverse=11, MaxHosts=2), make_queued_job_ad(2, "a.u", 0, 101))
    report = api.replay()
    assert get_seconds_by_group(report, "replayed_wait_hours") == {"a": 51}
    assert report.total["jobs"] == 2


def test_excluded_jobs_are_counted_by_reason(four_jobs, ingest_ads):
    unset_run_attributes = dict.fromkeys(
        ("JobStartDate", "JobCurrentStartDate", "LastRemoteWallClockTime", "CompletionDate")
    )
    ingest_ads(
        make_job_ad(5, start=T0, seconds=300),
        make_job_ad(6, start=T0, seconds=300, QDate=1),
        make_queued_job_ad(7, "a.u", 0, 300, 0, JobStatus=3, NumShadowStarts=0, **unset_run_attributes),
        make_queued_job_ad(8, "a.u", 0, 1, 300, JobUniverse=12),
    )
    report = api.replay()
    assert report.facts["left_out"] == {"no_submit_time": 2, "never_ran": 1, "uncharged": 1}
    assert report.total["jobs"] == 4
    assert report.facts["wait_error"] == 0
    assert any("the submit time (QDate) of 2 jobs is not known" in warning for warning in report.warnings)


def test_replay_without_submit_times_warns_with_remedy(ingest_ads, run_cli):
    ingest_ads(make_job_ad(1))
    result = run_cli("replay")
    assert result.code == 3
    assert "1 job with no submit time; if an older" in result.err


def test_intervals_in_period_longer_than_data_keep_calendar_boundaries(four_jobs):
    [row] = api.replay(since="2020", until="2030", every="month").rows
    assert row["start"].timestamp() == T0
    assert row["end"].date().isoformat() == "2026-04-01"
    assert row["jobs"] == 4


def test_running_job_is_simulated_for_its_known_run_time(ingest_ads):
    ingest_ads(make_running_ad(1, start=T0 + 1, seconds=50, QDate=T0), config=EQUAL_QUOTA_CONFIG, pool_size=4)
    report = api.replay()
    assert get_seconds_by_group(report, "replayed_slot_hours") == {"a": 50}
    assert any("1 job had not finished" in note for note in report.notes)


def test_jobs_without_machine_or_quota_cause_warning(four_jobs, ingest_ads, run_cli):
    ingest_ads(make_queued_job_ad(5, "b.u", 0, 1, 300, cores=2))
    result = run_cli("replay", "--set", "GROUP_QUOTA_a=0", "--format", "json")
    assert map_column_by_key(result.rows, "group", "verdict") == {"a": "some never start", "b": "no clear change"}
    assert map_column_by_key(result.rows, "group", "proposed_never_started") == {"a": 4, "b": 1}
    assert map_column_by_key(result.rows, "group", "proposed_wait_hours") == {"a": None, "b": None}
    assert "in the replay, no machine is large enough for 1 job (the largest has 1 core)" in result.err
    assert "under the proposal, 4 jobs never started" in result.err
    assert result.code == 3


def test_large_wait_error_gives_no_clear_change_and_warning(ingest_ads, run_cli):
    ingest_ads(make_slot_ads(4), config=EQUAL_QUOTA_CONFIG)
    ingest_ads(*(make_queued_job_ad(job_id, "a.u", 0, 510) for job_id in range(1, 5)))
    result = run_cli("replay", "--set", "GROUP_QUOTA_a=4", "--format", "json")
    assert result.rows[0]["verdict"] == "no clear change"
    assert result.code == 3
    assert json.loads(result.out)["wait_error"] == pytest.approx(0.9)
    assert all(word in result.err for word in ("does not fit this pool", "requirements", "DAGs", "preemption", "users"))


def test_replay_with_only_history_warns_about_assumptions(ingest_ads, run_cli):
    ingest_ads(
        *(
            make_queued_job_ad(job_id, f"{group}.u", 0, 1, cores=4, AcctGroup=f'"{group}"')
            for job_id, group in enumerate("aab", 1)
        )
    )
    result = run_cli("replay", "--set", "GROUP_QUOTA_a=4", "--format", "json")
    assert map_column_by_key(result.rows, "group", "jobs") == {"a": 2, "b": 1}
    assert result.code == 3
    for assumption in ("takes it as 12,", "assumes 1 machine of 12 cores", "no configuration is stored"):
        assert assumption in result.err


def test_group_and_depth_options_select_and_aggregate_rows():
    ingest_recording("single-baseline")
    assert map_column_by_key(api.replay(depth=1).rows, "group", "jobs") == {"bio": 62, "chem": 26, "physics": 104}
    filtered_report = api.replay(group=["physics.cms", "chem"])
    assert map_column_by_key(filtered_report.rows, "group", "jobs") == {"physics.cms": 42, "chem": 26}
    assert filtered_report.total["jobs"] == 68
    assert filtered_report.facts["wait_error"] == api.replay().facts["wait_error"]


@pytest.mark.parametrize(
    ("arguments", "expected_exit_code", "expected_message"),
    [
        (["--pool-size", "-100%"], 2, "-100% leaves no pool"),
        (["--pool-size", "+5"], 2, "could be a size or a change"),
        (["--pool-size", "many%"], 2, "is not a percentage"),
        (["--pool-size", "0"], 2, "0 is zero"),
        (["--pool-size", "1e12"], 2, "machines that a replay can hold"),
        (["--set", "GROUP_QUOTA_c=1"], 2, "there is no group c"),
        (["--set", "GROUP_QUOTA_a=lots"], 1, "stops the negotiator"),
        (["--set", "CLAIM_WORKLIFE=soon"], 2, "CLAIM_WORKLIFE is soon, which is not a number"),
        (["--group", "c"], 2, "there is no group c"),
        (["--slots", "part1.ads"], 1, "expected the output of `condor_status -l`"),
        (["--slots", "absent"], 1, "absent"),
        (["--period", "2020"], 3, "no job was submitted in this period; the database holds 2026-03-01"),
        (["--period", "2020", "--format", "html"], 3, "no job was submitted in this period"),
    ],
)
def test_invalid_arguments_give_exit_code_and_message(
    four_jobs, run_cli, arguments, expected_exit_code, expected_message
):
    result = run_cli("replay", *arguments)
    assert result.code == expected_exit_code, result.err
    assert expected_message in result.err, result.err


def test_progress_is_shown_when_stderr_is_terminal(four_jobs):
    termios = pytest.importorskip("termios")
    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(slave_fd, (24, 80))
    subprocess.run(
        [*USERPRIO_COMMAND, "replay", "--pool-size", "8"], stdout=subprocess.DEVNULL, stderr=slave_fd, check=True
    )
    assert b"replaying the proposal" in os.read(master_fd, 10_000)
    os.close(master_fd)
    os.close(slave_fd)


def test_report_with_override_notes_that_usage_is_fixed(ingest_ads):
    dynamic_quota_config = "GROUP_NAMES = a, b\nGROUP_QUOTA_DYNAMIC_a = 0.5\nGROUP_QUOTA_DYNAMIC_b = 0.5\n"
    ingest_ads(make_job_ad(1), config=dynamic_quota_config, pool_size=30)
    notes = " ".join(api.report(set={"GROUP_QUOTA_DYNAMIC_a": 1}).notes)
    for expected_text in (
        "GROUP_QUOTA_DYNAMIC_a = 1 (was 0.5)",
        "a 20 (was 15), b 10 (was 15)",
        "held fixed",
        "userprio replay",
    ):
        assert expected_text in notes
    assert "held fixed" not in " ".join(api.report().notes)
