"""Validation of the site file: each error has a location and a remedy, and the last valid file stays in effect."""

import pytest

from tests.support.ad_builders import ABC_CONFIG, T0, make_accountant_dump, make_job_ad
from userprio import api
from userprio.core.errors import Error
from userprio.core.site_parser import parse_site_file

VALID_RATE = "[[rate]]\nslot_hour = 2\n"
AWARD_TEMPLATE = '[[award]]\ngroup = "{}"\nslot_hours = 10\n'
MOVE_TEMPLATE = '[[move]]\nfrom = "{}"\nto = "{}"\n'


def get_total_cost():
    return api.usage().facts["total"]["cost"]


@pytest.mark.parametrize(
    ("site_text", "line_number", "expected_message"),
    [
        ("[[rate]]\ncore_hours = 1\n", 2, "did you mean core_hour"),
        ("[[rates]]\ncore_hour = 1\n", 1, "did you mean rate"),
        ('[[rate]]\ncore_hour = "0.02"\n', 2, "with no quotes"),
        ("[[rate]]\ncore_hour = -1\n", 2, "a number from 0"),
        ("[[rate]]\ncore_hour = nan\n", 2, "a number from 0"),
        ("[[rate]]\ncore_hour = true\n", 2, "a number from 0"),
        ('[[rate]]\nbill_waste = "no"\n', 2, "true or false"),
        ('[[rate]]\ncurrency = "EUR"\n', 2, "above the first line in brackets"),
        ("[[rate]]\nsince = 2026-01-01\n[[rate]]\nsince = 2026-07-01\n", 4, "overlaps that of site.toml:1"),
        ('year_starts = "02-29"\n', 1, "that every year has"),
        ("name = 5\n", 1, "as text"),
        ('[[award]]\ngroup = "a"\n', 1, "exactly one of"),
        (AWARD_TEMPLATE.format("a") + "cost = 5\n", 4, "exactly one of"),
        (AWARD_TEMPLATE.format("a") + "warn_at = 90\n", 4, "warn_at = 0.9"),
        (AWARD_TEMPLATE.format("a, a.b"), 2, "one full name"),
        (
            AWARD_TEMPLATE.format("a") + AWARD_TEMPLATE.format("a.bb"),
            5,
            "no group a.bb was ever configured or used; did you mean a.b",
        ),
        ('[[move]]\nfrom = "a"\n', 1, "to must be given"),
        (MOVE_TEMPLATE.format("a", "A"), 3, "to itself"),
        (MOVE_TEMPLATE.format("a.cc", "a"), 2, "no group a.cc was ever configured or used; did you mean a.c"),
        (MOVE_TEMPLATE.format("a", "zoology"), 2, "no group zoology was ever configured or used; correct it"),
    ],
)
def test_invalid_site_file_reports_line_and_keeps_last_valid_file(
    ingest_ads, run_cli, write_file, site_text, line_number, expected_message
):
    ingest_ads(make_job_ad(1), config=ABC_CONFIG, site=write_file("site.toml", VALID_RATE))
    write_file("site.toml", site_text)

    result = run_cli("ingest", "--site", "site.toml")

    assert result.code == 1
    assert f"site.toml:{line_number}: " in result.err
    assert expected_message in result.err
    assert get_total_cost() == 2


@pytest.mark.parametrize(
    ("site_text", "expected_value"),
    [
        ('[[rate]]\ncore_hour = "0.02"\n', "'0.02'"),
        ("[[rate]]\ncore_hour = true\n", "true"),
        ("[[rate]]\ncore_hour = [1]\n", "an array"),
        ("[[rate]]\ncore_hour = { a = 1 }\n", "a table"),
        ("[[rate]]\nsince = 1960-01-01\n", "1960-01-01"),
        (f'[[rate]]\ncore_hour = "{"x" * 100}"\n', f"'{'x' * 60}...'"),
        (f"[[rate]]\ncore_hour = 0x{'f' * 5000}\n", "an integer of more than 64 bits"),
    ],
    ids=["string", "boolean", "array", "table", "date", "long string", "long integer"],
)
def test_invalid_value_is_quoted_in_message(site_text, expected_value):
    with pytest.raises(Error) as error_info:
        parse_site_file(site_text, "site.toml")
    assert f", got {expected_value}; " in str(error_info.value)


@pytest.mark.parametrize(
    ("site_text", "expected_message"),
    [
        ("[[rate]]\ncore_hour = 0,02\n", "(at line 2, column 14); text needs quotes"),
        ("[[schedd]]\n\nuntil = 2026-02-30\n", "(at line 3, column 9)"),
        ('["at line 7"]\n["at line 7"]\n', "(at line 2, "),
        ("[[rate", "(at end of document)"),
        ("x = " + "[" * 5000, "too deeply nested"),
        ("x = " + "1" * 5000, "too long"),
    ],
    ids=["decimal comma", "invalid date", "key that resembles a location", "truncated", "deep nesting", "long integer"],
)
def test_invalid_toml_is_reported_with_file_name(run_cli, write_file, site_text, expected_message):
    write_file("site.toml", site_text)

    result = run_cli("ingest", "--site", "site.toml")

    assert result.code == 1
    assert result.err.startswith("userprio: site.toml: ")
    assert expected_message in result.err


@pytest.mark.parametrize("site_text", ["[[rate]\n", AWARD_TEMPLATE.format("zoology"), "x = " + "[" * 5000])
def test_invalid_site_file_does_not_block_job_ingestion(ingest_ads, write_file, site_text):
    ingest_ads(make_job_ad(1), config=ABC_CONFIG, site=write_file("site.toml", VALID_RATE))
    with pytest.raises(api.Incomplete, match="the last good one still holds"):
        ingest_ads(make_job_ad(2), site=write_file("site.toml", site_text))
    assert get_total_cost() == 4


def test_site_file_groups_are_validated_after_other_sources_of_same_ingest(ingest_ads, write_file, switch_database):
    with pytest.raises(api.Incomplete, match="did you mean biology"):
        ingest_ads(
            make_job_ad(1, "biology.u"), site=write_file("site.toml", VALID_RATE, AWARD_TEMPLATE.format("biolgy"))
        )
    assert get_total_cost() is None
    ingest_ads(make_job_ad(2, "new.u"), site=write_file("site.toml", AWARD_TEMPLATE.format("new")))
    ingest_ads(
        make_accountant_dump(T0, {}, groups=("<none>", "a", "seen")),
        site=write_file("site.toml", AWARD_TEMPLATE.format("seen")),
    )
    ingest_ads(
        config=ABC_CONFIG,
        site=write_file("site.toml", VALID_RATE, AWARD_TEMPLATE.format("a.c"), MOVE_TEMPLATE.format("biology", "a")),
    )
    assert get_total_cost() == 4
    assert api.usage().warnings == []


def test_dry_run_reports_site_file_changes_and_stores_nothing(ingest_ads, write_file):
    ingest_ads(make_job_ad(1))
    assert api.ingest(site=write_file("site.toml", VALID_RATE), dry_run=True).notes == [
        "the site file: added [[rate]] slot_hour = 2"
    ]
    assert get_total_cost() is None


def test_site_file_strings_are_escaped_in_terminal_and_markdown_output(ingest_ads, run_cli, write_file):
    site_text = (
        'currency = "\\u001b[2J"\n' + VALID_RATE + MOVE_TEMPLATE.format("a", "a.b") + 'reason = "<b>\\u001b[2J"\n'
    )
    ingest_ads(make_job_ad(1), config=ABC_CONFIG, site=write_file("site.toml", site_text, AWARD_TEMPLATE.format("a")))
    for command in (["usage"], ["jobs"], ["jobs", 1], ["budget"]):
        assert "\x1b" not in "".join(run_cli(*command)[1:])
        assert "<b>" not in run_cli(*command, "--format", "markdown").out
