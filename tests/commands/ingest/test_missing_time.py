"""The time between exports, before a queue dump and after a rotation: when it is covered, and when it is missing."""

import itertools
from datetime import UTC, datetime

import pytest

from tests.support.ad_builders import HOUR, T0, make_running_ad
from tests.support.histories import get_status_periods, make_daily_jobs, make_global_job_id, make_hourly_jobs
from userprio import api
from userprio.store import schema
from userprio.store.database import open_reader, open_writer
from userprio.store.ingest_state import load_source_extents


def make_export(*hour_ranges):
    """Return an export with a job of one hour for each hour of `hour_ranges`, newest range first."""
    return "".join(make_hourly_jobs(*hour_range, banner=False) for hour_range in reversed(hour_ranges))


def get_inner_missing_periods(**options):
    """Return the missing periods except that before the tenth record."""
    return [period for period in get_status_periods("missing", **options) if period[0] > 0]


def make_queue_dump(hour):
    return make_running_ad(9000, start=T0 + (hour - 1) * HOUR, **make_global_job_id("ap1", 9000))


def write_rotation(write_file, name_hour, ads_text):
    return write_file(f"history.{datetime.fromtimestamp(T0 + name_hour * HOUR, UTC):%Y%m%dT%H%M%S}", ads_text)


@pytest.mark.parametrize(
    ("first_ranges", "second_ranges", "expected_periods"),
    [
        ([(0, 24)], [(24, 48)], []),
        ([(0, 24)], [(12, 48)], []),
        ([(0, 24)], [(25, 48)], [(23, 26)]),
        ([(0, 12), (20, 24)], [(32, 48)], []),
        ([(0, 24)], [(32, 44), (52, 60)], []),
        ([(0, 12), (20, 24)], [(33, 44), (52, 60)], [(23, 34)]),
    ],
)
def test_time_between_exports_is_missing_if_longer_than_pauses_within(
    write_file, first_ranges, second_ranges, expected_periods
):
    api.ingest([write_file("first", make_export(*first_ranges)), write_file("second", make_export(*second_ranges))])
    assert get_inner_missing_periods() == expected_periods


@pytest.mark.parametrize("is_merged", [False, True])
def test_exports_in_any_order_give_same_missing_time(write_file, is_merged):
    paths = [write_file(f"export{hour}", make_export((hour, hour + 24))) for hour in (0, 24, 96)]
    if is_merged:
        for path in paths:
            api.ingest(path, db=f"{path}.db")
        paths = [f"{path}.db" for path in paths]
    for index, permutation in enumerate(itertools.permutations(paths)):
        for path in permutation:
            api.ingest(path, db=f"{index}.db")
        assert get_inner_missing_periods(db=f"{index}.db") == [(47, 97)]


def test_overlapping_exports_with_equal_pauses_share_one_extent(write_file, switch_database):
    for start_hour in (0, 12, 24, 12):
        api.ingest(write_file("export", make_export((start_hour, start_hour + 24))))
    with open_reader(None) as connection:
        assert len(load_source_extents(connection)) == 1
    assert get_status_periods("schedd")[0][1] == 48


def test_time_between_export_and_history_file_is_missing(write_file):
    api.ingest([write_file("export", make_export((0, 24))), write_file("history", make_daily_jobs(4, 5))])
    assert get_inner_missing_periods() == [(23, 97)]


def test_per_job_files_of_separate_runs_are_one_export(write_file):
    for hour in (*range(12), 200):
        api.ingest(write_file(f"jobs/history.{5000 + hour}.0", make_export((hour, hour + 1))[:-1]).parent)
    assert get_inner_missing_periods() == []


@pytest.mark.parametrize(
    ("history_text", "dump_hour", "expected_end_hour"),
    [
        (make_hourly_jobs(0, 100), 124, 124),
        (make_hourly_jobs(0, 100), 125, 100),
        (make_hourly_jobs(0, 20) + make_hourly_jobs(69, 100), 150, 150),
        (make_hourly_jobs(0, 20) + make_hourly_jobs(69, 100), 151, 100),
        (make_hourly_jobs(0, 2) + make_hourly_jobs(51, 100), 150, 150),
    ],
    ids=["a day", "over a day", "longest pause", "over longest pause", "pause among leading records"],
)
def test_queue_dump_extends_history_within_day_or_longest_pause(write_file, history_text, dump_hour, expected_end_hour):
    api.ingest([write_file("history", history_text), write_file("queue", make_queue_dump(dump_hour))])
    assert get_status_periods("schedd")[0][1] == expected_end_hour


def test_gap_is_no_pause_for_queue_dump(write_file):
    old_path, live_path = (
        write_file("old/history", make_daily_jobs(0, 1)),
        write_file("history", make_daily_jobs(9, 10)),
    )
    api.ingest([old_path, live_path, write_file("queue", make_queue_dump(300))])
    assert get_status_periods("schedd")[0][1] == 240


@pytest.mark.parametrize("run_order", [(0, 1), (1, 0)])
def test_queue_dump_extends_history_of_other_run_in_any_order(write_file, switch_database, run_order):
    paths_by_run = [
        [write_file("old/history", make_daily_jobs(0, 1)), write_file("queue", make_queue_dump(100))],
        [write_file("new/history", make_daily_jobs(0, 4))],
    ]
    for run_index in run_order:
        api.ingest(paths_by_run[run_index])
    assert get_status_periods("schedd")[0][1] == 100


@pytest.mark.parametrize(
    ("local_zone", "tz", "expected_gaps"),
    [("Asia/Tokyo", None, []), ("UTC", "Asia/Tokyo", []), ("UTC", None, [(24, 59)])],
)
def test_rotation_name_is_matched_with_offset_of_ingest(write_file, set_time_zone, local_zone, tz, expected_gaps):
    write_rotation(write_file, 50 + 9, make_daily_jobs(0, 1))
    set_time_zone(local_zone)
    api.ingest(write_file("history", make_hourly_jobs(49, 70)), tz=tz)
    set_time_zone("America/Chicago")
    assert get_status_periods() == expected_gaps


@pytest.mark.parametrize(("last_start_hour", "expected_gaps"), [(149, []), (161, [(120, 171)])])
def test_rotation_name_is_matched_with_offset_of_neighbor(write_file, last_start_hour, expected_gaps):
    for start_hour, end_hour, rotation_hour in (0, 24, 50), (49, 70, 100), (99, 120, 150):
        write_rotation(write_file, rotation_hour + 9, make_hourly_jobs(start_hour, end_hour))
    api.ingest(write_file("history", make_hourly_jobs(last_start_hour, 180)))
    assert get_status_periods() == expected_gaps


def test_slightly_late_record_after_idle_period_leaves_no_gap_if_offset_is_confirmed(write_file):
    write_rotation(write_file, 25, make_hourly_jobs(0, 24))
    write_rotation(write_file, 100.1, make_hourly_jobs(24, 48))
    api.ingest(write_file("history", make_hourly_jobs(99, 120)))
    assert get_status_periods() == []


def test_rotation_without_stored_offset_matches_any_offset_after_rescan(write_file):
    """An upgraded database has such rotations."""
    write_rotation(write_file, 50 + 9, make_daily_jobs(0, 1))
    api.ingest(write_file("history", make_hourly_jobs(49, 70)))
    with open_writer(None) as connection:
        connection.execute(schema.source_extents.update().values(rotation_utc_offsets=""))
        connection.commit()
    api.ingest("history", rescan=True)
    assert get_status_periods() == []
