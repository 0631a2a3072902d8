"""Removed groups and concurrency limits in `condor_userprio -l` dumps."""

import pytest

from tests.support.ad_builders import FIXTURES, T0, format_long_ad, make_accountant_dump, make_job_ad, map_column_by_key
from userprio import api
from userprio.condor.pool.client import PoolClient

MODULAR_DUMP = FIXTURES / "dumps/removed-group.modular.ads"
NUMBERED_DUMP = FIXTURES / "dumps/removed-group.numbered.ad"
LIMIT_DUMP = FIXTURES / "dumps/limit-with-digits.ads"
LAST_UPDATE_TIME = 1799407466
CONCURRENCY_LIMITS = {"ConcurrencyLimit_db12": 1.0, "ConcurrencyLimit_lic2": 2.0, "ConcurrencyLimit_matlab": 3.0}


def get_limit_lines(output):
    return [line for line in output.splitlines() if line.startswith("ConcurrencyLimit")]


@pytest.mark.parametrize("path", [MODULAR_DUMP, NUMBERED_DUMP])
def test_quotas_with_removed_group_lists_only_configured_groups(path):
    api.ingest(path)
    assert map_column_by_key(api.quotas().rows, "group", "subtree_quota") == {"<none>": 14, "a": 7, "a.x": 3.5}


def test_report_with_removed_group_gives_it_no_entitlement(ingest_ads):
    ingest_ads(MODULAR_DUMP.read_text())
    ingest_ads(make_job_ad(1, "b.bo", start=LAST_UPDATE_TIME))
    assert not map_column_by_key(api.report().rows, "group", "entitled_hours").get("b")


def test_table_with_removed_group_has_the_names_of_the_numbered_dump():
    modular_names, numbered_names = (
        sorted(row["Name"] for row in api.table(inputfile=path).rows) for path in (MODULAR_DUMP, NUMBERED_DUMP)
    )
    assert modular_names == numbered_names


def test_constrained_dump_with_only_a_removed_group_has_no_rows(write_file):
    path = write_file("dump", MODULAR_DUMP.read_text().strip().rpartition("\n\n")[2], "\n")
    api.ingest(path)
    assert api.table(inputfile=path).rows == []


@pytest.mark.parametrize("attributes", [{"SubmittorId": 1}, {"MyType": '"Accounting"'}, {"UpdateSequenceNumber": 1}])
def test_group_ad_whose_accounting_group_is_its_parent_keeps_its_quota(write_file, attributes):
    ad = {"Name": '"a"', "AccountingGroup": '"<none>"', "IsAccountingGroup": "true", "Priority": 500.0}
    path = write_file("dump", format_long_ad(ad | {"SubtreeQuota": 5.0} | attributes))
    assert map_column_by_key(api.table(inputfile=path).rows, "Name", "SubtreeQuota") == {"a": 5}


def test_grouporder_with_modular_dump_is_breadth_first(run_cli):
    lines = run_cli("-inputfile", MODULAR_DUMP, "-grouporder", "-allusers").out.splitlines()
    assert [line.split()[0] for line in lines[4:7]] == ["<none>", "a", "a.x"]


def test_live_snapshot_with_last_update_in_ads_has_that_time(monkeypatch):
    response = {
        "negotiator_name": "cm",
        "concurrent_negotiators": [],
        "ads_text": MODULAR_DUMP.read_text(),
        "last_cycle_time": T0,
        "knobs": {},
    }
    monkeypatch.setattr(PoolClient, "_send_request", lambda *arguments, **options: response)
    assert PoolClient().fetch_negotiator_state(T0).snapshot.timestamp == LAST_UPDATE_TIME


def test_autoformat_of_modular_dump_with_digits_in_limit_name_lists_every_name(run_cli):
    assert run_cli("-inputfile", LIMIT_DUMP, "-af", "Name").out == "<none>\ncy@example.org\n"


def test_long_output_of_modular_dump_restores_the_limit_name(run_cli):
    assert get_limit_lines(run_cli("-inputfile", LIMIT_DUMP, "-l").out) == ["ConcurrencyLimit_db12 = 0.0"]


def test_modular_output_with_digits_in_limit_name_matches_htcondor_except_blank_lines(run_cli):
    assert run_cli("-inputfile", LIMIT_DUMP, "-l", "-modular").out.split() == LIMIT_DUMP.read_text().split()


def test_long_output_of_numbered_dump_keeps_every_limit(run_cli, write_file):
    text = make_accountant_dump(T0, {"u@x": (1, 1)}, **CONCURRENCY_LIMITS)
    assert run_cli("-inputfile", write_file("dump", text), "-l").out == text


def test_limit_whose_digits_equal_a_submitter_id_is_no_attribute_of_that_ad(write_file):
    text = LIMIT_DUMP.read_text().replace("SubmittorId = 2\n", "SubmittorId = 2\nConcurrencyLimit_lic = 2.0\n")
    assert api.table(inputfile=write_file("dump", text)).rows == api.table(inputfile=LIMIT_DUMP).rows


def test_modular_dump_truncated_before_a_name_is_rejected(run_cli, write_file):
    text = LIMIT_DUMP.read_text().partition('Name = "cy@example.org"')[0]
    assert "the dump is truncated" in run_cli("-inputfile", write_file("dump", text)).err
