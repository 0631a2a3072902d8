"""The `usage` command: row selection, expressions, option validation and output formats."""

import csv
import io
import os

import pytest

from tests.support.ad_builders import (
    ABC_CONFIG,
    DAY,
    T0,
    make_job_ad,
    map_column_by_key,
)
from userprio import api

MARCH_JOB_AD = make_job_ad(1, "a.b.u", T0, 31 * DAY)


def test_group_rows_follow_depth_group_and_top_options(ingest_ads, run_cli):
    ingest_ads(
        make_job_ad(1, "a.u"),
        make_job_ad(2, "a.b.u", cores=2),
        make_job_ad(3, "a.c.v", cores=3),
        make_job_ad(4, None, cores=4),
        config=ABC_CONFIG,
    )

    def get_hours_by_group(**options):
        return {row["group"]: (row["slot_hours"], row["subtree_slot_hours"]) for row in api.usage(**options).rows}

    assert get_hours_by_group() == {"<none>": (4, 10), "a": (1, 6), "a.b": (2, 2), "a.c": (3, 3)}
    assert get_hours_by_group(depth=1) == {"<none>": (4, 10), "a": (6, 6)}
    assert get_hours_by_group(group="A.B") == {"a.b": (2, 2)}
    assert get_hours_by_group(top=2) == {"<none>": (4, 10), "a.c": (3, 3), "(other)": (3, None)}
    assert map_column_by_key(api.usage(by="user").rows, "user", "slot_hours") == {"alice@x": 4, "u@x": 3, "v@x": 3}
    output = run_cli("usage", "--period", "2026-03", "--tz", "utc").out
    assert output.startswith("Usage from the jobs, March 2026 (UTC), in hours\nThis period is partly covered")
    assert "may still grow" in " ".join(api.usage(period="2026-03", tz="utc").notes)
    assert "\n    a.b " in output


def test_by_and_where_expressions_follow_classad_semantics(ingest_ads, switch_database):
    ingest_ads(
        make_job_ad(1, Group='"Physics"', MachineAttrGroups0='"HP, DELL"'),
        make_job_ad(2, Group='"physics"', MachineAttrGroups0='"HP"', cores=2),
        make_job_ad(3, cores=4),
        make_job_ad(4, Group="true", cores=8),
        make_job_ad(5, Group="3 - 2", cores=16),
        keep="MachineAttrGroups0",
    )
    assert [(repr(row["Group"]), row["slot_hours"]) for row in api.usage(by="Group").rows] == [
        ("1", 16),
        ("True", 8),
        ("None", 4),
        ("'physics'", 2),
        ("'Physics'", 1),
    ]
    expected_hours = {
        'stringListMember("DELL", MachineAttrGroups0)': 1,
        'Group == "physics"': 3,
        'Group =?= "physics"': 2,
        'Group =!= "physics"': 29,
        'MachineAttrGroups0 != "HP"': 1,
        "Group =?= undefined": 4,
        'Owner == "alice" && AccountingGroup == "a.u"': 31,
    }
    assert {
        constraint: api.usage(where=constraint).facts["total"]["slot_hours"] for constraint in expected_hours
    } == expected_hours


@pytest.mark.parametrize(
    ("arguments", "expected_code", "expected_message"),
    [
        ("--since 03/04/2026", 2, "ambiguous; put the year first"),
        ("--since 2026-10-25T02:30 --tz Europe/Berlin", 2, "ambiguous, as the UTC offset changes"),
        ("--since 2026-04 --until 2026-03", 2, "--since 2026-03 --until 2026-04"),
        ("--period 2026-13", 2, "such as 2026-03"),
        ("--period 2026 --since 2026", 2, "either --period"),
        ("--tz Mars/Olympus", 2, "such as Europe/Berlin"),
        ("--group a.bb", 2, "did you mean a.b"),
        ("--depth -1", 2, "--depth must be at least 0, got -1"),
        ("--period 2020", 3, "the database holds 2026-03-01 to 2026-04-01"),
    ],
)
@pytest.mark.parametrize("command", ["usage", "report"])
def test_invalid_report_option_exits_with_message(
    ingest_ads, run_cli, command, arguments, expected_code, expected_message
):
    ingest_ads(MARCH_JOB_AD, config=ABC_CONFIG, pool_size=10)
    result = run_cli(command, *arguments.split())
    assert result.code == expected_code
    assert expected_message in result.err


def test_special_characters_in_job_attributes_are_escaped_in_every_format(ingest_ads, run_cli):
    group_name = "=cmd|'<script>x</script>'\x1b[2J*;DROP"
    ingest_ads(make_job_ad(1, f"{group_name}.u", ProjectName='"@SUM(1)"'))
    csv_text = run_cli("usage", "--by", "submitter", "--by", "ProjectName", "--format", "csv").out
    first_row = next(csv.DictReader(io.StringIO(csv_text)))
    assert first_row["submitter"].startswith("'=cmd")
    assert first_row["ProjectName"] == "'@SUM(1)"
    assert r"=cmd\|'&lt;script&gt;x&lt;/script&gt;'\\x1b\[2J\*;DROP" in run_cli("usage", "--format", "markdown").out
    for command in (["usage"], ["-allusers"], ["-af", "Name"], ["-l"]):
        assert r"'\x1b[2J" in run_cli(*command).out
    assert run_cli("usage", "--format", "json").rows[1]["group"] == group_name


def test_prometheus_label_with_quote_and_backslash_is_escaped(run_cli, write_file):
    output = run_cli(
        "quotas", "--config", write_file("c", 'GROUP_NAMES = a"}\\x\n'), "--pool-size", 1, "--format", "prometheus"
    ).out
    assert 'userprio_group_quota{group="a\\"}\\\\x"} 0.0\n' in output


def test_output_file_is_replaced_atomically(ingest_ads, run_cli, write_file, tmp_path):
    ingest_ads(make_job_ad(1))
    path = write_file("out/usage.csv", "old")
    path.chmod(0o640)
    with path.open() as reader:
        assert run_cli("usage", "--group", "nope", "--output", path).code == 2
        assert path.read_text() == "old"
        result = run_cli("usage", "--output", path)
        assert result.code == 0
        assert result.out == ""
        assert reader.read() == "old"
    assert path.read_text().startswith("group,start,end,jobs,slot_hours,")
    assert os.listdir(path.parent) == ["usage.csv"]
    assert path.stat().st_mode & 0o777 == 0o640
    assert "is a database" in run_cli("usage", "--output", "test.db").err


def test_rows_in_dataframe_can_be_grouped_by_local_month(ingest_ads):
    pandas = pytest.importorskip("pandas")
    ingest_ads(MARCH_JOB_AD)
    dataframe = pandas.DataFrame(api.usage(every="day", tz="Europe/Berlin").rows)
    assert dataframe.groupby(dataframe.start.dt.month).slot_hours.sum().to_dict() == {3: 742, 4: 2}
