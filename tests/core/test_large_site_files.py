"""Large site files: results that the linear-time algorithms must preserve, and the work that they must avoid."""

from datetime import date, timedelta

import pytest

from tests.support.histories import make_daily_jobs
from userprio import api
from userprio.core.periods import ALL_TIME, Period
from userprio.core.site import Move
from userprio.core.site_parser import diff_site_files, parse_site_file
from userprio.query.context import open_report_context


def format_daily_rate(day_index):
    since = date(2026, 1, 1) + timedelta(day_index)
    return f"[[rate]]\nsince = {since}\nuntil = {since + timedelta(1)}\n"


def format_renames(name_pairs):
    return "".join(f'[[move]]\nfrom = "{source}"\nto = "{target}"\n' for source, target in name_pairs)


def test_rates_with_distant_overlap_are_rejected_with_both_lines():
    text = "".join(map(format_daily_rate, [*range(1000), 10]))
    with pytest.raises(api.Error, match=r"site:3002: this rate overlaps that of site:31;"):
        parse_site_file(text, "site")


def test_diff_of_reordered_entries_lists_only_changes():
    old_text, new_text = ("".join(map(format_daily_rate, days)) for days in (range(1000), range(999, 0, -1)))
    assert diff_site_files(old_text, new_text) == ["removed [[rate]] since = 2026-01-01, until = 2026-01-02"]


def test_unknown_groups_are_all_reported_and_only_ten_get_suggestions(ingest_ads, write_file):
    ingest_ads(make_daily_jobs(0, 1, "physics.u"))
    awards = (f'[[award]]\ngroup = "physics{index}"\ncost = 1\n' for index in range(50))
    warnings = api.usage(site=write_file("site.toml", *awards)).warnings
    assert len(warnings) == 50
    assert sum("did you mean physics?" in warning for warning in warnings) == 10


@pytest.mark.parametrize("order", [1, -1])
def test_chain_of_renames_takes_linear_number_of_comparisons(ingest_ads, write_file, monkeypatch, order):
    ingest_ads(make_daily_jobs(0, 1, "g0.u"))
    renames = [(f"g{index}", f"g{index + 1}") for index in range(500)]
    compared_names, matches_group = [], Move.matches_group
    monkeypatch.setattr(
        Move, "matches_group", lambda move, name: compared_names.append(name) or matches_group(move, name)
    )
    report = api.usage(site=write_file("site.toml", format_renames(renames[::order])), group="g500")
    assert report.facts["total"]["slot_hours"] == 24
    assert len(compared_names) < 50 * len(renames)


def test_cycle_of_renames_takes_linear_number_of_comparisons(ingest_ads, write_file, monkeypatch):
    ingest_ads(make_daily_jobs(0, 1, "g0.u"))
    renames = [(f"g{index}", f"g{(index + 1) % 300}") for index in range(300)]
    compared_names, matches_group = [], Move.matches_group
    monkeypatch.setattr(
        Move, "matches_group", lambda move, name: compared_names.append(name) or matches_group(move, name)
    )
    report = api.usage(site=write_file("site.toml", format_renames(renames)), group="g0")
    assert report.facts["total"]["slot_hours"] == 24
    assert len(compared_names) < 50 * len(renames)


def test_billing_intervals_of_daily_rates_take_linear_number_of_intersections(ingest_ads, write_file, monkeypatch):
    ingest_ads(make_daily_jobs(0, 1, "g0.u"))
    site_path = write_file("site.toml", *map(format_daily_rate, range(500)))
    intersected_periods, intersect = [], Period.intersect
    monkeypatch.setattr(
        Period, "intersect", lambda period, other: intersected_periods.append(period) or intersect(period, other)
    )
    with open_report_context({"site": site_path}) as context:
        rates = [interval.rate for interval in context.build_billing_intervals(ALL_TIME)]
    assert rates == [None, *context.site.rates, None]
    assert len(intersected_periods) < 10 * len(rates)
