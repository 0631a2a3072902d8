"""`report` never counts missing data as unused quota. Group a has its jobs on ap1, and group b on ap2."""

import json
import time
from unittest import mock

import pytest

from tests.support.ad_builders import (
    DAY,
    HOUR,
    T0,
    make_accountant_dump,
    make_job_ad,
    make_running_ad,
    make_submitter_ad,
)
from tests.support.histories import (
    AB_CONFIG,
    get_report_hours,
    get_status_periods,
    make_daily_jobs,
    make_day_range,
    make_global_job_id,
    make_hourly_jobs,
)
from tests.support.simulation import simulate_pool
from tests.tools.coverage_years import UNRELIABLE_YEAR_SETTINGS, ingest_cron_runs, measure_gap_accuracy
from userprio import api
from userprio.condor.accountant_ads import parse_accountant_source
from userprio.condor.config.loader import build_negotiator_config
from userprio.condor.formats.detection import detect_ad_source
from userprio.condor.formats.input_files import open_input_file
from userprio.condor.pool.client import NegotiatorState

GROUP_B_OPTIONS = {"group": "b.u", "schedd": "ap2"}


@pytest.fixture
def history_ingester(write_file):
    """A function that ingests each of `texts` as a separate history file, with `config` and `pool_size`."""
    directory_numbers = iter(range(100))

    def ingest_histories(*texts, config=AB_CONFIG, pool_size=2):
        paths = [write_file(f"{next(directory_numbers)}/history", text) for text in texts]
        return api.ingest(paths, config=write_file("groups.conf", config), pool_size=pool_size, at=T0)

    return ingest_histories


def test_schedd_with_late_history_start_is_missing_before_it(history_ingester, switch_database):
    history_ingester(make_daily_jobs(0, 20), make_daily_jobs(15, 20, **GROUP_B_OPTIONS))
    assert get_report_hours("b", "covered", "unused", "unknown", **make_day_range(2, 12)) == [0, 0, 240]
    assert get_report_hours("a", "covered", "unused", "unknown", **make_day_range(2, 12)) == [240, 0, 0]
    assert get_report_hours(None, "covered", "unused", "unknown", **make_day_range(2, 12)) == [0, 0, 240]
    for report in api.report(**make_day_range(2, 12)), api.usage(**make_day_range(2, 12)):
        assert "ap2 is missing from 2026-03-03 to 2026-03-13" in report.notes[0]
        [warning] = report.warnings
        assert "ap2" in warning
        assert "[[schedd]]" in warning


def test_new_schedd_is_not_missing_before_its_first_job(history_ingester):
    history_ingester(make_daily_jobs(0, 20), make_daily_jobs(15, 20, **GROUP_B_OPTIONS, cluster=1 - 15 * 24))
    assert get_report_hours("b", "covered", "unused", **make_day_range(2, 12)) == [240, 240]
    assert api.report(**make_day_range(2, 12)).warnings == []


def test_schedd_with_reset_job_queue_is_not_treated_as_new(history_ingester):
    history_ingester(
        make_daily_jobs(0, 20),
        make_daily_jobs(15, 17, **GROUP_B_OPTIONS),
        make_daily_jobs(17, 20, **GROUP_B_OPTIONS, cluster=1 - 17 * 24),
    )
    assert get_report_hours("b", "covered", **make_day_range(2, 12)) == [0]


@pytest.mark.parametrize(("lag_hours", "expected_warning_count"), [(24, 0), (25, 1)])
def test_stale_schedd_has_a_note_and_after_one_day_a_warning(history_ingester, lag_hours, expected_warning_count):
    history_ingester(make_daily_jobs(0, 5), make_hourly_jobs(0, 120 - lag_hours, **GROUP_B_OPTIONS))
    report = api.report(since=T0 + DAY)
    assert "ap2 is missing" in report.notes[0]
    assert len(report.warnings) == expected_warning_count
    assert get_report_hours("b", "unused", "unknown", since=T0 + DAY) == [0, lag_hours]


def test_short_report_period_names_the_missing_schedd(history_ingester):
    history_ingester(make_daily_jobs(0, 5), make_daily_jobs(0, 2, **GROUP_B_OPTIONS))
    assert "ap2 is missing" in api.report(since=T0 + 3 * DAY, until=T0 + 3 * DAY + 30).notes[0]


def test_schedd_with_few_jobs_in_concatenated_histories_has_its_own_coverage(history_ingester):
    history_ingester(make_daily_jobs(0, 15) + make_hourly_jobs(0, 12, **GROUP_B_OPTIONS))
    assert get_report_hours("b", "unused", "unknown", **make_day_range(2, 12)) == [0, 240]


def test_isolated_ads_with_another_schedd_name_create_no_schedd(history_ingester):
    history_ingester(make_daily_jobs(0, 2) + make_hourly_jobs(47, 48, schedd="invented") + make_daily_jobs(2, 5))
    assert [schedd["name"] for schedd in api.status().facts["schedds"]] == ["ap1"]
    assert api.report().warnings == []


@pytest.mark.parametrize(
    "history",
    [
        make_job_ad(4000, start=T0 - 59 * DAY, seconds=59 * DAY, **make_global_job_id("ap1", 4000))
        + make_daily_jobs(0, 5, "b.u"),
        make_daily_jobs(0, 1, "b.u") + make_hourly_jobs(-1440, -1439, "b.u") + make_daily_jobs(1, 2, "b.u"),
        make_hourly_jobs(-480, -479, "b.u") + make_daily_jobs(0, 2, "b.u"),
    ],
    ids=["a long job ends first", "a late record", "a late first record"],
)
def test_early_record_does_not_extend_coverage_before_the_history(history_ingester, history):
    history_ingester(history)
    assert not any(row["unused_hours"] for row in api.report(period="2026-02").rows)


@pytest.mark.parametrize("completion_time", [int(time.time()) + 300 * DAY, 1000], ids=["future", "past"])
def test_outlier_completion_date_does_not_change_coverage(history_ingester, completion_time):
    never_started_attributes = {"JobStatus": 3, "NumJobStarts": 0, "JobStartDate": None, "JobCurrentStartDate": None}
    outlier_ad = make_job_ad(
        9000,
        start=T0 + 12 * HOUR,
        seconds=0,
        CompletionDate=completion_time,
        **never_started_attributes,
        **make_global_job_id("ap1", 9000),
    )
    history_ingester(make_daily_jobs(0, 1) + outlier_ad)
    assert get_report_hours("a", "entitled") == [24]
    assert "ap1 is covered only up to 2026-03-02" in " ".join(api.status(max_age="1h").warnings)
    assert "a gap" in history_ingester(make_daily_jobs(5, 6)).warnings[0]


def test_gap_extends_backward_by_the_job_duration(history_ingester):
    """Three-day jobs always fill the quota of 3, and one ends each day. Those of days 10 to 14 are lost."""

    def make_jobs_ending_in(start_day, end_day):
        return "".join(
            make_job_ad(500 + day, start=T0 + (day - 3) * DAY, seconds=3 * DAY) for day in range(start_day, end_day)
        )

    history_ingester(
        make_jobs_ending_in(-10, 10),
        make_jobs_ending_in(15, 30),
        config="GROUP_NAMES = a\nGROUP_QUOTA_a = 3\n",
        pool_size=3,
    )
    assert get_report_hours("a", "covered", "unused", "unknown", **make_day_range(5, 9)) == [24, 0, 24 + 48]


def test_report_with_a_gap_matches_usage(history_ingester):
    history_ingester(make_daily_jobs(0, 1), make_daily_jobs(10, 11), make_daily_jobs(0, 11, **GROUP_B_OPTIONS))
    assert get_report_hours("b", "used", "covered", **make_day_range(2, 8)) == [144, 144]
    for row in (rows := api.report().rows):
        balance = row["borrowed_hours"] - row["unused_hours"] - row["unknown_hours"]
        assert row["used_hours"] - row["entitled_hours"] == pytest.approx(balance)
    assert rows[0]["used_hours"] == api.usage().facts["total"]["slot_hours"] == 48 + 264
    assert api.report(group="a").rows[0]["share_of_quota"] == 1


@pytest.mark.parametrize(("ingest_delay_seconds", "is_missing"), [(5 * 60, False), (DAY, True)])
def test_future_part_of_a_period_is_not_reported_missing(history_ingester, ingest_delay_seconds, is_missing):
    history_ingester(make_daily_jobs(0, 2))
    with mock.patch("time.time", return_value=T0 + 2 * DAY + ingest_delay_seconds):
        notes = api.usage(**make_day_range(1, 20), tz="UTC").notes
        pages = [
            api.render_page(build_page(**make_day_range(1, 20), tz="UTC")) for build_page in (api.page, api.usage_page)
        ]
    for page in pages:
        assert "This period is not over" in page
        assert ("Records are missing" in page) == is_missing
    data_end_date, next_date = (time.strftime("%Y-%m-%d", time.gmtime(T0 + day * DAY)) for day in (2, 3))
    assert f"This period is not over: its figures reach to {data_end_date}." in notes
    expected_notes = (
        [f"This period is partly covered: ap1 is missing from {data_end_date} to {next_date}."] if is_missing else []
    )
    assert [note for note in notes if "missing" in note] == expected_notes


def test_report_without_slot_weights_matches_usage(history_ingester):
    history_ingester(make_daily_jobs(0, 2, cores=4), config=AB_CONFIG + "NEGOTIATOR_USE_SLOT_WEIGHTS = false\n")
    assert get_report_hours("a", "used") == [api.usage().facts["total"]["slot_hours"]] == [48]


def test_queue_extends_coverage_only_when_read_with_the_history(write_file):
    def write_queue(hour):
        return write_file(
            f"queue{hour}", make_running_ad(9000, start=T0, seconds=hour * HOUR, **make_global_job_id("ap1", 9000))
        )

    api.ingest(history_path := write_file("history", make_daily_jobs(0, 1)))
    assert "may still grow" in " ".join(api.usage(until=T0 + DAY).notes)
    api.ingest(write_queue(30))
    api.ingest(history_path)
    assert get_status_periods("schedd") == [(10, 24)]
    api.ingest([write_queue(40), history_path])
    assert get_status_periods("schedd") == [(10, 40)]
    assert "may still grow" not in " ".join(api.usage(until=T0 + DAY).notes)


@pytest.mark.parametrize("end_hour", [-1440, 39])
def test_finished_job_in_the_queue_does_not_extend_coverage(write_file, end_hour):
    api.ingest(write_file("history", make_daily_jobs(0, 1)))
    finished_ad = make_hourly_jobs(end_hour - 1, end_hour, banner=False, ServerTime=T0 + 40 * HOUR)
    api.ingest(
        write_file("queue", finished_ad, make_running_ad(9000, seconds=40 * HOUR, **make_global_job_id("ap1", 9000)))
    )
    assert get_status_periods("schedd") == [(10, 24)]
    assert api.status().facts["jobs"] == 25


def test_period_long_before_the_newest_record_has_no_notes(history_ingester):
    history_ingester(make_daily_jobs(0, 5))
    assert api.usage(**make_day_range(1, 4)).notes == []


def test_single_demand_sample_is_effective_for_one_hour(history_ingester, ingest_ads):
    history_ingester(make_daily_jobs(0, 10))
    assert get_report_hours("b", "starved", "demand_known") == [None, 0]
    ingest_ads(make_submitter_ad("b.u@x", T0 + DAY, idle_slots=4, running_slots=0))
    assert get_report_hours("b", "starved", "demand_known") == [1, 1]


def test_demand_sample_just_before_the_period_is_effective_in_it(history_ingester, ingest_ads):
    history_ingester(make_daily_jobs(0, 10))
    ingest_ads(make_submitter_ad("b.u@x", T0 + 2 * DAY - 900, idle_slots=4, running_slots=0))
    assert get_report_hours("b", "starved", "demand_known", **make_day_range(2, 3)) == [0.75, 0.75]


def test_unknown_demand_is_blank_in_every_format(history_ingester, run_cli):
    history_ingester(make_daily_jobs(0, 2))
    assert json.loads(run_cli("report", "--format", "json").out)["rows"][0]["starved_hours"] is None
    header_row, first_row = (line.split(",") for line in run_cli("report", "--format", "csv").out.splitlines()[:2])
    assert first_row[header_row.index("starved_hours")] == ""
    assert "nan" not in run_cli("report").out.lower()


def test_setaccum_edit_is_not_counted_as_usage(ingest_ads, write_file):
    """The counter reads 100 hours, then 103, is set to 500, and then reads 502."""

    def make_dump(hour, used_hours):
        return make_accountant_dump(T0 + hour * HOUR, {"a.u@x": (used_hours, T0 - DAY)})

    def make_negotiator_state(hour, used_hours):
        with open_input_file(str(write_file("state", make_dump(hour, used_hours)))) as stream:
            return NegotiatorState(
                next(iter(parse_accountant_source(detect_ad_source(stream, "state"), 0))),
                build_negotiator_config({}),
                [],
            )

    ingest_ads(make_dump(0, 100))
    pool_client = mock.Mock(
        **{"fetch_negotiator_state.side_effect": [make_negotiator_state(1, 103), make_negotiator_state(1, 500)]}
    )
    with (
        mock.patch("userprio.commands.priorities.edits.PoolClient", return_value=pool_client),
        mock.patch("time.time", return_value=T0 + HOUR),
    ):
        api.edit("setaccum", "a.u@x", 500 * HOUR)
    ingest_ads(make_dump(2, 502))
    assert api.usage(source="accountant").facts["total"]["slot_hours"] == 3 + 2


def test_usage_above_the_pool_size_warns(history_ingester):
    history_ingester(make_daily_jobs(0, 2, cores=10), pool_size=5)
    assert "240 slot hours more than the pool had" in api.report().warnings[0]


def test_reports_support_over_100000_group_configurations(history_ingester, ingest_ads):
    group_names_line = f"GROUP_NAMES = {' '.join(f'g{group_index}' for group_index in range(10_000))}\n"
    history_ingester(make_daily_jobs(0, 11, "g0.u"), config=group_names_line + "GROUP_QUOTA_g0 = 1\n", pool_size=100)
    for day in range(1, 11):
        ingest_ads(config=group_names_line + f"GROUP_QUOTA_g0 = {day + 1}\n", at=T0 + day * DAY)
    assert api.usage(group="g0").facts["total"]["slot_hours"] == 264
    assert get_report_hours("g0", "entitled") == [24 * sum(range(1, 12))]


def test_simulated_outages_and_late_records_give_gaps_for_exactly_the_lost_jobs(tmp_path):
    """`python -m tests.tools.coverage_years` runs the same check on twenty simulated years."""
    pool = simulate_pool(3, **UNRELIABLE_YEAR_SETTINGS | {"days": 150, "max_rotations": 1, "max_outage_factor": 2.5})
    counts, unused_excess_fraction = measure_gap_accuracy(pool, ingest_cron_runs(pool, tmp_path))
    assert counts["lost_in_gap_count"] == counts["lost_record_count"] > 100
    assert counts["false_gap_count"] == 0
    assert unused_excess_fraction <= 0.02


def test_demand_samples_under_two_negotiator_names_count_once(history_ingester, ingest_ads):
    """Group b, with a quota of 1, is starved until hour 0.5, uses a slot until 0.75, then is starved for 1 hour."""
    history_ingester(make_daily_jobs(0, 10))
    ingest_ads(make_submitter_ad("b.u@x", T0 + DAY, idle_slots=4, running_slots=0))
    ingest_ads(make_submitter_ad("b.u@x", T0 + DAY + 2700, idle_slots=4, running_slots=0))
    ingest_ads(make_submitter_ad("b.u@x", T0 + DAY + 1800, idle_slots=0, running_slots=1), name="cm")
    assert get_report_hours("b", "starved", "demand_known") == [1.5, 1.75]
