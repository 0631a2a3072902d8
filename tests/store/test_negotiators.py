"""Negotiators: their knobs, the variants of their accountant dumps, and their identity across failovers."""

import pytest

from tests.support.ad_builders import (
    BUSY_POOL,
    DAY,
    HOUR,
    T0,
    format_long_ad,
    make_accountant_dump,
    make_job_ad,
    make_submitter_ad,
    map_column_by_key,
)
from userprio import api
from userprio.condor.addresses import find_flocked_in_pools
from userprio.condor.collector_ads import summarize_slot_ads
from userprio.condor.config.loader import build_negotiator_config
from userprio.condor.formats.detection import ContentType
from userprio.condor.pool.client import build_text_source
from userprio.core.accountant.failover import group_negotiator_aliases
from userprio.core.accountant.snapshot import Snapshot
from userprio.core.errors import Error
from userprio.core.negotiator.pool import MachineSet
from userprio.store import schema
from userprio.store.database import open_writer
from userprio.store.negotiators import load_negotiator_names, register_negotiator, save_negotiator_observation
from userprio.store.samples import load_machine_sample, save_machine_sample
from userprio.store.snapshots import save_live_snapshot

EQUAL_QUOTAS_CONFIG = "GROUP_NAMES = a b\nGROUP_QUOTA_DYNAMIC_a = 0.5\nGROUP_QUOTA_DYNAMIC_b = 0.5\n"
PREFIX_MAP_CONFIG = EQUAL_QUOTAS_CONFIG + "NEGOTIATOR_CLASSAD_USER_MAP_NAMES = Other, GROUP_PREFIX\n"


def make_slot_ad(slot_name, **overrides):
    """Return the collector ad of the slot `slot_name`, whose weight is its core count by default."""
    attributes = {"MyType": '"Machine"', "Name": f'"{slot_name}"', "SlotWeight": "Cpus", "LastHeardFrom": T0}
    return format_long_ad(attributes | overrides) + "\n"


def make_accounting_ad(name, **overrides):
    """Return the accountant's ad for `name`, which is a submitter if it contains "@" and otherwise a group."""
    attributes = {
        "Name": f'"{name}"',
        "IsAccountingGroup": "@" not in name,
        "Priority": 500.0,
        "PriorityFactor": 1000.0,
        "WeightedAccumulatedUsage": 3600.0,
        "WeightedResourcesUsed": 0.0,
    }
    return format_long_ad(attributes | overrides) + "\n"


@pytest.mark.parametrize(
    ("knob_lines", "expected_pool_size"),
    [
        ("", 8 + 4 + 2),
        ("GROUP_DYNAMIC_MACH_CONSTRAINT = Admin =!= true", 8 + 2),
        ("GROUP_DYNAMIC_MACH_CONSTRAINT = false\nNEGOTIATOR_SLOT_POOLSIZE_CONSTRAINT = Admin", 4),
        ("SLOT_WEIGHT = 10 * Cpus", 8 + 4 + 20),
        ("SLOT_WEIGHT = Cpus + 10 * GPUs\nFORCE_NEGOTIATOR_SLOT_WEIGHT = true", 28 + 1 + 1),
    ],
)
def test_pool_size_from_slot_ads_applies_constraint_and_weight_knobs(ingest_ads, knob_lines, expected_pool_size):
    ingest_ads(
        make_slot_ad("s@1", Cpus=8, GPUs=2),
        make_slot_ad("s@2", Cpus=4, Admin=True),
        make_slot_ad("s@3", Cpus=2, SlotWeight="Nothing"),
        config=f"{EQUAL_QUOTAS_CONFIG}{knob_lines}\n",
    )
    assert api.quotas().facts["pool_size"] == expected_pool_size


def test_machine_classes_for_partitionable_slots_include_their_dynamic_slots():
    slot_ads = [
        make_slot_ad("slot1@static", Cpus=1, Memory=2000),
        make_slot_ad("slot2@static", Cpus=1, Memory=2000),
        make_slot_ad(
            "slot1@p", PartitionableSlot=True, Cpus=0, Memory=1, TotalSlotCpus=8, TotalSlotMemory=64, TotalSlotGPUs=2
        ),
        make_slot_ad("slot1@q", PartitionableSlot=True, Cpus=5, Memory=60),
        make_slot_ad("slot1@excluded", Cpus=99),
        make_slot_ad("slot1_1@p", DynamicSlot=True, Cpus=3, Memory=4, GPUs=2),
        make_slot_ad("slot1_1@q", DynamicSlot=True, Cpus=3, Memory=4, GPUs=2),
    ]
    config = build_negotiator_config({"NEGOTIATOR_SLOT_CONSTRAINT": "Cpus < 99"})
    summary = summarize_slot_ads(build_text_source("slots", "".join(slot_ads), ContentType.SLOTS), config)
    assert summary.machine_classes == [MachineSet(2, 1, 2000, 0, False), MachineSet(2, 8, 64, 2, True)]


def test_machine_sample_when_unchanged_or_empty_is_not_stored(switch_database):
    small_pool = [MachineSet(2, 8, 64, 0, True)]
    large_pool = [MachineSet(3, 8, 64, 0, True)]
    with open_writer(None) as connection:
        negotiator = register_negotiator(connection, "cm")
        assert load_machine_sample(negotiator, T0) is None
        for hour, machine_sets in enumerate([small_pool, small_pool, large_pool, large_pool, []]):
            save_machine_sample(negotiator, T0 + hour * HOUR, machine_sets)
        samples = [load_machine_sample(negotiator, T0 + hour * HOUR) for hour in (-1, 1, 2, 9)]
        assert samples == [small_pool, small_pool, large_pool, large_pool]
        assert len(connection.execute(schema.machine_samples.select()).all()) == 2


def test_submitters_excluded_from_matchmaking_request_no_slots(ingest_ads):
    # An attribute line belongs to the ad that follows it.
    ingest_ads(
        make_submitter_ad("a.ann@x", T0, 5, 1),
        "Banned = true\n" + make_submitter_ad("b.bo@x", T0, 7, 2),
        "SkipMatchmaking = true\n" + make_submitter_ad("b.cy@x", T0, 9, 1),
        config=EQUAL_QUOTAS_CONFIG + "NEGOTIATOR_SUBMITTER_CONSTRAINT = Banned =!= true\n",
    )
    rows = api.quotas(pool_size=10).rows
    assert [row["requested"] for row in rows] == [0, 6, 0]
    assert [row["in_use"] for row in rows] == [0, 1, 3]


@pytest.mark.parametrize("is_map_in_file", [False, True])
def test_group_prefix_map_reassigns_requested_slots_but_not_slots_in_use(ingest_ads, write_file, is_map_in_file):
    map_text = '# domains\n* one.org a\n* /^(B)\\.edu$/i \\1\n* "one.org" b\n'
    if is_map_in_file:
        knob_lines = f"CLASSAD_USER_MAPFILE_GROUP_PREFIX = {write_file('map', map_text)}\n"
    else:
        knob_lines = f"CLASSAD_USER_MAPDATA_GROUP_PREFIX @=end\n{map_text}@end\n"
    ingest_ads(
        make_submitter_ad("u@one.org", T0, 2, 1),
        make_submitter_ad("u@b.edu", T0, 4, 1),
        make_submitter_ad("u@none.org", T0, 8, 1),
        config=PREFIX_MAP_CONFIG + knob_lines,
    )
    rows = api.quotas(pool_size=10).rows
    assert [row["requested"] for row in rows] == [9, 3, 5]
    assert [row["in_use"] for row in rows] == [3, 0, 0]


def test_submitter_ads_with_missing_prefix_map_file_are_rejected(ingest_ads):
    config_text = PREFIX_MAP_CONFIG + "CLASSAD_USER_MAPFILE_GROUP_PREFIX = /nonexistent/map\n"
    with pytest.raises(Error, match="requires /nonexistent/map"):
        ingest_ads(make_submitter_ad("u@x", T0, 1, 1), config=config_text)


def test_knobs_with_local_name_prefix_take_precedence(write_file):
    config_path = write_file(
        "g.conf",
        "GROUP_NAMES = a\n",
        "NEG2.GROUP_NAMES = $(GROUP_NAMES) c\nNEG2.GROUP_QUOTA_c = $(N)\nneg2.N = 3\nN = 4\nGROUP_QUOTA_a = $(N)\n",
        "NEGOTIATOR.GROUP_QUOTA_c = 9\n",
    )

    def load_config_quotas(**options):
        return [row["config_quota"] for row in api.quotas(config=config_path, pool_size=20, **options).rows[1:]]

    assert load_config_quotas() == [4]
    assert load_config_quotas(name="cm.example.org") == [4]
    assert load_config_quotas(name="NEG2@cm.example.org") == [3, 3]
    assert load_config_quotas(name="NEG2", set=["GROUP_QUOTA_c=5"]) == [3, 5]


def test_local_config_dir_is_read_only_if_file_is_condor_config(write_file, monkeypatch):
    groups_path = write_file("share/10-groups", "GROUP_NAMES = a\nGROUP_QUOTA_a = 7\n")
    write_file("share/20-old.rpmsave", "\0")
    root_config_path = write_file("etc/condor_config", f"LOCAL_CONFIG_DIR = {groups_path.parent}\n")
    with pytest.raises(Error, match="belongs to this machine"):
        api.check(config=root_config_path)

    monkeypatch.setenv("CONDOR_CONFIG", str(root_config_path))
    assert map_column_by_key(api.quotas(config=root_config_path, pool_size=9).rows, "group", "quota")["a"] == 7


def test_check_with_override_of_unused_knob_is_rejected(run_cli, write_file):
    config_path = write_file("g.conf", "N = 5\nGROUP_NAMES = a\nGROUP_QUOTA_a = $(N)\n")
    assert run_cli("check", "--config", config_path, "--set", "QUOTA_a=5").code == 2
    assert run_cli("check", "--config", config_path, "--set", "N=6").code == 0


def test_check_reports_jobs_with_acct_group_but_no_accounting_group(ingest_ads):
    ingest_ads(
        make_job_ad(1, None, AcctGroup='"a"'), make_job_ad(2, "a.u", AcctGroup='"a"'), config=EQUAL_QUOTAS_CONFIG
    )
    [finding] = api.check().rows
    assert finding["message"].partition(",")[0] == "jobs of alice@x have AcctGroup a but no AccountingGroup"


def test_pool_size_as_percentage_scales_stored_pool_size(ingest_ads):
    ingest_ads(config=EQUAL_QUOTAS_CONFIG, pool_size=50)
    assert map_column_by_key(api.quotas(pool_size="+20%", demand={"a": 1}).rows, "group", "quota")["a"] == 30


@pytest.mark.parametrize("limit_name", ["matlab2024", "lic2", "sw_1"])
def test_concurrency_limit_ending_in_digits_does_not_change_table(write_file, limit_name):
    counters = {"u@x": (1, 1)}
    expected_rows = api.table(inputfile=write_file("without_limit", make_accountant_dump(T0, counters))).rows
    dump_text = make_accountant_dump(T0, counters, **{f"ConcurrencyLimit_{limit_name}": 1.0})
    assert api.table(inputfile=write_file("with_limit", dump_text)).rows == expected_rows


def test_modular_dump_with_root_group_is_treated_as_complete_snapshot(ingest_ads):
    for day, ad_names in enumerate([["<none>", "ann@x", "deleted@x"], ["<none>", "ann@x"], ["selected@x"]]):
        ingest_ads(*(make_accounting_ad(name, LastUpdate=T0 + day * DAY) for name in ad_names))
    assert [row["Name"] for row in api.table().rows] == ["<none>", "ann@x", "selected@x"]


def test_accountant_log_key_with_spaces_is_parsed_as_one_name(write_file):
    log_lines = ["107 1 CreationTimestamp 1", "101 Accountant. * *", f"103 Accountant. LastUpdateTime {T0}"]
    for name, usage_seconds in (("big", 1), ("big lab.bo@x", 2), ("a b c@x", 3)):
        log_lines += [f"101 Customer.{name} * *", f"103 Customer.{name} WeightedAccumulatedUsage {usage_seconds}.0"]
    rows = api.table(inputfile=write_file("log", "\n".join([*log_lines, "102 Customer.a b c@x\n"]))).rows
    assert map_column_by_key(rows, "Name", "WeightedAccumulatedUsage") == {"<none>": 0, "big": 1, "big lab.bo@x": 2}


def test_stored_accountant_log_with_config_matches_inputfile_table(write_file):
    log_path = BUSY_POOL / "snapshots/1798895247-final/Accountantnew.log.gz"
    config_path = write_file("g.conf", "GROUP_NAMES = physics\n")
    api.ingest(log_path)
    stored_rows = api.table(config=config_path).rows
    assert stored_rows == api.table(inputfile=log_path, config=config_path).rows
    assert [row["Name"] for row in stored_rows if row["IsAccountingGroup"]] == ["<none>", "physics"]


def test_report_from_collector_ads_without_parent_group_includes_parent(ingest_ads):
    collector_attributes = {
        "MyType": '"Accounting"',
        "LastUpdate": T0 + HOUR,
        "UpdateSequenceNumber": 1,
        "SubtreeQuota": 10.0,
    }
    ingest_ads(make_accounting_ad("<none>", **collector_attributes), make_accounting_ad("a.b", **collector_attributes))
    ingest_ads(make_job_ad(1, "a.b.ann", seconds=4 * HOUR))
    assert map_column_by_key(api.report().rows, "group", "used_hours") == {"<none>": 4, "a": 4, "a.b": 4}


@pytest.mark.parametrize(
    ("first_timestamps", "second_timestamps", "expected_negotiator_count"),
    [
        ([0], [HOUR], 1),
        ([0, 300, 600], [900, 1200], 1),
        ([0, HOUR, 4 * HOUR, 5 * HOUR], [2 * HOUR, 3 * HOUR], 1),
        ([0, HOUR], [HOUR, 2 * HOUR], 2),
        ([0], [5], 2),
        ([0, 2 * HOUR], [HOUR, 3 * HOUR], 2),
        ([0, HOUR, 2 * HOUR, 3 * HOUR], [HOUR + 900], 2),
        ([0], [], 2),
    ],
)
def test_negotiator_names_without_concurrent_observations_are_aliases(
    first_timestamps, second_timestamps, expected_negotiator_count
):
    observation_times = {"x": first_timestamps, "y": second_timestamps}
    assert len(group_negotiator_aliases(observation_times, {})) == expected_negotiator_count


def test_two_negotiators_with_simultaneous_failover_remain_distinct():
    observation_times = {"cm1": [0, HOUR], "NEG2@cm1": [1, HOUR], "NEG2@cm2": [DAY, 2 * DAY], "cm2": [DAY + 1, 2 * DAY]}
    assert group_negotiator_aliases(observation_times, {}) == [["cm1", "cm2"], ["NEG2@cm1", "NEG2@cm2"]]


def test_accountant_usage_across_failover_and_failback_is_continuous(switch_database, ingest_ads):
    for hour, negotiator_name in enumerate(["cm1", "cm1", "cm2", "cm2", "cm1"]):
        ingest_ads(make_accountant_dump(T0 + hour * HOUR, {"a.u@x": (10 + 2 * hour, 1)}), name=negotiator_name)
    for negotiator_name in (None, "cm1", "CM2"):
        assert api.usage(source="accountant", name=negotiator_name).facts["total"]["slot_hours"] == 8


def test_accountant_usage_after_failback_to_older_counters_is_not_counted_twice(ingest_ads):
    failover_time = T0 + HOUR + 1
    counter_readings = [
        ("cm1", 900, 1),
        ("cm1", 901, 1),
        ("cm2", 2, failover_time),
        ("cm2", 6, failover_time),
        ("cm1", 901, 1),
        ("cm1", 909, 1),
    ]
    for hour, (negotiator_name, usage_hours, begin_usage_time) in enumerate(counter_readings):
        dump_text = make_accountant_dump(T0 + hour * HOUR, {"a.u@x": (usage_hours, begin_usage_time)})
        ingest_ads(dump_text, name=negotiator_name)

    report = api.usage(source="accountant")
    assert report.facts["total"]["slot_hours"] == 1 + 6 + 8
    assert len(report.warnings) == 0

    report = api.usage(source="accountant", since=T0 + 2 * HOUR)
    assert report.facts["total"]["slot_hours"] == 4
    assert len(report.warnings) == 1


@pytest.mark.parametrize(
    ("observations", "expected_negotiator_count"),
    [
        ([("x", "pool1"), ("y", "pool1"), ("x", "pool1")], 1),
        ([("x", "pool1"), ("y", "pool2")], 1),
        ([("x", "pool1"), ("y", "pool2"), ("x", "pool1")], 2),
    ],
)
def test_live_observations_distinguish_failover_from_second_pool(observations, expected_negotiator_count):
    with open_writer(None) as connection:
        for timestamp, (negotiator_name, pool_name) in enumerate(observations, T0):
            save_negotiator_observation(connection, negotiator_name, pool_name, [])
            negotiator = register_negotiator(connection, negotiator_name)
            save_live_snapshot(negotiator, Snapshot(timestamp, [{"Name": "u@x"}]), timestamp)
        assert len(load_negotiator_names(connection)) == expected_negotiator_count


@pytest.mark.parametrize(
    ("schedd_collectors", "flock_to_collectors", "is_flocked_in"),
    [
        (["127.0.0.1:9618?sock=collector"], ["127.0.0.2"], False),
        (["127.0.0.3", "LOCALHOST"], ["127.0.0.1"], False),
        (["127.0.0.1:9620"], ["127.0.0.2"], False),
        (["127.0.0.2"], [], False),
        (["127.0.0.1:9620"], ["localhost"], True),
        (["127.0.0.2"], None, True),
    ],
)
def test_schedd_of_other_collector_that_flocks_to_pool_is_flocked_in(
    schedd_collectors, flock_to_collectors, is_flocked_in
):
    flocked_in_pools = find_flocked_in_pools(["127.0.0.1"], schedd_collectors, flock_to_collectors)
    assert (flocked_in_pools is not None) == is_flocked_in


@pytest.mark.parametrize(
    "command_line",
    [
        "-duration 60",
        "-setprio u@x 2 -duration 60",
        "-setfloor u@x 2 -duration 0",
        "-setfloor u@x 2 -duration 1h",
        "-source jobs -setfactor u@x 2 -duration 60",
        "-source jobs -cancelfloorlease u@x",
    ],
)
def test_lease_with_invalid_flags_is_rejected(run_cli, command_line):
    result = run_cli(*command_line.split())
    assert result.code == 1
    assert result.out == ""
    assert "-duration" in result.err or "a lease requires" in result.err
