"""Headings have only the coverage notes that can change a conclusion, whereas JSON has all of them."""

import json
from unittest import mock

import pytest

from tests.support.ad_builders import DAY, HOUR, T0
from tests.support.histories import AB_CONFIG, make_daily_jobs
from userprio import api

END_TIME = T0 + 20 * DAY


@pytest.fixture
def ingest_histories(write_file):
    """A function that ingests each of `texts` as a separate history file."""

    def ingest_texts(*texts):
        paths = [write_file(f"{index}/history", text) for index, text in enumerate(texts)]
        api.ingest(paths, config=write_file("groups.conf", AB_CONFIG), pool_size=9, at=T0)

    return ingest_texts


def list_missing_lines(text):
    return [line for line in text.splitlines() if "missing" in line or "[[schedd]]" in line]


@pytest.mark.parametrize("command", ["usage", "jobs", "report", "replay"])
@pytest.mark.parametrize("output_format", ["table", "markdown", "csv"])
def test_heading_with_five_missing_minutes_omits_them(ingest_histories, run_cli, command, output_format):
    ingest_histories(make_daily_jobs(0, 20, QDate=T0 + DAY))

    result = run_cli(command, "--since", T0 + DAY, "--until", END_TIME + 300, "--format", output_format)

    assert list_missing_lines(result.out + result.err) == []


def test_json_with_five_missing_minutes_lists_them(ingest_histories, run_cli):
    ingest_histories(make_daily_jobs(0, 20))

    result = run_cli("usage", "--since", T0 + DAY, "--until", END_TIME + 300, "--format", "json")

    assert "ap1 is missing from 2026-03-21 to 2026-03-21 00:05." in json.loads(result.out)["notes"]


@pytest.mark.parametrize(
    ("start_time", "end_time", "expected_end_text"),
    [(END_TIME - HOUR, END_TIME + 300, "2026-03-21 00:05"), (T0 + DAY, END_TIME + DAY, "2026-03-22")],
)
def test_heading_with_significant_missing_time_has_one_line(
    ingest_histories, run_cli, start_time, end_time, expected_end_text
):
    ingest_histories(make_daily_jobs(0, 20))

    result = run_cli("usage", "--since", start_time, "--until", end_time, "--format", "csv")

    assert list_missing_lines(result.err) == [
        f"userprio: This period is partly covered: ap1 is missing from 2026-03-21 to {expected_end_text}."
    ]
    assert "may still grow" not in result.err
    assert result.code == 0


@pytest.mark.parametrize(
    ("ap2_end_day", "expected_summary"),
    [
        (20, "ap1, ap2 are missing from 2026-03-21 to 2026-03-24."),
        (19, "ap2 is missing for 4 days, ap1 for 3 days; see `userprio status`."),
    ],
)
def test_heading_with_two_missing_schedds_has_one_line(ingest_histories, run_cli, ap2_end_day, expected_summary):
    ingest_histories(make_daily_jobs(0, 20), make_daily_jobs(0, ap2_end_day, "b.u", "ap2"))

    result = run_cli("usage", "--since", T0 + DAY, "--until", END_TIME + 3 * DAY, "--format", "csv")

    assert list_missing_lines(result.err) == [f"userprio: This period is partly covered: {expected_summary}"]


@pytest.mark.parametrize("options", [{}, {"since": T0 + DAY}])
@pytest.mark.parametrize("build_report", [api.usage, api.jobs, api.report], ids=["usage", "jobs", "report"])
def test_period_without_end_after_recent_ingest_is_not_called_ongoing(ingest_histories, build_report, options):
    ingest_histories(make_daily_jobs(0, 20))

    with mock.patch("time.time", return_value=END_TIME + 10):
        notes = build_report(**options).notes

    assert "not over" not in " ".join(notes)
