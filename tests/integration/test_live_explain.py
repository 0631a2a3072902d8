"""On a real pool, `quotas --explain` names the limiting factor, and removing only that factor starts the idle jobs."""

import json
import time
from collections import Counter
from typing import NamedTuple

import pytest

from tests.support.ad_builders import map_column_by_key
from tests.support.real_pool import run_reference_userprio, start_pool, wait_until
from userprio import api

# NEGOTIATOR_CYCLE_DELAY exceeds the update intervals, so each cycle sees the claims of the previous one.
POOL_CONFIG = """
GROUP_NAMES = physics, biology
GROUP_QUOTA_physics = 3
GROUP_QUOTA_biology = 3
GROUP_ACCEPT_SURPLUS_biology = true
NUM_CPUS = 6
SLOT_TYPE_1 = cpus=1
SLOT_TYPE_1_PARTITIONABLE = false
NUM_SLOTS_TYPE_1 = 6
NEGOTIATOR_CONSIDER_PREEMPTION = false
NEGOTIATOR_INTERVAL = 5
NEGOTIATOR_CYCLE_DELAY = 5
NEGOTIATOR_UPDATE_INTERVAL = 1
UPDATE_INTERVAL = 1
SCHEDD_INTERVAL = 1
"""
SLOT_COUNT = 6
PHYSICS_SUBMITTER = "physics.alice@example.org"


class Explanation(NamedTuple):
    limited_by: str
    text: str


@pytest.fixture(scope="module")
def running_pool():
    with start_pool(POOL_CONFIG) as pool:
        yield pool


@pytest.fixture
def pool(running_pool, monkeypatch):
    monkeypatch.setenv("CONDOR_CONFIG", str(running_pool.client_config_path))
    yield running_pool
    running_pool.remove_all_jobs()


def submit_long_jobs(pool, user, group, job_count, *submit_lines):
    pool.submit_jobs(user, "arguments = 900", f"accounting_group = {group}", *submit_lines, f"queue {job_count}")


def parse_user_name(submitter):
    return submitter.partition("@")[0].rpartition(".")[2]


def count_running_jobs(pool):
    """Return the number of running jobs of each owner, from the schedd."""
    return Counter(pool.run_tool("condor_q", "-allusers", "-constraint", "JobStatus == 2", "-af", "Owner").split())


def fetch_advertised_counts(pool):
    """Return the numbers of running and idle jobs of each user who has any, from the collector."""
    output = pool.run_tool("condor_status", "-submitters", "-af", "Name", "RunningJobs", "IdleJobs")
    return {
        parse_user_name(submitter): (int(running_count), int(idle_count))
        for submitter, running_count, idle_count in map(str.split, output.splitlines())
        if int(running_count) or int(idle_count)
    }


def has_negotiated_since(pool, timestamp):
    cycle_time = pool.run_tool("condor_status", "-negotiator", "-af", "LastNegotiationCycleTime0").strip()
    return cycle_time.isdigit() and int(cycle_time) > timestamp


def assert_steady_state(pool, **expected_counts):
    """Wait for each user's (running, idle) `expected_counts`, and assert that another cycle does not change them."""
    wait_until(lambda: fetch_advertised_counts(pool) == expected_counts)
    start_time = int(time.time())
    wait_until(lambda: has_negotiated_since(pool, start_time))
    assert fetch_advertised_counts(pool) == expected_counts
    assert count_running_jobs(pool) == {
        user: running_count for user, (running_count, _) in expected_counts.items() if running_count
    }


def wait_until_running(pool, user, job_count):
    wait_until(lambda: count_running_jobs(pool)[user] >= job_count)


def fetch_claims(pool):
    """Return the job id, start time and submitter of each busy slot."""
    output = pool.run_tool(
        "condor_status", "-constraint", 'Activity == "Busy"', "-af", "JobId", "JobStart", "RemoteOwner"
    )
    return {tuple(line.split()) for line in output.splitlines()}


def find_next_matched_user(pool):
    """Vacate one job in a full pool, and return the user to whom the negotiator assigns its slot."""
    wait_until(lambda: len(fetch_claims(pool)) == SLOT_COUNT, timeout_seconds=40)
    old_claims = fetch_claims(pool)
    job_id, _, _ = min(old_claims)
    pool.run_tool("condor_vacate_job", "-fast", job_id)
    [(_, _, submitter)] = wait_until(lambda: fetch_claims(pool) - old_claims, timeout_seconds=60)
    return parse_user_name(submitter)


def build_explanation(name, **source_options):
    return api.quotas(explain=name, **source_options).facts["explanation"]


def ingest_and_explain(pool, name):
    """Ingest `pool` and return its live explanation for `name`. Assert that the database gives the same conclusion."""
    api.ingest(pool=pool.host)
    live_explanation = build_explanation(name, pool=pool.host)
    stored_explanation = build_explanation(name, at=int(time.time()) + 60)
    assert stored_explanation["limited_by"] == live_explanation["limited_by"]
    assert stored_explanation["sentences"][-1] == live_explanation["sentences"][-1]
    return Explanation(live_explanation["limited_by"], " ".join(live_explanation["sentences"]))


def test_explain_submitter_at_ceiling_reports_ceiling(pool, run_cli):
    run_reference_userprio("-setceiling", PHYSICS_SUBMITTER, "1")
    submit_long_jobs(pool, "alice", "physics", 3)
    assert_steady_state(pool, alice=(1, 2))
    explanation = ingest_and_explain(pool, "alice")
    assert explanation.limited_by == "ceiling"
    assert "a ceiling of 1" in explanation.text
    assert "5 of the pool's 6 slots are free" in explanation.text
    assert build_explanation("physics")["limited_by"] == "ceiling"
    assert map_column_by_key(api.quotas().rows, "group", "requested")["physics"] == 3
    sample_time = api.quotas().facts["time"]

    run_reference_userprio("-setceiling", PHYSICS_SUBMITTER, "-1")
    wait_until(lambda: fetch_advertised_counts(pool) == {"alice": (3, 0)})
    assert ingest_and_explain(pool, PHYSICS_SUBMITTER).limited_by == "demand"
    [physics_row] = (row for row in api.report().rows if row["group"] == "physics")
    assert physics_row["starved_hours"] == 0
    assert physics_row["demand_known_hours"] > 0
    result = run_cli("quotas", "--explain", "alice", "--at", sample_time.isoformat(), "--format", "json")
    assert json.loads(result.out)["explanation"]["limited_by"] == "ceiling"


def test_explain_unmatchable_jobs_reports_matching(pool):
    submit_long_jobs(pool, "alice", "physics", 5, "requirements = TARGET.Memory > 1000000")
    assert_steady_state(pool, alice=(0, 5))
    explanation = ingest_and_explain(pool, "physics.alice")
    assert explanation.limited_by == "matching"
    assert build_explanation("physics")["limited_by"] == "matching"
    assert "Quota is not the cause" in explanation.text
    assert "condor_q -better-analyze" in explanation.text

    pool.run_tool("condor_qedit", "alice", "Requirements", "true")
    wait_until_running(pool, "alice", 3)


def test_explain_misspelled_group_reports_group_name(pool):
    submit_long_jobs(pool, "carol", "biology", 9)
    wait_until_running(pool, "carol", 6)
    submit_long_jobs(pool, "alice", "phyiscs", 1)
    wait_until(lambda: "alice" in fetch_advertised_counts(pool))
    assert find_next_matched_user(pool) == "carol"
    assert_steady_state(pool, carol=(6, 3), alice=(0, 1))
    explanation = ingest_and_explain(pool, "alice")
    assert explanation.limited_by == "group name"
    assert "charged to (no group), as there is no group phyiscs" in explanation.text
    assert "accounting_group = physics" in explanation.text

    pool.run_tool("condor_rm", "alice")
    submit_long_jobs(pool, "alice", "physics", 1)
    expected_demand = {"<none>": 0, "physics": 1, "biology": 9}
    wait_until(lambda: map_column_by_key(api.quotas(pool=pool.host).rows, "group", "requested") == expected_demand)
    live_explanation = build_explanation("alice", pool=pool.host)
    assert live_explanation["limited_by"] == "claims"
    assert "more than they are allocated: biology (1)" in " ".join(live_explanation["sentences"])
    assert find_next_matched_user(pool) == "alice"


def test_explain_submitter_with_worse_priority_than_group_peer_reports_priority(pool):
    alice_submitter, bob_submitter = "biology.alice@example.org", "biology.bob@example.org"
    run_reference_userprio("-setfactor", bob_submitter, "100")
    run_reference_userprio("-setfactor", alice_submitter, "1000000")
    submit_long_jobs(pool, "bob", "biology", 9)
    wait_until_running(pool, "bob", 6)
    submit_long_jobs(pool, "alice", "biology", 1)
    wait_until(lambda: "alice" in fetch_advertised_counts(pool))
    assert find_next_matched_user(pool) == "bob"
    assert_steady_state(pool, bob=(6, 3), alice=(0, 1))
    explanation = ingest_and_explain(pool, "alice")
    assert explanation.limited_by == "priority"
    assert "times a factor of 1,000,000" in explanation.text
    assert "it ranks 2 of 2" in explanation.text
    assert f"these come first: {bob_submitter}" in explanation.text
    assert build_explanation("bob")["limited_by"] == "pool"

    run_reference_userprio("-setfactor", alice_submitter, "1")
    assert find_next_matched_user(pool) == "alice"


def test_explain_group_at_quota_without_surplus_reports_accept_surplus_knob(pool):
    submit_long_jobs(pool, "dave", "physics", 5)
    assert_steady_state(pool, dave=(3, 2))
    explanation = ingest_and_explain(pool, "dave")
    assert explanation.limited_by == "own flag"
    assert "limited by its quota of 3" in explanation.text
    assert "Raise GROUP_QUOTA_physics" in explanation.text

    pool.reconfigure_daemons(f"{build_explanation('physics')['setting']} = true")
    try:
        wait_until_running(pool, "dave", 5)
    finally:
        pool.reconfigure_daemons("GROUP_ACCEPT_SURPLUS_physics = false")
