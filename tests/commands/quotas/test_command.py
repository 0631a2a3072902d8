"""Tests of `userprio quotas`: its input sources, overrides, comparisons and errors."""

import json
import re
import subprocess

import pytest

from tests.support.ad_builders import (
    ABC_CONFIG,
    BUSY_POOL,
    DAY,
    T0,
    USERPRIO_COMMAND,
    make_job_ad,
    make_submitter_ad,
    map_column_by_key,
    read_text,
)
from userprio import api

TWO_GROUP_CONFIG = "GROUP_NAMES = a, b\nGROUP_QUOTA_a = 40\nGROUP_QUOTA_b = 60\n"
SURPLUS_CONFIG = TWO_GROUP_CONFIG + "GROUP_ACCEPT_SURPLUS = true\n"
NESTED_CONFIG = (
    "GROUP_NAMES = a, a.x, b\nGROUP_QUOTA_a = 40\nGROUP_QUOTA_a.x = 40\nGROUP_QUOTA_b = 60\n"
    "GROUP_ACCEPT_SURPLUS_a.x = true\n"
)


@pytest.fixture
def run_quotas(write_file):
    """A function that calls `api.quotas` with the text of a configuration file."""
    return lambda config_text, pool_size=100, **options: api.quotas(
        config=write_file("groups.conf", config_text), pool_size=pool_size, **options
    )


def get_allocation_changes(report):
    """Return each named group's previous allocation, new allocation and difference."""
    return {
        row["group"]: (row["before_allocated"], row["allocated"], row["change_allocated"]) for row in report.rows[1:]
    }


def test_quotas_without_database_uses_command_line_inputs(run_cli, write_file):
    slot_arguments = ["--demand", "a.u@x=70", "--demand=B=10", "--in-use", "a=5"]
    arguments = ["--config", write_file("c", SURPLUS_CONFIG), "--pool-size", 100, *slot_arguments]
    result = run_cli("quotas", *arguments, "--format", "json")
    keys = ("config_quota", "quota", "subtree_quota", "requested", "allocated", "surplus", "in_use", "limit")
    assert {row["group"]: [row[key] for key in keys] for row in result.rows} == {
        "<none>": [0, 0, 100, 0, 0, 0, 0, None],
        "a": [40, 40, 40, 70, 70, 30, 5, 70],
        "b": [60, 60, 60, 10, 10, -50, 0, 60],
    }
    assert "\n  a  " in run_cli("quotas", *arguments).out
    assert 'userprio_group_allocated{group="a"} 70.0\n' in run_cli("quotas", *arguments, "--format", "prometheus").out


def test_quotas_with_allocations_above_pool_size_adds_note(run_quotas):
    report = run_quotas(ABC_CONFIG + "GROUP_ACCEPT_SURPLUS = true\n", 10, demand={"a.b": 99, "a.c": 99})
    assert "Allocations add up to 20, more than the pool's 10" in report.notes[0]


def test_demand_from_submitter_dump_is_summed_over_schedds(run_quotas, write_file):
    dump_path = write_file(
        "dump",
        make_submitter_ad("a.u@x", T0, 5, 1),
        make_submitter_ad("a.u@x", T0, 2, 2, "ap2"),
        make_submitter_ad("v@x", T0, 1, 0),
    )
    rows = run_quotas(TWO_GROUP_CONFIG, demand=[str(dump_path)]).rows
    assert map_column_by_key(rows, "group", "requested") == {"<none>": 1, "a": 10, "b": 0}
    assert map_column_by_key(rows, "group", "in_use")["a"] == 3


def test_quotas_from_database_uses_state_at_requested_time(ingest_ads, switch_database):
    ingest_ads(make_job_ad(1, cores=3), config=TWO_GROUP_CONFIG, pool_size=100, at=T0)
    ingest_ads(make_submitter_ad("a.u@x", T0 + DAY, 50, 0), config=TWO_GROUP_CONFIG.replace("40", "45"), at=T0 + DAY)
    earlier_row, latest_row = api.quotas(at=T0 + 60).rows[1], api.quotas().rows[1]
    keys = ("quota", "requested", "allocated", "in_use")
    assert [earlier_row[key] for key in keys] == [40, None, None, 3]
    assert [latest_row[key] for key in keys] == [45, 50, 45, 0]


@pytest.mark.parametrize(
    ("key", "attribute"), [("subtree_quota", "SubtreeQuota"), ("quota", "EffectiveQuota"), ("requested", "Requested")]
)
def test_quotas_from_snapshot_without_config_matches_snapshot(key, attribute):
    snapshot_path = BUSY_POOL / "snapshots/1798894989-peak/userprio-negotiator.ad.gz"
    api.ingest(snapshot_path)
    group_ads = [row for row in api.table(inputfile=snapshot_path).rows if row["IsAccountingGroup"]]
    expected_values = map_column_by_key(group_ads, "Name", attribute)
    assert map_column_by_key(api.quotas().rows, "group", key) == pytest.approx(expected_values)


def test_pool_size_from_slot_ads_is_total_cpus():
    slots_path = BUSY_POOL / "snapshots/1798895247-final/slots.ads.gz"
    api.ingest(slots_path, config=BUSY_POOL / "config/groups.conf")
    cpu_counts = re.findall(r"(?m)^Cpus = (\d+)", read_text(slots_path))
    assert api.quotas().facts["pool_size"] == sum(map(int, cpu_counts))


@pytest.mark.parametrize(
    ("config_text", "group", "options", "expected_factor", "expected_knob", "expected_text"),
    [
        (TWO_GROUP_CONFIG, "a", {"demand": {"a": 10}}, "demand", None, "gives up 30"),
        (TWO_GROUP_CONFIG, "a", {"demand": {"a": 90}}, "own flag", "GROUP_ACCEPT_SURPLUS_a", "could have 90"),
        (
            NESTED_CONFIG,
            "a.x",
            {"demand": {"a.x": 99, "a": 40}},
            "ancestor's cap",
            "GROUP_ACCEPT_SURPLUS_a",
            "beyond its 40",
        ),
        (
            NESTED_CONFIG,
            "a.x",
            {"demand": {"a.x": 30, "a": 25}, "in_use": {"a": 25}},
            "ancestor's cap",
            "GROUP_ACCEPT_SURPLUS_a",
            "holds 25 of 40",
        ),
        (
            SURPLUS_CONFIG,
            "a",
            {"demand": {"a": 999, "b": 999}, "pool_size": 200},
            "siblings",
            "GROUP_QUOTA_a",
            "goes to b (60)",
        ),
        (SURPLUS_CONFIG, "a", {"demand": {"a": 999, "b": 50}}, "pool", "GROUP_QUOTA_a", "left unused by b (10)"),
        (
            TWO_GROUP_CONFIG,
            "a",
            {"demand": {"a": 40, "b": 95}, "in_use": {"b": 95}},
            "demand",
            None,
            "more than they are allocated: b (35)",
        ),
        (
            ABC_CONFIG + "GROUP_ACCEPT_SURPLUS = true",
            "a.b",
            {"demand": {"a.b": 99, "a.c": 99}, "pool_size": 10},
            "pool",
            None,
            "more slots",
        ),
    ],
)
def test_explain_with_hypothetical_demand_reports_limiting_factor(
    run_quotas, config_text, group, options, expected_factor, expected_knob, expected_text
):
    explanation = run_quotas(config_text, explain=group, **options).facts["explanation"]
    assert explanation["limited_by"] == expected_factor
    assert explanation["setting"] == expected_knob
    assert expected_text in " ".join(explanation["sentences"])


def test_set_applies_to_config_from_stdin():
    arguments = ["--config", "-", "--pool-size", "100", "--set", "GROUP_QUOTA_a=7", "--format", "json"]
    process = subprocess.run(
        [*USERPRIO_COMMAND, "quotas", *arguments], input=TWO_GROUP_CONFIG, capture_output=True, text=True
    )
    assert process.stderr == ""
    assert map_column_by_key(json.loads(process.stdout)["rows"][1:], "group", "quota") == {"a": 7, "b": 60}


def test_set_with_different_letter_case_reports_allocation_change(run_quotas):
    report = run_quotas(TWO_GROUP_CONFIG, demand={"a": 90}, set=["group_accept_surplus_A=true"])
    assert get_allocation_changes(report) == {"a": (40, 90, 50), "b": (0, 0, 0)}


def test_set_with_config_file_expands_macros(run_quotas):
    config_text = "Q = 10\nGROUP_NAMES = a\nGROUP_QUOTA_a = $(Q)\nGROUP_QUOTA_b = 2 * $(GROUP_QUOTA_a)\n"
    rows = run_quotas(config_text, set=["Q=7", "GROUP_NAMES=$(GROUP_NAMES), b"]).rows
    assert map_column_by_key(rows[1:], "group", "quota") == {"a": 7, "b": 14}


def test_set_with_empty_value_unsets_knob(run_quotas):
    assert run_quotas(TWO_GROUP_CONFIG, set=["GROUP_QUOTA_a=", "GROUP_QUOTA_DYNAMIC_a=0.5"]).rows[1]["quota"] == 20


def test_compare_reports_changed_removed_and_added_groups(run_quotas, write_file):
    proposed_path = write_file("proposed", "GROUP_NAMES = a, c\nGROUP_QUOTA_a = 30\n")
    report = run_quotas(TWO_GROUP_CONFIG, demand={"a": 90}, compare=proposed_path)
    assert get_allocation_changes(report) == {"a": (40, 30, -10), "b": (0, None, 0), "c": (None, 0, 0)}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--pool-size 9 --demand physic=1", "no group physic; did you mean physics?"),
        ("--pool-size 9 --explain nope", "no group nope"),
        ("--pool-size 9 --demand physics=-1", "-1 is negative"),
        ("--pool-size 9 --in-use physics=lots", "lots is not a number"),
        ("--pool-size nan", "nan is not a number"),
        ("--pool-size 9 --set GROUP_QOUTA_physics=1", "not a knob"),
        ("--pool-size 9 --set GROUP_QUOTA_bio=1", "no group bio"),
        ("--pool-size 9 --set GROUP_QUOTA_DYNAMIC_physics=3", "--set: GROUP_QUOTA_DYNAMIC_physics is 3"),
        ("--demand physics=1", "size is not known"),
    ],
)
def test_quotas_with_invalid_input_exits_with_message(run_cli, write_file, arguments, expected_message):
    config_path = write_file("c", "GROUP_NAMES = physics\nGROUP_QUOTA_DYNAMIC_physics = 1\n")
    result = run_cli("quotas", "--config", config_path, *arguments.split())
    assert result.code in (1, 2)
    assert expected_message in result.err
