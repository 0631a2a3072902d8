"""The data in the web page's charts, parsed from their SVG."""

import itertools
from zoneinfo import ZoneInfo

import pytest

from tests.support.ad_builders import (
    ABC_CONFIG,
    DAY,
    FIXTURES,
    HOUR,
    T0,
    make_job_ad,
    map_column_by_key,
    parse_utc_time,
)
from tests.support.svg_reader import SvgChart, parse_charts, parse_legend
from userprio import api
from userprio.commands.pages.html import render_usage_chart
from userprio.commands.pages.model import ChartLayer, UsageSeries
from userprio.output.charts import SMALL_CHART_SIZE, WIDE_CHART_SIZE


@pytest.fixture(scope="module")
def demo_database(tmp_path_factory):
    """The path of a database with the demo's jobs and configuration."""
    database_path = tmp_path_factory.mktemp("demo") / "demo.db"
    api.ingest(FIXTURES / "demo", config=FIXTURES / "demo/groups.conf", pool_size=400, db=database_path)
    return database_path


def render_report_html(**options):
    """Return the web page of `report` for `options` as HTML."""
    return api.render_page(api.page(**options))


def compute_slot_hours_by_label(page_html, chart, start_time, end_time):
    """Return the area of each layer of `chart` in slot hours, by its label in the legend of `page_html`."""
    return {
        parse_legend(page_html)[color]: hours
        for color, hours in chart.compute_slot_hours_by_color(start_time, end_time).items()
    }


@pytest.mark.parametrize(
    "start_time", range(parse_utc_time("2026-01-01T00:00"), parse_utc_time("2026-04-01T00:00"), DAY)
)
def test_chart_areas_on_each_demo_day_equal_reported_hours(demo_database, start_time):
    options = {"db": demo_database, "since": start_time, "until": start_time + DAY}
    expected_hours = map_column_by_key(api.report(**options, depth=1).rows, "group", "used_hours")
    assert expected_hours.pop("<none>") == pytest.approx(sum(expected_hours.values()))
    expected_hours = {group: hours for group, hours in expected_hours.items() if hours}
    page_html = render_report_html(**options)
    wide_chart_hours, narrow_chart_hours, *panel_hours = (
        compute_slot_hours_by_label(page_html, chart, start_time, start_time + DAY) for chart in parse_charts(page_html)
    )
    assert wide_chart_hours == pytest.approx(expected_hours, abs=0.01)
    assert narrow_chart_hours == pytest.approx(expected_hours, abs=0.01)
    assert {name: hours for hours_by_group in panel_hours for name, hours in hours_by_group.items()} == pytest.approx(
        expected_hours, abs=0.01
    )


@pytest.mark.parametrize("every", [None, "hour", "week", "month"])
@pytest.mark.parametrize(
    ("tz", "start_time", "period_hours"), [("Europe/Berlin", T0 - HOUR, 743), ("Asia/Kolkata", T0 - 19800, 744)]
)
def test_chart_areas_with_dst_change_or_half_hour_offset_equal_slot_hours(
    ingest_ads, every, tz, start_time, period_hours
):
    ingest_ads(
        make_job_ad(1, "a.u", T0 - DAY, 40 * DAY, cores=3),
        make_job_ad(2, "a.b.v", T0 + 28 * DAY, 5 * HOUR),
        config=ABC_CONFIG,
    )
    page_html, end_time = (
        render_report_html(period="2026-03", tz=tz, every=every, group="a"),
        start_time + period_hours * HOUR,
    )
    chart = parse_charts(page_html)[0]
    assert compute_slot_hours_by_label(page_html, chart, start_time, end_time) == pytest.approx(
        {"u@x": 3 * period_hours, "v@x": 5}, abs=0.01
    )
    [(_, quota_vertices)] = chart.parse_shapes("limit", start_time, end_time)
    assert {round(slots, 3) for _, slots in quota_vertices} == {10}


def test_layers_of_concurrent_jobs_are_stacked(ingest_ads):
    ingest_ads(
        make_job_ad(1, "a.b.u", T0, DAY, cores=2),
        make_job_ad(2, "a.c.u", T0 + 6 * HOUR, HOUR, cores=3),
        config=ABC_CONFIG,
    )
    (_, lower_vertices), (_, upper_vertices) = parse_charts(render_report_html())[0].parse_shapes("layer", 0, 24)
    assert {round(slots, 3) for _, slots in lower_vertices} == {0, 2}
    assert {(round(hour, 3), round(slots, 3)) for hour, slots in upper_vertices if slots > 2.001} == {(6, 5), (7, 5)}
    assert min(slots for _, slots in upper_vertices) == pytest.approx(2)


def test_period_with_missing_records_is_shaded(ingest_ads):
    ingest_ads(make_job_ad(1, "a.u", T0, 10 * DAY), config=ABC_CONFIG, pool_size=10)
    page_html = render_report_html(period="2026-03")
    [(color, vertices)] = parse_charts(page_html)[0].parse_shapes("missing", 0, 31)
    assert parse_legend(page_html)[color] == "records missing"
    assert {round(day, 3) for day, _ in vertices} == {10, 31}
    assert "missing or incomplete for 68% of this period" in page_html


def test_group_color_after_rank_change_or_new_group_is_unchanged(ingest_ads):
    job_ads = [
        make_job_ad(1, "m.u", T0, DAY, 9),
        make_job_ad(2, "n.u", T0, 2 * DAY, 2),
        make_job_ad(3, "m.u", T0 + DAY, DAY),
    ]
    ingest_ads(*job_ads, make_job_ad(4, "a.u", T0 + DAY, DAY, 20), config="GROUP_NAMES = m n\n", at=T0)
    first_legend = parse_legend(render_report_html(period="2026-03-01"))
    ingest_ads(config="GROUP_NAMES = a m n\n", at=T0 + DAY)
    second_legend = parse_legend(render_report_html(period="2026-03-02"))
    assert list(first_legend.values()) == ["m", "n"]
    assert list(second_legend.values()) == ["a", "n", "m"]
    assert first_legend.items() < second_legend.items()
    assert parse_legend(api.render_page(api.usage_page(period="2026-03-02"))) == second_legend


def test_award_burn_down_decreases_by_usage(ingest_ads, write_file):
    ingest_ads(
        make_job_ad(1, "a.u", T0, 2 * DAY, cores=5), make_job_ad(2, "a.b.u", T0 + 3 * DAY, DAY), config=ABC_CONFIG
    )
    site_path = write_file(
        "site.toml", '[[award]]\ngroup = "a"\nsince = 2026-03-01\nuntil = 2026-03-11\nslot_hours = 1000\n'
    )
    [(_, vertices)] = parse_charts(render_report_html(group="a", site=site_path))[2].parse_shapes("left", 0, 10)
    remaining_by_day = {round(day, 2): round(hours) for day, hours in vertices if hours}
    assert remaining_by_day[0] == 1000
    assert remaining_by_day[1] == 880
    assert remaining_by_day[2] == 760
    assert remaining_by_day[3] == 760
    assert remaining_by_day[4] == 736
    assert max(remaining_by_day) == 4


@pytest.mark.parametrize("size", [WIDE_CHART_SIZE, SMALL_CHART_SIZE])
@pytest.mark.parametrize("days", [0.01, 0.3, 1, 2.5, 9, 31, 75, 200, 366, 1500, 9000])
def test_date_ticks_for_any_period_match_their_labels_and_do_not_overlap(days, size):
    zone, start_time = (
        ZoneInfo("Europe/Berlin"),
        parse_utc_time("2026-03-28T23:47"),
    )  # Daylight saving time starts that night.
    end_time = start_time + round(days * DAY)
    chart = SvgChart(
        render_usage_chart("", UsageSeries([start_time, end_time], [ChartLayer("", 0, [1.0])]), zone, size)
    )
    assert chart.date_ticks
    for label, tick_time in chart.compute_tick_times(start_time, end_time, zone):
        assert abs(tick_time.second - 30) > 25
        tick_time = tick_time.fromtimestamp(round(tick_time.timestamp() / 60) * 60, zone)
        midnight_labels = [
            f"{tick_time:%-d %b}",
            *([f"{tick_time:%b}", f"{tick_time:%Y}"] if tick_time.day == 1 else []),
        ]
        assert label in (midnight_labels if f"{tick_time:%H:%M}" == "00:00" else [f"{tick_time:%H:%M}"])
    for (label, x), (next_label, next_x) in itertools.pairwise(chart.date_ticks):
        assert next_x - x > 5.8 * (len(label) + len(next_label)) / 2  # A digit of 9 points is 5.7 wide.
