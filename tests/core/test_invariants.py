"""Properties that hold for any set of job records, checked on random jobs."""

import itertools
import json
import random
import re
from typing import NamedTuple

import pytest

from tests.support.ad_builders import ABC_CONFIG, DAY, HOUR, make_epoch_ad, make_job_ad, make_running_ad, parse_utc_time
from userprio import api

START_TIME = parse_utc_time("2026-03-25T00:00")  # The next ten days include a DST change in Europe and a month's end.
JOB_COUNT = 25
INPUT_FORMATS = ("history", "long", "json", "jsonl", "xml")
XML_TAGS_BY_TYPE = frozendict({str: "s", int: "i", float: "r"})


class RandomJob(NamedTuple):
    intermediate_ads: list[str]
    """A random subset of the job's queue, epoch and duplicate history ads."""
    history_ad: str
    slot_seconds: int


def make_random_job(rng, cluster_id):
    """Return a job of one to three runs, each with a random submitter, core count and duration."""
    start_time = START_TIME + rng.randrange(9 * DAY)
    job_attributes = {"ProjectName": f'"p{cluster_id % 3}"', "JobStartDate": start_time}
    ads, wall_seconds, slot_seconds = [], 0, 0
    for run_number in range(1, rng.choice([1, 1, 2, 3]) + 1):
        group = rng.choice(["a.u", "a.b.v", "a.c.w", None])
        core_count = rng.choice([1, 3])
        run_seconds = rng.randrange(1, DAY)
        run_attributes = job_attributes | {
            "RemoteWallClockTime": wall_seconds,
            "CumulativeSlotTime": slot_seconds,
            "NumShadowStarts": run_number,
        }
        elapsed_seconds, epoch_seconds = rng.randrange(run_seconds), run_seconds + rng.randrange(2)
        ads.append(make_running_ad(cluster_id, group, start_time, elapsed_seconds, core_count, **run_attributes))
        ads.append(
            make_epoch_ad(cluster_id, group, start_time, epoch_seconds, core_count, run_number, **run_attributes)
        )
        wall_seconds += run_seconds
        slot_seconds += run_seconds * core_count
        history_attributes = run_attributes | {
            "RemoteWallClockTime": wall_seconds,
            "CumulativeSlotTime": slot_seconds,
            "CumulativeRemoteUserCpu": wall_seconds,
            "MemoryProvisioned": 1000,
        }
        history_ad = make_job_ad(cluster_id, group, start_time, run_seconds, core_count, **history_attributes)
        if rng.random() < 0.1:  # After a schedd crash, a job can have several history ads.
            ads.append(history_ad)
        start_time += run_seconds + rng.randrange(2, HOUR)
    return RandomJob([ad for ad in ads if rng.random() < 0.6], history_ad, slot_seconds)


def make_random_ads(seed, unfinished_job_count=0):
    """Return the ads of `JOB_COUNT` random jobs, and their total slot seconds."""
    rng = random.Random(seed)
    jobs = [make_random_job(rng, cluster_id) for cluster_id in range(JOB_COUNT)]
    intermediate_ads = [ad for job in jobs for ad in job.intermediate_ads]
    history_ads = [job.history_ad for job in jobs[unfinished_job_count:]]
    return intermediate_ads + history_ads, sum(job.slot_seconds for job in jobs)


def parse_literal_ad(ad_body):
    assignments = (line.partition(" = ") for line in ad_body.split("\n"))
    return {name: json.loads(literal) for name, _, literal in assignments}


def format_xml_ad(attributes):
    elements = []
    for name, value in attributes.items():
        tag = XML_TAGS_BY_TYPE[type(value)]
        elements.append(f'<a n="{name}"><{tag}>{value}</{tag}></a>\n')
    return f"<c>\n{''.join(elements)}</c>\n"


def format_ads(input_format, ads):
    """Return the text of a file in `input_format` that contains `ads`."""
    ad_bodies = [re.sub(r"(?m)^\*\*\*.*\n", "", ad).strip() for ad in ads]
    parsed_ads = [parse_literal_ad(ad_body) for ad_body in ad_bodies]
    return {
        "history": "".join(ad if "***" in ad else ad[:-1] + "***\n" for ad in ads),
        "long": "".join(f"{ad_body}\n\n" for ad_body in ad_bodies),
        "json": json.dumps(parsed_ads, indent=1),
        "jsonl": "\n".join(map(json.dumps, parsed_ads)),
        "xml": f"<classads>\n{''.join(map(format_xml_ad, parsed_ads))}</classads>\n",
    }[input_format]


def collect_reports():
    """Return the rows of several reports.

    Coverage depends on how the ads are split into files, so the columns of `report` that depend on it are omitted.
    """
    quota_rows = api.report(every="day", since=START_TIME + 4 * DAY, until=START_TIME + 7 * DAY).rows
    quota_columns = ("group", "start", "entitled_hours", "used_hours", "borrowed_hours")
    return [
        api.usage(by=["submitter", "ProjectName"], every="day", tz="Asia/Kolkata").rows,
        api.usage(every="day").rows,
        [{column: row[column] for column in quota_columns} for row in quota_rows],
        *(api.table(at=timestamp).rows for timestamp in (None, START_TIME + 5 * DAY + 77)),
    ]


def add_float_tolerance(reports):
    """Return `reports` with a tolerance on the columns that are floating-point sums. All others must match exactly."""
    float_columns = ("Priority", "used_hours", "borrowed_hours")
    return [
        [
            row | {column: pytest.approx(row[column], rel=1e-9) for column in float_columns if column in row}
            for row in rows
        ]
        for rows in reports
    ]


def sum_metrics(rows):
    metrics = ("jobs", "slot_hours", "core_hours", "wasted_slot_hours")
    return {metric: sum(row[metric] or 0 for row in rows) for metric in metrics}


@pytest.mark.parametrize("seed", range(5))
def test_reports_do_not_depend_on_ad_order_duplicates_format_or_file_split(ingest_ads, switch_database, seed):
    ads, _ = make_random_ads(seed, unfinished_job_count=8)
    ingest_ads(format_ads("history", ads), config=ABC_CONFIG, pool_size=10)
    expected_reports = collect_reports()

    switch_database()
    ingest_ads(config=ABC_CONFIG, pool_size=10)
    rng = random.Random(seed)
    shuffled_ads = rng.sample(ads * 2, 2 * len(ads))
    split_indices = sorted(rng.sample(range(1, len(shuffled_ads)), 20))
    for start_index, end_index in itertools.pairwise([0, *split_indices, len(shuffled_ads)]):
        summary = ingest_ads(format_ads(rng.choice(INPUT_FORMATS), shuffled_ads[start_index:end_index]))
        assert summary.skipped == 0
        assert summary.doubtful == 0
    incremental_reports = collect_reports()
    assert incremental_reports == add_float_tolerance(expected_reports)

    api.ingest(rebuild=True)
    assert collect_reports() == add_float_tolerance(incremental_reports)


@pytest.mark.parametrize("zone_name", ["UTC", "Europe/Berlin", "Asia/Kolkata", "Australia/Lord_Howe"])
@pytest.mark.parametrize("seed", range(2))
def test_totals_are_equal_for_every_interval_and_grouping(ingest_ads, seed, zone_name):
    ads, slot_seconds = make_random_ads(seed)
    ingest_ads(format_ads("history", ads), config=ABC_CONFIG, pool_size=10)

    expected_totals = sum_metrics(api.usage().rows)
    assert expected_totals["jobs"] == JOB_COUNT
    assert expected_totals["slot_hours"] == pytest.approx(slot_seconds / HOUR, rel=1e-12)

    keys = ("submitter", "user", "owner", "schedd", "ProjectName", ["group", "ProjectName"])
    groupings = [*({"by": key} for key in keys), {"depth": 0}, {"depth": 1}, {"top": 1}, {"by": "user", "top": 2}]
    for grouping, interval_unit in itertools.product(groupings, (None, "day", "month", "year")):
        rows = api.usage(every=interval_unit, tz=zone_name, **grouping).rows
        assert sum_metrics(rows) == pytest.approx(expected_totals, rel=1e-12)

    march_daily_rows = [row for row in api.usage(every="day", tz=zone_name).rows if row["start"].month == 3]
    march_totals = sum_metrics(api.usage(period="2026-03", tz=zone_name).rows)
    assert sum_metrics(march_daily_rows) == pytest.approx(march_totals, rel=1e-12)

    for row in api.report(every="day", tz=zone_name).rows:
        assert row["used_hours"] - row["entitled_hours"] == pytest.approx(
            row["borrowed_hours"] - row["unused_hours"] - row["unknown_hours"]
        )
