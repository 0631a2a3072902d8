"""Empty configurations, quoted numbers, mixed daemon ads and unavailable slots."""

import html
import itertools
import json
import os
import re

import pytest

from tests.support.ad_builders import (
    ABC_CONFIG,
    HOUR,
    T0,
    format_long_ad,
    make_accountant_dump,
    make_job_ad,
    make_submitter_ad,
    map_column_by_key,
)
from tests.support.usage_queries import get_nonzero_usage_by_key, get_usage_totals
from userprio import api
from userprio.condor.accountant_ads import read_accountant_file
from userprio.core.classad_values import unquote_number
from userprio.core.errors import Error

SYNTAXES = ["long", "json", "jsonl", "xml"]
QUOTA_CONFIG = "GROUP_NAMES = a\nGROUP_QUOTA_DYNAMIC_a = 1\n"


def make_daemon_ad(ad_type, name, **attributes):
    return format_long_ad({"MyType": f'"{ad_type}"', "Name": f'"{name}"', "LastHeardFrom": T0} | attributes) + "\n"


SLOT_AD = make_daemon_ad("Machine", "slot1@n1", Cpus=8, SlotWeight=8)
MASTER_AD = make_daemon_ad("DaemonMaster", "n1")
SCHEDD_AD = make_daemon_ad("Scheduler", "ap@x", IdleJobs=100)
SUBMITTER_AD = make_submitter_ad("a.u@x", T0, idle_slots=3, running_slots=2)
ACCOUNTING_AD = make_daemon_ad(
    "Accounting", "a.u@x", IsAccountingGroup="false", Priority=700.0, LastUpdate=T0, UpdateSequenceNumber=1
)


def quote_numbers(text):
    return re.sub(r"(?m)^(\w+) = ([\d.]+)$", r'\1 = "\2"', text)


def convert_ads(text, syntax):
    """Return the long-format ads in `text`, whose values are JSON literals, in `syntax`."""
    ads = [dict(line.split(" = ") for line in ad.splitlines()) for ad in text.strip().split("\n\n")]
    ads = [{name: json.loads(value) for name, value in ad.items()} for ad in ads]

    def format_xml_attribute(name, value):
        tag = {str: "s", int: "i", float: "r"}.get(type(value))
        element = f"<{tag}>{html.escape(str(value))}</{tag}>" if tag else f'<b v="{"t" if value else "f"}"/>'
        return f'<a n="{name}">{element}</a>\n'

    xml_ads = "".join(f"<c>\n{''.join(itertools.starmap(format_xml_attribute, ad.items()))}</c>\n" for ad in ads)
    return {
        "long": text,
        "json": json.dumps(ads, indent=2) + "\n",
        "jsonl": "".join(f"{json.dumps(ad)}\n" for ad in ads),
        "xml": f"<classads>\n{xml_ads}</classads>\n",
    }[syntax]


def get_quota_column(key, **options):
    return map_column_by_key(api.quotas(**options).rows, "group", key)


@pytest.mark.parametrize("text", ["", " \t\r\n\n", "\ufeff"])
@pytest.mark.parametrize("config_path", ["conf/empty.conf", "conf"])
def test_empty_config_fails_and_keeps_the_stored_one(ingest_ads, write_file, run_cli, text, config_path):
    ingest_ads(make_job_ad(1, "a.b.u"), config=ABC_CONFIG)
    write_file("conf/empty.conf", text)

    exit_code, _, stderr = run_cli("ingest", "--config", config_path, "--replace")

    assert exit_code == 1
    assert f"--config: {config_path} is empty" in stderr
    assert get_nonzero_usage_by_key("group") == {"a.b": 1}


def test_empty_config_from_a_pipe_fails():
    read_descriptor, write_descriptor = os.pipe()
    os.close(write_descriptor)

    with open(read_descriptor), pytest.raises(Error, match="is empty"):
        api.ingest(config=[f"/dev/fd/{read_descriptor}"])


def test_empty_config_directory_does_not_block_the_history(write_file, run_cli):
    os.mkdir("config.d")

    assert run_cli("ingest", "--config", "config.d", write_file("history", make_job_ad(1)))[0] == 1
    assert get_usage_totals()["slot_hours"] == 1


def test_empty_config_beside_another_path_fails(write_file):
    with pytest.raises(Error, match=r"second\.conf is empty"):
        api.ingest(config=[write_file("first.conf", ABC_CONFIG), write_file("second.conf")])


def test_empty_file_in_a_config_directory_is_accepted(write_file):
    write_file("config.d/1.conf", ABC_CONFIG)
    write_file("config.d/2.conf")

    assert api.ingest(config=["config.d"]).configurations == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [("4", 4), (" -4.5 ", -4.5), ("3.6E+03", 3600), ("", ""), ("nan", "nan"), ("1,000", "1,000"), ("4 GB", "4 GB")],
)
def test_unquote_number_converts_only_decimal_numbers(text, expected):
    assert unquote_number(text) == expected


@pytest.mark.parametrize("syntax", [*SYNTAXES, "history"])
def test_quoted_numbers_in_job_ads_are_numbers(ingest_ads, syntax):
    has_banner = syntax == "history"
    ads = (make_job_ad(number, seconds=10 * HOUR, cores=4, banner=has_banner, RequestGPUs=2) for number in (1, 2, 3))
    text = quote_numbers("".join(ads))

    assert ingest_ads(text if has_banner else convert_ads(text, syntax)).warnings == []
    assert get_usage_totals()["slot_hours"] == 3 * 10 * 4
    assert get_usage_totals()["gpu_hours"] == 3 * 10 * 2


def test_quoted_number_in_a_kept_attribute_stays_text(ingest_ads):
    ingest_ads(make_job_ad(1, ProjectName='"007"'))

    assert get_nonzero_usage_by_key("ProjectName") == {"007": 1}


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_quoted_numbers_in_collector_ads_are_numbers(ingest_ads, syntax):
    ingest_ads(convert_ads(quote_numbers(SLOT_AD + SUBMITTER_AD), syntax), config=QUOTA_CONFIG)

    assert get_quota_column("subtree_quota")["a"] == 8
    assert get_quota_column("requested", at=T0)["a"] == 3 + 2


def test_quoted_number_in_a_slot_weight_expression_is_a_number(ingest_ads):
    ingest_ads(make_daemon_ad("Machine", "slot1@n1", Cpus='"8"', SlotWeight="Cpus * 2"), config=QUOTA_CONFIG)

    assert get_quota_column("subtree_quota")["a"] == 16


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_quoted_numbers_in_an_accountant_dump_are_numbers(write_file, syntax):
    text = convert_ads(quote_numbers(make_accountant_dump(T0, {"a.u@x": (2, T0)})), syntax)

    [snapshot] = read_accountant_file(str(write_file("dump", text)), None, 0)

    assert snapshot.timestamp == T0
    assert snapshot.ads[-1]["WeightedAccumulatedUsage"] == 2 * HOUR


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize("first_index", range(5))
def test_mixed_ads_count_as_their_own_types(ingest_ads, write_file, syntax, first_index):
    ads = [SLOT_AD, MASTER_AD, SUBMITTER_AD, SCHEDD_AD, ACCOUNTING_AD]
    text = convert_ads("".join(ads[first_index:] + ads[:first_index]), syntax)

    summary = ingest_ads(text, config=QUOTA_CONFIG)

    assert (summary.samples, summary.snapshots) == (2, 1)
    assert get_quota_column("subtree_quota")["a"] == 8
    assert get_quota_column("requested", demand=[str(write_file("any.ads", text))])["a"] == 3 + 2


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_mixed_ads_with_job_ads_charge_the_jobs(ingest_ads, syntax):
    ingest_ads(convert_ads(SLOT_AD + make_job_ad(1, banner=False) + MASTER_AD, syntax))

    assert get_usage_totals()["slot_hours"] == 1


def test_mixed_ads_as_slots_option_give_the_pool_of_the_slot_ads(ingest_ads, write_file):
    ingest_ads(make_job_ad(1, QDate=T0), config=QUOTA_CONFIG)
    mixed_path = write_file("any.ads", SUBMITTER_AD, SLOT_AD, MASTER_AD)

    assert api.replay(slots=mixed_path).rows == api.replay(slots=write_file("slots.ads", SLOT_AD)).rows


def test_ads_of_only_other_daemons_are_an_error(ingest_ads):
    with pytest.raises(Error, match="not job history"):
        ingest_ads(MASTER_AD)


@pytest.mark.parametrize(
    ("attributes", "expected_cause"),
    [
        ({"State": '"Unclaimed"'}, "matching"),
        ({"State": '"Drained"'}, "unavailable slots"),
        ({"State": '"Owner"'}, "unavailable slots"),
        ({"State": '"Unclaimed"', "Draining": "true"}, "unavailable slots"),
    ],
)
def test_explain_counts_only_available_slots_as_free(ingest_ads, attributes, expected_cause):
    claimed_slot = make_daemon_ad("Machine", "slot1@n1", Cpus=2, State='"Claimed"')
    other_slot = make_daemon_ad("Machine", "slot1@n2", Cpus=6, **attributes)
    ingest_ads(claimed_slot, other_slot, SUBMITTER_AD, config=QUOTA_CONFIG)

    assert api.quotas(explain="a").facts["explanation"]["limited_by"] == expected_cause


@pytest.mark.parametrize("is_dump_first", [True, False])
def test_numbered_dump_concatenated_with_slot_ads_counts_as_its_own_type(ingest_ads, is_dump_first):
    dump = make_accountant_dump(T0, {"a.u@x": (2, T0)})  # As from condor_userprio -l, no blank line ends it.

    summary = ingest_ads(dump + SLOT_AD if is_dump_first else SLOT_AD + dump)

    assert (summary.samples, summary.snapshots) == (1, 1)


def test_quoted_numbers_in_the_accountant_log_are_numbers(write_file):
    path = write_file("log", '101 Customer.a.u@x * *\n103 Customer.a.u@x WeightedAccumulatedUsage "7200.0"\n')

    [snapshot] = read_accountant_file(str(path), T0, 0)

    assert map_column_by_key(snapshot.ads, "Name", "WeightedAccumulatedUsage")["a.u@x"] == 2 * HOUR


def test_history_without_final_newline_has_all_its_jobs(write_file):
    path = write_file("history", make_job_ad(1), make_job_ad(2).rstrip())

    assert api.ingest([path]).jobs == 2
