"""The `scope` of the rows of `report`, its row for the usage in no group, and `--columns`."""

import pytest

from tests.support.ad_builders import DAY, HOUR, T0, make_job_ad
from tests.support.histories import AB_CONFIG
from userprio import api


@pytest.fixture(autouse=True)
def ingest_jobs(ingest_ads):
    """Store 48 hours of group a, and 5 hours in no group on the first day, in a pool of 3 slots."""
    jobs = make_job_ad(1, None, seconds=5 * HOUR), make_job_ad(2, seconds=2 * DAY)
    ingest_ads(*jobs, config=AB_CONFIG, pool_size=3, at=T0)


@pytest.mark.parametrize(
    ("options", "expected_rows"),
    [
        ({}, [("<none>", "subtree", 53), ("a", "subtree", 48), ("b", "subtree", 0), ("<none>", "own", 5)]),
        ({"period": "2026-03-02"}, [("<none>", "subtree", 24), ("a", "subtree", 24), ("b", "subtree", 0)]),
        ({"period": "2026-03-02", "group": "<none>"}, [("<none>", "own", 0)]),
        ({"depth": 0}, [("<none>", "subtree", 53)]),
        ({"group": "a"}, [("a", "subtree", 48)]),
    ],
)
def test_usage_in_no_group_has_a_row_with_own_scope(options, expected_rows):
    assert [(row["group"], row["scope"], row["used_hours"]) for row in api.report(**options).rows] == expected_rows


def test_table_labels_the_root_rows_and_has_columns_in_given_order(run_cli):
    table_lines = run_cli("report", "--columns", "used_hours,entitled-hours").out.splitlines()

    assert table_lines[-6].split() == ["Group", "Used", "Entitled"]
    assert table_lines[-4].split() == ["Whole", "pool", "53.00", "144.00"]
    assert table_lines[-1].startswith("  (no group) ")
    assert table_lines[-1].split()[-2:] == ["5.00", "48.00"]


def test_columns_limit_csv_and_python_rows_in_default_order(run_cli):
    expected_keys = ["group", "start", "end", "entitled_hours", "used_hours", "scope"]
    csv_text = run_cli("report", "--columns", "used_hours,entitled_hours", "--format", "csv").out

    assert csv_text.splitlines()[0].split(",") == expected_keys
    assert list(api.report(columns=["used_hours", "entitled_hours"]).rows[0]) == expected_keys


def test_columns_limit_the_quota_table_of_a_page():
    page_html = api.page(columns="covered_hours").render_html()

    assert ">Covered h<" in page_html
    assert ">Of quota<" not in page_html


def test_unknown_column_is_an_error_with_a_suggestion(run_cli):
    assert "used_hours" in run_cli("report", "--columns", "used_hour").err


def test_prometheus_has_separate_series_for_pool_and_no_group(run_cli):
    lines = run_cli("report", "--format", "prometheus").out.splitlines()
    value_by_series = dict(line.rsplit(" ", 1) for line in lines)

    assert float(value_by_series['userprio_report_used_slot_seconds{group="<none>"}']) == 53 * HOUR
    assert float(value_by_series['userprio_report_used_slot_seconds{group="<none>",scope="own"}']) == 5 * HOUR
