"""A configuration or pool size that is applied to a time before it was stored is named, with its date."""

import pytest

from tests.support.ad_builders import T0, make_accountant_dump, parse_utc_time
from tests.support.histories import AB_CONFIG, make_daily_jobs
from userprio import api

BOTH_NOTE = "The configuration and pool size of 2026-06-15 are assumed for the time before"
CONFIG_NOTE = "The configuration of 2026-06-15 is assumed for the time before"
USAGE_COMMANDS = [("usage",), ("jobs",), ("budget", "--at", "2026-04-01")]


@pytest.fixture(autouse=True)
def ingest_jobs(ingest_ads, write_file):
    """Store two days of group a in March, and an award."""
    ingest_ads(
        make_daily_jobs(0, 2, QDate=T0), site=write_file("site.toml", '[[award]]\ngroup = "<none>"\nslot_hours = 999\n')
    )


def get_output_text(run_cli, *arguments):
    """Return the standard output of a command, with its wrapped lines joined."""
    return " ".join(run_cli(*arguments).out.split())


@pytest.mark.parametrize(
    "arguments",
    [
        ("report",),
        ("report", "--format", "html"),
        ("replay",),
        ("replay", "--format", "html"),
        ("quotas", "--at", "2026-03-02"),
    ],
)
@pytest.mark.parametrize(("stored_time", "is_assumed"), [("2026-06-15", True), (T0, False)])
def test_later_configuration_and_pool_size_are_named(ingest_ads, run_cli, arguments, stored_time, is_assumed):
    ingest_ads(config=AB_CONFIG, pool_size=2, at=stored_time)
    output_text = get_output_text(run_cli, *arguments)

    assert (BOTH_NOTE in output_text) == is_assumed
    assert ("assumed for" in output_text) == is_assumed


def test_configuration_and_pool_size_each_have_their_date(ingest_ads):
    ingest_ads(config=AB_CONFIG, at="2026-06-15")
    ingest_ads(pool_size=2, at="2026-07-01")

    assert "The configuration of 2026-06-15 and the pool size of 2026-07-01 are" in " ".join(api.report().notes)


def test_overridden_value_is_not_named(ingest_ads, write_file):
    ingest_ads(config=AB_CONFIG, pool_size=2, at="2026-06-15")
    config_path = write_file("other.conf", AB_CONFIG)

    assert CONFIG_NOTE in " ".join(api.report(pool_size=5).notes)
    assert CONFIG_NOTE in " ".join(api.quotas(at="2026-03-02", pool_size=5).notes)
    assert "The pool size of 2026-06-15 is assumed" in " ".join(api.report(config=config_path).notes)
    assert "assumed" not in " ".join(api.report(config=config_path, pool_size=5).notes)


def test_quotas_from_later_snapshot_are_named(ingest_ads):
    ingest_ads(make_accountant_dump(parse_utc_time("2026-06-15T12:00"), {"a.u@x": (1, T0)}))

    assert "of 2026-06-15" in " ".join(api.report().notes)


@pytest.mark.parametrize(("configured_quota", "is_in_heading"), [(10, False), (5, True)])
def test_configuration_that_snapshots_confirm_is_not_in_heading(ingest_ads, run_cli, configured_quota, is_in_heading):
    ingest_ads(make_accountant_dump(T0, {"a.u@x": (1, T0)}, quota=10.0), pool_size=10, at=T0)
    ingest_ads(config=f"GROUP_NAMES = a\nGROUP_QUOTA_a = {configured_quota}\n", at="2026-06-15")

    assert (CONFIG_NOTE in get_output_text(run_cli, "report")) == is_in_heading
    assert CONFIG_NOTE in " ".join(api.report().notes)


@pytest.mark.parametrize("arguments", USAGE_COMMANDS)
@pytest.mark.parametrize(
    ("config", "is_in_heading"),
    [(AB_CONFIG, False), ("GROUP_NAMES = b\n", True), (AB_CONFIG + "NEGOTIATOR_USE_SLOT_WEIGHTS = false\n", True)],
    ids=["same_groups", "missing_group", "no_slot_weights"],
)
def test_usage_heading_names_configuration_if_it_changes_usage(ingest_ads, run_cli, arguments, config, is_in_heading):
    ingest_ads(config=config, pool_size=2, at="2026-06-15")

    assert (CONFIG_NOTE in get_output_text(run_cli, *arguments)) == is_in_heading
    assert CONFIG_NOTE in get_output_text(run_cli, *arguments, "--format", "json")
