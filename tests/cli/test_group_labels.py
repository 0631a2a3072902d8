"""Display formats never show `<none>`, and machine formats keep it."""

import pytest

from tests.support.ad_builders import DAY, HOUR, T0, make_job_ad

CONFIG = "GROUP_NAMES = a b\nGROUP_QUOTA_a = 3\nGROUP_QUOTA_b = 3\nGROUP_ACCEPT_SURPLUS = true\n"
SITE_TEXT = """
[[award]]
group = "<none>"
slot_hours = 1

[[move]]
user = "mover"
from = "<none>"
to = "b"
"""
COMMAND_LINES = [
    ("usage", "(no group)"),
    ("usage --depth 0", "Whole pool"),
    ("usage --group <none> --by group --by user", "(no group)"),
    ("jobs --columns group", "(no group)"),
    ("report", "Whole pool"),
    ("report", "(no group)"),
    ("budget", "Whole pool"),
    ("replay", "(no group)"),
    ("replay --depth 0", "Whole pool"),
    ("replay --depth 0 --group <none>", "(no group)"),
    ("quotas --demand a=9 --explain a", "Whole pool"),
    ("quotas --demand alice@x=9 --explain alice@x", "(no group)"),
    ("quotas --demand a=9 --set GROUP_AUTOREGROUP=true --explain a", "(no group)"),
    ("check --pool-size 4", "(no group)"),
]


@pytest.fixture(autouse=True)
def stored_jobs(ingest_ads, write_file):
    ingest_ads(
        *(
            make_job_ad(index, submitter, start=T0 + index * HOUR, QDate=T0)
            for index, submitter in enumerate(["a.u", None, "typo.u", "mover"], 1)
        ),
        config=CONFIG,
        pool_size=6,
        at=T0 - DAY,
        site=write_file("site.toml", SITE_TEXT),
    )


@pytest.mark.parametrize("output_format", ["table", "markdown"])
@pytest.mark.parametrize(("command_line", "expected_label"), COMMAND_LINES)
def test_root_group_in_display_format_has_its_label(run_cli, command_line, expected_label, output_format):
    result = run_cli(*command_line.split(), "--format", output_format)

    assert expected_label in result.out
    assert "none>" not in (result.out + result.err).replace("&gt;", ">")


@pytest.mark.parametrize("command", ["report", "replay", "usage"])
def test_root_group_in_page_has_its_label(run_cli, command):
    page_html = run_cli(command, "--format", "html").out

    assert "(no group)" in page_html
    assert "&lt;none&gt;" not in page_html


@pytest.mark.parametrize(
    "command_line", ["usage", "jobs", "report", "budget", "replay", "quotas", "check --pool-size 4"]
)
def test_root_group_in_json_keeps_its_name(run_cli, command_line):
    assert "<none>" in [row["group"] for row in run_cli(*command_line.split(), "--format", "json").rows]
