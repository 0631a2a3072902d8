"""The demo's files equal the simulation's output, and the reports on them equal its ground truth."""

import lzma
from collections import Counter

import pytest

from tests.support.ad_builders import HOUR, map_column_by_key, parse_utc_time
from tests.support.demo.negotiator import simulate_demo_jobs
from tests.support.demo.scenario import WORKLOADS_BY_GROUP
from tests.tools.make_demo import DEMO_DIRECTORY, build_demo_files

MARCH_PERIOD = parse_utc_time("2026-03-01T00:00"), parse_utc_time("2026-04-01T00:00")


@pytest.fixture(scope="module")
def demo_jobs():
    return simulate_demo_jobs()


def test_demo_files_equal_simulation_output(demo_jobs):
    for file_name, text in build_demo_files(demo_jobs).items():
        content = (DEMO_DIRECTORY / file_name).read_bytes()
        # The comparison is outside the assert, so that pytest does not diff megabytes of text.
        is_current = text.encode() == (lzma.decompress(content) if file_name.endswith(".xz") else content)
        assert is_current, f"{file_name} is out of date; run python -m tests.tools.make_demo"


def test_demo_reports_equal_ground_truth_without_warnings(demo_jobs, run_cli):
    ingest_result = run_cli("ingest", "--config", DEMO_DIRECTORY / "groups.conf", DEMO_DIRECTORY)
    assert ingest_result.err == ""
    assert ingest_result.out == ""
    assert ingest_result.code == 0
    expected_hours = Counter()
    for run in (run for job in demo_jobs for run in job.runs):
        expected_hours[run.group] += run.compute_overlap_seconds(*MARCH_PERIOD) * run.weight / HOUR

    usage_rows = run_cli("usage", "--period", "2026-03", "--source", "both", "--format", "json").rows
    report_rows = run_cli("report", "--period", "2026-03", "--format", "json").rows
    for rows, column in ((usage_rows, "slot_hours"), (usage_rows, "accountant_hours"), (report_rows, "used_hours")):
        hours_by_group = map_column_by_key(rows, "group", column)
        assert {group: hours_by_group[group] for group in WORKLOADS_BY_GROUP} == pytest.approx(dict(expected_hours))
    assert map_column_by_key(report_rows, "group", "borrowed_hours")["biology"] == pytest.approx(0, abs=1e-6)
    assert map_column_by_key(report_rows, "group", "starved_hours")["chemistry"] > 0
    assert "running" in {row["status"] for row in run_cli("jobs", "--since", "2026-04-01", "--format", "json").rows}

    for arguments in (["usage"], ["report"], ["jobs", "--top", "1"], ["report", "--period", "2026q1"]):
        result = run_cli(*arguments)
        assert result.err == ""
        assert result.code == 0
        assert "still grow" not in result.out
        assert "missing" not in result.out
