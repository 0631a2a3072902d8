"""The metrics of `usage`, and the options that select, sort, scale and compare them."""

import csv
import io
from collections import defaultdict

import numpy as np
import pytest

from tests.support.ad_builders import (
    ABC_CONFIG,
    DAY,
    HOUR,
    T0,
    make_accountant_dump,
    make_job_ad,
    map_column_by_key,
    parse_utc_time,
)
from tests.support.frozen_databases import restore_frozen_database
from tests.support.simulation import simulate_pool
from tests.support.simulation.ground_truth import list_group_and_ancestors
from userprio import api

WAIT_METRIC_KEYS = ("wait_mean_hours", "wait_median_hours", "wait_p90_hours")


def compute_total(metric_key, **options):
    return api.usage(**options).facts["total"][metric_key]


@pytest.fixture(params=range(2))
def pool(request, ingest_ads):
    """An ingested simulated pool. It has epoch ads and no restarts, so its ads describe every run exactly."""
    pool = simulate_pool(request.param, days=6, jobs_per_day=70, pool_size=40, restart_count=0, failed_share=0.25)
    log_texts = [
        log.get_text() for schedd in pool.schedds for log in (pool.get_history(schedd), pool.get_epoch_history(schedd))
    ]
    ingest_ads(*log_texts, config=pool.config)
    return pool


def test_waits_by_subtree_and_day_match_simulation(pool):
    expected_waits = defaultdict(list)
    for job in (job for job in pool.jobs if job.runs):
        for group in list_group_and_ancestors(job.runs[0].group):
            expected_waits[job.runs[0].start // DAY * DAY, group].append(job.wait_seconds / HOUR)
    assert max(map(max, expected_waits.values())) > 1
    for row in api.usage(every="day").rows:
        wait_hours = expected_waits.pop((row["start"].timestamp() // DAY * DAY, row["group"]), None)
        expected_statistics = [np.mean(wait_hours), *np.percentile(wait_hours, [50, 90])] if wait_hours else [None] * 3
        assert [row[f"subtree_{key}"] for key in WAIT_METRIC_KEYS] == pytest.approx(expected_statistics)
    assert expected_waits == {}
    assert map_column_by_key(api.jobs().rows, "job", "wait_hours") == {
        job.id: job.wait_seconds / HOUR if job.runs else None for job in pool.jobs
    }


def test_failed_hours_and_memory_efficiency_match_simulation(pool):
    start_time, end_time = pool.start + DAY + 1234, pool.start + 4 * DAY + 567
    expected_totals = defaultdict(lambda: np.zeros(4))
    runs = [(job, run) for job in pool.jobs for run in job.runs]
    for job, run in runs:
        is_failed, peak_memory_mb = job.outcome == "failed", job.peak_memory_mb or 0
        weights = np.array([1, is_failed * run.weight, peak_memory_mb, run.memory_mb * bool(peak_memory_mb)])
        expected_totals[run.submitter] += weights * run.compute_overlap_seconds(start_time, end_time) / HOUR
    rows = api.usage(by="submitter", since=start_time, until=end_time).rows
    assert len(rows) > 8
    for row in rows:
        wall_hours, failed_slot_hours, peak_mb_hours, allocated_mb_hours = expected_totals[row["submitter"]]
        assert row["wall_hours"] == pytest.approx(wall_hours, abs=1e-4)
        assert row["failed_slot_hours"] == pytest.approx(failed_slot_hours, abs=1e-4)
        assert row["memory_efficiency"] == pytest.approx(peak_mb_hours / allocated_mb_hours, rel=1e-4)
    assert map_column_by_key(api.jobs().rows, "job", "status") == {job.id: job.outcome for job in pool.jobs}


def test_memory_efficiency_is_time_weighted_and_excludes_jobs_without_peak(ingest_ads):
    ingest_ads(
        make_job_ad(1, seconds=3 * HOUR, RequestMemory=500, MemoryProvisioned=1000, ResidentSetSize=500 * 1024),
        make_job_ad(2, RequestMemory=2000, ResidentSetSize=100 * 1024),
        make_job_ad(3, RequestMemory=5000),
    )
    assert compute_total("memory_efficiency") == pytest.approx((3 * 500 + 100) / (3 * 1000 + 2000))
    assert "memory efficiency for 50%" in " ".join(api.usage().notes)


def test_group_rows_have_share_parent_and_depth(ingest_ads):
    ingest_ads(
        make_job_ad(1, "a.u"), make_job_ad(2, "a.b.u", cores=3), make_job_ad(3, None, cores=4), config=ABC_CONFIG
    )
    rows = {row["group"]: (row["share"], row["subtree_share"], row["parent"], row["depth"]) for row in api.usage().rows}
    assert rows == {
        "<none>": (0.5, 1, None, 0),
        "a": (1 / 8, 0.5, "<none>", 1),
        "a.b": (3 / 8, 3 / 8, "a", 2),
        "a.c": (0, 0, "a", 2),
    }


def test_top_with_sort_and_columns_returns_selected_rows_and_metrics(ingest_ads):
    wait_hours_by_user = {"ann": 1, "bob": 5, "cy": 3}
    ingest_ads(
        *(
            make_job_ad(wait_hours, f"a.{user}", cores=9 - wait_hours, QDate=T0 - wait_hours * HOUR)
            for user, wait_hours in wait_hours_by_user.items()
        )
    )
    rows = api.usage(by="user", sort="wait_mean_hours", top=1, columns="wait_mean_hours, jobs").rows
    assert [(row["user"], row["wait_mean_hours"], row["jobs"]) for row in rows] == [("bob@x", 5, 1), ("(other)", 2, 2)]
    assert set(rows[0]) == {"user", "start", "end", "wait_mean_hours", "jobs"}


def test_user_filter_accepts_several_names_with_optional_domain(ingest_ads):
    ingest_ads(
        make_job_ad(1, "a.ann"),
        make_job_ad(2, "a.b.ann", cores=2, User='"alice@y"'),
        make_job_ad(3, "a.bob", cores=4),
        config=ABC_CONFIG,
    )
    user_arguments = ("ann", "ann@y", ["ann@x", "bob"])
    assert [compute_total("slot_hours", user=user) for user in user_arguments] == [3, 2, 5]


def test_scale_multiplies_hours_and_warns_of_missing_factor(ingest_ads):
    ingest_ads(make_job_ad(1, cores=2, Speed=1.5), make_job_ad(2, Speed=10), make_job_ad(3, cores=4), keep="Speed")
    scaled_report = api.usage(scale="Speed")
    assert [scaled_report.facts["total"][key] for key in ("jobs", "slot_hours", "wall_hours")] == [3, 13, 11.5]
    for warnings in (scaled_report.warnings, api.jobs("3", scale="Speed").warnings):
        assert warnings[0].startswith("4 slot hours count as 0")
    assert compute_total("slot_hours", scale="(Speed) ?: 1") == 17


def test_hourly_rows_on_daylight_saving_end_day_include_repeated_hour(ingest_ads):
    ingest_ads(make_job_ad(1, start=parse_utc_time("2026-10-24T12:00"), seconds=2 * DAY))
    rows = api.usage(by="user", period="2026-10-25", every="hour", tz="Europe/Berlin").rows
    assert [row["slot_hours"] for row in rows] == [1] * 25


@pytest.mark.parametrize(
    ("period_options", "current_hours", "previous_hours"),
    [
        ({"period": "2026-03"}, 743, 672),
        ({"period": "2026q2"}, 91 * 24, 90 * 24 - 1),
        ({"period": "2026-03-30"}, 24, 23),
        ({"since": "2026-03-15", "until": "2026-05-15"}, 61 * 24 - 1, 59 * 24),
        ({"since": "2026-03-30", "until": "2026-04-02"}, 72, 71),
        ({"since": "2026-03-10T06:00", "until": "2026-03-10T08:30"}, 2.5, 2.5),
    ],
)
def test_compare_uses_previous_calendar_period(ingest_ads, period_options, current_hours, previous_hours):
    ingest_ads(make_job_ad(1, start=parse_utc_time("2025-12-01T00:00"), seconds=250 * DAY))
    [row] = api.usage(by="user", compare="previous", tz="Europe/Berlin", **period_options).rows
    assert [row[f"{prefix}slot_hours"] for prefix in ("", "before_", "change_")] == [
        current_hours,
        previous_hours,
        current_hours - previous_hours,
    ]


def test_compare_includes_inactive_users_and_is_unknown_before_first_job(ingest_ads):
    ingest_ads(make_job_ad(1, "a.ann", T0 - 28 * DAY), make_job_ad(2, "a.bob", cores=2))
    march_rows = api.usage(by="user", period="2026-03", compare="previous").rows
    assert map_column_by_key(march_rows, "user", "change_slot_hours") == {"bob@x": 2, "ann@x": -1}
    february_report = api.usage(by="user", period="2026-02", compare="previous")
    assert map_column_by_key(february_report.rows, "user", "before_slot_hours") == {"ann@x": None}
    assert "Nothing is stored of January 2026 to compare with." in february_report.notes


def test_source_both_compares_jobs_and_accountant_between_snapshots(ingest_ads, run_cli):
    ingest_ads(make_job_ad(1, seconds=10 * HOUR, cores=10), config=ABC_CONFIG)
    for hour, usage_hours, begin_usage_time in ((1, 100, T0), (4, 130, T0), (6, 5, T0 + 5 * HOUR)):
        ingest_ads(make_accountant_dump(T0 + hour * HOUR, {"a.u@x": (usage_hours, begin_usage_time)}))
    report = api.usage(source="both", by="submitter", period="2026-03")
    keys = ("slot_hours", "accountant_hours", "difference_hours", "resets")
    assert [[row[key] for key in keys] for row in report.rows] == [[50, 35, -15, 1]]
    assert "reset for a.u@x by 2026-03-01 06:00" in " ".join(report.notes)
    assert run_cli("usage", "--source", "both").out.splitlines()[-3].split() == ["a", "50.00", "35.00", "-15.00", "1"]


def test_metrics_missing_from_upgraded_database_are_blank_with_rescan_note(run_cli):
    restore_frozen_database("0001-runs")
    api.ingest(rebuild=True)
    filter_options = {"user": "plain"}
    assert [
        compute_total(key, **filter_options) for key in (*WAIT_METRIC_KEYS, "failed_slot_hours", "memory_efficiency")
    ] == [None] * 5
    assert {(row["status"], row["wait_hours"], row["exit_code"]) for row in api.jobs(**filter_options).rows} == {
        (None,) * 3
    }
    for command in (["usage"], ["usage", "--columns", "wait_p90_hours"], ["jobs"]):
        assert "ingest --rescan" in " ".join(run_cli(*command, "--user", "plain").out.split())
    assert "--rescan" not in run_cli("usage", "--columns", "slot_hours").out


@pytest.mark.parametrize(
    "arguments", ["", "--by user", "--by group --by user --compare previous", "--columns cost,jobs"]
)
def test_csv_and_json_have_same_columns_and_values(ingest_ads, run_cli, arguments):
    ingest_ads(make_job_ad(1), config=ABC_CONFIG)
    json_rows = run_cli("usage", *arguments.split(), "--format", "json").rows
    csv_rows = list(csv.DictReader(io.StringIO(run_cli("usage", *arguments.split(), "--format", "csv").out)))
    assert csv_rows == [{key: "" if value is None else str(value) for key, value in row.items()} for row in json_rows]


def test_to_pandas_without_rows_keeps_columns(ingest_ads):
    pytest.importorskip("pandas")
    ingest_ads(make_job_ad(1))
    for build_report in (api.usage, api.jobs):
        empty_dataframe = build_report(period=2020).to_pandas()
        assert len(empty_dataframe) == 0
        assert list(empty_dataframe.columns) == list(build_report().rows[0])


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--columns wait_median", "did you mean wait_median_hours"),
        ("--sort slot", "there is no column slot"),
        ("--user anne", "did you mean ann or a.ann?"),
        ("--user a.anne", "did you mean a.ann"),
        ("--scale Sped", "--keep Sped"),
        ("--compare next", "previous"),
        ("--source both --by owner", "--by owner requires --source jobs"),
        ("--source accountant --where true", "--where requires --source jobs"),
        ("--where a=", "--where: invalid ClassAd expression 'a='"),
        ("--by a=", "--by: invalid ClassAd expression 'a='"),
        ("--scale a=", "--scale: invalid ClassAd expression 'a='"),
        ("--every hour --since 1971 --until 2100", "the maximum is 200,000"),
    ],
)
def test_invalid_usage_option_exits_with_message(ingest_ads, run_cli, arguments, expected_message):
    ingest_ads(make_job_ad(1, "a.ann"), config=ABC_CONFIG)
    result = run_cli("usage", *arguments.split())
    assert expected_message in result.err
    assert result.code == 2


def test_api_with_invalid_source_raises_call_error():
    with pytest.raises(api.CallError, match="--source: invalid value 'history'"):
        api.usage(source="history")
