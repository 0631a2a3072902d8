"""The display table of `usage`: labels, nesting, column selection and width."""

import pytest

from tests.support.ad_builders import ABC_CONFIG, DAY, FIXTURES, HOUR, T0, make_job_ad
from userprio import api

SITE_FILE_TEXT = """
currency = "EUR"
[[rate]]
core_hour = 0.02
[[award]]
group = "physics.atlas"
since = 2026-01-01
until = 2027-01-01
core_hours = 500_000
"""


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture
def render_table(ingest_ads, run_cli):
    """A function that runs `usage` on four jobs, and returns the table's lines, indented but with single spaces."""
    ingest_ads(
        make_job_ad(1, "a.ann"),
        make_job_ad(2, "a.b.ann", cores=2),
        make_job_ad(3, "a.b.bob", cores=3),
        make_job_ad(4, None, T0 + DAY, cores=4),
        config=ABC_CONFIG,
    )

    def render_lines(*arguments):
        lines = run_cli("usage", *arguments).out.split("\n\n")[1].splitlines()
        return [line[: -len(line.lstrip())] + " ".join(line.split()) for line in lines if not line.startswith("--")]

    return render_lines


def test_tree_table_has_one_pool_row_and_one_no_group_row(render_table):
    assert render_table() == [
        "Group Jobs Slot h Share Own slot h Wall h",
        "Whole pool 4 10.00 100.0% 4.00",
        "  a 3 6.00 60.0% 1.00 3.00",
        "    a.b 2 5.00 50.0% 5.00 2.00",
        "    a.c 0 0.00 0.0% 0.00 0.00",
        "  (no group) 1 4.00 40.0% 1.00",
    ]


def test_table_by_group_and_user_nests_users_under_subtotals(render_table):
    assert render_table("--by", "group", "--by", "user", "--columns", "slot_hours") == [
        "Group / User Slot h",
        "a 6.00",
        "  ann@x 1.00",
        "  a.b 5.00",
        "    bob@x 3.00",
        "    ann@x 2.00",
        "(no group) 4.00",
        "  alice@x 4.00",
        "Total 10.00",
    ]


def test_filtered_table_has_no_whole_pool_label(render_table):
    arguments = ("--columns", "slot_hours", "--depth", 1)
    assert render_table("--user", "bob", *arguments)[1:] == ["All chosen 3.00", "  a 3.00"]
    assert render_table("--group", "a", *arguments)[1:] == ["a 6.00"]
    assert render_table("--group", "a", "--group", "<none>", *arguments)[1:] == [
        "a 6.00",
        "(no group) 4.00",
        "Total 10.00",
    ]


def test_root_at_depth_zero_is_labeled_whole_pool(render_table):
    arguments = ("--columns", "slot_hours", "--depth", 0)
    assert render_table("--by", "group", "--by", "schedd", *arguments)[1:] == [
        "Whole pool 10.00",
        "  ap 10.00",
        "Total 10.00",
    ]
    assert render_table("--by", "schedd", "--by", "group", *arguments)[1] == "ap Whole pool 10.00"


def test_table_with_intervals_or_comparison_has_extra_columns(render_table):
    assert render_table(
        "--every", "day", "--since", "2026-03", "--until", "2026-03-03", "--depth", 0, "--columns", "jobs"
    ) == [
        "From Group Jobs",
        "1 March 2026 Whole pool 3",
        "2 March 2026 Whole pool 1",
        "Total 4",
    ]
    comparison_arguments = ("--period", "2026-03-02", "--compare", "previous", "--columns", "slot_hours", "--depth", 1)
    assert render_table("--by", "group", "--by", "user", *comparison_arguments) == [
        "Group / User Slot h before change",
        "a 0.00 6.00 -6.00",
        "  ann@x 0.00 3.00 -3.00",
        "  bob@x 0.00 3.00 -3.00",
        "(no group) 4.00 0.00 +4.00",
        "  alice@x 4.00 0.00 +4.00",
        "Total 4.00 6.00 -2.00",
    ]


def test_unknown_metric_is_omitted_despite_zero_in_idle_group(ingest_ads, run_cli):
    ingest_ads(make_job_ad(1, RequestGPUs=1), config=ABC_CONFIG)
    default_output = " ".join(run_cli("usage").out.split())
    assert (
        "Left out, as these jobs do not state what it takes: memory, CPU efficiency, memory efficiency."
        in default_output
    )
    assert "GB h" not in default_output
    assert "GPU h" in default_output
    assert "Cost" not in default_output
    explicit_output = " ".join(run_cli("usage", "--columns", "cost,memory_gb_hours").out.split())
    expected_notes = "Blank, as these jobs do not state what it takes: memory. Cost is blank, as the site file has no"
    assert expected_notes in explicit_output


@pytest.mark.parametrize(
    ("period", "expected_name"),
    [
        ("2026-03", "March 2026"),
        ("2026", "2026"),
        ("2026q1", "the first quarter of 2026"),
        ("20260301", "1 March 2026"),
    ],
)
def test_title_of_calendar_period_has_period_name(ingest_ads, period, expected_name):
    ingest_ads(make_job_ad(1, seconds=HOUR))
    assert api.usage(period=period).title == f"Usage from the jobs, {expected_name} (UTC), in hours"


def test_table_width_follows_terminal_width(run_cli, write_file, monkeypatch):
    history_paths = sorted(FIXTURES.glob("demo/*.history.xz"))
    api.ingest(history_paths, config=FIXTURES / "demo/groups.conf", site=write_file("site.toml", SITE_FILE_TEXT))
    commands = [
        "usage",
        "usage --period 2026-03 --compare previous",
        "usage --period 2026-03 --by group --by user --compare previous",
        "usage --period 2026q1 --every month --by submitter",
        "jobs --period 2026-03",
        "jobs --period 2026-03 --runs",
        "jobs 439.0",
        "budget --at 2026-04-01",
    ]

    def measure_widths():
        results = [run_cli(*command.split()) for command in commands]
        assert {result.code for result in results} <= {0, 3}
        return [max(map(len, result.out.splitlines())) for result in results]

    assert [command for command, width in zip(commands, measure_widths(), strict=True) if width > 80] == []
    monkeypatch.setenv("COLUMNS", "130")
    assert all(80 < width <= 130 for width in measure_widths())
