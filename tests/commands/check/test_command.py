"""Tests of the findings of `userprio check`."""

import pytest

from tests.support.ad_builders import ABC_CONFIG, BUSY_POOL, make_job_ad
from userprio import api

MIXED_QUOTA_CONFIG = (
    "GROUP_NAMES = a, b, b.s, b.d\nGROUP_QUOTA_a = 30\nGROUP_QUOTA_DYNAMIC_b = 0.5\n"
    "GROUP_QUOTA_b.s = 10\nGROUP_QUOTA_DYNAMIC_b.d = 1\n"
)
# The test appends the last fraction.
THIRDS_CONFIG = (
    "GROUP_NAMES = a, b, c\nGROUP_QUOTA_DYNAMIC_a = 0.34\nGROUP_QUOTA_DYNAMIC_b = 0.334\nGROUP_QUOTA_DYNAMIC_c = "
)


@pytest.mark.parametrize(
    ("config_text", "pool_size", "severity", "group", "line_number", "expected_text"),
    [
        (ABC_CONFIG + "GROUP_NAMES = $(GROUP_NAMES), x.y\n", None, "error", "x.y", 5, "add x to GROUP_NAMES"),
        (ABC_CONFIG + "GROUP_NAMES = $(GROUP_NAMES), A\n", None, "warning", "A", 5, "more than once"),
        (ABC_CONFIG + "GROUP_NAMES = $(GROUP_NAMES), x\n", None, "warning", "x", 5, "no quota"),
        (ABC_CONFIG + "GROUP_NAMES = $(GROUP_NAMES), x-y\n", None, "warning", "x-y", 5, "hyphen"),
        (ABC_CONFIG + "GROUP_QUOTA_x-y = 1\n", None, "error", "x-y", 5, "hyphen"),
        (ABC_CONFIG + "GROUP_QUOTA_a.bb = 1\n", None, "error", "a.bb", 5, "did you mean a.b"),
        (ABC_CONFIG + "GROUP_ACCEPT_SURPLUS_a = yes\n", None, "error", "a", 5, "stops the negotiator"),
        (ABC_CONFIG + "GROUP_QUOTA_DYNAMIC_a = 0.5\n", None, "warning", "a", 5, "both a static and a dynamic"),
        (ABC_CONFIG + "GROUP_QUOTA_a.b = 6\n", None, "warning", "a", 5, "add up to 11, more than its 10"),
        (
            ABC_CONFIG + "GROUP_ACCEPT_SUPRLUS_a = false\nGROUP_LIST = a\n",
            None,
            "warning",
            "a",
            5,
            "mean GROUP_ACCEPT_SURPLUS_a?",
        ),
        (ABC_CONFIG + "GROUP_SORT_EXPR = foo((\n", None, "error", None, 5, "stops the negotiator"),
        (
            THIRDS_CONFIG.replace("a, b, c", "a, a.b").replace("0.34", "0").replace("C_b", "C_a.b"),
            None,
            "warning",
            "a",
            3,
            "give 0 slots",
        ),
        (ABC_CONFIG, 8, "warning", "<none>", 2, "add up to 10, more than its 8"),
        (THIRDS_CONFIG + "1/3\n", None, "error", "c", 4, "write 1.0/3.0"),
        (THIRDS_CONFIG + "0.4\n", None, "warning", "<none>", 4, "add up to 1.074"),
        (MIXED_QUOTA_CONFIG, None, "warning", "b.d", 4, "a pool of 50 slots or fewer"),
        (MIXED_QUOTA_CONFIG, 50, "error", "b.d", 4, "takes all 10 of b"),
    ],
)
def test_check_config_with_one_defect_reports_one_finding(
    write_file, config_text, pool_size, severity, group, line_number, expected_text
):
    [finding] = api.check(config=write_file("c", config_text), pool_size=pool_size).rows
    assert finding["severity"] == severity
    assert finding["group"] == group
    assert finding["place"].rpartition("/")[2] == f"c:{line_number}"
    assert expected_text in f"{finding['message']} {finding['remedy']}"


def test_check_valid_config_reports_no_findings(run_cli, write_file):
    for config_path in (
        write_file("abc", ABC_CONFIG),
        write_file("thirds", THIRDS_CONFIG, "0.333\n"),
        BUSY_POOL / "config/groups.conf",
    ):
        result = run_cli("check", "--config", config_path)
        assert result.err == ""
        assert result.out == "No mistakes found\n"
        assert result.code == 0
    assert api.check(config=write_file("c", MIXED_QUOTA_CONFIG), pool_size=51).rows == []


def test_check_config_with_several_defects_reports_all(run_cli, write_file):
    config_text = ABC_CONFIG + "GROUP_QUOTA_x-y = 1\nnonsense here\nGROUP_QUOTA_a.c = -1\nGROUP_AUTOREGROUP = T\n"
    result = run_cli("check", "--config", write_file("c", config_text), "--format", "json")
    assert result.code == 3
    assert sorted(row["place"][-1] for row in result.rows) == ["5", "6", "7", "8"]


def test_check_invalid_macro_in_override_or_included_file_is_reported_once(write_file):
    invalid_line = "GROUP_QUOTA_a = $INT(nothing)"
    included_path = write_file("included", invalid_line, "\n")
    override_report = api.check(config=write_file("abc", ABC_CONFIG), set=[invalid_line.replace(" ", "")])
    include_report = api.check(config=write_file("including", ABC_CONFIG, f"include : {included_path}\n"))
    assert [row["place"] for row in override_report.rows] == ["--set"]
    assert [row["place"] for row in include_report.rows] == [f"{included_path}:1"]


def test_check_jobs_charged_to_another_group_are_reported(ingest_ads):
    accounting_groups = ["a.b.u", "a.bb.u", "a.c", "nice-user.u", "solo"]
    ingest_ads(
        *(make_job_ad(cluster_id, accounting_group) for cluster_id, accounting_group in enumerate(accounting_groups)),
        make_job_ad(9, "a.first.last", Owner='"first.last"'),
        config=ABC_CONFIG,
    )
    assert [row["message"] for row in api.check().rows] == [
        "jobs of a.bb.u@x named a.bb but were charged to a",
        "jobs of a.c@x named a.c but were charged to a",
    ]
