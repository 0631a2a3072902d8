"""The conditions under which the time between two sources is a gap, and those under which a gap is closed."""

import itertools
import os
from datetime import UTC, datetime

import pytest

from tests.support.ad_builders import ABC_CONFIG, HOUR, T0, make_job_ad
from tests.support.histories import get_status_periods, make_daily_jobs, make_global_job_id, make_hourly_jobs
from userprio import api
from userprio.commands.ingest.coverage import CoverageTracker
from userprio.core.jobs.coverage import find_history_gaps
from userprio.core.jobs.extents import SourceExtent, SourceKind
from userprio.store.database import open_writer
from userprio.store.registry import IdRegistry

IDLE_END_SECONDS = 50 * HOUR + 437
"""The time after T0 of the first record after a period without jobs."""
SILENT_SUCCESS = (0, "", "")


def make_rotation_name(offset_seconds):
    """Return the name of a history file that was rotated `offset_seconds` after T0."""
    return f"history.{datetime.fromtimestamp(T0 + offset_seconds, UTC):%Y%m%dT%H%M%S}"


def make_job_ending_at(offset_seconds):
    """Return the ad of a one-minute job of ap1 that ends `offset_seconds` after T0."""
    return make_job_ad(900, start=T0 + offset_seconds - 60, seconds=60, **make_global_job_id("ap1", 900))


def recreate_file(write_file, file_name, *texts):
    os.remove(file_name)
    return write_file(file_name, *texts)


def save_query_extent(*end_hours, has_reached_cursor=False):
    """Store the extent of a schedd response whose jobs ended at `end_hours`.

    If `has_reached_cursor`, the first job is the last one of the previous response.
    """
    end_times = tuple(T0 + hour * HOUR for hour in end_hours)
    leading_end_times = end_times[: 1 if has_reached_cursor else 10]
    extent = SourceExtent("ap1", "", SourceKind.SCHEDD_QUERY, len(end_times), leading_end_times, max(end_times), T0, T0)
    with open_writer(None) as connection:
        IdRegistry(connection).register_schedd("ap1")
        CoverageTracker(connection, T0).save_query_extent(extent)
        connection.commit()


@pytest.fixture
def database_with_gap(write_file):
    """A database that lacks days 1 to 29."""
    api.ingest([write_file("first/history", make_daily_jobs(0, 1)), write_file("history", make_daily_jobs(30, 31))])
    assert get_status_periods() == [(24, 730)]


@pytest.mark.parametrize(
    "missing_ads", [make_daily_jobs(0, 3), make_daily_jobs(1, 3)], ids=["last file read", "next file"]
)
def test_gap_is_reported_once_and_persists_until_missing_file_is_ingested(
    run_cli, write_file, missing_ads, switch_database
):
    config_path = write_file("groups.conf", ABC_CONFIG)
    run_cli("ingest", write_file("history", make_daily_jobs(0, 1)), "--config", config_path, "--pool-size", 10)
    result = run_cli("ingest", recreate_file(write_file, "history", make_daily_jobs(3, 4)))
    assert result.code == 3
    assert "ap1: a gap: history from 2026-03-02 to 2026-03-04 10:00" in result.err

    assert run_cli("ingest", "history") == SILENT_SUCCESS
    for command in ("usage", "report", "status"):
        assert run_cli(command).code == 3, command
    assert "gap" in run_cli("-all").err
    assert run_cli("usage", "--since", T0 + 82 * HOUR).code == 0
    # From the end of the tenth record to an hour before the gap, and from the end of the gap onwards.
    assert api.report().rows[0]["covered_hours"] == (23 - 10) + (96 - 82)

    assert run_cli("ingest", write_file("backup/recovered", missing_ads)) == SILENT_SUCCESS
    assert run_cli("status").code == 0
    assert api.status().facts["jobs"] == 96
    assert api.report().rows[0]["covered_hours"] == 86


@pytest.mark.parametrize(
    ("file_name", "is_gap"),
    [
        (make_rotation_name(IDLE_END_SECONDS), False),
        (make_rotation_name(IDLE_END_SECONDS + 2), False),
        (make_rotation_name(IDLE_END_SECONDS - 2), False),
        (make_rotation_name(IDLE_END_SECONDS - 6 * HOUR), True),
        (make_rotation_name(IDLE_END_SECONDS + 5 * HOUR + 2700), True),
        (make_rotation_name(IDLE_END_SECONDS + 3), True),
        (make_rotation_name(IDLE_END_SECONDS - 14 * HOUR - 900), True),
        (make_rotation_name(24 * HOUR + 11), True),
        ("history.old", True),
        ("old/history", True),
    ],
)
def test_idle_period_is_no_gap_if_rotation_time_matches_next_record(write_file, file_name, is_gap):
    old_path = write_file(file_name, make_daily_jobs(0, 1))
    live_path = write_file("history", make_job_ending_at(IDLE_END_SECONDS), make_hourly_jobs(51, 70))
    summary = api.ingest([old_path, live_path])
    assert get_status_periods() == ([(24, 60)] if is_gap else [])
    assert len(summary.warnings) == int(is_gap)


@pytest.mark.parametrize(("next_hour", "is_gap"), [(24, False), (27, False), (28, True)])
def test_next_file_within_four_median_intervals_leaves_no_gap(write_file, next_hour, is_gap):
    api.ingest(
        [write_file("1/history", make_daily_jobs(0, 1)), write_file("2/history", make_hourly_jobs(next_hour, 60))]
    )
    assert get_status_periods() == ([(24, next_hour + 10)] if is_gap else [])


@pytest.mark.parametrize(
    ("file_name", "is_gap"),
    [(make_rotation_name(120 * HOUR + 437), False), (make_rotation_name(30 * HOUR + 437), True), ("old/history", True)],
)
def test_late_first_record_prevents_gap_only_if_next_record_follows_rotation(write_file, file_name, is_gap):
    old_path = write_file(file_name, make_daily_jobs(0, 1))
    live_path = write_file("history", make_job_ending_at(3 * HOUR), make_daily_jobs(5, 6))
    api.ingest([old_path, live_path])
    assert get_status_periods() == ([(24, 129)] if is_gap else [])


def test_copy_with_rotation_name_is_no_rotation_after_original_grows(write_file):
    api.ingest(write_file("backup/history.1", make_daily_jobs(0, 1)))
    api.ingest(write_file("history", make_daily_jobs(0, 2)))
    api.ingest(recreate_file(write_file, "history", make_job_ending_at(3 * HOUR), make_daily_jobs(5, 6)))
    assert get_status_periods() == [(48, 129)]


@pytest.mark.parametrize("fingerprints", ["abc", "acb"])
def test_short_rotation_sorts_before_file_that_starts_in_its_last_second(fingerprints):
    end_offsets_and_rotation_times = [((77, 79, 80), T0 + 83), ((83, 84, 87), T0 + 87), ((87,), None)]
    extents = [
        SourceExtent(
            "ap1",
            fingerprint,
            SourceKind.FILE,
            len(end_offsets),
            tuple(T0 + offset for offset in end_offsets),
            T0 + end_offsets[-1],
            median_interval_seconds=1,
            rotation_time=rotation_time,
        )
        for fingerprint, (end_offsets, rotation_time) in zip(fingerprints, end_offsets_and_rotation_times, strict=True)
    ]
    assert find_history_gaps(extents) == []


def test_rotation_time_applies_when_longer_file_has_same_last_record(write_file):
    paths = [
        write_file(make_rotation_name(IDLE_END_SECONDS), make_hourly_jobs(5, 24)),
        write_file("concatenated/history.1", make_daily_jobs(0, 1)),
        write_file("history", make_job_ending_at(IDLE_END_SECONDS), make_hourly_jobs(51, 70)),
    ]
    api.ingest(paths)
    assert get_status_periods() == []


def test_gaps_of_schedd_are_independent_of_path_and_host(write_file, monkeypatch):
    api.ingest(write_file("spool/history", make_daily_jobs(0, 1)))
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "another-container", "", "", "")))
    assert api.ingest(write_file("moved/history", make_daily_jobs(1, 2))).warnings == []
    assert len(api.ingest(write_file("elsewhere/history", make_daily_jobs(5, 6))).warnings) == 1
    assert get_status_periods() == [(48, 130)]


def test_gap_between_ingested_rotation_and_live_file_is_reported(write_file):
    path = write_file("history", make_daily_jobs(0, 1))
    api.ingest(path)
    path.rename(make_rotation_name(25 * HOUR))
    assert len(api.ingest(write_file("history", make_daily_jobs(10, 11))).warnings) == 1


def test_rotation_moved_to_archive_directory_leaves_no_gap(write_file, tmp_path):
    (tmp_path / "archive").mkdir()
    api.ingest([write_file("spool/history", make_daily_jobs(0, 1)), "archive"])
    write_file("spool/history", make_daily_jobs(0, 2)).rename(f"archive/{make_rotation_name(49 * HOUR)}")
    summary = api.ingest([write_file("spool/history", make_daily_jobs(2, 3)), "archive"])
    assert summary.warnings == []
    assert api.status().facts["jobs"] == 72
    assert get_status_periods() == []


def test_explicitly_specified_rotation_leaves_no_gap(write_file):
    path = write_file("history", make_hourly_jobs(0, 1))
    api.ingest(path)
    rotated_path = path.rename(make_rotation_name(6 * HOUR))
    assert api.ingest([rotated_path, write_file("history", make_hourly_jobs(5, 6))]).warnings == []


@pytest.mark.parametrize(
    "ads_text",
    [
        make_daily_jobs(0, 1),
        make_hourly_jobs(0, 12),
        make_daily_jobs(-1, 0),
        make_daily_jobs(30, 32),
        make_daily_jobs(0, 31, schedd="ap2"),
        make_daily_jobs(0, 31, banner=False),
        make_daily_jobs(0, 31, schedd="ap2")
        + make_hourly_jobs(23, 24, cluster=9000)
        + make_hourly_jobs(730, 731, cluster=9000),
    ],
    ids=["copy", "short copy", "older file", "newer file", "other schedd", "export", "foreign ads"],
)
def test_file_without_missing_history_does_not_close_gap(write_file, database_with_gap, ads_text):
    api.ingest(write_file("backup/history", ads_text))
    assert get_status_periods() == [(24, 730)]


def test_file_inside_gap_closes_only_its_own_period(write_file, database_with_gap):
    assert api.ingest(write_file("backup1/history", make_daily_jobs(10, 11))).warnings == []
    assert get_status_periods() == [(24, 250), (264, 730)]
    api.ingest(write_file("backup2/history", make_daily_jobs(1, 10)))
    assert get_status_periods() == [(264, 730)]


def test_files_in_any_order_give_same_gaps(write_file):
    paths = [write_file(f"{day}/history", make_daily_jobs(day, day + 1)) for day in (1, 4)]
    paths.append(write_file("short/history", make_hourly_jobs(24, 40)))
    for index, permutation in enumerate(itertools.permutations(paths)):
        for path in permutation:
            api.ingest(path, db=f"{index}.db")
        assert get_status_periods(db=f"{index}.db") == [(48, 106)]


def test_exports_and_per_job_files_extend_coverage_without_gap(write_file):
    api.ingest(write_file("history", make_daily_jobs(5, 6)))
    assert api.ingest(write_file("export", make_daily_jobs(0, 1, banner=False))).warnings == []
    per_job_path = write_file("jobs/history.5240.0", make_hourly_jobs(240, 241, banner=False)[:-1])
    assert api.ingest(per_job_path.parent).warnings == []
    assert get_status_periods("schedd") == [(10, 241)]
    assert get_status_periods() == []


@pytest.mark.parametrize("source_kind", [SourceKind.SCHEDD_QUERY, SourceKind.FILE])
def test_gap_among_first_ten_jobs_is_closed_by_complete_history(write_file, source_kind):
    save_query_extent(1, 2)
    save_query_extent(8, 9, 10)
    save_query_extent(10, 11, has_reached_cursor=True)
    assert get_status_periods() == [(2, 10)]
    if source_kind is SourceKind.FILE:
        api.ingest(write_file("history", make_hourly_jobs(0, 11)))
    else:
        save_query_extent(*range(1, 12))
    assert get_status_periods() == []


def test_response_that_starts_in_second_of_last_read_job_can_leave_gap():
    save_query_extent(1, 2)
    save_query_extent(2, 3, 4)
    assert get_status_periods() == [(2, 4)]
