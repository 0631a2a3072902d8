"""Costs: rates, the fiscal year, and rounding for display."""

import re
from collections import Counter

import pytest

from tests.support.ad_builders import ABC_CONFIG, DAY, HOUR, T0, make_job_ad, map_column_by_key, parse_utc_time
from tests.support.simulation import simulate_pool
from userprio import api
from userprio.commands.usage.counters import render_usage_counters
from userprio.core.report import TextLayout
from userprio.output.tables import render_markdown

BERLIN_ZONE = "Europe/Berlin"
RATE_CHANGE_TEMPLATE = "[[rate]]\nuntil = {0}\ncore_hour = 0.1\n[[rate]]\nsince = {0}\ncore_hour = 0.25\n"


def assert_all_cost_totals_equal(expected_cost, **options):
    """Check the total of `usage`, and the total and the row sum of both `jobs` and `jobs --runs`."""
    assert api.usage(**options).facts["total"]["cost"] == pytest.approx(expected_cost)
    for should_list_runs in (False, True):
        report = api.jobs(runs=should_list_runs, **options)
        assert report.facts["total"]["cost"] == pytest.approx(expected_cost)
        row_costs = [row["cost"] for row in report.rows if row["cost"] is not None]
        assert (sum(row_costs) if row_costs else None) == pytest.approx(expected_cost)


def test_cost_sums_each_price_times_its_resource(ingest_ads, store_site_file, switch_database):
    slot_weight_attributes = {
        "MachineAttrSlotWeight0": 6,
        "CumulativeSlotTime": 60.0 * HOUR,
        "CommittedSlotTime": 60.0 * HOUR,
    }
    ingest_ads(make_job_ad(1, seconds=10 * HOUR, cores=4, RequestGPUs=2, RequestMemory=8192, **slot_weight_attributes))
    store_site_file("[[rate]]\nslot_hour = 0.01\ncore_hour = 1\ngpu_hour = 100\ngb_hour = 1000\n")
    assert_all_cost_totals_equal(0.01 * 60 + 40 + 100 * 20 + 1000 * 80)
    store_site_file("[[rate]]\ngpu_hour = 0.6\n")
    assert_all_cost_totals_equal(12)
    assert_all_cost_totals_equal(12, scale="3")


def test_cost_of_removed_job_follows_bill_waste(ingest_ads, store_site_file):
    ingest_ads(
        make_job_ad(1, seconds=10 * HOUR, cores=2), make_job_ad(2, seconds=5 * HOUR, JobStatus=3, CommittedSlotTime=0)
    )
    store_site_file("[[rate]]\ncore_hour = 1\n")
    assert_all_cost_totals_equal(25)
    store_site_file("[[rate]]\ncore_hour = 1\nbill_waste = false\n")
    assert_all_cost_totals_equal(20)


def test_cost_of_job_spanning_rate_change_is_split_at_site_midnight(ingest_ads, store_site_file, switch_database):
    ingest_ads(make_job_ad(1, start=parse_utc_time("2026-03-09T20:00"), seconds=10 * HOUR, cores=2))
    expected_cost_by_zone = {
        "UTC": 8 * 0.1 + 12 * 0.25,
        BERLIN_ZONE: 6 * 0.1 + 14 * 0.25,
        "Asia/Kolkata": 20 * 0.25,
        "America/St_Johns": 13 * 0.1 + 7 * 0.25,
    }
    for zone_name, expected_cost in expected_cost_by_zone.items():
        store_site_file(f'timezone = "{zone_name}"\n', RATE_CHANGE_TEMPLATE.format("2026-03-10"))
        assert_all_cost_totals_equal(expected_cost)


def test_cost_of_daylight_saving_start_day_covers_23_hours(ingest_ads, store_site_file):
    ingest_ads(make_job_ad(1, start=parse_utc_time("2026-03-27T00:00"), seconds=5 * DAY))
    store_site_file(f'timezone = "{BERLIN_ZONE}"\n', RATE_CHANGE_TEMPLATE.format("2026-03-29"))
    rows = api.usage(by="user", since="2026-03-28", until="2026-03-31", every="day").rows
    assert [row["cost"] for row in rows] == pytest.approx([2.4, 5.75, 6])


def test_fiscal_year_boundary_splits_hours_and_costs(ingest_ads, store_site_file):
    ingest_ads(make_job_ad(1, start=parse_utc_time("2026-06-30T12:00"), seconds=DAY), config=ABC_CONFIG, pool_size=10)
    store_site_file('year_starts = "07-01"\ncurrency = "EUR"\n' + RATE_CHANGE_TEMPLATE.format("2026-07-01"))
    assert_all_cost_totals_equal(1, period="fy2025", tz=BERLIN_ZONE)
    # The year starts at midnight in Berlin, two hours before the rate changes in the site's zone, UTC.
    assert_all_cost_totals_equal(2 * 0.1 + 12 * 0.25, period="FY2026", tz=BERLIN_ZONE)
    assert [row["cost"] for row in api.usage(by="user", every="fiscal-year").rows] == pytest.approx([1.2, 3])
    assert [row["used_hours"] for row in api.report(every="fiscal-year", depth=0, tz=BERLIN_ZONE).rows] == [10, 14]
    comparison_report = api.usage(period="fy2026", compare="previous")
    assert comparison_report.title.endswith("the fiscal year 2026, July 2026 to June 2027 (UTC), in hours and EUR")
    assert comparison_report.facts["total"]["before_cost"] is None  # No data covers the same part of fy2025.


def test_cost_without_effective_rate_is_unknown(ingest_ads, store_site_file):
    removal_attributes = {"JobStatus": 3, "CompletionDate": 0, "EnteredCurrentStatus": T0 + 5 * HOUR}
    ingest_ads(
        make_job_ad(1, **removal_attributes), make_job_ad(2, start=T0 + DAY, seconds=3 * HOUR), config=ABC_CONFIG
    )
    assert {row["cost"] for row in api.usage().rows} == {None}
    assert_all_cost_totals_equal(None)
    store_site_file("[[rate]]\nsince = 2026-03-02\nslot_hour = 2\n")
    assert_all_cost_totals_equal(None, period="2026-03-01")
    assert_all_cost_totals_equal(6)
    assert "cost for 75%" in " ".join(api.usage().notes)


def test_cost_of_a_third_cent_is_unrounded(ingest_ads, store_site_file):
    ingest_ads(*(make_job_ad(cluster_id, f"a.u{cluster_id}", seconds=1200) for cluster_id in (1, 2, 3)))
    store_site_file("[[rate]]\nslot_hour = 0.01\n")
    assert [row["cost"] for row in api.usage(by="user").rows] == pytest.approx([0.01 / 3] * 3)
    assert [row["cost"] for row in api.jobs().rows] == pytest.approx([0.01 / 3] * 3)
    assert_all_cost_totals_equal(0.01)


@pytest.fixture
def priced_pool(ingest_ads, store_site_file):
    """A simulated pool whose jobs are ingested, with a rate of 0.0137 for each slot hour."""
    pool = simulate_pool(5, days=5, jobs_per_day=50, restart_count=0)
    ingest_ads(*(pool.get_history(schedd_name).get_text() for schedd_name in pool.schedds), config=pool.config)
    store_site_file("[[rate]]\nslot_hour = 0.0137\n")
    return pool


def test_row_costs_in_any_breakdown_sum_to_total(priced_pool):
    expected_cost = pytest.approx(0.0137 * sum(priced_pool.compute_slot_seconds().values()) / HOUR)
    for every in (None, "day", "hour"):
        for options in ({}, {"depth": 1}, {"by": "user", "top": 3}, {"by": ["group", "user", "ProjectName"]}):
            report = api.usage(every=every, **options)
            row_costs = [row["cost"] for row in report.rows]
            assert sum(row_costs) == expected_cost
            assert report.facts["total"]["cost"] == expected_cost
            assert row_costs == pytest.approx([0.0137 * row["slot_hours"] for row in report.rows])

    rows, child_costs = api.usage(every="day").rows, Counter()
    for row in rows:
        child_costs[row["start"], row["parent"]] += row["subtree_cost"]
    for row in rows:
        assert row["subtree_cost"] == pytest.approx(row["cost"] + child_costs[row["start"], row["group"]])


def test_group_cost_with_extra_dimensions_is_unchanged(priced_pool):
    cost_by_group = Counter()
    for row in api.usage(by=["group", "user", "ProjectName"]).rows:
        cost_by_group[row["group"]] += row["cost"]
    assert cost_by_group == pytest.approx(map_column_by_key(api.usage().rows, "group", "cost"))


def test_cost_with_comparison_equals_cost_without(priced_pool):
    days = [f"2026-01-0{day}" for day in range(1, 6)]
    daily_costs = [map_column_by_key(api.usage(period=day).rows, "group", "cost") for day in days]
    for day, previous_costs, current_costs in zip(days[1:], daily_costs, daily_costs[1:], strict=False):
        rows = api.usage(period=day, compare="previous").rows
        assert map_column_by_key(rows, "group", "before_cost") == pytest.approx(previous_costs)
        assert map_column_by_key(rows, "group", "cost") == pytest.approx(current_costs)


def build_evicted_job():
    """Return a job with slot weight 6, 4 cores, 2 GPUs and 8 GB. Of its 10 wall hours, the last 7 are committed."""
    resources = {"MachineAttrSlotWeight0": 6, "RequestGPUs": 2, "RequestMemory": 8192}
    totals = {"RemoteWallClockTime": 10.0 * HOUR, "CumulativeSlotTime": 60.0 * HOUR, "CommittedSlotTime": 42.0 * HOUR}
    return make_job_ad(
        1, "a.b.u", T0 + 3 * HOUR, 7 * HOUR, cores=4, JobStartDate=T0, NumShadowStarts=2, **resources, **totals
    )


@pytest.mark.parametrize(("bill_waste", "billed_hours"), [("true", 10), ("false", 7)])
@pytest.mark.parametrize(
    ("price_key", "quantity"), [("slot_hour", 6), ("core_hour", 4), ("gpu_hour", 2), ("gb_hour", 8)]
)
def test_cost_of_evicted_job_follows_bill_waste(
    ingest_ads, store_site_file, price_key, quantity, bill_waste, billed_hours
):
    ingest_ads(build_evicted_job())
    store_site_file(f"[[rate]]\n{price_key} = 1\nbill_waste = {bill_waste}\n")
    assert_all_cost_totals_equal(quantity * billed_hours)


@pytest.mark.parametrize(("use_slot_weights", "expected_hours"), [("true", 6 * 3), ("false", 3)])
def test_waste_of_evicted_job_follows_use_slot_weights(ingest_ads, use_slot_weights, expected_hours):
    ingest_ads(build_evicted_job(), config=f"{ABC_CONFIG}NEGOTIATOR_USE_SLOT_WEIGHTS = {use_slot_weights}\n")
    assert api.usage().facts["total"]["wasted_slot_hours"] == expected_hours


def test_cost_without_slot_weights_excludes_unweighted_waste(ingest_ads, store_site_file):
    ingest_ads(build_evicted_job(), config=f"{ABC_CONFIG}NEGOTIATOR_USE_SLOT_WEIGHTS = false\n")
    store_site_file("[[rate]]\nslot_hour = 1\nbill_waste = false\n")
    assert_all_cost_totals_equal(7)


HALF_CENT_SITE_TEMPLATE = '[[rate]]\nslot_hour = {}\n[[award]]\ngroup = "a"\ncost = 100\nwarn_at = 0\n'


@pytest.mark.parametrize("price", [0.005, 1.005, 0.000_000_123])
def test_cost_below_one_cent_is_unrounded_in_machine_formats(ingest_ads, store_site_file, price):
    ingest_ads(make_job_ad(1))
    store_site_file(HALF_CENT_SITE_TEMPLATE.format(price))
    assert_all_cost_totals_equal(price)
    [award_row] = api.budget(at=T0 + DAY).rows
    assert award_row["used"] == pytest.approx(price)
    assert award_row["remaining"] == pytest.approx(100 - price, abs=1e-12)
    counter_text = render_usage_counters(api.usage(by="user"), TextLayout())
    assert float(re.search(r"(?m)^userprio_usage_cost_total\S* (.*)", counter_text)[1]) == pytest.approx(price)


# In binary floating point, 0.145 and 1.005 are just below the half cent, and 0.125 is a tie.
@pytest.mark.parametrize(
    ("price", "expected_text"), [(0.005, "0.01"), (0.125, "0.13"), (0.145, "0.15"), (1.005, "1.01"), (0.024999, "0.02")]
)
def test_displayed_cost_of_half_a_cent_rounds_up(ingest_ads, store_site_file, price, expected_text):
    ingest_ads(make_job_ad(1))
    store_site_file(HALF_CENT_SITE_TEMPLATE.format(price))
    budget_report = api.budget(at=T0 + DAY)
    for report in (api.usage(), api.jobs(), budget_report):
        assert f" {expected_text} |" in render_markdown(report)
    assert f"has used {expected_text} of" in budget_report.warnings[0]


def test_cost_award_used_exactly_has_no_remainder(ingest_ads, store_site_file):
    ingest_ads(make_job_ad(1, seconds=3 * HOUR))
    store_site_file('[[rate]]\nslot_hour = 0.7\n[[award]]\ngroup = "a"\ncost = 2.1\n')  # 3 * 0.7 < 2.1 in binary.
    assert api.budget(at=T0 + DAY).rows[0]["remaining"] == 0
