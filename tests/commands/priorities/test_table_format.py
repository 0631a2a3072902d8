"""The priority table and the raw ad output, compared with the recorded output of condor_userprio."""

import csv
import io
import re
import subprocess
import sys

import pytest

from tests.support.ad_builders import (
    BUSY_POOL,
    FIXTURES,
    T0,
    format_long_ad,
    make_accountant_dump,
    map_column_by_key,
    read_cases,
    read_text,
    strip_time_since_1970,
)
from userprio import api

TABLE_CASES_DIRECTORY = FIXTURES / "cases/table-cases"
ABC_DUMP_PATH = TABLE_CASES_DIRECTORY / "states/tree-abc.ads"
FINAL_SNAPSHOT_DIRECTORY = BUSY_POOL / "snapshots/1798895247-final"
# Defects of condor_userprio that userprio does not reproduce.
FIXED_QUIRKS = {"previous-row-leak", "constraint-ignored", "names-ignored", "collector-grouporder"}
RECORDED_CASES = [
    pytest.param(state_directory, case, id=f"{state_directory}-{case['name']}")
    for file_name, state_directory in (
        ("cases.jsonl.gz", "states"),
        ("classic-cases.jsonl", "states"),
        ("collector-cases.jsonl.gz", "collector-states"),
    )
    for case in read_cases(f"table-cases/{file_name}")
    if not FIXED_QUIRKS & set((case.get("quirk") or "").split(",")) and case["args"] not in (["-h"], ["-help"])
]
MESSAGE_CASES = read_cases("table-cases/message-cases.jsonl")
ACCOUNTANT_LOG_PREFIX = (
    "101 Accountant. * *\n103 Accountant. LastUpdateTime 1772323200\n"
    "101 Customer.u@x * *\n103 Customer.u@x Priority 2\n"
)


@pytest.mark.parametrize(("state_directory", "case"), RECORDED_CASES)
def test_table_for_recorded_case_matches_condor_userprio(run_cli, set_time_zone, state_directory, case):
    def normalize_output(text):
        lines = text.split("\n")
        if "-classic" in case["args"]:
            lines = [line.rstrip() for line in lines]
        return sorted(lines) if case["ties"] else lines

    set_time_zone(case["tz"])
    dump_path = next((TABLE_CASES_DIRECTORY / state_directory).glob(f"{case['state']}.ads*"))
    result = run_cli("-inputfile", dump_path, "-at", case["now"], *case["args"])
    assert result.code == case["exit"]
    assert normalize_output(result.out) == normalize_output(strip_time_since_1970(case["stdout"]))


@pytest.mark.parametrize(
    "case", [case for case in MESSAGE_CASES if case["exit"] and "help text" not in case["stderr"]], ids=str
)
def test_error_message_for_recorded_case_matches_condor_userprio(run_cli, case):
    assert run_cli(*case["args"]) == (1, "", case["stderr"])


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["-setprio", "a@x", "abc"], "expected a number"),
        (["-setprio", "a@x", "nan"], "expected a number"),
        (["-setfactor", "a@x", "5", "-setprio", "a@x", "2"], "one edit at a time"),
        (["-setprio", "a@x"], "requires 2 parameters"),
        (["-grouprolup"], "did you mean -grouprollup"),
        (["-activefrom", "13", "1", "2026"], "a month, a day and a year"),
        (["-inputfile", "absent"], "Can't open file of userprio ads: absent"),
        (["-inputfile", FIXTURES / "three-jobs/history/history"], "holds job records"),
        (["-inputfile", "/dev/null"], "holds nothing"),
        (["-inputfile", ABC_DUMP_PATH, "-af", "Name Priority"], "Invalid expression"),
        ([], "userprio ingest"),
    ],
)
def test_command_with_invalid_arguments_fails_without_creating_files(run_cli, tmp_path, arguments, expected_message):
    result = run_cli(*arguments)
    assert result.code == 1
    assert result.out == ""
    assert expected_message in result.err
    assert not list(tmp_path.iterdir())


def test_truncated_numbered_dump_is_rejected_or_gives_complete_table(run_cli, write_file):
    dump_text = ABC_DUMP_PATH.read_text()
    expected_output = run_cli("-inputfile", ABC_DUMP_PATH, "-all", "-allusers").out
    for length in range(0, len(dump_text), 7):
        result = run_cli("-inputfile", write_file("truncated", dump_text[:length]), "-all", "-allusers")
        assert result.code == 1 or result.out == expected_output, length


@pytest.mark.parametrize(
    "transform_text",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"\ufeff\n[root@cm ~]# condor_userprio -l -allusers\n{text}[root@cm ~]# ",
        lambda text: re.sub(r"(?m)^\w+", lambda match: match[0].lower(), text),
        lambda text: text.replace(" = ", "=").rstrip(),
        lambda text: text.replace("\n", "\n\n"),
    ],
    ids=["CRLF", "BOM and shell prompts", "lowercase names", "no spaces", "blank lines"],
)
def test_dump_with_copy_paste_artifacts_gives_same_table(run_cli, write_file, transform_text):
    pasted_path = write_file("pasted", transform_text(ABC_DUMP_PATH.read_text()))
    assert run_cli("-inputfile", pasted_path, "-all") == run_cli("-inputfile", ABC_DUMP_PATH, "-all")


def test_table_with_constraint_or_names_lists_only_matching_rows(run_cli):
    def list_row_names(*arguments):
        row_lines = run_cli("-inputfile", ABC_DUMP_PATH, "-flat", *arguments).out.splitlines()[4:-2]
        return [line.split()[0] for line in row_lines]

    assert list_row_names("a.b.u1", "a.c.u3@localdomain") == ["a.c.u3@localdomain", "a.b.u1@localdomain"]
    assert list_row_names("-constraint", "ResourcesUsed > 1") == ["a.b"]
    assert list_row_names("-constraint", "NoSuchAttribute") == []
    assert "did you mean a.c.u3@localdomain?" in run_cli("-inputfile", ABC_DUMP_PATH, "u3").err


def test_collector_ad_without_usage_does_not_inherit_previous_row_value(run_cli):
    path = TABLE_CASES_DIRECTORY / "collector-states/fresh-user.ads"
    submitter_ads_text = "\n".join(ad for ad in read_text(path).split("\n\n") if "Group = false" in ad)
    usage_seconds = sum(map(float, re.findall(r"(?m)^WeightedAccumulatedUsage = (.*)", submitter_ads_text)))
    footer = run_cli("-inputfile", path, "-usage", "-allusers").out.splitlines()[-1]
    assert footer.split()[-1] == f"{usage_seconds / 3600:.2f}"


def test_grouporder_with_collector_ads_lists_groups_breadth_first(run_cli):
    result = run_cli("-inputfile", FINAL_SNAPSHOT_DIRECTORY / "userprio-collector.ads.gz", "-grouporder", "-allusers")
    group_names = [line.split()[0] for line in result.out.splitlines()[4:10]]
    assert group_names == ["<none>", "bio", "chem", "CS", "physics", "chem.exp"]


def test_rolled_up_dump_is_reported_and_not_rolled_up_again(run_cli):
    plain_path = FINAL_SNAPSHOT_DIRECTORY / "userprio-negotiator.ad.gz"
    rolled_up_path = FINAL_SNAPSHOT_DIRECTORY / "userprio-grouprollup.ad.gz"
    usage_arguments = ("-af", "Name", "WeightedAccumulatedUsage", "-constraint", "IsAccountingGroup")
    expected_result = run_cli("-inputfile", plain_path, "-grouprollup", *usage_arguments)
    assert run_cli("-inputfile", rolled_up_path, "-grouprollup", *usage_arguments) == expected_result
    result = run_cli("-inputfile", rolled_up_path, *usage_arguments)
    assert result.out == expected_result.out
    assert "rolled up" in result.err


@pytest.mark.parametrize("file_name", ["Accountantnew.log.gz", "userprio-modular.ads.gz"])
def test_accountant_log_or_modular_dump_matches_numbered_dump(file_name):
    numbered_ads = api.table(inputfile=FINAL_SNAPSHOT_DIRECTORY / "userprio-negotiator.ad.gz").rows
    expected_ad_by_name = {ad["Name"]: ad for ad in numbered_ads}
    ads = api.table(inputfile=FINAL_SNAPSHOT_DIRECTORY / file_name).rows
    assert len(ads) == len(expected_ad_by_name)
    for ad in ads:
        for attribute in (
            "Priority",
            "PriorityFactor",
            "WeightedAccumulatedUsage",
            "AccountingGroup",
            "BeginUsageTime",
        ):
            assert ad[attribute] == pytest.approx(expected_ad_by_name[ad["Name"]][attribute])


@pytest.mark.parametrize(
    ("log_suffix", "expected_priority"),
    [
        ("105 \n103 Customer.u@x Priority 3\n106 \n", 3000),
        ("105 \n103 Customer.u@x Priority 3\n", 2000),
        ("103 Customer.u@x Priority 3", 2000),
        ("104 Customer.u@x Priority\n", 500),
        ("103 Customer.u@x PriorityFactor 10.0\n", 20),
    ],
)
def test_accountant_log_is_replayed_up_to_last_commit(write_file, log_suffix, expected_priority):
    ads = api.table(inputfile=write_file("log", ACCOUNTANT_LOG_PREFIX, log_suffix)).rows
    assert map_column_by_key(ads, "Name", "Priority")["u@x"] == expected_priority


def test_accountant_log_with_corrupt_line_is_rejected(run_cli, write_file):
    result = run_cli("-inputfile", write_file("log", ACCOUNTANT_LOG_PREFIX, "105 \n1@3 junk\n106 \n"))
    assert result.code == 1
    assert "log:6: invalid log entry" in result.err


def test_getreslist_from_accountant_log_matches_condor_userprio(run_cli, write_file):
    case = MESSAGE_CASES[0]
    resource_keys = [f"Resource.slot{slot_id}@cm.example.org@<127.0.0.1:19811>" for slot_id in (1, 2)]
    claim_entries = [
        f'101 {key} * *\n103 {key} RemoteUser "alice@example.org"\n103 {key} StartTime 1798895330\n'
        for key in resource_keys
    ]
    log_path = write_file("log", ACCOUNTANT_LOG_PREFIX, *claim_entries)
    assert run_cli("-inputfile", log_path, "-at", case["now"], *case["args"]).out == case["stdout"]
    api.ingest("log")
    assert run_cli("-at", case["now"], *case["args"]).out == case["stdout"]


def test_attribute_values_keep_their_types_in_every_raw_format(run_cli, write_file):
    attributes = {"A1": "false", "B1": '"False"', "C1": 1, "D1": "C + 1", "E1": "undefined"}
    path = write_file("dump", make_accountant_dump(T0, {}, groups=["<none>"], **attributes))
    result = run_cli("-inputfile", path, "-af:V", "A", "B", "C", "D", "E", "E + 1")
    assert result.out == 'false "False" 1 2 undefined undefined\n'
    assert run_cli("-inputfile", path, "-af:r", "D").out == "C + 1\n"
    assert run_cli("-inputfile", path, "-af", "Name", "-constraint", "E").out == ""
    [json_row] = run_cli("-inputfile", path, "-json").rows
    assert [repr(json_row[key]) for key in "ABCDE"] == ["False", "'False'", "1", "'/Expr(C + 1)/'", "None"]
    [csv_row] = csv.DictReader(io.StringIO(run_cli("-inputfile", path, "-csv").out))
    assert [csv_row[key] for key in "ABCE"] == ["false", "False", "1", ""]


def test_ads_of_two_negotiators_require_name_and_are_not_merged(run_cli, write_file):
    base_ad = {"Name": '"u@x"', "MyType": '"Accounting"', "Priority": 1.0, "LastUpdate": T0, "UpdateSequenceNumber": 1}
    usage_by_negotiator = {"n1": 1.0, "n2": 2.0}
    ad_texts = [
        format_long_ad(base_ad | {"NegotiatorName": f'"{negotiator}"', "WeightedAccumulatedUsage": usage_seconds})
        + "\n"
        for negotiator, usage_seconds in usage_by_negotiator.items()
    ]
    path = write_file("ads", *ad_texts)
    api.ingest(path)
    for source_arguments in (["-inputfile", path], []):
        assert re.search("choose with .*-name.*: n1, n2", run_cli(*source_arguments).err)
        for negotiator, usage_seconds in usage_by_negotiator.items():
            result = run_cli(
                *source_arguments, "-db", "test.db", "-name", negotiator, "-af", "WeightedAccumulatedUsage"
            )
            assert result.out == f"{usage_seconds}\n"


def test_table_from_inputfile_imports_no_slow_library():
    script = (
        f"import sys; from userprio.cli.main import main; main(['-inputfile', '{ABC_DUMP_PATH}']); print(*sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    module_names = set(process.stdout.split())
    assert "anytree" in module_names
    assert not {"sqlalchemy", "numpy", "classad2", "htcondor2", "tabulate"} & module_names
