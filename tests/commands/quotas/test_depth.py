"""`quotas --depth`, and the table's rows for the whole pool and for the submitters in no group."""

import pytest

from tests.support.ad_builders import map_column_by_key
from userprio import api
from userprio.core.errors import CallError

CONFIG = """
GROUP_NAMES = a, a.x, a.y, b
GROUP_QUOTA_a = 60
GROUP_QUOTA_a.x = 20
GROUP_QUOTA_a.y = 30
GROUP_QUOTA_b = 40
"""
DEMAND = {"a": 4, "a.x": 25, "a.y": 10, "b": 7}


@pytest.fixture
def options(write_file):
    return {
        "config": write_file("groups.conf", CONFIG),
        "pool_size": 100,
        "demand": DEMAND,
        "in_use": {"a.x": 3, "b": 2},
    }


@pytest.mark.parametrize(
    ("depth", "key", "expected_values"),
    [
        (1, "quota", {"<none>": 0, "a": 60, "b": 40}),
        (1, "requested", {"<none>": 0, "a": 4 + 25 + 10, "b": 7}),
        (1, "allocated", {"<none>": 0, "a": 4 + 20 + 10, "b": 7}),
        (1, "surplus", {"<none>": 0, "a": 34 - 60, "b": 7 - 40}),
        (1, "in_use", {"<none>": 0, "a": 3, "b": 2}),
        (1, "limit", {"<none>": None, "a": None, "b": 40}),
        (0, "quota", {"<none>": 100}),
        (0, "allocated", {"<none>": 34 + 7}),
        (0, "in_use", {"<none>": 3 + 2}),
    ],
)
def test_depth_merges_subgroups_into_their_ancestor(options, depth, key, expected_values):
    assert map_column_by_key(api.quotas(**options, depth=depth).rows, "group", key) == expected_values


def test_depth_of_deepest_group_changes_nothing(options):
    assert api.quotas(**options, depth=2).rows == api.quotas(**options).rows


def test_depth_with_override_compares_merged_values(options):
    rows = api.quotas(**options, depth=1, set={"GROUP_QUOTA_a.x": 22}).rows

    assert map_column_by_key(rows, "group", "change_allocated") == {"<none>": 0, "a": 22 - 20, "b": 0}


def test_depth_with_explain_accepts_a_merged_group(options):
    assert api.quotas(**options, depth=1, explain="a.x").facts["explanation"]["group"] == "a.x"


def test_negative_depth_is_rejected(options):
    with pytest.raises(CallError, match="--depth"):
        api.quotas(**options, depth=-1)


@pytest.mark.parametrize("output_format", ["table", "markdown", "csv", "json", "prometheus"])
def test_depth_in_every_format_omits_subgroups(options, run_cli, output_format):
    arguments = ["--config", options["config"], "--pool-size", 100, "--demand", "a.x=1", "--format", output_format]

    assert "a.x" in run_cli("quotas", *arguments).out
    assert "a.x" not in run_cli("quotas", *arguments, "--depth", 1).out


@pytest.mark.parametrize(
    ("demand", "expected_demand_cells"),
    [
        ("b=7", {"Whole pool": "7.00", "a": "0.00", "b": "7.00"}),
        ("ann@x=5", {"Whole pool": "5.00", "a": "0.00", "b": "0.00", "(no group)": "5.00"}),
    ],
)
def test_table_has_no_group_row_only_with_ungrouped_demand(options, run_cli, demand, expected_demand_cells):
    arguments = ["--config", options["config"], "--pool-size", 100, "--demand", demand, "--depth", 1]

    lines = run_cli("quotas", *arguments, "--format", "markdown").out.replace("&nbsp;", "").splitlines()

    _, _, *rows = [[cell.strip() for cell in line.split("|")[1:]] for line in lines if line.startswith("|")]
    assert {row[0]: row[4] for row in rows} == expected_demand_cells
