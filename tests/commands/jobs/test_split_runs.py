"""`jobs --runs` splits a run where its group changes."""

from datetime import UTC, datetime

import pytest

from tests.commands.usage.test_moves import format_move
from tests.support.ad_builders import DAY, T0, make_job_ad
from userprio import api


@pytest.fixture(autouse=True)
def stored_jobs(ingest_ads):
    """From 1 to 4 March, ann uses 1 slot in a, and bob uses 2 in b."""
    job_ads = make_job_ad(1, "a.ann", seconds=4 * DAY), make_job_ad(2, "b.bob", seconds=4 * DAY, cores=2)
    ingest_ads(*job_ads, config="GROUP_NAMES = a, b\n", at=T0)


def list_runs(*job_ids):
    return [(row["group"], row["slot_hours"]) for row in api.jobs(job_ids, runs=True).rows]


def test_run_across_correction_has_row_for_each_group(ingest_ads, write_file):
    ingest_ads(site=write_file("site.toml", format_move("a", "b", user="ann", since="2026-03-02", until="2026-03-03")))
    assert list_runs() == [("a", 24), ("b", 24), ("a", 48), ("b", 192)]


def test_rows_of_split_run_are_consecutive(ingest_ads, write_file):
    ingest_ads(site=write_file("site.toml", format_move("a", "b", user="ann", since="2026-03-02")))
    start, split_time, end = (datetime(2026, 3, day, tzinfo=UTC) for day in (1, 2, 5))
    periods = [(row["started"], row["ended"]) for row in api.jobs("1").facts["runs"]]
    assert periods == [(start, split_time), (split_time, end)]


def test_run_across_configuration_change_has_row_for_each_group(ingest_ads):
    ingest_ads(config="GROUP_NAMES = b\n", at=T0 + 3 * DAY)
    assert list_runs() == [("a", 72), ("<none>", 24), ("b", 192)]


def test_run_across_rate_change_has_one_row(ingest_ads, write_file):
    ingest_ads(site=write_file("site.toml", "[[rate]]\nsince = 2026-03-02\ncore_hour = 1\n"))
    assert list_runs("1") == [("a", 96)]


def test_details_of_moved_job_name_the_move(ingest_ads, write_file, run_cli):
    ingest_ads(site=write_file("site.toml", format_move("a", "b", user="ann")))
    assert "moves usage of ann from a to b" in run_cli("jobs", "1").out
