"""On a real pool, each job is charged the run time that it logged, despite a schedd restart or forged attributes."""

import contextlib
import re
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.support.ad_builders import HOUR, REPOSITORY_ROOT, map_column_by_key
from tests.support.real_pool import start_pool, wait_until
from userprio import api

TOLERANCE_SECONDS = 10
JOB_SECONDS = 15
SLOT_WEIGHT = 2
POOL_CONFIG = """
NUM_CPUS = 56
NUM_SLOTS_TYPE_1 = 28
SLOT_TYPE_1 = cpus=2
SLOT_TYPE_1_PARTITIONABLE = false
JOB_EPOCH_HISTORY = $(SPOOL)/epoch_history
MASTER_BACKOFF_CONSTANT = 3
GROUP_NAMES = physics
GROUP_QUOTA_physics = 56
"""
# Its arguments are the case name, the run time, and the delay between SIGTERM and its exit.
JOB_SCRIPT_TEMPLATE = """#!/bin/bash
start_time=$(date +%s)
trap 'echo "$1 $start_time $(date +%s)" >>{run_log_path}' EXIT
trap 'kill $!; sleep "$3"; exit' TERM
echo "$1" >>{run_log_path}.started
sleep "$2" & wait
"""

# Each *_CASES table maps the name of a case, which is also its accounting_group_user, to extra submit lines.
EXPONENTIAL_DEFINITIONS = "; ".join(f"a{index + 1} = a{index} + a{index}" for index in range(60))
VALID_TOTALS_CASES = {
    "plain": [],
    "ada.king": [],
    "routed": ['+RoutedToJobId = "1.0"'],
    "nice": ["+NiceUser = true"],
    "starter": ["+StarterExitStatus = 0", "+BadputCausedByDraining = false"],
    "shadow": ['+RemoteHost = "slot1@x"', "+ShadowBday = 5"],
    "epoch": ['+EpochAdType = "SPAWN"', "+EpochWriteDate = 5"],
    "servertime": ["+ServerTime = 4000000000"],
    "slot": ["+PartitionableSlot = true", "+SlotWeight = 5", "+IsAccountingGroup = true"],
    "completiondate": ["+CompletionDate = 4000000000"],
    "startdate": ["+JobStartDate = 5"],
    "lastpool": ['+LastRemotePool = "cm.other.org"'],
    "weight": ["+MachineAttrSlotWeight0 = 0"],
    "understated": ["+CumulativeSlotTime = -28", "+RemoteWallClockTime = -14"],
    "exponential": [f"+ProjectName = [a0 = 1; {EXPONENTIAL_DEFINITIONS}].a60"],
    "random": ["+ProjectName = random(1000000) + time()"],
    "long": [f'+ProjectName = "{"x" * 100_000}"'],
    "huge": ["+CumulativeRemoteUserCpu = 1e300", "+GPUsProvisioned = 1e18", "+CommittedSlotTime = 1e300"],
}
INVALID_TOTALS_CASES = {
    "negative": ["+CumulativeSlotTime = -100000"],
    "negativewall": ["+RemoteWallClockTime = -100000"],
    "negativerouted": ['+RoutedToJobId = "1.0"', "+CumulativeSlotTime = -100000"],
    "overstated": ["+CumulativeSlotTime = 1000000"],
    "overstatedwall": ["+RemoteWallClockTime = 1000000"],
    "overflow": ["+CumulativeSlotTime = 1e30"],
}
NEVER_RUN_CASES = {
    "fake": ["+RemoteWallClockTime = 30000000", "+CumulativeSlotTime = 30000000000"],
    "fakerouted": ['+RoutedToJobId = "1.0"', "+CumulativeSlotTime = 5000"],
}
UNDETECTABLE_CASES = {
    "flocked": ['+RemotePool = "cm.other.org"'],
    "conditional": ['+RemotePool = ifThenElse(JobStatus == 1, undefined, "cm.other.org")'],
    "second": ["queue", '+RemotePool = "cm.other.org"'],
    "nice": ["+NiceUser = true", '+CondorVersion = "$CondorVersion: 8.8.0 Jan 3 2019 $"'],
    "routed": ['+RoutedToJobId = "1.0"', "+CumulativeSlotTime = -28"],
}
FAKE_RUN_LINES = [
    "+JobCurrentStartDate = QDate",
    "+LastRemoteWallClockTime = 10",
    "+MachineAttrSlotWeight0 = 1000",
    "hold = true",
]
FORBIDDEN_JOB_EDITS = {
    "QDate": "1700000000",
    "GlobalJobId": '"other#1.0#5"',
    "MachineAttrSlotWeight0": "0",
    "RemotePool": '"cm.other.org"',
    "LastRemotePool": '"cm.other.org"',
    "RoutedToJobId": '"1.0"',
    "NiceUser": "true",
    "CondorVersion": '"$CondorVersion: 8.8.0 Jan 3 2019 $"',
    "JobStartDate": "1700000000",
    "JobCurrentStartDate": "1700000000",
    "CumulativeSlotTime": "-14",
    "RemoteWallClockTime": "-14",
}


class JobRunner:
    """Submits jobs that log their own start and end times, and controls them by case name."""

    def __init__(self, pool):
        self.pool = pool
        self.run_log_path = pool.work_directory / "runs"
        self.job_script_path = pool.work_directory / "job_script"
        self.history_path = pool.spool_directory / "history"
        self.epoch_history_path = pool.spool_directory / "epoch_history"
        self.job_script_path.write_text(JOB_SCRIPT_TEMPLATE.format(run_log_path=self.run_log_path))
        self.job_script_path.chmod(0o755)

    def submit_job(self, case_name, *submit_lines, run_seconds=JOB_SECONDS, exit_delay_seconds=0):
        self.pool.submit_jobs(
            "alice",
            f"executable = {self.job_script_path}",
            f"arguments = {case_name} {run_seconds} {exit_delay_seconds}",
            f'+Case = "{case_name}"',
            "accounting_group = physics",
            f"accounting_group_user = {case_name}",
            *submit_lines,
            "queue",
        )

    def run_job_tool(self, tool_name, case_name, *arguments):
        """Run `tool_name`, such as condor_rm, on the jobs of `case_name`, as their owner."""
        self.pool.run_tool_as_user("alice", tool_name, "-constraint", f'Case == "{case_name}"', *arguments)

    def wait_until_started(self, *case_names):
        start_log_path = Path(f"{self.run_log_path}.started")
        wait_until(lambda: start_log_path.exists() and set(case_names) <= set(start_log_path.read_text().split()))

    def fetch_queue_text(self):
        """Return the queue's ads in long format, or None while the schedd is down."""
        try:
            return self.pool.run_tool("condor_q", "-allusers", "-l")
        except subprocess.CalledProcessError:
            return None

    def wait_until_queue_empty(self):
        wait_until(lambda: self.fetch_queue_text() == "")

    def read_run_seconds(self):
        """Return the total run time that the jobs of each case have logged."""
        seconds_by_case = Counter()
        for case_name, start_time, end_time in map(str.split, self.run_log_path.read_text().splitlines()):
            seconds_by_case[case_name] += int(end_time) - int(start_time)
        return seconds_by_case


@contextlib.contextmanager
def start_job_runner(extra_config=""):
    with start_pool(POOL_CONFIG + extra_config, needs_tools=False) as pool:
        runner = JobRunner(pool)
        wait_until(lambda: runner.fetch_queue_text() is not None)
        yield runner


@pytest.fixture
def runner():
    with start_job_runner() as job_runner:
        yield job_runner


@pytest.fixture
def hardened_runner():
    """A runner whose pool has the configuration that docs/counting.md recommends against forged attributes."""
    manual_text = (REPOSITORY_ROOT / "docs/counting.md").read_text()
    with start_job_runner(re.search(r"(?s)```ini\n(.*?)```", manual_text)[1]) as job_runner:
        yield job_runner


def load_charged_seconds(**usage_options):
    """Return the wall time for which each case is charged."""
    hours_by_submitter = map_column_by_key(api.usage(by="submitter", **usage_options).rows, "submitter", "slot_hours")
    return {
        submitter.removeprefix("physics.").removesuffix("@example.org"): slot_hours * HOUR / SLOT_WEIGHT
        for submitter, slot_hours in hours_by_submitter.items()
        if slot_hours
    }


def test_charge_after_reconnect_or_delayed_exit_equals_logged_run_time(runner, write_file):
    runner.submit_job("completed", run_seconds=45)
    runner.submit_job("removed", run_seconds=900)
    runner.submit_job("slow", run_seconds=900, exit_delay_seconds=25)
    runner.submit_job("held", run_seconds=900, exit_delay_seconds=25)
    runner.wait_until_started("completed", "removed", "slow", "held")
    time.sleep(JOB_SECONDS)
    period_end_time = int(time.time())
    api.ingest(write_file("running.ads", runner.fetch_queue_text()))
    initial_charges = load_charged_seconds(until=period_end_time)
    assert len(initial_charges) == 4
    assert min(initial_charges.values()) >= JOB_SECONDS - 1

    runner.pool.kill_daemon("schedd")
    wait_until(lambda: (runner.pool.log_directory / "ShadowLog").read_text().count("Reconnect SUCCESS") == 4)
    runner.run_job_tool("condor_rm", "removed")
    runner.run_job_tool("condor_rm", "slow")
    runner.run_job_tool("condor_hold", "held")
    time.sleep(JOB_SECONDS)
    runner.run_job_tool("condor_rm", "held")
    exiting_queue_path = write_file("exiting.ads", runner.fetch_queue_text())
    runner.wait_until_queue_empty()

    for path in (exiting_queue_path, runner.history_path, runner.epoch_history_path):
        assert not api.ingest(path).warnings
        assert load_charged_seconds(until=period_end_time) == pytest.approx(initial_charges, abs=0.01)
    expected_charges = pytest.approx(runner.read_run_seconds(), abs=TOLERANCE_SECONDS)
    assert load_charged_seconds() == expected_charges
    assert not api.ingest(runner.history_path, db="history.db").warnings
    assert load_charged_seconds(db="history.db") == expected_charges


def test_charge_with_forged_submit_attributes_equals_logged_run_time(runner, write_file):
    for case_name, submit_lines in (VALID_TOTALS_CASES | INVALID_TOTALS_CASES).items():
        runner.submit_job(case_name, *submit_lines)
    runner.submit_job("slow", run_seconds=900, exit_delay_seconds=JOB_SECONDS)
    runner.submit_job("forged")
    runner.run_job_tool("condor_qedit", "forged", "GlobalJobId", '"cm.example.org#1.0#5"')
    for case_name, submit_lines in NEVER_RUN_CASES.items():
        runner.submit_job(case_name, "hold = true", *submit_lines)
    runner.wait_until_started("plain", "slow")
    queue_path = write_file("queue.ads", runner.fetch_queue_text())
    for case_name in (*NEVER_RUN_CASES, "slow"):
        runner.run_job_tool("condor_rm", case_name)
    runner.wait_until_queue_empty()
    export_path = write_file("export.ads", runner.pool.run_tool("condor_history", "-l"))

    run_seconds = runner.read_run_seconds()
    assert run_seconds.keys() == {*VALID_TOTALS_CASES, *INVALID_TOTALS_CASES, "slow", "forged"}
    paths_by_database = {
        "history.db": [runner.history_path],
        "export.db": [export_path],
        "all.db": [queue_path, runner.epoch_history_path, runner.history_path],
    }
    for database, paths in paths_by_database.items():
        assert api.ingest(paths, db=database, keep="ProjectName").skipped == 0
        assert load_charged_seconds(db=database) == pytest.approx(run_seconds, abs=TOLERANCE_SECONDS)
        assert api.status(db=database).facts["doubtful_jobs"] == len(INVALID_TOTALS_CASES) + len(NEVER_RUN_CASES) + 1


def test_documented_config_blocks_undetectable_forgery_and_accepts_valid_jobs(hardened_runner):
    runner = hardened_runner
    runner.submit_job("plain")
    runner.submit_job("edited", run_seconds=2 * JOB_SECONDS)
    runner.submit_job("fake", *FAKE_RUN_LINES)
    for case_name, submit_lines in UNDETECTABLE_CASES.items():
        runner.submit_job(case_name, *submit_lines)
    runner.wait_until_started("edited")
    edited_attributes = []
    for attribute, value in ({"ProjectName": '"allowed"'} | FORBIDDEN_JOB_EDITS).items():
        with contextlib.suppress(subprocess.CalledProcessError):
            runner.run_job_tool("condor_qedit", "edited", attribute, value)
            edited_attributes.append(attribute)
    assert edited_attributes == ["ProjectName"]
    wait_until(runner.run_log_path.exists)
    runner.run_job_tool("condor_rm", "fake")
    runner.wait_until_queue_empty()

    run_seconds = runner.read_run_seconds()
    assert run_seconds.keys() == {"plain", "edited", *UNDETECTABLE_CASES}
    for path in (runner.history_path, runner.epoch_history_path):
        assert not api.ingest(path).warnings
        assert load_charged_seconds() == pytest.approx(run_seconds, abs=TOLERANCE_SECONDS)
