"""A schedd that the collector lists, and whose jobs were never read. The ads come from dumps."""

import itertools

import pytest

from tests.support.ad_builders import DAY, T0
from tests.support.histories import get_report_hours, make_daily_jobs, make_day_range
from userprio import api
from userprio.core.errors import Error

CONFIG = "GROUP_NAMES = a, b, c\nGROUP_QUOTA_a = 2\nGROUP_QUOTA_b = 3\nGROUP_QUOTA_c = 5\n"
SECOND_DAY = make_day_range(1, 2)
IGNORE_ENTRY = '[[schedd]]\nname = "AP2"\nignore = true\n'


def make_schedd_ad(name, collector_host="cm.example.org"):
    return f'MyType = "Scheduler"\nName = "{name}"\nCollectorHost = "{collector_host}"\nLastHeardFrom = {T0}\n\n'


def make_tagged_submitter_ad(name, schedd_name, tag=""):
    return (
        f'MyType = "Submitter"\nName = "{name}"\nScheddName = "{schedd_name}"\nSubmitterTag = "{tag}"\n'
        f"IdleJobs = 0\nRunningJobs = 1\nLastHeardFrom = {T0 + DAY}\n\n"
    )


UNREAD_SUBMITTER_AD = make_tagged_submitter_ad("b.bob@x", "ap2")


@pytest.fixture(autouse=True)
def first_schedd_history(write_file, switch_database):
    """Group a uses 1 slot of its 2 on ap1 for three days."""
    history_path = write_file("1/history", make_daily_jobs(0, 3))
    api.ingest(history_path, config=write_file("groups.conf", CONFIG), pool_size=10, at=T0)


def list_warned_schedds(warnings):
    return [warning.partition(":")[0] for warning in warnings]


@pytest.mark.parametrize(
    "ads_text",
    [UNREAD_SUBMITTER_AD, make_schedd_ad("ap1") + make_schedd_ad("ap2", "CM.example.org:9618"), make_schedd_ad("ap2")],
    ids=["submitter ad", "all schedd ads", "its schedd ad"],
)
def test_unread_schedd_is_named_by_ingest_once_and_by_status_until_read(ingest_ads, run_cli, ads_text):
    assert list_warned_schedds(ingest_ads(ads_text).warnings) == ["ap2"]
    assert ingest_ads(ads_text, make_tagged_submitter_ad("c.cy@x", "ap2")).warnings == []
    assert list_warned_schedds(api.status().warnings) == ["ap2"]
    assert run_cli("status", "--nagios", "--max-age", "10000d").out.startswith("USERPRIO WARNING - ap2: ")

    assert ingest_ads(make_daily_jobs(0, 3, "b.bob", "ap2")).warnings == []
    assert api.status().warnings == []


@pytest.mark.parametrize(
    ("group", "expected_unused_hours", "expected_unknown_hours"), [("a", 24, 0), ("b", 0, 72), ("c", 120, 0)]
)
def test_unread_schedd_makes_only_quota_of_its_submitters_unknown(
    ingest_ads, group, expected_unused_hours, expected_unknown_hours
):
    ingest_ads(UNREAD_SUBMITTER_AD)
    assert get_report_hours(group, "unused", "unknown", **SECOND_DAY) == [expected_unused_hours, expected_unknown_hours]


def test_unread_schedd_is_named_by_usage(ingest_ads):
    ingest_ads(UNREAD_SUBMITTER_AD)
    assert list_warned_schedds(api.usage(**SECOND_DAY).warnings) == ["ap2"]


def test_unread_schedd_without_submitters_does_not_affect_reports(ingest_ads):
    ingest_ads(make_schedd_ad("ap2"))
    assert api.report(**SECOND_DAY).warnings == []
    assert get_report_hours("b", "unused", "unknown", **SECOND_DAY) == [72, 0]


@pytest.mark.parametrize("entry", [IGNORE_ENTRY, '[[schedd]]\nname = "ap2"\nuntil = 2020-01-01\n'])
def test_ignored_or_retired_schedd_is_not_missing(ingest_ads, write_file, entry):
    assert ingest_ads(UNREAD_SUBMITTER_AD, site=write_file("site.toml", entry)).warnings == []
    assert api.status().warnings == []
    assert api.report(**SECOND_DAY).warnings == []
    assert get_report_hours("b", "unused", "unknown", **SECOND_DAY) == [72, 0]


def test_ignore_must_be_boolean(write_file):
    with pytest.raises(Error, match="true or false"):
        api.ingest(site=write_file("site.toml", IGNORE_ENTRY.replace("true", '"yes"')))


@pytest.mark.parametrize(
    "ads_text",
    [
        make_schedd_ad("ap1") + make_tagged_submitter_ad("b.bob@x", "AP1"),
        make_schedd_ad("ap2") + make_tagged_submitter_ad("b.bob@x", "ap2", tag="cm.example.org"),
        make_schedd_ad("ap1") + make_schedd_ad("ap2", "cm.partner.org"),
    ],
    ids=["only schedd", "flocked submitter", "other collector"],
)
def test_read_or_flocking_schedd_causes_no_warning(ingest_ads, ads_text):
    assert ingest_ads(ads_text).warnings == []
    assert api.status().warnings == []


def test_schedd_with_forwarding_collector_belongs_to_pool(ingest_ads):
    summary = ingest_ads(make_schedd_ad("ap1"), make_schedd_ad("ap2", "ap2.example.org"), UNREAD_SUBMITTER_AD)
    assert list_warned_schedds(summary.warnings) == ["ap2"]


def test_only_schedd_of_pool_causes_no_warning_before_it_is_read(ingest_ads):
    assert ingest_ads(UNREAD_SUBMITTER_AD, db="other.db").warnings == []


def test_merge_reports_unread_schedd_of_source_once(ingest_ads):
    ingest_ads(UNREAD_SUBMITTER_AD, db="other.db")
    assert list_warned_schedds(api.ingest("other.db").warnings) == ["ap2"]
    assert api.ingest("other.db").warnings == []


def test_ads_and_history_in_any_order_give_same_unread_schedds(write_file):
    paths = [
        "1/history",
        write_file("schedds.ads", make_schedd_ad("ap1"), make_schedd_ad("ap3", "cm.partner.org")),
        write_file("submitters.ads", UNREAD_SUBMITTER_AD),
    ]
    for index, permutation in enumerate(itertools.permutations(paths)):
        for path in permutation:
            api.ingest(path, db=f"order{index}.db")
        assert list_warned_schedds(api.status(db=f"order{index}.db").warnings) == ["ap2"]
