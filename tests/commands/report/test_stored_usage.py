"""`report`, the pages, statements and `budget` include stored usage that lies outside the covered period."""

import pytest

from tests.support.ad_builders import DAY, HOUR, T0, make_epoch_ad, make_job_ad, make_running_ad
from tests.support.histories import get_report_hours, make_day_range
from userprio import api

CONFIG = "GROUP_NAMES = a b\nGROUP_QUOTA_a = 10\nGROUP_QUOTA_b = 10\n"
SITE = '[[rate]]\ncore_hour = 1\n[[award]]\ngroup = "a"\nslot_hours = 10000\n'
SHORT_JOB = make_job_ad(5001, start=T0 + 9 * DAY)
LATE_EPOCH = make_epoch_ad(9, start=T0 + 10 * DAY, seconds=120 * HOUR, cores=4)
LATE_QUEUE_AD = make_running_ad(9, start=T0 + 10 * DAY, seconds=120 * HOUR, cores=4)
FILES_AND_HOURS = {
    "before_first_record": ([SHORT_JOB + make_job_ad(5000, seconds=240 * HOUR, cores=8)], 1 + 240 * 8),
    "epoch_after_last_record": ([SHORT_JOB, LATE_EPOCH], 1 + 120 * 4),
    "epoch_before_first_record": ([SHORT_JOB, make_epoch_ad(9, seconds=5 * HOUR)], 1 + 5),
    "queue_after_last_record": ([SHORT_JOB, LATE_QUEUE_AD], 1 + 120 * 4),
    "only_epochs": ([LATE_EPOCH], 120 * 4),
    "only_queue": ([LATE_QUEUE_AD], 120 * 4),
    "only_export": (
        [make_job_ad(5001, start=T0 + 9 * DAY, banner=False) + make_job_ad(5000, seconds=240 * HOUR, banner=False)],
        1 + 240,
    ),
}


@pytest.fixture(params=FILES_AND_HOURS)
def expected_hours(request, ingest_ads, write_file):
    """Ingest one entry of `FILES_AND_HOURS`, and return its slot hours, which equal its cost."""
    file_texts, slot_hours = FILES_AND_HOURS[request.param]
    ingest_ads(config=CONFIG, pool_size=20, at=T0, site=write_file("site.toml", SITE))
    for file_text in file_texts:
        ingest_ads(file_text)
    return slot_hours


@pytest.mark.parametrize("period_options", [{}, {"period": "2026-03"}])
def test_usage_outside_covered_period_is_in_every_output(expected_hours, period_options):
    statement = api.statements(**period_options)["a"]
    daily_rows = api.report(group="a", every="day", **period_options).rows

    assert get_report_hours("a", "used", **period_options) == [expected_hours]
    assert sum(row["used_hours"] for row in daily_rows) == expected_hours
    assert statement.total.figures["cost"] == expected_hours
    assert sum(sum(layer.slot_hours) for layer in statement.series.layers) == expected_hours
    assert statement.burn_downs[0].budget_row["used"] == expected_hours
    assert api.budget(at=T0 + 20 * DAY).rows[0]["used"] == expected_hours


def test_quota_after_last_history_record_is_unknown_not_unused(ingest_ads):
    ingest_ads(SHORT_JOB, config=CONFIG, pool_size=20, at=T0)
    ingest_ads(LATE_EPOCH)

    assert get_report_hours("a", "used", "unused", "unknown", **make_day_range(10, 15)) == [120 * 4, 0, 120 * 6]
    assert get_report_hours("b", "used", "unused", "unknown", **make_day_range(10, 15)) == [0, 0, 120 * 10]
