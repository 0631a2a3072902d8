"""The SQL views: their agreement with the commands, and the queries and columns in docs/dashboards.md."""

import re
from datetime import datetime

import pytest
import sqlalchemy as sa

from tests.support.ad_builders import (
    ABC_CONFIG,
    BUSY_POOL,
    DAY,
    HOUR,
    REPOSITORY_ROOT,
    T0,
    make_accountant_dump,
    make_epoch_ad,
    make_job_ad,
    make_running_ad,
)
from tests.support.frozen_databases import open_raw_connection
from userprio import api
from userprio.store.views import VIEW_QUERIES

DASHBOARDS_MARKDOWN = (REPOSITORY_ROOT / "docs/dashboards.md").read_text()

# The columns that the `jobs` view and the `jobs` command have in common, apart from the key `job`.
COMMON_JOB_COLUMNS = (
    "submitter",
    "group",
    "status",
    "exit_code",
    "submitted",
    "started",
    "ended",
    "runs",
    "cores",
    "gpus",
    "wait_hours",
    "slot_hours",
    "doubt",
)


def execute_query(query):
    """Return the rows of the SQL text `query` on the default database."""
    with open_raw_connection() as connection:
        return connection.execute(sa.text(query)).all()


def load_job_groups():
    """Return the `group` column of the `jobs` view, ordered by job."""
    return [row.group for row in execute_query('SELECT "group" FROM jobs ORDER BY job')]


def convert_to_view_value(value):
    """Return the value that a view must have for the report value `value`. Views have Unix timestamps."""
    return value.timestamp() if isinstance(value, datetime) else pytest.approx(value)


def test_jobs_view_for_every_status_matches_jobs_command(switch_database, ingest_ads):
    api.ingest(BUSY_POOL / "history")
    ingest_ads(
        make_job_ad(1, CumulativeSlotTime=-5.0),
        make_job_ad(2, JobUniverse=12),
        make_job_ad(3, ExitCode=2),
        make_job_ad(5, JobStatus=3),
    )
    ingest_ads(make_running_ad(4))
    expected_rows = {
        row["job"]: {column: convert_to_view_value(row[column]) for column in COMMON_JOB_COLUMNS}
        for row in api.jobs().rows
    }
    view_rows = {
        row.job: {column: row._mapping[column] for column in COMMON_JOB_COLUMNS}
        for row in execute_query("SELECT * FROM jobs")
    }
    assert {row["status"] for row in view_rows.values()} >= {"completed", "failed", "removed", "running"}
    assert view_rows == expected_rows


def test_jobs_view_group_comes_from_job_ads_then_snapshot_then_newest_config(switch_database, ingest_ads):
    ingest_ads(make_job_ad(1, "a.b.alice"), make_job_ad(2, "z.alice"))
    assert load_job_groups() == ["a.b", "z"]

    ingest_ads(make_accountant_dump(T0, {}))
    assert load_job_groups() == ["a", "<none>"]

    ingest_ads(config=ABC_CONFIG)
    ingest_ads(make_job_ad(3, "a.c.alice"))
    assert load_job_groups() == ["a.b", "<none>", "a.c"]


def test_jobs_view_after_new_submitters_updates_letter_case_of_existing_group(switch_database, ingest_ads):
    ingest_ads(make_job_ad(1, "Chem.alice"))
    ingest_ads(make_job_ad(2, "Chem.org.alice"), make_job_ad(3, "bio.alice"))
    ingest_ads(make_job_ad(4, "bio.bob", Owner='"bob"'))
    ingest_ads(*(make_job_ad(cluster_id, f"chem.u{cluster_id}", Owner=f'"u{cluster_id}"') for cluster_id in (5, 6, 7)))
    groups = load_job_groups()
    assert groups[0] == "chem"
    assert groups[2:] == ["bio", "bio", "chem", "chem", "chem"]


@pytest.mark.parametrize("view_name", ["jobs", "charges"])
def test_job_view_after_rename_has_new_group(switch_database, ingest_ads, write_file, view_name):
    ingest_ads(make_job_ad(1, "a.b.u"), config=ABC_CONFIG)

    api.ingest(site=write_file("site.toml", '[[move]]\nfrom = "a.b"\nto = "a.c"\n'))
    ingest_ads(make_job_ad(2, "a.b.v"))

    assert execute_query(f'SELECT "group" FROM {view_name}') == [("a.c",), ("a.c",)]


@pytest.mark.parametrize("view_name", ["jobs", "charges"])
def test_job_view_after_slot_weights_are_disabled_has_wall_hours(switch_database, ingest_ads, view_name):
    ingest_ads(make_job_ad(1, cores=4), make_job_ad(2, start=T0 + DAY, cores=4), config=ABC_CONFIG, at=T0)
    ingest_ads(make_running_ad(3, start=T0 + DAY, seconds=2 * HOUR, cores=4))

    ingest_ads(config=f"{ABC_CONFIG}NEGOTIATOR_USE_SLOT_WEIGHTS = false\n", at=T0 + DAY)

    assert execute_query(f"SELECT slot_hours FROM {view_name} ORDER BY job") == [(4,), (1,), (2,)]


def test_documented_grafana_queries_return_expected_rows(switch_database, ingest_ads):
    ingest_ads(
        make_job_ad(1, "a.b.u", cores=3, QDate=T0 - 2 * HOUR, ExitCode=0),
        make_job_ad(2, "a.b.u", QDate=T0, ExitCode=1),
        config=ABC_CONFIG,
        pool_size=10,
        at=T0,
    )
    ingest_ads(
        make_job_ad(3, "a.c.v", T0 + DAY, 2 * HOUR, QDate=T0 + DAY), make_job_ad(4, "a.c.v", T0 + 9 * DAY, 5 * HOUR)
    )
    ingest_ads(make_epoch_ad(5, "a.c.v", seconds=HOUR // 2), make_job_ad(6, "a.c.v", JobUniverse=12))
    grafana_variables = {
        "${__from:date:seconds}": str(T0),
        "${__to:date:seconds}": str(T0 + 7 * DAY),
        "${__from:date:YYYY-MM-DD}": "2026-03-01",
        "${__to:date:YYYY-MM-DD}": "2026-03-07",
    }
    queries = [
        re.sub(r"\$\{.*?\}", lambda match: grafana_variables[match[0]], query_template)
        for query_template in re.findall(r"(?s)```sql\n(.*?)```", DASHBOARDS_MARKDOWN)
    ]
    daily_rows, *other_results = map(execute_query, queries)
    assert [(str(day), *values) for day, *values in daily_rows] == [
        ("2026-03-01", "a.b", 4),
        ("2026-03-01", "a.c", 0.5),
        ("2026-03-02", "a.c", 2),
    ]
    assert other_results == [
        [("a.b.u@x", 4, None), ("a.c.v@x", 2.5, None)],
        [("a.b", 2, 1, 0.5), ("a.c", 1, 0, 0)],
        [(T0, 10)],
    ]


@pytest.mark.parametrize("view_name", VIEW_QUERIES)
def test_view_columns_match_documented_columns(ingest_ads, view_name):
    ingest_ads(make_job_ad(1))
    markdown_table = re.search(rf"(?s)`{view_name}` has a row.*?\n\n(.*?)\n\n", DASHBOARDS_MARKDOWN)[1]
    first_cells = [line.split("|")[1] for line in markdown_table.splitlines()]
    documented_columns = re.findall(r"`(\w+)`", " ".join(first_cells))
    with open_raw_connection() as connection:
        view_columns = connection.execute(sa.text(f"SELECT * FROM {view_name}")).keys()
        assert sorted(view_columns) == sorted(documented_columns)
