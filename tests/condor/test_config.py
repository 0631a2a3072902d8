"""Reading configuration files, compared with the recorded output of condor_config_val."""

import re

import pytest

from tests.support.ad_builders import ABC_CONFIG, BUSY_POOL, read_cases
from userprio.condor.config.loader import ConfigSyntaxError, build_negotiator_config, read_config, read_config_override
from userprio.condor.expressions import evaluate_expression
from userprio.core.errors import Error
from userprio.core.negotiator.config import KNOB_NAME_PATTERN, NegotiatorConfig


@pytest.mark.parametrize("case", read_cases("config-cases.jsonl"), ids=lambda case: case["name"])
def test_recorded_config_matches_condor_config_val(write_file, case):
    for file_name, text in case.get("files", {}).items():
        write_file(file_name, text)
    path = str(write_file("main.conf", case["config"]))
    if case.get("error"):
        with pytest.raises(ConfigSyntaxError, match=r"main\.conf"):
            read_config([path])
    else:
        actual_knobs = {knob.upper(): value for knob, value in read_config([path]).knobs.items()}
        expected_knobs = {
            knob.upper(): value for knob, value in case["expected"].items() if re.fullmatch(KNOB_NAME_PATTERN, knob)
        }
        assert {knob: actual_knobs.get(knob) for knob in expected_knobs} == expected_knobs


@pytest.mark.parametrize(
    "text",
    [
        "include command : touch ran",
        "include command into ran : echo",
        "BAR = |\ninclude : touch ran $(BAR)",
        "LOCAL_CONFIG_FILE = touch ran |",
    ],
)
def test_config_with_command_include_raises_error_without_running_it(write_file, tmp_path, text):
    with pytest.raises(Error, match=r"would run a program.*condor_config_val -dump"):
        read_config([str(write_file("main.conf", text, "\n"))])
    assert not (tmp_path / "ran").exists()


def test_foreign_config_is_isolated_from_local_config(write_file, monkeypatch):
    local_config_path = write_file("local/condor_config", "GROUP_QUOTA_a = 99\n")
    monkeypatch.setenv("CONDOR_CONFIG", str(local_config_path))
    monkeypatch.setenv("_CONDOR_GROUP_QUOTA_a", "98")
    assert read_config([str(write_file("foreign/main.conf", "GROUP_NAMES = a\n"))]).get_text("GROUP_QUOTA_a") == ""
    for line in (
        f"LOCAL_CONFIG_DIR = {local_config_path.parent}",
        f"include : {local_config_path}",
        "GROUP_QUOTA_a = $(DETECTED_CPUS)",
    ):
        with pytest.raises(Error, match=r"machine.*condor_config_val -dump"):
            read_config([str(write_file("foreign/main.conf", line, "\n"))])
    dump_text = f"# Configuration from machine: cm\nGROUP_QUOTA_a = 1\nLOCAL_CONFIG_FILE = {local_config_path}\n"
    assert read_config([str(write_file("foreign/dump", dump_text))]).get_text("GROUP_QUOTA_a") == "1"


def test_config_from_dump_equals_config_from_source_file():
    dump_config = read_config([str(BUSY_POOL / "config/config_val-dump.txt.gz")])
    file_config = read_config([str(BUSY_POOL / "config/groups.conf")])
    assert dump_config.groups == file_config.groups
    assert dump_config.half_life_seconds == 120
    assert dump_config.accounting_domain == ""
    assert file_config.accounting_domain == ""


def test_config_directory_is_read_in_name_order_and_later_paths_override(write_file, tmp_path):
    write_file("config.d/10-groups", ABC_CONFIG)
    write_file("config.d/20-overrides", "GROUP_QUOTA_a = 11\nGROUP_QUOTA_a.b = 6\n")
    write_file("config.d/30-old.rpmsave", "GROUP_QUOTA_a = 12\n")
    config = read_config([str(tmp_path / "config.d"), str(write_file("last", "$ cat last\nGROUP_QUOTA_a.b = 7\n"))])
    assert [config.groups[group_name].config_quota for group_name in ("a", "a.b", "a.c")] == [11, 7, 5]


@pytest.mark.parametrize(
    "line",
    [
        "GROUP_QUOTA_a = 10 # note",
        'GROUP_QUOTA_a = "10"',
        "GROUP_QUOTA_a = -1",
        "GROUP_QUOTA_DYNAMIC_a = 30",
        "GROUP_ACCEPT_SURPLUS = yes",
        "GROUP_AUTOREGROUP_a = T",
    ],
)
def test_ingest_with_invalid_knob_value_reports_file_and_line(run_cli, write_file, tmp_path, line):
    write_file("more.conf", f"\n{line}\n")
    result = run_cli("ingest", "--config", write_file("main.conf", "GROUP_NAMES = a\ninclude : more.conf\n"))
    assert result.code == 1
    assert result.err.startswith(
        f"userprio: more.conf:2: {line.replace(' =', ' is')}, which stops the negotiator; write"
    )
    assert not (tmp_path / "test.db").exists()


LONG_CYCLE = "\n".join(f"M{index} = $(M{(index + 1) % 100})" for index in range(100))
MACRO_CYCLES = {
    "pair": ("A = $(B)\nB = $(A)\nGROUP_NAMES = $(A)", "A, B"),
    "quotas": ("GROUP_QUOTA_a = $(GROUP_QUOTA_b)\nGROUP_QUOTA_b = $(group_quota_a)", "GROUP_QUOTA_A, GROUP_QUOTA_B"),
    "indirect": ("A = 1 + $(B)\nB = $(A)\nC = $(A)\nGROUP_QUOTA_a = 2 * $(C)", "A, B"),
    "unreferenced": ("A = $(B)\nB = $(A)", "A, B"),
    "self in function": ("A = $INT(A)\nGROUP_QUOTA_a = $(A)", "A"),
    "self in default": ("A = $(UNSET:$(A))\nGROUP_QUOTA_a = $(A)", "A"),
    "self by computed name": ("A = $($(NAME))\nNAME = A\nGROUP_QUOTA_a = $(A)", "A"),
    "appended": ("A = $(B)\nA = $(A) 1\nB = $(A)\nGROUP_NAMES = $(A)\nGROUP_NAMES = $(GROUP_NAMES) b", "A, B"),
    "multiline": ("A = 1 \\\n + $(B)\nB @=end\n$(A)\n@end", "A, B"),
    "prefix": ("A = $(B)\nB = 1\nNEGOTIATOR.B = $(A)", "A, NEGOTIATOR.B"),
    "built-in default": ("LOCAL_DIR = $(SPOOL)", "LOCAL_DIR"),
    "local file path": ("A = $(B)\nB = $(A)\nLOCAL_CONFIG_FILE = $(A)", "A, B"),
    "long": (LONG_CYCLE, ", ".join(f"M{index}" for index in range(20)) + " and more"),
}


@pytest.mark.parametrize(("text", "expected_macros"), MACRO_CYCLES.values(), ids=MACRO_CYCLES)
def test_config_with_macro_cycle_raises_error_naming_macros(write_file, text, expected_macros):
    with pytest.raises(ConfigSyntaxError, match=rf"main\.conf:\d: there is a macro cycle through {expected_macros};"):
        read_config([str(write_file("main.conf", text, "\n"))])


def test_config_with_overlapping_macro_cycles_raises_error_naming_macros(write_file):
    path = write_file("main.conf", "A = $(B) $(C)\nB = $(A) $(C)\nC = $(A) $(B)\nGROUP_QUOTA_a = $(A)\n")
    with pytest.raises(ConfigSyntaxError, match="cannot expand A, B, C, GROUP_QUOTA_A;"):
        read_config([str(path)])


def test_config_with_macro_cycle_under_local_name_raises_error_naming_macros(write_file):
    path = write_file("main.conf", "NEG2.A = 1 $(B)\nNEG2.B = 2 $(A)\nGROUP_QUOTA_a = $(A)\n")
    with pytest.raises(ConfigSyntaxError, match=r"macro cycle through NEG2\.A, NEG2\.B;"):
        read_config([str(path)], negotiator_name="NEG2")


def test_set_option_that_closes_macro_cycle_raises_error(write_file):
    path = write_file("main.conf", "A = 1\nGROUP_NAMES = a\nGROUP_QUOTA_a = $(A)\n")
    with pytest.raises(ConfigSyntaxError, match="macro cycle through GROUP_QUOTA_A"):
        read_config_override([str(path)], ["A=$(GROUP_QUOTA_a)"], None)


def test_config_with_direct_self_reference_appends_to_previous_value(write_file):
    path = write_file("main.conf", "GROUP_NAMES = a\nGROUP_NAMES = $(GROUP_NAMES), b\n")
    assert read_config([str(path)]).get_text("GROUP_NAMES") == "a, b"


@pytest.mark.parametrize(
    ("submitter", "expected_factor"), [("a.u@x", 10), ("a.b.u@x", 10), ("nice-user.u@x", 1e10), ("u@elsewhere", 1e7)]
)
def test_priority_factor_depends_on_group_nice_user_and_domain(submitter, expected_factor):
    config = build_negotiator_config(
        {
            "GROUP_NAMES": "a, a.b",
            "GROUP_PRIO_FACTOR_a": "2 * 5",
            "DEFAULT_PRIO_FACTOR": "10*50",
            "ACCOUNTANT_LOCAL_DOMAIN": "x",
        }
    )
    group_name = config.tree.resolve_submitter_group(submitter).name
    assert config.get_priority_factor(submitter, group_name) == expected_factor


@pytest.mark.parametrize(
    ("knob_overrides", "expected_group_a", "expected_group_b"),
    [
        ({"group_quota_A": "7"}, (7, False), (0.5, False)),
        ({"GROUP_QUOTA_DYNAMIC_b": ""}, (3, False), (0, False)),
        ({"GROUP_ACCEPT_SURPLUS": "true"}, (3, True), (0.5, True)),
        ({"GROUP_ACCEPT_SURPLUS_b": "true"}, (3, False), (0.5, True)),
    ],
)
def test_config_with_base_config_reuses_only_unchanged_groups(knob_overrides, expected_group_a, expected_group_b):
    knobs = {"GROUP_NAMES": "a b", "GROUP_QUOTA_a": "3", "GROUP_QUOTA_DYNAMIC_b": "0.5"}
    base_config = NegotiatorConfig(knobs, evaluate_expression)
    groups = NegotiatorConfig(knobs | knob_overrides, evaluate_expression, base_config=base_config).groups
    for group_name, (expected_quota, expected_accepts_surplus) in (("a", expected_group_a), ("b", expected_group_b)):
        assert groups[group_name].config_quota == expected_quota
        assert groups[group_name].accepts_surplus == expected_accepts_surplus
