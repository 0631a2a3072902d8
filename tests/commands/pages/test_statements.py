"""The text and tables of the web page, and the statement of each group."""

import os
from decimal import Decimal
from unittest.mock import Mock

import pytest

from tests.support.ad_builders import ABC_CONFIG, DAY, HOUR, T0, make_accountant_dump, make_job_ad
from tests.support.svg_reader import parse_charts, parse_column, parse_legend, parse_table
from userprio import api
from userprio.cli.writer import build_page_file_name
from userprio.store.usage import iter_usage_between

QUOTA_CONFIG = "GROUP_NAMES = a, a.b, z\nGROUP_QUOTA_a = 4\nGROUP_QUOTA_a.b = 1\nGROUP_QUOTA_z = 5\n"
SITE_TOML = 'name = "<b>Centre</b>"\ncurrency = "EUR"\n[[rate]]\nslot_hour = 0.5\n'
MARCH_ARGUMENTS = ("--period", "2026-03")
EACH_GROUP_ARGUMENTS = ("report", *MARCH_ARGUMENTS, "--each-group", "--format", "html", "--output", "out")


@pytest.fixture
def march_database(ingest_ads, write_file):
    """Slot hours in March: 1,488 in a.b, 744 directly in a, 100 in z, 48 in no group. In February: 1,344 in a.b."""
    ann_job = make_job_ad(1, "a.b.ann", T0 - 28 * DAY, 60 * DAY, cores=2)
    bob_job = make_job_ad(2, "a.bob", T0, 31 * DAY, QDate=T0 - 3 * HOUR, ProjectName='"moon"', RequestGPUs=2)
    other_jobs = [make_job_ad(3, "z.zoe", T0 + DAY, 100 * HOUR), make_job_ad(4, None, T0, 2 * DAY)]
    ingest_ads(
        *other_jobs, bob_job, ann_job, config=QUOTA_CONFIG, pool_size=10, site=write_file("site.toml", SITE_TOML)
    )


def test_pool_page_shows_summary_and_tables(march_database, run_cli):
    page_html = run_cli("report", *MARCH_ARGUMENTS, "--format", "html").out
    assert "&lt;b&gt;Centre&lt;/b&gt;" in page_html
    assert "<h1>Computing use, March 2026</h1>" in page_html
    assert (
        "Jobs in the pool used 2,380 slot hours: 32% of its capacity, and 77% more than in February 2026. "
        "94% of the hours went to a, and half of the jobs started within 3 hours. The cost is 1,190.00 EUR."
    ) in page_html
    expected_hours = {
        "a": "2,232",
        "a.b": "1,488",
        "(a itself)": "744",
        "z": "100",
        "(no group)": "48",
        "Whole pool": "2,380",
    }
    assert parse_column(page_html, "groups", "Slot hours") == expected_hours
    group_cells = parse_table(page_html, "groups")["a"]
    assert group_cells["Cost EUR"] == "1,116.00"
    assert group_cells["Change"] == "+66%"
    assert group_cells["GPU hours"] == "1,488"
    assert group_cells["Median wait h"] == "3.00"
    entitled_cells = parse_column(page_html, "quotas", "Entitled")
    assert entitled_cells["a"] == "2,976"
    assert entitled_cells["(no group)"] == "744"
    assert entitled_cells["Whole pool"] == "7,440"
    assert parse_column(page_html, "projects", "Slot hours")["moon"] == "744"
    assert "a.b" not in page_html.partition('class="cards"')[2].partition('id="groups"')[0]


def test_each_group_statement_lists_only_its_users(march_database, run_cli, tmp_path):
    assert run_cli(*EACH_GROUP_ARGUMENTS) == (0, "", "")
    users_by_group = {"a": ["ann", "bob"], "a.b": ["ann"], "z": ["zoe"]}
    assert sorted(os.listdir("out")) == ["a.b.html", "a.html", "z.html"]
    for group, expected_users in users_by_group.items():
        page_html = (tmp_path / f"out/{group}.html").read_text()
        assert [user for user in ("alice", "ann", "bob", "zoe") if f"{user}@" in page_html] == expected_users
        assert page_html == run_cli("report", *MARCH_ARGUMENTS, "--group", group, "--format", "html").out
    assert list(api.statements(depth=1)) == ["a", "z"]
    assert list(api.statements(group=["a.b", "<none>"])) == ["a.b", "<none>"]


def test_statement_with_move_omits_users_of_other_groups(march_database, write_file):
    site_path = write_file("moved.toml", '[[move]]\nfrom = "z"\nto = "a.b"\nuser = "zoe"\nreason = "zoe erred"\n')
    html_by_group = {
        group: api.render_page(page) for group, page in api.statements(period="2026-03", site=site_path).items()
    }
    assert "zoe" not in html_by_group["z"]
    assert "from z to a.b" in html_by_group["z"]
    assert parse_column(html_by_group["a.b"], "users", "Slot hours") == {
        "ann@x": "1,488",
        "zoe@x": "100",
        "a.b": "1,588",
    }


def test_statements_for_more_groups_need_no_more_reads(march_database, monkeypatch):
    read_spy = Mock(wraps=iter_usage_between)
    for module_name in ("userprio.query.usage_reader", "userprio.commands.report.hourly"):
        monkeypatch.setattr(f"{module_name}.iter_usage_between", read_spy)
    api.statements(period="2026-03", group="z")
    single_statement_read_count = read_spy.call_count
    assert single_statement_read_count > 0
    assert len(api.statements(period="2026-03")) == 3
    assert read_spy.call_count == 2 * single_statement_read_count


def test_statement_lists_all_users_and_costs_sum_to_total(ingest_ads, write_file):
    job_ads = [
        make_job_ad(job_id, f"{'az'[job_id % 2]}.u{job_id}", T0, 1000 + 37 * job_id, ProjectName=f'"p{job_id % 19}"')
        for job_id in range(1, 61)
    ]
    ingest_ads(*job_ads, config=QUOTA_CONFIG, site=write_file("site.toml", SITE_TOML))
    pages = [api.render_page(page) for page in (api.page(), *api.statements(depth=1).values())]
    total_costs = []
    for page in pages:
        for section in ("users", "projects"):
            *row_costs, total_cost = map(Decimal, parse_column(page, section, "Cost EUR").values())
            assert abs(sum(row_costs) - total_cost) <= (len(row_costs) + 1) * Decimal("0.005")  # Each is rounded.
        total_costs.append(total_cost)
    expected_seconds = [60_000 + 37 * 1830, 30_000 + 37 * 930, 30_000 + 37 * 900]  # The pool, a and z.
    assert total_costs == [round(Decimal(seconds) / 7200, 2) for seconds in expected_seconds]
    assert [len(parse_table(page, "users")) for page in pages] == [17, 31, 31]


def test_statement_includes_award_that_ends_with_period(march_database, write_file):
    awards = [("a", "2026-03-01", "2026-04-01"), ("a", "2026-04-01", "2026-05-01"), ("z", "2026-01-01", "2027-01-01")]
    award_entries = (
        f'[[award]]\ngroup = "{group_name}"\nsince = {since}\nuntil = {until}\ncost = 2000\n'
        for group_name, since, until in awards
    )
    page = api.page(period="2026-03", group="a", site=write_file("awards.toml", SITE_TOML, *award_entries))
    assert [(burn_down.budget_row["used"], burn_down.budget_row["remaining"]) for burn_down in page.burn_downs] == [
        (1116, 884)
    ]
    assert "56% has been used of the award" in api.render_page(page)


def test_change_of_new_group_is_none(ingest_ads):
    ingest_ads(make_job_ad(1, "a.u", T0 - DAY, 2 * DAY), make_job_ad(2, "z.u", T0, DAY), config=ABC_CONFIG, at=T0 - DAY)
    ingest_ads(config=QUOTA_CONFIG, at=T0)
    total_metrics = api.page(period="2026-03-01", group="z").total.figures
    assert total_metrics["slot_hours"] == 24
    assert total_metrics["change"] is None


@pytest.mark.parametrize(
    ("covered_days", "expected_text"),
    [(27, "on record."), (28, "about as much as in the same part of February 2026.")],
)
def test_comparison_requires_same_part_of_previous_period_covered(ingest_ads, covered_days, expected_text):
    ingest_ads(
        make_job_ad(1, "a.u", T0 - covered_days * DAY, (covered_days + 7) * DAY), config=ABC_CONFIG, pool_size=10
    )
    assert f"{expected_text}</p>" in api.render_page(api.page(period="2026-03"))


def test_group_rows_include_last_job_and_direct_waits_of_parent(ingest_ads):
    ingest_ads(make_job_ad(1, "a.u", QDate=T0 - HOUR), make_job_ad(2, "a.b.u", QDate=T0 - 3 * HOUR), config=ABC_CONFIG)
    metrics_by_group = {
        row.name: (row.figures["jobs"], row.figures["wait_median_hours"]) for row in api.page().group_rows
    }
    assert metrics_by_group == {"a": (2, 2), "a.b": (1, 3), "a.c": (0, None), "(a itself)": (1, 1)}


def test_usage_page_from_accountant_charts_counter_deltas(ingest_ads):
    for day, hours in enumerate((100, 124, 172)):
        ingest_ads(make_accountant_dump(T0 + day * DAY, {"a.u@x": (hours, T0 - DAY)}))
    page_html = api.render_page(api.usage_page(source="accountant"))
    assert list(parse_charts(page_html)[0].compute_slot_hours_by_color(T0, T0 + 2 * DAY).values()) == pytest.approx(
        [72], abs=0.01
    )


def test_page_of_several_groups_shows_only_those_groups(march_database):
    page_html = api.render_page(api.page(period="2026-03", group=["a.b", "z", "<none>"]))
    assert list(parse_column(page_html, "quotas", "Entitled").values()) == ["744", "3,720", "744", "5,208"]
    assert list(parse_column(page_html, "groups", "Slot hours").values()) == ["1,488", "100", "48", "1,636"]
    assert "bob" not in page_html


def test_page_without_configuration_shows_usage_and_no_quotas(ingest_ads, run_cli):
    ingest_ads(make_job_ad(1, "a.u", T0, DAY, cores=2), make_job_ad(2, None, T0, DAY))
    exit_code, page_html, _ = run_cli("report", "--format", "html")
    slot_hour_cells = parse_column(page_html, "groups", "Slot hours")
    assert exit_code == 0
    assert slot_hour_cells == {"a": "48.00", "(no group)": "24.00", "Whole pool": "72.00"}
    assert "No configuration is stored" in page_html
    assert 'id="quotas"' not in page_html
    assert [row["used_hours"] for row in api.page().report.rows] == [72, 48, 24]


@pytest.mark.parametrize(
    ("options", "expected_hours"),
    [
        ((), {"a": 2232, "z": 100, "(no group)": 48}),
        (("--by", "ProjectName", "--group", "a"), {"(not set)": 1488, "moon": 744}),
        (("--by", "user", "--by", "group", "--user", "zoe", "--columns", "jobs"), {"zoe@x": 100}),
        (("--where", 'ProjectName == "moon"', "--every", "week", "--compare", "previous"), {"a": 744}),
        (("--uncharged",), {}),
    ],
)
def test_usage_page_charts_first_dimension_of_filtered_jobs(march_database, run_cli, tmp_path, options, expected_hours):
    assert run_cli("usage", *MARCH_ARGUMENTS, *options, "--output", "usage.html").code == 0
    page_html = (tmp_path / "usage.html").read_text()
    slot_hours_by_color = parse_charts(page_html)[0].compute_slot_hours_by_color(T0, T0 + 31 * DAY)
    assert {
        parse_legend(page_html)[color]: slot_hours for color, slot_hours in slot_hours_by_color.items()
    } == pytest.approx(expected_hours, abs=0.01)
    assert f"used {sum(expected_hours.values()):,} slot hours" in page_html
    assert options or parse_column(page_html, "usage", "Slot h")["a.b"] == "1,488.00"


def test_statement_file_names_stay_in_output_directory(ingest_ads, run_cli):
    ingest_ads(make_job_ad(1, "x/y.u", T0, DAY), config="GROUP_NAMES = x/y, -rf, /tmp/z, x%2Fy, größe\n")
    assert run_cli(*EACH_GROUP_ARGUMENTS).code == 0
    assert set(os.listdir("out")) == {"x%2Fy.html", "%2Drf.html", "%2Ftmp%2Fz.html", "x%252Fy.html", "größe.html"}
    assert build_page_file_name("../a b") == "%2E.%2Fa%20b.html"
    long_names = {build_page_file_name("é" * 300 + last_character) for last_character in "ab"}
    assert len(long_names) == 2
    assert all(len(name.encode()) <= 255 for name in long_names)


@pytest.mark.parametrize(
    ("arguments", "expected_exit_code", "expected_message"),
    [
        (("--each-group",), 2, "give --format html --output DIR"),
        (("--each-group", "--format", "csv", "--output", "out"), 2, "give --format html --output DIR"),
        (("--each-group", "--output", "site.toml"), 1, "cannot create the directory site.toml"),
        (("--each-group", "--output", "out", "--depth", "0"), 1, "no group to write a page for"),
        (("--each-group", "--output", "out", "--group", "zz"), 2, "did you mean z"),
        (("--each-group", "--output", "out", "--period", "2020"), 3, "no data in this period"),
    ],
)
def test_each_group_with_invalid_arguments_fails_and_writes_nothing(
    march_database, run_cli, arguments, expected_exit_code, expected_message
):
    result = run_cli("report", *arguments)
    assert result.code == expected_exit_code
    assert expected_message in result.err
    assert not os.path.exists("out")


def test_statement_cost_equals_usage_cost(ingest_ads, write_file):
    job_ads = [
        make_job_ad(job_id, f"{'az'[job_id % 2]}.u{job_id}", T0, 1016 + 8 * (job_id % 2)) for job_id in range(1, 61)
    ]
    ingest_ads(
        *job_ads, config=QUOTA_CONFIG, site=write_file("site.toml", "[[rate]]\nslot_hour = 0.9\n")
    )  # 25.6 and 25.4 cents a job
    cost_by_group = {row["group"]: row["subtree_cost"] for row in api.usage(depth=1).rows[1:]}
    assert {name: page.total.figures["cost"] for name, page in api.statements(depth=1).items()} == pytest.approx(
        cost_by_group
    )
    assert cost_by_group == pytest.approx({"a": 7.62, "z": 7.68})


def test_no_group_page_omits_users_moved_between_other_groups(march_database, write_file):
    site_path = write_file("moved.toml", '[[move]]\nfrom = "z"\nto = "a.b"\nuser = "zoe"\n')
    assert "zoe" not in api.render_page(api.page(group="<none>", site=site_path))
