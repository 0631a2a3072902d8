"""Two real pools on loopback, each with a schedd. The partner pool's schedd flocks to the local pool."""

import pytest

from tests.support.ad_builders import HOUR, T0, make_job_ad, map_column_by_key
from tests.support.real_pool import run_reference_userprio, start_pool, wait_until
from userprio import api
from userprio.condor.pool import client as client_module
from userprio.condor.pool.client import PoolClient, PoolTimeoutError

COMMON_CONFIG = "SEC_USE_FAMILY_SESSION = false\nSTARTD_ATTRS = Site\nALLOW_NEGOTIATOR_SCHEDD = */127.0.0.1\n"
LOCAL_POOL_CONFIG = COMMON_CONFIG + (
    'Site = "local"\nGROUP_NAMES = a, campus\nGROUP_QUOTA_a = 5\nGROUP_QUOTA_campus = 5\n'
    "NEGOTIATOR_NAME = cm1@example.org\n"
    "SCHEDD.ACCOUNTING_DOMAIN = campus.edu\nSCHEDD.HISTORY = $(SPOOL)/jobs_history\nJOB_EPOCH_HISTORY =\n"
)
PARTNER_POOL_CONFIG = (
    COMMON_CONFIG + 'Site = "partner"\nSCHEDD_NAME = partner\nSTARTD_NAME = partner\nMIN_FLOCK_LEVEL = 1\n'
)
SECOND_NEGOTIATOR_CONFIG = """
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD NEG2
DC_DAEMON_LIST = +NEG2
NEG2 = $(NEGOTIATOR)
NEG2_ARGS = -f -local-name NEG2
NEG2.NEGOTIATOR_LOG = $(LOG)/Neg2Log
NEG2.ACCOUNTANT_DATABASE_FILE = $(SPOOL)/Neg2.log
NEG2.NEGOTIATOR_ADDRESS_FILE = $(LOG)/.neg2
NEG2.GROUP_NAMES = ml, bio
NEG2.GROUP_QUOTA_ml = 7
"""


@pytest.fixture(scope="module")
def running_pools():
    with (
        start_pool(LOCAL_POOL_CONFIG) as local_pool,
        start_pool(f"{PARTNER_POOL_CONFIG}FLOCK_TO = {local_pool.host}\n") as partner_pool,
    ):
        yield {"local": local_pool, "partner": partner_pool}


@pytest.fixture
def local_pool(running_pools, monkeypatch):
    pool = running_pools["local"]
    monkeypatch.setenv("CONDOR_CONFIG", str(pool.client_config_path))
    yield pool
    pool.remove_all_jobs()


@pytest.fixture
def partner_pool(running_pools):
    return running_pools["partner"]


def load_slot_seconds_by_submitter(**usage_options):
    rows = api.usage(by="submitter", **usage_options).rows
    return {row["submitter"]: round(row["slot_hours"] * HOUR) for row in rows if row["slot_hours"]}


def read_history_slot_seconds(pool, owner):
    """Return the total CumulativeSlotTime of the jobs of `owner` in the history file of `pool`."""
    history_path = pool.run_tool("condor_config_val", "-schedd", "HISTORY").strip()
    output = pool.run_tool("condor_history", "-file", history_path, owner, "-af", "CumulativeSlotTime")
    return sum(map(float, output.split()))


def fetch_negotiator_names(pool):
    return pool.run_tool("condor_status", "-negotiator", "-af", "Name").split()


def test_flocked_job_is_charged_in_execution_pool_under_schedd_domain(local_pool, partner_pool, monkeypatch):
    local_pool.submit_jobs("alice", "arguments = 2", "accounting_group = a", '+ProjectName = "caf\xe9"', "queue")
    partner_pool.submit_jobs("bob", "arguments = 2", 'requirements = Site == "partner"', "queue")
    partner_pool.submit_jobs("carol", "arguments = 2", 'requirements = Site == "local"', "queue")
    local_pool.wait_until_queue_empty()
    partner_pool.wait_until_queue_empty()
    local_usage = {"a.alice@campus.edu": read_history_slot_seconds(local_pool, "alice")}
    flocked_in_usage = {"carol@example.org": read_history_slot_seconds(partner_pool, "carol")}
    partner_usage = {"bob@example.org": read_history_slot_seconds(partner_pool, "bob")}

    for database, address in (("host.db", local_pool.host), ("sinful.db", f"<{local_pool.host}>")):
        api.ingest(pool=address, db=database)
        assert load_slot_seconds_by_submitter(db=database) == local_usage | flocked_in_usage
    api.ingest(pool=partner_pool.host, db="partner.db")
    assert load_slot_seconds_by_submitter(db="partner.db") == partner_usage

    monkeypatch.setenv("CONDOR_CONFIG", str(local_pool.daemon_config_path))
    api.ingest(db="local.db")
    assert load_slot_seconds_by_submitter(db="local.db") == local_usage


def test_idle_jobs_including_non_utf8_names_appear_in_check_and_table(local_pool, run_cli):
    unmatchable_lines = ("arguments = 1", "requirements = false")
    local_pool.submit_jobs("alice", *unmatchable_lines, "accounting_group = campsu", "queue")
    local_pool.submit_jobs("bob", *unmatchable_lines, '+AcctGroup = "a"', "queue")
    local_pool.submit_jobs("dave", *unmatchable_lines, '+AccountingGroup = "a.m\xfcller"', "queue")
    live_findings = api.check(pool=local_pool.host).rows
    assert sorted(finding["group"] for finding in live_findings) == ["a", "campsu"]
    api.ingest(pool=local_pool.host)
    assert [finding["message"] for finding in api.check().rows] == [finding["message"] for finding in live_findings]
    wait_until(lambda: "a.m\\xfcller@campus.edu" in run_cli("-af", "Name").out.split())


def test_ingest_with_rejected_history_query_still_reads_queue_and_other_schedd(local_pool, partner_pool):
    def has_run_two_seconds():
        return local_pool.run_tool("condor_q", "-allusers", "-af", "time() - ShadowBday > 1").strip() == "true"

    local_pool.reconfigure_daemons("HISTORY_HELPER_MAX_CONCURRENCY = 0")
    try:
        local_pool.submit_jobs("dave", "arguments = 600", "queue")
        wait_until(has_run_two_seconds)
        summary = api.ingest(pool=local_pool.host)
    finally:
        local_pool.reconfigure_daemons("HISTORY_HELPER_MAX_CONCURRENCY = 50")
    [warning] = summary.warnings
    assert "cannot query the schedd cm.example.org" in warning
    assert load_slot_seconds_by_submitter()["dave@campus.edu"] >= 2


def test_query_with_hung_first_collector_uses_next_collector(local_pool, partner_pool, monkeypatch):
    with partner_pool.suspend_daemon("collector"):
        monkeypatch.setenv("_CONDOR_COLLECTOR_HOST", f"{partner_pool.host}, {local_pool.host}")
        assert [row["Name"] for row in api.table().rows][:3] == ["<none>", "a", "campus"]


def test_demand_with_prefix_map_and_submitter_constraint_matches_negotiator(local_pool):
    def is_demand_equal():
        reference_output = run_reference_userprio(
            "-negotiator", "-af", "Name", "Requested", "-constraint", "IsAccountingGroup"
        )
        requested_by_group = map_column_by_key(api.quotas(pool=local_pool.host).rows, "group", "requested")
        actual_lines = [f"{group} {requested}" for group, requested in requested_by_group.items()]
        return requested_by_group["campus"] == 3 and actual_lines == reference_output.splitlines()

    local_pool.submit_jobs("alice", "arguments = 1", "requirements = false", "queue 3")
    local_pool.submit_jobs("bob", "arguments = 1", "requirements = false", "queue 2")
    local_pool.reconfigure_daemons(
        "NEGOTIATOR_CLASSAD_USER_MAP_NAMES = GROUP_PREFIX\nCLASSAD_USER_MAPDATA_GROUP_PREFIX = * /^(campus)/ \\1\n"
        'NEGOTIATOR_SUBMITTER_CONSTRAINT = Name != "bob@campus.edu"'
    )
    try:
        wait_until(is_demand_equal)
    finally:
        local_pool.reconfigure_daemons("NEGOTIATOR_CLASSAD_USER_MAP_NAMES =\nNEGOTIATOR_SUBMITTER_CONSTRAINT =")


def test_local_ingest_with_flocking_schedd_in_collector_has_no_warning(local_pool, partner_pool, monkeypatch):
    partner_pool.submit_jobs("dave", "arguments = 1", "requirements = false", "queue")
    wait_until(lambda: "dave" in local_pool.run_tool("condor_status", "-submitters", "-af", "Name"))
    monkeypatch.setenv("CONDOR_CONFIG", str(local_pool.daemon_config_path))
    summary = api.ingest(name="cm1@example.org")
    partner_pool.remove_all_jobs()
    assert summary.snapshots == 1
    assert summary.warnings == []
    assert api.status().warnings == []


# This renames the negotiator, so it follows the other tests that share `local_pool`.
def test_failover_with_stale_negotiator_ad_is_stored_as_one_negotiator(local_pool):
    api.ingest(pool=local_pool.host)
    local_pool.append_config("NEGOTIATOR_NAME = cm2@example.org")
    local_pool.kill_daemon("negotiator")
    wait_until(lambda: "cm2@example.org" in fetch_negotiator_names(local_pool))
    assert api.ingest(pool=local_pool.host).snapshots == 1
    for negotiator_name in (None, "cm1@example.org", "cm2@example.org"):
        assert map_column_by_key(api.quotas(name=negotiator_name).rows, "group", "quota")["a"] == 5
        assert api.table(source="accountant", name=negotiator_name).snapshot.negotiator_name == "cm2@example.org"


def test_second_negotiator_uses_local_name_knobs_and_is_stored_separately(run_cli, monkeypatch):
    with start_pool(SECOND_NEGOTIATOR_CONFIG) as pool:
        monkeypatch.setenv("CONDOR_CONFIG", str(pool.client_config_path))
        wait_until(lambda: len(fetch_negotiator_names(pool)) == 2)
        second_negotiator, default_negotiator = sorted(fetch_negotiator_names(pool))
        assert [row["Name"] for row in api.table(name=second_negotiator).rows] == ["<none>", "bio", "ml"]
        assert "several negotiators" in run_cli("-resetall").err
        for negotiator_name in (second_negotiator, default_negotiator):
            api.ingest(pool=pool.host, name=negotiator_name)
    assert map_column_by_key(api.quotas(name=second_negotiator).rows, "group", "quota")["ml"] == 7
    assert "several negotiators" in run_cli("quotas").err


@pytest.mark.parametrize("interval_seconds", [1000, 0], ids=["distinct end times", "equal end times"])
def test_paginated_history_after_timeout_resumes_in_next_ingest(monkeypatch, interval_seconds):
    end_times = [T0 + interval_seconds * index for index in range(300)]
    end_times[150] = T0 - 5000  # This job left the queue long after it had ended.
    job_ads = [
        make_job_ad(
            cluster_id,
            start=end_time - 60,
            seconds=60,
            ProcId=0,
            GlobalJobId=f'"cm.example.org#{cluster_id}.0#1700000000"',
        )
        for cluster_id, end_time in enumerate(end_times, 1)
    ]
    original_fetch_jobs = PoolClient.fetch_jobs

    def fetch_truncated_response(*arguments):
        response = original_fetch_jobs(*arguments)
        response.file.seek(0)
        json_lines = [line for line in response.file if line.startswith(b"{")]
        response.file.seek(0)
        response.file.truncate()
        response.file.writelines(json_lines[:3])
        return response._replace(error=PoolTimeoutError("timed out"))

    with start_pool("DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD\n") as pool:
        monkeypatch.setenv("CONDOR_CONFIG", str(pool.client_config_path))
        (pool.spool_directory / "history").write_text("".join(job_ads))
        wait_until(PoolClient(pool.host).fetch_schedd_ads)
        monkeypatch.setattr(client_module, "HISTORY_PAGE_SIZE", 50)
        with monkeypatch.context() as timeout_patch:
            timeout_patch.setattr(PoolClient, "fetch_jobs", fetch_truncated_response)
            first_summary = api.ingest(pool=pool.host)
        second_summary = api.ingest(pool=pool.host)
        third_summary = api.ingest(pool=pool.host)
    assert 49 <= first_summary.jobs <= 100
    assert "the next run goes on" in first_summary.warnings[0]
    assert first_summary.jobs + second_summary.jobs == 300
    assert second_summary.warnings == []
    assert third_summary.jobs == 0
    assert third_summary.warnings == []
    assert load_slot_seconds_by_submitter() == {"a.u@x": 300 * 60}
    assert api.status().facts["gaps"] == 0
