"""Queries, edits and ingestion against a real pool on loopback, compared with HTCondor's own tools."""

import getpass
import os
import time
from collections import Counter

import pytest

from tests.support.ad_builders import HOUR, map_column_by_key
from tests.support.real_pool import TOOLS_DIRECTORY, find_free_port, run_reference_userprio, start_pool, wait_until
from userprio import api
from userprio.condor.pool import client as client_module


@pytest.fixture(scope="module")
def running_pool():
    with start_pool() as pool:
        yield pool


@pytest.fixture
def pool(running_pool, monkeypatch):
    monkeypatch.setenv("CONDOR_CONFIG", str(running_pool.client_config_path))
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{TOOLS_DIRECTORY}")
    yield running_pool
    running_pool.remove_all_jobs()


def load_slot_seconds_by_submitter(database=None):
    rows = api.usage(by="submitter", db=database).rows
    return {row["submitter"]: round(row["slot_hours"] * HOUR, 3) for row in rows}


def fetch_history_slot_seconds(pool):
    """Return the total CumulativeSlotTime of each submitter, from condor_history."""
    seconds_by_submitter = Counter()
    output = pool.run_tool("condor_history", "-af", "AccountingGroup", "CumulativeSlotTime")
    for accounting_group, slot_seconds in map(str.split, output.splitlines()):
        seconds_by_submitter[f"{accounting_group}@example.org"] += float(slot_seconds)
    return seconds_by_submitter


def load_journal_details():
    return [row["detail"] for row in api.status().rows if row["kind"] == "edit"]


def assert_command_failed(result, expected_code=1):
    """Assert that the command exited with `expected_code` and printed nothing on stdout."""
    assert result.code == expected_code, result.err
    assert result.out == ""


def test_table_from_live_pool_matches_condor_userprio(pool, run_cli):
    pool.submit_jobs("alice", "arguments = 600", "accounting_group = a.b", "queue 11")
    pool.submit_jobs("bob", "arguments = 600", "accounting_group = a.c", "queue 2")
    wait_until(lambda: "13 " in run_reference_userprio("-negotiator", "-usage").rpartition("users:")[2])
    # Each comparison is retried: a negotiation cycle may run between the two commands, and the footer has the time.
    for flags in (
        ["-all", "-allusers"],
        ["-allusers", "-grouporder", "-grouprollup", "-all"],
        ["-negotiator", "-quotas"],
        ["-collector", "-usage"],
    ):
        wait_until(
            lambda flags=flags: run_cli("-pool", pool.host, *flags).out == run_reference_userprio(*flags),
            timeout_seconds=30,
        )

    def is_autoformat_output_equal():
        attributes = ("Name", "AccountingGroup", "Priority", "PriorityFactor", "Ceiling", "Requested", "LastUsageTime")
        arguments = ("-negotiator", "-af", *attributes)
        return sorted(run_cli(*arguments).out.split("\n")) == sorted(run_reference_userprio(*arguments).split("\n"))

    def is_claim_list_equal():
        arguments = ("-getreslist", "a.b.alice@example.org", "-l")
        reference_output = run_reference_userprio(*arguments)
        return reference_output.count("Name") == 11 and run_cli(*arguments).out == reference_output

    wait_until(is_autoformat_output_equal, timeout_seconds=30)
    wait_until(is_claim_list_equal, timeout_seconds=30)

    report = api.quotas(pool=pool.host)
    assert map_column_by_key(report.rows, "group", "requested") == {"<none>": 0, "a": 0, "a.b": 11, "a.c": 2}
    assert api.check(pool=pool.host).rows == []
    api.ingest(pool=pool.host)
    in_use_by_name = map_column_by_key(api.table(source="jobs").rows, "Name", "WeightedResourcesUsed")
    assert in_use_by_name["a.b.alice@example.org"] == 11
    pool.remove_all_jobs()
    wait_until(lambda: api.quotas(pool=pool.host).facts["pool_size"] == 14)


def test_edit_by_either_tool_is_visible_in_the_other(pool, run_cli):
    def fetch_reference_value(attribute):
        return run_reference_userprio("-negotiator", "-af", attribute, "-constraint", 'Name == "new@x"').strip()

    api.ingest(pool=pool.host)
    assert "no record of new@x" in run_cli("-setfactor", "new@x", 12).err
    for flag, value, attribute, expected_value in (
        ("-setprio", 2, "Priority", 24),
        ("-setfloor", 2, "Floor", 2),
        ("-setceiling", 9, "Ceiling", 9),
        ("-setceiling", -1, "Ceiling", -1),
        ("-setaccum", 7200, "WeightedAccumulatedUsage", 7200),
        ("-setbegin", 17, "BeginUsageTime", 17),
        ("-setlast", 18, "LastUsageTime", 18),
    ):
        result = run_cli("-pool", pool.host, flag, "new@x", value)
        assert result.err == ""
        assert result.code == 0
        assert float(fetch_reference_value(attribute)) == pytest.approx(expected_value, rel=1e-3)
        assert result.out == run_reference_userprio(flag, "new@x", str(value))
    assert run_cli("new@x", "-source", "accountant", "-af", "WeightedAccumulatedUsage").out == "7200.0\n"
    assert "new@x" not in [row["submitter"] for row in api.usage(source="accountant", by="submitter").rows]

    run_reference_userprio("-setfactor", "new@x", "33")
    assert run_cli("new@x", "-negotiator", "-af", "PriorityFactor").out == "33.0\n"
    assert run_cli("-resetusage", "new@x").code == 0
    assert fetch_reference_value("WeightedAccumulatedUsage") == "0.0"
    assert run_cli("-delete", "new@x").code == 0
    assert fetch_reference_value("Name") == ""
    assert run_cli("-resetall") == (0, "The accumulated usage was reset for all users\n", "")
    journal_details = load_journal_details()
    assert len(journal_details) == 11
    assert journal_details[0] == f"-setfactor 12 on negotiator cm.example.org, by {getpass.getuser()}"


def test_setfloor_without_condor_userprio_on_path_fails_with_reason(pool, run_cli, monkeypatch):
    with monkeypatch.context() as path_patch:
        path_patch.setenv("PATH", "/nonexistent")
        result = run_cli("-setfloor", "u@x", 1)
    assert_command_failed(result)
    assert "cannot set a floor" in result.err


def test_table_without_source_option_prefers_live_pool_to_database(pool, run_cli):
    api.ingest(pool=pool.host)
    run_reference_userprio("-setfactor", "recent@x", "5")
    wait_until(lambda: run_cli("recent@x", "-af", "PriorityFactor").out == "5.0\n", timeout_seconds=10)
    assert run_cli("recent@x", "-source", "accountant", "-af", "PriorityFactor").out == ""
    assert run_cli("-getreslist", "recent@x").out.endswith("Number of Resources Used: 0\n")


def test_edit_with_invalid_source_changes_nothing(pool, run_cli):
    run_reference_userprio("-setaccum", "unchanged@x", "7200")
    assert run_cli("-source", "job", "-resetall") == (
        1,
        "",
        "userprio: -source: invalid value 'job'; expected jobs or accountant\n",
    )
    assert run_cli("unchanged@x", "-af", "WeightedAccumulatedUsage").out == "7200.0\n"


def test_edit_with_unwritable_database_is_rejected_except_setfactor(pool, run_cli, tmp_path):
    api.ingest(pool=pool.host)
    (tmp_path / "test.db-lock").unlink()
    (tmp_path / "test.db-lock").mkdir()  # File permissions would not stop root.
    result = run_cli("-setfactor", "plain@x", 8)
    assert result.code == 0
    assert "not recorded in the journal" in result.err
    assert_command_failed(run_cli("-setprio", "plain@x", 3))
    assert run_cli("plain@x", "-af", "PriorityFactor", "Priority").out == "8.0 4.0\n"


def test_lease_edit_runs_condor_userprio_from_path(pool, run_cli, write_file, monkeypatch):
    assert "too old to create a lease" in run_cli("-setceiling", "u@x", 9, "-duration", 60).err
    assert "too old to cancel a lease" in run_cli("-cancelfloorlease", "u@x").err
    stub_path = write_file("bin/condor_userprio", '#!/bin/sh\nshift\necho "$@" >>"$0.calls"\n')  # $1 is -debug
    stub_path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{stub_path.parent}:{os.environ['PATH']}")
    api.ingest(pool=pool.host)
    result = run_cli("-duration", 60, "-setfactor", "u@x", 9)
    assert result.out == "Set priority-factor lease on u@x to 9 for 60 seconds\n"
    assert run_cli("-pool", pool.host, "-cancelceilinglease", "u@x").out == "Cancelled ceiling lease for u@x\n"
    expected_calls = ["-setfactor u@x 9 -duration 60", f"-pool {pool.host} -cancelceilinglease u@x"]
    assert stub_path.with_suffix(".calls").read_text().splitlines() == expected_calls
    journal_edits = [detail.partition(" on ")[0] for detail in load_journal_details()]
    assert journal_edits == ["-duration 60 -setfactor 9", "-cancelceilinglease"]


def test_ingest_from_files_or_pool_during_history_rotation_matches_condor_history(pool, monkeypatch):
    # Only two jobs run at a time: if HTCondor rotates twice in one second, the second file overwrites the first.
    pool.reconfigure_daemons("MAX_HISTORY_LOG = 12000")
    pool.submit_jobs(
        "alice", "arguments = $RANDOM_CHOICE(2,3)", "request_cpus = 5", "accounting_group = a.b", "queue 12"
    )
    group_lines = ('+Team = "a.c"', '+AccountingGroup = strcat(Team, ".bob")')
    pool.submit_jobs("bob", "arguments = 2", "request_cpus = 5", *group_lines, "queue 6")

    def ingest_all_sources():
        summaries = [api.ingest(pool.spool_directory, db=database) for database in ("files.db", "both.db")]
        summaries += [api.ingest(pool=pool.host, db=database) for database in ("pool.db", "both.db")]
        with monkeypatch.context() as environment_patch:
            environment_patch.setenv("CONDOR_CONFIG", str(pool.daemon_config_path))
            summaries.append(api.ingest(db="local.db"))
        assert [summary.warnings for summary in summaries] == [[]] * 5

    wait_until(lambda: ingest_all_sources() or pool.is_queue_empty(), timeout_seconds=240)
    ingest_all_sources()
    pool.reconfigure_daemons("MAX_HISTORY_LOG = 20000000")
    assert len(list(pool.spool_directory.glob("history.*"))) > 4
    for database in ("files.db", "pool.db", "both.db", "local.db"):
        assert load_slot_seconds_by_submitter(database) == fetch_history_slot_seconds(pool), database
        assert api.status(db=database).warnings == []
    assert map_column_by_key(api.report(db="local.db").rows, "group", "entitled_hours")["a.b"] > 0


def test_gap_from_truncated_remote_history_is_closed_by_history_file(pool):
    pool.submit_jobs("carol", "arguments = 1", "accounting_group = a", "queue 2")
    pool.wait_until_queue_empty()
    api.ingest(pool=pool.host)
    pool.reconfigure_daemons("HISTORY_HELPER_MAX_HISTORY = 3")
    try:
        pool.submit_jobs("carol", "arguments = 1", "accounting_group = a", "queue 8")
        pool.wait_until_queue_empty()
        warning_text = " ".join(api.ingest(pool=pool.host).warnings)
    finally:
        pool.reconfigure_daemons("HISTORY_HELPER_MAX_HISTORY = 50000")
    assert "HISTORY_HELPER_MAX_HISTORY" in warning_text
    assert api.status().facts["gaps"] == 1
    api.ingest(pool.spool_directory / "history")
    assert api.status().facts["gaps"] == 0
    assert load_slot_seconds_by_submitter() == fetch_history_slot_seconds(pool)


def test_query_of_hung_daemon_times_out_without_blocking_other_sources(pool, run_cli, monkeypatch):
    monkeypatch.setattr(client_module, "SCHEDD_TIMEOUT_SECONDS", 3)
    monkeypatch.setattr(client_module, "POOL_TIMEOUT_SECONDS", 3)
    for daemon_name, arguments, expected_code in (("schedd", ["ingest", "--pool"], 3), ("negotiator", ["-pool"], 1)):
        with pool.suspend_daemon(daemon_name):
            result = run_cli(*arguments, pool.host)
        assert_command_failed(result, expected_code)
        assert result.err.count("\n") == 1
        assert f"cannot query the {daemon_name}" in result.err
    assert api.status().facts["snapshots"] == 1


def test_edit_without_authorization_fails(pool, run_cli):
    pool.reconfigure_daemons("NEGOTIATOR.DENY_ADMINISTRATOR = *\nNEGOTIATOR.DENY_WRITE = *")
    wait_until(lambda: run_cli("-setfactor", "denied@x", time.time() % 1000 + 1).code, timeout_seconds=20)
    for flag in ("-setfactor", "-setprio"):
        assert_command_failed(run_cli(flag, "other@x", 7))


@pytest.mark.parametrize("arguments", [["-pool"], ["ingest", "--pool"], ["quotas", "--pool"]], ids=" ".join)
def test_command_with_unreachable_pool_prints_one_error_line(run_cli, arguments):
    result = run_cli(*arguments, f"127.0.0.1:{find_free_port()}")
    assert_command_failed(result)
    assert result.err.count("\n") == 1
    assert "cannot query" in result.err
